"""This module narrows any pane to the lines that match what the user has typed after `/`."""

from collections.abc import Callable, Iterable, Sequence

from tuiwatch.render.layout import Pane
from tuiwatch.render.text import Row, exactly, row

_NO_MATCH = row((" Nothing matches. Esc clears the filter.", "dim"))


def matches(words: Iterable[str], has: Callable[[str], bool]) -> bool:
    """Tell whether something has every word, and none of those that begin with `!`."""
    return all(not has(word[1:]) if word[0] == "!" else has(word) for word in words if word != "!")


def searched(pane: Pane, search: str) -> Pane:
    """Return the pane with only its matching lines, and with its cursor and its clicks on the same rows."""
    lines: list[Row] = []
    for top in range(0, pane.lines, pane.room):
        lines += exactly(pane.draw(top)[pane.heading :], min(pane.room, pane.lines - top))
    kept = _kept(lines, search.casefold().split())
    heading, rows = pane.draw(0)[: pane.heading], [lines[line] for line in kept] or [_NO_MATCH]
    own = [place for place, line in enumerate(kept) if line in (pane.cursor or ())]

    def click(column: int, line: int) -> str | None:
        return pane.click(column, kept[line]) if 0 <= line < len(kept) else None

    cursor = range(own[0], own[-1] + 1) if own else None
    return Pane(pane.height, lambda top: [*heading, *rows[top:]], len(kept), pane.heading, cursor, click)


def _kept(lines: Sequence[Row], words: Sequence[str]) -> list[int]:
    """Return the lines of each paragraph that matches, under their headings. A heading's words count as theirs."""
    texts = ["".join(text for text, _ in spans).casefold() for spans in lines]
    paragraphs: list[tuple[list[int], list[int]]] = []
    heading: list[int] = []
    for line, (spans, text) in enumerate(zip(lines, texts, strict=True)):
        if text.startswith("─ "):
            heading = [line]
        elif heading == [line - 1] and len(spans) > 3 and all("dim" in style for own, style in spans if own.strip()):
            heading.append(line)  # These are the titles of a table's columns.
        elif paragraphs and len(spans) == 2 and spans[0][0].startswith("  ") and spans[0][0].strip() in ("", "→"):
            paragraphs[-1][1].append(line)
        elif text.strip():
            paragraphs.append((heading, [line]))
    kept: set[int] = set()
    for heading, own in paragraphs:
        if matches(words, " ".join(texts[line] for line in (*heading[:1], *own)).__contains__):
            kept.update(heading, own)
    return sorted(kept)
