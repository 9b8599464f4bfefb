"""This module tracks which stages are open, each one's peak, count and time, and the job's log of events.

A device has one peak. While stages of several threads or tasks are open on it, each one's own is known only to lie
between the least that the device held meanwhile and that peak.
"""

import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from time import monotonic, time

from tuiwatch.hook.allocator.peaks import AllocatorPeaks, PeakSpan
from tuiwatch.hook.endings.last_moments import LastMoments, stage_bytes
from tuiwatch.hook.models.registry import elements
from tuiwatch.hook.thread_state import StageRecord, TaskStages
from tuiwatch.hook.tracking.steps import StepCounter
from tuiwatch.model.holders import TensorShape
from tuiwatch.model.job import SAME_PEAK_RATIO, Allocator, Event, Reading, Stage
from tuiwatch.wire.last_moments import ALLOCATED, MOST_GPUS, PEAK, STAGE

_MOST_OF_A_KIND = 50
_TRAIL_S = 160
# Names such as f"epoch {n}" must not grow the hook without end.
_MOST_NAMES = 100
_OVERFLOW = "(other stages)"
_RECENT_TICKS = 2
_CROWD = 8
BACKWARD_IS_LATE_S = 1.0
GENERATE = "generate"


class EventLog:
    """An `EventLog` keeps the last events, and a trail of readings for viewers who come late."""

    def __init__(self) -> None:
        self._events: list[Event] = []
        self.highest: dict[int, int] = {}
        self._marked: dict[int, Event] = {}
        self._trail: deque[tuple[Reading, ...]] = deque(maxlen=_TRAIL_S)
        self._trail_second = 0

    @property
    def events(self) -> tuple[Event, ...]:
        return tuple(self._events)

    @property
    def trail(self) -> tuple[Reading, ...]:
        return tuple(reading for readings in tuple(self._trail) for reading in readings)

    def add(self, event: Event) -> None:
        """Add an event. Each kind has its own bound, so that a flood of one cannot push out another."""
        same_kind = [each for each in self._events if each.kind == event.kind]
        if len(same_kind) >= _MOST_OF_A_KIND:
            self._events.remove(same_kind[0])
        self._events.append(event)

    def peak(
        self, index: int, size_bytes: int, step: int | None, stage: str | None, inputs: tuple[TensorShape, ...]
    ) -> None:
        """Record a new high. One that only edges past the last takes its place."""
        self.highest[index] = size_bytes
        event = Event("peak", time(), step, stage, f"cuda:{index}", size_bytes, inputs=inputs)
        last = self._marked.get(index)
        if last and last.stage == stage and size_bytes < (last.bytes or 0) * SAME_PEAK_RATIO and last in self._events:
            self._events.remove(last)
        self._marked[index] = event
        self.add(event)

    def amend(self, change: Callable[[Event], Event]) -> None:
        self._events[:] = map(change, self._events)

    def relabel(self, since: float, stage: str) -> None:
        for place in reversed(range(len(self._events))):
            if (event := self._events[place]).time < since:
                break
            self._events[place] = replace(event, stage=stage)

    def sample(self, devices: Iterable[Allocator]) -> None:
        now = time()
        if int(now) != self._trail_second:
            self._trail_second = int(now)
            peaks = ((each, each.recent_peak_bytes or each.allocated_bytes) for each in devices)
            self._trail.append(tuple(Reading(round(now, 1), on.device, peak, on.reserved_bytes) for on, peak in peaks))


class Stages:
    def __init__(
        self, allocator: AllocatorPeaks, event_log: EventLog, progress: StepCounter, moments: LastMoments
    ) -> None:
        self.allocator, self._event_log, self._progress, self.moments = allocator, event_log, progress, moments
        self.left_by_error: tuple[int, int, str | None] = 0, 0, None
        """This is the id of the last error that has left a user's stage, its step, and the stage in which it arose."""
        self.records: dict[str, StageRecord] = {}
        self.models: dict[str, bool] = {}
        """This tells whether each evaluated model stands alone, which a decoder after its encoder does not."""
        self.since = monotonic()
        self._recent: deque[dict[int, int]] = deque([{}], maxlen=_RECENT_TICKS + 1)
        self._last_spans: list[PeakSpan] | None = None
        self._least_held: dict[int, int] | None = None
        """This is the least that each device has held since stages began to overlap."""
        self.open: tuple[TaskStages, ...] = ()
        """These tasks are in a stage. The last is the latest to have moved."""
        self.overlaps = 0
        self.on_switch: Callable[[TaskStages], object] | None = None
        self.on_peaks: Callable[[list[PeakSpan]], None] | None = None

    @property
    def current(self) -> str | None:
        return tasks[-1].stage if (tasks := self.open) else None

    @property
    def quiet_s(self) -> float:
        return monotonic() - self.since

    @property
    def has_seen_any(self) -> bool:
        return self._last_spans is not None

    def in_backward(self) -> TaskStages | None:
        return next((each for each in reversed(self.open) if each.is_inside and each.thread.in_backward), None)

    def switch(self, task: TaskStages, detected: str | None, *, resumed: bool = False) -> list[PeakSpan]:
        """End the task's detected stage and begin another. Return the peaks of the stretch that has ended."""
        with self.allocator.lock:
            self.allocator.shortcut.invalidate()  # Until this call, the shortcut may change `open` without the lock.
            if self.on_switch:
                self.on_switch(task)
            if task.own or task.within or task.so_far or task.parts or (self.open and self.open != (task,)):
                spans = self._cut(task)
                self._commit(self.records, task)
                task.detected, task.so_far = detected, None
                _start_parts(task, goes_on=resumed and detected == "eval")
                self._place(task)
            else:  # This does the same for the commonest case, in a fraction of the time.
                spans, now = self.allocator.cut(), monotonic()
                self._note_peaks(spans, now)
                self.allocator.note_peak_without_trials(spans, is_repeat=task.detected in self.records)
                if name := task.detected:
                    record = self.records.get(name) or self.records.setdefault(name, StageRecord())
                    record.count += not task.counted
                    if self.open:
                        record.credit(spans, now - self.since, self._progress.step)
                self.since = task.active_at = now
                self._last_spans, self._least_held = spans, None
                task.detected, self.open = detected, (task,) if detected else ()
                self.moments.page[STAGE] = stage_bytes(detected)
            task.counted, task.began = resumed, time()
            return spans

    def split(self, task: TaskStages) -> list[PeakSpan]:
        """End the stretch, and go on in the same stage."""
        with self.allocator.lock:
            spans = self._cut(task)
            self._place(task)
            return spans

    def begin_part(self, task: TaskStages, name: str) -> None:
        """Go on with the task's evaluation, and credit it from now on to this row too."""
        with self.allocator.lock:
            if task.part:
                self.split(task)
            task.part, task.part_is_shown = name, self.is_shown(name)
            task.parts.setdefault(name, StageRecord()).count += 1
            self.moments.page[STAGE] = stage_bytes(self.current)

    def is_shown(self, name: str) -> bool:
        """Tell whether a row is listed. The models get rows only if several of them stand alone."""
        return name not in self.models or sum(self.models.values()) > 1

    def resume(self, task: TaskStages) -> None:
        """Go on with the task's pass, after other tasks may have run."""
        task.active_at = monotonic()
        if self.open != (task,):
            self.split(task)

    def relabel(self, task: TaskStages, detected: str) -> None:
        """Rename the task's open pass, which has turned out to be another stage."""
        with self.allocator.lock:
            if not task.own and self.open in ((), (task,)):
                self._event_log.relabel(task.began, detected)
            task.detected, task.counted = detected, task.counted and task.detected is not None
            for name in task.parts.keys() - self.records.keys():
                self.models.pop(name, None)
            generation = {GENERATE: task.parts[GENERATE]} if GENERATE in task.parts else {}
            _start_parts(task, goes_on=task.part == GENERATE)
            task.parts = generation
            if not self.open:
                self._place(task)
            self.moments.page[STAGE] = stage_bytes(self.current)

    def enter(self, task: TaskStages, token: object, name: str, detected: str | None, *, counts: bool) -> None:
        with self.allocator.lock:
            self.switch(task, detected, resumed=True)
            name = name if name in self.records or len(self.records) < _MOST_NAMES else _OVERFLOW
            self.records.setdefault(name, StageRecord()).count += counts
            task.own.append((token, name))
            self._place(task)

    def leave(self, task: TaskStages, token: object, detected: str | None) -> None:
        """End a user's stage. A generator's need not end in order, nor on the thread on which it began."""
        with self.allocator.lock:
            if (error := id(sys.exc_info()[1]), self._progress.step) != self.left_by_error[:2]:
                self.left_by_error = error, self._progress.step, task.stage
            for owner in (task, *self.open):
                for place in reversed(range(len(owner.own))):
                    if owner.own[place][0] is token:
                        self.switch(owner, detected if owner is task else owner.detected, resumed=True)
                        del owner.own[place]
                        self._place(owner)
                        return

    def look(self, *, may_wait: bool = True) -> list[PeakSpan]:
        with self.allocator.lock:
            spans = self.allocator.look(may_wait=may_wait)
            self._note_peaks(spans, monotonic())
            for index, gpu in self.allocator.gpus.items():
                if gpu.unseen_peak_bytes > self._recent[-1].get(index, 0):
                    self._recent[-1][index] = gpu.unseen_peak_bytes
                gpu.unseen_peak_bytes = 0
            return spans

    def rows(self, spans: list[PeakSpan]) -> tuple[Stage, ...]:
        """List every stage, including the open ones as these spans show them. Call this with the lock."""
        records = {name: StageRecord().add(record) for name, record in self.records.items()}
        for task, stretch in self._credit(records, spans, monotonic()):
            self._commit(records, task)
            for name in (task.detected, task.part):
                if name and not _has_user_stage(task, name):
                    records[name].add(stretch)
        return tuple(stage for name, record in records.items() if self.is_shown(name) for stage in _rows(name, record))

    def tick(self) -> None:
        self._recent.append({})

    def recent_peak_bytes(self, index: int) -> int | None:
        return max((highs[index] for highs in tuple(self._recent) if index in highs), default=None)

    def _cut(self, by: TaskStages) -> list[PeakSpan]:
        spans, now = self.allocator.cut(), monotonic()
        self._note_peaks(spans, now)
        self.allocator.note_peak_without_trials(spans, is_repeat=by.detected in self.records)
        for task, stretch in self._credit(self.records, spans, now):
            if task.part:
                task.parts[task.part].add(stretch)
            if not (task.part and _has_user_stage(task, "eval")):
                task.so_far = task.so_far.add(stretch) if task.so_far else stretch
        self.since = by.active_at = now
        held = self._held() if len(self.open) > 1 else {}
        self._last_spans = spans
        self._least_held = {index: min(size, held.get(index, size)) for index, _, _, size in spans}
        for task in self.open:
            if task is not by and not _is_at_work(task, now):
                # What follows a thread's last call belongs to its pass only until another thread moves.
                self._commit(self.records, task)
                task.so_far, task.counted = None, True
                _start_parts(task, goes_on=True)
                self.open = tuple(each for each in self.open if each is not task)
        return spans

    def _held(self) -> dict[int, int]:
        return self._least_held or {span.device: span.allocated_bytes for span in self._last_spans or ()}

    def _place(self, task: TaskStages) -> None:
        others = [each for each in self.open if each is not task]
        self.open = (*others, task) if task.own or task.detected else tuple(others)
        self.moments.page[STAGE] = stage_bytes(self.current)

    def _commit(self, records: dict[str, StageRecord], task: TaskStages) -> None:
        if task.detected and not _has_user_stage(task, task.detected):
            record = records.get(task.detected) or records.setdefault(task.detected, StageRecord())
            record.count += not task.counted
            if task.so_far:
                record.add(task.so_far)
        for name, so_far in task.parts.items():
            if not _has_user_stage(task, name):
                records.setdefault(name, StageRecord()).add(so_far)

    def _credit(
        self, records: dict[str, StageRecord], spans: list[PeakSpan], now: float
    ) -> list[tuple[TaskStages, StageRecord]]:
        """Credit the stretch to the user's own stages, and return it for each detected one."""
        detected, seconds, step = [], now - self.since, self._progress.step
        users = self._users(spans) if len(self.open) > 1 else None
        tasks = self.open if len(self.open) < _CROWD else self._credit_crowd(records, spans, seconds)
        for task in tasks:
            own = spans if users is None else [*self._share(task, spans, users)]
            for name in {name for _, name in task.own}:
                records[name].credit(own, seconds, step)
            if task.detected and (task.part or not _has_user_stage(task, task.detected)):
                (stretch := StageRecord()).credit(own, seconds, step)
                detected.append((task, stretch))
        return detected

    def _credit_crowd(self, records: dict[str, StageRecord], spans: list[PeakSpan], seconds: float) -> list[TaskStages]:
        """Deal by name with the tasks that are only in their own stages, and return the rest."""
        parents = {each for task in self.open for each in task.within}
        rest = [task for task in self.open if task.detected or task in parents]
        if len(rest) + 1 >= len(self.open):
            return list(self.open)
        crowd = (task.own for task in self.open if not (task.detected or task in parents))
        bounds = [self._as_bound(span) for span in spans]
        for name, count in Counter(name for own in crowd for name in {name for _, name in own}).items():
            records[name].credit(bounds, seconds * count, self._progress.step)
        return rest

    def _users(self, spans: list[PeakSpan]) -> dict[int, list[TaskStages]]:
        """List the tasks that may use each device. A model stays with its weights, and a user's stage may use any."""
        devices = {each: each.last_called.devices() for each in self.open if each.last_called and not each.own}
        return {
            index: [task for task in self.open if (own := devices.get(task)) is None or index in own]
            for index, *_ in spans
        }

    def _share(self, task: TaskStages, spans: list[PeakSpan], users: dict[int, list[TaskStages]]) -> Iterator[PeakSpan]:
        for span in spans:
            if task.own or task in users[span.device]:
                yield span if all(_is_nested(task, each) for each in users[span.device]) else self._as_bound(span)

    def _as_bound(self, span: PeakSpan) -> PeakSpan:
        self.overlaps += 1
        return span._replace(least_peak_bytes=min(span.allocated_bytes, self._held().get(span.device, 0)))

    def _inputs(self) -> tuple[TensorShape, ...]:
        """Return the open pass's inputs. A loop of calls is not cut between them, so its largest stand for it."""
        if not ((tasks := self.open) and (called := (task := tasks[-1]).latest)):
            return ()
        earlier = called.largest.get(task.latest_has_grad, ()) if task.calls > 1 else ()
        return called.described(max(called.last, earlier, key=elements))

    def _note_peaks(self, spans: list[PeakSpan], now: float) -> None:
        if self.on_peaks:
            self.on_peaks(spans)
        recent = self._recent[-1]
        for index, least, _, allocated in spans:
            if index < MOST_GPUS:
                self.moments.words[ALLOCATED + index] = allocated
            if least > self._event_log.highest.get(index, 0):
                self.moments.note_memory(PEAK, index, least)
                self._event_log.peak(index, least, self._progress.step, self.current, self._inputs())
            # A stretch that has lasted long may have had its peak long ago.
            high = least if now - self.since < 2 else allocated
            if high > recent.get(index, 0):
                recent[index] = high


def _is_at_work(task: TaskStages, now: float) -> bool:
    awaits_backward = task.with_grad and now - task.active_at < BACKWARD_IS_LATE_S
    return bool(task.own) or task.is_inside or awaits_backward


def _is_nested(one: TaskStages, other: TaskStages) -> bool:
    """Tell whether one task began inside the other's stage, which then holds its stages as it would a function's."""
    return one is other or (one in other.within and not one.detected) or (other in one.within and not other.detected)


def _has_user_stage(task: TaskStages, name: str) -> bool:
    return any(own == name for each in (task, *task.within) for _, own in each.own)


def _start_parts(task: TaskStages, *, goes_on: bool) -> None:
    """Forget what the task's parts have gathered, and unless it goes on, which of them is running."""
    if not goes_on:
        task.part, task.part_is_shown, task.part_at = None, False, {}
    task.parts = {task.part: StageRecord()} if task.part else {}


def _rows(name: str, record: StageRecord) -> Iterator[Stage]:
    # More digits would only swell a recording.
    seconds = float(f"{record.seconds:.4g}")
    if not record.peaks:
        yield Stage(name, "cpu", count=record.count, seconds=seconds)
    for index, (least, most, step) in sorted(record.peaks.items()):
        yield Stage(name, f"cuda:{index}", least, most if most > least else None, step, record.count, seconds)
