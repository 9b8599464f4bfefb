"""Puts live frames into a recording. A disk that fails stops the recording, and nothing else."""

import errno
import os
import threading
import time
import uuid
from dataclasses import replace

from tuiwatch.console import say
from tuiwatch.errors import UserError
from tuiwatch.model.cluster import Cluster, Node
from tuiwatch.model.frame import Frame
from tuiwatch.model.recording import Header
from tuiwatch.recording.retention import Keep, delete_oldest
from tuiwatch.recording.writer import Writer, without_trails


class Recorder:
    def __init__(self, directory: str, header: Header, now: float | None = None, keep: Keep | None = None) -> None:
        self._directory, self._host, self._keep = directory, header.host, keep
        if keep:
            header = replace(header, series=uuid.uuid4().hex)
            self._delete_oldest(keep)
        try:
            self._writer = Writer(directory, header)
        except OSError as error:
            raise UserError(f"cannot record into {directory}: {error.strerror}.") from None
        self.path = self._writer.path
        self.error: str | None = None
        """Why the recording has stopped."""
        self._clock_offset_s = 0.0 if now is None else now - time.time()
        self._anchor = self._clock_offset_s + time.time() - time.monotonic()
        self._last_time = 0.0
        self._file_began: float | None = None
        self._lock = threading.Lock()
        self._open = True

    def add(self, frame: Frame) -> None:
        # The monotonic clock stands still while the machine is suspended, and that time must show as a gap.
        self._anchor = max(self._anchor, self._clock_offset_s + time.time() - time.monotonic())
        # A clock that is set back must not put frames out of order.
        self._last_time = round(max(self._anchor + time.monotonic(), self._last_time + 0.001), 3)
        with self._lock:
            try:
                if self._open:
                    self._start_a_file_if_due()
                    self._writer.add(replace(without_trails(frame), time=self._last_time))
            except OSError as error:
                self.error = f"the recording has stopped, since {self.path} cannot be written: {error.strerror}"
                self._open = False
                self._writer.close()

    def _start_a_file_if_due(self) -> None:
        if self._file_began is None:
            self._file_began = self._last_time
        elif self._keep and self._keep.fills_a_file(self._last_time - self._file_began, self._writer.size_bytes):
            self._writer = self._writer.next_file()
            self.path, self._file_began = self._writer.path, self._last_time
            self._delete_oldest(self._keep)

    def _delete_oldest(self, keep: Keep) -> None:
        try:
            for path in delete_oldest(self._directory, self._host, keep) if os.path.isdir(self._directory) else ():
                say(f"tuiwatch: deleted {path}, as --keep asks.")
        except OSError as error:
            say(f"tuiwatch: cannot delete old recordings: {error.filename}: {error.strerror}.")

    def passing(self, frame: Frame) -> Frame:
        """Record a frame on its way to the screen, where a note tells of any failure."""
        self.add(frame)
        return replace(frame, notes=(f"Note that {self.error}.", *frame.notes)) if self.error else frame

    def close(self) -> None:
        """Any thread may call it. It does not wait long for a write that hangs."""
        if self._lock.acquire(timeout=2):
            self._open = False
            self._writer.close()
            self._lock.release()


class Recorders:
    """A recording for each host, begun with its first frame."""

    def __init__(self, directory: str, keep: Keep | None = None) -> None:
        try:
            os.makedirs(directory, exist_ok=True)
            if not os.access(directory, os.W_OK | os.X_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        except OSError as error:
            raise UserError(f"cannot record into {directory}: {error.strerror}.") from None
        self.error: str | None = None
        self._directory, self._keep = directory, keep
        self._recorders: dict[str, Recorder] = {}
        self._latest: dict[str, tuple[Frame, Frame]] = {}

    def passing(self, nodes: Cluster) -> Cluster:
        """Record the frames that are new. A host that is silent leaves a gap."""
        return tuple(self._passing(node, node.frame) if node.frame else node for node in nodes)

    def _passing(self, node: Node, frame: Frame) -> Node:
        given, shown = self._latest.get(node.target, (None, frame))
        if given is not frame:
            try:
                if node.target not in self._recorders:
                    # The times inside a frame are its host's, so the recording keeps to that clock.
                    self._recorders[node.target] = Recorder(
                        self._directory, Header(node.target), frame.time, self._keep
                    )
                shown = self._recorders[node.target].passing(frame)
                self.error = self.error or self._recorders[node.target].error
            except UserError as error:
                self.error = str(error).rstrip(".")
                shown = replace(frame, notes=(f"Note that tuiwatch {error}", *frame.notes))
            self._latest[node.target] = frame, shown
        return node if shown is frame else replace(node, frame=shown)

    def close(self) -> None:
        for recorder in list(self._recorders.values()):
            recorder.close()
