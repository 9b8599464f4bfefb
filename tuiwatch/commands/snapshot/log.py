"""This module writes snapshots as JSON or CSV, and keeps a log of those or of brief ones, here or for other hosts.

A log's file is added to, so that a restart loses nothing.
"""

import argparse
import csv
import json
import math
import os
import re
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from tuiwatch.cli.console import say
from tuiwatch.cli.output import emit, json_text
from tuiwatch.cli.selection import names_hosts, remotes_of, require_an_answer, selection_of
from tuiwatch.commands.snapshot.columns import GPUS, PROCESSES, CsvTable
from tuiwatch.errors import FAILED, UserError
from tuiwatch.model.frame import Cluster, Frame, Node
from tuiwatch.render.documents import cluster_document, snapshot_document
from tuiwatch.system.files import write_all
from tuiwatch.system.sampling import every

_JSON_START = '{"schema":'
_BRIEF_START = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d  ")
_ROW_START = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d+\.\d+,")
_LONGEST_LINE = 1 << 16
_OLDEST_REMOTE_S = 5.0

_Source = Iterator[tuple[Cluster, Callable[[], Cluster]]]
"""A source yields the first sample, and a function that takes each later one."""


class Log:
    def __init__(self, path: str | None, header: str) -> None:
        """Open the log. A file that is not empty gets no second header."""
        self._path = None if path == "-" else path
        with self._naming_the_file():
            self._pending = self._opening(header)
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            self._descriptor = os.dup(1) if self._path is None else os.open(self._path, flags, 0o666)
        self.unread = threading.Event()
        """This is set once a pipe's reader has gone, which a write would only show a whole interval later."""
        threading.Thread(target=self._await_hang_up, daemon=True).start()

    def write(self, text: str) -> None:
        with self._naming_the_file():
            write_all(self._descriptor, (self._pending + text).encode("utf-8", "replace"))
        self._pending = ""

    def _opening(self, header: str) -> str:
        if self._path is None or not os.path.isfile(self._path) or not os.path.getsize(self._path):
            return header
        with open(self._path, "rb") as file:
            file.seek(-1, os.SEEK_END)
            # A full disk may have cut the last line short.
            return "" if file.read(1) == b"\n" else "\n"

    def _await_hang_up(self) -> None:
        poll = select.poll()
        # With no events asked for, only a broken pipe or a hang-up is reported.
        poll.register(self._descriptor, 0)
        poll.poll()
        self.unread.set()

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise UserError(f"cannot write {self._path or 'the output'}: {error.strerror}.", FAILED) from error


def write_once(arguments: argparse.Namespace) -> None:
    table = _table(arguments) if arguments.csv else None
    with _remote_source(arguments, 1.0) if names_hosts(arguments) else _local_source(arguments) as (nodes, _):
        pass
    if table:
        emit(table.header * (not arguments.no_header) + _rows(table, nodes, {}), arguments.output)
    else:
        emit(json_text(_document(arguments, nodes)), arguments.output)
    require_an_answer(nodes)


def _first_line(path: str | None) -> str:
    if path and path != "-" and os.path.isfile(path):
        with suppress(OSError), open(path, encoding="utf-8", errors="replace", newline="") as file:
            return file.readline(_LONGEST_LINE)
    return ""


def _header_in(line: str) -> list[str] | None:
    names = line.rstrip("\n").split(",")
    return names if {*GPUS.names, *PROCESSES.names}.issuperset(names) else None


def refuse_to_overwrite_log(arguments: argparse.Namespace) -> None:
    """Refuse to overwrite a log because --count was forgotten. A CSV is a log if a host has several times in it."""
    path, first = arguments.output, _first_line(arguments.output)
    is_log, header = bool(_BRIEF_START.match(first)), _header_in(first)
    names = header or (_table(arguments).names if arguments.no_header or _ROW_START.match(first) else [])
    if first and ("host" in names or not names_hosts(arguments)):
        with suppress(OSError, csv.Error), open(path, encoding="utf-8", errors="replace", newline="") as file:
            rows = islice(csv.DictReader(file, names), bool(header), None)
            times = ((row.get("host"), row.get("unix_time_s") or row.get("time")) for row in rows)
            first_times: dict[str | None, str] = {}
            is_log |= any(when and first_times.setdefault(host, when) != when for host, when in times)
    if is_log:
        raise UserError(f"{path} is a log of several samples. To add one to it, add --count 1.")


def keep_writing(arguments: argparse.Namespace) -> None:
    interval_s, (header, text_of) = arguments.interval, _form_of_log(arguments)
    # Hosts keep their own beat, so they are asked for more than is logged, and each turn finds a new frame.
    remote_s = min(interval_s / 2, _OLDEST_REMOTE_S)
    source = _remote_source(arguments, remote_s) if names_hosts(arguments) else _local_source(arguments)
    with suppress(KeyboardInterrupt), source as (nodes, sample):
        require_an_answer(nodes)
        log = Log(arguments.output, header)
        beats = islice(every(interval_s, log.unread, arguments.duration or math.inf), arguments.count)
        for turn, has_stopped in enumerate(beats):
            if has_stopped:
                break
            log.write(text_of(sample() if turn else nodes))


def _form_of_log(arguments: argparse.Namespace) -> tuple[str, Callable[[Cluster], str]]:
    """Return the log's header, and what writes a sample. A file that holds something else is refused."""
    first = _first_line(arguments.output)
    if arguments.json and (not first or first.startswith(_JSON_START)):
        return "", lambda nodes: json.dumps(_document(arguments, nodes), separators=(",", ":")) + "\n"
    if arguments.brief and (not first or _BRIEF_START.match(first)):
        from tuiwatch.commands.snapshot.brief import brief_text

        return "", lambda nodes: brief_text(nodes, arguments)
    if arguments.csv and (table := _table_continuing(first, arguments)):
        logged: dict[str, Frame] = {}
        return table.header * (not arguments.no_header), lambda nodes: _rows(table, nodes, logged)
    columns = "" if _header_in(first) is None else f" Its columns are {first.strip()}."
    raise UserError(f"{arguments.output} holds something other than this kind of log.{columns} Name another file.")


def _table_continuing(first: str, arguments: argparse.Namespace) -> CsvTable | None:
    """Return the table whose rows can follow a file's first line. An earlier release's log keeps its fewer columns."""
    table, header = _table(arguments), _header_in(first)
    if not first or header == table.names:
        return table
    if header is None:
        cells = next(csv.reader([first.replace("\0", "")]))
        return table if arguments.no_header and len(cells) == len(table.names) else None
    is_earlier = arguments.fields is None and "error" in header and header == table.names[: len(header)]
    return table._replace(names=header) if is_earlier else None


@contextmanager
def _local_source(arguments: argparse.Namespace) -> _Source:
    from tuiwatch.collect.collector import Collector, sample_with_rates

    selection = selection_of(arguments)

    def chosen(frame: Frame) -> Cluster:
        return (Node(frame.host.name, selection.apply(frame)),)

    with Collector(details=not arguments.brief, counters=not arguments.brief) as collector:
        first = collector.first_sample(say) if arguments.brief else sample_with_rates(collector, say)
        selection.require_gpus(first)
        yield chosen(first), lambda: chosen(collector.sample())


@contextmanager
def _remote_source(arguments: argparse.Namespace, interval_s: float) -> _Source:
    with remotes_of(arguments, interval_s, details=not arguments.brief) as remotes:
        yield remotes.wait(), remotes.sample


def _document(arguments: argparse.Namespace, nodes: Cluster) -> object:
    frame = nodes[0].frame
    return snapshot_document(frame) if frame and not names_hosts(arguments) else cluster_document(nodes)


def _table(arguments: argparse.Namespace) -> CsvTable:
    table = PROCESSES if arguments.processes else GPUS
    return table if arguments.fields is None else table.with_fields(arguments.fields)


def _rows(table: CsvTable, nodes: Cluster, logged: dict[str, Frame]) -> str:
    """Return the rows of the new frames. A host that is late or down keeps its last frame, which is logged once."""
    pieces = []
    for node in nodes:
        if node.error:
            pieces.append(table.failure(time.time(), node.target, node.error))
        elif node.frame and node.frame is not logged.get(node.target):
            logged[node.target] = node.frame
            pieces.append(table.lines(node.frame, node.target))
    return "".join(pieces)
