"""The allocator's peaks, stage by stage, while the job's own readings stay what they would be.

The allocator has one peak a counter. We reset it at each stage's end, keep what it was, and merge
that into whatever the job reads, until the job resets the peaks itself. A passive ledger resets
nothing, and mostly knows a stage's peak only between two bounds.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from tuiwatch.hook.internals import Cuda, Stats


class Span(NamedTuple):
    """What one device went through since the last cut."""

    device: int
    least_peak_bytes: int
    most_peak_bytes: int
    allocated_bytes: int


class Account:
    """One device."""

    def __init__(self) -> None:
        self.stats: Stats = {}
        self.peak_allocated_bytes = 0
        self.peak_reserved_bytes = 0
        self.hidden: Stats = {}
        """The peaks that our resets have taken from the job."""
        self.high_bytes = 0
        self.peak_at_cut_bytes = 0
        self.start_bytes = 0
        self.start_total_bytes = 0
        self.foreign_reset = False
        self.ooms = 0
        self.counter_at_last_oom = 0


class Ledger:
    def __init__(self, cuda: Cuda, *, passive: bool) -> None:
        self.lock = threading.RLock()
        self.accounts: dict[int, Account] = {}
        self.passive = passive
        self.note: str | None = None
        self.on_new_device: Callable[[int], None] = lambda index: None
        self._cuda = cuda
        self._unused: list[int] | None = None
        self._read_anywhere = True
        self._ready = False

    def cut(self) -> list[Span]:
        """End a stretch. Call it on the job's thread, with the lock."""
        self._discover()
        if not self._read_anywhere and self._cuda.capturing():
            return []
        spans = []
        for index, account in self.accounts.items():
            stats = self._cuda.read(index)
            if not self.passive:
                # In this order, an exception from a signal handler cannot cost the job its peaks.
                _keep_peaks(account.hidden, stats)
            spans.append(self._span(index, account, stats))
            if not self.passive:
                self._cuda.reset_peaks(index)
            allocated = stats["allocated_bytes"]["all"]
            account.high_bytes = account.start_bytes = allocated["current"]
            account.peak_at_cut_bytes = allocated["peak"] if self.passive else allocated["current"]
            account.start_total_bytes = allocated["allocated"]
            account.foreign_reset = False
        return spans

    def prepare(self) -> None:
        """CUDA is starting. From here on, a reset by the job cannot hide a peak from us."""
        with self.lock:
            if self._unused is None:
                self._check_allocator()

    def look(self) -> list[Span]:
        """The stretch so far. Call it on any thread, with the lock."""
        self._discover()
        if not self._read_anywhere:
            return []
        return [self._span(index, account, self._cuda.read(index)) for index, account in self.accounts.items()]

    def _discover(self) -> None:
        if not self._ready:
            self._ready = self._unused is not None and self._cuda.ready()
        for index in self._unused if self._ready and self._unused else ():
            if self._cuda.has_context(index):
                self._unused = [each for each in self._unused or () if each != index]
                self.accounts[index] = Account()
                self.on_new_device(index)

    def _check_allocator(self) -> None:
        backend, strangers = self._cuda.backend(), self._cuda.unknown_peak_functions()
        self._unused = list(range(self._cuda.device_count())) if backend in ("native", "cudaMallocAsync") else []
        # The asynchronous allocator's counters are read by calls to CUDA, which could spoil a graph's capture.
        self._read_anywhere = backend == "native"
        if backend != "native" or strangers:
            self.passive = True
            stranger = f"the {backend} allocator" if backend != "native" else ", ".join(strangers)
            outcome = "stage peaks may be only bounds" if self._unused else "it has no counters to show"
            self.note = f"The hook does not know {stranger}, so it stays passive, and {outcome}."
        if not self.passive:
            self._cuda.intercept_peaks(self._read_for_job, self._reset_for_job)

    def _span(self, index: int, account: Account, stats: Stats) -> Span:
        account.stats = stats
        allocated = stats["allocated_bytes"]["all"]
        current, peak = allocated["current"], allocated["peak"]
        if peak > account.peak_allocated_bytes:
            account.peak_allocated_bytes = peak
        if (reserved := stats["reserved_bytes"]["all"]["peak"]) > account.peak_reserved_bytes:
            account.peak_reserved_bytes = reserved
        if not self.passive:
            account.high_bytes = max(account.high_bytes, peak)
            return Span(index, account.high_bytes, account.high_bytes, current)
        account.foreign_reset |= peak < account.peak_at_cut_bytes
        is_ours = account.foreign_reset or peak > account.peak_at_cut_bytes
        least = account.high_bytes = max(account.high_bytes, peak if is_ours else current)
        grown = allocated["allocated"] - account.start_total_bytes
        bounds = [account.start_bytes + grown] if grown >= 0 and self._read_anywhere else []
        bounds += [] if account.foreign_reset else [peak]
        return Span(index, least, max(least, min(bounds, default=account.peak_reserved_bytes)), current)

    def _read_for_job(self, read: Callable[[Any], Stats], index: Any) -> Stats:
        with self.lock:
            stats = read(index)
            if account := self.accounts.get(index):
                _restore_peaks(account.hidden, stats)
            return stats

    def _reset_for_job(self, reset: Callable[[Any], object], index: Any) -> object:
        with self.lock:
            self._discover()
            if account := self.accounts.get(index):
                self._span(index, account, self._cuda.read(index))
                account.hidden = {}
            return reset(index)


def _keep_peaks(kept: Stats, stats: Stats) -> None:
    for key, value in stats.items():
        if type(value) is not dict:
            continue
        if "peak" not in value:
            _keep_peaks(kept.get(key) or kept.setdefault(key, {}), value)
        elif value["peak"] > kept.get(key, 0):
            kept[key] = value["peak"]


def _restore_peaks(kept: Stats, stats: Stats) -> None:
    for key, peak in kept.items():
        if (value := stats.get(key)) is None:
            continue
        if type(peak) is dict:
            _restore_peaks(peak, value)
        elif peak > value["peak"]:
            value["peak"] = peak
