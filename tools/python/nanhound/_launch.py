"""The `nanhound` console script: it becomes the C++ command, without importing torch."""

import importlib.util
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

COMMAND = Path(__file__).resolve().parent / "bin" / "nanhound"


def command_environment() -> dict[str, str]:
    """It tells the command of this Python and its torch, which need not lie beside the package."""
    environment = {**os.environ, "NANHOUND_PYTHON": sys.executable}
    torch = importlib.util.find_spec("torch")
    if torch is not None and torch.origin is not None:
        environment["NANHOUND_TORCH"] = str(Path(torch.origin).parent)
    return environment


def main() -> NoReturn:
    # Python ignores these at start-up, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(COMMAND, ["nanhound", *sys.argv[1:]], command_environment())
    except OSError as error:
        print(f"nanhound: cannot run {COMMAND}: {error.strerror}. Install nanhound again.", file=sys.stderr)
        sys.exit(2)
