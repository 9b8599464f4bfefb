"""Where a job's steps spend their time."""

from dataclasses import dataclass

DATA, OTHER = "data", "other"
STARVED_SHARE = 0.3


@dataclass(frozen=True, slots=True)
class StageTime:
    name: str
    """`data`, `forward`, `backward`, `optimizer`, `eval` if every step has one, or `other`."""
    cpu_s: float = 0.0
    """How long the job's thread was in it, waiting included. The GPU may do the work later."""
    gpu_s: float | None = None
    """From its start to its end on the GPU's clock, idle gaps included. Only if that was asked for."""


@dataclass(frozen=True, slots=True)
class Loader:
    """The DataLoader that training draws from."""

    workers: int = 0
    batch_size: int | None = None
    cores: int | None = None
    """Those that the job's affinity allows."""
    busy_cores: float | None = None
    """The CPU that loading takes: all the workers', or with none, the job's own while it waits for a batch."""


@dataclass(frozen=True, slots=True)
class Timing:
    """A typical recent step. Warm-up, an epoch's start and evaluations are left out."""

    step_s: float
    data_wait_s: float = 0.0
    stages: tuple[StageTime, ...] = ()
    """Their CPU times sum to the step. Empty if several threads train."""
    samples_per_s: float | None = None
    loader: Loader | None = None
    gpu_device: str | None = None
    """The one whose clock was read."""
    starved_steps: int = 0
    """If waiting for data has steadily taken a large share: over how many steps. Otherwise 0."""
    epoch_start_share: float = 0.0
    """Of the whole run: the time between epochs, without evaluation."""


@dataclass(frozen=True, slots=True)
class StepTime:
    """The mean time of the steps that came after the point before, up to this step."""

    step: int
    seconds: float
