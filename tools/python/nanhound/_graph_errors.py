"""How far the results of a compiled graph's kernels are from those of its ops. It waits for the device."""

from __future__ import annotations

import math
from typing import Any

import torch

from nanhound._tensors import plain

# Closer than this, no rounding of fp32 could be told from a fault.
_LEAST_ERROR = 1e-5
# Rounding flips a few choices, such as a router's, and the floats follow. It does not flip more than this share.
_MOST_FLIPPED = 0.05
# The ops round dropout's random numbers, and the kernels do not. The graph may give no result that shows it.
_FLIPPED_BY_DROPOUT = 2**-10
_CHOICES = (torch.bool, torch.int32, torch.int64)


def errors(of_kernels: list[Any], of_ops: list[Any], is_random: bool) -> dict[int, float]:
    """By position, the relative distance of each float result that differs by more than flipped choices explain."""
    pairs = {
        place: (fused.detach(), opened.detach())
        for place, (fused, opened) in enumerate(zip(of_kernels, of_ops, strict=True))
        if plain(fused) is not None and plain(opened) is not None and fused.shape == opened.shape and fused.numel()
    }
    shares = [float(a.ne(b).float().mean()) for a, b in pairs.values() if b.dtype in _CHOICES]
    flipped = max([_FLIPPED_BY_DROPOUT * is_random, *(share for share in shares if share <= _MOST_FLIPPED)])
    least = max(_LEAST_ERROR, 4 * math.sqrt(flipped))
    distances = {place: _distance(a, b) for place, (a, b) in pairs.items() if b.is_floating_point()}
    return {place: distance for place, distance in distances.items() if least < distance < math.inf}


def _distance(value: torch.Tensor, truth: torch.Tensor) -> float:
    value, truth = (tensor.float().nan_to_num(0, 0, 0) for tensor in (value, truth))
    return float((value - truth).norm() / truth.norm())
