"""This module starts the hook in a job that did not ask for it. Its options come in the environment."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tuiwatch.hook import calls, patches  # noqa: F401, since an upgrade could replace `calls` before its first use
from tuiwatch.hook.allocator.budget import DEFAULT_RESERVE_BYTES, Budget
from tuiwatch.hook.allocator.cuda import Cuda
from tuiwatch.hook.call_stack import NEEDS_THE_GIL, may_lack_the_gil, warn
from tuiwatch.hook.identity import is_launched_as_rank
from tuiwatch.hook.runtime import Hook, runtime
from tuiwatch.hook.trial import TrialProbe, observe
from tuiwatch.system import settings


def torch_imported(torch: Any) -> None:
    if settings.disabled() or runtime.in_child:  # `in_child` shows that this has run before.
        return
    if os.environ.get(settings.TRIAL) and may_lack_the_gil():
        # Without the hook, nothing would measure the trial or stop it. fit shows the last line of a trial that fails.
        warn(f"fit measures with the hook, and {NEEDS_THE_GIL}")
        os._exit(1)
    runtime.in_child = lambda: _prepare(torch)
    if hook := _prepare(torch):
        hook.guarded(patches.notice_building, torch, _built)
        if hook.trial:
            hook.guarded(observe, torch, _tell_trial)
        elif is_launched_as_rank():  # Other ranks may wait for this one long before it builds a model.
            hook.guarded(hook.wake)
    elif budget := _budget_asked_for(cuda := Cuda(torch)):
        cuda.when_started(lambda: _cap_without_hook(budget))


def _prepare(torch: Any) -> Hook | None:
    if hook := runtime.ensure(torch, passive=os.environ.get(settings.PASSIVE) == "1"):
        hook.guarded(_apply_options, hook)
    return runtime.current()


def _apply_options(hook: Hook) -> None:
    state = hook.state
    if os.environ.get(settings.TRIAL):
        hook.trial = TrialProbe(state, int(os.environ[settings.TRIAL_STEPS]), hook.end)
        hook.before_end = hook.trial.conclude
    elif os.environ.get(settings.RECORDED):
        hook.before_end = state.read_outside
    state.counter.registry.finds_all = True
    if os.environ.get(settings.LAYERS) == "1":
        state.detector.layer_activations.request()
    if os.environ.get(settings.TRACE) == "1":
        hook.answers.keep_lines()
    if os.environ.get(settings.TIMING) == "1":
        state.read_gpu_clock(hook.guarded)
    if budget := _budget_asked_for(state.cuda):
        state.budgets.add(budget)


def _budget_asked_for(cuda: Cuda) -> Budget | None:
    reserve, fraction = os.environ.get(settings.RESERVE), os.environ.get(settings.FRACTION)
    if not (reserve or fraction):
        return None
    reserve_bytes = int(reserve) if reserve else DEFAULT_RESERVE_BYTES
    return Budget(cuda, reserve_bytes, float(fraction) if fraction else None, None, settings.trial_cap_bytes())


def _cap_without_hook(budget: Budget) -> None:
    """Set the cap as CUDA starts. An error here would fail the job's own first use of a GPU."""
    with suppress(RuntimeError):
        budget.begin()


def _built(module: Any, member: Any) -> None:
    if hook := runtime.current():
        counter = hook.state.counter
        hook.guarded(counter.registry.built, module, member, counter.tensors.is_tensor(member))
        hook.guarded(hook.state.count_if_old)
        _tell_trial(TrialProbe.module_built)
        if not hook.awake:
            hook.guarded(hook.wake)


def _tell_trial(method: Callable[..., None], *arguments: object) -> None:
    if (hook := runtime.current()) and hook.trial:
        hook.guarded(method, hook.trial, *arguments)
