"""This module makes styled rows of an exact width. Text from outside enters through `clean`, and is never markup."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import groupby, zip_longest

from tuiwatch.render.palette import has_parts, solid

Span = tuple[str, str]
"""A `Span` is text and its style, which is words from bold, dim, reverse, underline and the ANSI colours."""
Row = tuple[Span, ...]

BESIDE_GAP = 3
BLANK: Row = ()
IN_MIB: Row = (("MiB", "dim"),)
"""This stands beside the heading of a table of sizes."""

_DRAWING = "─│┬┴┤╌━■═▪·▁▂▃▄▅▆▇█▓▒░▼▲◀▶▸▾×…→←↑↓≥≤≈°–●○└├╭╮╰╯┃▚▀▬"
_DRAWING_IN_ASCII = "-|+++-=#=*._.,:=+##%+:v^<>>vx~><^v><~ -*o`|..''#ok="
_TO_ASCII = str.maketrans(_DRAWING, _DRAWING_IN_ASCII)
_NARROW = frozenset(_DRAWING).union(map(chr, range(32, 127)))
_UNUSUAL = re.compile(r"[^ -~]")
_SPACE_IN_A_SIZE = re.compile(r"(?<=\d) (?=(?:[KMGT]i)?B\b)")
_GLUE = "\ue000"
"""This stands for a space at which no line may break. Rich breaks at a no-break space, and `clean` escapes this."""
_LONGEST_PARAGRAPH = 20_000
_ESCAPES = {"\n": "\\n", "\r": "\\r", "\t": "\\t", "\x1b": "\\e"}


def clean(text: str) -> str:
    """Return text that a terminal will only print, with its control characters spelled out."""
    if text.isascii() and text.isprintable():
        return text
    # The text is normalised in pieces, since a run of combining marks takes quadratic time.
    pieces = (unicodedata.normalize("NFC", text[start : start + 512]) for start in range(0, len(text), 512))
    return _UNUSUAL.sub(lambda match: _printable(match[0]), "".join(pieces))


def _printable(char: str) -> str:
    category = unicodedata.category(char)
    if category == "Cs":
        return "\ufffd"
    # Terminals disagree on the width of joined and restyled emoji.
    if char in "\u200d\ufe0e\ufe0f" or "\U0001f3fb" <= char <= "\U0001f3ff":
        return ""
    if category == "Zs":
        return " "
    return char if char.isprintable() else _ESCAPES.get(char) or ascii(char)[1:-1]


def cells(text: str) -> int:
    if text.isascii() or _NARROW.issuperset(text):
        return len(text)
    from rich.cells import cell_len  # It is slow to import, and most frames have no unusual character.

    return cell_len(text)


def is_narrow(text: str) -> bool:
    """Tell whether every character takes exactly one cell."""
    return text.isascii() or _NARROW.issuperset(text) or all(cells(char) == 1 for char in set(text))


def crop(text: str, width: int) -> str:
    """Cut the text to at most `width` cells, ending in an ellipsis if anything was cut."""
    if cells(text) <= width:
        return text
    if width <= 0:
        return ""
    if is_narrow(text):
        return text[: width - 1] + "…"
    from rich.cells import set_cell_size

    return set_cell_size(text, width - 1) + "…"


def crop_start(text: str, width: int) -> str:
    """Cut the start of the text instead of its end, for names that differ at their ends."""
    return crop(text[::-1], width)[::-1]


def row(*parts: str | Span) -> Row:
    return tuple([(part, "") if isinstance(part, str) else part for part in parts])


def joined_runs(text: str, styles: Sequence[str]) -> Row:
    """Make a row from text and a style for each of its characters."""
    spans, start = [], 0
    for style, run in groupby(styles):
        end = start + len(list(run))
        spans.append((text[start:end], style))
        start = end
    return tuple(spans)


def row_width(spans: Row) -> int:
    return cells("".join([text for text, _ in spans]))


def fit(spans: Row, width: int) -> Row:
    """Pad or cut the row on the right to exactly `width` cells."""
    room = width - row_width(spans)
    if room >= 0:
        return (*spans, (" " * room, "")) if room else spans
    kept: list[Span] = []
    room = width
    for text, style in spans:
        if cells(text) >= room:
            kept.append((crop(text + "  ", room), style))
            return fit(tuple(kept), width) if width > 0 else BLANK
        kept.append((text, style))
        room -= cells(text)
    return tuple(kept)


def spread(left: Row, right: Row, width: int, fill: Span = (" ", "")) -> Row:
    """Put `left` and `right` at the two ends of a row, or drop `right` if both do not fit."""
    room = width - row_width(left)
    if room - row_width(right) < 1:
        right = BLANK
    return fit((*left, (fill[0] * (room - row_width(right)), fill[1]), *right), width)


def rule(title: str, width: int, aside: Row = BLANK) -> Row:
    """Draw a pane's heading."""
    right = row(" ", *aside, (" ─", "dim")) if aside else BLANK
    return spread(row(("─ ", "dim"), (title, "bold"), " "), right, width, ("─", "dim"))


def restyle(spans: Row, style: str) -> Row:
    return (("".join([text for text, _ in spans]), style),)


def beside(left: Sequence[Row], left_width: int, right: Sequence[Row]) -> list[Row]:
    pairs = zip_longest(left, right, fillvalue=BLANK)
    return [(*fit(one, left_width), (" │ ", "dim"), *other) for one, other in pairs]


def exactly(rows: Sequence[Row], height: int) -> list[Row]:
    return [*rows[: max(0, height)], *[BLANK] * (height - len(rows))]


def wrap(text: str, width: int, style: str = "", lead: Span = ("", "")) -> list[Row]:
    """Wrap a paragraph, whose later lines hang under the text that follows `lead`."""
    indent = cells(lead[0])
    lines = _lines(clean(text[:_LONGEST_PARAGRAPH]) + "…" * (len(text) > _LONGEST_PARAGRAPH), max(2, width - indent))
    return [((" " * indent, "") if number else lead, (line, style)) for number, line in enumerate(lines)]


@lru_cache(maxsize=256)
def _lines(text: str, width: int) -> list[str]:
    if cells(text) <= width:
        return [text]
    from rich.console import Console  # It is slow to import, and most snapshots wrap nothing.
    from rich.text import Text

    lines = Text(_SPACE_IN_A_SIZE.sub(_GLUE, text)).wrap(Console(), width)
    return [line.plain.replace(_GLUE, " ").rstrip(" ") for line in lines]


def flow(items: Iterable[Row], width: int, gap: str = "  ") -> list[Row]:
    """Put as many items on each row as fit."""
    rows: list[Row] = []
    used = 0
    for item in items:
        own = row_width(item)
        if rows and (used := used + len(gap) + own) <= width:
            rows[-1] += ((gap, ""), *item)
        else:
            rows.append(item)
            used = own
    return rows


def labelled(label: str, value: object, style: str = "") -> Row:
    return ((f"{label} ", "dim"), (clean(str(value)), style))


def in_ascii(spans: Row) -> Row:
    return tuple((text if text.isascii() else _ascii(text), style) for text, style in spans)


def _ascii(text: str) -> str:
    return "".join(char if char.isascii() else "?" * cells(char) for char in text.translate(_TO_ASCII))


def finish(rows: Iterable[Row], width: int, ascii_only: bool, colour: bool = False) -> list[Row]:
    """Fit the rows to the width. Turn them into ASCII if that is asked for, or else make bars in colour solid."""
    if ascii_only:
        return [in_ascii(fit(spans, width)) for spans in rows]
    return [_solid_row(spans, width) if colour else fit(spans, width) for spans in rows]


def _solid_row(spans: Row, width: int) -> Row:
    whole = "".join([text for text, _ in spans])
    if not whole.isascii() and has_parts(whole):
        spans = tuple([(solid(text), style) for text, style in spans])
    room = width - cells(whole)
    return (*spans, (" " * room, "")) if room > 0 else fit(spans, width) if room else spans


def plain_text(rows: Iterable[Row], width: int, ascii_only: bool = False) -> str:
    return "".join("".join(text for text, _ in spans).rstrip() + "\n" for spans in finish(rows, width, ascii_only))
