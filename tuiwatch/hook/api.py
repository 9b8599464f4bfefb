"""What a job calls."""

import importlib
import os
import sys
from typing import Any

from tuiwatch.hook import runtime
from tuiwatch.hook.counters import Counters


def disabled() -> bool:
    return os.environ.get("TUIWATCH_DISABLE", "").lower() not in ("", "0", "false", "no")


def watch(model: Any = None, optimizer: Any = None) -> None:
    """Let tuiwatch see this job. Call it again for each further model.

    The model is not changed, and is not kept alive.
    """
    if disabled():
        return
    try:
        torch = importlib.import_module("torch")
    except ImportError as error:
        runtime.complain(error)
        return
    if model is not None and not isinstance(model, torch.nn.Module):
        raise TypeError(f"tuiwatch.watch: model must be a torch.nn.Module, not {type(model).__name__}")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"tuiwatch.watch: optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}")
    if (hook := runtime.ensure(torch)) and model is not None:
        hook.guarded(hook.state.census.add, model)


def peak_bytes() -> int | None:
    """The most that this job has had allocated on one GPU. None if it uses none."""
    if disabled() or "torch" not in sys.modules:
        return None
    hook = runtime.current()
    devices = (hook and hook.guarded(hook.state.devices)) or Counters(sys.modules["torch"]).read()
    return max((device.peak_allocated_bytes for device in devices), default=None)


def refresh() -> None:
    """Bring this process's hook, if it has one, up to date."""
    if hook := runtime.current():
        hook.guarded(hook.state.census.take)
