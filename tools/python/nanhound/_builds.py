"""Which build of the tracer fits a torch. proto/base/torch_version.h does the same for C++, and says why.

CMake runs this file by itself to name a build, so it imports nothing of the package.
"""

import re


def build_name(torch_version: str) -> str:
    release = re.fullmatch(r"([0-9]+\.[0-9]+)\.[0-9]+\+(cpu|cu[0-9]+)", torch_version)
    return release[1] if release else torch_version
