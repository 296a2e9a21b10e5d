"""Copies shared libraries into the installed package, under file and symbol names that only nanhound uses.

usage: make_private.py PATCHELF NM PACKAGE LIBRARY...

The tracer lives in other people's processes, where the loader binds each symbol to the first library that has its name.
TensorFlow and others put their own protobuf and Abseil there, and a mix of two versions crashes. Once ours are renamed,
neither side can bind to the other, whichever was loaded first.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PREFIX = "nanhound_"
USERS = ("bin/*", "lib/libnanhound.so", "lib/libnanhound_preload.so", "lib/torch-*/*")
# The libraries also export templates of the standard library, which are the same everywhere and may be shared.
PRIVATE_SYMBOL = re.compile("protobuf|absl|nlohmann|utf8_range|^XXH", re.IGNORECASE)


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def private_symbols(nm: str, file: Path) -> set[str]:
    listed = output(nm, "--dynamic", "--portability", file).splitlines()
    names = (line.split()[0].partition("@")[0] for line in listed)
    # An install over an earlier one finds the unchanged programs renamed already.
    return {name for name in names if PRIVATE_SYMBOL.search(name) and not name.startswith(PREFIX)}


def main(patchelf: str, nm: str, package: Path, libraries: list[Path]) -> None:
    if "--rename-dynamic-symbols" not in subprocess.run([patchelf, "--help"], capture_output=True, text=True).stderr:
        sys.exit(f"{patchelf} is older than 0.18; get a newer one with: pip install --upgrade patchelf")
    file_names = {library.name: "lib" + PREFIX + library.name.removeprefix("lib") for library in libraries}
    copies = [Path(shutil.copyfile(library, package / "lib" / file_names[library.name])) for library in libraries]
    replacements = [word for pair in file_names.items() for word in ("--replace-needed", *pair)]
    for file in copies:
        output(patchelf, "--set-soname", file.name, file)
    for file in copies + [user for pattern in USERS for user in package.glob(pattern)]:
        output(patchelf, *replacements, file)
        # This also drops the folders of the machine that built it.
        output(patchelf, "--set-rpath", f"$ORIGIN/{os.path.relpath(package / 'lib', file.parent)}", file)
        if private := private_symbols(nm, file):
            with tempfile.NamedTemporaryFile("w") as names:
                names.writelines(f"{name} {PREFIX}{name}\n" for name in sorted(private))
                names.flush()
                output(patchelf, "--rename-dynamic-symbols", names.name, file)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), [Path(path) for path in sys.argv[4:]])
