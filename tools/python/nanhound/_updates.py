"""Has the gradients checked before an optimizer uses them and the weights after, and skips a bad step if asked to."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nanhound import _optimizer_facts as facts
from nanhound import _peers
from nanhound._buffers import SavedBuffers
from nanhound._inspect import class_attributes, class_bases
from nanhound._loop import TrainingLoop
from nanhound._native import Guard, Library
from nanhound._patching import guarded
from nanhound._tensors import Snapshot, clear_gradients, parameters_of, plain, with_gradients

# One backward pass may serve several optimizers. With more than this, each has a model of its own.
_MOST_OPTIMIZERS = 32


def has_torchs_step(optimizer: object) -> bool:
    """That uses the gradients as they are. A subclass may clean them first."""
    for base in class_bases(type(optimizer)):
        if (step := class_attributes(base).get("step")) is not None:
            break
    home = getattr(step, "__module__", None)
    return type(home) is str and home.startswith("torch.optim.")


class Updates:
    """Its methods raise the incident, once there is one."""

    def __init__(self, tracer: Library, loop: TrainingLoop, buffers: SavedBuffers) -> None:
        self._tracer = tracer
        self._loop = loop
        self._buffers = buffers
        self.begin(watching=False, skips=False)

    def begin(self, watching: bool, skips: bool) -> None:
        self._watching = watching
        self._skips = skips
        self._scaler_steps = False
        self._stepped = False
        self._updating: list[Any] = []
        self._are_plain = True  # Those parameters.
        self._buffers.forget()
        _peers.begin_session()

    def scaler_step(self, snapshot: Snapshot, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `step`, which is a GradScaler's."""
        self._scaler_steps, self._stepped = True, False
        try:
            result = step(*args, **kwargs)
        finally:
            self._scaler_steps = False
        if not self._stepped and not self._loop.capturing:
            self._guarded_check(snapshot, Guard.SKIPPED, is_first=False, is_torchs=False)
            self._keep_buffers_good(skipped=True)
        return result

    @guarded
    def before(self, snapshot: Snapshot, is_first: bool, is_torchs: bool) -> bool:
        """Returns whether it has taken the gradients away, so that the step is skipped."""
        self._stepped = True
        if self._loop.capturing:
            return False
        if self._scaler_steps:
            self._keep_buffers_good(self._check(snapshot, Guard.SCALER, is_first, is_torchs))
            return False
        guard = Guard.NONE if is_torchs else Guard.UNKNOWN
        if not self._skips:
            self._check(snapshot, guard, is_first, is_torchs)
            return False
        # The other ranks wait for this one's vote, even if its check fails.
        bad = self._guarded_check(snapshot, guard, is_first, is_torchs)
        agreed = _peers.any_step_is_bad(bool(bad))
        if agreed is None:
            remedy = b"the ranks did not all reach it in time, so each decided for itself"
            self._tracer.miss(b"votes on skipping an optimizer step", remedy, 1)
        if bad or agreed:
            clear_gradients(parameters_of(snapshot.optimizer))
            self._tracer.note_skipped_update()
        self._keep_buffers_good(bool(bad or agreed))
        return bool(bad or agreed)

    @guarded
    def _keep_buffers_good(self, skipped: bool) -> None:
        if self._skips:
            self._buffers.restore() if skipped else self._buffers.save()

    def after(self, optimizer: object) -> None:
        if self._loop.sampled:
            self._note_second_moments(optimizer)
        if self._watching or self._updating or self._loop.sampled:
            self._tracer.after_update(self._updating if self._are_plain else list(map(plain, self._updating)))
            self._updating = []

    def _check(self, snapshot: Snapshot, guard: Guard, is_first: bool, is_torchs: bool) -> bool:
        parameters = tensors = self._tracer.ordinary_parameters(snapshot.groups)
        gradients: list[Any] = []  # The tracer finds those of ordinary parameters.
        if parameters is None:
            parameters, tensors, gradients = with_gradients(parameters_of(snapshot.optimizer))
        bad = self._tracer.before_update(
            tensors,
            gradients,
            self._other_gradients(snapshot) if self._watching and self._loop.has_several_optimizers else [],
            guard,
            is_first,
            snapshot.identity,
            snapshot.groups,
            facts.gradient_scale(snapshot.optimizer) if guard == Guard.SCALER else None,
            is_torchs,
        )
        self._loop.raise_incident()
        if guard == Guard.UNKNOWN or (self._watching and guard != Guard.SKIPPED):
            self._updating, self._are_plain = parameters, tensors is parameters
        return bool(bad)

    _guarded_check = guarded(_check)

    def _note_second_moments(self, optimizer: object) -> None:
        if not (pairs := facts.second_moments(optimizer)):
            return
        self._tracer.hide_ops(True)
        try:
            correction = facts.bias_correction(optimizer)
        finally:
            self._tracer.hide_ops(False)
        self._tracer.note_second_moments(*map(list, zip(*pairs, strict=True)), correction)

    def _other_gradients(self, snapshot: Snapshot) -> list[Any]:
        """The step's log ends at the first update, so they have to be checked by then."""
        optimizers = self._loop.take_optimizers_after_backward(_MOST_OPTIMIZERS)
        if len(optimizers) < 2:
            return []
        known = set(map(id, parameters_of(snapshot.optimizer)))
        others = {id(p): p for other in optimizers for p in parameters_of(other) if id(p) not in known}
        return with_gradients(list(others.values()))[2]
