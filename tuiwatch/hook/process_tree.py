"""This module reads from /proc when a process began, and how much work it and its descendants have done."""

import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_BYTE_COUNTS = (b"rchar:", b"wchar:", b"read_bytes:", b"write_bytes:")


class WorkDone(NamedTuple):
    cpu_s: float = 0.0
    io_bytes: int = 0
    ram_bytes: int = 0
    """What comes from a socket or a mapped file is in no count of bytes read, but it fills RAM."""


def start_ticks(pid: str = "self") -> int | None:
    """Return when the process began. With the PID, this identifies it whatever the clock says."""
    with suppress(OSError):
        return int(_stat(pid)[19])
    return None


def variable(pid: str, name: str) -> str | None:
    """Return the value that the process was started with."""
    with suppress(OSError):
        pairs = (each.partition("=") for each in os.fsdecode(_read(f"{pid}/environ")).split("\0"))
        return next((value for key, _, value in pairs if key == name), None)
    return None


def has_torch(pid: str) -> bool:
    with suppress(OSError):
        return b"/libtorch_python.so" in _read(f"{pid}/maps")
    return False


def blocked_in_main_thread(signal_number: int) -> bool:
    with suppress(OSError, IndexError):
        return bool(int(_read("self/status").partition(b"SigBlk:")[2].split()[0], 16) >> (signal_number - 1) & 1)
    return True


def descendants() -> list[str]:
    """Return the PIDs of the job's children and of theirs, without the hook's own and without other ranks."""
    found = ["self"]
    for process in found:
        for thread in _threads(process, of_the_hook=False):
            with suppress(OSError):  # It may end at any moment.
                found += (each for each in _read(f"{thread}/children").decode().split() if not _is_another_rank(each))
    return found[1:]


def usage() -> WorkDone:
    """Count the job's CPU time and its bytes read or written, with its children's and without the hook's own."""
    counted: list[tuple[int, Any]] = []
    for process in ("self", *descendants()):
        with suppress(OSError):
            counted.append((1, _usage_of(process, with_children=True)))
            counted += ((-1, _usage_of(each, with_children=False)) for each in _threads(process, of_the_hook=True))
    return WorkDone(*(sum(sign * each[part] for sign, each in counted) for part in range(len(WorkDone._fields))))


def _threads(process: str, *, of_the_hook: bool) -> Iterator[str]:
    with suppress(OSError):
        for thread in (f"{process}/task/{name}" for name in os.listdir(f"/proc/{process}/task")):
            with suppress(OSError):
                if (_read(f"{thread}/comm") == b"tuiwatch\n") == of_the_hook:
                    yield thread


def _usage_of(task: str, *, with_children: bool) -> WorkDone:
    words = []
    with suppress(OSError):  # Not every kernel counts bytes.
        words = _read(f"{task}/io").split()
    io_bytes = sum(int(count) for name, count in zip(words[::2], words[1::2], strict=True) if name in _BYTE_COUNTS)
    stat = _stat(task)
    cpu_s = sum(map(int, stat[11 : 15 if with_children else 13])) / _TICKS_PER_S
    return WorkDone(cpu_s, io_bytes, int(stat[21]) * mmap.PAGESIZE * with_children)


def _is_another_rank(pid: str) -> bool:
    """Tell whether a child is another rank. Under Lightning they are rank 0's children, and spin while they wait."""
    return variable(pid, "LOCAL_RANK") not in (None, os.environ.get("LOCAL_RANK", "0"))


def _stat(task: str) -> list[bytes]:
    if len(fields := _read(f"{task}/stat").rpartition(b")")[2].split()) < 22:
        raise ProcessLookupError(task)
    return fields


def _read(path: str) -> bytes:
    with open(f"/proc/{path}", "rb", buffering=0) as file:
        return file.readall()
