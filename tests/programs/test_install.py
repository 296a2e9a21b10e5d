"""The installed package, and the traces of released formats."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import nanhound
import pytest
from support import ROOT, ask, command, only, run_script

FIXTURES = ROOT / "tests/fixtures/v1"
PACKAGE = Path(nanhound.__file__).parent


def dynamic_symbols(*files):
    listed = subprocess.run(["nm", "-D", "--format=just-symbols", *files], capture_output=True, text=True, check=True)
    return {line for line in listed.stdout.split() if not line.endswith(":")}


def test_the_package_carries_its_own_protobuf_and_abseil():
    for binary in ("bin/nanhound", "bin/nanhound-replay", "lib/libnanhound.so"):
        lines = subprocess.run(["ldd", PACKAGE / binary], capture_output=True, text=True, check=True).stdout.split("\n")
        bundled = [line.strip() for line in lines if "absl" in line or "protobuf" in line]
        assert bundled
        assert [line for line in bundled if str(PACKAGE) not in line or not line.startswith("libnanhound_")] == []
        assert any("libtorch" in line for line in lines) == (binary != "bin/nanhound")


def test_no_symbol_of_protobuf_or_abseil_keeps_its_usual_name():
    symbols = [
        name for name in dynamic_symbols(*PACKAGE.glob("lib/libnanhound*")) if re.search("protobuf|(?i:absl)", name)
    ]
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


def test_a_fix_file_of_version_1_still_cures_its_program(tmp_path):
    program = [sys.executable, ROOT / "tests/cases/faulty/score_range_eps_underflow.py"]
    assert command("run", "-o", tmp_path, "--fix", FIXTURES / "fix.json", "--", *program).returncode == 0
    assert nanhound.load(tmp_path).raw["promoted_ops"] > 0
