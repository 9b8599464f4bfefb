"""This module starts the hook's own threads, and keeps them from disturbing the job's.

The job's threads, and autograd's, run the wrappers in `patches` and the functions in `calls`. The hook has a publisher
thread and a saver thread. It starts others to prune last states, to lead a trace, to follow a forked copy, and to
switch PyTorch's memory history. These are the rules for the state that they share:

- A `JobThread`, with its `DataWaits` and `TaskStages`, belongs to its thread, and any thread may read it. Another job
  thread changes it only to credit or end what it left open: a stage, a timed step or a measurement of layers.
  Autograd's threads act for the thread that called backward.
- `AllocatorPeaks`, `Stages`, `EventLog`, `Budgets`, `GpuClock`, `LayerActivations` and the pool sizes in `Graphs` are
  guarded by `AllocatorPeaks.lock`, which any thread may take. `AllocatorPeaks.gpus` and `Stages.open` are replaced
  whole, so they can be read without it. `RepeatedSteps` does without the lock until `Shortcut.invalidate()` is called.
  Only the job's threads reset a peak, record a CUDA event, or wait for the allocator's mutex.
- `Detector`, `StepCounter`, `StepTimer` and `KeptMemory` are fed by the job's threads, which rely on the GIL. Any
  thread may read them through `State.job()`, which updates only its caches and the check for a stall.
- `TensorCounter` runs one count at a time, under its own lock. The publisher counts only while the job rests, and never
  reads a gradient.
- `Server` belongs to the publisher thread once that runs. Others use it only with `Publisher._working`, or to close it.
- `LastState` belongs to the saver thread, to which any thread may hand a `Job`. The pruner only corrects its date.
- `Tracing` has no lock: its thread leads, and the job's threads add marks and start searches. `MemoryHistory` has its
  own lock. The search of the job's variables and autograd graphs runs only in a forked copy.

A child that the job forks keeps the wrappers, and starts afresh with a `Hook` of its own.
"""

import _thread
import ctypes
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from time import clock_gettime, monotonic, sleep
from typing import Any, TypeVar

from tuiwatch.hook.uninterrupted import UninterruptedCalls, call, only_if

T = TypeVar("T")
_PR_SET_NAME = 15
_GLANCE_S, _STUCK_S = 0.01, 0.5
_OBJECTS_TO_WORK, _OBJECTS_TO_WAKE = 50_000, 16
_OBJECTS_TO_SEARCH = 1 << 30

_PYTHON = ctypes.PyDLL(None)
_thread_state = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThreadState_Get", _PYTHON))
# From Python 3.12, cProfile is the tool with this number in `sys.monitoring`.
_PROFILER = 2
_monitoring_tool: Any = getattr(getattr(sys, "monitoring", None), "get_tool", lambda _: None)
# Python 3.10 has no way to pause tracing.
_pause_tracing, _resume_tracing = (
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p)((name, _PYTHON)) if hasattr(_PYTHON, name) else bool
    for name in ("PyThreadState_EnterTracing", "PyThreadState_LeaveTracing")
)


class _Collector:
    """A `_Collector` puts off garbage collection while a thread of ours works.

    A collection runs the job's finalizers, and some, such as Tk's and SQLite's, fail on any thread but their own.
    The threshold is raised, since a job may save `gc.isenabled()` and restore it later.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._working = self._jobs = self._ours = 0
        self._since = 0.0
        self.making_many: set[object] = set()

    def put_off(self) -> None:
        self._count(1)

    def allow(self) -> None:
        self._count(-1)

    def _count(self, change: int) -> None:
        """Count working threads. A signal handler may raise anywhere here, and `with` could start a collection."""
        try:
            self._lock.acquire()
            self._since = self._since if self._working else monotonic()
            self._working += change
            if change > 0:
                self._spare(_OBJECTS_TO_WORK)
            elif not self._working or monotonic() - self._since > _STUCK_S:
                self._spare(_OBJECTS_TO_WAKE)
        finally:
            try:  # noqa: SIM105, since the handler could also raise in `suppress`
                self._lock.release()
            except RuntimeError:
                pass

    def _spare(self, objects: int) -> None:
        if (threshold := gc.get_threshold()[0]) != self._ours:
            self._jobs = threshold
        objects = _OBJECTS_TO_SEARCH if self.making_many else objects
        self._ours = self._jobs and max(self._jobs, objects and gc.isenabled() and gc.get_count()[0] + objects)
        if self._ours != threshold:
            gc.set_threshold(self._ours)

    def after_fork(self) -> None:
        self._lock, self._working = threading.RLock(), 0
        self.making_many.clear()
        self._spare(0)


class YieldingLock:
    """This lock is passed over once its holder is stuck, as in a signal handler that waits for another thread."""

    def __init__(self) -> None:
        self._lock, self._is_stuck = threading.RLock(), False

    def __enter__(self) -> None:
        self._is_stuck = not self._lock.acquire(timeout=0 if self._is_stuck else _STUCK_S)

    def __exit__(self, *_: object) -> None:
        with suppress(RuntimeError):
            self._lock.release()


_collector = _Collector()
_own: list[None] = []
os.register_at_fork(after_in_child=_collector.after_fork)


def start(work: Callable[[], object]) -> None:
    """Start a hook thread. It is absent from `threading.enumerate()`, since a job may join all that it finds there."""

    def run() -> None:
        list(tracing_paused())
        _collector.put_off()
        _own.append(None)
        try:
            # Signals must reach the job's own threads, or they would not interrupt its waits.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGSEGV, signal.SIGBUS})
            _PYTHON.prctl(_PR_SET_NAME, b"tuiwatch")
            work()
        finally:
            _own.pop()
            _collector.allow()

    library = getattr(_thread.start_new_thread, "__module__", None)
    if library in ("gevent.thread", "eventlet.green.thread"):
        raise RuntimeError(f"{library} has replaced Python's threads")  # Ours would share the job's.
    _thread.start_new_thread(run, ())


def rest(wait: Callable[[Any], T], argument: object) -> T:
    """Sleep or wait for the disk on a thread of ours, and allow garbage collection meanwhile."""
    _collector.allow()
    try:
        return wait(argument)
    finally:
        _collector.put_off()


@contextmanager
def collection_put_off() -> Iterator[None]:
    """Put off garbage collection during work that makes any number of objects, on any thread."""
    token = object()
    try:
        _collector.making_many.add(token)
        _collector.put_off()
        yield
    finally:
        _collector.making_many.discard(token)
        _collector.allow()


def without_collection(function: Callable[..., Any], *arguments: object) -> UninterruptedCalls:
    """Prepare a call with the collector off, which no thread can notice. The third item is the function's result."""
    was_on: list[bool] = []
    before = chain(map(was_on.append, call(gc.isenabled)), call(gc.disable))
    return chain(before, call(function, *arguments), only_if(was_on, call(gc.enable)))


def tracing_paused() -> UninterruptedCalls:
    """Prepare a call after which no profiler or debugger sees what this thread does."""
    return map(_pause_tracing, call(_thread_state))


def is_profiled() -> bool:
    return sys.getprofile() is not None or _monitoring_tool(_PROFILER) is not None


def unprofiled(action: Callable[..., T], *arguments: object) -> T:
    """Do the hook's work on a thread of the job's, and keep its calls out of the job's profile."""
    state = _thread_state()
    try:
        _pause_tracing(state)
        return action(*arguments)
    finally:
        _resume_tracing(state)


def is_jobs_only_thread() -> bool:
    """Tell whether the job has only this thread. `threading` does not know those that `_thread` has started."""
    is_main = threading.get_ident() == threading.main_thread().ident
    return is_main and threading.active_count() == 1 and _thread._count() <= len(_own)


def job_is_resting() -> bool:
    """Tell whether the job's Python threads all wait, by a short look at the CPU time that they take."""
    before_s = _cpu_s()
    sleep(_GLANCE_S)
    return abs(_cpu_s() - before_s) < _GLANCE_S / 20


def _cpu_s() -> float:
    seconds = 0.0
    for thread in threading.enumerate():
        # This is Linux's clock of that thread. pthread_getcpuclockid() could crash if it has just ended.
        with suppress(OSError):
            seconds += clock_gettime(~(thread.native_id or 0) << 3 | 6)
    return seconds
