"""The monitor without a terminal: frames and keys go in, rows come out."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

from tuiwatch.analysis.history import History
from tuiwatch.model.frame import Frame
from tuiwatch.render.screen import screen
from tuiwatch.render.snapshot import snapshot_text
from tuiwatch.render.text import Row, exactly, finish, row
from tuiwatch.render.view import View
from tuiwatch.tui.keys import navigate


@dataclass(frozen=True, slots=True)
class Actions:
    save_snapshot: Callable[[str], str]
    """Takes the text and returns the path written."""
    show_details: Callable[[int | None], None]


class Controller:
    """Safe to call from any thread."""

    def __init__(self, actions: Actions, *, ascii_only: bool = False, readonly: bool = False) -> None:
        self._actions = actions
        self._ascii_only = ascii_only
        self._readonly = readonly
        self._lock = threading.Lock()
        self._frame: Frame | None = None
        self._history = History()
        self._held: tuple[Frame, History] | None = None
        self._view = View()
        self._page_rows = 10

    def show(self, frame: Frame) -> None:
        with self._lock:
            self._frame = frame
            self._history.add(frame)

    def press(self, key: str) -> bool:
        """False means quit."""
        with self._lock:
            if key == "ctrl+c" or (key == "q" and not self._view.typing):
                return False
            if shown := self._shown():
                self._view = self._after(key, replace(self._view, message=""), *shown)
                self._actions.show_details(self._view.gpu_index if self._view.page == "details" else None)
            return True

    def rows(self, width: int, height: int) -> list[Row]:
        with self._lock:
            if shown := self._shown():
                rows, scroll = screen(*shown, self._view, width, height)
                self._view = replace(self._view, scroll=scroll)
            else:
                rows = [row(("tuiwatch", "bold cyan"), ("  waiting for the driver…", "dim"))]
            self._page_rows = max(1, height - 3)
            return finish(exactly(rows, height), width, self._ascii_only)

    def _shown(self) -> tuple[Frame, History] | None:
        return self._held or ((self._frame, self._history) if self._frame else None)

    def _after(self, key: str, view: View, frame: Frame, history: History) -> View:
        if key == " " and not view.typing:
            self._held = None if view.paused else (frame, history.copy())
            return replace(view, paused=not view.paused)
        if key == "s" and not view.typing:
            try:
                path = self._actions.save_snapshot(snapshot_text(frame, history, ascii_only=self._ascii_only))
            except OSError as error:
                return replace(view, message=f"Could not save the snapshot: {error.strerror or error}")
            return replace(view, message=f"Saved {path}")
        return navigate(view, key, frame, self._page_rows)
