#!/usr/bin/env python3
"""Installs the wheel of dist/ in a fresh environment for each torch, outside the checkout, and tests it there."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from versions import RELEASES

ROOT = Path(__file__).resolve().parents[2]
UV = ROOT / "build/wheel/venv/bin/uv"
# What a new version of torch, or the wheel's own toolchain, is most likely to break.
TESTS = (
    "tests/tracer/hook",
    "tests/tracer/damage",
    "tests/tracer/api",
    "tests/tracer/instability/test_samples.py",
    "tests/programs/test_compiled_graphs.py",
    "tests/programs/test_frameworks.py",
    "tests/programs/test_install.py",
)
CASES = ("mapped_large", "float8", "gemma_residual", "vae_decode", "t5_feed", "adam", "label_out_of_range")


def check(wheel: Path, release: str, with_tests: bool, folder: Path) -> None:
    programs = folder / "venv/bin"
    python, nanhound = programs / "python", programs / "nanhound"

    def run(*command: str | Path, status: int = 0, **variables: str) -> None:
        ended = subprocess.run(command, cwd=folder, env={**os.environ, **variables}).returncode
        if ended != status:
            sys.exit(f"torch {release}: {' '.join(map(str, command))} exited with {ended}, not {status}")

    run(sys.executable, "-m", "venv", programs.parent)
    wanted = ("--compile-bytecode", "-r", str(ROOT / "requirements-dev.txt")) if with_tests else ("numpy",)
    run(UV, "pip", "install", "--quiet", "--no-cache", "--python", python, f"torch=={release}", *wanted)

    # A system with no compiler, and with the oldest libstdc++ that the wheel's tag allows.
    bare: dict[str, Any] = {"PATH": str(programs), "LD_LIBRARY_PATH": str(ROOT / "build/wheel/extras/lib")}
    start = time.monotonic()
    run(python, "-m", "pip", "install", "--quiet", "--no-index", wheel, **bare)
    print(f"torch {release}: the wheel was installed in {time.monotonic() - start:.1f} s", flush=True)
    run(nanhound, "doctor", **bare)
    run(nanhound, "run", "--", python, shutil.copy(ROOT / "examples/overflow.py", folder), status=3, **bare)
    run(nanhound, "replay", **bare)
    if with_tests:
        run(python, "-m", "pytest", "--quiet", "--numprocesses=auto", "--maxprocesses=8", *(ROOT / t for t in TESTS))
        run(python, ROOT / "tests/opinfo_sweep.py", "--no-replay", "--sample", "40")
        run(python, ROOT / "tests/check_cases.py", "--replay", "--bisect", *CASES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", nargs="+", choices=RELEASES, default=list(RELEASES), help="check only these")
    versions = parser.parse_args().torch
    wheels = sorted((ROOT / "dist").glob("*.whl"), key=lambda path: path.stat().st_mtime)
    if not wheels or not UV.exists():
        sys.exit("Build the wheel first, with: make wheel")
    for version in versions:
        with tempfile.TemporaryDirectory() as folder:
            # The versions between the ends trace only the demo.
            check(wheels[-1], RELEASES[version], version in (versions[0], versions[-1]), Path(folder))


if __name__ == "__main__":
    main()
