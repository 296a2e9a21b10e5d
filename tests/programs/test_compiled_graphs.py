"""Graphs of torch.compile, which are opened op by op when their results are not finite."""

import subprocess
import sys

import nanhound
import pytest
import torch
import torch.nn.functional as F
from support import command, descend, gaps, gist, marks_origin, only, same_bits, traced
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.checkpoint import checkpoint


@pytest.fixture(params=["run", "watch"])
def block(request, tmp_path):
    torch.compiler.reset()
    kind = nanhound.trace if request.param == "run" else nanhound.watch
    go_on = {"keep_going": True} if request.param == "run" else {}
    return lambda **options: traced(tmp_path, kind, history_every=0, **go_on, **options)


class Spread(nn.Module):
    def forward(self, x):
        return x.square().sum(-1, keepdim=True).sqrt()  # origin


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.spread = nn.Linear(8, 8, bias=False), Spread()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, keep):
        self.calls += 1
        scores = x.masked_fill(x < -1, -torch.inf).sigmoid()
        return scores * checkpoint(self.spread, self.mix(F.dropout(x, 0.5) * keep), use_reentrant=False)


def train(model, device, bad_step):
    """The batch grows, so the graph gets dynamic shapes. At `bad_step`, the second layer has a row of zeros."""
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for step in range(4):
        x = torch.randn(5 + step, 8, device=device, requires_grad=True)
        for number, layer in enumerate(model):
            keep = torch.ones(len(x), 1, device=device)
            keep[2] = (step, number) != (bad_step, 1)
            x = layer(x + 2, keep)
        optimizer.zero_grad()
        x.mean().backward()
        if step != bad_step:
            optimizer.step()
        elif nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            pytest.fail("the gradient is finite")
    return [*model.state_dict().values(), torch.rand(1, device=device)]


def compiled(device):
    torch.manual_seed(0)
    model = nn.ModuleList([Layer(), Layer(), Layer()]).to(device)
    for layer in model:
        layer.compile(fullgraph=True, dynamic=True)
    return model


def test_a_backward_fault_in_shared_graphs_is_named_and_the_results_stay_the_same(block, device):
    with block() as result:
        results = train(compiled(device), device, bad_step=2)
    finding = only(result)
    assert gist(finding) == ("warning", "inf", "aten::div", "backward", 2)
    assert (finding.module, marks_origin(finding)) == ("1.spread", True)
    assert all(map(same_bits, results, train(compiled(device), device, bad_step=2)))


def test_dropout_draws_the_programs_mask_again(block, device):
    @torch.compile
    def logarithm(x):
        kept = F.dropout(x, 0.5)
        return kept, kept.log()  # origin

    with block() as result:
        kept, logarithms = logarithm(torch.ones(256, device=device, requires_grad=True))
        logarithms.sum().backward()
    element = only(result).raw["element"]
    assert (marks_origin(only(result)), element["bad"]) == (True, (kept == 0).sum())
    assert same_bits(only(result).inputs()["self"], kept.cpu())


def test_a_kernel_that_differs_from_its_ops_is_blamed_as_such(block, device):
    @torch.compile
    def amplify(x):
        # Op by op, fp16 rounds the sum to 1 and the difference to 0. A fused kernel does not.
        return ((x + 1) - 1) * 60000 * 60000

    with block() as result:
        x = torch.full((4,), 1e-4, device=device, dtype=torch.float16)
        (amplify(x) * torch.ones(1, device=device, requires_grad=True)).sum().backward()
    assert only(result).raw["outside_dispatcher"]
    assert "fault of the compiler, or a difference in rounding" in " ".join(only(result).report().split())
    assert "fused" in only(result).op
    assert same_bits(only(result).inputs()["inputs.0"], x.cpu())


def test_a_harmless_nan_among_the_inputs_is_not_blamed_for_the_kernel(block, device):
    @torch.compile
    def loss(x, labels):
        return (((x + 1) - 1) * -1).sqrt().add(labels.nan_to_num()).sum()

    with block() as result:
        x, labels = torch.tensor([[1e-4, 1e-4], [1, torch.nan]], device=device, dtype=torch.float16).unbind()
        (loss(x.clone() * 1, labels.clone()) * torch.ones(1, device=device, requires_grad=True)).backward()
    assert "fused" in only(result).op


def test_a_wrong_kernel_gets_a_script_that_shows_it(block, device, tmp_path):
    layer = nn.Linear(4, 4).to(device).half()
    layer.register_buffer("calls", torch.zeros((), device=device))

    @torch.compile(dynamic=True)
    def amplify(x):
        layer.calls += 1
        small = F.dropout(layer(x), 0.1).sigmoid().masked_fill(x > 9, -torch.inf) * 1e-4
        return x.flatten().cumsum(0), ((small + 1) - 1) * 60000 * 60000

    with block():
        amplify(torch.ones(3, 4, device=device, dtype=torch.float16))[1].sum().backward()
    assert "export" in command("replay", tmp_path).stderr
    exported = command("export", "-o", tmp_path / "report", tmp_path)
    assert (exported.returncode, exported.stderr) == (0, "")
    shown = subprocess.run([sys.executable, tmp_path / "report/repro.py"], capture_output=True, text=True)
    _, op_by_op, compiled_ = shown.stdout.splitlines() or pytest.fail(shown.stderr)
    assert ("12 Inf" in op_by_op, "12 Inf" in compiled_) == (False, True), shown.stderr


@pytest.mark.parametrize(("block", "expected"), [("run", [1, -1, -1]), ("watch", [1, -1, -1, -1])], indirect=["block"])
def test_a_custom_op_runs_again_only_in_a_call_that_is_opened_or_rerun(block, expected):
    calls = []

    @torch.library.custom_op("nanhound_test::counted_copy", mutates_args=())
    def counted_copy(x: torch.Tensor) -> torch.Tensor:
        calls.append(x.item())
        return x.clone()

    counted_copy.register_fake(torch.empty_like)
    logarithm = torch.compile(lambda x: counted_copy(x).log())
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight])
    with block() as result:
        for value in (1.0, -1.0):
            descend(logarithm(torch.tensor(value)) * weight, optimizer)
    assert (only(result).op, calls) == ("aten::log", expected)


def test_a_warm_start_traces_its_graphs_again_and_keeps_the_kernels(block):
    def hits():
        torch.compiler.reset()
        counters.clear()
        torch.compile(lambda x: x.sin() * 3)(torch.ones(4))
        return counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]

    hits()
    assert hits()[0] == 1
    with block():
        assert hits() == (0, 1)


def test_a_compiled_optimizer_counts_steps_and_can_be_skipped(tmp_path, device):
    torch.compiler.reset()
    with traced(tmp_path, nanhound.watch, on_incident="skip", history_every=0) as result:
        layer = nn.Linear(2, 2).to(device)
        optimizer = torch.optim.Adam(layer.parameters())
        update = torch.compile(optimizer.step)
        for step in range(5):
            optimizer.zero_grad()
            layer(torch.ones(2, device=device) / (step - 2)).sum().backward()
            update()
    assert (only(result).step, result.run.raw["steps"], result.run.raw["skipped_updates"]) == (2, 5, 1)
    assert layer.weight.isfinite().all() and optimizer.state[layer.weight]["step"] == 4


def test_a_graph_that_is_too_large_to_keep_is_listed(tmp_path, device):
    torch.compiler.reset()
    weight = nn.Parameter(torch.zeros(64, device=device))
    with traced(tmp_path, window_bytes=16) as result:
        descend(torch.compile(lambda x: x.sqrt().sum())(weight * 2), torch.optim.SGD([weight]))
    assert only(result).severity == "incident"
    assert "not opened" in gaps(result.run), only(result).report()


def test_watch_opens_such_a_graph_in_a_rerun_also_if_the_step_is_a_sampled_one(tmp_path, device):
    torch.compiler.reset()
    weight = nn.Parameter(torch.ones(4096, device=device))
    optimizer, root = torch.optim.SGD([weight], lr=0), torch.compile(lambda x: x.sqrt().sum())
    with traced(tmp_path, nanhound.watch, window_bytes=4096, history_every=1) as result:
        for step in range(3):
            descend(root(weight * (2 - step)), optimizer)
    assert gist(only(result)) == ("incident", "inf", "aten::div", "backward", 2)


@pytest.mark.parametrize(("bad_steps", "counts"), [({2, 3, 4}, [3]), ({2, 3, 5, 6}, [])])
def test_watch_counts_lost_steps_in_a_row_though_such_a_graph_is_never_traced(tmp_path, device, bad_steps, counts):
    torch.compiler.reset()
    weight = nn.Parameter(torch.ones(4096, device=device))
    optimizer, root = torch.optim.SGD([weight], lr=0), torch.compile(lambda x: x.sqrt().sum())
    with traced(tmp_path, nanhound.watch, window_bytes=4096) as result:
        for step in range(8):
            optimizer.zero_grad()
            root(weight * (step not in bad_steps)).backward()
            if nn.utils.clip_grad_norm_([weight], 1.0).isfinite():
                optimizer.step()
    incidents = [finding for finding in result.findings if finding.severity == "incident"]
    assert (bool(result.findings), [found.raw["damage"]["skipped_steps"] for found in incidents]) == (True, counts)


def test_a_scaler_probes_in_silence_between_graphs(block, device):
    layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2)).to(device)
    optimizer, scaler = torch.optim.SGD(layers.parameters()), torch.amp.GradScaler(device, init_scale=2.0**12)
    double = torch.compile(lambda x: x * 2)
    with block() as result:
        for _ in range(6):
            with torch.autocast(device, torch.float16):
                # The gradient overflows only once it has come out of the graph.
                loss = double(layers[1](layers[0](torch.ones(8, device=device)) / 1000) * 1000).float().sum()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (result.findings, scaler.get_scale() <= 2.0**8) == ((), True)
