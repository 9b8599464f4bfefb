"""These findings are about a job that has stopped making progress, and about who in it waits for whom."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tuiwatch.analysis.findings.finding import Finding, Severity, hooked, rank_finding
from tuiwatch.analysis.jobs import (
    DistributedJob,
    RankProcess,
    alone,
    blame_order,
    distributed_jobs,
    just_before_the_end,
    waiting_processes,
)
from tuiwatch.analysis.oom.shortage import where
from tuiwatch.model.ending import Stall
from tuiwatch.model.frame import Frame, Process
from tuiwatch.model.holders import SourceLine
from tuiwatch.model.job import Job
from tuiwatch.units import duration, plural

_ORDER_OF_A_STEP = {"forward": 1, "backward": 2, "optimizer": 3}
# Another host may take minutes to start Python and import torch.
_LATE_RANK_S = 300


class _StalledRank(NamedTuple):
    member: RankProcess
    job: Job
    stall: Stall


def stalled(frame: Frame, jobs: Sequence[DistributedJob] | None = None) -> Iterator[Finding]:
    """Find jobs whose steps have stopped, where neither the job nor a rank that it waits for shows any work."""
    stopped = [(process, job, job.stall) for process, job in hooked(frame) if job.stall and not job.ending]
    jobs = jobs or (distributed_jobs(alone(frame)) if stopped else [])
    waiting, host = waiting_processes(jobs), frame.host.name
    job_of = {each.process.pid: job for job in jobs for each in job.members if each.node.target == host}
    for process, job, stall in stopped:
        ranks = None if process.is_unrelated_task else job_of.get(process.pid)
        if (host, process.pid) in waiting or (stall.may_be_idle and not (ranks and _is_awaited(ranks))):
            continue
        severity: Severity = "warning"
        if stall.is_doubtful:
            advice = "It still uses the CPU or moves data.", "Check whether that is work, or a loop that waits."
        elif ranks and ranks.unseen_ranks and not job.step and (stall.collective or stall.may_be_idle):
            if job.time - stall.since < _LATE_RANK_S:
                continue
            advice = f"Check on the {plural(ranks.unseen_ranks, 'rank')} that cannot be seen from here.", ""
        elif ranks and ranks.lacks_rank_0:
            advice = "Check whether rank 0 is still at work, on its host.", ""
        else:
            advice, severity = _advice(stall), "serious"
        gpus, message = tuple(process.gpu_indices), _stall_words(job, stall, with_code=True)
        found = Finding("stalled", process.pid, gpus, message, *advice, severity)
        yield found._replace(message_without_code=_stall_words(job, stall, with_code=False))


def hangs_at_the_end(processes: Iterable[tuple[str, Process]]) -> list[Finding]:
    """Return the findings of one job's hang as they stood before it ended, with those of the rank to blame first."""
    nodes = just_before_the_end(processes)
    jobs = distributed_jobs(nodes)
    found = [each._replace(host=node.target) for node in nodes if node.frame for each in stalled(node.frame, jobs)]
    behind = [each for job in jobs for each in ranks_behind(job)] if found else []
    culprits = {(each.host, each.pid) for each in behind}
    return behind + sorted(found, key=lambda each: (each.host, each.pid) not in culprits)


def _is_awaited(job: DistributedJob) -> bool:
    return any((own := each.process.job) and own.stall and own.stall.collective for each in job.members)


def _stall_words(job: Job, stall: Stall, *, with_code: bool) -> str:
    def at(place: SourceLine) -> str:
        return where(place) + (f" `{place.code}`" if place.code and with_code else "")

    text = f"No step for {duration(job.time - stall.since)}"
    text += "" if job.step is None else f" since step {job.step}" if job.step else ", before the first"
    text += f" (a step usually takes {duration(job.pace.step_s)})" if job.pace and job.pace.step_s else ""
    if place := stall.place or stall.innermost:
        text += f"; the main thread is at {at(place)}"
    if worker := stall.worker:
        own = worker.place or next(iter(worker.frames), None)
        text += f", and waits for {worker.title}, which " + (f"is at {at(own)}" if own else "does not answer")
    elif collective := stall.collective:
        text += f", and waits in {collective.name}"
        text += (
            f", begun at {where(collective.place)}"
            if collective.place not in (None, place) and collective.place
            else ""
        )
    elif stall.innermost and stall.innermost != place:
        text += f", inside {stall.innermost.function or 'a call'} ({where(stall.innermost)})"
    return f"{text}."


def _advice(stall: Stall) -> tuple[str, str]:
    if stall.worker:
        return "Check what the worker waits for at that line.", "With timeout= in the DataLoader, it fails instead."
    if stall.collective:
        return "Look for a rank that is in another collective, or in none.", "If there is none, check the network."
    return "Check what it waits for at that line.", ""


def ranks_behind(ranks: DistributedJob) -> Iterator[Finding]:
    """Find the ranks that hold up the rest. A rank that waits for one that works does not count as stalled."""
    # Nothing is known now of the ranks on a host that does not answer.
    members = [each for each in ranks.members if each.node.error is None and not each.process.is_unrelated_task]
    living = [
        (each, job) for each in members if (job := each.process.job) and not job.ending and not each.process.hook_error
    ]
    if not living:
        return
    suspects = set() if ranks.lacks_rank_0 else {each.rank for each in members} - ranks.waiting
    stalls = (_StalledRank(each, job, job.stall) for each, job in living if job.stall and each.rank in suspects)
    stopped = [each for each in stalls if not each.stall.is_doubtful]
    stopped = [] if all(each.stall.may_be_idle for each in stopped) else stopped
    if gone := list(_gone(members, len(living), bool(stopped))):
        yield from gone
    elif len(stopped) >= max(2, len(living)) and not (ranks.unseen_ranks and not ranks.step):
        late = _laggards(stopped)
        others = [each for each in stopped if not any(each is own for own in late)]
        yield from (_held_up_by(each, others) for each in late)


def _gone(members: Sequence[RankProcess], living: int, is_stalled: bool) -> Iterator[Finding]:
    others = _others(living, is_stalled)
    for member in sorted(members, key=lambda each: blame_order(each.process.job)):
        job = member.process.job
        at = "" if job is None else f" at step {job.step}, {stage_words(job)}"
        if job and job.ending and (job.state != "ended" or is_stalled):
            how = "was killed" if job.ending.killed else job.state
            advice = "Read its last state with tuiwatch report on that host, then restart the job."
            yield rank_finding(member, "rank-behind", "serious", f"{how}{at}, while {others}", advice)
        elif member.process.hook_error and member.is_live and (is_stalled or member.process.cpu_percent == 0):
            advice = "See whether it is stopped or stuck in the kernel: ps -o stat,wchan."
            yield rank_finding(member, "rank-behind", "serious", f"no longer answers{at}, while {others}", advice)


def _held_up_by(late: _StalledRank, others: Sequence[_StalledRank]) -> Finding:
    member, job, stall = late
    awaited = Counter(_collective_words(each.stall) for each in others if each.stall.collective).most_common(1)
    message = f"has stopped at step {job.step}, {stage_words(job)}"
    advice = "Look for work that only this rank does there, such as loading data."
    if stall.collective:
        message += f", in {_collective_words(stall)}"
        advice = "Every rank must call the same collectives in the same order: look for a condition around these lines."
    else:
        message += f", at {where(stall.place)}" if stall.place else ""
        message += ", in no collective" if awaited else ""
    if (worker := stall.worker) and worker.place:
        message += f", as its {worker.title} is at {where(worker.place)}"
    message += f", while {_others(awaited[0][1])} in {awaited[0][0]}" if awaited else f", while {_others(len(others))}"
    return rank_finding(member, "rank-behind", "serious", message, advice)


def _collective_words(stall: Stall) -> str:
    collective = stall.collective
    assert collective
    number = "" if collective.number is None else f" #{collective.number}"
    return collective.name + number + (f" at {where(collective.place)}" if collective.place else "")


def _laggards(stopped: Sequence[_StalledRank]) -> list[_StalledRank]:
    """Return the ranks outside a collective, or else the least advanced, or else the few that wait somewhere else."""
    outside = [each for each in stopped if not _is_in_collective(each.stall)]
    if 0 < len(outside) < len(stopped):
        return outside
    waits = [_collective_words(each.stall) if each.stall.collective else each.stall.place for each in stopped]
    counts = Counter(waits)
    few = [each for each, wait in zip(stopped, waits, strict=True) if 2 * counts[wait] < len(stopped)]
    if not outside and 0 < len(few) < len(stopped):
        return few
    if len(counts) == 1 and not outside:
        return []
    rarities = [(each.stall.collective and each.stall.collective.calls) or 0 for each in stopped]
    positions = [(*_position(each.job), rarity) for each, rarity in zip(stopped, rarities, strict=True)]
    if len(set(positions)) > 1:
        return [each for each, position in zip(stopped, positions, strict=True) if position == min(positions)]
    # Nothing tells which of two collectives is the stray one, so the finding names both.
    return few if outside else [each for each, wait in zip(stopped, waits, strict=True) if wait == waits[0]]


def _is_in_collective(stall: Stall) -> bool:
    return bool(stall.collective or (stall.innermost and "torch/distributed/" in stall.innermost.file))


def _position(job: Job) -> tuple[int, ...]:
    """Return how far a rank has come. Its count of backward passes tells the two ends of a step apart."""
    backwards = max((each.count for each in job.stages if each.name == "backward"), default=0)
    return job.step or 0, backwards, _ORDER_OF_A_STEP.get(job.stage or "", 0)


def stage_words(job: Job) -> str:
    return f"in {job.stage}" if job.stage else "between stages"


def _others(count: int, waiting: bool = True) -> str:
    if count == 1:
        return "1 other waits" if waiting else "1 other is still running"
    return f"{count} others {'wait' if waiting else 'are still running'}"
