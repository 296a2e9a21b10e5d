"""Writes to a run's traces with no tracer, through the command. It must work on any Python from 3.7 on."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
from typing import Any

from nanhound._launch import COMMAND


def write(options: dict[str, Any], record: dict[str, Any]) -> None:
    """Both are in JSON form: a pb::Options, and a pb::Record with a finding or a summary."""
    environment = {name: os.environ[name] for name in ("RANK", "WORLD_SIZE") if name in os.environ}
    environment["NANHOUND_OPTIONS"] = json.dumps(options)
    quiet = subprocess.DEVNULL
    with contextlib.suppress(OSError):
        text = json.dumps(record).encode()
        subprocess.run([COMMAND, "record"], input=text, env=environment, stdout=quiet, stderr=quiet, check=False)


def blind_spot(options: dict[str, Any], what: str, remedy: str) -> None:
    """From then on, the run is not called clean."""
    remedy = remedy.encode(errors="replace").decode()
    gap = {"what": what, "count": 1, "remedy": remedy, "blinding": True}
    write(options, {"summary": {"coverage": {"unchecked": [gap]}}})


def not_started(options: dict[str, Any], cause: str) -> None:
    # The run may last for hours, so say it now too; but a child's stderr may be its parent's to read. And if
    # descriptor 2 is not inheritable, stderr was closed and this is one of the program's files.
    with contextlib.suppress(OSError):
        if is_main_process(options) and os.get_inheritable(2):
            os.write(2, f"nanhound: not tracing: {cause}\n".encode(errors="replace"))
    blind_spot(options, "every op, since the tracer could not start", cause)


def is_main_process(options: dict[str, Any]) -> bool:
    return int(options.get("runner_pid", 0)) == os.getppid()
