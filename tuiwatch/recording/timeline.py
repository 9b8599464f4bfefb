"""This module seeks frames by time, wherever their members are kept, and sums up each member in a digest."""

from abc import ABC, abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace

from tuiwatch.analysis.findings import findings
from tuiwatch.model.frame import Frame, Process
from tuiwatch.model.recording import DeviceDigest, Digest, GpuDigest, Header, Moment, ProcessDigest
from tuiwatch.recording.dates import moved

# A longer silence is a gap, over which nothing is known.
_LONGEST_STEP_S = 600
_MOST_MOMENTS = 200
_CACHED_MEMBERS = 4


def _higher(one: int | None, other: int | None) -> int | None:
    return other if one is None else one if other is None or one > other else other


class Digester:
    def __init__(self) -> None:
        self._last: Frame | None = None
        self._start: float | None = None
        self._gpus: dict[int, GpuDigest] = {}
        self._processes: dict[tuple[int, float | None], ProcessDigest] = {}
        self._latest: dict[tuple[int, float | None], tuple[float, Process]] = {}
        self._moments: list[Moment] = []
        self._event_times: dict[int, float] = {}
        self._findings: set[tuple[str, int | None, tuple[int, ...]]] = set()

    def add(self, frame: Frame) -> None:
        step_s = frame.time - self._last.time if self._last else 0.0
        self._add_gpus(frame, step_s if 0 < step_s <= _LONGEST_STEP_S else 0.0)
        for process in frame.processes:
            self._add_process(process, frame.time)
        self._add_moments(frame)
        self._last, self._start = frame, frame.time if self._start is None else self._start

    def take(self) -> Digest | None:
        """Return the digest of the frames since the last call, or None if there were none."""
        if self._last is None or self._start is None:
            return None
        processes = tuple(replace(each, last_seen=self._latest[key][0]) for key, each in self._processes.items())
        parts = tuple(self._gpus.values()), processes, tuple(self._moments)
        digest = Digest(self._start, self._last.time, *parts, self._last.metrics)
        self._start, self._gpus, self._processes, self._latest, self._moments = None, {}, {}, {}, []
        return digest

    def _add_gpus(self, frame: Frame, step_s: float) -> None:
        occupied = {use.index for process in frame.processes for use in process.gpus if use.computes}
        for gpu in frame.gpus:
            if gpu.state != "ok":
                continue
            old = self._gpus.get(gpu.index) or GpuDigest(gpu.index)
            seconds = step_s if gpu.index in occupied else 0.0
            measured_s = 0.0 if gpu.utilization_percent is None else seconds
            self._gpus[gpu.index] = GpuDigest(
                gpu.index,
                _higher(old.most_utilization_percent, gpu.utilization_percent),
                _higher(old.most_used_bytes, gpu.memory_used_bytes),
                _bounded(old.utilization_seconds + measured_s * (gpu.utilization_percent or 0) / 100),
                _bounded(old.occupied_seconds + measured_s),
                old.energy_j if gpu.power_w is None else _bounded((old.energy_j or 0) + seconds * gpu.power_w),
            )

    def _add_process(self, process: Process, now: float) -> None:
        key = process.pid, process.started
        earlier, self._latest[key] = self._latest.get(key), (now, process)
        if earlier and earlier[1] is process:
            return
        if earlier and earlier[1].gpus == process.gpus and _has_no_new_high(earlier[1], process, self._processes[key]):
            return
        old = self._processes.get(key) or ProcessDigest(*key, now)
        devices = {each.device: each for each in old.devices}
        for device in process.devices:
            was = devices.get(device.device) or DeviceDigest(device.device)
            devices[device.device] = DeviceDigest(
                device.device,
                max(was.most_allocated_bytes, device.allocated_bytes, device.recent_peak_bytes or 0),
                max(was.most_reserved_bytes, device.reserved_bytes),
                _higher(was.most_driver_bytes, device.driver_bytes),
            )
        computes = process.job is not None or any(use.computes for use in process.gpus)
        used_bytes = _higher(old.most_used_bytes, process.used_bytes and max(-1, min(process.used_bytes, 1 << 63)))
        self._processes[key] = ProcessDigest(*key, now, used_bytes, computes, tuple(devices.values()))

    def _add_moments(self, frame: Frame) -> None:
        new, times = [], {}
        for process in frame.processes:
            if process.events:
                seen = self._event_times.get(process.pid, float("-inf"))
                times[process.pid] = max(event.time for event in process.events)
                if times[process.pid] > seen:
                    kinds = dict.fromkeys(event.kind for event in process.events if event.time > seen)
                    new += [Moment(frame.time, kind, process.pid) for kind in kinds]
        found = dict.fromkeys((each.kind, each.pid, each.gpus) for each in findings(frame))
        new += [Moment(frame.time, "finding", key[1], key[0]) for key in found if key not in self._findings]
        self._event_times, self._findings = times, set(found)
        # A leak makes a new peak in every frame, and must not push out what is rarer.
        room = _MOST_MOMENTS - len(self._moments)
        self._moments += [moment for moment in new if room > (0 if moment.kind != "peak" else _MOST_MOMENTS // 2)]


def _bounded(number: float) -> float:
    return round(max(-1e18, min(number, 1e18)), 3)


def _has_no_new_high(earlier: Process, process: Process, so_far: ProcessDigest) -> bool:
    if earlier.job is process.job and earlier.outside is process.outside:
        return True
    return (
        (earlier.job is None) == (process.job is None)
        and len(devices := process.devices) == len(so_far.devices)
        and all(
            device.device == high.device
            and max(device.allocated_bytes, device.recent_peak_bytes or 0) <= high.most_allocated_bytes
            and device.reserved_bytes <= high.most_reserved_bytes
            and (device.driver_bytes or 0) <= (high.most_driver_bytes or 0)
            for device, high in zip(devices, so_far.devices, strict=False)
        )
    )


class Timeline(ABC):
    """A `Timeline` holds a few numbers a minute and a few members' frames. One thread uses it at a time."""

    header: Header
    begins_late = False
    """This is true of an excerpt that leaves out the start of its recording."""

    def __init__(self) -> None:
        self._starts, self._ends = array("d"), array("d")
        self._moves_s = array("d")
        self._cache: dict[float, tuple[list[Frame], Iterator[Frame]]] = {}

    @property
    def start(self) -> float:
        return self._starts[0]

    @property
    def end(self) -> float:
        return self._ends[-1]

    def move(self, by_s: float, first: int = 0) -> None:
        """Date the members from `first` on by another clock."""
        for member in range(first, len(self._starts)):
            self._starts[member] = round(self._starts[member] + by_s, 3)
            self._ends[member] = round(self._ends[member] + by_s, 3)
            self._moves_s[member] += by_s
        self._cache.clear()

    def frame_at(self, time: float) -> Frame | None:
        """Return the last readable frame at or before `time`, or else the first."""
        own = self._member_at(time)
        for member in range(own, -1, -1):
            found = None
            for frame in self._frames_of(member):
                if frame.time > time:
                    break
                found = frame
            if found:
                return found
        return next(self.frames(), None)

    def frames(self, since: float = float("-inf"), until: float = float("inf")) -> Iterator[Frame]:
        """Yield the frames of a span, with both its ends included."""
        for member in self._members(since, until):
            for frame in self._frames_of(member):
                if frame.time > until:
                    return
                if frame.time >= since:
                    yield frame

    def digests(self, since: float = float("-inf"), until: float = float("inf")) -> Iterator[Digest]:
        """Yield the digest of each member that overlaps the span."""
        for member in self._members(since, until):
            if digest := moved(self._stored_digest(member), self._moves_s[member]) or self._make_digest(member):
                yield digest

    def moments(self, since: float = float("-inf"), until: float = float("inf")) -> Iterator[Moment]:
        return (each for digest in self.digests(since, until) for each in digest.moments if since <= each.time <= until)

    @abstractmethod
    def _decode(self, member: int) -> Iterator[Frame]: ...

    @abstractmethod
    def _stored_digest(self, member: int) -> Digest | None: ...

    def _member_at(self, time: float) -> int:
        return max(0, bisect_right(self._starts, time) - 1) if self._starts else -1

    def _members(self, since: float, until: float) -> range:
        return range(max(0, self._member_at(since)), self._member_at(until) + 1)

    def _frames_of(self, member: int) -> Iterator[Frame]:
        """Yield a member's frames, decoding them only as far as they are asked for."""
        key = self._starts[member]
        done, rest = self._cache[key] = self._cache.pop(key) if key in self._cache else ([], self._decode(member))
        if len(self._cache) > _CACHED_MEMBERS:
            del self._cache[next(iter(self._cache))]
        place = 0
        while True:
            if place == len(done):
                if (frame := next(rest, None)) is None:
                    return
                done.append(moved(frame, self._moves_s[member]))
            yield done[place]
            place += 1

    def _make_digest(self, member: int) -> Digest | None:
        digests = Digester()
        # What the frame before already showed is no news.
        if member and (before := self.frame_at(self._ends[member - 1])):
            digests.add(before)
            digests.take()
        for frame in self._frames_of(member):
            digests.add(frame)
        return digests.take()
