"""Non-finite values that the program reads, and the exceptions that follow from that or do not."""

import contextlib
import dataclasses
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import descend, marks_origin, only
from torch import nn

pytestmark = pytest.mark.also_watched


def roots(device):
    return torch.tensor([-1.0, 4.0], device=device).sqrt()  # origin


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.cpu().numpy(),
        lambda x: (x * 255).to(torch.uint8).cpu().numpy(),
        lambda x: bool(x.sum() > 0),
        lambda x: bool(x.isnan().sum() > 0),
        repr,
    ],
    ids=["item", "tolist", "numpy", "integers", "comparison", "test", "repr"],
)
def test_a_computed_nan_that_is_read_is_a_warning(trace, device, read):
    with trace() as result:
        read(roots(device))
    finding = only(result)
    assert (finding.severity, finding.raw["damage"]["type"], marks_origin(finding)) == ("warning", "escape", True)


def test_reads_that_are_no_fault(trace, device):
    def program():
        counts = torch.tensor([0.0, 2.0], device=device)
        assert math.isnan((counts / counts).mean().item())
        assert counts.log().tolist()[0] == -math.inf
        assert math.isnan(torch.tensor([1.0, math.nan], device=device).mul(2).tolist()[1])
        values = roots(device)
        assert (~values.isnan()).sum().item() == 1
        assert values[~values.isnan()].item() == 2

    with trace() as result:
        program()
    assert result.findings == ()
    with trace() as result:
        program()
        roots(device).tolist()
    assert marks_origin(only(result))


def test_a_validation_loss_before_and_between_training_steps(trace, device):
    layer = nn.Linear(4, 3).to(device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)

    def loss_of(label):
        return F.cross_entropy(layer(torch.ones(1, 4, device=device)), torch.tensor([label], device=device))  # origin

    for bad_step in (0, 2):
        with trace() as result:
            for step in range(4):
                with torch.no_grad():
                    loss_of(-100 if step == bad_step else 1).item()
                descend(loss_of(1), optimizer)
        assert (only(result).severity, only(result).step, marks_origin(only(result))) == ("warning", bad_step, True)


def test_a_loss_that_is_logged_and_then_used_is_one_incident(trace, device):
    with trace() as result:
        loss = (roots(device) * torch.ones(2, device=device, requires_grad=True)).sum()
        loss.item()
        loss.backward()
    assert (only(result).severity, only(result).raw["damage"]["type"]) == ("incident", "loss")


@dataclasses.dataclass(slots=True)
class Output:
    logits: torch.Tensor


@pytest.mark.parametrize("record", [Output, SimpleNamespace])
def test_an_output_in_a_record(trace, device, record):
    class Model(nn.Module):
        def forward(self):
            return [record(logits=roots(device))]

    with trace() as result:
        Model()()
    assert (only(result).severity, only(result).raw["damage"]["type"]) == ("incident", "module_output")


class Average(nn.Module):
    def forward(self, x, lengths):
        return x / lengths[:, None]  # origin


def serve(device, use, lengths=(2, 1, 0)):
    """The last row is padding."""
    model = Average()
    for _ in range(3):
        use(model(torch.zeros(3, 2, device=device), torch.tensor(lengths, device=device)))


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y[:2].sum().item(),
        lambda y: y[:2].tolist(),
        lambda y: y[torch.tensor([0, 1])].tolist(),
        lambda y: y.where(torch.arange(3, device=y.device)[:, None] < 2, 0).tolist(),
        lambda y: (y[:2].tolist(), bool(y[2].isnan().all())),
    ],
)
def test_padding_that_the_program_leaves_out_of_an_output(trace, device, use):
    outputs = []
    with trace() as result:
        serve(device, lambda y: outputs.append(y) or use(y))
    assert (result.findings, outputs[0][2].isnan().all()) == ((), True)


@pytest.mark.parametrize(
    "use",
    [
        lambda y: None,
        lambda y: y[0].tolist(),
        lambda y: [y[0].tolist() for _ in y],
        lambda y: y.nan_to_num().tolist(),
        lambda y: [row.tolist() for row in y],
        lambda y: (y[:2].tolist(), y.argmax(1)),
        lambda y: (y[:2].tolist(), bool(y.isnan().any())),
    ],
)
def test_an_output_whose_nan_is_not_left_out(trace, device, use):
    with trace() as result:
        serve(device, use)
    assert (only(result).severity, marks_origin(only(result))) == ("incident", True)


def test_the_nans_of_two_models_are_both_reported(trace, device):
    class Roots(nn.Module):
        def forward(self):
            return roots(device)

    with trace() as result:
        serve(device, lambda y: y.tolist())
        Roots()().tolist()
    assert [(finding.severity, finding.op) for finding in result.findings] == [
        ("incident", "aten::div"),
        ("warning", "aten::sqrt"),
    ]


def test_padding_does_not_hide_a_nan_in_a_row_that_is_used(trace, device):
    with trace() as result:
        serve(device, lambda y: y[:2].sum().item())
        serve(device, lambda y: y[:2].sum().item(), lengths=(2, 0, 0))
    assert (only(result).severity, marks_origin(only(result))) == ("incident", True)


@contextlib.contextmanager
def failing(trace, kind):
    with contextlib.suppress(kind), trace() as result:
        yield result
        pytest.fail("it did not raise")


def check_order(x):
    assert (x[1:] >= x[:-1]).all(), "they are not sorted"


def check_equal(x):
    if not torch.equal(x, x.clone()):
        raise RuntimeError("they are other inputs")


@pytest.mark.parametrize(
    "check",
    [
        check_order,
        check_equal,
        lambda x: round(x.sum().item()),
        # The first use of torch.compile in a process turns the default off.
        lambda x: torch.distributions.Normal(x, 1.0, validate_args=True),
        lambda x: torch.testing.assert_close(x, torch.ones_like(x)),
        lambda x: torch.linalg.svd(x.cpu().diag()),
    ],
    ids=["assert", "equal", "round", "distribution", "assert_close", "svd"],
)
def test_an_error_is_tied_to_the_nan_that_caused_it(trace, device, check):
    with failing(trace, Exception) as result:
        check(roots(device))
    assert (only(result).severity, only(result).kind, marks_origin(only(result))) == ("incident", "nan", True)


def test_an_error_is_not_tied_to_a_nan_by_its_words(trace, device):
    with failing(trace, ValueError) as result:
        roots(device).nan_to_num().sum().item()
        raise ValueError("the option nan_policy must be finite")
    assert only(result).kind == "program_error"
    with failing(trace, KeyError) as result:
        counts = torch.zeros(1, device=device)
        {}[(counts / counts).item()]
    assert only(result).kind == "program_error"
    with failing(trace, RuntimeError) as result:
        roots(device) + torch.ones(3, device=device)
    assert only(result).kind == "op_error"


def dtype_sources(finding):
    return {
        (entry["dtype"], entry["site"]["source"]["text"].split("# ")[-1]) for entry in finding.raw["failure"]["dtypes"]
    }


@pytest.mark.parametrize("named", [False, True])
def test_attention_with_mixed_dtypes_names_the_line_that_promoted(trace, device, named):
    def rotate(x):
        return x * table  # promotes

    with failing(trace, RuntimeError) as result:
        table = torch.ones(4, device=device).cos()
        v = torch.ones(1, 2, 3, 4, device=device, dtype=torch.bfloat16)  # makes
        if named:
            q = rotate(v)
            F.scaled_dot_product_attention(q, q, v)
        F.scaled_dot_product_attention(rotate(v), rotate(v), v)
    assert dtype_sources(only(result)) == {("float32", "promotes"), ("bfloat16", "makes")}


def test_unscaling_half_gradients_names_the_parameter_and_the_cast(trace, device):
    with failing(trace, ValueError) as result:
        model = nn.Sequential(nn.Linear(2, 2)).to(device, torch.float16)  # casts
        scaler = torch.amp.GradScaler(device, init_scale=1)
        scaler.scale(model(torch.ones(2, device=device).half()).sum()).backward()
        scaler.unscale_(torch.optim.SGD(model.parameters()))
    assert dtype_sources(only(result)) == {("float16", "casts")}
    assert "0.weight" in only(result).report()
