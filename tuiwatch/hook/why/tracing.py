"""This module makes one trace for `why`. Its own thread leads, and the job's tell it where stages and steps begin.

It adds the text of the job's lines, which only the job can read: it may be in a container, or in a notebook.
"""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import chain, islice
from operator import methodcaller
from time import monotonic, sleep, time
from typing import Any

from tuiwatch.hook import call_stack, threads
from tuiwatch.hook.allocator.history import MOST_EVENTS, MemoryHistory, Unavailable
from tuiwatch.hook.call_stack import Sources, cell_or_file
from tuiwatch.hook.state import State
from tuiwatch.hook.why.search import VariableSearch, holders_with_growth
from tuiwatch.model.holders import Cost, Holders, Mark, SourceLine, Trace
from tuiwatch.units import duration
from tuiwatch.wire.jobs import Reply, reply_line

_MOST_LINES = 5000
_FEW_S, _LONGEST_STAGE_S = 3.0, 30.0
_BOUNDARY_S, _ALLOCATOR_S = 0.5, 3.0
_POLL_S, _SLOW_POLL_S = 0.005, 0.05
_SEARCHES_AT_CALLS = (1, 2, 4, 16, 128)
_MOST_HOLDERS, _MOST_MARKS, _MOST_CALLS = 100, 20_000, 50
_LARGEST_SNAPSHOT_BYTES = 1 << 30


def _lines_of(sources: Sources, snapshot: Mapping[str, Any], more: Iterable[tuple[str, int]]) -> tuple[SourceLine, ...]:
    # A frame is one object wherever it occurs, so C alone can find the distinct ones.
    blocks = (segment["blocks"] for segment in snapshot["segments"])
    stacks = list(map(methodcaller("get", "frames", ()), chain(*snapshot["device_traces"], *blocks)))
    frames = list(chain.from_iterable(dict(zip(map(id, stacks), stacks, strict=True)).values()))
    distinct = dict(zip(map(id, frames), frames, strict=True)).values()
    places = {*more, *((frame["filename"], frame["line"]) for frame in distinct)}
    found = (SourceLine(file, line, code=text) for file, line in places if (text := sources.text(file, line)))
    return tuple(islice(found, _MOST_LINES))


class Cancelled(Exception):
    pass


class Tracing:
    """A `Tracing` is one trace. It takes no lock, so that a fork or a signal handler can come at any moment."""

    def __init__(
        self, torch: Any, state: State, history: MemoryHistory, stage: str | None, idle_level: str | None
    ) -> None:
        self._torch, self._state, self._history, self._stage = torch, state, history, stage
        self._idle_level = idle_level
        self.replies: deque[bytes] = deque()
        self.is_cancelled = self.is_over = False
        self._marks: deque[Mark] = deque(maxlen=_MOST_MARKS)
        self._calls: dict[tuple[SourceLine, ...], int] = {}
        self._searches: list[VariableSearch] = []
        self._wanted_searches: list[None] = []
        self._notes: list[str] = []
        self._on_move: Callable[[bool], None] = lambda _: None
        self._bounds: list[float] = []
        self._step, self._model_calls = state.progress.step, 0
        self._has_begun = self._is_recording = self._is_forking = self._is_done = self._has_history = False
        self._was_inside = self._is_whole = False
        self._began = self._paused_s = 0.0

    def run(self) -> None:
        try:
            subject = self._trace_stage(self._stage) if self._stage else self._trace_now()
            self._state.detector.listener = None
            with threads.collection_put_off():
                trace, pickled = self._traced(subject, self._snapshot(), time())
            trace = replace(trace, holders=self._holders(), notes=tuple(self._notes))
            self.replies.append(reply_line(Reply(trace=trace, snapshot_bytes=len(pickled))) + pickled)
        except Cancelled:
            pass
        finally:
            self._state.detector.listener = None
            self._cancel(self._searches)
            self._stop()
            while not self._has_searched():
                threads.rest(sleep, _POLL_S)
            self.is_over = True

    def say(self, reply: Reply) -> None:
        self.replies.append(reply_line(reply))

    def _trace_now(self) -> str:
        progress, pace = self._state.progress, self._state.progress.pace()
        step_s = (pace and pace.step_s) or 0.0
        if progress.step and progress.since_step_s < 3 * step_s + 1:
            self.say(Reply(f"Tracing the next whole step{f', of about {duration(step_s)}' if step_s > 1 else ''}…"))
            self._start(self._on_step)
            if self._wait(lambda: self._is_done, max(_FEW_S, 3 * step_s)):
                return f"step {self._step}"
            self._on_move = self._on_call
            self._bounds.clear()
            self._cancel(self._searches)
            self._search_soon()
            self._wait(lambda: False, _BOUNDARY_S)
        else:
            self.say(Reply(f"No step is being taken. Tracing {_FEW_S:.0f} s…"))
            self._start(self._on_call)
            self._search_soon()
            self._wait(lambda: False, _FEW_S - (time() - self._began))
        self._search_soon()
        return f"{time() - self._began:.1f} s with no step"

    def _trace_stage(self, name: str) -> str:
        stages = self._state.stages
        known = ", ".join([*filter(stages.is_shown, list(stages.records))][:12]) or "none"
        hint = "" if name in stages.records else f" It has not run yet. The stages so far: {known}."
        self._has_begun = self._was_inside = self._is_in_stage()
        self._listen(self._on_stage)
        traced_s = self._trace_next(name, hint)
        record = stages.records.get(name)
        if self._is_done and not self._is_whole and traced_s < _FEW_S and record and record.count > 1:
            # A stage's last moments say nothing of its high, and this one will come again.
            self._forget_stage()
            traced_s = self._trace_next(name, hint)
        if self._is_done:
            return name if self._is_whole else f"the last {traced_s:.1f} s of {name}"
        self._on_move = self._on_call
        self._search_soon()
        return f"{time() - self._began:.1f} s of {name}"

    def _trace_next(self, name: str, hint: str) -> float:
        """Trace the stage from now or from when it begins, and return for how long."""
        stages = self._state.stages
        if not self._has_begun:
            self.say(Reply(f"Waiting for {name} to begin.{hint}"))
        self._wait(lambda: self._has_begun, float("inf"), _SLOW_POLL_S)
        self._start(self._on_stage)
        self.say(Reply(f"Tracing {name}…"))

        def has_come_to_rest() -> bool:
            is_quiet = min(stages.quiet_s, time() - self._began) > _FEW_S
            return is_quiet and not any(task.own or task.is_inside for task in stages.open)

        self._wait(lambda: self._is_done or has_come_to_rest(), _LONGEST_STAGE_S)
        return (self._bounds[1] if self._is_done else time()) - self._began

    def _forget_stage(self) -> None:
        self._is_recording = False
        self._cancel(self._searches)
        self._stop()
        self._bounds.clear()
        self._is_done, self._model_calls = False, 0
        self._has_begun = False  # This comes last, since it lets the job's threads begin the next trace.

    def _start(self, on_move: Callable[[bool], None]) -> None:
        if self._state.cuda.ready():
            try:
                self._history.record("all", _ALLOCATOR_S)
                self._has_history = True
            except Unavailable as reason:
                self._notes.append(f"Source lines cannot be shown: {reason}.")
        self._began, self._step = time(), self._state.progress.step
        last = self._marks.pop() if self._marks else Mark(0, self._state.stages.current)
        self._marks.clear()
        self._marks.append(last)
        self._listen(on_move)
        self._is_recording = True

    def _stop(self) -> None:
        while self._history.level not in (None, self._idle_level):
            try:
                self._history.record(self._idle_level, _ALLOCATOR_S)
            except Unavailable:
                threads.rest(sleep, _SLOW_POLL_S)

    def _listen(self, on_move: Callable[[bool], None]) -> None:
        self._on_move, self._state.detector.listener = on_move, self._moved
        self._state.allocator.shortcut.invalidate()

    def _wait(self, is_met: Callable[[], bool], most_s: float, poll_s: float = _POLL_S) -> bool:
        deadline = monotonic() + most_s
        while not (met := is_met()) and (monotonic() < deadline or self._is_forking) and not self.is_cancelled:
            threads.rest(sleep, poll_s)
        if self.is_cancelled:
            raise Cancelled
        return met

    def _search_soon(self) -> None:
        """Search at the next call of a model, when few passing tensors are alive, or failing that from this thread."""
        self._wanted_searches.append(None)
        patience_s = _BOUNDARY_S if self._state.progress.since_active_s < _FEW_S else 0
        self._wait(lambda: not self._wanted_searches and not self._is_forking, patience_s)
        self._on_call(True)

    def _search(self) -> None:
        began, self._is_forking = monotonic(), True
        try:
            if self._state.allocator.gpus:
                self._cancel(self._searches[:-1])  # Only the last two are compared.
                (search := VariableSearch(self._torch, self._state)).start()
                self._searches.append(search)
                search.is_cancelled = self.is_cancelled
        finally:
            self._paused_s += monotonic() - began
            self._is_forking = False

    def _cancel(self, searches: list[VariableSearch]) -> None:
        for search in searches:
            search.is_cancelled = True

    def _has_searched(self) -> bool:
        return all(each.is_over for each in self._searches)

    def _holders(self) -> tuple[Holders, ...]:
        if not self._wait(self._has_searched, 1.0):
            self.say(Reply("Searching a copy of the job for variables…"))
            self._wait(self._has_searched, float("inf"), _SLOW_POLL_S)
        searches = [each for each in self._searches if not each.is_cancelled]
        results = [each.result for each in searches if each.result]
        if failure := next((each.failure for each in searches if each.failure), None):
            self._notes.append(f"{'Growth is' if results else 'Variables are'} not shown: {failure}.")
        return holders_with_growth(results, _MOST_HOLDERS)

    # The methods from here to `_on_stage` run on the job's threads.

    def _moved(self, is_model_call: bool) -> None:
        state, marks = self._state, self._marks
        task, stage = state.detector.task(), state.stages.current
        last, call = marks[-1] if marks else None, None
        if task.detected == "backward":
            if last and last.backward_call is not None:
                call = last.backward_call
            else:
                call = self._backward_call()
                if last and last.stage in (None, "eval") and task.before_backward == "forward":
                    marks[-1] = Mark(last.time, "forward")
        if last is None or (stage, call) != (last.stage, last.backward_call):
            marks.append(Mark(time(), stage, call))
        self._on_move(is_model_call)

    def _backward_call(self) -> int:
        stack = tuple(SourceLine(each.code.co_filename, each.number, each.code.co_name) for each in call_stack.stack())
        return (
            self._calls.setdefault(stack, len(self._calls))
            if len(self._calls) < _MOST_CALLS
            else self._calls.get(stack, 0)
        )

    def _on_call(self, is_model_call: bool) -> None:
        if is_model_call and self._wanted_searches and not self._is_forking:
            self._is_forking = True
            self._wanted_searches.clear()
            self._search()

    def _on_step(self, _: bool) -> None:
        if (step := self._state.progress.step) != self._step and len(self._bounds) < 2 and not self._is_forking:
            self._step = step
            self._bounds.append(time())
            self._search()
            self._is_done = len(self._bounds) > 1

    def _is_in_stage(self) -> bool:
        tasks = self._state.stages.open
        return any(self._stage in (task.detected, task.part, *(name for _, name in task.own[:])) for task in tasks)

    def _on_stage(self, is_model_call: bool) -> None:
        is_inside = self._is_in_stage()
        has_entered, self._was_inside = is_inside and not self._was_inside, is_inside
        if has_entered and not self._has_begun:
            self._has_begun, began = True, monotonic()
            while not (self._is_recording or self.is_over) and monotonic() < began + _BOUNDARY_S:
                sleep(_POLL_S)
            self._is_whole = self._is_recording
            self._paused_s += monotonic() - began
        if not self._is_recording or self._bounds:
            return
        self._model_calls += is_model_call
        if not is_inside:
            self._bounds += [self._began, time()]
            if all(each.is_cancelled for each in self._searches):
                self._search()
            self._is_done = True
        elif is_model_call and self._model_calls in _SEARCHES_AT_CALLS:
            self._search()

    def _snapshot(self) -> dict[str, Any] | None:
        if not self._has_history:
            return None
        if self._history.is_the_jobs:
            self._notes.append("The job records its own history. It was read, and left as it is.")
        elif self._history.level != "all":
            self._notes.append(
                "Source lines cannot be shown: the job turned PyTorch's memory history off during the trace."
            )
            return None
        began = monotonic()
        try:
            return self._history.snapshot(_ALLOCATOR_S)
        except Unavailable as reason:
            self._notes.append(f"Source lines cannot be shown: {reason}.")
            return None
        finally:
            self._paused_s += monotonic() - began

    def _traced(self, subject: str, snapshot: dict[str, Any] | None, ended: float) -> tuple[Trace, bytes]:
        """Return the trace without its variables and notes, and the pickled snapshot."""
        self._stop()
        began, sources = monotonic(), Sources(self._state.started)
        texts = (
            _lines_of(sources, snapshot, ((each.file, each.line) for call in self._calls for each in call))
            if snapshot
            else ()
        )
        pickled = pickle.dumps({key: snapshot[key] for key in ("segments", "device_traces")}, 4) if snapshot else b""
        if len(pickled) > _LARGEST_SNAPSHOT_BYTES:
            pickled = b""
            self._notes.append("Source lines cannot be shown: the job's own history is over 1 GiB.")
        if sources.edited:
            self._notes.append(f"{min(sources.edited)} has changed since the job began, so its text is left out.")
        start, end = self._bounds if len(self._bounds) == 2 else (self._began, ended)
        trace = Trace(
            subject,
            start,
            end,
            Cost(round(ended - self._began, 3) * self._has_history, round(self._paused_s + monotonic() - began, 3)),
            tuple(self._marks),
            tuple(self._calls),
            texts,
            most_events=None if snapshot is None or self._history.is_the_jobs else MOST_EVENTS,
            cells={each.file: name for each in texts if (name := cell_or_file(each.file)) != each.file},
            has_older_lines=snapshot is not None and (bool(self._idle_level) or self._history.is_the_jobs),
        )
        return trace, pickled
