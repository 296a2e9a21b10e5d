"""`nanhound bisect -- COMMAND`, with stand-ins for the traced program and for nanhound-replay."""

import json
import re
import sys

import pytest

# Its faults are ops, each cured by promoting the op of the same name.
PROGRAM = """
import json, os, subprocess, sys
story = json.loads(sys.argv[1])
options = json.loads(os.environ["NANHOUND_OPTIONS"])
fix = json.load(open(options["fix_file"])) if "fix_file" in options else {}
promoted = {site["op"] for site in fix.get("fp32_sites", [])}
print("program output, limit", options.get("max_steps"))

def record(**body):
    subprocess.run([os.environ["COMMAND"], "record"], input=json.dumps(body), text=True, check=True)

def note_losses(losses):
    with open(options["trial"]["folder"] + "/losses", "w") as notes:
        notes.writelines(f"{loss}\\n" for loss in losses)

if fix.get("everything"):
    if story.get("reference_overflows"):
        record(finding={"severity": "INCIDENT", "kind": "KIND_OVERFLOW", "site": {"op": "later"}})
    record(summary={"last_loss": 1.0})
    sys.exit(story.get("reference_status", 0))
for severity in ("INCIDENT", "WARNING"):
    for op in story.get(severity, []):
        if op not in promoted or op == "stubborn":
            fault = story.get("fault", {"kind": "KIND_OVERFLOW"})
            record(finding={"severity": severity, "site": {"op": op}, "slice": {"ops": [{}]}, **fault})
            if "early_losses" in story:
                note_losses(story["early_losses"])
                record(summary={"steps": len(story["early_losses"])})
            if severity == "INCIDENT":
                sys.exit(1)
losses = story.get("losses", [])
note_losses(losses)
record(summary={"last_loss": story.get("loss", 1.1), "promoted_ops": story.get("promoted", 1), "steps": len(losses)})
sys.exit(story.get("status", 0))
"""

REPLAY = """
import json, os, subprocess, sys
flags = dict(zip(sys.argv[1:], sys.argv[2:]))
shown = subprocess.check_output([os.environ["COMMAND"], "show", "--json", sys.argv[-1]])
op = json.loads(shown)["findings"][int(flags["--finding"])]["op"]
sites = json.load(open(flags["--from"]))["fp32_sites"] if "--from" in flags else []
cures = {"hopeless": False, "short": None}.get(op, True)
sites.append({"op": op})
if op == "crash":
    os.abort()

def field(number, body):
    assert len(body) < 128
    return bytes([number << 3 | 2, len(body)]) + body

# A pb::ReplayAnswer that holds a Bisection.
fix = b"".join(field(2, field(1, site["op"].encode())) for site in sites)
verdict = b"" if cures is None else bytes([2 << 3, cures])
texts = field(4, f"because {op}".encode()) + field(6, f"mend {op}".encode())
sys.stdout.buffer.write(field(3, verdict + texts + field(5, fix)))
sys.exit(0 if cures else 1)
"""


def install_replay(command, code):
    path = command.path.parents[1] / "lib/torch-2.11/nanhound-replay"
    path.with_suffix(".py").write_text(code)
    path.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$0.py" "$@"\n')
    path.chmod(0o755)


@pytest.fixture
def bisect(bare_package):
    install_replay(bare_package, REPLAY)

    def run(*flags, **story):
        result = bare_package("bisect", "--json", *flags, "--", sys.executable, "-c", PROGRAM, json.dumps(story))
        answer = json.loads(result.stdout)
        assert "program output" in result.stderr
        assert result.returncode == (0 if answer["verified"] else 1)
        assert (bare_package.folder / "nanhound-fix.json").exists() == answer["verified"]
        return answer

    return run


def test_goes_on_until_every_fault_is_cured(bisect, tmp_path):
    answer = bisect(INCIDENT=["a", "b"], WARNING=["c"])
    assert (answer["verified"], answer["scope"], answer["runs"]) == (True, "program", 5)
    assert (answer["last_loss"], answer["fp32_last_loss"]) == (1.1, 1.0)
    written = json.loads((tmp_path / "nanhound-fix.json").read_text())
    for sites in (answer["fp32_sites"], written["fp32_sites"]):
        assert [site["op"] for site in sites] == ["a", "b", "c"]


@pytest.mark.parametrize(("flags", "limits"), [([], ["None", "121", "121"]), (["--max-steps", "500"], ["500"] * 3)])
def test_trials_end_soon_after_the_failing_step(bare_package, flags, limits):
    install_replay(bare_package, REPLAY)
    story = json.dumps({"INCIDENT": ["a"], "fault": {"kind": "KIND_OVERFLOW", "step": 100}})
    result = bare_package("bisect", *flags, "--", sys.executable, "-c", PROGRAM, story)
    assert re.findall(r"output, limit (\w+)", result.stderr) == limits


def test_a_rerun_decides_where_the_slice_is_too_short(bisect):
    assert bisect(INCIDENT=["short"])["verified"]


def test_an_incurable_warning_does_not_undo_a_cure(bisect):
    answer = bisect(INCIDENT=["a"], WARNING=["hopeless"])
    assert answer["verified"]
    assert "hopeless" in answer["warnings"][0]


def test_a_failed_reference_leaves_the_cure_standing(bisect):
    answer = bisect(INCIDENT=["a"], reference_status=1)
    assert answer["verified"]
    assert "not compared" in answer["reason"]


@pytest.mark.parametrize(
    ("story", "reason"),
    [
        ({}, "nothing to fix"),
        ({"INCIDENT": ["hopeless"]}, "because hopeless"),
        ({"WARNING": ["hopeless"]}, "because hopeless"),
        ({"INCIDENT": ["stubborn"]}, "adds no site"),
        ({"WARNING": ["stubborn"]}, "adds no site"),
        ({"INCIDENT": ["crash"]}, "killed by signal"),
        ({"INCIDENT": ["a"], "loss": 1.2}, "1.2 against 1 in fp32"),
        ({"INCIDENT": ["a"], "loss": "NaN"}, "NaN against 1 in fp32"),
        ({"INCIDENT": ["a"], "promoted": 0}, "no op in fp32"),
        ({"INCIDENT": ["a"], "status": 4}, "status 4"),
        ({"INCIDENT": ["a"], "reference_overflows": True}, "only puts the fault off"),
        ({"INCIDENT": ["a"], "losses": [2.0] * 10 + [0.4] * 30 + [1.1] * 20}, "left its course at about step 40"),
        ({"INCIDENT": ["a"], "early_losses": [0.4] * 30 + [2.0] * 9, "fault": {"step": 39}}, "before any value was"),
    ],
)
def test_is_not_verified(bisect, story, reason):
    answer = bisect(**story)
    assert not answer["verified"]
    assert reason in answer["reason"]


@pytest.mark.parametrize(("reference_status", "cures"), [(0, True), (1, False)])
def test_the_program_decides_whether_rounding_before_the_slice_is_the_cause(bisect, reference_status, cures):
    fault = {"kind": "KIND_INF", "dtype": "bfloat16"}
    answer = bisect(INCIDENT=["hopeless"], fault=fault, reference_status=reference_status)
    assert (answer["verified"], answer["fp32_cures"], answer["runs"]) == (False, cures, 2)


def test_stops_at_the_limit_of_runs(bisect):
    answer = bisect("--max-runs", "2", INCIDENT=["a", "b"])
    assert (answer["verified"], answer["runs"]) == (False, 2)


def test_replay_gets_the_flags_and_torchs_libraries(bare_package):
    install_replay(bare_package, "import os, sys; print(*sys.argv[1:], os.environ['LD_LIBRARY_PATH'], sep='|')")
    flags = ["replay", "--dtype", "bf16", "--dtype", "fp64", "--json"]
    *arguments, libraries = bare_package(*flags).stdout.split("|")
    assert arguments == [*flags, "nanhound-out"]
    assert libraries.startswith(str(bare_package.folder / "site packages/torch/lib"))


@pytest.mark.parametrize("arguments", [["replay", "out"], ["bisect", "out"], ["bisect", "--", "true"]])
@pytest.mark.parametrize("version", ["2.14.1+cpu", "2.11.0a0+b558c98.nv26.1"])
def test_another_torch_gets_the_rebuild_command(bare_package, arguments, version):
    (bare_package.folder / "site packages/torch/version.py").write_text(f"__version__ = '{version}'\n")
    result = bare_package(*arguments)
    assert result.returncode == 2
    assert f"no build for torch {version}" in result.stderr
    assert "pip install --force-reinstall" in result.stderr
