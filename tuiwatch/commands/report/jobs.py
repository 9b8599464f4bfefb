"""List your hooked jobs: those that run, and then the last to end.

For one job's report, give its row or its PID to tuiwatch report."""

import argparse
import os
import re
import time
from collections.abc import Sequence

from tuiwatch.cli.console import say
from tuiwatch.cli.options import add_output, parse_count
from tuiwatch.cli.output import emit, json_text, needs_ascii
from tuiwatch.commands.report.ending import state_label
from tuiwatch.commands.report.job_list import JobList, ListedJob, list_jobs
from tuiwatch.model.job import SPAWNED
from tuiwatch.render.documents import SCHEMA, Document
from tuiwatch.render.table import Column, Layout
from tuiwatch.render.text import BLANK, clean, plain_text, wrap
from tuiwatch.units import clock, duration, short_size

NO_JOBS = "You have no hooked jobs yet. Start one with: tuiwatch run COMMAND"

_USUAL_LIMIT = 20
_DAY_S = 86400
_LONGEST_COMMAND = 300
_STYLES = {"running": "green", "failed": "red", "killed": "red", "unknown": "dim"}

EXAMPLES = """\
  tuiwatch jobs          the latest 20
  tuiwatch jobs --all    all that are kept
  tuiwatch report 2      the report on the second row"""

Numbered = tuple[int, ListedJob]


def configure(parser: argparse.ArgumentParser) -> None:
    amounts = parser.add_mutually_exclusive_group()
    purpose = "list this many jobs (default: %(default)s)"
    amounts.add_argument("-n", "--limit", metavar="N", type=parse_count, default=_USUAL_LIMIT, help=purpose)
    amounts.add_argument("-a", "--all", action="store_true", help="list every job")
    add_output(parser)


def run(arguments: argparse.Namespace) -> int:
    found = list_jobs(None if arguments.all else arguments.limit)
    for reason in found.skipped:
        say(f"tuiwatch: {reason}")
    if arguments.json:
        jobs = [_document(number, job) for number, job in enumerate(found.jobs, 1)]
        text = json_text({"schema": SCHEMA, "jobs": jobs, "has_more": found.has_more, "skipped": found.skipped})
    else:
        text = _text(found, arguments.width, needs_ascii(arguments))
    emit(text, arguments.output)
    return 0


def _text(found: JobList, width: int, ascii_only: bool) -> str:
    if not found.jobs:
        return plain_text(wrap(NO_JOBS, width), width)
    hint = "For a job's report, run: tuiwatch report ROW" + ". For older jobs, add --all." * found.has_more
    return plain_text([*jobs_layout(found.jobs, width).rows(), BLANK, *wrap(hint, width)], width, ascii_only)


def _document(number: int, job: ListedJob) -> Document:
    return {
        "row": number,
        "pid": job.main.pid,
        "pids": [rank.job.pid for rank in job.summary.ranks],
        "host": job.main.host,
        "command": list(job.main.command),
        "ranks": job.rank_count,
        "started": job.started,
        "last_seen": job.last_seen,
        "state": job.state,
        "outcome": _outcome(job),
        "step": job.step,
        "peak_allocated_bytes": job.peak_allocated_bytes,
    }


def jobs_layout(jobs: Sequence[ListedJob], width: int) -> Layout[Numbered]:
    now, has_other_hosts = time.time(), any(job.main.host != os.uname().nodename for job in jobs)
    host: Column[Numbered] = Column("Host", lambda each: clean(each[1].main.host), left=True, most=20, spare=3)
    columns: list[Column[Numbered]] = [
        Column("Row", lambda each: str(each[0])),
        Column("When", lambda each: "now" if each[1].is_running else _when(each[1].last_seen, now), left=True),
        Column("Took", lambda each: duration(each[1].last_seen - each[1].started), spare=1),
        *([host] if has_other_hosts else []),
        Column("PID", lambda each: str(each[1].main.pid), spare=2),
        Column("Outcome", lambda each: (_outcome(each[1]), _STYLES.get(each[1].state, "")), left=True, least=18),
        Column("Steps", lambda each: "-" if each[1].step is None else str(each[1].step)),
        Column("Peak", lambda each: short_size(each[1].peak_allocated_bytes)),
        Column("Command", lambda each: _command(each[1]), left=True, least=18),
    ]
    return Layout(columns, list(enumerate(jobs, 1)), width)


def _when(then: float, now: float) -> str:
    if clock(then, "%F") == clock(now, "%F"):
        return clock(then, "%H:%M")
    return clock(then, "%a %H:%M" if 0 < now - then < 6 * _DAY_S else "%b %d")


def _outcome(job: ListedJob) -> str:
    if job.state == "running":
        return "stalled" if any(each.kind == "stalled" for each in job.summary.findings) else "running"
    worst = job.summary.worst
    return state_label(job.summary, worst)[:40] if worst.state == job.state else job.state


def _command(job: ListedJob) -> str:
    """Return the command from the script's name on, since Python and the folders would fill the column."""
    words = [word for word in job.main.command[:_LONGEST_COMMAND] if word != SPAWNED]
    if len(words) > 1 and os.path.basename(words[0]).startswith("python"):
        words = words[2:] if len(words) > 2 and re.fullmatch("-[um]", words[1]) else words[1:]
    text = clean(" ".join([*map(os.path.basename, words[:1]), *words[1:]])[:_LONGEST_COMMAND])
    return f"{job.rank_count}× {text}" if job.rank_count > 1 else text
