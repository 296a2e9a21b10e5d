"""`nanhound.compare()`, which does for a function what `nanhound compare` does for a command."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nanhound._findings import TraceError, ask_json
from nanhound._trace import save_step


@dataclass(frozen=True)
class Comparison:
    """`raw` is all of `nanhound compare --json`, and `sites` are its ranked entries."""

    agrees: bool
    step: int
    sites: tuple[dict[str, Any], ...]
    raw: dict[str, Any] = field(repr=False, compare=False)


def compare(
    source: Callable[[], object] | str | os.PathLike[str],
    *,
    step: int = 0,
    output: str | os.PathLike[str] = "nanhound-out",
) -> Comparison:
    """Compares a training step with fp32: that of a saved run, or one that the function makes.

    The function is called once, and runs to its end. Its `step`, counted from 0, is saved in `output`. If it steps no
    optimizer, step 0 is all that it does. Raises TraceError if there is no such step, or it cannot be run again.
    """
    if callable(source):
        with save_step(output, step) as saved:
            source()
        if saved.path is None or not saved.findings:
            raise TraceError(f"the function made no step {step}")
        source = saved.path
    raw = ask_json("compare", os.path.abspath(source))
    return Comparison(raw["agrees"], raw["step"], tuple(raw["sites"]), raw)
