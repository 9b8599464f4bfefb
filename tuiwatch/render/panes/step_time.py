"""This module draws where a step's time goes: as a bar, as a table, and as a graph of the run."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from statistics import median

from tuiwatch.analysis.step_time import Clock, has_gpu_times, split
from tuiwatch.model.job import DATA, OTHER, Job, StageTime, StepTime, Timing
from tuiwatch.render import palette
from tuiwatch.render.charts import AXIS_WIDTH, Plot, bar, with_axis
from tuiwatch.render.table import Column, table
from tuiwatch.render.text import BLANK, Row, Span, clean, crop, flow, labelled, row, row_width, rule, spread, wrap
from tuiwatch.units import UNKNOWN, duration, plural, rate

# Each stage is drawn like the memory that it makes.
_MARKS = {
    DATA: palette.KEPT,
    "forward": palette.ACTIVATIONS,
    "backward": palette.GRADIENTS,
    "optimizer": palette.OPTIMIZER,
    OTHER: palette.CACHE,
}
_GPU_RUNS_BEHIND = "Timed on the CPU. To time the GPU, use tuiwatch run --timing."
_TITLE = "A recent step"
_NOTABLE_SHARE = 0.2
_GRAPH_ROWS = 4
_MOST_OVER_MEDIAN = 3
"""A step longer than this many times the median is cut off, since one slow start would flatten the rest."""


def step_strip(job: Job, width: int) -> list[Row]:
    """Draw the bar as its own heading, and its legend."""
    if (timing := job.timing) is None:
        return []
    title, speed = row(("─ ", "dim"), ("Step ", "bold"), duration(timing.step_s)), _speed(job, timing)
    if not timing.stages:
        return [rule(f"Step {duration(timing.step_s)}", width, speed)]
    clocks, end = _clocks(timing), row(" ", *speed) if speed else BLANK
    room = width - row_width(title) - row_width(end)
    rooms = [room] if len(clocks) == 1 else [room // 2, room - room // 2]
    bars = (row(" ", *_bar(timing, clock, each - 1)) for clock, each in zip(clocks, rooms, strict=True))
    return [(*title, *(span for each in bars for span in each), *end), *_legend(timing, clocks[-1], width)]


def step_pane(job: Job, width: int, title: str = _TITLE) -> list[Row]:
    """Draw a bar and a legend for each clock."""
    if (timing := job.timing) is None:
        return []
    rows = [_heading(title, job, timing, width), *(_bar(timing, clock, width) for clock in _clocks(timing))]
    rows += [spans for clock in _clocks(timing) for spans in _legend(timing, clock, width)]
    return rows + cpu_only_note(job, width)


def step_page(job: Job, width: int) -> list[Row]:
    """Draw the bars, the table of stages, the DataLoader's facts and the graph."""
    rows: list[Row] = []
    if timing := job.timing:
        rows += [_heading(_TITLE, job, timing, width), *(_bar(timing, clock, width) for clock in _clocks(timing))]
        rows += (
            _table(timing, width)
            if timing.stages
            else wrap("Several threads train, so the step is not split by stage.", width)
        )
        rows += [*cpu_only_note(job, width), *_loader(timing, width)]
        rows += _epoch_note(timing, width)
    return rows + step_graph(job.step_times, width)


def _epoch_note(timing: Timing, width: int) -> list[Row]:
    """Say how much time was lost between epochs, if it was much. No finding reports that."""
    text = f"In addition, {timing.epoch_start_share:.0%} of the run was spent between epochs."
    if timing.loader and timing.loader.workers:
        text += " If the workers restart for each epoch, set persistent_workers=True."
    return wrap(text, width) if timing.epoch_start_share >= _NOTABLE_SHARE else []


def step_graph(points: Sequence[StepTime], width: int) -> list[Row]:
    if len(points) < 2:
        return []
    times, steps = [max(0.0, point.seconds) for point in points], [point.step for point in points]
    limit_s = _MOST_OVER_MEDIAN * median(times)
    top_s = max(seconds for seconds in times if seconds <= limit_s)
    first, last = max(0, 2 * steps[0] - steps[1]), steps[-1]
    # The plot is in microseconds, since its top must be at least 1.
    plot = Plot(width - AXIS_WIDTH, _GRAPH_ROWS, top_s * 1e6)
    for x in range(plot.width):
        seconds = times[min(bisect_left(steps, first + (last - first) * (x + 0.5) / plot.width), len(times) - 1)]
        plot.column(x, seconds * 1e6, "cyan")
        if seconds > top_s:
            plot.put(x, _GRAPH_ROWS - 1, ("▲", "yellow"))
    span = f"{duration(min(times))} to {duration(max(times))}" + (" (▲)" if max(times) > top_s else "")
    ends = spread(row((f"step {first}", "dim")), row((f"step {last}", "dim")), plot.width)
    graph = with_axis(plot.rows(), crop(duration(top_s), AXIS_WIDTH - 1), "")
    return [rule("Step time over the run", width, row((span, "dim"))), *graph, row(" " * AXIS_WIDTH, *ends)]


def cpu_only_note(job: Job, width: int) -> list[Row]:
    is_needed = job.devices and job.timing and _clocks(job.timing) == ["CPU"]
    return wrap(_GPU_RUNS_BEHIND, width, "dim") if is_needed else []


def _clocks(timing: Timing) -> list[Clock]:
    return ["CPU", "GPU"] if has_gpu_times(timing) else ["CPU"] if timing.stages else []


def _mark(stage: str) -> Span:
    return _MARKS.get(stage, palette.WEIGHTS)


def _speed(job: Job, timing: Timing) -> Row:
    per_s = timing.samples_per_s or (job.pace.samples_per_s if job.pace else None)
    return row(rate(per_s), (" samples/s", "dim")) if per_s else BLANK


def _heading(title: str, job: Job, timing: Timing, width: int) -> Row:
    return rule(f"{title}, {duration(timing.step_s)}", width, _speed(job, timing))


def _whole_s(timing: Timing, times: Mapping[str, float]) -> float:
    """Return the time that a whole bar stands for. The GPU's times may add up to more than the step."""
    return max(timing.step_s, sum(times.values()))


def _bar(timing: Timing, clock: Clock, width: int) -> Row:
    times = split(timing, clock)
    parts = [(seconds, _mark(name)) for name, seconds in times.items()]
    return row((f"{clock} ", "dim"), *bar(parts, _whole_s(timing, times), max(0, width - len(clock) - 1)))


def _shares(timing: Timing, clock: Clock) -> dict[str, str]:
    times = split(timing, clock)
    whole_s = _whole_s(timing, times)
    return {name: f"{seconds / whole_s:.0%}" if whole_s > 0 else UNKNOWN for name, seconds in times.items()}


def _legend(timing: Timing, clock: Clock, width: int) -> list[Row]:
    shares = _shares(timing, clock).items()
    entries = [row(_mark(name), " ", *labelled(crop(clean(name), 12), share)) for name, share in shares]
    # With one bar, which has the clock's name, a legend need not repeat it.
    entries = [row((f"{clock}:", "dim")), *entries] if has_gpu_times(timing) else entries
    return min(flow(entries, width), flow(entries, width, " "), key=len)


def _table(timing: Timing, width: int) -> list[Row]:
    def times(clock: Clock) -> list[Column[StageTime]]:
        seconds, shares = split(timing, clock), _shares(timing, clock)
        return [
            Column(f"{clock} time", lambda stage: _milliseconds(seconds.get(stage.name))),
            Column("Share", lambda stage: shares.get(stage.name, UNKNOWN)),
        ]

    columns: list[Column[StageTime]] = [
        Column("", lambda stage: _mark(stage.name)),
        Column("Stage", lambda stage: (clean(stage.name), "magenta"), left=True, least=10, most=32),
        *(column for clock in _clocks(timing) for column in times(clock)),
    ]
    return table(columns, timing.stages, width)


def _milliseconds(seconds: float | None) -> str:
    return UNKNOWN if seconds is None else f"{seconds * 1000:,.1f}ms"


def _loader(timing: Timing, width: int) -> list[Row]:
    facts: list[Row] = []
    if loader := timing.loader:
        facts.append(labelled("DataLoader", plural(loader.workers, "worker")))
        facts += [labelled("batch", loader.batch_size)] if loader.batch_size else []
        if loader.busy_cores is not None:
            of = f" of {loader.cores}" if loader.cores else ""
            facts.append(labelled("CPU cores used for loading", f"{loader.busy_cores:.1f}{of}"))
    if timing.gpu_device and has_gpu_times(timing):
        facts.append(labelled("GPU time on", timing.gpu_device))
    return flow(facts, width)
