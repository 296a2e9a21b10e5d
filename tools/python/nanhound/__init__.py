"""Finds the op where a PyTorch run went NaN.

`with nanhound.watch():` watches a block, `with nanhound.trace():` traces one, and `nanhound.load(path)` reads a trace.
"""

import importlib

# Every process of a traced run imports this file, so the rest is imported on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from nanhound._findings import Coverage, Finding, Gap, Run, Source, TraceError, load
    from nanhound._trace import Incident, Trace, trace, watch

__all__ = ["Coverage", "Finding", "Gap", "Incident", "Run", "Source", "Trace", "TraceError", "load", "trace", "watch"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'nanhound' has no attribute {name!r}")
    home = "_trace" if name in ("Incident", "Trace", "trace", "watch") else "_findings"
    return getattr(importlib.import_module(f"nanhound.{home}"), name)
