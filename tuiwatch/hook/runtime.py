"""This module starts and ends the hook in a process, and keeps the hook's faults from the job."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import time
from typing import Any, TypeVar

from tuiwatch.hook import internals, patches
from tuiwatch.hook.call_stack import (
    NEEDS_THE_GIL,
    Sources,
    comes_from_the_job,
    error_text,
    may_lack_the_gil,
    traceback_text,
    warn,
    warn_hook_is_off,
)
from tuiwatch.hook.endings import exits, signals
from tuiwatch.hook.oom.errors import observe_errors, outside_oom
from tuiwatch.hook.oom.facts import OomRecorder, OomVariables
from tuiwatch.hook.publish.publisher import Publisher
from tuiwatch.hook.publish.retention import notice_terminations
from tuiwatch.hook.state import State
from tuiwatch.hook.thread_state import ThreadLocal
from tuiwatch.hook.threads import YieldingLock, collection_put_off, is_profiled, unprofiled
from tuiwatch.hook.tracking import loader_workers
from tuiwatch.hook.tracking.detection import Call
from tuiwatch.hook.trial import TrialProbe
from tuiwatch.hook.why.answers import Answers
from tuiwatch.model.ending import Ending
from tuiwatch.system import settings

T = TypeVar("T")


class Hook:
    """A `Hook` joins the hook's parts in one process. It publishes nothing until it is woken."""

    def __init__(self, torch: Any, local: ThreadLocal) -> None:
        self._torch, self.on = torch, True
        self.awake, self.pid = False, os.getpid()
        self.before_end: Callable[[], None] | None = None
        self.is_tracing = internals.tracing_test(torch)
        self.state = State(torch, local)
        self.allocator, self.state.detector.is_the_jobs = self.state.allocator, self.is_the_jobs
        self.trial: TrialProbe | None = None
        self.answers = Answers(torch, self.state)
        self._publisher = Publisher(self.state, self.answers, self.turn_off)
        self.oom_variables = OomVariables(torch, self.state, self.answers, partial(self.guarded, self._variables_found))
        self._ooms = OomRecorder(torch, self.state, self.oom_variables)
        self._waking = threading.Lock()

    def guarded(self, action: Callable[..., T], *arguments: object) -> T | None:
        """Run a part of the hook. A fault turns the hook off, and the job goes on."""
        if not self.on:
            return None
        try:
            return unprofiled(action, *arguments) if is_profiled() else action(*arguments)
        except Exception as error:
            if self.is_the_jobs(error):
                raise
            return None

    def notify_listener(self) -> None:
        """Tell a running trace that the job's own call has changed its stage or its step."""
        if (listener := self.state.detector.listener) and not self.is_tracing():
            self.guarded(listener, False)

    def is_the_jobs(self, error: Exception) -> bool:
        """Tell whether the error is the job's, and so must be raised. One of ours turns the hook off."""
        if isinstance(error, RecursionError):
            return False  # The job's stack has no room for our frames, so this one event goes unseen.
        if comes_from_the_job(error):
            return True
        self.turn_off(error)
        return False

    def turn_off(self, error: Exception) -> None:
        if self.on:
            self._stop_tracking()
            with suppress(Exception):
                self._publisher.save_fault(error_text(error), traceback_text(error))
            warn_hook_is_off(error)

    def wake(self) -> None:
        if self.awake or internals.is_only_starting():
            return
        if _is_loader_worker():
            self.on = False
        elif self._waking.acquire(blocking=False):
            self.awake = True
            self._publisher.start(self.guarded)
            # A process that multiprocessing has forked ends without atexit.
            if finalizers := sys.modules.get("multiprocessing.util"):
                finalizers.Finalize(None, self._end_child, exitpriority=0)

    def cuda_started(self) -> None:
        cuda, ooms = self.state.cuda, self._ooms
        ooms.has_observer = cuda.observe_ooms(partial(self.guarded, self._oom, ooms.request_failed))
        observe_errors(self._torch, partial(self.guarded, self._oom, ooms.error_made))
        self.state.allocator.prepare()
        try:
            self.state.budgets.begin()
        except RuntimeError as error:
            # A cap needs a context. If the card has no room for one, the job's own call is about to say so.
            if not outside_oom(error):
                raise
        self.wake()
        self.answers.cuda_started()

    def end(self, in_flight: BaseException | None = None) -> None:
        with suppress(Exception):
            self.answers.close()
        final = self.guarded(exits.final_exit, in_flight) or exits.Exit(None)
        exits.forget_exit()
        # Searching for an OOM's variables takes time, and the first rank to fail must not seem to be the last.
        ending = self.guarded(exits.ending_by_exit, final, Sources(self.state.started)) or Ending(time())
        outside = self.guarded(outside_oom, final.runtime_error)
        if outside or (final.is_own_error and settings.LAUNCH in os.environ):
            self.guarded(self.wake)
        if self.on and self.awake:
            self.guarded(self.state.detector.cut_short)
            self.guarded(self.state.count_at_exit)
            self.guarded(lambda: self._ooms.job_ends(ending.error, outside))
        self._save_ending(partial(self._publisher.stop, ending, final.error_id))
        self._stop_tracking()
        self._publisher.finish()

    def leave(self, status: int | None, signal_number: int | None) -> None:
        """Save the ending before exec, `os._exit` or a fatal signal that the job sends itself."""
        self.answers.end_trace()  # A search must end too, or the next program would get a SIGCHLD.
        sources = Sources(self.state.started)
        if ending := self.guarded(exits.ending_here, sources, status, signal_number):
            self._save_ending(partial(self._publisher.pause, ending))
            return
        self.oom_variables.cancel()
        if status and self.awake:  # From Python 3.12.4, a forked child has run its exit handlers by now.
            with suppress(Exception):
                self._publisher.amend(Ending(time(), status=status))

    def stay(self) -> None:
        """Take back the ending, because the exec has failed or the signal was not fatal."""
        if self.awake:
            self.guarded(self._publisher.resume)

    def _save_ending(self, save: Callable[[], None]) -> None:
        self.guarded(self.oom_variables.wait_at_exit)
        self.oom_variables.cancel()
        if self.awake:
            if self.before_end:
                self.guarded(self.before_end)
            self.guarded(save)

    def leave_to_parent(self) -> None:
        self._stop_tracking()
        self.state.allocator.lock = YieldingLock()
        self._publisher.leave_to_parent()

    def _stop_tracking(self) -> None:
        self.on = False
        self.allocator.shortcut.invalidate()

    def _end_child(self) -> None:
        """End the hook in a multiprocessing child. In the main process, later exit handlers may still be at work."""
        if sys.modules["multiprocessing"].parent_process():
            self.end(sys.exc_info()[1])  # An error that ends a child is still on its way up.

    def _oom(self, note: Callable[..., bool], *facts: object) -> None:
        with collection_put_off():  # A collection of a large heap would lengthen the pause.
            if note(*facts):
                self._publisher.save_now()

    def _variables_found(self) -> None:
        self.oom_variables.complete_events()
        self._publisher.save_update()


def _is_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def _call(function: Callable[..., object], *arguments: object) -> object:
    return function(*arguments)


class Runtime:
    """The `Runtime` holds what lasts as long as the process.

    A forked child gets a new `Hook`, and keeps the patches.
    """

    def __init__(self) -> None:
        self.local = ThreadLocal()
        self.between_graphs: Callable[..., object] = _call
        """Once there is a hook, this calls a function without letting torch.compile take it."""
        self.in_child: Callable[[], object] | None = None
        """This is called in each forked child, which starts without a hook."""
        self._hook: Hook | None = None
        self._patched = self._broken = False
        self._starting = threading.RLock()
        atexit.register(self._end)
        os.register_at_fork(after_in_child=self._after_fork)

    def current(self) -> Hook | None:
        return self._hook if self._hook and self._hook.on else None

    def ensure(self, torch: Any, *, passive: bool = False) -> Hook | None:
        """Return this process's hook, starting it if need be, or None if it is off."""
        if self._hook is None and not self._broken:
            with self._starting:
                try:
                    if self._hook is None and not self._broken:
                        self._start(torch, passive)
                except Exception as error:
                    if comes_from_the_job(error):
                        raise
                    failed, self._hook, self._broken = self._hook, None, True
                    (failed.turn_off if failed else warn_hook_is_off)(error)
        if self._hook and passive:
            self._hook.allocator.passive = True
            self._hook.allocator.shortcut.invalidate()
        return self.current()

    def _start(self, torch: Any, passive: bool) -> None:
        if may_lack_the_gil():
            self._broken, self.between_graphs = True, internals.never_compiled(torch, _call)
            # A DataLoader may start new workers for each epoch, and their parent has already said this.
            if not internals.is_only_starting() and not _is_loader_worker():
                warn(f"the hook is off, and the job goes on ({NEEDS_THE_GIL})")
            return
        self._hook = hook = Hook(torch, self.local)
        hook.allocator.passive = passive
        if not self._patched:
            self._patched, self.between_graphs = True, internals.never_compiled(torch, _call)
            patches.install(torch, self.local, self._tell)
            notice_terminations()
            leave, stay = (partial(self._tell_if_same_process, each) for each in (Hook.leave, Hook.stay))
            exits.notice_leaving(leave, stay)
            exits.notice_system_exit()
            signals.share_faulthandler()
            internals.call_in_loader_workers(torch, loader_workers.answer_parent)
            internals.call_before_long_waits(torch, partial(self._tell, bool))
            hook.state.cuda.when_started(self._cuda_started)

    def _tell(self, method: Callable[..., object], *arguments: object) -> object:
        if (hook := self._hook) is None or not hook.on:
            return None
        try:  # This does what `guarded` does, without the cost of its call.
            if hook.is_tracing():
                return None
            if not hook.awake:
                hook.wake()
            detector, run = hook.state.detector, partial(unprofiled, method) if is_profiled() else method
            result = run(detector, *arguments) if hook.on else None
            if hook.on and (listener := detector.listener):
                unprofiled(listener, type(result) is Call)
            return result
        except Exception as error:
            if hook.is_the_jobs(error):
                raise
            return None

    def _cuda_started(self) -> None:
        if hook := self._hook:
            hook.guarded(hook.cuda_started)
            if not hook.on:
                with suppress(RuntimeError):
                    hook.state.budgets.begin()  # A cap that was asked for holds without the hook.

    def _end(self) -> None:
        if self._hook:
            self._hook.end()

    def _tell_if_same_process(self, method: Callable[..., None], *arguments: object) -> None:
        """Call a method of the hook, unless this is a child that C code has forked, which still has its parent's."""
        if (hook := self._hook) and hook.pid == os.getpid():
            method(hook, *arguments)

    def _after_fork(self) -> None:
        if self._hook:
            self._hook.leave_to_parent()
        self._hook, self._starting = None, threading.RLock()
        self.local.renew()
        exits.forget_exit()
        if self.in_child:
            self.in_child()


runtime = Runtime()
