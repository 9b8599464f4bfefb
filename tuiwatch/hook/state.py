"""This module holds the hook's parts, and gathers what they know into a `Job`."""

import threading
from collections.abc import Callable
from dataclasses import replace
from time import monotonic, time
from typing import Any

from tuiwatch.allocator_layout import Counters
from tuiwatch.hook import identity, process_tree, threads
from tuiwatch.hook.allocator.budget import Budgets
from tuiwatch.hook.allocator.cuda import Cuda, holders
from tuiwatch.hook.allocator.peaks import AllocatorPeaks, GpuPeaks
from tuiwatch.hook.call_stack import stack
from tuiwatch.hook.endings.last_moments import LastMoments
from tuiwatch.hook.internals import graph_task_getter
from tuiwatch.hook.models.counting import CountContext, TensorCounter
from tuiwatch.hook.models.tensors import Tensors
from tuiwatch.hook.thread_state import ThreadLocal
from tuiwatch.hook.tracking.cuda_graphs import Graphs
from tuiwatch.hook.tracking.detection import Detector
from tuiwatch.hook.tracking.gpu_clock import GpuClock
from tuiwatch.hook.tracking.stages import EventLog, Stages
from tuiwatch.hook.tracking.stalls import StallCheck, StartUp
from tuiwatch.hook.tracking.step_timer import TypicalStep
from tuiwatch.hook.tracking.steps import StepCounter
from tuiwatch.model.ending import Ending
from tuiwatch.model.job import START_UP_STEPS, Allocator, Event, Growth, Job, Pace, Timing, TrialReadings
from tuiwatch.wire.last_moments import RESERVED

_QUIET_S = 1.0
_SETTLED_STEPS = 10
_SETTINGS_HOLD_S = 5.0


class State:
    def __init__(self, torch: Any, local: ThreadLocal) -> None:
        self.cuda = Cuda(torch)
        self.allocator = AllocatorPeaks(self.cuda, passive=False)
        self.event_log, self.moments, self.counter = EventLog(), LastMoments(), TensorCounter(Tensors(torch))
        self.progress = StepCounter(self.moments)
        self.stages = Stages(self.allocator, self.event_log, self.progress, self.moments)
        graphs = Graphs(torch, self.cuda, self.allocator)
        self.detector = Detector(
            torch.is_grad_enabled, graph_task_getter(torch), local, self.stages, self.progress, self.counter, graphs
        )
        self._typical_step = TypicalStep(self.detector.timer)
        self.budgets = Budgets(self.cuda, self.allocator)
        self.allocator.on_new_device = self.budgets.settle
        self.trial: TrialReadings | None = None
        self.notes: dict[str, None] = {}
        self._local = local
        self._identities: dict[int, tuple[str | None, int, str]] = {}
        self._outside_bytes: dict[str, int] = {}
        self._settings_due = 0.0
        self._lineage = identity.Lineage()
        self._job = replace(identity.bare_job(torch), start_ticks=process_tree.start_ticks())
        self.started = self._job.started
        self._stalls = StallCheck(torch, self.started)

    def read_gpu_clock(self, guarded: Callable[..., object]) -> None:
        timer = self.detector.timer
        timer.gpu_clock = timer.gpu_clock or GpuClock(self.cuda, self.stages, self.detector.graphs, guarded)

    def count(self) -> None:
        """Count the job's tensors now, on one of its threads."""
        self.counter.count(CountContext(self._local.thread))

    def count_at_exit(self) -> None:
        self.counter.count_at_exit(self._local.thread)

    def count_if_old(self) -> None:
        self.counter.count_if_old(self._local.thread)

    def count_if_resting(self) -> bool:
        """Count on the hook's thread, if no stage has ended for so long that the job's threads will not count soon."""
        if self.stages.has_seen_any and self.stages.quiet_s < _QUIET_S:
            return False
        counter, pace = self.counter, self.progress.pace()
        is_quiet = self.stages.quiet_s > 3 * ((pace and pace.step_s) or 0)
        # A named model that has no map yet is always worth the time.
        is_wanted = counter.is_affordable() or (counter.needs_count and counter.registry.has_named)
        is_safe = is_quiet and is_wanted and threads.job_is_resting() and not self.stages.in_backward()
        return is_safe and counter.count(CountContext())

    def devices(self, *, may_wait: bool) -> tuple[Allocator, ...]:
        with self.allocator.lock:
            self.stages.look(may_wait=may_wait)
            return self._devices()

    def bare_job(self) -> Job:
        return replace(self._job, time=round(time(), 2), command=identity.command(), launch=identity.launch())

    def job(self, *, may_wait: bool, note: str | None = None) -> Job:
        if not self._job.command:
            self._job = self.bare_job()
        if may_wait or self._job.is_helper or monotonic() > self._settings_due:
            self._settings_due = monotonic() + _SETTINGS_HOLD_S if self.progress.step >= _SETTLED_STEPS else 0.0
            is_helper = self._lineage.is_helper(self.progress.step)
            rank, group = identity.rank_and_group()  # A rank outlives its process group.
            self._job = replace(
                self._job,
                rank=None if is_helper else self._job.rank if rank is None else rank,
                group=None if is_helper else group or self._job.group,
                is_helper=is_helper,
                parent_is_hooked=is_helper and self._lineage.parent_is_hooked,
                is_unrelated_task=self._job.is_unrelated_task and identity.is_unrelated_task(),
                expandable_segments=self.cuda.ready() and self.cuda.expandable_segments(),
            )
        with self.allocator.lock:
            stages = self.stages.rows(self.stages.look(may_wait=may_wait))
            devices, events = self._devices(), self.event_log.events
            stage, step = self.stages.current, self.progress.step
        timing, step_times = self._typical_step.read(fresh=may_wait)
        timer = self.detector.timer
        clock = timer.gpu_clock
        return replace(
            self._job,
            time=round(time(), 2),
            stage=stage,
            step=step,
            devices=devices,
            events=events,
            models=self.counter.models,
            notes=tuple(filter(None, [self.allocator.note, note, clock.note if clock else None, *self.notes.copy()])),
            stages=stages,
            pace=_with_samples(self.progress.pace(), timing),
            timing=timing,
            step_times=step_times,
            has_paused=timing is not None and timer.has_paused(timing, step, self.progress.since_step_s),
            trial=self.trial,
            stall=stall
            if (stall := self._stalls.stall) and time() - self.progress.since_active_s < stall.since + 1
            else None,
            eval_with_grad=self.detector.eval_check.result(),
            batches=self.detector.batches(),
            passes_in_flight=self.detector.passes_in_flight,
        )

    def look_for_stall(self) -> None:
        """Judge whether the job has stalled. Only the publisher thread calls this."""
        if self._job.is_helper and self.progress.step < START_UP_STEPS:
            return
        counters = (gpu.counters for gpu in self.allocator.gpus.values())
        stopped, start_up = self.progress.stall(sum(each.total_allocated_bytes for each in counters if each)), None
        if stopped and self.progress.step < START_UP_STEPS:
            has_optimizer = any(each() is not None for each in self.counter.registry.made_optimizers)
            has_trained = self.progress.step > 0 or "backward" in self.stages.records
            start_up = StartUp(
                has_optimizer or has_trained, has_trained, self.stages.has_seen_any, self._job.group is not None
            )
        self._stalls.update(None if self.detector.graphs.is_capturing else stopped, start_up)

    def ended(self, ending: Ending, error_id: int, *, may_wait: bool) -> Job:
        """Return the job with its ending. It keeps the stage in which the error arose, and a stall that it was in."""
        job = self.job(may_wait=may_wait)
        stage, stall = job.stage, job.stall
        if error_id and ending.traceback:
            *left_by, left = self.stages.left_by_error
            is_in_backward = any(each.function == "backward" and "/torch/" in each.file for each in ending.traceback)
            stage = left if left_by == [error_id, job.step] else stage or ("backward" if is_in_backward else None)
        here = {(each.file, each.line) for each in ending.traceback}
        here |= {(each.code.co_filename, each.number) for each in stack(threading.main_thread().ident)}
        if stall and not (ending.traceback and stall.place and (stall.place.file, stall.place.line) in here):
            stall = None
        return replace(job, ending=ending, stage=stage, stall=stall, step_is_exact=True)

    def read_outside(self) -> None:
        for device in self.devices(may_wait=True):
            if (own_bytes := holders(device.uuid, device.reserved_bytes)[0]) is not None:
                self._outside_bytes[device.device] = max(0, own_bytes - device.reserved_bytes)

    def mark(self, text: str) -> None:
        with self.allocator.lock:
            self.event_log.add(Event("mark", time(), self.progress.step, self.stage_here(), text=text))

    def stage_here(self) -> str | None:
        return self.detector.task().stage or self.stages.current

    def _devices(self) -> tuple[Allocator, ...]:
        self.detector.graphs.measure()
        gpus = sorted(self.allocator.gpus.items())
        devices = tuple(self._device(index, each, each.counters) for index, each in gpus if each.counters)
        self.event_log.sample(devices)
        return devices

    def _device(self, index: int, gpu: GpuPeaks, counters: Counters) -> Allocator:
        if index not in self._identities:
            self._identities[index] = *self.cuda.identity(index), self.cuda.card_name(index)
        name, (uuid, total_bytes, card), fraction = f"cuda:{index}", self._identities[index], self.cuda.fraction(index)
        cap_bytes = round(fraction * total_bytes) if fraction is not None and fraction < 1 else None
        kept_memory, has_trials = self.detector.kept_memory, gpu.has_benchmarked or self.cuda.benchmarks_cudnn()
        self.moments.note_memory(RESERVED, index, counters.reserved_bytes)
        pools, free_bytes = self.detector.graphs.pool_bytes(index), counters.reserved_bytes - counters.allocated_bytes
        return Allocator(
            name,
            uuid,
            counters.allocated_bytes,
            counters.reserved_bytes,
            gpu.peak_allocated_bytes,
            gpu.peak_reserved_bytes,
            cap_bytes,
            total_bytes,
            max(0, counters.retries - gpu.harmless_ooms),
            gpu.ooms,
            recent_peak_bytes=self.stages.recent_peak_bytes(index),
            split_bytes=max(0, counters.split_bytes - pools.split),
            growth=self.detector.growth(index) or self._eval_growth(index, gpu, cap_bytes or total_bytes),
            budget=self.budgets.explanation(index, cap_bytes),
            outside_bytes=self._outside_bytes.get(name),
            kept_bytes=kept_memory.kept_bytes(index),
            at_peak=kept_memory.at_peak(index, gpu.peak_allocated_bytes)
            if gpu.peak_allocated_bytes > gpu.peak_before_hook_bytes
            else None,
            pool_bytes=min(pools.free, free_bytes),
            peak_with_pools_bytes=self.detector.graphs.peak_bytes[index],
            peak_without_trials_bytes=max(gpu.peak_without_trials_bytes, kept_memory.kept_bytes(index) or 0)
            if has_trials
            else None,
            card=card,
            **self.counter.counted_bytes(name)._asdict(),
        )

    def _eval_growth(self, index: int, gpu: GpuPeaks, limit_bytes: int) -> Growth | None:
        """Return an evaluation's growth once it has filled half the card. Until then it may be gathering on purpose."""
        kept_memory = self.detector.kept_memory
        allocated_bytes = gpu.counters.allocated_bytes if gpu.counters else 0
        if 2 * min(kept_memory.kept_bytes(index) or 0, allocated_bytes) < limit_bytes:
            return None
        is_evaluating = any(
            task.detected == "eval" and task.stage in ("eval", task.part) for task in self.stages.open[-1:]
        )
        trend = kept_memory.trend(index, 0) if is_evaluating else None
        return trend.growth if trend and 2 * trend.grown_bytes >= limit_bytes and trend.growth.unit == "call" else None


def _with_samples(pace: Pace | None, timing: Timing | None) -> Pace | None:
    """Add the throughput from the loader's batch size, if the job gives no count of samples itself."""
    if not (pace and pace.step_s and timing and timing.samples_per_s) or pace.samples_per_s:
        return pace
    per_s = float(f"{timing.samples_per_s * timing.step_s / pace.step_s:.4g}")
    return replace(pace, samples_per_s=per_s, samples_from_loader=True)
