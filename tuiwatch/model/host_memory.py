"""A job's RAM, with its workers'."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class RamLimit:
    kind: str
    """`cgroup` or `machine`."""
    bytes: int
    used_bytes: int | None = None
    """By everything under the limit, without the page cache that the kernel can take back."""


@dataclass(frozen=True, slots=True)
class RamGrowth:
    """Sustained growth that will reach the limit."""

    job_bytes_per_s: int
    workers_bytes_per_s: int
    seconds_left: int
    """At the rate of everything under the limit."""
    seen_s: int

    @property
    def bytes_per_s(self) -> int:
        return self.job_bytes_per_s + self.workers_bytes_per_s


@dataclass(frozen=True, slots=True)
class HostMemory:
    bytes: int
    """The process and its workers, with each shared page counted once."""
    workers: int = 0
    workers_bytes: int = 0
    exact: bool = True
    """Otherwise the sizes are upper bounds, which count a shared page for each process that has it."""
    limit: RamLimit | None = None
    growth: RamGrowth | None = None
