"""Reports each call of a graph that Inductor compiled. tracer/hook/compiled_graphs.h has the scheme."""

from __future__ import annotations

import contextlib
import enum
import functools
import sys
import weakref
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from nanhound import _graph_message
from nanhound._graph_nodes import GraphNodes, Site
from nanhound._imports import after_import
from nanhound._inspect import WeakIdentityMap, is_a
from nanhound._native import Library, encode
from nanhound._optimizers import OptimizerHooks
from nanhound._patching import guarded, replace, wrap
from nanhound._tensors import handle, plain

Original = Callable[..., Any]

# Opening a call costs several calls' time, and results that hold a mask are non-finite every time. So each pattern of
# non-finite results is opened this often, which is enough for a few steps of a graph that all layers share.
_MOST_OPENINGS = 256
_CALLS_PER_FURTHER_OPENING = 50
_ONLY_MASKS = 1  # A signature.
_MOST_OPENINGS_FOR_MASKS = 4
_MOST_KNOWN_CALLS = 4096
_MOST_DESCRIPTIONS = 8  # For one call: one wrong kernel of a backward graph may spoil hundreds of results.
_UNKNOWN_SITE: Site = (b"", b"", b"", b"a result", False)


class Mode(enum.IntEnum):
    """As in tracer/session.h."""

    UNSEEN = 0
    LOGGED = 1
    TRACED = 2
    TOO_LARGE = 3
    RERUN = 4


@dataclass(eq=False)
class _Graph:
    nodes: GraphNodes
    kernels: Callable[[list[Any]], Any]
    source: str  # Of the code that calls the kernels.
    mutated: set[int]  # Positions among the inputs, like the next.
    overwritten: set[int]  # Also those whose memory the kernels use again.
    is_backward: bool
    makes_graph: bool
    openings_left: dict[int, float] = field(default_factory=dict)  # By signature.

    def take_opening(self, signature: int) -> bool:
        if signature == _ONLY_MASKS:
            left = self.openings_left.get(signature, _MOST_OPENINGS_FOR_MASKS)
        else:
            left = self.openings_left.get(signature, _MOST_OPENINGS) + 1 / _CALLS_PER_FURTHER_OPENING
        self.openings_left[signature] = left - (left >= 1)
        return left >= 1


def _handles(tensors: Sequence[torch.Tensor]) -> array[int]:
    return array("Q", map(handle, tensors))


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    return [value for value in values if is_a(value, torch.Tensor)]


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _generator(device: torch.device) -> torch.Generator:
    return torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]


class _Call:
    """One call of a graph. It holds none of the inputs, unless keep() is called."""

    def __init__(self, tracer: Library, graph: _Graph, inputs: list[Any]) -> None:
        self._tracer, self._graph = tracer, graph
        tensors = {index: value for index, value in enumerate(inputs) if is_a(value, torch.Tensor)}
        self.written = [tensors[index] for index in sorted(graph.overwritten & tensors.keys())]
        self.read = [tensor for index, tensor in tensors.items() if index not in graph.overwritten]
        # What else makes this call what it is. The type of a tensor stands for it.
        self.others = tuple(torch.Tensor if index in tensors else value for index, value in enumerate(inputs))
        self.device = next((t.device for t in tensors.values() if t.is_cuda), torch.device("cpu"))
        # A backward graph would have freed its saved tensors on the way.
        saved = (tensor for tensor in self.read if graph.is_backward and type(tensor) is not torch.nn.Parameter)
        self.bytes_to_keep = sum(tensor.nbytes for tensor in (*self.written, *saved))
        self._mutated = {index: tensors[index] for index in graph.mutated & tensors.keys()}
        self._unchanged = set(map(_storage, self.read)) - set(map(_storage, self.written))
        self._kept: list[Any] | None = None
        self._descriptions_left = _MOST_DESCRIPTIONS

    @guarded
    def keep(self, inputs: list[Any]) -> None:
        """What is needed to open it."""
        self._generator_state = _generator(self.device).get_state() if self._graph.nodes.is_random else None
        try:
            copies = {_storage(tensor): tensor.untyped_storage().clone() for tensor in self.written}
        except torch.OutOfMemoryError:
            return
        kept = list(inputs)
        for index, tensor in enumerate(inputs):
            if is_a(tensor, torch.Tensor) and (copy := copies.get(_storage(tensor))) is not None:
                kept[index] = tensor.new_empty(0).set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())
                self._tracer.note_graph_write(handle(tensor), handle(kept[index]))
        self._kept = kept

    @guarded
    def check(self, outputs: Sequence[Any], mode: Mode) -> None:
        # Results may lie in memory that an input was in.
        made = {
            index: output
            for index, output in enumerate(outputs)
            if plain(output) is not None and _storage(output) not in self._unchanged
        }
        edges = [*made.values(), *self._mutated.values()]
        for tensor in edges:
            self._tracer.note_graph_write(handle(tensor), None)
        handles = _handles(edges)
        signature = self._tracer.signature_of(*handles.buffer_info())
        if not signature or (mode != Mode.RERUN and not self._graph.take_opening(signature)):
            return
        if self._kept is None:
            remedy = b"there was no room to keep their inputs; `nanhound watch` needs none"
            self._tracer.miss(b"compiled graphs with non-finite results that were not opened", remedy, 1)
            return
        inputs, self._kept = self._kept, None
        targets = {index: inputs[index] for index in self._mutated}
        before = None
        if signature != _ONLY_MASKS:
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

    def _kernels_differ(self, programs: torch.Tensor, opened: torch.Tensor) -> bool:
        def is_bad(tensor: torch.Tensor) -> bool:
            handles = _handles([tensor])
            return self._tracer.signature_of(*handles.buffer_info()) not in (0, _ONLY_MASKS)

        return is_bad(programs) and not is_bad(opened)

    def _link(self, programs: torch.Tensor, opened: Any, index: int, is_input: bool, inputs: list[Any] | None) -> None:
        """For a result, or an input that the graph writes. `inputs` are as they were before the call."""
        if not is_a(opened, torch.Tensor) or opened.shape != programs.shape or _storage(opened) == _storage(programs):
            return
        nodes, link = self._graph.nodes, functools.partial(self._tracer.link_result, handle(programs), handle(opened))
        if inputs is not None and self._descriptions_left > 0 and self._kernels_differ(programs, opened):
            self._descriptions_left -= 1
            kernel = _graph_message.kernel_that_wrote(self._graph.source, index, is_input)
            tensors, message = _graph_message.describe(nodes, inputs, kernel)
            handles = _handles(tensors)
            arguments = (handle(programs), *handles.buffer_info(), encode(message))
            link = functools.partial(self._tracer.link_result_to_kernels, *arguments)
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
        # The step log has only a number for each call. The oldest are forgotten.
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._calls: dict[int, tuple[Any, ...]] = {}
        self._last_number = 0
        self._library: Any = None
        self.end()
        after_import("torch._inductor.compile_fx", self._hook_compiler)

    def begin(self, op_by_op: bool) -> None:
        self._active, self._op_by_op = True, op_by_op
        self._numbers.clear()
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
                entered = self._enter(graph, inputs)
                outputs = self._run(graph, inputs, *entered) if graph and entered else run_kernels(compiled, inputs)
            if step is not None:
                self._optimizers.leave(step[0])
            return outputs

        replace(compiler.CompiledFxGraph, "__call__", call)

    @guarded
    def _enter(self, graph: _Graph | None, inputs: list[Any]) -> tuple[_Call, Mode] | None:
        call = None if graph is None else _Call(self._tracer, graph, inputs)
        if graph is None or call is None or not _can_repeat(call):
            remedy = b"a NaN in one is found where it comes out; --eager checks each op"
            self._tracer.miss(b"calls of graphs compiled by torch.compile that cannot be opened", remedy, 1)
            self._tracer.note_unseen_code(b"a compiled graph that cannot be run a second time")
            return None
        handles = _handles(call.written + call.read)
        mode = self._tracer.enter_graph(
            handles.buffer_info()[0],
            len(call.written),
            len(call.read),
            self._number((graph, call.others)),
            call.device.index if call.device.type == "cuda" else -1,
            call.bytes_to_keep,
            graph.nodes.is_random,
            graph.makes_graph,
            self._op_by_op,
        )
        return None if mode == Mode.UNSEEN else (call, Mode(mode))

    def _run(self, graph: _Graph, inputs: list[Any], call: _Call, mode: Mode) -> Any:
        try:
            if mode in (Mode.TRACED, Mode.RERUN):
                call.keep(inputs)
            call.written = call.read = []
            if self._op_by_op:
                values = list(inputs)
                inputs.clear()
                return graph.nodes.run(self._tracer, values)
            outputs = graph.kernels(inputs)
            if mode == Mode.LOGGED:
                self._log_results(outputs)
            else:
                call.check(outputs, mode)
            return outputs
        finally:
            self._tracer.leave_graph()

    @guarded
    def _log_results(self, outputs: Sequence[Any]) -> None:
        handles = _handles(_tensors(outputs))
        self._tracer.log_graph_results(*handles.buffer_info())

    def _number(self, call: tuple[Any, ...]) -> int:
        if call not in self._numbers:
            if len(self._calls) == _MOST_KNOWN_CALLS:
                del self._numbers[self._calls.pop(next(iter(self._calls)))]
            self._last_number += 1
            self._numbers[call], self._calls[self._last_number] = self._last_number, call
        return self._numbers[call]

    def _rerun(self, written: list[Any], read: list[Any], number: int, _device: torch.device) -> list[torch.Tensor]:
        """The kernel of the op that stands for a call in the step log."""
        graph, others = self._calls[number]
        tensors = {True: iter(written), False: iter(read)}
        inputs = [next(tensors[i in graph.overwritten]) if v is torch.Tensor else v for i, v in enumerate(others)]
        entered = self._enter(graph, inputs)
        with torch.no_grad(), torch._C._DisableAutocast():
            return _tensors(graph.kernels(inputs) if entered is None else self._run(graph, inputs, *entered))


def _can_repeat(call: _Call) -> bool:
    return all(plain(tensor) is tensor for tensor in call.written + call.read) and all(
        value is None or value is torch.Tensor or type(value) in (int, float, bool) for value in call.others
    )


def _describe(compiled: Any, nodes: GraphNodes, options: dict[str, Any], run_kernels: Original) -> _Graph | None:
    """None if a call of it cannot be run a second time."""
    if nodes.has_effects or (options.get("cudagraphs") and "cuda" in compiled.device_types):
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
    )
