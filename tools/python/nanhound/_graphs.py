"""Reports each call of a graph that Inductor compiled. tracer/hook/compiled_graphs.h has the scheme."""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from nanhound import _graph_errors, _graph_message
from nanhound._graph_nodes import GraphNodes, Site
from nanhound._imports import after_import
from nanhound._inspect import WeakIdentityMap, is_a
from nanhound._known_calls import KnownCalls
from nanhound._native import Library, encode
from nanhound._openings import ONLY_MASKS, Openings
from nanhound._optimizers import OptimizerHooks
from nanhound._patching import guarded, replace, wrap
from nanhound._tensors import plain

Original = Callable[..., Any]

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
class _Graph:
    nodes: GraphNodes
    kernels: Callable[[list[Any]], Any]
    source: str  # Of the code that calls the kernels.
    mutated: set[int]  # Positions among the inputs, like the next.
    overwritten: set[int]  # Also those whose memory the kernels use again.
    is_backward: bool
    makes_graph: bool
    in_cuda_graph: bool  # Its inputs may lie in memory that its kernels use again, whoever holds them.
    openings: Openings = field(default_factory=Openings)
    positions: _Positions | None = None
    are_tensors: list[bool] | None = None  # Of its results.


@dataclass(frozen=True)
class _Positions:
    """Of a graph's inputs, as its first call showed them."""

    written: list[int]  # Tensors that it overwrites.
    read: list[int]
    others: list[int]  # No tensors.
    device: torch.device
    gpu: int  # -1 for the host.
    can_repeat: bool  # Each input is a plain tensor or a number.

    @staticmethod
    def of(inputs: list[Any], overwritten: set[int]) -> _Positions:
        tensors = [index for index, value in enumerate(inputs) if is_a(value, torch.Tensor)]
        device = next((inputs[index].device for index in tensors if inputs[index].is_cuda), torch.device("cpu"))
        return _Positions(
            [index for index in tensors if index in overwritten],
            [index for index in tensors if index not in overwritten],
            sorted(set(range(len(inputs))).difference(tensors)),
            device,
            device.index if device.type == "cuda" else -1,
            all(value is None or type(value) in (int, float, bool) or plain(value) is value for value in inputs),
        )


class _ThreadFacts(threading.local):
    reruns = False


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    return [value for value in values if type(value) is torch.Tensor or is_a(value, torch.Tensor)]


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _is_weight(tensor: torch.Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


def _generator(device: torch.device) -> torch.Generator:
    return torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]


def _with_copies(inputs: list[Any], positions: Container[int]) -> list[Any]:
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


class _Call:
    """One call of a graph whose results are checked. It holds only inputs that it writes, unless keep() is called."""

    def __init__(self, tracer: Library, graph: _Graph, inputs: list[Any]) -> None:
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
        self._generator_state = _generator(self.device).get_state() if self._graph.nodes.is_random else None
        at_risk = set(self._graph.overwritten)
        if self._graph.in_cuda_graph:
            at_risk |= {at for at, value in enumerate(inputs) if is_a(value, torch.Tensor) and not _is_weight(value)}
        try:
            kept = _with_copies(inputs, at_risk)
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
        generator = _generator(self.device)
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


class CompiledGraphs:
    """The hooks go into Inductor once it is imported, and are idle except between begin() and end()."""

    def __init__(self, tracer: Library, optimizers: OptimizerHooks) -> None:
        self._tracer = tracer
        self._optimizers = optimizers
        self._graphs: WeakIdentityMap[object, _Graph | None] = WeakIdentityMap()
        self._calls: KnownCalls[tuple[Any, ...]] = KnownCalls()
        self._library: Any = None
        self._thread = _ThreadFacts()
        self.end()
        after_import("torch._inductor.compile_fx", self._hook_compiler)

    def begin(self, op_by_op: bool) -> None:
        self._active, self._op_by_op = True, op_by_op
        self._compared: set[_Graph] = set()
        self._calls.clear()

    def end(self) -> None:
        """The last step may yet be rerun."""
        self._active = self._op_by_op = False

    def _hook_compiler(self, compiler: ModuleType) -> None:
        from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache

        # A torch.library.Library would be gone at exit, when the last step may yet have to be rerun.
        self._library = torch._C._dispatch_library("DEF", "nanhound", "")
        self._library.define("compiled_graph(Tensor(a!)[] written, Tensor[] read, int call, Device device) -> Tensor[]")
        # No one calls it. It stands on the tape for kernels whose result the graph's ops do not give.
        self._library.define("compiled_kernels(Tensor[] inputs, *, Tensor(a!) out) -> Tensor(a!)")
        self._library.impl("compiled_graph", torch._C.DispatchKey.CompositeExplicitAutograd, self._rerun)
        run_kernels = compiler.CompiledFxGraph.__call__

        @wrap(compiler, "_compile_fx_inner")
        def compile_graph(original: Original, module: Any, /, *args: Any, **kwargs: Any) -> Any:
            # The compiler changes the graph.
            nodes = GraphNodes(module)
            compiled = original(module, *args, **kwargs)
            if is_a(compiled, compiler.CompiledFxGraph):
                self._graphs.set(compiled, _describe(compiled, nodes, kwargs, run_kernels))
            return compiled

        # A rerun must not write to the pool of the program's CUDA graphs, so it launches the kernels one by one.
        @wrap(compiler, "cudagraphify")
        def cudagraphify(original: Original, kernels: Original, /, *args: Any, **kwargs: Any) -> Any:
            replay = original(kernels, *args, **kwargs)
            return lambda inputs: kernels(_aligned(inputs)) if self._thread.reruns else replay(inputs)

        # A hit would skip the hook above, and that cache holds no source lines. Inductor's own still has the kernels.
        @wrap(AOTAutogradCache, "_lookup")
        def look_up(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            return None if self._active else original(*args, **kwargs)

        def call(compiled: object, inputs: Any) -> Any:
            if not self._active:
                return run_kernels(compiled, inputs)
            graph = self._graphs.get(compiled, None)
            step = self._optimizers.enter_compiled(inputs) if graph and graph.nodes.only_updates else None
            outputs = []
            if step is None or not step[1]:
                mode = self._enter(graph, inputs)
                outputs = self._run(graph, inputs, mode) if graph and mode else run_kernels(compiled, inputs)
            if step is not None:
                self._optimizers.leave(step[0])
            return outputs

        replace(compiler.CompiledFxGraph, "__call__", call)

    @guarded
    def _enter(self, graph: _Graph | None, inputs: list[Any]) -> int:
        if graph is not None and graph.positions is None:
            graph.positions = _Positions.of(inputs, graph.overwritten)
        positions = graph.positions if graph else None
        if graph is None or positions is None or not positions.can_repeat:
            remedy = b"a NaN in one is found where it comes out; --eager checks each op"
            self._tracer.miss(b"calls of graphs compiled by torch.compile that cannot be opened", remedy, 1)
            self._tracer.note_unseen_code(b"a compiled graph that cannot be run a second time")
            return Mode.UNSEEN
        others = tuple(map(inputs.__getitem__, positions.others))
        return int(
            self._tracer.enter_graph(
                [inputs[index] for index in positions.written],
                [inputs[index] for index in positions.read],
                self._calls.number((graph, others)),
                positions.gpu,
                graph.is_backward,
                graph.in_cuda_graph,
                graph.nodes.is_random,
                graph.makes_graph,
                self._op_by_op,
            )
        )

    def _run(self, graph: _Graph, inputs: list[Any], mode: int) -> Any:
        try:
            if self._op_by_op:
                values = list(inputs)
                inputs.clear()
                of_kernels = self._run_kernels_aside(graph, values) if mode == Mode.SAVED else None
                written = [values[index] for index in sorted(graph.mutated)]
                results = graph.nodes.run(self._tracer, values)
                if of_kernels is not None:
                    self._compare(graph, of_kernels, [*results, *written])
                return results
            call = None if mode == Mode.LOGGED else self._begin_call(graph, inputs, mode)
            outputs = graph.kernels(inputs)
            if mode == Mode.LOGGED:
                self._log_results(graph, outputs)
            elif call is not None:
                call.check(outputs, mode)
            return outputs
        finally:
            self._tracer.leave_graph()

    @guarded
    def _run_kernels_aside(self, graph: _Graph, inputs: list[Any]) -> list[Any] | None:
        """For a graph's first call: its results, and then the inputs that it writes, all in memory of their own."""
        assert graph.positions is not None
        if graph in self._compared:
            return None
        self._compared.add(graph)
        copies = _with_copies(inputs, graph.overwritten)
        written = [copies[index] for index in sorted(graph.mutated)]
        generator = _generator(graph.positions.device)
        state, self._thread.reruns = generator.get_state(), True
        try:
            return [*graph.kernels(copies), *written]
        finally:
            self._thread.reruns = False
            generator.set_state(state)

    @guarded
    def _compare(self, graph: _Graph, of_kernels: list[Any], of_ops: list[Any]) -> None:
        written = sorted(graph.mutated)
        results = len(of_ops) - len(written)
        for place, error in _graph_errors.errors(of_kernels, of_ops, graph.nodes.is_random).items():
            index, is_input = (place, False) if place < results else (written[place - results], True)
            kernel = _graph_message.kernel_that_wrote(graph.source, index, is_input)
            self._tracer.note_kernel_error(of_ops[place], encode(kernel), error)

    @guarded
    def _begin_call(self, graph: _Graph, inputs: list[Any], mode: int) -> _Call:
        call = _Call(self._tracer, graph, inputs)
        if mode != Mode.TOO_LARGE:
            call.keep(inputs)
        return call

    @guarded
    def _log_results(self, graph: _Graph, outputs: Sequence[Any]) -> None:
        if graph.are_tensors is None:
            graph.are_tensors = [is_a(output, torch.Tensor) for output in outputs]
        self._tracer.log_graph_results(list(itertools.compress(outputs, graph.are_tensors)))

    def _rerun(self, written: list[Any], read: list[Any], number: int, _device: torch.device) -> list[torch.Tensor]:
        """The kernel of the op that stands for a call in the step log."""
        graph, others = self._calls[number]
        positions = graph.positions.written + graph.positions.read + graph.positions.others
        given = dict(zip(positions, [*written, *read, *others], strict=True))
        inputs = [given.pop(index) for index in range(len(given))]
        mode = self._enter(graph, inputs)
        self._thread.reruns = True
        try:
            with torch.no_grad(), torch._C._DisableAutocast():
                return _tensors(self._run(graph, inputs, mode) if mode else graph.kernels(inputs))
        finally:
            self._thread.reruns = False


def _aligned(inputs: list[Any]) -> list[Any]:
    """The kernels of a CUDA graph count on the copies that it makes of its inputs."""
    clone = sys.modules["torch._inductor.utils"].clone_preserve_strides
    return [clone(value) if is_a(value, torch.Tensor) and value.data_ptr() % 16 else value for value in inputs]


def _describe(compiled: Any, nodes: GraphNodes, options: dict[str, Any], run_kernels: Original) -> _Graph | None:
    """None if a call of it cannot be run a second time."""
    if nodes.has_effects:
        return None
    is_backward = bool(options.get("is_backward"))
    donated = sys.modules["torch._inductor.utils"].get_donated_idxs() if is_backward else None
    mutated = set(compiled.mutated_input_idxs) | {index for index in nodes.write_sites if index < nodes.input_count}
    # The table that holds this must not keep the compiled graph alive.
    reference = weakref.ref(compiled)
    return _Graph(
        nodes,
        lambda inputs: run_kernels(reference(), inputs),
        compiled.source_code,
        mutated,
        mutated | set(donated or ()),
        is_backward,
        makes_graph=not is_backward and not options.get("is_inference"),
        in_cuda_graph=bool(options.get("cudagraphs")) and "cuda" in compiled.device_types,
    )
