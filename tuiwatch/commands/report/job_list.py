"""This module lists the user's running and past jobs, from their last states and from the hooks that answer."""

import os
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from tuiwatch.analysis.launches import by_job, is_rank
from tuiwatch.collect.jobs.sockets import HookSockets
from tuiwatch.commands.report.sources import rank_on_disk
from tuiwatch.commands.report.summary import Rank, State, Summary, without_helpers
from tuiwatch.errors import FAILED, UserError
from tuiwatch.model.job import Job
from tuiwatch.recording.last_states import read_last_states
from tuiwatch.system import procfs
from tuiwatch.system.paths import last_state_directory

_FEWEST_FILES = 64
_HOOKS_ANSWER_S = 0.5

_Identity = tuple[str, int, float]


class ListedJob(NamedTuple):
    processes: tuple[Rank, ...]
    """These include the helpers, which `summary` leaves out."""
    summary: Summary

    @property
    def main(self) -> Job:
        """Return the process that stands for the job: the one that started the others, or else the lowest rank."""
        jobs = (rank.job for rank in self.summary.ranks)
        return min(jobs, key=lambda job: (job.is_helper, job.rank or 0, job.started))

    @property
    def started(self) -> float:
        return min(rank.job.started for rank in self.processes)

    @property
    def last_seen(self) -> float:
        return max(rank.job.time for rank in self.summary.ranks)

    @property
    def is_running(self) -> bool:
        return any(rank.state == "running" for rank in self.summary.ranks)

    @property
    def state(self) -> State:
        return "running" if self.is_running and not self.summary.failed else self.summary.state

    @property
    def rank_count(self) -> int:
        return sum(is_rank(rank.job) for rank in self.summary.ranks) or 1

    @property
    def step(self) -> int | None:
        return max((rank.job.step for rank in self.summary.ranks if rank.job.step is not None), default=None)

    @property
    def peak_allocated_bytes(self) -> int | None:
        peaks = (rank.peak_allocated_bytes for rank in self.summary.ranks)
        return max((peak for peak in peaks if peak is not None), default=None)

    def has_pid(self, pid: int) -> bool:
        return any(rank.job.pid == pid for rank in self.processes)


class JobList(NamedTuple):
    jobs: list[ListedJob]
    skipped: list[str]
    has_more: bool


def list_jobs(limit: int | None) -> JobList:
    """Return the first `limit` jobs, or all. Few files are read, yet a job's place is the same under any limit."""
    live, newest = _running(), limit and max(_FEWEST_FILES, 2 * limit)
    while True:
        saved, skipped = read_saved(newest)
        jobs = listed(saved, live)
        if not limit or not newest or len(saved) + len(skipped) < newest:
            return JobList(jobs[:limit], skipped, len(jobs[:limit]) < len(jobs))
        # Older files came only with their launches, so there may be unread ones between them.
        complete_from = min(sorted((job.time for job in saved), reverse=True)[:newest], default=0)
        if sum(job.is_running or job.last_seen >= complete_from for job in jobs) > limit:
            return JobList(jobs[:limit], skipped, True)
        newest = 4 * max(newest, len(saved))


def read_saved(newest: int | None, pid: int | None = None) -> tuple[list[Job], list[str]]:
    directory = last_state_directory()
    try:
        return read_last_states(directory, newest=newest, pid=pid)
    except OSError as error:
        raise UserError(f"cannot read {directory}: {error.strerror}.", FAILED) from error


def listed(saved: Iterable[Job], live: Iterable[Job] = ()) -> list[ListedJob]:
    """Return the running jobs, the last to start first, and then the others, the last to end first."""
    answered = {_identity(job): job for job in live}
    ranks = {_identity(job): _running_rank(job) for job in answered.values()}
    ranks |= {_identity(job): rank_on_disk(job) for job in saved if job.ending or _identity(job) not in answered}
    jobs = []
    for processes in by_job(rank.job for rank in ranks.values()):
        processes.sort(key=lambda job: (job.rank is None, job.rank or 0))
        own = tuple(ranks[_identity(job)] for job in processes)
        jobs.append(ListedJob(own, Summary(without_helpers(own))))
    return sorted(jobs, key=lambda job: (0, -job.started) if job.is_running else (1, -job.last_seen))


def _identity(job: Job) -> _Identity:
    return job.host, job.pid, job.started


def _running_rank(job: Job) -> Rank:
    """Return the rank of a job that has just answered. It runs, even if its container gives it another host name."""
    return Rank(replace(rank_on_disk(job).job, ending=None), "running")


def _running() -> list[Job]:
    """Return this user's running jobs as they are now, since a last state can be two minutes old."""
    with closing(HookSockets()) as hooks:
        hooks.connect()
        found = hooks.read(time.monotonic() + _HOOKS_ANSWER_S)
    own = (each.job for pid, each in found.items() if not each.foreign and procfs.owner(pid) == os.getuid())
    return [job for job in own if job and not job.ending and not job.trial]
