"""The tracer's C API, through ctypes. The files of tracer/api have the contracts."""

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
from ctypes import c_char_p, c_double, c_int, c_int64, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

import torch

from nanhound import _builds, _describe, _peers

_PACKAGE = os.path.dirname(os.path.abspath(__file__))

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "start": (c_char_p, c_char_p),
    "stop": (None,),
    "run_id": (c_char_p,),
    "connect": (None, c_char_p, c_void_p, c_void_p, c_void_p),
    "connect_peers": (None, c_void_p),
    "module_id": (c_uint32, c_char_p, c_char_p),
    "module_setter": (py_object, py_object),
    "handle_reader": (py_object, py_object, c_int64),
    "set_activity": (c_int, c_int),
    "check": (None, c_void_p, c_int, c_char_p, c_void_p),
    "watch": (None, c_void_p, c_int, c_char_p),
    "before_update": (c_int, c_void_p, c_int64, c_int64, c_int, c_int, c_int, c_uint64, c_double, c_void_p, c_void_p),
    "note_module_output": (None, c_uint32, c_void_p),
    "note_norm_before_clipping": (None, c_void_p),
    "note_second_moments": (None, c_void_p, c_int64, c_double),
    "after_update": (None, c_void_p, c_int64),
    "note_skipped_update": (None,),
    "note_unseen_code": (None, c_char_p),
    "hide_ops": (c_int, c_int),
    "let_go": (None, c_void_p, c_int),
    "end_step": (c_int,),
    "note_loss": (None, c_double),
    "take_incident": (c_char_p,),
    "miss": (None, c_char_p, c_char_p, c_uint64),
    "release_memory": (None,),
    "pause": (None, c_int),
    "count_user_pools": (None, c_int),
    "become_worker": (None,),
    "leave_cupti": (None,),
    "report_exception": (None, c_char_p, c_char_p, c_int, c_char_p, c_void_p),
    "begin_test": (None, c_char_p),
    "end_test": (None, c_int),
    "note_resume": (None, c_int64),
    "note_batch": (None, c_void_p, c_void_p, c_int64, c_void_p, c_int64),
    "note_autocast_block": (None,),
    "enter_graph": (c_int, c_void_p, c_int64, c_int64, c_int64, c_int, c_int, c_int, c_int, c_int, c_int),
    "leave_graph": (None,),
    "log_graph_results": (None, c_void_p, c_int64),
    "signature_of": (c_uint64, c_void_p, c_int64),
    "note_graph_write": (None, c_void_p, c_void_p),
    "enter_node": (None, c_char_p, c_char_p, c_char_p, c_char_p, c_int),
    "leave_node": (None,),
    "link_result": (None, c_void_p, c_void_p),
    "link_result_to_kernels": (None, c_void_p, c_void_p, c_int64, c_char_p),
    "note_kernel_error": (None, c_void_p, c_char_p, c_double),
    "begin_launch": (c_void_p, c_char_p, c_void_p, c_int64, c_int64, c_int64),
    "end_launch": (None, c_void_p, c_int),
    "begin_capture": (c_void_p, c_int),
    "end_capture": (None,),
    "free_captured_graph": (None, c_void_p),
    "begin_replay": (c_int, c_void_p),
    "check_replay": (c_uint64, c_void_p),
    "end_replay": (None, c_void_p, c_int),
    "pass_rule_ops": (c_char_p,),
}
# These never wait, so they keep the GIL: giving it up could cost a thread switch on each call.
_QUICK = (
    "module_setter",
    "handle_reader",
    "set_activity",
    "module_id",
    "watch",
    "take_incident",
    "hide_ops",
    "note_autocast_block",
    "pause",
    "leave_graph",
    "leave_node",
)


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
    """As in tracer/session.h."""

    NONE = 0
    UNKNOWN = 1
    SCALER = 2
    SKIPPED = 3


class Library:
    """Has each C function as a method, without its `nanhound_` prefix."""

    def __init__(self, path: str) -> None:
        patient, quick = ctypes.CDLL(path), ctypes.PyDLL(path)
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(quick if name in _QUICK else patient, f"nanhound_{name}")
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)
        # If it is false, take_incident() has nothing. Reading it is far quicker than a call.
        self.incident_due = ctypes.c_bool.in_dll(patient, "nanhound_incident_due")
        self.interruption: BaseException | None = None
        self._answer = ctypes.create_string_buffer(0)
        self._callbacks = (
            ctypes.CFUNCTYPE(c_void_p, c_char_p, c_int)(self._answering(_source_line)),
            ctypes.CFUNCTYPE(c_void_p, c_char_p)(self._answering(_cell_number)),
            ctypes.CFUNCTYPE(c_void_p)(self._answering(lambda: json.dumps(_describe.header()))),
        )
        self.connect(os.fsencode("\n".join(_describe.library_folders())), *self._callbacks)
        self._vote = ctypes.CFUNCTYPE(c_void_p, c_char_p)(self._answering(_peers.vote_on_rerun))
        self.connect_peers(self._vote)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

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
