"""Sum up a hooked job, a recording or an nccl-tests log.

By default, tell how the latest job went, even after kill -9. For another, give
its row in tuiwatch jobs, or its PID."""

import argparse
import os
import re

from tuiwatch.analysis.launches import by_job, is_rank
from tuiwatch.cli.console import say
from tuiwatch.cli.options import add_output, parse_count
from tuiwatch.cli.output import emit, json_text, needs_ascii
from tuiwatch.cli.period import add_period, names_a_part
from tuiwatch.commands import usage
from tuiwatch.commands.report.job_list import list_jobs, listed, read_saved
from tuiwatch.commands.report.nccl import collectives_text
from tuiwatch.commands.report.output import report_text
from tuiwatch.commands.report.sources import Source, is_recording, rank_on_disk, read_source
from tuiwatch.commands.report.summary import Summary, without_helpers
from tuiwatch.errors import FAILED, UserError
from tuiwatch.model.job import Job
from tuiwatch.recording.last_states import latest_launch
from tuiwatch.system.paths import last_state_directory

_MOST_NAMED, _MOST_READ = 8, 200
_LARGEST_LIKELY_ROW = 999

EXAMPLES = f"""\
  tuiwatch report              why last night's job died
  tuiwatch report 2            the second row of tuiwatch jobs; a PID works too
  tuiwatch report runs/a       a recorded run's memory, throughput and findings
  tuiwatch report --full       after an OOM, all that is known, for a bug report
  tuiwatch report --json       each rank's peaks, for a script
{usage.EXAMPLE}
  tuiwatch report DIR --gpu 3 --since 'tue 22:00' --until 6:00
                               who had GPU 3 on Tuesday night"""


def job_report(path: str | None, pid: int | None) -> Source:
    """Return the job at `path`, which may be a row or a PID. Without one, return the latest job, or that of `pid`."""
    if path is None:
        return Source(_latest() if pid is None else _by_pid(pid, _saved(pid)), [])
    if re.fullmatch("[0-9]{1,9}", path) and not os.path.lexists(path):
        if pid is not None:
            raise UserError(f"there is no recording {path}. For a job, give either its row or --pid.")
        return Source(_by_number(int(path)), [])
    return _narrowed(read_source(path), pid, path)


def _narrowed(source: Source, pid: int | None, path: str) -> Source:
    if pid is None:
        return source
    jobs = source.content.jobs if isinstance(source.content, Summary) else []
    if found := [job for job in jobs if any(rank.job.pid == pid for rank in job.ranks)]:
        return Source(found[-1], source.skipped)
    raise UserError(f"{path} holds no job with PID {pid}. Without --pid, report lists what it holds.")


def _saved(pid: int | None) -> list[Job]:
    jobs, skipped = read_saved(_MOST_READ, pid)
    for reason in skipped:
        say(f"tuiwatch: {reason}")
    return jobs


def _no_jobs() -> UserError:
    directory = last_state_directory()
    return UserError(f"no job has left its state in {directory}. Start one with: tuiwatch run COMMAND", FAILED)


def _latest() -> Summary:
    if not (jobs := _saved(None)):
        raise _no_jobs()
    shown = latest_launch(jobs)
    # Each host of a distributed job has a launch of its own.
    own = {id(job) for job in shown}
    peers = (job for ranks in by_job(jobs) if own.intersection(map(id, ranks)) for job in ranks if is_rank(job))
    if elsewhere := [job for job in peers if id(job) not in own]:
        shown = sorted([*shown, *elsewhere], key=lambda job: (job.rank is None, job.rank or 0))
    began = min(job.started for job in shown)
    others = (job for job in jobs if job.time >= began and job not in shown)
    failed = [job for job in others if rank_on_disk(job).state in ("failed", "killed")]
    for job in failed[:_MOST_NAMED]:
        say(f"tuiwatch: another job went wrong meanwhile. See: tuiwatch report --pid {job.pid}")
    return Summary(without_helpers(tuple(map(rank_on_disk, shown))))


def _by_number(number: int) -> Summary:
    """Return the job that has this row or this PID. If there are both, a small number is the row."""
    saved = _saved(number)
    is_pid = any(job.pid == number for job in saved)
    rows = list_jobs(number).jobs if number and (number <= _LARGEST_LIKELY_ROW or not is_pid) else []
    if 0 < number <= len(rows):
        if is_pid and not rows[-1].has_pid(number):
            say(f"tuiwatch: this is row {number}. For the job with that PID, run: tuiwatch report --pid {number}")
        return rows[-1].summary
    if saved and not is_pid:
        raise UserError(f"no job has the row or the PID {number}, and no file has that name. See: tuiwatch jobs")
    return _by_pid(number, saved)


def _by_pid(pid: int, saved: list[Job]) -> Summary:
    if not saved:
        raise _no_jobs()
    if not (found := [job for job in listed(saved) if job.has_pid(pid)]):
        kept = ", ".join(str(job.pid) for job in sorted(saved, key=lambda job: -job.time)[:_MOST_NAMED])
        raise UserError(
            f"no job with PID {pid} has left its state in {last_state_directory()}. The latest are: {kept}."
        )
    if len(found) > 1:
        say(f"tuiwatch: {len(found)} jobs had PID {pid}, and this is the latest. For another, see: tuiwatch jobs")
    job = found[0]
    is_helper = all(rank.job.pid != pid for rank in job.summary.ranks)
    return Summary(job.processes) if is_helper else job.summary


def configure(parser: argparse.ArgumentParser) -> None:
    purpose = "a row or a PID from tuiwatch jobs, a recording, or nccl-tests output"
    parser.add_argument("source", metavar="JOB | DIR | LOG", nargs="?", help=purpose)
    parser.add_argument("--pid", type=parse_count, help="an earlier job instead of the latest, or one job of DIR")
    parser.add_argument("--full", action="store_true", help="after an OOM, add the variables, stages and layers")
    usage.add_options(parser)
    add_period(parser)
    add_output(parser, *usage.OUTPUT_FORMS)


def run(arguments: argparse.Namespace) -> int:
    if usage.is_asked_for(arguments):
        emit(usage.report(arguments), arguments.output)
        return 0
    if not names_a_part(arguments):
        source = job_report(arguments.source, arguments.pid)
    elif arguments.source and is_recording(arguments.source):
        source = _narrowed(read_source(arguments.source, arguments), arguments.pid, f"that part of {arguments.source}")
    else:
        raise UserError("--since, --until and --gpu need a recording's directory. Make one with: tuiwatch record DIR")
    ascii_only = needs_ascii(arguments)
    if arguments.json:
        text = json_text(source.document)
    elif isinstance(source.content, Summary):
        text = report_text(source.content, arguments.width, ascii_only, full=arguments.full)
    else:
        text = collectives_text(source.content, arguments.width, ascii_only)
    emit(text, arguments.output)
    return 0
