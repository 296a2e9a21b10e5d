"""Runs PyTorch's own OpInfo samples, forward and backward, in fp32 and fp16, with and without nanhound.

Traced results must equal untraced ones bit for bit, and each op that the samples run, saved and replayed alone,
must give the recorded bits. It needs the build of `make test`.
"""

import argparse
import collections
import concurrent.futures
import json
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

import torch
from nanhound import _session
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

CHECKER = os.environ.get("NANHOUND_CHECK_ORIGINS", Path(__file__).parent.parent / "build/main/test-bin/check_origins")
LEAST_ROUND_TRIP_SHARE = 0.98
# An op may fail to round-trip only if this page lists it with the reason.
EXCEPTIONS = Path(__file__).parent.parent / "docs/guarantees.md"


@dataclass
class Tally:
    samples: int = 0
    unsteady: int = 0  # Samples that differ only outside deterministic mode, or from one untraced run to the next.
    calls: int = 0
    changed: set = field(default_factory=set)
    problems: dict = field(default_factory=lambda: collections.defaultdict(set))  # Empty for an op that round-trips.
    errors: dict = field(default_factory=dict)  # The largest relative error of each op that gave other bits.

    def note_error(self, op, error):
        self.errors[op] = max(self.errors.get(op, 0), error)

    def add(self, other):
        self.samples += other.samples
        self.unsteady += other.unsteady
        self.calls += other.calls
        self.changed.update(other.changed)
        for op, problems in other.problems.items():
            self.problems[op].update(problems)
        for op, error in other.errors.items():
            self.note_error(op, error)


class Journal:
    """The tallies of the OpInfos that were finished on a device, one JSON line each."""

    def __init__(self, path, device):
        self.path, self.device = path, device
        self.tallies = {}
        for line in path.read_text().splitlines() if path and path.exists() else []:
            swept_on, name, fields = json.loads(line)
            if swept_on == device:
                self.tallies[name] = Tally(**fields)

    def add(self, name, tally):
        self.tallies[name] = tally
        if self.path:
            with self.path.open("a") as file:
                print(json.dumps([self.device, name, vars(tally)], default=sorted), file=file)


def bits(value):
    if not isinstance(value, torch.Tensor):
        return repr(value)
    dense = (value if value.layout == torch.strided else value.to_dense()).detach().resolve_conj().resolve_neg()
    flat = torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).view(-1)
    return value.dtype, value.shape, flat.view(torch.uint8).numpy().tobytes()


def execute(op, sample):
    torch.manual_seed(1)
    try:
        outputs = tree_leaves(op(sample.input, *sample.args, **sample.kwargs))
        inputs = tree_leaves([sample.input, sample.args, sample.kwargs])
        ends, starts = ([x for x in xs if isinstance(x, torch.Tensor) and x.requires_grad] for xs in (outputs, inputs))
        if ends and starts:
            outputs += torch.autograd.grad(ends, starts, [torch.ones_like(end) for end in ends], allow_unused=True)
    except Exception as error:
        return [type(error)]
    return outputs


def results(op, device, dtype, options=None):
    torch.manual_seed(0)
    differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    samples = list(op.sample_inputs(device, dtype, requires_grad=differentiable))
    if options:
        _session.start(options)
    outputs = [execute(op, sample) for sample in samples]
    _session.stop()
    return [list(map(bits, output)) for output in outputs]


class Checker:
    process = None

    @classmethod
    def check(cls, path):
        if cls.process is None or cls.process.poll() is not None:
            cls.process = subprocess.Popen([CHECKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        print(path, file=cls.process.stdin, flush=True)
        while (line := cls.process.stdout.readline()) != "\n":
            op, _, problem = line.partition("\t")
            if not line.endswith("\n"):
                cls.process.wait()
                yield op, "replay crashed"
                return
            yield op, problem.strip()


def sweep_one(index, device, replay):
    op, tally = op_db[index], Tally()
    # Their results are whatever the memory held.
    if "empty" in op.name or op.name.startswith("resize"):
        return tally
    for dtype in {torch.float32, torch.float16} & op.supported_dtypes(device):
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            before = results(op, device, dtype)
            options = {"output_dir": folder, "keep_going": True}
            traced = results(op, device, dtype, {**options, "save_every_op": True})
            tally.samples += len(before)
            if differing := [number for number, found in enumerate(traced) if found != before[number]]:
                # A kernel may race, or read memory that it never wrote. Deterministic mode stops most of both.
                torch.use_deterministic_algorithms(True, warn_only=True)
                steady_traced = results(op, device, dtype, options)
                steady = [results(op, device, dtype) for _ in range(5)]
                torch.use_deterministic_algorithms(False)
                for number in differing:
                    if all(run[number] == steady[0][number] != steady_traced[number] for run in steady):
                        tally.changed.add(f"{op.full_name} {dtype}")
                    else:
                        tally.unsteady += 1
            for path in Path(folder).iterdir() if replay else ():
                for name, problem in Checker.check(path):
                    tally.calls += 1
                    if problem.startswith(("races ", "other bits ")):
                        problem, _, error = problem.rpartition(" ")
                        tally.note_error(name, float(error))
                    tally.problems[name] |= {problem.rpartition(": ")[2][:100]} - {""}
    tally.problems = dict(tally.problems)
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="only OpInfos whose name holds one of these")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sample", type=int, help="only this many OpInfos, chosen with a fixed seed")
    parser.add_argument("--seconds", type=float, help="give up after this long, and report what was done")
    parser.add_argument("--journal", type=Path, help="keep results in this file, and go on from those that it holds")
    parser.add_argument("--no-replay", action="store_true", help="only compare results; it needs no build folder")
    parser.add_argument("-j", type=int, default=os.cpu_count())
    options = parser.parse_args()
    chosen = [i for i, op in enumerate(op_db) if not options.words or any(word in op.name for word in options.words)]
    chosen = random.Random(0).sample(chosen, options.sample or len(chosen))
    os.environ["OMP_NUM_THREADS"] = "1"
    journal = Journal(options.journal, options.device)
    with ProcessPoolExecutor(options.j, multiprocessing.get_context("spawn")) as pool:
        left = [index for index in chosen if op_db[index].full_name not in journal.tallies]
        jobs = {
            pool.submit(sweep_one, index, options.device, not options.no_replay): op_db[index].full_name
            for index in left
        }
        try:
            for done, job in enumerate(as_completed(jobs, options.seconds), 1):
                journal.add(jobs[job], job.result())
                print(f"{done}/{len(jobs)} {jobs[job]}", file=sys.stderr, flush=True)
        except concurrent.futures.TimeoutError:
            for worker in multiprocessing.active_children():
                worker.kill()
    total, unfinished = Tally(), []
    for name in sorted(op_db[index].full_name for index in chosen):
        if name in journal.tallies:
            total.add(journal.tallies[name])
        else:
            unfinished.append(name)
    if unfinished:
        print(f"out of time for {len(unfinished)} OpInfos: {' '.join(unfinished)}")
    failing = {op: problems for op, problems in sorted(total.problems.items()) if problems}
    for op, problems in failing.items():
        error = f", off by {total.errors[op]:.0e} at most" if op in total.errors else ""
        print(f"does not round-trip: {op}: {'; '.join(sorted(problems)[:3])}{error}")
    for name in sorted(total.changed):
        print(f"changed by tracing: {name}")
    swept = len(chosen) - len(unfinished)
    print(f"{swept} OpInfos, {total.samples} samples: {len(total.changed)} changed, {total.unsteady} unsteady")
    if options.no_replay:
        return 1 if unfinished or total.changed or not total.samples else 0
    share = 1 - len(failing) / len(total.problems)
    print(f"{total.calls} calls of {len(total.problems)} ops: {share:.1%} of the ops always round-trip")
    listed = EXCEPTIONS.read_text().partition("Op that does not round-trip")[2]
    unlisted = [op for op in failing if f"`{op.removeprefix('aten::')}`" not in listed]
    print("not listed in docs/guarantees.md:", " ".join(unlisted) or "none")
    # A few OpInfos run too few ops for a share to mean anything.
    too_few = len(chosen) == len(op_db) and share < LEAST_ROUND_TRIP_SHARE
    return 1 if unfinished or total.changed or unlisted or too_few else 0


if __name__ == "__main__":
    sys.exit(main())
