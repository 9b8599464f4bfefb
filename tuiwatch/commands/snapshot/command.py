"""Print every GPU, process and hooked job as text, JSON or CSV, or keep a log."""

import argparse
from collections.abc import Sequence

from tuiwatch.cli.options import add_output, parse_count, parse_interval
from tuiwatch.cli.output import emit, needs_ascii
from tuiwatch.cli.selection import add_filters, add_hosts, names_hosts, remotes_of, require_an_answer, selection_of
from tuiwatch.model.frame import Frame, Node

EXAMPLES = """\
  tuiwatch snapshot --brief             a line for each GPU, with its owners
  tuiwatch snapshot -o memory.txt       save it for a bug report
  tuiwatch snapshot --width 120         leave more room for command lines
  tuiwatch snapshot --json --pid 4242   one job's figures, for a script
  tuiwatch snapshot --csv --processes   a row for each process on each GPU
  tuiwatch snapshot --csv --fields gpu,memory_free_mib --no-header
  tuiwatch snapshot --csv --interval 10 -o gpus.csv
                                        log every GPU until Ctrl-C"""


def configure(parser: argparse.ArgumentParser) -> None:
    add_output(parser, "csv")
    parser.add_argument("--brief", action="store_true", help="only a line for each GPU, with its owners")
    group = parser.add_argument_group("with --csv")
    group.add_argument("--processes", action="store_true", help="rows of processes instead of GPUs")
    group.add_argument("--fields", metavar="A,B", help="only these columns of the header, in this order")
    group.add_argument("--no-header", action="store_true", help="leave out the line of names")
    group = parser.add_argument_group("keeping a log (with --csv, --json or --brief; -o then adds to FILE)")
    group.add_argument("--interval", metavar="S", type=parse_interval, help="take a sample every S seconds")
    group.add_argument("--count", metavar="N", type=parse_count, help="stop after N samples")
    group.add_argument("--duration", metavar="S", type=parse_interval, help="stop after S seconds")
    add_filters(parser)
    add_hosts(parser)


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    arguments = parser.parse_args(words)
    if arguments.processes and not arguments.csv:
        parser.error("--processes needs --csv. Text and JSON always list the processes.")
    if (arguments.fields is not None or arguments.no_header) and not arguments.csv:
        parser.error("--fields and --no-header need --csv.")
    if arguments.brief and (arguments.csv or arguments.json):
        parser.error("--brief is text. For fewer columns of CSV, use --csv --fields A,B")
    for name in ("interval", "count", "duration"):
        if getattr(arguments, name):
            if not (arguments.csv or arguments.json or arguments.brief):
                parser.error(f"--{name} needs --csv, --json or --brief. To watch the text change, run: tuiwatch")
            arguments.interval = arguments.interval or 1.0
    return arguments


def run(arguments: argparse.Namespace) -> int:
    # The monitor calls this too, for text: it has no --csv, and its --interval asks for no log.
    is_brief = getattr(arguments, "brief", False)
    if hasattr(arguments, "brief") and arguments.output and not arguments.interval:
        from tuiwatch.commands.snapshot.log import refuse_to_overwrite_log

        refuse_to_overwrite_log(arguments)
    if is_brief and not arguments.interval:
        _print_brief(arguments)
    elif is_brief or arguments.json or getattr(arguments, "csv", False):
        from tuiwatch.commands.snapshot.log import keep_writing, write_once

        (keep_writing if arguments.interval else write_once)(arguments)
    elif names_hosts(arguments):
        _print_hosts(arguments)
    else:
        _print_this_host(arguments)
    return 0


def _print_brief(arguments: argparse.Namespace) -> None:
    from tuiwatch.commands.snapshot.brief import brief_text

    if names_hosts(arguments):
        with remotes_of(arguments, 1.0) as remotes:
            nodes = remotes.wait()
    else:
        frame = _sample(arguments, details=False)
        nodes = (Node(frame.host.name, frame),)
    emit(brief_text(nodes, arguments), arguments.output)
    require_an_answer(nodes)


def _sample(arguments: argparse.Namespace, *, details: bool) -> Frame:
    from tuiwatch.cli.console import say
    from tuiwatch.collect.collector import Collector

    selection = selection_of(arguments)
    with Collector(details=details, counters=details) as collector:
        frame = collector.first_sample(say)
    selection.require_gpus(frame)
    return selection.apply(frame)


def _print_this_host(arguments: argparse.Namespace) -> None:
    from tuiwatch.render.snapshot import snapshot_text

    frame = _sample(arguments, details=True)
    emit(snapshot_text(frame, width=arguments.width, ascii_only=needs_ascii(arguments)), arguments.output)
    frame.driver.require_answer()


def _print_hosts(arguments: argparse.Namespace) -> None:
    with remotes_of(arguments, 1.0, details=True) as remotes:
        from tuiwatch.render.snapshot import cluster_text

        nodes = remotes.wait()
    emit(cluster_text(nodes, arguments.width, needs_ascii(arguments)), arguments.output)
    require_an_answer(nodes)
