"""Which op is blamed, for each kind of damage."""

import ctypes
import inspect

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import descend, gist, leaf, marks_origin, only, traced
from torch import nn

INF = float("inf")
pytestmark = pytest.mark.also_watched


@pytest.mark.parametrize(
    ("compute", "kind", "op"),
    [
        (lambda x: x * x, "overflow", "aten::mul"),
        (lambda x: x.exp(), "overflow", "aten::exp"),
        (lambda x: (x.double() * 10).exp(), "overflow", "aten::exp"),
        (lambda x: (x.float() * 1000).half(), "overflow", "aten::_to_copy"),
        (lambda x: (x.float() * 10).to(torch.float8_e5m2).float().mul(1000).half(), "overflow", "aten::_to_copy"),
        (lambda x: x / torch.full_like(x, 1e-3), "overflow", "aten::div"),
        (lambda x: x / (x - 300), "inf", "aten::div"),
        (lambda x: (300 - x).log(), "inf", "aten::log"),
        (lambda x: (x - 300) / (x - 300), "nan", "aten::div"),
        (lambda x: (-x).sqrt(), "nan", "aten::sqrt"),
        (lambda x: (x.to(torch.complex64) * 1e30).square().abs(), "overflow", "aten::pow"),
    ],
)
def test_tells_the_kinds_apart(trace, device, compute, kind, op):
    with trace() as result:
        compute(leaf(1.0, 300.0, device=device)).float().sum().backward()
    assert gist(only(result)) == ("incident", kind, op, "forward", 0)


def test_gives_the_value_that_did_not_fit(trace, device):
    with trace() as result:
        x = leaf([1.0, 2.0], [292.0, 3.0], device=device)
        (x * x).sum().backward()
    assert "292 * 292 = 85264" in only(result).report()
    assert only(result).raw["element"]["index"] == [1, 0]


def test_follows_a_chain_through_a_buffer_filled_piece_by_piece(trace, device):
    with trace() as result:
        rows = torch.empty(100, 4, device=device)
        for row in range(100):
            rows[row] = torch.full((4,), abs(row - 7.0), device=device).log()  # origin
        (rows * leaf(1.0, device=device)).sum().backward()
    assert marks_origin(only(result))


def test_does_not_blame_a_value_that_was_overwritten_piece_by_piece(trace, device):
    with trace() as result:
        rows = torch.zeros(50, 4, device=device).log()
        for row in range(50):
            rows[row] = torch.full((4,), abs(row - 45.0), device=device).log()  # origin
        (rows.view(-1)[4:] * leaf(1.0, device=device)).sum().backward()
    assert marks_origin(only(result))


def test_tells_apart_the_lines_that_call_one_module(trace, device):
    layer = nn.Sequential(nn.Linear(1, 1, bias=False)).to(device).half()
    nn.init.constant_(layer[0].weight, 100)
    with trace() as result:
        x = layer(torch.ones(1, 1, device=device).half())
        x = layer(x)
        x = layer(x)  # origin
        layer(x).sum().backward()
    assert marks_origin(only(result))


def test_tells_apart_the_lines_that_call_a_module_which_traces_itself(trace, device):
    class Square(nn.Module):
        def forward(self, x):
            with trace() as result:
                (x * x).sum().backward()
            return result

    square, small, large = Square(), leaf(1.0, device=device), leaf(300.0, device=device)
    square(small)
    square(small)
    result, line = square(large), inspect.currentframe().f_lineno
    assert (__file__, line) in [(frame["file"], frame["line"]) for frame in only(result).raw["stack"]]


def test_judges_the_infinity_that_was_born_and_not_one_passed_on(trace, device):
    with trace() as result:
        mask = torch.full((2,), -INF, device=device).half()
        mask[1] = 60000
        (mask + leaf(0.0, 60000.0, device=device))[1].backward()
    assert (only(result).kind, only(result).raw["element"]["true_value"]) == ("overflow", 120000)


def test_a_mask_does_not_account_for_an_overflow(trace, device):
    with trace() as result:
        q = torch.full((1, 4, 8), 100.0, device=device).half().requires_grad_()
        mask = torch.full((4, 4), -INF, device=device).half().triu(1)
        torch.baddbmm(mask, q, q.transpose(1, 2)).softmax(-1).sum().backward()
    assert gist(only(result))[:3] == ("incident", "overflow", "aten::baddbmm")


def test_blames_the_op_that_turns_a_flipped_constant_into_nan(trace, device):
    with trace() as result:
        distance = -torch.full((4,), -INF, device=device)
        (distance * leaf(0.0, device=device)).sum().backward()  # origin
    assert gist(only(result))[1:3] == ("nan", "aten::mul")


def test_an_infinity_that_changes_sign_is_no_new_birth(trace, device):
    weight = leaf(0.0, device=device)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with trace(keep_going=True) as result:
        descend(weight.sqrt().sum(), optimizer)
    assert weight.item() == -INF
    assert gist(only(result))[1:4] == ("inf", "aten::div", "backward")


def test_a_new_fault_outranks_missing_labels_that_were_always_there(trace, device, verb):
    model = nn.Linear(4, 2).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    # `watch` learns what is always there from its sampled steps.
    with trace(history_every=100 if verb == "watch" else 0) as result:
        for step in range(5):
            labels = torch.from_numpy(np.array([[1, np.nan]], dtype="f4")).to(device)
            gain = torch.full((1,), 3.5 - step, device=device).sqrt()  # origin
            error = model(torch.ones(1, 4, device=device)) * gain - labels
            descend(error[~labels.isnan()].square().mean(), optimizer)
    assert gist(only(result)) == ("incident", "nan", "aten::sqrt", "forward", 4)


@pytest.mark.run_only
def test_keeps_the_origin_of_a_fault_that_does_damage_many_steps_later(trace, device):
    model = nn.Linear(4, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with trace() as result:
        table = torch.arange(30.0, -1, -1, device=device).reciprocal()  # origin
        for step in range(31):
            descend(model(torch.ones(4, device=device) * table[step]).sum(), optimizer)
    assert marks_origin(only(result))
    assert (only(result).step, only(result).raw["damage"]["step"]) == (0, 30)
    assert only(result).inputs()["self"][-1] == 0


def test_names_the_forward_line_and_module_of_a_backward_op(trace, device):
    class Root(nn.Module):
        def forward(self, x):
            return x.abs().sqrt()  # origin

    model = nn.ModuleDict({"blocks": nn.Sequential(nn.Linear(2, 2, bias=False), Root())}).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with trace() as result:
        descend(model["blocks"](torch.zeros(2, device=device)).sum(), optimizer)
    finding = only(result)
    assert (finding.phase, finding.module, marks_origin(finding)) == ("backward", "blocks.1", True)


@pytest.mark.parametrize("foreach", [False, True])
def test_names_the_parameter_of_an_optimizer_op(trace, device, foreach):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to(device, torch.float16)
    optimizer = torch.optim.Adam(model.parameters(), foreach=foreach)
    with trace() as result:
        model(torch.ones(2, device=device).half())
        for parameter in model.parameters():
            parameter.grad = torch.full_like(parameter, 1e-4 if parameter is model[1].weight else 1)
        optimizer.step()
    assert gist(only(result))[:2] == ("incident", "inf")
    assert (only(result).phase, only(result).raw["parameter"]) == ("optimizer", "1.weight")


def test_an_overflow_in_optimizer_state_is_damage_though_the_parameter_stays_finite(trace, device):
    weight = leaf(1.0, device=device)
    optimizer = torch.optim.Adam([weight], eps=1e-3)
    with trace() as result:
        descend((weight * 20000).sum(), optimizer)
    assert weight.isfinite().all()
    assert result.findings[0].raw["damage"]["type"] == "optimizer_state"


def test_a_nan_that_marks_missing_data_and_leaks_into_a_gradient(trace, device):
    weight = leaf(1.0, device=device, dtype=torch.float32)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with trace() as result:
        x = torch.ones(2, device=device)
        x[0].fill_(float("nan"))
        descend((weight * x).nansum(), optimizer)  # origin
    assert (only(result).kind, only(result).phase, marks_origin(only(result))) == ("nan", "backward", True)
    # It is the data that has to change if a layer is given it.
    with trace() as result:
        x = torch.ones(2, 1, device=device)
        x[0].fill_(float("nan"))  # origin
        descend((x @ weight[None]).nansum(), optimizer)
    assert (only(result).kind, marks_origin(only(result))) == ("bad_input", True)


def test_a_buffer_that_is_assigned_anew_can_be_damaged(trace, device):
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(1))

        def forward(self, x):
            self.mean = 0.9 * self.mean + 0.1 * x[x > 5].mean()  # origin
            return x

    with trace() as result:
        Average().to(device)(torch.ones(3, device=device))
    assert marks_origin(only(result))
    assert only(result).raw["damage"]["name"] == "mean"


@pytest.mark.parametrize("scaled", [False, True])
def test_a_buffer_that_is_updated_in_place_can_be_damaged(trace, device, scaled):
    model = nn.Linear(2, 1).to(device)
    model.register_buffer("mean", torch.zeros((), device=device))
    optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler(device, enabled=scaled)
    with trace() as result:
        for step in range(5):
            x = torch.full([2], 3.0 - step, device=device)
            model.mean.add_(x[x > 0].mean())  # origin
            scaler.scale(model(x).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (only(result).step, marks_origin(only(result)), only(result).raw["damage"]["name"]) == (3, True, "mean")


@pytest.mark.run_only
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_an_input_that_is_not_checked_is_not_called_finite(trace, layout):
    weight, matrix = torch.ones(4, 4, requires_grad=True), torch.full([4, 4], 3e38).to_sparse(layout=layout)
    with trace() as result:
        torch.sparse.mm(matrix, weight).cos().sum().backward()  # origin
    report, is_checked = " ".join(only(result).report().split()), layout == torch.sparse_coo
    assert marks_origin(only(result))
    assert ("inputs are finite" in report, "which is not checked" in report) == (is_checked, not is_checked)


def test_a_checkpoint_with_nan_is_bad_input(trace, device, tmp_path):
    model = nn.Linear(2, 2).to(device)
    torch.save({"weight": torch.full((2, 2), float("nan")), "bias": torch.zeros(2)}, tmp_path / "weights.pt")
    with trace() as result:
        model.load_state_dict(torch.load(tmp_path / "weights.pt"))  # origin
        model(torch.ones(2, device=device)).sum().backward()
    assert (only(result).kind, marks_origin(only(result))) == ("bad_input", True)


@pytest.mark.run_only
def test_does_not_blame_an_op_for_what_was_written_behind_its_back(trace):
    with trace() as result:
        x = torch.ones(4) * 2
        np.from_dlpack(x)[1] = np.nan
        (x.tanh() * leaf(1.0, device="cpu")).sum().backward()
    assert only(result).raw["outside_dispatcher"]
    assert not only(result).op


def test_the_programs_own_check_leads_to_the_origin(trace, device):
    with trace() as result:
        loss = torch.zeros(3, device=device).log().mean()  # origin
        if not loss.isfinite():
            raise ValueError("the loss is not finite")
    assert (only(result).kind, marks_origin(only(result))) == ("inf", True)


def test_an_overflow_that_no_scale_removes_is_damage(trace, device):
    weight = leaf(1e-3, device=device, dtype=torch.float32)
    optimizer, scaler = torch.optim.SGD([weight], lr=0.1), torch.amp.GradScaler(device, init_scale=4.0)
    with trace() as result:
        for _ in range(10):
            scaler.scale(weight.half().pow(-1.5).float().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert gist(only(result))[:4] == ("incident", "overflow", "aten::pow", "backward")
    assert only(result).raw["damage"]["type"] == "skipped_steps"


def test_counts_iterations_rather_than_micro_batches_or_optimizers(trace, device):
    models = [nn.Linear(2, 1).to(device) for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
    with trace() as result:
        for step in range(6):
            for model, optimizer in zip(models, optimizers, strict=True):
                for _ in range(3):
                    x = torch.full((2,), 0.0 if step == 4 and model is models[1] else 1.0, device=device)
                    model(x.log()).sum().backward()
                optimizer.step()
    assert only(result).step == 4


def test_a_module_that_returns_nan_under_inference_mode_is_an_incident(trace, device):
    model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)).to(device, torch.float16)
    nn.init.constant_(model[0].weight, 300)
    with trace() as result, torch.inference_mode():
        model(torch.full((1, 2), 300.0, device=device).half())
    assert gist(only(result))[:3] == ("incident", "overflow", "aten::addmm")


@pytest.mark.run_only
def test_stop_at_first_takes_even_a_mask(trace, device):
    with trace(stop_at="first") as result:
        torch.zeros(2, device=device).masked_fill(torch.tensor([True, False], device=device), -INF).softmax(0)
    assert only(result).op == "aten::masked_fill"


@pytest.mark.run_only
def test_fp16_range_names_only_the_op_that_crosses_it(trace, device):
    with trace(fp16_range=True) as result:
        x = torch.full((3,), 300.0, device=device)
        (x * x + 1).sum()
    assert gist(only(result))[:3] == ("warning", "fp16_range", "aten::mul")


@pytest.mark.run_only
def test_a_vanished_overflow_is_one_warning_with_a_count(trace, device):
    weight = leaf(300.0, device=device)
    optimizer = torch.optim.SGD([weight], lr=0)
    with trace() as result:
        for _ in range(5):
            descend((weight.detach().square().rsqrt() * weight).sum(), optimizer)
    assert gist(only(result)) == ("warning", "overflow", "aten::pow", "forward", 0)
    assert only(result).raw["count"] == 5


def test_a_dtype_error_says_who_gave_each_argument_its_dtype(trace, device):
    with pytest.raises(RuntimeError, match="dtype"), trace() as result:
        scores = torch.ones(2, device=device).half() * 2
        targets = torch.zeros(4, device=device)
        targets[torch.tensor([0, 1], device=device)] = scores
    sources = {entry["dtype"]: entry["site"]["op"] for entry in only(result).raw["failure"]["dtypes"]}
    assert sources == {"float32": "aten::zeros", "float16": "aten::_to_copy"}


def test_an_error_that_the_program_catches_is_not_blamed_for_a_later_one(trace, device):
    with pytest.raises(KeyError), trace() as result:
        with pytest.raises(RuntimeError):
            F.linear(torch.ones(2, 2, device=device), torch.ones(3, 3, device=device))
        {}["missing"]  # origin
    assert (only(result).kind, marks_origin(only(result))) == ("program_error", True)


def test_checks_a_loss_that_is_refilled_with_no_op_as_by_a_cuda_graph(trace):
    static, weight = torch.zeros(()), torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight])

    class Graphed(torch.autograd.Function):
        @staticmethod
        def forward(_, weight, value):
            ctypes.c_float.from_address(static.data_ptr()).value = value
            return static.detach()

        @staticmethod
        def backward(*_):
            return torch.zeros(1), None

    with trace() as result:
        for value in [1.0] * 30 + [float("nan")]:
            descend(Graphed.apply(weight, value), optimizer)
    assert (only(result).kind, only(result).step) == ("bad_input", 30)


def test_a_nan_that_makes_a_factorisation_fail_is_the_origin(trace, device):
    with trace() as result:
        torch.linalg.cholesky(torch.eye(3, device=device).sub(0.5).sqrt())  # origin
    assert (only(result).kind, only(result).op) == ("nan", "aten::sqrt")


def test_says_that_a_mean_had_no_elements(trace, device):
    with trace() as result:
        leaf(1.0, device=device)[:0].mean().backward()
    assert only(result).raw["notes"] == ["Its input has no elements."]


@pytest.mark.parametrize(
    ("fail", "said", "unsaid"),
    [
        (lambda x: x.half().masked_fill(x > 0, -1e9), "finfo(tensor.dtype).min", "cast"),
        (lambda x: x.double() @ x, "cast self with .to(torch.float32)", "autocast block"),
    ],
)
def test_gives_the_remedy_for_a_dtype_error(trace, device, fail, said, unsaid):
    with pytest.raises(RuntimeError), trace() as result:
        fail(torch.ones(2, 2, device=device))
    remedy = only(result).report().partition("remedy")[2].partition("before")[0]
    assert said in remedy
    assert unsaid not in remedy


@pytest.mark.parametrize("bad_step", range(5))
def test_an_incident_in_the_optimizer_stops_the_run_at_any_step(tmp_path, device, bad_step):
    weight, steps = leaf(1.0, device=device, dtype=torch.float32), 0
    optimizer = torch.optim.SGD([weight])
    with traced(tmp_path) as result:
        for steps in range(200):
            descend((weight * float(steps != bad_step)).sqrt().sum(), optimizer)
            weight.item()
    assert only(result).step == bad_step
    assert steps < bad_step + 10


def test_an_optimizer_that_wraps_another_and_assigns_to_data(trace, device):
    class Signs(torch.optim.Optimizer):
        def __init__(self, weight):
            super().__init__([weight], {})
            self.weight, self.inner = weight, torch.optim.SGD([weight])

        def step(self):
            self.inner.step()
            self.weight.data = self.weight.data - self.weight.grad / self.weight.grad.abs()  # origin

    weight = nn.Parameter(torch.ones(2, device=device))
    with trace() as result:
        descend(weight[0], Signs(weight))
    assert (gist(only(result)), marks_origin(only(result))) == (("incident", "nan", "aten::div", "optimizer", 0), True)
