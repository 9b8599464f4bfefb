"""The Textual app decides which screen is open, when it is drawn, and in which order keys are handled."""

import asyncio
import contextvars
import os
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from textual import events
from textual.app import SystemCommand
from textual.screen import Screen
from textual.scrollbar import ScrollBar
from textual.theme import Theme
from textual.widget import Widget

from tuiwatch.cli.preferences import TERMINAL_THEME
from tuiwatch.commands.monitor.bars import Place
from tuiwatch.commands.monitor.keymap import APP, Key, offered
from tuiwatch.commands.monitor.screens.asking import JobStacksScreen, StacksScreen, WhyScreen
from tuiwatch.commands.monitor.screens.details import (
    EnvironmentScreen,
    GpuScreen,
    LayersScreen,
    PeaksScreen,
    ProcessScreen,
    ProcessTreeScreen,
)
from tuiwatch.commands.monitor.screens.host import FindingsScreen, HelpScreen, UsersScreen
from tuiwatch.commands.monitor.screens.overviews import (
    ClusterFindingsScreen,
    ClusterHelpScreen,
    HostsScreen,
    OverviewScreen,
    RanksScreen,
)
from tuiwatch.commands.monitor.screens.page import PageApp, PageScreen, bindings
from tuiwatch.commands.monitor.state import ClusterState
from tuiwatch.commands.monitor.widgets import AsciiBar, LineBar
from tuiwatch.commands.monitor.workarounds import TerminalLink
from tuiwatch.render.text import clean, in_ascii, row

HOST_PAGES: dict[str, type[PageScreen]] = {
    "gpu": GpuScreen,
    "process": ProcessScreen,
    "layers": LayersScreen,
    "peaks": PeaksScreen,
    "why": WhyScreen,
    "stacks": StacksScreen,
    "tree": ProcessTreeScreen,
    "environment": EnvironmentScreen,
    "findings": FindingsScreen,
    "users": UsersScreen,
    "help": HelpScreen,
}
CLUSTER_PAGES: dict[str, type[PageScreen]] = {
    "findings": ClusterFindingsScreen,
    "help": ClusterHelpScreen,
    "stacks": JobStacksScreen,
}
_HOMES: dict[type, str] = {OverviewScreen: "overview", HostsScreen: "hosts", RanksScreen: "ranks"}
_TAB_NAMES: dict[type, str] = {page: name for name, page in (*HOST_PAGES.items(), *CLUSTER_PAGES.items())}
_TAB_NAMES |= {**_HOMES, GpuScreen: "details", ProcessScreen: "details", EnvironmentScreen: "env"}
_LONGEST_PASTE = 200
_THEME_COLOURS = (
    "primary",
    "secondary",
    "warning",
    "error",
    "success",
    "accent",
    "foreground",
    "background",
    "surface",
    "panel",
)
_THEME_VARIABLES = ("ansi-background", "ansi-foreground", "block-cursor-foreground", "block-cursor-background")
_OWN_COLOURS: dict[str, Any] = dict.fromkeys(_THEME_COLOURS, "ansi_default")
_TERMINAL_THEME = Theme(
    TERMINAL_THEME, ansi=True, variables=dict.fromkeys(_THEME_VARIABLES, "ansi_default"), **_OWN_COLOURS
)


class MonitorApp(PageApp, inherit_bindings=False):
    CSS_PATH = "app.tcss"
    BINDINGS = bindings((APP,))
    ALLOW_SELECT = False
    ENABLE_COMMAND_PALETTE = False  # The keymap opens the palette.

    def __init__(
        self, cluster: ClusterState, link: TerminalLink | None = None, must_stop: Callable[[], bool] = lambda: False
    ) -> None:
        # The preferences already obey NO_COLOR, which Textual would take to mean black on black.
        os.environ.pop("NO_COLOR", None)
        super().__init__(cluster, link)
        self.failure: BaseException | None = None
        self._must_stop = must_stop
        # Mounting starts the first drawing, so `wake` schedules nothing before there is a loop.
        self._draw_due, self._follow_cursor, self._quitting = True, False, False
        self._early_input: list[events.Key | events.Paste] = []
        self.animation_level = "none"
        self.register_theme(_TERMINAL_THEME)
        self.theme = self.preferences.theme if self.preferences.colour else TERMINAL_THEME
        self.set_class(self.preferences.ascii_only, "ascii", update=False)
        ScrollBar.renderer = AsciiBar if self.preferences.ascii_only else LineBar

    def get_default_screen(self) -> PageScreen:
        return OverviewScreen(self.cluster.only) if self.cluster.only else HostsScreen(self.cluster)

    def on_mount(self) -> None:
        loop = self._event_loop = asyncio.get_running_loop()
        self._app_context = contextvars.copy_context()
        self.theme_changed_signal.subscribe(self, lambda _: self._draw(whole=True))
        if self._link:
            self._link.on_drained = self.wake
            loop.set_exception_handler(self._fail)
            loop.add_signal_handler(signal.SIGTSTP, partial(self.action_to_shell, whole_group=False))
            loop.add_signal_handler(signal.SIGCONT, self.action_redraw)
            loop.add_signal_handler(signal.SIGWINCH, self.action_redraw)
            self._announce_size(self._link)
        loop.call_soon(self._catch_up)

    def wake(self) -> None:
        if not self._draw_due:
            self._draw_due = True
            # The loop may have closed.
            with suppress(RuntimeError):
                self._event_loop.call_soon_threadsafe(self._catch_up, context=self._app_context)

    def _catch_up(self) -> None:
        self._draw_due = False
        self.cluster.take_arrivals()
        if self._must_stop():
            self._quit()
        elif not self.is_stalled:
            self._take_notices()
            self._draw()
        if self._early_input and self.has_drawn:
            self.call_later(self._handle_early_input)

    def _take_notices(self) -> None:
        while self.cluster.notices:
            self.message, rings = self.cluster.notices.popleft()
            if rings and self._link:
                self._link.terminal.ring()

    async def _handle_early_input(self) -> None:
        while self._early_input and not self._quitting:
            await self._handle_input(self._early_input.pop(0))

    def _draw(self, *, whole: bool = False) -> None:
        """Draw the top screen and, if that is a dialog, the page behind it."""
        follow, self._follow_cursor = self._follow_cursor, False
        for screen in reversed(self.screen_stack):
            if isinstance(screen, PageScreen) and screen.is_mounted and not self._quitting:
                screen.draw(follow=follow, whole=whole)
            if not screen.is_modal:
                break

    async def on_event(self, event: events.Event) -> None:
        if not isinstance(event, events.Key | events.Paste) or event.is_forwarded:
            await super().on_event(event)
            if isinstance(event, events.MouseScrollDown | events.MouseScrollUp):
                for widget, _ in list(self.screen.get_widgets_at(event.x, event.y))[:1]:
                    await _wait_until_handled(widget)
        elif self.has_drawn and not self._early_input:
            await self._handle_input(event)
        elif isinstance(event, events.Key) and event.key == "q" and not self._has_early_filter():
            self._quit()
        elif isinstance(event, events.Key) and any(event.key == key.names for key in APP.keys):
            await super().on_event(event)
        else:
            self._early_input.append(event)

    def _has_early_filter(self) -> bool:
        return any(isinstance(each, events.Key) and each.character == "/" for each in self._early_input)

    async def _handle_input(self, event: events.Key | events.Paste) -> None:
        """Handle one key to its end, since a slow link delivers many at once and each may depend on the last."""
        if isinstance(event, events.Paste):
            event = events.Paste(clean(" ".join(event.text[:_LONGEST_PASTE].splitlines())))
        screen, self.message = self.screen, ""
        await super().on_event(event)
        if event.is_forwarded and self.focused:
            await _wait_until_handled(self.focused)
        if screen is self.screen and isinstance(screen, PageScreen):
            screen.after_input(event)
        self._follow_cursor = True
        self.wake()

    def clicked(self, screen: PageScreen, action: str, twice: bool) -> None:
        enter = (key for key in self._offered(screen) if key.names == "enter")
        opening = next(enter, None) if twice and action.startswith("select") else None
        self.call_later(self._perform, screen, opening.action if opening else action)

    async def _perform(self, screen: Screen[Any], action: str) -> None:
        if screen is self.screen and self.has_drawn:
            self.message, self._follow_cursor = "", True
            if action != "drop_filter":
                await self.run_action("keep_filter", screen)
            await self.run_action(action, screen)
            self.wake()

    def _offered(self, screen: Screen[Any]) -> list[Key]:
        return list(offered(screen.KEYS, screen.facts())) if isinstance(screen, PageScreen) else []

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for key in self._offered(screen):
            if not key.action.startswith(("move", "page", "palette")) and "{}" not in key.action:
                title = row(f"{key.meaning[0].upper()}{key.meaning[1:]}  ({key.label})")
                text = (in_ascii(title) if self.preferences.ascii_only else title)[0][0].replace("[", "\\[")
                yield SystemCommand(text, "", partial(self._perform, screen, key.first_action))
        if self.preferences.colour:
            yield SystemCommand("Theme: choose the colours", "", partial(self.open_palette, themes=True))

    async def open_palette(self, *, themes: bool = False) -> None:
        from textual.theme import ThemeProvider

        from tuiwatch.commands.monitor.inputs import Palette

        placeholder = f"Type a {'theme' if themes else 'command'}'s name"
        await self.push_screen(Palette([ThemeProvider] if themes else None, placeholder=placeholder))

    def place_of(self, screen: PageScreen) -> Place:
        kinds = [type(each) for each in (*self.screen_stack, screen)]
        home = next(_HOMES[kind] for kind in reversed(kinds) if kind in _HOMES)
        # The screens of past jobs are imported late, and so are not listed.
        return Place(home, _TAB_NAMES.get(type(screen), "jobs"))

    async def open_page(self, name: str, opener: PageScreen) -> None:
        if name == "home":
            page = type(opener)
        elif name != "jobs":
            page = (CLUSTER_PAGES if opener.state is self.cluster else HOST_PAGES)[name]
        elif self.cluster.is_replay:
            self.message = "Your own jobs are no part of a recording. To list them, run: tuiwatch jobs"
            return
        else:
            from tuiwatch.commands.monitor.screens.jobs import JobsScreen  # Its imports would slow the start.

            page = JobsScreen
        self.help_first = opener.HELP_FIRST
        while isinstance(self.screen, PageScreen) and not self.screen.HOLDS_PAGES:
            self.pop_screen()
        if type(opener) is not page:
            await self.push_screen(page(opener.state))

    async def open_jobs(self) -> None:
        cluster = self.cluster
        if not (jobs := cluster.summary.jobs):
            self.message = "No distributed job is running."
            return
        while len(self.screen_stack) > 1:
            self.pop_screen()
        cluster.cursor, cluster.job_key, cluster.rank = len(cluster.summary.nodes), jobs[0].key, 0
        if len(jobs) == 1:
            await self.push_screen(RanksScreen(cluster))
        elif cluster.only:
            await self.push_screen(HostsScreen(cluster))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return self._link is not None or action not in ("redraw", "to_shell")

    async def action_quit(self) -> None:
        self._quit()

    def _quit(self) -> None:
        if not self._quitting:
            self._quitting = True
            self.exit()

    def _fail(self, _: asyncio.AbstractEventLoop, report: dict[str, Any]) -> None:
        """Keep a callback's exception and quit. asyncio would only log it, and leave the screen frozen."""
        self.failure = self.failure or report.get("exception")
        if self.failure:
            self._quit()

    def action_to_shell(self, *, whole_group: bool = True) -> None:
        """Suspend the monitor. The shell returns only once a wrapper in its group, such as make, stops too."""
        if self._link:
            self._link.terminal.suspend(whole_group=whole_group)
            self.action_redraw()

    def action_redraw(self) -> None:
        if self._link and not self._quitting:
            self._link.terminal.enter()
            self._announce_size(self._link)
            self.screen.refresh()

    def _announce_size(self, link: TerminalLink) -> None:
        self.post_message(events.Resize.from_dimensions(link.terminal.size, None))


async def _wait_until_handled(widget: Widget) -> None:
    done = asyncio.Event()
    if widget.call_later(done.set):
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(done.wait(), 1)
