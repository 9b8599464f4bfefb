"""This module finds hooks' sockets: in our own directories, and in a job's view of the file system.

That view is reached through /proc/PID/root. The job controls everything there, so nothing is removed, and no link is
left for the kernel to follow: it would resolve an absolute one against our root.
"""

import errno
import os
import stat
import time
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from tuiwatch.collect.host.processes import ProcessFacts, SocketHome
from tuiwatch.collect.poller import Poller, Task
from tuiwatch.system import paths, procfs

if TYPE_CHECKING:
    import socket

SEARCH_PERIOD_S = 1.5

_REPEATS_PER_SAMPLE = 16
_FIRST_WAIT_S, _LATER_WAIT_S = 1.0, 0.2
_MOST_STEPS = 128
_MOST_DIRECTORIES = 64
_NO_FOLLOW = os.O_PATH | os.O_NOFOLLOW

Address = tuple[str, int, int]
"""An `Address` is a socket's name, device and inode. It is the same by every path, and changes at each bind."""


class Route(NamedTuple):
    """A `Route` is the path of a socket, as the process `seen_by` sees it. None stands for this process."""

    path: str
    seen_by: int | None = None

    def is_named_for(self, pid: int) -> bool:
        """Tell whether the socket is in our own directories and bears this PID, as its job knows it."""
        return self.seen_by is None and os.path.basename(self.path).startswith(f"{pid}-")

    def connect(self) -> "socket.socket | None":
        if self.seen_by is None:
            return paths.connect(self.path)
        with suppress(OSError), _opened(self.seen_by, self.path) as file:
            if stat.S_ISSOCK(os.fstat(file).st_mode):
                return paths.connect(f"/proc/self/fd/{file}", clear_stale=False)
        return None


class ContainerSockets:
    def __init__(self) -> None:
        self._poller = Poller("tuiwatch-private")
        self._found: dict[SocketHome, dict[Address, str]] = {}
        self._searched_at: dict[SocketHome, float] = {}
        self._wait_s = _FIRST_WAIT_S

    def search(self, views: Mapping[SocketHome, int], deadline: float) -> dict[Address, Route]:
        """Return the sockets in each view, given a process that has it. New views go first, and others take turns."""
        now = time.monotonic()
        self._searched_at = {view: at for view, at in self._searched_at.items() if view in views}
        self._found = {view: self._found.get(view, {}) for view in views}
        due = [view for view, at in self._searched_at.items() if now - at >= SEARCH_PERIOD_S]
        due = sorted(due, key=self._searched_at.__getitem__)[:_REPEATS_PER_SAMPLE]
        tasks: dict[Hashable, Task] = {}
        for view in (*(views.keys() - self._searched_at.keys()), *due):
            self._searched_at[view] = now
            tasks[view] = partial(self._search, view, views[view])
        if tasks:
            # A job's mounts may be on a server that does not answer.
            self._poller.run(tasks, min(deadline, now + self._wait_s))
        self._wait_s = _LATER_WAIT_S
        return {address: Route(path, pid) for view, pid in views.items() for address, path in self._found[view].items()}

    def close(self) -> None:
        self._poller.close()

    def _search(self, view: SocketHome, pid: int) -> None:
        self._found[view] = dict(found for path in _directories(pid, view.home) for found in _sockets(pid, path))


def own_routes() -> dict[Address, Route]:
    return {address: Route(path) for folder in paths.socket_directories() for address, path in _addresses_in(folder)}


def routes_toward(pid: int) -> Iterator[Route]:
    """Yield every socket that may be this process's hook, the likeliest first."""
    yield from sorted(own_routes().values(), key=lambda route: not route.is_named_for(pid))
    facts = ProcessFacts(pid)
    facts.read_environment()
    for directory in _directories(pid, facts.view.home) if facts.view else ():
        yield from (Route(path, pid) for _, path in _sockets(pid, directory))


def _directories(pid: int, home: str | None) -> list[str]:
    # In a user namespace, the number in the name is not the one by which we know the user.
    if home is None:
        homes = _starting_with(pid, "/tmp/tuiwatch-")
    else:
        home = home.rstrip("/")
        homes = [home, *_starting_with(pid, f"{home}-")]
    return [path for each in homes for path in (each, *_starting_with(pid, f"{each}/tuiwatch-"))]


def _starting_with(pid: int, prefix: str) -> list[str]:
    parent, start = os.path.split(prefix)
    with suppress(OSError), _opened(pid, parent) as directory:
        names = sorted(name for name in os.listdir(f"/proc/self/fd/{directory}") if name.startswith(start))
        return [os.path.join(parent, name) for name in names[:_MOST_DIRECTORIES]]
    return []


def _sockets(pid: int, path: str) -> Iterator[tuple[Address, str]]:
    with suppress(OSError), _opened(pid, path) as directory:
        if os.geteuid() in (0, os.fstat(directory).st_uid):
            for address, _ in _addresses_in(f"/proc/self/fd/{directory}"):
                yield address, os.path.join(path, address[0])


def _addresses_in(directory: str) -> Iterator[tuple[Address, str]]:
    """Yield the address and the path of each hook's socket in a directory."""
    for path in paths.sockets_in(directory):
        try:
            info = os.lstat(path)
        except OSError:
            continue
        if stat.S_ISSOCK(info.st_mode):
            yield (os.path.basename(path), info.st_dev, info.st_ino), path


@contextmanager
def _opened(pid: int, path: str) -> Iterator[int]:
    """Open what `path` names to that process, and yield its descriptor."""
    with ExitStack() as stack:
        trail = [os.open(f"{procfs.ROOT}/{pid}/root", os.O_PATH | os.O_DIRECTORY)]
        stack.callback(os.close, trail[0])
        ahead = path.split("/")
        for _ in range(_MOST_STEPS):
            if not ahead:
                yield trail[-1]
                return
            name = ahead.pop(0)
            if name == "..":
                trail = trail[:-1] or trail
            elif name not in ("", "."):
                file = os.open(name, _NO_FOLLOW, dir_fd=trail[-1])
                stack.callback(os.close, file)
                if stat.S_ISLNK(os.fstat(file).st_mode):
                    target = os.readlink("", dir_fd=file)
                    ahead[:0] = target.split("/")
                    trail = trail[:1] if target.startswith("/") else trail
                else:
                    trail.append(file)
        raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
