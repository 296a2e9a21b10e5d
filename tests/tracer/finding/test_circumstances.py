"""What a finding says of the sample, the parameter, the call and the moment."""

import math
import os
import sys

import nanhound
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import command, descend, only, run_script
from torch import nn
from torch.utils.data import DataLoader

pytestmark = pytest.mark.also_watched

BAD = (13, 29)


def sample(index):
    return {"size": torch.full((3,), 0.0 if index in BAD else 1.0 + index), "index": index}


def losses(device, batches, sizes_of):
    layer = nn.Linear(3, 3).to(device)
    for batch in batches:
        sizes = sizes_of(batch).to(device)
        yield F.mse_loss(layer(torch.ones_like(sizes)), (sizes * 2).log()), batch


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("batch_size", [1, 2, 8])
def test_names_the_samples_of_a_shuffled_loader(trace, device, workers, batch_size):
    loader = DataLoader([sample(i) for i in range(32)], batch_size, shuffle=True, num_workers=workers)
    with trace() as result:
        for loss, batch in losses(device, loader, lambda batch: batch["size"]):
            indices = batch["index"].tolist()
            loss.backward()
            if set(indices) & set(BAD):
                break
    rows = [row for row, index in enumerate(indices) if index in BAD]
    assert (only(result).raw["rows"], only(result).raw["samples"]) == (rows, [indices[row] for row in rows])
    assert only(result).raw["batch_samples"] == []
    assert "collate_fn" not in only(result).report()


def test_says_that_the_programs_own_collate_may_have_reordered_the_samples(trace, device):
    def largest_first(samples):
        return torch.stack(sorted((one["size"] for one in samples), key=sum, reverse=True))

    loader = DataLoader([sample(i) for i in range(16)], 4, collate_fn=largest_first)
    with trace() as result:
        for loss, _ in losses(device, loader, lambda sizes: sizes):
            loss.backward()
    assert (only(result).raw["rows"], only(result).raw["batch_samples"]) == ([3], [12, 13, 14, 15])
    assert "unless its collate_fn reorders" in " ".join(only(result).report().split())


@pytest.mark.parametrize("indices", [[12, 13], list(np.arange(12, 14)), [12, np.int32(13)]])
def test_a_batch_sampler_may_give_numpys_integers(trace, device, indices):
    loader = DataLoader([{**sample(i), "name": str(i)} for i in range(16)], batch_sampler=[indices])
    with trace() as result:
        for loss, _ in losses(device, loader, lambda batch: batch["size"]):
            loss.backward()
    assert only(result).raw["samples"] == [13]


def test_names_a_sample_among_tensors_of_different_sizes(trace, device):
    dataset = [sample(i)["size"].expand(1 + i % 3, 3) * 1 for i in range(10, 16)]
    with trace() as result:
        for loss, _ in losses(device, DataLoader(dataset, 6, collate_fn=list), torch.cat):
            loss.backward()
    assert only(result).raw["samples"] == [3]
    assert "row 3 of the batch: index 3 of" in only(result).report()


def test_names_a_batch_that_was_cast_a_step_ahead(trace, device):
    layer = nn.Linear(3, 3).to(device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e-3)
    with trace() as result:
        loader = DataLoader([sample(i) for i in range(16)], 4)
        for sizes in [batch["size"].double().to(device, torch.float32) for batch in loader]:
            descend(layer(sizes.log()).sum(), optimizer)
    assert (only(result).step, only(result).raw["samples"]) == (3, [13])


def test_follows_tokens_through_a_model_and_names_no_sample_if_all_are_bad(trace, device):
    model = nn.Sequential(nn.Embedding(4, 8), nn.LayerNorm(8), nn.Flatten(0, 1), nn.Linear(8, 8)).to(device)
    with torch.no_grad():
        model[0].weight[3] = 0
    tokens = torch.ones(6, 5, dtype=torch.long)
    tokens[4, 2] = 3

    def samples(scale):
        with trace() as result:
            for batch in DataLoader(tokens, 6):
                hidden = model[:3](batch.to(device)) * scale
                model[3](hidden / hidden.norm(dim=-1, keepdim=True)).sum().backward()
        return only(result).raw["samples"]

    assert (samples(1), samples(0)) == ([4], [])


def test_names_rows_and_the_call_with_no_loader(trace, device):
    class Model(nn.Module):
        def forward(self, x):
            return x.flatten(0, 1).sub(1).sqrt()

    model = Model()
    with trace() as result:
        for call in range(5):
            x = torch.ones(4, 2, 3, device=device)
            x[2, 1] = call != 3
            model(x * 1)
    assert (only(result).raw["rows"], only(result).raw["samples"], only(result).raw["call"]) == ([2], [], 4)
    assert "in call 4 of" in only(result).report()


def test_names_a_parameter_that_was_loaded_as_nan(trace, device):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to(device)
    model[1].bias.data[0] = math.nan
    with trace() as result:
        model(torch.ones(2, device=device)).sum().backward()
    assert (only(result).kind, only(result).raw["parameter"]) == ("bad_input", "1.bias")


@pytest.mark.parametrize(("kind", "before"), [(torch.optim.Adam, 5), (torch.optim.SGD, None)])
def test_says_that_steps_count_from_a_resume(trace, device, kind, before):
    layer = nn.Linear(2, 2).to(device)
    optimizer = kind(layer.parameters(), **({} if before else {"momentum": 0.9}))
    for _ in range(5):
        descend(layer(torch.ones(2, device=device)).sum(), optimizer)
    with trace() as result:
        optimizer.load_state_dict(optimizer.state_dict())
        for step in range(3):
            descend(layer(torch.ones(2, device=device) / (2 - step)).sum(), optimizer)
    assert (only(result).raw["resumed"], only(result).raw["steps_before_resume"]) == (True, before)
    assert ("step 2 is step 7" in only(result).report()) == bool(before)


@pytest.mark.parametrize("enabled", [(True,), (False,), (True, False), (False, True)])
def test_says_under_autocast_only_if_it_was_on(trace, device, enabled):
    def product(x, levels):
        if not levels:
            return x @ x
        with torch.autocast(device, torch.float16, enabled=levels[0]):
            return product(x, levels[1:])

    with trace(stop_at="first") as result:
        product(torch.full((2, 2), 300.0, device=device, dtype=torch.float16), enabled).sum().item()
    assert only(result).raw["autocast"] == enabled[-1]


@pytest.mark.run_only
def test_the_json_has_the_origins_history(trace, device):
    weight = nn.Parameter(torch.ones(1, device=device))
    optimizer = torch.optim.SGD([weight], lr=0)
    with trace(history_every=1) as result:
        for step in range(6):
            descend((weight * 10**step).half().float().sum() * 0, optimizer)
    assert [(entry["step"], entry["max_abs"]) for entry in only(result).raw["history"]] == [
        (n, 10**n) for n in range(5)
    ]


def test_pytest_keeps_its_outcomes_and_only_failed_tests_have_findings(tmp_path, verb):
    (tmp_path / "test_it.py").write_text(
        """
import torch

def loss_of(x):
    return (torch.tensor([x]).log() * torch.ones(1, requires_grad=True)).sum()

def test_on_purpose():
    loss_of(-1.0).backward()

def test_numeric():
    assert loss_of(-1.0) < 1

def test_unrelated():
    assert loss_of(1.0) == 1
"""
    )
    flags = ["--on-incident", "stop"] if verb == "watch" else []
    process = command(verb, *flags, "-o", "out", "--", sys.executable, "-m", "pytest", "-q", cwd=tmp_path)
    assert "2 failed, 1 passed" in process.stdout
    finding = only(nanhound.load(tmp_path / "out"))
    assert (finding.op, finding.raw["test"]) == ("aten::log", "test_it.py::test_numeric")


@pytest.mark.run_only
def test_names_a_notebooks_cell(tmp_path):
    source = """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in ["import torch", "def f(x):\\n    return x.log()", "f(-torch.ones(1).requires_grad_()).backward()"]:
            shell.run_cell(cell, store_history=True)
        """
    _, run = run_script(tmp_path, source, env={**os.environ, "IPYTHONDIR": str(tmp_path)})
    assert "In[2]:2  return x.log()" in only(run).report()
