"""Who held which GPU, and when.

A stretch of a recording keeps its times as masks of bits. Bit 0 is its first sample, and each later bit the next
tick. Two recordings of the same time are joined with `|`, so no time can count twice.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

TICKS_PER_S = 10

GapKind = Literal["not-recorded", "some-processes", "driver-silent", "gpu-silent"]


class Holding(NamedTuple):
    """One user on one GPU. What is held, and neither busy nor idle, is not known to be either."""

    user: str | None
    gpu: int
    held: int
    busy: int
    idle: int


class Stretch(NamedTuple):
    """About a minute of one recording."""

    start: float
    end: float
    step_s: float | None
    """The usual time between its samples."""
    sampled: int
    whole: int
    """When no process was left out."""
    answering: list[tuple[int, int]]
    """Each GPU's index, and when it answered."""
    holdings: list[Holding]
    peaks: list[tuple[str | None, int]]
    """Each user's most bytes at one moment, if known."""


@dataclass(slots=True)
class UserUsage:
    user: str | None
    held_ticks: int = 0
    busy_ticks: int = 0
    idle_ticks: int = 0
    shared_ticks: int = 0
    peak_used_bytes: int | None = None

    @property
    def unjudged_ticks(self) -> int:
        return self.held_ticks - self.busy_ticks - self.idle_ticks

    @property
    def idle_share(self) -> float | None:
        """Of the time that is known to be idle or busy."""
        known = self.idle_ticks + self.busy_ticks
        return self.idle_ticks / known if known else None


class Gap(NamedTuple):
    host: str
    start: float
    end: float
    kind: GapKind
    gpu: int | None = None


@dataclass(slots=True)
class Usage:
    since: float
    until: float
    hosts: list[str]
    users: list[UserUsage]
    gaps: list[Gap]
    skipped: list[str] = field(default_factory=list)
    label: str | None = None


def tick(time: float) -> int:
    return round(time * TICKS_PER_S)


def hours(ticks: int) -> float:
    return ticks / TICKS_PER_S / 3600
