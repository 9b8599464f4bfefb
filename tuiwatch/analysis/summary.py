"""One run, summed up over its ranks. It does not matter where they were read from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from tuiwatch.analysis.findings import Finding, findings
from tuiwatch.analysis.ooms import oom_events, outcome
from tuiwatch.model.frame import Frame, Host, Process
from tuiwatch.model.gpu import Driver
from tuiwatch.model.job import Ending, Job

State = Literal["running", "ended", "failed", "killed", "unknown"]


def state_of(ending: Ending | None) -> State:
    return "running" if ending is None else "killed" if ending.killed else "failed" if ending.error else "ended"


@dataclass(frozen=True, slots=True)
class Rank:
    job: Job
    state: State
    peak_used_bytes: int | None = None
    """By the driver's figure, which only a viewer sees."""

    @property
    def peak_allocated_bytes(self) -> int | None:
        return sum(device.peak_allocated_bytes for device in self.job.devices) if self.job.devices else None

    @property
    def samples_per_s(self) -> float | None:
        return self.job.pace.samples_per_s if self.job.pace else None

    @property
    def frame(self) -> Frame:
        """The rank alone, since PIDs repeat across hosts."""
        job = self.job
        process = Process(job.pid, command=job.command, started=job.started, job=job)
        return Frame(job.time, Host(job.host), Driver(), processes=(process,))


@dataclass(frozen=True, slots=True)
class Summary:
    ranks: tuple[Rank, ...]
    metrics: Mapping[str, float] = field(default_factory=dict)

    @property
    def samples_per_s(self) -> float | None:
        rates = [rank.samples_per_s for rank in self.ranks if rank.samples_per_s is not None]
        return sum(rates) if rates else None

    @property
    def worst(self) -> Rank:
        return min(self.ranks, key=_blame)

    @property
    def findings(self) -> list[Finding]:
        """The worst rank's first."""
        return [finding for rank in sorted(self.ranks, key=_blame) for finding in findings(rank.frame)]


def extremes(values: Iterable[int | None]) -> tuple[int | None, int | None]:
    known = [value for value in values if value is not None]
    return min(known, default=None), max(known, default=None)


def _blame(rank: Rank) -> tuple[int, float]:
    """One rank's failure brings the others down, so the first to fail comes first; else the highest peak."""
    job = rank.job
    ooms = oom_events(job)
    if job.ending and rank.state == "failed":
        return 0 if ooms and outcome(job, ooms[-1]) == "fatal" else 1, job.ending.time
    return 2 if rank.state == "killed" else 3, -(rank.peak_allocated_bytes or 0)
