"""torchrun, with DDP and FSDP2."""

import pytest
import torch
from support import marks_origin, only, run_script

TRAIN = """
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

device, wrapper, fault = sys.argv[1:4]
dist.init_process_group("gloo" if device == "cpu" else "nccl")
faulty = dist.get_rank() == dist.get_world_size() - 1
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)).to(device)
if wrapper == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
else:
    mesh = dist.init_device_mesh(device, (dist.get_world_size(),))
    for part in (model[0], model[2], model):
        fully_shard(part, mesh=mesh)
optimizer = torch.optim.Adam(model.parameters())
scaler = torch.amp.GradScaler(device, init_scale=2.0**22, enabled=fault == "none" and wrapper == "ddp")
for step in range(10):
    with torch.autocast(device, torch.float16, enabled=scaler.is_enabled()):
        error = model(torch.randn(4, 8, device=device) * (1 + 30 * faulty)).float().square().sum(-1)
    error = error * (not (faulty and step == 3 and fault in ("forward", "backward")))
    loss = (error.log() if fault == "forward" else error.sqrt()).mean()  # origin
    if fault == "loss":  # The gradients stay finite, so only one rank can tell.
        loss = loss + torch.tensor(float(not (faulty and step == 3)), device=device).log()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
assert not scaler.is_enabled() or scaler.get_scale() < 2.0**19
if len(sys.argv) > 4:
    weights = [p.full_tensor() if wrapper == "fsdp" else p.detach() for p in model.parameters()]
    torch.save(weights, f"{sys.argv[4]}/weights{dist.get_rank()}.pt")
dist.destroy_process_group()
"""


def torchrun(folder, device, verb, *arguments, on_incident="stop"):
    # NCCL takes one rank per GPU.
    ranks = 2 if device == "cpu" else 1
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    launcher = ["-m", "torch.distributed.run", *rendezvous, "--nproc-per-node", ranks]
    flags = ["--on-incident", on_incident, "--history-every", "0"] if verb == "watch" else []
    return ranks, *run_script(folder, TRAIN, device, *arguments, verb=verb, flags=flags, launcher=launcher)


@pytest.fixture(params=["run", "watch"])
def verb(request):
    return request.param


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_healthy_job_is_silent(tmp_path, device, verb, wrapper):
    ranks, process, run = torchrun(tmp_path, device, verb, wrapper, "none")
    assert (process.returncode, run.findings) == (0, ()), process.stderr
    assert [trace["rank"] for trace in run.raw["traces"]] == list(range(ranks))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_names_the_rank_where_a_gradient_went_bad(tmp_path, device, verb, wrapper):
    ranks, process, run = torchrun(tmp_path, device, verb, wrapper, "backward")
    finding = only(run)
    assert (process.returncode, finding.rank, finding.step, marks_origin(finding)) == (3, ranks - 1, 3, True)
    assert finding.raw["receiving_ranks"] == list(range(ranks - 1))
    assert finding.raw["damage"]["step"] == 3


def test_no_rank_hangs_when_one_stops_at_its_loss(tmp_path, device, verb):
    ranks, process, run = torchrun(tmp_path, device, verb, "ddp", "forward")
    assert (process.returncode, run.findings[0].rank, run.findings[0].op) == (3, ranks - 1, "aten::log")


@pytest.mark.parametrize(("wrapper", "fault"), [("ddp", "backward"), ("ddp", "loss"), ("fsdp", "forward")])
def test_all_ranks_skip_a_bad_batch_and_train_on(tmp_path, device, wrapper, fault):
    ranks, process, run = torchrun(tmp_path, device, "watch", wrapper, fault, tmp_path, on_incident="skip")
    assert (process.returncode, only(run).rank, only(run).step) == (0, ranks - 1, 3), process.stderr
    assert (run.raw["skipped_updates"], run.raw["steps"]) == (ranks, 10)
    first, last = (torch.load(tmp_path / f"weights{rank}.pt") for rank in (0, ranks - 1))
    assert all(a.isfinite().all() and torch.equal(a, b) for a, b in zip(first, last, strict=True))
