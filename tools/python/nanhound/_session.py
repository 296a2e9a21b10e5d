"""Starts and stops the tracer in this process. The hooks into torch go in once, and idle between sessions."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from nanhound import _describe, _errors, _imports, _native, _patching, _torch_patches, _trial
from nanhound._pytest import Tests
from nanhound._training import TrainingHooks


@dataclass
class _State:
    options: dict[str, Any] | None = None
    hooks: TrainingHooks | None = None
    tests: Tests | None = None
    hooks_problem: str = ""  # Some may be in already, so there is no second attempt.


_state = _State()


def _hooks(chosen: dict[str, Any]) -> TrainingHooks:
    if _state.hooks is None and not _state.hooks_problem:
        tracer = _native.tracer()
        _patching.failure_listeners.append(_count_failed_call)
        _imports.failure_listeners.append(_note_unhooked_module)
        try:
            _torch_patches.install(tracer)
            hooks = TrainingHooks(tracer)
            # Under `nanhound run`, torch has only just been imported.
            if "runner_pid" not in chosen:
                hooks.adopt_existing()
            else:
                _state.tests = Tests(tracer, hooks.forget_backward)
                _imports.after_import("_pytest.runner", _state.tests.hook)
            _state.hooks = hooks
        except Exception as error:
            _state.hooks_problem = f"its hooks do not fit this torch ({_describe.summary(error)}); try nanhound doctor"
    if _state.hooks is None:
        raise _native.Unavailable(_state.hooks_problem)
    return _state.hooks


def _count_failed_call(cause: str) -> None:
    remedy = f"a loss, a step or a name may have been missed (first: {cause})"
    _native.tracer().miss(b"calls of nanhound's Python hooks that failed", _native.encode(remedy), 1)


def _note_unhooked_module(name: str, error: Exception) -> None:
    if _state.options is not None:
        from nanhound import _record

        remedy = f"nanhound could not hook it ({_describe.summary(error)}); try nanhound doctor"
        _record.blind_spot(_state.options, f"what {name} does", remedy)


def options() -> dict[str, Any] | None:
    """Those of the running session, as the JSON of a pb::Options."""
    return _state.options


def start(chosen: dict[str, Any]) -> str:
    """Returns the id of the run. If it raises Unavailable, nothing is being traced."""
    tracer = _native.tracer()
    if problem := tracer.start(json.dumps(chosen).encode()):
        raise _native.Unavailable(problem.decode(errors="replace"))
    run_id: str = tracer.run_id().decode()
    _state.options = {**chosen, "run_id": run_id}
    try:
        hooks = _hooks(chosen)
        hooks.begin(chosen)
        _trial.start(chosen.get("trial"))
    except BaseException:
        stop()
        raise
    if chosen.get("eager"):
        _imports.after_import("torch._dynamo", lambda dynamo: dynamo.set_stance("force_eager"))
    return run_id


def stop(error: BaseException | None = None) -> None:
    """`error` is what ends the traced code, if anything does."""
    if _state.options is None:
        return
    _state.options = None
    try:
        if _state.hooks is not None:
            _state.hooks.end()
        if _state.tests is None or not _state.tests.is_of_a_test(error):
            _errors.report(error)
    finally:
        _native.tracer().stop()


def restart_in_child() -> None:
    """After fork(), which leaves the parent's tracer behind."""
    chosen = _state.options
    if chosen is None:
        return
    try:
        start(chosen)
    except Exception as error:
        from nanhound import _record

        stop()
        _record.not_started(chosen, _describe.message(error))
