"""However many findings a run has, its trace stays bounded."""

import pytest
import torch
from support import gaps


def at_new_sites(count, line, **names):
    """Runs the statement at `count` different lines."""
    exec(compile(f"{line}\n" * count, "sites.py", "exec"), names)


def test_findings_beyond_the_first_256_are_only_counted(trace):
    with trace() as result:
        at_new_sites(260, "(x * x).rsqrt()", x=torch.full((4,), 300.0).half())
    assert len(result.findings) == 256
    assert "beyond the first 256" in gaps(result.run)


@pytest.mark.parametrize(
    ("line", "severity", "budgets"), [("(x * x).rsqrt()", "warning", 4), ("(x * x).sum().backward()", "incident", 12)]
)
def test_later_findings_keep_statistics_once_the_tensors_fill_their_room(trace, line, severity, budgets):
    budget = 1 << 20
    with trace(keep_going=True, slice_bytes=budget) as result:
        at_new_sites(60, line, x=torch.full((1 << 17,), 300.0).half().requires_grad_())
    assert [finding.severity for finding in result.findings] == [severity] * 60
    assert any("earlier findings took the room" in cut for cut in result.findings[-1].raw["slice"]["cuts"])
    assert budgets * budget < result.path.stat().st_size < (budgets + 2) * budget
