"""This module serves the job's socket. It never waits for a viewer, and reads at most one short line from each."""

import os
import select
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from time import sleep

from tuiwatch.hook import threads
from tuiwatch.hook.publish.descriptors import Socket
from tuiwatch.hook.why.tracing import Tracing
from tuiwatch.model.job import Job, Reading
from tuiwatch.system import paths, settings
from tuiwatch.wire.jobs import LONGEST_REQUEST_BYTES, HookRequest, message, request_in

_MOST_VIEWERS = 32
_UNMAPPED_USER, _HOST_USER_NAMESPACE = 65534, "user:[4026531837]"


@dataclass(slots=True)
class _Viewer:
    socket: Socket
    has: Job | None = None
    unsent: bytes | memoryview = b""
    heard: bytes | None = b""
    """This is the request so far, or None once the viewer has finished sending."""
    replies: deque[bytes] = field(default_factory=deque)
    tracing: Tracing | None = None

    @property
    def events(self) -> int:
        return (select.POLLOUT if self.unsent else 0) | (0 if self.heard is None else select.POLLIN)


class Server:
    def __init__(self, answer: Callable[[HookRequest], Tracing | bytes]) -> None:
        self._answer = answer
        self._home = paths.socket_home()
        self._listener: Socket | None = None
        self._path = ""
        self._viewers: list[_Viewer] = []

    @property
    def watched(self) -> bool:
        return bool(self._viewers)

    @property
    def is_answering(self) -> bool:
        return any(viewer.replies or (viewer.tracing and not viewer.tracing.is_over) for viewer in self._viewers)

    def listen(self) -> None:
        """Bind, or bind again if a cleaner of /tmp has deleted the socket, or the job has closed it."""
        if settings.SIMULATED in os.environ:  # No monitor, recording or alert may ever see a simulated job.
            return
        if self._listener and self._listener.is_ours and os.path.exists(self._path):
            return
        directory = paths.claim_socket_directory(self._home)
        for path in () if self._path else paths.sockets_in(directory):
            if link := paths.connect(path):
                link.close()
        stem = os.path.join(directory, f"{os.getpid()}-{os.urandom(3).hex()}")
        listener = Socket()
        try:
            paths.at_address(listener.link.bind, stem)
            os.chmod(stem, 0o622)  # Even root in a service needs this to connect. The directory keeps others out.
            listener.link.listen(_MOST_VIEWERS)
            os.rename(stem, stem + paths.SOCKET_SUFFIX)
        except OSError:
            listener.close()
            raise
        self._stop_listening(unlink=True)
        self._listener, self._path = listener, stem + paths.SOCKET_SUFFIX

    def wait(self, timeout_s: float) -> dict[int, int]:
        """Sleep until there is something to `serve`. It changes nothing, so another thread may publish meanwhile."""
        poller, listener = select.poll(), self._listener
        sockets = [(viewer.socket, viewer.events) for viewer in self._viewers]
        for each, events in [*sockets, (listener, select.POLLIN)] if listener else sockets:
            if each.number >= 0:  # If the job has closed it, this only looks at whatever has its number.
                poller.register(each.number, events)
        return dict(threads.rest(poller.poll, max(0.0, timeout_s) * 1000))

    def serve(self, ready: dict[int, int]) -> bool:
        """Serve the sockets that are ready, and return whether a new viewer has come."""
        if self._listener and not self._listener.is_ours:
            with suppress(OSError):  # Listen again at once, or a viewer would take the hook to be off.
                self.listen()
            if not self._listener.is_ours:
                self._stop_listening(unlink=True)
        for viewer in self._viewers[:]:
            if not viewer.socket.is_ours or ready.get(viewer.socket.number, 0) & ~(select.POLLOUT | select.POLLIN):
                self._drop(viewer)
                continue
            if ready.get(viewer.socket.number, 0) & select.POLLIN:
                self._hear(viewer)
            if viewer.replies and viewer.has and not viewer.unsent:
                viewer.unsent = memoryview(viewer.replies.popleft())
            if viewer.unsent:
                self._send(viewer)
        return self._listener is not None and self._listener.number in ready and self._accept(self._listener)

    def publish(self, job: Job, trail: tuple[Reading, ...] = ()) -> None:
        """Send the state to each viewer. One who has not yet taken the last message misses this one."""
        for viewer in self._viewers[:]:
            if not viewer.unsent:
                line = message(job, viewer.has) if viewer.has else message(replace(job, trail=trail))
                viewer.has, viewer.unsent = job, memoryview(line)
                self._send(viewer)

    def close(self, *, unlink: bool) -> None:
        """Close every socket. A forked child closes its copies, and leaves the parent's socket file in place."""
        self._stop_listening(unlink=unlink)
        for viewer in self._viewers[:]:
            self._drop(viewer)

    def _stop_listening(self, *, unlink: bool) -> None:
        listener, self._listener = self._listener, None
        with suppress(OSError):
            if listener:
                listener.close()
            if listener and unlink:
                os.unlink(self._path)

    def _accept(self, listener: Socket) -> bool:
        came = False
        for _ in range(_MOST_VIEWERS):
            try:
                accepted = Socket(listener)
                user = paths.peer(accepted.link)[1]
            except BlockingIOError:
                break
            except OSError:  # The job has no descriptor to spare.
                sleep(0.2)
                break
            if self._may_view(user) and len(self._viewers) < _MOST_VIEWERS:
                self._viewers.append(_Viewer(accepted))
                came = True
            else:
                accepted.close()
        return came

    def _may_view(self, user: int) -> bool:
        """Admit the owner and root. In a rootless container, the host's root is known by entering our directory."""
        with suppress(OSError):
            if user == _UNMAPPED_USER and os.readlink("/proc/self/ns/user") != _HOST_USER_NAMESPACE:
                return not os.stat(os.path.dirname(self._path)).st_mode & 0o077
        return user in (0, os.geteuid())

    def _hear(self, viewer: _Viewer) -> None:
        try:
            data = viewer.socket.link.recv(LONGEST_REQUEST_BYTES)
        except OSError:
            data = b""
        line, end, _ = ((viewer.heard or b"") + data).partition(b"\n")
        viewer.heard = line if data and not end and len(line) < LONGEST_REQUEST_BYTES else None
        if end and (request := request_in(line)):
            if isinstance(answer := self._answer(request), bytes):
                viewer.replies.append(answer)
            else:
                viewer.tracing, viewer.replies = answer, answer.replies

    def _send(self, viewer: _Viewer) -> None:
        try:
            # The job may have restored SIGPIPE's default, which would kill it.
            viewer.unsent = viewer.unsent[viewer.socket.link.send(viewer.unsent, socket.MSG_NOSIGNAL) :] or b""
        except BlockingIOError:
            pass
        except OSError:
            self._drop(viewer)

    def _drop(self, viewer: _Viewer) -> None:
        self._viewers = [each for each in self._viewers if each is not viewer]
        if viewer.tracing:
            viewer.tracing.is_cancelled = True
        with suppress(OSError):
            viewer.socket.close()
