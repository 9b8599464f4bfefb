"""This module is the client of the hooks' sockets: it follows every job, or asks one a question.

`wire` and `socket` are slow to import, so they are imported only once a hook has been found.
"""

import select
import time
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from tuiwatch.collect.jobs.container_sockets import Address, Route, own_routes, routes_toward
from tuiwatch.model.ending import Ending
from tuiwatch.model.job import Job
from tuiwatch.system import paths, procfs
from tuiwatch.system.procfs import ProcessState, state_of
from tuiwatch.units import duration

if TYPE_CHECKING:
    import socket

    from tuiwatch.wire.jobs import Reply

FIRST_MESSAGE_S = 2.0
SILENCE_S = 10.0
RETRY_S = 5.0
# A job whose hook has gone stays for this long, with its last state.
KEEP_S = 60.0
MOST_KEPT = 64
# Someone who asks one job waits this long for its first message.
GREETING_S = 3.0

_CHUNK_BYTES = 1 << 16
_BYTES_PER_SAMPLE = 4 << 20
# A hook sends two lines a second, and a socket's buffer holds a few hundred of them.
_FLOOD_LINES, _FLOOD_LONG_LINES = 2000, 16
# A message larger than the socket's buffer arrives in pieces, each sent once the last has been read.
_NEXT_PIECE_S, _ALL_PIECES_S = 0.02, 0.1
# Not every kernel shows that a process is exiting by the time that its sockets close.
_DYING_S = 2.0

_NO_ANSWER = "the hook does not answer"
_TURNED_OFF = "the hook has turned itself off; the job's stderr says why"
_UNSEEN = "the job has ended, or its hook has turned itself off"


class HookedJob(NamedTuple):
    job: Job | None
    error: str | None
    foreign: bool
    """This is true if the PID comes from another namespace, so that here it may name an unrelated process."""
    gone: bool = False
    """This is true if the process has gone, so that `job` is its last state."""


class HookConnection:
    """A `HookConnection` either follows a job with `drain`, and sends nothing, or puts one request with `ask`."""

    def __init__(self, connection: "socket.socket", earlier: "HookConnection | None" = None) -> None:
        """Keep the job and the fault of an `earlier` connection to the same process, until there is news."""
        from tuiwatch.wire.jobs import JobReader

        self.connection: socket.socket | None = connection
        self.peer_pid = paths.peer(connection)[0]
        stat = procfs.stat(self.peer_pid) if self.peer_pid else None
        self.start_ticks = stat.start_ticks if stat else None
        if earlier and earlier.peer_pid != self.peer_pid:
            earlier = None
        self.job: Job | None = earlier.job if earlier else None
        self.fault: str | None = earlier.fault if earlier else None
        self.ended = False
        """This is true once the hook has closed the connection between two messages."""
        self.changed_at = time.monotonic()
        """This is when the connection was opened, gave its latest message or broke."""
        self._reader = JobReader()
        self._bytes = self._lines = 0

    @property
    def pid(self) -> int | None:
        return self.peer_pid or (self.job.pid if self.job else None)

    @property
    def has_job_died(self) -> bool:
        """Tell whether the job has died. A forked child can keep its socket open."""
        return bool(self.peer_pid) and state_of(self.peer_pid, self.start_ticks) is not ProcessState.ALIVE

    @property
    def awaits_first_message(self) -> bool:
        return self.connection is not None and self._reader.job is None

    @property
    def midway(self) -> bool:
        return self.connection is not None and self._reader.midway and self._bytes < _BYTES_PER_SAMPLE

    def error(self) -> str | None:
        if self.fault:
            return self.fault
        quiet_s = time.monotonic() - self.changed_at
        if self.job:
            return f"the hook has been silent for over {duration(SILENCE_S)}" if quiet_s > SILENCE_S else None
        return _NO_ANSWER if quiet_s > FIRST_MESSAGE_S else None

    def begin_sample(self) -> None:
        self._bytes = self._lines = 0

    def drain(self, *, beyond_share: bool = False) -> bool:
        """Take what has arrived, up to this sample's share or one chunk more. Return whether anything had."""
        from tuiwatch.wire.codec import WireError

        before = self._bytes
        while self.connection and (self._bytes < _BYTES_PER_SAMPLE or (beyond_share and self._bytes == before)):
            try:
                if not (data := self._receive()):
                    break
            except WireError as error:
                self._break(f"the hook's message cannot be read: {error}")
                return True
            self._bytes += len(data)
            self._lines += data.count(b"\n")
            if self._lines > (_FLOOD_LONG_LINES if self._bytes >= _BYTES_PER_SAMPLE else _FLOOD_LINES):
                self._break("the hook sends too much data")
        return self._bytes > before

    def ask(self, request: bytes, patience_s: float) -> Iterator["Reply"]:
        """Send a request, and yield the replies. It ends only by TimeoutError, another OSError or WireError.

        The first reply must come within `patience_s`. After it, the job's own lines show that the hook is at work.
        """
        while self.job is None:
            self._await_data(GREETING_S)
        assert self.connection
        replies = self._reader.replies = deque["Reply"]()
        self.connection.sendall(request)
        deadline = time.monotonic() + patience_s
        while not replies:
            self._await_data(deadline - time.monotonic())
        while True:
            while not replies:
                self._await_data(patience_s)
            yield replies.popleft()

    def read_snapshot(self, size_bytes: int, patience_s: float) -> bytes:
        """Return the bytes that follow the reply with the trace. It raises what `ask` does."""
        snapshot = self._reader.snapshot
        assert snapshot is not None
        while len(snapshot) < size_bytes:
            self._await_data(patience_s)
        return bytes(memoryview(snapshot)[:size_bytes])

    def close(self) -> None:
        from tuiwatch.wire.jobs import JobReader

        if self.connection:
            self.connection.close()
            self.connection = None
        self._reader = JobReader()

    def _await_data(self, timeout_s: float) -> None:
        if timeout_s <= 0 or not _readable([self], timeout_s):
            raise TimeoutError
        self._receive()
        if self.connection is None:
            raise ConnectionResetError

    def _receive(self) -> bytes:
        """Give the reader the next chunk, if one has arrived, and return it. The reader may raise WireError."""
        assert self.connection
        try:
            data = self.connection.recv(_CHUNK_BYTES)
        except BlockingIOError:
            return b""
        except OSError:
            data = b""
        if not data and self._reader.midway:
            self._break("the hook's connection closed in the middle of a message")
        elif not data:
            self.ended = True
            self.close()
        # The reader refuses a batch as a whole, and a good first message should outlive nonsense after it.
        cut = 0 if self._reader.job else data.find(b"\n") + 1
        for piece in filter(None, (data[:cut], data[cut:])):
            self._reader.feed(piece)
            if self._reader.job is not None and self._reader.job is not self.job:
                self.job, self.fault, self.changed_at = self._reader.job, None, time.monotonic()
        return data

    def _break(self, fault: str) -> None:
        self.fault, self.changed_at = fault, time.monotonic()
        self.close()


def connect_to(pid: int) -> HookConnection | None:
    """Connect to this process's hook. The kernel vouches for the PID, unless the job is outside our namespace."""
    for route in routes_toward(pid):
        if connection := route.connect():
            link = HookConnection(connection)
            if link.peer_pid == pid or (not link.peer_pid and route.is_named_for(pid)):
                return link
            link.close()
    return None


@dataclass(slots=True, eq=False, repr=False)
class _EndedJob:
    job: Job
    foreign: bool
    start_ticks: int | None
    noticed_at: float


class EndedJobs:
    def __init__(self) -> None:
        self._by_pid: dict[int, _EndedJob] = {}

    def add(self, link: HookConnection) -> None:
        if link.pid and link.job:
            self._by_pid.pop(link.pid, None)
            self._by_pid[link.pid] = _EndedJob(link.job, not link.peer_pid, link.start_ticks, time.monotonic())
            if len(self._by_pid) > MOST_KEPT:
                del self._by_pid[next(iter(self._by_pid))]

    def read(self, hooked: Collection[int]) -> dict[int, HookedJob]:
        """Return the ended jobs by PID. Those in `hooked` have a hook again, and are forgotten."""
        now, found = time.monotonic(), {}
        for pid, ended in self._by_pid.items():
            age_s = now - ended.noticed_at
            if pid not in hooked and age_s < KEEP_S and (last := _last_state(pid, ended, age_s)):
                found[pid] = last
        self._by_pid = {pid: self._by_pid[pid] for pid in found}
        return found


def _last_state(pid: int, ended: _EndedJob, age_s: float) -> HookedJob | None:
    job = ended.job
    if ended.foreign:
        return HookedJob(job, None if job.ending else _UNSEEN, foreign=True)
    state = state_of(pid, ended.start_ticks)
    if state is ProcessState.REUSED:
        return None
    if state is ProcessState.ALIVE:
        return HookedJob(job, None if job.ending else _TURNED_OFF, foreign=False)
    if job.ending is None:
        # If it outlived its hook, how it ended is unknown.
        if age_s > _DYING_S or (job := _after_vanishing(job)).ending is None:
            return None
        ended.job = job
    return HookedJob(job, None, foreign=False, gone=True)


def _after_vanishing(job: Job) -> Job:
    """Return a job that gave no ending, with the one that it has left on disk. It has none if that is unknown.

    A job that terminates a helper says so in the helper's last state, which another user's viewer cannot read.
    """
    from tuiwatch.wire.codec import WireError
    from tuiwatch.wire.jobs import read_last_state
    from tuiwatch.wire.last_moments import with_last_moments

    is_killed = not job.is_helper
    if path := paths.last_state_of(job.pid, job.start_ticks):
        with suppress(OSError, WireError):
            job, is_killed = with_last_moments(job, path), job.is_killed_if_gone
            job = replace(job, ending=read_last_state(path).ending)
    ended_at = job.time if job.step_is_exact else time.time()
    return replace(job, ending=Ending(ended_at, killed=True)) if is_killed and not job.ending else job


class HookSockets:
    def __init__(self) -> None:
        self._links: dict[Address, HookConnection] = {}
        self._present: dict[Address, Route] = {}
        self._private: Mapping[Address, Route] = {}
        self._ended = EndedJobs()
        self._first_until: float | None = None
        self._first = True

    def connect(self) -> None:
        """Connect to new hooks. Call this early in a sample, so that they can answer while the rest is read."""
        now = time.monotonic()
        self._first_until = self._first_until or now + FIRST_MESSAGE_S
        self._present = {**self._private, **own_routes()}
        for address, link in list(self._links.items()):
            if link.connection is None and now - link.changed_at >= RETRY_S:
                del self._links[address]
                if address in self._present:
                    self._open(address, link)
        for address in self._present.keys() - self._links.keys():
            self._open(address, None)

    def reach(self, routes: Mapping[Address, Route], *, wait: bool) -> bool:
        """Follow these sockets too, and return whether any is new. With `wait`, the next `read` waits for those."""
        self._private, before = routes, len(self._links)
        for address in routes.keys() - self._present.keys():
            self._present[address] = routes[address]
            if address not in self._links:
                self._open(address, None)
        is_new = len(self._links) > before
        if is_new and wait:
            self._first, self._first_until = True, time.monotonic() + FIRST_MESSAGE_S
        return is_new

    def read(self, deadline: float) -> dict[int, HookedJob]:
        """Return each hooked job by its PID, with those that have ended lately."""
        for link in self._links.values():
            link.begin_sample()
        arriving = [link for link in self._links.values() if link.drain() and link.midway]
        _await_pieces(arriving, min(deadline, time.monotonic() + _ALL_PIECES_S))
        if self._first:
            self._first = False
            self._await_first_messages(min(deadline, self._first_until or deadline))
        self._retire()
        found: dict[int, HookedJob] = {}
        for link in sorted(self._links.values(), key=_preference):
            error = link.error()
            if link.pid and (link.job or error):
                found[link.pid] = HookedJob(link.job, error, not link.peer_pid)
        return self._ended.read(found) | found

    def close(self) -> None:
        for link in self._links.values():
            link.close()
        self._links.clear()

    def _open(self, address: Address, earlier: HookConnection | None) -> None:
        try:
            connection = self._present[address].connect()
        except OSError:
            # Out of descriptors. The next sample tries again.
            return
        if connection:
            self._links[address] = HookConnection(connection, earlier)

    def _await_first_messages(self, deadline: float) -> None:
        while (
            waiting := [link for link in self._links.values() if link.awaits_first_message]
        ) and time.monotonic() < deadline:
            for link in _readable(waiting, deadline - time.monotonic()):
                link.drain(beyond_share=True)
        for link in waiting:
            link.fault = link.fault or _NO_ANSWER

    def _retire(self) -> None:
        """Drop the links to jobs that have ended, and to sockets that have been replaced."""
        current = {link.pid: link for address, link in self._links.items() if address in self._present}
        for address, link in list(self._links.items()):
            successor = None if address in self._present or not link.pid else current.get(link.pid)
            if link.has_job_died:
                # Its last word may have come since this sample's reading.
                link.drain()
                self._ended.add(link)
            elif successor:
                successor.job = successor.job or link.job
            elif link.ended:
                self._ended.add(link)
            else:
                continue
            self._links.pop(address).close()


def _await_pieces(arriving: list[HookConnection], deadline: float) -> None:
    while arriving and time.monotonic() < deadline and (ready := _readable(arriving, _NEXT_PIECE_S)):
        for link in ready:
            link.drain()
        arriving = [link for link in arriving if link.midway]


def _readable(links: list[HookConnection], timeout_s: float) -> list[HookConnection]:
    by_descriptor = {link.connection.fileno(): link for link in links if link.connection}
    # select() fails on the high descriptors of a job that has many files open.
    poll = select.poll()
    for descriptor in by_descriptor:
        poll.register(descriptor, select.POLLIN)
    return [by_descriptor[descriptor] for descriptor, _ in poll.poll(max(0.0, timeout_s) * 1000)]


def _preference(link: HookConnection) -> tuple[bool, bool, float]:
    """Rank the connections to one PID, of which the highest is shown."""
    return link.job is not None, link.error() is None, link.changed_at
