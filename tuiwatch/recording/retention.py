"""Deletes a host's oldest recordings, to keep to an age or a size."""

import fcntl
import math
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tuiwatch.model.recording import Header
from tuiwatch.recording.members import Decoder, NewerFormat
from tuiwatch.recording.writer import SUFFIX, host_in_name, index_path

# Whole files are deleted, so each holds only a part of what is kept.
_PARTS = 10
_LONGEST_FILE_S = 86400
_HEADER_BYTES = 1 << 14


class Keep(NamedTuple):
    age_s: float = math.inf
    size_bytes: float = math.inf

    def fills_a_file(self, age_s: float, size_bytes: int) -> bool:
        return age_s >= min(self.age_s / _PARTS, _LONGEST_FILE_S) or size_bytes >= self.size_bytes / _PARTS


class _File(NamedTuple):
    written: float
    size_bytes: int
    path: str
    pid: int


def delete_oldest(directory: str, host: str, keep: Keep) -> list[str]:
    """Leaves room for one more file, and returns those that it deleted. Raises OSError."""
    deleted = []
    files = sorted(_own_files(directory, host))
    excess_bytes = sum(each.size_bytes for each in files) - keep.size_bytes * (1 - 1 / _PARTS)
    for each in files:
        is_due = excess_bytes > 0 or time.time() - each.written > keep.age_s
        with suppress(FileNotFoundError):  # another recorder was quicker
            if is_due and not _is_being_written(each):
                os.unlink(each.path)
                deleted.append(each.path)
                excess_bytes -= each.size_bytes
                if _own_status(index_path(each.path)):
                    os.unlink(index_path(each.path))
    return deleted


def _own_files(directory: str, host: str) -> Iterator[_File]:
    pattern = re.compile(rf"{host_in_name(host)}\.(\d{{1,9}})\.\d+(-\d+)?{re.escape(SUFFIX)}")
    for name in os.listdir(directory):
        path = os.path.join(directory, name)
        if not ((match := pattern.fullmatch(name)) and (status := _own_status(path))):
            continue
        if (header := _header(path)) and header.host == host and not header.command:
            index = _own_status(index_path(path))
            yield _File(status.st_mtime, status.st_size + (index.st_size if index else 0), path, int(match[1]))


def _own_status(path: str) -> os.stat_result | None:
    with suppress(OSError):
        if stat.S_ISREG((status := os.lstat(path)).st_mode) and status.st_uid == os.geteuid():
            return status
    return None


def _header(path: str) -> Header | None:
    with suppress(OSError, NewerFormat), open(path, "rb") as file:
        decoder = Decoder(file.read(_HEADER_BYTES))
        next(decoder.records(), None)
        return decoder.header
    return None


def _is_being_written(own: _File) -> bool:
    if _has_open(own.pid, own.path):  # earlier releases took no lock
        return True
    with open(own.path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            # This file system has no locks. A file that is being written has no final line in its index yet.
            return not _is_finished(own.path)
    return False


def _has_open(pid: int, path: str) -> bool:
    with suppress(OSError):
        for name in os.listdir(f"/proc/{pid}/fd"):
            with suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{name}") == os.path.realpath(path):
                    return True
    return False


def _is_finished(path: str) -> bool:
    with suppress(OSError), open(index_path(path), "rb") as index:
        sizes = (re.match(rb'\{"offset":\d+,"size":(\d{1,9}),', line) for line in index)
        return sum(int(each[1]) for each in sizes if each) == os.path.getsize(path)
    return False
