"""What `replay` advises is put into the program, which must then run as it should."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from support import ask, only, traced
from torch import nn


def train(loss_of, device, edit):
    """`loss_of` meets its bad batch at step 2. Returns the losses."""
    torch.manual_seed(0)
    model = nn.Linear(4, 4).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    losses = []
    for step in range(5):
        loss = loss_of(model(torch.randn(6, 4).to(device)), step == 2, edit)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def first_row(out, bad, value, others=0.0):
    """A column that holds `value` in the first row of a bad batch."""
    return torch.tensor([value if bad else others] + [others] * 5, device=out.device)[:, None]


def padded_ratio(out, bad, edit):
    keep = first_row(out, bad, False, True)
    ratio = edit(torch.exp, out - out.detach() + first_row(out, bad, 200.0), mask=keep)
    return (ratio.clamp(0.8, 1.2) * keep).mean()


def negative_degree(out, bad, edit):
    degree = first_row(out, bad, -0.6, 2.0)
    return F.cross_entropy(out * edit(torch.rsqrt, degree), torch.arange(6, device=out.device) % 4)


def root_at_zero(out, bad, edit):
    return edit(torch.sqrt, (out - out.detach() + first_row(out, bad, 0.0, 2.0)).square().sum(1)).mean()


def angle_past_one(out, bad, edit):
    return edit(torch.acos, out - out.detach() + first_row(out, bad, 1.0001, 0.5)).mean()


def softmax_by_hand(out, bad, edit):
    weights = edit(torch.exp, out + first_row(out, bad, 100.0))
    return (weights / weights.sum(-1, keepdim=True))[:, 0].mean()


def log_behind_where(out, bad, edit):
    keep = first_row(out, bad, False, True)
    return torch.where(keep, edit(torch.log, (out - first_row(out, bad, 200.0)).sigmoid(), mask=keep), 0).mean()


def advised(remedy):
    """The call `op(x)`, rewritten with the code that the remedy quotes."""
    code = re.findall(r"`([^`]+)`", remedy["text"])

    def edit(op, x, mask=None):
        names = {"x": x, "mask": mask}
        if len(code) == 1:
            return op(eval(code[0], names))
        exec(code[0], names)
        names["result"] = op(eval(code[1], names))
        return eval(code[2], names)

    return edit


@pytest.mark.parametrize(
    ("loss_of", "kinds"),
    [
        (padded_ratio, {"mask", "clamp"}),
        (negative_degree, {"mask"}),
        (root_at_zero, {"clamp", "epsilon"}),
        (angle_past_one, {"clamp"}),
        (softmax_by_hand, {"shift"}),
        (log_behind_where, {"mask", "clamp", "epsilon"}),
    ],
)
def test_every_remedy_cures_the_program(tmp_path, device, loss_of, kinds):
    with traced(tmp_path):
        train(loss_of, device, lambda op, x, mask=None: op(x))
    remedies = [remedy for remedy in ask("replay", tmp_path)["remedies"] if remedy["kind"] != "precision"]
    assert {remedy["kind"] for remedy in remedies} >= kinds
    healthy = train(lambda out, _, edit: loss_of(out, False, edit), device, lambda op, x, mask=None: op(x))
    for remedy in remedies:
        assert remedy["tested"] and remedy["text"].startswith("At test_remedies.py:")
        assert train(loss_of, device, advised(remedy)) == pytest.approx(healthy, rel=0.3), remedy["text"]


def test_a_token_that_was_never_trained_gets_a_row(tmp_path, device):
    def last_loss(edit):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(8, 8), *(nn.Linear(8, 8, bias=False) for _ in range(18))).to(device)
        model[0].weight.data[5] = 0
        exec(edit, {"weight": model[0].weight})
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
        for _ in range(2):
            tokens = torch.arange(8, device=device)
            x = model[0](tokens)
            for layer in model[1:]:
                x = x + layer(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
            loss = F.cross_entropy(x, tokens)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return loss.item()

    with traced(tmp_path):
        last_loss("")
    remedy = ask("replay", tmp_path)["remedies"][0]
    assert remedy["kind"] == "initialise" and "row 5" in remedy["text"]
    assert last_loss(re.search(r"`(.+)`", remedy["text"])[1]) < 10


def test_a_stale_fp8_scale_is_an_overflow_that_fp32_or_a_larger_scale_cures(tmp_path, device):
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8 product")
    torch.manual_seed(0)
    weight = torch.randn(32, 32).to(device, torch.float8_e4m3fn).t()
    one = torch.tensor(1.0, device=device)
    x = torch.randn(16, 32).to(device, torch.bfloat16)
    x[3, 5] = 6400

    class Linear(nn.Module):
        def forward(self, x, scale):
            # e5m2 has an infinity. Not every version of torch makes NaN of what e4m3fn cannot hold.
            x8 = (x / scale).to(torch.float8_e5m2)
            out = torch._scaled_mm(x8, weight, scale, one, out_dtype=torch.bfloat16)
            return out - out.mean(-1, keepdim=True)

    stale = one / 64
    with traced(tmp_path / "out") as result:
        Linear()(x, stale)
    assert only(result).op == "aten::_to_copy"
    replay = ask("replay", tmp_path / "out")
    assert (replay["reproduced"], replay["verdict"], replay["fp32_cures"]) == (True, "overflow", True)
    assert "float8_e5m2 ends at 57344" in replay["reason"]
    assert [remedy["kind"] for remedy in replay["remedies"]] == ["scale"]
    factor = float(re.search(r"divisor (\d+) times larger", replay["remedies"][0]["text"])[1])
    assert math.isfinite(Linear()(x, stale * factor).float().sum())
    assert not math.isfinite(Linear()(x, stale * factor / 2).float().sum())
    sites = ask("bisect", tmp_path / "out")["fp32_sites"]
    assert [site["op"] for site in sites] == ["aten::_to_copy", "aten::_scaled_mm"]
