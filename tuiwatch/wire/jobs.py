"""This module defines the lines of JSON that pass over a hook's socket.

The hook writes `{"version": 1, "job": {...}}`: first the whole job, and then the fields that have changed.

A viewer may send one request, `{"version": 1, "ask": "why", "stage": NAME or null}`. The replies come between the job's
lines, as `{"version": 1, "why": {...}}`. The last has `trace` and `snapshot_bytes`, and that many bytes of PyTorch's
pickled snapshot follow it. With `"ask": "stacks"`, the one reply has `stacks`. With `"ask": "layers"`, the one reply is
empty, and the measurement comes later as a part of the job.
"""

import os
from collections import deque
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from tuiwatch.model.ending import Ending
from tuiwatch.model.frozen import frozen
from tuiwatch.model.holders import ProcessStacks, Trace, Why
from tuiwatch.model.job import Job
from tuiwatch.wire.codec import MESSAGE_LIMIT_BYTES, LineBuffer, WireError, decode, decode_fields, dumps, loads, masked
from tuiwatch.wire.last_moments import with_last_moments

VERSION = 1
ASKS = ("why", "stacks", "layers")
LONGEST_REQUEST_BYTES = 1024
LONGEST_STAGE = 60

_FIELDS = tuple(field.name for field in fields(Job))


def message(job: Job, previous: Job | None = None) -> bytes:
    """Return the line that brings a viewer who has `previous` up to date."""
    body: object = job
    if previous is not None:
        pairs = ((name, getattr(job, name), getattr(previous, name)) for name in _FIELDS)
        body = masked(Job, {name: new for name, new, old in pairs if new is not old and new != old})
    return dumps({"version": VERSION, "job": body}) + b"\n"


def ending_line(ending: Ending) -> bytes:
    return dumps({"version": VERSION, "job": {"ending": ending}}) + b"\n"


class JobReader:
    """A `JobReader` reads one hook's stream. `job` is the newest state, or None before the first whole line."""

    def __init__(self) -> None:
        self.job: Job | None = None
        self.replies: deque[Reply] | None = None
        """Whoever sends a request sets this. Until then, a reply is an error."""
        self.snapshot: bytearray | None = None
        """This is all that has come after the reply with the trace."""
        self._lines = LineBuffer()

    @property
    def midway(self) -> bool:
        return bool(self._lines.pending)

    def feed(self, data: bytes) -> None:
        """Take the next bytes. After a WireError, the stream is useless."""
        if self.snapshot is not None:
            self.snapshot += data
            return
        changes: dict[str, Any] = {}
        has_news = False
        for line in self._lines.feed(data):
            if self.replies is not None and (reply := reply_in(line)):
                self.replies.append(reply)
                if reply.trace:
                    self.snapshot = self._lines.pending
                    break
            else:
                changes.update(_body(line))
                has_news = True
        if has_news:
            self.job = replace(self.job, **decode_fields(Job, changes)) if self.job else decode(Job, changes)


def read_last_state(path: str) -> Job:
    """Return the job that a last state holds, or raise OSError or WireError."""
    reader = JobReader()
    # Opening a pipe would otherwise wait for a writer.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        reader.feed(file.read(MESSAGE_LIMIT_BYTES + 1) or b"")
    if reader.job is None:
        raise WireError("the file is cut short")
    return reader.job if reader.job.ending else with_last_moments(reader.job, path)


def _body(line: bytes) -> dict[str, Any]:
    data = loads(line)
    if not isinstance(data, dict) or type(data.get("version")) is not int:
        raise WireError("not a tuiwatch message")
    if data["version"] != VERSION:
        raise WireError(f"format version {data['version']}, and this tuiwatch reads {VERSION}; upgrade it")
    if not isinstance(body := data.get("job"), dict):
        raise WireError("the message holds no job")
    return body


@frozen
class HookRequest:
    version: int
    ask: str
    stage: str | None = None


@frozen
class Reply:
    status: str | None = None
    refusal: str | None = None
    is_busy: bool = False
    trace: Trace | None = None
    snapshot_bytes: int = 0
    answer: Why | None = None
    """This comes only from `tuiwatch why --stream`, which has done the viewer's work."""
    stacks: tuple[ProcessStacks, ...] = ()


def request_line(stage: str | None, ask: str = "why") -> bytes:
    return dumps(HookRequest(VERSION, ask, stage)) + b"\n"


def request_in(line: bytes) -> HookRequest | None:
    with suppress(WireError):
        request = decode(HookRequest, loads(line))
        if request.version == VERSION and request.ask in ASKS and len(request.stage or "") <= LONGEST_STAGE:
            return request
    return None


def reply_line(reply: Reply) -> bytes:
    return dumps({"version": VERSION, "why": reply}) + b"\n"


def reply_in(line: bytes) -> Reply | None:
    """Return the reply, or None if this is a line of the job. It raises WireError."""
    return decode(Reply, loads(line)["why"]) if line.startswith(b'{"version":%d,"why":' % VERSION) else None
