"""Where the training loop is: what the hooks of _training.py and _scaler.py share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nanhound import _trial
from nanhound._inspect import WeakIdentityMap
from nanhound._native import Activity, Library
from nanhound._patching import guarded
from nanhound._steps import StepCounter
from nanhound._tensors import (
    Snapshot,
    float_tensors,
    is_single,
    parameters_of,
    plain_float,
    single_value,
    with_gradients,
)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class TrainingLoop:
    """Its methods raise the incident, once there is one, and SystemExit after the last step that is wanted."""

    def __init__(self, tracer: Library) -> None:
        self._tracer = tracer
        # How many sessions had ended when each was made. One from an earlier notebook cell is not waited for.
        self._optimizers: WeakIdentityMap[object, int] = WeakIdentityMap()
        self._sessions_ended = 0
        self.has_several_optimizers = False
        # While a CUDA graph is captured, no op may be added and none waited for. Its steps happen at each replay.
        self.capturing = False
        self._captured_steps = 0
        self.begin(max_steps=0, keep_last_loss=False, owns_program=False)
        self.active = False

    def begin(self, max_steps: int, keep_last_loss: bool, owns_program: bool) -> None:
        self.active = True
        self._owns_program = owns_program
        self.saw_backward = False
        self.sampled = False
        self._has_new_gradients = False
        self.counter = StepCounter(self.end_step)
        self._max_steps = max_steps
        self._keep_last_loss = keep_last_loss
        self._loss_was_scaled = False
        self._steps = 0
        # The optimizers that the counter has yet to hear of, and the session whose optimizers it waits for.
        self._unannounced = self._optimizers
        self._awaited_session: int | None = None

    def end(self) -> None:
        self.active = False
        self._sessions_ended += 1
        self._tracer.set_activity(Activity.NONE)

    def begin_capture(self) -> None:
        self.capturing, self.sampled, self._captured_steps = True, False, 0

    def end_capture(self) -> int:
        """Returns how many steps the graph holds."""
        self.capturing = False
        return self._captured_steps

    def doing(self, activity: Activity, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer = self._tracer.set_activity(activity)
        try:
            return original(*args, **kwargs)
        finally:
            self._tracer.set_activity(outer)

    @guarded
    def note_optimizer(self, optimizer: object) -> None:
        self._optimizers.set(optimizer, self._sessions_ended)
        self.has_several_optimizers = len(self._optimizers) > 1
        if self._steps == 0:
            self._unannounced.set(optimizer, self._sessions_ended)

    def enter_step(self, key: int) -> None:
        """`key` is a Snapshot's identity."""
        if self._steps == 0:
            sessions = {Snapshot(known).identity: session for known, session in self._unannounced.items()}
            self._unannounced = WeakIdentityMap()
            if self._awaited_session is None:
                self._awaited_session = sessions.get(key)
            self.counter.expect({known for known, session in sessions.items() if session == self._awaited_session})
        self.counter.enter(key)

    def optimizer_of(self, tensors: list[Any]) -> object:
        """The latest whose first parameter with a gradient is among the tensors; None if there is none."""
        ids = set(map(id, tensors))
        for optimizer, _ in reversed(self._optimizers.items()):
            parameters = with_gradients(parameters_of(optimizer))[0]
            if parameters and id(parameters[0]) in ids:
                return optimizer
        return None

    def take_optimizers_after_backward(self, most: int) -> list[object]:
        """Those that step in this loop, once after each backward pass; none if the program has more than `most`."""
        fresh, self._has_new_gradients = self._has_new_gradients, False
        if not fresh or len(self._optimizers) > most:
            return []
        return [known for known, session in self._optimizers.items() if session == self._awaited_session]

    @guarded
    def note_scaling(self, loss: object) -> None:
        self._loss_was_scaled = True
        self._note_loss(loss)

    @guarded
    def check_losses(self, tensors: object) -> None:
        self.saw_backward = self._has_new_gradients = True
        was_scaled, self._loss_was_scaled = self._loss_was_scaled, False
        for tensor in (tensors,) if type(tensors) is Tensor else float_tensors(tensors):
            self._tracer.check_if_loss(tensor)
            if self._keep_last_loss and not was_scaled:
                self._note_loss(tensor)
        self.raise_incident()

    def _note_loss(self, loss: object) -> None:
        if self.capturing or not self._keep_last_loss:
            return
        if (tensor := plain_float(loss)) is not None and is_single(tensor):
            value = single_value(tensor)
            self._tracer.note_loss(value)
            _trial.note_loss(value)

    def raise_incident(self) -> None:
        if self.capturing:
            return
        if self._tracer.interruption is not None:
            # A local variable would make a cycle with its traceback.
            try:
                raise self._tracer.interruption
            finally:
                self._tracer.interruption = None
        if self._tracer.is_incident_due() and (message := self._tracer.take_incident()):
            raise RuntimeError(message.decode(errors="replace"))

    def end_step(self) -> None:
        if self.capturing:
            self._captured_steps += 1
            return
        answer = self._tracer.end_step()
        self._steps += 1
        done, self.sampled = answer & 1, answer & 2 != 0
        self.raise_incident()
        if self._steps == self._max_steps or (done and self._owns_program):
            raise SystemExit(0)
