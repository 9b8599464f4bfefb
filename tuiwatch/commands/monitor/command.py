"""Watch every GPU and process, and see why a PyTorch job holds its memory."""

import argparse
import os
from collections.abc import Sequence

from tuiwatch.cli.alerts import add_alerts, alert_settings_of
from tuiwatch.cli.options import DEFAULT_WIDTH, add_interval, refuse_strays
from tuiwatch.cli.selection import add_filters, add_hosts, names_hosts, remotes_of, selection_of
from tuiwatch.cli.settings_file import SETTINGS, add_screen_options, config_path, preferences_of, with_settings
from tuiwatch.errors import UserError

EXAMPLES = """\
  tuiwatch                            the live monitor
  tuiwatch --gpu 0,1 --user $USER     your processes on two GPUs
  tuiwatch --interval 5 --ascii       for a slow link and a plain terminal
  tuiwatch --hosts 'node[01-16]'      many hosts on one screen, over ssh
  tuiwatch snapshot -o memory.txt     the GPUs and jobs in a file"""

_SNAPSHOT_OPTIONS = ("--json", "--output", "-o", "--width")


def configure(parser: argparse.ArgumentParser) -> None:
    add_interval(parser)
    parser.add_argument("-1", dest="once", action="store_true", help="print one snapshot, as when output is piped")
    add_screen_options(parser)
    purpose = "never signal or trace a process"
    parser.add_argument("--readonly", action=argparse.BooleanOptionalAction, default=False, help=purpose)
    parser.add_argument("--record", metavar="DIR", help="also record what is watched")
    add_filters(parser)
    add_hosts(parser)
    add_alerts(parser)


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    strays = parser.parse_known_args(words)[1]
    first = strays[0].partition("=")[0] if strays else ""
    if first in _SNAPSHOT_OPTIONS:
        parser.error(f"unknown option {first!r} for the monitor. Did you mean: tuiwatch snapshot {first}")
    if first in (f"--{key}" for key, setting in SETTINGS.items() if not setting.has_flag):
        parser.error(f"unknown option {first!r}. It is a setting: put {first[2:]} = ... in {config_path()}")
    refuse_strays(parser, strays, "A command comes before its options, as in: tuiwatch snapshot --json")
    arguments = with_settings(parser, words)
    # A setting that this run cannot use is dropped, though the same flag would be an error.
    unused = [] if arguments.hosts or arguments.hostfile else ["ssh", "remote"]
    for key in {*unused, *["record", "notify"] * _prints_once(arguments)}.intersection(arguments.from_file):
        setattr(arguments, key, None)
    return arguments


def _prints_once(arguments: argparse.Namespace) -> bool:
    return arguments.once or not os.isatty(1)


def run(arguments: argparse.Namespace) -> int:
    if _prints_once(arguments):
        from tuiwatch.commands.snapshot import command as snapshot

        if arguments.record is not None:
            raise UserError("--record needs the live screen. Without one, use: tuiwatch record DIR")
        if arguments.notify:
            raise UserError("--notify needs the live screen. Without one, use: tuiwatch record DIR --notify WHERE")
        return snapshot.run(argparse.Namespace(**vars(arguments), json=False, output=None, width=DEFAULT_WIDTH))
    from tuiwatch.commands.monitor.live import watch_hosts, watch_this_host

    interval_s, record, preferences = arguments.interval, arguments.record, preferences_of(arguments)
    alert_settings = alert_settings_of(arguments)
    if names_hosts(arguments):
        return watch_hosts(remotes_of(arguments, interval_s), interval_s, record, preferences, alert_settings)
    return watch_this_host(selection_of(arguments), interval_s, record, preferences, alert_settings)
