"""This module tells how a job ended and where it was then, or where each of its ranks hung."""

import re
import shlex

from tuiwatch.allocation_lines import is_plumbing, is_users_file
from tuiwatch.analysis.findings.hangs import stage_words
from tuiwatch.analysis.jobs import Trouble, trouble
from tuiwatch.analysis.oom.shortage import oom_events
from tuiwatch.commands.report.summary import Rank, Summary
from tuiwatch.model.holders import ProcessStacks, ThreadStack
from tuiwatch.model.job import SPAWNED, Job
from tuiwatch.render.panes.holders import with_code
from tuiwatch.render.panes.stacks import RankStacks, stacks_page
from tuiwatch.render.text import BLANK, Row, clean, row, rule, wrap
from tuiwatch.render.words import ending_words, known
from tuiwatch.simulator.cards import card_option
from tuiwatch.units import date, duration, size

_MOST_FRAMES, _LONGEST_COMMAND = 16, 4000
_PLACEHOLDER = re.compile(r"(?<!\$)\{[A-Za-z_][\w-]*\}")


def ending_rows(summary: Summary, worst: Rank, width: int) -> list[Row]:
    blame = _blame(summary)
    return [*wrap(_how_it_ended(worst, summary.start is not None), width), *(wrap(blame, width) if blame else [])]


def state_label(summary: Summary, rank: Rank) -> str:
    """Return how a rank has ended in a few words, such as `KeyError`, `exit 3` or `hung, SIGTERM`."""
    job = rank.job
    if (ending := job.ending) is None:
        return rank.state
    how = clean(ending.signal or "") or (f"exit {ending.status}" if ending.status else ending.state)
    if ending.error_type and ending.error_type != "SystemExit" and not ending.signal:
        how = clean(ending.error_type)
    how = "no RAM" if ending.oom_killed else "time limit" if job.met_time_limit else how
    return f"hung, {how}" if job.last_stall and summary.hangs else how


def last_step(rank: Rank) -> str:
    """Return the last known step. A job that left no ending may have gone on after it."""
    job = rank.job
    is_cut_off = rank.state in ("killed", "unknown") or (job.ending and job.ending.dismissed)
    return f"at least {job.step}" if is_cut_off and not job.step_is_exact and job.step is not None else known(job.step)


def last_place(summary: Summary, width: int) -> list[Row]:
    """Show the step, the stage, the memory and the traceback with which a job came to a bad end."""
    job = summary.worst.job
    ending = job.ending
    if not ending or (ending.state == "ended" and not ending.traceback):
        return []
    held = ", ".join(f"{size(each.allocated_bytes)} allocated on {clean(each.device)}" for each in job.devices[:8])
    text = f"It was {'last seen ' * (not job.step_is_exact)}at step {known(job.step)}, {stage_words(job)}"
    rows = [BLANK, rule("Where it ended", width), *wrap(f"{text}, with {held}." if held else f"{text}.", width)]
    frames = [each for each in ending.traceback[:-1] if not is_plumbing(each.file)] + [*ending.traceback[-1:]]
    if summary.hangs and job.stall and job.stall.threads:
        return rows
    hidden = len(frames) - _MOST_FRAMES
    for number, frame in enumerate(frames):
        if hidden <= 0 or not 0 <= number - _MOST_FRAMES // 2 < hidden:
            rows += with_code(row("  "), frame, "bold" if is_users_file(frame.file) else "", width)
        elif number == _MOST_FRAMES // 2:
            rows.append(row((f"  … and {hidden} more, which the JSON lists", "dim")))
    return rows


def hung_stacks(summary: Summary, width: int) -> list[Row]:
    members = []
    for job in (rank.job for rank in summary.last_ranks if summary.hangs):
        if (stall := job.stall) and stall.threads:
            main, *others = stall.threads
            worker = [ThreadStack(stall.worker.title, stall.worker.frames)] if stall.worker else []
            members.append(RankStacks(job.rank, ProcessStacks(job.pid, (main, *worker, *others))))
    return (
        [BLANK, row("Where it hung, with the innermost line first:"), *stacks_page(members, width)] if members else []
    )


def command_to_try(job: Job) -> str:
    """Return the line that sizes a job which ran out of memory, or nothing if it was no script."""
    event = next(reversed(oom_events(job)), None)
    words = [_PLACEHOLDER.sub(r"{\g<0>}", word) for word in job.command]
    words = [word for word in words[1:] if word not in (SPAWNED, "-u")]
    if not (event and event.oom and words and words[0] != "-c") or "ipykernel_launcher" in words:
        return ""
    options = ["--cards", card_option(event.oom.allocator.card, event.oom.allocator.total_bytes or 0)]
    batch = event.oom.circumstances and event.oom.circumstances.batch_size
    given = re.compile(rf"(?i)(^[\w.-]*(batch|bs)[\w-]*[= ]){batch}$")
    places = [
        place for place, word in enumerate(words) if given.match(f"{words[place - 1]} {word}") or given.match(word)
    ]
    if len(places) == 1:
        words[places[0]], options = (
            words[places[0]].removesuffix(str(batch)) + "{batch}",
            [*options, "--largest", "batch"],
        )
    is_launched = job.group and SPAWNED not in job.command
    program = ["torchrun", f"--nproc-per-node={job.group.size}"] if job.group and is_launched else ["python"]
    line = shlex.join(["tuiwatch", "fit", "--simulate", *options, "--", *program, *words])
    return f"Next, with no GPU: {line}\n" if line.isprintable() and len(line) < _LONGEST_COMMAND else ""


def _blame(summary: Summary) -> str | None:
    """Say how far the rank that is shown in full explains what became of the others."""
    shown = summary.worst
    worst, others = trouble(shown.job), [trouble(rank.job) for rank in summary.ranks if rank is not shown]
    if summary.hangs and worst >= Trouble.HUNG:
        return None
    if worst in (Trouble.LOST_PEER, Trouble.WAITED) and summary.worst_rank is not None:
        what = "It waited in vain for" if worst == Trouble.WAITED else "Its error says that it lost"
        left = [rank.job for rank in summary.ranks if rank.state == "ended" and rank.job.time <= shown.job.time + 1]
        early = "".join(f" Rank {job.rank} had ended at step {job.step}, with no error." for job in left[:1])
        return f"{what} another rank, so look for the cause there.{early}"
    if worst == Trouble.OWN_ERROR and worst in others:
        return f"It was the first of {others.count(worst) + 1} ranks to fail on their own."
    if worst == Trouble.KILLED and worst in others:
        return f"{others.count(worst) + 1} ranks ended abruptly, and which went first is not known."
    if worst == Trouble.TERMINATED and (worst in others or Trouble.WAITED in others):
        return "No rank failed before it." if worst in others else None
    if summary.failed and min(others, default=Trouble.NONE) != Trouble.NONE:
        return "That is the likeliest cause: when one rank dies, the others fail or are killed."
    return None


def _how_it_ended(rank: Rank, recorded: bool) -> str:
    job = rank.job
    age = duration((job.ending.time if job.ending else job.time) - (rank.started or job.started))
    age += " under the hook" if rank.hooked and rank.started is None else ""
    if job.ending:
        bound = "at least " * (not (recorded or job.step_is_exact) and (job.ending.killed or job.ending.dismissed))
        return f"After {bound}{age}, PID {job.pid} {ending_words(job)}"
    if job.hook_fault:
        return f"After {age}, the hook of PID {job.pid} turned itself off ({job.hook_fault}); the rest is unknown."
    if rank.state == "running":
        return (
            f"After {age}, PID {job.pid} {'was still running at the last sample' if recorded else 'is still running'}."
        )
    if recorded:
        return f"After {age}, PID {job.pid} no longer appeared in the recording."
    if not job.is_killed_if_gone:
        return f"After at least {age}, helper PID {job.pid} fell silent. Its parent may have terminated it."
    return (
        f"Whether PID {job.pid} still runs is unknown: it is on another host. It has been silent since "
        f"{date(job.time)}, after {age}. A running job is heard from every few minutes."
    )
