"""The step log holds only tensors and numbers, so the other arguments of a graph or a kernel wait here."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

Call = TypeVar("Call", bound=Hashable)

_MOST_CALLS = 4096


class KnownCalls(Generic[Call]):
    """Equal calls get one number. The oldest are forgotten."""

    def __init__(self) -> None:
        self._numbers: dict[Call, int] = {}
        self._calls: dict[int, Call] = {}
        self._last_number = 0

    def number(self, call: Call) -> int:
        if (number := self._numbers.get(call)) is None:
            if len(self._calls) == _MOST_CALLS:
                del self._numbers[self._calls.pop(next(iter(self._calls)))]
            number = self._last_number = self._last_number + 1
            self._numbers[call], self._calls[number] = number, call
        return number

    def __getitem__(self, number: int) -> Call:
        return self._calls[number]

    def clear(self) -> None:
        self._numbers.clear()
        self._calls.clear()
