"""The job's socket. It only writes, and never waits for a viewer."""

import os
import select
import socket
from contextlib import suppress
from dataclasses import dataclass, replace

from tuiwatch import places
from tuiwatch.model.job import Job, Reading
from tuiwatch.wire.jobs import message

_MOST_VIEWERS = 32


@dataclass(slots=True)
class _Viewer:
    link: socket.socket
    has: Job | None = None
    unsent: bytes | memoryview = b""


class Server:
    def __init__(self) -> None:
        self._home = places.socket_home()
        self._listener: socket.socket | None = None
        self._path = ""
        self._viewers: list[_Viewer] = []
        self._alarm: socket.socket | None = None
        self._alarm_button: socket.socket | None = None

    @property
    def watched(self) -> bool:
        return bool(self._viewers)

    def listen(self) -> None:
        """Bind, or bind again if the socket has been deleted, as cleaners of /tmp do."""
        if self._listener and os.path.exists(self._path):
            return
        if self._alarm is None:
            self._alarm, self._alarm_button = socket.socketpair()
        directory = places.claim_socket_directory(self._home)
        for path in places.sockets_in(directory):
            if link := places.connect(path):
                link.close()
        stem = os.path.join(directory, f"{os.getpid()}-{os.urandom(3).hex()}")
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.setblocking(False)
            places.at_address(listener.bind, stem)
            os.chmod(stem, 0o600)
            listener.listen(_MOST_VIEWERS)
            os.rename(stem, stem + places.SOCKET_SUFFIX)
        except OSError:
            listener.close()
            raise
        if self._listener:
            self._listener.close()
        self._listener, self._path = listener, stem + places.SOCKET_SUFFIX

    def wait(self, timeout_s: float) -> bool:
        """Sleep until there is something to do. True if a viewer has come."""
        poller = select.poll()
        for link in filter(None, (self._listener, self._alarm)):
            poller.register(link, select.POLLIN)
        for viewer in self._viewers:
            poller.register(viewer.link, select.POLLOUT if viewer.unsent else 0)
        ready = dict(poller.poll(max(0.0, timeout_s) * 1000))
        if self._alarm and self._alarm.fileno() in ready:
            self._alarm.recv(4096)
        for viewer in self._viewers[:]:
            if ready.get(viewer.link.fileno(), 0) & ~select.POLLOUT:
                self._drop(viewer)
            elif viewer.unsent:
                self._send(viewer)
        return self._listener is not None and self._listener.fileno() in ready and self._accept(self._listener)

    def interrupt(self) -> None:
        """End the current or the next wait. Any thread may call it."""
        with suppress(OSError):
            if self._alarm_button:
                self._alarm_button.send(b".", socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def publish(self, job: Job, trail: tuple[Reading, ...] = ()) -> None:
        """A viewer who has not yet taken the last message misses this one."""
        for viewer in self._viewers[:]:
            if not viewer.unsent:
                line = message(job, viewer.has) if viewer.has else message(replace(job, trail=trail))
                viewer.has, viewer.unsent = job, memoryview(line)
                self._send(viewer)

    def close(self, *, unlink: bool) -> None:
        """A forked child closes its copies, and leaves the parent's socket in place."""
        if unlink and self._path:
            with suppress(OSError):
                os.unlink(self._path)
        for link in (self._listener, self._alarm, self._alarm_button, *(viewer.link for viewer in self._viewers)):
            with suppress(OSError):
                if link:
                    link.close()
        self._listener, self._viewers = None, []

    def _accept(self, listener: socket.socket) -> bool:
        came = False
        for _ in range(_MOST_VIEWERS):
            try:
                link, _address = listener.accept()
            except BlockingIOError:
                break
            except OSError:  # the job has no descriptor to spare
                select.poll().poll(200)
                break
            if places.peer(link)[1] in (0, os.geteuid()) and len(self._viewers) < _MOST_VIEWERS:
                link.setblocking(False)
                self._viewers.append(_Viewer(link))
                came = True
            else:
                link.close()
        return came

    def _send(self, viewer: _Viewer) -> None:
        try:
            # The job may have restored SIGPIPE's default, which would kill it.
            viewer.unsent = viewer.unsent[viewer.link.send(viewer.unsent, socket.MSG_NOSIGNAL) :] or b""
        except BlockingIOError:
            pass
        except OSError:
            self._drop(viewer)

    def _drop(self, viewer: _Viewer) -> None:
        self._viewers.remove(viewer)
        viewer.link.close()
