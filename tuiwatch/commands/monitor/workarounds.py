"""This module replaces the parts of Textual that cost too much over SSH, or fail there.

Textual resends a changed line from its left edge, and a moving graph changes every line. That is seven times the
bytes of the cells that differ, and as much CPU again as all the rest. So `send_changes` writes those cells itself.

Textual's driver blocks the app when its output backs up, and spins after a hang-up. `TerminalLink.driver` writes
through `Terminal`, which never waits, and keeps only Textual's parser of input, which it feeds through a pipe.
"""

import asyncio
import codecs
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from operator import ne, or_
from typing import Any

from textual import constants, events
from textual.driver import Driver
from textual.drivers.linux_driver import LinuxDriver
from textual.geometry import Offset
from textual.message import Message

from tuiwatch.commands.monitor.terminal import Piece, Terminal, escapes_for
from tuiwatch.render.text import Row, is_narrow, joined_runs, row_width

# Moving the cursor costs about as much as sending five unchanged cells again.
_CHANGED_RUN = re.compile(rb"\x01(?:\x00{0,5}\x01)*")
# tmux sends an Esc together with the next key, and Textual would drop it. Respelled, it is parsed at once.
_LONE_ESCAPE, _ESCAPE_KEY = re.compile(r"\x1b(?![\[O].)", re.DOTALL), "\x1b[27u"
_UNFINISHED = re.compile(r"(\x1b[\[O]?)?\Z")
_ESCAPE_DELAY_S, _AWAKE_S = 0.03, 0.3


def changed_cells(old: Sequence[Row], new: Sequence[Row], corner: Offset) -> Iterator[Piece]:
    """Yield the pieces that turn one block of rows into another of the same size."""
    for y, (was, now) in enumerate(zip(old, new, strict=True), corner.y):
        if was == now:
            continue
        # Most changes are one figure, so the spans that are the same at both ends are passed over.
        differing = list(map(ne, was, now))
        first = differing.index(True) if True in differing else 0
        last = len(now) - differing[::-1].index(True) if len(was) == len(now) else None
        if (runs := _changed_runs(was[first:last], now[first:last])) is None:
            yield y, corner.x, now
            continue
        left = corner.x + row_width(now[:first])
        for start, spans in runs:
            yield y, left + start, spans


# The same change, such as from 97% to 98%, comes again and again.
@lru_cache(maxsize=256)
def _changed_runs(was: Row, now: Row) -> Sequence[tuple[int, Row]] | None:
    """Return each run of cells that differ, with its column, or None if the cells cannot be paired."""
    (old_text, old_styles), (text, styles) = _cells(was), _cells(now)
    if len(old_text) != len(text) or not is_narrow(old_text + text):
        return None
    differs = map(ne, old_text, text)
    if styles != old_styles:
        differs = map(or_, differs, map(ne, old_styles, styles))
    runs = (run.span() for run in _CHANGED_RUN.finditer(bytes(differs)))
    return [(start, joined_runs(text[start:end], styles[start:end])) for start, end in runs]


def _cells(row: Row) -> tuple[str, list[str]]:
    """Return the row's text, and each character's style."""
    styles: list[str] = []
    for text, style in row:
        styles += [style] * len(text)
    return "".join([text for text, _ in row]), styles


class TerminalLink:
    def __init__(self, terminal: Terminal, on_hang_up: Callable[[], None]) -> None:
        self.terminal, self._on_hang_up = terminal, on_hang_up
        self.on_drained: Callable[[], None] = lambda: None
        self._decoder, self._unfinished = codecs.getincrementaldecoder("utf-8")("replace"), ""
        self._typing, self._y_came_in_a_burst = threading.Event(), False
        self._timer: asyncio.TimerHandle | None = None
        self._parser_end, self._our_end = os.pipe()

    def send_changes(self, pieces: Sequence[Piece], *, colour: bool) -> None:
        self._write(escapes_for(pieces, colour))

    def driver(self) -> type[Driver]:
        """Return a driver class that uses this link. Textual takes a class, and makes the driver itself."""
        link, terminal = self, self.terminal
        constants.DISABLE_KITTY_KEY = False  # type: ignore[misc]

        class WaitForInput(threading.Event):
            def is_set(self) -> bool:
                """Sleep until there is input. The parser's thread would otherwise wake ten times a second."""
                return not link._typing.wait()

        class LinkDriver(LinuxDriver):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                Driver.__init__(self, *arguments, **options)
                self.fileno, self.exit_event = link._parser_end, WaitForInput()

            def start_application_mode(self) -> None:
                threading.Thread(target=self.run_input_thread, name="tuiwatch-keys", daemon=True).start()
                asyncio.get_running_loop().add_reader(terminal.keyboard, link._read)
                link._drain()

            def process_message(self, message: Message) -> None:
                # Not every terminal marks a paste, so the key that confirms a signal counts only if it comes alone.
                is_doubtful = isinstance(message, events.Key) and message.key == "y" and link._y_came_in_a_burst
                if isinstance(message, events.InputEvent | events.Paste):
                    Driver.process_message(self, events.Paste("y") if is_doubtful else message)

            def write(self, data: str) -> None:
                link._write(data)

            def flush(self) -> None:
                """Do nothing, since the link sends output as soon as the terminal takes it."""

            def disable_input(self) -> None:
                asyncio.get_running_loop().remove_reader(terminal.keyboard)

            def stop_application_mode(self) -> None:
                self.disable_input()
                asyncio.get_running_loop().remove_writer(terminal.screen)
                terminal.leave()

            def close(self) -> None:
                """Leave the terminal open, since `run_monitor` closes it."""

        return LinkDriver

    def _write(self, text: str) -> None:
        self.terminal.paint(text)
        if self.terminal.stalled:
            asyncio.get_running_loop().add_writer(self.terminal.screen, self._drain)

    def _drain(self) -> None:
        self.terminal.flush()
        if self.terminal.stalled:
            asyncio.get_running_loop().add_writer(self.terminal.screen, self._drain)
        elif asyncio.get_running_loop().remove_writer(self.terminal.screen):
            self.on_drained()

    def _read(self) -> None:
        if (data := self.terminal.read()) is None:
            asyncio.get_running_loop().remove_reader(self.terminal.keyboard)
            self._on_hang_up()
            return
        text = self._unfinished + self._decoder.decode(data)
        if "y" in text:
            self._y_came_in_a_burst = text != "y"
        end = next(_UNFINISHED.finditer(text)).start()
        self._parse(text[:end], text[end:])

    def _parse(self, text: str, unfinished: str = "") -> None:
        self._unfinished = unfinished
        self._typing.set()
        os.write(self._our_end, _LONE_ESCAPE.sub(_ESCAPE_KEY, text).encode())
        if self._timer:
            self._timer.cancel()
        later = asyncio.get_running_loop().call_later
        self._timer = (
            later(_ESCAPE_DELAY_S, self._parse, unfinished) if unfinished else later(_AWAKE_S, self._typing.clear)
        )
