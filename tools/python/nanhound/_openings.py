"""Limits how often a graph with non-finite results is run again op by op."""

from __future__ import annotations

ONLY_MASKS = 1  # A signature; see tracer/step_log/step_checks.h.

# Opening a call costs several calls' time, and results that hold a mask are non-finite every time. So each pattern of
# non-finite results is opened this often, which is enough for a few steps of a graph that all layers share.
_MOST_OPENINGS = 256
_CALLS_PER_FURTHER_OPENING = 50
_MOST_OPENINGS_FOR_MASKS = 4


class Openings:
    """Those that one graph has left."""

    def __init__(self) -> None:
        self._left: dict[int, float] = {}  # By signature.

    def take(self, signature: int) -> bool:
        if signature == ONLY_MASKS:
            left = self._left.get(signature, _MOST_OPENINGS_FOR_MASKS)
        else:
            left = self._left.get(signature, _MOST_OPENINGS) + 1 / _CALLS_PER_FURTHER_OPENING
        self._left[signature] = left - (left >= 1)
        return left >= 1
