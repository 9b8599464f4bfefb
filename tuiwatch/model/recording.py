"""These types hold what a recording says about itself, about each minute of its frames, and about who held which GPU.

A `Stretch` keeps its times as masks of bits. Bit 0 is its first sample, and each later bit the next tick. Two
recordings of the same time are joined with `|`, so no time can count twice.
"""

from collections.abc import Mapping
from dataclasses import field
from typing import NamedTuple

from tuiwatch.model.frozen import frozen

TICKS_PER_S = 10


@frozen
class Header:
    host: str
    command: tuple[str, ...] = ()
    """This is set if one job was recorded, and not the whole node."""
    label: str | None = None
    """This text is shown wherever the recording is. It may say that it was made on a simulator."""
    filtered: bool = False
    """This is true if options chose the GPUs or the processes."""
    series: str | None = None
    """This is the same in all the files of a recorder that starts new ones."""

    @property
    def is_whole_host(self) -> bool:
        return not (self.command or self.filtered)


@frozen
class GpuDigest:
    index: int
    most_utilization_percent: int | None = None
    most_used_bytes: int | None = None
    utilization_seconds: float = 0.0
    """This is the work done while a process was on the GPU, in seconds of full use."""
    occupied_seconds: float = 0.0
    energy_j: float | None = None
    """The GPU used this energy while a process was on it."""


@frozen
class DeviceDigest:
    device: str
    most_allocated_bytes: int = 0
    most_reserved_bytes: int = 0
    most_driver_bytes: int | None = None


@frozen
class ProcessDigest:
    pid: int
    started: float | None
    last_seen: float
    most_used_bytes: int | None = None
    """This is the driver's figure, summed over the process's GPUs."""
    computes: bool = True
    """This is false if the process does only graphics."""
    devices: tuple[DeviceDigest, ...] = ()


@frozen
class Moment:
    """A `Moment` points to the first frame that shows a new peak, an OOM, a mark or a finding."""

    time: float
    kind: str
    pid: int | None = None
    finding: str | None = None
    """This is the finding's own kind."""


@frozen
class Digest:
    """A `Digest` holds the highs and totals of about a minute, so that a long recording need not be read whole."""

    start: float
    end: float
    gpus: tuple[GpuDigest, ...] = ()
    processes: tuple[ProcessDigest, ...] = ()
    moments: tuple[Moment, ...] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)


class Holding(NamedTuple):
    """A `Holding` is one user's time on one GPU. Time that is held, and neither busy nor idle, could be either."""

    user: str | None
    gpu: int
    held: int
    busy: int
    idle: int


class Stretch(NamedTuple):
    """A `Stretch` is about a minute of one recording."""

    start: float
    end: float
    step_s: float | None
    """This is the usual time between its samples."""
    sampled: int
    whole: int
    """This mask has the ticks at which no process was left out."""
    answering: list[tuple[int, int]]
    """Each pair is a GPU's index and the mask of the ticks at which it answered."""
    holdings: list[Holding]
    peaks: list[tuple[str | None, int]]
    """Each pair is a user and the most bytes that they held at one moment, if that is known."""


def tick(time: float) -> int:
    return round(time * TICKS_PER_S)
