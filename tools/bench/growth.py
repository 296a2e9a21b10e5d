"""Jobs on which a tracer's cost could grow faster than the job. Prints JSON lines for compare.py."""

import json
import random
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn


def column_writes(scale: int) -> None:
    """`cache[:, t] = k`, into a cache that grows with the job."""
    cache, key = torch.zeros(8, 1000 * scale, 64), torch.randn(8, 64)
    for t in range(cache.shape[1]):
        cache[:, t] = key


def indexed_writes(scale: int) -> None:
    """`buffer[rows] = x`, into a buffer that grows with the job."""
    buffer, x = torch.zeros(20_000 * scale, 64), torch.randn(8, 64)
    for _ in range(500 * scale):
        buffer[torch.randint(len(buffer), (8,))] = x


def writes_under_a_live_nan(scale: int) -> None:
    """A harmless 0 / 0 stays alive while the tensor that it read is updated."""
    stats, one = torch.zeros(64, 2), torch.ones(2)
    accuracy = stats[:, 0] / stats[:, 1]
    for i in range(20_000 * scale):
        stats[i % 64] += one
    del accuracy


def rows_of_numpy_data(scale: int) -> None:
    data = torch.from_numpy(np.ones((6000 * scale, 64), np.float32))
    for _ in range(1000 * scale):
        data[torch.randint(len(data), (32,))].sum()


def skipped_steps(scale: int) -> None:
    """GradScaler's probing, over many parameters whose gradients share a storage."""
    parameters = [nn.Parameter(torch.ones(8)) for _ in range(1500 * scale)]
    optimizer, scaler = torch.optim.SGD(parameters, 0.1, foreach=True), torch.amp.GradScaler("cpu", init_scale=2.0**18)
    for _ in range(4):
        optimizer.zero_grad()
        torch.autograd.backward(scaler.scale(torch.stack([*parameters]).half().float().sum()))
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()


def many_models(scale: int) -> None:
    models = []
    for _ in range(200 * scale):
        models.append(nn.Linear(4, 4))
        optimizer = torch.optim.SGD(models[-1].parameters(), 0.1)
        models[-1](torch.ones(4)).sum().backward()
        optimizer.step()


def many_stacks(scale: int) -> None:
    """A recursive network, in which nearly every op has a stack of its own."""

    def encode(x: torch.Tensor, depth: int) -> torch.Tensor:
        if depth == 0:
            return x
        if random.random() < 0.5:
            return encode(x, depth - 1) * 1
        return encode(x, depth - 1) + 0

    for _ in range(600 * scale):
        encode(torch.ones(2), 40)


JOBS: list[Callable[[int], None]] = [
    column_writes,
    indexed_writes,
    writes_under_a_live_nan,
    rows_of_numpy_data,
    skipped_steps,
    many_models,
    many_stacks,
]


def resident_mib() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() >> 20


if __name__ == "__main__":
    torch.set_num_threads(1)
    many_models(1)  # The first optimizer imports much of torch.
    for job in JOBS:
        start, before = time.process_time(), resident_mib()
        job(int(sys.argv[1]))
        seconds = time.process_time() - start
        print(json.dumps({"job": job.__name__, "seconds": seconds, "grew_mib": resident_mib() - before}))
