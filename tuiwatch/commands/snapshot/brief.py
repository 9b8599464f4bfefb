"""This module writes `snapshot --brief`: a line for each GPU, with its owners."""

import argparse
import os
import time
from collections.abc import Iterator
from itertools import zip_longest

from tuiwatch.analysis.selection import free_gpus, owners_of
from tuiwatch.cli.output import needs_ascii, stdout_takes_colour
from tuiwatch.cli.selection import names_hosts
from tuiwatch.model.frame import Cluster, Frame, Node
from tuiwatch.model.gpu import Gpu
from tuiwatch.render.charts import load_style
from tuiwatch.render.panes.gpus import short_name
from tuiwatch.render.text import Row, Span, cells, clean, in_ascii, row
from tuiwatch.render.words import known
from tuiwatch.units import clock, mib

_CODES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "cyan": "36"}

_Line = tuple[list[Span], Row]
"""A `_Line` is the cells that line up with those of other lines, and the words that follow them."""


def brief_text(nodes: Cluster, arguments: argparse.Namespace) -> str:
    """Return the lines. They are never cut, since the owners come last."""
    when = [(clock(time.time(), "%Y-%m-%d %H:%M:%S"), "dim")] if arguments.interval else []
    lines: list[_Line] = []
    for node in nodes:
        host = [(clean(node.target), "bold")] if names_hosts(arguments) else []
        lines += [([*when, *host, *aligned], rest) for aligned, rest in _lines(node)]
    columns = zip_longest(*(aligned for aligned, _ in lines), fillvalue=("", ""))
    widths = [max(cells(text) for text, _ in column) for column in columns]
    colour = arguments.output in (None, "-") and os.isatty(1) and stdout_takes_colour()
    ascii_only, output = needs_ascii(arguments), ""
    for aligned, rest in lines:
        spans: Row = ()
        for (text, style), width in zip(aligned, widths, strict=False):
            spans += row((text, style), " " * (width - cells(text) + 2))
        spans = in_ascii(spans + rest) if ascii_only else spans + rest
        output += "".join(_painted(span) if colour else span[0] for span in spans).rstrip() + "\n"
    return output


def _painted(span: Span) -> str:
    text, style = span
    codes = ";".join(_CODES[word] for word in style.split() if word in _CODES)
    return f"\x1b[{codes}m{text}\x1b[0m" if codes else text


def _lines(node: Node) -> Iterator[_Line]:
    frame = node.frame
    if node.error or not (frame and frame.gpus):
        reason = node.error or (frame and (frame.driver.error or next(iter(frame.notes), None))) or "No GPUs."
        yield [], row((clean(reason.replace("\n", " ")), "red" if node.error else ""))
        return
    for gpu in frame.gpus:
        names = [(str(gpu.index), "bold"), (short_name(gpu.name), "")]
        if gpu.state == "ok":
            yield [*names, *_readings(gpu)], _owners(frame, gpu)
        else:
            yield names, row((f"{gpu.state.upper()} {clean(gpu.error or '')}", "red"))


def _readings(gpu: Gpu) -> list[Span]:
    used, total = gpu.memory_used_bytes, gpu.memory_total_bytes
    return [
        (known(gpu.temperature_c, "C").rjust(3), ""),
        (known(gpu.utilization_percent, "%").rjust(4), "bold" if gpu.utilization_percent else "dim"),
        (f"{mib(used):>{len(mib(total))}}/{mib(total)} MiB", load_style(used / total) if used and total else ""),
    ]


def _owners(frame: Frame, gpu: Gpu) -> Row:
    if gpu.index in free_gpus(frame):
        return row(("free", "bold green"))
    spans: Row = ()
    for owner in owners_of(frame, gpu):
        held = "" if owner.used_bytes is None else f"({mib(owner.used_bytes)}{'' if owner.exact else '+'})"
        spans += row((clean(owner.user or "unknown"), "cyan"), held, " ")
    if gpu.index in frame.gpus_of_hidden:
        return (*spans, ("(others)", "dim"))
    return spans or row(("(no owner seen)", "dim"))
