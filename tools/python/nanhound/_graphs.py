"""Reports each call of a graph that Inductor compiled. tracer/hook/compiled_graphs.h has the scheme."""

from __future__ import annotations

import itertools
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch

from nanhound import _graph_errors, _graph_message
from nanhound._graph_call import Graph, GraphCall, Mode, Positions, generator_of, with_copies
from nanhound._graph_nodes import GraphNodes
from nanhound._imports import after_import
from nanhound._inspect import WeakIdentityMap, is_a
from nanhound._known_calls import KnownCalls
from nanhound._native import Library, encode
from nanhound._optimizers import OptimizerHooks
from nanhound._patching import guarded, replace, wrap

Original = Callable[..., Any]


class _ThreadFacts(threading.local):
    reruns = False


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    return [value for value in values if type(value) is torch.Tensor or is_a(value, torch.Tensor)]


class CompiledGraphs:
    """The hooks go into Inductor once it is imported, and are idle except between begin() and end()."""

    def __init__(self, tracer: Library, optimizers: OptimizerHooks) -> None:
        self._tracer = tracer
        self._optimizers = optimizers
        self._graphs: WeakIdentityMap[object, Graph | None] = WeakIdentityMap()
        self._calls: KnownCalls[tuple[Any, ...]] = KnownCalls()
        self._library: Any = None
        self._thread = _ThreadFacts()
        self.end()
        after_import("torch._inductor.compile_fx", self._hook_compiler)

    def begin(self, op_by_op: bool) -> None:
        self._active, self._op_by_op = True, op_by_op
        self._compared: set[Graph] = set()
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
    def _enter(self, graph: Graph | None, inputs: list[Any]) -> int:
        if graph is not None and graph.positions is None:
            graph.positions = Positions.of(inputs, graph.overwritten)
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

    def _run(self, graph: Graph, inputs: list[Any], mode: int) -> Any:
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
    def _run_kernels_aside(self, graph: Graph, inputs: list[Any]) -> list[Any] | None:
        """For a graph's first call: its results, and then the inputs that it writes, all in memory of their own."""
        assert graph.positions is not None
        if graph in self._compared:
            return None
        self._compared.add(graph)
        copies = with_copies(inputs, graph.overwritten)
        written = [copies[index] for index in sorted(graph.mutated)]
        generator = generator_of(graph.positions.device)
        state, self._thread.reruns = generator.get_state(), True
        try:
            return [*graph.kernels(copies), *written]
        finally:
            self._thread.reruns = False
            generator.set_state(state)

    @guarded
    def _compare(self, graph: Graph, of_kernels: list[Any], of_ops: list[Any]) -> None:
        written = sorted(graph.mutated)
        results = len(of_ops) - len(written)
        for place, error in _graph_errors.errors(of_kernels, of_ops, graph.nodes.is_random).items():
            index, is_input = (place, False) if place < results else (written[place - results], True)
            kernel = _graph_message.kernel_that_wrote(graph.source, index, is_input)
            self._tracer.note_kernel_error(of_ops[place], encode(kernel), error)

    @guarded
    def _begin_call(self, graph: Graph, inputs: list[Any], mode: int) -> GraphCall:
        call = GraphCall(self._tracer, graph, inputs)
        if mode != Mode.TOO_LARGE:
            call.keep(inputs)
        return call

    @guarded
    def _log_results(self, graph: Graph, outputs: Sequence[Any]) -> None:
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


def _describe(compiled: Any, nodes: GraphNodes, options: dict[str, Any], run_kernels: Original) -> Graph | None:
    """None if a call of it cannot be run a second time."""
    if nodes.has_effects:
        return None
    is_backward = bool(options.get("is_backward"))
    donated = sys.modules["torch._inductor.utils"].get_donated_idxs() if is_backward else None
    mutated = set(compiled.mutated_input_idxs) | {index for index in nodes.write_sites if index < nodes.input_count}
    # The table that holds this must not keep the compiled graph alive.
    reference = weakref.ref(compiled)
    return Graph(
        nodes,
        lambda inputs: run_kernels(reference(), inputs),
        compiled.source_code,
        mutated,
        mutated | set(donated or ()),
        is_backward,
        makes_graph=not is_backward and not options.get("is_inference"),
        in_cuda_graph=bool(options.get("cudagraphs")) and "cuda" in compiled.device_types,
    )
