"""This module answers viewers' requests for stacks, layers and traces, and finds the lines that an OOM lists."""

import os
from contextlib import suppress
from dataclasses import replace
from time import monotonic, sleep
from typing import Any

from tuiwatch.allocation_lines import Allocation, Stack, by_line, folded, live_blocks, python_stack
from tuiwatch.hook import threads
from tuiwatch.hook.allocator.history import MemoryHistory, Unavailable
from tuiwatch.hook.call_stack import Sources, error_text, thread_stacks
from tuiwatch.hook.state import State
from tuiwatch.hook.tracking.loader_workers import workers_at_work
from tuiwatch.hook.why.tracing import Tracing
from tuiwatch.model.holders import AllocationLine, ProcessStacks, ThreadStack
from tuiwatch.wire.jobs import HookRequest, Reply, reply_line

_BRIEF_S, _EXIT_WAIT_S = 0.1, 2.0
_OOM_LINES = 8


class Answers:
    def __init__(self, torch: Any, state: State) -> None:
        self._torch, self._state, self._history = torch, state, MemoryHistory(torch, state.cuda)
        self._tracing: Tracing | None = None
        self._keeps_lines = self._is_closed = False
        self._before: set[tuple[int, int]] = set()

    def begin(self, request: HookRequest) -> Tracing | bytes:
        """Return the whole reply to a request, or the trace that will give it. The publisher thread calls this."""
        if request.ask == "stacks":
            main, *others = thread_stacks(sources := Sources(self._state.started)) or [ThreadStack("", ())]
            workers = (ThreadStack(each.title, each.frames) for each in workers_at_work(sources))
            return reply_line(Reply(stacks=(ProcessStacks(os.getpid(), (main, *workers, *others)),)))
        if request.ask == "layers":
            self._state.detector.layer_activations.request()
            return reply_line(Reply())
        if self._is_closed or (self._tracing and not self._tracing.is_over):
            return reply_line(Reply(refusal="it is already being traced for another viewer", is_busy=True))
        idle_level = "state" if self._keeps_lines else None
        self._tracing = tracing = Tracing(self._torch, self._state, self._history, request.stage, idle_level)

        def work() -> None:
            try:
                tracing.run()
            except Exception as error:
                tracing.say(Reply(refusal=f"the trace failed ({error_text(error)})"))

        try:
            threads.start(work)
        except RuntimeError:
            tracing.is_over = True
            return reply_line(Reply(refusal="it could not start a thread"))
        return tracing

    def close(self) -> None:
        """End any trace. A thread that is inside torch, or asks for the GIL, can abort Python as it shuts down."""
        self._is_closed = True
        self.end_trace()
        if self._history.level:
            with suppress(Unavailable):
                self._history.record(None, _BRIEF_S)

    def end_trace(self) -> None:
        if tracing := self._tracing:
            tracing.is_cancelled, deadline = True, monotonic() + _EXIT_WAIT_S
            while not tracing.is_over and monotonic() < deadline:
                sleep(0.005)

    def keep_lines(self) -> None:
        """Remember which line made each tensor, from now on or from when CUDA starts."""
        self._keeps_lines, self._state.detector.notes_backward_calls = True, True
        if self._state.cuda.ready():
            self.cuda_started()

    def cuda_started(self) -> None:
        if not self._keeps_lines or self._history.level:
            return
        self._state.allocator.prepare()
        try:
            self._history.record("state", 1.0)
            if self._state.devices(may_wait=True):
                blocks = live_blocks(self._history.snapshot(1.0)["segments"])
                self._before = {(address, block["requested_size"]) for address, block in blocks}
        except Unavailable as reason:
            self._state.notes[f"An OOM will not list the lines that allocated memory: {reason}."] = None

    def live_lines(self) -> dict[str, tuple[AllocationLine, ...]]:
        """Return, by device, the lines that made the tensors which are alive now, if the job keeps lines."""
        if not (self._keeps_lines and self._history.level):
            return {}
        call = self._state.detector.last_backward_call
        backward: Stack = tuple((each.code.co_filename, each.number, each.code.co_name) for each in call)
        allocations: dict[str, list[Allocation]] = {}
        with suppress(Unavailable), threads.collection_put_off():
            for segment in self._history.snapshot(_BRIEF_S)["segments"]:
                own = allocations.setdefault(f"cuda:{segment['device']}", [])
                for address, block in live_blocks([segment]):
                    size, stack = block["requested_size"], python_stack(block.get("frames", ()))
                    if stack or (address, size) in self._before:
                        own.append(Allocation(size, stack or None))
                    else:
                        own.append(Allocation(size, backward, "backward" if backward else None))
        source = Sources(self._state.started).line
        lines = {device: folded(by_line(own, source), _OOM_LINES) for device, own in allocations.items()}
        return {device: tuple(replace(line, beneath=line.beneath[:6]) for line in own) for device, own in lines.items()}
