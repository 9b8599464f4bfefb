"""Reads /proc directly: psutil takes longer to import, and several times as long for each process."""

import os
from enum import Enum, auto
from typing import NamedTuple

ROOT = "/proc"
TICKS_PER_S = os.sysconf("SC_CLK_TCK")

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_LONGEST_COMMAND_BYTES = 1 << 16
_LONGEST_ENVIRONMENT_BYTES = 1 << 20
_PF_EXITING = 0x4


class Stat(NamedTuple):
    name: bytes
    cpu_ticks: int
    start_ticks: int
    """Since boot. With the PID, it identifies a process for good."""
    rss_bytes: int
    dead: bool
    """A zombie, or on its way there: giving back a GPU's memory can take the kernel seconds."""


class Fate(Enum):
    ALIVE = auto()
    GONE = auto()
    REUSED = auto()
    """Gone, and a live process has its PID."""


def read(path: str, limit: int = 4096) -> bytes:
    """The start of a file under /proc, or nothing if it cannot be read."""
    try:
        file = os.open(f"{ROOT}/{path}", os.O_RDONLY)
        try:
            return os.read(file, limit)
        finally:
            os.close(file)
    except OSError:
        return b""


def stat(pid: int) -> Stat | None:
    # The name may itself hold spaces and brackets.
    head, _, tail = read(f"{pid}/stat").rpartition(b")")
    fields = tail.split(None, 22)
    if len(fields) < 22:
        return None
    cpu_ticks = int(fields[11]) + int(fields[12])
    dead = fields[0] in (b"Z", b"X") or bool(int(fields[6]) & _PF_EXITING)
    return Stat(head.partition(b"(")[2], cpu_ticks, int(fields[19]), int(fields[21]) * _PAGE_BYTES, dead)


def fate(pid: int, start_ticks: int | None) -> Fate:
    """What has become of the process that had this PID and start."""
    if now := stat(pid):
        if now.dead:
            return Fate.GONE
        return Fate.ALIVE if start_ticks in (None, now.start_ticks) else Fate.REUSED
    # /proc may be hidden, or we may be out of descriptors.
    try:
        os.getpgid(pid)
    except OSError as error:
        return Fate.GONE if isinstance(error, ProcessLookupError) else Fate.ALIVE
    return Fate.ALIVE


def owner(pid: int) -> int | None:
    try:
        return os.stat(f"{ROOT}/{pid}").st_uid
    except OSError:
        return None


def command_line(pid: int) -> bytes:
    """Arguments with NULs between. This blocks for as long as a wedged process holds its memory map."""
    return read(f"{pid}/cmdline", _LONGEST_COMMAND_BYTES).rstrip(b"\0")


def variable(pid: int, name: str) -> str | None:
    """From the environment that the process started with. This can block as `command_line` does."""
    prefix = name.encode() + b"="
    entries = read(f"{pid}/environ", _LONGEST_ENVIRONMENT_BYTES).split(b"\0")
    return next(
        (entry[len(prefix) :].decode("utf-8", "replace") for entry in entries if entry.startswith(prefix)), None
    )


def boot_time() -> int | None:
    words = read("stat", 1 << 20).partition(b"\nbtime ")[2].split(None, 1)
    return int(words[0]) if words else None
