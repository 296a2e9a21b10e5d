"""Helpers for putting hooks into torch without disturbing it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

is_compiling = torch.compiler.is_dynamo_compiling


def _hide_from_dynamo(code: CodeType, callees_too: bool) -> None:
    frames = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip if callees_too else default))


def uncompiled(function: Function) -> Function:
    """Stops torch.compile from taking the function, or any that it calls, for the start of a graph."""
    _hide_from_dynamo(function.__code__, callees_too=True)
    return function


def replace(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """While is_compiling(), the wrapper must only call the original."""
    _hide_from_dynamo(wrapper.__code__, callees_too=False)
    setattr(owner, name, functools.wraps(getattr(owner, name))(wrapper))


def wrap(owner: Any, name: str) -> Callable[[Function], Function]:
    """Replaces `owner.name` with `hook(original, ...)`. In a compiled graph, the original runs alone."""

    def install(hook: Function) -> Function:
        original = getattr(owner, name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            return hook(original, *args, **kwargs)

        _hide_from_dynamo(hook.__code__, callees_too=False)
        replace(owner, name, wrapper)
        return hook

    return install
