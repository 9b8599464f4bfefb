"""Record this host without a screen, until Ctrl-C.

Many hosts can share one directory."""

import argparse
import math
from collections.abc import Sequence

from tuiwatch.cli.alerts import add_alerts, wishes_of
from tuiwatch.cli.config import with_alert_settings
from tuiwatch.cli.filters import add_filters, selection_of
from tuiwatch.cli.hosts import add_hosts, names_hosts, remotes_of, require_an_answer
from tuiwatch.cli.options import add_interval, parse_seconds
from tuiwatch.live.alerts import notifying
from tuiwatch.live.record import record_hosts, record_this_host

EXAMPLES = """\
  tuiwatch record runs/tonight                   for report, compare or replay
  srun --ntasks-per-node 1 tuiwatch record DIR   a file a host
  tuiwatch record DIR --hosts 'node[01-16]'      the same, over ssh
  tuiwatch run --record DIR train.py             one job, from start to end"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="made if need be; nothing in it is overwritten")
    add_interval(parser)
    parser.add_argument("--duration", metavar="S", type=parse_seconds, default=math.inf, help="stop after S seconds")
    add_filters(parser)
    add_hosts(parser)
    add_alerts(parser)


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    return with_alert_settings(parser, parser.parse_args(words))


def run(arguments: argparse.Namespace) -> int:
    where_and_when = arguments.directory, arguments.interval, arguments.duration
    with notifying(wishes_of(arguments)) as alerts:
        if names_hosts(arguments):
            require_an_answer(record_hosts(remotes_of(arguments, arguments.interval), *where_and_when, alerts=alerts))
        else:
            record_this_host(selection_of(arguments), *where_and_when, alerts=alerts)
    return 0
