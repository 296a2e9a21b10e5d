import functools

import pytest
import torch
from nanhound import _session
from support import traced

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    torch.manual_seed(0)
    return "cuda"


@pytest.fixture
def trace(tmp_path, monkeypatch):
    """Traces as a large model on a GPU is traced: with every short cut, and with late verdicts."""
    start = _session.start
    monkeypatch.setattr(_session, "start", lambda options: start({**options, "verdict_delay": 25}))
    return functools.partial(traced, tmp_path, history_every=0)
