"""Follows GradScalers: the loss before it is scaled, and the steps that they make or skip."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

from nanhound._inspect import WeakIdentityMap, attribute, class_attributes
from nanhound._loop import TrainingLoop
from nanhound._native import Activity
from nanhound._patching import guarded, wrap
from nanhound._tensors import Snapshot
from nanhound._updates import Updates

Original = Callable[..., Any]


def _is_enabled(scaler: object) -> bool:
    enabled = attribute(scaler, "_enabled")
    return bool(enabled) if type(enabled) is bool or type(enabled) is int else enabled is not None


class ScalerHooks:
    def __init__(self, loop: TrainingLoop, updates: Updates) -> None:
        self._loop = loop
        self._updates = updates
        self._hooked: WeakIdentityMap[type, bool] = WeakIdentityMap()

    def hook(self, scaler_type: type) -> None:
        """Each subclass is hooked as it turns up, since some, like FSDP's, override methods without calling them."""
        if self._hooked.get(scaler_type, False):
            return
        self._hooked.set(scaler_type, True)
        loop = self._loop

        def construct(original: Original, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
            original(scaler, *args, **kwargs)
            guarded(self.hook)(type(scaler))

        def scale(original: Original, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
            if loop.active:
                loop.note_scaling(args[0] if args else kwargs.get("outputs"))
            return loop.doing(Activity.SCALING_LOSS, original, scaler, *args, **kwargs)

        def unscale(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            return loop.doing(Activity.OPTIMIZER, original, *args, **kwargs)

        def step(original: Original, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
            optimizer = args[0] if args else kwargs.get("optimizer")
            if not loop.active or optimizer is None or not _is_enabled(scaler):
                return original(scaler, *args, **kwargs)
            snapshot = Snapshot(optimizer)
            loop.enter_step(snapshot.identity)
            loop.counter.await_scaler()
            result = self._updates.scaler_step(
                snapshot, loop.doing, Activity.OPTIMIZER, original, scaler, *args, **kwargs
            )
            loop.counter.leave(snapshot.identity)
            return result

        def update(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            result = loop.doing(Activity.OPTIMIZER, original, *args, **kwargs)
            if loop.active:
                loop.counter.scaler_updated()
            return result

        hooks: dict[str, Original] = {"__init__": construct, "scale": scale, "unscale_": unscale, "step": step}
        for name, hook in {**hooks, "update": update}.items():
            if type(class_attributes(scaler_type).get(name)) is FunctionType:
                wrap(scaler_type, name)(hook)
