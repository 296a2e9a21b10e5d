import json
import os
import resource
import signal
import sys

import pytest

RECORD = """
import os, subprocess, sys
subprocess.run([os.environ["COMMAND"], "record"], input={record!r}, text=True, check=True)
sys.exit({status})
"""


def recording(finding, status):
    return RECORD.format(record=json.dumps({"finding": finding}), status=status)


def test_streams_and_status_pass_through(nanhound):
    result = nanhound.python("import sys; print(sys.stdin.read().upper()); sys.exit(7)", input="abc")
    assert (result.returncode, result.stdout) == (7, "ABC\n")


def test_arguments_reach_the_program_unchanged(nanhound):
    words = ["", "[a,b]", "--", "--json", "-o", "é ü"]
    result = nanhound("run", "--", sys.executable, "-c", "import sys; print(sys.argv[1:])", *words)
    assert result.stdout == f"{words}\n"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSEGV])
def test_death_by_signal_passes_through(nanhound, number):
    assert nanhound.python(f"import os; os.kill(os.getpid(), {int(number)})").returncode == -number


@pytest.mark.parametrize(
    ("finding", "expected"),
    [
        ({"kind": "KIND_OVERFLOW"}, 3),
        ({"kind": "KIND_BAD_INPUT"}, 3),
        ({"kind": "KIND_OVERFLOW", "severity": "WARNING"}, 5),
        ({"kind": "KIND_PROGRAM_ERROR"}, 5),
    ],
)
def test_only_a_numeric_incident_changes_the_status(bare_package, finding, expected):
    result = bare_package.python(recording(finding, 5))
    assert (result.returncode, result.stdout) == (expected, "")
    assert "Cause:" in result.stderr


def test_folder_stands_for_a_run_that_saw_no_op(bare_package):
    bare_package.python(recording({"kind": "KIND_NAN"}, 0))
    assert bare_package.python("pass").returncode == 0
    shown = json.loads(bare_package("show", "--json").stdout)
    assert (shown["findings"], shown["finished"]) == ([], True)
    assert "no PyTorch op was seen" in shown["coverage"]["unchecked"][0]["what"]
    assert len(list((bare_package.folder / "nanhound-out").iterdir())) == 2


@pytest.mark.parametrize(
    "flags",
    [
        ["--bogus"],
        ["--scan", "some"],
        ["--stop-at", "last"],
        ["--window", "2 elephants"],
        ["--slice", "99999999999T"],
        ["--max-steps", "-1"],
        ["--fix", "missing.json"],
        ["--fix", ""],
        ["-o", "/dev/null/out"],
    ],
)
def test_bad_options_are_refused_before_the_program_starts(nanhound, flags):
    result = nanhound.python("print('started')", *flags)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("nanhound: ")


def test_missing_program_gives_127(nanhound):
    result = nanhound("run", "--", "no-such-program")
    assert result.returncode == 127
    assert "no-such-program" in result.stderr


@pytest.mark.parametrize(
    ("word", "mode", "status"), [("train.py", 0o755, 127), ("./train.py", 0o644, 126), ("./train.py", 0o755, 126)]
)
def test_a_script_with_no_interpreter_is_told_to_name_one(nanhound, word, mode, status):
    (nanhound.folder / "train.py").write_text("echo a shell ran it\n")
    (nanhound.folder / "train.py").chmod(mode)
    result = nanhound("run", "--", word)
    assert (result.returncode, result.stdout) == (status, "")
    assert f"needs its interpreter, as in: -- python {word}" in result.stderr


def test_a_script_that_names_its_interpreter_runs(nanhound):
    (nanhound.folder / "train.py").write_text(f"#!{sys.executable}\nprint('ran')\n")
    (nanhound.folder / "train.py").chmod(0o755)
    assert nanhound("run", "--", "./train.py").stdout == "ran\n"


def test_a_folder_that_takes_no_data_is_refused_before_the_program_starts(nanhound):
    result = nanhound.python("print('started')", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)))
    assert (result.returncode, result.stdout, "takes no data" in result.stderr) == (2, "", True)


def test_a_report_is_private_even_if_its_file_was_not(nanhound):
    page = nanhound.folder / "page.html"
    page.write_text("x" * 100_000)
    page.chmod(0o644)
    nanhound.python("pass")
    assert nanhound("report", "-o", page).returncode == 0
    assert (page.stat().st_mode & 0o777, page.read_text().strip().endswith("</html>")) == (0o600, True)


def test_options_reach_the_program(bare_package):
    code = "import os; print(os.environ['NANHOUND_OPTIONS'])"
    flags = ["-o", "é out", "--window", "1.5GiB", "--slice", "512M", "--history-every", "0", "--stop-at", "first"]
    options = json.loads(bare_package.python(code, *flags).stdout)
    assert options["output_dir"] == str(bare_package.folder / "é out")
    assert (int(options["window_bytes"]), int(options["slice_bytes"])) == (3 << 29, 1 << 29)
    assert (options["history_every"], options["stop_at_first"]) == (0, True)


def test_launcher_leaks_nothing_into_the_program(nanhound):
    code = "import json, os; print(json.dumps(dict(os.environ)))"
    variables = json.loads(nanhound.python(code, env={**os.environ, "PYTHONPATH": "/mine"}).stdout)
    assert not {"NANHOUND_PYTHON", "NANHOUND_TORCH"} & variables.keys()
    for name in ("LD_LIBRARY_PATH", "LD_PRELOAD"):
        assert variables.get(name) == os.environ.get(name)
    assert variables["PYTHONPATH"].endswith("/mine")


def test_other_programs_get_the_preload_despite_a_space_in_its_path(bare_package):
    result = bare_package("run", "--", "sh", "-c", "cat /proc/$$/maps")
    assert "libnanhound_preload.so" in result.stdout


@pytest.mark.parametrize("arguments", [["show", "--json", "missing"], ["show", "--json", "--bogus"]])
def test_errors_are_json_too(nanhound, arguments):
    result = nanhound(*arguments)
    assert result.returncode == 2
    assert json.loads(result.stdout).keys() == {"error"}


def test_doctor_passes(nanhound):
    result = nanhound("doctor")
    assert result.returncode == 0, result.stdout


def test_doctor_names_a_missing_file(bare_package):
    result = bare_package("doctor")
    assert result.returncode == 1
    assert "nanhound-replay is missing" in result.stdout
