"""The CPU workloads of compare.py. Prints JSON lines."""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn


def trainer(model: nn.Module, x: torch.Tensor, optimizer: torch.optim.Optimizer) -> Callable[[], float]:
    labels = torch.randint(4, (len(x),))

    def timed_step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(model(x), labels))
        optimizer.step()
        return time.perf_counter() - start

    return timed_step


def resnet18() -> None:
    import torchvision

    model = torchvision.models.resnet18()
    step = trainer(model, torch.randn(32, 3, 224, 224), torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9))
    times = [step() for _ in range(10)][3:]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps({"workload": "resnet18_cpu", "step_ms": statistics.median(times) * 1e3, "peak_gib": peak}))


def soak() -> None:
    torch.set_num_threads(1)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
    step = trainer(model, torch.randn(16, 16), torch.optim.Adam(model.parameters(), lr=1e-5))
    for steps in range(20_000, 100_001, 20_000):
        median = statistics.median(step() for _ in range(20_000))
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20
        print(json.dumps({"steps": steps, "step_us": round(median * 1e6), "resident_mib": round(resident, 1)}))


if __name__ == "__main__":
    torch.manual_seed(0)
    {"resnet18": resnet18, "soak": soak}[sys.argv[1]]()
