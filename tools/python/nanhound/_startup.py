"""The life of a process under `nanhound run`: tracing starts with `import torch` and ends at exit.

Every Python process of the run imports this, whatever its version from 3.7 on. One that never imports torch must run
as if nanhound were absent, so nothing more is imported until then.
"""

from __future__ import annotations

import atexit
import os
import sys

from nanhound._imports import after_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

# Read now, since the program may change its environment.
_OPTIONS = os.environ.get("NANHOUND_OPTIONS", "{}")
_FIRST_PID = os.getpid()
_tried = False
_started = False


def arm() -> None:
    after_import("torch", _start)
    # The first to be registered runs last, after the program's own clean-up.
    atexit.register(_finish_at_exit)


def _options() -> dict[str, Any]:
    import json

    options: dict[str, Any] = json.loads(_OPTIONS)
    return options


def _has_pytorch() -> bool:
    """A module of the program's own, or a mock, may be called torch too."""
    return type(sys.modules.get("torch._C")) is type(sys)


def _start(_torch: ModuleType) -> None:
    global _tried, _started
    if not _has_pytorch():
        return
    _tried = True
    if sys.version_info < (3, 10):  # noqa: UP036 - a child may have any Python
        _give_up(f"nanhound needs Python 3.10 or later, and this is {sys.version.split()[0]}")
        return
    try:
        from nanhound import _native

        # This comes first, since the other modules may not even import under another torch.
        if _native.tracer().run_id():
            return  # A LibTorch program that embeds Python has been traced from its start.
        from nanhound import _children, _describe, _session

        _describe.first_pid = _FIRST_PID
        _session.start(_options())
        _started = True
        _children.follow()
    except Exception as error:
        known = type(error).__name__ == "Unavailable"
        _give_up(str(error) if known else f"{type(error).__name__}: {error}; try nanhound doctor")


def _give_up(cause: str) -> None:
    from nanhound import _record

    _record.not_started(_options(), cause)


def _finish_at_exit() -> None:
    # At an interactive prompt, an exception does not end the program.
    interactive = hasattr(sys, "ps1") and (sys.flags.interactive or sys.argv == [""])
    error = None if interactive else getattr(sys, "last_value", None)
    if _started:
        from nanhound import _session

        _session.stop(error)
        return
    if not _tried and "torch" in sys.modules and _has_pytorch():
        _give_up("another import hook loaded torch past nanhound's; import torch before installing that hook")
    if isinstance(error, Exception) and sys.version_info >= (3, 10):
        _record_early_error(error)


def _record_early_error(error: Exception) -> None:
    from nanhound import _describe, _record

    # A helper script that fails before importing torch is the program's own business.
    finding = _describe.lone_finding(error) if _record.is_main_process(_options()) else None
    if finding is not None:
        _record.write(_options(), {"finding": finding})
