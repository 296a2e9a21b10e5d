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


def report(workload: str, seconds: list[float]) -> None:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(json.dumps({"workload": workload, "step_ms": statistics.median(seconds) * 1e3, "peak_gib": peak}))


def resnet18() -> None:
    import torchvision

    model = torchvision.models.resnet18()
    step = trainer(model, torch.randn(32, 3, 224, 224), torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9))
    report("resnet18_cpu", [step() for _ in range(10)][3:])


def tiny_gpt() -> None:
    """As many ops as train_step.py's, on tensors so small that only the host's work per op counts."""
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.set_num_threads(1)
    config = GPT2Config(vocab_size=16, n_embd=8, n_layer=6, n_head=2, n_positions=4, bos_token_id=0, eos_token_id=0)
    model, tokens = GPT2LMHeadModel(config).train(), torch.randint(16, (1, 4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, foreach=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=128)
    times = []
    for _ in range(400):
        start = time.perf_counter()
        with torch.autocast("cpu", torch.float16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    report("tiny_gpt_host", times)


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
    {"resnet18": resnet18, "tiny_gpt": tiny_gpt, "soak": soak}[sys.argv[1]]()
