"""Writes one node's frames to a file of its own, with an index beside it.

Files are made exclusively and never reopened, so many nodes can share a directory. The
index has a line for each finished member: `{"offset":N,"size":N,"crc":N,"digest":{"start":T,"end":T,...}}`,
with a last key `usage`. A writer holds a lock on its file only to tell others not to delete it.
"""

import fcntl
import os
import re
import time
import zlib
from contextlib import suppress
from dataclasses import replace
from itertools import count

from tuiwatch.analysis.runs.digest import Digester
from tuiwatch.analysis.usage.samples import Samples
from tuiwatch.files import write_all
from tuiwatch.model.frame import Frame
from tuiwatch.model.recording import Header
from tuiwatch.recording.members import Encoder
from tuiwatch.recording.stored_usage import to_json
from tuiwatch.wire.codec import dumps

SUFFIX = ".jsonl.gz"
INDEX_SUFFIX = ".index"
MEMBER_S = 60.0
MOST_FRAMES_A_MEMBER = 120


def index_path(path: str) -> str:
    return path.removesuffix(SUFFIX) + INDEX_SUFFIX


def host_in_name(host: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", host)[:64]


def without_trails(frame: Frame) -> Frame:
    """A recording is a job's past, so its trail need not be repeated each minute."""
    if not any(each.job and each.job.trail for each in frame.processes):
        return frame
    bare = (replace(each, job=replace(each.job, trail=())) if each.job else each for each in frame.processes)
    return replace(frame, processes=tuple(bare))


class Writer:
    """Every method but `close` may raise OSError, after which only `close` is of use."""

    def __init__(self, directory: str, header: Header, digests: Digester | None = None) -> None:
        os.makedirs(directory, exist_ok=True)
        stem = os.path.join(directory, f"{host_in_name(header.host)}.{os.getpid()}.{int(time.time())}")
        for number in count():
            self.path = f"{stem}{f'-{number}' if number else ''}{SUFFIX}"
            with suppress(FileExistsError):
                self._file = _create(self.path)
                break
        try:
            self._index = _create(index_path(self.path))
        except OSError:
            os.close(self._file)
            raise
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._header, self._digests = header, digests or Digester()
        self._samples = Samples(whole_host=header.is_whole_host)
        self._directory, self._index_bytes = directory, 0
        self._encoder: Encoder | None = None
        self._began = 0.0
        self._frames = self._offset = self._size = self._crc = 0
        self._broken = self._closed = False

    @property
    def size_bytes(self) -> int:
        return self._offset + self._size + self._index_bytes

    def next_file(self) -> "Writer":
        self.close()
        return Writer(self._directory, self._header, self._digests)

    def add(self, frame: Frame) -> None:
        """Frames must come in order of time."""
        if self._encoder and (frame.time - self._began >= MEMBER_S or self._frames >= MOST_FRAMES_A_MEMBER):
            self._finish_member(self._encoder)
        if self._encoder is None:
            self._encoder, self._began, self._frames = Encoder(self._header), frame.time, 0
        self._append(self._encoder.add(frame))
        self._frames += 1
        self._digests.add(frame)
        self._samples.add(frame)

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        with suppress(OSError):
            if self._encoder and not self._broken:
                self._finish_member(self._encoder)
        for file in (self._file, self._index):
            with suppress(OSError):
                os.close(file)

    def _append(self, data: bytes) -> None:
        self._broken = True
        write_all(self._file, data)
        self._size, self._crc, self._broken = self._size + len(data), zlib.crc32(data, self._crc), False

    def _finish_member(self, encoder: Encoder) -> None:
        self._encoder = None
        self._append(encoder.finish())
        os.fsync(self._file)
        entry = {"offset": self._offset, "size": self._size, "crc": self._crc, "digest": self._digests.take()}
        stretch, self._samples = self._samples.stretch(), Samples(whole_host=self._header.is_whole_host)
        line = dumps({**entry, "usage": stretch and to_json(stretch)}) + b"\n"
        self._offset, self._size, self._crc = self._offset + self._size, 0, 0
        self._index_bytes += len(line)
        write_all(self._index, line)


def _create(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
