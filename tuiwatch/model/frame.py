"""A `Frame` is one machine at one moment, with its processes. A `Cluster` is several machines."""

from collections.abc import Mapping
from dataclasses import field

from tuiwatch.model.frozen import frozen
from tuiwatch.model.gpu import Driver, Gpu
from tuiwatch.model.job import Allocator, Event, Group, Job

DOCTORS_SCRIPT = "tuiwatch_doctor_job.py"
"""The small job of `doctor` has this name, which every user's monitor can read in its command."""
CONNECTING = "connecting"
"""This is a node's error until its first answer or failure."""


@frozen
class RamLimit:
    kind: str
    """This is `cgroup` or `machine`."""
    bytes: int
    used_bytes: int | None = None
    """This counts everything under the limit, except the page cache that the kernel can take back."""


@frozen
class RamGrowth:
    """A `RamGrowth` is sustained growth that will reach the limit."""

    job_bytes_per_s: int
    workers_bytes_per_s: int
    seconds_left: int
    """This assumes that everything under the limit keeps growing at its present rate."""
    seen_s: int

    @property
    def bytes_per_s(self) -> int:
        return self.job_bytes_per_s + self.workers_bytes_per_s


@frozen
class HostMemory:
    bytes: int
    """This is the RAM of the process and its workers, with each shared page counted once."""
    workers: int = 0
    workers_bytes: int = 0
    exact: bool = True
    """If this is false, the sizes are upper bounds, which count a shared page for each process that has it."""
    limit: RamLimit | None = None
    growth: RamGrowth | None = None


@frozen
class GpuUse:
    """A `GpuUse` is what one process holds on one GPU."""

    index: int
    used_bytes: int | None = None
    sm_percent: int | None = None
    kind: str = "C"
    """This is C (compute), G (graphics) or M (MPS client), or several of them joined by `+`."""

    @property
    def computes(self) -> bool:
        return self.kind != "G"


@frozen
class Owner:
    """An `Owner` is the container, pod or Slurm job that a process runs under."""

    kind: str
    """This is `container`, `pod` or `slurm`."""
    id: str
    name: str | None = None
    runtime: str | None = None


@frozen
class OutsideCounters:
    """These counters are read from the memory of a process with no hook. Their peaks are since the job's last reset."""

    devices: tuple[Allocator, ...] = ()
    events: tuple[Event, ...] = ()
    """These are peaks and OOMs, dated when they were noticed."""
    error: str | None = None
    """This says why no counters could be read."""


@frozen
class Process:
    pid: int
    user: str | None = None
    command: tuple[str, ...] = ()
    gpus: tuple[GpuUse, ...] = ()
    cpu_percent: float | None = None
    rss_bytes: int | None = None
    started: float | None = None
    job: Job | None = None
    hook_error: str | None = None
    """This says why the process's socket gives no job, or only an out-of-date one."""
    owner: Owner | None = None
    rank: int | None = None
    """The rank comes from the process's hook, or else from its environment."""
    group: Group | None = None
    foreign: bool = False
    """The PID is another namespace's. Here it may name an unrelated process, so it is never read or signalled."""
    guessed: bool = False
    """The driver's figures were matched to this job by their size, not by PID."""
    idle_since: float | None = None
    """This is None until the process has run no kernel for a long time."""
    numbered_by_srun: bool = False
    outside: OutsideCounters | None = None
    cpu_limit: float | None = None
    """This is the number of cores that a hooked job's cgroup allows, if it has a quota."""
    gpu_busy_percent: int | None = None
    """This is the mean utilisation of a hooked job's busiest GPU, over the last few samples."""
    host_memory: HostMemory | None = None
    hidden_gpus: tuple[int, ...] = ()
    """The process is also on these GPUs, whose figures a filter has left out."""
    cwd: str | None = None
    """This is the working directory, which only the process's owner and root can read."""
    quiet_since: float | None = None
    """The process has run no kernel since this time at least. It becomes `idle_since` when that has lasted long."""

    @property
    def devices(self) -> tuple[Allocator, ...]:
        """Return the allocators that its hook reports, or else those that were read from outside."""
        return source.devices if (source := self.job or self.outside) else ()

    @property
    def events(self) -> tuple[Event, ...]:
        return source.events if (source := self.job or self.outside) else ()

    def on_gpu(self, index: int) -> Allocator | None:
        return next((device for device in self.devices if device.gpu_index == index), None)

    @property
    def is_unrelated_task(self) -> bool:
        """Tell whether its rank is only srun's number for a task, with no sign that it works with the others."""
        return self.job.is_unrelated_task if self.job else self.numbered_by_srun

    @property
    def has_ended(self) -> bool:
        """Tell whether the process has ended. Only a hooked job stays in a frame after its end."""
        return self.job is not None and self.job.ending is not None

    @property
    def used_bytes(self) -> int | None:
        if len(self.gpus) == 1:
            return self.gpus[0].used_bytes
        sizes = [use.used_bytes for use in self.gpus if use.used_bytes is not None]
        return sum(sizes) if sizes else None

    @property
    def gpu_indices(self) -> list[int]:
        """Return the GPUs on which the driver lists the process, or its hook reports it."""
        if len(self.gpus) == 1 and not self.job:
            return [self.gpus[0].index]
        indices = {use.index for use in self.gpus}
        if self.job:
            indices.update(device.gpu_index for device in self.job.devices if device.gpu_index is not None)
        return sorted(indices)


@frozen
class Host:
    name: str
    cpu_percent: float | None = None
    ram_total_bytes: int | None = None
    ram_used_bytes: int | None = None
    swap_total_bytes: int | None = None
    swap_used_bytes: int | None = None
    load_average: tuple[float, ...] = ()
    """The averages are over 1, 5 and 15 minutes."""


@frozen
class Frame:
    time: float
    host: Host
    driver: Driver
    gpus: tuple[Gpu, ...] = ()
    processes: tuple[Process, ...] = ()
    notes: tuple[str, ...] = ()
    """Each note is a sentence for the user that says why a figure is missing or doubtful."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """This holds the latest of each number that `run --metric` has taken from the job's output."""
    exit_status: int | None = None
    """This is set in the last frame of a recorded job. Below 0, it is the signal that ended the job."""
    hidden_processes: int = 0
    """This counts the processes that the user's options have left out."""
    gpus_of_hidden: tuple[int, ...] = ()
    """The processes that were left out compute on these GPUs."""

    def gpu(self, index: int | None) -> Gpu | None:
        return next((gpu for gpu in self.gpus if gpu.index == index), None)

    def process(self, pid: int | None) -> Process | None:
        return next((process for process in self.processes if process.pid == pid), None)


@frozen
class Node:
    target: str
    """This is the host's name as the user gave it."""
    frame: Frame | None = None
    """This is the latest frame that came, and it stays when the link fails."""
    error: str | None = None
    """This says why there is no frame, or only an old one. Age is judged by our clock, never by the host's."""


Cluster = tuple[Node, ...]
