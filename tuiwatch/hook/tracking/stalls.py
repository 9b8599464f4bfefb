"""This module finds what a job whose steps have stopped is waiting for, and whether that makes it a stall.

Before a job has shown its pace, a long wait is ordinary: for a download, for input, or in a server for a request. So
there it counts only if the job waits for itself: in a collective, for its loader, or anywhere once it means to train.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from time import monotonic, time
from typing import Any, NamedTuple

from tuiwatch.allocation_lines import is_above_torch, is_users_file, users_place
from tuiwatch.hook import internals
from tuiwatch.hook.call_stack import Sources, thread_stacks
from tuiwatch.hook.identity import has_process_group
from tuiwatch.hook.tracking import steps
from tuiwatch.hook.tracking.loader_workers import workers_at_work
from tuiwatch.model.ending import Collective, Stall
from tuiwatch.model.holders import SourceLine, ThreadStack

_MOST_THREADS, _MOST_FRAMES = 6, 60
_COLLECTIVES, _LOADER = "/torch/distributed/distributed_c10d.py", "/torch/utils/data/dataloader.py"
_OUTSIDE = re.compile(r"/(socket|ssl|selectors|subprocess|cmd|getpass)\.py$|/(filelock|zmq|grpc|asyncio|uvloop)/")
_POOLS = re.compile(r"/concurrent/futures/_base\.py$|/multiprocessing/(pool|popen_\w+)\.py$|/joblib/")
_READS_OUTSIDE = re.compile(r"\b(input\(|stdin\b|stdout\b|recv\w*\(|flock\(|lockf\(|system\()")


class StartUp(NamedTuple):
    """A `StartUp` holds what is known of a job that has taken too few steps to have a pace."""

    means_to_train: bool
    has_trained: bool
    has_evaluated: bool
    is_rank: bool


class StallCheck:
    def __init__(self, torch: Any, started: float) -> None:
        self._torch, self._started = torch, started
        self.stall: Stall | None = None
        self._found: Stall | None = None
        self._looked_at = 0.0
        self._is_in_one_call = False

    def update(self, stopped: Stall | None, start_up: StartUp | None) -> None:
        """Describe a pause in the job's work, or forget the last. Only the publisher thread calls this."""
        before = self._found if stopped and self._found and abs(self._found.since - stopped.since) <= 1 else None
        if stopped is None:
            self.stall = self._found = None
            return
        if before is None or monotonic() - self._looked_at > steps.STALL_S / (1 if self._is_in_one_call else 6):
            self._found, self._looked_at = self._described(before or stopped), monotonic()
            # NCCL spins while it waits. That is no work if the main thread has not moved from an old collective.
            is_recorded = self._found.collective is not None and self._found.collective.number is not None
            self._is_in_one_call = is_recorded and before is not None and before.threads[:1] == self._found.threads[:1]
        assert self._found
        stall = replace(self._found, is_cpu_busy=stopped.is_cpu_busy and not self._is_in_one_call)
        self.stall = _at_start_up(stall, start_up) if start_up else stall

    def _described(self, stall: Stall) -> Stall:
        main, *others = thread_stacks(sources := Sources(self._started)) or [ThreadStack("", ())]
        is_loading = any(_is_in(each.frames, _LOADER) for each in (main, *others))
        worker = next(iter(workers_at_work(sources)), None) if is_loading else None
        collective = None if _is_in(main.frames, _LOADER) else self._collective(main.frames, sources)
        telling = [each for each in others if _waits_outside(each.frames) or _has_own_code(each.frames)]
        threads = tuple(replace(each, frames=each.frames[:_MOST_FRAMES]) for each in (main, *telling)[:_MOST_THREADS])
        place, innermost = users_place(main.frames), next(iter(main.frames), None)
        return Stall(stall.since, place, innermost, threads=threads, collective=collective, worker=worker)

    def _collective(self, frames: Sequence[SourceLine], sources: Sources) -> Collective | None:
        """Return the oldest collective that has long been unfinished, or else the one that the main thread is in."""
        called = next((each.function for each in reversed(frames) if each.file.endswith(_COLLECTIVES)), None)
        entries = [*internals.recorded_collectives(self._torch)] if has_process_group() else []
        unfinished = (each for each in entries if not each.get("retired") and each.get("state") != "completed")
        old = (each for each in unfinished if time() - each.get("time_created_ns", 0) / 1e9 > steps.STALL_S / 2)
        if (entry := min(old, key=lambda each: each.get("time_created_ns", 0), default=None)) is None:
            return Collective(called, users_place(frames)) if called else None
        began = [sources.line(each["filename"], each["line"], each["name"]) for each in entry.get("frames", ())]
        name = next((each.function for each in reversed(began) if each.file.endswith(_COLLECTIVES)), None)
        name = name or str(entry.get("profiling_name", "a collective")).rpartition(":")[2].strip("_")
        number = entry.get("p2p_seq_id" if entry.get("is_p2p") else "collective_seq_id")
        group = None if entry.get("is_p2p") else str(entry.get("process_group", [""])[0])
        calls = sum(each.get("frames") == entry.get("frames") for each in entries) if began else None
        return Collective(name, users_place(began) or users_place(frames), number, group, calls)


def _at_start_up(stall: Stall, start_up: StartUp) -> Stall | None:
    main = stall.threads[0].frames
    if stall.collective:
        is_a_server = start_up.has_evaluated and not start_up.means_to_train
        return None if stall.is_cpu_busy and is_a_server else stall
    if stall.is_cpu_busy:
        return None
    if stall.worker:
        return None if _waits_outside(stall.worker.frames) else stall
    # A logging library's threads always wait for the network. Only the job's own threads tell of a download.
    own = (
        each
        for each in stall.threads[1:]
        if not start_up.means_to_train or any(is_users_file(line.file) for line in each.frames)
    )
    if any(map(_waits_outside, (main, *(each.frames for each in own)))):
        return None
    may_poll = not start_up.has_trained and bool(main) and "sleep(" in main[0].code
    if (start_up.means_to_train and not may_poll) or _is_in(main, _LOADER):
        return stall
    return replace(stall, may_be_idle=True) if start_up.is_rank else None


def _is_in(frames: Sequence[SourceLine], file: str) -> bool:
    return any(each.file.endswith(file) for each in frames)


def _has_own_code(frames: Sequence[SourceLine]) -> bool:
    return any(is_above_torch(each.file) and "/tqdm/" not in each.file for each in frames)


def _waits_outside(frames: Sequence[SourceLine]) -> bool:
    """Tell whether a thread waits for the network, a person, another program, or a pool that may wait for those."""
    if any(_POOLS.search(each.file) for each in takewhile(lambda line: not is_users_file(line.file), frames[:4])):
        return True
    if not frames or any("/multiprocessing/" in each.file for each in frames[:2]):
        return False
    return bool(_OUTSIDE.search(frames[0].file) or _READS_OUTSIDE.search(frames[0].code))
