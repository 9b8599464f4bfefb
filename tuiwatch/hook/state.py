"""Gathers what the hook knows into a Job."""

import os
import sys
import threading
import time
from typing import Any

from tuiwatch.hook.census import Census
from tuiwatch.hook.counters import Counters
from tuiwatch.hook.journal import Journal
from tuiwatch.model.job import Allocator, Job

_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")


class State:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._started = time.time()
        self._lock = threading.RLock()
        self._counters = Counters(torch)
        self.census = Census(torch)
        self.journal = Journal()

    def devices(self) -> tuple[Allocator, ...]:
        with self._lock:
            devices = self._counters.read()
            for device in devices:
                self.journal.peak(device.device, device.peak_allocated_bytes, None, None)
            self.journal.sample(devices)
            return devices

    def job(self) -> Job:
        devices = self.devices()
        return Job(
            os.getpid(),
            self._started,
            time.time(),
            str(self._torch.__version__),
            _rank(),
            devices=devices,
            events=self.journal.events,
            models=self.census.models,
            notes=tuple(filter(None, [self._counters.note])),
        )


def _rank() -> int | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    given = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(value) for value in given if value.isdecimal() and len(value) < 10), None)
