"""A fault is followed through a sparse gradient. `watch` checks that at its source, and must still miss none."""

import nanhound
import pytest
import torch
from support import marks_origin, only, traced
from torch import nn

BAD_STEP = 4


def in_backward(model, ids, bad):
    return (model.table(ids) * (not bad)).square().sqrt().sum() + model.bias.sum()  # origin


def beside_the_table(model, ids, bad):
    return model.table(ids).sum() + (model.bias * (not bad)).sqrt().sum()  # origin


def before_the_table(model, ids, bad):
    """What comes first in the forward pass comes after the table in the backward pass."""
    return (model.bias * (not bad)).sqrt().sum() + model.table(ids).sum()  # origin


def looked_up_twice(model, ids, bad):
    return in_backward(model, ids, bad) + model.table(ids + 1).sum()


@pytest.fixture(params=[nanhound.trace, nanhound.watch])
def block(request, tmp_path):
    return lambda: traced(tmp_path, request.param)


def build(device, kind=nn.EmbeddingBag):
    model = nn.Module()
    model.table, model.bias = kind(1000, 4, sparse=True), nn.Parameter(torch.ones(4))
    return model.to(device), torch.arange(6, device=device).view(3, 2)


def train(block, model, step):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with block() as result:
        for number in range(BAD_STEP + 1):
            optimizer.zero_grad()
            step(number == BAD_STEP)
            optimizer.step()
    return only(result)


@pytest.mark.parametrize("loss", [in_backward, beside_the_table, before_the_table, looked_up_twice])
@pytest.mark.parametrize("kind", [nn.EmbeddingBag, nn.Embedding])
def test_a_fault_of_the_backward_pass_is_located(block, device, loss, kind):
    model, ids = build(device, kind)
    found = train(block, model, lambda bad: loss(model, ids, bad).backward())
    assert (found.step, found.phase, marks_origin(found)) == (BAD_STEP, "backward", True), found.report()


@pytest.mark.parametrize("name", ["table.weight", "bias"])
def test_a_gradient_that_is_spoilt_after_the_backward_pass_is_found(block, device, name):
    model, ids = build(device)

    def step(bad):
        (model.table(ids).sum() + model.bias.sum()).backward()
        if bad:
            model.get_parameter(name).grad.div_(0)

    found = train(block, model, step)
    assert (found.severity, found.step) == ("incident", BAD_STEP)


def test_weights_of_samples_that_overflow_the_gradient_are_found(block, device):
    model, ids = build(device)
    model.table.mode = "sum"
    nn.init.zeros_(model.table.weight[:2].data)

    def step(bad):
        weights = torch.full((1, 2), 1e30 if bad else 0.0, device=device)
        (model.table(ids[:1], per_sample_weights=weights) * 1e30).sum().backward()

    found = train(block, model, step)
    assert (found.severity, found.step) == ("incident", BAD_STEP)
