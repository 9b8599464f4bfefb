"""This module takes one reading of everything as a frame, with notes on why a figure is missing or doubtful."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tuiwatch.collect.host.counters import OutsideReaders
from tuiwatch.collect.host.processes import HostReader, ProcessFacts, ProcessTable
from tuiwatch.collect.host.ram import RamReader
from tuiwatch.collect.jobs import matching
from tuiwatch.collect.jobs.container_sockets import ContainerSockets
from tuiwatch.collect.jobs.evidence import BusyGpus, OomKills, Stalls
from tuiwatch.collect.jobs.matching import Claim, Resolution, Resolver, Uses
from tuiwatch.collect.jobs.sockets import HookedJob, HookSockets
from tuiwatch.collect.nvidia.device import GpuReading
from tuiwatch.collect.nvidia.session import Session
from tuiwatch.collect.unused_memory import UnusedMemory
from tuiwatch.model.frame import Frame, GpuUse, Host, OutsideCounters, Process
from tuiwatch.model.gpu import Gpu
from tuiwatch.system import procfs, settings
from tuiwatch.system.sampling import Clock
from tuiwatch.units import named_gpus

_CURE = "Start the container with --pid=host, or run tuiwatch on the host."
_BY_HOST_PID = f"this driver counts it by the host's PIDs. {_CURE}"
_NOTES: tuple[tuple[Callable[[GpuReading], bool], str], ...] = (
    (
        lambda reading: reading.gpu.shared_memory,
        "Memory on {gpus} is shared with the host, so the figures are the host's RAM.",
    ),
    (
        lambda reading: bool(reading.gpu.mig_enabled) and reading.gpu.utilization_percent is None,
        "Utilisation is N/A on {gpus}: the driver does not measure it under MIG.",
    ),
    (
        lambda reading: None in [use.used_bytes for use in reading.listing.uses.values()],
        "Memory per process is N/A on {gpus}: {why_hidden}",
    ),
    (lambda reading: reading.listing.unmatched_work, "SM per process is N/A on {gpus}: " + _BY_HOST_PID),
    (
        lambda reading: reading.listing.garbled,
        "Impossible PIDs on {gpus} were dropped, and processes may be missing: "
        "this points to a mismatch between the driver and its NVML library.",
    ),
)

# Each source may wait until this share of a sample's time, so that a hang leaves some for what is read after it.
_DRIVER_SHARE, _HOOKS_SHARE = 0.8, 0.9
_NVLINK_SPAN_S = 0.1
_PATIENCE_S = 1.0


def _without_unmatched(reading: GpuReading, version: str | None) -> GpuReading:
    """Make SM unknown where work may be under a host's PID. Elsewhere, unmatched work is an ended process's."""
    if not (reading.listing.unmatched_work and _mixes_pids(version, until="570")):
        listing = reading.listing
        return reading._replace(listing=listing._replace(unmatched_work=False)) if listing.unmatched_work else reading
    uses = {pid: replace(use, sm_percent=use.sm_percent or None) for pid, use in reading.listing.uses.items()}
    return reading._replace(listing=reading.listing._replace(uses=uses))


def _mixes_pids(version: str | None, until: str) -> bool:
    """Tell whether the driver mixes the PIDs of a container and its host.

    From 535 on it lists a container's PIDs. Its memory follows at 565, and its utilisation at 570.
    """
    return "535" <= (version or "") < until and not procfs.in_host_namespace(unknown=True)


def _notes(readings: Sequence[GpuReading], version: str | None) -> Iterator[str]:
    why_hidden = _BY_HOST_PID if _mixes_pids(version, until="565") else "the driver withholds it."
    if any(reading.listing.under_wsl for reading in readings):
        why_hidden = "the driver withholds it under WSL."
    for applies, text in _NOTES:
        if indices := [reading.gpu.index for reading in readings if applies(reading)]:
            yield text.format(gpus=named_gpus(indices), why_hidden=why_hidden)
    for error in dict.fromkeys(reading.listing.error for reading in readings if reading.listing.error):
        indices = [reading.gpu.index for reading in readings if reading.listing.error == error]
        yield f"The driver does not list the processes on {named_gpus(indices)}: {error}."


def _namespace_notes(resolution: Resolution) -> Iterator[str]:
    if count := len(resolution.foreign) + len(resolution.hidden):
        yield (
            f"The driver gives the host's PIDs, so {count} of its processes cannot be identified "
            f"from inside this container. {_CURE}"
        )
    elif resolution.guessed:
        yield f"The driver gives the host's PIDs, so its figures are matched to jobs by size, which is a guess. {_CURE}"
    for pid in sorted(resolution.hidden):
        yield f"The host's PID {pid} also uses a GPU, but has no row: a job here has the same number."


class Collector:
    """One thread calls `sample`; any thread may call the rest."""

    def __init__(self, *, details: bool = False, activity: bool = False, counters: bool = True) -> None:
        """Choose what to read. `details` adds every GPU's details and activity, and `activity` only the latter.

        With `counters`, PyTorch's counters are read from processes with no hook.
        """
        self._outside = OutsideReaders() if counters and settings.reads_counters() else None
        self._all_details = details
        self._shown: int | None = None
        self._session = Session(activity=activity)
        self._host = HostReader()
        self._hooks = HookSockets()
        self._table = ProcessTable()
        self._private = ContainerSockets()
        self._resolver = Resolver()
        self._unused_memory = UnusedMemory()
        self._busy, self._stalls = BusyGpus(), Stalls()
        self._utilization: dict[int, int | None] = {}
        self._ram = RamReader(everyone=details)
        self._oom_kills = OomKills()
        self._clock = Clock(time.time())
        self.clock_set_s = 0
        """The times of frames have followed the wall clock by so much, and the starts of processes have not."""
        self._first = True
        self._rows: dict[int, Process] = {}
        self._sampling = threading.Lock()
        self._closed = False

    def __enter__(self) -> "Collector":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def sample(self, timeout_s: float = 3.0) -> Frame:
        """Return a frame in at most about `timeout_s`. What has not answered by then is marked in it."""
        try:
            with self._sampling:
                return self._sample(timeout_s)
        finally:
            if self._closed:
                self._hang_up()

    def first_sample(self, tell: Callable[[str], None] | None = None) -> Frame:
        """Wait up to a minute for a cold driver, and `tell` of that once. `driver.answered` is false if in vain."""
        self._session.wake(tell)
        return self.sample()

    def show_details(self, index: int | None) -> None:
        """Read this GPU's details from the next sample on, and no longer those of the last one."""
        self._shown = index

    def show_all_details(self) -> None:
        """Read every GPU's details from the next sample on, without the RAM of every process that `details` adds."""
        self._all_details = True

    def show_process(self, pid: int | None) -> None:
        """Read this process's RAM from the next sample on, even if it has no hook."""
        self._ram.shown = pid

    def continue_from(self, recorded: Frame) -> None:
        """Take over what a recorder's latest frame knows of how long each process has been idle."""
        self._unused_memory.recorded.append(recorded)

    def close(self) -> None:
        """Stop reading. This never waits for a hung call, whose daemon thread ends when the call does."""
        self._closed = True
        self._session.close()
        self._table.close()
        self._private.close()
        if self._outside:
            self._outside.close()
        self._unused_memory.close()
        self._ram.close()
        self._hang_up()

    def _hang_up(self) -> None:
        # A sample in progress is using the sockets and the files, and closes them as it ends.
        if self._sampling.acquire(blocking=False):
            self._hooks.close()
            self._table.close_files()
            self._sampling.release()

    def _sample(self, timeout_s: float) -> Frame:
        began = time.monotonic()
        self._hooks.connect()
        driver, readings = self._session.read(
            began + timeout_s * _DRIVER_SHARE, shown=self._shown, all_details=self._all_details
        )
        readings = [_without_unmatched(reading, driver.version) for reading in readings]
        hooked = self._hooks.read(began + timeout_s * _HOOKS_SHARE)
        host = self._host.read()
        gpus = tuple(_gpu(reading, host) for reading in readings)
        self._busy.keep_only(hooked)
        self._utilization = {gpu.index: gpu.utilization_percent for gpu in gpus if gpu.state == "ok"}
        uses, deadline = _uses_by_pid(readings), began + timeout_s
        table = self._facts(uses, hooked, deadline)
        views = {facts.view: pid for pid, facts in table.items() if facts.view and facts.rss_bytes and pid in uses}
        if self._hooks.reach(self._private.search(views, deadline), wait=self._first):
            hooked = self._hooks.read(deadline)
            table = self._facts(uses, hooked, deadline)
        self._first = False
        indices = matching.indices_by_uuid(gpus) if hooked else {}
        check = partial(self._table.use_gpus, deadline=deadline)
        resolution = self._resolver.resolve(uses, _claims(hooked, table, indices), hooked, driver.version, check)
        plain = {
            pid: own for pid, own in resolution.uses.items() if pid not in hooked and pid not in resolution.foreign
        }
        outside = self._outside.read(table, plain, gpus, deadline) if self._outside else {}
        processes = self._processes(resolution, hooked, table, indices, outside)
        processes = self._ram.annotate(self._oom_kills.annotate(processes, table), host, deadline)
        said = (*_notes(readings, driver.version), *_namespace_notes(resolution))
        booted, now = self._clock.booted, self._clock.read(time.time())
        if self._clock.booted != booted:
            self.clock_set_s += round(self._clock.booted - booted)
            # The jump of the clock would otherwise count as time for which a process was idle.
            self._unused_memory.close()
            self._unused_memory = UnusedMemory()
        return self._unused_memory.annotate(self._stalls.judged(Frame(now, host, driver, gpus, processes, said)))

    def _facts(self, uses: Uses, hooked: Mapping[int, HookedJob], deadline: float) -> Mapping[int, ProcessFacts]:
        absent = {pid for pid, hook in hooked.items() if hook.foreign or hook.gone}
        return self._table.read((uses.keys() | hooked.keys()) - absent, deadline, always=hooked)

    def _processes(
        self,
        resolution: Resolution,
        hooked: Mapping[int, HookedJob],
        table: Mapping[int, ProcessFacts],
        indices: Mapping[str, int],
        outside: Mapping[int, OutsideCounters],
    ) -> tuple[Process, ...]:
        rows = {}
        for pid in sorted(resolution.uses.keys() | hooked.keys()):
            hook = hooked.get(pid)
            foreign = hook.foreign if hook else pid in resolution.foreign
            facts = (None if foreign else table.get(pid)) or ProcessFacts(pid)
            row = self._row(facts, resolution.uses.get(pid, ()), foreign, outside.get(pid))
            if pid in resolution.guessed:
                row = replace(row, guessed=True)
            rows[pid] = self._with_job(row, facts, hook, indices) if hook else row
        self._rows = rows
        return tuple(rows.values())

    def _with_job(self, row: Process, facts: ProcessFacts, hook: HookedJob, indices: Mapping[str, int]) -> Process:
        if hook.job is None:
            return replace(row, hook_error=hook.error)
        old = self._rows.get(row.pid) or Process(row.pid)
        if hook.gone:
            row = Process(row.pid, old.user, old.command or hook.job.command, started=old.started, owner=old.owner)
            row = replace(row, cwd=old.cwd)
        elif hook.job.command and not facts.command_read:
            row = replace(row, command=hook.job.command)
        job = matching.join(hook.job, row.gpus, indices, facts.visible_devices)
        rank = row.rank if job.rank is None else job.rank
        placed = matching.placed_as(job, old.job) if job.ending else job
        rank, group = (None, None) if job.is_helper else (rank, job.group or row.group)
        row = replace(row, job=placed, hook_error=hook.error, rank=rank, group=group)
        if job.ending:
            return row
        percents = (self._utilization.get(index) for index in row.gpu_indices)
        busiest = max((each for each in percents if each is not None), default=None)
        return replace(row, cpu_limit=facts.cpu_limit, gpu_busy_percent=self._busy.percent(row.pid, job, busiest))

    def _row(
        self, facts: ProcessFacts, uses: tuple[GpuUse, ...], foreign: bool, outside: OutsideCounters | None
    ) -> Process:
        """Return the process's row. If nothing has changed it is the earlier object, so that drawing can skip it."""
        values = self._table.user(facts), facts.command, uses, facts.cpu_percent, facts.rss_bytes, facts.started
        old = self._rows.get(facts.pid)
        if (
            old is not None
            and not (old.job or old.hook_error)
            and outside is old.outside
            and facts.cwd == old.cwd
            and values == (old.user, old.command, old.gpus, old.cpu_percent, old.rss_bytes, old.started)
            and (facts.owner, facts.rank, facts.group, foreign) == (old.owner, old.rank, old.group, old.foreign)
        ):
            return old
        return Process(
            facts.pid,
            *values,
            owner=facts.owner,
            rank=facts.rank,
            group=facts.group,
            foreign=foreign,
            numbered_by_srun=facts.numbered_by_srun,
            outside=outside,
            cwd=facts.cwd,
        )


def _claims(
    hooked: Mapping[int, HookedJob], table: Mapping[int, ProcessFacts], indices: Mapping[str, int]
) -> dict[int, Claim]:
    claims = {}
    for pid, hook in hooked.items():
        visible_devices = table[pid].visible_devices if pid in table else None
        if hook.job and not hook.gone and (reserved := matching.reserved_by_gpu(hook.job, indices, visible_devices)):
            claims[pid] = Claim(hook.job.started, reserved, current=not (hook.job.ending or hook.error))
    return claims


def _uses_by_pid(readings: Sequence[GpuReading]) -> dict[int, tuple[GpuUse, ...]]:
    uses: dict[int, tuple[GpuUse, ...]] = {}
    for reading in readings:
        for pid, use in reading.listing.uses.items():
            uses[pid] = (*uses.get(pid, ()), use)
    return uses


def _gpu(reading: GpuReading, host: Host) -> Gpu:
    gpu = replace(reading.gpu, processes_listed=False) if reading.listing.error else reading.gpu
    if not gpu.shared_memory:
        return gpu
    return replace(gpu, memory_total_bytes=host.ram_total_bytes, memory_used_bytes=host.ram_used_bytes)


def sample_with_rates(collector: Collector, tell: Callable[[str], None] | None = None) -> Frame:
    """Return a first sample with the PCIe and NVLink rates, which a collector only knows from its second on."""
    frame = collector.first_sample(tell)
    if not any(gpu.details for gpu in frame.gpus):
        return frame
    if any(gpu.details and gpu.details.nvlinks for gpu in frame.gpus):
        time.sleep(_NVLINK_SPAN_S)
    # Only the details are taken: so short a span would make nonsense of CPU percentages.
    later = {gpu.index: gpu.details for gpu in collector.sample(_PATIENCE_S).gpus}
    gpus = (replace(gpu, details=later.get(gpu.index) or gpu.details) for gpu in frame.gpus)
    return replace(frame, gpus=tuple(gpus))
