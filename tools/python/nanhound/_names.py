"""Names modules and their tensors as the user's model does, and tells the tracer which tensors to watch."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from nanhound import _trial
from nanhound._inspect import entries, is_a, type_name
from nanhound._native import Damage, Library, encode
from nanhound._tensors import members, parameter_groups, plain, plain_float, states

# How many modules and tensors may be walked again when an optimizer's parameters are watched. The bound keeps the cost
# in proportion to the optimizer's own, however many models and optimizers the program has.
_WALK_PER_OPTIMIZER = 32
_WALK_PER_PARAMETER = 8


def _joined(path: str, name: str) -> str:
    # torch.compile's wrapper is left out, so that a fix holds with it and without.
    word = str.__str__(name)
    return path if word == "_orig_mod" else f"{path}.{word}" if path else word


def _tensor_name(path: str, name: str) -> str:
    # As in a state dict.
    return _joined(path, name).replace("_checkpoint_wrapped_module.", "")


def _walk(top: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """As named_modules() does, which a model may have overridden and which hashes each module."""
    seen = set()
    pending = [(path, top)]
    while pending:
        path, module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            children = reversed(entries(members(module, "_modules")))
            pending += [(_joined(path, name), child) for name, child in children if is_a(child, nn.Module)]


class Names:
    """It keeps no module or tensor alive, and every table is keyed by id().

    A tensor gets no weak reference, since torch.utils.swap_tensors refuses one that has.
    """

    def __init__(self, tracer: Library) -> None:
        self._tracer = tracer
        self._named: set[int] = set()
        self._alive: dict[int, weakref.ref[nn.Module]] = {}
        self._paths: dict[int, str] = {}
        self._parents: dict[int, tuple[weakref.ref[nn.Module], str]] = {}
        # The outermost modules, in the order in which to walk them again.
        self._roots: deque[weakref.ref[nn.Module]] = deque()
        self._walk_allowance = 0
        # Each parameter's module, its name there and its full name; and each module's parameters.
        self._homes: dict[int, tuple[int, str, str]] = {}
        self._owned: dict[int, list[int]] = {}

    def note_parent(self, parent: nn.Module, name: str, child: nn.Module) -> None:
        self._remember(child)
        self._parents[id(child)] = weakref.ref(parent), name

    def learn(self, module: nn.Module) -> None:
        """Names all that is new in the model that the module is part of."""
        lineage = self._lineage(module)
        _trial.meet_model(lineage[-1][0])
        top, path = lineage[-1][0], ""
        if id(top) in self._named:
            # The model has grown, and only the new branch is walked.
            for part, name in reversed(lineage[:-1]):
                top, path = part, _joined(self._paths.get(id(top), ""), name)
                if id(top) not in self._named:
                    break
        else:
            self._add_root(top)
        parts = list(_walk(top, path))
        for path, part in parts:
            if top is lineage[-1][0] or id(part) not in self._named:
                self._remember(part)
                self._paths[id(part)] = path
                self._named.add(id(part))
                self._tracer.name_module(id(part), encode(path), encode(type_name(part)))
        self._watch(parts)

    def forget_models(self) -> None:
        for key in list(self._named):
            self._tracer.forget_module(key)
        self._named.clear()
        self._roots.clear()
        self._homes.clear()
        self._walk_allowance = 0

    def buffers(self) -> list[torch.Tensor]:
        """The float buffers of every model that has been called."""
        modules = [
            module for key in list(self._named) if (ref := self._alive.get(key)) and (module := ref()) is not None
        ]
        values = (plain_float(value) for module in modules for _, value in entries(members(module, "_buffers")))
        return [tensor for tensor in values if tensor is not None]

    def buffer_name(self, module: nn.Module, name: str) -> bytes:
        return encode(_tensor_name(self._paths.get(id(module), ""), name))

    def watch_parameters(self, optimizer: object) -> None:
        """Also watches some models again, in turn, since their tensors may have been moved or replaced."""
        self._walk_allowance += _WALK_PER_OPTIMIZER + _WALK_PER_PARAMETER * sum(map(len, parameter_groups(optimizer)))
        for _ in range(len(self._roots)):
            if self._walk_allowance <= 0:
                break
            reference = self._roots.popleft()
            if (root := reference()) is not None:
                self._roots.append(reference)
                self._walk_allowance -= self._watch(list(_walk(root, self._paths.get(id(root), ""))))
        self._walk_allowance = min(self._walk_allowance, 0)
        for _, tensor, name in self._parameters(optimizer):
            self._tracer.watch(tensor, Damage.PARAMETER, encode(name))

    def check_parameters(self, optimizer: object) -> None:
        """For an optimizer that assigns to `.data`, which is no op."""
        for _, tensor, name in self._parameters(optimizer):
            self._tracer.check(tensor, Damage.PARAMETER, encode(name), None)

    def watch_state(self, optimizer: object, is_new: bool) -> None:
        by_parameter = states(optimizer)
        for parameter, _, name in self._parameters(optimizer):
            for key, value in entries(by_parameter.get(id(parameter))):
                if (tensor := plain_float(value)) is not None:
                    full_name = encode(f"{str.__str__(key) if is_a(key, str) else 'state'} of {name}")
                    self._tracer.watch(tensor, Damage.OPTIMIZER_STATE, full_name)
                    if is_new:
                        self._tracer.check(tensor, Damage.OPTIMIZER_STATE, full_name, None)

    def _parameters(self, optimizer: object) -> Iterator[tuple[object, torch.Tensor, str]]:
        """Each parameter, its plain tensor and its name."""
        for number, group in enumerate(parameter_groups(optimizer)):
            for index, parameter in enumerate(group):
                if (tensor := plain(parameter)) is not None:
                    yield parameter, tensor, self._name_of(parameter) or f"param_groups[{number}]['params'][{index}]"

    def _name_of(self, parameter: object) -> str:
        owner, name, full_name = self._homes.get(id(parameter), (0, "", ""))
        module = reference() if (reference := self._alive.get(owner)) else None
        # The id may be that of a parameter that has since been freed.
        at_home = module is not None and dict.get(members(module, "_parameters"), name) is parameter
        return full_name if at_home else ""

    def _watch(self, parts: list[tuple[str, nn.Module]]) -> int:
        """Returns how many modules and tensors there were. A tensor that modules share gets its first name."""
        seen: dict[int, Any] = {}
        for path, module in parts:
            self._remember(module)
            self._disown(id(module))
            for damage, table in ((Damage.PARAMETER, "_parameters"), (Damage.BUFFER, "_buffers")):
                for name, value in entries(members(module, table)):
                    if id(value) in seen or (tensor := plain(value)) is None:
                        continue
                    seen[id(value)] = value
                    full_name = _tensor_name(path, name)
                    self._tracer.watch(tensor, damage, encode(full_name))
                    if damage == Damage.PARAMETER:
                        self._homes[id(value)] = id(module), name, full_name
                        self._owned.setdefault(id(module), []).append(id(value))
        return len(parts) + len(seen)

    def _add_root(self, root: nn.Module) -> None:
        # A program may make a module for each call, and never step an optimizer.
        if len(self._roots) > 2 * len(self._alive):
            self._roots = deque(reference for reference in list(self._roots) if reference() is not None)
        self._roots.append(weakref.ref(root))

    def _lineage(self, module: nn.Module) -> list[tuple[nn.Module, str]]:
        """From the module up to the outermost one, each with its name in the next."""
        lineage, seen = [], {id(module)}
        while (link := self._parents.get(id(module))) and (parent := link[0]()) is not None and id(parent) not in seen:
            siblings = members(parent, "_modules")
            name: str | None = link[1]
            if dict.get(siblings, link[1]) is not module:
                name = next((key for key, child in entries(siblings) if child is module), None)
            if name is None:
                break
            lineage.append((module, name))
            seen.add(id(parent))
            module = parent
        return [*lineage, (module, "")]

    def _remember(self, module: nn.Module) -> None:
        key = id(module)
        if key not in self._alive:
            self._alive[key] = weakref.ref(module, lambda _: self._forget(key))

    def _disown(self, module_key: int) -> None:
        for key in self._owned.pop(module_key, ()):
            if self._homes.get(key, (0,))[0] == module_key:
                self._homes.pop(key, None)

    def _forget(self, key: int) -> None:
        self._disown(key)
        self._named.discard(key)
        self._tracer.forget_module(key)
        for table in (self._paths, self._parents, self._alive):
            table.pop(key, None)
