import contextlib

import pytest
from nanhound import _session
from support import traced


@pytest.fixture
def trace(tmp_path, monkeypatch):
    """Traces as a large model on a GPU is traced: with every short cut, and with late verdicts."""
    start = _session.start
    monkeypatch.setattr(_session, "start", lambda options: start({**options, "verdict_delay": 25}))
    results = []

    @contextlib.contextmanager
    def block(**options):
        with traced(tmp_path, **{"history_every": 0, **options}) as result:
            results.append(result)
            yield result

    yield block
    # A tracer that saw nothing would pass every test that it does no harm.
    assert not results or any(result.run and result.run.coverage.ops > 0 for result in results)
