"""Reports each launch of a hand-written Triton kernel as an op. tracer/hook/triton_launch.h has the scheme.

A launch that cannot be followed is left to be found as an extension's kernel is.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from nanhound._imports import after_import
from nanhound._inspect import is_a
from nanhound._known_calls import KnownCalls
from nanhound._loop import TrainingLoop
from nanhound._native import Library, encode
from nanhound._patching import guarded, wrap
from nanhound._tensors import plain
from nanhound._triton_writes import written_pointers

Original = Callable[..., Any]

_SCHEMA = "(Tensor(a!)[] written, Tensor[] read, int call) -> ()"


@dataclass(eq=False)
class _Kernel:
    """As it is launched with tensors for some of its parameters."""

    function: Any
    op: bytes
    tensors: list[str]  # The names of those parameters, in order.
    # Of those, the ones that some compiled variant writes. None if one cannot be followed.
    written: set[str] | None
    variants: set[str]

    def learn(self, variant: Any) -> None:
        if variant.hash in self.variants or self.written is None:
            return
        self.variants.add(variant.hash)
        writes, known, self.written = written_pointers(variant.asm["ttir"]), self.written, None
        if writes is not None and len(writes) == len(self.tensors):
            self.written = known | {name for name, write in zip(self.tensors, writes, strict=True) if write}


def _is_constant(value: object) -> bool:
    """Whether it can be hashed and kept, and holds no tensor."""
    if type(value) is tuple:
        return all(map(_is_constant, value))
    home = vars(type)["__module__"].__get__(type(value))
    return (
        value is None
        or type(value) in (int, float, bool, str)
        or home in ("triton.language.core", "triton.runtime.jit")
    )


class TritonLaunches:
    """The hooks go into Triton once it is imported, and are idle except while the loop is active."""

    def __init__(self, tracer: Library, loop: TrainingLoop) -> None:
        self._tracer, self._loop = tracer, loop
        self._kernels: dict[tuple[Any, ...], _Kernel] = {}
        self._calls: KnownCalls[tuple[Any, ...]] = KnownCalls()
        self._library: Any = None
        self._ops: set[str] = set()
        after_import("triton.runtime.jit", lambda jit: self.hook(jit.JITFunction))
        after_import("triton.runtime.autotuner", self._hide_autotuning)

    def hook(self, function_type: Any) -> None:
        launch = function_type.run

        @wrap(function_type, "run")
        def run(original: Original, function: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            if warmup or not self._loop.active:
                return original(function, *args, grid=grid, warmup=warmup, **kwargs)
            arguments = dict(zip(function.arg_names, args, strict=False)) | kwargs
            if callable(grid):
                # It is the program's code, so it is called once, as Triton would call it.
                defaults = {param.name: param.default for param in function.params if param.has_default}
                grid = _grid_of(grid, defaults | arguments)
            kernel = None if callable(grid) else self._kernel_of(launch, function, arguments, grid)
            begun = self._begin(launch, kernel, arguments, grid) if kernel else None
            variant = None
            try:
                variant = original(function, *args, grid=grid, warmup=False, **kwargs)
            finally:
                if begun:
                    self._tracer.end_launch(begun, variant is not None)
            if kernel is not None and variant is not None:
                kernel.learn(variant)
            return variant

    def _hide_autotuning(self, autotuner: ModuleType) -> None:
        """Tracing the trial launches would change their times, and so the choice among them."""

        @wrap(autotuner.Autotuner, "_bench")
        def bench(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            were_hidden = self._tracer.hide_ops(True)
            try:
                return original(*args, **kwargs)
            finally:
                self._tracer.hide_ops(were_hidden)

    def _kernel_of(self, launch: Original, function: Any, arguments: dict[str, Any], grid: Any) -> _Kernel | None:
        tensors = [name for name in function.arg_names if is_a(arguments.get(name), torch.Tensor)]
        key = (id(function), *tensors)
        if (kernel := self._kernels.get(key)) is None:
            # A launch calls these hooks of the program's, and so would the compilation.
            if function.pre_run_hooks:
                return None
            try:
                variant = launch(function, grid=grid, warmup=True, **arguments)
            except Exception:
                return None  # The launch will raise it again.
            kernel = self._kernels[key] = _Kernel(function, self._define(function.__name__), tensors, set(), set())
            kernel.learn(variant)
        return kernel

    def _define(self, kernel_name: str) -> bytes:
        name = re.sub(r"\W", "_", kernel_name, flags=re.ASCII)
        if self._library is None:
            # A torch.library.Library would be gone at exit, when the last step may yet have to be rerun.
            self._library = torch._C._dispatch_library("DEF", "triton_kernel", "")
        if name not in self._ops:
            self._library.define(name + _SCHEMA)
            self._library.impl(name, torch._C.DispatchKey.CompositeExplicitAutograd, self._rerun)
            self._ops.add(name)
        return encode(f"triton_kernel::{name}")

    @guarded
    def _begin(self, launch: Original, kernel: _Kernel, arguments: dict[str, Any], grid: Any) -> int | None:
        others = tuple((name, value) for name, value in arguments.items() if name not in kernel.tensors)
        if not kernel.written or not _is_constant((others, tuple(grid))):
            return None
        names = tuple(sorted(kernel.tensors, key=lambda name: name not in (kernel.written or ())))
        tensors = [arguments[name] for name in names]
        if any(plain(tensor) is not tensor for tensor in tensors):
            return None
        # 1, 1.0 and True are equal, but not to Triton.
        types = tuple(type(value) for _, value in others)
        number = self._calls.number((launch, kernel, names, tuple(grid), others, types))
        written = len(kernel.written)
        begun: int | None = self._tracer.begin_launch(kernel.op, tensors[:written], tensors[written:], number)
        return begun

    def _rerun(self, written: list[Any], read: list[Any], number: int) -> None:
        """The kernel of the op that stands for a launch in the step log."""
        launch, kernel, names, grid, others, _ = self._calls[number]
        tensors = dict(zip(names, [*written, *read], strict=True))
        with torch.cuda.device_of(written[0]):
            launch(kernel.function, grid=grid, warmup=False, **tensors, **dict(others))


def _grid_of(grid: Callable[[dict[str, Any]], Any], arguments: dict[str, Any]) -> Any:
    """If the function raises, Triton gets it as it is, so that the error is the program's."""
    try:
        return grid(arguments)
    except Exception:
        return grid
