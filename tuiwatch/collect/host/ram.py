"""This module reads each job's RAM with its workers', seldom and off the sampling thread, and the limit on it.

It finds growth that will reach the limit, and ignores loading, levelling off and workers that restart at each epoch.
"""

import re
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import accumulate, pairwise
from typing import NamedTuple

from tuiwatch.collect.poller import Poller, Task
from tuiwatch.model.frame import Host, HostMemory, Process, RamGrowth, RamLimit
from tuiwatch.model.holders import SEARCH_PROCESS_NAME
from tuiwatch.system import cgroups, procfs
from tuiwatch.units import GIB, MIB

PERIOD_S = 8.0
# A round that took a second of CPU is followed by this many without one.
_REST_PER_CPU_S = 200
_FIRST_WAIT_S = 0.5
# Version 1 of cgroups writes "no limit" as a number near 2**63.
_NO_LIMIT_BYTES = 1 << 60
# The kernel walks every page under a lock that the process needs for mmap and fork.
_LARGEST_WALKED_BYTES = 16 * GIB
# A process's groups come before its sizes, and a user may be in thousands.
_LONGEST_STATUS_BYTES = 1 << 16
_SIZE = re.compile(rb"\n(VmRSS|RssFile|Pss|Pss_File|Private_Clean|Shared_Clean):\s+(\d+)")

MOST_READINGS = 3072
_WINDOWS = 6
_FEWEST_READINGS = 2 * _WINDOWS
_SHORTEST_S = 100.0
_LEAST_RISE_BYTES = 32 * MIB
# Each of a node's ranks makes only a part of the growth under their limit.
_LEAST_SHARE = 0.05
# A forecast reaches this many times as far as the growth was seen.
_REACH = 10
_CALLS_OF_A_LOOP = 10


def ram_limit(folders: Iterable[str], host: Host) -> RamLimit | None:
    """Return the limit of the cgroup with the least room, or the machine's if none is below that."""
    total_bytes = host.ram_total_bytes
    found = filter(None, map(cgroups.memory_limit, folders))
    ceiling_bytes = total_bytes or _NO_LIMIT_BYTES
    limits = (RamLimit("cgroup", limit, _whole_mib(used)) for limit, used in found if limit < ceiling_bytes)
    machine = RamLimit("machine", total_bytes, _whole_mib(host.ram_used_bytes)) if total_bytes else None
    return min(limits, key=lambda limit: limit.bytes - (limit.used_bytes or 0), default=machine)


def _whole_mib(size_bytes: int | None) -> int | None:
    """Round to MiB, since a recording stores what has changed, and the last digits always have."""
    return size_bytes and max(1, round(size_bytes / MIB)) * MIB


class RamShare(NamedTuple):
    bytes: int
    held_bytes: int
    """This leaves out mapped files, whose pages the kernel can drop."""
    exact: bool


def is_searching(pid: int) -> bool:
    """Tell whether the process is the copy of a job in which the hook searches for variables."""
    return procfs.read(f"{pid}/comm").rstrip() == SEARCH_PROCESS_NAME


def share_of(pid: int, *, is_alone: bool = False) -> RamShare | None:
    """Return a process's PSS, or else its RSS as a bound, or None once it has ended. A wedged process blocks this."""
    status = _sizes(pid, "status")
    if not (rss_bytes := status.get("VmRSS")):
        return None
    if is_alone:  # No page can count twice, so the walk is spared.
        return RamShare(rss_bytes, rss_bytes - status.get("RssFile", 0), exact=True)
    rollup = _sizes(pid, "smaps_rollup") if rss_bytes <= _LARGEST_WALKED_BYTES else {}
    if pss_bytes := rollup.get("Pss"):
        # Kernels before 5.3 do not split PSS.
        file_bytes = rollup.get("Pss_File", rollup.get("Private_Clean", 0) + rollup.get("Shared_Clean", 0))
        return RamShare(pss_bytes, max(0, pss_bytes - file_bytes), exact=True)
    if procfs.is_gone(pid):
        return None
    return RamShare(rss_bytes, rss_bytes - status.get("RssFile", 0), exact=False)


def _sizes(pid: int, name: str) -> dict[str, int]:
    found = _SIZE.findall(procfs.read(f"{pid}/{name}", _LONGEST_STATUS_BYTES))
    return {label.decode(): int(kib) * 1024 for label, kib in found}


class RamReading(NamedTuple):
    time: float
    job_bytes: int
    workers_bytes: int
    used_bytes: int
    """This is what everything under the limit uses."""

    @property
    def held_bytes(self) -> int:
        return self.job_bytes + self.workers_bytes


def ram_growth(readings: Sequence[RamReading], limit_bytes: int) -> RamGrowth | None:
    """Look for growth in the latest readings, then in about half as many again, and so on."""
    count = _FEWEST_READINGS
    while count <= len(readings):
        if growth := _growth_over(readings, count, limit_bytes):
            return growth
        count += count // (2 * _WINDOWS) * _WINDOWS
    return None


def _growth_over(readings: Sequence[RamReading], count: int, limit_bytes: int) -> RamGrowth | None:
    recent, width = readings[-count:], count // _WINDOWS
    seen_s = recent[-1].time - recent[0].time
    windows = [recent[start : start + width] for start in range(0, count, width)]
    floors = [min(window, key=lambda each: each.held_bytes) for window in windows]
    first, last = floors[0], floors[-1]
    rise_bytes, span_s = last.held_bytes - first.held_bytes, last.time - first.time
    if seen_s < _SHORTEST_S or rise_bytes < _LEAST_RISE_BYTES or not _is_steady(floors):
        return None
    used_rise_bytes = last.used_bytes - first.used_bytes
    if not _LEAST_SHARE * used_rise_bytes <= rise_bytes <= 2 * used_rise_bytes:
        return None
    if max(each.held_bytes for each in windows[-1]) < _highest_that_fell(readings, rise_bytes // 2) + rise_bytes // 2:
        return None
    room_bytes = max(0, limit_bytes - max(each.used_bytes for each in windows[-1]))
    if (left_s := room_bytes * span_s / used_rise_bytes) > _REACH * seen_s:
        return None
    rates = (last.job_bytes - first.job_bytes) / span_s, (last.workers_bytes - first.workers_bytes) / span_s
    return RamGrowth(round(rates[0]), round(rates[1]), round(left_s), round(seen_s))


def _is_steady(floors: Sequence[RamReading]) -> bool:
    """Tell whether RAM rose from each window to the next, and lately about as fast as at first."""
    rises = [later.held_bytes - earlier.held_bytes for earlier, later in pairwise(floors)]
    return min(rises) >= sum(rises) / len(rises) / 3 and _rate(floors[-3:]) >= 0.75 * _rate(floors[:3])


def _rate(floors: Sequence[RamReading]) -> float:
    """Return the rise in bytes a second. Readings grow rarer as a job grows, so equal rises are not equal rates."""
    return (floors[-1].held_bytes - floors[0].held_bytes) / (floors[-1].time - floors[0].time)


def _highest_that_fell(readings: Sequence[RamReading], by_bytes: int) -> int:
    """Return the highest level that RAM has since fallen from by `by_bytes`, and so is expected to fall from again."""
    backwards = [each.held_bytes for each in reversed(readings)]
    pairs = zip(backwards, accumulate(backwards, min), strict=True)
    return max((held for held, lowest_since in pairs if held - lowest_since >= by_bytes), default=0)


@dataclass(slots=True, eq=False, repr=False)
class _Job:
    started: float | None
    latest: HostMemory | None = None
    cgroup_folders: tuple[str, ...] | None = None
    readings: list[RamReading] = field(default_factory=list)


@dataclass(slots=True, eq=False, repr=False)
class _Round:
    """A `_Round` is what the jobs' tasks share."""

    began: float
    gpu_jobs: Collection[int]
    folders: Callable[[str], tuple[str, ...]]
    limit: Callable[[tuple[str, ...]], RamLimit | None]
    children: Callable[[], Mapping[int, list[int]]]
    cost_s: float = 0.0


class RamReader:
    def __init__(self, *, everyone: bool) -> None:
        """Read hooked jobs. With `everyone`, as for a snapshot, read all, and wait for the first reading."""
        self.shown: int | None = None
        """This process is read though it has no hook."""
        self._everyone = everyone
        self._wait_s = _FIRST_WAIT_S if everyone else 0.0
        self._poller = Poller("tuiwatch-ram")
        self._jobs: dict[int, _Job] = {}
        self._round: _Round | None = None

    def annotate(self, processes: tuple[Process, ...], host: Host, deadline: float) -> tuple[Process, ...]:
        wanted = [
            each
            for each in processes
            if (each.job or self._everyone or each.pid == self.shown) and each.rss_bytes and not each.has_ended
        ]
        known, self._jobs = self._jobs, {}
        for process in wanted:
            old = known.get(process.pid)
            self._jobs[process.pid] = old if old and old.started == process.started else _Job(process.started)
        if not wanted:
            return processes
        now, last = time.monotonic(), self._round
        if last is None or now - last.began >= max(PERIOD_S, _REST_PER_CPU_S * last.cost_s):
            self._start(wanted, processes, host, deadline)
        elif new := [each for each in wanted if each.pid not in known]:
            self._start(new, processes, host, deadline, last)
        found = {pid: job.latest for pid, job in self._jobs.items() if job.latest}
        return tuple(replace(each, host_memory=found[each.pid]) if each.pid in found else each for each in processes)

    def close(self) -> None:
        self._poller.close()

    def _start(
        self, due: list[Process], processes: Sequence[Process], host: Host, deadline: float, last: _Round | None = None
    ) -> None:
        """Start to read these jobs. With `last`, they are newcomers, which add to that round's cost."""
        now = time.monotonic()
        gpu_jobs = {each.pid for each in processes if (each.gpus or each.devices) and not each.foreign}
        began, cost_s = (last.began, last.cost_s) if last else (now, 0.0)
        children = cache(lambda: procfs.children_by_parent(procfs.every_stat()))
        folders = cache(partial(cgroups.folders_of, controller="memory"))
        self._round = _Round(began, gpu_jobs, folders, cache(partial(ram_limit, host=host)), children, cost_s)
        tasks: dict[Hashable, Task] = {
            each.pid: partial(_read_timed, each, self._jobs[each.pid], self._round)
            for each in sorted(due, key=lambda each: each.job is None)
        }
        self._poller.run(tasks, min(deadline, now + self._wait_s))
        self._wait_s = 0.0


def _read_timed(process: Process, job: _Job, shared: _Round) -> None:
    began = time.thread_time()
    try:
        job.latest = _read(process, job, shared)
    finally:
        shared.cost_s += time.thread_time() - began


def _read(process: Process, job: _Job, shared: _Round) -> HostMemory | None:
    children = list(procfs.descendants(process.pid, shared.children(), shared.gpu_jobs))
    pids = [pid for pid in children if not is_searching(pid)]
    if pids != children and (pids or job.latest):  # The copy shares the job's pages, which would distort each share.
        return job.latest
    workers = list(filter(None, map(share_of, pids)))
    if (own := share_of(process.pid, is_alone=not workers)) is None:
        return None
    exact = own.exact and all(each.exact for each in workers)
    if job.cgroup_folders is None:
        job.cgroup_folders = shared.folders(cgroups.membership(process.pid))
    limit, growth = shared.limit(job.cgroup_folders), None
    if limit and limit.used_bytes is not None and _is_past_loading(process):
        reading = RamReading(
            time.monotonic(), own.held_bytes, sum(each.held_bytes for each in workers), limit.used_bytes
        )
        job.readings = [*job.readings[1 - MOST_READINGS :], reading]
        growth = ram_growth(job.readings, limit.bytes)
    workers_bytes = _up_to_mib(sum(each.bytes for each in workers))
    return HostMemory(_up_to_mib(own.bytes) + workers_bytes, len(workers), workers_bytes, exact, limit, growth)


def _is_past_loading(process: Process) -> bool:
    job = process.job
    return job is not None and (bool(job.step) or any(stage.count >= _CALLS_OF_A_LOOP for stage in job.stages))


def _up_to_mib(size_bytes: int) -> int:
    return -(-size_bytes // MIB) * MIB
