"""This module holds what one host's screens share, its signal dialog, and its pages of findings, users and help."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.screen import ModalScreen

from tuiwatch.analysis.findings import findings
from tuiwatch.analysis.selection import Selection, user_totals
from tuiwatch.collect.host.inspection import SIGNALS
from tuiwatch.commands.monitor.bars import footer, message_pane
from tuiwatch.commands.monitor.keymap import HOST_KEYS, SIGNAL_KEYS, help_page, help_sections
from tuiwatch.commands.monitor.pages.processes import (
    Send,
    SignalRequest,
    findings_and_doubts,
    request_for,
    send_to_targets,
    signal_page,
)
from tuiwatch.commands.monitor.pages.view import is_tagged, same_process
from tuiwatch.commands.monitor.screens.page import PageScreen, bindings
from tuiwatch.commands.monitor.state import HostState
from tuiwatch.model.frame import Frame, Process
from tuiwatch.model.gpu import Gpu
from tuiwatch.render.layout import Page
from tuiwatch.render.panes.processes import idle_doubts, users_pane
from tuiwatch.render.text import Row

_DIALOG_WIDTH, _DIALOG_BORDER = 100, 2
_HOW_TO_CONFIRM = "Nothing is sent until you type y on its own. Esc cancels."


class SignalDialog(PageScreen, ModalScreen[None]):
    KEYS = SIGNAL_KEYS
    BINDINGS = bindings(KEYS)
    state: HostState

    def __init__(self, state: HostState, request: SignalRequest, send: Send) -> None:
        super().__init__(state)
        self._request, self._send = request, send
        self._seen: SignalRequest | None = None

    def compose(self) -> ComposeResult:
        yield Vertical(*self.panes("question", "body", "choices", "message", "footer"), id="dialog")

    def facts(self) -> set[str]:
        return {"earlier page" if self._request.done else "question"}

    def page_size(self) -> tuple[int, int]:
        width, height = self.app.size
        return max(0, min(width, _DIALOG_WIDTH) - _DIALOG_BORDER), max(0, height - _DIALOG_BORDER)

    def page(self, width: int, height: int) -> Page:
        if self._seen is not self._request:
            self.call_after_refresh(self._note_seen, self._request)
        message = message_pane(self.app.message or " ", width - 1, 2)
        body = signal_page(self._request, width, height - message.height - 1)
        return {**body, "message": message, "footer": footer(self.KEYS, self.facts(), width - 1)}

    def _note_seen(self, request: SignalRequest) -> None:
        if not self.app.is_stalled:
            self._seen = request

    def action_choose(self, number: int) -> None:
        self._request = self._request._replace(signal=SIGNALS[number - 1])

    def action_next_signal(self, by: int) -> None:
        self.action_choose((SIGNALS.index(self._request.signal) + by) % len(SIGNALS) + 1)

    def action_cancel(self) -> None:
        self.app.message = "Cancelled. No signal was sent."
        self.action_back()

    def action_send(self) -> None:
        if self._seen is not self._request:
            self.app.message = _HOW_TO_CONFIRM
            return
        self._request = request = send_to_targets(self._request, self._send)
        self.state.change(tagged=())
        if len(request.targets) == 1 and request.targets[0].refusal is None:
            self.app.message = f"Sent {request.signal} to PID {request.targets[0].process.pid}."
            self.action_back()

    def after_input(self, event: events.Key | events.Paste) -> None:
        """Close the dialog on a key that means nothing here. Enter, K and a paste only get a reminder."""
        if not event.is_forwarded:
            return
        if self._request.done:
            self.action_back()
        elif isinstance(event, events.Paste) or event.key in ("enter", "K"):
            self.app.message = _HOW_TO_CONFIRM
        else:
            self.action_cancel()


class HostScreen(PageScreen):
    KEYS = HOST_KEYS
    BINDINGS = bindings(KEYS)
    HAS_SUBJECT: ClassVar[bool] = False
    """The page is about one GPU or process, and no other takes its place if that one goes."""
    state: HostState

    def subject(self, frame: Frame) -> Process | Gpu | None:
        """Return the GPU or process that the page is about, if there is one."""
        return None

    def listed(self, frame: Frame) -> Sequence[Process]:
        """Return the processes that the page's filter leaves, which are all that a signal may reach."""
        return self.state.selected(frame).processes

    def facts(self) -> set[str]:
        return super().facts() | self.state.facts(self.subject(self.state.frame))

    def page(self, width: int, height: int) -> Page:
        if not self.app.is_stalled:
            self.state.drawn_frame = self.state.frame
        return super().page(width, height)

    def _chosen(self) -> Process | Gpu | None:
        """Return the GPU or process that a page opened from here would be about."""
        return self.subject(self.state.frame) if self.HAS_SUBJECT else self.state.selected().row

    async def action_enter(self) -> None:
        if chosen := self._chosen():
            self.state.select(chosen)
            await self.action_open("gpu" if isinstance(chosen, Gpu) else "process")

    async def action_open_process(self, name: str) -> None:
        """Open the named page for the selected process, or for the first process of the selected GPU."""
        chosen, processes = self._chosen(), self.state.selected().processes
        if isinstance(chosen, Gpu):
            here = self.state.view.processes(Selection(gpus=frozenset([chosen.index])).apply(self.state.frame))
            chosen = next(iter(here or processes), None)
        if chosen is None:
            self.app.message = "No process to show that for."
            return
        self.state.select(chosen)
        await self.action_open(name)

    async def action_ranks(self) -> None:
        if self.state.player and not self.state.is_replay:
            self.app.message = "The ranks are shown only as they are now: press G first."
        else:
            await self.app.open_jobs()

    def _seen(self) -> tuple[Frame, Process | None]:
        frame = self.state.drawn_frame or self.state.frame
        return frame, process if isinstance(process := self.subject(frame), Process) else None

    def action_tag(self) -> None:
        view, process = self.state.view, self._seen()[1]
        if process is None:
            self.app.message = "Select a process to tag."
            return
        others = tuple(each for each in view.tagged if not same_process(each, process))
        self.state.change(tagged=others if is_tagged(process, view) else (*others, process), pid=process.pid)

    async def action_signal(self) -> None:
        state, view, (frame, process) = self.state, self.state.view, self._seen()
        if self.app.preferences.readonly:
            self.app.message = "Signals are off under --readonly."
        elif (send := state.actions.send_signal) is None:
            self.app.message = "Signals are not available: this is no live monitor of this machine."
        elif state.player:
            self.app.message = "This is the past. Press G first."
        elif view.tagged:
            request = request_for(view.tagged, frame, self.listed(frame))
            await self.app.push_screen(SignalDialog(state, request, send))
        elif process is None:
            self.app.message = "Select a process to signal in the list of processes, or tag some there with x."
        else:
            state.select(process)
            last = process if view.pid in (None, process.pid) else frame.process(view.pid)
            if last is None or (last is not process and last.has_ended):
                self.app.message = f"PID {view.pid} has gone. The cursor is now on {process.pid}."
            else:
                await self.app.push_screen(SignalDialog(state, request_for([process], frame, [process]), send))


class FindingsScreen(HostScreen):
    def rows(self, width: int, height: int) -> list[Row]:
        return findings_and_doubts(findings(self.state.frame), idle_doubts(self.state.frame), width)


class UsersScreen(HostScreen):
    FILTERS_PROCESSES = True

    def rows(self, width: int, height: int) -> list[Row]:
        view = replace(self.state.view, search=f"{self.state.view.search} {self.search}".strip())
        return users_pane(user_totals(view.processes(self.state.frame)), width, view.filter_words)


class HelpScreen(HostScreen):
    def rows(self, width: int, height: int) -> list[Row]:
        return help_page(help_sections(self.app.help_first), width)
