"""Keeps the parts of torch that the tracer could disturb working as they do without it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from nanhound._native import Library
from nanhound._patching import wrap

Original = Callable[..., Any]


def install(tracer: Library) -> None:
    def before(owner: Any, name: str, action: Callable[[], object]) -> None:
        @wrap(owner, name)
        def hook(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            action()
            return original(*args, **kwargs)

    # CUPTI takes one subscriber, and a profiler that finds it taken never records a GPU event.
    before(torch.autograd.profiler, "_prepare_profiler", tracer.leave_cupti)
    # Every public form of empty_cache() ends in one of these. A CPU build of torch lacks some.
    for name in {"_cuda_emptyCache", "_accelerator_emptyCache", "_host_emptyCache"} & vars(torch._C).keys():
        before(torch._C, name, tracer.release_memory)
    _let_storages_change(tracer)
    # The two ends of `with torch.cuda.use_mem_pool()`.
    before(torch.cuda.memory, "_cuda_beginAllocateCurrentThreadToPool", lambda: tracer.count_user_pools(1))
    before(torch.cuda.memory, "_cuda_endAllocateToPool", lambda: tracer.count_user_pools(-1))
    # The first thing that a DataLoader worker does.
    before(torch.utils.data._utils.signal_handling, "_set_worker_signal_handlers", tracer.become_worker)

    # `with torch.autocast` calls it once it has set the state, which ops cannot see.
    @wrap(torch, "autocast_increment_nesting")
    def enter_autocast(original: Original, /) -> Any:
        depth = original()
        tracer.note_autocast_block()
        return depth


def _let_storages_change(tracer: Library) -> None:
    """These replace a storage's memory with no op."""

    @wrap(torch.UntypedStorage, "resize_")
    def resize(original: Original, storage: torch.UntypedStorage, /, *args: Any, **kwargs: Any) -> Any:
        tracer.let_go(storage._cdata, False)
        return original(storage, *args, **kwargs)

    def share(original: Original, storage: torch.UntypedStorage, /, *args: Any, **kwargs: Any) -> Any:
        shared = original(storage, *args, **kwargs)
        # Holding it now would hold a file descriptor.
        tracer.let_go(storage._cdata, False)
        return shared

    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        wrap(torch.UntypedStorage, name)(share)
