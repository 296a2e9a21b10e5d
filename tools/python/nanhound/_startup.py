"""The life of a process under `nanhound run`: tracing starts with `import torch` and ends at exit."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nanhound._imports import after_import

_started = False


def arm() -> None:
    after_import("torch", _start)
    # The first to be registered runs last, after the program's own clean-up.
    atexit.register(_finish_at_exit)


def _start(_torch: ModuleType) -> None:
    global _started
    import json

    from nanhound import _native, _session

    try:
        _session.start(json.loads(os.environ["NANHOUND_OPTIONS"]))
    except _native.Unavailable as problem:
        print(f"nanhound: not tracing: {problem}", file=sys.stderr)
        gap = {"what": "every op: the tracer could not start", "count": 1, "remedy": str(problem)}
        _record({"summary": {"finished": True, "coverage": {"unchecked": [gap]}}})
        return
    _started = True
    os.register_at_fork(after_in_child=_session.restart_in_child)
    after_import("multiprocessing.process", _finish_children)


def _finish_children(process: ModuleType) -> None:
    """A multiprocessing child catches its own exceptions, and skips atexit if it was forked."""
    from nanhound import _session
    from nanhound._patching import wrap

    @wrap(process.BaseProcess, "_bootstrap")
    def bootstrap(original: Callable[..., int], self: Any, /, *args: Any, **kwargs: Any) -> int:
        run = self.run
        own_run = {"run": run} if "run" in vars(self) else {}
        failure: BaseException | None = None

        def watched_run() -> None:
            nonlocal failure
            # The process must stay fit to be pickled.
            del self.run
            vars(self).update(own_run)
            try:
                run()
            except SystemExit as leaving:
                # torch.multiprocessing exits from the handler of the real exception.
                failure = leaving.__context__ if leaving.code else None
                raise
            except Exception as error:
                failure = error
                raise

        self.run = watched_run
        try:
            return original(self, *args, **kwargs)
        finally:
            _session.stop(failure)


def _finish_at_exit() -> None:
    # At an interactive prompt, an exception does not end the program.
    interactive = hasattr(sys, "ps1") and (sys.flags.interactive or sys.argv == [""])
    error = None if interactive else getattr(sys, "last_value", None)
    if _started:
        from nanhound import _session

        _session.stop(error)
    elif isinstance(error, Exception):
        _record_early_error(error)


def _record_early_error(error: Exception) -> None:
    import json

    from nanhound import _describe

    # A helper script that fails before importing torch is the program's own business.
    if json.loads(os.environ.get("NANHOUND_OPTIONS", "{}")).get("runner_pid") not in (os.getppid(), str(os.getppid())):
        return
    if finding := _describe.lone_finding(error):
        _record({"finding": finding})


def _record(record: dict[str, object]) -> None:
    import json
    import subprocess

    from nanhound._launch import COMMAND

    subprocess.run([COMMAND, "record"], input=json.dumps(record).encode(), check=False)
