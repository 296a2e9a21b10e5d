"""The installed package, and the traces of released formats."""

import shutil
import subprocess
import sys
from pathlib import Path

import nanhound
import pytest
from support import ROOT, ask, command

FIXTURES = ROOT / "tests/fixtures/v1"


def test_the_package_carries_its_own_protobuf_and_abseil():
    package = Path(nanhound.__file__).parent
    for binary in ("bin/nanhound", "bin/nanhound-replay", "lib/libnanhound.so"):
        lines = subprocess.run(["ldd", package / binary], capture_output=True, text=True, check=True).stdout.split("\n")
        bundled = [line for line in lines if "libabsl" in line or "libprotobuf" in line]
        assert bundled
        assert [line for line in bundled if str(package) not in line] == []
        assert any("libtorch" in line for line in lines) == (binary != "bin/nanhound")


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
