"""Tells the tracer what the training loop is doing: modules, losses, optimizers and GradScalers."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nanhound import _trial
from nanhound._names import Names, handle
from nanhound._native import Activity, Damage, Library, encode
from nanhound._patching import is_compiling, replace, uncompiled, wrap
from nanhound._steps import StepCounter

Original = Callable[..., Any]

# Tensors seldom change places, and naming them all takes a millisecond or so.
_STEPS_BETWEEN_WATCHES = 100


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _float_tensors(value: object, depth: int = 3) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if value.is_floating_point() or value.is_complex():
            yield value
    elif depth and isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _float_tensors(item, depth - 1)


def _identity(optimizer: Any) -> int:
    """The same for an optimizer and its wrappers."""
    groups = getattr(optimizer, "param_groups", ())
    return next((id(parameter) for group in groups for parameter in group["params"]), id(optimizer))


def _inside_another_step() -> bool:
    """For a step hook. The stack tells, since a step that raises calls no hook to say that it is over."""
    step = sys._getframe(2)
    frame = step.f_back
    while frame is not None and frame.f_code is not step.f_code:
        frame = frame.f_back
    return frame is not None


def _addresses(optimizer: Optimizer) -> list[int]:
    """Of the parameters; none for torch's own optimizers, which update them in place."""
    if type(optimizer).__module__.startswith("torch."):
        return []
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return [
        tensor.data_ptr() for tensor in parameters if type(tensor) is nn.Parameter and torch._C._has_storage(tensor)
    ]


class TrainingHooks:
    def __init__(self, tracer: Library) -> None:
        self._tracer = tracer
        self._names = Names(tracer)
        # How many sessions had ended when each was made. One from an earlier notebook cell is not waited for.
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._sessions_ended = 0
        self._scaler_types: weakref.WeakSet[type] = weakref.WeakSet()
        self.begin(max_steps=0, keep_last_loss=False)
        self._hook_modules()
        self._hook_backward()
        self._hook_optimizers()
        self._hook_scaler_type(GradScaler)

    def begin(self, max_steps: int, keep_last_loss: bool) -> None:
        self._active = True
        self._max_steps = max_steps
        self._keep_last_loss = keep_last_loss
        self._loss_was_scaled = False
        self._saw_backward = False
        self._steps = 0
        self._counter = StepCounter(self._end_step)
        self._optimizer_steps: dict[int, int] = {}
        self._addresses_before_step: list[int] = []
        self._names.forget_models()

    def adopt_existing(self) -> None:
        """For hooks that went in after the program had built its models."""
        for thing in gc.get_objects():
            if issubclass(type(thing), Optimizer):
                self._note_optimizer(thing)
            elif issubclass(type(thing), GradScaler):
                self._hook_scaler_type(type(thing))
            elif issubclass(type(thing), nn.Module):
                for child in filter(lambda child: child is not None, vars(thing).get("_modules", {}).values()):
                    self._names.note_parent(thing, child)

    def end(self) -> None:
        self._active = False
        self._sessions_ended += 1
        self._tracer.set_activity(Activity.NONE)

    def _raise_incident(self) -> None:
        if interruption := self._tracer.interruption:
            self._tracer.interruption = None
            raise interruption
        if message := self._tracer.take_incident():
            raise RuntimeError(message.decode(errors="replace"))

    def _end_step(self) -> None:
        self._tracer.end_step()
        self._steps += 1
        self._raise_incident()
        if self._steps == self._max_steps:
            raise SystemExit(0)

    def _hook_modules(self) -> None:
        names, ids, original = self._names, self._names.module_ids, nn.Module.__call__

        @uncompiled
        def find(module: nn.Module) -> int:
            # One that is made on the fly inside another counts as that one.
            return set_module(-1) or names.learn(module)

        # Not through wrap(), whose second frame would slow every module call.
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not self._active:
                return original(module, *args, **kwargs)
            outer = set_module(ids.get(id(module)) or find(module))
            try:
                result = original(module, *args, **kwargs)
            finally:
                set_module(outer)
            if not outer and not self._saw_backward:
                self._check_output(module, result)
            return result

        set_module: Callable[[int], int] = self._tracer.module_setter(call.__code__)
        replace(nn.Module, "__call__", call)

        @uncompiled
        def on_submodule(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
            if not is_compiling() and child is not None:
                names.note_parent(parent, child)

        @uncompiled
        def on_buffer(module: nn.Module, name: str, new: torch.Tensor | None) -> None:
            if is_compiling() or not self._active:
                return
            old = module._buffers[name] if name in module._buffers else None  # noqa: SIM401 - a scripted one has no get()
            if old is not None and new is not None and new is not old and new.is_floating_point():
                self._tracer.watch(handle(new), Damage.BUFFER, names.buffer_name(module, name))
                self._tracer.check(handle(new), Damage.BUFFER, names.buffer_name(module, name), handle(old))

        nn.modules.module.register_module_module_registration_hook(on_submodule)
        nn.modules.module.register_module_buffer_registration_hook(on_buffer)

    @uncompiled
    def _check_output(self, module: nn.Module, result: object) -> None:
        if not _in_backward():
            _trial.note_output(result)
            for tensor in _float_tensors(result):
                self._tracer.check(handle(tensor), Damage.MODULE_OUTPUT, encode(type(module).__name__), None)

    def _hook_backward(self) -> None:
        @wrap(torch.autograd, "backward")
        def backward(original: Original, /, *args: Any, **kwargs: Any) -> None:
            if not self._active or _in_backward():
                original(*args, **kwargs)
                return
            self._check_losses(args[0] if args else kwargs.get("tensors"))
            self._doing(Activity.SEEDING_BACKWARD, original, *args, **kwargs)

    @uncompiled
    def _check_losses(self, tensors: object) -> None:
        self._saw_backward = True
        was_scaled, self._loss_was_scaled = self._loss_was_scaled, False
        for tensor in _float_tensors(tensors):
            # Anything larger comes with a gradient, as in a pipeline stage, and is no loss.
            if tensor.numel() == 1:
                self._tracer.check(handle(tensor), Damage.LOSS, b"", None)
                if not was_scaled:
                    self._note_loss(tensor)
        self._raise_incident()

    def _note_loss(self, loss: object) -> None:
        if self._keep_last_loss and isinstance(loss, torch.Tensor) and loss.numel() == 1:
            value = loss.item().real
            self._tracer.note_loss(value)
            _trial.note_loss(value)

    def _doing(self, activity: Activity, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        outer = self._tracer.set_activity(activity)
        try:
            return original(*args, **kwargs)
        finally:
            self._tracer.set_activity(outer)

    def _note_optimizer(self, optimizer: Optimizer) -> None:
        if type(optimizer).__hash__ is not None:
            self._optimizers[optimizer] = self._sessions_ended

    def _enter_step(self, optimizer: Any) -> None:
        if self._steps == 0:
            made = {_identity(known): when for known, when in self._optimizers.items()}
            self._counter.expect({key for key, when in made.items() if when == made.get(_identity(optimizer))})
        self._counter.enter(_identity(optimizer))

    def _hook_optimizers(self) -> None:
        @wrap(Optimizer, "__init__")
        def construct(original: Original, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self._note_optimizer(optimizer)

        @uncompiled
        def before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if is_compiling() or not self._active:
                return
            if _inside_another_step():
                self._counter.dismiss(_identity(optimizer))
                return
            self._enter_step(optimizer)
            if self._optimizer_steps.get(_identity(optimizer), 0) % _STEPS_BETWEEN_WATCHES == 0:
                self._names.watch_parameters(optimizer)
            self._addresses_before_step = _addresses(optimizer)
            has_closure = any(map(callable, (*args[1:], *kwargs.values())))
            self._tracer.set_activity(Activity.OPTIMIZER_WITH_CLOSURE if has_closure else Activity.OPTIMIZER)

        @uncompiled
        def after(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
            if is_compiling() or not self._active or _inside_another_step():
                return
            self._tracer.set_activity(Activity.NONE)
            if self._addresses_before_step != _addresses(optimizer):
                self._names.check_parameters(optimizer)
            key = _identity(optimizer)
            steps = self._optimizer_steps.get(key, 0)
            self._optimizer_steps[key] = steps + 1
            if steps % _STEPS_BETWEEN_WATCHES == 0:
                self._names.watch_state(optimizer, is_new=steps == 0)
            self._counter.leave(key)

        register_optimizer_step_pre_hook(before)
        register_optimizer_step_post_hook(after)

    def _hook_scaler_type(self, scaler_type: type) -> None:
        """Subclasses, such as FSDP's, override these methods without calling them."""
        if scaler_type in self._scaler_types:
            return
        self._scaler_types.add(scaler_type)

        def construct(original: Original, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
            original(scaler, *args, **kwargs)
            self._hook_scaler_type(type(scaler))

        def scale(original: Original, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._active:
                self._note_loss(args[0] if args else kwargs.get("outputs"))
                self._loss_was_scaled = True
            return self._doing(Activity.SCALING_LOSS, original, scaler, *args, **kwargs)

        def unscale(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            return self._doing(Activity.OPTIMIZER, original, *args, **kwargs)

        def step(original: Original, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
            optimizer = args[0] if args else kwargs.get("optimizer")
            if not self._active or optimizer is None or not scaler.is_enabled():
                return original(scaler, *args, **kwargs)
            self._enter_step(optimizer)
            self._counter.await_scaler()
            result = self._doing(Activity.OPTIMIZER, original, scaler, *args, **kwargs)
            self._counter.leave(_identity(optimizer))
            return result

        def update(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            result = self._doing(Activity.OPTIMIZER, original, *args, **kwargs)
            if self._active:
                self._counter.scaler_updated()
            return result

        hooks: dict[str, Original] = {"__init__": construct, "scale": scale, "unscale_": unscale, "step": step}
        for name, hook in {**hooks, "update": update}.items():
            if name in vars(scaler_type):
                wrap(scaler_type, name)(hook)
