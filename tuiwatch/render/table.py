"""Tables that give up their least needed columns as the width shrinks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tuiwatch.render.text import Row, Span, cells, crop, crop_start, fit

T = TypeVar("T")
Cell = str | Span


@dataclass(frozen=True, slots=True)
class Column(Generic[T]):
    title: str
    cell: Callable[[T], Cell] | None = None
    """Gives text, and the column is as wide as its widest."""
    draw: Callable[[T, int], Row] | None = None
    """Fills the width that it is given, in place of `cell`."""
    left: bool = False
    least: int = 0
    """If set, the column shrinks this far before any is dropped."""
    most: int = 1000
    spare: int = 0
    """Columns with the highest number are dropped first; 0 never is."""
    keep_end: bool = False


def table(columns: Sequence[Column[T]], items: Sequence[T], width: int, marked: str = "") -> list[Row]:
    """A heading, then a row an item. The heading named `marked` is the one that sorts."""
    texts = [[_span(column.cell(item)) for item in items] if column.cell else [] for column in columns]
    wanted = [
        min(column.most, max([len(column.title), *(cells(text) for text, _ in own)])) if column.cell else column.most
        for column, own in zip(columns, texts, strict=True)
    ]
    widths, gap = _widths(columns, wanted, width)
    rows: list[list[Span]] = [[] for _ in range(len(items) + 1)]
    for place, room in widths.items():
        column = columns[place]
        end = gap if place != max(widths) else ""
        style = "bold underline" if marked and column.title == marked else "dim"
        rows[0] += [(_align(column.title, column, room), style), (end, "")]
        for number, item in enumerate(items):
            if column.draw:
                rows[number + 1] += [*fit(column.draw(item, room), room), (end, "")]
            else:
                text, style = texts[place][number]
                rows[number + 1].append((_align(text, column, room) + end, style))
    return [tuple(spans) for spans in rows]


def _span(cell: Cell) -> Span:
    return (cell, "") if isinstance(cell, str) else cell


def _align(text: str, column: Column[T], room: int) -> str:
    size = cells(text)
    if size > room:
        text = (crop_start if column.keep_end else crop)(text, room)
        size = cells(text)
    return text + " " * (room - size) if column.left else " " * (room - size) + text


def _widths(columns: Sequence[Column[T]], wanted: list[int], width: int) -> tuple[dict[int, int], str]:
    widths = {
        place: min(wanted[place], column.least or wanted[place])
        for place, column in enumerate(columns)
        if wanted[place]
    }
    for place in sorted(widths, key=lambda place: -columns[place].spare):
        if columns[place].spare and sum(widths.values()) + len(widths) - 1 > width:
            del widths[place]
    room = width - sum(widths.values()) - len(widths) + 1
    # Text is shown whole before a drawing grows.
    for place in widths:
        if columns[place].cell and room > 0:
            extra = min(room, wanted[place] - widths[place])
            widths[place] += extra
            room -= extra
    drawings = [place for place in widths if columns[place].draw]
    roomy = room >= len(widths) - 1 + 8 * len(drawings)
    room -= len(widths) - 1 if roomy else 0
    for done, place in enumerate(drawings):
        extra = max(0, min(room // (len(drawings) - done), wanted[place] - widths[place]))
        widths[place] += extra
        room -= extra
    return widths, "  " if roomy else " "
