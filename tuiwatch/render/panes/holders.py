"""This module draws the lines of code that made a peak, and the variables that hold the memory."""

from collections.abc import Sequence
from itertools import pairwise

from tuiwatch.model.holders import AllocationLine, DeviceWhy, Holder, Holders, LibraryCall, SourceLine
from tuiwatch.render.charts import AXIS_WIDTH, Plot, legend_rows, with_axis
from tuiwatch.render.palette import ACTIVATIONS
from tuiwatch.render.text import Row, Span, cells, clean, crop, crop_start, labelled, row, row_width, wrap
from tuiwatch.units import bare_size, duration, exact_count, size

_STAGE_WIDTH = 9
_GRAPH_HEIGHT = 8
_MOST_PATH = 44
_TOO_SMALL = 0.0005


def _figures(size_bytes: int, total_bytes: int, count: int | None, style: str = "") -> Row:
    share = f"{size_bytes / total_bytes:.0%}" if total_bytes else ""
    tensors = "" if count is None else exact_count(count)
    return row((f"{size(size_bytes):>10}", style), (f"{share:>6}{tensors:>8}  ", "dim" if style == "dim" else ""))


def _heading(last: str) -> Row:
    return row((f"{'Size':>10}{'Share':>6}{'Tensors':>8}  {last}", "dim"))


def _is_staged(lines: Sequence[AllocationLine]) -> bool:
    return any(line.stage for line in lines)


def lines_heading(lines: Sequence[AllocationLine]) -> Row:
    return _heading("Stage".ljust(_STAGE_WIDTH + 1) * _is_staged(lines) + "Line")


def short_place(place: SourceLine) -> str:
    """Return `file:line`, with a library's file named from its package on, and any other by its name alone."""
    file = place.file.replace("\\", "/")
    inside = file.rpartition("-packages/")
    name = "/".join(file.split("/")[-2 if file.endswith("/__init__.py") else -1 :])
    return clean(f"{inside[2] if inside[1] else name}:{place.line}")


def with_code(lead: Row, place: SourceLine, style: str, width: int) -> list[Row]:
    indent = row_width(lead)
    name = crop_start(short_place(place), max(12, min(_MOST_PATH, width - indent)))
    function = "" if place.function in ("", "<module>") else f" {clean(place.function)}()"
    first, code = row(*lead, (name, style), (function, "dim")), clean(place.code)
    if row_width(first) + 2 + cells(code) <= width or not code:
        return [row(*first, "  ", (code, "cyan"))]
    indent = indent if indent + cells(code) <= width else min(indent, 12 if 12 + cells(code) <= width else 2)
    return [first, row(" " * indent, (crop(code, width - indent), "cyan"))]


def line_rows(line: AllocationLine, device: DeviceWhy, width: int, mark: Span = ("", "")) -> list[Row]:
    lead = _figures(line.bytes, device.peak_bytes or 0, line.tensors, "bold" if line.place else "")
    if _is_staged(device.lines):
        lead += (
            (crop(clean(line.stage or "-"), _STAGE_WIDTH).ljust(_STAGE_WIDTH + 1), "magenta" if line.stage else "dim"),
        )
    if line.place:
        return with_code((*lead, mark), line.place, "bold", width)
    if line.folded:
        return [row(*lead, mark, (f"{exact_count(line.folded)} smaller line{'s' * (line.folded > 1)}", "dim"))]
    if line.has_no_frames:
        return [row(*lead, "no Python frame: backward, or a C++ thread")]
    parts = (
        row(*_figures(held, device.peak_bytes or 0, None, "dim"), " " * (row_width(lead) - 24), (name, "dim"))
        for name, held in _untraced_parts(line, device)
    )
    return [row(*lead, "allocated before tracing began"), *parts]


def _untraced_parts(line: AllocationLine, device: DeviceWhy) -> list[tuple[str, int]]:
    """Split what was allocated before tracing by kind, unless the models' tensors cannot all be part of it."""
    parts = [
        ("parameters", device.parameter_bytes),
        ("buffers", device.buffer_bytes),
        ("optimizer", device.optimizer_bytes),
    ]
    rest = line.bytes - sum(held for _, held in parts)
    shown = [(name, held) for name, held in [*parts, ("other tensors", rest)] if held > line.bytes // 200]
    return shown if rest + line.bytes // 100 >= 0 and rest < line.bytes else []


def call_rows(call: LibraryCall, device: DeviceWhy, width: int) -> list[Row]:
    indent = " " * ((_STAGE_WIDTH + 1) * _is_staged(device.lines) + min(call.depth, 8))
    lead = row(*_figures(call.bytes, device.peak_bytes or 0, call.tensors, "dim"), (indent + "└ ", "dim"))
    return with_code(lead, call.place, "", width)


def holder_rows(holders: Holders, width: int, most: int) -> list[Row]:
    total = holders.allocated_bytes
    shown = [each for each in holders.largest if each.bytes >= _TOO_SMALL * total or _remark(each)][:most]
    rows = [_heading("Name")]
    for holder in shown:
        lead = _figures(holder.bytes, total, holder.tensors, "bold")
        first = row(*lead, (crop_start(clean(holder.name), max(12, width - row_width(lead))), "bold"))
        if not (remark := _remark(holder)) or row_width(first) + 2 + cells(remark[0]) <= width:
            rows.append(row(*first, "  ", *([remark] if remark else [])))
        else:
            rows += [first, *wrap(remark[0], width, remark[1], (" " * min(row_width(lead), width // 3), ""))]
    smaller_bytes = holders.smaller_bytes + sum(each.bytes for each in holders.largest if each not in shown)
    rest = [("in smaller variables", smaller_bytes), ("models and optimizers", holders.model_bytes)]
    rest = [(name, held) for name, held in rest if held]
    rest.append(("no variable found" + " in the time allowed" * holders.is_cut_short, holders.unnamed_bytes))
    return rows + [row(*_figures(held, total, None, "dim"), (name, "dim")) for name, held in rest]


def _remark(holder: Holder) -> Span | None:
    is_growing = (holder.grown_bytes or 0) > 0
    words = [f"grew by {size(holder.grown_bytes)}"] * is_growing + ["an exception's traceback"] * holder.is_exception
    if holder.graph_bytes:
        words.append(f"keeps an autograd graph with {'about ' * holder.is_estimate}{size(holder.graph_bytes)}")
    elif holder.keeps_graph and holder.tensors > 1:
        words.append("keeps autograd graphs")
    return ("; ".join(words), "yellow" if is_growing else "dim") if words else None


def graph_rows(device: DeviceWhy, width: int) -> list[Row]:
    points, columns = device.graph, max(1, width - AXIS_WIDTH)
    cuts = [len(points) * column // columns for column in range(columns + 1)]
    stretches = [points[start : max(stop, start + 1)] for start, stop in pairwise(cuts)]
    plot = Plot(columns, _GRAPH_HEIGHT, max(max(each.reserved_bytes, each.allocated_bytes) for each in points))
    plot.line(plot.levels(max(each.reserved_bytes for each in own) for own in stretches), "")
    highest = max(each.allocated_bytes for each in points)
    for x, own in enumerate(stretches):
        held = max(each.allocated_bytes for each in own)
        plot.column(x, held, "yellow" if held == highest else "cyan")
    span = labelled("over", duration(device.graph_s) if device.graph_s else f"{exact_count(device.events)} events")
    legend = [row(ACTIVATIONS, (" allocated", "dim")), row("─", (" reserved", "dim")), span]
    return [*with_axis(plot.rows(), bare_size(plot.top), bare_size(plot.top / 2)), *legend_rows(legend, width)]
