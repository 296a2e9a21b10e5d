"""Finds which arguments a Triton kernel writes, from the first form that its compiler gives it (TTIR)."""

from __future__ import annotations

import re
from collections import defaultdict

_NAME = r"%[\w.$-]+"
_WRITES = re.compile(rf"tt\.(?:store|atomic_\w+)\b[^%]*({_NAME}(?:#\d+)?)")
# These reach memory that is no argument's, or in a way that the text does not show.
_UNFOLLOWED = re.compile(r"tt\.int_to_ptr|tensordesc|tt\.call\b|inline_asm.*pure = false")
# Pointers pass through these in ways that are not worth following.
_IRREGULAR = re.compile(r"scf\.while|\bcf\.|\^bb")


def _values(text: str) -> list[str]:
    return re.findall(rf"{_NAME}(?:#\d+)?", text)


def written_pointers(ttir: str) -> list[bool] | None:
    """For each pointer among the kernel's parameters, whether it may write there. None if it may write elsewhere."""
    if _UNFOLLOWED.search(ttir):
        return None
    lines = [line for line in ttir.splitlines() if not line.startswith("#")]
    header = next(line for line in lines if "tt.func" in line)
    pointers = re.findall(rf"({_NAME}): !tt\.ptr", header)
    sources: dict[str, set[str]] = defaultdict(set)
    # By indentation: for each value that the loop or branch there yields, the names that it goes to.
    receivers: dict[int, list[list[str]]] = {}
    pending: list[str] = []
    for line in lines:
        depth = len(line) - len(line.lstrip())
        if target := _WRITES.search(line):
            pending.append(target[1])
        elif "!tt.ptr" not in line or line is header or "tt.load" in line:
            continue
        elif _IRREGULAR.search(line):
            return [True] * len(pointers)
        elif "scf.yield" in line:
            for names, value in zip(receivers[depth - 2], _values(line), strict=True):
                for name in names:
                    sources[name].add(value)
        elif region := re.match(rf"\s*({_NAME})(?::(\d+))? = scf\.", line):
            results = [f"{region[1]}#{index}" for index in range(int(region[2]))] if region[2] else [region[1]]
            receivers[depth] = [[result] for result in results]
            carried = re.findall(rf"({_NAME}) = ({_NAME}(?:#\d+)?)", line.partition("iter_args")[2])
            for names, (name, first) in zip(receivers[depth], carried, strict=False):
                names.append(name)
                for each in names:
                    sources[each].add(first)
        else:
            result, _, operands = line.partition(" = ")
            for name in _values(result):
                sources[name].update(_values(operands))
    written = set()
    while pending:
        if (name := pending.pop()) not in written:
            written.add(name)
            pending += [*sources[name], *sources[name.partition("#")[0]]]
    return [pointer in written for pointer in pointers]
