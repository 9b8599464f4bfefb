"""This module runs the publisher thread, which sends the job's state to viewers and to the saver."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import count
from time import monotonic, sleep

from tuiwatch.hook import threads
from tuiwatch.hook.publish.last_state import SaveSchedule, StateSaver
from tuiwatch.hook.publish.server import Server
from tuiwatch.hook.state import State
from tuiwatch.hook.why.answers import Answers
from tuiwatch.model.ending import Ending
from tuiwatch.model.job import Job

_TICK_S = 0.5
_REPEATING_TICK_S = 0.95
"""This applies while steps only repeat. A viewer who samples each second still gets news each time."""
_TICKS_TO_CHECK_SOCKET = 6
_BUDGET_POLL_S, _ANSWER_POLL_S = 0.02, 0.05
_GREETING_PAUSE_S = 0.02
_BRIEF_WAIT_S = 0.25
_EXIT_WAIT_S = 1.5
_UNWATCHED_COUNT_S = 5.0


class Publisher:
    def __init__(self, state: State, answers: Answers, on_fault: Callable[[Exception], None]) -> None:
        self._state, self._on_fault = state, on_fault
        self._server, self._writer = Server(answers.begin), StateSaver(state.moments)
        self._schedule = SaveSchedule(monotonic())
        self._working = threading.RLock()
        self._stopped = self._paused = self._urgent = False
        self._last: Job | None = None
        self._waited_at = self._counted_at = self._saved_at = 0.0

    def start(self, guarded: Callable[[Callable[[], None]], object]) -> None:
        def run() -> None:
            while not self._stopped:
                guarded(self._serve)
                threads.rest(sleep, _GREETING_PAUSE_S)
            self._close()

        self._server.listen()
        self._schedule = SaveSchedule(monotonic())
        # The first write also lists the directory, through a descriptor that the job must not close meanwhile.
        self._save(self._state.job(may_wait=True), _BRIEF_WAIT_S)
        threads.start(run)

    def save_now(self) -> None:
        """Save at once, as the job may be about to die. Wait a moment for the disk, though not at every OOM."""
        self._urgent, now = True, monotonic()
        if now - self._saved_at > _GREETING_PAUSE_S or now - self._waited_at > 10 * _BRIEF_WAIT_S:
            self._urgent, self._saved_at, wait_s = False, now, 0.0
            if now - self._waited_at > 10 * _BRIEF_WAIT_S:
                self._waited_at, wait_s = now, _BRIEF_WAIT_S
            self._save(self._publish(self._state.job(may_wait=True)), wait_s)

    def save_update(self) -> None:
        """Tell viewers and the disk at once, from a thread of the hook's. The job may be waiting to call exec."""
        self._save(self._publish(self._state.job(may_wait=False)), _EXIT_WAIT_S)

    def save_fault(self, fault: str, traceback: str) -> None:
        """Save the hook's fault and stop. Without it, a later report would take the job for killed."""
        self._stopped = True
        job = self._last or self._state.bare_job()
        self._save(replace(job, hook_fault=fault, hook_traceback=traceback), _BRIEF_WAIT_S)

    def stop(self, ending: Ending, error_id: int) -> None:
        self._stopped = True
        job = self._state.ended(ending, error_id, may_wait=True)
        # A card on which no context could open is known only from its OOM.
        unopened = [each.oom.allocator for each in job.events if each.oom and not job.device(each.device)]
        self._save(self._publish(replace(job, devices=(*job.devices, *unopened))), _EXIT_WAIT_S)

    def pause(self, ending: Ending) -> None:
        """Publish an ending that `resume` can take back."""
        self._paused = True
        self._save(self._publish(self._state.ended(ending, 0, may_wait=False)), _EXIT_WAIT_S)

    def amend(self, ending: Ending) -> None:
        """Replace a good ending that was saved before the process had learned of its failure."""
        if (job := self._last) and job.ending and job.state == "ended" and ending.state != "ended":
            self._writer.has_final = False
            self._save(replace(job, ending=ending), _EXIT_WAIT_S)

    def resume(self) -> None:
        self._paused = self._writer.has_final = False
        self.save_update()

    def finish(self) -> None:
        """Stop publishing. A thread that is inside torch while the interpreter shuts down can abort the process."""
        self._stopped = True
        self._close()

    def leave_to_parent(self) -> None:
        self._stopped = True
        self._server.close(unlink=False)
        self._state.moments.close()

    def _close(self) -> None:
        is_held = self._working.acquire(timeout=_BRIEF_WAIT_S)
        self._server.close(unlink=True)
        if is_held:
            self._working.release()

    def _publish(self, job: Job) -> Job:
        """Publish from any thread but the one that serves viewers."""
        if self._working.acquire(timeout=_BRIEF_WAIT_S / 2):
            try:
                self._server.publish(job)
            finally:
                self._working.release()
        return job

    def _serve(self) -> None:
        due, ticks = monotonic(), count()
        while not self._stopped:
            polling = self._state.budgets.awaits_first_device
            most_s = _BUDGET_POLL_S if polling else _ANSWER_POLL_S if self._server.is_answering else _REPEATING_TICK_S
            ready = self._server.wait(min(due - monotonic(), most_s))
            with self._working:
                if self._stopped:
                    return
                greeted = (bool(ready) or self._server.is_answering) and self._server.serve(ready)
                if ticked := monotonic() >= due:
                    due = monotonic() + (_REPEATING_TICK_S if self._state.allocator.shortcut.valid else _TICK_S)
                    self._state.stages.tick()
                    if next(ticks) % _TICKS_TO_CHECK_SOCKET == 0 or not self._server.watched:
                        with suppress(OSError):  # It is tried again later.
                            self._server.listen()
                elif polling:
                    self._state.stages.look(may_wait=False)
                if (ticked or greeted) and not self._paused:
                    self._tell(greeted)
                    self._writer.tick()
            if greeted:
                threads.rest(sleep, _GREETING_PAUSE_S)  # However fast viewers come, the job keeps the GIL.

    def _tell(self, greeted: bool) -> None:
        state, now = self._state, monotonic()
        urgent, self._urgent = self._urgent, False
        looks = self._schedule.is_time_to_look(now)
        if not (urgent or looks or self._server.watched):
            state.devices(may_wait=False)
            return
        if (self._server.watched or now - self._counted_at > _UNWATCHED_COUNT_S) and state.count_if_resting():
            self._counted_at = now
        state.look_for_stall()
        job = self._last = state.job(may_wait=False, note=self._writer.problem)
        self._server.publish(job, state.event_log.trail if greeted else ())
        if not self._stopped and (urgent or (looks and self._schedule.is_worth_writing(job, now))):
            self._save(job, 0)

    def _save(self, job: Job, wait_s: float) -> None:
        self._last = job
        self._schedule.wrote(job, monotonic())
        saved = replace(job, trail=self._state.event_log.trail, models=self._state.counter.models_for_report)
        self._writer.save(saved, wait_s, self._on_fault)
