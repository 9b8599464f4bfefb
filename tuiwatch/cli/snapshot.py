"""Print every GPU, process and hooked job once: as plain text for a bug report, or as JSON."""

import argparse

from tuiwatch.analysis.selection import Selection
from tuiwatch.cli.filters import add_filters, require_gpus, selection_of
from tuiwatch.cli.hosts import add_hosts, names_hosts, print_hosts
from tuiwatch.cli.output import emit, stdout_needs_ascii
from tuiwatch.collect.collector import Collector
from tuiwatch.model.frame import Frame

EXAMPLES = """\
  tuiwatch snapshot -o memory.txt       save it for a bug report
  tuiwatch snapshot --width 120         leave more room for command lines
  tuiwatch snapshot --json --pid 4242   one job's figures, for a script"""

DEFAULT_WIDTH = 80
_WIDTHS = range(40, 1001)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="write FILE, whole or not at all, instead of printing")
    parser.add_argument("--json", action="store_true", help="JSON instead of text")
    parser.add_argument("--width", metavar="N", type=parse_width, default=DEFAULT_WIDTH, help="columns (default: 80)")
    parser.add_argument("--ascii", action="store_true", help="draw with ASCII only")
    add_filters(parser)
    add_hosts(parser)


def run(arguments: argparse.Namespace) -> int:
    ascii_only = arguments.ascii or (arguments.output in (None, "-") and stdout_needs_ascii())
    if names_hosts(arguments):
        return print_hosts(
            arguments, width=arguments.width, ascii_only=ascii_only, as_json=arguments.json, output=arguments.output
        )
    frame = _sample(selection_of(arguments))
    emit(_as_json(frame) if arguments.json else _as_text(frame, arguments.width, ascii_only), arguments.output)
    return 0


def print_snapshot(selection: Selection, *, ascii_only: bool) -> None:
    emit(_as_text(_sample(selection), DEFAULT_WIDTH, ascii_only))


def _sample(selection: Selection) -> Frame:
    with Collector(details=True) as collector:
        frame = collector.sample()
    require_gpus(selection, frame)
    return selection.apply(frame)


def _as_text(frame: Frame, width: int, ascii_only: bool) -> str:
    from tuiwatch.render.snapshot import snapshot_text

    return snapshot_text(frame, width=width, ascii_only=ascii_only)


def _as_json(frame: Frame) -> str:
    import json

    from tuiwatch.render.document import snapshot_document

    return json.dumps(snapshot_document(frame), indent=2) + "\n"


def parse_width(text: str) -> int:
    if not text.isdecimal() or int(text) not in _WIDTHS:
        raise argparse.ArgumentTypeError(f"expected {_WIDTHS[0]} to {_WIDTHS[-1]} columns, not {text!r}")
    return int(text)
