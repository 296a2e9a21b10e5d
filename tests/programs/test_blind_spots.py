"""A run that nanhound could not watch, or could not save, never looks clean."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nanhound
import pytest
import torch
from support import command, only, run_script

HEALTHY = "import torch\nprint((torch.ones(2) + 1).sum().item())\n"
FAULTY = "(torch.zeros(1, requires_grad=True).log()).sum().backward()\n"
# By default, `watch` leaves the program's status alone.
each_verb = pytest.mark.parametrize(("verb", "status"), [("run", 2), ("watch", 0)])


def assert_blind(process, folder, *words, status=2):
    """In the last line, the status, show, the JSON, the page and the Python API."""
    assert process.returncode == status, process.stderr
    shown = command("show", folder).stdout
    assert command("report", "-o", folder / "page.html", folder).returncode == 0
    page = (folder / "page.html").read_text()
    run = nanhound.load(folder)
    assert (run.complete, run.raw["complete"]) == (False, False)
    for text in (process.stderr.splitlines()[-1], shown.splitlines()[-1], page, " ".join(run.blind_spots)):
        assert all(word in text for word in words), text
    assert "no findings" not in (process.stderr + shown + page).lower()


@pytest.fixture
def package(tmp_path):
    """A copy of the installed package to damage. It shares the large files."""
    copy = tmp_path / "nanhound"
    shutil.copytree(Path(nanhound.__file__).parent, copy, ignore=shutil.ignore_patterns("lib*.so*", "nanhound-replay"))
    for library in (Path(nanhound.__file__).parent / "lib").rglob("lib*.so*"):
        (copy / library.relative_to(Path(nanhound.__file__).parent)).symlink_to(library)
    return copy


def remove_the_build(package):
    for build in package.glob("lib/torch-*"):
        shutil.rmtree(build)


def break_the_library(package):
    for library in package.glob("lib/torch-*/libnanhound_tracer.so"):
        library.unlink()
        library.write_text("not a library")


def break_a_hook(package):
    with (package / "_scaler.py").open("a") as file:
        file.write("ScalerHooks.hook = None\n")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (remove_the_build, [f"no build for torch {torch.__version__}", f"{sys.executable} -m pip install"]),
        (break_the_library, ["libnanhound_tracer.so", "pip install"]),
        (break_a_hook, ["TypeError", "nanhound doctor"]),
    ],
)
def test_a_tracer_that_cannot_start_leaves_the_program_alone(tmp_path, package, damage, words):
    damage(package)
    program = [sys.executable, "-c", HEALTHY + FAULTY + "torch.nn.Identity()(1)"]
    process = command("run", "-o", tmp_path / "out", "--", *program, executable=package / "bin/nanhound")
    assert process.stdout == "4.0\n"
    assert_blind(process, tmp_path / "out", "could not start", *words)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{python} -u -I {script}", "python -I"),
        ("PYTHONPATH=. {python} {script}", "PYTHONPATH"),
        ("env -i {python} {script}", "environment was cleared"),
    ],
)
def test_a_process_that_loses_the_start_up_hook(tmp_path, line, cause):
    (tmp_path / "script.py").write_text(HEALTHY)
    line = line.format(python=shlex.quote(sys.executable), script="script.py")
    assert_blind(command("run", "-o", "out", "--", "sh", "-c", line, cwd=tmp_path), tmp_path / "out", cause)


@pytest.mark.parametrize(("verb", "status"), [("run", 2), ("watch", 0), ("watch --on-incident stop", 2)])
def test_one_untraced_rank_of_two(tmp_path, verb, status):
    (tmp_path / "script.py").write_text(HEALTHY)
    line = 'export WORLD_SIZE=2; RANK=0 "$0" script.py & RANK=1 "$0" -E script.py; wait'
    process = command(*verb.split(), "-o", "out", "--", "sh", "-c", line, sys.executable, cwd=tmp_path)
    assert_blind(process, tmp_path / "out", "on rank 1,", "python -E", status=status)
    assert nanhound.load(tmp_path / "out").coverage.ops > 0


def test_the_helpers_of_torch_compile_are_no_blind_spot(tmp_path):
    source = """
        import os, subprocess, sys, torch
        torch.ones(2) + 1
        subprocess.run([sys.executable, "-c", "import torch"], env={**os.environ, "PYTHONPATH": ":".join(sys.path)})
        """
    process, run = run_script(tmp_path, source)
    assert (process.returncode, run.blind_spots) == (0, ())


@pytest.mark.parametrize("status", [0, 7])
def test_a_program_without_torch_keeps_its_status(tmp_path, status):
    source = f"import sys, time; time.sleep(0.5); sys.exit({status})"
    process, run = run_script(tmp_path, source, launcher=["-I"])
    assert (process.returncode, run.complete) == (status, True)
    assert "no findings" not in process.stderr


@each_verb
@pytest.mark.parametrize(("end", "own_status"), [("os.kill(os.getpid(), 9)", -9), ("import posix; posix._exit(0)", 0)])
def test_a_program_killed_in_its_first_step(tmp_path, verb, status, end, own_status):
    process, run = run_script(tmp_path, HEALTHY + "import os\n" + end, verb=verb)
    assert not run.finished
    assert "no PyTorch op" not in process.stderr
    assert_blind(process, tmp_path / "out", "was killed", status=own_status or status)


def test_a_program_that_skips_its_clean_up_is_checked_to_the_end(tmp_path):
    process, run = run_script(tmp_path, HEALTHY + "import os\nos._exit(0)")
    assert (process.returncode, run.finished) == (0, True)
    assert "no findings" in process.stderr
    assert run.coverage.ops == run_script(tmp_path, HEALTHY)[1].coverage.ops


def test_a_killed_pool_worker_is_no_blind_spot(tmp_path):
    source = """
        import multiprocessing, time, torch

        def work(started):
            torch.ones(2) + 1
            started.set()
            time.sleep(60)

        torch.ones(2) + 1
        context = multiprocessing.get_context("fork")
        started = context.Event()
        context.Process(target=work, args=[started], daemon=True).start()
        started.wait()
        """
    process, run = run_script(tmp_path, source)
    assert (process.returncode, run.finished, run.complete) == (0, False, True)


def test_a_rank_that_is_set_after_the_first_op_reaches_the_trace(tmp_path):
    _, run = run_script(tmp_path, HEALTHY + "import os; os.environ.update(RANK='1', WORLD_SIZE='2')\n" + FAULTY)
    assert (only(run).rank, len(run.raw["traces"]), run.complete) == (1, 1, True)


@each_verb
@pytest.mark.parametrize(
    ("before", "words"), [(HEALTHY, ["size limit", "make room"]), ("import torch\n", ["is empty"])]
)
def test_a_disk_that_fills_up(tmp_path, verb, status, before, words):
    source = f"""{before}
import glob, os, resource
size = sum(map(os.path.getsize, glob.glob({str(tmp_path / "out/*.trace")!r})))
resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
{FAULTY}"""
    process, run = run_script(tmp_path, source, verb=verb, flags=["--keep-going"])
    assert run.findings == ()
    assert_blind(process, tmp_path / "out", *words, status=status)


def test_a_program_that_deletes_the_folder_with_a_finding_in_it(tmp_path):
    source = HEALTHY + FAULTY + f"import shutil; shutil.rmtree({str(tmp_path / 'out')!r})"
    process, _ = run_script(tmp_path, source, flags=["--keep-going"])
    assert_blind(process, tmp_path / "out", "deleted the trace")


def test_a_block_that_could_not_be_saved_warns(tmp_path):
    with (
        pytest.warns(UserWarning, match="not fully checked"),
        nanhound.trace(tmp_path / "out", keep_going=True) as block,
    ):
        torch.zeros(1, requires_grad=True).log().sum().backward()
        shutil.rmtree(tmp_path / "out")
    assert not block.run.complete
    assert [gap.blinding for gap in block.run.coverage.unchecked] == [True]


@pytest.fixture
def stand_in_for_libtorch(tmp_path):
    """Builds a C program beside an empty libc10.so, which is all that the preloaded library looks for."""
    (tmp_path / "torch/lib").mkdir(parents=True)

    def build(source, version, *flags):
        (tmp_path / "torch/build-version").write_text(version)
        library = ["-shared", "-Wl,-soname,libc10.so", "-o", tmp_path / "torch/lib/libc10.so"]
        program = ["-o", tmp_path / "train", f"-L{tmp_path}/torch/lib", f"-Wl,-rpath,{tmp_path}/torch/lib", *flags]
        for text, arguments in (("", library), (source, program)):
            subprocess.run(["gcc", "-x", "c", "-", *arguments], input=text, text=True, check=True)
        return tmp_path / "train"

    return build


@pytest.mark.parametrize(
    ("body", "version", "flags", "cause"),
    [
        ("", "1.0.0", ["-Wl,--no-as-needed", "-lc10"], "no build for torch 1.0.0"),
        ("", torch.__version__, ["-Wl,--no-as-needed", "-lc10"], "libtorch_cpu.so"),
        ('dlopen("libc10.so", RTLD_NOW);', torch.__version__, [], "after it had started"),
    ],
)
def test_a_cpp_program_that_cannot_be_traced(tmp_path, stand_in_for_libtorch, body, version, flags, cause):
    program = stand_in_for_libtorch(f"#include <dlfcn.h>\nint main() {{ {body} return 0; }}", version, *flags)
    assert_blind(command("run", "-o", tmp_path / "out", "--", program), tmp_path / "out", cause)


def test_more_traces_than_descriptors(tmp_path):
    (tmp_path / "script.py").write_text(
        f"""import torch
for _ in range(20):
    list(torch.utils.data.DataLoader(torch.ones(2, 1), num_workers=2, multiprocessing_context="fork"))
{FAULTY}"""
    )
    line = 'ulimit -n 36; "$0" -m nanhound run -- "$0" script.py; test $? = 3 && "$0" -m nanhound show --json'
    shown = json.loads(subprocess.run(["sh", "-c", line, sys.executable], cwd=tmp_path, capture_output=True).stdout)
    assert (len(shown["traces"]), shown["problems"], shown["findings"][0]["op"]) == (41, [], "aten::log")


@pytest.mark.parametrize("closed", ["os.close(2)", "os.closerange(0, 256)"])
def test_a_program_that_closes_descriptors_keeps_its_files_and_its_trace(tmp_path, closed):
    source = f"""import os, torch
{"torch.ones(1) + 1" if "range" in closed else ""}
{closed}
{FAULTY if "range" not in closed else ""}
files = [open(f"mine{{number}}", "w") for number in range(16)]
torch.ones(1, requires_grad=True).div(0).sum().backward()
"""
    process, run = run_script(tmp_path, source, flags=["--keep-going"], cwd=tmp_path)
    assert (process.returncode, run.complete, run.findings[-1].op) == (3, True, "aten::div")
    assert sum(os.path.getsize(path) for path in tmp_path.glob("mine*")) == 0
