"""This module moves through recorded time, which is a file's or the live monitor's own past."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from tuiwatch.analysis.history import History
from tuiwatch.model.frame import Frame
from tuiwatch.model.recording import Digest, Header, Moment
from tuiwatch.recording.members import MemberDecoder, MemberEncoder
from tuiwatch.recording.timeline import Digester, Timeline
from tuiwatch.recording.writer import MEMBER_S, MOST_FRAMES_A_MEMBER, without_trails
from tuiwatch.render.charts import bar
from tuiwatch.render.text import Row, clean, crop, row, row_width
from tuiwatch.system.sampling import CLOCK_SLACK_S
from tuiwatch.units import clock, duration
from tuiwatch.wire.codec import decode, dumps, loads
from tuiwatch.wire.jobs import Reply

_SPEEDS = (0.25, 0.5, 1, 2, 5, 15, 60, 300)
_COLUMNS_S = (0, 60, 600, 3600)
_GRAPH_COLUMNS = 200
_MINUTE_S = 60
_JUMPS = {"n": None, "P": "peak", "O": "oom", "F": "finding"}
_MOMENT_NAMES = {None: "peak, OOM, mark or finding", "oom": "OOM"}
KEPT_BYTES = 4 << 20
_QUICK_LEVEL = 3
_ENCODED_TOGETHER = 10


class Position(NamedTuple):
    start: float
    now: float
    end: float
    speed: float | None
    """This is None while the player is paused."""
    column_s: int
    """This is the time that one column of a graph covers, or 0 if each column is one sample."""
    title: str


def playback_row(position: Position, width: int) -> Row:
    start, now, end = position.start, position.now, position.end
    state = "paused" if position.speed is None else f"▶ {position.speed:g}×"
    zoom = f"  {duration(position.column_s)} a column" if position.column_s else ""
    left = row((f" {crop(clean(position.title), width // 3)} ", "bold reverse magenta"), (f" {state:6} ", "bold"))
    right = row(f" {clock(now)}", (f" {duration(int(now - start))}/{duration(int(end - start))}{zoom}", "dim"))
    room = width - row_width(left) - row_width(right)
    return (*left, *bar([(now - start, ("━", "magenta"))], end - start, max(0, room), ("─", "dim")), *right)


class KeyResult(NamedTuple):
    message: str = ""
    pid: int | None = None
    """This is the process whose event the key jumped to."""


class Player:
    def __init__(self, timelines: Sequence[Timeline], first: Frame, *, playing: bool, title: str) -> None:
        self._timelines, self._node, self._title = timelines, 0, title
        self._frame, self._history = first, History(first)
        self._now, self._ticked_at = first.time, time.monotonic()
        self._speed, self._zoom = _SPEEDS.index(1), 0
        self._graph_is_whole = False
        self.playing = playing
        self.answers: Mapping[int, Reply] = {}
        """This holds what `why` said of each PID while it was recorded. Only the demo has any."""

    @property
    def at_end(self) -> bool:
        return self._now >= self._timeline.end

    @property
    def position(self) -> Position:
        line, count = self._timeline, len(self._timelines)
        title = self._title + (f" {self._node + 1}/{count}" if count > 1 else "")
        speed = _SPEEDS[self._speed] if self.playing else None
        return Position(line.start, self._frame.time, line.end, speed, _COLUMNS_S[self._zoom], title)

    @property
    def _timeline(self) -> Timeline:
        return self._timelines[self._node]

    def shown(self) -> tuple[Frame, History]:
        label = self._timeline.header.label
        return replace(self._frame, notes=(label, *self._frame.notes)) if label else self._frame, self._history

    def tick(self) -> None:
        """Play on, and finish a graph that a jump has left short."""
        passed_s, self._ticked_at = time.monotonic() - self._ticked_at, time.monotonic()
        if self.playing:
            self.seek(self._now + passed_s * _SPEEDS[self._speed])
        self.finish_graph()

    def finish_graph(self) -> None:
        if self._graph_is_whole:
            return
        line, now, column_s = self._timeline, self._frame.time, _COLUMNS_S[self._zoom]
        if column_s:
            self._history = History.coarse(line.digests(now - _GRAPH_COLUMNS * column_s, now), column_s)
        else:
            before = line.frame_at(now - 1e-4)
            # The samples are taken to be about as far apart as the last two.
            span_s = _GRAPH_COLUMNS * min(_MINUTE_S, max(1.0, now - before.time if before else 0))
            self._history = History(*line.frames(now - span_s, now))
        self._graph_is_whole = True

    def seek(self, now: float) -> None:
        line, last = self._timeline, self._frame
        self._now = max(line.start, min(now, line.end))
        self._frame = line.frame_at(self._now) or last
        if self._zoom:
            self._graph_is_whole &= self._frame.time // _MINUTE_S == last.time // _MINUTE_S
        elif 0 <= self._frame.time - last.time <= _GRAPH_COLUMNS / 4:
            for frame in line.frames(last.time + 1e-4, self._frame.time):
                self._history.add(frame)
        else:
            self._history, self._graph_is_whole = History(self._frame), False

    def press(self, key: str) -> KeyResult:
        """Act on one of the keys in the keymap's group for history and replay."""
        line, now = self._timeline, self._frame.time
        if key == " ":
            if self.at_end and not self.playing:
                self.seek(line.start)
            self.playing, self._ticked_at = not self.playing, time.monotonic()
        elif key in "[]":
            self.playing = False
            later = next(line.frames(now + 1e-4), self._frame) if key == "]" else line.frame_at(now - 1e-4)
            self.seek((later or self._frame).time)
            self.finish_graph()
        elif key in "{}":
            self.seek(now + (1 if key == "}" else -1) * max(_MINUTE_S, 10 * _COLUMNS_S[self._zoom]))
        elif key in "gG" or key.isdecimal():
            self.seek(
                line.end if key == "G" else line.start + (line.end - line.start) * int(key.replace("g", "0")) / 10
            )
        elif key in "<>":
            self._speed = max(0, min(self._speed + (1 if key == ">" else -1), len(_SPEEDS) - 1))
            return KeyResult("" if self.playing else f"It will play at {_SPEEDS[self._speed]:g}×.")
        elif key in "-+=":
            self._zoom = max(0, min(self._zoom + (1 if key == "-" else -1), len(_COLUMNS_S) - 1))
            self._graph_is_whole = False
            self.finish_graph()
        elif key == "m":
            self._node = (self._node + 1) % len(self._timelines)
            self.seek(self._now)
            self._history, self._graph_is_whole = History(self._frame), False
        else:
            return self._jump(_JUMPS.get(key), forward=key != "N")
        return KeyResult()

    def _jump(self, kind: str | None, *, forward: bool) -> KeyResult:
        moment = next((each for each in self._moments(forward) if kind in (None, each.kind)), None)
        if moment is None:
            return KeyResult(f"No {'later' if forward else 'earlier'} {_MOMENT_NAMES.get(kind, kind)}.")
        self.playing = False
        self.seek(moment.time)
        what = f"the {moment.finding} finding" if moment.finding else _MOMENT_NAMES.get(moment.kind, moment.kind)
        return KeyResult(f"Here: {what}" + ("." if moment.pid is None else f" of PID {moment.pid}."), moment.pid)

    def _moments(self, forward: bool) -> Iterator[Moment]:
        line, until, span_s = self._timeline, self._frame.time - 1e-4, 10.0 * _MINUTE_S
        if forward:
            yield from line.moments(self._frame.time + 1e-4)
        while not forward and until >= line.start:
            yield from reversed(list(line.moments(until - span_s, until)))
            # A clock that was set forward may have left a gap of years.
            until, span_s = until - span_s, 2 * span_s


class Rewind(Timeline):
    """A `Rewind` keeps the live monitor's own past in memory, in the format of a recording."""

    def __init__(self) -> None:
        super().__init__()
        self.header = Header("")
        self._digests = Digester()
        self._encoder: MemberEncoder | None = None
        self._data: list[bytearray] = []
        self._stored: list[bytes] = []
        self._frames = 0
        self._waiting: list[Frame] = []

    def add(self, frame: Frame) -> None:
        if self._ends and self.end - CLOCK_SLACK_S < frame.time <= self.end:
            return
        if is_set_back := bool(self._ends) and frame.time < self.end:
            by_s = round(frame.time - self.end) - 1
            # If the clock has only undone a jump ahead, what came before that jump has its true dates.
            jumps = (n for n in range(1, len(self._starts)) if self._ends[n - 1] < self._starts[n] + by_s)
            self.move(by_s, max(jumps, default=0))
        is_full = self._frames >= MOST_FRAMES_A_MEMBER
        if self._encoder and (is_set_back or is_full or frame.time - self._starts[-1] >= MEMBER_S):
            self._encode_waiting()
            self._stored.append(dumps(self._digests.take()))
            self._encoder = None
            while len(self._data) > 1 and sum(map(len, [*self._data, *self._stored])) > KEPT_BYTES:
                del self._data[0], self._stored[0], self._starts[0], self._ends[0], self._moves_s[0]
        if self._encoder is None:
            self._encoder, self._frames = MemberEncoder(self.header, _QUICK_LEVEL), 0
            self._data.append(bytearray())
            self._starts.append(frame.time)
            self._ends.append(frame.time)
            self._moves_s.append(0)
        self._ends[-1], self._frames = frame.time, self._frames + 1
        self._cache.pop(self._starts[-1], None)
        self._waiting.append(frame)
        if self._frames % _ENCODED_TOGETHER == 2:  # The first frame is on the screen by then.
            self._encode_waiting()

    def _encode_waiting(self) -> None:
        """Encode several frames in a row, which takes far less CPU than one after each sleep."""
        while self._waiting and self._encoder:
            self._data[-1] += self._encoder.add(without_trails(frame := self._waiting.pop(0)))
            self._digests.add(frame)

    def _decode(self, member: int) -> Iterator[Frame]:
        self._encode_waiting()
        return MemberDecoder(bytes(self._data[member])).frames()

    def _stored_digest(self, member: int) -> Digest | None:
        return decode(Digest, loads(self._stored[member])) if member < len(self._stored) else None
