"""Which stages are open, and each one's peak, count and time."""

import time
from collections import deque
from collections.abc import Iterator

from tuiwatch.hook.journal import Journal
from tuiwatch.hook.ledger import Ledger, Span
from tuiwatch.hook.progress import Progress
from tuiwatch.model.job import Stage

# Names such as f"epoch {n}" must not grow the hook without end.
_MOST_NAMES = 100
_OVERFLOW = "(other stages)"
_RECENT_TICKS = 2
_SETTLED_STEPS = 10
_INSTANT_S = 0.0003


class _Record:
    def __init__(self) -> None:
        self.count = 0
        self.seconds = 0.0
        self.peaks: dict[int, tuple[int, int, int]] = {}
        """For each device: the least and the most that the peak can be, and its step."""

    def credit(self, spans: list[Span], seconds: float, step: int) -> None:
        self.seconds += seconds
        for index, least, most, _ in spans:
            old = self.peaks.get(index)
            if old is None:
                self.peaks[index] = least, most, step
            elif least > old[0] or most > old[1]:
                self.peaks[index] = max(least, old[0]), max(most, old[1]), step if least > old[0] else old[2]

    def copy(self) -> "_Record":
        twin = _Record()
        twin.count, twin.seconds, twin.peaks = self.count, self.seconds, self.peaks.copy()
        return twin


class Stages:
    def __init__(self, ledger: Ledger, journal: Journal, progress: Progress) -> None:
        self._ledger, self._journal, self._progress = ledger, journal, progress
        self._records: dict[str, _Record] = {}
        self._own: list[tuple[object, str]] = []
        self._resumed = False
        self._since = time.monotonic()
        self._since_wall = time.time()
        self._recent: deque[dict[int, int]] = deque([{}], maxlen=_RECENT_TICKS + 1)
        self.detected: str | None = None
        self.cuts = 0

    @property
    def current(self) -> str | None:
        return self._own[-1][1] if self._own else self.detected

    @property
    def quiet_s(self) -> float:
        return time.monotonic() - self._since

    def switch(self, detected: str | None, *, resumed: bool = False) -> list[Span]:
        """End the detected stage and begin another. Returns what the ended stretch held."""
        with self._ledger.lock:
            spans, now = self._ledger.cut(), time.monotonic()
            self._note_peaks(spans, now)
            self._credit(self._records, spans, now)
            self.detected, self._resumed = detected, resumed
            self._since, self._since_wall = now, time.time()
            self.cuts += 1
            return spans

    def switch_or_extend(self, detected: str) -> None:
        """Save a read of the allocator by taking in the instant since the last stage ended."""
        if self.detected or self._progress.step < _SETTLED_STEPS or time.monotonic() - self._since > _INSTANT_S:
            self.switch(detected)
        else:
            self.detected, self._resumed = detected, False

    def relabel(self, detected: str) -> None:
        """The open stretch has turned out to be another stage."""
        with self._ledger.lock:
            if not self._own:
                self._journal.relabel(self._since_wall, detected)
            self.detected, self._resumed = detected, self._resumed and self.detected is not None

    def enter(self, token: object, name: str, detected: str | None) -> None:
        with self._ledger.lock:
            self.switch(detected, resumed=True)
            name = name if name in self._records or len(self._records) < _MOST_NAMES else _OVERFLOW
            self._records.setdefault(name, _Record()).count += 1
            self._own.append((token, name))

    def leave(self, token: object, detected: str | None) -> None:
        """Stages of different threads or generators need not end in order."""
        with self._ledger.lock:
            for place in reversed(range(len(self._own))):
                if self._own[place][0] is token:
                    self.switch(detected, resumed=True)
                    del self._own[place]
                    return

    def look(self) -> list[Span]:
        with self._ledger.lock:
            spans = self._ledger.look()
            self._note_peaks(spans, time.monotonic())
            return spans

    def rows(self) -> tuple[Stage, ...]:
        """With the open stages as they stand."""
        with self._ledger.lock:
            records = {name: record.copy() for name, record in self._records.items()}
            self._credit(records, self.look(), time.monotonic())
        return tuple(stage for name, record in records.items() for stage in _rows(name, record))

    def tick(self) -> None:
        self._recent.append({})

    def recent_peak_bytes(self, index: int) -> int | None:
        return max((highs[index] for highs in tuple(self._recent) if index in highs), default=None)

    def _note_peaks(self, spans: list[Span], now: float) -> None:
        recent = self._recent[-1]
        for index, least, _, allocated in spans:
            if least > self._journal.highest.get(index, 0):
                self._journal.peak(index, least, self._progress.step, self.current)
            # A stretch that has lasted long may have had its peak long ago.
            high = least if now - self._since < 2 else allocated
            if high > recent.get(index, 0):
                recent[index] = high

    def _credit(self, records: dict[str, _Record], spans: list[Span], now: float) -> None:
        if not (self._own or self.detected):
            return
        names = {name for _, name in self._own} if self._own else set()
        if self.detected and self.detected not in names:
            names.add(self.detected)
            record = records.get(self.detected) or records.setdefault(self.detected, _Record())
            record.count += not self._resumed
        for name in names:
            records[name].credit(spans, now - self._since, self._progress.step)


def _rows(name: str, record: _Record) -> Iterator[Stage]:
    # More digits would only swell a recording.
    seconds = float(f"{record.seconds:.4g}")
    if not record.peaks:
        yield Stage(name, "cpu", count=record.count, seconds=seconds)
    for index, (least, most, step) in sorted(record.peaks.items()):
        yield Stage(name, f"cuda:{index}", least, most if most > least else None, step, record.count, seconds)
