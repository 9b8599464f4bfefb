"""This module reads a recording's usage minute by minute: from its index, or else from its samples.

It follows only the few fields of a frame that usage needs, which is several times as fast as decoding it.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from tuiwatch.model.frame import Frame
from tuiwatch.model.recording import Stretch
from tuiwatch.recording.members import MemberDecoder, NewerFormat
from tuiwatch.recording.reader import Recording, StoredMember
from tuiwatch.recording.usage import Samples, from_json
from tuiwatch.wire.codec import WireError, decode, field_decoders

_BATCH = 128


@dataclass(slots=True)
class _Use:
    index: int
    used_bytes: int | None = None
    sm_percent: int | None = None
    kind: str = "C"


@dataclass(slots=True)
class _Process:
    user: str | None = None
    gpus: tuple[_Use, ...] = ()


@dataclass(slots=True)
class _Gpu:
    index: int
    state: str = "ok"
    utilization_percent: int | None = None


@dataclass(slots=True)
class _Frame:
    time: float
    gpus: tuple[_Gpu, ...] = ()
    processes: tuple[_Process, ...] = ()
    hidden_processes: int = 0


_KEYS = {
    kind: {name + how: (name, how, decoder) for name, decoder in field_decoders(kind).items() for how in ("", "+", "~")}
    for kind in (_Use, _Process, _Gpu, _Frame)
}


def _partial_frames(records: Iterable[dict[str, Any]]) -> Iterator[Frame]:
    """Yield one object, changed in place for each frame. A record of the wrong shape raises any built-in error."""
    frame = None
    for record in records:
        if "frame" in record:
            frame = decode(_Frame, record["frame"])
        elif "change" in record and frame:
            _change(frame, record["change"])
        else:
            continue
        yield cast(Frame, frame)


def _change(item: Any, difference: dict[str, Any]) -> None:
    keys = _KEYS[type(item)]
    for key in difference:
        if key in keys:
            (name, how, decoder), value = keys[key], difference[key]
            if how == "+":
                if type(value) is not int:
                    raise WireError("not an integer")
                setattr(item, name, getattr(item, name) + value)
            elif how == "~":
                before = getattr(item, name)
                if len(value) == 1 == len(before) and type(entry := value[0]) is list and entry[0] == 0:
                    place, inner = entry
                    _change(before[place], inner)
                else:
                    setattr(item, name, _changed_list(before, value, decoder))
            else:
                setattr(item, name, decoder(value))


def _changed_list(before: tuple[Any, ...], entries: list[Any], decoder: Any) -> list[Any]:
    items = []
    for entry in entries:
        if type(entry) is list:
            place, inner = entry
            if place < 0:
                raise WireError("a change names an item that is not there")
            items.append(item := before[place])
            _change(item, inner)
        else:
            items.append(before[entry] if type(entry) is int and entry >= 0 else decoder([entry])[0])
    if len(set(map(id, items))) < len(items):
        raise WireError("an item that is repeated cannot be changed in place")
    return items


class MemberTask(NamedTuple):
    member: StoredMember
    whole_host: bool
    since: float
    until: float
    gpus: frozenset[int]


MemberReading = tuple[Stretch | None, str | None]
"""A `MemberReading` is a stretch, and what was wrong with its member."""


def stretches(
    recording: Recording,
    since: float,
    until: float,
    gpus: frozenset[int],
    read_all: Callable[[list[MemberTask]], Iterable[MemberReading]],
) -> Iterator[Stretch]:
    """Yield the stretches of a period. `read_all` applies `read` to the members that the index cannot answer for."""
    members, whole_host = recording.members_around(since, until), recording.header.is_whole_host
    for place in range(0, len(members), _BATCH):
        batch = [recording.member(number) for number in members[place : place + _BATCH]]
        # A stored peak may lie outside the period.
        stored = [_stored(each, gpus) if since <= each.start and each.end <= until else None for each in batch]
        tasks = [
            MemberTask(each, whole_host, since, until, gpus)
            for each, known in zip(batch, stored, strict=True)
            if not known
        ]
        readings = iter(read_all(tasks))
        for member, stretch in zip(batch, stored, strict=True):
            if stretch is None:
                stretch, damage = next(readings)
                if damage:
                    recording.note_skipped(member, damage)
            if stretch:
                yield _on_gpus(stretch, gpus) if gpus else stretch


def usual_interval_s(recording: Recording) -> float:
    members = map(recording.member, recording.members_around(-math.inf, math.inf)[:_BATCH])
    spans = [(each.start, each.end) for each in members]
    steps = sorted(spans[place][0] - spans[place - 1][1] for place in range(1, len(spans)))
    return steps[(len(steps) - 1) // 2] if steps else 0.0


def read(task: MemberTask) -> MemberReading:
    try:
        data = task.member.read()
        try:
            return _read(task, data, quickly=True)
        except (WireError, TypeError, LookupError, ValueError, AttributeError):
            # The full decoder gives all that is sound, and names the fault.
            return _read(task, data, quickly=False)
    except (OSError, NewerFormat) as error:
        return None, str(getattr(error, "strerror", error))


def _read(task: MemberTask, data: bytes, *, quickly: bool) -> MemberReading:
    decoder, by_s = MemberDecoder(data), task.member.moved_s
    samples = Samples(whole_host=task.whole_host, since=task.since - by_s, until=task.until - by_s, gpus=task.gpus)
    for frame in _partial_frames(decoder.records()) if quickly else decoder.frames():
        samples.add(frame)
    if stretch := samples.stretch():
        stretch = stretch._replace(start=stretch.start + by_s, end=stretch.end + by_s)
    return stretch, decoder.damage or (None if decoder.size else "it is cut")


def _stored(member: StoredMember, gpus: frozenset[int]) -> Stretch | None:
    stretch = from_json(member.index_entry().get("usage"), member.start, member.end)
    if stretch and gpus:
        # A stored peak sums all of a user's GPUs.
        users = {each.user for each in stretch.holdings if each.gpu in gpus}
        if any(each.user in users and each.gpu not in gpus for each in stretch.holdings):
            return None
    return stretch


def _on_gpus(stretch: Stretch, gpus: frozenset[int]) -> Stretch:
    holdings = [each for each in stretch.holdings if each.gpu in gpus]
    users = {each.user for each in holdings}
    return stretch._replace(holdings=holdings, peaks=[peak for peak in stretch.peaks if peak[0] in users])
