"""Writes a run's history for TensorBoard. As a program, it is `nanhound export --tensorboard FOLDER PATH...`."""

from __future__ import annotations

import os
import sys

from nanhound._findings import Run, TraceError, load


def write_tensorboard(run: Run, folder: str | os.PathLike[str]) -> None:
    """Adds an event file to the folder, with a scalar under `nanhound/` for each series and a text for each finding.

    Raises TraceError if the run has no history, and ImportError if TensorBoard is not installed.
    """
    history = run.raw["history"]
    if not history:
        raise TraceError("the run has no history: it made no optimizer step, or ran with --history-every 0")
    from torch.utils.tensorboard.writer import SummaryWriter

    has_ranks = any(series["rank"] for series in history)
    with SummaryWriter(os.fspath(folder), filename_suffix=".nanhound") as writer:
        for series in history:
            parts = (
                series["measure"],
                series["module"],
                f"optimizer_{series['optimizer']}" if series["optimizer"] else "",
                f"rank_{series['rank']}" if has_ranks else "",
            )
            tag = "/".join(["nanhound", *filter(None, parts)])
            for step, value in zip(series["steps"], series["values"], strict=False):
                writer.add_scalar(tag, float(value), step)
        for finding in run.findings:
            # Indented, it is no Markdown.
            text = "".join(f"    {line}\n" for line in finding.report().splitlines())
            writer.add_text("nanhound/findings", text, finding.step)


def main(folder: str, *paths: str) -> int:
    try:
        write_tensorboard(load(*paths), folder)
    except (TraceError, OSError) as error:
        print(f"nanhound: {error}", file=sys.stderr)
        return 2
    except ImportError as error:
        print(f"nanhound: {error}. Install it with: pip install tensorboard", file=sys.stderr)
        return 2
    print(f"nanhound: wrote the history to {folder}")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
