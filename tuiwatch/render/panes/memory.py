"""This module draws a job's memory: its counters, its events, its graph, and a bar of where the memory goes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import product

from tuiwatch.analysis.breakdown import SplitBreakdown, peak_breakdown, split_breakdown
from tuiwatch.analysis.history import History, MemoryPoint
from tuiwatch.analysis.oom.diagnosis import diagnose
from tuiwatch.model.frame import Process
from tuiwatch.model.holders import main_input
from tuiwatch.model.job import START_UP_STEPS, Allocator, Event, Job
from tuiwatch.render import palette
from tuiwatch.render.charts import AXIS_WIDTH, Plot, bar, legend_rows, with_axis
from tuiwatch.render.panes.processes import GPU_MEMORY
from tuiwatch.render.table import Column, table
from tuiwatch.render.text import (
    BLANK,
    IN_MIB,
    Row,
    Span,
    cells,
    clean,
    flow,
    in_ascii,
    labelled,
    row,
    row_width,
    rule,
    spread,
    wrap,
)
from tuiwatch.render.words import known
from tuiwatch.units import bare_size, clock, duration, mib, ram_size, shape_text, short_ram_size, short_size, size

_ALLOCATED = palette.ACTIVATIONS
_RESERVED = ("─", "")
_DRIVER = ("╌", "dim")
_CAP = ("━", "red")
_FLAT_SHARE, _FLAT_ROWS = 0.98, 4
"""A line that stays this near its top needs no more rows."""
_EVENT_STYLES = {"oom": "bold red", "mark": "magenta"}
# These are in the order of SplitBreakdown's fields.
_PARTS = (
    ("weights", "weights", palette.WEIGHTS),
    ("buffers", "buffers", palette.WEIGHTS),
    ("gradients", "grads", palette.GRADIENTS),
    ("optimizer", "optimizer", palette.OPTIMIZER),
    ("tensors kept between steps", "kept", palette.KEPT),
    ("activations", "activations", palette.ACTIVATIONS),
    ("CUDA graphs", "graphs", palette.ACTIVATIONS),
    ("cache", "cache", palette.CACHE),
    ("outside PyTorch", "outside", palette.OUTSIDE),
)


def counters_table(process: Process, width: int) -> list[Row]:
    columns: list[Column[Allocator]] = [
        Column("Device", lambda device: (clean(device.device), "bold"), left=True),
        Column("GPU", lambda device: known(device.gpu_index), spare=1),
        Column("Allocated", lambda device: (mib(device.allocated_bytes), "cyan")),
        Column("Peak", lambda device: (mib(device.peak_allocated_bytes), "yellow")),
        Column("Reserved", lambda device: mib(device.reserved_bytes)),
        Column("Most reserved", lambda device: mib(device.peak_reserved_bytes), spare=4),
        Column(GPU_MEMORY, lambda device: mib(device.driver_bytes), spare=2),
        Column("Cap", lambda device: ("none", "dim") if device.cap_bytes is None else mib(device.cap_bytes), spare=3),
        Column("Retries", lambda device: (str(device.retries), "yellow" if device.retries else ""), spare=6),
        Column("OOMs", lambda device: (str(device.ooms), "bold red" if device.ooms else ""), spare=5),
    ]
    return table([each for each in columns if process.job or each.title != "Cap"], process.devices, width)


def allocator_pane(process: Process, width: int) -> list[Row]:
    caveat = [] if process.job else wrap("Peaks are since the job's last reset.", width, "dim")
    return [rule("Allocator", width, IN_MIB), *counters_table(process, width), *caveat]


def input_shape(event: Event) -> str | None:
    main = main_input(event.oom.circumstances.inputs if event.oom and event.oom.circumstances else event.inputs)
    return shape_text(main.shape) if main else None


def events_table(job: Job, events: Sequence[Event], width: int) -> list[Row]:
    def note(event: Event) -> str:
        return clean(found.cause if (found := diagnose(job, event)) else event.text or "")

    columns: list[Column[Event]] = [
        Column("Time", lambda event: clock(event.time), left=True),
        Column("Event", lambda event: (clean(event.kind), _EVENT_STYLES.get(event.kind, "yellow")), left=True),
        Column("Device", lambda event: clean(event.device or "-"), left=True),
        Column("MiB", lambda event: "-" if event.bytes is None else mib(event.bytes)),
        Column("Stage", lambda event: (clean(event.stage or "-"), "magenta"), left=True, most=20),
        Column("Step", lambda event: "-" if event.step is None else str(event.step)),
    ]
    if any(map(input_shape, events)):
        columns.append(Column("Input", lambda event: input_shape(event) or "", left=True, spare=1))
    if any(map(note, events)):
        columns.append(Column("Note", note, left=True, least=12))
    return table(columns, events, width)


def device_name(device: Allocator) -> str:
    return clean(device.device) + ("" if device.gpu_index is None else f" (GPU {device.gpu_index})")


def memory_pane(process: Process, device: Allocator | None, history: History, width: int, height: int) -> list[Row]:
    """Graph one device's memory. Without a device, graph the process's GPU memory, or its RSS if it has no GPU."""
    points = history.memory(process, device.device if device else None, width - AXIS_WIDTH)
    span = row((f"last {duration(round(points[-1].time - points[0].time))}", "dim")) if len(points) > 1 else BLANK
    if device is None:
        title, now = ("GPU memory", process.used_bytes) if process.gpus else ("RSS", process.rss_bytes)
        heading = rule(f"{title} of PID {process.pid}", width, row(size(now) if process.gpus else ram_size(now)))
        if process.hidden_gpus and not (points and points[-1].driver_bytes == now):
            return [heading, *wrap("Clear the filter for a graph of all its GPUs.", width, "dim")]
        return [heading, *_plain_graph(points, width, height - 1, bare_size if process.gpus else short_ram_size)]
    legend = legend_rows(_legend(device, short_size if width < 90 else size), width)[: max(0, min(2, height - 7))]
    cap = [_cap_row(device, device.cap_bytes, width)] if device.cap_bytes is not None else []
    events = [event for event in process.events if event.device in (device.device, None)]
    graph = _graph(points, _without_start_up(events, process.job), width, height - 1 - len(legend) - len(cap))
    return [rule(f"Memory, {device_name(device)}", width, span), *cap, *graph, *legend]


def _without_start_up(events: list[Event], job: Job | None) -> list[Event]:
    """Drop the peaks of loading and of the first steps. The last one stays if the job has gone on and not passed it."""
    if job is None:
        return events
    last = next((event for event in reversed(events) if event.kind == "peak"), None)

    def is_start_up(event: Event) -> bool:
        if event is last:
            return job.is_starting and event.stage is None
        is_early = event.kind == "peak" and (event.step or 0) < START_UP_STEPS
        return is_early and bool(job.step or event.stage is None)

    return [event for event in events if not is_start_up(event)]


def _legend(device: Allocator, words: Callable[[int | None], str]) -> list[Row]:
    return [
        row(_ALLOCATED, " ", *labelled("allocated", words(device.allocated_bytes))),
        row(_RESERVED, " ", *labelled("reserved", words(device.reserved_bytes))),
        row(_DRIVER, " ", *labelled(GPU_MEMORY, words(device.driver_bytes))),
        row(palette.PEAK, " ", *labelled("peak", words(device.peak_allocated_bytes))),
    ]


def _cap_row(device: Allocator, cap_bytes: int, width: int) -> Row:
    """Draw the cap above the graph and not to its scale, since a far cap would flatten the curve."""
    headroom = f" {size(max(0, cap_bytes - device.reserved_bytes))} headroom"
    return spread(row((f"cap {size(cap_bytes)} ", "red")), row((headroom, "red")), width, _CAP)


def _plain_graph(points: Sequence[MemoryPoint], width: int, height: int, words: Callable[[float], str]) -> list[Row]:
    sizes = {point.driver_bytes or 0 for point in points} or {0}
    is_flat = min(sizes) >= max(sizes) * _FLAT_SHARE
    plot = _plot(width, min(height, _FLAT_ROWS) if is_flat else height, max(sizes))
    plot.line(plot.levels(point.driver_bytes for point in points), _ALLOCATED[1])
    return _with_scale(plot, words) if any(point.driver_bytes for point in points) else []


def _with_scale(plot: Plot, words: Callable[[float], str] = bare_size) -> list[Row]:
    """Add the axis. Its scale ends below the top row, which is kept free for the highest marker."""
    above = min(1, plot.height - 1)
    highest = plot.top * (plot.height - above) / plot.height
    return with_axis(plot.rows(), words(highest), words(highest / 2), above)


def _plot(width: int, height: int, highest: int) -> Plot:
    return Plot(width - AXIS_WIDTH, height, highest * height / max(1, height - 1))


def _graph(points: Sequence[MemoryPoint], events: Sequence[Event], width: int, height: int) -> list[Row]:
    peaks = [event for event in events if event.kind == "peak" and event.bytes]
    placed = _events_by_point(points, peaks)
    sizes = [max(point.allocated_bytes or 0, point.reserved_bytes or 0, point.driver_bytes or 0) for point in points]
    peak = max([0, *(event.bytes or 0 for event in placed.values())])
    plot = _plot(width, height, max([peak, *sizes]))
    start = plot.width - len(points)
    reserved = plot.levels(point.reserved_bytes for point in points)
    driver = plot.levels(point.driver_bytes for point in points)
    # The driver's figure always exceeds reserved, but seldom by a whole row.
    above = [y if y is None or y != below else y + 1 for y, below in zip(driver, reserved, strict=True)]
    plot.line(above, _DRIVER[1], _DRIVER[0])
    plot.line(reserved, _RESERVED[1], _RESERVED[0])
    taken: set[tuple[int, int]] = set()
    for x, point in enumerate(points, start):
        event = placed.get(x - start)
        value = (event.bytes if event else point.allocated_bytes) or 0
        plot.column(x, value, "yellow" if event else _ALLOCATED[1])
        taken.update((x, y) for y in range(plot.level(value) + 1) if event)
    for place in _events_by_point(points, [event for event in events if event.kind == "mark"]):
        plot.put(start + place, plot.height - 1, ("▾", _EVENT_STYLES["mark"]))
    ooms = sorted(_events_by_point(points, [event for event in events if event.kind == "oom"]), reverse=True)
    for place in ooms:
        taken.discard((start + place, plot.height - 1))
        plot.put(start + place, plot.height - 1, palette.OOM)
        _write_marker(plot, start + place, [plot.height - 1], palette.OOM, ["OOM"], taken)
        taken.add((start + place, plot.height - 1))
    for place, event in sorted(placed.items(), reverse=True):
        if place + 1 not in placed:  # Only the last of a run of rising peaks gets a label.
            y = min(plot.level(event.bytes or 0) + 1, plot.height - 1)
            rows = [*range(y, plot.height), *reversed(range(y) if event is peaks[-1] else ())]
            _write_marker(plot, start + place, rows, palette.PEAK, _labels(event), taken)
    if peaks and not placed:
        _write_marker(plot, 0, [plot.height - 1], ("◀", palette.PEAK[1]), _labels(peaks[-1]), taken)
    return _with_scale(plot)


def _events_by_point(points: Sequence[MemoryPoint], events: Sequence[Event]) -> dict[int, Event]:
    """Give each event to the first point at or after it. If a point gets several, it keeps the last."""
    placed = {}
    times = [point.time for point in points]
    for event in events:
        if times and event.time >= times[0] - 1:
            placed[min(bisect_left(times, event.time), len(times) - 1)] = event
    return placed


def _labels(event: Event) -> list[str]:
    """Return the labels that a peak may have, the fullest first."""
    stage = clean(event.stage or "peak")
    if cells(stage) != len(stage):
        stage = in_ascii(row(stage))[0][0]
    sized = f"{stage[:20]} {short_size(event.bytes)}"
    return [sized + ("" if event.step is None else f", step {event.step}"), sized, stage[:20]]


def _write_marker(
    plot: Plot, x: int, rows: list[int], marker: Span, labels: list[str], taken: set[tuple[int, int]]
) -> None:
    """Write a marker with the first label that has room beside it in one of these rows. With no room, write nothing."""
    glyph, style = marker
    for y, label in product(rows, labels):
        for first, text in ((x, f"{glyph} {label} "), (x - len(label) - 2, f" {label} {glyph}")):
            spots = {(first + offset, y) for offset in range(len(text))}
            # Below its first row, a marker stands on its own column.
            needed = spots - {(x, y)} if y < rows[0] else spots
            if first >= 0 and first + len(text) <= plot.width and not needed & taken:
                plot.write(first, y, text, style)
                taken |= spots
                return


def breakdown_rows(device: Allocator, width: int, *, compact: bool = False, large_only: bool = False) -> list[Row]:
    """Draw the bar and its legend. A compact bar is its own heading, and its legend omits the tiny parts."""
    amounts = split_breakdown(device)
    if large_only:
        amounts = SplitBreakdown(*(each if each and each * width >= _total(amounts) else 0 for each in amounts))
    if not compact:
        return _bar_and_legend(amounts, width)
    title, unit = row(("─ ", "dim"), ("Breakdown ", "bold")), row(" ", *IN_MIB)
    stacked = (*title, *_bar(amounts, width - row_width(title + unit)), *unit)
    return [stacked, *flow(_short_legend(amounts, width), width)]


def breakdown_pane(device: Allocator, width: int) -> list[Row]:
    outside = split_breakdown(device).outside
    total = size(device.reserved_bytes + (outside or 0)) + (" reserved" if outside is None else "")
    return [rule(f"Breakdown, {device_name(device)}", width, row((total, "dim"))), *breakdown_rows(device, width)]


def peak_pane(device: Allocator, width: int) -> list[Row]:
    """Draw what the tensors were at the device's peak."""
    if not (amounts := peak_breakdown(device)) or not (total := _total(amounts)):
        return []
    heading = rule(f"At the peak, {device_name(device)}", width, row((f"{size(total)} in tensors", "dim")))
    return [heading, *_bar_and_legend(amounts._replace(outside=0), width)]


def _bar_and_legend(amounts: SplitBreakdown, width: int) -> list[Row]:
    parts = zip(amounts, _PARTS, strict=True)
    legend = [row(mark, " ", *labelled(name, size(amount))) for amount, (name, _, mark) in parts if amount != 0]
    return [_bar(amounts, width), *flow(legend, width)]


def _total(amounts: SplitBreakdown) -> int:
    return sum(amount or 0 for amount in amounts)


def _bar(amounts: SplitBreakdown, width: int) -> Row:
    parts = [(amount or 0, mark) for amount, (_, _, mark) in zip(amounts, _PARTS, strict=True)]
    return bar(parts, _total(amounts), max(0, width))


def _short_legend(amounts: SplitBreakdown, width: int) -> list[Row]:
    parts = zip(amounts, _PARTS, strict=True)
    seen = ((amount, part) for amount, part in parts if amount and amount * width * 4 >= _total(amounts))
    return [row(mark, " ", *labelled(name, mib(amount))) for amount, (_, name, mark) in seen]
