"""A failed kernel destroys the CUDA context, so each test has its own process."""

import pytest
from support import ROOT, ask, gaps, marks_origin, only, run_script

PRELUDE = """
import torch
import torch.nn.functional as F
table = torch.randn(10, 4, device="cuda")
bad = torch.tensor([1, 2, 12, 3], device="cuda")
"""
CARRY_ON = "\nfor _ in range(50):\n    table = table.tanh()\nprint(table.sum().item())\n"


@pytest.mark.parametrize(
    ("line", "op", "low"),
    [
        ("table[bad]", "aten::index", -10),
        ("F.embedding(bad, table)", "aten::embedding", 0),
        ("table.gather(0, bad[:, None].expand(4, 4))", "aten::gather", 0),
        ("table.index_add_(0, bad, table[:4].clone())", "aten::index_add_", 0),
    ],
)
def test_names_the_op_the_kernel_the_index_and_the_bound(tmp_path, gpu, line, op, low):
    process, run = run_script(tmp_path, f"{PRELUDE}{line}  # origin{CARRY_ON}")
    finding, failure = only(run), only(run).raw["failure"]
    assert (process.returncode, finding.kind, finding.op, marks_origin(finding)) == (1, "op_error", op, True)
    assert [failure["bad_index"][field] for field in ("value", "low", "high")] == [12, low, 10]
    assert failure["kernels"]
    assert ask("replay", tmp_path / "out")["reproduced"]


def test_names_an_op_that_asserts_on_something_else(tmp_path, gpu):
    line = "F.binary_cross_entropy(table * 100, table.sigmoid())  # origin"
    _, run = run_script(tmp_path, PRELUDE + line + CARRY_ON)
    assert (only(run).op, marks_origin(only(run))) == ("aten::binary_cross_entropy", True)


def test_saves_the_inputs_of_a_nan_that_a_kernel_asserts_on(tmp_path, gpu):
    lines = "weights = (table - 9).sqrt()  # origin\ntorch.multinomial(weights, 1)"
    process, run = run_script(tmp_path, PRELUDE + lines + CARRY_ON)
    assert (process.returncode, only(run).kind, marks_origin(only(run))) == (3, "nan", True)
    assert (only(run).inputs()["self"] < 0).all()


def test_keep_going_links_a_later_assert_to_the_earlier_origin(tmp_path, gpu):
    source = (ROOT / "tests/cases/faulty/focal_loss_bad_index.py").read_text()
    _, run = run_script(tmp_path, source, gpu, flags=["--keep-going"])
    linked = [finding for finding in run.findings if finding.raw["damage"]["type"] == "device_assert"]
    (spoilt_weights,) = (finding for finding in run.findings if finding.raw["damage"]["gradient"])
    assert [(finding.op, finding.raw["follows"]) for finding in linked] == [("aten::div", spoilt_weights.raw["id"])]
    assert marks_origin(linked[0])


@pytest.mark.parametrize("first", ["profiler", "op"])
def test_torch_profiler_still_gets_its_gpu_events(tmp_path, gpu, first):
    source = f"""
        import torch
        if {first == "op"}:
            torch.ones(4, device="cuda").exp()
        with torch.profiler.profile() as profile:
            torch.ones(4, device="cuda").exp().sum().item()
        print(sum("exp" in event.name for event in profile.events() if event.device_type.name == "CUDA"))
        torch.zeros(1, device="cuda", requires_grad=True).log().backward()
        """
    process, run = run_script(tmp_path, source)
    assert (process.stdout, only(run).op) == ("1\n", "aten::log")
    assert "names of kernels" in gaps(run)


def test_carries_on_when_cupti_refuses_the_subscription(tmp_path, gpu):
    source = """
        import ctypes
        import torch
        cupti = ctypes.CDLL(f"libcupti.so.{torch.version.cuda.split('.')[0]}")
        callback = ctypes.CFUNCTYPE(None)(lambda: None)
        assert cupti.cuptiSubscribe(ctypes.byref(ctypes.c_void_p()), callback, None) == 0
        torch.ones(2, device="cuda")[torch.tensor([5], device="cuda")].sum().item()  # origin
        """
    _, run = run_script(tmp_path, source)
    assert (only(run).op, marks_origin(only(run))) == ("aten::index", True)
    assert any("refused" in gap.remedy for gap in run.coverage.unchecked)
