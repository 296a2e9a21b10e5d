import functools

import pytest
from nanhound import _session
from support import traced


@pytest.fixture
def trace(tmp_path, monkeypatch):
    """Traces as a large model on a GPU is traced: with every short cut, and with late verdicts."""
    start = _session.start
    monkeypatch.setattr(_session, "start", lambda options: start({**options, "verdict_delay": 25}))
    return functools.partial(traced, tmp_path, history_every=0)
