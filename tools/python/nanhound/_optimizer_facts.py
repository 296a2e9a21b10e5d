"""Reads an optimizer's settings and state, without running its code."""

from __future__ import annotations

import math
from typing import Any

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

_NUMBERS = {float, int}


def _number(value: Any, default: float | None) -> Any:
    if type(value) is int:
        return value
    # A schedule may give one of NumPy's.
    return float.__float__(value) if is_a(value, float) else default


def _if_single(value: object) -> torch.Tensor | None:
    return tensor if (tensor := plain_float(value)) is not None and is_single(tensor) else None


def settings(groups: list[dict[str, Any]]) -> tuple[bool, float, torch.Tensor | None]:
    """Whether one could make a NaN; the highest rate, or NaN if none is a number; and the first, if it is a tensor."""
    are_odd, highest, tensor = False, math.nan, None
    get: Any = dict.get
    for group in groups:
        rate, decay = get(group, "lr"), get(group, "weight_decay", 0)
        momentum, eps = get(group, "momentum", 0), get(group, "eps", 1)
        if not {type(rate), type(decay), type(momentum), type(eps)} <= _NUMBERS:
            tensor = _if_single(rate) if group is groups[0] else tensor
            rate, decay, momentum, eps = _number(rate, None), _number(decay, 0), _number(momentum, 0), _number(eps, 1)
        if rate is None:
            rate = 0
        elif not rate <= highest:
            highest = rate
        # Within these, no weight grows faster than its gradients add up.
        is_bounded = -1e3 <= rate <= 1e3 and 0 <= rate * decay <= 1 and momentum <= 1
        are_odd |= not (is_bounded and 1e-30 <= eps < math.inf)
    return are_odd, highest, tensor


def gradient_scale(optimizer: object) -> torch.Tensor | None:
    """The scale that a GradScaler has left a fused optimizer to take out."""
    return _if_single(attribute(innermost(optimizer), "grad_scale"))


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
