"""Takes frames on a thread of its own, so that neither the screen nor the source can hold up the other."""

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_STOP_TIMEOUT_S = 0.1


class Sampler(Generic[T]):
    """Hands every frame to `consume`. An exception from either ends the sampling, and is kept in `error`."""

    def __init__(self, source: Callable[[], T], interval_s: float, consume: Callable[[T], None]) -> None:
        self.error: Exception | None = None
        self.notify: Callable[[], None] = lambda: None
        """Called on the sampler's thread after each frame, and after an error."""
        self._source, self._interval_s, self._consume = source, interval_s, consume
        self._answered, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="tuiwatch-sampler", daemon=True)

    @property
    def answered(self) -> bool:
        return self._answered.is_set()

    def start(self, patience_s: float) -> None:
        """Begin, and wait up to `patience_s` for the first frame."""
        self._thread.start()
        self._answered.wait(patience_s)

    def stop(self) -> None:
        """A source that hangs is left behind."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(_STOP_TIMEOUT_S)

    def _run(self) -> None:
        due = time.monotonic()
        while self.error is None and not self._stopping.wait(max(0.0, due - time.monotonic())):
            began = time.monotonic()
            # Keep the beat, but never make up for samples that a pause has missed.
            due = (due if began - due < self._interval_s else began) + self._interval_s
            try:
                self._consume(self._source())
            except Exception as error:
                self.error = error
            self._answered.set()
            self.notify()
