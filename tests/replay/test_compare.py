"""`nanhound compare`: a step in its recorded precision, against fp32."""

import json
import sys

import nanhound
import pytest
import torch
import torch.nn.functional as F
from support import ask, command, descend
from torch import nn


def line_of(site):
    with open(site["source"]["file"]) as file:
        return file.readlines()[site["source"]["line"] - 1].strip()


def compare(tmp_path, device, loss_of, model=None, rate=1e-2, **options):
    model = (model or nn.Linear(8, 8)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=rate)

    def train():
        for _ in range(3):
            descend(loss_of(model, torch.randn(64, 8, device=device)), optimizer)

    return nanhound.compare(train, output=tmp_path, **{"step": 2, **options})


def phases(model, x):
    time = torch.arange(3000, 3064, device=x.device).to(torch.bfloat16)  # rounding
    return F.mse_loss(model(x * time.float().sin()[:, None]), x)


def difference(model, x):
    high = (x + 500).bfloat16()  # cancellation
    return F.mse_loss(model((high - 500).float()), x)


def tiny_gradient(model, x):
    y = model(x).half().float()  # underflow
    return 1e-7 * F.mse_loss(y, x)


def running_total(model, x):
    total = torch.zeros(8, device=x.device, dtype=torch.bfloat16)
    for _ in range(1500):
        total += 1  # long sum
    return F.mse_loss(model(x), x * total.float() / 500)


def too_large(model, x):
    y = (x * 1e5).to(torch.float16)  # saturation
    return F.mse_loss(model(y.float().clamp(-3e5, 3e5) / 1e5), x)


@pytest.mark.parametrize("loss_of", [phases, difference, tiny_gradient, running_total, too_large])
def test_names_the_line_and_the_cause(tmp_path, device, loss_of):
    result = compare(tmp_path, device, loss_of)
    assert (result.agrees, result.step, result.raw["fix_agrees"]) == (False, 2, True)
    assert line_of(result.sites[0]).endswith("# " + result.sites[0]["cause"])


def test_lost_updates_come_with_their_share_and_a_fix_script(tmp_path, device):
    def loss_of(model, x):
        return F.mse_loss(model(x.bfloat16()).float(), 2 * x)

    result = compare(tmp_path, device, loss_of, nn.LayerNorm(8).bfloat16(), rate=1e-4)
    assert (result.agrees, result.sites[0]["cause"], result.sites[0]["phase"]) == (False, "lost update", "optimizer")
    assert result.raw["lost_updates"] == [{"parameter": "weight", "share": 1.0}]
    assert nanhound.compare(tmp_path).raw == result.raw
    assert ask("bisect", "-o", tmp_path / "fix.json", tmp_path)["verified"]
    assert "def apply(model)" in (tmp_path / "fix.py").read_text()


def test_dropout_and_a_choice_that_flips_are_no_fault(tmp_path, device):
    experts = torch.randn(8, 8, device=device)

    def loss_of(model, x):
        with torch.autocast(device, torch.bfloat16):
            # The scores are all but equal, so rounding decides which wins.
            choice = (1 + 1e-3 * x).bfloat16().argmax(-1)
            return F.mse_loss(model(F.dropout(x, 0.5)).float(), experts[choice])

    result = compare(tmp_path, device, loss_of)
    gradients = result.raw["measures"][0]
    assert (result.agrees, gradients["name"], result.raw["dtype"]) == (True, "gradients", "bfloat16")
    assert 0 < gradients["error"] < 0.02


def test_inference_is_one_step_and_a_missing_step_is_an_error(tmp_path, device):
    class Model(nn.Module):
        def forward(self, x):
            return (x.bfloat16() + 300) - 300

    result = nanhound.compare(lambda: Model()(torch.randn(32, device=device)), output=tmp_path)
    assert (result.agrees, result.raw["decided_by"]) == (False, "outputs")
    with pytest.raises(nanhound.TraceError, match="no step 7"):
        compare(tmp_path, device, phases, step=7)


SCRIPT = """
import sys
import torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
for step in range(int(sys.argv[1])):
    print("step", step)
    with torch.autocast("cpu", torch.float16):
        loss = (model(torch.ones(4)).float() * 1.5).sum()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
"""


def test_the_command_passes_over_skipped_steps_and_takes_the_last_of_a_short_run(tmp_path):
    def run(steps, *flags):
        return command("compare", "--json", *flags, "--", sys.executable, "-c", SCRIPT, steps, cwd=tmp_path)

    process = run(100)
    assert (process.returncode, json.loads(process.stdout)["step"], "step 6" in process.stderr) == (0, 5, False)
    assert json.loads(run(8, "--step", "50").stdout)["step"] == 7
    assert "saved step" in command("replay", cwd=tmp_path).stderr
    process = run(5)
    assert (process.returncode, "GradScaler skipped" in json.loads(process.stdout)["error"]) == (2, True)


def compare_compiled(tmp_path, device):
    torch.compiler.reset()
    block = nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.Dropout(0.1), nn.Tanh(), nn.Linear(32, 8))

    def loss_of(model, x):
        with torch.autocast(device, torch.bfloat16):
            return F.mse_loss(model(x), x)

    return compare(tmp_path, device, loss_of, torch.compile(block))


def test_a_compiled_graphs_kernels_pass_if_they_only_round_less(tmp_path, device):
    result = compare_compiled(tmp_path, device)
    assert (result.agrees, result.raw["kernels"]) == (True, []), result.raw["measures"]


def test_a_wrong_compiled_kernel_stands_out(tmp_path, device, monkeypatch):
    from torch._inductor import config, lowering

    monkeypatch.setitem(
        lowering.lowerings, torch.ops.aten.tanh.default, lowering.lowerings[torch.ops.aten.sinh.default]
    )
    with config.patch(force_disable_caches=True):
        result = compare_compiled(tmp_path, device)
    (site,) = result.sites
    assert (result.agrees, site["cause"], "fused" in site["op"]) == (False, "kernel", True), result.raw["kernels"]


@pytest.mark.fills_the_card
def test_a_step_that_does_not_fit_in_fp32_is_compared_in_pieces(tmp_path, gpu):
    model = nn.Sequential(nn.Linear(8, 1024), *(nn.Tanh() for _ in range(200))).bfloat16()

    def loss_of(model, x):
        return model(x.bfloat16().repeat(64, 1)).float().square().mean()

    whole = compare(tmp_path, gpu, loss_of, model, rate=0)
    torch.cuda.empty_cache()
    # The 200 activations take 3.1 GiB in fp32.
    taken = torch.empty(torch.cuda.mem_get_info()[0] - (3 << 30), dtype=torch.uint8, device=gpu)
    pieces = ask("compare", tmp_path)
    del taken
    torch.cuda.empty_cache()
    assert "error" not in pieces, pieces["error"]
    assert ["in pieces" in " ".join(result["notes"]) for result in (whole.raw, pieces)] == [False, True]
    assert pieces["measures"] == whole.raw["measures"]
