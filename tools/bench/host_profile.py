"""The host's time in a step of gpu_steps.py's workloads, by the part of nanhound that took it.

Run it under `nanhound run` or `nanhound watch`. It needs a C++ compiler and `nm`, and prints JSON lines.
"""

import bisect
import ctypes
import functools
import gc
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from gpu_steps import build_step

PERIOD_MS = 2
SECONDS = 3
MOST_SAMPLES = 20_000
MOST_FRAMES = 96
# A sample belongs to its innermost frame that one of these matches.
PARTS = {
    "Waiting for a scan": r"Device::Wait",
    "Launching kernels": r"Device::Launch",
    "Freeing old ops with their tensors": r"Window::Evict|Ledger::Recount",
    "Verdicts": r"ScanQueue::|DamageDetector::",
    "Saving what in-place ops overwrite": r"Recorder::PrepareWrites",
    "Recording arguments": r"Recorder::RecordArguments",
    "Recording results": r"Recorder::RecordOutputs",
    "Stacks": r"CaptureContext|NoteAutogradNode",
    "Emptying the step log": r"StepLog::Clear|StepStorages::Clear",
    "Copying the step's inputs": r"StepLog::BeforeWrites",
    "Logging": r"StepLog::|StepStorages::",
    "The step's checks": r"StepChecks::",
    "CUPTI's callback": r"OnLaunch",
    "The rest of the tracer": r"Tracer::|Watcher::|SessionFor",
}
# The program's ops run below these.
HOOK = r"BoxedKernel::|::Call::|UnboxedKernel<|NextKernel::|redispatchBoxed"


class TracerSymbols:
    def __init__(self) -> None:
        maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        mapped = [fields for fields in maps if fields[-1].endswith("/libnanhound_tracer.so")]
        if not mapped:
            sys.exit("Run this under nanhound.")
        self._begin, self._end = int(mapped[0][0].split("-")[0], 16), int(mapped[-1][0].split("-")[1], 16)
        listing = subprocess.check_output(["nm", "-n", "-C", "--defined-only", mapped[0][-1]], text=True)
        symbols = [line.split(maxsplit=2) for line in listing.splitlines()]
        self._offsets = [int(offset, 16) for offset, _, _ in symbols]
        self._names = [name for _, _, name in symbols]

    def name(self, address: int) -> str:
        """Empty outside the tracer."""
        if not self._begin <= address < self._end:
            return ""
        return self._names[bisect.bisect_right(self._offsets, address - self._begin) - 1]


@functools.cache
def sampler() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("stack_sampler.cc"), f"{folder}/sampler.so"
        subprocess.run(["c++", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        return ctypes.CDLL(library, use_errno=True)


@contextmanager
def sampling() -> Iterator[list[list[int]]]:
    """Of the main and autograd threads. The list is filled at the end, each stack from its innermost frame."""
    tasks = Path("/proc/self/task").iterdir()
    threads = [os.getpid(), *(int(task.name) for task in tasks if "pt_autograd" in (task / "comm").read_text())]
    table = ((ctypes.c_uint64 * MOST_FRAMES) * MOST_SAMPLES)()
    thread_ids = (ctypes.c_int * len(threads))(*threads)
    stacks: list[list[int]] = []
    try:
        if sampler().start_sampling(thread_ids, len(threads), PERIOD_MS * 10**6, table, MOST_SAMPLES, MOST_FRAMES):
            raise OSError(ctypes.get_errno(), "could not start a timer")
        yield stacks
    finally:
        count = sampler().stop_sampling()
    if count == MOST_SAMPLES:
        sys.exit("The table of samples ran full.")
    stacks.extend([address for address in row if address] for row in table[:count])


def part_of(stack: list[int], symbols: TracerSymbols) -> str | None:
    """None for the program's own work, and for a thread that sleeps."""
    names = [symbols.name(address) for address in stack]
    for name in filter(None, names):
        for part, pattern in PARTS.items():
            if re.search(pattern, name):
                return part
        if re.search(HOOK, name):
            return "The rest of the tracer" if names[0] else None
    return None


def host_ms(name: str) -> dict[str, float]:
    step = build_step(name)
    for _ in range(3):
        step()
    steps = 0
    with sampling() as stacks:
        start = time.perf_counter()
        while time.perf_counter() - start < SECONDS:
            step()
            steps += 1
        torch.cuda.synchronize()
        step_ms = (time.perf_counter() - start) * 1e3 / steps
    symbols = TracerSymbols()
    parts = [part_of(stack, symbols) for stack in stacks]
    times = {part: parts.count(part) * PERIOD_MS / steps for part in PARTS}
    return {**times, "All of the tracer": sum(times.values()), "The whole step, while sampled": step_ms}


if __name__ == "__main__":
    for workload_name in sys.argv[1:]:
        print(json.dumps({"workload": workload_name, "ms": host_ms(workload_name)}), flush=True)
        gc.collect()
        torch.cuda.empty_cache()
