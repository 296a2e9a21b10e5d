"""The part of a `nanhound bisect` trial that runs inside the program.

The program is not edited, so nobody calls fix.py's `apply(model)`: this module does, when it first meets the model.
It also leaves notes for the command in the trial's folder, which tools/cli/bisect/trial.cc reads. Outside a trial,
every function here does nothing.
"""

from __future__ import annotations

import functools
import os
import runpy
import stat
import sys
import time
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import nn
from torch.jit import ScriptModule
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nanhound._imports import after_import
from nanhound._patching import is_compiling, uncompiled, wrap

_LOW_PRECISION = (torch.float16, torch.bfloat16)

_trial: dict[str, Any] = {}  # A pb::Trial.
_changed: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def start(trial: dict[str, Any] | None) -> None:
    """A forked child calls it again, and keeps its parent's hooks."""
    if not trial or _trial:
        return
    _trial.update(trial)
    if trial.get("stop_before_saving"):
        _stop_before_saving()
    if trial.get("script") or trial.get("fp32_models"):
        register_optimizer_step_pre_hook(_widen_state)

        # It sorts the parameters by dtype when it is made, before any of them is used.
        @wrap(nn.parallel.DistributedDataParallel, "__init__")
        def distribute(original: Callable[..., None], self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
            meet_model(module)
            original(self, module, *args, **kwargs)


def meet_model(model: nn.Module) -> None:
    """For an outermost module, before any part of it runs."""
    if not _trial.get("script") and not _trial.get("fp32_models"):
        return
    while inner := [part for name, part in model.named_children() if name in ("module", "_orig_mod")]:
        model = inner[0]
    if id(model) in _changed:
        return
    # A parameter that is made under inference_mode could never be trained.
    with torch.inference_mode(False):
        if _trial.get("fp32_models"):
            _changed[id(model)] = model.float()
            for layer in model.modules():
                if next(layer.parameters(recurse=False), None) is not None and not isinstance(layer, ScriptModule):
                    layer.register_forward_pre_hook(_widen_inputs)
        elif _is_meant(model):
            _changed[id(model)] = model
            _note("models", type(model).__name__)
            try:
                _script()["apply"](model)
            except Exception as error:
                _note("apply_errors", repr(error))


def note_loss(loss: float) -> None:
    if _trial and os.environ.get("RANK", "0") == "0":
        _note("losses", repr(loss))


def note_output(result: object) -> None:
    """A program that only evaluates has no backward pass to point out its loss, but its model may return one."""
    if _trial and isinstance(result, dict):
        loss = result.get("loss")
        if isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.is_floating_point() and not loss.is_meta:
            note_loss(loss.item())


def _note(topic: str, line: str) -> None:
    with open(os.path.join(_trial["folder"], topic), "a", encoding="utf-8", errors="replace") as file:
        file.write(line + "\n")


@functools.cache
def _script() -> dict[str, Any]:
    return runpy.run_path(_trial["script"])


def _is_meant(model: nn.Module) -> bool:
    if names := _script().get("FP32_MODULES"):
        return set(names) <= {name for name, _ in model.named_modules(remove_duplicate=False)}
    return any(parameter.dtype in _LOW_PRECISION for parameter in model.parameters())


def _widen_inputs(_layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.float() if isinstance(x, torch.Tensor) and x.dtype in _LOW_PRECISION else x for x in args)


@uncompiled
def _widen_state(optimizer: Optimizer, _args: object, _kwargs: object) -> None:
    """A user calls apply() before the optimizer loads a checkpoint, and loading then does this."""
    if is_compiling():
        return
    for parameter, state in optimizer.state.items():
        if isinstance(state, dict) and getattr(parameter, "dtype", None) == torch.float32:
            for key, value in state.items():
                if isinstance(value, torch.Tensor) and value.dtype in _LOW_PRECISION:
                    state[key] = value.float()


def _stop_before_saving() -> None:
    """For a system on which the command cannot guard the user's files. It sees only what Python code does."""
    started = time.time()
    temporary: list[str] = []  # Folders that the trial made for itself.

    def stop(path: object) -> NoReturn:
        _note("stopped", str(path))
        raise SystemExit(0)

    def check(path: object, folder: int | None = None) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        name = os.fsdecode(path)
        if name.startswith(("/dev/", "/proc/", "/sys/", _trial["folder"])) or name.endswith((".lock", ".pyc")):
            return
        try:
            found = os.stat(name, dir_fd=None if folder == -1 else folder)
        except OSError:
            return
        if stat.S_ISREG(found.st_mode) and found.st_ctime < started:
            stop(name)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            if arguments[2] & (os.O_WRONLY | os.O_RDWR) and arguments[2] & (os.O_APPEND | os.O_TRUNC) != os.O_APPEND:
                check(arguments[0])
        elif event == "tempfile.mkdtemp":
            temporary.append(os.path.join(os.fsdecode(arguments[0]), ""))
        elif event == "os.remove":
            check(*arguments)
        elif event == "os.truncate":
            check(arguments[0])
        elif event == "os.rename":
            check(arguments[0], arguments[2])
            check(arguments[1], arguments[3])

    # These write from native code. Even a new checkpoint does harm, since the next trial would resume from it.
    def save(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        target = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
        if isinstance(target, str | os.PathLike) and not str(target).startswith(tuple(temporary)):
            stop(target)
        return original(*args, **kwargs)

    def guard_safetensors(module: ModuleType) -> None:
        wrap(module, "save_file")(save)

    sys.addaudithook(audit)
    wrap(torch, "save")(save)
    after_import("safetensors.torch", guard_safetensors)
