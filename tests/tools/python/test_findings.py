"""Reading a real trace: `nanhound.load`, and the tensors that `show` prints."""

import json

import pytest
import torch
from nanhound._findings import TraceError, load

OVERFLOW = """
import torch
x = torch.tensor([[300.0, 2.0], [1.0, 3.0]], dtype=torch.float16, requires_grad=True)
(x * x.T).sum().backward()
"""
X = torch.tensor([[300.0, 2.0], [1.0, 3.0]], dtype=torch.float16)


@pytest.fixture
def overflowed(nanhound):
    assert nanhound.python(OVERFLOW).returncode == 3
    return nanhound.folder / "nanhound-out"


def test_finding_gives_its_facts_tensors_and_report(overflowed, nanhound):
    run = load(overflowed)
    (finding,) = run.findings
    assert (finding.severity, finding.kind, finding.op) == ("incident", "overflow", "aten::mul")
    assert run.coverage.ops > 0

    nanhound.python("pass")  # The folder now stands for another run.
    inputs = finding.inputs()
    assert torch.equal(inputs["self"], X)
    assert torch.equal(inputs["other"], X.T)
    assert torch.equal(finding.outputs()["0"], X * X.T)
    assert "fp16 overflow" in finding.report()


def test_show_lists_and_prints_tensors(overflowed, nanhound):
    assert "in.other" in nanhound("show", "--tensors").stdout
    assert nanhound("show", "--tensor", "out.0").stdout == "out.0: float16 [2, 2]\n[0, 0]  +inf 2\n[1, 0]  2 9\n"
    assert json.loads(nanhound("show", "--json", "--tensor", "out.0").stdout)["values"] == ["inf", 2, 2, 9]


def test_foreign_file_raises_a_trace_error(tmp_path):
    (tmp_path / "notes.txt").write_text("These words are not a trace at all.")
    with pytest.raises(TraceError, match="notes.txt"):
        load(tmp_path / "notes.txt")
