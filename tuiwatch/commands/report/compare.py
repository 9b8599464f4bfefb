"""Set recorded runs, or nccl-tests logs, side by side. The first is the baseline."""

import argparse
import csv
import io
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tuiwatch.analysis.jobs import extremes
from tuiwatch.analysis.step_time import Clock, split
from tuiwatch.cli.console import say
from tuiwatch.cli.options import add_output, number
from tuiwatch.cli.output import emit, json_text, needs_ascii
from tuiwatch.commands.report.nccl import Collective, SizeRow
from tuiwatch.commands.report.sources import Source, read_source
from tuiwatch.commands.report.summary import Summary
from tuiwatch.errors import FAILED, UserError
from tuiwatch.render.documents import SCHEMA, Document
from tuiwatch.render.text import cells, clean, plain_text, row
from tuiwatch.render.words import as_text, markdown_table
from tuiwatch.units import MIB, decimal, size

Log = Sequence[Collective]
_THROUGHPUT = re.compile(r"samples?[ _]?(/|per[ _]?)s(ec(ond)?)?|throughput", re.IGNORECASE)
_SAME_BATCH = 1.02
# Scripts read a figure's name in JSON and CSV, so only what people read has these words.
_TITLES = {"Peak MiB over ranks": "Most GPU mem, MiB", "Peak tensors, MiB": "Peak, MiB"}

EXAMPLES = """\
  tuiwatch compare runs/old runs/new --markdown       a table for a pull request
  tuiwatch compare runs/old runs/new --fail-over 5%   a gate for CI
  tuiwatch compare two-nodes.log four-nodes.log       bus bandwidths"""


@dataclass(frozen=True, slots=True)
class Figure:
    name: str
    values: tuple[float | None, ...]
    decimals: int | None = None
    """This is None for a number that is shown as it was printed."""
    worse: Literal["higher", "lower", "any"] | None = None
    """This is set for the figures that `--fail-over` checks."""
    least: tuple[float | None, ...] = ()
    """These are the low ends, if each value is the top of a range."""

    @property
    def title(self) -> str:
        return _TITLES.get(self.name, self.name)

    def change_percent(self, place: int) -> float | None:
        base, value = self.values[0], self.values[place]
        change = math.inf if not base or value is None else 100 * (value - base) / abs(base)
        return change if math.isfinite(change) else None


def throughput(run: Summary) -> float | None:
    """Return samples/s. What the job has counted or printed is preferred to its loader's batch size."""
    told = _told_throughput(run)
    return run.samples_per_s if told is None else told


def _told_throughput(run: Summary) -> float | None:
    paces = (rank.job.pace for rank in run.ranks)
    if any(pace and pace.samples_per_s and not pace.samples_from_loader for pace in paces):
        return run.samples_per_s
    return next((value for name, value in run.metrics.items() if _THROUGHPUT.fullmatch(name)), None)


def compare_runs(runs: Sequence[Summary]) -> list[Figure]:
    def each(read: Callable[[Summary], float | None]) -> tuple[float | None, ...]:
        return tuple(map(read, runs))

    def over_ranks(name: str, field: str) -> Figure:
        ends = [extremes(getattr(rank, field) for rank in run.ranks) for run in runs]
        least, most = (tuple(_mib(pair[end]) for pair in ends) for end in (0, 1))
        return Figure(name, most, 0, "higher", least)

    rates = each(throughput)
    gates_rate = _told_throughput(runs[0]) is not None
    gates_step = not gates_rate or _have_one_batch(runs)
    stages = dict.fromkeys(name for run in runs for name in run.stage_peaks)
    metrics = dict.fromkeys(name for run in runs for name in run.metrics if not _THROUGHPUT.fullmatch(name))
    figures = [
        Figure("Hosts", each(lambda run: len({rank.job.host for rank in run.ranks})), 0),
        Figure("Ranks", each(lambda run: len(run.ranks)), 0),
        over_ranks("Peak MiB over ranks", "peak_used_bytes"),
        over_ranks("Peak tensors, MiB", "peak_allocated_bytes"),
        *(Figure(f"Peak in {name}, MiB", tuple(_mib(run.stage_peaks.get(name)) for run in runs), 0) for name in stages),
        Figure("Samples/s", rates, 2, "lower" if gates_rate else None),
        Figure("Step, ms", each(lambda run: _ms(run.step_s)), 1, "higher" if gates_step else None),
        *_step_split(runs, "CPU"),
        *_step_split(runs, "GPU"),
        Figure("Waiting for data, %", each(lambda run: run.data_wait_share and 100 * run.data_wait_share), 0),
        Figure("To the first step, s", each(lambda run: run.first_step_s), 2),
        *(Figure(name, tuple(run.metrics.get(name) for run in runs)) for name in metrics),
        Figure("Utilisation, %", each(lambda run: run.utilization_percent), 0),
        Figure("Energy, Wh", each(lambda run: run.energy_j and run.energy_j / 3600), 2),
        Figure("Failed", each(lambda run: int(run.failed)), 0, "any"),
        Figure("OOMs", each(lambda run: run.ooms), 0, "any"),
        Figure("Findings", each(lambda run: len(run.findings)), 0),
    ]
    return [figure for figure in figures if any(value is not None for value in figure.values)]


def _have_one_batch(runs: Sequence[Summary]) -> bool:
    """Tell whether the runs have one batch size. A larger batch may take longer a step, and still be faster."""
    batches = [(run.samples_per_s or 0) * (run.step_s or 0) for run in runs]
    return 0 < max(batches) <= _SAME_BATCH * min(batches)


def _step_split(runs: Sequence[Summary], clock: Clock) -> list[Figure]:
    splits = [split(timing, clock) if (timing := run.timing) else {} for run in runs]
    names = dict.fromkeys(name for each in splits for name in each)
    return [Figure(f"{clock} time in {name}, ms", tuple(_ms(each.get(name)) for each in splits), 1) for name in names]


def compare_logs(logs: Sequence[Log]) -> list[Figure]:
    """Return the logs' figures. Tables are paired by their place in each log."""
    figures = []
    count = max(map(len, logs))
    for place in range(count):
        tables = [log[place] if place < len(log) else None for log in logs]
        lead = f"Table {place + 1}: " if count > 1 else ""
        figures.append(
            Figure(f"{lead}mean busbw, GB/s", tuple(each.avg_busbw if each else None for each in tables), None, "lower")
        )
        wrong = tuple(_wrong_values(each) if each else None for each in tables)
        figures += [Figure(f"{lead}wrong values", wrong, 0)] if any(wrong) else []
        failed = tuple(int(bool(each.failure)) if each else None for each in tables)
        figures += [Figure(f"{lead}failed", failed, 0)] if any(failed) else []
        by_row = [{_row_key(row): row.out_of_place.busbw for row in each.rows} if each else {} for each in tables]
        keys = sorted({key for rows in by_row for key in rows})
        has_operations = len({key[2] for key in keys} - {""}) > 1
        for key in keys:
            name = f"{lead}{size(key[0])} {key[1]} {key[2] if has_operations else ''}".rstrip()
            figures.append(Figure(name, tuple(rows.get(key) for rows in by_row), 2))
    return figures


def regressions(figures: Sequence[Figure], names: Sequence[str], limit_percent: float) -> Iterator[str]:
    for figure in figures:
        for place in range(1, len(names)) if figure.worse else ():
            change = figure.change_percent(place)
            if figure.worse == "any":
                if figure.values[place] and figure.values[0] == 0:
                    yield f"{names[place]}: {figure.name} is {figure.values[place]:g}, and was 0 in {names[0]}"
            elif change is not None and (change if figure.worse == "higher" else -change) > limit_percent:
                way = "rose" if change > 0 else "fell"
                yield f"{names[place]}: {figure.title} {way} by {abs(change):.1f}%, which is over {limit_percent:g}%"
            elif figure.values[0] and figure.values[place] is None:
                yield f"{names[place]}: {figure.name} is unknown, though {names[0]} has it"


def doubts_about_runs(runs: Sequence[Summary], names: Sequence[str]) -> Iterator[str]:
    """Yield the reasons why the runs cannot pass the gate, whatever their figures are."""
    if runs[0].failed:
        yield f"{names[0]}: the baseline's own run failed"
    counts = [len(run.last_ranks) for run in runs]
    for run, name, count in zip(runs, names, counts, strict=True):
        if len(run.jobs) > 1:
            yield f"{name}: it holds {len(run.jobs)} unrelated jobs. Record one alone, with tuiwatch run --record"
        elif count != counts[0] and len(runs[0].jobs) == 1:
            yield f"{name}: its number of ranks is {count}, and that of {names[0]} is {counts[0]}"


def doubts_about_logs(logs: Sequence[Log], names: Sequence[str]) -> Iterator[str]:
    for log, name in zip(logs, names, strict=True):
        if failure := next((each.failure for each in log if each.failure), None):
            yield f"{name}: the test failed: {failure}"
        elif any(each.printed_avg_busbw is None for each in log):
            yield f"{name}: the log stops before its footer, so the test may have failed"
        elif len(log) != len(logs[0]):
            yield f"{name}: its number of tables is {len(log)}, and that of {names[0]} is {len(logs[0])}"
        elif difference := next(filter(None, map(_difference, log, logs[0])), None):
            yield f"{name}: it differs from {names[0]} in {difference}"


def _difference(table: Collective, base: Collective) -> str | None:
    if table.name and base.name and table.name != base.name:
        return f"the collective: {table.name} against {base.name}"
    if table.ranks and base.ranks and table.ranks != base.ranks:
        return f"the number of ranks: {table.ranks} against {base.ranks}"
    if table.hosts and base.hosts and table.hosts != base.hosts:
        return f"the number of hosts: {table.hosts} against {base.hosts}"
    for what, own, others in zip(
        ("sizes", "types", "operations"),
        *(zip(*map(_row_key, each.rows), strict=True) for each in (table, base)),
        strict=True,
    ):
        if set(own) != set(others):
            return f"the {what} of its rows"
    for mine, other in zip(table.rows, base.rows, strict=False):
        if _row_key(mine) == _row_key(other) and (mine.count != other.count or len({mine.root, other.root} - {""}) > 1):
            return "the collective, to judge by the count or root of its rows"
    return None


def _row_key(row: SizeRow) -> tuple[int, str, str]:
    return row.size_bytes, row.dtype, row.operation or ""


def unchecked(figures: Sequence[Figure], names: Sequence[str]) -> list[str]:
    """Return the runs that share no gated figure with the baseline."""
    gated = [figure for figure in figures if figure.worse in ("higher", "lower")]
    return [
        name for place, name in enumerate(names) if place and all(each.change_percent(place) is None for each in gated)
    ]


def _wrong_values(table: Collective) -> int:
    halves = (half for row in table.rows for half in (row.out_of_place, row.in_place) if half)
    return sum(int(half.wrong or 0) for half in halves) if table.failure else 0


def _ms(seconds: float | None) -> float | None:
    return None if seconds is None else seconds * 1000


def _mib(size_bytes: int | None) -> float | None:
    return None if size_bytes is None else size_bytes / MIB


class Comparison(NamedTuple):
    names: list[str]
    sources: list[Source]
    figures: list[Figure]
    failures: list[str]
    unchecked: list[str]
    """These runs pass the gate only because it had nothing to compare."""


def compare(paths: Sequence[str], limit_percent: float | None) -> Comparison:
    names, sources = [path.rstrip("/") or path for path in paths], [read_source(path) for path in paths]
    runs = [source.content for source in sources if isinstance(source.content, Summary)]
    logs = [source.content for source in sources if isinstance(source.content, list)]
    if runs and logs:
        raise UserError("a recording and an nccl-tests log have nothing to compare. Give all of one kind.")
    figures = compare_runs(runs) if runs else compare_logs(logs)
    if limit_percent is None:
        return Comparison(names, sources, figures, [], [])
    doubts = doubts_about_runs(runs, names) if runs else doubts_about_logs(logs, names)
    failures = [*doubts, *regressions(figures, names, limit_percent)]
    return Comparison(names, sources, figures, failures, [] if failures else unchecked(figures, names))


def comparison_text(figures: Sequence[Figure], names: Sequence[str], ascii_only: bool) -> str:
    """Return the table, as wide as the runs' names need, since they tell the columns apart."""
    lines = [[clean(cell) for cell in line] for line in _grid(figures, names)]
    widths = [max(map(cells, column)) for column in zip(*lines, strict=True)]

    def padded(place: int, cell: str) -> str:
        room = " " * (widths[place] - cells(cell))
        return room + cell if place else cell + room

    rows = [row("  ".join(padded(place, cell) for place, cell in enumerate(line))) for line in lines]
    return plain_text(rows, sum(widths) + 2 * len(widths), ascii_only)


def comparison_markdown(figures: Sequence[Figure], names: Sequence[str]) -> str:
    titles, *lines = _grid(figures, names)
    return markdown_table(titles, lines)


def _grid(figures: Sequence[Figure], names: Sequence[str]) -> list[list[str]]:
    lines = [["", names[0], *(title for name in names[1:] for title in (name, "change"))]]
    for figure in figures:
        later = (cell for place in range(1, len(names)) for cell in (_value(figure, place), _change(figure, place)))
        lines.append([figure.title, _value(figure, 0), *later])
    return lines


def _value(figure: Figure, place: int) -> str:
    most = decimal(figure.values[place], figure.decimals)
    least = decimal(figure.least[place], figure.decimals) if figure.least else most
    return most if least == most else f"{least}–{most}"


def _change(figure: Figure, place: int) -> str:
    change = figure.change_percent(place)
    return "" if change is None else f"{change:+.1f}%" if change else "0%"


def comparison_csv(figures: Sequence[Figure], names: Sequence[str]) -> str:
    """Return CSV in which figures are bare numbers, a range takes two rows, and what is unknown is empty."""
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(["Figure", *map(as_text, names), *(as_text(f"{name} change, %") for name in names[1:])])
    for figure in figures:
        ends = [Figure(f"{figure.name} (min)", figure.least, figure.decimals)] if figure.least else []
        for each in [*ends, Figure(figure.name + " (max)" * len(ends), figure.values, figure.decimals)]:
            changes = (each.change_percent(place) for place in range(1, len(names)))
            numbers = (decimal(value, each.decimals, "") for value in each.values)
            writer.writerow([as_text(each.name), *numbers, *(decimal(change, 2, "") for change in changes)])
    return output.getvalue()


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("baseline", metavar="A", help="a recording's directory, or an nccl-tests log")
    parser.add_argument("others", metavar="B", nargs="+", help="more of the same kind")
    percent = number(float, lambda limit: 0 <= limit < math.inf, "a percentage such as 5%", "%")
    gate = "exit 1 if memory or step time rose, or throughput fell, by more"
    parser.add_argument("--fail-over", metavar="PERCENT", type=percent, help=gate)
    add_output(parser, "markdown", "csv", width=False)


def run(arguments: argparse.Namespace) -> int:
    result = compare([arguments.baseline, *arguments.others], arguments.fail_over)
    figures, names, failures = result.figures, result.names, result.failures
    if arguments.json:
        text = json_text(comparison_document(figures, names, [each.document for each in result.sources], failures))
    elif arguments.markdown or arguments.csv:
        text = (comparison_csv if arguments.csv else comparison_markdown)(figures, names)
    else:
        text = comparison_text(figures, names, needs_ascii(arguments))
    emit(text, arguments.output)
    for failure in failures:
        say(f"tuiwatch: {failure}.")
    if result.unchecked:
        why = f"{result.unchecked[0]} and {names[0]} share no figure of memory or throughput"
        raise UserError(f"{why}, so nothing was checked.", FAILED)
    return FAILED if failures else 0


def comparison_document(
    figures: Sequence[Figure], names: Sequence[str], documents: Sequence[Document], failures: Sequence[str]
) -> Document:
    runs = [{"name": name, **document} for name, document in zip(names, documents, strict=True)]
    changes = {each.name: [each.change_percent(place) for place in range(len(names))] for each in figures}
    return {"schema": SCHEMA, "runs": runs, "change_percent": changes, "regressions": failures}
