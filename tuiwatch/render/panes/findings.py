"""This module draws findings, in full or in the few rows at the top of a page."""

from collections.abc import Sequence

from tuiwatch.analysis.findings import Finding
from tuiwatch.render.text import BLANK, Row, clean, row, row_width, rule, spread, wrap


def _style(finding: Finding) -> str:
    return "red" if finding.severity == "serious" else "yellow"


def _message(finding: Finding, with_pid: bool) -> str:
    return f"PID {finding.pid}: {finding.message}" if with_pid and finding.pid is not None else finding.message


def finding_rows(finding: Finding, width: int, with_pid: bool = True) -> list[Row]:
    message = wrap(_message(finding, with_pid), width, _style(finding), ("! ", f"bold {_style(finding)}"))
    return [*message, *wrap(finding.advice, width, lead=("  → ", "bold"))]


def findings_pane(found: Sequence[Finding], width: int, with_pid: bool = True) -> list[Row]:
    rows = [spans for finding in found for spans in finding_rows(finding, width, with_pid)]
    return [rule("Findings", width), *rows] if rows else []


def findings_page(found: Sequence[Finding], width: int) -> list[Row]:
    rows: list[Row] = []
    for finding in found:
        rows += [BLANK] if rows else []
        rows += [rule(clean(finding.kind), width), *finding_rows(finding, width)]
    return rows or [rule("Findings", width), row(("Nothing looks wrong.", "dim"))]


def findings_foot(found: Sequence[Finding], pid: int | None, width: int, height: int) -> list[Row]:
    """Return the top of a page of this height. `pid`'s findings come first, and later ones are whole or counted."""
    if not found or height < 7:
        return []
    first, *rest = sorted(found, key=lambda finding: finding.pid != pid)
    rows, usual = finding_rows(first, width), max(2, height // 7)
    if len(rows) > usual + 1:
        return _with_count(finding_rows(first._replace(more_advice=""), width)[: height // 3], len(rest), width)
    for shown, finding in enumerate(rest):
        more = finding_rows(finding, width)
        if len(rows) + len(more) > usual:
            return _with_count(rows, len(rest) - shown, width)
        rows += more
    return rows


def _with_count(rows: list[Row], hidden: int, width: int) -> list[Row]:
    hint = row((f" {hidden} more: press f" if hidden else " press f", "dim"))
    roomy = [y for y, spans in enumerate(rows) if row_width(spans) + row_width(hint) < width]
    rows, y = (rows, roomy[-1]) if roomy else ([*rows, BLANK], len(rows))
    return [*rows[:y], spread(rows[y], hint, width), *rows[y + 1 :]]
