"""The table of ops is true, and the tracer and replay act on it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.fsdp  # noqa: F401 (it registers its ops)
from support import ask, leaf, marks_origin, only, run_script, traced

HERE = Path(__file__).parent


def test_each_name_is_an_op_and_a_seeded_sample_of_calls_bears_the_rows_out(device):
    check = [sys.executable, HERE / "check_op_table.py", "--device", device, "--sample", "40"]
    result = subprocess.run(check, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    # Each line counts the ops on which one claim was tried.
    assert min(int(line.split()[0]) for line in result.stdout.splitlines()) > 0, result.stdout


FALSE_CLAIMS = """
import json
import torch
import check_op_table as table

x, index = torch.rand(3, 3) + 1, torch.tensor([1])
bounds = {"tensor": None, "low": 0, "high": 3, "ignored": None, "dim": 0}
lies = [
    (lambda: x.clone().add_(1), {"writes": False}),
    (lambda: x.neg(), {"reads": False}),
    (lambda: x.tanh(), {"passed_on": True}),
    (lambda: torch.rand(2), {"random": False}),
    (lambda: x.exp(), {"keeps_finite": True}),
    (lambda: x.nan_to_num(posinf=0), {"discards": True}),
    (lambda: x.sin(), {"moves_data": True}),
    (lambda: x.reciprocal(), {"has_poles": False}),
    (lambda: x.acos(), {"domain": [2]}),
    (lambda: torch.ops.test.count(x), {"repeatable": True}),
    (lambda: torch.ops.test.share([x, x]), {"foreach": True}),
    (lambda: x.index_select(0, index), {"bounds": [{**bounds, "low": 2}]}),
    (lambda: x.index_select(1, index), {"bounds": [bounds]}),
]
calls = iter(range(1000))
library = torch.library.Library("test", "DEF")
library.define("count(Tensor x) -> Tensor")
library.impl("count", lambda x: x + next(calls), "CPU")
library.define("share(Tensor[] xs) -> Tensor[]")
library.impl("share", lambda xs: [sum(xs) for _ in xs], "CPU")


class Lying(table.Checker):
    def check(self, call, states):
        call.claims |= lie
        for argument in call.claims["arguments"][:1]:
            argument |= lie
        for entry in call.claims["bounds"]:
            entry["tensor"] = call.before[-1]._cdata
        super().check(call, states)


caught = set()
for run, lie in lies:
    with Lying("cpu", 10) as checker:
        run()
    caught |= {problem.removeprefix("it is not so that ").partition(" (")[0] for _, problem in checker.wrong}
claims = {claim.replace("_", " ") for claim in table.CLAIMS}
rows = [("ad", []), ("mul", ["running_mean"]), ("sub", []), ("sub", [])]
names = table.check_names([{"name": name, "hidden_writes": hidden, "new": False} for name, hidden in rows])
print(json.dumps([sorted(claims - caught), sorted(name for name, _ in names)]))
"""


def test_the_check_catches_each_sort_of_false_claim():
    result = subprocess.run([sys.executable, "-c", FALSE_CLAIMS], cwd=HERE, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == [[], ["ad", "mul", "sub"]]


@pytest.mark.parametrize("op", ["_foreach_addcmul", "_foreach_addcdiv", "_foreach_addcmul_", "_foreach_addcdiv_"])
def test_a_foreach_op_with_a_tensor_of_scalars_passes_an_overflow_on_from_any_position(trace, device, op):
    with trace() as result:
        sums = [torch.ones(4, device=device) for _ in range(2)]
        one = torch.ones(4, device=device)
        huge = torch.full((4,), 1e38, device=device) * 10  # origin
        results = getattr(torch, op)(sums, [one, huge], [one, one], torch.tensor([0.0, 1e-9]))
        (results[1] * leaf(1.0, device=device, dtype=torch.float32)).sum().backward()
    assert marks_origin(only(result))


def test_sees_what_fsdp_copies_into_its_buffer(trace, device):
    with trace() as result:
        buffer, shard = torch.zeros(8, device=device, dtype=torch.half), torch.full((4,), 1e5, device=device)
        torch.ops.fsdp.all_gather_copy_in([shard], buffer, [4], 4, 1)  # origin
        (buffer * leaf(1.0, device=device)).sum().backward()
    assert only(result).kind == "overflow"
    assert marks_origin(only(result))


def test_an_overflow_in_the_backward_op_of_an_lstm_replays_bit_for_bit(tmp_path, device):
    dtype, op, scale = {
        "cpu": (torch.float32, "aten::mkldnn_rnn_layer_backward", 1e37),
        "cuda": (torch.float16, "aten::_cudnn_rnn_backward", 1e3),
    }[device]
    lstm = torch.nn.LSTM(64, 64).to(device, dtype)
    optimizer = torch.optim.SGD(lstm.parameters(), lr=0.01)
    with traced(tmp_path) as result:
        output = lstm(torch.randn(32, 64, 64, device=device, dtype=dtype))[0]
        ((output - output.detach()).float().sum() * scale).backward()
        optimizer.step()
    assert (only(result).kind, only(result).op) == ("overflow", op)
    replay = ask("replay", tmp_path)
    assert (replay["reproduced"], replay["origin"]["bit_exact"]) == (True, True)


def test_an_overflow_in_fsdps_cast_is_born_on_its_rank_though_it_is_gathered_in_place(tmp_path):
    source = """
        import os
        import sys
        import torch
        import torch.distributed as dist
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        def train(rank):
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
            model = torch.nn.Linear(8, 8)
            model.weight.data[0, 0] = 1e5
            policy = MixedPrecisionPolicy(param_dtype=torch.float16)
            fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)), mp_policy=policy)
            loss = model(torch.ones(4, 8)).float().sum()
            dist.barrier()
            loss.backward()

        torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
        """
    _, run = run_script(tmp_path, source, tmp_path / "store", env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert (only(run).kind, only(run).rank) == ("overflow", 0)
