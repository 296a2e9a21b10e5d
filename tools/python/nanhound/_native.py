"""Loads the tracer. The files of tracer/api have the contracts."""

from __future__ import annotations

import ctypes
import enum
import functools
import gc
import json
import linecache
import os
import shlex
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_void_p
from typing import TYPE_CHECKING, Any

import torch
from torch._C import DisableTorchFunction, TensorBase

from nanhound import _builds, _describe, _peers

_PACKAGE = os.path.dirname(os.path.abspath(__file__))


class Unavailable(RuntimeError):
    """The tracer cannot run in this process."""


class Damage(enum.IntEnum):
    """As in proto/trace.proto."""

    LOSS = 1
    PARAMETER = 2
    OPTIMIZER_STATE = 3
    BUFFER = 4
    MODULE_OUTPUT = 9
    ESCAPE = 13


class Activity(enum.IntEnum):
    """As in tracer/site/thread_state.h."""

    NONE = 0
    OPTIMIZER = 1
    OPTIMIZER_WITH_CLOSURE = 2
    SCALING_LOSS = 3
    SEEDING_BACKWARD = 4


class Guard(enum.IntEnum):
    """As in tracer/update.h."""

    NONE = 0
    UNKNOWN = 1
    SCALER = 2
    SKIPPED = 3


def _offset_of_impl(tensor: torch.Tensor) -> int:
    """Where a tensor's object has its TensorImpl* depends on torch and on Python, so it is searched for."""
    word = ctypes.sizeof(c_void_p)
    words = list((c_void_p * (TensorBase.__basicsize__ // word)).from_address(id(tensor)))
    with DisableTorchFunction():
        return word * words.index(vars(TensorBase)["_cdata"].__get__(tensor))


class Library:
    """Has the methods that the files of tracer/api list."""

    def __init__(self, path: str) -> None:
        ctypes.PyDLL(path).nanhound_add_methods(*map(ctypes.py_object, (self, TensorBase, _offset_of_impl)))
        self.interruption: BaseException | None = None
        self._answer = ctypes.create_string_buffer(0)
        self._callbacks = (
            ctypes.CFUNCTYPE(c_void_p, c_char_p, c_int)(self._answering(_source_line)),
            ctypes.CFUNCTYPE(c_void_p, c_char_p)(self._answering(_cell_number)),
            ctypes.CFUNCTYPE(c_void_p)(self._answering(lambda: json.dumps(_describe.header()))),
            ctypes.CFUNCTYPE(c_void_p, c_char_p)(self._answering(_peers.vote_on_rerun)),
        )
        addresses = (ctypes.cast(callback, c_void_p).value for callback in self._callbacks)
        self.connect(os.fsencode("\n".join(_describe.library_folders())), *addresses)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def _answering(self, question: Callable[..., str]) -> Callable[..., int | None]:
        def callback(*arguments: object) -> int | None:
            # The tape is locked, and a finaliser might wait for a thread that needs it.
            collecting = gc.isenabled()
            gc.disable()
            try:
                self._answer = ctypes.create_string_buffer(encode(question(*arguments)))
                return ctypes.addressof(self._answer)
            except BaseException as error:
                # ctypes would swallow what a signal handler raises in here.
                from nanhound._patching import from_signal_handler  # It needs a torch that fits.

                if from_signal_handler(error):
                    self.interruption = error
                return None
            finally:
                if collecting:
                    gc.enable()

        return callback


def encode(text: str) -> bytes:
    return text.encode(errors="replace")


def _source_line(file: bytes, line: int) -> str:
    return linecache.getline(os.fsdecode(file), line)


def _cell_number(file: bytes) -> str:
    """IPython compiles each cell under a file name of its own."""
    shell_module = sys.modules.get("IPython.core.interactiveshell")
    shell = getattr(getattr(shell_module, "InteractiveShell", None), "_instance", None)
    return "" if shell is None else str(shell.compile._filename_map.get(os.fsdecode(file), ""))


@functools.cache
def tracer() -> Library:
    folder = os.path.join(_PACKAGE, "lib", f"torch-{_builds.build_name(str(torch.__version__))}")
    if not os.path.isdir(folder):
        raise Unavailable(
            f"nanhound has no build for torch {torch.__version__}. To make one, run this in nanhound's source folder: "
            f"{shlex.quote(sys.executable)} -m pip install --force-reinstall --no-deps ."
        )
    try:
        return Library(os.path.join(folder, "libnanhound_tracer.so"))
    except OSError as error:
        raise Unavailable(f"{error}. Install nanhound again, with pip install --force-reinstall") from error
