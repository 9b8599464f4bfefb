"""This module narrows a frame to what the user asked to see, and totals what each user holds."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from tuiwatch.errors import UserError
from tuiwatch.model.frame import Frame, OutsideCounters, Process
from tuiwatch.model.gpu import Gpu, is_load_explained
from tuiwatch.units import MIB

_UNPLACED = "it cannot be told which of its devices is on which GPU"
_TRIFLE_BYTES = 128 * MIB
"""This is less than any CUDA context takes, and more than a display server keeps on a GPU with no screen."""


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
        in_use = {use.index for each in hidden for use in each.gpus if use.computes}.union(frame.gpus_of_hidden)
        count = frame.hidden_processes + len(hidden)
        frame = replace(frame, processes=processes, hidden_processes=count, gpus_of_hidden=tuple(sorted(in_use)))
        if not self.gpus:
            return frame
        gpus = tuple(gpu for gpu in frame.gpus if gpu.index in self.gpus)
        return replace(frame, gpus=gpus, processes=tuple(on_gpus(each, self.gpus) for each in processes))

    def lacking_gpus(self, frame: Frame) -> str | None:
        """Return a sentence that names the chosen GPUs which the machine lacks, unless it has no GPUs at all."""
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


def on_gpus(process: Process, gpus: Collection[int]) -> Process:
    """Return the process with only its figures on these GPUs. A device whose GPU is unknown is left out too."""
    if not (others := [index for index in process.gpu_indices if index not in gpus]):
        return process
    hidden = {each.device for each in process.devices if each.gpu_index not in gpus}
    devices = tuple(each for each in process.devices if each.device not in hidden)
    events = tuple(each for each in process.events if each.device not in hidden)
    if job := process.job:
        stages = tuple(each for each in job.stages if each.device not in hidden)
        trail = tuple(each for each in job.trail if each.device not in hidden)
        process = replace(process, job=replace(job, devices=devices, events=events, stages=stages, trail=trail))
    elif hidden:
        error = _UNPLACED if any(each.gpu_index is None for each in process.devices) else None
        process = replace(process, outside=OutsideCounters(devices, events, error))
    uses = tuple(use for use in process.gpus if use.index in gpus)
    return replace(process, gpus=uses, hidden_gpus=(*process.hidden_gpus, *others))


class UserTotal(NamedTuple):
    user: str | None
    processes: int
    gpus: tuple[int, ...]
    used_bytes: int | None
    exact: bool
    """This is false if the driver hides some of the GPU memory, so that `used_bytes` is at best a lower bound."""
    cpu_percent: float | None
    rss_bytes: int | None
    rss_exact: bool
    """This is false for a sum, which counts a shared page for each process that has it, and so is an upper bound."""


def user_totals(processes: Sequence[Process]) -> list[UserTotal]:
    """Return each user's total, the largest first. An ended job holds nothing."""
    groups: dict[str | None, list[Process]] = {}
    for process in processes:
        if not process.has_ended:
            groups.setdefault(process.user, []).append(process)
    totals = (_total(user, own) for user, own in groups.items())
    return sorted(totals, key=lambda total: (-(total.used_bytes or 0), total.user is None, total.user))


def owners_of(frame: Frame, gpu: Gpu) -> list[UserTotal]:
    """Return the users who have a process on this GPU, each with their memory on it, the largest first."""
    return user_totals([on_gpus(each, [gpu.index]) for each in frame.processes if gpu.index in each.gpu_indices])


def owner_sizes(frame: Frame) -> dict[int, dict[str | None, int | None]]:
    """Return each user's memory on each GPU, cheaply enough for every frame. A size is None if a part is hidden."""
    sizes: dict[int, dict[str | None, int | None]] = {gpu.index: {} for gpu in frame.gpus}
    for process in frame.processes:
        for use in process.gpus:
            if use.index in sizes and (use.computes or (use.used_bytes or 0) > _TRIFLE_BYTES):
                held, more = sizes[use.index].get(process.user, 0), use.used_bytes
                sizes[use.index][process.user] = None if held is None or more is None else held + more
        for index in process.gpu_indices if process.job and not process.has_ended else ():
            sizes.get(index, {}).setdefault(process.user, None)
    return sizes


def free_gpus(frame: Frame) -> list[int]:
    """Return the GPUs that are known to be sound, unused and empty."""
    empty = [gpu.index for gpu in frame.gpus if _is_empty(gpu) and gpu.index not in frame.gpus_of_hidden]
    owners = owner_sizes(frame) if empty else {}
    return [index for index in empty if not owners[index]]


def _is_empty(gpu: Gpu) -> bool:
    if gpu.state != "ok" or not gpu.processes_listed or gpu.memory_used_bytes is None:
        return False
    has_fault = gpu.ecc_uncorrected or gpu.remap_failed or gpu.remap_pending or any(x.disables_gpu for x in gpu.xids)
    is_closed = gpu.compute_mode == "prohibited" or (gpu.mig_enabled and not gpu.instances)
    is_still = is_load_explained(gpu.utilization_percent or 0, 0)
    return is_still and not (has_fault or is_closed) and gpu.memory_used_bytes - gpu.page_cache_bytes <= _TRIFLE_BYTES


def _total(user: str | None, own: Sequence[Process]) -> UserTotal:
    held = [each for each in own if each.gpus or each.gpu_indices]
    used = [size for each in held if (size := each.used_bytes) is not None]
    cpu = [each.cpu_percent for each in own if each.cpu_percent is not None]
    rss = [each.rss_bytes for each in own if each.rss_bytes is not None]
    return UserTotal(
        user,
        len(own),
        tuple(sorted({index for each in held for index in each.gpu_indices})),
        sum(used) if used or not held else None,
        len(used) == len(held) and all(use.used_bytes is not None for each in held for use in each.gpus),
        round(sum(cpu), 1) if cpu else None,
        sum(rss) if len(rss) == len(own) else None,
        len(own) == 1,
    )
