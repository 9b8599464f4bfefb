"""This module holds what the screens show: each host's frames, their past, and what the user has selected."""

import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar

from tuiwatch.analysis.findings import ClusterSummary, summarise_cluster
from tuiwatch.analysis.history import History
from tuiwatch.analysis.jobs import DistributedJob
from tuiwatch.cli.preferences import Preferences
from tuiwatch.collect.host.inspection import Environment, Identity, ProcessTree, RefusedError
from tuiwatch.commands.monitor.pages.all_hosts import cluster_title, hosts_page
from tuiwatch.commands.monitor.pages.overview import overview
from tuiwatch.commands.monitor.pages.processes import Send
from tuiwatch.commands.monitor.pages.view import TreeView, View, selected
from tuiwatch.commands.monitor.player import Player, Position, Rewind
from tuiwatch.model.frame import Cluster, Frame, Node, Process
from tuiwatch.model.gpu import Gpu
from tuiwatch.render.layout import Page
from tuiwatch.render.panes.hosts import title_row
from tuiwatch.render.panes.processes import filtered
from tuiwatch.render.snapshot import cluster_text, snapshot_text
from tuiwatch.render.text import Row
from tuiwatch.wire.jobs import Reply

Cancel = Callable[[], None]
_Read = TypeVar("_Read")


class BackgroundReader(Generic[_Read]):
    """A `BackgroundReader` reads what a page needs on another thread, since a wedged process can block a read for ever.

    It keeps one subject's reading. A subject has one thread at a time, however long that hangs.
    """

    def __init__(self) -> None:
        self.notify: Callable[[], None] = lambda: None
        """This is called on the reading thread when a reading has come."""
        self._lock = threading.Lock()
        self._subject: Hashable = None
        self._running: set[Hashable] = set()
        self.reading: _Read | str | None = None

    def drop(self, reason: str | None = None) -> None:
        with self._lock:
            self._subject, self.reading = None, reason

    def want(self, subject: Hashable, read: Callable[[], _Read | str], *, afresh: bool = False) -> None:
        with self._lock:
            if subject != self._subject:
                self._subject, self.reading = subject, None
            if (afresh or self.reading is None) and subject not in self._running:
                try:
                    threading.Thread(target=self._run, args=(subject, read), name="tuiwatch-page", daemon=True).start()
                    self._running.add(subject)
                except RuntimeError:
                    self.reading = "the system has no thread to spare"

    def _run(self, subject: Hashable, read: Callable[[], _Read | str]) -> None:
        try:
            reading = read()
        except RefusedError as refusal:
            reading = str(refusal)
        except Exception as error:
            reading = f"{type(error).__name__}: {error}"
        with self._lock:
            self._running.discard(subject)
            if subject == self._subject:
                self.reading = reading
        self.notify()


class Actions(NamedTuple):
    """`Actions` are what only a live monitor can do.

    Those that read or signal raise RefusedError. Those that ask are given PIDs, and a function that they call with
    each reply on another thread.
    """

    show_details: Callable[[int | None], None] = lambda _: None
    read_process_tree: Callable[[Collection[Identity]], ProcessTree] | None = None
    read_environment: Callable[[Identity], Environment] | None = None
    send_signal: Send | None = None
    ask_why: Callable[..., Cancel] | None = None
    show_process: Callable[[int | None], None] = lambda _: None
    ask_stacks: Callable[[Sequence[int], Callable[[Reply], None]], Cancel] | None = None
    ask_layers: Callable[[int, Callable[[Reply], None]], Cancel] | None = None


class Selected(NamedTuple):
    processes: Sequence[Process]
    row: Process | Gpu | None


class HostState:
    """A `HostState` holds one host's frames and the user's view of them. It must be shown a frame to be drawn."""

    def __init__(
        self,
        preferences: Preferences,
        actions: Actions | None = None,
        *,
        rewind: Rewind | None = None,
        player: Player | None = None,
    ) -> None:
        """Start with no frame. A live monitor keeps its past in `rewind`, and a replay has a `player`."""
        self.view = View(sort=preferences.sort, reverse=preferences.reverse, hidden=preferences.hidden)
        self.actions, self.player = actions or Actions(), player
        self.reader = BackgroundReader[ProcessTree | Environment]()
        self.is_replay = player is not None
        self.drawn_frame: Frame | None = None
        """This is the last frame that reached the terminal. Tags and signals act on it, not on a newer one."""
        self._rewind = rewind
        self._latest: tuple[Frame, History] | None = None
        self._held: tuple[Frame, History] | None = None
        self._selected: tuple[Frame, View, Selected] | None = None

    def show(self, frame: Frame) -> None:
        self._latest = frame, self._latest[1] if self._latest else History()
        self._latest[1].add(frame)
        if self._rewind:
            self._rewind.add(frame)
        if player := self.player:
            player.tick()
            if player.at_end and player.playing:
                player.playing, self.player = False, player if self.is_replay else None

    @property
    def shown(self) -> tuple[Frame, History]:
        shown = self.player.shown() if self.player else self._held or self._latest
        assert shown is not None
        return shown

    @property
    def frame(self) -> Frame:
        return self.shown[0]

    @property
    def paused(self) -> bool:
        return self._held is not None

    @property
    def position(self) -> Position | None:
        return self.player.position if self.player else None

    def selected(self, frame: Frame | None = None) -> Selected:
        frame, kept = frame or self.frame, self._selected
        if kept is None or kept[0] is not frame or kept[1] is not self.view:
            processes = self.view.processes(frame)
            kept = self._selected = frame, self.view, Selected(processes, selected(frame, processes, self.view))
        return kept[2]

    def facts(self, chosen: Process | Gpu | None) -> set[str]:
        """Return the conditions that hold with this row selected, as the keymap names them."""
        process = chosen if isinstance(chosen, Process) else None
        job = process.job if process else None
        holding = {
            "gpu": isinstance(chosen, Gpu),
            "process": process,
            "job": job,
            "can ask": process and process.pid in self.player.answers
            if self.player
            else job and not job.ending and self.actions.ask_why,
            "devices": process and len(process.devices) > 1,
            "signals": (process or self.view.tagged) and self.actions.send_signal and not self.player,
            "filter": self.view.search,
            "tags": self.view.tagged,
        }
        return {name for name, holds in holding.items() if holds}

    def title(self, width: int) -> Row:
        return title_row(self.frame, width)

    def first_page(self, width: int, height: int) -> Page:
        frame, history = self.shown
        can_measure = self.actions.ask_layers is not None and self.player is None
        return overview(frame, history, self.view, *self.selected(frame), width, height, can_measure=can_measure)

    def first_facts(self) -> set[str]:
        return self.facts(self.selected().row) | {"overview"}

    def snapshot(self, *, ascii_only: bool) -> str:
        frame, history = self.shown
        if search := self.view.search:
            notes = (f"Only the processes{self.view.filter_words} are listed.", *frame.notes)
            frame = replace(filtered(frame, search), notes=notes)
        return snapshot_text(frame, history, ascii_only=ascii_only)

    def change(self, **fields: Any) -> None:
        self.view = replace(self.view, **fields)

    def select(self, chosen: Process | Gpu) -> None:
        if isinstance(chosen, Gpu):
            self.change(pid=None, gpu_index=chosen.index, device=None)
        elif chosen.pid == self.view.pid:
            self.change(gpu_index=None)
        else:
            self.change(pid=chosen.pid, gpu_index=None, device=None, tree=TreeView())

    def turn_to(self, pid: int) -> None:
        self.change(pid=pid, gpu_index=None, device=None, search="", tree=TreeView())

    def toggle_pause(self) -> None:
        frame, history = self.shown
        self._held = None if self._held else (frame, history.copy())

    def travel(self, key: str) -> str:
        """Act on one of the player's keys, and return the message to show."""
        if self._rewind and (key == "G" or not self.player):
            past = None if key == "G" else Player([self._rewind], self.frame, playing=False, title="HISTORY, G: live")
            self.player, self._held = past, None
        if not self.player:
            return ""
        message, pid = self.player.press(key)
        if pid is not None and pid != self.view.pid:
            self.turn_to(pid)
        return message


class ClusterState:
    """A `ClusterState` holds every host and distributed job. A local monitor or a replay is a cluster of one."""

    def __init__(
        self,
        preferences: Preferences,
        save_snapshot: Callable[[str], str],
        only: HostState | None = None,
        actions_on: Callable[[str], Actions] = lambda _: Actions(),
    ) -> None:
        """Start empty. `save_snapshot` writes text and returns its path. `only` is the host in a cluster of one."""
        self.preferences, self.save_snapshot, self.only = preferences, save_snapshot, only
        self._actions_on = actions_on
        self.arrived: deque[Cluster] = deque()
        self.notices: deque[tuple[str, bool]] = deque()
        """These are messages, and whether each rings the bell. Other threads touch only this and `arrived`."""
        self.has_frames = self.paused = False
        self.cursor = self.rank = 0
        """`cursor` is a place among the hosts and then the jobs, and `rank` one among the open job's ranks."""
        self.job_key: tuple[str, ...] | None = None
        self._hosts: dict[str, HostState] = {}
        self._given: dict[str, Node] = {}
        self._nodes: Cluster = ()
        self._summary: ClusterSummary | None = None

    def take_arrivals(self) -> None:
        while self.arrived:
            nodes = self.arrived.popleft()
            for node in nodes:
                given = self._given.get(node.target)
                is_news = given is None or given.frame is not node.frame or given.error != node.error
                # A replay's clock advances only when it is shown a frame, even the same one.
                if node.frame and (is_news or self.only):
                    self._given[node.target] = node
                    self.host(node).show(_with_error_note(node.frame, node))
            self._nodes, self.has_frames = self._nodes if self.paused else nodes, True

    def host(self, node: Node) -> HostState:
        known = self.only or self._hosts.get(node.target)
        return known or self._hosts.setdefault(node.target, HostState(self.preferences, self._actions_on(node.target)))

    @property
    def summary(self) -> ClusterSummary:
        earlier = self._summary
        if earlier is not None and earlier.nodes is self._nodes:
            return earlier
        self._summary = later = summarise_cluster(self._nodes)
        if earlier:
            self._follow(earlier, later)
        return later

    @property
    def job(self) -> DistributedJob | None:
        return self.summary.job(self.job_key)

    @property
    def position(self) -> Position | None:
        return self.only.position if self.only else None

    @property
    def is_replay(self) -> bool:
        return self.only is not None and self.only.is_replay

    def title(self, width: int) -> Row:
        return cluster_title(self.summary)

    def first_page(self, width: int, height: int) -> Page:
        return hosts_page(self.summary, self.cursor, width, height)

    def first_facts(self) -> set[str]:
        return {"list", "two lists"} if self.summary.jobs else {"list"}

    def snapshot(self, *, ascii_only: bool) -> str:
        return cluster_text(self._nodes, ascii_only=ascii_only)

    def toggle_pause(self) -> None:
        self.paused = not self.paused

    def travel(self, key: str) -> str:
        return self.only.travel(key) if self.only and self.only.is_replay else ""

    def _follow(self, earlier: ClusterSummary, later: ClusterSummary) -> None:
        """Keep the cursors on their job and their rank as the lists change."""
        keys, place = [job.key for job in later.jobs], self.cursor - len(earlier.nodes)
        if 0 <= place < len(earlier.jobs) and earlier.jobs[place].key in keys:
            self.cursor = len(later.nodes) + keys.index(earlier.jobs[place].key)
        self.cursor = max(0, min(self.cursor, len(later.nodes) + len(keys) - 1))
        old, new = earlier.job(self.job_key), later.job(self.job_key)
        if new:
            ranks = [member.rank for member in new.members]
            self.rank = min(bisect_left(ranks, old.members[self.rank].rank) if old else self.rank, len(ranks) - 1)


def _with_error_note(frame: Frame, node: Node) -> Frame:
    return replace(frame, notes=(f"These readings are old: {node.error}", *frame.notes)) if node.error else frame
