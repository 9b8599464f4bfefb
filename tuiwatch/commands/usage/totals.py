"""This module adds up a directory of recordings by user, and counts each tick of a host once."""

import heapq
import multiprocessing
import os
import re
import signal
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tuiwatch.cli.console import say
from tuiwatch.cli.period import When, coverage, require_gpus, settled, span_of
from tuiwatch.commands.usage.stretches import MemberReading, MemberTask, read, stretches, usual_interval_s
from tuiwatch.errors import UserError
from tuiwatch.model.recording import TICKS_PER_S, Stretch, tick
from tuiwatch.recording.reader import Recording, open_recordings
from tuiwatch.recording.usage import is_gap
from tuiwatch.units import date

GapKind = Literal["not-recorded", "some-processes", "driver-silent", "gpu-silent"]

_MOST_WORKERS = 8
_WORTH_WORKERS = 32


@dataclass(slots=True)
class UserUsage:
    user: str | None
    held_ticks: int = 0
    busy_ticks: int = 0
    idle_ticks: int = 0
    shared_ticks: int = 0
    peak_used_bytes: int | None = None

    @property
    def unclear_ticks(self) -> int:
        return self.held_ticks - self.busy_ticks - self.idle_ticks

    @property
    def idle_share(self) -> float | None:
        """Return the idle share of the time that is known to be idle or busy."""
        known = self.idle_ticks + self.busy_ticks
        return self.idle_ticks / known if known else None


class Gap(NamedTuple):
    host: str
    start: float
    end: float
    kind: GapKind
    gpu: int | None = None


@dataclass(slots=True)
class Usage:
    since: float
    until: float
    hosts: list[str]
    users: list[UserUsage]
    gaps: list[Gap]
    skipped: list[str] = field(default_factory=list)
    label: str | None = None
    gpus: frozenset[int] = frozenset()
    """Only these GPUs were counted, or all of them if this is empty."""


def hours(ticks: int) -> float:
    return ticks / TICKS_PER_S / 3600


class PlacedStretch(NamedTuple):
    start: int
    lead: int
    """This many ticks lie between the stretch before and this one, and its first sample stands for them."""
    stretch: Stretch


def placed(stretches: Iterable[Stretch], interval_s: float) -> Iterator[PlacedStretch]:
    """Place one recording's stretches in ticks. `interval_s` serves where a stretch has only one sample."""
    before = None
    for stretch in stretches:
        lead = 0
        if before:
            usual_s = min((each.step_s for each in (before, stretch) if each.step_s is not None), default=interval_s)
            if not is_gap(stretch.start - before.end, usual_s):
                lead = max(0, tick(stretch.start) - tick(before.end))
        yield PlacedStretch(tick(stretch.start) - lead, lead, before := stretch)


class HostTotals:
    """`HostTotals` adds up one host. It keeps only the ticks that a later stretch may cover, so it does not grow."""

    def __init__(self, host: str, since: float, until: float, users: dict[str | None, UserUsage]) -> None:
        self._host, self._users = host, users
        self._now, self._until = tick(since), tick(until)
        self._sampled = self._whole = 0
        self._answering: dict[int, int] = defaultdict(int)
        self._holdings: dict[tuple[str | None, int], tuple[int, int, int]] = {}
        self._gaps: dict[tuple[GapKind, int | None], list[list[int]]] = defaultdict(list)

    def add_up(self, recordings: Iterable[Iterable[PlacedStretch]]) -> list[Gap]:
        """Add to the users' totals, and return the time that is missing from them."""
        for each in heapq.merge(*recordings, key=lambda each: each.start):
            self._settle(min(each.start, self._until))
            if each.start <= self._until:
                self._add(each)
        self._settle(self._until)
        gaps = (
            Gap(self._host, start / TICKS_PER_S, end / TICKS_PER_S, kind, gpu)
            for (kind, gpu), spans in self._gaps.items()
            for start, end in spans
        )
        return sorted(gaps, key=lambda gap: gap.start)

    def _add(self, each: PlacedStretch) -> None:
        stretch, lead, past = each.stretch, each.lead, self._now - each.start
        leading = (1 << lead) - 1

        def moved(mask: int) -> int:
            return (mask >> 1 << lead | leading * (mask & 1)) >> past

        self._sampled |= moved(stretch.sampled)
        self._whole |= moved(stretch.whole)
        for index, mask in stretch.answering:
            self._answering[index] |= moved(mask)
        for user, index, held, busy, idle in stretch.holdings:
            old = self._holdings.get((user, index), (0, 0, 0))
            self._holdings[user, index] = old[0] | moved(held), old[1] | moved(busy), old[2] | moved(idle)
        for user, used_bytes in stretch.peaks:
            total = self._total(user)
            total.peak_used_bytes = max(total.peak_used_bytes or 0, used_bytes)

    def _total(self, user: str | None) -> UserUsage:
        return self._users.get(user) or self._users.setdefault(user, UserUsage(user))

    def _settle(self, end: int) -> None:
        if end <= self._now:
            return
        if length := min(end - self._now, self._sampled.bit_length()):
            self._count((1 << length) - 1)
            self._find_gaps((1 << length) - 1)
            self._sampled >>= length
            self._whole >>= length
            for index in self._answering:
                self._answering[index] >>= length
            self._holdings = {
                key: (held >> length, busy >> length, idle >> length)
                for key, (held, busy, idle) in self._holdings.items()
                if held >> length
            }
        if self._now + length < end:
            self._note("not-recorded", None, self._now + length, end)
        self._now = end

    def _count(self, window: int) -> None:
        taken: dict[int, int] = defaultdict(int)
        shared: dict[int, int] = defaultdict(int)
        for (_, index), (held, _, _) in self._holdings.items():
            shared[index] |= taken[index] & held
            taken[index] |= held
        for (user, index), (held, busy, idle) in self._holdings.items():
            if held := held & window:
                total = self._total(user)
                total.held_ticks += held.bit_count()
                total.busy_ticks += (held & busy).bit_count()
                total.idle_ticks += (held & idle & ~busy).bit_count()
                total.shared_ticks += (held & shared[index]).bit_count()

    def _find_gaps(self, window: int) -> None:
        answered = 0
        for mask in self._answering.values():
            answered |= mask
        missing: dict[tuple[GapKind, int | None], int] = {
            ("not-recorded", None): ~self._sampled,
            ("driver-silent", None): self._sampled & ~answered,
            ("some-processes", None): answered & ~self._whole,
        }
        for index, mask in self._answering.items():
            missing["gpu-silent", index] = answered & self._whole & ~mask
        for key, mask in missing.items():
            if mask & window:
                for run in re.finditer("1+", f"{mask & window:b}"[::-1]):
                    self._note(*key, self._now + run.start(), self._now + run.end())

    def _note(self, kind: GapKind, gpu: int | None, start: int, end: int) -> None:
        spans = self._gaps[kind, gpu]
        if spans and spans[-1][1] == start:
            spans[-1][1] = end
        else:
            spans.append([start, end])


def usage_by_user(path: str, since: When, until: When, gpus: frozenset[int] = frozenset()) -> Usage:
    """Add up the recordings at `path`. Whatever is skipped is also told on stderr."""
    recordings, skipped = open_recordings(path)
    start, end = _period(recordings, *settled(recordings, since, until))
    require_gpus(recordings, gpus)
    hosts: dict[str, list[Recording]] = {}
    for recording in recordings:
        hosts.setdefault(recording.header.host.rpartition("@")[2], []).append(recording)
    users: dict[str | None, UserUsage] = {}
    gaps: list[Gap] = []
    with _Readers() as readers:
        for host, own in sorted(hosts.items()):
            parts = (
                placed(stretches(each, start, end, gpus, readers.read_all), usual_interval_s(each)) for each in own
            )
            gaps += HostTotals(host, start, end, users).add_up(parts)
    skipped += [text for recording in recordings for text in recording.skipped]
    for text in skipped:
        say(f"tuiwatch: {text}.")
    ranked = sorted(users.values(), key=lambda each: (-each.held_ticks, each.user is None, each.user))
    label = next((each.header.label for each in recordings if each.header.label), None)
    gaps = [gap for gap in gaps if not gpus or gap.gpu is None or gap.gpu in gpus]
    return Usage(start, end, sorted(hosts), ranked, gaps, skipped, label, gpus)


def _period(recordings: list[Recording], since: float | None, until: float | None) -> tuple[float, float]:
    first, last = span_of(recordings)
    now, covered = max(time.time(), last), coverage(recordings)
    if since is not None and since > now:
        raise UserError(f"--since, {date(since)}, is in the future. {covered}")
    if since is None and until is not None and until <= first:
        raise UserError(f"--until, {date(until)}, is before the recordings begin. {covered}")
    if (since is not None and since > last) or (until is not None and until < first):
        say(f"tuiwatch: nothing was recorded in that time. {covered}")
    if until is not None:
        return first if since is None else since, min(until, now)
    if since is None:
        return first, last
    # "The last 7 days" must show a recorder that stopped yesterday, but not the wait for the next sample.
    return since, now if since > last or is_gap(now - last, 1) else last


class _Readers(ExitStack):
    """`_Readers` shares many minutes among processes, since reading every sample is slow."""

    _pool: ProcessPoolExecutor | None = None

    def read_all(self, tasks: list[MemberTask]) -> Iterable[MemberReading]:
        workers = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
        if len(tasks) >= _WORTH_WORKERS and workers > 1:
            with suppress(OSError, NotImplementedError):  # The system may allow no more processes, or no semaphores.
                # Python 3.14's default, a fork server, would import everything again, and print a traceback on Ctrl-C.
                forking = multiprocessing.get_context("fork")
                self._pool = self._pool or self.enter_context(ProcessPoolExecutor(workers, forking, _ignore_ctrl_c))
                return list(self._pool.map(read, tasks, chunksize=4))
        return map(read, tasks)


def _ignore_ctrl_c() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
