"""Which samples a spike is put down to, in the ways that loops handle a batch."""

import pytest
import torch
import torch.nn.functional as F
import trainings
from support import only
from torch.utils.data import DataLoader, TensorDataset, default_collate

pytestmark = pytest.mark.also_watched


def train(device, losses_of, collate_fn=None):
    """Sample 2222 is row 14 of batch 138. `losses_of(model, inputs, targets)` gives each loss of a step."""
    x, y = (tensor.view(2720, 16, -1) for tensor in trainings.Curve("cpu")(2720 * 16))
    y[2222, 3] = 1000
    model = trainings.mlp(6, 32, 2, device=device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for inputs, targets in DataLoader(TensorDataset(x, y), batch_size=16, collate_fn=collate_fn):
        for loss in losses_of(model, inputs.to(device), targets.to(device)):
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


@pytest.fixture
def blamed(trace, device):
    def step_and_samples(losses_of):
        with trace(history_every=None) as result:
            train(device, losses_of)
        return only(result).step, only(result).raw["samples"]

    return step_and_samples


def scaled(model, x, y):
    yield F.mse_loss(model((x - 0.1) / 1.5), 0.5 * y)


def sliced_and_cast(model, x, y):
    yield F.mse_loss(model(x[:, 1:].double().float()), y[:, 1:].contiguous())


def augmented_with_a_loss_by_hand(model, x, y):
    yield (model(x.flip(1)).flip(1) - y).square().mean()


def with_no_module(model, x, y):
    first, _, last = model
    yield (F.linear(F.linear(x, first.weight, first.bias).relu(), last.weight, last.bias) - y.roll(0)).square().mean()


def time_first_only_in_the_model(model, x, y):
    yield F.mse_loss(model(x.transpose(0, 1)).transpose(0, 1), y)


def flattened(model, x, y):
    yield F.mse_loss(model(x).flatten(0, 1), y.flatten(0, 1))


def flattened_before_the_last_layer(model, x, y):
    errors = model[2](model[:2](x)[:, 1:].reshape(-1, 32)) - y[:, 1:].reshape(-1, 2)
    yield errors.square().sum(1).mean()


def with_metrics_after_the_backward_pass(model, x, y):
    prediction = model(x)
    yield F.mse_loss(prediction, y)
    F.l1_loss(prediction, y)
    F.l1_loss(model(x), y)


@pytest.mark.parametrize(
    "losses_of",
    [
        scaled,
        sliced_and_cast,
        augmented_with_a_loss_by_hand,
        with_no_module,
        time_first_only_in_the_model,
        flattened,
        flattened_before_the_last_layer,
        with_metrics_after_the_backward_pass,
    ],
)
def test_the_sample_is_named_however_the_loop_uses_the_batch(blamed, losses_of):
    assert blamed(losses_of) == (138, [2222])


def test_a_spike_is_told_though_the_loss_bounds_its_gradient(blamed):
    assert blamed(lambda model, x, y: [F.l1_loss(model(x), y)]) == (138, [2222])


def test_all_of_the_batch_is_given_too_if_its_collate_may_have_reordered_it(trace, device):
    with trace(history_every=None) as result:
        train(device, scaled, lambda samples: default_collate(samples[::-1]))
    assert (only(result).raw["rows"], only(result).raw["batch_samples"]) == ([1], list(range(2208, 2224)))


def in_chunks(model, x, y):
    for inputs, targets in zip(x.chunk(4), y.chunk(4), strict=True):
        yield F.mse_loss(model(inputs).flatten(0, 1), targets.flatten(0, 1))


def time_first(model, x, y):
    yield F.mse_loss(model(x.transpose(0, 1)), y.transpose(0, 1))


def time_first_and_scaled(model, x, y):
    yield from time_first(model, x / 2, y)


def time_first_and_copied(model, x, y):
    yield F.mse_loss(model(x).transpose(0, 1).flatten(0, 1), y.transpose(0, 1).flatten(0, 1))


def two_views_joined(model, x, y):
    yield F.mse_loss(torch.cat([model(x), model(x + 0.01)]), torch.cat([y, y]))


def picked_by_a_mask(model, x, y):
    keep = torch.arange(16) < torch.tensor([1] * 8 + [15] * 8)[:, None]
    yield F.mse_loss(model(x)[keep], y[keep])


def reversed_and_scaled(model, x, y):
    yield F.mse_loss(model(x.flip(0) / 2), y.flip(0))


@pytest.mark.parametrize(
    ("losses_of", "knows_batch"),
    [
        (in_chunks, True),
        (time_first, True),
        (time_first_and_scaled, True),
        (time_first_and_copied, True),
        (two_views_joined, True),
        (picked_by_a_mask, True),
        (reversed_and_scaled, False),
    ],
)
def test_no_one_sample_is_named_if_the_rows_of_the_loss_are_not_the_samples(blamed, losses_of, knows_batch):
    assert blamed(losses_of) == (138, list(range(2208, 2224)) if knows_batch else [])


def test_no_sample_is_named_if_a_loss_is_of_two_batches(blamed, device):
    others = iter(DataLoader(torch.randn(2720, 6), batch_size=16, shuffle=True))

    def with_unlabelled_data(model, x, y):
        penalty = model(next(others).to(device)).square().mean()
        yield F.mse_loss(model(x), y) + 0.01 * penalty

    assert blamed(with_unlabelled_data) == (138, [])


def test_a_batch_that_is_fetched_and_scaled_ahead_is_not_blamed(blamed):
    waiting = []

    def one_step_late(model, x, y):
        waiting.append((x / 2, y / 2))
        inputs, targets = waiting.pop(0) if len(waiting) > 1 else waiting[0]
        yield (targets - model(inputs)).square().mean()

    assert blamed(one_step_late) == (139, [2222])
