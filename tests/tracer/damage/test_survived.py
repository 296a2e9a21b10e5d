"""Faults that the program skips or cleans away: a warning while it still learns, and an incident once it does not."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import descend, gist, marks_origin, only
from torch import nn

pytestmark = pytest.mark.also_watched


def distance(layer, x, bad):
    """With `bad`, one row is at distance 0, where the gradient is NaN at any scale."""
    keep = torch.ones(len(x), 1, device=x.device, dtype=x.dtype)
    keep[0] = not bad
    return (layer(x) * keep).float().square().sum(1).sqrt().mean()  # origin


def skip_by_norm(layer, optimizer):
    if math.isfinite(nn.utils.clip_grad_norm_(layer.parameters(), 1.0).item()):
        optimizer.step()


def skip_by_test(layer, optimizer):
    if not any(p.grad.isnan().any() for p in layer.parameters()):
        optimizer.step()


def scrub(layer, optimizer):
    for p in layer.parameters():
        p.grad.nan_to_num_()
    optimizer.step()


def scrub_by_mask(layer, optimizer):
    for p in layer.parameters():
        p.grad[~p.grad.isfinite()] = 0
    optimizer.step()


def train(device, update, bad_steps, steps=8):
    layer = nn.Linear(4, 4).to(device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    for step in range(steps):
        optimizer.zero_grad()
        distance(layer, torch.randn(3, 4, device=device), step in bad_steps).backward()
        update(layer, optimizer)
    assert all(p.isfinite().all() for p in layer.parameters())


@pytest.mark.parametrize("update", [skip_by_norm, skip_by_test, scrub, scrub_by_mask])
def test_two_lost_steps_are_a_warning_and_three_in_a_row_an_incident(trace, device, update):
    with trace() as result:
        train(device, update, bad_steps={2, 3})
    assert gist(only(result)) == ("warning", "inf", "aten::div", "backward", 2)
    assert (only(result).raw["damage"]["type"], marks_origin(only(result))) == ("gradients", True)
    with trace() as result:
        train(device, update, bad_steps={2, 3, 4})
    assert (only(result).severity, only(result).raw["damage"]["skipped_steps"]) == ("incident", 3)
    assert "3 steps in a row" in only(result).report()


@pytest.mark.parametrize("first", [0, 3, 4])
def test_lost_steps_are_counted_across_a_sampled_step(trace, device, first):
    with trace(history_every=4) as result:
        train(device, skip_by_norm, bad_steps={first, first + 1, first + 2})
    assert (only(result).severity, only(result).raw["damage"]["skipped_steps"]) == ("incident", 3)


def test_a_gradient_that_a_hook_cleans_in_part_at_every_step_stays_a_warning(trace, device):
    weight = nn.Parameter(torch.tensor([0.0, 1.0], device=device))
    weight.register_hook(lambda gradient: gradient.nan_to_num(posinf=0))
    optimizer = torch.optim.SGD([weight], lr=0.01)
    with trace() as result:
        for _ in range(8):
            descend(weight.sqrt().sum(), optimizer)  # origin
    assert (only(result).severity, marks_origin(only(result))) == ("warning", True)
    assert weight[1] < 0.97


def test_a_guard_on_the_loss(trace, device):
    layer = nn.Linear(4, 3).to(device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)

    def run(bad_steps):
        for step in range(16):
            labels = torch.full((2,), -100 if step in bad_steps else 1, device=device)
            loss = F.cross_entropy(layer(torch.randn(2, 4, device=device)), labels)  # origin
            if not torch.isnan(loss):
                descend(loss, optimizer)

    with trace() as result:
        run({3})
    assert gist(only(result)) == ("warning", "nan", "aten::nll_loss_forward", "forward", 3)
    with trace() as result:
        run(range(3, 16))
    first = result.findings[0]
    assert (first.severity, marks_origin(first), first.raw["damage"]["skipped_steps"]) == ("incident", True, 10)


def train_with_own_scaler(device, scale, lowest_scale, steps):
    """As Megatron does it, with no call that names a loss. Returns how many steps were skipped."""
    layer = nn.Linear(8, 8).to(device, torch.float16)
    masters = [p.detach().float().requires_grad_() for p in layer.parameters()]
    optimizer, skipped = torch.optim.SGD(masters, lr=1e-3), 0
    hidden = torch.arange(6, device=device)[:, None].expand(6, 6) < 2
    for _ in range(steps):
        q = layer(torch.randn(6, 8, device=device).half())
        weights = (q @ q.t()).masked_fill(hidden, -torch.inf).softmax(-1).masked_fill(hidden, 0)
        layer.zero_grad()
        (torch.tensor(scale, device=device) * (weights @ q).float().square().mean()).backward()
        for master, p in zip(masters, layer.parameters(), strict=True):
            master.grad = p.grad.float() / scale
        if math.isfinite(float(sum(master.grad.sum() for master in masters))):
            optimizer.step()
        else:
            scale, skipped = max(scale / 2, lowest_scale), skipped + 1
    return skipped


def test_a_hand_written_scaler_may_probe_but_not_for_ever(trace, device):
    with trace() as result:
        assert 10 < train_with_own_scaler(device, 2.0**32, lowest_scale=1, steps=24) < 24
    assert result.findings == ()
    with trace() as result:
        train_with_own_scaler(device, 2.0**32, lowest_scale=2.0**30, steps=80)
    assert (only(result).severity, only(result).kind, only(result).phase) == ("incident", "overflow", "backward")


@pytest.mark.run_only
def test_a_scale_that_bleeds_away_is_a_warning_and_then_an_incident(trace, device):
    layer = nn.Linear(4, 4).to(device)
    optimizer, scaler = torch.optim.SGD(layer.parameters(), lr=0.01), torch.amp.GradScaler(device, init_scale=1)
    with trace() as result:
        for step in range(40):
            optimizer.zero_grad()
            scaler.scale(distance(layer, torch.randn(3, 4, device=device), step % 2)).backward()
            scaler.step(optimizer)
            scaler.update()
    incident, warning = result.findings
    assert (warning.severity, warning.step, marks_origin(warning)) == ("warning", 1, True)
    assert (incident.severity, marks_origin(incident)) == ("incident", True)
    assert incident.raw["damage"]["loss_scale"] == 2.0**-10


def test_a_loop_with_autograd_grad_and_no_optimizer(trace, device):
    weight = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
    with trace() as result:
        for _ in range(8):
            loss = weight.sum().log()  # origin
            (gradient,) = torch.autograd.grad(loss * loss, weight)
            weight = (weight - 3 * gradient).detach().requires_grad_()
            loss.item()
    assert (result.findings[0].severity, result.findings[0].op) == ("incident", "aten::log")


@pytest.mark.parametrize("careful", [False, True])
def test_an_optimizer_that_writes_through_numpy(trace, careful):
    class Fused(torch.optim.Optimizer):
        def step(self):
            for p, view in zip(layer.parameters(), views, strict=True):
                gradient = torch.utils.dlpack.from_dlpack(p.grad).numpy()
                if not careful or math.isfinite(gradient.sum()):
                    view -= 0.01 * gradient

    layer = nn.Linear(4, 4)
    views = [p.detach().numpy() for p in layer.parameters()]
    optimizer = Fused(layer.parameters(), {})
    with trace() as result:
        for step in range(5):
            descend(distance(layer, torch.randn(3, 4), step == 2), optimizer)
    assert gist(only(result)) == ("warning" if careful else "incident", "inf", "aten::div", "backward", 2)
    assert only(result).raw["damage"]["name"] == ("" if careful else "weight")


@pytest.mark.parametrize(
    ("fill", "severities"),
    [
        (lambda table, counts: table.copy_(counts.log()), []),
        (lambda table, counts: table.copy_(counts / counts), ["warning"]),
        (lambda table, counts: table.add_(counts / counts), ["incident"]),
        (lambda table, counts: table.copy_((counts * 0).log()), ["incident"]),
    ],
    ids=["log of zero", "an unused ratio", "a running sum", "all of it"],
)
def test_a_buffer_with_non_finite_entries(trace, device, fill, severities):
    model = nn.Linear(2, 2).to(device)
    model.register_buffer("table", torch.zeros(3, device=device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with trace() as result:
        for _ in range(3):
            loss = model(torch.ones(2, device=device)).sum()
            fill(model.table, torch.tensor([2.0, 0.0, 3.0], device=device))
            descend(loss, optimizer)
    assert not model.table.isfinite().all()
    assert [finding.severity for finding in result.findings] == severities


def test_a_rate_that_is_nan_is_not_called_deliberate(trace, device):
    layer = nn.Linear(2, 2).to(device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    with trace() as result:
        for step in range(3):
            optimizer.param_groups[0]["lr"] = math.nan if step == 2 else 0.01
            descend(layer(torch.ones(2, device=device)).sum(), optimizer)
    assert (only(result).kind, only(result).phase, only(result).step) == ("bad_input", "optimizer", 2)
    assert "NaN as a plain number" in only(result).report()
    assert not {"purpose", "deliberate"} & set(only(result).report().split())


def test_of_one_ops_harmless_infinity_and_harmful_nan_the_nan_is_shown(trace, device):
    weight = torch.ones(3, device=device, requires_grad=True)
    with trace() as result:
        logarithms = torch.tensor([0.0, -2.0, 1.0], device=device).log()
        (logarithms.clamp(min=-100) * weight).sum().backward()
    assert only(result).kind == "nan"
    assert "log(-2) = NaN" in only(result).report()


@pytest.mark.parametrize("verdict_delay", [0, 25])
def test_missing_targets_that_are_masked_too_late(trace, device):
    layer = nn.Linear(2, 2).to(device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    with trace() as result:
        targets = torch.tensor([1.0, math.nan], device=device)
        errors = F.smooth_l1_loss(layer(torch.ones(2, device=device)), targets, reduction="none")  # origin
        descend(errors[~targets.isnan()].sum(), optimizer)
    assert (only(result).kind, only(result).phase, marks_origin(only(result))) == ("nan", "backward", True)
    report = " ".join(only(result).report().split())
    assert ("Mask the NaN before" in report, "lift_fresh" in report) == (True, False)
