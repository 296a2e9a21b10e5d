"""Starts and stops the tracer in this process. The hooks into torch go in once, and idle between sessions."""

from __future__ import annotations

import functools
import json
import sys
from dataclasses import dataclass
from typing import Any

from nanhound import _describe, _native, _torch_patches, _trial
from nanhound._imports import after_import
from nanhound._training import TrainingHooks


@dataclass
class _State:
    options: dict[str, Any] | None = None


_state = _State()


@functools.cache
def _hooks() -> TrainingHooks:
    tracer = _native.tracer()
    _torch_patches.install(tracer)
    hooks = TrainingHooks(tracer)
    # Under `nanhound run`, torch has only just been imported.
    if "runner_pid" not in (_state.options or {}):
        hooks.adopt_existing()
    return hooks


def options() -> dict[str, Any] | None:
    """Those of the running session, as the JSON of a pb::Options."""
    return _state.options


def start(chosen: dict[str, Any]) -> str:
    """Returns the id of the run."""
    tracer = _native.tracer()
    if problem := tracer.start(json.dumps(chosen).encode()):
        raise _native.Unavailable(problem.decode(errors="replace"))
    run_id: str = tracer.run_id().decode()
    _state.options = {**chosen, "run_id": run_id}
    _hooks().begin(max_steps=int(chosen.get("max_steps", 0)), keep_last_loss=chosen.get("keep_last_loss", False))
    _trial.start(chosen.get("trial"))
    if chosen.get("eager"):
        after_import("torch._dynamo", lambda dynamo: dynamo.set_stance("force_eager"))
    return run_id


def stop(error: BaseException | None = None) -> None:
    """`error` is what ends the traced code, if anything does."""
    if _state.options is None:
        return
    _state.options = None
    tracer = _native.tracer()
    _hooks().end()
    if finding := _describe.exception(error):
        messages = "\n".join(map(_describe.message, _describe.causes(error)))
        tracer.report_exception(json.dumps(finding).encode(), _native.encode(messages))
    dynamo = sys.modules.get("torch._dynamo.utils")
    if dynamo and (graphs := dynamo.counters["stats"]["unique_graphs"]):
        remedy = b"a NaN in one is found where it comes out; --eager checks each op"
        tracer.miss(b"graphs compiled by torch.compile", remedy, graphs)
    tracer.stop()


def restart_in_child() -> None:
    """After fork(), which leaves the parent's tracer behind."""
    if _state.options is not None:
        start(_state.options)
