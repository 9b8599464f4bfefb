"""These findings are about one rank of a distributed job that is out of line with the others."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from tuiwatch.analysis.findings.finding import Finding, rank_finding
from tuiwatch.analysis.findings.hangs import ranks_behind
from tuiwatch.analysis.jobs import DistributedJob, RankProcess, alone, distributed_jobs
from tuiwatch.model.frame import Frame
from tuiwatch.units import MIB, size

RANK_KINDS = ("rank-behind", "rank-imbalance")

_MUCH_MORE, _ALIKE = 1.25, 0.05
_LEAST_EXCESS_BYTES = 512 * MIB
_SETTLED_S = 60
_MOST_A_JOB = 4
_PIPELINE = re.compile(
    r"(?i)(?:pipe[\w-]{0,24}(?:size|degree|stages|parallel)|num[_-]stages|\bpp(?:[_-](?:size|degree))?)[= ](?!1\b)\d"
)


def on_one_host(frame: Frame) -> Iterator[Finding]:
    return rank_findings(distributed_jobs(alone(frame)))


def rank_findings(jobs: Iterable[DistributedJob]) -> Iterator[Finding]:
    for job in jobs:
        # Nothing is known now of the ranks on a host that does not answer.
        members = [each for each in job.members if each.node.error is None and not each.process.is_unrelated_task]
        yield from islice(ranks_behind(job), _MOST_A_JOB)
        alike: dict[object, list[RankProcess]] = {}
        by_hook = all(each.process.job for each in members)
        for member in (each for each in members if each.is_live and not each.process.hidden_gpus):
            alike.setdefault(_kind_of_work(member, by_hook=by_hook), []).append(member)
        yield from islice((finding for group in alike.values() for finding in _imbalance(group)), _MOST_A_JOB)


def _kind_of_work(member: RankProcess, *, by_hook: bool) -> object:
    """Return a key that ranks share if they should need the same memory. The stages of a pipeline should not."""
    job = member.process.job
    if job is None or not by_hook:
        return member.rank if _PIPELINE.search(" ".join(member.process.command)) else None
    model = max(job.models, key=lambda each: each.trainable_parameters, default=None)
    return job.passes_in_flight, model and (model.parameters >> 16, *((each.name, each.kind) for each in model.layers))


def _imbalance(members: Sequence[RankProcess]) -> Iterator[Finding]:
    """Find a rank that needs much more than the rest. Ranks load at their own pace, so all must have settled."""
    jobs = [member.process.job for member in members]
    if all(jobs):
        what = "peaks at"
        sizes = [sum(each.needed_bytes for each in job.devices) if job and job.step else 0 for job in jobs]
    else:
        what = "holds"
        sizes = [(member.process.used_bytes or 0) if _has_settled(member) else 0 for member in members]
    if len(sizes) < 2 or not all(sizes):
        return
    most, usual = max(sizes), sorted(sizes)[(len(sizes) - 1) // 2]
    # Without hooks, ranks that all differ are taken for the stages of a pipeline.
    is_a_slope = (
        not all(jobs) and len(sizes) > 2 and 2 * sum(abs(each / usual - 1) < _ALIKE for each in sizes) <= len(sizes)
    )
    if most >= _MUCH_MORE * usual and most - usual >= _LEAST_EXCESS_BYTES and not is_a_slope:
        message = f"{what} {size(most)}, {most / usual - 1:.0%} more than the median rank's {size(usual)}"
        advice = "It limits every rank's batch: look for work that only this rank does, or for longer batches."
        yield rank_finding(members[sizes.index(most)], "rank-imbalance", "warning", message, advice)


def _has_settled(member: RankProcess) -> bool:
    frame, started = member.node.frame, member.process.started
    return frame is not None and started is not None and frame.time - started > _SETTLED_S
