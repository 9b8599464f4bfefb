"""This module dates a recorder's files by one clock, though the wall clock was set while it ran."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, cast

from tuiwatch.model.frame import Frame
from tuiwatch.model.frozen import frozen
from tuiwatch.system.sampling import CLOCK_SLACK_S, uptime_s

T = TypeVar("T")

_TIME_FIELDS = {"time", "started", "first_step_time", "idle_since", "since", "start", "end", "last_seen"}
_TIME_FIELDS |= {"quiet_since"}
_YEAR_2024 = 1_704_067_200
_TRUSTED_AFTER_S = 3600
_LONGEST_PAUSE_S = 30 * 86400


@frozen
class FileClock:
    """This ties a file's times to its recorder's uptime, which nobody can set."""

    boot_id: str
    booted: float
    """Each time in the file is this plus the uptime."""
    counted_s: float
    """Adding the uptime to this gives the time known to have passed since the host's first recording here."""


class DatedFile(NamedTuple):
    clock: FileClock
    series: str | None
    start: float
    end: float


def boot_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def between_pauses(files: dict[T, DatedFile]) -> Iterator[dict[T, DatedFile]]:
    """Split one boot's files where a virtual machine, such as WSL's, was paused and its uptime stood still.

    A pause is a jump ahead that is never undone, of a clock that had been steady for long enough to be right.
    """
    ordered = sorted(files.items(), key=lambda item: item[1].start - item[1].clock.booted)
    first = steady_from = 0
    for place in range(1, len(ordered)):
        before, after = ordered[place - 1][1], ordered[place][1]
        if abs(jump_s := after.clock.booted - before.clock.booted) >= CLOCK_SLACK_S:
            is_undone = any(each.clock.booted < after.clock.booted - CLOCK_SLACK_S for _, each in ordered[place:])
            was_steady = first > 0 or before.end - ordered[steady_from][1].start >= _TRUSTED_AFTER_S
            if was_steady and 0 < jump_s < _LONGEST_PAUSE_S and not is_undone:
                yield dict(ordered[first:place])
                first = place
            steady_from = place
    yield dict(ordered[first:])


def likeliest_boot_time(files: Iterable[DatedFile], series: str | None) -> float:
    """Choose among the clocks of one boot's files. Another series decides only if this one's dates are impossible."""
    now, this_boot = time.time(), boot_id()

    def credit(file: DatedFile) -> tuple[float, ...]:
        is_possible = _YEAR_2024 < file.start < now + CLOCK_SLACK_S
        has_stayed = file.clock.boot_id == this_boot and abs(file.clock.booted + uptime_s() - now) < CLOCK_SLACK_S
        held_s = min(file.end - file.start, _TRUSTED_AFTER_S)
        return is_possible, file.series == series, has_stayed, held_s, file.end - file.clock.booted

    return max(files, key=credit).clock.booted


def with_starts_moved(frame: Frame, by_s: int) -> Frame:
    """Move each process's start, which a collector dates by the clock as it first was, as it names the process."""
    if not by_s:
        return frame
    processes = (replace(each, started=each.started and round(each.started + by_s, 3)) for each in frame.processes)
    return replace(frame, processes=tuple(processes))


def moved(value: T, by_s: float) -> T:
    """Return a frame, a digest or a part of one, with every time in it later by so much."""
    if by_s and isinstance(value, tuple):
        return cast(T, tuple(moved(each, by_s) for each in value))
    if not by_s or not is_dataclass(value):
        return value
    parts = {field.name: moved(getattr(value, field.name), by_s) for field in fields(value)}
    times = {name: round(parts[name] + by_s, 3) for name in _TIME_FIELDS & parts.keys() if parts[name] is not None}
    return cast(T, replace(cast(Any, value), **parts | times))
