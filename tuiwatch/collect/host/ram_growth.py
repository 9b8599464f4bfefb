"""Tells growth that will reach the limit from loading, levelling off, and workers that restart at each epoch."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from tuiwatch.model.host_memory import RamGrowth
from tuiwatch.units import MIB

MOST_READINGS = 3072

_WINDOWS = 6
_FEWEST_READINGS = 2 * _WINDOWS
_SHORTEST_S = 100.0
_LEAST_RISE_BYTES = 32 * MIB
# Each of a node's ranks makes only a part of the growth under their limit.
_LEAST_SHARE = 0.05
# A forecast reaches this many times as far as the growth was seen.
_REACH = 10


class RamReading(NamedTuple):
    time: float
    job_bytes: int
    workers_bytes: int
    used_bytes: int
    """By everything under the limit."""

    @property
    def held_bytes(self) -> int:
        return self.job_bytes + self.workers_bytes


def ram_growth(readings: Sequence[RamReading], limit_bytes: int) -> RamGrowth | None:
    """Judged over the latest readings, and then over about half as many again, and so on."""
    count = _FEWEST_READINGS
    while count <= len(readings):
        if growth := _over(readings, count, limit_bytes):
            return growth
        count += count // (2 * _WINDOWS) * _WINDOWS
    return None


def _over(readings: Sequence[RamReading], count: int, limit_bytes: int) -> RamGrowth | None:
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
    """It rose from each window to the next, and lately about as fast as at first."""
    rises = [later.held_bytes - earlier.held_bytes for earlier, later in pairwise(floors)]
    return min(rises) >= sum(rises) / len(rises) / 3 and _rate(floors[-3:]) >= 0.75 * _rate(floors[:3])


def _rate(floors: Sequence[RamReading]) -> float:
    """Readings grow rarer as a job grows, so equal rises are not equal rates."""
    return (floors[-1].held_bytes - floors[0].held_bytes) / (floors[-1].time - floors[0].time)


def _highest_that_fell(readings: Sequence[RamReading], by_bytes: int) -> int:
    """What has been this high before, and has come down, is expected to come down again."""
    backwards = [each.held_bytes for each in reversed(readings)]
    pairs = zip(backwards, accumulate(backwards, min), strict=True)
    return max((held for held, lowest_since in pairs if held - lowest_since >= by_bytes), default=0)
