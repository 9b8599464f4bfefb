"""Styled rows as terminal escapes: a whole screen, or only the cells that changed."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from itertools import groupby

from rich.cells import get_character_cell_size

from tuiwatch.render.text import Row

_ATTRIBUTES = {"bold": "1", "dim": "2", "underline": "4", "reverse": "7"}
_COLOURS = {"red": "31", "green": "32", "yellow": "33", "blue": "34", "magenta": "35", "cyan": "36"}
_CODES = _ATTRIBUTES | _COLOURS
# Moving the cursor costs more than sending this many unchanged cells again.
_LONGEST_GAP = 2

_Piece = tuple[int, int, Row]
"""A line, a column, and what to draw from there."""


def shown_words(style: str, colour: bool) -> list[str]:
    return [word for word in style.split() if word in (_CODES if colour else _ATTRIBUTES)]


def whole_screen(rows: Sequence[Row], colour: bool) -> str:
    return _draw(((y, 0, row) for y, row in enumerate(rows)), colour)


def changed_cells(old: Sequence[Row], new: Sequence[Row], colour: bool) -> str:
    """What turns one screen into another of the same size."""
    lines = enumerate(zip(old, new, strict=True))
    return _draw((piece for y, (was, now) in lines if was != now for piece in _changes(y, was, now)), colour)


def _changes(y: int, old: Row, new: Row) -> Iterator[_Piece]:
    before, after = _cells(old), _cells(new)
    if before is None or after is None:
        yield y, 0, new
        return
    runs: list[list[int]] = []
    for x in [x for x, (was, now) in enumerate(zip(before, after, strict=False)) if was != now]:
        if runs and x - runs[-1][1] <= _LONGEST_GAP:
            runs[-1][1] = x + 1
        else:
            runs.append([x, x + 1])
    for start, end in runs:
        spans = groupby(after[start:end], lambda cell: cell[1])
        yield y, start, tuple(("".join(character for character, _ in cells), style) for style, cells in spans)


def _cells(row: Row) -> list[tuple[str, str]] | None:
    """Each cell's character and style, or None if a character is wide or combines with another."""
    if not all(text.isascii() or _is_narrow(text) for text, _ in row):
        return None
    return [(character, style) for text, style in row for character in text]


@lru_cache(maxsize=256)
def _is_narrow(text: str) -> bool:
    return all(get_character_cell_size(character) == 1 for character in set(text))


def _draw(pieces: Iterable[_Piece], colour: bool) -> str:
    parts = []
    pen = plain = _pen("", colour)
    for y, x, spans in pieces:
        parts.append(f"\x1b[{y + 1};{x + 1}H")
        for text, style in spans:
            if (wanted := _pen(style, colour)) != pen:
                parts.append(pen := wanted)
            parts.append(text)
    if pen != plain:
        parts.append(plain)
    return "".join(parts)


@cache
def _pen(style: str, colour: bool) -> str:
    return "\x1b[0" + "".join(f";{_CODES[word]}" for word in shown_words(style, colour)) + "m"
