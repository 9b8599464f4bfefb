"""This module holds --since, --until and --gpu, which choose the part of a recording that a command reads."""

import argparse
import math
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from tuiwatch.cli.options import explained, parse_age_s
from tuiwatch.cli.selection import parse_numbers
from tuiwatch.errors import UserError
from tuiwatch.recording.excerpt import Excerpt
from tuiwatch.recording.timeline import Timeline
from tuiwatch.units import date, named_gpus, ranges

_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAYS_AGO = {"today": 0, "yesterday": 1}
_LATEST = 2e11
"""This Unix time is in the year 8307, well before the calendar of `datetime` ends."""
_DAY_AND_TIME = re.compile(
    r"(?P<day>[a-z]{3,9}|\d{4}-\d\d-\d\d)? ?"
    r"(?:(?P<hour>\d\d?)(?=:| ?[ap]m)(?::(?P<minute>\d\d)(?::(?P<second>\d\d))?)? ?(?P<half>[ap]m)?)?"
)


class Recurring(NamedTuple):
    """A `Recurring` time, such as `22:00` or `tue 22:00`, comes round every so many days."""

    example: datetime
    days: int

    def around(self, moment: float) -> list[float]:
        """Return its last turn at or before the moment, and the next. The hour holds across summer time."""
        step = timedelta(self.days)
        last = self.example + (datetime.fromtimestamp(min(max(0, moment), _LATEST)) - self.example) // step * step
        return [last.timestamp(), (last + step).timestamp()]


When = float | Recurring | None


def add_period(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("part of a recording (T is '2026-03-01 14:30', 14:30, 'tue 22:00' or 2h)")
    group.add_argument("--since", metavar="T", type=explained(parse_time), help="only from T on")
    group.add_argument("--until", metavar="T", type=explained(parse_time), help="only up to T")
    group.add_argument("--gpu", metavar="N", type=parse_numbers, action="extend", default=[], help="only these GPUs")


def names_a_part(arguments: argparse.Namespace) -> bool:
    return arguments.since is not None or arguments.until is not None or bool(arguments.gpu)


def parse_time(text: str) -> float | Recurring:
    """Parse an age, a date, a day's name or a time of day. It is in local time, unless it has an offset."""
    words = " ".join(text.lower().split())
    if (age_s := 0 if words == "now" else parse_age_s(words.removesuffix(" ago"))) is not None:
        return time.time() - age_s
    with suppress(ValueError, OverflowError, OSError):
        if words and (match := _DAY_AND_TIME.fullmatch(words)):
            return _on_day(match["day"], _time_of_day(match))
        return datetime.fromisoformat(re.sub("Z$", "+00:00", text.strip())).timestamp()
    examples = "2026-03-01, '2026-03-01 14:30', 14:30, 'yesterday 22:00', 'tue 10pm' or 2h (ago)"
    raise ValueError(f"expected a time such as {examples}, not {text[:40]!r}")


def _time_of_day(match: re.Match[str]) -> datetime:
    hour, minute, second = (int(match[name] or 0) for name in ("hour", "minute", "second"))
    if match["half"]:
        hour = datetime.strptime(str(hour), "%I").hour + 12 * (match["half"] == "pm")
    return datetime.now().replace(hour=hour, minute=minute, second=second, microsecond=0)


def _on_day(day: str | None, today: datetime) -> float | Recurring:
    if day is None:
        return Recurring(today, 1)
    if day in _DAYS_AGO:
        return (today - timedelta(_DAYS_AGO[day])).timestamp()
    for number, name in enumerate(_WEEKDAYS):
        if name.startswith(day):
            return Recurring(today + timedelta(number - today.weekday()), 7)
    return datetime.combine(datetime.fromisoformat(day), today.time()).timestamp()


def settled(recordings: Sequence[Timeline], since: When, until: When) -> tuple[float | None, float | None]:
    """Return both ends as Unix times. The end that says more is settled first, and the other is the turn next to it."""
    start, end = (_latest_turn(each, recordings) if isinstance(each, Recurring) else each for each in (since, until))
    if start is not None and end is not None:
        if isinstance(until, Recurring) and (not isinstance(since, Recurring) or since.days >= until.days):
            end = until.around(start)[1]
        elif isinstance(since, Recurring):
            start = min(start, since.around(end - 1)[0])
    if start is not None and end is not None and start >= end:
        raise UserError(f"--since, {date(start)}, is not before --until. A date alone means the start of that day.")
    return start, end


def _latest_turn(when: Recurring, recordings: Sequence[Timeline]) -> float:
    """Return a weekday's latest turn. A time alone is its last turn in the recordings, or else the nearest."""
    if when.days > 1:
        return when.around(time.time())[0]
    first, last = span_of(recordings)
    before, after = when.around(last)
    return before if first - before <= after - last else after


def span_of(recordings: Sequence[Timeline]) -> tuple[float, float]:
    return min(each.start for each in recordings), max(each.end for each in recordings)


def coverage(recordings: Sequence[Timeline]) -> str:
    return "The recording covers {} to {}.".format(*map(date, span_of(recordings)))


def require_gpus(recordings: Sequence[Timeline], gpus: frozenset[int]) -> None:
    # A recorder's first sample may come before the driver has answered.
    frames = (each.frame_at(moment) for each in recordings for moment in (each.start, each.end) if gpus)
    present = {gpu.index for frame in frames if frame for gpu in frame.gpus}
    if present and (missing := gpus - present):
        raise UserError(f"the recording has no {named_gpus(missing)}. Its GPUs are: {ranges(present)}.")


def chosen_part(recordings: Sequence[Timeline], arguments: argparse.Namespace) -> Sequence[Timeline]:
    """Return what the options choose of each recording, and leave out one that has nothing in the period."""
    if not names_a_part(arguments):
        return recordings
    since, until = settled(recordings, arguments.since, arguments.until)
    require_gpus(recordings, gpus := frozenset(arguments.gpu))
    start, end = -math.inf if since is None else since, math.inf if until is None else until
    if parts := [Excerpt(each, start, end, gpus) for each in recordings if next(each.frames(start, end), None)]:
        return parts
    ends = [f"{word} {date(moment)}" for word, moment in (("since", since), ("until", until)) if moment is not None]
    first, last = span_of(recordings)
    gap = " That time is a gap in it." * (first < start and end < last)
    raise UserError(f"nothing was recorded {' '.join(ends)}. {coverage(recordings)}{gap}")
