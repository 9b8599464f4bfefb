"""Record this node without a screen, until Ctrl-C. Many nodes can share one directory."""

import argparse
import math
import os
import signal
import threading
import time
from contextlib import closing

from tuiwatch.cli.errors import FAILED, UserError
from tuiwatch.cli.filters import add_filters, require_gpus, selection_of
from tuiwatch.cli.hosts import add_hosts, names_hosts, record_hosts
from tuiwatch.cli.progress import Progress
from tuiwatch.cli.recorder import Recorder
from tuiwatch.cli.values import parse_seconds
from tuiwatch.collect.collector import Collector
from tuiwatch.model.recording import Header

EXAMPLES = """\
  tuiwatch record runs/tonight                   then: tuiwatch report runs/tonight
  srun --ntasks-per-node 1 tuiwatch record DIR   a file a node
  tuiwatch record DIR --hosts 'node[01-16]'      the same, over ssh
  tuiwatch run --record DIR train.py             one job, from start to end"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="made if need be; nothing in it is overwritten")
    parser.add_argument(
        "--interval", metavar="S", type=parse_seconds, default=1.0, help="seconds a sample (default: 1)"
    )
    parser.add_argument("--duration", metavar="S", type=parse_seconds, default=math.inf, help="stop after S seconds")
    add_filters(parser)
    add_hosts(parser)


def run(arguments: argparse.Namespace) -> int:
    selection, stopping = selection_of(arguments), threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda *_: stopping.set())
    if names_hosts(arguments):
        return record_hosts(arguments, stopping)
    with Collector() as collector:
        due = time.monotonic()
        frame, end = collector.sample(), due + arguments.duration
        require_gpus(selection, frame)
        with closing(Recorder(arguments.directory, Header(os.uname().nodename))) as recorder:
            Progress().say(f"Recording into {recorder.path}. Ctrl-C stops.")
            recorder.add(selection.apply(frame))
            while not (recorder.error or stopping.is_set() or due >= end):
                due = min(end, max(due + arguments.interval, time.monotonic()))
                stopping.wait(min(due - time.monotonic(), threading.TIMEOUT_MAX))
                recorder.add(selection.apply(collector.sample()))
    if recorder.error:
        raise UserError(f"{recorder.error}.", FAILED)
    return 0
