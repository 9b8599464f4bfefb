"""This module counts the job's steps, measures their pace, and tells when they have stalled."""

import sys
from time import monotonic, time
from typing import NamedTuple

from tuiwatch.hook import process_tree
from tuiwatch.hook.endings.last_moments import LastMoments
from tuiwatch.model.ending import LONGEST_WORK_S, Stall
from tuiwatch.model.job import START_UP_STEPS, Pace
from tuiwatch.wire.last_moments import STEP

STALL_S = 30.0
_LONGEST_WARM_UP = 64
_LOOKS_IN_A_STALL = 6
# A job that only waits stays below these, though it polls and logs.
_BUSY_CORES, _BUSY_BYTES_PER_S = 0.1, 64 << 10
_SLOWEST_DOWNLOAD_BYTES_PER_S = 2 << 10
_LOADING_BYTES = 4 << 20


class _StepTotals(NamedTuple):
    step: int
    time: float
    samples: float
    tokens: float


class _WorkSample(NamedTuple):
    time: float
    ever_allocated_bytes: int
    usage: process_tree.WorkDone


class StepCounter:
    def __init__(self, moments: LastMoments) -> None:
        self.step, self._moments = 0, moments.words
        self.counted_by_user = False
        self._first_step_time: float | None = None
        self._last: tuple[int, float, float, float] = (0, 0.0, 0, 0)
        self._early: list[_StepTotals] = []
        self._active_at = monotonic()
        self._longest_pause_s = 0.0
        self._work: _WorkSample | None = None
        self._has_compared = False
        self._worked_at = self._computed_at = 0.0

    def active(self) -> float:
        """Note a sign of life, such as a model's call, a backward or a graph's replay, and return the time."""
        now = monotonic()
        if now - self._active_at > self._longest_pause_s and self.step:
            self._longest_pause_s = now - self._active_at
        self._active_at = now
        return now

    @property
    def samples(self) -> float:
        return self._last[2]

    @property
    def since_step_s(self) -> float:
        return monotonic() - self._last[1]

    @property
    def since_active_s(self) -> float:
        return monotonic() - self._active_at

    def count_by_user(self) -> bool:
        """Start again from step 0 with the job's own count. Return False if that has already been done."""
        if self.counted_by_user:
            return False
        self.counted_by_user, self.step, self._early = True, 0, []
        return True

    def advance(self, now: float, samples: float = 0, tokens: float = 0) -> None:
        # With no call in these lines, no other thread's step can come between them.
        self.step = self._moments[STEP] = self.step + 1
        _, _, samples_before, tokens_before = self._last
        self._last = last = self.step, now, samples_before + samples, tokens_before + tokens
        if now - self._active_at > self._longest_pause_s and self.step > 1:
            self._longest_pause_s = now - self._active_at
        self._active_at = now
        if last[0] <= _LONGEST_WARM_UP and last[0].bit_count() == 1:
            self._early.append(_StepTotals(*last))
            self._first_step_time = self._first_step_time or time()

    def pace(self) -> Pace | None:
        """Return the pace after warm-up, which is the first step and up to a quarter of the steps so far."""
        if self._first_step_time is None:
            return None
        last, early = _StepTotals(*self._last), self._early[:]
        start = next((mark for mark in reversed(early) if mark.step * 4 <= last.step), early[0] if early else last)
        if (seconds := last.time - start.time) <= 0 or last.step <= start.step:
            return Pace(self._first_step_time)
        samples, tokens = (last.samples - start.samples) / seconds, (last.tokens - start.tokens) / seconds
        rates = (float(f"{rate:.4g}") or None for rate in (seconds / (last.step - start.step), samples, tokens))
        step_s, samples_per_s, tokens_per_s = rates
        return Pace(self._first_step_time, step_s, samples_per_s, tokens_per_s)

    def stall(self, ever_allocated_bytes: int) -> Stall | None:
        """Return a long pause with no sign of work. One that the job has come back from is ordinary from then on."""
        now, pace = monotonic(), self.pace()
        if "ipykernel" in sys.modules or hasattr(sys, "ps1"):
            return None
        step_s = (pace and pace.step_s) or 0
        idle_s, limit_s = now - self._active_at, max(STALL_S, 10 * step_s, 2 * self._longest_pause_s)
        if idle_s < limit_s - STALL_S + STALL_S / _LOOKS_IN_A_STALL:
            return None
        if not self._look_for_work(now, ever_allocated_bytes) or idle_s < limit_s or now - self._worked_at < STALL_S:
            return None
        since = self._active_at if self.step >= START_UP_STEPS else max(self._active_at, self._worked_at)
        return Stall(float(round(time() - (now - since))), is_cpu_busy=now - self._computed_at < STALL_S)

    def _look_for_work(self, now: float, ever_allocated_bytes: int) -> bool:
        """Note when the job last made a tensor, moved data or computed. Return whether there is anything to go by."""
        before = self._work
        if before is None or before.time < self._active_at:
            self._work, self._has_compared = _WorkSample(now, ever_allocated_bytes, process_tree.usage()), False
        elif (seconds := now - before.time) >= STALL_S / _LOOKS_IN_A_STALL:
            self._work, self._has_compared = _WorkSample(now, ever_allocated_bytes, usage := process_tree.usage()), True
            is_starting = self.step < START_UP_STEPS
            least_bytes = seconds * (_SLOWEST_DOWNLOAD_BYTES_PER_S if is_starting else _BUSY_BYTES_PER_S)
            moves_data = usage.io_bytes - before.usage.io_bytes > least_bytes
            moves_data |= is_starting and usage.ram_bytes - before.usage.ram_bytes > _LOADING_BYTES
            # A thread that logs metrics can move data for ever, beside a main thread that hangs.
            is_saving = moves_data and (is_starting or now - self._active_at < LONGEST_WORK_S)
            if is_saving or ever_allocated_bytes != before.ever_allocated_bytes:
                self._worked_at = now
            if moves_data or usage.cpu_s - before.usage.cpu_s > _BUSY_CORES * seconds:
                self._computed_at = now
        return self._has_compared
