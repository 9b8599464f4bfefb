"""Write this host's frames to stdout, for a viewer that has started this over ssh."""

import argparse
import os
import select
import threading
from collections.abc import Sequence
from contextlib import suppress

from tuiwatch.cli.options import add_interval
from tuiwatch.collect.host_names import WAKING
from tuiwatch.system.files import write_all
from tuiwatch.system.sampling import every
from tuiwatch.wire.frames import HELLO, StreamEncoder

SILENCE_S = 60.0
_FIRST_TIMEOUT_S, _SAMPLE_TIMEOUT_S = 3.0, 1.0

EXAMPLES = "  tuiwatch --hosts a,b    runs it on both"


def stream(interval_s: float, *, details: bool) -> None:
    threading.Thread(target=_leave_with_the_viewer, daemon=True).start()
    write_all(1, HELLO)
    from tuiwatch.collect.collector import Collector  # The hello need not wait for this import.
    from tuiwatch.recording.running import ask_recorders

    encoder = StreamEncoder()
    with Collector(details=details) as collector:
        ask_recorders(collector.continue_from)
        for turn, _ in enumerate(every(interval_s)):
            # Only a snapshot asks for details. A monitor or a recorder takes the GPUs as they come.
            if details and not turn:
                frame = collector.first_sample(lambda _: write_all(2, WAKING))
            else:
                frame = collector.sample(_SAMPLE_TIMEOUT_S if turn else _FIRST_TIMEOUT_S)
            write_all(1, encoder.add(frame))


def _leave_with_the_viewer() -> None:
    poll = select.poll()
    poll.register(0, select.POLLIN)
    # With no events asked for, only a broken pipe is reported.
    poll.register(1, 0)
    with suppress(OSError):
        while (ready := dict(poll.poll(SILENCE_S * 1000))) and 1 not in ready and os.read(0, 4096):
            pass
    # The main thread may be stuck in the driver or in a write, and holds nothing that needs saving.
    os._exit(0)


def configure(parser: argparse.ArgumentParser) -> None:
    add_interval(parser)
    parser.add_argument("--details", action="store_true", help="read every GPU's details")


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Ignore unknown options, since a newer viewer may ask for more than this release knows."""
    return parser.parse_known_args(words)[0]


def run(arguments: argparse.Namespace) -> int:
    stream(arguments.interval, details=arguments.details)
    return 0
