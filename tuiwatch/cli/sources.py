"""Reads what `report`, `compare` and `replay` are pointed at."""

import math
import os
from typing import NamedTuple

from tuiwatch.analysis.digest import Digester
from tuiwatch.analysis.runs import summarise
from tuiwatch.analysis.summary import Summary
from tuiwatch.cli.errors import UserError
from tuiwatch.cli.progress import Progress
from tuiwatch.model.collectives import Collective
from tuiwatch.recording.nccl import read_log
from tuiwatch.recording.reader import Recording, RecordingError, open_recordings
from tuiwatch.recording.writer import SUFFIX
from tuiwatch.render.collectives import collectives_document
from tuiwatch.render.document import Document, report_document


class Source(NamedTuple):
    content: Summary | list[Collective]
    skipped: list[str]

    @property
    def document(self) -> Document:
        own = report_document(self.content) if isinstance(self.content, Summary) else collectives_document(self.content)
        return own | {"skipped": self.skipped}


def recordings_in(path: str) -> tuple[list[Recording], list[str]]:
    try:
        return open_recordings(path, Digester)
    except RecordingError as error:
        raise UserError(f"{error}.") from None


def read_source(path: str) -> Source:
    """A recording or an nccl-tests log. Whatever is skipped is also told on stderr."""
    if not path:
        raise UserError("the name of a recording or a log is empty.")
    if os.path.isdir(path) or path.endswith(SUFFIX):
        recordings, skipped = recordings_in(path)
        summary = summarise(recordings)
        jobs = sorted((each.start, each.end) for each in recordings if each.header.command)
        if jobs and jobs[-1][0] > max((end for _, end in jobs[:-1]), default=math.inf):
            Progress().say(f"tuiwatch: {path} holds several runs, which count as one. Give each its own directory.")
        source = Source(summary, skipped + [text for recording in recordings for text in recording.skipped])
    else:
        try:
            tables, skipped = read_log(path)
        except OSError as error:
            raise UserError(f"cannot read {path}: {error.strerror}.") from None
        if not tables:
            raise UserError(f"{path} holds no row of an nccl-tests table. For a recording, give its directory.")
        source = Source(tables, [f"{path}: {text}" for text in skipped])
    for text in source.skipped:
        Progress().say(f"tuiwatch: {text}.")
    return source
