"""This module lays out tables that give up their least needed columns as the width shrinks."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Generic, TypeVar

from tuiwatch.model.frozen import frozen
from tuiwatch.render.text import BLANK, Row, Span, cells, crop, crop_start, fit, restyle, row
from tuiwatch.units import UNKNOWN

T = TypeVar("T")
Cell = str | Span | None
"""A cell is None if its figure is unknown, and is then drawn as N/A."""

_NARROWEST = 9
_steady: dict[str, tuple[Sequence[object], tuple[Cell, ...]]] = {}
"""This holds the latest items and cells of each steady column, by its title."""


@frozen
class Column(Generic[T]):
    title: str
    cell: Callable[[T], Cell] | None = None
    """This returns an item's text. The column is as wide as the widest."""
    draw: Callable[[T, int], Row] | None = None
    """This is used in place of `cell`, and fills the width that it is given."""
    left: bool = False
    least: int = 0
    """If this is set, the column shrinks to this width before any column is dropped."""
    most: int = 1000
    spare: int = 0
    """The column with the highest number is dropped first, and one with 0 never is."""
    keep_end: bool = False
    steady: bool = False
    """The cell depends on its frozen item alone, so it is kept for as long as the item keeps its row."""
    indented: bool = False
    """A tree's indent and mark stay when the name is cut."""
    room: int = 0
    """The column wants at least this width, to suit items that are yet to come."""
    if_known: bool = False
    """The column is left out when it would say nothing but N/A."""
    shorter: Callable[[T], str] | None = None
    """This returns the text to show where the cell's own does not fit."""


class Layout(Generic[T]):
    """A `Layout` has column widths that suit the given items, and keeps them for any other item."""

    def __init__(self, columns: Sequence[Column[T]], items: Sequence[T], width: int) -> None:
        self._columns, self._items = columns, items
        self._cells = [_cells_of(column, items) for column in columns]
        wanted = [
            min(column.most, max(len(column.title), column.room, _widest(own))) if column.cell else column.most
            for column, own in zip(columns, self._cells, strict=True)
        ]
        for place, own in enumerate(self._cells):
            if columns[place].if_known and None in own and not any(own):
                wanted[place] = 0
        widths, gap = _widths(columns, wanted, width)
        last = max(widths, default=0)
        self._places = [(place, room, "" if place == last else gap) for place, room in widths.items()]

    def heading(self, marked: str = "") -> Row:
        spans: list[Span] = []
        for place, room, end in self._places:
            column = self._columns[place]
            style = "bold underline" if marked and column.title == marked else "dim"
            spans += [(_align(column.title, room, column.left, column.keep_end, column.indented), style), (end, "")]
        return tuple(spans)

    def title_at(self, cell: int) -> str | None:
        for place, room, end in self._places:
            if (cell := cell - room - len(end)) < 0:
                return self._columns[place].title
        return None

    def row(self, item: T, number: int | None = None) -> Row:
        """Draw one item. `number` is its place among the items that set the widths, if it is one of them."""
        if number is not None:
            return self._drawn([item], [own[number : number + 1] for own in self._cells])[0]
        return self._drawn([item], [(column.cell(item),) if column.cell else () for column in self._columns])[0]

    def rows(self, marked: str = "") -> list[Row]:
        """Return the heading, and then a row for each item. The title `marked` is shown as the one that sorts."""
        return [self.heading(marked), *self._drawn(self._items, self._cells)]

    def _drawn(self, items: Sequence[T], given: Sequence[tuple[Cell, ...]]) -> list[Row]:
        parts: list[Sequence[Row]] = []
        for place, room, end in self._places:
            column = self._columns[place]
            if column.draw:
                parts.append([(*fit(column.draw(item, room), room), (end, "")) for item in items])
            elif column.cell:
                own = given[place]
                if shorter := column.shorter:
                    pairs = zip(items, map(_span, own), strict=True)
                    own = tuple((shorter(item) if cells(text) > room else text, style) for item, (text, style) in pairs)
                parts.append(_aligned(own, room, end, column.left, column.keep_end, column.indented))
        return [sum(pieces, BLANK) for pieces in zip(*parts, strict=True)] if parts else [BLANK] * len(items)


def table(columns: Sequence[Column[T]], items: Sequence[T], width: int) -> list[Row]:
    return Layout(columns, items, width).rows()


def _cells_of(column: Column[T], items: Sequence[T]) -> tuple[Cell, ...]:
    if (cell := column.cell) is None:
        return ()
    if not column.steady:
        return tuple(map(cell, items))
    earlier, kept = _steady.get(column.title, ((), ()))
    own = [old if item is was else cell(item) for item, was, old in zip(items, earlier, kept, strict=False)]
    _, made = _steady[column.title] = tuple(items), (*own, *map(cell, items[len(own) :]))
    return made


def _span(cell: Cell) -> Span:
    return (UNKNOWN, "") if cell is None else (cell, "") if isinstance(cell, str) else cell


# Most columns of a live table hold the same cells as in the frame before.
@lru_cache(maxsize=64)
def _widest(own: tuple[Cell, ...]) -> int:
    return max([cells(_span(cell)[0]) for cell in set(own)], default=0)


@lru_cache(maxsize=64)
def _aligned(own: tuple[Cell, ...], room: int, end: str, *alignment: bool) -> Sequence[Row]:
    return [((_align(text, room, *alignment) + end, style),) for text, style in map(_span, own)]


def _align(text: str, room: int, left: bool, keep_end: bool, indented: bool) -> str:
    size = cells(text)
    if size > room:
        lead = min(room, len(text) - len(text.lstrip(" +-"))) if indented else 0
        text = text[:lead] + (crop_start if keep_end else crop)(text[lead:], room - lead)
        size = cells(text)
    return text + " " * (room - size) if left else " " * (room - size) + text


def _widths(columns: Sequence[Column[T]], wanted: list[int], width: int) -> tuple[dict[int, int], str]:
    widths = {at: min(wanted[at], each.least or wanted[at]) for at, each in enumerate(columns) if wanted[at]}
    for place in sorted(widths, key=lambda place: -columns[place].spare):
        if columns[place].spare and sum(widths.values()) + len(widths) - 1 > width:
            del widths[place]
    room = width - sum(widths.values()) - len(widths) + 1
    # With nothing left to drop, what can shrink goes on shrinking, the widest first.
    while room < 0 and (flexible := [place for place in widths if columns[place].least and widths[place] > _NARROWEST]):
        widths[max(flexible, key=widths.__getitem__)] -= 1
        room += 1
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


def cursor_row(spans: Row, on: bool, width: int) -> Row:
    return restyle(fit(row("▸", *spans), width), "reverse") if on else ((" ", ""), *spans)
