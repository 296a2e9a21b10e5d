"""`with nanhound.trace():` and `with nanhound.watch():`, for notebooks and tests."""

from __future__ import annotations

import glob
import os
import warnings
from collections.abc import Iterator
from contextlib import _GeneratorContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from nanhound._findings import Finding, Run, TraceError, load

_NUMERIC_KINDS = ("overflow", "inf", "nan", "bad_input", "transient", "unlocated")


class Incident(RuntimeError):
    """A non-finite value did damage in a traced block. Its text is the report."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.report())
        self.finding = finding

    def __reduce__(self) -> tuple[Any, ...]:
        return RuntimeError, self.args


@dataclass
class Trace:
    """What a traced block left behind. Both are None until it has ended, and if it ran no op."""

    path: Path | None = None
    run: Run | None = None

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.run.findings if self.run else ()


def trace(
    output: str | os.PathLike[str] = "nanhound-out",
    *,
    keep_going: bool = False,
    stop_at: Literal["damage", "first"] = "damage",
    scan: Literal["fast", "every"] = "fast",
    fix: str | os.PathLike[str] | None = None,
    fp16_range: bool = False,
    tensors: bool = True,
    window_bytes: int | None = None,
    slice_bytes: int | None = None,
    history_every: int | None = None,
    whole_step: bool = False,
) -> _GeneratorContextManager[Trace]:
    """Traces the block into a new run in `output`. The options are those of `nanhound run`.

    A numeric incident raises Incident, unless `keep_going`. Any other exception passes through, and is saved as
    a finding. A block inside another, or under `nanhound run`, takes over until it ends.

    If tracing cannot start, a RuntimeError says why and the block does not run. If the block was not fully checked,
    or `fix` changed no op, there is a warning.
    """
    if stop_at not in ("damage", "first") or scan not in ("fast", "every"):
        raise ValueError("stop_at must be 'damage' or 'first', and scan must be 'fast' or 'every'")
    options = {"stop_at_first": stop_at == "first", "scan_every": scan == "every", "fp16_range": fp16_range}
    sizes = {"window_bytes": window_bytes, "slice_bytes": slice_bytes, "history_every": history_every}
    return _block(output, fix, keep_going, {**options, "no_tensors": not tensors, "whole_step": whole_step}, sizes)


def watch(
    output: str | os.PathLike[str] = "nanhound-out",
    *,
    on_incident: Literal["continue", "stop", "skip"] = "continue",
    fix: str | os.PathLike[str] | None = None,
    tensors: bool = True,
    window_bytes: int | None = None,
    slice_bytes: int | None = None,
    history_every: int | None = None,
    whole_step: bool = False,
) -> _GeneratorContextManager[Trace]:
    """Like trace(), but as `nanhound watch` does. Only with `on_incident="stop"` does it raise Incident."""
    if on_incident not in ("continue", "stop", "skip"):
        raise ValueError("on_incident must be 'continue', 'stop' or 'skip'")
    options = {"watch": True, "skip_bad_steps": on_incident == "skip", "no_tensors": not tensors}
    sizes = {"window_bytes": window_bytes, "slice_bytes": slice_bytes, "history_every": history_every}
    return _block(output, fix, on_incident != "stop", {**options, "whole_step": whole_step}, sizes)


def save_step(output: str | os.PathLike[str], step: int) -> _GeneratorContextManager[Trace]:
    return _block(output, None, True, {"watch": True}, {"save_step": step, "history_every": 0})


@contextmanager
def _block(
    output: str | os.PathLike[str],
    fix: str | os.PathLike[str] | None,
    keep_going: bool,
    flags: dict[str, bool],
    sizes: dict[str, int | None],
) -> Iterator[Trace]:
    from nanhound import _native

    # Under another torch this says how to rebuild, where the next import might fail obscurely.
    _native.tracer()
    from nanhound import _session

    for name, size in sizes.items():
        if size is not None and size < 0:
            raise ValueError(f"{name} must not be negative")
    folder = os.path.abspath(output)
    options = {
        "output_dir": folder,
        "keep_going": keep_going,
        "fix_file": os.path.abspath(fix) if fix is not None else "",
        **flags,
        **{name: size for name, size in sizes.items() if size is not None},
    }
    outer = _session.options()
    _session.stop()
    result = Trace()
    error: BaseException | None = None
    try:
        try:
            run_id = _session.start(options)
            try:
                yield result
            except BaseException as raised:
                # Python 3.12 links this frame to contextlib's, which holds the error. So its traceback leaves it out.
                error = raised.with_traceback(raised.__traceback__ and raised.__traceback__.tb_next)
            _session.stop(error)
        finally:
            if outer is not None:
                _session.start(outer)
        _read(result, folder, run_id)
        _warn_of_gaps(result, fix if error is None else None)
        first = result.findings[0] if result.findings else None
        stops = first and not keep_going and first.severity == "incident" and first.kind in _NUMERIC_KINDS
        if first and stops and (error is None or isinstance(error, Exception)):
            raise Incident(first).with_traceback(error.__traceback__ if error else None) from None
        if error is not None:
            raise error
    finally:
        # Its traceback holds this frame. The cycle would keep the program's tensors and CUDA graphs until the next
        # collection, and one that frees a graph during a capture breaks that capture.
        error = None


def _warn_of_gaps(result: Trace, fix: str | os.PathLike[str] | None) -> None:
    if result.run and not result.run.complete:
        missed = ". Also: ".join(result.run.blind_spots)
        warnings.warn(f"nanhound: the block was not fully checked. Missed: {missed}.", stacklevel=4)
    elif fix is not None and result.run and not result.run.raw["promoted_ops"]:
        warnings.warn(f"nanhound: the fix {os.fspath(fix)} matches no site of the block.", stacklevel=4)


def _read(result: Trace, folder: str, run_id: str) -> None:
    # Each inner block has split the trace, and they all have the run's id.
    paths = glob.glob(os.path.join(glob.escape(folder), f"{run_id}-*.trace"))
    if not paths:
        return
    result.path = Path(min(paths, key=len))
    try:
        result.run = load(*paths)
    except TraceError as problem:
        warnings.warn(f"nanhound could not read its trace: {problem}", stacklevel=4)
