"""Follows CUDA graphs. tracer/watch/captured_graph.h has the scheme for those that the program captures itself.

Those of `torch.compile(mode="reduce-overhead")` are calls of compiled graphs, which _graphs.py reports.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from nanhound._imports import after_import
from nanhound._inspect import WeakIdentityMap, is_a
from nanhound._loop import TrainingLoop
from nanhound._native import Library
from nanhound._openings import Openings
from nanhound._patching import guarded, wrap

Original = Callable[..., Any]


@dataclass(eq=False)
class _Captured:
    handle: int
    steps: int = 0  # Of training, in one replay.
    openings: Openings = field(default_factory=Openings)


class _ThreadFacts(threading.local):
    # A list while Inductor runs a CUDA graph: the results that it has allocated.
    pool_storages: list[torch.UntypedStorage] | None = None


class CudaGraphs:
    """The hooks are idle except between begin() and the end of the session."""

    def __init__(self, tracer: Library, loop: TrainingLoop) -> None:
        self._tracer, self._loop = tracer, loop
        self._captured: WeakIdentityMap[object, _Captured | None] = WeakIdentityMap()
        self._thread = _ThreadFacts()
        self._checks_replays = False
        self.hook(torch.cuda.CUDAGraph, torch.cuda.current_device)
        after_import("torch._inductor.cudagraph_trees", self._spare_graph_trees)

    def begin(self, checks_replays: bool) -> None:
        self._checks_replays = checks_replays

    def hook(self, graph_type: type, current_gpu: Callable[[], int]) -> None:
        """`current_gpu` gives -1 for the host."""

        @wrap(graph_type, "capture_begin")
        def capture_begin(original: Original, graph: object, /, *args: Any, **kwargs: Any) -> None:
            self._begin_capture(graph, current_gpu)
            try:
                original(graph, *args, **kwargs)
            except BaseException:
                self._end_capture(graph)
                raise

        @wrap(graph_type, "capture_end")
        def capture_end(original: Original, graph: object, /, *args: Any, **kwargs: Any) -> None:
            try:
                original(graph, *args, **kwargs)
            finally:
                self._end_capture(graph)

        @wrap(graph_type, "replay")
        def replay(original: Original, graph: object, /, *args: Any, **kwargs: Any) -> None:
            captured = self._begin_replay(graph)
            try:
                original(graph, *args, **kwargs)
            finally:
                if captured is not None:
                    self._end_replay(captured)
            for _ in range(captured.steps if captured else 0):
                self._loop.end_step()

    @guarded
    def _begin_capture(self, graph: object, current_gpu: Callable[[], int]) -> None:
        handle = self._tracer.begin_capture(current_gpu()) if self._loop.active and self._checks_replays else None
        captured = _Captured(handle) if handle else None
        self._captured.set(graph, captured)
        if captured is None:
            self._tracer.pause(1)
        else:
            weakref.finalize(captured, self._tracer.free_captured_graph, handle).atexit = False
        self._loop.begin_capture()

    @guarded
    def _end_capture(self, graph: object) -> None:
        steps = self._loop.end_capture()
        if (captured := self._captured.get(graph, None)) is None:
            self._tracer.pause(0)
            return
        self._tracer.end_capture()
        captured.steps = steps
        if steps:
            remedy = b"they are checked, but have no history, so a loss that leaves its course is not reported"
            self._tracer.miss(b"CUDA graphs that hold an optimizer's step", remedy, 1)

    @guarded
    def _begin_replay(self, graph: object) -> _Captured | None:
        if self._thread.pool_storages is not None or not self._loop.active:
            return None
        if (captured := self._captured.get(graph, None)) is None:
            self._tracer.miss(b"replays of CUDA graphs", b"what they write is checked when an op reads it", 1)
            self._tracer.note_unseen_code(b"CUDA graphs")
        return captured if captured and self._tracer.begin_replay(captured.handle) else None

    @guarded
    def _end_replay(self, captured: _Captured) -> None:
        signature = self._tracer.check_replay(captured.handle)
        self._tracer.end_replay(captured.handle, bool(signature) and captured.openings.take(signature))

    def _spare_graph_trees(self, trees: ModuleType) -> None:
        """They audit who holds the storages of their pool, and record a new graph for each answer."""

        @wrap(trees.CUDAGraphTreeManager, "run")
        def run(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            self._thread.pool_storages = []
            self._tracer.pause(1)
            try:
                return original(*args, **kwargs)
            finally:
                self._tracer.pause(0)
                made, self._thread.pool_storages = self._thread.pool_storages, None
                for storage in made or ():
                    self._tracer.let_go(storage._cdata, True)

        # The results of a replay own no memory, so the tracer would not hold them anyway.
        def allocate(original: Original, manager: object, inputs: list[Any], /, *args: Any, **kwargs: Any) -> Any:
            given = {StorageWeakRef(storage) for storage in _storages(inputs)}
            results = original(manager, inputs, *args, **kwargs)
            if self._thread.pool_storages is not None:
                self._thread.pool_storages += [one for one in _storages(results) if StorageWeakRef(one) not in given]
            return results

        for name in ("run_eager", "record_function"):
            wrap(trees.CUDAGraphTreeManager, name)(allocate)


def _storages(values: Sequence[Any]) -> list[torch.UntypedStorage]:
    return [value.untyped_storage() for value in values if is_a(value, torch.Tensor)]
