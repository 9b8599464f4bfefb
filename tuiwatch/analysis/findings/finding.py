"""A `Finding` is something that is wrong, with its numbers and one next action."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from tuiwatch.analysis.jobs import RankProcess
from tuiwatch.model.frame import Frame, Process
from tuiwatch.model.job import Job

Severity = Literal["warning", "serious"]


class Finding(NamedTuple):
    """A finding's words may quote the job's own, so they are cleaned where they are drawn."""

    kind: str
    pid: int | None
    gpus: tuple[int, ...]
    message: str
    cure: str
    """This is the first sentence of the advice, which is shown alone where there is little room."""
    more_advice: str = ""
    severity: Severity = "warning"
    host: str = ""
    """This is the node's target. It is set for a finding about ranks, and for every finding of a cluster."""
    xid: int | None = None
    message_without_code: str | None = None
    """This is set if the message quotes the job's source code, which an alert must not send."""

    @property
    def advice(self) -> str:
        return f"{self.cure} {self.more_advice}".rstrip()


def rank_finding(member: RankProcess, kind: str, severity: Severity, message: str, advice: str) -> Finding:
    process, message = member.process, f"Rank {member.rank} on {member.node.target} {message}."
    return Finding(kind, process.pid, tuple(process.gpu_indices), message, advice, "", severity, member.node.target)


def hooked(frame: Frame) -> Iterator[tuple[Process, Job]]:
    return ((process, process.job) for process in frame.processes if process.job)


def gpus_of(job: Job, device: str | None) -> tuple[int, ...]:
    allocator = job.device(device)
    return () if allocator is None or allocator.gpu_index is None else (allocator.gpu_index,)
