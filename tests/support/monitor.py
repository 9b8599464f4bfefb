"""The monitor's app under Textual's Pilot, for tests that are not asynchronous."""

import asyncio
from functools import cache

from textual import events
from textual.keys import _character_to_key

from tuiwatch.analysis.jobs import alone
from tuiwatch.cli.preferences import Preferences
from tuiwatch.commands.monitor.app import HOST_PAGES, MonitorApp
from tuiwatch.commands.monitor.bars import first_rows, with_bars
from tuiwatch.commands.monitor.screens.asking import AskingScreen
from tuiwatch.commands.monitor.state import ClusterState, HostState
from tuiwatch.render.layout import page_rows, still
from tuiwatch.render.text import finish, plain_text
from tuiwatch.units import sizes_in_mib


class Monitor:
    """Shown frames, it is a local monitor; shown tuples of nodes, one of many hosts. Most methods return the screen."""

    def __init__(self, *shown, size=(80, 24), actions=None, rewind=None, player=None, **preferences):
        self.saved, chosen = [], Preferences(**preferences)
        only = None if isinstance(shown[0], tuple) else HostState(chosen, actions, rewind=rewind, player=player)
        self.cluster = ClusterState(chosen, lambda text: self.saved.append(text) or "here.txt", only)
        self._arrive(shown)
        self.cluster.take_arrivals()
        self.app = MonitorApp(self.cluster)
        self._loop, self._steps = asyncio.new_event_loop(), asyncio.Queue()
        self._task = self._loop.create_task(self._serve(size))
        self._do(lambda pilot: pilot.pause())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._steps.put_nowait(None)
        try:
            self._loop.run_until_complete(self._task)
        finally:
            self._loop.close()

    def press(self, *keys):
        return self._do(lambda pilot: pilot.press(*keys))

    def burst(self, *keys):
        """All at once, as a slow link delivers them."""

        async def send(_):
            for key in keys:
                self.app.post_message(events.Key(*((_character_to_key(key), key) if len(key) == 1 else (key, None))))
            done = asyncio.Event()
            self.app.call_later(done.set)
            await asyncio.wait_for(done.wait(), 60)

        return self._do(send)

    def show(self, *shown):
        self._arrive(shown)
        self.app.wake()
        return self.press()

    def resize(self, width, height):
        return self._do(lambda pilot: pilot.resize_terminal(width, height))

    def click(self, words, times=1):
        """On the first place where these words stand."""
        return self._do(lambda pilot: pilot.click(offset=self._place(words), times=times))

    def wheel(self, words, notches):
        kind = events.MouseScrollDown if notches > 0 else events.MouseScrollUp
        x, y = self._place(words)
        for _ in range(abs(notches)):
            self.app.post_message(kind(None, x, y, 0, 0, 0, False, False, False))
        return self.press()

    def wait_for(self, words):
        for _ in range(500):
            if words in (text := self.press()):
                break
        assert words in text
        return text

    @property
    def lines(self):
        return self.text.splitlines()

    def _place(self, words):
        return next((line.index(words), y) for y, line in enumerate(self.lines) if words in line)

    def _arrive(self, shown):
        self.cluster.arrived.extend(each if isinstance(each, tuple) else alone(each) for each in shown)

    def _do(self, step):
        done = self._loop.create_future()
        self._steps.put_nowait((step, done))
        self._loop.run_until_complete(asyncio.wait([done, self._task], return_when=asyncio.FIRST_COMPLETED))
        self.text = done.result() if done.done() else self._task.result()
        return self.text

    async def _serve(self, size):
        async with self.app.run_test(size=size) as pilot:
            while item := await self._steps.get():
                await item[0](pilot)
                await pilot.pause()
                await pilot.pause()
                if self.app.return_code:
                    return
                strips = self.app.screen._compositor.render_strips() if self.app.is_running else []
                item[1].set_result("".join(strip.text.rstrip() + "\n" for strip in strips))


def screen_rows(*frames, page=None, width=80, height=24, ascii_only=False, **view):
    """The overview, or a page by its name, as it opens. No app runs, so it is quick."""
    host = HostState(Preferences())
    host.change(**view)
    cluster = ClusterState(Preferences(ascii_only=ascii_only), str, host)
    cluster.arrived.extend(map(alone, frames))
    cluster.take_arrivals()
    if page is None:
        return first_rows(cluster, width, height)
    with _idle_app()._context(), sizes_in_mib():
        screen = HOST_PAGES[page](host)
        if isinstance(screen, AskingScreen):
            screen.action_ask_again()
        panes = with_bars(host, screen.body, (still([]), still([])), "", width, height)
        return finish(page_rows(panes), width, ascii_only)


def screen_text(*frames, width=80, **options):
    return plain_text(screen_rows(*frames, width=width, **options), width)


@cache
def _idle_app():
    return MonitorApp(ClusterState(Preferences(), str))
