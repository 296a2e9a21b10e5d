"""Puts hooks into torch without disturbing it.

A hook runs in the middle of the user's program, so a fault in it must not become the program's. Every hook therefore
goes through `guarded` or `wrap`, which hand its exceptions to `absorb`. Nor may a hook run the user's code: it reads
the program's objects through _inspect.py and _tensors.py.
"""

from __future__ import annotations

import contextlib
import functools
import signal
import traceback
from collections.abc import Callable
from types import CodeType
from typing import Any, ParamSpec, TypeVar

import torch

from nanhound._inspect import type_name

Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

is_compiling = torch.compiler.is_dynamo_compiling

# Each is told of a hook that failed, with its name and the error.
failure_listeners: list[Callable[[str], None]] = []


def from_signal_handler(error: BaseException) -> bool:
    """Python runs a signal handler, such as that of a timeout, in the midst of whatever code is running."""
    handlers = set()
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        handler = handler.func if type(handler) is functools.partial else handler
        handlers |= {getattr(handler, "__code__", None), getattr(type(handler).__call__, "__code__", None)}
    frames = traceback.walk_tb(error.__traceback__)
    return not isinstance(error, Exception) or any(frame.f_code in handlers for frame, _ in frames)


def _is_incident(error: Exception) -> bool:
    return type(error) is RuntimeError and any(type(a) is str and a.startswith("nanhound: ") for a in error.args)


def absorb(hook: Callable[..., Any], error: Exception) -> bool:
    """Counts a hook's failure. False, counting nothing, if the error is meant for the program and must be raised."""
    # The failure may be a full stack or no memory, in which case this fails too.
    with contextlib.suppress(RecursionError, MemoryError):
        if _is_incident(error) or from_signal_handler(error):
            return False
        for listener in failure_listeners:
            listener(f"{hook.__qualname__.replace('<locals>.', '')} raised {type_name(error)}")
    return True


def _hide_from_dynamo(code: CodeType, callees_too: bool) -> None:
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip if callees_too else default))


def uncompiled(function: Function) -> Function:
    """Stops torch.compile from taking the function, or any that it calls, for the start of a graph."""
    _hide_from_dynamo(function.__code__, callees_too=True)
    return function


uncompiled(absorb)


def guarded(hook: Callable[Arguments, Result]) -> Callable[Arguments, Result | None]:
    """For a hook that calls none of the program's code. It gives None if it fails, and in a compiled graph."""

    @functools.wraps(hook)
    @uncompiled
    def guard(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
        if is_compiling():
            return None
        try:
            return hook(*args, **kwargs)
        except Exception as error:
            if not absorb(hook, error):
                raise
        return None

    return guard


def replace(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """The wrapper is not guarded. While is_compiling(), it must only call the original."""
    original = getattr(owner, name)
    _hide_from_dynamo(wrapper.__code__, callees_too=False)
    # TorchScript knows its builtins by id(), and would try to compile the wrapper.
    if builtin := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(wrapper, builtin)
    setattr(owner, name, functools.wraps(original)(wrapper))


def wrap(owner: Any, name: str) -> Callable[[Function], Function]:
    """Replaces `owner.name` with `hook(original, ...)`. In a compiled graph, the original runs alone.

    If the hook fails, the caller still gets the outcome of exactly one call of the original.
    """

    def install(hook: Function) -> Function:
        original = getattr(owner, name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            results: list[Any] = []
            errors: list[BaseException] = []

            def call_original(*args: Any, **kwargs: Any) -> Any:
                try:
                    results.append(original(*args, **kwargs))
                except BaseException as error:
                    errors.append(error)
                    raise
                return results[-1]

            try:
                try:
                    return hook(call_original, *args, **kwargs)
                except Exception as error:
                    if (errors and error is errors[-1]) or not absorb(hook, error):
                        raise
                if errors:
                    raise errors[-1]
            finally:
                # The error's traceback holds this frame, and the cycle would keep the program's tensors alive.
                errors.clear()
            return results[-1] if results else original(*args, **kwargs)

        for code in (hook.__code__, *(inner for inner in wrapper.__code__.co_consts if isinstance(inner, CodeType))):
            _hide_from_dynamo(code, callees_too=False)
        replace(owner, name, wrapper)
        return hook

    return install
