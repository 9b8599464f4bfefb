"""These screens list the user's running and past jobs, and show the report on one of them."""

import os
import time
from functools import lru_cache

from tuiwatch.commands.monitor.bars import State
from tuiwatch.commands.monitor.keymap import JOB_KEYS, JOBS
from tuiwatch.commands.monitor.screens.page import PageScreen, bindings
from tuiwatch.commands.monitor.state import BackgroundReader
from tuiwatch.commands.report.job_list import JobList, ListedJob, list_jobs
from tuiwatch.commands.report.jobs import NO_JOBS, Numbered, jobs_layout
from tuiwatch.commands.report.output import report_text
from tuiwatch.errors import UserError
from tuiwatch.model.frame import Process
from tuiwatch.render.layout import Page, Pane, list_width, place_words, still
from tuiwatch.render.table import Layout, cursor_row
from tuiwatch.render.text import BLANK, Row, clean, exactly, plain_text, row, rule, wrap
from tuiwatch.render.words import command_line
from tuiwatch.units import date, plural

_FIRST_JOBS = 50
_LEAST_PAUSE_S, _PAUSE_TO_READING = 2.0, 30
_NARROWEST_REPORT, _REPORT_WIDTH = 40, 120
_DETAILS_HEIGHT = 4


class JobsScreen(PageScreen):
    KEYS = JOB_KEYS
    BINDINGS = bindings(KEYS)
    HELP_FIRST = JOBS
    OTHER_PANES = ("details",)

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._reader = BackgroundReader[JobList]()
        self._limit, self._due_at, self._cursor = _FIRST_JOBS, 0.0, 0
        self._found = JobList([], [], has_more=False)
        self._layout: tuple[int, Layout[Numbered]] | None = None

    def _read(self) -> JobList | str:
        """Read the list, on the reader's thread. The longer that takes, the later it is read again."""
        began = time.monotonic()
        try:
            return list_jobs(self._limit)
        except UserError as error:
            return str(error)
        finally:
            self._due_at = time.monotonic() + max(_LEAST_PAUSE_S, _PAUSE_TO_READING * (time.monotonic() - began))

    def _take_reading(self) -> None:
        """Show the latest reading, with the cursor on the same job. At the end of the list, ask for older jobs."""
        found, old = self._reader.reading, self._found.jobs[self._cursor : self._cursor + 1]
        if isinstance(found, JobList) and found is not self._found:
            places = (place for place, job in enumerate(found.jobs) if old and job.started == old[0].started)
            self._found, self._cursor, self._layout = found, next(places, 0), None
        wants_older = self._found.has_more and self._cursor == len(self._found.jobs) - 1
        if wants_older:
            self._limit = 2 * len(self._found.jobs)
        is_due = time.monotonic() > self._due_at and not self.state.paused
        self._reader.notify = self.app.wake
        self._reader.want("jobs", self._read, afresh=is_due or (wants_older and found is self._found))

    def page(self, width: int, height: int) -> Page:
        self._take_reading()  # The footer's keys depend on it too.
        return super().page(width, height)

    def body(self, width: int, height: int) -> Page:
        found = self._found
        title = "Your jobs" if self.app.cluster.only else f"Your jobs, as kept on {clean(os.uname().nodename)}"
        notes = [f"{plural(len(found.skipped), 'file')} could not be read. See: tuiwatch jobs"] if found.skipped else []
        notes = [reading] if isinstance(reading := self._reader.reading, str) else notes
        warnings = [spans for note in notes for spans in wrap(note, width, "yellow", (" ", ""))]
        if not found.jobs:
            words = "Reading…" if reading is None else NO_JOBS if reading is found else ""
            return {"body": still([rule(title, width), *wrap(words, width, lead=(" ", "")), *warnings], height)}
        details = [*exactly(_details(found.jobs[self._cursor], width), _DETAILS_HEIGHT), *warnings]
        details = details if height >= 3 * len(details) else []
        listing = self._list(title, width, min(height - len(details), len(found.jobs) + 3))
        return {"body": listing, "details": still(details, height - listing.height)}

    def _list(self, title: str, width: int, height: int) -> Pane:
        jobs, cursor, room = self._found.jobs, self._cursor, max(1, height - 2)
        width = list_width(width, len(jobs), room)
        if self._layout is None or self._layout[0] != width:
            self._layout = width, jobs_layout(jobs, width - 1)
        layout, more = self._layout[1], "+" * self._found.has_more

        def draw(top: int) -> list[Row]:
            place = place_words(top, room, len(jobs))
            shown = range(top, min(top + room, len(jobs)))
            lines = (cursor_row(layout.row((at + 1, jobs[at]), at), at == cursor, width) for at in shown)
            heading = rule(title, width, row((place + more, "dim")) if place else BLANK)
            return [heading, row(" ", *layout.heading()), *lines]

        def click(_: int, line: int) -> str | None:
            return f"select({line})" if 0 <= line < len(jobs) else None

        return Pane(height, draw, len(jobs), 2, range(cursor, cursor + 1), click)

    def facts(self) -> set[str]:
        return super().facts() | ({"listed job"} if self._found.jobs else set())

    def snapshot(self) -> str:
        rows = jobs_layout(self._found.jobs, _REPORT_WIDTH).rows()
        return plain_text(rows, _REPORT_WIDTH, self.app.preferences.ascii_only)

    def action_select(self, place: int) -> None:
        self._cursor = max(0, min(place, len(self._found.jobs) - 1))

    def action_move(self, by: int) -> None:
        self.action_select(self._cursor + by)

    async def action_report(self) -> None:
        await self.app.push_screen(ReportScreen(self.state, self._found.jobs[self._cursor]))


def _details(job: ListedJob, width: int) -> list[Row]:
    """Return what the columns cut or leave out, for the job under the cursor."""
    title = f"PID {job.main.pid} on {clean(job.main.host)}"
    command = command_line(Process(job.main.pid, command=job.main.command))
    return [rule(title, width, row((f"started {date(job.started)}", "dim"))), *wrap(command, width, lead=(" $ ", ""))]


class ReportScreen(PageScreen):
    KEYS = JOB_KEYS
    BINDINGS = bindings(KEYS)
    HELP_FIRST = JOBS

    def __init__(self, state: State, job: ListedJob) -> None:
        super().__init__(state)
        self._summary, self._is_full = job.summary, False
        self._text = lru_cache(maxsize=4)(self._written)

    def _written(self, width: int, full: bool) -> str:
        return report_text(self._summary, width, self.app.preferences.ascii_only, full=full)

    def rows(self, width: int, height: int) -> list[Row]:
        width = max(_NARROWEST_REPORT, min(width, _REPORT_WIDTH))
        title, *lines = self._text(width, self._is_full).splitlines()
        styled = (row((line, "bold" if line.startswith(("─ ", "- ")) else "")) for line in lines)
        return [rule("Report", width, row((title, "dim"))), *styled]

    def facts(self) -> set[str]:
        is_short = not self._is_full and self._text(_REPORT_WIDTH, False) != self._text(_REPORT_WIDTH, True)
        return super().facts() | ({"short report"} if is_short else set())

    def snapshot(self) -> str:
        return self._text(_REPORT_WIDTH, self._is_full)

    def action_full_report(self) -> None:
        self._is_full = True
