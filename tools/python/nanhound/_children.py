"""Under `nanhound run`, traces the processes that fork and multiprocessing start, and those that skip atexit."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nanhound import _session
from nanhound._imports import after_import
from nanhound._inspect import attributes
from nanhound._patching import wrap

_SECONDS_TO_FINISH = 5


def follow() -> None:
    os.register_at_fork(after_in_child=_session.restart_in_child)
    after_import("multiprocessing.process", _finish_children)
    wrap(os, "_exit")(_finish_before_exit)


def _finish_before_exit(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """A watchdog calls os._exit() because the job hangs, and then the tracer may hang too."""
    if _session.options() is not None:
        closer = threading.Thread(target=_session.stop, daemon=True)
        closer.start()
        closer.join(_SECONDS_TO_FINISH)
    original(*args, **kwargs)


def _finish_children(process: ModuleType) -> None:
    """A multiprocessing child catches its own exceptions, and skips atexit if it was forked."""

    @wrap(process.BaseProcess, "_bootstrap")
    def bootstrap(original: Callable[..., int], self: Any, /, *args: Any, **kwargs: Any) -> int:
        fields = attributes(self)
        own_run = {"run": fields["run"]} if "run" in fields else {}
        failure: BaseException | None = None

        def watched_run() -> None:
            nonlocal failure
            # The process must stay fit to be pickled.
            del fields["run"]
            fields.update(own_run)
            try:
                self.run()
            except SystemExit as leaving:
                # torch.multiprocessing exits from the handler of the real exception.
                failure = leaving.__context__ if leaving.code else None
                raise
            except Exception as error:
                failure = error
                raise

        fields["run"] = watched_run
        try:
            return original(self, *args, **kwargs)
        finally:
            _session.stop(failure)
