"""The installed package, and the traces of released formats."""

import ctypes
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nanhound
import pytest
import torch
from nanhound._builds import build_name
from support import ROOT, ask, command, only, run_script

FIXTURES = ROOT / "tests/fixtures/v1"
# Also of format 1, with the fields that this release added.
FIXTURES_OF_0_2 = ROOT / "tests/fixtures/release-0.2"
PACKAGE = Path(nanhound.__file__).parent
BUILD = PACKAGE / f"lib/torch-{build_name(torch.__version__)}"


def dynamic_symbols(*files):
    listed = subprocess.run(["nm", "-D", "--format=just-symbols", *files], capture_output=True, text=True, check=True)
    return {line for line in listed.stdout.split() if not line.endswith(":")}


def test_the_package_carries_its_own_protobuf_and_abseil():
    for binary in ("bin/nanhound", BUILD / "nanhound-replay", BUILD / "libnanhound_tracer.so"):
        lines = subprocess.run(["ldd", PACKAGE / binary], capture_output=True, text=True, check=True).stdout.split("\n")
        bundled = [line.strip() for line in lines if "absl" in line or "protobuf" in line]
        assert bundled
        assert [line for line in bundled if str(PACKAGE) not in line or not line.startswith("libnanhound_")] == []
        assert any("libtorch" in line for line in lines) == (binary != "bin/nanhound")


def test_no_symbol_of_protobuf_or_abseil_keeps_its_usual_name():
    files = [*PACKAGE.glob("lib/libnanhound*"), *PACKAGE.glob("lib/torch-*/*")]
    symbols = [name for name in dynamic_symbols(*files) if re.search("protobuf|(?i:absl)", name)]
    assert len(symbols) > 1000
    assert [name for name in symbols if not name.startswith("nanhound_")] == []


def test_another_protobuf_that_was_loaded_first_is_never_called(tmp_path):
    (bundled,) = PACKAGE.glob("lib/libnanhound_protobuf.so*")
    names = [name.removeprefix("nanhound_") for name in dynamic_symbols(bundled) if "_ZN6google8protobuf" in name]
    assembly = "".join(f".globl {name}\n{name}:\n" for name in names) + "call abort@PLT\n"
    soname = bundled.name.replace("nanhound_", "")
    build = ["gcc", "-x", "assembler", "-", "-shared", f"-Wl,-soname,{soname},-z,noexecstack", "-o", tmp_path / soname]
    subprocess.run(build, input=assembly, text=True, check=True)
    source = f"""
        import ctypes
        ctypes.CDLL({str(tmp_path / soname)!r}, ctypes.RTLD_GLOBAL)
        import torch
        torch.zeros(1, requires_grad=True).log().sum().backward()
        """
    process, run = run_script(tmp_path, source)
    assert (process.returncode, only(run).op) == (3, "aten::log")


def test_nothing_needs_a_library_of_cuda():
    files = [PACKAGE / "bin/nanhound", *PACKAGE.glob("lib/libnanhound*"), *PACKAGE.glob("lib/torch-*/*")]
    listed = subprocess.run(["readelf", "-d", *files], capture_output=True, text=True, check=True).stdout
    needed = re.findall(r"NEEDED.*\[(.*)\]", listed)
    assert "libc10.so" in needed
    assert [name for name in needed if re.search("cuda|cupti|nv", name.replace("nanhound", ""))] == []


@pytest.mark.skipif(not torch.version.cuda, reason="this torch has no CUDA")
@pytest.mark.parametrize(
    ("library", "symbol"),
    [
        ("libc10_cuda.so", "_ZNK3c104cuda10CUDAStream6streamEv"),
        ("libc10_cuda.so", "_ZN3c104cuda20CUDACachingAllocator9allocatorE"),
        ("libc10_cuda.so", "cudaRuntimeGetVersion"),
        ("libtorch_cpu.so", "cuptiSubscribe"),
    ],
)
def test_torch_has_what_the_tracer_looks_up_by_name(library, symbol):
    assert hasattr(ctypes.CDLL(library, os.RTLD_NOLOAD), symbol)


@pytest.mark.parametrize(
    ("version", "name"),
    [
        ("2.11.0+cu130", "2.11"),
        ("2.9.1+cpu", "2.9"),
        ("2.17.0.dev20261201+cu132", "2.17.0.dev20261201+cu132"),
        ("2.10.0a0+b558c98.nv25.11", "2.10.0a0+b558c98.nv25.11"),
        ("2.9.1+rocm6.4", "2.9.1+rocm6.4"),
        ("2.10.0", "2.10.0"),
    ],
)
def test_python_and_the_command_pick_the_same_build(tmp_path, version, name):
    assert build_name(version) == name
    shutil.copytree(PACKAGE, tmp_path / "nanhound", ignore=shutil.ignore_patterns("torch-*"))
    (tmp_path / f"nanhound/lib/torch-{name}").mkdir()
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text(f"__all__ = ['__version__']\r\n__version__ = '{version}'\r\n")
    doctor = subprocess.run([tmp_path / "nanhound/bin/nanhound", "doctor"], capture_output=True, text=True)
    assert f"torch-{name}/nanhound-replay is missing" in doctor.stdout


def test_nanhound_replay_still_runs_by_itself(tmp_path):
    trace = shutil.copy(FIXTURES / "underflow-cpu.trace", tmp_path)
    answer = subprocess.run([PACKAGE / "bin/nanhound-replay", "replay", "--json", trace], capture_output=True)
    assert json.loads(answer.stdout)["reproduced"]


def test_the_python_api_finds_a_torch_that_lies_in_another_folder(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "nanhound")
    code = """
import nanhound, torch
print(nanhound.__file__, nanhound.compare(lambda: torch.nn.Linear(4, 4)(torch.ones(4))).agrees)
"""
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout == f"{tmp_path}/nanhound/__init__.py True\n", process.stderr


def test_a_trace_is_read_with_no_torch(tmp_path):
    (tmp_path / "nanhound").symlink_to(PACKAGE)
    trace = FIXTURES / "overflow-cuda.trace"

    def python(*arguments):
        return subprocess.run([sys.executable, "-S", *arguments], cwd=tmp_path, capture_output=True, text=True)

    assert python("-c", "import torch").returncode == 1
    assert "aten::bmm" in python("-m", "nanhound", "show", trace).stdout
    assert python("-m", "nanhound", "report", "-o", "page.html", trace).returncode == 0
    assert "aten::bmm" in (tmp_path / "page.html").read_text()
    assert python("-c", f"import nanhound; print(nanhound.load('{trace}').findings[0].op)").stdout == "aten::bmm\n"


def test_the_preloaded_library_brings_no_cpp_runtime_into_a_program():
    needed = subprocess.run(["readelf", "-d", PACKAGE / "lib/libnanhound_preload.so"], capture_output=True, text=True)
    assert ("libc.so" in needed.stdout, "libstdc++" in needed.stdout) == (True, False)


@pytest.mark.parametrize(
    ("name", "kind", "op", "cures"),
    [
        ("overflow-cuda", "overflow", "aten::bmm", True),
        ("device-assert-cuda", "op_error", "aten::nll_loss_forward", False),
        ("underflow-cpu", "nan", "aten::div", True),
    ],
)
def test_a_trace_of_format_1_opens_whole_and_replays(tmp_path, name, kind, op, cures):
    trace = shutil.copy(FIXTURES / f"{name}.trace", tmp_path)
    run = nanhound.load(trace)
    assert (run.finished, run.problems, run.findings[0].kind, run.findings[0].op) == (True, (), kind, op)
    replay = ask("replay", "--device", "cpu", trace)
    assert (replay["reproduced"], replay["fp32_cures"]) == (True, cures)
    assert replay["device_differs"] == name.endswith("cuda")


def test_a_watched_run_of_release_0_2_opens_with_its_history_and_saved_steps(tmp_path):
    folder = shutil.copytree(FIXTURES_OF_0_2, tmp_path / "copy")
    run = nanhound.load(folder)
    overflow, spike = run.findings
    assert (run.finished, run.problems, run.raw["skipped_updates"]) == (True, (), 1)
    assert (overflow.kind, overflow.op, overflow.step) == ("overflow", "aten::_to_copy", 165)
    assert (spike.kind, spike.step, spike.raw["samples"]) == ("instability", 138, [2222])
    assert spike.raw["instability"]["agrees_with_fp32"] is True
    (losses,) = (series for series in run.raw["history"] if series["measure"] == "loss")
    assert losses["values"][138] == max(losses["values"]) == pytest.approx(5921, abs=1)
    replay = ask("replay", folder)
    assert (replay["reproduced"], replay["fp32_cures"]) == (True, True)
    comparison = nanhound.compare(folder)
    assert (comparison.agrees, comparison.step) == (True, 138)


@pytest.mark.parametrize("folder", [FIXTURES, FIXTURES_OF_0_2])
def test_a_fix_file_of_version_1_still_cures_its_program(tmp_path, folder):
    program = [sys.executable, ROOT / "tests/cases/faulty/score_range_eps_underflow.py"]
    assert command("run", "-o", tmp_path, "--fix", folder / "fix.json", "--", *program).returncode == 0
    assert nanhound.load(tmp_path).raw["promoted_ops"] > 0
