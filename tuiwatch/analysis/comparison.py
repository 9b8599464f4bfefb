"""Runs, or nccl-tests logs, side by side. The first is the baseline."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from tuiwatch.analysis.jobs import extremes
from tuiwatch.analysis.summary import Summary
from tuiwatch.frozen import frozen
from tuiwatch.model.collectives import Collective
from tuiwatch.units import MIB, size

Log = Sequence[Collective]
_THROUGHPUT = re.compile(r"samples?[ _]?(/|per[ _]?)s(ec(ond)?)?|throughput", re.IGNORECASE)


@frozen
class Figure:
    name: str
    values: tuple[float | None, ...]
    decimals: int | None = None
    """None for a number that is shown as it was printed."""
    worse: Literal["higher", "lower", "any"] | None = None
    """Set for those that the gate checks."""
    least: tuple[float | None, ...] = ()
    """The low end, if each value is the top of a range."""

    def change_percent(self, place: int) -> float | None:
        base, value = self.values[0], self.values[place]
        change = math.inf if not base or value is None else 100 * (value - base) / abs(base)
        return change if math.isfinite(change) else None


def throughput(run: Summary) -> float | None:
    """A job without the hook may have printed its own."""
    printed = (value for name, value in run.metrics.items() if _THROUGHPUT.fullmatch(name))
    return run.samples_per_s if run.samples_per_s is not None else next(printed, None)


def compare_runs(runs: Sequence[Summary]) -> list[Figure]:
    def each(read: Callable[[Summary], float | None]) -> tuple[float | None, ...]:
        return tuple(map(read, runs))

    def over_ranks(name: str, field: str) -> Figure:
        ends = [extremes(getattr(rank, field) for rank in run.ranks) for run in runs]
        least, most = (tuple(_mib(pair[end]) for pair in ends) for end in (0, 1))
        return Figure(name, most, 0, "higher", least)

    rates = each(throughput)
    stages = dict.fromkeys(name for run in runs for name in run.stage_peaks)
    metrics = dict.fromkeys(name for run in runs for name in run.metrics if not _THROUGHPUT.fullmatch(name))
    figures = [
        Figure("Hosts", each(lambda run: len({rank.job.host for rank in run.ranks})), 0),
        Figure("Ranks", each(lambda run: len(run.ranks)), 0),
        over_ranks("Peak MiB over ranks", "peak_used_bytes"),
        over_ranks("Peak tensors, MiB", "peak_allocated_bytes"),
        *(Figure(f"Peak in {name}, MiB", tuple(_mib(run.stage_peaks.get(name)) for run in runs), 0) for name in stages),
        Figure("Samples/s", rates, 2, "lower"),
        Figure(
            "Step, ms", each(lambda run: run.step_s and run.step_s * 1000), 1, "higher" if rates[0] is None else None
        ),
        Figure("To the first step, s", each(lambda run: run.first_step_s), 2),
        *(Figure(name, tuple(run.metrics.get(name) for run in runs)) for name in metrics),
        Figure("Utilisation, %", each(lambda run: run.utilization_percent), 0),
        Figure("Energy, Wh", each(lambda run: run.energy_j and run.energy_j / 3600), 2),
        Figure("Failed", each(lambda run: int(run.failed)), 0, "any"),
        Figure("OOMs", each(lambda run: run.ooms), 0),
        Figure("Findings", each(lambda run: len(run.findings)), 0),
    ]
    return [figure for figure in figures if any(value is not None for value in figure.values)]


def compare_logs(logs: Sequence[Log]) -> list[Figure]:
    """Tables are paired by their place in each log."""
    figures = []
    count = max(map(len, logs))
    for place in range(count):
        tables = [log[place] if place < len(log) else None for log in logs]
        lead = f"Table {place + 1}: " if count > 1 else ""
        figures.append(
            Figure(f"{lead}mean busbw, GB/s", tuple(each.avg_busbw if each else None for each in tables), None, "lower")
        )
        wrong = tuple(_wrong_values(each) if each else None for each in tables)
        figures += [Figure(f"{lead}wrong values", wrong, 0, "any")] if any(wrong) else []
        by_size = [
            {(row.size_bytes, row.dtype): row.out_of_place.busbw for row in each.rows} if each else {}
            for each in tables
        ]
        for key in sorted({key for rows in by_size for key in rows}):
            figures.append(Figure(f"{lead}{size(key[0])} {key[1]}", tuple(rows.get(key) for rows in by_size), 2))
    return figures


def regressions(figures: Sequence[Figure], names: Sequence[str], limit_percent: float) -> Iterator[str]:
    for figure in figures:
        for place in range(1, len(names)) if figure.worse else ():
            change = figure.change_percent(place)
            if figure.worse == "any":
                if figure.values[place] and not figure.values[0]:
                    yield f"{names[place]}: {figure.name} is {figure.values[place]:g}, and was 0 in {names[0]}"
            elif change is not None and (change if figure.worse == "higher" else -change) > limit_percent:
                way = "rose" if change > 0 else "fell"
                yield f"{names[place]}: {figure.name} {way} by {abs(change):.1f}%, which is over {limit_percent:g}%"
            elif figure.values[0] and figure.values[place] is None and figure.worse == "lower":
                yield f"{names[place]}: {figure.name} is unknown, though {names[0]} has it"


def unchecked(figures: Sequence[Figure], names: Sequence[str]) -> list[str]:
    """The runs that share no gated figure with the baseline."""
    gated = [figure for figure in figures if figure.worse in ("higher", "lower")]
    return [
        name for place, name in enumerate(names) if place and all(each.change_percent(place) is None for each in gated)
    ]


def _wrong_values(table: Collective) -> int:
    return sum(int(half.wrong or 0) for row in table.rows for half in (row.out_of_place, row.in_place) if half)


def _mib(size_bytes: int | None) -> float | None:
    return None if size_bytes is None else size_bytes / MIB
