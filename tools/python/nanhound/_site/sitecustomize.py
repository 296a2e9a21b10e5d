"""Starts nanhound in each Python process of `nanhound run`, then gives way to the user's own sitecustomize."""

import importlib.machinery
import importlib.util
import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _load(name: str, spec: importlib.machinery.ModuleSpec | None) -> None:
    if spec is not None and spec.loader is not None:
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    # By path, because this interpreter may have another nanhound installed, or none.
    init = os.path.join(os.path.dirname(_FOLDER), "__init__.py")
    _load("nanhound", importlib.util.spec_from_file_location("nanhound", init))
    importlib.import_module("nanhound._startup").arm()


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
try:
    if "NANHOUND_OPTIONS" in os.environ:
        _start()
except Exception as error:
    print(f"nanhound: not tracing: {error!r}", file=sys.stderr)
_load("sitecustomize", importlib.machinery.PathFinder.find_spec("sitecustomize"))
