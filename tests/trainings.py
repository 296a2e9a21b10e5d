"""Small training runs that leave their course, and others that are noisy by nature. Each takes a device."""

import math

import torch
import torch.nn.functional as F
from support import descend
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def mlp(*widths, device):
    layers = [layer for pair in zip(widths, widths[1:], strict=False) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).to(device)


class Blobs:
    """Points around one centre for each class."""

    def __init__(self, classes, width, device):
        self.centres = torch.randn(classes, width).to(device)

    def __call__(self, count, noise=1.0, classes=None):
        labels = torch.randint(classes or len(self.centres), (count,)).to(self.centres.device)
        return self.centres[labels] + noise * torch.randn(count, self.centres.shape[1]).to(labels.device), labels


class Curve:
    """A smooth function of six inputs, with noise."""

    def __init__(self, device):
        self.inner, self.outer = torch.randn(6, 6).to(device) / 2, torch.randn(6, 2).to(device)

    def __call__(self, count, noise=0.2):
        x = torch.randn(count, 6).to(self.inner.device)
        return x, (x @ self.inner).sin() @ self.outer + noise * torch.randn(count, 2).to(x.device)


class Mixer(nn.Module):
    def __init__(self, width, fused):
        super().__init__()
        self.project, self.fused = nn.Linear(width, 3 * width), fused

    def forward(self, x):
        q, k, v = self.project(x)[:, None].chunk(3, -1)
        if self.fused:
            return F.scaled_dot_product_attention(q, k, v)[:, 0]  # origin
        weights = (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1)  # origin
        return (weights @ v)[:, 0]


class Reverser(nn.Module):
    def __init__(self, fused, width=48):
        super().__init__()
        self.tokens, self.places = nn.Embedding(10, width), nn.Parameter(torch.randn(8, width))
        self.before, self.mixer = nn.LayerNorm(width), Mixer(width, fused)
        self.after, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places
        return self.head(self.after(x + self.mixer(self.before(x))))


def attention_saturates(device, fused=True, peak=0.3):
    model = Reverser(fused).to(device)
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.95))
    for step in range(230):
        optimizer.param_groups[0]["lr"] = min(peak, 5e-3 * 1.06 ** max(0, step - 110))
        tokens = torch.randint(10, (24, 8))
        labels = torch.where(torch.rand(24, 8) < 0.1, 0, tokens.flip(1))
        descend(F.cross_entropy(model(tokens.to(device)).flatten(0, 1), labels.flatten().to(device)), optimizer)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.out = nn.Sequential(nn.Linear(12, 384), nn.Tanh()), nn.Linear(384, 8)

    def forward(self, x):
        return self.out(self.body(x))  # origin


def logits_drift(device, push=0.05):
    """A stray term rewards high logits. Softmax ignores that, until bf16 can no longer tell them apart."""
    model, data = Tagger().to(device), Blobs(8, 12, device)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-2)
    for step in range(280):
        x, labels = data(128)
        with torch.autocast(device, torch.bfloat16):
            logits = model(x).float()
        stray = logits.mean() - logits.mean().detach()
        descend(F.cross_entropy(logits, labels, label_smoothing=0.05) - push * (step > 50) * stray, optimizer)


def rate_jumps(device, factor=30, dtype=None, steps=190):
    model, data = mlp(6, 48, 48, 2, device=device), Curve(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(steps):
        if step == 150:
            optimizer.param_groups[0]["lr"] *= factor
        x, y = data(64)
        with torch.autocast(device, dtype, enabled=dtype is not None):
            prediction = model(x)
        optimizer.zero_grad()
        F.mse_loss(prediction.float(), y).backward()
        optimizer.step()  # origin


def optimizer_goes_wrong(device, spoil):
    model, data = mlp(6, 48, 48, 2, device=device), Curve(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for step in range(260):
        if step == 180:
            spoil(optimizer)
        x, y = data(64)
        descend(F.mse_loss(model(x), y), optimizer)


def last_batch_in_wrong_units(device):
    model, data = mlp(6, 32, 2, device=device), Curve(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for unit in [1] * 120 + [100]:
        x, y = data(64)
        descend(F.mse_loss(model(x), y * unit), optimizer)


def target_in_wrong_units(device, factor=100, accumulate=1, compile=lambda model: model):
    """Sample 2222 is row 14 of batch 138."""
    x, y = Curve("cpu")(2720)
    y[2222] = factor * y[2222].sign()
    model = mlp(6, 32, 2, device=device)
    optimizer, forward = torch.optim.AdamW(model.parameters(), lr=1e-2), compile(model)
    for index, (inputs, targets) in enumerate(DataLoader(TensorDataset(x, y), batch_size=16)):
        with torch.autocast(device, torch.bfloat16):
            prediction = forward(inputs.to(device))
        ((prediction.float() - targets.to(device)) ** 2).mean().backward()
        if index % accumulate == accumulate - 1:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def labels_shifted_in_one_batch(device, first=7680, count=64):
    """Batch 120 is samples 7680 to 7743."""
    x, labels = Blobs(10, 16, "cpu")(64 * 150)
    labels[first : first + count] = (labels[first : first + count] + 1) % 10
    model = mlp(16, 32, 10, device=device)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for inputs, targets in DataLoader(TensorDataset(x, labels), batch_size=64):
        descend(F.cross_entropy(model(inputs.to(device)), targets.to(device), label_smoothing=0.1), optimizer)


def warm_up_explodes(device):
    model, data = nn.Linear(6, 2).to(device), Curve(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    for step in range(400):
        optimizer.param_groups[0]["lr"] = 0.02 * (step + 1)
        x, y = data(256)
        descend(F.mse_loss(model(x), y), optimizer)


def one_sample_at_a_time(device, loss=F.cross_entropy, noise=1.0):
    model, data = mlp(10, 24, 3, device=device), Blobs(3, 10, device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(350):
        x, label = data(1, noise)
        descend(loss(model(x), label), optimizer)


def one_sample_with_a_margin(device):
    one_sample_at_a_time(device, F.multi_margin_loss)


def one_sample_of_a_curve(device):
    model, data = mlp(6, 32, 2, device=device), Curve(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    for _ in range(350):
        x, y = data(1)
        descend(F.mse_loss(model(x), y), optimizer)


def adversaries(device, signed=False):
    maker, critic, data = mlp(4, 32, 6, device=device), mlp(6, 32, 32, 1, device=device), Blobs(5, 6, device)
    optimizers = [torch.optim.Adam(net.parameters(), lr=3e-3, betas=(0.5, 0.99)) for net in (maker, critic)]
    cost = (lambda score: score.mean()) if signed else (lambda score: F.softplus(score).mean())
    for _ in range(250):
        fake = maker(torch.randn(48, 4).to(device))
        descend(cost(-critic(data(48, 0.2)[0])) + cost(critic(fake.detach())), optimizers[1])
        for weight in critic.parameters() if signed else ():
            weight.data.clamp_(-0.2, 0.2)
        descend(cost(-critic(fake)), optimizers[0])


def wasserstein_adversaries(device):
    adversaries(device, signed=True)


def curriculum(device, gradual=False):
    model, data = mlp(16, 48, 16, device=device), Blobs(16, 16, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    for step in range(320):
        noise, classes = (0.5 + step / 200, 16) if gradual else (0.8, 4 * (1 + step // 80))
        x, labels = data(64, noise, classes)
        descend(F.cross_entropy(model(x), labels), optimizer)


def gradual_curriculum(device):
    curriculum(device, gradual=True)


def targets_grow_in_stages(device):
    model, data = mlp(6, 48, 2, device=device), Curve(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-2)
    for step in range(350):
        x, y = data(64)
        descend(F.mse_loss(model(x), y * (1 + step // 70)), optimizer)


def denoising(device):
    model, data = mlp(7, 48, 48, 6, device=device), Blobs(3, 6, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=4e-3)
    for _ in range(350):
        angle, noise = torch.rand(()) * math.pi / 2, torch.randn(32, 6).to(device)
        noisy = angle.cos() * data(32, 0.3)[0] + angle.sin() * noise
        descend(F.mse_loss(model(F.pad(noisy, (0, 1), value=angle.item())), noise), optimizer)


def policy_gradient(device, baseline=True):
    model, data = mlp(8, 32, 5, device=device), Blobs(5, 8, device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for step in range(350):
        state, best = data(16)
        log_odds = model(state).log_softmax(-1)
        action = log_odds.exp().multinomial(1)
        reward = (action[:, 0] == best) * (1 + step / 30) + torch.randn(16).to(device)
        advantage = reward - reward.mean() if baseline else reward
        descend(-(log_odds.gather(1, action)[:, 0] * advantage).mean(), optimizer)


def policy_gradient_with_no_baseline(device):
    policy_gradient(device, baseline=False)


def likelihood_through_zero(device):
    model, data = mlp(6, 48, 4, device=device), Curve(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(350):
        x, y = data(64, noise=0.05)
        mean, log_scale = model(x).chunk(2, -1)
        descend((log_scale + ((y / 3 - mean) / log_scale.exp()) ** 2 / 2).mean(), optimizer)


def warm_restarts(device):
    model, data = mlp(6, 48, 48, 2, device=device), Curve(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=4e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 90)
    for _ in range(320):
        x, y = data(128, noise=0.02)
        descend(F.mse_loss(model(x), y), optimizer)
        schedule.step()


def one_model_after_another(device):
    data = Curve(device)
    for rate in (1e-3, 5e-3, 3e-2):
        model = mlp(6, 48, 2, device=device)
        optimizer = torch.optim.Adam(model.parameters(), lr=rate)
        for _ in range(110):
            x, y = data(64)
            descend(F.mse_loss(model(x), y), optimizer)
        del model, optimizer


def epochs_that_end_on_one_sample(device):
    dataset = TensorDataset(*Blobs(4, 8, "cpu")(64 * 110 + 1, noise=1.5))
    model = mlp(8, 32, 4, device=device)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for _ in range(3):
        for x, labels in DataLoader(dataset, batch_size=64, shuffle=True):
            descend(F.cross_entropy(model(x.to(device)), labels.to(device)), optimizer)


def one_batch_learnt_by_heart(device):
    model, (x, y) = mlp(6, 48, 48, 2, device=device), Curve(device)(8)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2, betas=(0.9, 0.95))
    for _ in range(350):
        descend(F.mse_loss(model(x), y), optimizer)


def own_growing_loss_scale(device):
    model, data = mlp(6, 48, 2, device=device), Curve(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step in range(300):
        scale, (x, y) = 2.0 ** (step // 25), data(64)
        optimizer.zero_grad()
        (F.mse_loss(model(x), y) * scale).backward()
        for weight in model.parameters():
            weight.grad /= scale
        optimizer.step()


NOISY = [
    one_sample_at_a_time,
    one_sample_with_a_margin,
    one_sample_of_a_curve,
    adversaries,
    wasserstein_adversaries,
    curriculum,
    gradual_curriculum,
    targets_grow_in_stages,
    denoising,
    policy_gradient,
    policy_gradient_with_no_baseline,
    likelihood_through_zero,
    warm_restarts,
    one_model_after_another,
    epochs_that_end_on_one_sample,
    one_batch_learnt_by_heart,
    own_growing_loss_scale,
]
