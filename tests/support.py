"""What the Python tests share."""

import contextlib
import gc
import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import nanhound
import torch

ROOT = Path(__file__).parent.parent
NANHOUND = shutil.which("nanhound", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))


@contextlib.contextmanager
def traced(folder, block=nanhound.trace, **options):
    """Like nanhound.trace(), but an incident only ends the block."""
    with contextlib.suppress(nanhound.Incident), block(folder, **options) as result:
        yield result


def new_cuda_graph():
    """An earlier test may have left a graph in a cycle, and to free one during a capture breaks that capture."""
    gc.collect()
    return torch.cuda.CUDAGraph()


def only(result):
    assert len(result.findings) == 1, [finding.report() for finding in result.findings]
    return result.findings[0]


def gist(finding):
    return finding.severity, finding.kind, finding.op, finding.phase, finding.step


def marks_origin(finding):
    return finding.source.text.endswith(("# origin", "// origin"))


def gaps(run):
    return " / ".join(gap.what for gap in run.coverage.unchecked)


def leaf(*values, device, dtype=torch.float16):
    return torch.tensor(values, device=device, dtype=dtype, requires_grad=True)


def descend(loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def same_bits(a, b):
    as_bytes = [tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in (a, b)]
    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(*as_bytes)


def command(*arguments, **options):
    return subprocess.run(
        [NANHOUND, *map(str, arguments)], capture_output=True, text=True, timeout=600, check=False, **options
    )


def ask(verb, *arguments):
    return json.loads(command(verb, "--json", *arguments).stdout)


def run_script(folder, source, *arguments, verb="run", flags=(), launcher=(), **options):
    """Runs the source under `nanhound run`. Returns the process and the run."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    out = folder / "out"
    process = command(verb, "-o", out, *flags, "--", sys.executable, *launcher, script, *arguments, **options)
    return process, nanhound.load(out)
