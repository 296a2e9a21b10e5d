"""Reads a run's findings through the `nanhound` command, which alone parses traces."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nanhound._launch import COMMAND, command_environment

if TYPE_CHECKING:
    import torch


class TraceError(Exception):
    """A trace, or a part of one, is missing or cannot be read."""


@dataclass(frozen=True)
class Source:
    """A line of the user's own code."""

    file: str
    line: int
    function: str
    text: str


@dataclass(frozen=True)
class Gap:
    """Something that was not checked. If it is `blinding`, it may hide a finding."""

    what: str
    count: int
    remedy: str
    blinding: bool = False


@dataclass(frozen=True)
class Coverage:
    ops: int
    unchecked: tuple[Gap, ...]


@dataclass(frozen=True)
class Finding:
    """An incident or a warning. `raw` is its whole entry in `nanhound show --json`."""

    severity: str
    kind: str
    op: str
    phase: str
    step: int
    rank: int
    module: str
    source: Source | None
    raw: dict[str, Any] = field(repr=False, compare=False)
    _traces: tuple[str, ...] = field(repr=False, compare=False)

    def report(self) -> str:
        """The text that `nanhound show` prints for this finding."""
        return _ask("show", *self._selection())

    def inputs(self) -> dict[str, torch.Tensor]:
        """The origin's saved tensor arguments as it saw them, on the CPU: "self", or "tensors.0" in a list."""
        return self._tensors("inputs.safetensors")

    def outputs(self) -> dict[str, torch.Tensor]:
        """The saved tensors that the origin wrote, on the CPU: "0", "1" and so on."""
        return self._tensors("outputs.safetensors")

    def _selection(self) -> list[str]:
        # A finding's number changes if the process is still adding to its trace.
        for entry in json.loads(_ask("show", "--json", *self._traces))["findings"]:
            if (entry["trace"], entry["id"]) == (self.raw["trace"], self.raw["id"]):
                return ["--finding", str(entry["number"]), *self._traces]
        raise TraceError(f"the finding is no longer in {self.raw['trace']}")

    def _tensors(self, file_name: str) -> dict[str, torch.Tensor]:
        with tempfile.TemporaryDirectory(prefix="nanhound-") as folder:
            _ask("export", "--tensors-only", "-o", folder, *self._selection())
            return _read_exported(Path(folder, file_name))


@dataclass(frozen=True)
class Run:
    """The traces of one run. `raw` is all of `nanhound show --json`.

    With no findings, the run is clean only if it is `complete`. If not, `blind_spots` has the causes and remedies.
    """

    findings: tuple[Finding, ...]
    coverage: Coverage
    finished: bool
    problems: tuple[str, ...]
    raw: dict[str, Any] = field(repr=False, compare=False)
    blind_spots: tuple[str, ...] = ()

    @property
    def complete(self) -> bool:
        return not self.blind_spots


def load(path: str | os.PathLike[str] = "nanhound-out", *more: str | os.PathLike[str]) -> Run:
    """Reads a trace file, or the latest run in a folder; several merge. Incidents come first, earliest first."""
    raw = json.loads(_ask("show", "--json", *map(os.path.abspath, (path, *more))))
    # The files, not the folder, which would stand for a later run once there is one.
    traces = tuple(trace["path"] for trace in raw["traces"])
    gaps = tuple(Gap(gap["what"], gap["count"], gap["remedy"], gap["blinding"]) for gap in raw["coverage"]["unchecked"])
    return Run(
        findings=tuple(_finding(entry, traces) for entry in raw["findings"]),
        coverage=Coverage(raw["coverage"]["ops"], gaps),
        finished=raw["finished"],
        problems=tuple(raw["problems"]),
        blind_spots=tuple(raw["blind_spots"]),
        raw=raw,
    )


def _finding(entry: dict[str, Any], traces: tuple[str, ...]) -> Finding:
    frame = entry["source"]
    return Finding(
        severity=entry["severity"],
        kind=entry["kind"],
        op=entry["op"],
        phase=entry["phase"],
        step=entry["step"],
        rank=entry["rank"],
        module=entry["module"],
        source=Source(frame["file"], frame["line"], frame["function"], frame["text"]) if frame else None,
        raw=entry,
        _traces=traces,
    )


def ask_json(verb: str, path: str) -> dict[str, Any]:
    """For a command whose status is 1 if its answer is no."""
    answer: dict[str, Any] = json.loads(_ask(verb, "--json", path, statuses=(0, 1)))
    return answer


def _ask(*arguments: str, statuses: tuple[int, ...] = (0,)) -> str:
    try:
        result = subprocess.run(
            [COMMAND, *arguments],
            env=command_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            check=False,
        )
    except OSError as error:
        raise TraceError(f"cannot run {COMMAND}: {error.strerror}") from error
    if result.returncode not in statuses:
        last_line = result.stderr.strip().rpartition("\n")[2].removeprefix("nanhound: ")
        raise TraceError(last_line or f"nanhound {arguments[0]} ended with status {result.returncode}")
    return result.stdout


def _read_exported(path: Path) -> dict[str, torch.Tensor]:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
        tensors = {}
        for name, view in header.pop("__metadata__").items():
            begin, end = header[name]["data_offsets"]
            data = bytearray(end - begin)
            file.seek(start + begin)
            file.readinto(data)
            tensors[name] = _tensor(name, data, header[name]["shape"], json.loads(view))
    return dict(sorted(tensors.items()))


def _tensor(name: str, data: bytearray, shape: list[int], view: dict[str, Any]) -> torch.Tensor:
    import torch

    dtype = getattr(torch, view["dtype"], None)
    if not isinstance(dtype, torch.dtype):
        raise TraceError(f"{name} has the dtype {view['dtype']}, which this torch lacks")
    flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    try:
        tensor = flat.view(shape[: len(view["sizes"])]).expand(view["sizes"])
    except RuntimeError as error:
        raise TraceError(f"{name} has impossible sizes: {error}") from error
    if view["conjugate"]:
        tensor = tensor.conj()
    return tensor._neg_view() if view["negative"] else tensor
