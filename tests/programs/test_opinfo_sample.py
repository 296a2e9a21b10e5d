import subprocess
import sys

from support import ROOT


def test_a_seeded_sample_of_opinfos_is_unchanged_and_round_trips(device):
    sweep = [sys.executable, ROOT / "tests/opinfo_sweep.py", "--device", device, "--sample", "40", "-j", "1"]
    result = subprocess.run(sweep, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
