"""Hooks that tell the tracer what the training loop is doing: module calls, backward passes and reads of tensors."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from nanhound import _batches, _trial
from nanhound._buffers import SavedBuffers
from nanhound._cuda_graphs import CudaGraphs
from nanhound._graphs import CompiledGraphs
from nanhound._inspect import entries, is_a, type_name
from nanhound._loop import TrainingLoop
from nanhound._names import Names
from nanhound._native import Activity, Damage, Library, encode
from nanhound._optimizers import OptimizerHooks
from nanhound._patching import guarded, is_compiling, replace, wrap
from nanhound._scaler import ScalerHooks
from nanhound._tensors import (
    float_tensors,
    members,
    plain,
    plain_float,
)
from nanhound._triton import TritonLaunches
from nanhound._updates import Updates

Original = Callable[..., Any]


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class TrainingHooks:
    """They go into torch once, and are idle except between begin() and end()."""

    def __init__(self, tracer: Library) -> None:
        self._tracer = tracer
        self._names = Names(tracer)
        self._loop = TrainingLoop(tracer)
        self._updates = Updates(tracer, self._loop, SavedBuffers(tracer, self._names))
        self._scalers = ScalerHooks(self._loop, self._updates)
        self._optimizers = OptimizerHooks(tracer, self._loop, self._names, self._updates)
        self._graphs = CompiledGraphs(tracer, self._optimizers)
        self.cuda_graphs = CudaGraphs(tracer, self._loop)
        self.triton_launches = TritonLaunches(tracer, self._loop)
        self._hook_modules()
        self._hook_backward()
        self._hook_reads()
        self._hook_clipping()
        self._scalers.hook(GradScaler)
        _batches.install(tracer, self._loop)

    def begin(self, options: dict[str, Any]) -> None:
        self._optimizers.begin()
        self._names.forget_models()
        self._graphs.begin(op_by_op=bool(options.get("fix_file")) or "save_step" in options)
        self.cuda_graphs.begin(checks_replays="save_step" not in options)
        self._loop.begin(
            int(options.get("max_steps", 0)), options.get("keep_last_loss", False), "runner_pid" in options
        )
        self._updates.begin(options.get("watch", False), options.get("skip_bad_steps", False))

    def end(self) -> None:
        self._loop.end()
        self._graphs.end()

    def forget_backward(self) -> None:
        self._loop.saw_backward = False

    def adopt_existing(self) -> None:
        """For hooks that went in after the program had built its models."""
        for thing in gc.get_objects():
            if is_a(thing, nn.Module):
                for name, child in entries(members(thing, "_modules")):
                    if is_a(child, nn.Module):
                        self._names.note_parent(thing, name, child)
            elif is_a(thing, Optimizer):
                self._loop.note_optimizer(thing)
            elif is_a(thing, GradScaler):
                self._scalers.hook(type(thing))

    def _hook_modules(self) -> None:
        loop, names, ids, original = self._loop, self._names, self._names.module_ids, nn.Module.__call__
        enter, leave = self._tracer.enter_module, self._tracer.leave_module

        # Torch's own only passes the call on, so taking its place adds no frame.
        is_torchs = getattr(original, "__globals__", None) is vars(nn.modules.module)

        @guarded
        def find(module: nn.Module) -> int:
            # One that is made on the fly inside another counts as that one.
            return self._tracer.current_module() or names.learn(module)

        @guarded
        def check_output(module: nn.Module, result: object) -> None:
            if not _in_backward():
                for tensor in float_tensors(result):
                    self._tracer.check(tensor, Damage.MODULE_OUTPUT, encode(type_name(module)), None)
                _trial.note_output(result)

        @guarded
        def note_output(inner: int, result: object) -> None:
            if torch.is_grad_enabled() and not _in_backward():
                for tensor in itertools.islice(float_tensors(result), 1):
                    self._tracer.note_module_output(inner, tensor)

        # Not through wrap(), which would slow every module call. All that can fail here is in the hooks above.
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not loop.active:
                return original(module, *args, **kwargs)
            outer = enter(ids.get(id(module)) or find(module) or 0)
            try:
                if is_torchs and module._compiled_call_impl is None:
                    result = module._call_impl(*args, **kwargs)
                else:
                    result = original(module, *args, **kwargs)
            finally:
                inner = leave(outer)
            if loop.sampled:
                note_output(inner, result)
            if not outer and not loop.saw_backward:
                check_output(module, result)
            return result

        self._tracer.name_module_caller(call.__code__)
        replace(nn.Module, "__call__", call)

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
                self._tracer.watch(new, Damage.BUFFER, names.buffer_name(module, name))
                self._tracer.check(new, Damage.BUFFER, names.buffer_name(module, name), old)

        nn.modules.module.register_module_module_registration_hook(on_submodule)
        nn.modules.module.register_module_buffer_registration_hook(on_buffer)

    def _hook_backward(self) -> None:
        loop, original, set_activity = self._loop, torch.autograd.backward, self._tracer.set_activity

        # Not through wrap(), for the same reason as a module's call.
        def backward(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not loop.active or _in_backward():
                return original(*args, **kwargs)
            loop.check_losses(args[0] if args else kwargs.get("tensors"))
            outer = set_activity(Activity.SEEDING_BACKWARD)
            try:
                return original(*args, **kwargs)
            finally:
                set_activity(outer)

        replace(torch.autograd, "backward", backward)

    def _hook_clipping(self) -> None:
        def clip(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            norm = plain(args[2] if len(args) > 2 else kwargs.get("total_norm"))
            if self._loop.active and norm is not None:
                self._tracer.note_norm_before_clipping(norm)
            return original(*args, **kwargs)

        wrap(torch.nn.utils.clip_grad, "_clip_grads_with_norm_")(clip)
        wrap(torch.nn.utils, "clip_grads_with_norm_")(clip)

    def _hook_reads(self) -> None:
        """These hand a tensor's elements to the program with no op."""

        def read(original: Original, value: object, /, *args: Any, **kwargs: Any) -> Any:
            if self._loop.active and (tensor := plain(value)) is not None:
                self._tracer.check(tensor, Damage.ESCAPE, b"", None)
            return original(value, *args, **kwargs)

        for name in ("numpy", "tolist"):
            wrap(torch.Tensor, name)(read)
