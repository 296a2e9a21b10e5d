"""Follows optimizers: their steps, whether eager or compiled, and the state that they load."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from nanhound._inspect import WeakIdentityMap, class_attributes
from nanhound._loop import TrainingLoop
from nanhound._names import Names
from nanhound._native import Activity, Library
from nanhound._optimizer_facts import steps_done
from nanhound._patching import guarded, wrap
from nanhound._tensors import Snapshot, addresses, parameters_of
from nanhound._updates import Updates, has_torchs_step

Original = Callable[..., Any]
Call = tuple[tuple[Any, ...], dict[str, Any]]

# Tensors seldom change places, and naming them all takes milliseconds. So it is done when the parameters are seen to
# have moved, and now and then for the sake of buffers and state.
_STEPS_BETWEEN_LOOKS = 100
_STEPS_BETWEEN_WATCHES = 1000


def _inside_another_step() -> bool:
    """For a step hook. Only the stack can tell, since a step that raises calls no hook to say that it is over."""
    step = sys._getframe(3)  # Past the hook and its guard.
    frame = step.f_back
    while frame is not None and frame.f_code is not step.f_code:
        frame = frame.f_back
    return frame is not None


@dataclass(slots=True)
class _Progress:
    """Of one optimizer."""

    # Torch's own update the parameters in place. Others may assign to `.data`.
    may_move_parameters: bool
    has_torchs_step: bool = False
    steps: int = 0
    # From the start of its latest step.
    identity: int = 0
    addresses: list[int] | None = None
    watches: bool = False
    watched_addresses: list[int] | None = None


def _after_closure(args: tuple[Any, ...], kwargs: dict[str, Any], action: Callable[[], object]) -> Call:
    """For the step of one of torch's optimizers, which take nothing but a closure. That makes the gradients."""
    closure = args[1] if len(args) > 1 else next(iter(kwargs.values()))

    def closure_then_action() -> Any:
        loss = closure()
        action()
        return loss

    return (args[:1], {"closure": closure_then_action})


class OptimizerHooks:
    def __init__(self, tracer: Library, loop: TrainingLoop, names: Names, updates: Updates) -> None:
        self._tracer, self._loop, self._names, self._updates = tracer, loop, names, updates
        self._open_steps = 0  # Also those that raised.
        self.begin()

        @wrap(Optimizer, "__init__")
        def construct(original: Original, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            loop.note_optimizer(optimizer)

        @wrap(Optimizer, "load_state_dict")
        def load(original: Original, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
            result = original(optimizer, *args, **kwargs)
            if loop.active and (steps := steps_done(optimizer)) is not None:
                tracer.note_resume(steps)
            return result

        @guarded
        def before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
            is_inner = self._open_steps > 0 and _inside_another_step()
            self._open_steps = self._open_steps + 1 if is_inner else 1
            if not loop.active:
                return None
            snapshot = Snapshot(optimizer)
            if is_inner:
                loop.counter.dismiss(snapshot.identity)
                return None
            is_first, is_torchs = self._enter(snapshot)
            has_closure = (len(args) > 1 or kwargs) and any(map(callable, (*args[1:], *kwargs.values())))
            if not has_closure:
                updates.before(snapshot, is_first, is_torchs)
            tracer.set_activity(Activity.OPTIMIZER_WITH_CLOSURE if has_closure else Activity.OPTIMIZER)
            if not has_closure or not is_torchs:
                return None
            return _after_closure(args, kwargs, functools.partial(updates.before, snapshot, is_first, is_torchs))

        @guarded
        def after(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
            is_inner = self._open_steps != 1 and _inside_another_step()
            self._open_steps = max(self._open_steps - 1, 1) if is_inner else 0
            if loop.active and not is_inner:
                self._leave(optimizer)

        register_optimizer_step_pre_hook(before)
        register_optimizer_step_post_hook(after)

    def begin(self) -> None:
        self._progress: WeakIdentityMap[object, _Progress | None] = WeakIdentityMap()

    @guarded
    def enter_compiled(self, inputs: list[Any]) -> tuple[object, bool] | None:
        """For a graph that updates weights, since torch.compile leaves out the step's hooks.

        Gives the optimizer, for leave(), and whether its step is to be skipped.
        """
        optimizer = self._loop.optimizer_of(inputs)
        if optimizer is None or self._loop.counter.is_stepping((snapshot := Snapshot(optimizer)).identity):
            return None
        skipped = self._updates.before(snapshot, *self._enter(snapshot))
        self._tracer.set_activity(Activity.OPTIMIZER)
        return optimizer, bool(skipped)

    def _enter(self, snapshot: Snapshot) -> tuple[bool, bool]:
        """Returns whether it is the optimizer's first step, and whether that uses the gradients as they are."""
        self._loop.enter_step(snapshot.identity)
        if (progress := self._progress.get(snapshot.optimizer, None)) is None:
            home = class_attributes(type(snapshot.optimizer)).get("__module__")
            progress = _Progress(may_move_parameters=not (type(home) is str and home.startswith("torch.")))
            self._progress.set(snapshot.optimizer, progress)
        progress.identity = snapshot.identity
        if progress.steps % _STEPS_BETWEEN_LOOKS == 0:
            progress.has_torchs_step = has_torchs_step(snapshot.optimizer)
            parameters = parameters_of(snapshot.optimizer)
            before, progress.watched_addresses = progress.watched_addresses, addresses(parameters)
            # No address is known of a subclass, such as a DTensor.
            may_have_moved = before != progress.watched_addresses or len(before or ()) < len(parameters)
            progress.watches = may_have_moved or progress.steps % _STEPS_BETWEEN_WATCHES == 0
            if progress.watches:
                self._names.watch_parameters(snapshot.optimizer)
        if progress.may_move_parameters:
            progress.addresses = addresses(parameters_of(snapshot.optimizer))
        return progress.steps == 0, progress.has_torchs_step and not snapshot.has_own_hooks

    @guarded
    def leave(self, optimizer: object) -> None:
        self._leave(optimizer)

    def _leave(self, optimizer: object) -> None:
        self._tracer.set_activity(Activity.NONE)
        # Tracing may have begun inside the step.
        if (progress := self._progress.get(optimizer, None)) is None:
            return
        if progress.may_move_parameters and progress.addresses != addresses(parameters_of(optimizer)):
            self._names.check_parameters(optimizer)
        progress.steps += 1
        if progress.watches:
            progress.watches = False
            self._names.watch_state(optimizer, is_new=progress.steps == 1)
        self._updates.after(optimizer)
        self._loop.counter.leave(progress.identity)
