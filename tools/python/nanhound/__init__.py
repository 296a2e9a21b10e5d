"""Finds the op where a PyTorch run went NaN.

`with nanhound.watch():` watches a block, `with nanhound.trace():` traces one, and `nanhound.load(path)` reads a trace.
`nanhound.compare(function)` compares a step with fp32.
"""

import importlib

# Every process of a traced run imports this file, so the rest is imported on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from nanhound._compare import Comparison, compare
    from nanhound._findings import Coverage, Finding, Gap, Run, Source, TraceError, load
    from nanhound._tensorboard import write_tensorboard
    from nanhound._trace import Incident, Trace, trace, watch

__all__ = [
    "Comparison",
    "compare",
    "Coverage",
    "Finding",
    "Gap",
    "Incident",
    "Run",
    "Source",
    "Trace",
    "TraceError",
    "load",
    "trace",
    "watch",
    "write_tensorboard",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'nanhound' has no attribute {name!r}")
    homes = {
        "_trace": ("Incident", "Trace", "trace", "watch"),
        "_compare": ("Comparison", "compare"),
        "_tensorboard": ("write_tensorboard",),
    }
    home = next((module for module, names in homes.items() if name in names), "_findings")
    return getattr(importlib.import_module(f"nanhound.{home}"), name)
