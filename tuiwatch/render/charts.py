"""This module draws bars, sparklines and graphs."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from tuiwatch.render.palette import EMPTY
from tuiwatch.render.text import Row, Span, flow, joined_runs

AXIS_WIDTH = 6
_EIGHTHS = " ▁▂▃▄▅▆▇█"


def load_style(fraction: float) -> str:
    return "green" if fraction < 0.75 else "yellow" if fraction < 0.92 else "red"


def bar(parts: Sequence[tuple[float, Span]], total: float, width: int, rest: Span = EMPTY) -> Row:
    """Draw the parts of a total, end to end. If anything is in use, at least one cell is filled."""
    spans: list[Span] = []
    running, drawn = 0.0, 0
    for amount, (glyph, style) in parts:
        if amount > 0 and total > 0:
            running += amount
            end = min(width, max(1, round(width * running / total)))
            spans.append((glyph * (end - drawn), style))
            drawn = end
    return (*spans, (rest[0] * (width - drawn), rest[1]))


def sparkline(percents: Sequence[int | None], width: int, style: str) -> Row:
    """Draw the newest values, with a gap for an unknown one. 0 still shows, and 100 keeps clear of the row above."""
    return (("".join(map(_spark, percents[-width:])).rjust(width), style),)


@lru_cache(maxsize=128)
def _spark(percent: int | None) -> str:
    return " " if percent is None else _EIGHTHS[1 + round(min(100, max(0, percent)) * 0.05)]


class Plot:
    """A `Plot` is a grid of cells, in which a value stands as high as its share of `top`."""

    def __init__(self, width: int, height: int, top: float) -> None:
        self.width, self.height, self.top = max(1, width), max(1, height), max(1.0, top)
        self._glyphs = [[" "] * self.width for _ in range(self.height)]
        self._styles = [[""] * self.width for _ in range(self.height)]

    def level(self, value: float) -> int:
        """Return the row, counted from the bottom, in which `value` ends."""
        return max(0, (self._eighths(value) - 1) // 8)

    def levels(self, values: Iterable[float | None]) -> list[int | None]:
        series = list(values)
        known = {value: None if value is None else self.level(value) for value in set(series)}
        return [known[value] for value in series]

    def column(self, x: int, value: float, style: str) -> None:
        whole, part = divmod(self._eighths(value), 8)
        for y in range(whole):
            self._glyphs[y][x], self._styles[y][x] = "█", style
        if part:
            self.put(x, whole, (_EIGHTHS[part], style))

    def line(self, levels: Sequence[int | None], style: str, stroke: str = "─") -> None:
        """Draw a line through these rows, ending at the right edge. Only a solid line joins its steps."""
        last = None
        for x, y in enumerate(levels, self.width - len(levels)):
            if y is not None and last is not None and y != last and stroke == "─":
                for between in range(min(y, last) + 1, max(y, last)):
                    self.put(x, between, ("│", style))
                self.put(x, last, ("╯" if y > last else "╮", style))
                self.put(x, y, ("╭" if y > last else "╰", style))
            elif y is not None:
                self.put(x, y, (stroke, style))
            last = y

    def put(self, x: int, y: int, mark: Span) -> None:
        if 0 <= x < self.width and 0 <= y < self.height:
            self._glyphs[y][x], self._styles[y][x] = mark

    def write(self, x: int, y: int, text: str, style: str) -> None:
        """Write text, each of whose characters must be one cell wide."""
        for offset, char in enumerate(text):
            self.put(x + offset, y, (char, style))

    def rows(self) -> list[Row]:
        return [joined_runs("".join(self._glyphs[y]), self._styles[y]) for y in reversed(range(self.height))]

    def _eighths(self, value: float) -> int:
        return 0 if value <= 0 else min(self.height * 8, max(1, round(value / self.top * self.height * 8)))


def with_axis(rows: Sequence[Row], top: str, middle: str, above: int = 0) -> list[Row]:
    """Put a labelled axis on the left of the rows. The label `top` has `above` rows over it."""
    labels = {above + (len(rows) - above) // 2: middle} if len(rows) >= 6 else {}
    labels |= {len(rows) - 1: "0", above: top}
    # A label of six digits takes the place of its tick.
    ticks = {y: f"{label}┤".rjust(AXIS_WIDTH)[:AXIS_WIDTH] for y, label in labels.items()}
    return [((ticks.get(y, "│".rjust(AXIS_WIDTH)), "dim"), *spans) for y, spans in enumerate(rows)]


def legend_rows(entries: Iterable[Row], width: int) -> list[Row]:
    """Return a legend, indented because a line's stroke at the left edge would look like a heading's."""
    return [((" " * AXIS_WIDTH, ""), *spans) for spans in flow(entries, width - AXIS_WIDTH)]
