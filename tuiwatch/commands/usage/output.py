"""This module writes each user's GPU-hours as text, JSON and CSV."""

import csv
import io
from collections.abc import Callable
from typing import Any

from tuiwatch.commands.usage.totals import Gap, Usage, UserUsage, hours
from tuiwatch.render.table import Column, table
from tuiwatch.render.text import BLANK, Row, clean, plain_text, rule, wrap
from tuiwatch.render.words import as_text
from tuiwatch.units import MIB, UNKNOWN, clock, date, decimal, duration, named_gpus, plural, size

_MOST_GAPS = 20
_REASONS = {
    "not-recorded": "not recorded",
    "some-processes": "only some processes were recorded",
    "driver-silent": "no GPU answered",
    "gpu-silent": "GPU {gpu} did not answer",
}
_CSV_COLUMNS: dict[str, Callable[[UserUsage], str]] = {
    "user": lambda each: as_text(each.user or ""),
    "gpu_hours": lambda each: f"{hours(each.held_ticks):.6f}",
    "idle_percent": lambda each: decimal(each.idle_share and 100 * each.idle_share, 1, ""),
    "peak_used_mib": lambda each: decimal(each.peak_used_bytes and each.peak_used_bytes / MIB, 0, ""),
    "idle_gpu_hours": lambda each: f"{hours(each.idle_ticks):.6f}",
    "shared_gpu_hours": lambda each: f"{hours(each.shared_ticks):.6f}",
    "unclear_gpu_hours": lambda each: f"{hours(each.unclear_ticks):.6f}",
}


def usage_text(usage: Usage, width: int, ascii_only: bool) -> str:
    hosts = clean(usage.hosts[0]) if len(usage.hosts) == 1 else plural(len(usage.hosts), "host")
    title = f"Use of {named_gpus(usage.gpus)}" if usage.gpus else "GPU use"
    rows = [rule(f"{title} on {hosts}", width), *wrap(f"From {date(usage.since)} to {date(usage.until)}.", width)]
    if usage.label:
        rows += wrap(clean(usage.label), width)
    rows += [BLANK, *_users(usage.users, width), BLANK]
    if not usage.gaps:
        return plain_text([*rows, *wrap("All of this time was recorded.", width)], width, ascii_only)
    rows.append(rule("Missing from these figures", width))
    longest = sorted(usage.gaps, key=lambda gap: gap.start - gap.end)[:_MOST_GAPS]
    for gap in sorted(longest, key=lambda gap: (gap.host, gap.start)):
        rows += wrap(gap_words(gap), width)
    if more := len(usage.gaps) - len(longest):
        rows += wrap(f"And {plural(more, 'shorter span')}. --json lists them all.", width)
    return plain_text(rows, width, ascii_only)


def gap_words(gap: Gap) -> str:
    start, end = (clock(each, "%Y-%m-%d %H:%M:%S") for each in (gap.start, gap.end))
    span = f"{start} to {end.removeprefix(start[:11])} ({duration(gap.end - gap.start)})"
    return f"{clean(gap.host)}, {span}: {_REASONS[gap.kind].format(gpu=gap.gpu)}"


def _users(users: list[UserUsage], width: int) -> list[Row]:
    if not users:
        return wrap("No process was recorded on a GPU in this time.", width)
    columns: list[Column[UserUsage]] = [
        Column("User", lambda each: "(unknown)" if each.user is None else clean(each.user), left=True, least=9),
        Column("GPU-hours", lambda each: _hours(each.held_ticks)),
        Column("Idle", lambda each: UNKNOWN if each.idle_share is None else f"{each.idle_share:.0%}"),
        Column("Most GPU mem", lambda each: size(each.peak_used_bytes)),
    ]
    notes = []
    if any(each.shared_ticks for each in users):
        columns.append(Column("Shared", lambda each: _hours(each.shared_ticks), spare=1))
        notes += wrap("Shared: GPU-hours with another user on the same GPU. They count for each.", width)
    if any(each.unclear_ticks for each in users):
        columns.append(Column("Unclear", lambda each: _hours(each.unclear_ticks), spare=2))
        notes += wrap("Unclear: GPU-hours not known to be idle or busy. Idle leaves them out.", width)
    return [*table(columns, users, width), *notes]


def _hours(ticks: int) -> str:
    return "<0.01" if 0 < hours(ticks) < 0.005 else f"{hours(ticks):,.2f}"


def usage_document(usage: Usage) -> dict[str, Any]:
    return {
        "schema": 1,
        "since": usage.since,
        "until": usage.until,
        "hosts": usage.hosts,
        "gpus": sorted(usage.gpus) or None,
        "label": usage.label,
        "users": [_user(each) for each in usage.users],
        "gaps": [gap._asdict() for gap in usage.gaps],
        "skipped": usage.skipped,
    }


def usage_csv(usage: Usage) -> str:
    """Return a row for each user, in which what is unknown is empty."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(_CSV_COLUMNS)
    writer.writerows([cell(each) for cell in _CSV_COLUMNS.values()] for each in usage.users)
    return output.getvalue()


def _user(usage: UserUsage) -> dict[str, Any]:
    return {
        "user": usage.user,
        "gpu_hours": hours(usage.held_ticks),
        "idle_share": usage.idle_share,
        "peak_used_bytes": usage.peak_used_bytes,
        "idle_gpu_hours": hours(usage.idle_ticks),
        "shared_gpu_hours": hours(usage.shared_ticks),
        "unclear_gpu_hours": hours(usage.unclear_ticks),
    }
