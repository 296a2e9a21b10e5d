"""Tells the tracer which of a dataset's samples are in the tensors that a DataLoader hands out."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch._C import DisableTorchFunction, TensorBase
from torch.utils.data import default_collate
from torch.utils.data.dataloader import _BaseDataLoaderIter

from nanhound._inspect import WeakIdentityMap, attribute, is_a, items
from nanhound._loop import TrainingLoop
from nanhound._native import Library
from nanhound._patching import wrap
from nanhound._tensors import contents, plain

Original = Callable[..., Any]

_ALL_ROWS = -1
_MOST_TENSORS = 512
_SCALARS = {int, float, bool, str, bytes, type(None)}


def _numbers(indices: object) -> list[int]:
    """Of what a batch sampler gave; none unless all are integers."""
    found: list[Any] = items(indices) if is_a(indices, list) or is_a(indices, tuple) else [indices]
    # A batch may have many thousands, so no Python runs for each.
    others = set(map(type, found)) - {int}
    if not all(kind.__module__ == "numpy" and hasattr(kind, "__index__") for kind in others):
        return []
    return list(map(operator.index, found)) if others else found


def _length(value: object) -> int | None:
    if (tensor := plain(value)) is None:
        return len(items(value)) if is_a(value, list) or is_a(value, tuple) else None
    with DisableTorchFunction():
        return TensorBase.size(tensor, 0) if TensorBase.dim(tensor) else None


def _parts(value: object, samples: int, row: int, depth: int = 4) -> Iterator[tuple[torch.Tensor, int]]:
    """Each tensor of a batch, with the row that it belongs to."""
    if (tensor := plain(value)) is not None:
        if row != _ALL_ROWS or _length(tensor) == samples:
            yield tensor, row
        return
    inner = contents(value) if depth else []
    kinds = set(map(type, inner))
    if kinds <= _SCALARS:
        return
    # A sequence with an item for each sample looks like the fields of a batch, if there are as many of those.
    by_sample = row == _ALL_ROWS and _length(value) == samples and len(kinds) == 1
    if by_sample and all(_length(item) == samples for item in inner):
        if plain(inner[0]) is None:
            return
        by_sample = False
    for position, item in enumerate(inner):
        yield from _parts(item, samples, position if by_sample else row, depth - 1)


def install(tracer: Library, loop: TrainingLoop) -> None:
    # For each iterator, the indices that it has drawn and not yet handed out. Workers keep their order.
    drawn: WeakIdentityMap[object, deque[list[int]]] = WeakIdentityMap()

    @wrap(_BaseDataLoaderIter, "_reset")
    def reset(original: Original, iterator: object, /, *args: Any, **kwargs: Any) -> Any:
        drawn.set(iterator, deque())
        return original(iterator, *args, **kwargs)

    @wrap(_BaseDataLoaderIter, "_next_index")
    def next_index(original: Original, iterator: object, /) -> Any:
        indices = original(iterator)
        pending = drawn.get(iterator, deque())
        drawn.set(iterator, pending)
        # A sampler may fill the same list again.
        pending.append(_numbers(indices))
        return indices

    @wrap(_BaseDataLoaderIter, "__next__")
    def next_batch(original: Original, iterator: object, /) -> Any:
        try:
            batch = original(iterator)
        finally:
            pending = drawn.get(iterator, deque())
            indices = pending.popleft() if pending else []
        # An iterator that was under way before the hooks went in has drawn more than is known here.
        in_step = attribute(iterator, "_tasks_outstanding") is None or len(pending) == len(
            attribute(iterator, "_task_info")
        )
        if indices and loop.active and in_step and attribute(iterator, "_in_order") is not False:
            row = _ALL_ROWS if len(indices) > 1 else 0
            parts = list(islice(_parts(batch, len(indices), row), _MOST_TENSORS))
            in_order = len(indices) == 1 or attribute(iterator, "_collate_fn") is default_collate
            tracer.note_batch([tensor for tensor, _ in parts], [row for _, row in parts], indices, in_order)
        return batch
