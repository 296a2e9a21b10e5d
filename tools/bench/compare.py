"""Measure nanhound against a bare run. gpu_steps.py has the step times on a GPU.

python compare.py kernels   # the GPU's time in train_step.py's steps, by whose kernels took it
python compare.py profile   # the host's time in those steps, by the part of nanhound that took it
python compare.py fp32      # `nanhound compare` on those steps, from reaching the step to the ranked sites
python compare.py compile   # the first step of a compiled workload, with an empty cache and a full one
python compare.py cpu       # ResNet-18, batch 32
python compare.py host      # what the host spends on each op, with no GPU
python compare.py startup   # time added to `import torch`
python compare.py soak      # memory and step time over 100,000 steps
python compare.py growth    # the time of growth.py's jobs, at one and ten times their size
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
WORKLOADS = ["gpt2", "llama_1b", "resnet50", "mask_rcnn", "tiny_gpt"]
NANHOUND = shutil.which("nanhound", path=Path(sys.executable).parent) or "nanhound"


def execute(arguments: list[Any], traced: bool, flags: list[str]) -> list[dict[str, Any]]:
    """Runs Python and returns its JSON lines. `flags` begins with `run` or `watch`."""
    with tempfile.TemporaryDirectory() as folder:
        prefix = [NANHOUND, *flags[:1], "-o", folder, *flags[1:], "--"] if traced else []
        output = subprocess.run([*prefix, sys.executable, *arguments], stdout=subprocess.PIPE, text=True, check=True)
    return [json.loads(line) for line in output.stdout.splitlines() if line.startswith("{")]


def compare_steps(script: list[Any], options: argparse.Namespace) -> None:
    rows: dict[str, dict[str, list[dict[str, Any]]]] = defaultdict(lambda: defaultdict(list))
    # Bare and traced runs alternate, so that a drift of the machine meets both.
    for tool in ["bare", "nanhound"] * options.repeats:
        for row in execute(script, tool == "nanhound", options.flags):
            rows[row["workload"]][tool].append(row)
            print(tool, row["workload"], row["step_ms"], "ms", row["peak_gib"], "GiB", file=sys.stderr)
    memories = [name for name in row if name.endswith("_gib")]
    print("workload", "bare ms", "nanhound", *(f"extra {name}" for name in memories), sep=" | ")
    for workload, tools in rows.items():
        step = {tool: statistics.median(row["step_ms"] for row in runs) for tool, runs in tools.items()}
        ratio = f"{step['nanhound'] / step['bare']:.2f}"
        extras = [f"{tools['nanhound'][0][name] - tools['bare'][0][name]:.2f}" for name in memories]
        print(workload, f"{step['bare']:.1f}", ratio, *extras, sep=" | ", flush=True)


def compare_kernels(options: argparse.Namespace) -> None:
    script = [HERE / "kernel_time.py", *options.workloads]
    bare, traced = (execute(script, traced, options.flags) for traced in (False, True))
    print("workload | program's kernels, bare | traced | scans | copies | index checks, all in ms a step")
    for a, b in zip(bare, traced, strict=True):
        times = [a["program"], *(b.get(part, 0) for part in ("program", "scan", "copy", "check_indices"))]
        print(a["workload"], *(f"{ms:.2f}" for ms in times), sep=" | ", flush=True)


def profile_host(options: argparse.Namespace) -> None:
    rows = execute([HERE / "host_profile.py", *options.workloads], True, options.flags)
    print("ms a step", *(row["workload"] for row in rows), sep=" | ")
    for part in rows[0]["ms"]:
        print(part, *(f"{row['ms'][part]:.1f}" for row in rows), sep=" | ", flush=True)


def time_comparison(options: argparse.Namespace) -> None:
    print("workload | seconds | of them to save the step | in steps | agrees | notes")
    for workload in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            times = Path(folder, "times.json")
            program = [sys.executable, str(HERE / "reach_step.py"), workload, str(times)]
            command = [NANHOUND, "compare", "--json", "-o", folder, "--", *program]
            answer = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout)
            if "error" in answer:
                sys.exit(answer["error"])
            facts = json.loads(times.read_text())
            seconds = time.time() - facts["reached"]
            saving = max(trace.stat().st_mtime for trace in Path(folder).glob("*.trace")) - facts["reached"]
        cells = (
            f"{seconds:.1f}",
            f"{saving:.1f}",
            f"{seconds / facts['step_s']:.0f}",
            answer["agrees"],
            answer["notes"],
        )
        print(workload, *cells, sep=" | ", flush=True)


def compare_compilation(options: argparse.Namespace) -> None:
    def first_steps(workload: str, traced: bool) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            times = Path(folder, "times.json")
            prefix = [NANHOUND, *options.flags, "-o", f"{folder}/out", "--"] if traced else []
            command = [*prefix, sys.executable, str(HERE / "reach_step.py"), workload, str(times)]
            caches = {"TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor", "TRITON_CACHE_DIR": f"{folder}/triton"}
            seconds = []
            for _ in range(2):
                subprocess.run(command, env=os.environ | caches, check=True)
                seconds.append(json.loads(times.read_text())["first_step_s"])
            return seconds

    print("workload | cache | bare s | nanhound s | ratio")
    for workload in options.workloads:
        # At the same time, so that both meet the same host.
        with ThreadPoolExecutor(2) as pool:
            bare, traced = pool.map(first_steps, [workload] * 2, (False, True))
        for cache, base, own in zip(("cold", "warm"), bare, traced, strict=True):
            print(workload, cache, f"{base:.1f}", f"{own:.1f}", f"{own / base:.2f}", sep=" | ", flush=True)


def compare_startup(options: argparse.Namespace) -> None:
    seconds: dict[bool, list[float]] = {False: [], True: []}
    for traced in [False, True] * 3 * options.repeats:
        start = time.perf_counter()
        execute(["-c", "import torch; torch.ones(1)"], traced, options.flags)
        seconds[traced].append(time.perf_counter() - start)
    # On a busy machine, runs differ by more than nanhound adds, and only the fastest ones tell.
    bare, traced_time = min(seconds[False]), min(seconds[True])
    median = statistics.median(seconds[True]) - statistics.median(seconds[False])
    print(f"start-up: bare {bare:.2f} s, nanhound adds {traced_time - bare:.2f} s; by the medians, {median:.2f} s")


def compare_soak(options: argparse.Namespace) -> None:
    bare, traced = (execute([HERE / "host_step.py", "soak"], traced, options.flags) for traced in (False, True))
    print("steps | bare us | nanhound us | bare MiB | nanhound MiB")
    for a, b in zip(bare, traced, strict=True):
        print(a["steps"], a["step_us"], b["step_us"], a["resident_mib"], b["resident_mib"], sep=" | ")


def compare_growth(options: argparse.Namespace) -> None:
    runs = [
        execute([HERE / "growth.py", scale], traced, options.flags) for traced in (False, True) for scale in ("1", "10")
    ]
    print("job | bare s | times, at 10x | nanhound s | times, at 10x | extra MiB at 10x")
    for bare, bare_10, traced, traced_10 in zip(*runs, strict=True):
        times = [(one["seconds"], ten["seconds"]) for one, ten in ((bare, bare_10), (traced, traced_10))]
        cells = (f"{one:.3f} | {ten / one:.1f}" for one, ten in times)
        print(bare["job"], *cells, traced_10["grew_mib"] - bare_10["grew_mib"], sep=" | ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = ["kernels", "profile", "fp32", "compile", "cpu", "host", "startup", "soak", "growth"]
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=3, help="of the bare and the traced run")
    parser.add_argument("--flags", type=str.split, default=["run"], help="such as 'watch' or 'run --scan every'")
    options = parser.parse_args()
    if "kernels" in options.parts:
        compare_kernels(options)
    if "profile" in options.parts:
        profile_host(options)
    if "fp32" in options.parts:
        time_comparison(options)
    if "compile" in options.parts:
        compare_compilation(options)
    if "cpu" in options.parts:
        compare_steps([HERE / "host_step.py", "resnet18"], options)
    if "host" in options.parts:
        # A step this small would be sampled for the history, and so scanned whole, which one on a GPU is not.
        unsampled = argparse.Namespace(**{**vars(options), "flags": [*options.flags, "--history-every", "0"]})
        compare_steps([HERE / "host_step.py", "tiny_gpt"], unsampled)
    if "startup" in options.parts:
        compare_startup(options)
    if "soak" in options.parts:
        compare_soak(options)
    if "growth" in options.parts:
        compare_growth(options)


if __name__ == "__main__":
    main()
