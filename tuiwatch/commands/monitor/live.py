"""This module runs the monitor on this host, other hosts or a recording, and restores the terminal afterwards."""

import gc
import os
import re
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tuiwatch.analysis.jobs import alone
from tuiwatch.analysis.selection import Selection
from tuiwatch.cli.preferences import Preferences
from tuiwatch.commands.monitor.bars import first_rows
from tuiwatch.commands.monitor.player import Player, Rewind
from tuiwatch.commands.monitor.state import Actions, ClusterState, HostState
from tuiwatch.commands.monitor.terminal import Terminal, whole_screen
from tuiwatch.commands.record.recorder import FrameWatcher, Recorder, Recorders, notifying, say_failure
from tuiwatch.model.frame import Cluster
from tuiwatch.model.recording import Header
from tuiwatch.recording.dates import with_starts_moved
from tuiwatch.recording.running import ask_recorders
from tuiwatch.system.files import create_new
from tuiwatch.system.sampling import every

if TYPE_CHECKING:
    from tuiwatch.alerts.delivery import AlertSettings
    from tuiwatch.collect.remotes import Remotes


_STOP_TIMEOUT_S = 0.1
_STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_SHUTDOWN_TIMEOUT_S = 3.0
_FIRST_FRAME_PATIENCE_S = 0.4
_FIRST_SCREEN_S = 0.5
_SAMPLE_TIMEOUT_S = 1.0
_REPLAY_TICK_S = 0.25


class Sampler:
    """A `Sampler` takes frames on its own thread, so that neither the screen nor the source holds up the other.

    It hands each to `consume`. An exception from either function ends the sampling, and is kept in `error`.
    """

    def __init__(self, source: Callable[[], Cluster], interval_s: float, consume: Callable[[Cluster], None]) -> None:
        self.error: Exception | None = None
        self.notify: Callable[[], None] = lambda: None
        """This is called on the sampler's thread after each frame, and after an error."""
        self._source, self._interval_s, self._consume = source, interval_s, consume
        self._answered, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="tuiwatch-sampler", daemon=True)

    def start(self, patience_s: float) -> None:
        """Begin, and wait up to `patience_s` for the first frame."""
        self._thread.start()
        self._answered.wait(patience_s)

    def stop(self) -> None:
        """End the sampling, without waiting long for a source that hangs."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(_STOP_TIMEOUT_S)

    def _run(self) -> None:
        for is_last in every(self._interval_s, self._stopping):
            if is_last or self.error:
                return
            try:
                self._consume(self._source())
            except Exception as error:
                self.error = error
            self._answered.set()
            self.notify()


class Shutdown:
    """A `Shutdown` ends the monitor in good order on a signal, and by force if that takes too long."""

    def __init__(self) -> None:
        self.status: int | None = None
        """This is the exit status once a signal has come, and None until then."""
        self.notify: Callable[[], None] = lambda: None

    def begin(self, number: int) -> None:
        if self.status is None:
            self.status = 128 + number
            deadline = threading.Timer(_SHUTDOWN_TIMEOUT_S, os._exit, [self.status])
            deadline.daemon = True
            deadline.start()
            self.notify()

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        # Plain handlers run even while the event loop is stuck in a system call.
        before = {number: signal.signal(number, lambda number, _: self.begin(number)) for number in _STOP_SIGNALS}
        try:
            yield
        finally:
            # A hang-up comes more than once, and the second must not cut the clean-up short.
            if self.status is None:
                for number, handler in before.items():
                    signal.signal(number, handler)


def run_monitor(cluster: ClusterState, source: Callable[[], Cluster], interval_s: float) -> int:
    """Show the source's frames until the user quits, and return the exit status.

    An exception from the source is raised here, once the terminal is restored.
    """
    sampler, shutdown = Sampler(source, interval_s, cluster.arrived.append), Shutdown()
    with ExitStack() as stack:
        stack.callback(sampler.stop)
        sampler.start(_FIRST_FRAME_PATIENCE_S)
        if sampler.error:
            raise sampler.error
        stack.enter_context(shutdown.on_signals())
        terminal = stack.enter_context(closing(Terminal(mouse=cluster.preferences.mouse)))
        terminal.enter()
        # Textual takes longer to import than all the rest, and then paints the same cells over these.
        cluster.take_arrivals()
        terminal.paint(whole_screen(first_rows(cluster, *terminal.size), cluster.preferences.colour))
        from tuiwatch.commands.monitor.app import MonitorApp
        from tuiwatch.commands.monitor.workarounds import TerminalLink

        # What is loaded by now lives to the end, so no collection need look at it again.
        gc.freeze()
        link = TerminalLink(terminal, on_hang_up=partial(shutdown.begin, signal.SIGHUP))
        app = MonitorApp(cluster, link, lambda: shutdown.status is not None or sampler.error is not None)
        sampler.notify = shutdown.notify = app.wake
        app.run(size=terminal.size)
        if error := sampler.error or app.failure:
            raise error
    return shutdown.status or app.return_code or 0


def watch_this_host(
    selection: Selection,
    interval_s: float,
    record: str | None,
    preferences: Preferences,
    alert_settings: "AlertSettings | None",
) -> int:
    """Monitor this host, and return the exit status. NVML is imported here, since a replay needs none."""
    from tuiwatch.collect.collector import Collector
    from tuiwatch.collect.host.inspection import Identities, ProcessTreeReader, read_environment, send_signal

    checked = False

    def sample() -> Cluster:
        nonlocal checked
        frame = collector.sample(_SAMPLE_TIMEOUT_S)
        # A GPU that goes missing later is something to watch, not a mistake in the options.
        if not checked:
            selection.require_gpus(frame)
            checked = bool(frame.gpus)
        return alone(recorder.pass_through(selection.apply(frame)) if recorder else selection.apply(frame))

    def with_true_ages(nodes: Cluster) -> Cluster:
        by_s = identities.clock_set_s = collector.clock_set_s
        return tuple(replace(node, frame=node.frame and with_starts_moved(node.frame, by_s)) for node in nodes)

    identities = Identities()
    header = Header(os.uname().nodename, filtered=any(selection))
    recording = nullcontext() if record is None else closing(Recorder(record, header))
    with recording as recorder, Collector() as collector, closing(ProcessTreeReader(identities)) as trees:
        actions = Actions(
            show_details=collector.show_details,
            show_process=collector.show_process,
            read_process_tree=trees.read,
            read_environment=partial(read_environment, identities),
            send_signal=None if preferences.readonly else partial(send_signal, identities),
            **_asking_actions(),
        )
        ask_recorders(collector.continue_from)
        host = HostState(preferences, actions, rewind=Rewind())
        return _watch(
            ClusterState(preferences, save_snapshot, host), sample, interval_s, alert_settings, with_true_ages
        )


def watch_hosts(
    remotes: "Remotes",
    interval_s: float,
    record: str | None,
    preferences: Preferences,
    alert_settings: "AlertSettings | None",
) -> int:
    def actions(target: str) -> Actions:
        return Actions(**_asking_actions(target, remotes.ssh, remotes.remote))

    with nullcontext() if record is None else closing(Recorders(record)) as recorders, remotes:
        remotes.wait(_FIRST_SCREEN_S)
        sample = (lambda: recorders.pass_through(remotes.sample())) if recorders else remotes.sample
        # However slow the samples, a host that connects or fails shows within a second.
        return _watch(
            ClusterState(preferences, save_snapshot, actions_on=actions), sample, min(interval_s, 1.0), alert_settings
        )


def watch_replay(player: Player, preferences: Preferences) -> int:
    cluster = ClusterState(preferences, save_snapshot, HostState(preferences, player=player))
    return run_monitor(cluster, lambda: alone(player.shown()[0]), _REPLAY_TICK_S)


def _watch(
    cluster: ClusterState,
    sample: Callable[[], Cluster],
    interval_s: float,
    alert_settings: "AlertSettings | None",
    as_shown: Callable[[Cluster], Cluster] = tuple,
) -> int:
    with notifying_on_screen(alert_settings, cluster) as watch_frames:
        return run_monitor(cluster, lambda: as_shown(watch_frames(sample())), interval_s)


def _asking_actions(*where: Any) -> dict[str, Any]:
    """Return the actions that run `tuiwatch why` and `stacks`, whose code is imported at their first use."""

    def ask(what: str, *arguments: Any) -> Any:
        from tuiwatch.commands.why.asking import Asker

        return getattr(Asker(*where), what)(*arguments)

    return {"ask_why": partial(ask, "why"), "ask_stacks": partial(ask, "stacks")}


def save_snapshot(text: str) -> str:
    """Write the text to a new, private file in the current directory, and return its path."""
    host = re.sub(r"[^A-Za-z0-9_-]", "_", os.uname().nodename.partition(".")[0])
    return create_new(f"tuiwatch-{host}-{time.strftime('%Y%m%d-%H%M%S')}.txt", text, 0o600)


@contextmanager
def notifying_on_screen(alert_settings: "AlertSettings | None", cluster: ClusterState) -> Iterator[FrameWatcher]:
    """Send alerts, with the bell and failures going to the screen. Print the failures again once it has closed."""
    failures: dict[str, None] = {}

    def report(text: str) -> None:
        failures[text] = None
        cluster.notices.append((text[0].upper() + text[1:], False))

    if alert_settings:
        from tuiwatch.alerts.delivery import BELL, Receiver

        bell = Receiver(BELL, lambda alert: cluster.notices.append((" ".join(alert.lines), True)))
        alert_settings = alert_settings._replace(
            receivers=tuple(bell if each.name == BELL else each for each in alert_settings.receivers)
        )
    try:
        with notifying(alert_settings, report) as watch_frames:
            yield watch_frames
    finally:
        for text in list(failures):
            say_failure(text)
