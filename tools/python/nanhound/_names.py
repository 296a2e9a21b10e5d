"""Names modules and their tensors as the user's model does."""

from __future__ import annotations

import weakref
from collections.abc import Iterator

import torch
from torch import nn
from torch.optim import Optimizer

from nanhound import _trial
from nanhound._native import Damage, Library, encode


def handle(tensor: torch.Tensor) -> int:
    """What the C API takes for a tensor; of a DTensor, for its local shard."""
    return int(getattr(tensor, "_local_tensor", tensor)._cdata)


class Names:
    """It keeps no module or tensor alive. Modules are told apart by id(), since some define __eq__."""

    def __init__(self, tracer: Library) -> None:
        self._tracer = tracer
        self.module_ids: dict[int, int] = {}
        self._paths: dict[int, str] = {}
        self._parents: dict[int, weakref.ref[nn.Module]] = {}
        self._alive: dict[int, weakref.ref[nn.Module]] = {}
        self._roots: set[int] = set()

    def note_parent(self, parent: nn.Module, child: nn.Module) -> None:
        self._remember(child)
        self._parents[id(child)] = weakref.ref(parent)

    def learn(self, module: nn.Module) -> int:
        """Names the whole model that the module is part of, and returns the module's id."""
        root = self._root_of(module)
        _trial.meet_model(root)
        self._remember(root)
        self._roots.add(id(root))
        for name, part in root.named_modules():
            # torch.compile's wrapper is left out, so that a fix holds with it and without.
            path = ".".join(word for word in name.split(".") if word != "_orig_mod")
            self._remember(part)
            self._paths[id(part)] = path
            self.module_ids[id(part)] = self._tracer.module_id(encode(path), encode(type(part).__name__))
        self._watch_model(root)
        return self.module_ids.get(id(module), 0)

    def forget_models(self) -> None:
        self.module_ids.clear()
        self._roots.clear()

    def buffer_name(self, module: nn.Module, name: str) -> bytes:
        return encode(f"{self._paths.get(id(module), '')}.{name}".lstrip("."))

    def watch_parameters(self, optimizer: Optimizer) -> None:
        """Also watches the models again, whose tensors may have been moved or replaced."""
        for parameter, name in self._parameters(optimizer):
            self._tracer.watch(handle(parameter), Damage.PARAMETER, encode(name))
        for root in self._live_roots():
            self._watch_model(root)

    def check_parameters(self, optimizer: Optimizer) -> None:
        """For an optimizer that assigns to `.data`, which is no op."""
        for parameter, name in self._parameters(optimizer):
            self._tracer.check(handle(parameter), Damage.PARAMETER, encode(name), None)

    def watch_state(self, optimizer: Optimizer, is_new: bool) -> None:
        for parameter, name in self._parameters(optimizer):
            state = optimizer.state.get(parameter)
            for key, value in state.items() if isinstance(state, dict) else ():
                if isinstance(value, torch.Tensor) and value.is_floating_point():
                    full_name = encode(f"{key} of {name}")
                    self._tracer.watch(handle(value), Damage.OPTIMIZER_STATE, full_name)
                    if is_new:
                        self._tracer.check(handle(value), Damage.OPTIMIZER_STATE, full_name, None)

    def _parameters(self, optimizer: Optimizer) -> Iterator[tuple[torch.Tensor, str]]:
        names = {id(tensor): name for root in self._live_roots() for name, tensor in root.named_parameters()}
        for number, group in enumerate(optimizer.param_groups):
            for index, parameter in enumerate(group["params"]):
                yield parameter, names.get(id(parameter), f"param_groups[{number}]['params'][{index}]")

    def _watch_model(self, root: nn.Module) -> None:
        for damage, tensors in ((Damage.PARAMETER, root.named_parameters()), (Damage.BUFFER, root.named_buffers())):
            for name, tensor in tensors:
                if isinstance(tensor, torch.Tensor):
                    self._tracer.watch(handle(tensor), damage, encode(name))

    def _live_roots(self) -> list[nn.Module]:
        references = [self._alive.get(key) for key in list(self._roots)]
        return [root for reference in references if reference and (root := reference()) is not None]

    def _root_of(self, module: nn.Module) -> nn.Module:
        seen = {id(module)}
        while (reference := self._parents.get(id(module))) and (parent := reference()) is not None:
            if id(parent) in seen or not any(child is module for child in parent._modules.values()):
                break
            seen.add(id(parent))
            module = parent
        return module

    def _remember(self, module: nn.Module) -> None:
        key = id(module)
        if key not in self._alive:
            self._alive[key] = weakref.ref(module, lambda _: self._forget(key))

    def _forget(self, key: int) -> None:
        for table in (self.module_ids, self._paths, self._parents, self._alive):
            table.pop(key, None)
        self._roots.discard(key)
