"""This module adds what a hook cannot see: how busy its GPUs are, whether a stall is real, and who killed it."""

import time
from collections import deque
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tuiwatch.collect.host.processes import ProcessFacts
from tuiwatch.model.ending import Ending
from tuiwatch.model.frame import Frame, Process
from tuiwatch.model.job import Job
from tuiwatch.system import cgroups

_BUSY_SAMPLES = 10
# A hook tells of its steps about once a second.
_LATE_S = 1.5

_IDLE_PERCENT, _PINNED_PERCENT = 2, 95
# Work leaves gaps, into which a sample may fall.
_WORK_GAP_S = 10.0

# The kernel's count of OOM kills rises before the signal is sent, and a large process takes a moment to die.
_DYING_S = 3.0
_LOST_WORKER = "is killed by signal: Killed"


@dataclass(slots=True, eq=False, repr=False)
class _BusyReadings:
    step: int | None
    stepped_at: float
    stepping: deque[int] = field(default_factory=lambda: deque(maxlen=_BUSY_SAMPLES))
    since_step: list[int] = field(default_factory=list)
    """These count only if the next step comes in time, since a checkpoint idles the GPU too."""


class BusyGpus:
    def __init__(self) -> None:
        self._by_pid: dict[int, _BusyReadings] = {}

    def percent(self, pid: int, job: Job, now_percent: int | None) -> int | None:
        """Add a sample, and return how busy the job's GPUs have lately been while it stepped.

        One sample says little, so the first stands alone only if the hook says that the job was stepping.
        """
        if now_percent is None:
            return None
        if (known := self._by_pid.get(pid)) is None:
            self._by_pid[pid] = _BusyReadings(job.step, job.time)
            return None if job.has_paused else now_percent
        is_in_time = job.time - known.stepped_at <= 2 * (job.timing.step_s if job.timing else 0) + _LATE_S
        if job.step == known.step:
            known.since_step = [*known.since_step, now_percent] if is_in_time else []
        else:
            known.stepping.extend([*known.since_step, now_percent] if is_in_time or _kept_pace(known, job) else [])
            known.step, known.stepped_at, known.since_step = job.step, job.time, []
        # The driver's figure lags, so the first samples of a pause may have counted.
        counted = sorted(known.stepping)[len(known.stepping) // 5 :]
        return round(sum(counted) / len(counted)) if counted else None

    def keep_only(self, pids: Collection[int]) -> None:
        self._by_pid = {pid: known for pid, known in self._by_pid.items() if pid in pids}


def _kept_pace(known: _BusyReadings, job: Job) -> bool:
    """Tell whether the job stepped throughout the time between two samples that lie many steps apart."""
    steps, step_s = (job.step or 0) - (known.step or 0), job.timing.step_s if job.timing else 0
    return steps * step_s >= 0.7 * (job.time - known.stepped_at)


class Stalls:
    def __init__(self) -> None:
        self._worked_at: dict[int, float] = {}

    def judged(self, frame: Frame) -> Frame:
        """Withdraw each stall that a hook reports where the GPU's load shows that the job works."""
        now = time.monotonic()
        self._worked_at = {pid: then for pid, then in self._worked_at.items() if now - then < _WORK_GAP_S}
        stopped = {each.pid: _load(each, frame) for each in frame.processes if each.job and each.job.stall}
        self._worked_at |= {pid: now for pid, load in stopped.items() if _IDLE_PERCENT < load < _PINNED_PERCENT}
        if not stopped:
            return frame
        return replace(frame, processes=tuple(self._judged(each, stopped.get(each.pid)) for each in frame.processes))

    def _judged(self, process: Process, load: int | None) -> Process:
        """Judge one stall. A job that waits idles its GPU, and one that spins in a collective pins it and a core."""
        if load is None or not (job := process.job) or not (stall := job.stall):
            return process
        if process.pid in self._worked_at:
            return replace(process, job=replace(job, stall=None))
        if stall.is_cpu_busy and load < _PINNED_PERCENT:
            return replace(process, job=replace(job, stall=stall.doubted(job.time)))
        return process


def _load(process: Process, frame: Frame) -> int:
    return max((_load_percent(process, index, frame) for index in process.gpu_indices), default=0)


def _load_percent(process: Process, index: int, frame: Frame) -> int:
    """Return a process's load on a GPU. If others use it too, only the process's own share is evidence."""
    uses = {each.pid: use for each in frame.processes for use in each.gpus if use.index == index}
    own, gpu = uses.pop(process.pid, None), frame.gpu(index)
    whole = (gpu.utilization_percent or 0) if gpu else 0
    if all(use.sm_percent == 0 for use in uses.values()):
        return whole
    return own.sm_percent if own and own.sm_percent is not None else whole * (whole >= _PINNED_PERCENT)


@dataclass(slots=True, eq=False, repr=False)
class _KillCounter:
    count: int | None = None
    unexplained: list[float] = field(default_factory=list)
    """This holds the time at which each kill was noticed, until a death accounts for it."""

    def read(self, path: str, now: float) -> None:
        before, self.count = self.count, cgroups.oom_kills(path)
        if before is not None and self.count is not None:
            self.unexplained += [now] * min(self.count - before, 64)

    def explains(self, since: float) -> bool:
        self.unexplained = [noticed for noticed in self.unexplained if noticed >= since]
        if not self.unexplained:
            return False
        self.unexplained.pop()
        return True


class _LivingJob(NamedTuple):
    at: float
    counter: str | None
    size_bytes: int


class OomKills:
    def __init__(self) -> None:
        self._counters: dict[str, _KillCounter] = {}
        self._alive: dict[int, _LivingJob] = {}
        self._endings: dict[int, Ending] = {}

    def annotate(self, processes: tuple[Process, ...], table: Mapping[int, ProcessFacts]) -> tuple[Process, ...]:
        """Blame the kernel's OOM killer for each job that died as the count of its victims rose."""
        now, before = time.monotonic(), self._alive
        jobs = {each.pid: each.job for each in processes if each.job and not each.foreign}
        self._alive = {
            pid: _LivingJob(now, facts.oom_counter, facts.rss_bytes or 0)
            for pid, job in jobs.items()
            if not job.ending and (facts := table.get(pid))
        }
        paths = {path for each in (*before.values(), *self._alive.values()) for path in (each.counter, cgroups.VMSTAT)}
        self._counters = {path: self._counters.get(path) or _KillCounter() for path in paths if path}
        for path, counter in self._counters.items():
            counter.read(path, now)
        self._endings = {pid: ending for pid, ending in self._endings.items() if pid in jobs and jobs[pid].ending}
        # The killer takes the largest, and its launcher may then end the others.
        for pid in sorted(before.keys() & jobs.keys(), key=lambda pid: -before[pid].size_bytes):
            if ending := jobs[pid].ending:
                self._endings[pid] = self._judged(ending, before[pid])
        if not self._endings:
            return processes
        judged = {pid: replace(jobs[pid], ending=ending) for pid, ending in self._endings.items()}
        return tuple(replace(each, job=judged[each.pid]) if each.pid in judged else each for each in processes)

    def _judged(self, ending: Ending, alive: _LivingJob) -> Ending:
        if not (ending.may_be_sigkill or _LOST_WORKER in (ending.error or "")):
            return ending
        # Slurm and Docker remove a cgroup along with its last process.
        for evidence, path in (("cgroup", alive.counter), ("machine", cgroups.VMSTAT)):
            if path and (counter := self._counters[path]).count is not None:
                rose = counter.explains(alive.at - _DYING_S)
                return replace(ending, oom_killed=rose, oom_evidence=evidence if rose else None)
        return ending
