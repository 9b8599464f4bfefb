"""Holds the hook's parts, and gathers what they know into a Job."""

import os
import time
from dataclasses import replace
from typing import Any

from tuiwatch.hook import identity, oom
from tuiwatch.hook.budget import Budgets
from tuiwatch.hook.census import Census
from tuiwatch.hook.counters import Counters
from tuiwatch.hook.detection import Detector
from tuiwatch.hook.gate import Gate
from tuiwatch.hook.internals import Cuda
from tuiwatch.hook.journal import Journal
from tuiwatch.hook.ledger import Ledger
from tuiwatch.hook.probe import Probe
from tuiwatch.hook.progress import Progress
from tuiwatch.hook.source import users_place
from tuiwatch.hook.stages import Stages
from tuiwatch.model.job import Allocator, Event, Group, Job, TrialReadings

_QUIET_S = 1.0


class State:
    def __init__(self, torch: Any, gate: Gate) -> None:
        self.cuda = Cuda(torch)
        self.ledger = Ledger(self.cuda, passive=False)
        self.journal, self.progress, self.census = Journal(), Progress(), Census(torch)
        self.stages = Stages(self.ledger, self.journal, self.progress)
        self.probe = Probe(gate, self.stages, self.census)
        self.detector = Detector(torch.is_grad_enabled, self.stages, self.progress, self.census, self.probe)
        self.budgets = Budgets(self.cuda, self.ledger)
        self.ledger.on_new_device = self.budgets.settle
        self.trial: TrialReadings | None = None
        self.notes: dict[str, None] = {}
        self._counters = Counters(self.cuda)
        self._outside_bytes: dict[str, int] = {}
        self._rank: int | None = None
        self._group: Group | None = None
        self._job = Job(os.getpid(), time.time(), 0.0, str(torch.__version__), host=os.uname().nodename)

    def is_quiet(self) -> bool:
        """No stage has ended for long enough that the job's own thread will not count its tensors soon."""
        pace = self.progress.pace()
        return not self.stages.cuts or self.stages.quiet_s > max(_QUIET_S, 3 * ((pace and pace.step_s) or 0))

    def devices(self) -> tuple[Allocator, ...]:
        with self.ledger.lock:
            self.stages.look()
            devices = tuple(
                self._device(index) for index, account in sorted(self.ledger.accounts.items()) if account.stats
            )
            self.journal.sample(devices)
            return devices

    def job(self) -> Job:
        if not self._job.command:
            self._job = replace(self._job, command=identity.command(), launch=identity.launch())
        # A rank outlives its process group.
        rank, group = identity.rank_and_group()
        self._rank, self._group = self._rank if rank is None else rank, group or self._group
        with self.ledger.lock:
            # In this order, no stage's peak is above its device's.
            stages, devices, events = self.stages.rows(), self.devices(), self.journal.events
            stage, step = self.stages.current, self.progress.step
        return replace(
            self._job,
            time=round(time.time(), 2),
            rank=self._rank,
            group=self._group,
            stage=stage,
            step=step,
            devices=devices,
            events=events,
            models=self.census.models,
            notes=tuple(filter(None, [self.ledger.note, *self.notes.copy()])),
            stages=stages,
            pace=self.progress.pace(),
            expandable_segments=bool(devices) and self.cuda.expandable_segments(),
            trial=self.trial,
            stall=self.progress.stall(),
            eval_with_grad=self.detector.suspicion.verdict(),
        )

    def read_outside(self) -> None:
        from tuiwatch.hook.driver import holders

        for device in self.devices():
            if (own_bytes := holders(device.uuid, device.reserved_bytes)[0]) is not None:
                self._outside_bytes[device.device] = max(0, own_bytes - device.reserved_bytes)

    def mark(self, text: str) -> None:
        with self.ledger.lock:
            self.journal.add(Event("mark", time.time(), self.progress.step, self.stages.current, text=text))

    def out_of_memory(self, index: int, request_bytes: int, free_bytes: int | None) -> None:
        """On the thread that asked for the memory, which in backward is one of autograd's own."""
        if free_bytes is None and not self._has_new_oom(index):
            return  # the job has only copied an exception
        self.detector.cut_short()
        self.census.take_if_affordable()
        allocator = next((each for each in self.devices() if each.device == f"cuda:{index}"), None)
        if allocator is None:
            return
        if free_bytes is None:
            free_bytes = self.cuda.free_and_total(index)[0]
        place = users_place() or users_place(self.detector.backward_thread)
        facts = oom.examine(request_bytes, free_bytes, allocator, place)
        with self.ledger.lock:
            self.ledger.accounts[index].ooms += 1
            step, stage = self.progress.step, self.stages.current
            self.journal.add(Event("oom", time.time(), step, stage, allocator.device, request_bytes, oom=facts))

    def _has_new_oom(self, index: int) -> bool:
        with self.ledger.lock:
            self.stages.look()
            if (account := self.ledger.accounts.get(index)) is None:
                return False
            before, account.counter_at_last_oom = account.counter_at_last_oom, account.stats["num_ooms"]
            return account.counter_at_last_oom not in (0, before)

    def _device(self, index: int) -> Allocator:
        allocator = self._counters.allocator(index, self.ledger.accounts[index], self.census.holdings(f"cuda:{index}"))
        return replace(
            allocator,
            recent_peak_bytes=self.stages.recent_peak_bytes(index),
            outside_bytes=self._outside_bytes.get(allocator.device),
            growth=self.detector.growth(index),
            budget=self.budgets.explanation(index, allocator.cap_bytes),
        )
