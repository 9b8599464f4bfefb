"""This module gathers the answer of `tuiwatch.why()` on the caller's own thread, which can wait for no step."""

import sys
from time import sleep

from tuiwatch.hook.runtime import Hook
from tuiwatch.hook.why.search import SearchResult, VariableSearch, holders_with_growth
from tuiwatch.model.holders import DeviceWhy, Why
from tuiwatch.model.job import Job

_MOST_HOLDERS, _POLL_S = 100, 0.005
_last_results: list[SearchResult] = []
"""These are the results of the last two searches, which show what has grown."""


def examine(hook: Hook) -> tuple[Job, Why]:
    """Return the job's state, with the variables and the lines of the tensors that are alive now."""
    state = hook.state
    hook.oom_variables.wait()
    state.count()
    if not state.counter.models:  # The hook may have begun after they were made.
        state.counter.find_existing()
        state.count()
    job = state.job(may_wait=True)
    if not any(device.allocated_bytes for device in job.devices):
        return job, Why("")
    search = VariableSearch(sys.modules["torch"], state)
    try:
        search.start()
        lines = hook.answers.live_lines()
        while not search.is_over:
            sleep(_POLL_S)
    finally:
        search.is_cancelled = True
    _last_results[:] = [*_last_results[-1:], search.result] if search.result else []
    holders = {each.device: each for each in holders_with_growth(_last_results, _MOST_HOLDERS)}
    names = (device.device for device in job.devices if device.allocated_bytes)
    devices = tuple(DeviceWhy(name, lines=lines.get(name, ()), holders=holders.get(name)) for name in names)
    return job, Why("", devices, notes=(f"Variables are not shown: {search.failure}.",) if search.failure else ())
