"""Under pytest, an incident must not change a test's outcome, and only the findings of failed tests are of use."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nanhound import _errors
from nanhound._native import Library, encode
from nanhound._patching import wrap


class Tests:
    def __init__(self, tracer: Library, after_each: Callable[[], None]) -> None:
        self._tracer = tracer
        self._after_each = after_each
        # pytest leaves a failed test's exception where Python leaves the one that ends the program.
        self._last_error_id = 0

    def is_of_a_test(self, error: BaseException | None) -> bool:
        return id(error) == self._last_error_id

    def hook(self, runner: ModuleType) -> None:
        """`runner` is _pytest.runner, which calls this for the setup, the body and the teardown of each test."""

        @wrap(runner, "call_and_report")
        def call_and_report(original: Callable[..., Any], item: Any, when: str, /, *args: Any, **kwargs: Any) -> Any:
            self._tracer.begin_test(encode(item.nodeid))
            failed = False
            try:
                report = original(item, when, *args, **kwargs)
                failed = report.failed
                if when == "call" and (error := getattr(sys, "last_value", None)) is not None:
                    self._last_error_id = id(error)
                    if failed:
                        _errors.report(error)
                return report
            finally:
                self._tracer.end_test(failed)
                self._after_each()
