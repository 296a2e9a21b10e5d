import subprocess
import sys

from support import ROOT


def test_a_seeded_sample_of_opinfos_is_unchanged_and_round_trips(device):
    sweep = [sys.executable, ROOT / "tests/opinfo_sweep.py", "--device", device, "--sample", "40", "-j", "1"]
    result = subprocess.run(sweep, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_sweep_goes_on_from_its_journal(tmp_path):
    def sweep(*arguments):
        command = [sys.executable, ROOT / "tests/opinfo_sweep.py", "-j", "1", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True)

    journal = ["--journal", tmp_path / "journal"]
    sweep("lgamma", *journal)
    resumed = sweep("lgamma", "erfinv", *journal)
    assert "erfinv" in resumed.stderr
    assert "lgamma" not in resumed.stderr
    assert resumed.stdout == sweep("lgamma", "erfinv").stdout
    journal[1].write_text(journal[1].read_text().replace('"cpu"', '"cuda"'))
    assert "lgamma" in sweep("lgamma", *journal).stderr
