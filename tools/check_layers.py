#!/usr/bin/env python3
"""Fails on an include that runs up the layers or in a circle.

usage: check_layers.py [ROOT]
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# Lowest first. A folder includes only itself and those before it. A new folder needs a place here.
LAYERS = (
    "proto/base",
    "proto",
    "proto/io",
    "proto/run",
    "proto/print",
    "kernels",
    "tracer/include/nanhound",
    "tracer/ops",
    "tracer/base",
    "tracer/site",
    "tracer/tape",
    "tracer/record",
    "tracer/provenance",
    "tracer/finding",
    "tracer/damage",
    "tracer/step_log",
    "tracer",
    "tracer/watch",
    "tracer/instability",
    "tracer/hook",
    "tracer/api",
    "replay",
    "tools/cli/process",
    "tools/cli/tensors",
    "tools/cli/report",
    "tools/cli/report/html",
    "tools/cli/bisect",
    "tools/cli/commands",
    "tools/cli",
)
# These are linked into programs of their own, which hold only some of the lower layers.
TAKES_ONLY = {
    "replay/": ("replay/", "proto/", "kernels/", "tracer/ops/"),
    "tools/cli/": ("tools/cli/", "proto/"),
}
# The command must start quickly, and work where torch is broken.
WITHOUT_TORCH = ("proto/", "tools/cli/")
TOP_FOLDERS = ("proto", "kernels", "tracer", "replay", "tools/cli")
SUFFIXES = (".h", ".cc", ".cu", ".cuh")
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')


def includes(root: Path) -> Iterator[tuple[str, int, str]]:
    """Yields the file, the line and the included path, from the root if it is one of ours."""
    for path in sorted(path for top in TOP_FOLDERS for path in (root / top).rglob("*") if path.suffix in SUFFIXES):
        for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
            if match := INCLUDE.match(line):
                beside = (path.parent / match[1]).resolve()
                is_relative = beside.is_file() and beside.is_relative_to(root)
                yield str(path.relative_to(root)), number, str(beside.relative_to(root)) if is_relative else match[1]


def folder_of(path: str) -> str:
    return str(PurePosixPath(path).parent)


def is_ours(root: Path, path: str) -> bool:
    return (root / path).is_file() or (path.startswith("proto/") and path.endswith(".pb.h"))


def objection(root: Path, source: str, target: str) -> str | None:
    if folder_of(source) not in LAYERS:
        return f"{folder_of(source)}/ has no place in the LAYERS of tools/check_layers.py"
    if not is_ours(root, target):
        needs_torch = target.startswith(("ATen/", "c10/", "torch/")) and not target.startswith("torch/headeronly/")
        return "this folder must not need LibTorch" if needs_torch and source.startswith(WITHOUT_TORCH) else None
    if folder_of(target) not in LAYERS[: LAYERS.index(folder_of(source)) + 1]:
        return f"{folder_of(target)}/ is not below {folder_of(source)}/"
    for program, allowed in TAKES_ONLY.items():
        if source.startswith(program) and not target.startswith(allowed):
            return f"{program} takes only {', '.join(allowed)}"
    return None


def circles(graph: dict[str, set[str]]) -> Iterator[list[str]]:
    """Empties the graph of its circles, yielding each."""
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
            return
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            graph[circle[0]].remove(circle[1])
            yield circle


def problems(root: Path) -> Iterator[str]:
    # A module is a header with its source file.
    modules: dict[str, set[str]] = {}
    for source, line, target in includes(root):
        module, included = (str(PurePosixPath(path).with_suffix("")) for path in (source, target))
        modules.setdefault(module, set())
        if reason := objection(root, source, target):
            yield f"{source}:{line}: includes {target}, but {reason}"
        elif is_ours(root, target) and included != module:
            modules[module].add(included)
    if not modules:
        yield f"there are no sources under {root}"
    for circle in circles(modules):
        yield "a circle of includes: " + " -> ".join(circle)


def main() -> int:
    found = list(problems(Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parent.parent).resolve()))
    print("\n".join(found) or "No include runs upwards or in a circle.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
