"""Lets the ranks of a job agree, through its store.

A collective would hang if one rank did not join in. A vote in the store only runs out of time.
"""

from __future__ import annotations

import sys
import time
from typing import Any

_RERUN_PATIENCE = 10.0  # Seconds.
_UPDATE_PATIENCE = 60.0
_BAD = 1 << 32  # A vote adds 1 for the rank, and this too if its step was bad.


class _Votes:
    session = 0  # So that the keys of an earlier session do not count.
    updates = 0
    alone = False


def begin_session() -> None:
    _Votes.session += 1
    _Votes.updates = 0
    _Votes.alone = False


def _job() -> tuple[Any, int]:
    """The store and the number of ranks."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None or not c10d.is_initialized():
        return None, 1
    return c10d._get_default_store(), c10d.get_world_size()


def _key(topic: str) -> str:
    return f"nanhound/{_Votes.session}/{topic}"


def _vote(topic: str, bad: bool, patience: float) -> bool | None:
    """Whether any rank said `bad`; None if they did not all vote in time. Every rank gets the same answer."""
    store, ranks = _job()
    if ranks == 1:
        return bad
    count, result = _key(topic), _key(f"{topic}/result")
    total = store.add(count, 1 + _BAD * bad)
    proposal = "late"
    if total % _BAD == ranks:
        proposal = "bad" if total >= _BAD else "good"
    else:
        start = time.monotonic()
        while not store.check([result]) and (waited := time.monotonic() - start) < patience:
            time.sleep(min(waited / 10, 0.01))
    # The first proposal stands.
    return {b"bad": True, b"good": False}.get(store.compare_set(result, "", proposal))


def vote_on_rerun(topic: bytes) -> str:
    """See tracer/watch/peers.h."""
    return "no" if _vote(topic.decode(), False, _RERUN_PATIENCE) is None else "yes"


def any_step_is_bad(bad: bool) -> bool | None:
    """Every rank asks before each update. None once they have failed to, as when their loops differ."""
    if _Votes.alone:
        return None
    _Votes.updates += 1
    answer = _vote(f"update/{_Votes.updates}", bad, _UPDATE_PATIENCE)
    _Votes.alone = answer is None
    store, ranks = _job()
    if ranks > 1 and answer is not None and sys.modules["torch.distributed"].get_rank() == 0:
        # All have voted on this update, so all have read the result of the last.
        for suffix in ("", "/result"):
            store.delete_key(_key(f"update/{_Votes.updates - 1}{suffix}"))
    return answer
