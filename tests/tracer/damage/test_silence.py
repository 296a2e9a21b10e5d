"""Healthy code with non-finite values in it draws no finding."""

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from support import descend
from torch import nn

INF = float("inf")


def scaled_steps(device, parameters, loss_of, steps, scale):
    """Returns how many steps were skipped."""
    optimizer, scaler = torch.optim.SGD(parameters, lr=1e-3), torch.amp.GradScaler(device, init_scale=scale)
    for _ in range(steps):
        with torch.autocast(device, torch.float16):
            loss = loss_of()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return round(torch.tensor(scale / scaler.get_scale()).log2().item())


def test_scaler_warm_up_beside_rows_of_nan_that_are_masked_away(trace, device):
    layer = nn.Linear(8, 8).to(device)
    x = torch.randn(6, 8, device=device)
    hidden = torch.arange(6, device=device)[:, None].expand(6, 6) < 2

    def loss_of():
        q = layer(x)
        weights = (q @ q.t()).masked_fill(hidden, -INF).softmax(-1).masked_fill(hidden, 0)
        return (weights @ q).float().square().mean()

    with trace() as result:
        skipped = scaled_steps(device, layer.parameters(), loss_of, steps=16, scale=2.0**28)
    assert 5 < skipped < 16
    assert result.findings == ()


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_scaler_warm_up_through_fused_attention_with_a_mask(trace, device, dropout):
    layer = nn.Linear(16, 16).to(device)
    x = torch.randn(2, 2, 7, 16, device=device)
    mask = torch.full((7, 7), -INF, device=device).triu(1)

    def loss_of():
        q = layer(x)
        return F.scaled_dot_product_attention(q, q, q, mask, dropout).float().square().mean()

    with trace() as result:
        skipped = scaled_steps(device, layer.parameters(), loss_of, steps=16, scale=2.0**28)
    assert 5 < skipped < 16
    assert result.findings == ()


def test_a_half_precision_loss_that_overflows_as_it_is_scaled(trace, device):
    weight = torch.ones(1, device=device, requires_grad=True)
    with trace() as result:
        skipped = scaled_steps(device, [weight], lambda: weight.half() * 30, steps=10, scale=2.0**16)
    assert 3 < skipped < 10
    assert result.findings == ()


def test_an_overflow_that_where_discards(trace, device):
    x = torch.tensor([1.0, 50.0], device=device).half()
    with trace() as result:
        softplus = torch.where(x > 10, x, x.exp().log1p())
    assert softplus.isfinite().all()
    assert result.findings == ()


def test_two_lowest_values_added_up_to_a_mask(trace, device):
    lowest = torch.tensor([0, torch.finfo(torch.float16).min], device=device).half()
    with trace() as result:
        weights = (lowest + lowest).softmax(0)
    assert weights.tolist() == [1, 0]
    assert result.findings == ()


def test_observers_that_start_at_infinity(trace, device):
    observer = torch.ao.quantization.MinMaxObserver().to(device)
    with trace() as result:
        observer(torch.randn(8, device=device))
        observer.reset_min_max_vals()
    assert result.findings == ()


def test_ctc_loss_whose_lattice_holds_minus_infinity(trace, device):
    layer = nn.Linear(4, 5).to(device)
    optimizer = torch.optim.Adam(layer.parameters())
    targets = torch.tensor([[1, 2, 2], [3, 4, 0]], device=device)
    with trace() as result:
        for _ in range(3):
            scores = layer(torch.randn(9, 2, 4, device=device)).log_softmax(-1)
            descend(F.ctc_loss(scores, targets, (9, 7), (3, 2)), optimizer)
    assert result.findings == ()


def test_sampling_from_a_language_model(trace, device):
    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).to(device, torch.float16).eval()
    prompt = torch.tensor([[0, 0, 5], [3, 4, 5]], device=device)
    with trace() as result:
        model.generate(prompt, attention_mask=prompt > 0, do_sample=True, top_k=5, top_p=0.9, max_new_tokens=5)
        model.generate(prompt, attention_mask=prompt > 0, num_beams=2, max_new_tokens=4, min_new_tokens=3)
    assert result.run.coverage.ops > 1000
    assert result.findings == ()


def test_a_vision_transformer_in_bf16(trace, device):
    model = torchvision.models.VisionTransformer(16, 4, 2, 2, 16, 32, dropout=0.1, num_classes=3).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    with trace() as result:
        for _ in range(3):
            with torch.autocast(device, torch.bfloat16):
                logits = model(torch.randn(2, 3, 16, 16, device=device))
            descend(F.cross_entropy(logits.float(), torch.tensor([0, 2], device=device)), optimizer)
    assert result.findings == ()


def test_the_scratch_of_ctc_loss_is_not_even_a_first_non_finite_value(trace, device):
    scores = torch.randn(20, 2, 5, device=device, requires_grad=True)
    with trace(stop_at="first") as result:
        F.ctc_loss(scores.log_softmax(2), torch.tensor([[1, 2, 3], [1, 2, 0]], device=device), [20, 12], [3, 2])
    assert result.findings == ()


def test_the_unwritten_total_weight_of_a_loss_per_pixel_is_no_first_non_finite_value(trace, device):
    scores, labels = torch.randn(1, 3, 2, 2, device=device), torch.zeros(1, 2, 2, dtype=torch.long, device=device)
    # It fills new memory with NaN.
    torch.use_deterministic_algorithms(True)
    try:
        with trace(stop_at="first") as result:
            F.cross_entropy(scores, labels, reduction="none")
    finally:
        torch.use_deterministic_algorithms(False)
    assert result.findings == ()
