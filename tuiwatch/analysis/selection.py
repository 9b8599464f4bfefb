"""The part of a frame that the user asked to see."""

from dataclasses import replace
from typing import NamedTuple

from tuiwatch.errors import UserError
from tuiwatch.model.frame import Frame, Process
from tuiwatch.model.job import Job


class Selection(NamedTuple):
    """An empty set selects everything. A process must meet every set that is given."""

    gpus: frozenset[int] = frozenset()
    users: frozenset[str] = frozenset()
    pids: frozenset[int] = frozenset()

    def apply(self, frame: Frame) -> Frame:
        if not (self.gpus or self.users or self.pids):
            return frame
        processes = tuple(filter(self._includes, frame.processes))
        hidden = [each for each in frame.processes if not self._includes(each)]
        in_use = tuple(sorted({use.index for each in hidden for use in each.gpus if use.computes}))
        frame = replace(frame, processes=processes, hidden_processes=len(hidden), gpus_of_hidden=in_use)
        if not self.gpus:
            return frame
        gpus = tuple(gpu for gpu in frame.gpus if gpu.index in self.gpus)
        return replace(frame, gpus=gpus, processes=tuple(map(self._narrow_process, processes)))

    def lacking_gpus(self, frame: Frame) -> str | None:
        """In words, the indices that the machine lacks. A frame with no GPUs at all explains itself."""
        present = [gpu.index for gpu in frame.gpus]
        if present and (missing := sorted(self.gpus.difference(present))):
            wanted, there = (", ".join(map(str, indices)) for indices in (missing, present))
            return f"there is no GPU {wanted} on {frame.host.name}. Its GPUs are: {there}."
        return None

    def require_gpus(self, frame: Frame) -> None:
        if lack := self.lacking_gpus(frame):
            raise UserError(lack)

    def _includes(self, process: Process) -> bool:
        return (
            (not self.users or process.user in self.users)
            and (not self.pids or process.pid in self.pids)
            and (not self.gpus or not self.gpus.isdisjoint(process.gpu_indices))
        )

    def _narrow_process(self, process: Process) -> Process:
        uses = tuple(use for use in process.gpus if use.index in self.gpus)
        process = process.with_devices(lambda device: device.gpu_index in (None, *self.gpus))
        return replace(process, gpus=uses, job=process.job and self._narrow_job(process.job))

    def _narrow_job(self, job: Job) -> Job:
        hidden = {each.device for each in job.devices if each.gpu_index is not None and each.gpu_index not in self.gpus}
        if not hidden:
            return job
        return replace(
            job,
            devices=tuple(each for each in job.devices if each.device not in hidden),
            stages=tuple(stage for stage in job.stages if stage.device not in hidden),
            events=tuple(event for event in job.events if event.device not in hidden),
            trail=tuple(reading for reading in job.trail if reading.device not in hidden),
        )
