"""PyTorch's view of a job, as its hook reports it."""

from dataclasses import dataclass

from tuiwatch.model.layers import Model


@dataclass(frozen=True, slots=True)
class Allocator:
    """PyTorch's caching allocator on one device. Its peaks are the job's lifetime peaks."""

    device: str
    uuid: str | None = None
    """As CUDA gives it: lower case, without NVML's `GPU-` or `MIG-`."""
    allocated_bytes: int = 0
    reserved_bytes: int = 0
    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0
    cap_bytes: int | None = None
    """The limit on reserved bytes, if the job has set one."""
    total_bytes: int | None = None
    """What CUDA can use of the card."""
    retries: int = 0
    ooms: int = 0
    gpu_index: int | None = None
    """NVML's index. The viewer fills in this field and the next."""
    driver_bytes: int | None = None

    @property
    def cache_bytes(self) -> int:
        return self.reserved_bytes - self.allocated_bytes


@dataclass(frozen=True, slots=True)
class Event:
    kind: str
    time: float
    step: int | None = None
    stage: str | None = None
    device: str | None = None
    bytes: int | None = None


@dataclass(frozen=True, slots=True)
class Reading:
    """One device's counters at a moment before the viewer attached."""

    time: float
    device: str
    allocated_bytes: int
    reserved_bytes: int


@dataclass(frozen=True, slots=True)
class Job:
    pid: int
    """As the job sees it, which in a container is not the host's."""
    started: float
    time: float
    torch_version: str | None = None
    rank: int | None = None
    stage: str | None = None
    step: int | None = None
    devices: tuple[Allocator, ...] = ()
    events: tuple[Event, ...] = ()
    models: tuple[Model, ...] = ()
    trail: tuple[Reading, ...] = ()
    notes: tuple[str, ...] = ()
    """What the hook cannot see, and why."""
