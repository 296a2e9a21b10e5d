"""Prints what Torch.cmake needs to know about some torches, as JSON.

usage: find_torch.py [FOLDER...]

With no folder, it looks for the torch of the environment that nanhound is being installed into.
"""

import json
import os
import runpy
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

OLDEST = (2, 9)
build_name = runpy.run_path(str(Path(__file__).parents[1] / "tools/python/nanhound/_builds.py"))["build_name"]
PRINT_TORCH = "import importlib.util; print(importlib.util.find_spec('torch').origin, end='')"


def pythons() -> Iterator[Path]:
    """pip builds with the environment's own Python. uv builds in another one, so follow its way of choosing."""
    yield Path(sys.executable)
    on_path = [Path(folder, "python3") for folder in os.get_exec_path()]
    yield from (python for python in on_path if (python.parent.parent / "pyvenv.cfg").exists())
    if "CONDA_PREFIX" in os.environ:
        yield Path(os.environ["CONDA_PREFIX"], "bin/python3")
    # The build runs in the source folder. The shell's variable still says where the user is.
    start = Path(os.environ.get("PWD", "."))
    yield from (folder / ".venv/bin/python3" for folder in (start, *start.parents))
    yield from on_path


def installed_torch() -> Path:
    for python in filter(Path.exists, pythons()):
        # -E looks past pip's build isolation.
        found = subprocess.run([python, "-E", "-c", PRINT_TORCH], capture_output=True, text=True, cwd="/")
        if found.returncode == 0 and Path(found.stdout).with_name("version.py").exists():
            return Path(found.stdout).parent
    sys.exit(
        "it is built against your own torch, and none was found. Install torch first and activate its environment, "
        "or set NANHOUND_TORCH to torch's folder."
    )


def versions(folder: Path) -> tuple[str, int]:
    """Of torch, and the major one of its CUDA, or 0."""
    if (folder / "version.py").exists():
        facts = runpy.run_path(str(folder / "version.py"))
        return facts["__version__"], int((facts["cuda"] or "0").split(".")[0])
    if (folder / "build-version").exists():
        version = (folder / "build-version").read_text().strip()
        return version, int(version.partition("+cu")[2][:2] or 0)
    sys.exit(f"{folder} is neither the Python package torch nor an unpacked LibTorch.")


def main(arguments: list[str]) -> None:
    folders = [Path(argument).absolute() for argument in arguments] or [installed_torch()]
    torches, cudas = zip(*map(versions, folders), strict=True)
    for version in torches:
        if tuple(map(int, version.split(".")[:2])) < OLDEST:
            sys.exit(f"it needs torch {OLDEST[0]}.{OLDEST[1]} or later, and this is torch {version}.")
    names = ";".join(map(build_name, torches))
    print(json.dumps({"names": names, "folders": ";".join(map(str, folders)), "cuda_major": min(cudas)}))


if __name__ == "__main__":
    main(sys.argv[1:])
