"""This module sums up a run over its ranks. Of a recording it reads the digests, and only the few frames it needs."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from tuiwatch.analysis.findings import Finding, findings
from tuiwatch.analysis.findings.hangs import hangs_at_the_end
from tuiwatch.analysis.jobs import JobKey, Trouble, blame_order, extremes, job_key, trouble
from tuiwatch.analysis.step_time import SlowRank, data_share, slow_rank
from tuiwatch.model.frame import Frame, Host, OutsideCounters, Process
from tuiwatch.model.gpu import Driver
from tuiwatch.model.job import Allocator, Job, Timing
from tuiwatch.model.recording import Digest, Moment, ProcessDigest

if TYPE_CHECKING:
    from tuiwatch.recording.timeline import Timeline

State = Literal["running", "ended", "failed", "killed", "unknown"]

_MOST_FINDINGS_A_NODE = 100
_TICK_S = 0.01


@dataclass(frozen=True, slots=True)
class Rank:
    job: Job
    state: State
    peak_used_bytes: int | None = None
    """This is the driver's figure, which only a viewer sees."""
    hooked: bool = True
    """If this is false, `job` holds only what can be seen from outside the process."""
    started: float | None = None
    """This is when the process began, if that is known. The hook's own start comes after torch's import."""
    user: str | None = None
    gpus: tuple[int, ...] = ()
    job_key: JobKey = ()
    """This is empty where all the ranks are one job: that of a recorded command, or of one launch's last states."""

    @property
    def first_step_s(self) -> float | None:
        return self.job.pace.first_step_time - (self.started or self.job.started) if self.job.pace else None

    @property
    def peak_allocated_bytes(self) -> int | None:
        return self.job.peak_allocated_bytes

    @property
    def samples_per_s(self) -> float | None:
        return self.job.pace.samples_per_s if self.job.pace else None

    @property
    def data_wait_share(self) -> float | None:
        return data_share(self.job.timing) if self.job.timing else None

    @property
    def frame(self) -> Frame:
        """Return a frame of this rank alone, since PIDs repeat across hosts."""
        job = self.job
        process = Process(job.pid, command=job.command, started=job.started, job=job, rank=job.rank, group=job.group)
        process = process if self.hooked else replace(process, job=None, outside=OutsideCounters(job.devices))
        return Frame(job.time, Host(job.host), Driver(), processes=(process,))


@dataclass(frozen=True)
class Summary:
    ranks: tuple[Rank, ...]
    metrics: Mapping[str, float] = field(default_factory=dict)
    start: float | None = None
    """This and the fields below are known only from a recording."""
    end: float | None = None
    utilization_percent: float | None = None
    """This is the mean over each GPU's time with a process on it."""
    energy_j: float | None = None
    recorded_findings: tuple[Finding, ...] | None = None
    label: str | None = None
    exit_status: int | None = None
    chosen_gpus: frozenset[int] | None = None
    """This is set if options chose a part of the recording, and is empty if they chose only a period."""

    @property
    def jobs(self) -> "list[Summary]":
        """Return a summary for each job, with only what is known of that job alone."""
        by_key: dict[JobKey, list[Rank]] = {}
        for rank in self.ranks:
            by_key.setdefault(rank.job_key, []).append(rank)
        if len(by_key) == 1:
            return [self]
        return sorted(map(self._of, by_key.values()), key=lambda job: min(rank.job.started for rank in job.ranks))

    def _of(self, ranks: list[Rank]) -> "Summary":
        pids = {rank.job.pid for rank in ranks}
        own = tuple(each for each in self.recorded_findings or () if each.pid in pids)
        start, end = max(self.start or 0, min(rank.job.started for rank in ranks)), max(rank.job.time for rank in ranks)
        return Summary(
            tuple(ranks), start=min(start, end), end=end, recorded_findings=own, chosen_gpus=self.chosen_gpus
        )

    @property
    def last_ranks(self) -> list[Rank]:
        """Return the ranks without those of an earlier try, which had ended before the last began."""
        last_start = max((rank.job.started for rank in self.ranks), default=0.0)
        return [rank for rank in self.ranks if rank.job.time >= last_start - _TICK_S]

    @property
    def samples_per_s(self) -> float | None:
        """Return the sum over the ranks that ran together last, so that a rerun or a restart does not add to it."""
        rated = [rank for rank in self.ranks if rank.samples_per_s is not None]
        last_start = max((rank.job.started for rank in rated), default=0.0)
        return sum(rank.samples_per_s or 0 for rank in rated if rank.job.time >= last_start) or None

    @property
    def failed(self) -> bool:
        return bool(self.exit_status) or any(rank.state in ("failed", "killed") for rank in self.ranks)

    @property
    def step_s(self) -> float | None:
        """Return the step time of the slowest rank, for which the others wait."""
        paces = (rank.job.pace for rank in self.ranks)
        return max((pace.step_s for pace in paces if pace and pace.step_s), default=None)

    @property
    def slow_rank(self) -> SlowRank | None:
        if len({rank.job_key for rank in self.ranks}) > 1:
            return None
        return slow_rank((rank.job.rank, rank.job) for rank in self.last_ranks if rank.job.rank is not None)

    @property
    def timing(self) -> Timing | None:
        """Return the timing of the rank that the others wait for, or else of the one that waits longest for data."""
        slow, timed = self.slow_rank, [rank for rank in self.last_ranks if rank.job.timing]
        timed = [rank for rank in timed if slow is None or rank.job.rank == slow.rank]
        return max(timed, key=lambda rank: rank.data_wait_share or 0).job.timing if timed else None

    @property
    def data_wait_share(self) -> float | None:
        return data_share(timing) if (timing := self.timing) else None

    @property
    def first_step_s(self) -> float | None:
        return max((seconds for rank in self.ranks if (seconds := rank.first_step_s) is not None), default=None)

    @property
    def stage_peaks(self) -> dict[str, int]:
        """Return each stage's highest peak on any rank and device."""
        peaks: dict[str, int] = {}
        for stage in (stage for rank in self.ranks for stage in rank.job.stages):
            if stage.peak_allocated_bytes is not None:
                peaks[stage.name] = max(peaks.get(stage.name, 0), stage.peak_allocated_bytes)
        return peaks

    @property
    def ooms(self) -> int | None:
        counts = [device.ooms for rank in self.ranks for device in rank.job.devices]
        return sum(counts) if counts else None

    @property
    def worst(self) -> Rank:
        """Return the rank to blame. In a job that hung, that is the one for which the others waited."""
        worst, culprit = min(self.ranks, key=_blame_order), next(((each.host, each.pid) for each in self.hangs), None)
        may_wait = trouble(worst.job) >= Trouble.HUNG
        return next((rank for rank in self.ranks if may_wait and (rank.job.host, rank.job.pid) == culprit), worst)

    @cached_property
    def hangs(self) -> list[Finding]:
        """Return the findings of the hang that the job is in, or was in as it ended."""
        ranks = self.last_ranks if any(rank.job.stall for rank in self.ranks) and len(self.jobs) == 1 else []
        return hangs_at_the_end((rank.job.host, rank.frame.processes[0]) for rank in ranks)

    @property
    def state(self) -> State:
        """Return the job's state. It has failed if any rank has, even if the one to blame has exited cleanly."""
        states = (rank.state for rank in sorted(self.ranks, key=_blame_order))
        return next((each for each in states if each in ("failed", "killed")), self.worst.state)

    @property
    def worst_rank(self) -> int | None:
        return self.worst.job.rank if len(self.jobs) == 1 else None

    @property
    def findings(self) -> list[Finding]:
        """Return the findings, with the worst rank's first."""
        ranks = sorted(self.ranks, key=_blame_order)
        if self.recorded_findings is not None:
            told = {(each.kind, each.pid) for each in self.hangs}
            rest = (each for each in self.recorded_findings if (each.kind, each.pid) not in told)
            return self.hangs + sorted(rest, key=lambda each: bool(ranks) and each.pid != ranks[0].job.pid)
        # A last state shows only that the OOM killer struck in the cgroup, which the launcher's victims share.
        own = ((rank, each) for rank in ranks for each in findings(rank.frame))
        found = [each for rank, each in own if each.kind != "oom-killed" or rank is ranks[0]]
        if [trouble(rank.job) for rank in ranks[:2]] == [Trouble.KILLED] * 2:
            unsure = "One of the ranks may have been killed for lack of RAM."
            found = [each._replace(message=unsure) if each.kind == "oom-killed" else each for each in found]
        return self.hangs + [each for each in found if each.kind != "stalled"]


def without_helpers(ranks: Sequence[Rank]) -> tuple[Rank, ...]:
    """Leave out each helper, unless it went wrong or the job's work is done in its helpers."""
    mains = sorted((rank for rank in ranks if not rank.job.is_helper), key=lambda rank: -rank.job.started)
    has_main, trainers = {rank.job_key for rank in mains}, {rank.job_key: rank.job for rank in mains if rank.job.step}

    def stays(rank: Rank) -> bool:
        job, trainer = rank.job, trainers.get(rank.job_key)
        # A worker that ended before its parent had built a model never learned that it was a helper.
        served = (
            trainer and not job.step and job.rank is None and trainer.started < job.started and job.time < trainer.time
        )
        went_wrong = rank.state in ("failed", "killed") or any(device.ooms for device in job.devices)
        does_the_work = rank.job_key not in has_main or (not trainer and bool(job.step or job.devices))
        return not (job.is_helper or served) or went_wrong or does_the_work

    return tuple(filter(stays, ranks))


def _blame_order(rank: Rank) -> tuple[float, ...]:
    return blame_order(rank.job, rank.peak_used_bytes)


def summarise(nodes: Iterable["Timeline"]) -> Summary:
    ranks: list[Rank] = []
    found: list[Finding] = []
    metrics: list[Digest] = []
    spans: list[float] = []
    busy_s = occupied_s = 0.0
    energy_j, label = None, None
    exit_statuses: list[int] = []
    covered: dict[str, list[tuple[float, float]]] = {}
    for node in nodes:
        processes: dict[tuple[int, float | None], ProcessDigest] = {}
        moments: dict[tuple[str | None, int | None], Moment] = {}
        last, first_time = None, math.inf
        earlier = covered.setdefault(node.header.host, [])
        for last in node.digests():
            spans = [min([last.start, *spans]), max([last.end, *spans])]
            first_time = min(first_time, last.start)
            # Two recorders on one host see the same GPUs.
            is_counted = any(start < (last.start + last.end) / 2 < end for start, end in earlier)
            for gpu in () if is_counted else last.gpus:
                busy_s, occupied_s = busy_s + gpu.utilization_seconds, occupied_s + gpu.occupied_seconds
                energy_j = energy_j if gpu.energy_j is None else (energy_j or 0) + gpu.energy_j
            for process in last.processes:
                _merge(processes, process)
            moments |= {(each.finding, each.pid): each for each in last.moments if each.finding}
        own = list(_ranks(node, processes.values(), last.end if last else 0))
        ranks += own
        found += _findings(node, own, list(moments.values())[:_MOST_FINDINGS_A_NODE])
        if last:
            metrics.append(last)
            earlier.append((first_time, last.end))
            final = node.frame_at(last.end) if node.header.command else None
            exit_statuses += [final.exit_status] if final and final.exit_status is not None else []
        label = label or node.header.label
    ranks = _once_each(ranks)
    ranks.sort(key=lambda rank: (rank.job.rank is None, rank.job.rank, rank.job.host, rank.job.started, rank.job.pid))
    metrics.sort(key=lambda each: each.end)
    return Summary(
        without_helpers(ranks),
        {name: value for digest in metrics for name, value in digest.metrics.items()},
        start=min(spans, default=None),
        end=max(spans, default=None),
        utilization_percent=100 * busy_s / occupied_s if occupied_s > 0 else None,
        energy_j=energy_j,
        recorded_findings=tuple(dict.fromkeys(found)),
        exit_status=max(exit_statuses, key=abs, default=None),
        label=label,
    )


def _once_each(ranks: Iterable[Rank]) -> list[Rank]:
    """Merge a process that is in two files, as when a job and its node were both recorded."""
    found: dict[tuple[str, int, float], Rank] = {}
    for rank in sorted(ranks, key=lambda rank: rank.job.time):
        key = rank.job.host, rank.job.pid, rank.job.started
        other = found.get(key, rank)
        peak_bytes = extremes([rank.peak_used_bytes, other.peak_used_bytes])[1]
        found[key] = replace(rank, peak_used_bytes=peak_bytes, job_key=min(rank.job_key, other.job_key))
    return list(found.values())


def _merge(processes: dict[tuple[int, float | None], ProcessDigest], process: ProcessDigest) -> None:
    # A process's start may be unknown in its first or last frames.
    keys = (key for key in ((process.pid, process.started), (process.pid, None)) if key in processes)
    key = next(keys, None)
    if key is None and process.started is None:
        key = next((each for each in reversed(processes) if each[0] == process.pid), None)
    if key is not None:
        old = processes.pop(key)
        sizes = [each.most_used_bytes for each in (old, process) if each.most_used_bytes is not None]
        started, computes = process.started or old.started, process.computes or old.computes
        process = replace(process, started=started, most_used_bytes=max(sizes, default=None), computes=computes)
    processes[process.pid, process.started] = process


def _ranks(node: "Timeline", processes: Iterable[ProcessDigest], end: float) -> Iterator[Rank]:
    for seen in sorted(processes, key=lambda each: each.last_seen):
        frame = node.frame_at(seen.last_seen) if seen.computes else None
        process = frame.process(seen.pid) if frame else None
        if frame is None or process is None:
            continue
        # In the course of a recording, another user's job may come to have the same address.
        key = () if node.header.command else (*job_key(node.header.host, process), process.user or "")
        known: Any = {"user": process.user, "gpus": tuple(process.gpu_indices), "job_key": key}
        if job := process.job:
            # A launcher or a helper may load torch, and never use a GPU or take a step.
            if job.devices or job.step or seen.most_used_bytes is not None or job.stages:
                state = "unknown" if job.ending is None and seen.last_seen < end else job.state
                placed = replace(job, pid=process.pid, host=frame.host.name)
                # The allocator's own peak may date from before the period that was asked for.
                is_older = node.begins_late and job.started < node.start
                used_bytes = seen.most_used_bytes if is_older else _peak_used_bytes(job, seen)
                yield Rank(placed, state, used_bytes, started=seen.started, **known)
        else:
            started = seen.started or frame.time
            job = Job(
                process.pid, started, frame.time, rank=process.rank, host=frame.host.name, command=process.command
            )
            job = replace(job, devices=tuple(_with_highest_peaks(each, process, seen) for each in process.devices))
            yield Rank(job, "ended" if seen.last_seen < end else "running", seen.most_used_bytes, hooked=False, **known)


def _with_highest_peaks(device: Allocator, process: Process, seen: ProcessDigest) -> Allocator:
    """Return the device with the highest peaks that were seen, since a job with no hook may have reset its own."""
    highs = [each for each in seen.devices if each.device == device.device]
    marked = (each.bytes or 0 for each in process.events if (each.kind, each.device) == ("peak", device.device))
    peak = max([device.peak_allocated_bytes, *marked, *(each.most_allocated_bytes for each in highs)])
    reserved = max([device.peak_reserved_bytes, peak, *(each.most_reserved_bytes for each in highs)])
    return replace(device, peak_allocated_bytes=peak, peak_reserved_bytes=reserved)


def _peak_used_bytes(job: Job, seen: ProcessDigest) -> int | None:
    """Return the driver's peak, or the allocator's own if higher, which also covers the time between samples."""
    if not job.devices or any(device.outside_bytes is None for device in job.devices):
        return seen.most_used_bytes
    own_bytes = sum(device.peak_reserved_bytes + (device.outside_bytes or 0) for device in job.devices)
    return max(own_bytes, seen.most_used_bytes or 0)


def _findings(node: "Timeline", ranks: Sequence[Rank], moments: Sequence[Moment]) -> list[Finding]:
    """Return each finding as it stood at its job's end, or else when it last arose."""
    # Whether a rank is stalled depends on the others, so that is judged only in whole frames.
    last = (each for rank in ranks for each in findings(rank.frame) if each.kind != "stalled")
    found = {(each.kind, each.pid, each.gpus): each for each in last}
    told = {key[:2] for key in found}
    for moment in sorted(moments, key=lambda each: each.time):
        if (moment.finding, moment.pid) not in told and (frame := node.frame_at(moment.time)):
            arisen = (each for each in findings(frame) if (each.kind, each.pid) == (moment.finding, moment.pid))
            found |= {(each.kind, each.pid, each.gpus): each for each in arisen}
    return list(found.values())
