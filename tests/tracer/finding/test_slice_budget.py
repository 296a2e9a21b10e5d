"""A trace keeps to --slice, by cutting the batch before it cuts ops, and what it holds still replays."""

from pathlib import Path

import pytest
import torch
from support import ask, leaf, marks_origin, only, same_bits
from torch import nn
from torch.nn import functional

KIB, MIB = 1 << 10, 1 << 20
# A trace's header, summary and finding, which are there whatever the budget.
RECORDS = 64 * KIB


def slice_of(result, budget):
    """What the only finding's slice lacks, once it is seen to keep to its budget."""
    finding = only(result)
    assert marks_origin(finding)
    assert Path(finding.raw["trace"]).stat().st_size <= budget + RECORDS
    return finding.raw["slice"]


def replayed(result):
    replay = ask("replay", only(result).raw["trace"])
    assert replay["reproduced"], replay
    return replay


def was_cut(held):
    return any("the batch was cut" in cut for cut in held["cuts"])


@pytest.mark.parametrize("window", [8 * MIB, 200 * MIB])
def test_reaches_the_loss_through_logits_that_each_fill_most_of_the_window(trace, device, window):
    head = nn.Linear(16, 4748, device=device)
    with torch.no_grad():
        head.bias[77] = -200
    with trace(window_bytes=window, slice_bytes=512 * KIB) as result:
        with torch.autocast(device, torch.bfloat16):
            logits = head(torch.randn(256, 16, device=device))
        p = logits.float().softmax(-1)
        (p * p.log()).sum(-1).mean().backward()  # origin
    held = slice_of(result, 512 * KIB)
    assert was_cut(held)
    assert not held["chain_cut"]
    assert held["ops"] >= len(["addmm", "float", "softmax", "log", "mul", "sum", "mean"])
    assert replayed(result)["fp32_cures"] is not True


def test_finds_the_divergence_before_a_tensor_that_the_program_has_dropped(trace, device):
    logits = torch.zeros(512, 4096, device=device).half()
    logits[300, 7] = -30
    weight = leaf(1.0, device=device, dtype=torch.float32)
    with trace(window_bytes=7 * MIB, slice_bytes=256 * KIB) as result:
        loss = (logits * 1).softmax(-1).log().sum(-1, dtype=torch.float32).mean()  # origin
        (loss * weight).backward()
    held = slice_of(result, 256 * KIB)
    assert not held["chain_cut"]
    assert only(result).raw["element"]["index"] == [300, 7]
    replay = replayed(result)
    assert (replay["fp32_cures"], replay["divergence"]["op"]) == (True, "aten::_softmax")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.gate, self.up, self.down = (nn.Linear(width, width, bias=False) for _ in range(3))

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (2, -1)).transpose(1, 2) for t in self.qkv(self.norm1(x)).chunk(3, -1))
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        h = self.norm2(x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))  # origin


def overflow_in_second_block(trace, device, *, batch, length, width, depth, **options):
    table, head = nn.Embedding(50, width), nn.Linear(width, 50)
    model = nn.Sequential(table, *(Block(width) for _ in range(depth)), nn.LayerNorm(width), head).to(device)
    with torch.no_grad():
        model[2].gate.weight *= 300
        model[2].up.weight *= 300
        model[2].down.weight /= 3000
    tokens = torch.randint(50, (batch, length), device=device)
    with trace(**options) as result:
        with torch.autocast(device, torch.float16):
            logits = model(tokens)
        functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), tokens[:, 1:].flatten()).backward()
    return result


def fix_of(result, tmp_path):
    answer = ask("bisect", "-o", tmp_path / "fix.json", only(result).raw["trace"])
    assert answer["verified"], answer
    return {site["module"] for site in answer["fp32_sites"]}


def test_keeps_one_sample_of_a_transformer_from_the_tokens_to_the_loss(trace, device, tmp_path):
    result = overflow_in_second_block(trace, device, batch=21, length=48, width=32, depth=3, slice_bytes=200 * KIB)
    held = slice_of(result, 200 * KIB)
    assert was_cut(held)
    assert not held["chain_cut"]
    assert not held["ancestors_cut"]
    assert only(result).inputs()["self"].shape[1:] == (48, 32)
    assert fix_of(result, tmp_path) == {"2", "2.down"}


def test_says_so_where_the_weights_up_to_the_loss_cannot_fit_and_still_gives_the_fix(trace, device, tmp_path):
    sizes = {"batch": 4, "length": 64, "width": 128, "depth": 12}
    result = overflow_in_second_block(trace, device, **sizes, slice_bytes=MIB, window_bytes=8 * MIB)
    held = slice_of(result, MIB)
    assert held["chain_cut"]
    assert not any("Sums over" in cut for cut in held["cuts"])
    assert any("before the damage" in cut and "--slice" in cut for cut in held["cuts"])
    assert fix_of(result, tmp_path) == {"2", "2.down"}


def test_cuts_nothing_that_fits(trace, device):
    result = overflow_in_second_block(trace, device, batch=3, length=8, width=32, depth=2)
    assert only(result).raw["slice"]["cuts"] == []
    assert only(result).inputs()["self"].shape == (3, 8, 32)


@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "batch_second"])
def test_saves_the_very_sample_that_overflows(trace, device, layout):
    images = torch.rand(23, 4, 16, 16, device=device).half()
    images[17, 2, 5, 6] = 200
    if layout == "channels_last":
        images = images.contiguous(memory_format=torch.channels_last)
    elif layout == "batch_second":
        images = images.transpose(0, 1).contiguous().transpose(0, 1)
    kernel = torch.ones(4, 4, 1, 1, device=device).half().requires_grad_()
    with trace(slice_bytes=10 * KIB) as result:
        squares = (images * 2).square()  # origin
        functional.group_norm(functional.conv2d(squares, kernel), 2).float().mean().backward()
    assert was_cut(slice_of(result, 10 * KIB))
    assert only(result).raw["element"]["index"] == [17, 2, 5, 6]
    saved = only(result).inputs()["self"]
    assert saved.numel() < images.numel() / 8
    assert saved.eq(400).sum() == 1
    assert replayed(result)["fp32_cures"]


@pytest.mark.parametrize("masked_by", ["where", "ignore_index"])
def test_keeps_a_sample_that_does_the_damage_and_not_one_that_is_masked_out(trace, device, masked_by):
    x = torch.rand(64, 512, device=device).half()
    x[[3, 50], 0] = 300
    labels = torch.zeros(64, dtype=torch.long, device=device)
    labels[3] = -100
    weight = leaf(1.0, device=device, dtype=torch.float32)
    with trace(slice_bytes=32 * KIB) as result:
        scores = x.square().float()  # origin
        if masked_by == "where":
            loss = scores.sum(-1).where(labels == 0, 0).mean()
        else:
            loss = functional.nll_loss(scores, labels)
        (loss * weight).backward()
    assert was_cut(slice_of(result, 32 * KIB))
    assert any(same_bits(row, x[50].cpu()) for row in only(result).inputs()["self"])
    assert replayed(result)["fp32_cures"]


def test_an_ancestor_that_sums_over_the_batch_is_not_cut(trace, device):
    x = torch.zeros(64, 512, device=device).half()
    x[0], x[40, 9] = -6400, 200
    weight = leaf(1.0, device=device, dtype=torch.float32)
    with trace(slice_bytes=32 * KIB) as result:
        # Sample 40 overflows only with the mean of all 64.
        y = (x - x.mean(0))[1:].square()  # origin
        (y.float().mean() * weight).backward()
    assert was_cut(slice_of(result, 32 * KIB))
    assert replayed(result)["fp32_cures"]


def test_cuts_a_parameter_that_the_optimizer_spoils(trace, device):
    weight = nn.Parameter(torch.ones(256, 256, device=device).half())
    gradient = torch.ones_like(weight)
    gradient[200, 3] = 0
    with trace(slice_bytes=64 * KIB) as result:
        optimizer = torch.optim.Adam([leaf(1.0, device=device), weight], foreach=True)
        (weight * gradient).float().sum().backward()
        optimizer.step()  # origin
    held = slice_of(result, 64 * KIB)
    assert was_cut(held)
    assert only(result).raw["element"]["index"] == [200, 3]
    assert replayed(result)["fp32_cures"]


def test_saves_no_tensors_of_an_op_that_can_neither_fit_nor_be_cut(trace, device):
    x = torch.full((1 << 16,), 2.0, device=device).half()
    with trace(slice_bytes=16 * KIB) as result:
        (x.sum() * leaf(1.0, device=device)).backward()  # origin
    assert any("No tensors were saved" in cut for cut in slice_of(result, 16 * KIB)["cuts"])


LOOKUPS = {
    "embedding": lambda table, rows: functional.embedding(rows, table),
    "embedding_bag": lambda table, rows: functional.embedding_bag(rows[None], table, mode="sum"),
    "index": lambda table, rows: table[rows - len(table)],
    "index_select": lambda table, rows: table.index_select(0, rows),
    "columns": lambda table, rows: table.t()[:, rows],
}


@pytest.mark.parametrize("lookup", LOOKUPS)
def test_saves_only_the_rows_that_were_read_of_a_large_table(trace, device, lookup):
    table = torch.ones(20000, 32, device=device).half()
    table[12345] = 300
    rows = torch.tensor([7, 12345, 8, 7, 19999], device=device)
    with trace(slice_bytes=4 * MIB) as result:
        y = LOOKUPS[lookup](table, rows).square()  # origin
        (y.float().log().mean() * leaf(1.0, device=device, dtype=torch.float32)).backward()
    assert not slice_of(result, 8 * KIB)["ancestors_cut"]
    assert replayed(result)["fp32_cures"]


def test_a_bad_row_of_a_table_beyond_the_budget_keeps_its_own_index(trace, device):
    table = torch.ones(20000, 32, device=device, requires_grad=True)
    with torch.no_grad():
        table[12345, 6] = torch.nan
    with trace(slice_bytes=256 * KIB) as result:
        functional.embedding(torch.tensor([7, 12345], device=device), table).sum().backward()  # origin
    assert any("only the rows" in cut for cut in slice_of(result, 8 * KIB)["cuts"])
    assert only(result).raw["element"]["index"] == [12345, 6]
    assert replayed(result)["fp32_cures"] is False


def test_classifies_a_birth_in_a_large_op_from_the_part_that_holds_it(trace, device):
    x = torch.ones(3, 2048, 1024, device=device)
    x[2, 2000, 5] = 100
    with trace(slice_bytes=MIB) as result:
        (x.exp().mean() * leaf(1.0, device=device, dtype=torch.float32)).backward()  # origin
    element = only(result).raw["element"]
    assert (only(result).kind, element["index"], element["bad"]) == ("overflow", [2, 2000, 5], 1)
    assert element["true_value"] == pytest.approx(2.6881171418161356e43)


def test_replays_mapped_weights_that_were_cast_and_then_unmapped(trace, tmp_path):
    path = tmp_path / "table.bin"
    torch.full((5 << 20,), 300.0).numpy().tofile(path)
    with trace(slice_bytes=64 * MIB) as result:
        table = nn.Embedding.from_pretrained(torch.from_file(str(path), size=5 << 20).view(-1, 64)).half()
        y = table(torch.tensor([7, 70000])).square()  # origin
        (y.float().log().mean() * leaf(1.0, device="cpu", dtype=torch.float32)).backward()
    held = slice_of(result, 8 * KIB)
    assert not held["inputs_lost"]
    assert not held["ancestors_cut"]
    assert replayed(result)["fp32_cures"]
