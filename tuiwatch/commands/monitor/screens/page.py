"""This module holds the base of every screen, and the base of the app, which is all that screens know of it."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, ClassVar, TypeVar

from textual import events
from textual.actions import parse
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen

from tuiwatch.commands.monitor.bars import WAITING, Place, State, tabs_and_footer, time_facts, with_bars
from tuiwatch.commands.monitor.keymap import KeyGroup, Keymap, is_enabled
from tuiwatch.commands.monitor.state import ClusterState
from tuiwatch.commands.monitor.terminal import Piece
from tuiwatch.commands.monitor.widgets import ListView, PaneView
from tuiwatch.commands.monitor.workarounds import TerminalLink
from tuiwatch.render.layout import Page, document, still
from tuiwatch.render.search import searched
from tuiwatch.render.text import Row
from tuiwatch.units import sizes_in_mib

if TYPE_CHECKING:
    from tuiwatch.commands.monitor.inputs import FilterBar

PROCESS_WORDS = "gpu:3, user:NAME, type:C, any word, or !word"
_NO_PANE = still([])
_View = TypeVar("_View", bound=PaneView)


def bindings(keymap: Keymap) -> list[BindingType]:
    """Bind the keys with priority, so that Textual finishes one key's action before it looks at the next key."""
    keys = (key for group in keymap for key in group.keys)
    return [
        Binding(name, key.action.format(name), key.meaning, priority=True) for key in keys for name in key.names.split()
    ]


class PageApp(App[None]):
    """A `PageApp` is all that a screen may ask of the app. Its subclass, `MonitorApp`, knows which screens exist."""

    def __init__(self, cluster: ClusterState, link: TerminalLink | None) -> None:
        super().__init__(driver_class=link.driver() if link else None)
        self.cluster, self.preferences, self._link = cluster, cluster.preferences, link
        self.message = ""
        """This is shown above the footer until the next key."""
        self.has_drawn = False
        """This is false until a frame is on a page. Keys wait for that, since they have nothing to act on."""
        self.help_first: KeyGroup | None = None

    @property
    def is_stalled(self) -> bool:
        return self._link is not None and self._link.terminal.stalled

    def send_changes(self, pieces: list[Piece]) -> None:
        if self._link:
            self._link.send_changes(pieces, colour=self.preferences.colour)

    @abstractmethod
    def wake(self) -> None:
        """Ask for one drawing, however many frames or keys come before it. Any thread may call this."""

    @abstractmethod
    def clicked(self, screen: "PageScreen", action: str, twice: bool) -> None:
        """Run a click's action, in its turn among the keys. A double click on a row does what Enter does."""

    @abstractmethod
    def place_of(self, screen: "PageScreen") -> Place:
        """Return the names of the screen's tab and of its home's."""

    @abstractmethod
    async def open_page(self, name: str, opener: "PageScreen") -> None:
        """Open the page of that name, or close it if `opener` is that page."""

    @abstractmethod
    async def open_jobs(self) -> None:
        """Show the distributed jobs, or the ranks if there is only one job."""

    @abstractmethod
    async def open_palette(self) -> None:
        """Open the command palette."""


class PageScreen(Screen[None], inherit_bindings=False):
    """A `PageScreen` shows a page's panes, and answers the keys of its keymap.

    A subclass that shows scrolling text defines `rows`. Any other names its panes, and defines `body`.
    """

    AUTO_FOCUS = ""
    KEYS: ClassVar[Keymap] = ()
    LISTS: ClassVar[tuple[str, ...]] = ("body",)
    OTHER_PANES: ClassVar[tuple[str, ...]] = ()
    HELP_FIRST: ClassVar[KeyGroup | None] = None
    HOLDS_PAGES: ClassVar[bool] = False
    """If this is true, other pages open on top of this one, and not in its place."""
    FILTERS_PROCESSES: ClassVar[bool] = False
    """If this is true, the page applies `search` to its processes. Otherwise `search` chooses among its lines."""
    app: PageApp

    def __init__(self, state: State) -> None:
        super().__init__()
        self.state = state
        self.lists = {name: self._new_view(ListView, name) for name in self.LISTS}
        self.views: dict[str, PaneView] = {}
        self._shape: object = None
        self.search = ""
        self._typing: tuple[FilterBar, Callable[[str], None]] | None = None
        self._matches: list[str] = []
        """These actions select the rows that match `search`."""
        self._match: str | None = None
        """This is the one among them whose row has the cursor."""

    def compose(self) -> ComposeResult:
        return self.panes("title", "tabs", "findings", *self.LISTS, *self.OTHER_PANES, "time", "message", "footer")

    def panes(self, *names: str) -> list[PaneView]:
        self.views = {name: self.lists.get(name) or self._new_view(PaneView, name) for name in names}
        return list(self.views.values())

    def _new_view(self, kind: type[_View], name: str) -> _View:
        return kind(name, self.app.preferences, partial(self.app.clicked, self))

    def rows(self, width: int, height: int) -> list[Row]:
        raise NotImplementedError

    def body(self, width: int, height: int) -> Page:
        # The last column is the scrollbar's.
        return {"body": document(self.rows(max(0, width - 1), height), height)}

    def facts(self) -> set[str]:
        """Return the conditions that hold now, as the keymap's `needs` and `suits` name them."""
        holding = {
            "earlier page": self.app.screen_stack[0] is not self,
            "typing": self._typing,
            "search": self.search,
            "matches": self.search and self._matches,
        }
        return {name for name, holds in holding.items() if holds} | time_facts(self.state)

    def page(self, width: int, height: int) -> Page:
        facts, place = frozenset(self.facts()), self.app.place_of(self)
        bars = tabs_and_footer(self.KEYS, facts, place, width, self.app.size.height, self.state.paused)
        body = self._matching_body if self.search and not self.FILTERS_PROCESSES else self.body
        message = self.app.message or (f"Filter: {self.search}" if self.search and not self._typing else "")
        return with_bars(self.state, body, bars, message if self.is_active else "", width, height)

    def _matching_body(self, width: int, height: int, *, may_select: bool = True) -> Page:
        """Return the body with only the lines that match, and put the cursor on one of them if it has a cursor."""
        page = self.body(width, height)
        self._matches, self._match = [], None
        for name in (name for name in self.LISTS if name in page and page[name].lines):
            pane = page[name] = searched(page[name], self.search)
            for line in range(pane.lines):
                if (action := pane.click(1, line)) and action.startswith("select"):
                    self._matches += [] if action in self._matches[-1:] else [action]
                    self._match = action if line in (pane.cursor or ()) else self._match
        if self._matches and self._match is None and may_select:
            self.action_next_match(0)
            return self._matching_body(width, height, may_select=False)
        return page

    def page_size(self) -> tuple[int, int]:
        width, height = self.app.size
        return width, max(0, height - bool(self._typing))

    @sizes_in_mib()
    def draw(self, *, follow: bool = False, whole: bool = False) -> None:
        """Draw the page. `follow` brings the cursor back into sight, and `whole` repaints every cell."""
        width, height = self.page_size()
        page = self.page(width, height) if self.app.cluster.has_frames else {"title": still([WAITING])}
        shape = width, height, [page.get(name, _NO_PANE).height for name in self.views]
        changes: list[Piece] | None = [] if shape == self._shape and self.is_active and not whole else None
        self._shape = shape
        for name, view in self.views.items():
            view.show(page.get(name, _NO_PANE), width, follow=follow, changes=changes)
        if changes:
            self.app.send_changes(changes)
        if self.app.cluster.has_frames and not self.app.has_drawn:
            self.app.has_drawn = True
            self.app.wake()

    def on_mount(self) -> None:
        self.draw(whole=True)

    def on_screen_resume(self) -> None:
        self.draw(whole=True)

    def on_resize(self) -> None:
        self.draw(whole=True)

    def after_input(self, event: events.Key | events.Paste) -> None:
        """React to a key or a paste once it has been handled, and before the next one is."""
        if self._typing:
            bar, apply = self._typing
            apply(bar.input.value)

    async def start_typing(self, text: str, example: str, apply: Callable[[str], None]) -> None:
        from tuiwatch.commands.monitor.inputs import FilterBar  # It costs a megabyte, and is seldom needed.

        bar = FilterBar(text, example)
        self._typing = bar, apply
        self.draw()
        await self.mount(bar, before="#footer")
        self.set_focus(bar.input, scroll_visible=False)

    async def action_filter(self) -> None:
        example = PROCESS_WORDS if self.FILTERS_PROCESSES else "any word on this page, or !word"
        await self.start_typing(self.search, example, self.action_search)

    def action_search(self, search: str) -> None:
        if search.strip() != self.search:
            self.search = search.strip()
            # Keys that come at once must find the cursor on a match.
            self.draw(follow=True)

    def action_next_match(self, by: int) -> None:
        place = self._matches.index(self._match) + by if self._match else 0
        self._match = self._matches[max(0, min(place, len(self._matches) - 1))]
        _, name, arguments = parse(self._match)
        getattr(self, f"action_{name}")(*arguments)

    def action_move_in_filter(self, by: int) -> None:
        (self.action_next_match if "matches" in self.facts() else self.action_move)(by)

    async def action_keep_filter(self) -> None:
        if self._typing:
            bar, self._typing = self._typing[0], None
            self.set_focus(None)
            await bar.remove()

    async def action_drop_filter(self) -> None:
        if self._typing:
            self._typing[1]("")
        await self.action_keep_filter()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        keys = [key for group in self.KEYS for key in group.keys if parse(key.first_action)[1] == action]
        facts = self.facts()
        return any(is_enabled(key, facts) for key in keys) if keys else "typing" not in facts

    @property
    def current_list(self) -> ListView:
        return self.lists[self.LISTS[0]]

    def action_move(self, by: int) -> None:
        self.current_list.scroll_lines(by)

    def action_page(self, pages: int) -> None:
        """Scroll by whole pages, while the cursor keeps its place on the screen."""
        view = self.current_list
        if view.pane.cursor is not None:
            view.scroll_lines(pages * view.pane.room)
        self.action_move(pages * self.page_length())

    def page_length(self) -> int:
        return self.current_list.pane.room

    def action_back(self) -> None:
        self.app.pop_screen()

    async def action_open(self, name: str) -> None:
        await self.app.open_page(name, self)

    async def action_palette(self) -> None:
        await self.app.open_palette()

    def action_pause(self) -> None:
        self.state.toggle_pause()

    def snapshot(self) -> str:
        return self.state.snapshot(ascii_only=self.app.preferences.ascii_only)

    def action_snapshot(self) -> None:
        try:
            path = self.app.cluster.save_snapshot(self.snapshot())
            self.app.message = f"Saved {path}"
        except OSError as error:
            self.app.message = f"Could not save the snapshot: {error.strerror or error}"

    def action_travel(self, key: str) -> None:
        self.app.message = self.state.travel(key)

    action_rewind = action_travel

    def action_play(self) -> None:
        self.action_travel(" ")
