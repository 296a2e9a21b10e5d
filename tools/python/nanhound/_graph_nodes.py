"""A graph as torch.compile hands it to Inductor, kept so that a call of it can be run again node by node."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate, map_arg

from nanhound._native import Library, encode

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_ROOT = re.compile(r"""[LG]\[['"](\w+)['"]\]""")
# A second run of these would be seen from outside, or would wait for other ranks.
_HAS_EFFECTS = re.compile(
    r"c10d|^(_dtensor|symm_mem|fsdp|inductor|streams)::|^aten::(set_|resize_|_print)|^(with_effects|print)$"
)
# A fault in the rerun must not destroy the program's CUDA context.
_ASSERTS = ("aten::_assert_async", "aten::_assert_scalar")
_TAKE_A_SEED = ("prims::inductor_random", "prims::inductor_randint")

# The arguments of nanhound_enter_node().
Site = tuple[bytes, bytes, bytes, bytes, bool]


@dataclass(frozen=True)
class Result:
    """Stands for the result of a node, among the arguments of a later one."""

    index: int


@dataclass(frozen=True)
class _Node:
    target: Any  # None for a constant, which `function` gives.
    function: Callable[..., Any]
    args: Any
    kwargs: Any
    site: Site | None  # None if the tracer is not to see its ops.
    last_uses: list[int]


def _name(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return str(target._schema.name)
    return str(getattr(target, "__name__", ""))


def _module(meta: dict[str, Any]) -> tuple[str, str]:
    """Dynamo writes a path as source code, such as L['self']._modules['layers'][0].mlp."""
    stack = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack")
    if not stack:
        return "", ""
    source, kind = list(stack.values())[-1]
    words = re.findall(r"\w+", _ROOT.split(source)[-1])
    path = ".".join(word for word in words if word not in ("_modules", "_orig_mod"))
    return path, (kind if isinstance(kind, str) else kind.__name__).rpartition(".")[2]


def _site(node: fx.Node) -> Site:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    path, kind = _module(node.meta)
    return (
        encode("\n".join("\t".join(frame) for frame in reversed(frames))),
        encode(path),
        encode(kind),
        encode(_name(node.meta.get("original_aten") or node.target) or "an input"),
        any("/torch/optim/" in file for file, _, _ in frames),
    )


def _seeds(count: int, device: torch.device) -> torch.Tensor:
    """As Inductor's code draws them."""
    return torch.randint(-(2**63), 2**63 - 1, [count], device=device)


@functools.lru_cache(maxsize=64)
def _compiled_alone(op: Callable[..., Any], args: Any, kwargs: Any, device: torch.device) -> Callable[..., Any]:
    """Among the `args`, None stands for the seed."""
    from torch._inductor.compile_fx import compile_fx_inner

    graph = fx.Graph()
    seed = graph.placeholder("seed")
    graph.output((graph.call_function(op, tuple(seed if arg is None else arg for arg in args), dict(kwargs)),))
    example = torch.zeros((), dtype=torch.long, device=device)
    return compile_fx_inner(fx.GraphModule({}, graph), [example])


def _draw(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run as an ordinary op, it would ignore its seed, and dropout would get other masks."""
    (seed,) = (arg for arg in args if isinstance(arg, torch.Tensor))
    others = tuple(None if arg is seed else tuple(arg) if isinstance(arg, list) else arg for arg in args)
    return _compiled_alone(op, others, tuple(kwargs.items()), seed.device)([seed])[0]


def _function(node: fx.Node) -> Callable[..., Any]:
    target: Any = node.target
    name = _name(target)
    if node.op == "call_method":
        return lambda owner, *args, **kwargs: getattr(owner, target)(*args, **kwargs)
    if name == "prims::inductor_seeds":
        return _seeds
    if name in _TAKE_A_SEED:
        return functools.partial(_draw, target)
    if name in _ASSERTS:
        return lambda *_args, **_kwargs: None
    # The kernels may have given a saved tensor other strides than the graph was traced with.
    if target in (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default):
        return torch.reshape
    # Only Python knows the ops of `prims`, so a trace must hold the aten ops that they stand for.
    if name in ("prims::convert_element_type", "prims::device_put"):
        return lambda tensor, *args: tensor.to(args[0])
    function: Callable[..., Any] = getattr(target, "impl_aten", target)
    return function


class GraphNodes:
    """It holds no tensor but the graph's constants."""

    def __init__(self, module: fx.GraphModule) -> None:
        nodes = list(module.graph.nodes)
        results: dict[fx.Node, Any] = {node: Result(index) for index, node in enumerate(nodes)}
        last_user = {used: node for node in nodes for used in node.all_input_nodes}
        self.nodes: list[_Node] = []
        self.input_count = sum(node.op == "placeholder" for node in nodes)
        for node in nodes[self.input_count :]:
            args, kwargs = map_arg((node.args, node.kwargs), results.__getitem__)
            last_uses = [results[used].index for used in node.all_input_nodes if last_user[used] is node]
            if node.op == "output":
                self.outputs = args[0]
                self.output_sites = [_site(arg) if isinstance(arg, fx.Node) else None for arg in node.args[0]]
            elif node.op == "get_attr":
                constant = operator.attrgetter(node.target)(module)
                self.nodes.append(_Node(None, lambda constant=constant: constant, (), {}, None, []))
            else:
                site = None if _name(node.target) in _TAKE_A_SEED else _site(node)
                self.nodes.append(_Node(node.target, _function(node), args, kwargs, site, last_uses))
        # By the input's position: where the graph writes it.
        self.write_sites = {
            results[node.args[0]].index: _site(node.args[1])
            for node in nodes
            if node.target is torch.ops.aten.copy_.default and isinstance(node.args[1], fx.Node)
        }
        sites = [node.site for node in self.nodes if node.site is not None]
        # It is an optimizer's step and nothing else, so it may be left out.
        self.only_updates = (
            bool(self.write_sites) and not self.outputs and all(site[4] or not site[0] for site in sites)
        )
        calls = [
            node.target
            for part in module.modules()
            if isinstance(part, fx.GraphModule)
            for node in part.graph.nodes
            if node.op == "call_function"
        ]
        self.has_effects = any(_HAS_EFFECTS.search(_name(target)) for target in calls)
        self.is_random = any(
            torch.Tag.nondeterministic_seeded in getattr(target, "tags", ()) or "rng" in _name(target)
            for target in calls
        )

    def run(self, tracer: Library, values: list[Any]) -> list[Any]:
        """It takes over the list of inputs, and frees each value after its last use."""

        def look_up(argument: Any) -> Any:
            return values[argument.index] if type(argument) is Result else argument

        with torch.no_grad(), torch._C._DisableAutocast():
            for node in self.nodes:
                args, kwargs = map_aggregate((node.args, node.kwargs), look_up)
                if node.site is not None:
                    tracer.enter_node(*node.site)
                try:
                    values.append(node.function(*args, **kwargs))
                finally:
                    tracer.leave_node()
                del args, kwargs
                for index in node.last_uses:
                    values[index] = None
        return [look_up(output) for output in self.outputs]
