"""Healthy code with non-finite values in it draws no finding.

A tracer that saw nothing would be silent too, so each test also shows that the tracer meets the value.
"""

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from support import descend, only
from torch import nn

INF = float("inf")


@pytest.fixture
def assert_silent(trace):
    """Runs a program as usual, and again to report every non-finite value. `meets` must be among their origins."""

    def check(program, meets):
        torch.manual_seed(0)
        with trace() as usual:
            program()
        assert usual.findings == ()
        torch.manual_seed(0)
        with trace(stop_at="first", keep_going=True, tensors=False) as strict:
            program()
        origins = {(finding.op.removeprefix("aten::"), finding.phase) for finding in strict.findings}
        assert set(meets) <= origins, sorted(origins)
        assert usual.run.coverage.ops > 0
        assert usual.run.raw["coverage"]["scanned_bytes"] > 0

    return check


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


def test_scaler_warm_up_beside_rows_of_nan_that_are_masked_away(assert_silent, device):
    layer = nn.Linear(8, 8).to(device)
    x = torch.randn(6, 8, device=device)
    hidden = torch.arange(6, device=device)[:, None].expand(6, 6) < 2

    def loss_of():
        q = layer(x)
        weights = (q @ q.t()).masked_fill(hidden, -INF).softmax(-1).masked_fill(hidden, 0)
        return (weights @ q).float().square().mean()

    def program():
        assert 5 < scaled_steps(device, layer.parameters(), loss_of, steps=16, scale=2.0**28) < 16

    assert_silent(program, meets=[("_softmax", "forward"), ("_to_copy", "backward")])


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_scaler_warm_up_through_fused_attention_with_a_mask(assert_silent, device, dropout):
    layer = nn.Linear(16, 16).to(device)
    x = torch.randn(2, 2, 7, 16, device=device)

    def loss_of():
        q, mask = layer(x), torch.full((7, 7), -INF, device=device).triu(1)
        return F.scaled_dot_product_attention(q, q, q, mask, dropout).float().square().mean()

    def program():
        assert 5 < scaled_steps(device, layer.parameters(), loss_of, steps=16, scale=2.0**28) < 16

    assert_silent(program, meets=[("full", "forward"), ("_to_copy", "backward")])


def test_a_half_precision_loss_that_overflows_as_it_is_scaled(assert_silent, device):
    weight = torch.ones(1, device=device, requires_grad=True)

    def program():
        assert 3 < scaled_steps(device, [weight], lambda: weight.half() * 30, steps=10, scale=2.0**16) < 10

    assert_silent(program, meets=[("mul", "forward")])


def test_an_overflow_that_where_discards(assert_silent, device):
    x = torch.tensor([1.0, 50.0], device=device).half()

    def program():
        assert torch.where(x > 10, x, x.exp().log1p()).tolist() == pytest.approx([1.313, 50], abs=0.01)

    assert_silent(program, meets=[("exp", "forward")])


def test_two_lowest_values_added_up_to_a_mask(assert_silent, device):
    lowest = torch.tensor([0, torch.finfo(torch.float16).min], device=device).half()

    def program():
        assert (lowest + lowest).softmax(0).tolist() == [1, 0]

    assert_silent(program, meets=[("add", "forward")])


def test_observers_that_start_at_infinity(assert_silent, device):
    observer = torch.ao.quantization.MinMaxObserver().to(device)

    def program():
        observer(torch.randn(8, device=device))
        observer.reset_min_max_vals()

    assert_silent(program, meets=[("lift_fresh", "forward")])


def test_sampling_from_a_language_model(assert_silent, device):
    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).to(device, torch.float16).eval()
    prompt = torch.tensor([[0, 0, 5], [3, 4, 5]], device=device)

    def program():
        model.generate(prompt, attention_mask=prompt > 0, do_sample=True, top_k=5, top_p=0.9, max_new_tokens=5)
        model.generate(prompt, attention_mask=prompt > 0, num_beams=2, max_new_tokens=4, min_new_tokens=3)

    assert_silent(program, meets=[("masked_fill", "forward")])


def test_a_vision_transformer_in_bf16_with_a_forbidden_class(assert_silent, device):
    model = torchvision.models.VisionTransformer(16, 4, 2, 2, 16, 32, dropout=0.1, num_classes=3).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    allowed = torch.tensor([1.0, 0.0, 1.0], device=device)

    def program():
        for _ in range(3):
            with torch.autocast(device, torch.bfloat16):
                logits = model(torch.randn(2, 3, 16, 16, device=device))
            descend(F.cross_entropy(logits + allowed.log(), torch.tensor([0, 2], device=device)), optimizer)

    assert_silent(program, meets=[("log", "forward")])


def test_the_scratch_of_ctc_loss_is_not_even_a_first_non_finite_value(trace, device):
    layer = nn.Linear(4, 5).to(device)
    optimizer = torch.optim.Adam(layer.parameters())
    targets = torch.tensor([[1, 2, 2], [3, 4, 0]], device=device)

    def loss_of(lengths):
        scores = layer(torch.randn(9, 2, 4, device=device)).log_softmax(-1)
        return F.ctc_loss(scores, targets, lengths, (3, 2), reduction="none")

    for stop_at in ("damage", "first"):
        with trace(stop_at=stop_at) as result:
            for _ in range(3):
                loss = loss_of((9, 7))
                lattice = loss.grad_fn._saved_result1
                descend(loss.sum(), optimizer)
        assert lattice.isneginf().any()
        assert result.findings == ()
    # The same op's first result is checked: a target that is longer than its input has no alignment.
    with trace(stop_at="first") as result:
        loss_of((9, 1))
    assert only(result).op == "aten::_ctc_loss"


def test_the_unwritten_total_weight_of_a_loss_per_pixel_is_no_first_non_finite_value(trace, gpu):
    # The CPU's kernel does write it.
    scores, labels = torch.randn(1, 3, 2, 2, device=gpu), torch.zeros(1, 2, 2, dtype=torch.long, device=gpu)
    no_reduction = 0
    # It fills new memory with NaN.
    torch.use_deterministic_algorithms(True)
    try:
        with trace(stop_at="first") as result:
            _, total_weight = torch.ops.aten.nll_loss2d_forward(scores, labels, None, no_reduction, -100)
        with trace(stop_at="first") as overflowing:
            weight = torch.full((3,), 3e38, device=gpu)
            torch.ops.aten.nll_loss2d_forward(scores + 100, labels, weight, no_reduction, -100)
    finally:
        torch.use_deterministic_algorithms(False)
    assert total_weight.isnan()
    assert result.findings == ()
    assert only(overflowing).op == "aten::nll_loss2d_forward"
