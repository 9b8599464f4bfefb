"""This module reads processes from /proc directly. psutil takes several times as long: see benchmarks/plumbing.py."""

import os
import pwd
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

ROOT = "/proc"
TICKS_PER_S = os.sysconf("SC_CLK_TCK")

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_LONGEST_COMMAND_BYTES = 1 << 16
_LONGEST_ENVIRONMENT_BYTES = 1 << 20
_MOST_OPEN_STATS = 256
_PF_EXITING, _PF_FORKNOEXEC = 0x4, 0x40
_HOST_PID_NAMESPACE = "pid:[4026531836]"
_DEVICE_FILE = re.compile(r".*/dev/nvidia(\d+|-uvm)")


class ProcessState(Enum):
    ALIVE = auto()
    GONE = auto()
    REUSED = auto()
    """The process has gone, and a live one has its PID."""


class Stat(NamedTuple):
    name: bytes
    cpu_ticks: int
    start_ticks: int
    """This counts from boot. With the PID, it identifies a process for good."""
    rss_bytes: int
    dead: bool
    """This is true of a zombie, or a process on its way there: giving back a GPU's memory can take seconds."""
    parent: int
    group: int
    session: int
    bare_fork: bool
    """This is true if the process has not called exec, so that it keeps its parent's descriptors."""
    stopped: bool
    """This is true if a signal or a debugger has stopped the process."""
    stack_address: int
    """This is drawn at random at each exec, so a process shares it with its forks. It is 0 if we may not look."""

    def state_of(self, start_ticks: int | None) -> ProcessState:
        """Tell what has become of the process that had this PID and this start. None stands for any start."""
        if self.dead:
            return ProcessState.GONE
        return ProcessState.ALIVE if start_ticks in (None, self.start_ticks) else ProcessState.REUSED


def read(path: str, limit: int = 4096) -> bytes:
    """Return the start of a file under /proc, or nothing if it cannot be read."""
    try:
        file = os.open(f"{ROOT}/{path}", os.O_RDONLY)
        try:
            return os.read(file, limit)
        finally:
            os.close(file)
    except OSError:
        return b""


def stat(pid: int) -> Stat | None:
    return _parsed_stat(read(f"{pid}/stat"))


class OpenStats:
    """`OpenStats` reads the same processes again and again, and keeps some of their files open for that."""

    def __init__(self) -> None:
        self._files: dict[int, int] = {}

    def read(self, pid: int) -> Stat | None:
        try:
            if pid not in self._files and len(self._files) < _MOST_OPEN_STATS:
                self._files[pid] = os.open(f"{ROOT}/{pid}/stat", os.O_RDONLY)
            return _parsed_stat(os.pread(self._files[pid], 4096, 0))
        except KeyError:
            return stat(pid)
        except OSError:  # An open file stays with the process that has ended, though another may have its PID.
            self.keep_only(self._files.keys() - {pid})
            return stat(pid)

    def keep_only(self, pids: Iterable[int]) -> None:
        for pid in self._files.keys() - pids:
            os.close(self._files.pop(pid))


# A process that has slept since the last sample, as a notebook mostly has, gives the same line again.
@lru_cache(maxsize=512)
def _parsed_stat(line: bytes) -> Stat | None:
    # The name may itself hold spaces and brackets.
    head, _, tail = line.rpartition(b")")
    fields = tail.split(None, 26)
    if len(fields) < 26:
        return None
    flags = int(fields[6])
    return Stat(
        name=head.partition(b"(")[2],
        cpu_ticks=int(fields[11]) + int(fields[12]),
        start_ticks=int(fields[19]),
        rss_bytes=int(fields[21]) * _PAGE_BYTES,
        dead=fields[0] in (b"Z", b"X") or bool(flags & _PF_EXITING),
        parent=int(fields[1]),
        group=int(fields[2]),
        session=int(fields[3]),
        bare_fork=bool(flags & _PF_FORKNOEXEC),
        stopped=fields[0] in (b"T", b"t"),
        stack_address=int(fields[25]),
    )


def every_stat() -> dict[int, Stat]:
    """Return every process by rising PID, or raise OSError."""
    pids = sorted(int(name) for name in os.listdir(ROOT) if name.isdecimal())
    return {pid: found for pid in pids if (found := stat(pid))}


def children_by_parent(stats: Mapping[int, Stat]) -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for pid, found in stats.items():
        children.setdefault(found.parent, []).append(pid)
    return children


def descendants(pid: int, children: Mapping[int, list[int]], excluded: Container[int] = ()) -> Iterator[int]:
    """Yield a process's descendants, but for those in `excluded` and their own."""
    waiting, seen = [pid], {pid}
    while waiting:
        for child in children.get(waiting.pop(), ()):
            if child not in excluded and child not in seen:
                seen.add(child)
                waiting.append(child)
                yield child


def state_of(pid: int, start_ticks: int | None) -> ProcessState:
    """Tell what has become of the process that had this PID and start, even if /proc hides it."""
    if now := stat(pid):
        return now.state_of(start_ticks)
    # /proc may be hidden, or we may be out of descriptors.
    try:
        os.getpgid(pid)
    except OSError as error:
        return ProcessState.GONE if isinstance(error, ProcessLookupError) else ProcessState.ALIVE
    return ProcessState.ALIVE


def is_gone(pid: int) -> bool:
    return state_of(pid, None) is ProcessState.GONE


def owner(pid: int) -> int | None:
    try:
        return os.stat(f"{ROOT}/{pid}").st_uid
    except OSError:
        return None


def user_name(uid: int) -> str:
    """Return a user's name, or else the number. This blocks for as long as a directory server does not answer."""
    try:
        return os.fsencode(pwd.getpwuid(uid).pw_name).decode("utf-8", "replace")
    except KeyError:
        return str(uid)


def command_line(pid: int) -> bytes:
    """Return the arguments, with NULs between. This blocks for as long as a wedged process holds its memory map."""
    return read(f"{pid}/cmdline", _LONGEST_COMMAND_BYTES).rstrip(b"\0")


def variables(pid: int, names: Iterable[str]) -> dict[str, str]:
    """Return these variables as the process started with them. This can block as `command_line` does."""
    entries, found = b"\0" + read(f"{pid}/environ", _LONGEST_ENVIRONMENT_BYTES) + b"\0", {}
    for name in names:
        if (start := entries.find(b"\0%s=" % name.encode())) >= 0:
            start += len(name) + 2
            found[name] = entries[start : entries.index(b"\0", start)].decode("utf-8", "replace")
    return found


def link(path: str) -> str | None:
    try:
        return os.readlink(f"{ROOT}/{path}")
    except OSError:
        return None


def in_host_namespace(*, unknown: bool) -> bool:
    """Tell whether our PIDs are the host's, or return `unknown` if /proc does not say."""
    namespace = link("self/ns/pid")
    return unknown if namespace is None else namespace == _HOST_PID_NAMESPACE


def open_gpus(pid: int) -> frozenset[str] | None:
    """Return the N of each /dev/nvidiaN that the process has open, or None if we may not look."""
    try:
        files = [link(f"{pid}/fd/{name}") or "" for name in os.listdir(f"{ROOT}/{pid}/fd")]
    except OSError as error:
        return None if isinstance(error, PermissionError) else frozenset()
    return frozenset(match[1] for match in map(_DEVICE_FILE.fullmatch, files) if match)


def uses_gpu(pid: int) -> bool | None:
    """Tell whether a process has a GPU open or CUDA loaded, or None if we may not look. A wedged one blocks this."""
    if open_gpus(pid):
        return True
    try:
        with open(f"{ROOT}/{pid}/maps", "rb") as maps:
            return any(b"/libcuda.so" in line for line in maps)
    except OSError as error:
        return None if isinstance(error, PermissionError) else False


def boot_time() -> int | None:
    words = read("stat", 1 << 20).partition(b"\nbtime ")[2].split(None, 1)
    return int(words[0]) if words else None
