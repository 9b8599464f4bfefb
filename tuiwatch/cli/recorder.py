"""Puts live frames into a recording. A disk that fails stops the recording, and nothing else."""

import threading
import time
from dataclasses import replace

from tuiwatch.analysis.digest import Digester
from tuiwatch.cli.errors import UserError
from tuiwatch.model.frame import Frame
from tuiwatch.model.recording import Header
from tuiwatch.recording.writer import Writer, without_trails


class Recorder:
    def __init__(self, directory: str, header: Header) -> None:
        try:
            self._writer = Writer(directory, header, Digester())
        except OSError as error:
            raise UserError(f"cannot record into {directory}: {error.strerror}.") from None
        self.path = self._writer.path
        self.error: str | None = None
        """Why the recording has stopped."""
        self._anchor = time.time() - time.monotonic()
        self._last_time = 0.0
        self._lock = threading.Lock()
        self._open = True

    def add(self, frame: Frame) -> None:
        # A clock that is set back must not put frames out of order.
        self._last_time = round(max(self._anchor + time.monotonic(), self._last_time + 0.001), 3)
        with self._lock:
            try:
                if self._open:
                    self._writer.add(replace(without_trails(frame), time=self._last_time))
            except OSError as error:
                self.error = f"the recording has stopped, since {self.path} cannot be written: {error.strerror}"
                self._open = False
                self._writer.close()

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
