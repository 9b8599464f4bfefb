"""This module sorts hooked processes into the jobs that a user would say they had started.

`Job.launch` alone cannot, since it is shared by all the scripts of a shell script and all the tasks of a sweep.
"""

from collections.abc import Iterable

from tuiwatch.model.job import SPAWNED, Job

# A process that has left no ending may have saved its state this long before it stopped.
_SILENCE_S = 120


def by_job(processes: Iterable[Job]) -> list[list[Job]]:
    """Return each job's processes, with its ranks and its children together. Both are in order of starting."""
    jobs: list[list[Job]] = []
    recent: list[list[Job]] = []
    for process in sorted(processes, key=lambda each: each.started):
        recent = [job for job in recent if any(each.time + _SILENCE_S >= process.started for each in job)]
        own = [job for job in recent if _is_next_rank(process, job)]
        own = own or [job for job in recent if _is_child(process, job)]
        # A forked child has its parent's command, which tells apart the tasks of a sweep.
        own = [job for job in own if job[0].command == process.command] or own
        if own:
            own[-1].append(process)
        else:
            jobs.append([process])
            recent.append(jobs[-1])
    return jobs


def is_rank(process: Job) -> bool:
    return process.rank is not None and not process.is_unrelated_task


def is_spawned(process: Job) -> bool:
    return SPAWNED in process.command


def _is_next_rank(process: Job, job: list[Job]) -> bool:
    """Tell whether this is one of the job's ranks. If the job has that rank already, this one begins another run."""
    peer = next(filter(is_rank, job), None)
    if peer is None or not is_rank(process) or process.group != peer.group:
        return False
    # Each host has its own launcher.
    spans_hosts = process.group is not None and not process.group.one_host
    return (spans_hosts or process.launch == peer.launch) and all(each.rank != process.rank for each in job)


def _is_child(process: Job, job: list[Job]) -> bool:
    """Tell whether the job may have started this process, as a helper or through `multiprocessing`."""
    is_idle = not (process.step or process.devices or process.state == "failed" or process.is_unrelated_task)
    for other in job:
        if other.host != process.host or (other.ending and other.ending.time < process.started):
            continue
        is_copy = other.command == process.command
        is_named = (process.launch or "").startswith(f"{other.host}-{other.pid}-")
        if not (is_named or (other.launch == process.launch and (process.launch or (is_copy and process.is_helper)))):
            continue
        # A process that trains is seldom the parent of another that does.
        is_worker = is_spawned(process) and (is_spawned(other) or not other.step)
        if is_rank(process):
            return is_worker and not any(map(is_rank, job))
        if process.is_helper or is_worker or (is_idle and (is_copy or is_spawned(process))):
            return True
    return False
