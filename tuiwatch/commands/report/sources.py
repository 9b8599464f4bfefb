"""This module reads the recording, last state or log that `report` or `compare` is given."""

import argparse
import math
import os
import socket
import time
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from tuiwatch.cli.console import say
from tuiwatch.cli.period import chosen_part
from tuiwatch.commands.report.nccl import Collective, collectives_document, read_log
from tuiwatch.commands.report.output import report_document
from tuiwatch.commands.report.summary import Rank, Summary, summarise
from tuiwatch.errors import UserError
from tuiwatch.model.ending import Ending
from tuiwatch.model.job import Job
from tuiwatch.recording.last_states import is_last_state, oom_killer_has_struck
from tuiwatch.recording.reader import open_recordings
from tuiwatch.recording.writer import SUFFIX
from tuiwatch.render.documents import Document
from tuiwatch.render.text import clean
from tuiwatch.system import procfs
from tuiwatch.wire.codec import WireError
from tuiwatch.wire.jobs import read_last_state

# The kernel gives its boot time in whole seconds.
_CLOCK_SLACK_S = 2
_REBOOT_S = 900


class Source(NamedTuple):
    content: Summary | list[Collective]
    skipped: list[str]

    @property
    def document(self) -> Document:
        own = report_document(self.content) if isinstance(self.content, Summary) else collectives_document(self.content)
        return own | {"skipped": self.skipped}


def is_recording(path: str) -> bool:
    return os.path.isdir(path) or path.endswith(SUFFIX)


def read_source(path: str, part: argparse.Namespace | None = None) -> Source:
    """Read a recording, a last state or an nccl-tests log. Whatever is skipped is also told on stderr."""
    if not path:
        raise UserError("the name of a recording or a log is empty.")
    if is_recording(path):
        recordings, skipped = open_recordings(path)
        chosen = chosen_part(recordings, part) if part else recordings
        summary = replace(summarise(chosen), chosen_gpus=frozenset(part.gpu) if part else None)
        jobs = sorted((each.start, each.end) for each in chosen if each.header.command)
        if jobs and jobs[-1][0] > max((end for _, end in jobs[:-1]), default=math.inf):
            say(f"tuiwatch: {path} holds several runs, which count as one. Give each its own directory.")
        source = Source(summary, skipped + [text for recording in recordings for text in recording.skipped])
    else:
        try:
            if is_last_state(path):
                return Source(Summary((rank_on_disk(read_last_state(path)),)), [])
            tables, skipped = read_log(path)
        except WireError as error:
            raise UserError(f"cannot read the last state {path}: {error}.") from None
        except ValueError as error:
            raise UserError(f"{path}: {clean(str(error))}.") from None
        except OSError as error:
            hint = " It takes a recording, not a PID: make one with tuiwatch run --record DIR." * path.isdecimal()
            raise UserError(f"cannot read {path}: {error.strerror}.{hint}") from None
        if not tables:
            raise UserError(f"{path} holds no row of an nccl-tests table. For a recording, give its directory.")
        source = Source(tables, [f"{path}: {text}" for text in skipped])
    for text in source.skipped:
        say(f"tuiwatch: {text}.")
    return source


def rank_on_disk(job: Job) -> Rank:
    here = job.host == socket.gethostname()
    if job.stall and job.stall.is_cpu_busy:  # Without the GPU's load, that cannot be told from work.
        job = replace(job, stall=job.stall.doubted(job.time))
    if job.ending or (here and _alive(job)):
        return Rank(job, job.state)
    if job.hook_fault or not here or not job.is_killed_if_gone:
        return Rank(job, "unknown")
    booted = procfs.boot_time() or 0
    evidence = "since-start" if job.started >= booted and oom_killer_has_struck(job) else None
    ending = Ending(job.time, killed=True, oom_evidence=evidence, before_reboot=0 < booted - job.time < _REBOOT_S)
    return Rank(replace(job, ending=ending), "killed")


def _alive(job: Job) -> bool:
    """Tell whether the job still runs. A process that began after the job last saved has only inherited its PID."""
    if job.start_ticks is not None:
        return (job.pid, job.start_ticks) in _living(int(time.monotonic()))
    stat, booted = procfs.stat(job.pid), procfs.boot_time()
    if stat is None or stat.dead:
        return False
    return booted is None or booted + stat.start_ticks / procfs.TICKS_PER_S <= job.time + _CLOCK_SLACK_S


@lru_cache(maxsize=1)
def _living(_second: int) -> set[tuple[int, int]]:
    """Return each process's start, with the PID that it knows itself by. In a container, that is not the one here."""
    living = set()
    for pid, stat in procfs.every_stat().items():
        pids = procfs.read(f"{pid}/status", 1 << 14).partition(b"\nNSpid:")[2].partition(b"\n")[0].split()
        living |= set() if stat.dead else {(int(pids[-1]) if pids else pid, stat.start_ticks)}
    return living
