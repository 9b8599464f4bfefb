"""This module defines which processes make one job, and which of them is to blame when the job goes wrong.

The monitor, the alerts and the report all use these two rules, so they name the same rank.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from enum import IntEnum, auto
from typing import NamedTuple

from tuiwatch.analysis.oom.shortage import oom_events, outcome
from tuiwatch.analysis.step_time import SlowRank, slow_rank
from tuiwatch.model.ending import CRASHES
from tuiwatch.model.frame import Cluster, Frame, Host, Node, Process
from tuiwatch.model.gpu import Driver
from tuiwatch.model.job import Group, Job

JobKey = tuple[str, ...]

_BUSY_CPU_PERCENT, _PINNED_GPU_PERCENT = 10, 95
_WHOLE_TEARDOWN_S = 90
# Gloo, NCCL, the rendezvous store and PyTorch's launchers use these words when another process has gone.
# A ConnectionResetError is the rank's own, as from a data set that it streams.
_LOST_PEER = re.compile(
    r"^(RuntimeError|Dist\w*Error): .*((closed|reset) by (remote )?peer|remote process exited|ncclRemoteError"
    r"|gloo/transport|Socket (unexpectedly )?closed)"
    r"|^(DistNetworkError|ChildFailedError|ProcessExitedException)"
)
_WAITED_IN_VAIN = re.compile(r"^(RuntimeError: .*gloo|Dist\w*Error: ).*([Tt]imed? ?out)")


def is_rank(process: Process) -> bool:
    return process.group is not None and not process.is_unrelated_task


def job_key(host: str, process: Process) -> JobKey:
    """Return what one job's processes have in common: their process group, or else their launch under the hook.

    A task of srun that has joined no process group is a job of its own, as each run of a sweep is.
    """
    job = process.job
    if process.group and is_rank(process):
        return _group_key(host, process.group)
    if job and job.launch and (job.is_helper or not job.is_unrelated_task):
        return "launch", job.launch
    return "process", host, str(process.pid), str(job.started if job else process.started)


def _group_key(host: str, group: Group) -> JobKey:
    return "group", str(group.size), group.key, host if group.one_host else ""


class Trouble(IntEnum):
    """A `Trouble` says how a process ended, as far as that tells whether it brought its job's others down."""

    OOM_KILLED = auto()
    FATAL_OOM = auto()
    OOM_BEFORE_END = auto()
    OWN_ERROR = auto()
    KILLED = auto()
    HUNG = auto()
    TERMINATED = auto()
    LOST_PEER = auto()
    WAITED = auto()
    """The rank was in a collective that never ended."""
    NONE = auto()


# The rank that ended first is to blame, but a launcher ends the others once one fails, and they lose their peer or
# wait for it. So each kind of trouble counts as this much later, unless it is a lack of memory, which always leads.
_LATER_S = {
    Trouble.OWN_ERROR: 0,
    Trouble.KILLED: 2,
    Trouble.HUNG: 1800,
    Trouble.TERMINATED: 3600,
    Trouble.LOST_PEER: 3600,
    Trouble.WAITED: 3700,
}
_UNDATED_KILL_S = 600


def trouble(job: Job | None) -> Trouble:
    if job is None or (ending := job.ending) is None:
        return Trouble.NONE
    if ending.oom_killed:
        return Trouble.OOM_KILLED
    if (ooms := oom_events(job)) and (result := outcome(job, ooms[-1])) != "caught":
        return Trouble.FATAL_OOM if result == "fatal" else Trouble.OOM_BEFORE_END
    if stall := job.last_stall:
        return Trouble.WAITED if stall.collective else Trouble.HUNG
    if ending.error and _WAITED_IN_VAIN.search(ending.error):
        return Trouble.WAITED
    if ending.error and _LOST_PEER.search(ending.error):
        return Trouble.LOST_PEER
    if ending.may_be_sigkill:
        return Trouble.KILLED
    if ending.state == "ended":
        return Trouble.NONE
    is_from_outside = ending.handled_signal or (ending.signal and ending.signal not in CRASHES)
    return Trouble.TERMINATED if is_from_outside else Trouble.OWN_ERROR


def blame_order(job: Job | None, used_bytes: int | None = None) -> tuple[float, ...]:
    """Return a sort key that puts the rank to blame first, or in a healthy job the one that uses most memory."""
    found, ending = trouble(job), job.ending if job else None
    ended_at = ending.time + _LATER_S.get(found, 0) if ending and found != Trouble.NONE else 0
    if job and found == Trouble.KILLED and not job.step_is_exact:
        ended_at += _UNDATED_KILL_S
    kind = Trouble.OWN_ERROR if found in _LATER_S else found
    return kind, ended_at, -(used_bytes or 0), -(job.peak_allocated_bytes or 0) if job else 0


class RankProcess(NamedTuple):
    rank: int
    node: Node
    process: Process

    @property
    def memory_bytes(self) -> int | None:
        """Return the driver's figure, or where that is hidden, what PyTorch has reserved."""
        job = self.process.job
        if self.process.used_bytes is not None or job is None or job.ending or not job.devices:
            return self.process.used_bytes
        return sum(device.reserved_bytes for device in job.devices)

    @property
    def is_live(self) -> bool:
        return self.node.error is None and not self.process.has_ended

    @property
    def is_working(self) -> bool:
        """Tell whether the rank works. The hook cannot say if it takes no steps, or while a long call keeps the GIL."""
        process, frame = self.process, self.node.frame
        if not (process.job and frame and self.is_live) or process.is_unrelated_task:
            return False
        if not process.hook_error and (process.job.stall or not process.job.is_starting):
            return process.job.stall is None or process.job.stall.is_doubtful
        if any((each.recent_peak_bytes or 0) > each.allocated_bytes for each in process.devices):
            return True
        loads = (gpu.utilization_percent or 0 for gpu in frame.gpus if gpu.index in process.gpu_indices)
        return (process.cpu_percent or 0) > _BUSY_CPU_PERCENT and max(loads, default=0) < _PINNED_GPU_PERCENT


class DistributedJob(NamedTuple):
    key: JobKey
    world_size: int
    members: tuple[RankProcess, ...]
    """The members are sorted by rank. Those on hosts that are not watched are absent."""

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(member.node.target for member in self.members))

    @property
    def memory_bytes(self) -> tuple[int | None, int | None]:
        return extremes(member.memory_bytes for member in self.members)

    @property
    def worst(self) -> RankProcess:
        """Return the rank to blame, or if nothing has gone wrong, the one that holds most memory."""
        return min(self.members, key=lambda member: blame_order(member.process.job, member.memory_bytes))

    @property
    def step(self) -> int | None:
        return extremes(member.process.job.step for member in self.members if member.process.job)[1]

    @property
    def samples_per_s(self) -> float | None:
        jobs = (member.process.job for member in self.members if member.is_live)
        rates = [job.pace.samples_per_s for job in jobs if job and job.pace and job.pace.samples_per_s]
        return sum(rates) if rates else None

    @property
    def waiting(self) -> set[int]:
        """Return the ranks that have stopped only for one that works. A rank that has gone on ahead holds up none."""
        steps = {each.rank: job.step or 0 for each in self.members if (job := each.process.job)}
        # Before the first steps, a slow download keeps no CPU busy. Only the hook sees it.
        is_starting = all(job.is_starting for each in self.members if (job := each.process.job))
        heard = (each for each in self.members if is_starting and each.is_live and not each.process.hook_error)
        starting = {each.rank for each in heard if each.process.job and not each.process.job.stall}
        least = min(
            (steps[each.rank] for each in self.members if each.is_working or each.rank in starting), default=None
        )
        stopped = (each.rank for each in self.members if each.process.job and each.process.job.stall)
        return set() if least is None else {rank for rank in stopped if least <= steps[rank] + 1}

    @property
    def lacks_rank_0(self) -> bool:
        """Tell whether rank 0 is out of sight. It saves and evaluates, so the others may only be waiting for it."""
        first = self.members[0]
        is_spread = not (first.process.group and first.process.group.one_host)
        return is_spread and (first.rank != 0 or first.node.error is not None)

    @property
    def unseen_ranks(self) -> int:
        return self.world_size - sum(each.node.error is None and bool(each.process.job) for each in self.members)

    @property
    def slow_rank(self) -> SlowRank | None:
        heard = (each for each in self.members if each.node.error is None and not each.process.hook_error)
        return slow_rank((each.rank, each.process.job) for each in heard if each.process.job)


def extremes(values: Iterable[int | None]) -> tuple[int | None, int | None]:
    known = [value for value in values if value is not None]
    return min(known, default=None), max(known, default=None)


def alone(frame: Frame) -> Cluster:
    return (Node(frame.host.name, frame),)


def distributed_jobs(nodes: Iterable[Node]) -> list[DistributedJob]:
    """Gather the processes that each launcher has numbered. That includes srun's tasks, even if they are unrelated."""
    found: dict[tuple[JobKey, int], dict[int, RankProcess]] = {}
    for node in nodes:
        for process in node.frame.processes if node.frame else ():
            if (group := process.group) is None or process.rank is None:
                continue
            ranks = found.setdefault((_group_key(node.target, group), group.size), {})
            member, other = RankProcess(process.rank, node, process), ranks.get(process.rank)
            # A rank's children inherit its variables, and a restarted rank is listed beside its ended process.
            if other is None or _claim_to_rank(member) > _claim_to_rank(other):
                ranks[process.rank] = member
    return [
        DistributedJob(key, size, _without_earlier_run([ranks[rank] for rank in sorted(ranks)]))
        for (key, size), ranks in found.items()
    ]


def just_before_the_end(processes: Iterable[tuple[str, Process]]) -> Cluster:
    """Return one job's processes, each given with its host, as they were before their launcher ended them all."""
    jobs = [(host, process, process.job) for host, process in processes if process.job]
    end, by_host = max((job.time for *_, job in jobs), default=0.0), dict[str, list[Process]]()
    for host, process, job in jobs:
        if (job.ending and job.time > end - _WHOLE_TEARDOWN_S and job.state != "ended") or job.last_stall:
            job = replace(job, stall=job.last_stall, ending=None)
        by_host.setdefault(host, []).append(replace(process, job=job, cpu_percent=None))
    return tuple(Node(host, Frame(end, Host(host), Driver(), processes=tuple(own))) for host, own in by_host.items())


def waiting_processes(jobs: Iterable[DistributedJob]) -> set[tuple[str, int | None]]:
    """Return the target and the PID of each rank that waits for one that works."""
    pairs = ((job.members, job.waiting) for job in jobs)
    return {(each.node.target, each.process.pid) for members, ranks in pairs for each in members if each.rank in ranks}


def _without_earlier_run(members: list[RankProcess]) -> tuple[RankProcess, ...]:
    """Leave out the ranks of an earlier run with the same address, which ended before this one began."""
    begun: dict[str, float] = {}
    for member in members:
        if not member.process.has_ended and (started := member.process.started) is not None:
            begun[member.node.target] = min(started, begun.get(member.node.target, started))

    def is_old(member: RankProcess) -> bool:
        ending = member.process.job.ending if member.process.job else None
        return ending is not None and ending.time < begun.get(member.node.target, ending.time)

    return tuple(member for member in members if not is_old(member))


def _claim_to_rank(member: RankProcess) -> tuple[bool, bool, bool, int]:
    process = member.process
    return member.node.error is None, not process.has_ended, process.job is not None, member.memory_bytes or 0
