"""Each measure of the history, against the same number worked out in plain PyTorch."""

import math

import nanhound
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import trainings
from support import command, descend, same_bits
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

pytestmark = pytest.mark.also_watched


def series(result, measure, module=""):
    (found,) = (s for s in result.run.raw["history"] if (s["measure"], s["module"]) == (measure, module))
    return dict(zip(found["steps"], found["values"], strict=True))


def norm(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors]).norm().item()


@pytest.mark.parametrize("how", ["plain", "clipped", "scaled", "scaled and fused"])
def test_each_step_has_its_signed_loss_unclipped_gradient_norm_and_rate(trace, device, how):
    model = nn.Linear(4, 3).to(device)
    optimizer = torch.optim.Adam(model.parameters(), fused="fused" in how or None)
    scaler = torch.amp.GradScaler(device, enabled="scaled" in how)
    losses, norms = {}, {}
    with trace(history_every=100) as result:
        for step in range(6):
            optimizer.param_groups[0]["lr"] = (step + 1) / 100
            loss = model(torch.randn(5, 4).to(device)).sum() + 20 * (-1) ** step
            losses[step] = loss.item()
            norms[step] = norm(torch.autograd.grad(loss, list(model.parameters()), retain_graph=True))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            if how == "clipped":
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
    assert series(result, "loss") == losses
    assert series(result, "gradient_norm") == pytest.approx(norms, rel=1e-5)
    assert series(result, "learning_rate") == pytest.approx({step: (step + 1) / 100 for step in range(6)})


@pytest.mark.parametrize(
    "rates, recorded",
    [((0.25, 0.5), 0.5), ((np.float64(0.5), 0.25), 0.5), ((0.25, 1), 1), ((torch.tensor(0.5),) * 2, 0.5)],
)
def test_the_rate_is_the_groups_highest_of_any_type(trace, rates, recorded):
    model = nn.Linear(4, 3)
    groups = [{"params": [weight], "lr": rate} for weight, rate in zip(model.parameters(), rates, strict=True)]
    optimizer = torch.optim.SGD(groups)
    with trace(history_every=100) as result:
        for _ in range(3):
            descend(model(torch.ones(4)).sum(), optimizer)
    assert series(result, "learning_rate") == dict.fromkeys(range(3), recorded)


@pytest.mark.parametrize("fused", [True, False])
def test_a_sampled_step_has_each_modules_measures(trace, device, fused):
    model = trainings.Reverser(fused, width=16).to(device)
    model.mixer.project.weight.data *= 20
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    tokens = torch.randint(10, (4, 8)).to(device)
    with trace(history_every=100) as result:
        descend(F.cross_entropy(model(tokens.flip(0)).flatten(0, 1), tokens.flatten()), optimizer)
        with torch.no_grad():
            x = model.tokens(tokens) + model.places
            q, k, _ = model.mixer.project(model.before(x)).chunk(3, -1)
            model(torch.arange(8).to(device)[None])
        before = [weight.detach().clone() for weight in model.head.parameters()]
        logits = model(tokens)
        descend(F.cross_entropy(logits.flatten(0, 1), tokens.flatten()), optimizer)

    def sampled(measure, module):
        return series(result, measure, module)[1]

    weights = list(model.head.parameters())
    moments = [optimizer.state[weight]["exp_avg_sq"] / (1 - 0.999**2) for weight in weights]
    largest = (q @ k.mT / 4).max().item()
    assert largest - 1e-2 <= sampled("attention_logit", "mixer") <= largest + (math.log(8) if fused else 1e-2)
    wanted = {
        ("activation", "head"): logits.abs().max().item(),
        ("logit_drift", "head"): logits.logsumexp(-1).mean().item(),
        ("denominator", "before"): (x.var(-1, correction=0) + 1e-5).sqrt().min().item(),
        ("gradient", "head"): norm(weight.grad for weight in weights),
        ("update", "head"): norm(new - old for new, old in zip(weights, before, strict=True)) / norm(before),
        ("moment_ratio", "head"): max((w.grad**2 / v).mean().item() for w, v in zip(weights, moments, strict=True)),
    }
    assert {key: sampled(*key) for key in wanted} == pytest.approx(wanted, rel=1e-4)


def test_samples_are_denser_while_something_moves(trace, device):
    with trace(history_every=100) as result:
        trainings.rate_jumps(device)
    steps = list(series(result, "activation", "0"))
    assert [step for step in steps if 64 <= step < 150] == [100]
    assert len([step for step in steps if 150 <= step < 165]) >= 3


def test_measuring_and_saving_a_step_change_no_result(trace):
    def train():
        torch.manual_seed(0)
        models = []
        trainings.target_in_wrong_units("cpu", 100, 1, lambda model: models.append(model) or model)
        return [*models[0].parameters(), torch.get_rng_state()]

    with trace(history_every=7) as result:
        followed = train()
    assert result.findings[0].raw["slice"]["ops"] > 0
    assert all(same_bits(a, b) for a, b in zip(followed, train(), strict=True))


def test_with_sampling_off_there_is_no_history(trace, device, tmp_path):
    with trace(history_every=0) as result:
        trainings.rate_jumps(device)
    assert (result.findings, result.run.raw["history"]) == ((), [])
    with pytest.raises(nanhound.TraceError, match="no history"):
        nanhound.write_tensorboard(result.run, tmp_path / "logs")


@pytest.mark.run_only
def test_tensorboard_reads_the_history(trace, tmp_path):
    torch.manual_seed(0)
    with trace(history_every=100) as result:
        trainings.rate_jumps("cpu")
    assert command("export", "--tensorboard", tmp_path / "logs", result.path).returncode == 0
    events = EventAccumulator(str(tmp_path / "logs")).Reload()
    assert {event.step: event.value for event in events.Scalars("nanhound/loss")} == series(result, "loss")
    assert "nanhound/update/2" in events.Tags()["scalars"]
    (text,) = events.Tensors("nanhound/findings/text_summary")
    assert b"left its course" in text.tensor_proto.string_val[0]


def test_a_sampled_step_of_very_many_calls_still_has_its_loss(trace, device):
    layer = nn.Linear(2, 2).to(device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.0)
    x = torch.ones(2, device=device)
    with trace(history_every=100) as result:
        descend(layer(x).sum(), optimizer)
        descend([layer(x) for _ in range(9000)][-1].sum(), optimizer)
    assert list(series(result, "loss")) == [0, 1]


@pytest.mark.parametrize("has_dense", [True, False])
def test_sparse_gradients_count_towards_the_norm_only_if_there_are_no_others(trace, device, has_dense):
    table, head = nn.EmbeddingBag(100, 4, sparse=True).to(device), nn.Linear(4, 3).to(device)
    optimizer = torch.optim.SGD([table.weight, *(head.parameters() if has_dense else ())], lr=0.1)
    norms = {}
    with trace(history_every=100) as result:
        for step in range(7):
            nn.ModuleList([table, head]).zero_grad()
            head(table(torch.arange(6, device=device).view(3, 2))).square().sum().backward()
            with torch.no_grad():
                dense = [head.weight.grad.clone(), head.bias.grad.clone()]
                norms[step] = dense if has_dense else [table.weight.grad.to_dense()]
            optimizer.step()
    assert series(result, "gradient_norm") == pytest.approx({k: norm(v) for k, v in norms.items()}, rel=1e-5)
