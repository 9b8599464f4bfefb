"""These widgets show a page's panes through Textual's Line API, and draw their scrollbars."""

from collections.abc import Callable
from functools import cache

from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment, Segments
from rich.style import Style
from textual import events
from textual.geometry import Region, Size
from textual.scroll_view import ScrollView
from textual.scrollbar import ScrollBarRender
from textual.strip import Strip
from textual.widget import Widget

from tuiwatch.cli.preferences import Preferences
from tuiwatch.commands.monitor.terminal import Piece, shown_words
from tuiwatch.commands.monitor.workarounds import changed_cells
from tuiwatch.render.layout import Pane, still
from tuiwatch.render.text import Row, exactly, finish
from tuiwatch.units import sizes_in_mib

_DOUBLE_CLICK_S = 1.0


class PaneView(Widget):
    def __init__(self, name: str, preferences: Preferences, clicked: Callable[[str, bool], None]) -> None:
        """Make an empty pane. `clicked` is given each click's action, and whether it was a double click."""
        super().__init__(id=name)
        self._preferences, self._clicked = preferences, clicked
        self.pane, self.top = still([]), 0
        self._width, self._clicked_at = 0, 0.0
        self.rows: list[Row] = []

    @property
    def _has_terminal_colours(self) -> bool:
        return self.app.current_theme.ansi

    def show(self, pane: Pane, width: int, *, follow: bool, changes: list[Piece] | None) -> None:
        """Show the pane. Given `changes`, add the cells that differ to it, and do not ask Textual to paint."""
        if changes is not None and not pane.height:
            return
        if pane.height != self.pane.height:
            self.styles.height, self.display = pane.height, pane.height > 0
        self.pane, self._width, old = pane, width, self.rows
        self._draw()
        if changes is None or len(old) != len(self.rows):
            self.refresh()
        elif old != self.rows and self._has_terminal_colours:
            changes += changed_cells(old, self.rows, self.region.offset)
        elif old != self.rows:
            self.refresh(*(Region(0, y, width, 1) for y, row in enumerate(self.rows) if row != old[y]))

    @sizes_in_mib()
    def _draw(self) -> None:
        rows = exactly(self.pane.draw(self.top), self.pane.height) if self.pane.height else []
        self.rows = finish(rows, self._width, self._preferences.ascii_only, self._preferences.colour)

    def render_line(self, y: int) -> Strip:
        colour, spans = self._preferences.colour, self.rows[y] if y < len(self.rows) else ()
        strip = Strip([Segment(text, _style(style, colour)) for text, style in spans])
        strip = strip.adjust_cell_length(self.size.width, Style.null())
        return strip if self._has_terminal_colours else strip.apply_style(self.rich_style)

    def render_lines(self, crop: Region) -> list[Strip]:
        if not self._has_terminal_colours:
            return super().render_lines(crop)
        # The inherited method would keep lines that have since gone straight to the terminal.
        return [self.render_line(y).crop_extend(crop.x, crop.right, None) for y in crop.line_range]

    def on_click(self, event: events.Click) -> None:
        line = event.y - self.pane.heading
        # The first of two clicks may have closed something that lay above.
        twice, self._clicked_at = event.chain == 2 and event.time - self._clicked_at < _DOUBLE_CLICK_S, event.time
        if event.button == 1 and (action := self.pane.click(event.x, line if line < 0 else line + self.top)):
            self._clicked(action, twice)


class ListView(PaneView, ScrollView, can_focus=False, inherit_bindings=False):
    """A `ListView` is a pane that scrolls under its heading."""

    @property
    def max_scroll_y(self) -> int:
        # This is known before Textual's layout, so that a key right after a page opens is not lost.
        return self.pane.last_top

    def show(self, pane: Pane, width: int, *, follow: bool, changes: list[Piece] | None) -> None:
        """Show the pane. Only `follow` brings back a cursor that the wheel has scrolled out of sight."""
        follow = follow or self.pane.top_with_cursor(self.top) == self.top
        self.top = pane.top_with_cursor(self.top) if follow else min(self.top, pane.last_top)
        super().show(pane, width, follow=follow, changes=changes)
        if (whole := Size(0, pane.height + pane.last_top)) != self.virtual_size:
            self.virtual_size = whole
        if self.top != round(self.scroll_y):
            self.scroll_to(y=self.top, animate=False, force=True)

    def scroll_lines(self, by: int) -> None:
        self.scroll_to(y=self.top + by, animate=False, force=True)

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        if round(new_value) != self.top:
            self.top = round(new_value)
            self._draw()


@cache
def _style(style: str, colour: bool) -> Style:
    return Style.parse(" ".join(shown_words(style, colour)) or "none")


class LineBar(ScrollBarRender):
    """A `LineBar` is a scrollbar of lines. Textual's own needs background colours, which some terminals lack."""

    THUMB, TRACK = "┃", "│"

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        height, hidden = options.height or console.height, self.virtual_size - self.window_size
        length = max(1, height * self.window_size // max(1, self.virtual_size))
        start = round((height - length) * self.position / max(1, hidden))
        base = console.get_style(self.style)
        parts = ((self.TRACK, "scroll_up", start), (self.THUMB, "grab", length), (self.TRACK, "scroll_down", height))
        cells = [
            Segment(glyph, base + Style(dim=glyph == self.TRACK, meta={"@mouse.down": action}))
            for glyph, action, count in parts
            for _ in range(count)
        ]
        yield Segments(cells[:height], new_lines=True)


class AsciiBar(LineBar):
    THUMB, TRACK = "#", "|"
