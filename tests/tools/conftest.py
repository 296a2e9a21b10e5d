"""Fixtures that run the installed `nanhound` command."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


class Command:
    """Runs `nanhound` in a folder of its own."""

    def __init__(self, path: Path, folder: Path):
        self.path = path
        self.folder = folder

    def __call__(self, *arguments, **options):
        options = {"capture_output": True, "text": True, "timeout": 300, **options}
        return subprocess.run([self.path, *arguments], cwd=self.folder, check=False, **options)

    def python(self, code, *flags, **options):
        return self("run", *flags, "--", sys.executable, "-c", code, **options)


@pytest.fixture
def nanhound(tmp_path):
    return Command(Path(sys.executable).with_name("nanhound"), tmp_path)


@pytest.fixture
def package():
    """The installed package's folder."""
    from nanhound._launch import COMMAND

    return COMMAND.parent.parent


@pytest.fixture
def bare_package(package, tmp_path, monkeypatch):
    """The command alone, in a package folder with no tracer hooks and no nanhound-replay."""
    folder = tmp_path / "site packages" / "nanhound"
    (folder / "bin").mkdir(parents=True)
    shutil.copy(package / "bin" / "nanhound", folder / "bin")
    (folder / "lib/torch-2.11").mkdir(parents=True)
    for library in (package / "lib").glob("*.so*"):
        os.symlink(library, folder / "lib" / library.name)
    (folder.parent / "torch").mkdir()
    (folder.parent / "torch" / "version.py").write_text("__version__ = '2.11.0+cpu'\n")
    monkeypatch.setenv("COMMAND", str(folder / "bin" / "nanhound"))
    return Command(folder / "bin" / "nanhound", tmp_path)
