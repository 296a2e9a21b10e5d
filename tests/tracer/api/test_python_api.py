"""`nanhound.trace()`, as a notebook or a test would use it."""

import nanhound
import pytest
import torch


def overflow():
    x = torch.full((4,), 300.0).half().requires_grad_()
    (x * x).sum().backward()


def test_raises_an_exception_that_carries_the_finding_again_and_again(tmp_path):
    for _ in range(3):
        with pytest.raises(nanhound.Incident, match="fp16 overflow") as raised, nanhound.trace(tmp_path):
            overflow()
        assert raised.value.finding.inputs()["self"].tolist() == [300] * 4
    assert len(list(tmp_path.iterdir())) == 3


def test_ops_between_blocks_are_not_traced(tmp_path):
    with nanhound.trace(tmp_path):
        torch.ones(1)
    overflow()
    with nanhound.trace(tmp_path) as result:
        torch.ones(1)
    assert (result.findings, result.run.coverage.ops) == ((), 1)


def test_keep_going_raises_nothing(tmp_path):
    with nanhound.trace(tmp_path, keep_going=True) as result:
        overflow()
    assert [finding.kind for finding in result.findings] == ["overflow"]
    assert nanhound.load(tmp_path).findings == result.findings


def test_an_inner_block_takes_over_and_hands_back(tmp_path):
    with nanhound.trace(tmp_path / "outer", keep_going=True) as outer:
        torch.ones(1)
        with nanhound.trace(tmp_path / "inner") as inner:
            torch.ones(1)
        overflow()
    assert (len(inner.findings), len(outer.findings)) == (0, 1)


@pytest.mark.parametrize("options", [{"scan": "most"}, {"window_bytes": -1}, {"fix": "missing.json"}])
def test_refuses_bad_options_before_the_block_runs(tmp_path, options):
    with pytest.raises((ValueError, RuntimeError)), nanhound.trace(tmp_path, **options):
        pytest.fail("the block ran")
