"""Describes a compiled graph whose kernels disagree with its ops, in the JSON form of the trace's CompiledGraph."""

from __future__ import annotations

import ast
import functools
import json
import math
from typing import Any

import torch

from nanhound._graph_nodes import GraphNodes, Result

_CONSTANTS = {torch.dtype: "dtype", torch.layout: "layout", torch.memory_format: "memory_format"}


def _argument(value: Any, values: list[dict[str, Any]]) -> dict[str, Any]:
    if type(value) is Result:
        return values[value.index]
    if value is None:
        return {}
    if isinstance(value, (list, tuple)):
        return {"list": {"items": [_argument(item, values) for item in value]}}
    if type(value) is float:
        return {"real": value if math.isfinite(value) else json.dumps(value)}
    if type(value) in _CONSTANTS:
        return {_CONSTANTS[type(value)]: str(value).removeprefix("torch.")}
    if type(value) is torch.device:
        return {"device": str(value)}
    field = {bool: "boolean", int: "integer", str: "text"}.get(type(value))
    return {field: value} if field else {"unsupported": type(value).__name__}


def _op(target: Any) -> dict[str, Any]:
    if isinstance(target, torch._ops.OpOverload):
        return {"site": {"op": target._schema.name}, "overload": target._schema.overload_name}
    return {"site": {"op": f"operator::{getattr(target, '__name__', target)}"}}


def describe(nodes: GraphNodes, inputs: list[Any], kernel: str) -> tuple[list[torch.Tensor], str]:
    """The tensors that the graph takes, with its constants among them, and the message."""
    constants = [node.function() for node in nodes.nodes if node.target is None]
    tensors = [value for value in (*inputs, *constants) if isinstance(value, torch.Tensor)]
    given, computed = iter(range(len(tensors))), len(tensors)

    def source(value: Any) -> dict[str, Any]:
        return {"graph_value": next(given)} if isinstance(value, torch.Tensor) else _argument(value, [])

    values = [source(value) for value in inputs]
    ops: list[dict[str, Any]] = []
    for node in nodes.nodes:
        if node.target is None:
            values.append(source(node.function()))
            continue
        arguments = [_argument(value, values) for value in node.args]
        arguments += [{"name": name, **_argument(value, values)} for name, value in node.kwargs.items()]
        values.append({"graph_value": computed + len(ops)})
        ops.append({**_op(node.target), "arguments": arguments})
    results = [_argument(output, values) for output in nodes.outputs]
    return tensors, json.dumps({"kernel": kernel, "nodes": ops, "results": results})


def _names(code: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(code) if isinstance(node, ast.Name)]


@functools.lru_cache(maxsize=1)
def _parse(source: str) -> ast.Module:
    return ast.parse(source)


def kernel_that_wrote(source: str, index: int, is_input: bool) -> str:
    """Reads Inductor's code for a graph. `index` counts its results, or the inputs. Empty if the code does not say."""
    try:
        module = _parse(source)
    except SyntaxError:
        return ""
    calls = [node for node in ast.walk(module) if isinstance(node, ast.FunctionDef) and node.name == "call"]
    if not calls:
        return ""
    first, last = calls[-1].body[0], calls[-1].body[-1]
    listed = first.targets[0] if is_input and isinstance(first, ast.Assign) else getattr(last, "value", None)
    if not isinstance(listed, ast.Tuple) or index >= len(listed.elts):
        return ""
    buffers = set(_names(listed.elts[index])) - {"reinterpret_tensor"}
    # A kernel's call is a statement of its own. Each use of some memory has its own name, so a result's writer is the
    # first to be given it, and an input's the last.
    statements = [node for node in ast.walk(calls[-1]) if isinstance(node, ast.Expr)]
    kernels = [
        ast.unparse(statement.value.func).removesuffix(".run")
        for statement in sorted(statements, key=lambda statement: statement.lineno)
        if isinstance(statement.value, ast.Call) and buffers & set(_names(statement))
    ]
    kernels = [name for name in kernels if not name.startswith("assert_")]
    return kernels[-1 if is_input else 0] if kernels else ""
