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

# These only say that a child process failed, and the child has its own trace.
_ECHOES = ("ChildFailedError", "ProcessExitedException", "ProcessRaisedException", "SignalException")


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
        if "." in name or name.startswith("_") or name in sys.stdlib_module_names:
            continue
        if not issubclass(type(module), ModuleType):
            continue
        # Not getattr, which a lazy module would answer with imports or warnings.
        version = object.__getattribute__(module, "__dict__").get("__version__")
        if isinstance(version, str):
            found[text(name)] = text(version)
    return found


def environment() -> dict[str, Any]:
    result: dict[str, Any] = {"packages": _packages(len(sys.modules)), "versions": {"Python": sys.version.split()[0]}}
    if torch := sys.modules.get("torch"):
        settings = {f"autocast_dtype_{device}": torch.get_autocast_dtype(device) for device in ("cpu", "cuda")}
        result["settings"] = {name: str(dtype).removeprefix("torch.") for name, dtype in settings.items()}
    return result


def header() -> dict[str, Any]:
    result: dict[str, Any] = {"program": text(sys.argv[0] if sys.argv else ""), "environment": environment()}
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
        error = error.__cause__ or error.__context__


def message(error: BaseException) -> str:
    try:
        return text(error)
    except Exception:
        return ""


def exception(error: BaseException | None) -> dict[str, Any] | None:
    """A finding with only its stack and failure; None if the error is no fault of this process."""
    if not isinstance(error, Exception) or type(error).__name__ in _ECHOES:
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
    return {"stack": stack, "failure": {"message": message(error)[:4000], "exception_type": type(error).__name__}}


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
