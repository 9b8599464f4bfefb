"""Watch every GPU and process, and see why a PyTorch job holds its memory.

Add tuiwatch.watch(model, optimizer) to a script, and its row opens into allocator
counters, a layer map and a memory graph. Press ? in the monitor for the keys."""

import argparse
import os
import re
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from tuiwatch.analysis.selection import Selection
from tuiwatch.cli.errors import UserError
from tuiwatch.cli.filters import add_filters, require_gpus, selection_of
from tuiwatch.cli.hosts import add_hosts, names_hosts, print_hosts, watch_hosts
from tuiwatch.cli.output import stdout_needs_ascii, stdout_takes_colour
from tuiwatch.files import create_new
from tuiwatch.model.frame import Frame

EXAMPLES = """\
  tuiwatch                            the live monitor
  tuiwatch --gpu 0,1 --user $USER     your processes on two GPUs
  tuiwatch --interval 5 --ascii       for a slow link and a plain terminal
  tuiwatch --hosts 'node[01-16]'      many hosts on one screen, over ssh
  tuiwatch snapshot -o memory.txt     the same content in a file"""

_LONGEST_INTERVAL_S = 86400
_SAMPLE_TIMEOUT_S = 1.0


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--interval", metavar="S", type=_interval, default=1.0, help="seconds a sample (default: 1)")
    parser.add_argument("-1", dest="once", action="store_true", help="print one snapshot, as when output is piped")
    parser.add_argument("--ascii", action="store_true", help="draw with ASCII only")
    parser.add_argument("--readonly", action="store_true", help="never send a signal to a process")
    parser.add_argument("--record", metavar="DIR", help="also record what is watched")
    add_filters(parser)
    add_hosts(parser)


def run(arguments: argparse.Namespace) -> int:
    selection, ascii_only = selection_of(arguments), arguments.ascii or stdout_needs_ascii()
    if arguments.once or not os.isatty(1):
        from tuiwatch.cli.snapshot import DEFAULT_WIDTH, print_snapshot

        if arguments.record is not None:
            raise UserError("--record needs the live screen. Without one, use: tuiwatch record DIR")
        if names_hosts(arguments):
            return print_hosts(arguments, width=DEFAULT_WIDTH, ascii_only=ascii_only)
        print_snapshot(selection, ascii_only=ascii_only)
        return 0
    if names_hosts(arguments):
        return watch_hosts(arguments, save_snapshot, ascii_only=ascii_only)
    watch = partial(_watch, selection, arguments.interval, ascii_only=ascii_only, readonly=arguments.readonly)
    if arguments.record is None:
        return watch(lambda frame: frame)
    from tuiwatch.cli.recorder import Recorder
    from tuiwatch.model.recording import Header

    with closing(Recorder(arguments.record, Header(os.uname().nodename))) as recorder:
        return watch(recorder.passing)


def _watch(
    selection: Selection, interval_s: float, passing: Callable[[Frame], Frame], *, ascii_only: bool, readonly: bool
) -> int:
    from tuiwatch.analysis.digest import Digester
    from tuiwatch.analysis.jobs import alone
    from tuiwatch.collect.collector import Collector
    from tuiwatch.collect.inspection import FamilyReader, Identities, read_environment
    from tuiwatch.collect.signals import send_signal
    from tuiwatch.recording.rewind import Rewind
    from tuiwatch.tui.cluster import ClusterController
    from tuiwatch.tui.controller import Actions, Controller
    from tuiwatch.tui.monitor import run_monitor

    checked = False

    def sample() -> Frame:
        nonlocal checked
        frame = collector.sample(_SAMPLE_TIMEOUT_S)
        # A GPU that goes missing later is something to watch, not a mistake in the options.
        if not checked:
            require_gpus(selection, frame)
            checked = bool(frame.gpus)
        return passing(selection.apply(frame))

    identities = Identities()
    with Collector() as collector, closing(FamilyReader(identities)) as families:
        actions = Actions(
            save_snapshot=save_snapshot,
            show_details=collector.show_details,
            read_family=families.read,
            read_environment=partial(read_environment, identities),
            send_signal=None if readonly else partial(send_signal, identities),
        )
        controller = Controller(actions, ascii_only=ascii_only, readonly=readonly, rewind=Rewind(Digester))
        screens = ClusterController(lambda: controller, save_snapshot, ascii_only=ascii_only, local=True)
        return run_monitor(screens, lambda: alone(sample()), interval_s, colour=stdout_takes_colour())


def save_snapshot(text: str) -> str:
    host = re.sub(r"[^A-Za-z0-9_-]", "_", os.uname().nodename.partition(".")[0])
    return create_new(f"tuiwatch-{host}-{time.strftime('%Y%m%d-%H%M%S')}.txt", text)


def _interval(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= _LONGEST_INTERVAL_S:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected seconds above 0 and up to a day, such as 0.5, not {text!r}")
