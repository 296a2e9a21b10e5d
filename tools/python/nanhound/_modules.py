"""Hooks on modules: their calls, and the submodules and buffers that they are given."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import nn

from nanhound import _trial
from nanhound._inspect import is_a, type_name
from nanhound._loop import TrainingLoop, in_backward
from nanhound._names import Names
from nanhound._native import Damage, Library, encode
from nanhound._patching import guarded, is_compiling, replace
from nanhound._tensors import float_tensors, members, plain, plain_float


def install(tracer: Library, loop: TrainingLoop, names: Names) -> None:
    _hook_calls(tracer, loop, names)

    @guarded
    def on_submodule(parent: nn.Module, name: str, child: Any) -> None:
        if is_a(child, nn.Module):
            names.note_parent(parent, name, child)

    @guarded
    def on_buffer(module: nn.Module, name: str, value: object) -> None:
        if not loop.active:
            return
        old, new = plain(dict.get(members(module, "_buffers"), name)), plain_float(value)
        if old is not None and new is not None and new is not old:
            tracer.watch(new, Damage.BUFFER, names.buffer_name(module, name))
            tracer.check(new, Damage.BUFFER, names.buffer_name(module, name), old)

    nn.modules.module.register_module_module_registration_hook(on_submodule)
    nn.modules.module.register_module_buffer_registration_hook(on_buffer)


def _hook_calls(tracer: Library, loop: TrainingLoop, names: Names) -> None:
    original, call_module = nn.Module.__call__, tracer.call_module

    @guarded
    def learn(module: nn.Module) -> None:
        names.learn(module)

    @guarded
    def check_output(module: nn.Module, result: object) -> None:
        if not loop.saw_backward and not in_backward():
            for tensor in float_tensors(result):
                tracer.check(tensor, Damage.MODULE_OUTPUT, encode(type_name(module)), None)
            _trial.note_output(result)

    @guarded
    def note_output(module_id: int, result: object) -> None:
        if torch.is_grad_enabled() and not in_backward():
            for tensor in itertools.islice(float_tensors(result), 1):
                tracer.note_module_output(module_id, tensor)

    # Not through wrap(), which would slow every module call. All that can fail here is in the hooks above.
    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or not loop.active:
            return original(module, *args, **kwargs)
        return call_module(module, args, kwargs, loop.sampled, loop.saw_backward)

    is_torchs = getattr(original, "__globals__", None) is vars(nn.modules.module)
    tracer.hook_modules(call.__code__, original, is_torchs, learn, check_output, note_output)
    replace(nn.Module, "__call__", call)
