import contextlib

import nanhound
import pytest
from nanhound import _session
from support import traced


def pytest_generate_tests(metafunc):
    marked = {mark.name for mark in metafunc.definition.iter_markers()}
    if "also_watched" in marked and "run_only" not in marked and "verb" in metafunc.fixturenames:
        metafunc.parametrize("verb", ["run", "watch"])


@pytest.fixture
def verb():
    return "run"


@pytest.fixture
def verdict_delay():
    return 25


@pytest.fixture
def trace(tmp_path, monkeypatch, verb, verdict_delay):
    """Traces as a large model on a GPU is traced: with every short cut, and with late verdicts."""
    start = _session.start
    changes = {"verdict_delay": verdict_delay, **({"watch": True} if verb == "watch" else {})}
    monkeypatch.setattr(_session, "start", lambda options: start({**options, **changes}))
    results = []

    @contextlib.contextmanager
    def block(**options):
        with traced(tmp_path, **{"history_every": 0, **options}) as result:
            results.append(result)
            yield result

    yield block
    # A tracer that saw nothing would pass every test that it does no harm.
    assert not results or any(result.run and result.run.coverage.ops > 0 for result in results)


@pytest.fixture
def watch(trace):
    return lambda **options: trace(block=nanhound.watch, **options)
