"""Tells the tracer of an exception that ends the program or a test, with what it may be about."""

from __future__ import annotations

import enum
import json
import linecache
import re
import traceback

import torch
from torch import nn

from nanhound import _describe, _native
from nanhound._patching import guarded
from nanhound._tensors import plain_float

_MOST_TENSORS = 8
# No value in a tensor makes a check raise one of these.
_NEVER_ABOUT_VALUES = (LookupError, AttributeError, NameError, TypeError, ImportError, OSError, MemoryError)
_SPEAKS_OF_DTYPES = re.compile(r"\b(same|expected|mismatch)\b.*\b(dtype|scalar type)|unscale FP16", re.IGNORECASE)


class Topic(enum.IntEnum):
    """As in tracer/damage/program_error.h."""

    VALUES = 0
    DTYPES = 1
    OTHER = 2


def _variables(error: BaseException) -> dict[str, torch.Tensor]:
    """The float tensors that the failing statement names; or else the parameters that its function was looking at."""
    frames = list(traceback.walk_tb(error.__traceback__))
    if not frames:
        return {}
    frame, first = frames[-1]
    last = getattr(traceback.extract_tb(error.__traceback__, limit=-1)[0], "end_lineno", None) or first
    words = set(re.findall(r"\w+", "".join(linecache.getlines(frame.f_code.co_filename)[first - 1 : last])))
    values = {name: value for name, value in frame.f_locals.items() if plain_float(value) is not None}
    names = [name for name in values if name in words] or [n for n in values if type(values[n]) is nn.Parameter]
    return {name: tensor for name in names[:_MOST_TENSORS] if (tensor := plain_float(values[name])) is not None}


@guarded
def report(error: BaseException | None) -> None:
    finding = _describe.exception(error)
    if error is None or finding is None:
        return
    messages = "\n".join(map(_describe.message, _describe.causes(error)))
    topic = Topic.OTHER if isinstance(error, _NEVER_ABOUT_VALUES) else Topic.VALUES
    variables = {}
    if _SPEAKS_OF_DTYPES.search(finding["failure"]["message"]):
        topic, variables = Topic.DTYPES, _variables(error)
    _native.tracer().report_exception(
        json.dumps(finding).encode(),
        _native.encode(messages),
        topic,
        _native.encode(" ".join(variables)),
        list(variables.values()),
    )
