"""This module shows the answer of `why`: as text, on the monitor's screen and as JSON."""

import shlex
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from itertools import zip_longest
from math import isclose
from typing import NamedTuple

from tuiwatch.allocation_lines import folded
from tuiwatch.model.holders import (
    AllocationLine,
    DeviceWhy,
    LibraryCall,
    SourceLine,
    Why,
)
from tuiwatch.model.job import SAME_PEAK_RATIO
from tuiwatch.render.documents import SCHEMA, Document, holder_document, line_document, place_fields
from tuiwatch.render.layout import Pane
from tuiwatch.render.palette import PEAK
from tuiwatch.render.panes.holders import (
    call_rows,
    graph_rows,
    holder_rows,
    line_rows,
    lines_heading,
    short_place,
)
from tuiwatch.render.text import BLANK, Row, clean, fit, plain_text, restyle, row, rule, wrap
from tuiwatch.units import duration, exact_count, plural, size

LineKey = tuple[str, int]
"""A `LineKey` is a device and a line's place in its list. -1 stands for all the smaller lines."""

USUAL_LINES = 10
_SHARE_OF_A_CAUSE, _FEW_TENSORS = 0.2, 4
_SHARE_WORTH_SHOWING, _CALLS_IN_TEXT = 0.05, 3


class WhyBlock(NamedTuple):
    rows: list[Row]
    key: LineKey | None = None


def why_text(why: Why, width: int, most: int, ascii_only: bool) -> str:
    def heaviest(line: AllocationLine, device: DeviceWhy, _: LineKey) -> list[LibraryCall]:
        """Return the innermost of the library calls that hold much."""
        heavy = [each for each in line.beneath if each.bytes >= _SHARE_WORTH_SHOWING * (device.peak_bytes or 0)]
        ends = (each for each, after in zip_longest(heavy, heavy[1:]) if after is None or after.depth <= each.depth)
        return [replace(each, depth=0) for each in sorted(ends, key=lambda each: -each.bytes)[:_CALLS_IN_TEXT]]

    blocks = _blocks(why, width, lambda _: most, heaviest, marks=False)
    return plain_text([spans for block in blocks for spans in block.rows], width, ascii_only)


def why_blocks(why: Why, opened: frozenset[LineKey], width: int, height: int) -> list[WhyBlock]:
    """Return the screen's blocks, with the lines that fit half of it, so that the holders are in sight too."""

    def most(device: DeviceWhy) -> int:
        return len(device.lines) if (device.device, -1) in opened else max(3, min(USUAL_LINES, (height - 12) // 3))

    def calls(line: AllocationLine, _: DeviceWhy, key: LineKey) -> list[LibraryCall]:
        return list(line.beneath) if key in opened else []

    return list(_blocks(why, width - 2, most, calls, marks=True))


def why_pane(blocks: list[WhyBlock], cursor: LineKey | None, width: int, height: int) -> Pane:
    rows: list[Row] = []
    keys: list[LineKey | None] = []
    for block in blocks:
        first, *rest = block.rows
        is_on = block.key is not None and block.key == cursor
        rows += [restyle(fit(row("▸", *first), width - 1), "reverse") if is_on else row(" ", *first)]
        rows += [row(" ", *spans) for spans in rest]
        keys += [block.key] * len(block.rows)
    choices: list[LineKey | None] = [block.key for block in blocks if block.key]

    def click(_: int, line: int) -> str | None:
        return f"select({choices.index(keys[line])})" if 0 <= line < len(keys) and keys[line] in choices else None

    own = [line for line, key in enumerate(keys) if key and key == cursor]
    lines = range(0 if cursor == choices[0] else own[0], own[-1] + 1) if own else None
    return Pane(height, lambda top: rows[top : top + height], len(rows), 0, lines, click)


def _blocks(
    why: Why,
    width: int,
    most: Callable[[DeviceWhy], int],
    calls: Callable[[AllocationLine, DeviceWhy, LineKey], list[LibraryCall]],
    *,
    marks: bool,
) -> Iterator[WhyBlock]:
    traced, aside = ("this file", why.subject) if why.pid is None else (why.subject, f"PID {why.pid}")
    for number, device in enumerate(why.devices):
        name, gap = clean(device.device), [BLANK] * bool(number)
        if device.peak_bytes is not None:
            title = f"High of {traced} on {name}: {size(device.peak_bytes)}" + _in_stage(device.stage)
            heading = rule(clean(title), width, row((clean(aside), "dim")))
            yield WhyBlock([*gap, heading, *_job_peak(why, device, width, marks), lines_heading(device.lines)])
        for place, line in enumerate(folded(device.lines, most(device))):
            key = device.device, -1 if line.folded else place
            shown = calls(line, device, key)
            mark = ("- " if shown else "+ ") if marks and (line.beneath or line.folded) else ""
            beneath = (spans for call in shown for spans in call_rows(call, device, width))
            yield WhyBlock([*line_rows(line, device, width, (mark, "dim")), *beneath], key)
        if cause := _gradients_of(device):
            text = f"The tensors made in backward are probably gradients for {short_place(cause)}: their sizes match."
            yield WhyBlock(wrap(text, width, lead=("  → ", "bold")))
        if holders := device.holders:
            total = row((f"{size(holders.allocated_bytes)} allocated", "dim"))
            table = holder_rows(holders, width, max(most(device), 5))
            yield WhyBlock([BLANK, rule(f"Variables holding memory on {name}", width, total), *table])
        if rest := _history(device, width, with_segments=why.pid is None):
            yield WhyBlock(rest)
    notes = (
        [*why.notes, *([_cost(why)] if why.cost else [])]
        if why.devices or why.notes
        else ["The job has no tensors on a GPU."]
    )
    if notes:
        yield WhyBlock(
            [BLANK] * bool(why.devices) + [spans for note in notes for spans in wrap(note, width, "dim", ("* ", "dim"))]
        )


def _in_stage(stage: str | None) -> str:
    return f", in {stage}" if stage else ""


def _job_peak(why: Why, device: DeviceWhy, width: int, is_on_monitor: bool) -> list[Row]:
    """Say whether what was traced is the job's peak, and if it is not, how to trace that."""
    peak, stage = device.job_peak_bytes, device.job_peak_stage
    if peak is None:
        return []
    if peak <= (device.peak_bytes or 0) * SAME_PEAK_RATIO:
        return wrap("This is as high as the job's peak.", width, "dim")
    text = f"The job's peak is higher: {size(peak)}{_in_stage(stage)}"
    if stage and stage != device.stage:
        command = f"tuiwatch why {why.pid} --stage {shlex.quote(stage)}"
        text += ". Tab chooses the stage." if is_on_monitor else f". To trace it: {command}"
    else:
        text += ", at another time." if stage else "."
    return wrap(text, width, lead=(f"{PEAK[0]} ", PEAK[1]))


def _gradients_of(device: DeviceWhy) -> SourceLine | None:
    """Return the line of the forward pass whose gradients probably make a peak in backward."""
    first, *rest = [line for line in device.lines if line.place and line.tensors] or [AllocationLine(0, 1)]
    if first.stage != "backward" or first.bytes < _SHARE_OF_A_CAUSE * (device.peak_bytes or 0):
        return None
    alike = (
        line
        for line in rest
        if line.stage != "backward" and isclose(line.bytes / line.tensors, first.bytes / first.tensors, rel_tol=0.01)
    )
    return next((line.place for line in alike if first.tensors <= _FEW_TENSORS), None)


def _history(device: DeviceWhy, width: int, *, with_segments: bool) -> list[Row]:
    rows, name = list[Row](), clean(device.device)
    for oom in device.ooms[-3:]:
        text = f"Asked for {size(oom.bytes)}" + (
            "" if oom.free_bytes is None else f", with {size(oom.free_bytes)} free"
        )
        text += f", at {oom.place.file}:{oom.place.line}." if oom.place else "."
        rows += [BLANK, rule(f"Out of memory on {name}", width), *wrap(text, width, "red")]
        rows += wrap(oom.place.code, width, "cyan") if oom.place and oom.place.code else []
    rows += wrap(f"… and {len(device.ooms) - 3} or more before these.", width, "dim") if len(device.ooms) > 3 else []
    if device.graph:
        rows += [BLANK, rule(f"Memory on {name}", width), *graph_rows(device, width)]
    if with_segments and (segments := device.segments) and segments.reserved_bytes:
        text = (
            f"{size(segments.reserved_bytes)} is reserved in {plural(segments.count, 'segment')}, and "
            f"{size(segments.allocated_bytes)} of it is allocated. Fragmentation: {size(segments.split_bytes)}, or "
            f"{segments.split_bytes / segments.reserved_bytes:.0%}, is free but lies between tensors. "
            f"The largest free block is {size(segments.largest_free_bytes)}."
        )
        rows += [BLANK, rule(f"Segments on {name}, at the end", width), *wrap(text, width)]
    return rows


def _cost(why: Why) -> str:
    assert why.cost
    events = exact_count(sum(device.events for device in why.devices))
    slower = (
        f", and ran slower for {duration(why.cost.traced_s)} to record {events} events" if why.cost.traced_s else ""
    )
    return f"To answer, the job was paused for {duration(why.cost.paused_s)}{slower}."


def why_document(why: Why, most: int | None) -> Document:
    return {
        "schema": SCHEMA,
        "pid": why.pid,
        "subject": why.subject,
        "devices": [_device(device, most) for device in why.devices],
        "cost": why.cost and asdict(why.cost),
        "notes": list(why.notes),
    }


def _device(device: DeviceWhy, most: int | None) -> Document:
    holders = device.holders
    return {
        "device": device.device,
        "peak_bytes": device.peak_bytes,
        "stage": device.stage,
        "job_peak_bytes": device.job_peak_bytes,
        "job_peak_stage": device.job_peak_stage,
        "lines": [line_document(line) for line in folded(device.lines, most or len(device.lines))],
        "holders": [holder_document(holder) for holder in holders.largest[:most]] if holders else [],
        **{name: getattr(holders, name, None) for name in ("allocated_bytes", "model_bytes", "unnamed_bytes")},
        "ooms": [
            {"bytes": each.bytes, "free_bytes": each.free_bytes, **place_fields(each.place)} for each in device.ooms
        ],
        "segments": device.segments and asdict(device.segments),
        "events": device.events,
        "graph": {"seconds": device.graph_s, "points": [asdict(point) for point in device.graph]},
    }
