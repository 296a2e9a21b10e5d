"""What `watch` does to the program after an incident, and `run` too."""

import os
import subprocess

import nanhound
import pytest
import torch
from support import ROOT, command, descend, only, run_script
from torch import nn

PROGRAM = """
import torch

weight = torch.nn.Parameter(torch.ones(4))
optimizer = torch.optim.AdamW([weight], 0.01)
for step in range(6):
    optimizer.zero_grad()
    (weight * (step != 3)).square().sum().sqrt().backward()
    optimizer.step()
print("finite" if weight.isfinite().all() else "spoilt")
"""


class PlainDescent(torch.optim.Optimizer):
    def __init__(self, parameters, cleans=False):
        super().__init__(parameters, {})
        self.cleans = cleans

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter -= 0.01 * (parameter.grad.nan_to_num(0, 0, 0) if self.cleans else parameter.grad)


def train(weight, optimizer, is_bad, steps=6, with_closure=False):
    for step in range(steps):

        def closure(step=step):
            optimizer.zero_grad()
            loss = (weight * (not is_bad(step))).square().sum().sqrt()
            loss.backward()
            return loss

        if with_closure:
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()


@pytest.mark.parametrize(
    ("flags", "status", "printed"),
    [([], 0, "spoilt\n"), (["--on-incident", "skip"], 0, "finite\n"), (["--on-incident", "stop"], 3, "")],
)
def test_the_command(tmp_path, flags, status, printed):
    process, run = run_script(tmp_path, PROGRAM, verb="watch", flags=flags)
    assert (process.returncode, process.stdout, only(run).step) == (status, printed, 3)
    assert "the gradient of" in process.stderr


@pytest.mark.parametrize("flags", [["--on-incident", "ignore"], ["--on-incident", "stop", "--keep-going"]])
def test_bad_flags_are_refused(tmp_path, flags):
    process = command("watch", *flags, "--", "true", cwd=tmp_path)
    assert (process.returncode, "--on-incident" in process.stderr) == (2, True)


@pytest.mark.also_watched
@pytest.mark.parametrize("kind", ["torch", "closure", "own"])
def test_an_incident_is_raised_before_the_weights_change(trace, device, kind):
    weight = nn.Parameter(torch.ones(4, device=device))
    optimizer = PlainDescent([weight]) if kind == "own" else torch.optim.AdamW([weight], 0.01)
    with trace() as result:
        train(weight, optimizer, lambda step: step == 3, with_closure=kind == "closure")
    assert (only(result).op, only(result).step, only(result).raw["damage"]["gradient"]) == ("aten::div", 3, True)
    assert weight.isfinite().all() and weight.max() < 0.99


@pytest.mark.also_watched
def test_an_optimizer_that_cleans_its_gradients_is_not_stopped(trace, device):
    weight = nn.Parameter(torch.ones(4, device=device))
    with trace() as result:
        train(weight, PlainDescent([weight], cleans=True), lambda step: step == 3)
    assert ([found for found in result.findings if found.severity == "incident"], result.run.raw["steps"]) == ([], 6)


@pytest.mark.parametrize("history_every", [0, 1])
@pytest.mark.parametrize("with_closure", [False, True])
def test_skip_gives_the_weights_of_a_run_without_the_bad_batch(watch, device, history_every, with_closure):
    weights = [nn.Parameter(torch.ones(4, device=device)) for _ in range(2)]
    train(weights[0], torch.optim.AdamW(weights[:1], 0.01), lambda step: False, steps=5)
    with watch(on_incident="skip", history_every=history_every) as result:
        train(weights[1], torch.optim.AdamW(weights[1:], 0.01), lambda step: step == 3, with_closure=with_closure)
    assert (only(result).step, result.run.raw["skipped_updates"]) == (3, 1)
    assert torch.equal(*weights)


@pytest.mark.parametrize("history_every", [0, 1])
def test_skip_restores_running_statistics(watch, device, history_every):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(on_incident="skip", history_every=history_every) as result:
        for step in range(6):
            descend(model(torch.randn(8, 4, device=device) / (step != 3)).square().mean(), optimizer)
    assert (only(result).op, only(result).step) == ("aten::div", 3)
    assert all(value.isfinite().all() for value in model.state_dict().values())


@pytest.mark.parametrize("on_incident", ["continue", "skip"])
def test_a_fault_that_repeats_is_reported_once_and_counted(watch, device, on_incident):
    weight = nn.Parameter(torch.ones(4, device=device))
    with watch(on_incident=on_incident) as result:
        train(weight, torch.optim.SGD([weight], 0.001), lambda step: step >= 3, steps=1003)
    assert only(result).raw["count"] == 1000
    assert result.run.raw["reruns"] <= 40
    assert result.path.stat().st_size < 200_000


@pytest.mark.parametrize(("action", "printed"), [("continue", "6 spoilt"), ("stop", "3 finite"), ("skip", "6 finite")])
def test_the_cpp_api(tmp_path, action, printed):
    program = os.path.join(os.environ.get("NANHOUND_BUILD", ROOT / "build/main"), "test-bin/watch_from_cpp")
    process = subprocess.run([program, tmp_path, action], capture_output=True, text=True, check=True)
    run = nanhound.load(tmp_path)
    assert (process.stdout, only(run).op, only(run).step, run.raw["reruns"]) == (printed, "aten::div", 3, 1)
