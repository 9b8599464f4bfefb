"""This module keeps the hook's file descriptors out of the job's way.

The job may have closed 0, 1 or 2, and still write there. It may close descriptors that it never opened, and get
those numbers for files of its own. So ours lie high, and each is used or closed only while it is still ours.
"""

import ctypes
import errno
import fcntl
import os
import resource
import socket
from typing import TypeVar

# These calls keep the GIL, so the job cannot open a file between our check and our use. None of them can block.
_LIBC = ctypes.PyDLL(None, use_errno=True)
_Path = ctypes.c_char * 4096
_SELECTS_LIMIT = 1024
_ROOM = 64
_Kind = TypeVar("_Kind", bound="Descriptor")


class Descriptor:
    def __init__(self, low: int) -> None:
        """Take over a descriptor that has just been opened, and move it to a high number."""
        try:
            floor = max(3, min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _SELECTS_LIMIT) - _ROOM)
            self.number = _checked(_LIBC.fcntl(low, fcntl.F_DUPFD_CLOEXEC, floor))
            self._target = _target(self.number)
        finally:
            os.close(low)

    @property
    def is_ours(self) -> bool:
        return self.number >= 0 and _target(self.number) == self._target

    def fileno(self) -> int:
        if not self.is_ours:
            raise _error(errno.EBADF)
        return self.number

    def close(self) -> None:
        was_ours, number, self.number = self.is_ours, self.number, -1
        if was_ours:
            os.close(number)

    def __enter__(self: _Kind) -> _Kind:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Socket(Descriptor):
    """A `Socket` is a Unix socket that never blocks."""

    _FLAGS = socket.SOCK_NONBLOCK | socket.SOCK_CLOEXEC

    def __init__(self, listener: "Socket | None" = None) -> None:
        """Open a new socket, or accept the next connection to `listener`."""
        if listener:
            low = _LIBC.accept4(listener.fileno(), None, None, self._FLAGS)
        else:
            low = _LIBC.socket(socket.AF_UNIX, socket.SOCK_STREAM | self._FLAGS, 0)
        super().__init__(_checked(low))
        self._link = _Borrowed(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, self.number)
        self._link.setblocking(False)  # This overrides any default timeout that the job has set.

    @property
    def link(self) -> socket.socket:
        self.fileno()
        return self._link


class _Borrowed(socket.socket):
    def __del__(self) -> None:
        self.detach()


def create(path: str, *, is_new: bool = True) -> Descriptor:
    """Create a file that only its owner can read, or open it again. That can block, so this lets go of the GIL."""
    low = os.open(path, os.O_RDWR | (os.O_CREAT | os.O_EXCL if is_new else 0), 0o600)
    if (target := _target(low)) and os.fsencode(os.path.basename(path)) not in target:
        raise _error(errno.EBADF)
    file = Descriptor(low)
    if low <= 2 and os.lseek(file.number, 0, os.SEEK_CUR):  # The job has printed to it meanwhile.
        os.ftruncate(file.number, os.lseek(file.number, 0, os.SEEK_SET))
    return file


def _target(number: int) -> bytes:
    _LIBC.readlink(b"/proc/self/fd/%d" % number, name := _Path(), 4095)
    return name.value.removesuffix(b" (deleted)")


def _checked(result: int) -> int:
    if result < 0:
        raise _error(ctypes.get_errno())
    return result


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
