"""The GPU's time in a step of train_step.py's workloads, by whose kernels took it. Prints JSON lines."""

import gc
import json
import re
import sys
from collections import defaultdict

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from train_step import build, measure

STEPS = 2
OUR_KERNEL = re.compile(r"nanhound_(scan|copy|check_indices)")


def kernel_ms(name: str) -> dict[str, float]:
    workload = build(name)
    measure(workload, rounds=1, steps=STEPS)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        measure(workload, rounds=1, steps=STEPS)
    times: dict[str, float] = defaultdict(float)
    for event in profiler.events():
        if event.device_type == DeviceType.CUDA and not event.is_user_annotation:
            ours = OUR_KERNEL.search(event.name)
            # measure() runs one round more than it times.
            times[ours[1] if ours else "program"] += event.device_time / 1e3 / (2 * STEPS)
    return times


if __name__ == "__main__":
    for workload_name in sys.argv[1:]:
        print(json.dumps({"workload": workload_name, **kernel_ms(workload_name)}), flush=True)
        gc.collect()
        torch.cuda.empty_cache()
