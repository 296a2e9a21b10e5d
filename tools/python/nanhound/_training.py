"""Hooks that tell the tracer what the training loop is doing: backward passes, clipping and reads of tensors."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from nanhound import _batches, _modules
from nanhound._buffers import SavedBuffers
from nanhound._cuda_graphs import CudaGraphs
from nanhound._graphs import CompiledGraphs
from nanhound._inspect import entries, is_a
from nanhound._loop import TrainingLoop, in_backward
from nanhound._names import Names
from nanhound._native import Activity, Damage, Library
from nanhound._optimizers import OptimizerHooks
from nanhound._patching import is_compiling, replace, wrap
from nanhound._scaler import ScalerHooks
from nanhound._tensors import members, plain
from nanhound._triton import TritonLaunches
from nanhound._updates import Updates

Original = Callable[..., Any]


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
        _modules.install(tracer, self._loop, self._names)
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

    def _hook_backward(self) -> None:
        loop, original, set_activity = self._loop, torch.autograd.backward, self._tracer.set_activity

        # Not through wrap(), for the same reason as a module's call.
        def backward(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not loop.active or in_backward():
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
