"""`nanhound run` on whole programs: start-up, exit, and child processes."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nanhound
import pytest
import torch
from support import ROOT, command, marks_origin, only, run_script

OVERFLOW = """
import torch
def overflow():
    x = torch.full((4,), 300.0).half().requires_grad_()
    (x * x).sum().backward()  # origin
"""


def test_an_incident_runs_the_programs_clean_up_and_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customised')")
    source = OVERFLOW + "try:\n    overflow()\n    print('went on')\nfinally:\n    print('cleaned up')"
    process, run = run_script(tmp_path, source, env={**os.environ, "PYTHONPATH": str(tmp_path)})
    assert (process.returncode, process.stdout.split("\n")[-3:]) == (3, ["customised", "cleaned up", ""])
    assert marks_origin(only(run))


def test_daemon_threads_may_be_in_a_hook_as_the_program_exits(tmp_path):
    source = """
        import threading, time, torch
        one = torch.ones(1)
        def read():
            while True:
                one.tolist()
        for _ in range(8):
            threading.Thread(target=read, daemon=True).start()
        time.sleep(0.2)
        """
    process, run = run_script(tmp_path, source)
    assert (process.returncode, run.finished) == (0, True), process.stderr


def test_a_program_that_dies_before_importing_torch(tmp_path):
    process, run = run_script(tmp_path, "import numpy\nimport no_such_module  # origin\n")
    assert (process.returncode, only(run).kind, marks_origin(only(run))) == (1, "program_error", True)
    assert "numpy" in only(run).raw["environment"]["packages"]
    assert "no numeric fault" in process.stderr


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_follows_child_processes(tmp_path, method):
    source = f"""{OVERFLOW}
if __name__ == "__main__":
    torch.ones(2).sum()
    torch.multiprocessing.get_context("{method}").Process(target=overflow).start()
"""
    process, run = run_script(tmp_path, source)
    assert (process.returncode, len(run.raw["traces"]), run.finished) == (3, 2, True)
    assert marks_origin(only(run))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_names_the_op_in_a_dataloader_worker_that_made_the_bad_input(tmp_path, method):
    source = f"""
        import torch

        class Clips(torch.utils.data.Dataset):
            def __len__(self):
                return 8

            def __getitem__(self, index):
                clip = torch.full((4,), index - 5.0)
                return clip / clip.abs().max()

        if __name__ == "__main__":
            model = torch.nn.Linear(4, 1)
            optimizer = torch.optim.SGD(model.parameters())
            for batch in torch.utils.data.DataLoader(Clips(), 2, num_workers=1, multiprocessing_context="{method}"):
                model(batch).sum().backward()  # origin
                optimizer.step()
        """
    process, run = run_script(tmp_path, source)
    assert (process.returncode, only(run).kind, only(run).step) == (3, "bad_input", 2)
    assert any("aten::div" in note and "script.py:10" in note for note in only(run).raw["notes"])


def test_odd_paths_line_ends_and_encodings(tmp_path):
    folder = tmp_path / "naïve folder 実験"
    folder.mkdir()
    source = "# coding: latin-1\n" + OVERFLOW.replace("# origin", "# café") + "overflow()\n"
    (folder / "mön train.py").write_bytes(source.replace("\n", "\r\n").encode("latin-1"))
    process = command("run", "-o", folder / "öut put", "--", sys.executable, folder / "mön train.py")
    finding = only(nanhound.load(folder / "öut put"))
    assert process.returncode == 3
    assert (Path(finding.source.file).name, finding.source.text[-6:]) == ("mön train.py", "# café")


def other_pythons():
    found = [
        *Path.home().glob(".pyenv/versions/*/bin/python"),
        *filter(None, [shutil.which("python3", path="/usr/bin")]),
    ]
    return [sys.executable, *sorted(map(str, found))]


@pytest.mark.parametrize("python", other_pythons())
@pytest.mark.parametrize("ending", ["import torch", "raise KeyError"])
def test_a_child_with_another_python_and_no_pytorch_runs_as_if_nanhound_were_absent(tmp_path, python, ending):
    (tmp_path / "torch.py").write_text("print('a module of the same name')")
    (tmp_path / "child.py").write_text(f"import sys\nprint(sys.path, 'sitecustomize' in sys.modules)\n{ending}\n")
    program = ["sh", "-c", '"$0" child.py 2>&1; echo $?', python]
    bare = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True, check=True)
    process = command("run", "--", *program, cwd=tmp_path)
    assert (process.returncode, process.stdout) == (0, bare.stdout)


def test_a_killed_run_keeps_its_finding(tmp_path):
    source = OVERFLOW + "overflow()\nimport os\nos.kill(os.getpid(), 9)"
    _, run = run_script(tmp_path, source, flags=["--keep-going"])
    assert not run.finished
    assert only(run).inputs()["self"].tolist() == [300] * 4


def test_a_libtorch_program_is_traced_unmodified_or_linked(tmp_path):
    locations = [f"-DSITE_PACKAGES={Path(nanhound.__file__).parent.parent}", f"-DTORCH={Path(torch.__file__).parent}"]
    subprocess.run(["cmake", "-G", "Ninja", "-S", ROOT / "examples/cpp", "-B", tmp_path, *locations], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    assert command("run", "-o", tmp_path / "wrapped", "--", tmp_path / "train").returncode == 3
    assert subprocess.run([tmp_path / "train_linked"], cwd=tmp_path, check=False).returncode == 1
    for folder in ("wrapped", "nanhound-out"):
        finding = only(nanhound.load(tmp_path / folder))
        assert (finding.kind, finding.op, finding.step, marks_origin(finding)) == ("inf", "aten::log", 3, True)


def test_a_process_that_spawns_one_of_its_own_methods(tmp_path):
    source = """
        import multiprocessing
        import torch

        class Worker(multiprocessing.Process):
            def greet(self):
                print("hello")

            def run(self):
                multiprocessing.get_context("spawn").Process(target=self.greet).start()

        if __name__ == "__main__":
            Worker().start()
        """
    process, run = run_script(tmp_path, source)
    assert (process.stdout, run.findings) == ("hello\n", ()), process.stderr


def test_a_fault_that_repeats_for_100_000_steps_takes_bounded_disk_and_memory(tmp_path):
    source = """
        import resource
        import torch

        weight = torch.ones(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0.1)
        for step in range(1, 100_001):
            (weight + torch.zeros(1).log()).sum().backward()
            optimizer.step()
            if step in (10_000, 100_000):
                print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        """
    process, run = run_script(tmp_path, source, flags=["--keep-going"])
    assert (only(run).op, only(run).raw["count"]) == ("aten::log", 100_000)
    early_kib, late_kib = map(int, process.stdout.split())
    assert late_kib - early_kib < 4096
    # The finding, and a summary with its histories at each doubling of the steps.
    assert sum(file.stat().st_size for file in (tmp_path / "out").iterdir()) < 18 * 16_000


def test_a_typo_at_the_prompt_is_no_finding(tmp_path):
    typed = "import torch; torch.ones(2) + 1\npritn(1)\n"
    process = command("run", "-o", tmp_path, "--", sys.executable, "-i", input=typed)
    assert (process.returncode, nanhound.load(tmp_path).findings) == (0, ())


def test_a_large_scan_in_a_forked_child_does_not_wait_for_its_parents_threads(tmp_path):
    source = """
        import torch

        def serial_op():
            print(ones.cumsum(0)[-1].item())

        torch.set_num_threads(2)
        ones = torch.ones(1 << 20)
        child = torch.multiprocessing.get_context("fork").Process(target=serial_op, daemon=True)
        child.start()
        child.join(60)
        print(child.exitcode)
        """
    process, _ = run_script(tmp_path, source)
    assert process.stdout.split() == ["1048576.0", "0"]
