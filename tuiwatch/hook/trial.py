"""This module is the hook's part in a trial of `tuiwatch fit`: it takes a few more readings, and stops the job."""

import functools
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from time import sleep
from typing import Any

from tuiwatch.hook import call_stack, internals
from tuiwatch.hook.identity import has_process_group
from tuiwatch.hook.models import modules
from tuiwatch.hook.state import State
from tuiwatch.model.job import TrialReadings
from tuiwatch.system import settings

# fit ends the whole job once every rank has stopped. A rank that left sooner would fail the others.
_WAIT_TO_BE_ENDED_S = 60
_STEPS_TO_WAIT_FOR_OTHERS = 30
_MOST_READINGS = 10_000
_SIGNS_OF_A_GRAPH = {"CUDAGraph", "make_graphed_callables", "capturable"}


class TrialProbe:
    def __init__(self, state: State, steps: int, end_hook: Callable[[], None]) -> None:
        self._state, self._steps, self._end_hook = state, steps, end_hook
        self._start_bytes: int | None = None
        self._loading: list[int] = []
        self._step_counts: dict[int, tuple[weakref.ref[Any], list[int]]] = {}
        self._stopped = False
        state.detector.on_first_pass = self.take_reading
        state.detector.on_optimizer_step = self._stepped
        state.budgets.forbid_raising_cap()

    def module_built(self) -> None:
        if self._start_bytes is None:
            self._start_bytes = self._allocated_bytes()

    def take_reading(self) -> None:
        """Note what is allocated now, since the model may have just been loaded."""
        if len(self._loading) < _MOST_READINGS and (size_bytes := self._allocated_bytes()) not in self._loading[-1:]:
            self._loading.append(size_bytes)

    def _allocated_bytes(self) -> int:
        return max((span.allocated_bytes for span in self._state.stages.look()), default=0)

    def optimizer_made(self, optimizer: Any) -> None:
        self._step_counts.setdefault(id(optimizer), (weakref.ref(optimizer), [0]))

    def optimizer_steps(self, optimizer: Any) -> None:
        reference, count = self._step_counts.get(id(optimizer), (None, [0]))
        if reference is None or reference() is not optimizer:
            self._step_counts[id(optimizer)] = weakref.ref(optimizer), [1]
        else:
            count[0] += 1

    def _counts(self) -> list[int]:
        return [count[0] for reference, count in self._step_counts.copy().values() if reference() is not None] or [0]

    def _stepped(self) -> None:
        """Stop the job once each optimizer has made its state, and has taken a step with it in place."""
        replayed = self._state.detector.graphs.replayed_steps
        counts = [count and count + replayed for count in self._counts()]
        some_lag = min(counts) < min(2, self._steps) and max(counts) < self._steps + _STEPS_TO_WAIT_FOR_OTHERS
        if not self._steps or max(counts) < self._steps or some_lag or self._awaits_graph(max(counts)):
            return
        self._stopped = True
        self._state.detector.last_call_passed()
        self._end_hook()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        sleep(_WAIT_TO_BE_ENDED_S)
        os._exit(0)

    def _awaits_graph(self, steps: int) -> bool:
        """Tell whether a CUDA graph may yet be captured, since its pool is a part of what the job needs."""
        graphs = self._state.detector.graphs
        if graphs.replays or graphs.is_capturing:
            return graphs.is_capturing
        is_planned = not _SIGNS_OF_A_GRAPH.isdisjoint(call_stack.users_names(call_stack.stack()))
        return is_planned and steps < self._steps + _STEPS_TO_WAIT_FOR_OTHERS

    def conclude(self) -> None:
        state = self._state
        state.read_outside()
        devices = state.devices(may_wait=True)
        model_bytes = max((device.parameter_bytes + device.buffer_bytes for device in devices), default=0)
        # The first reading that holds the whole model comes before the first batch.
        loaded_bytes = next((size for size in self._loading if size >= model_bytes), max(self._loading, default=None))
        idle = self._counts().count(0) if self._stopped else 0
        state.trial = TrialReadings(self._start_bytes, loaded_bytes, self._stopped, _ranks_here(), idle)


def observe(torch: Any, tell: Callable[..., None]) -> None:
    """Report moves of models, new optimizers and steps. `tell` is given a method of `TrialProbe` and its arguments."""
    depth = [0]
    compiling, tell = internals.compiling_test(torch), internals.never_compiled(torch, tell)

    def wrap(original: Any) -> Any:
        @functools.wraps(original)
        def loading(*args: Any, **kwargs: Any) -> Any:
            if compiling():
                return original(*args, **kwargs)
            depth[0] += 1
            try:
                return original(*args, **kwargs)
            finally:
                depth[0] -= 1
                if modules.is_a(subject := args[0] if args else kwargs.get("self"), torch.optim.Optimizer):
                    tell(TrialProbe.optimizer_made, subject)
                if not depth[0]:
                    tell(TrialProbe.take_reading)

        internals.skip_frame(torch, loading)
        return loading

    def before_step(optimizer: Any, *_: object) -> None:
        if compiling():
            internals.call_after_graph(torch, before_step, optimizer)
        else:
            tell(TrialProbe.optimizer_steps, optimizer)

    internals.wrap_moving(torch, wrap)
    torch.optim.Optimizer.add_param_group = wrap(torch.optim.Optimizer.add_param_group)
    internals.skip_frame(torch, before_step)
    sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(before_step)


def _ranks_here() -> int:
    if settings.SIMULATED in os.environ:
        return 1
    if (given := os.environ.get("LOCAL_WORLD_SIZE", "")).isdecimal():
        return int(given)
    return int(sys.modules["torch.distributed"].get_world_size()) if has_process_group() else 1
