"""This module says where hooks put their sockets and last states, and where viewers look for them."""

import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING

from tuiwatch.system import settings

if TYPE_CHECKING:  # It is slow to import, and a viewer that finds no hook never needs it.
    import socket

SOCKET_SUFFIX = ".sock"
LAST_STATE_SUFFIX = ".job.json"
_OUR_SOCKET = re.compile(r"\d+-[0-9a-f]+\.sock")
_LONGEST_ADDRESS = 100


def socket_home() -> str:
    # $TMPDIR and $XDG_RUNTIME_DIR would not do: they differ between a batch job and a login.
    chosen = os.environ.get(settings.DIR)
    return os.path.realpath(chosen) if chosen else f"/tmp/tuiwatch-{os.geteuid()}"


def last_state_directory() -> str:
    given = os.environ.get("XDG_STATE_HOME", "")
    return os.path.join(given if os.path.isabs(given) else os.path.expanduser("~/.local/state"), "tuiwatch")


def last_state_of(pid: int, start_ticks: int | None) -> str | None:
    """Return the file of this user's process on this host, if it has one."""
    directory = os.environ.get(settings.TRIAL) or last_state_directory()
    own = re.compile(rf"-{pid}-\d+-{start_ticks}(\.ok)?{re.escape(LAST_STATE_SUFFIX)}$")
    with suppress(OSError):
        return next((os.path.join(directory, name) for name in os.listdir(directory) if own.search(name)), None)
    return None


def claim_socket_directory(home: str) -> str:
    """Return a directory that only this user can enter: `home` if it can be had, else one in or beside it."""
    with suppress(FileExistsError):
        os.makedirs(home, mode=0o700)
    if _make_private(home):
        return home
    # A directory of the user's own that has other uses keeps its mode, and holds ours.
    inside = _is_own(home)
    prefix = os.path.join(home, "tuiwatch-") if inside else f"{home}-"
    for candidate in _starting_with(prefix):
        if _make_private(candidate):
            return candidate
    fresh = prefix + os.urandom(4).hex()
    os.mkdir(fresh, 0o700)
    return fresh


def socket_directories() -> list[str]:
    """Return the directories of sockets that this user may read: their own, and for root everyone's."""
    home, user = socket_home(), os.geteuid()
    everyone = user == 0 and not os.environ.get(settings.DIR)
    beside = _starting_with("/tmp/tuiwatch-" if everyone else f"{home}-")
    found = []
    for path in dict.fromkeys(chain([home], beside, _starting_with(os.path.join(home, "tuiwatch-")))):
        with suppress(OSError):
            info = os.lstat(path)
            if stat.S_ISDIR(info.st_mode) and user in (0, info.st_uid):
                found.append(path)
    return found


def sockets_in(directory: str) -> list[str]:
    """Return the sockets that are named as a hook names them, so that another program's are never touched."""
    try:
        return [os.path.join(directory, name) for name in os.listdir(directory) if _OUR_SOCKET.fullmatch(name)]
    except OSError:
        return []


def at_address(action: Callable[[str], None], path: str) -> None:
    """Bind or connect to `path`, even if it is too long for a socket's address."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        action(path)
        return
    directory = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
    try:
        action(f"/proc/self/fd/{directory}/{os.path.basename(path)}")
    finally:
        os.close(directory)


def connect(path: str, *, clear_stale: bool = True) -> "socket.socket | None":
    """Return a non-blocking connection, or None if nobody listens there. `clear_stale` removes such a socket.

    A hook gives its socket this name only once it listens, so a refusal is final.
    """
    import socket

    link = socket.socket(socket.AF_UNIX)
    link.setblocking(False)
    try:
        at_address(link.connect, path)
    except OSError as error:
        link.close()
        with suppress(OSError):
            if clear_stale and isinstance(error, ConnectionRefusedError) and stat.S_ISSOCK(os.lstat(path).st_mode):
                os.unlink(path)
        return None
    return link


def peer(link: "socket.socket") -> tuple[int, int]:
    """Return the peer's PID and user, as the kernel vouches. The PID is 0 if it is outside this namespace."""
    import socket

    pid, user, _ = memoryview(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)).cast("I")
    return pid, user


def _starting_with(prefix: str) -> Iterator[str]:
    parent, start = os.path.split(prefix)
    with suppress(OSError):
        yield from sorted([os.path.join(parent, name) for name in os.listdir(parent) if name.startswith(start)])


def _is_own(path: str) -> bool:
    try:
        info = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(info.st_mode) and info.st_uid == os.geteuid()


def _make_private(path: str) -> bool:
    if not _is_own(path):
        return False
    mode = stat.S_IMODE(os.lstat(path).st_mode)
    if mode != 0o700:
        if mode & stat.S_ISVTX or not all(map(_OUR_SOCKET.fullmatch, os.listdir(path))):
            return False
        os.chmod(path, 0o700)
    return True
