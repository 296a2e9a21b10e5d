"""A trial can save, rotate and delete as it likes, and the user's files stay as they were."""

import json
import os
import signal
import subprocess
import sys

import pytest

PRELUDE = """
import ctypes, os, shutil
from pathlib import Path
os.chdir("job")
model, old = Path("model.pt"), Path("old")
"""

# Each does what jobs do, and checks that it sees the result.
HABITS = {
    "overwrite": 'model.write_text("newer"); assert (model.read_text(), model.stat().st_size) == ("newer", 5)',
    "append": 'open(model, "a").write("+"); assert model.read_text() == "mine+"',
    "truncate": 'os.truncate(model, 1); assert model.read_text() == "m"',
    "replace": 'Path("t").write_text("new"); os.replace("t", model); assert model.read_text() == "new"\n'
    'assert not os.path.exists("t")',
    "back up": 'model.rename("bak"); assert not model.exists(); open(model, "x").write("new")\n'
    'assert (Path("bak").read_text(), model.read_text()) == ("mine", "new")',
    "delete": "model.unlink(); assert not model.exists() and not os.access(model, os.R_OK)",
    "rotate": 'shutil.rmtree(old); assert not old.exists(); old.mkdir(); assert not (old / "a").exists()',
    "new folder": 'os.makedirs("t/u"); Path("t/u/a").write_text("new"); os.rename("t", "v")\n'
    'assert Path("v/u/a").read_text() == "new"',
    "swap folders": 'old.rename("older"); os.mkdir("t"); Path("t/a").write_text("new"); os.rename("t", old)\n'
    'assert (Path("older/a").read_text(), Path("old/a").read_text()) == ("mine", "new")',
    "symbolic link": 'Path("latest").write_text("new"); assert model.read_text() == "new"',
    "hard link": 'os.link(model, "same"); Path("same").write_text("new")',
    "shell": 'assert os.system("echo new > model.pt && mv model.pt b && rm -r old && grep -q new b") == 0',
    "C library": 'os.write(ctypes.CDLL(None).creat(b"model.pt", 0), b"new"); assert model.read_text() == "new"',
    "safetensors": 'import numpy, safetensors.numpy as s; s.save_file({"a": numpy.ones(1)}, model); s.load_file(model)',
    "own stderr": 'open("/dev/stderr", "a").write("text"); open("/dev/null", "w").write("text")',
}


@pytest.fixture
def job(tmp_path):
    folder = tmp_path / "job"
    (folder / "old").mkdir(parents=True)
    for name in ("model.pt", "old/a"):
        (folder / name).write_text("mine")
    (folder / "latest").symlink_to("model.pt")
    return folder


def state(folder):
    files = {path: (path.read_text(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}
    return sorted(folder.rglob("*")), files


def skip_if_unguarded(text):
    if "cannot guard your files" in text:
        pytest.skip("this system has no seccomp notification")


@pytest.mark.parametrize("habit", HABITS)
def test_the_trial_sees_its_changes_and_the_user_does_not(bare_package, job, habit):
    before = state(job)
    result = bare_package("bisect", "--", sys.executable, "-c", f"{PRELUDE}{HABITS[habit]}\nprint('all', 'done')")
    skip_if_unguarded(result.stderr)
    assert "all done" in result.stderr
    assert state(job) == before


def test_allow_writes_lifts_the_guard(bare_package, job):
    result = bare_package("bisect", "--json", "--allow-writes", "--", sys.executable, "-c", PRELUDE + "model.unlink()")
    assert "free to change" in json.loads(result.stdout)["files"]
    assert not (job / "model.pt").exists()


def test_an_interrupted_trial_leaves_nothing(bare_package, job):
    before = state(job)
    code = (
        PRELUDE
        + 'model.write_text("new"); Path("made").touch(); print("ready", flush=True); import time; time.sleep(99)'
    )
    command = [bare_package.path, "bisect", "--", sys.executable, "-c", code]
    with subprocess.Popen(command, cwd=job.parent, stderr=subprocess.PIPE, text=True) as process:
        seen = "".join(iter(process.stderr.readline, "ready\n"))
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM
    skip_if_unguarded(seen)
    assert state(job) == before


@pytest.mark.parametrize("saving", ["torch.save(1, 'new.pt')", "open('model.pt', 'w')", "os.remove('old/a')"])
def test_with_no_guard_a_trial_stops_before_it_saves(job, tmp_path, saving):
    before = state(job)
    notes = tmp_path / "notes"
    notes.mkdir()
    trial = {"folder": str(notes), "stop_before_saving": True}
    code = f"import os, torch; from nanhound import _trial; _trial.start({trial}); {saving}; os.abort()"
    subprocess.run([sys.executable, "-c", code], cwd=job, check=True, env={**os.environ, "OMP_NUM_THREADS": "1"})
    assert (notes / "stopped").read_text().strip() in saving
    assert state(job) == before
