"""The hook's life in a process: its thread, its end, and the border that keeps its faults from the job."""

import atexit
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from tuiwatch.hook.server import Server
from tuiwatch.hook.state import State

T = TypeVar("T")

_TICK_S = 0.5
_GREETING_PAUSE_S = 0.02
_EXIT_WAIT_S = 1.0


class Hook:
    def __init__(self, torch: Any) -> None:
        self.on = True
        self.state = State(torch)
        self._server = Server()
        self._thread = threading.Thread(target=self._run, name="tuiwatch", daemon=True)

    def start(self) -> None:
        self._server.listen()
        self._thread.start()

    def guarded(self, action: Callable[..., T], *arguments: object) -> T | None:
        """Run a part of the hook. A fault turns the hook off, and the job goes on."""
        if not self.on:
            return None
        try:
            return action(*arguments)
        except Exception as error:
            self.on = False
            self._server.interrupt()
            complain(error)
            return None

    def stop(self) -> None:
        self.on = False
        self._server.interrupt()
        # A thread that is inside torch while the interpreter shuts down can abort the process.
        if self._thread.is_alive():
            self._thread.join(_EXIT_WAIT_S)

    def leave_to_parent(self) -> None:
        self.on = False
        self._server.close(unlink=False)

    def _run(self) -> None:
        # Signals must reach the job's own threads, or they would not interrupt its waits.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGSEGV, signal.SIGBUS})
        self.guarded(self._serve)
        self._server.close(unlink=True)

    def _serve(self) -> None:
        due = time.monotonic()
        while self.on:
            greeted = self._server.wait(due - time.monotonic())
            if not self.on or not (greeted or time.monotonic() >= due):
                continue
            if time.monotonic() >= due:
                due = time.monotonic() + _TICK_S
                with suppress(OSError):  # tried again at the next tick
                    self._server.listen()
            if not self._server.watched:
                self.state.devices()
                continue
            if self.state.census.affordable():
                self.state.census.take()
            self._server.publish(self.state.job(), self.state.journal.trail if greeted else ())
            if greeted:
                time.sleep(_GREETING_PAUSE_S)  # however fast viewers come, the job keeps its interpreter


def complain(error: BaseException) -> None:
    with suppress(OSError, ValueError, AttributeError):
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        sys.stderr.write(f"tuiwatch: the hook is off, and the job goes on ({cause})\n")


_hook: Hook | None = None
_starting = threading.Lock()


def current() -> Hook | None:
    return _hook if _hook and _hook.on else None


def ensure(torch: Any) -> Hook | None:
    """This process's hook, started if need be. None if it is off."""
    global _hook
    with _starting:
        if _hook is None:
            _hook = Hook(torch)
            _hook.guarded(_hook.start)
    return current()


def _stop() -> None:
    if _hook:
        _hook.stop()


def _after_fork() -> None:
    global _hook, _starting
    if _hook:
        _hook.leave_to_parent()
    _hook, _starting = None, threading.Lock()


atexit.register(_stop)
os.register_at_fork(after_in_child=_after_fork)
