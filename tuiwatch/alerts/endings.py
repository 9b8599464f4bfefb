"""This module makes one alert for each job's end, and for its OOMs. A fatal OOM is left for the alert about the end."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tuiwatch.alerts.alert import Alert, HostProcess, current_frames, gpus_of, job_name, listed_gpus
from tuiwatch.allocation_lines import is_plumbing, users_place
from tuiwatch.analysis.findings import Finding
from tuiwatch.analysis.findings.hangs import hangs_at_the_end, stage_words
from tuiwatch.analysis.findings.memory import oom
from tuiwatch.analysis.jobs import JobKey, blame_order, is_rank
from tuiwatch.analysis.oom.shortage import oom_events, outcome, where
from tuiwatch.model.ending import CRASHES, signal_name
from tuiwatch.model.frame import Cluster, Frame, Host, Process
from tuiwatch.model.gpu import Driver
from tuiwatch.render.words import ending_words

_TIME_TO_DIE_S = 3.0
# A search for the largest batch runs out of memory many times in a row.
_QUIET_S = 300.0
_MISSING_FOR_S = 1.5
_WAIT_FOR_OTHERS_S = 10.0
_MOST_STACKS, _MOST_FRAMES = 4, 12
_VERBS = {"ended": "has ended", "failed": "has failed", "killed": "was killed"}


@dataclass(slots=True)
class _Burst:
    first_at: float
    last_at: float
    members: dict[tuple[str, int], HostProcess]
    sent_until: float | None = None
    """This is the time of the latest OOM when the alert went out."""


class OomAlerts:
    def __init__(self, since: float | None = None, fatal_held_s: float = math.inf) -> None:
        """Watch for the OOMs that come after `since`, or else after each host's first frame.

        A fatal one is told by itself after `fatal_held_s`, for a command that outlives the process that it ended.
        """
        self._since, self._fatal_held_s = since, fatal_held_s
        self._began: dict[str, float] = {}
        self._latest: dict[str, dict[int, float]] = {}
        self._bursts: dict[JobKey, _Burst] = {}

    def alerts(self, nodes: Cluster, now: float, *, is_last: bool = False) -> Iterator[Alert]:
        for host, frame in current_frames(nodes):
            self._take(host, frame, now)
        for key, burst in list(self._bursts.items()):
            if burst.sent_until is None and (is_last or now - burst.first_at >= _TIME_TO_DIE_S):
                members = list(burst.members.values())
                is_held = now - burst.first_at < self._fatal_held_s and any(map(_last_oom, members))
                if not is_held and (found := _oom_finding(members[0])):
                    burst.sent_until = _latest_oom_time(members)
                    headline = f"{job_name(members)} ran out of GPU memory."
                    yield Alert(("oom",), members[0].host, headline, (), members, found.gpus, found)
            if now - burst.last_at > _QUIET_S:
                del self._bursts[key]

    def take_over(self, ending: Alert) -> bool:
        """Leave the job's OOM to the alert about its end, and return whether it has been told already."""
        keys = {each.job_key for each in ending.members if "oom" in ending.events} & self._bursts.keys()
        bursts = [self._bursts.pop(key) for key in keys]
        return any((burst.sent_until or -math.inf) >= _latest_oom_time(ending.members) for burst in bursts)

    def _take(self, host: str, frame: Frame, now: float) -> None:
        began, before = self._began.setdefault(host, self._since or frame.time), self._latest.get(host, {})
        latest = self._latest[host] = {each.pid: before[each.pid] for each in frame.processes if each.pid in before}
        for process in frame.processes:
            if not (process.job and (events := oom_events(process.job))):
                continue
            member, latest[process.pid] = HostProcess(host, process), events[-1].time
            if latest[process.pid] > before.get(process.pid, began):
                self._bursts.setdefault(member.job_key, _Burst(now, now, {})).last_at = now
            if burst := self._bursts.get(member.job_key):
                burst.members[host, process.pid] = member


def _latest_oom_time(members: Iterable[HostProcess]) -> float:
    jobs = (each.process.job for each in members if each.process.job)
    return max((event.time for job in jobs for event in oom_events(job)), default=0.0)


def _last_oom(member: HostProcess) -> Finding | None:
    """Return the finding about the OOM with which this process ended, if there was one."""
    job = member.process.job
    if job and (events := oom_events(job)) and outcome(job, events[-1]) != "caught":
        return _oom_finding(member)
    return None


def _oom_finding(member: HostProcess) -> Finding | None:
    return next(oom(Frame(0, Host(member.host), Driver(), processes=(member.process,))), None)


def state_of(member: HostProcess) -> str:
    job = member.process.job
    return job.ending.state if job and job.ending else "ended"


def seen_ending(members: Sequence[HostProcess]) -> Alert:
    """Return the alert for the end of a job that is not our child, so that only its hook can say how it ended."""
    members = sorted(members, key=lambda each: blame_order(each.process.job))
    event, details = next((each for each in map(state_of, members) if each != "ended"), "ended"), _details(members[0])
    if not ((job := members[0].process.job) and job.ending):
        details = ("How it ended is unknown. Start a job with tuiwatch run to learn that.",)
    return _alert(event, f"{job_name(members)} {_VERBS[event]}.", details, members, members[0], None)


def own_ending(child: HostProcess, hooked: Sequence[HostProcess], exit_status: int, *, oom_kill: bool) -> Alert:
    """Return the alert for the end of `run`'s child. With `oom_kill`, the count of OOM kills rose as it died."""
    event = "killed" if exit_status < 0 else "failed" if exit_status else "ended"
    how = f"by {signal_name(-exit_status)}" if exit_status < 0 else f"with exit status {exit_status}"
    culprit = min(hooked, key=lambda each: blame_order(each.process.job), default=child) if exit_status else child
    # A signal to the whole job kills every rank, and then none is to blame.
    has_failure = any(state_of(each) == "failed" for each in ([culprit, *hooked] if exit_status else [child]))
    job = culprit.process.job
    is_telling = (
        job
        and job.ending
        and (job.met_time_limit or job.ending.signal in CRASHES or (len(hooked) == 1 and job.ending.traceback))
    )
    details = _details(culprit) if has_failure or _oom_killed(culprit) or is_telling else ()
    if oom_kill and not _oom_killed(culprit):
        details += ("It was probably killed for lack of RAM: the count of the kernel's OOM kills rose as it died.",)
    members = [child, *(each for each in hooked if each.process.pid != child.process.pid)]
    headline = f"{job_name([child])} {_VERBS[event]} {how}."
    return _alert(event, headline, details, members, culprit, exit_status, oom_kill=oom_kill)


def _alert(
    event: str,
    headline: str,
    details: tuple[str, ...],
    members: Sequence[HostProcess],
    culprit: HostProcess,
    exit_status: int | None,
    *,
    oom_kill: bool = False,
) -> Alert:
    oom = next(filter(None, map(_last_oom, [culprit, *members])), None)
    events, oom_killer = (event, "oom") if oom else (event,), oom_kill or _oom_killed(culprit)
    found, hangs = oom, [] if oom else hangs_at_the_end(members)
    if stalled := next((each for each in hangs if each.kind == "stalled"), None):
        found = stalled._replace(message=stalled.message_without_code or stalled.message)
        details += (*(each.message for each in hangs[:1] if each is not stalled), *_stacks(members))
    return Alert(events, members[0].host, headline, details, members, gpus_of(members), found, exit_status, oom_killer)


def _stacks(members: Sequence[HostProcess]) -> list[str]:
    """Return a line for each different stack of a job that hung. It has places only, and no code."""
    stacks: dict[str, list[Process]] = {}
    for _, process in members:
        if stall := process.job and process.job.last_stall:
            frames = (
                *(stall.worker.frames if stall.worker else ()),
                *(stall.threads[0].frames if stall.threads else ()),
            )
            shown = [each for each in frames if not is_plumbing(each.file)][:_MOST_FRAMES]
            stacks.setdefault(" > ".join(map(where, reversed(shown))), []).append(process)
    groups = sorted(stacks.items(), key=lambda group: len(group[1]))[:_MOST_STACKS]
    return [
        f"{_who(own[0])}{f' and {len(own) - 1} more' * (len(own) > 1)} hung at {text}" for text, own in groups if text
    ]


def _who(process: Process) -> str:
    return f"PID {process.pid}" if process.rank is None else f"Rank {process.rank}"


def _details(member: HostProcess) -> tuple[str, ...]:
    if not ((job := member.process.job) and job.ending):
        return ()
    place = users_place(job.ending.traceback[::-1])
    last = (
        [f"It was at {where(place)}, at step {job.step}, {stage_words(job)}."] if place and not job.last_stall else []
    )
    return (f"{_who(member.process)} {ending_words(job, with_text=False)}", *last)


def _oom_killed(member: HostProcess) -> bool | None:
    job = member.process.job
    return job.ending.oom_killed if job and job.ending else None


@dataclass(slots=True)
class _Followed:
    member: HostProcess
    missing_since: float | None = None
    ended_at: float | None = None
    is_told: bool = False


class EndingAlerts:
    def __init__(self) -> None:
        self._began: dict[str, float] = {}
        self._hosts: dict[str, dict[int, _Followed]] = {}

    def alerts(self, nodes: Cluster, now: float, *, is_last: bool = False) -> Iterator[Alert]:
        for host, frame in current_frames(nodes):
            self._take(host, frame, now)
        followed = [each for on_host in self._hosts.values() for each in on_host.values()]
        parents = {own.launch for each in followed if (own := each.member.process.job) and not own.is_helper}
        jobs: dict[JobKey, list[_Followed]] = {}
        for each in (each for each in followed if not each.is_told):
            jobs.setdefault(each.member.job_key, []).append(each)
        for job in jobs.values():
            for each in _ended_helpers(job, parents):
                each.is_told = True
            if ended := _ready_to_tell([each for each in job if not each.is_told], now, is_last=is_last):
                # A job that has lost a rank is over, however long the others hang on.
                for each in job if is_rank(job[0].member.process) else ended:
                    each.is_told = True
                yield seen_ending([each.member for each in ended])

    def _take(self, host: str, frame: Frame, now: float) -> None:
        began, followed = self._began.setdefault(host, frame.time), self._hosts.setdefault(host, {})
        present = {each.pid: each for each in frame.processes if each.job or any(use.computes for use in each.gpus)}
        for pid, process in present.items():
            known, ending = followed.get(pid), process.job and process.job.ending
            if known is None or _is_another(known.member.process, process):
                known = followed[pid] = _Followed(
                    HostProcess(host, process), is_told=bool(ending and ending.time <= began)
                )
            known.missing_since = None
            if ending:
                known.member, known.ended_at = HostProcess(host, process), known.ended_at or now
            elif not known.member.process.has_ended:
                known.member, known.ended_at = HostProcess(host, process), None
        listed = listed_gpus(frame)
        for pid in followed.keys() - present.keys():
            known = followed[pid]
            if not listed.issuperset(use.index for use in known.member.process.gpus):
                known.missing_since = None
                continue
            known.missing_since = known.missing_since or frame.time
            if frame.time - known.missing_since >= _MISSING_FOR_S:
                known.ended_at = known.ended_at or now
                if known.is_told:
                    del followed[pid]


def _is_another(old: Process, new: Process) -> bool:
    """Tell whether the PID has been used again. A process's start moves a little when the clock is set."""
    if old.job and new.job:
        return old.job.started != new.job.started
    return old.started is not None and new.started is not None and abs(old.started - new.started) > 2


def _ended_helpers(job: list[_Followed], parents: set[str | None]) -> list[_Followed]:
    """Return the ended processes that are no news: helpers come and go, and leaving a Pool kills its workers.

    A rank's helpers are not in its job. They are known by their launch, which is then in `parents`.
    """

    def started(each: _Followed) -> float:
        process = each.member.process
        return process.started or (process.job.started if process.job else 0)

    def is_in_trouble(each: _Followed) -> bool:
        job = each.member.process.job
        return bool(job and job.ending and (job.state == "failed" or job.ending.oom_killed))

    first, *later = sorted(job, key=started)
    if (own := first.member.process.job) and own.is_helper and own.launch and own.launch in parents:
        later = job
    ended = (each for each in later if each.ended_at is not None)
    return [each for each in ended if not (is_rank(each.member.process) or is_in_trouble(each))]


def _ready_to_tell(job: list[_Followed], now: float, *, is_last: bool) -> list[_Followed]:
    ended = [each for each in job if each.ended_at is not None]
    if len(ended) in (0, len(job)):
        return ended
    if is_rank(job[0].member.process) and all(state_of(each.member) == "ended" for each in ended):
        return []
    return ended if is_last or now - min(each.ended_at or now for each in ended) >= _WAIT_FOR_OTHERS_S else []
