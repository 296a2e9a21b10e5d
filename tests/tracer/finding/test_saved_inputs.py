"""A finding holds the origin's inputs as the op saw them, whatever became of them."""

import torch
from support import leaf, marks_origin, only, same_bits, traced


def test_saves_inputs_that_the_op_overwrote(trace, device):
    x = torch.randn(8, 8, device=device).half()
    x[3, 4] = 1000
    weight = leaf(1.0, device=device)
    with trace() as result:
        y = x + 1
        y.abs_()
        y.mul_(100)  # origin
        y.sub_(1)
        (y * weight).sum().backward()
    assert marks_origin(only(result))
    assert same_bits(only(result).inputs()["self"], (x + 1).abs().cpu())


def test_saves_inputs_that_later_ops_overwrote_in_part(trace, device):
    x = torch.full((6, 4), 300.0, device=device).half()
    expected = x.t().cpu().clone()
    with trace() as result:
        y = x.t().square()
        x[1].zero_()
        x[:, 2] = 7
        (y * leaf(1.0, device=device)).sum().backward()
    assert same_bits(only(result).inputs()["self"], expected)


def test_keeps_the_evidence_of_a_birth_beside_a_large_table(trace, device):
    table = torch.ones(4 << 20, device=device)
    with trace(window_bytes=16 << 20) as result:
        x = (-table[: 1 << 18]).log()  # origin
        for _ in range(9):
            x = x.tanh()
        for _ in range(40):
            table[: 1 << 18].tanh()
        (x * leaf(1.0, device=device)).sum().backward()
    assert marks_origin(only(result))
    assert only(result).inputs()["self"].numel() == 1 << 18


def test_saves_a_late_birth_of_a_site_that_spoils_the_next_step(tmp_path, device):
    weight = leaf(1.0, device=device, dtype=torch.float32)
    with traced(tmp_path, history_every=0) as result:
        optimizer = torch.optim.SGD([weight], lr=0.1)
        carried = torch.ones(1, device=device)
        for _ in range(2):
            states = [torch.full((1,), -float(time), device=device).sqrt() for time in range(1, 6)]  # origin
            (carried * weight).sum().backward()
            optimizer.step()
            carried = states[-1]
    assert marks_origin(only(result))
    assert only(result).inputs()["self"].item() == -5


def test_saves_a_weight_whose_storage_is_freed_and_refilled_as_in_fsdp(trace, device):
    weight = torch.full((8, 8), 300.0, device=device).half()
    with trace() as result:
        output = leaf([[300.0] * 8], device=device)[0] @ weight
        storage = weight.untyped_storage()
        storage.resize_(0)
        storage.resize_(weight.nbytes)
        weight.data.zero_()
        output.float().sum().backward()
    assert (only(result).kind, only(result).op) == ("overflow", "aten::mm")
    assert only(result).inputs()["mat2"].eq(300).all()
