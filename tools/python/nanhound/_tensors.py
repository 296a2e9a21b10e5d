"""Reads the program's tensors, modules and optimizers without running its code; see _inspect.py.

For a tensor, that also rules out `__torch_function__` and `__torch_dispatch__`, of a subclass or of a mode.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunction, TensorBase
from torch.jit._script import OrderedDictWrapper, OrderedModuleDict
from torch.nn import Parameter
from torch.optim import Optimizer

from nanhound._inspect import attribute, attributes, class_attributes, class_bases, entries, is_a, items

_is_leaf = vars(TensorBase)["is_leaf"].__get__
_get_grad = vars(TensorBase)["grad"].__get__
_set_grad = vars(TensorBase)["grad"].__set__
_optimizer_attributes = vars(Optimizer)["__dict__"].__get__
_dtype = vars(TensorBase)["dtype"].__get__


def plain(value: Any) -> torch.Tensor | None:
    """The tensor that holds the value's elements, such as a DTensor's local shard. None if there is no such tensor."""
    if type(value) is torch.Tensor or type(value) is nn.Parameter:
        return value
    if value is None or not is_a(value, torch.Tensor):
        return None
    if (local := attribute(value, "_local_tensor")) is not None:
        return plain(local)
    return None if torch._C._dispatch_keys(value).has(torch._C.DispatchKey.Python) else value


def plain_float(value: object) -> torch.Tensor | None:
    """Like plain(), but None too unless the elements are real or complex floats."""
    if (tensor := plain(value)) is None:
        return None
    with DisableTorchFunction():
        dtype = _dtype(tensor)
    return tensor if dtype.is_floating_point or dtype.is_complex else None


def with_gradients(values: list[Any]) -> tuple[list[Any], list[Any], list[torch.Tensor]]:
    """The parameters among the values that have a gradient; the same as plain tensors; and those gradients."""
    with DisableTorchFunction():
        parameters, gradients = [], []
        for value in values:
            # Asking any other tensor for its gradient gives a warning.
            is_parameter = type(value) is Parameter or (plain(value) is not None and _is_leaf(value))
            gradient = _get_grad(value) if is_parameter else None
            if type(gradient) is Tensor or (gradient := plain(gradient)) is not None:
                parameters.append(value)
                gradients.append(gradient)
    return parameters, list(map(plain, parameters)), gradients


def clear_gradients(values: list[Any]) -> None:
    with DisableTorchFunction():
        for value in values:
            if is_a(value, torch.Tensor):
                _set_grad(value, None)


def is_single(tensor: torch.Tensor) -> bool:
    with DisableTorchFunction():
        return TensorBase.numel(tensor) == 1


def single_value(tensor: torch.Tensor) -> float:
    """Of a plain tensor with one element. It waits for the device."""
    with DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return float(TensorBase.item(tensor).real)


def addresses(values: list[Any]) -> list[int]:
    """Of the ordinary parameters among the values."""
    with DisableTorchFunction():
        return [
            TensorBase.data_ptr(value)
            for value in values
            if type(value) is nn.Parameter and torch._C._has_storage(value)
        ]


def float_tensors(value: object, depth: int = 3) -> Iterator[torch.Tensor]:
    """The plain float tensors in a value, and in the lists, tuples, mappings and records nested in it."""
    if is_a(value, torch.Tensor):
        if (tensor := plain_float(value)) is not None:
            yield tensor
    elif depth:
        for item in contents(value):
            yield from float_tensors(item, depth - 1)


def contents(value: object) -> list[Any]:
    """Of a container or a record; nothing for any other object."""
    if is_a(value, dict) or is_a(value, list) or is_a(value, tuple) or is_a(value, SimpleNamespace):
        return items(value) or items(attributes(value))
    for base in class_bases(type(value)):
        if fields := class_attributes(base).get("__dataclass_fields__"):
            return [attribute(value, name) for name, _ in entries(fields)]
    if not _is_mapping(value):
        return []
    # Such as a UserDict, which keeps its values in an ordinary container.
    return [item for held in items(attributes(value)) for item in items(held)]


def _is_mapping(value: object) -> bool:
    return any("keys" in class_attributes(base) for base in class_bases(type(value)))


def members(module: nn.Module, table: str) -> dict[str, Any]:
    """The module's `_modules`, `_parameters` or `_buffers`. Only read it, through dict's own methods."""
    found = attribute(module, table)
    if type(found) is OrderedDictWrapper or type(found) is OrderedModuleDict:
        return dict(found.items())
    return found if is_a(found, dict) else {}


def innermost(optimizer: object, depth: int = 4) -> object:
    """Accelerate and Lightning wrap an optimizer in an object that only forwards to it."""
    if depth == 0 or attribute(optimizer, "param_groups") is not None:
        return optimizer
    inner = next((held for held in items(attributes(optimizer)) if is_a(held, Optimizer)), None)
    return optimizer if inner is None else innermost(inner, depth - 1)


def settings_groups(optimizer: object) -> list[dict[str, Any]]:
    """Its `param_groups`. Only read them, through dict's own methods."""
    groups = attribute(innermost(optimizer), "param_groups")
    return [group if is_a(group, dict) else {} for group in items(groups)]


def parameter_groups(optimizer: object) -> list[list[Any]]:
    return [items(dict.get(group, "params")) for group in settings_groups(optimizer)]


def parameters_of(optimizer: object) -> list[Any]:
    return [parameter for group in parameter_groups(optimizer) for parameter in group]


class Snapshot:
    """What the hooks around one step need to know of an optimizer. It keeps the optimizer alive."""

    __slots__ = ("groups", "has_own_hooks", "identity", "optimizer")

    def __init__(self, optimizer: object) -> None:
        self.optimizer = optimizer
        stored = _optimizer_attributes(optimizer) if is_a(optimizer, Optimizer) else {}
        self.has_own_hooks = bool(dict.get(stored, "_optimizer_step_pre_hooks"))
        groups = dict.get(stored, "param_groups")
        self.groups = groups if type(groups) is list else settings_groups(optimizer)
        first = dict.get(self.groups[0], "params") if self.groups and type(self.groups[0]) is dict else None
        # The same for an optimizer and its wrappers.
        self.identity = id((first if type(first) is list and first else parameters_of(optimizer) or [optimizer])[0])


def states(optimizer: object) -> dict[int, Any]:
    """By the id() of each parameter."""
    return {id(parameter): state for parameter, state in entries(attribute(innermost(optimizer), "state"))}
