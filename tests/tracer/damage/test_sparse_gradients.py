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


def test_a_row_that_was_bad_all_along_is_not_blamed_on_its_lookup(block, device):
    model, ids = build(device, nn.Embedding)
    model.table = nn.Embedding(100_000, 4, sparse=True, device=device)
    model.table.weight.data[99_999] = torch.nan
    optimizers = [torch.optim.SGD(part, lr=1e-3) for part in (model.table.parameters(), [model.bias])]
    with block() as result:
        for optimizer, rows in zip(optimizers, (ids, ids * 0 + 99_999), strict=True):
            model.zero_grad()
            (model.table(rows) * model.bias).sum().backward()
            optimizer.step()
    assert only(result).kind == "bad_input", only(result).report()


def test_a_sampled_step_reads_only_the_rows_that_it_writes(tmp_path, device):
    table = nn.Embedding(1_000_000, 4, sparse=True, device=device)
    optimizer = torch.optim.SGD(table.parameters(), lr=1e-3)
    with traced(tmp_path, nanhound.watch, history_every=1) as result:
        for _ in range(3):
            table(torch.arange(6, device=device)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert 0 < result.run.raw["coverage"]["scanned_bytes"] < table.weight.nbytes


def test_an_update_that_overflows_a_row_is_located(block, device):
    table = nn.Embedding(100_000, 4, sparse=True, device=device)
    optimizer = torch.optim.SGD(table.parameters(), lr=1e30)
    with block() as result:
        (table(torch.arange(6, device=device)).sum() * 1e10).backward()
        optimizer.step()
    assert (only(result).severity, only(result).phase, only(result).kind) == ("incident", "optimizer", "overflow")
