"""This module keeps the recent past of each GPU and job, for graphs."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tuiwatch.model.frame import Frame, Process
from tuiwatch.model.job import Job

if TYPE_CHECKING:  # A snapshot needs no recordings.
    from tuiwatch.model.recording import Digest

T = TypeVar("T")
_Key = tuple[int, float | None, str | None]

LENGTH = 400
_DIGEST_S = 60
_LENGTH_WITHOUT_HOOK = 120


class GpuPoint(NamedTuple):
    time: float
    utilization_percent: int | None
    used_bytes: int | None


class MemoryPoint(NamedTuple):
    time: float
    allocated_bytes: int | None
    """This is the recent peak where that is known, since a sample may fall anywhere in a step."""
    reserved_bytes: int | None
    driver_bytes: int | None


P = TypeVar("P", GpuPoint, MemoryPoint)


class History:
    """Each frame adds a point. A GPU that did not answer leaves a gap, and a gone process is dropped."""

    def __init__(self, *frames: Frame) -> None:
        self._gpus: dict[int, deque[GpuPoint]] = {}
        self._memory: dict[_Key, deque[MemoryPoint]] = {}
        for frame in frames:
            self.add(frame)

    def add(self, frame: Frame) -> None:
        for gpu in frame.gpus:
            readings = (gpu.utilization_percent, gpu.memory_used_bytes) if gpu.state == "ok" else (None, None)
            self._gpus.setdefault(gpu.index, deque(maxlen=LENGTH)).append(GpuPoint(frame.time, *readings))
        memory = {}
        for process in frame.processes:
            if process.job is None:
                if process.outside and process.devices:
                    for device, point in _points(process, frame.time):
                        own = process.pid, process.started, device
                        memory[own] = self._memory.get(own) or deque(maxlen=LENGTH)
                        memory[own].append(point)
                    continue
                key: _Key = (process.pid, process.started, None)
                series = memory[key] = self._memory.get(key) or deque(maxlen=_LENGTH_WITHOUT_HOOK)
                series.append(_whole_process(process, frame.time))
                continue
            ending = process.job.ending
            for device, point in _points(process, min(frame.time, ending.time) if ending else frame.time):
                key = (process.pid, process.started, device)
                series = memory[key] = self._memory.get(key) or _backlog(process.job, device, point.time)
                # An ended job's graph stands still.
                if not (ending and series and series[-1].time >= point.time):
                    series.append(point)
        # One read from outside has failed, and the next may not.
        if unread := {(each.pid, each.started) for each in frame.processes if each.outside and each.outside.error}:
            memory = {key: series for key, series in self._memory.items() if key[:2] in unread} | memory
        self._memory = memory

    @classmethod
    def coarse(cls, digests: Iterable["Digest"], column_s: int) -> "History":
        """Return a history with one point for each `column_s`, which is the highest of all that falls in it."""
        history = cls()

        def extend(series: deque[P], point: P) -> None:
            if series and series[-1].time // column_s == point.time // column_s and column_s > _DIGEST_S:
                pairs = zip(series.pop(), point, strict=True)
                highest: list[Any] = [max((each for each in pair if each is not None), default=None) for pair in pairs]
                point = type(point)(*highest)
            series.append(point)

        for digest in digests:
            for gpu in digest.gpus:
                series = history._gpus.setdefault(gpu.index, deque(maxlen=LENGTH))
                extend(series, GpuPoint(digest.end, gpu.most_utilization_percent, gpu.most_used_bytes))
            for process in digest.processes:
                highs = {
                    each.device: (each.most_allocated_bytes, each.most_reserved_bytes, each.most_driver_bytes)
                    for each in process.devices
                }
                for device, values in [(None, (None, None, process.most_used_bytes)), *highs.items()]:
                    points = history._memory.setdefault((process.pid, process.started, device), deque(maxlen=LENGTH))
                    extend(points, MemoryPoint(process.last_seen, *values))
        return history

    def copy(self) -> "History":
        twin = History()
        twin._gpus = {index: series.copy() for index, series in self._gpus.items()}
        twin._memory = {key: series.copy() for key, series in self._memory.items()}
        return twin

    def gpu(self, index: int, count: int) -> list[GpuPoint]:
        return _newest(self._gpus.get(index), count)

    def memory(self, process: Process, device: str | None, count: int) -> list[MemoryPoint]:
        """Return a device's newest points. For None, they are the driver's figure, or the RSS of a job on no GPU."""
        return _newest(self._memory.get((process.pid, process.started, device)), count)


def _newest(series: deque[T] | None, count: int) -> list[T]:
    return list(islice(reversed(series or ()), max(0, count)))[::-1]


def _points(process: Process, now: float) -> Iterator[tuple[str | None, MemoryPoint]]:
    for device in process.devices:
        high = max(device.allocated_bytes, device.recent_peak_bytes or 0)
        yield device.device, MemoryPoint(now, high, device.reserved_bytes, device.driver_bytes)
    if not process.devices:
        yield None, _whole_process(process, now)


def _whole_process(process: Process, now: float) -> MemoryPoint:
    return MemoryPoint(now, None, None, process.used_bytes if process.gpus else process.rss_bytes)


def _backlog(job: Job, device: str | None, now: float) -> deque[MemoryPoint]:
    earlier = (each for each in job.trail if each.device == device and each.time < now)
    return deque((MemoryPoint(each.time, each.allocated_bytes, each.reserved_bytes, None) for each in earlier), LENGTH)
