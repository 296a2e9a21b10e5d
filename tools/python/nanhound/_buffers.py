"""A bad batch spoils running statistics in its forward pass, so skipping the optimizer's step is not enough."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nanhound._names import Names
from nanhound._native import Library

# Running statistics are small. Masks and tables of positions may not be, and no batch changes them.
_LARGEST_BUFFER = 1 << 16


class SavedBuffers:
    """Copies of the models' small buffers, as they were after the last good step."""

    def __init__(self, tracer: Library, names: Names) -> None:
        self._tracer = tracer
        self._names = names
        self._copies: dict[int, torch.Tensor] = {}

    def forget(self) -> None:
        self._copies = {}

    def save(self) -> None:
        with self._unseen():
            buffers = [buffer for buffer in self._names.buffers() if buffer.numel() <= _LARGEST_BUFFER]
            known = [self._copy_of(buffer) for buffer in buffers]
            copies = [torch.empty_like(b) if copy is None else copy for b, copy in zip(buffers, known, strict=True)]
            if copies:
                torch._foreach_copy_(copies, buffers)
            self._copies = dict(zip(map(id, buffers), copies, strict=True))

    def restore(self) -> None:
        """Only the elements that are no longer finite."""
        with self._unseen():
            for buffer in self._names.buffers():
                if (copy := self._copy_of(buffer)) is not None:
                    buffer.data.copy_(torch.where(buffer.isfinite(), buffer, copy))

    def _copy_of(self, buffer: torch.Tensor) -> torch.Tensor | None:
        copy = self._copies.get(id(buffer))
        fits = copy is not None and (copy.shape, copy.dtype, copy.device) == (buffer.shape, buffer.dtype, buffer.device)
        return copy if fits else None

    @contextmanager
    def _unseen(self) -> Iterator[None]:
        """By the program's modes, and by the tracer."""
        self._tracer.hide_ops(1)
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
                yield
        finally:
            self._tracer.hide_ops(0)
