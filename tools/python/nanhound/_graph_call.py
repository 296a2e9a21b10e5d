"""One call of a graph that Inductor compiled: checks its results, and opens it if they are not finite."""

from __future__ import annotations

import contextlib
import enum
import functools
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from nanhound import _graph_message
from nanhound._graph_nodes import GraphNodes, Site
from nanhound._inspect import is_a
from nanhound._native import Library, encode
from nanhound._openings import ONLY_MASKS, Openings
from nanhound._patching import guarded
from nanhound._tensors import plain

_MOST_DESCRIPTIONS = 8  # For one call: one wrong kernel of a backward graph may spoil hundreds of results.
_UNKNOWN_SITE: Site = (b"", b"", b"", b"a result", False)


class Mode(enum.IntEnum):
    """As in tracer/session.h."""

    UNSEEN = 0
    LOGGED = 1
    TRACED = 2
    TOO_LARGE = 3
    RERUN = 4
    SAVED = 5


@dataclass(eq=False)
class Graph:
    nodes: GraphNodes
    kernels: Callable[[list[Any]], Any]
    source: str  # Of the code that calls the kernels.
    mutated: set[int]  # Positions among the inputs, like the next.
    overwritten: set[int]  # Also those whose memory the kernels use again.
    is_backward: bool
    makes_graph: bool
    in_cuda_graph: bool  # Its inputs may lie in memory that its kernels use again, whoever holds them.
    openings: Openings = field(default_factory=Openings)
    positions: Positions | None = None
    are_tensors: list[bool] | None = None  # Of its results.


@dataclass(frozen=True)
class Positions:
    """Of a graph's inputs, as its first call showed them."""

    written: list[int]  # Tensors that it overwrites.
    read: list[int]
    others: list[int]  # No tensors.
    device: torch.device
    gpu: int  # -1 for the host.
    can_repeat: bool  # Each input is a plain tensor or a number.

    @staticmethod
    def of(inputs: list[Any], overwritten: set[int]) -> Positions:
        tensors = [index for index, value in enumerate(inputs) if is_a(value, torch.Tensor)]
        device = next((inputs[index].device for index in tensors if inputs[index].is_cuda), torch.device("cpu"))
        return Positions(
            [index for index in tensors if index in overwritten],
            [index for index in tensors if index not in overwritten],
            sorted(set(range(len(inputs))).difference(tensors)),
            device,
            device.index if device.type == "cuda" else -1,
            all(value is None or type(value) in (int, float, bool) or plain(value) is value for value in inputs),
        )


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _is_weight(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


def generator_of(device: torch.device) -> torch.Generator:
    return torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]


def with_copies(inputs: list[Any], positions: Container[int]) -> list[Any]:
    """Inputs that share memory with one at those positions share its copy."""
    at_risk = {
        _storage(value): value for index, value in enumerate(inputs) if index in positions and is_a(value, torch.Tensor)
    }
    copies = {storage: tensor.untyped_storage().clone() for storage, tensor in at_risk.items()}
    return [
        value.new_empty(0).set_(copies[_storage(value)], value.storage_offset(), value.shape, value.stride())
        if is_a(value, torch.Tensor) and _storage(value) in copies
        else value
        for value in inputs
    ]


class GraphCall:
    """One call of a graph whose results are checked. It holds only inputs that it writes, unless keep() is called."""

    def __init__(self, tracer: Library, graph: Graph, inputs: list[Any]) -> None:
        assert graph.positions is not None
        self._tracer, self._graph, self.device = tracer, graph, graph.positions.device
        tensors = {index: inputs[index] for index in graph.positions.written + graph.positions.read}
        self._mutated = {index: tensors[index] for index in graph.mutated & tensors.keys()}
        overwritten = {_storage(tensors[index]) for index in graph.overwritten & tensors.keys()}
        self._unchanged = set(map(_storage, tensors.values())) - overwritten
        self._kept: list[Any] | None = None
        self._descriptions_left = _MOST_DESCRIPTIONS

    @guarded
    def keep(self, inputs: list[Any]) -> None:
        """What is needed to open it."""
        self._generator_state = generator_of(self.device).get_state() if self._graph.nodes.is_random else None
        at_risk = set(self._graph.overwritten)
        if self._graph.in_cuda_graph:
            at_risk |= {at for at, value in enumerate(inputs) if is_a(value, torch.Tensor) and not _is_weight(value)}
        try:
            kept = with_copies(inputs, at_risk)
        except torch.OutOfMemoryError:
            return
        for tensor, copy in zip(inputs, kept, strict=True):
            if copy is not tensor:
                self._tracer.note_graph_write(tensor, copy)
        self._kept = kept

    @guarded
    def check(self, outputs: Sequence[Any], mode: int) -> None:
        # Results may lie in memory that an input was in.
        made = {
            index: output
            for index, output in enumerate(outputs)
            if plain(output) is not None and _storage(output) not in self._unchanged
        }
        edges = [*made.values(), *self._mutated.values()]
        for tensor in edges:
            self._tracer.note_graph_write(tensor, None)
        signature = self._signature_of(edges)
        if not signature or (mode != Mode.RERUN and not self._graph.openings.take(signature)):
            return
        if self._kept is None:
            remedy = b"there was no room to keep their inputs; `nanhound watch` needs none"
            self._tracer.miss(b"compiled graphs with non-finite results that were not opened", remedy, 1)
            return
        inputs, self._kept = self._kept, None
        targets = {index: inputs[index] for index in self._mutated}
        before = None
        if signature != ONLY_MASKS:
            with contextlib.suppress(torch.OutOfMemoryError):
                before = [value.clone() if index in targets else value for index, value in enumerate(inputs)]
        results = self._run_nodes(inputs)
        for index, output in made.items():
            self._link(output, results[index], index, False, before)
        for index, tensor in self._mutated.items():
            self._link(tensor, targets[index], index, True, before)

    def _run_nodes(self, inputs: list[Any]) -> list[Any]:
        if self._generator_state is None:
            return self._graph.nodes.run(self._tracer, inputs)
        generator = generator_of(self.device)
        programs = generator.get_state()
        generator.set_state(self._generator_state)
        try:
            return self._graph.nodes.run(self._tracer, inputs)
        finally:
            generator.set_state(programs)

    def _signature_of(self, tensors: list[torch.Tensor]) -> int:
        return int(self._tracer.signature_of(tensors))

    def _kernels_differ(self, programs: torch.Tensor, opened: torch.Tensor) -> bool:
        def is_bad(tensor: torch.Tensor) -> bool:
            return self._signature_of([tensor]) not in (0, ONLY_MASKS)

        return is_bad(programs) and not is_bad(opened)

    def _link(self, programs: torch.Tensor, opened: Any, index: int, is_input: bool, inputs: list[Any] | None) -> None:
        """For a result, or an input that the graph writes. `inputs` are as they were before the call."""
        if not is_a(opened, torch.Tensor) or opened.shape != programs.shape or _storage(opened) == _storage(programs):
            return
        nodes, link = self._graph.nodes, functools.partial(self._tracer.link_result, programs, opened)
        if inputs is not None and self._descriptions_left > 0 and self._kernels_differ(programs, opened):
            self._descriptions_left -= 1
            kernel = _graph_message.kernel_that_wrote(self._graph.source, index, is_input)
            tensors, message = _graph_message.describe(nodes, inputs, kernel)
            link = functools.partial(self._tracer.link_result_to_kernels, programs, tensors, encode(message))
        site = nodes.write_sites.get(index) if is_input else nodes.output_sites[index]
        self._tracer.enter_node(*(site or _UNKNOWN_SITE))
        link()
        self._tracer.leave_node()
