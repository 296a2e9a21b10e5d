#!/usr/bin/env python3
"""Builds the wheel, into dist/. It needs micromamba, and keeps what it downloads and compiles in build/wheel."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from versions import RELEASES

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "build/wheel"
TOOLS = WORK / "toolchain"
EXTRAS = WORK / "extras"  # Packages that the toolchain's own would clash with.
PYTHON = WORK / "venv/bin/python"
PYTHON_TOOLS = ("auditwheel", "cmake", "ninja", "patchelf", "scikit-build-core", "uv")
PLATFORM = "manylinux_2_28_x86_64"
# All that a build reads of a torch. Its CUDA libraries are most of the rest.
TORCH_FILES = (
    "torch/include/",
    "torch/version.py",
    *(f"torch/lib/lib{name}.so" for name in ("c10", "torch", "torch_cpu")),
)
# The user's torch brings these.
FROM_TORCH = ("libc10.so", "libtorch.so", "libtorch_cpu.so")
MOST_BYTES = 100_000_000


def run(*command: str | Path, **variables: str | Path) -> None:
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    if subprocess.run(command, env=environment).returncode != 0:
        sys.exit(f"This failed: {shlex.join(map(str, command))}")


def install_toolchain() -> None:
    recipe, copy = Path(__file__).with_name("toolchain.yml"), WORK / "toolchain.yml"
    if copy.exists() and copy.read_bytes() == recipe.read_bytes():
        return
    if shutil.which("micromamba") is None:
        sys.exit("The wheel's compiler and libraries come from conda-forge. Put micromamba on PATH.")
    create = ("micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix")
    run(*create, TOOLS, "--file", recipe)
    run(sys.executable, "-m", "venv", PYTHON.parents[1])
    run(PYTHON, "-m", "pip", "install", "--quiet", *PYTHON_TOOLS)

    # As Red Hat's toolsets do: take from an old libstdc++ all that it has, and link only the rest statically.
    # libtorch_cpu.so exports a few of those too, and the tracer binds to them there. check.py shows that it loads.
    run(*create, EXTRAS, "libstdcxx-ng=7.5", "kernel-headers_linux-64=5.14")
    (newer,) = TOOLS.glob("lib/gcc/*/*/libstdc++.a")
    (WORK / "link").mkdir(exist_ok=True)
    (WORK / "link/libstdc++.so").write_text(f'INPUT("{EXTRAS}/lib/libstdc++.so.6" "{newer}")\n')
    shutil.copy(recipe, copy)


def fetch_torch(release: str) -> Path:
    folder = WORK / f"torch-{release}"
    if not folder.exists():
        print(f"fetching the headers of torch {release}", flush=True)
        with tempfile.TemporaryDirectory(dir=WORK) as scratch:
            options = ("--quiet", "--no-deps", "--no-cache-dir", "--python-version", "3.12", "--dest", scratch)
            run(PYTHON, "-m", "pip", "download", *options, f"torch=={release}")
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wheel.extractall(scratch, [name for name in wheel.namelist() if name.startswith(TORCH_FILES)])
            Path(scratch, "torch").rename(folder)
    return folder


def build(torches: list[Path], output: Path) -> None:
    cuda = TOOLS / "targets/x86_64-linux"
    link_flags = f"-L{WORK}/link -Wl,--exclude-libs,libstdc++.a"
    settings = {
        "build-dir": WORK / "cmake",
        # So that a new torch shows all of its errors at once.
        "build.tool-args": "-k0",
        "cmake.define.CMAKE_UNITY_BUILD_BATCH_SIZE": 0,  # Each target reads LibTorch's headers only once.
        "cmake.define.NANHOUND_TORCH": ";".join(map(str, torches)),
        "cmake.define.CMAKE_PREFIX_PATH": f"{TOOLS};{cuda}",
        "cmake.define.CMAKE_IGNORE_PREFIX_PATH": "/;/usr;/usr/local",
        # bisect uses newer calls of the kernel where it finds them.
        "cmake.define.CMAKE_CXX_FLAGS": f"-isystem {EXTRAS}/x86_64-conda-linux-gnu/sysroot/usr/include",
        "cmake.define.CMAKE_EXE_LINKER_FLAGS": link_flags,
        "cmake.define.CMAKE_SHARED_LINKER_FLAGS": link_flags,
        "cmake.define.NVCC": TOOLS / "bin/nvcc",
    }
    options = [f"--config-settings={name}={value}" for name, value in settings.items()]
    run(
        PYTHON,
        *("-m", "pip", "wheel", "--verbose", "--no-build-isolation", "--no-deps", f"--wheel-dir={output}", *options),
        ROOT,
        PATH=os.pathsep.join([str(PYTHON.parent), str(TOOLS / "bin"), os.environ["PATH"]]),
        CXX=TOOLS / "bin/x86_64-conda-linux-gnu-g++",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", nargs="+", choices=RELEASES, default=list(RELEASES), help="serve only these")
    versions = parser.parse_args().torch
    WORK.mkdir(parents=True, exist_ok=True)
    install_toolchain()
    torches = [fetch_torch(RELEASES[version]) for version in versions]
    with tempfile.TemporaryDirectory() as scratch:
        build(torches, Path(scratch))
        # This refuses a wheel that needs more of the system than its tag promises.
        excluded = [word for library in FROM_TORCH for word in ("--exclude", library)]
        repair = ("repair", "--plat", PLATFORM, "--only-plat", *excluded, f"--wheel-dir={ROOT}/dist")
        run(PYTHON, "-m", "auditwheel", *repair, *Path(scratch).glob("*.whl"), PATH=PYTHON.parent)
    wheel = max((ROOT / "dist").glob("*.whl"), key=lambda path: path.stat().st_mtime)
    print(f"{wheel} has {wheel.stat().st_size / 1e6:.0f} MB, and serves torch {', '.join(versions)}")
    if wheel.stat().st_size > MOST_BYTES:
        sys.exit("That is more than a package index takes.")


if __name__ == "__main__":
    main()
