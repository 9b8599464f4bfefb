"""This module finds memory that is held and not used: by an idle process, or for one that has ended."""

import os
import re
import time
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from tuiwatch.collect.poller import Poller
from tuiwatch.model.frame import Frame, Process
from tuiwatch.model.gpu import Gpu, Orphans, Survivor, is_load_explained
from tuiwatch.system import procfs
from tuiwatch.units import GIB

IDLE_S = 600.0
GIVING_BACK_S = 10.0
_SEARCH_PERIOD_S = 10.0
_SEARCH_WAIT_S = 0.5
_MOST_SURVIVORS = 16
_LONGEST_GAP_S = 60.0
_START_SLACK_S = 2.0
_HOLDS_PAGE_CACHE = r"\bG[HB]\d"


class _Fork(NamedTuple):
    survivor: Survivor
    leaders: tuple[int, int]
    """These PIDs lead its process group and its session."""
    family: tuple[int, int] | None
    gpus: frozenset[str] | None
    """These are the minor numbers of the GPUs that it has open, or None if we may not look."""


class UnusedMemory:
    def __init__(self) -> None:
        self.recorded: list[Frame] = []
        """Any thread may add a recorder's latest frame here, and the next sample takes it."""
        self._quiet: dict[int, tuple[Process, Process]] = {}
        """This holds each process that runs no kernel, as it was given and as it was annotated."""
        self._answered: dict[int, float] = {}
        self._last_seen: dict[int, float] = {}
        self._unlisted_since: dict[int, float] = {}
        self._poller = Poller("tuiwatch-orphans")
        self._forks: tuple[_Fork, ...] = ()
        self._families: dict[int, tuple[int, int] | None] = {}
        self._searched: tuple[float, frozenset[int]] = (-_SEARCH_PERIOD_S, frozenset())

    def annotate(self, frame: Frame) -> Frame:
        now = time.monotonic()
        processes = self._with_idleness(frame)
        self._last_seen = {
            each.pid: self._last_seen[each.pid] if each.rss_bytes is None else now
            for each in frame.processes
            if each.rss_bytes is not None or each.pid in self._last_seen
        }
        if self._families.keys() != self._last_seen.keys():
            self._families = {pid: self._families.get(pid) or _family(procfs.stat(pid)) for pid in self._last_seen}
        if self._may_have_orphans(frame):
            gpus = tuple(self._with_orphans(gpu, frame, now) for gpu in frame.gpus)
            return replace(frame, gpus=gpus, processes=processes)
        return replace(frame, processes=processes) if self._quiet else frame

    def close(self) -> None:
        self._poller.close()

    def _with_idleness(self, frame: Frame) -> tuple[Process, ...]:
        # A recorder's frame waits for the first sample in which the driver says who is at work.
        is_known = any(use.sm_percent is not None for each in frame.processes for use in each.gpus)
        recorded = [self.recorded.pop() for _ in range(len(self.recorded) * is_known)]
        recorded = [each for each in recorded if abs(frame.time - each.time) <= _LONGEST_GAP_S]
        # A GPU that has stopped answering repeats its last readings, which soon prove nothing.
        self._answered |= {gpu.index: frame.time for gpu in frame.gpus if gpu.state == "ok"}
        heard = {index for index, when in self._answered.items() if frame.time - when <= _LONGEST_GAP_S}
        resting = [each for each in frame.processes if each.gpus and each.gpus[0].sm_percent == 0]
        quiet, accounted = {}, _accounted_for(frame) & heard if resting else set()
        for process in resting:
            if all(use.sm_percent == 0 and use.index in accounted for use in process.gpus):
                given, earlier = self._quiet.get(process.pid, (None, None))
                since = _quiet_since(process, earlier, frame.time)
                for each in recorded:
                    since = min(since, _quiet_since(process, each.process(process.pid), since))
                times = since, since if frame.time - since >= IDLE_S else None
                # A process that has not changed stays the same object, so that drawing can skip it.
                if not (earlier and given is process and times == (earlier.quiet_since, earlier.idle_since)):
                    earlier = replace(process, quiet_since=times[0], idle_since=times[1])
                quiet[process.pid] = process, earlier
        self._quiet = quiet
        return tuple([quiet[each.pid][1] if each.pid in quiet else each for each in frame.processes])

    def _may_have_orphans(self, frame: Frame) -> bool:
        listed_bytes = sum([use.used_bytes or 0 for process in frame.processes for use in process.gpus])
        used_bytes = sum(gpu.memory_used_bytes or 0 for gpu in frame.gpus)
        if used_bytes - listed_bytes >= GIB or any(each.gpus and not each.rss_bytes for each in frame.processes):
            return True
        self._unlisted_since.clear()
        return False

    def _with_orphans(self, gpu: Gpu, frame: Frame, now: float) -> Gpu:
        uses = [(process, use) for process in frame.processes for use in process.gpus if use.index == gpu.index]
        sizes = [use.used_bytes for _, use in uses]
        if gpu.state != "ok" or gpu.shared_memory or gpu.instances or None in sizes:
            return gpu
        absent = {
            process.pid: use.used_bytes or 0
            for process, use in uses
            if not process.rss_bytes and not use.sm_percent and not process.foreign and procfs.is_gone(process.pid)
        }
        unlisted_bytes = (gpu.memory_used_bytes or 0) - sum(size or 0 for size in sizes)
        sees_all = _sees_every_process(frame)
        may_be_cache = unlisted_bytes > 0 and sees_all and re.search(_HOLDS_PAGE_CACHE, gpu.name or "")
        if may_be_cache and (
            uses or not (gpu.utilization_percent or any(each.gpus for each in self._forks_on(gpu, (), frame, now)))
        ):
            gpu, unlisted_bytes = replace(gpu, page_cache_bytes=unlisted_bytes), 0
        # A desktop, Windows and other containers all hold memory that no process here accounts for.
        if unlisted_bytes < GIB or uses or gpu.display_active:
            self._unlisted_since.pop(gpu.index, None)
            unlisted_bytes = 0
        if not absent and not unlisted_bytes:
            return gpu
        survivors = self._holders(self._forks_on(gpu, absent, frame, now), absent, frame)
        if not survivors:
            # Without a survivor to point at, only what has outlasted the driver's own clean-up counts.
            absent = {pid: size for pid, size in absent.items() if now - self._last_seen.get(pid, now) >= GIVING_BACK_S}
            since = self._unlisted_since.setdefault(gpu.index, now) if unlisted_bytes else now
            unlisted_bytes = unlisted_bytes if now - since >= GIVING_BACK_S and sees_all else 0
        held_bytes = sum(absent.values()) + unlisted_bytes
        return replace(gpu, orphans=Orphans(held_bytes, tuple(absent), survivors)) if held_bytes else gpu

    def _holders(self, forks: list[_Fork], ended: Collection[int], frame: Frame) -> tuple[Survivor, ...]:
        """Choose, among the forks that have a GPU open, those that are tied to its memory.

        A job also opens GPUs that it does not use, so an open GPU alone proves nothing.
        """
        seen = Counter(self._families.values())
        known = {pid: family for pid, family in self._families.items() if family and family[0] and seen[family] == 1}
        tied = [[each for each in forks if pid in each.leaders or known.get(pid) == each.family] for pid in ended]
        # Something holds the memory, so forks with no rival are the ones, unless they came from another job.
        others = {each.pid for each in frame.processes if each.gpus and not each.rss_bytes}.difference(ended)
        has_one_origin = (len(ended) == 1 and not others) or all(len(each.gpus or ()) == 1 for each in forks)
        if has_one_origin and all(pid not in known and each.survivor.pid > pid for pid in ended for each in forks):
            tied.append(forks)
        certain = (each for own in tied if len({each.family for each in own}) == 1 for each in own if each.gpus)
        return tuple(dict.fromkeys(each.survivor for each in certain))[:_MOST_SURVIVORS]

    def _forks_on(self, gpu: Gpu, ended: Collection[int], frame: Frame, now: float) -> list[_Fork]:
        """Return the orphaned forks that have this GPU open, or whose files we may not see."""
        searched_at, searched_for = self._searched
        if now - searched_at >= _SEARCH_PERIOD_S or not searched_for.issuperset(ended):
            everyone = frozenset(each.pid for each in frame.processes if each.gpus and not each.rss_bytes)
            self._searched = now, everyone
            listed = {each.pid for each in frame.processes if each.gpus}

            def search() -> None:
                self._forks = tuple(_orphaned_forks(listed))

            # Reading about a wedged process can block.
            self._poller.run({"search": search}, time.monotonic() + _SEARCH_WAIT_S)
        return [each for each in self._forks if each.gpus is None or str(gpu.minor_number) in each.gpus]


def _quiet_since(process: Process, earlier: Process | None, now: float) -> float:
    """Return since when the process had run no kernel at an earlier sample, or `now` if it has changed since."""
    if earlier is None or earlier.quiet_since is None or earlier.gpus != process.gpus:
        return now
    is_same = abs((process.started or 0) - (earlier.started or 0)) < _START_SLACK_S
    has_stepped = process.job and earlier.job and process.job.step != earlier.job.step
    return earlier.quiet_since if is_same and not has_stepped else now


def _accounted_for(frame: Frame) -> set[int]:
    """Return the GPUs on which a process that shows no work really does none.

    The driver only samples, and credits the work of MPS's clients to its server.
    """
    credited: Counter[int] = Counter()
    shared = set()
    for process in frame.processes:
        is_server = "nvidia-cuda-mps-server" in "".join(process.command[:1])
        for use in process.gpus:
            credited[use.index] += use.sm_percent or 0
            if is_server or "M" in use.kind:
                shared.add(use.index)
    busy = ((each, each.utilization_percent or 0) for each in frame.gpus)
    explained = (each for each, percent in busy if is_load_explained(percent, credited[each.index]))
    return {each.index for each in explained} - shared


def _family(stat: procfs.Stat | None) -> tuple[int, int] | None:
    """Return what a process has in common with its forks."""
    return stat and (stat.stack_address, stat.session)


def _sees_every_process(frame: Frame) -> bool:
    is_listed = all(gpu.processes_listed for gpu in frame.gpus)
    return is_listed and procfs.in_host_namespace(unknown=False) and not os.path.exists("/dev/dxg")


def _orphaned_forks(listed: Collection[int]) -> Iterator[_Fork]:
    """Yield the forks whose parent is no longer the process that they were copied from."""
    try:
        everyone = procfs.every_stat()
    except OSError:
        return
    for pid, stat in everyone.items():
        if not (stat.bare_fork and stat.rss_bytes) or pid in listed or pid == os.getpid():
            continue
        name, family = stat.name.decode("utf-8", "replace"), _family(stat)
        # A daemon forks too, and then leads a session. A worker stays in its job's.
        is_daemon = stat.session == pid or name.startswith(("nvidia-", "nv-"))
        if not is_daemon and family != _family(everyone.get(stat.parent)):
            gpus = procfs.open_gpus(pid)
            yield _Fork(Survivor(pid, name), (stat.group, stat.session), family, gpus and gpus - {"-uvm"})
