"""Where a device's memory goes, as one stacked bar."""

from tuiwatch.analysis.breakdown import breakdown
from tuiwatch.model.job import Allocator
from tuiwatch.render.charts import bar
from tuiwatch.render.memory import device_name
from tuiwatch.render.text import BLANK, Row, flow, labelled, row, row_width, rule
from tuiwatch.units import short_size, size

# In the order of Breakdown's fields. The glyphs stay distinct in ASCII.
_PARTS = (
    ("parameters", "params", ("▓", "blue")),
    ("buffers", "buf", ("▪", "blue")),
    ("gradients", "grads", ("▒", "magenta")),
    ("optimizer", "optim", ("░", "yellow")),
    ("activations", "act", ("█", "cyan")),
    ("cache", "cache", ("□", "green")),
    ("outside", "outside", ("○", "dim")),
)


def breakdown_rows(device: Allocator, width: int, *, compact: bool = False) -> list[Row]:
    """The bar and its legend. A compact bar is its own heading, and its legend leaves out what is too small to see."""
    parts = list(zip(breakdown(device), _PARTS, strict=True))
    total = sum(amount or 0 for amount, _ in parts)
    title = row(("─ ", "dim"), ("Breakdown ", "bold")) if compact else BLANK
    marks = [(amount or 0, mark) for amount, (_, _, mark) in parts]
    stacked = (*title, *bar(marks, total, max(0, width - row_width(title))))
    if not compact:
        legend = [row(mark, " ", *labelled(name, size(amount))) for amount, (name, _, mark) in parts]
        return [stacked, *flow(legend, width)]
    seen = [(amount, part) for amount, part in parts if amount and amount * width * 4 >= total]
    legend = [row(mark, " ", *labelled(name, short_size(amount))) for amount, (_, name, mark) in seen]
    return [stacked, *min(flow(legend, width), flow(legend, width, " "), key=len)]


def breakdown_pane(device: Allocator, width: int) -> list[Row]:
    outside = breakdown(device).outside
    total = size(device.reserved_bytes + (outside or 0)) + (" reserved" if outside is None else "")
    return [rule(f"Breakdown, {device_name(device)}", width, row((total, "dim"))), *breakdown_rows(device, width)]
