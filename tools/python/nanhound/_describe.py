"""What only Python knows about this process, in the JSON form of the trace's messages."""

from __future__ import annotations

import functools
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from nanhound._inspect import attribute, is_a, type_name

# These only say that a child process failed, and the child has its own trace.
_ECHOES = ("ChildFailedError", "ProcessExitedException", "ProcessRaisedException", "SignalException")

# That of the process in which this interpreter started. Any other is a fork.
first_pid = os.getpid()


def text(value: object) -> str:
    """As a string that UTF-8 can hold."""
    return str(value).encode(errors="replace").decode()


def library_folders() -> list[str]:
    folders = [sysconfig.get_path("stdlib")]
    if torch := sys.modules.get("torch"):
        folders += torch.__path__
    # Code from exec(), such as Triton's launchers, has the same name as that of `python -c`.
    generated = [] if sys.argv[:1] == ["-c"] else ["<string>"]
    return [os.path.join(folder, "") for folder in folders] + generated


@functools.lru_cache(maxsize=1)
def _packages(_module_count: int) -> dict[str, str]:
    found = {}
    for name, module in list(sys.modules.items()):
        if type(name) is not str or "." in name or name.startswith("_") or name in sys.stdlib_module_names:
            continue
        # Not getattr, which a lazy module would answer with imports or warnings.
        if is_a(module, ModuleType) and is_a(version := attribute(module, "__version__"), str):
            found[text(name)] = text(str.__str__(version))
    return found


def environment() -> dict[str, Any]:
    result: dict[str, Any] = {"packages": _packages(len(sys.modules)), "versions": {"Python": sys.version.split()[0]}}
    if torch := sys.modules.get("torch"):
        settings = {f"autocast_dtype_{device}": torch.get_autocast_dtype(device) for device in ("cpu", "cuda")}
        result["settings"] = {name: str(dtype).removeprefix("torch.") for name, dtype in settings.items()}
    return result


def header() -> dict[str, Any]:
    result: dict[str, Any] = {"program": text(sys.argv[0] if sys.argv else ""), "environment": environment()}
    result["helper"] = os.getpid() != first_pid or "--multiprocessing-fork" in sys.orig_argv
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        result.update(rank=distributed.get_rank(), world_size=distributed.get_world_size())
    return result


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and all that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__context__ if error.__cause__ is None else error.__cause__


def message(error: BaseException) -> str:
    """The one place that runs the program's code: the `__str__` of an error that has already ended it."""
    try:
        return text(error)
    except Exception:
        return ""


def summary(error: BaseException) -> str:
    return f"{type_name(error)}: {message(error)}"


def exception(error: BaseException | None) -> dict[str, Any] | None:
    """A finding with only its stack and failure; None if the error is no fault of this process."""
    if not isinstance(error, Exception) or type_name(error) in _ECHOES:
        return None
    places = [
        (frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno or 0, "<module>"))
    stack = [
        {
            "file": text(file),
            "line": line or 0,
            "function": text(function),
            "text": text(linecache.getline(file, line or 0).strip()),
        }
        for file, line, function in reversed(places[-256:])
        if os.path.join("nanhound", "_") not in file
    ]
    return {"stack": stack, "failure": {"message": message(error)[:4000], "exception_type": type_name(error)}}


def lone_finding(error: Exception) -> dict[str, Any] | None:
    """The whole finding, for a process that died before the tracer could start."""
    finding = exception(error)
    if finding is None:
        return None
    library = (*library_folders(), "<frozen ")
    for frame in finding["stack"]:
        frame["user"] = not frame["file"].startswith(library) and "-packages/" not in frame["file"]
    site = {}
    if stack := finding["stack"]:
        site = {"frame": stack[0], "source": next((frame for frame in stack if frame["user"]), stack[0])}
    finding["failure"]["site"] = site
    damage = {"type": "EXCEPTION", "site": site}
    return {**finding, "kind": "KIND_PROGRAM_ERROR", "site": site, "damage": damage, "environment": environment()}
