"""Step time and memory on a GPU: bare, under `nanhound watch`, under `nanhound run`, and under detect_anomaly.

Each has a process of its own. A host's speed drifts by more than `watch` costs, so where the card has room the
processes take turns at short rounds on the same two cores, and the figure is the median of the rounds' ratios to bare.

`watch` samples one step in a hundred, and the quickest workloads have rounds of that length. For the others it is told
to sample one in ten. Its figure then counts what a sampled step and its two neighbours take beyond three other steps,
once in a hundred.
"""

import argparse
import contextlib
import gc
import itertools
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SAMPLED_EVERY = 10
DEFAULT_SAMPLED_EVERY = 100
DENSELY = ["--history-every", str(SAMPLED_EVERY)]
CORES_TO_TIME_ON = 2


@dataclass(frozen=True)
class Plan:
    rounds: int
    steps: int = SAMPLED_EVERY
    takes_turns: bool = True
    warms_up: bool = True  # Before each round, since another process has had the cores and their caches.
    empties_cache: bool = False  # After each round, to make room for the next process.


PLANS = {
    # First, since a process that has trained is not taken for one that only infers.
    "llama_generate": Plan(41, steps=1, warms_up=False),
    "gpt2": Plan(5, empties_cache=True),
    "llama_1b": Plan(3, takes_turns=False),
    "resnet50": Plan(15, empties_cache=True),
    "llama_full_card": Plan(1, takes_turns=False),
    # Where the host bounds the step, one round's ratio can be off by 0.1.
    "mask_rcnn": Plan(41, warms_up=False),
    "tiny_gpt": Plan(31, steps=20),
    "sparse_table": Plan(25, steps=DEFAULT_SAMPLED_EVERY),
    "llama_compiled": Plan(3, takes_turns=False),
    "tiny_gpt_graphed": Plan(9, steps=DEFAULT_SAMPLED_EVERY),
    # Last, since a process that has used a DataLoader looks out for its batches from then on.
    "tiny_gpt_loaded": Plan(31, steps=20),
    "sparse_table_loaded": Plan(25, steps=DEFAULT_SAMPLED_EVERY),
}


def build_step(name: str) -> Callable[[], object]:
    import real_settings
    import torch
    import train_step

    if name in train_step.WORKLOADS:
        return train_step.step_of(train_step.build(name))
    torch.manual_seed(0)
    with torch.device("cuda"):
        return real_settings.WORKLOADS[name]()[0]


def move_to(cores: set[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cores)


def serve(anomaly: bool) -> None:
    """Answers each line of its input with one of JSON."""
    import torch
    import torchvision  # noqa: F401 - so that all processes load it at once
    from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

    torch.autograd.set_detect_anomaly(anomaly)
    step: Callable[[], object] = dict
    plan = Plan(0)
    steps_done = 0
    cores = os.sched_getaffinity(0)
    for line in sys.stdin:
        verb, argument = line.split()
        count = int(argument) if verb == "time" else 0
        move_to(set(sorted(cores)[-CORES_TO_TIME_ON:]) if verb == "time" else cores)
        if verb == "build":
            step, plan = build_step(argument), PLANS[argument]
            # After this warm-up, the sampled step of each ten is the sixth.
            count = 2 if plan.steps == 1 else 3 + (2 - steps_done) % SAMPLED_EVERY
        for _ in range(SAMPLED_EVERY if plan.warms_up and plan.takes_turns and verb == "time" else 0):
            step()
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        torch.cuda.reset_peak_memory_stats()
        events[0].record()
        for event in events[1:]:
            step()
            event.record()
        torch.cuda.synchronize()
        steps_done += count if count > 2 else 0
        if verb == "free":
            step = dict
            gc.collect()
        if verb == "free" or plan.empties_cache:
            torch.cuda.empty_cache()
        times = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
        print(json.dumps({"ms": times, "peak_gib": torch.cuda.max_memory_allocated() / 2**30}), flush=True)


class Contestant:
    def __init__(self, name: str, prefix: list[str], stack: contextlib.ExitStack) -> None:
        self.name = name
        self._samples_densely = "--history-every" in prefix
        command = [*prefix, sys.executable, __file__, "--serve", *(["--anomaly"] if name == "anomaly" else [])]
        self._process = stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )

    def ask(self, verb: str, argument: object) -> Any:
        assert self._process.stdin and self._process.stdout
        print(verb, argument, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def step_ms(self, times: list[float]) -> float:
        if not self._samples_densely or len(times) < SAMPLED_EVERY:
            return statistics.mean(times)
        near_sample = [4 <= step % SAMPLED_EVERY < 7 for step in range(len(times))]
        ordinary = statistics.mean(time for time, near in zip(times, near_sample, strict=True) if not near)
        return (
            ordinary + 3 * (statistics.mean(itertools.compress(times, near_sample)) - ordinary) / DEFAULT_SAMPLED_EVERY
        )


def compare(workload: str, contestants: list[Contestant]) -> None:
    plan = PLANS[workload]
    rounds: dict[Contestant, list[Any]] = {contestant: [] for contestant in contestants}
    for group in [contestants] if plan.takes_turns else [[contestant] for contestant in contestants]:
        with ThreadPoolExecutor(1 if plan.empties_cache else len(group)) as pool:
            list(pool.map(lambda contestant: contestant.ask("build", workload), group))
        for _, contestant in itertools.product(range(plan.rounds), group):
            rounds[contestant].append(contestant.ask("time", plan.steps))
        for contestant in group:
            contestant.ask("free", workload)
    times = {one: [one.step_ms(answer["ms"]) for answer in answers] for one, answers in rounds.items()}
    peaks = {one: max(answer["peak_gib"] for answer in answers) for one, answers in rounds.items()}
    bare, *others = contestants
    cells = [f"{statistics.median(times[bare]):.2f} ms, {peaks[bare]:.1f} GiB"]
    for other in others:
        ratio = statistics.median(own / base for own, base in zip(times[other], times[bare], strict=True))
        cells.append(f"{ratio:.3f}, {peaks[other] - peaks[bare]:+.2f} GiB")
    print(workload, *cells, sep=" | ", flush=True)
    print(workload, {one.name: [round(time, 2) for time in own] for one, own in times.items()}, file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(PLANS), help=", ".join(PLANS))
    parser.add_argument("--tools", nargs="+", choices=["watch", "run", "anomaly"], default=["watch", "run", "anomaly"])
    parser.add_argument(
        "--also", nargs=2, action="append", default=[], metavar=("NAME", "PREFIX"), help="such as an older `run --`"
    )
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--anomaly", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        serve(options.anomaly)
        return
    nanhound = shutil.which("nanhound", path=Path(sys.executable).parent) or "nanhound"
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        prefixes = {
            "watch": [nanhound, "watch", "-o", f"{folder}/watch", "--"],
            "run": [nanhound, "run", "-o", f"{folder}/run", "--"],
            "anomaly": [],
        }
        chosen = {"bare": [], **{tool: prefixes[tool] for tool in options.tools}}
        chosen |= {name: shlex.split(prefix) for name, prefix in options.also}
        by_default = [Contestant(name, prefix, stack) for name, prefix in chosen.items()]
        densely = [
            Contestant(one.name, [nanhound, "watch", *DENSELY, "-o", f"{folder}/dense", "--"], stack)
            if one.name == "watch"
            else one
            for one in by_default
        ]
        print("workload", *chosen, sep=" | ", flush=True)
        for workload in options.workloads:
            compare(workload, densely if 1 < PLANS[workload].steps < DEFAULT_SAMPLED_EVERY else by_default)


if __name__ == "__main__":
    main()
