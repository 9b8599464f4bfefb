"""This module is a shortcut for a step that repeats the last: the same model and optimizer, and no new peak.

A change of stage runs with cold caches, so its cost is the amount of code that it touches. Here a repeat changes the
same state as `Detector` would, in one function. Anything else is left to `Detector`, untouched.

Others end the shortcut only with `allocator.shortcut.invalidate()`. Every cut or look of the allocator calls that, and
the hook's thread looks every second, so nothing else is overdue for longer.
"""

import sys
import weakref
from collections.abc import Callable
from operator import itemgetter
from time import monotonic
from typing import Any

from tuiwatch.allocator_layout import CURRENT, PEAK
from tuiwatch.hook.allocator.peaks import GpuPeaks
from tuiwatch.hook.endings.last_moments import stage_bytes
from tuiwatch.hook.models.counting import TensorCounter
from tuiwatch.hook.models.registry import CalledModel
from tuiwatch.hook.thread_state import StageRecord, TaskStages, current
from tuiwatch.hook.tracking.stages import Stages
from tuiwatch.wire.last_moments import ALLOCATED, MOST_GPUS, STAGE

MODEL_CALLED, BACKWARD_BEGINS, BACKWARD_ENDS, STEP_BEGINS, STEP_ENDS = range(5)
_MOVES = ((None, "forward"), ("forward", "backward"), ("backward", None), (None, "optimizer"), ("optimizer", None))

_PEAK = itemgetter(PEAK)

_Limit = tuple[memoryview, int, GpuPeaks, int]
"""These are a GPU's allocated bytes, the highest peak that changes no record, its peaks, and its word in the page."""


class RepeatedSteps:
    def __init__(
        self,
        task: TaskStages,
        called: CalledModel,
        optimizer: Any,
        stages: Stages,
        counter: TensorCounter,
        grad_enabled: Callable[[], bool],
        stepped: Callable[[float], None],
        is_the_jobs: Callable[[Exception], bool],
    ) -> None:
        """Prepare to repeat the step that has just ended. Call this with the allocator's lock."""
        self._task, self._called, self._model, self._optimizer = task, called, called.module, weakref.ref(optimizer)
        self._grad_enabled, self._stepped, self._is_the_jobs = grad_enabled, stepped, is_the_jobs
        self._running_loop = getattr(sys.modules.get("_asyncio"), "_get_running_loop", bool)
        self._tensors, self._gradients = counter.tensors, counter.gradients_for(task.thread)
        allocator = stages.allocator
        self._stages, self._valid = stages, allocator.shortcut.valid
        self._around = [stages.records[name] for name in {name for _, name in task.own}]
        self._moves: list[tuple[str | None, str | None, StageRecord | None, list[_Limit], bytes]] = []
        self._page, self._words = stages.moments.page, stages.moments.words
        self._unused = [words for index, words in allocator.words if index not in allocator.gpus]
        self.has_stepped = False
        for before, after in _MOVES:
            record = stages.records[before] if before else None
            limits = []
            for index, gpu in allocator.gpus.items():
                known = [each.peaks.get(index, (0,))[0] for each in filter(None, [record, *self._around])]
                limits.append(
                    (
                        allocator.words[index][1],
                        min([gpu.hidden_bytes, *known]),
                        gpu,
                        ALLOCATED + min(index, MOST_GPUS - 1),
                    )
                )
            self._moves.append((before, after, record, limits, stage_bytes(task.own[-1][1] if task.own else after)))

    def repeats(self, event: int, subject: Any = None, args: Any = (), kwargs: Any = None) -> TaskStages | None:
        """Handle an event on the task's thread and return the task, or return None to leave it to `Detector`.

        It needs no lock: between each check that the shortcut still holds and what that allows, there is no call and no
        loop, and so no switch of threads.
        """
        task, stages, valid = self._task, self._stages, self._valid
        before, after, record, limits, stage = self._moves[event]
        thread = task.thread
        if task.detected != before or thread.in_call or not thread.sets_gradients:
            return None
        if (task.task_id or self._running_loop()) and current(thread) is not task:
            return None
        if event == MODEL_CALLED:
            if subject is not self._model() or not self._grad_enabled():
                return None
            if object.__getattribute__(subject, "__dict__").get("training") is not True:
                return None
        elif event >= STEP_BEGINS and (subject is not self._optimizer() or thread.in_backward):
            return None
        if self._unused and any(map(_PEAK, self._unused)):
            return None
        for words, limit, gpu, word in limits:
            if self not in valid or (peak := words[PEAK]) > limit:
                return None
            words[PEAK] = gpu.high_bytes = gpu.peak_at_cut_bytes = self._words[word] = words[CURRENT]
            if peak > gpu.unseen_peak_bytes:
                gpu.unseen_peak_bytes = peak
        now = monotonic()
        if self not in valid:
            return None
        seconds = now - stages.since
        if record:
            record.count += 1
            record.seconds += seconds
        stages.since = task.active_at = now
        self._page[STAGE] = stage
        stages.open = (task,) if after or self._around else ()
        task.detected, task.counted, task.stepping = after, False, event == STEP_BEGINS
        task.first, task.calls = self._called if event <= BACKWARD_BEGINS else None, 1
        for record in self._around:
            record.seconds += seconds
        try:
            if event == MODEL_CALLED:
                self._called.given(args, kwargs, True)
            elif event == BACKWARD_ENDS:
                for gradients in self._gradients:
                    gradients.follow(self._tensors)
            elif event == STEP_ENDS:
                self.has_stepped = True
                self._stepped(now)
        except Exception as error:
            if self._is_the_jobs(error):
                raise
        return task
