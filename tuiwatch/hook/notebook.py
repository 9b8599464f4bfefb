"""This module implements `%load_ext tuiwatch`, which hooks a notebook that is already running."""

import os
import sys

from tuiwatch.hook.boot.sitecustomize import hook_when_torch_is_imported
from tuiwatch.hook.call_stack import NEEDS_THE_GIL, may_lack_the_gil
from tuiwatch.hook.runtime import runtime
from tuiwatch.system.settings import disabled
from tuiwatch.units import plural


def hook_notebook() -> None:
    if disabled():
        return
    if may_lack_the_gil():
        print(f"tuiwatch: the hook is off ({NEEDS_THE_GIL} and restart the kernel).")
        return
    hook_when_torch_is_imported()
    if sys.modules.get("torch") is None:
        print("tuiwatch: this notebook will be hooked when it imports torch.")
        return
    if hook := runtime.current():
        hook.guarded(hook.state.counter.find_existing)
        hook.guarded(hook.state.count)
        hook.guarded(hook.wake)
        models = plural(len(hook.state.counter.models), "model")
        print(f"tuiwatch: this notebook is hooked, as PID {os.getpid()}, with {models}.")
