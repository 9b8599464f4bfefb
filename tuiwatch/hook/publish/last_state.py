"""This module saves the job's state for `tuiwatch report`: one file a process, holding one line of `wire.jobs`.

A thread of its own writes the file, so that nothing else waits long for a disk.
"""

import os
import re
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from time import monotonic

from tuiwatch.hook.endings.last_moments import LastMoments, clear_pages_of_dead_jobs
from tuiwatch.hook.publish import descriptors, retention
from tuiwatch.hook.threads import rest, start
from tuiwatch.model.job import SAME_PEAK_RATIO, Job
from tuiwatch.system import paths, settings
from tuiwatch.wire import last_moments
from tuiwatch.wire.jobs import message

# Pruning looks at every file, so a few ranks do it for all.
_RANKS_TO_A_PRUNER = 256
_YOUNG_S = 10.0
_YOUNG_PERIOD_S, _PERIOD_S, _LONGEST_PERIOD_S = 1.0, 5.0, 120.0
_RANKS_AT_FULL_RATE = 64
_STUCK_S = 2.0


class LastState:
    def __init__(self, moments: LastMoments) -> None:
        self._moments = moments
        self._kept: Job | None = None
        self._directory = os.environ.get(settings.TRIAL) or paths.last_state_directory()
        self._stem = self._path = ""
        self._clock_origin: float | None = None

    def write(self, job: Job) -> None:
        """Replace the file with this state, or raise OSError."""
        if is_first := not self._stem or not os.path.isdir(self._directory):
            os.makedirs(self._directory, mode=0o700, exist_ok=True)
            os.chmod(self._directory, 0o700)
            own = _plain(f"{job.host}-{job.pid}-{job.started:.0f}-{job.start_ticks}")
            self._stem = os.path.join(self._directory, f"{_plain(job.launch) if job.launch else own}.{own}")
            self._path = self._stem + retention.suffix(job)
        data = message(job)
        draft = os.path.join(self._directory, f".tuiwatch-{os.urandom(6).hex()}.draft")
        try:
            with descriptors.create(draft) as file:
                while data:
                    data = data[rest(partial(os.write, file.fileno()), data) :]
            self._date(draft)
            if job.may_be_terminated:
                with suppress(OSError):  # It has outlived a termination, for which its parent renamed the file.
                    os.replace(self._stem + retention.GOOD_SUFFIX, self._path)
            rest(partial(os.replace, draft), self._path)
            if (path := self._stem + retention.suffix(job)) != self._path:
                rest(partial(os.replace, self._path), path)
                self._path = path
            is_over = job.ending or job.hook_fault or job.is_helper  # Being terminated is a helper's ordinary end.
            self._kept = None if is_over else job
            if is_over or is_first:
                self._moments.delete()
            self.keep_moments()
        except OSError:
            with suppress(OSError):
                os.unlink(draft)
            raise
        finally:
            if is_first and not (job.rank or 0) % _RANKS_TO_A_PRUNER:
                # On its own thread, it cannot hold up the write of a short job's ending.
                start(partial(self._prune, os.listdir(self._directory)))

    def keep_moments(self) -> None:
        if self._kept:
            self._moments.keep(self._kept, self._stem + last_moments.SUFFIX)

    def _prune(self, names: list[str]) -> None:
        if settings.TRIAL not in os.environ:  # A simulated trial could delete a page, but not keep its figures.
            clear_pages_of_dead_jobs()
        self._clock_origin = retention.prune(self._directory, names) - monotonic()
        with suppress(OSError):
            self._date(self._path)

    def _date(self, path: str) -> None:
        """Correct the file's date under a clock that is behind, or the newest file would pass for the oldest."""
        if self._clock_origin is not None and os.path.getmtime(path) < (now := self._clock_origin + monotonic()) - 60:
            os.utime(path, (now, now))


def _plain(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", text)[-100:]


class SaveSchedule:
    """This has changes written soon, and mere progress ever more rarely, since many ranks share one directory."""

    def __init__(self, now: float) -> None:
        self._began = self._looked_at = self._written_at = now
        self._seen: Job | None = None
        self._written: Job | None = None

    def is_time_to_look(self, now: float) -> bool:
        ranks = self._seen.group.size if self._seen and self._seen.group else 1
        period_s = _YOUNG_PERIOD_S if now - self._began < _YOUNG_S else _PERIOD_S
        return now - self._looked_at >= min(_LONGEST_PERIOD_S, period_s * max(1, ranks / _RANKS_AT_FULL_RATE))

    def is_worth_writing(self, job: Job, now: float) -> bool:
        before, written, self._seen, self._looked_at = self._seen, self._written, job, now
        age_s = self._written_at - self._began
        if before is None or written is None or now - self._written_at >= min(_LONGEST_PERIOD_S, age_s):
            return True
        has_come_to_rest = _position(before) == _position(job) != _position(written)
        has_risen = (job.peak_allocated_bytes or 0) > (written.peak_allocated_bytes or 0) * SAME_PEAK_RATIO
        return has_come_to_rest or has_risen or _facts(job) != _facts(written)

    def wrote(self, job: Job, now: float) -> None:
        self._seen = self._written = job
        self._looked_at = self._written_at = now


def _position(job: Job) -> object:
    return job.step, job.stage, [(each.allocated_bytes, each.reserved_bytes) for each in job.devices]


def _facts(job: Job) -> object:
    devices = [(each.device, each.cap_bytes, each.ooms, each.retries > 0, each.growth is None) for each in job.devices]
    names = [stage.name for stage in job.stages]
    last_mark = next((event for event in reversed(job.events) if event.kind != "peak"), None)
    stall = job.stall and (job.stall.is_cpu_busy, job.stall.collective, job.stall.worker is None)
    return devices, names, last_mark, job.models, job.notes, job.rank, job.is_helper, stall, job.eval_with_grad


class StateSaver:
    def __init__(self, moments: LastMoments) -> None:
        self._moments, self._file = moments, LastState(moments)
        self._waiting: Job | None = None
        self._requests: SimpleQueue[threading.Event] = SimpleQueue()
        self._started = self.has_final = False
        self._busy_since: float | None = None
        self.problem: str | None = None

    def save(self, job: Job, wait_s: float, on_fault: Callable[[Exception], None]) -> None:
        """Hand the state to the saver thread, in place of any that still waits for the disk. Wait up to `wait_s`."""
        if self.has_final:
            return
        self.has_final = bool(job.ending or job.hook_fault)
        was_waiting, self._waiting = self._waiting, job
        if not self._started:
            self._started = True
            start(lambda: self._write(on_fault))
        if wait_s or not was_waiting:
            self._requests.put(done := threading.Event())
            # A disk that has hung before is not waited for again.
            busy_s = monotonic() - since if (since := self._busy_since) else 0
            done.wait(max(0, wait_s - busy_s))

    def tick(self) -> None:
        """Have the last moments copied to the disk."""
        since = self._busy_since
        self._moments.tick(is_disk_stuck=since is not None and monotonic() - since > _STUCK_S)
        if since is None and self._requests.empty():
            self._requests.put(threading.Event())

    def _write(self, on_fault: Callable[[Exception], None]) -> None:
        while done := rest(self._requests.get, True):
            job, self._waiting = self._waiting, None
            self._busy_since = monotonic()
            try:
                if job:
                    self._file.write(job)
                    self.problem = None
                else:
                    self._file.keep_moments()
            except OSError as error:
                self.problem = f"The job's last state cannot be kept on disk: {error.strerror}."
            except Exception as error:
                on_fault(error)
            self._busy_since = None
            done.set()
