"""Finds where one training iteration ends and the next begins."""

from __future__ import annotations

from collections.abc import Callable, Hashable


class StepCounter:
    """An iteration ends once each optimizer of the last one has stepped, or when one steps a second time."""

    def __init__(self, end_step: Callable[[], None]) -> None:
        self._end_step = end_step
        self._expected: set[Hashable] = set()
        self._stepped: set[Hashable] = set()
        self._stepping: set[Hashable] = set()
        self._scaler_pending = False

    def expect(self, optimizers: set[Hashable]) -> None:
        """For the first iteration, which has no last one to go by."""
        self._expected |= optimizers

    def enter(self, optimizer: Hashable) -> None:
        """Calls nest, as when a GradScaler or a subclass calls the real step."""
        if optimizer in self._stepped:
            self._close()
        self._stepping.add(optimizer)

    def leave(self, optimizer: Hashable) -> None:
        if optimizer in self._stepping:
            self._stepping.remove(optimizer)
            self._stepped.add(optimizer)
            self._close_if_complete()

    def is_stepping(self, optimizer: Hashable) -> bool:
        return optimizer in self._stepping

    def dismiss(self, optimizer: Hashable) -> None:
        """It steps only inside another's step, so it is not waited for."""
        self._expected.discard(optimizer)

    def await_scaler(self) -> None:
        """The iteration lasts until the GradScaler's update."""
        self._scaler_pending = True

    def scaler_updated(self) -> None:
        self._scaler_pending = False
        self._close_if_complete()

    def _close_if_complete(self) -> None:
        if self._stepped and self._expected <= self._stepped and not self._scaler_pending:
            self._close()

    def _close(self) -> None:
        self._expected, self._stepped = self._stepped, set()
        self._end_step()
