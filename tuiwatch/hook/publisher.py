"""The hook's thread, which tells viewers and the disk how the job is."""

import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tuiwatch.hook.last_state import LastState
from tuiwatch.hook.server import Server
from tuiwatch.hook.state import State
from tuiwatch.model.job import Ending

_TICK_S = 0.5
_BUDGET_POLL_S = 0.02
_GREETING_PAUSE_S = 0.02
_OOM_WAIT_S = 0.25
_EXIT_WAIT_S = 2.0
_UNWATCHED_CENSUS_S = 5.0


class Publisher:
    def __init__(self, state: State) -> None:
        self._state = state
        self._server, self._disk = Server(), LastState()
        self._thread: threading.Thread | None = None
        self._stopping = False
        self._fault: str | None = None
        self._ending: Ending | None = None
        self._saved = threading.Event()
        self._saved.set()
        self._waited_at = self._census_at = 0.0

    def start(self, guarded: Callable[[Callable[[], None]], object]) -> None:
        def run() -> None:
            # Signals must reach the job's own threads, or they would not interrupt its waits.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGSEGV, signal.SIGBUS})
            guarded(self._serve)
            if self._fault:
                with suppress(OSError):
                    self._disk.add_fault(self._fault)
            self._server.close(unlink=True)

        self._server.listen()
        self._thread = threading.Thread(target=run, name="tuiwatch", daemon=True)
        self._thread.start()

    def save_now(self) -> None:
        """The job may be about to die. It waits a moment for the disk, though not at every OOM of a search."""
        self._saved.clear()
        self._server.interrupt()
        if self._thread and time.monotonic() - self._waited_at > 10 * _OOM_WAIT_S:
            self._saved.wait(_OOM_WAIT_S)
            self._waited_at = time.monotonic()

    def give_up(self, fault: str) -> None:
        self._fault, self._stopping = fault, True
        self._server.interrupt()

    def stop(self, ending: Ending) -> None:
        self._ending, self._stopping = ending, True
        self._server.interrupt()
        # A thread that is inside torch while the interpreter shuts down can abort the process.
        if self._thread:
            self._thread.join(_EXIT_WAIT_S)

    def leave_to_parent(self) -> None:
        self._thread = None
        self._server.close(unlink=False)

    def _serve(self) -> None:
        due = time.monotonic()
        while not self._stopping:
            polling = self._state.budgets.awaits_first_device
            greeted = self._server.wait(min(due - time.monotonic(), _BUDGET_POLL_S if polling else _TICK_S))
            if ticked := time.monotonic() >= due:
                due = time.monotonic() + _TICK_S
                self._tick()
            elif polling:
                self._state.stages.look()
            if (ticked or greeted or not self._saved.is_set()) and not self._stopping:
                self._tell(greeted)
        if self._ending:
            self._tell(greeted=False)

    def _tick(self) -> None:
        self._state.stages.tick()
        with suppress(OSError):  # tried again at the next tick
            self._server.listen()

    def _tell(self, greeted: bool) -> None:
        state, urgent = self._state, not self._saved.is_set()
        saving = urgent or self._ending is not None or self._disk.is_due()
        if not (saving or self._server.watched):
            state.devices()
            return
        if state.is_quiet() and (self._server.watched or time.monotonic() - self._census_at > _UNWATCHED_CENSUS_S):
            self._census_at = time.monotonic()
            state.census.take_while_quiet()
        job = replace(state.job(), ending=self._ending)
        self._server.publish(job, state.journal.trail if greeted else ())
        if saving:
            try:
                self._disk.write(replace(job, trail=state.journal.trail))
            except OSError as error:
                state.notes[f"The job's last state cannot be kept on disk: {error.strerror}."] = None
            if urgent:
                self._saved.set()
        if greeted or urgent:
            time.sleep(_GREETING_PAUSE_S)  # however fast viewers or OOMs come, the job keeps its interpreter
