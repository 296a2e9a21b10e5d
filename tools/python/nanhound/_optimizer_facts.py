"""Reads an optimizer's settings and state, without running its code."""

from __future__ import annotations

import torch

from nanhound._inspect import attribute, entries, is_a, items
from nanhound._tensors import (
    innermost,
    is_single,
    parameter_groups,
    plain,
    plain_float,
    settings_groups,
    single_value,
    states,
)


def gradient_scale(optimizer: object) -> torch.Tensor | None:
    """The scale that a GradScaler has left a fused optimizer to take out."""
    scale = plain_float(attribute(innermost(optimizer), "grad_scale"))
    return scale if scale is not None and is_single(scale) else None


def steps_done(optimizer: object) -> int | None:
    """By its state: None if it has none, and -1 if that holds no count. It may wait for the device."""
    state = next(iter(states(optimizer).values()), None)
    if not is_a(state, dict):
        return None
    count = dict(entries(state)).get("step")
    if (tensor := plain(count)) is not None and is_single(tensor):
        return int(single_value(tensor))
    return count if type(count) is int else -1


def second_moments(optimizer: object) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Each parameter with Adam's running mean of its squared gradient."""
    by_parameter = states(optimizer)
    pairs = (
        (plain(parameter), plain_float(dict(entries(by_parameter.get(id(parameter)))).get("exp_avg_sq")))
        for group in parameter_groups(optimizer)
        for parameter in group
    )
    return [(parameter, moment) for parameter, moment in pairs if parameter is not None and moment is not None]


def bias_correction(optimizer: object) -> float:
    """The share of its true value that such a mean has reached. It may wait for the device."""
    betas = items(next((dict.get(group, "betas") for group in settings_groups(optimizer)), None))
    steps = steps_done(optimizer) or 0
    return 1 - betas[1] ** steps if len(betas) > 1 and type(betas[1]) is float and steps > 0 else 1.0
