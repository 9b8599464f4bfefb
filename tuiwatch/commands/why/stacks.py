"""Show where each thread of a Python process is, to see why it is stuck.

For a rank, all the ranks on this host are shown, and those in the same place
are grouped. A job with no hook needs py-spy."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

from tuiwatch.analysis.jobs import alone, distributed_jobs
from tuiwatch.cli.console import say
from tuiwatch.cli.options import add_output, parse_count
from tuiwatch.cli.output import emit, json_text, needs_ascii
from tuiwatch.commands.why.asking import only_hooked_pid, stacks_of_job
from tuiwatch.errors import FAILED, UserError
from tuiwatch.model.frame import Frame
from tuiwatch.model.holders import ProcessStacks, SourceLine, ThreadStack
from tuiwatch.render.panes.stacks import RankStacks, stacks_page
from tuiwatch.render.text import plain_text
from tuiwatch.system import procfs
from tuiwatch.system.files import write_all
from tuiwatch.wire.jobs import Reply, reply_line

_PATIENCE_S = 10

EXAMPLES = """\
  tuiwatch stacks         the only hooked job, with all its ranks
  tuiwatch stacks 4242    any Python process"""


def stacks_of(pids: Sequence[int]) -> tuple[ProcessStacks, ...]:
    """Read stacks from the hook, or else by py-spy, all at once, so that ranks are seen at nearly one moment."""
    with ThreadPoolExecutor(32) as pool:
        return tuple(pool.map(_stacks, pids))


def _stacks(pid: int) -> ProcessStacks:
    if (stat := procfs.stat(pid)) is None:
        return ProcessStacks(pid, error="there is no such process")
    threads, trouble = ((), "it is stopped") if stat.stopped else stacks_of_job(pid)
    if threads:
        return ProcessStacks(pid, threads)
    beside_us = os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])
    if not (program := shutil.which("py-spy", path=beside_us)):
        return ProcessStacks(pid, error=f"{trouble}, and py-spy is not installed: pip install py-spy")
    try:
        return ProcessStacks(pid, _by_py_spy(program, pid), by_py_spy=True, is_stopped=stat.stopped)
    except UserError as error:
        return ProcessStacks(pid, error=f"{trouble}, and py-spy {error}")


def _by_py_spy(program: str, pid: int) -> tuple[ThreadStack, ...]:
    # Without --nonblocking, it would stop the process.
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    try:
        result = subprocess.run(command, capture_output=True, timeout=_PATIENCE_S, stdin=subprocess.DEVNULL)
        if result.returncode:
            said = result.stderr.decode(errors="replace").strip().partition("\n")[0].removeprefix("Error: ")
            raise UserError(f"says: {said[:300].rstrip('.')}")
        threads = sorted(
            json.loads(result.stdout), key=lambda each: (each["thread_name"] != "MainThread", each["thread_id"] * -1)
        )
        return tuple(
            ThreadStack(
                each["thread_name"] or "",
                tuple(SourceLine(frame["filename"], frame["line"], frame["name"]) for frame in each["frames"]),
            )
            for each in threads
            if each["frames"] and "/tuiwatch/hook/" not in each["frames"][-1]["filename"]
        )
    except (OSError, ValueError, KeyError, TypeError, subprocess.TimeoutExpired) as error:
        raise UserError(f"gave no stacks ({type(error).__name__})") from None


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pids", metavar="PID", type=parse_count, nargs="*", help="by default, the only hooked job")
    parser.add_argument("--stream", action="store_true", help=argparse.SUPPRESS)
    add_output(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.stream:
        write_all(1, reply_line(Reply(stacks=stacks_of(arguments.pids))))
        return 0
    from tuiwatch.collect.collector import Collector

    pids = arguments.pids or [only_hooked_pid("the PID of a Python process")]
    with Collector(counters=False) as collector:
        frame = collector.first_sample(say)
    ranks = _with_other_ranks(pids, frame)
    members = [RankStacks(ranks[each.pid][0], each, ranks[each.pid][1]) for each in stacks_of(list(ranks))]
    if all(each.stacks.error for each in members):
        raise UserError(f"no stacks for PID {members[0].stacks.pid}: {members[0].stacks.error}.", FAILED)
    if arguments.json:
        text = json_text({"schema": 1, "processes": [{"rank": each.rank, **asdict(each.stacks)} for each in members]})
    else:
        text = plain_text(stacks_page(members, arguments.width), arguments.width, needs_ascii(arguments))
    emit(text, arguments.output)
    frame.driver.require_answer()
    return 0


def _with_other_ranks(pids: list[int], frame: Frame) -> dict[int, tuple[int | None, int]]:
    """Return the rank and the job's size of each of these PIDs, and of the other ranks of their jobs."""
    ranks: dict[int, tuple[int | None, int]] = dict.fromkeys(pids, (None, 0))
    for job in distributed_jobs(alone(frame)):
        own = {
            each.process.pid: (each.rank, job.world_size)
            for each in job.members
            if each.process.job or not each.process.foreign
        }
        ranks |= own if own.keys() & pids else {}
    return ranks
