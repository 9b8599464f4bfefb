"""This module draws the layer map as strips, in which each layer is as wide as its share of the memory."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tuiwatch.analysis.layer_map import Block, BlockKey, DeviceMap, device_maps, layer_running, summed_parts
from tuiwatch.analysis.layers import cached_by_identity, is_the_peak, numbered_after, place_words, range_name, runs
from tuiwatch.model.job import Job
from tuiwatch.model.layers import Model
from tuiwatch.render import palette
from tuiwatch.render.charts import bar
from tuiwatch.render.text import BLANK, IN_MIB, Row, Span, clean, crop, fit, flow, is_narrow, joined_runs, row, rule
from tuiwatch.units import exact_mib, mib, plural

_PARTS = (palette.WEIGHTS, palette.GRADIENTS, palette.OPTIMIZER, palette.ACTIVATIONS, palette.OUTSIDE)
_PART_NAMES = ("weights", "gradients", "optimizer", "activations", "other tensors")
# A narrower layer could not show its parts, so it is drawn as one block with the rest of its range.
_LEAST_CELLS = 3
_LEAST_NAME, _CELLS_WITH_A_GAP = 5, 8
_WIDEST_LABEL = 22


class Zoom(NamedTuple):
    """A `Zoom` is the inside of an opened row, which gets a strip of its own."""

    name: str
    blocks: tuple[Block, ...]
    cursor: frozenset[BlockKey]


NEXT_RUN_HINT = "tuiwatch run --layers measures them."


class _Facts(NamedTuple):
    """These are what the map needs of a device besides its layers. They seldom change, so the drawing is cached."""

    device: str
    peak_bytes: int = 0
    peak_stage: str | None = None
    oom_stage: str | None = None
    """This is None with no OOM, and empty if the OOM was in no stage."""
    oom_module: str | None = None


class _Mark(NamedTuple):
    sign: Span
    at: BlockKey | None
    labels: tuple[str, ...]
    """The first label that fits is used."""


class _Line:
    """A `_Line` is a row of cells, in which no text is written over another."""

    def __init__(self, width: int) -> None:
        self.glyphs, self.styles, self._taken = [" "] * width, [""] * width, [False] * width

    def draw(self, start: int, text: str, style: str) -> None:
        for x, char in enumerate(text[: max(0, len(self.glyphs) - start)], start):
            self.glyphs[x], self.styles[x] = char, style

    def write(self, start: int, text: str, style: str) -> bool:
        """Write the text if its cells are free, and return whether they were."""
        text = text if is_narrow(text) else "".join(char if is_narrow(char) else "?" for char in text)
        end = start + len(text)
        if start < 0 or end > len(self.glyphs) or any(self._taken[start:end]):
            return False
        self._taken[start:end] = [True] * len(text)
        self.draw(start, text, style)
        return True

    def row(self) -> Row:
        return joined_runs("".join(self.glyphs), self.styles)


class _Strip:
    def __init__(self, blocks: Sequence[Block], scale_bytes: int, width: int, cursor: frozenset[BlockKey]) -> None:
        self._width, self._cursor = width, cursor
        self._cells: dict[BlockKey, range] = {}
        per_byte, before = width / max(1, scale_bytes), 0
        for block in blocks:
            start, before = round(before * per_byte), before + block.bytes
            self._cells[block.key] = range(min(start, width), min(round(before * per_byte), width))

        def follows(one: Block, other: Block) -> bool:
            are_narrow = max(one.bytes, other.bytes) * per_byte < _LEAST_CELLS
            return are_narrow and one.key[0] == other.key[0] and numbered_after(one.key[1], other.key[1])

        self._groups = [(run, self._span(each.key for each in run)) for run in runs(blocks, follows)]
        self._groups = [(run, cells) for run, cells in self._groups if cells]
        self.used: set[int] = set()
        """These are the indices of the parts that are large enough to be drawn."""
        self._bar = self._draw_blocks()

    def _span(self, keys: Iterable[BlockKey]) -> range:
        found = [self._cells[key] for key in keys if key in self._cells]
        return range(min(each.start for each in found), max(each.stop for each in found)) if found else range(0)

    def _middle(self, key: BlockKey) -> int:
        cells = self._cells[key]
        return min(self._width - 1, cells.start + len(cells) // 2)

    def _draw_blocks(self) -> _Line:
        line = _Line(self._width)
        line.draw(0, palette.EMPTY[0] * self._width, palette.EMPTY[1])
        for run, cells in self._groups:
            sums = summed_parts(block.parts for block in run)
            parts = list(zip(sums, _PARTS, strict=True))
            # A bar gives its first part a cell however small it is, so those under half a cell are left out.
            parts = [part for part in parts if 2 * part[0] * len(cells) >= sum(sums)] or [max(parts)]
            self.used.update(_PARTS.index(look) for _, look in parts)
            has_gap = len(cells) >= _CELLS_WITH_A_GAP and cells is not self._groups[-1][1]
            line.draw(cells.start, " " * len(cells), "")
            x = cells.start
            for text, style in bar(parts, sum(amount for amount, _ in parts), len(cells) - has_gap):
                line.draw(x, text, style)
                x += len(text)
        return line

    def bar(self, marks: Sequence[_Mark] = ()) -> Row:
        """Return the blocks. Marks that have no row of their own stand in the bar."""
        self._put_signs(self._bar, marks)
        return self._bar.row()

    def _put_signs(self, line: _Line, marks: Sequence[_Mark]) -> list[int | None]:
        places: list[int | None] = []
        for sign, at, _ in marks:
            x = self._middle(at) if at in self._cells else None
            near = () if x is None else (x, x - 1, x + 1)
            places.append(next((each for each in near if line.write(each, *sign)), None))
        return places

    def marks(self, marks: Sequence[_Mark]) -> Row:
        """Draw each sign above its block, with a label beside it. A mark with no known block has only its label."""
        line = _Line(self._width)
        for x, ((_, style), _, labels) in zip(self._put_signs(line, marks), marks, strict=True):
            for label in labels:
                ways = [(0, f"{label} "), (self._width - len(label) - 1, f" {label}")]
                ways = ways if x is None else [(x + 1, f" {label} "), (x - len(label) - 1, f"{label} ")]
                if any(line.write(start, text, style.removeprefix("bold ")) for start, text in ways):
                    break
        return line.row()

    def names(self) -> Row:
        """Draw a bracket under each block, with its name where that fits, and the cursor's in reverse."""
        line, before = _Line(self._width), ""
        labels: list[tuple[int, int, str]] = []
        for run, cells in self._groups:
            line.draw(cells.start, "└" + "─" * (len(cells) - 1), "dim")
            names = [block.key[1] for block in run]
            name, room = short_name(range_name(names)), len(cells) - 1
            number = name[len(name.rstrip("0123456789")) :] if len(run) == 1 else ""
            forms = [name] if number else [f"{name} {mib(sum(block.bytes for block in run))}", name]
            labels += [(0, cells.start, form) for form in forms if len(form) <= room]
            if number and not numbered_after(before, names[0]):
                # The first of a range may reach under the next few, which need only their numbers.
                labels.append((1, cells.start, name))
            if len(number) <= room and (number or room >= _LEAST_NAME):
                labels.append((2, cells.start, number or crop(name, room)))
            before = names[-1]
        for _, start, label in sorted(labels, key=lambda each: each[0]):
            line.write(start, f"└{label}", "")
        if chosen := self._cursor & self._cells.keys():
            for x in self._span(chosen) or [self._middle(min(chosen))]:
                line.styles[x] = "reverse"
        return line.row()


def layer_strips(
    job: Job,
    width: int,
    height: int,
    hint: str = "Press l to measure them.",
    cursor: frozenset[BlockKey] = frozenset(),
    zoom: Zoom | None = None,
) -> list[Row]:
    """Draw a titled map in at most `height` rows, or none if the job has no model.

    `hint` follows the words that activations are not measured.
    """
    facts = tuple(_facts(job, each.device) for each in device_maps(job.models))
    return list(_drawn(job.models, facts, width, height, hint, cursor, zoom)) if facts and height > 1 else []


def _facts(job: Job, device: str) -> _Facts:
    if (allocator := job.device(device)) is None:
        return _Facts(device)
    peak_bytes = allocator.peak_allocated_bytes
    stages = (each.name for each in job.stages if each.device == device and each.peak_allocated_bytes == peak_bytes)
    event = next((each for each in reversed(job.events) if each.oom and each.device == device), None)
    module = event.oom.circumstances.module if event and event.oom and event.oom.circumstances else None
    return _Facts(device, peak_bytes, next(stages, None), (event.stage or "") if event else None, module)


@cached_by_identity(16)
def _drawn(
    models: Sequence[Model],
    facts: tuple[_Facts, ...],
    width: int,
    height: int,
    hint: str,
    cursor: frozenset[BlockKey],
    zoom: Zoom | None,
) -> list[Row]:
    maps = device_maps(models)
    marks = [_marks(models, each, own) for each, own in zip(maps, facts, strict=True)]
    # Strips with no room for names beneath them say at their side what they mostly hold.
    is_tight = len(maps) > 1 and height < 2 * len(maps) + 3 + 2 * bool(zoom)
    labels = [f"{clean(each.device)} {_largest_range(each)}" if is_tight else clean(each.device) for each in maps]
    label_width = min(_WIDEST_LABEL, width // 3, max(4, *map(len, labels))) + 1
    scale_bytes = max(each.bytes for each in maps)
    sized = mib if scale_bytes >> 24 else exact_mib
    total_width = len(sized(scale_bytes)) + 1
    room = max(1, width - label_width - total_width)

    def framed(middle: Row, label: str = "", total_bytes: int | None = None) -> Row:
        total = "" if total_bytes is None else sized(total_bytes)
        return (*fit(row((label, "bold")), label_width - 1), (" ", ""), *middle, (total.rjust(total_width), ""))

    # Each row has a rank, and those of the highest ranks are dropped until the rest fit.
    ranked: list[tuple[int, Row]] = []
    main = max(range(len(maps)), key=lambda place: (facts[place].oom_stage is not None, facts[place].peak_bytes))
    strips = [_Strip(each.blocks, scale_bytes, room, cursor) for each in maps]
    bars = {}
    for place, (each, strip) in enumerate(zip(maps, strips, strict=True)):
        has_cursor = any(block.key in cursor for block in each.blocks)
        ranked += [(2 if place == main else 7, framed(strip.marks(marks[place])))] if marks[place] else []
        bars[len(ranked)] = place
        ranked += [(0, BLANK), (3 if has_cursor or len(maps) == 1 else 6, framed(strip.names()))]
    if zoom:
        total_bytes = sum(block.bytes for block in zoom.blocks)
        inside = _Strip(zoom.blocks, total_bytes, room, zoom.cursor)
        own_marks = [mark for each in marks for mark in each]
        strips.append(inside)
        has_activations = any(block.parts[3] for block in zoom.blocks)
        words = f"Inside {clean(zoom.name)}" + ("" if has_activations else ", without activations")
        ranked += [(5, framed(row((crop(words, room), "dim"))))]
        ranked += [(1, framed(inside.bar(own_marks), "zoom", total_bytes)), (1, framed(inside.names()))]
    ranked += [(4, row((note, "dim")))] if (note := _note(maps[main], facts[main], hint)) else []
    used = set[int]().union(*(strip.used for strip in strips))
    legend = [row(_PARTS[part], (f" {_PART_NAMES[part]}", "dim")) for part in sorted(used)]
    legend_rows = flow(legend, room)
    ranked += [(8, framed(spans)) for spans in legend_rows]
    ranks = sorted(rank for rank, _ in ranked)
    least_dropped = max(1, ranks[height - 1]) if len(ranks) >= height else 9
    for line, place in bars.items():
        has_row = (2 if place == main else 7) < least_dropped
        ranked[line] = (
            0,
            framed(strips[place].bar(() if has_row else marks[place]), labels[place], maps[place].bytes),
        )
    rows = [spans for rank, spans in ranked if rank < least_dropped]
    if len(rows) >= height:
        rows[height - 2 :] = [row((f"… and {plural(len(rows) - height + 2, 'more device')}", "dim"))]
    title = f"Layer map, {clean(models[0].name)}" + (f" and {len(models) - 1} more" if len(models) > 1 else "")
    keys = flow([*legend, IN_MIB], width - len(title) - 8) if least_dropped <= 8 else []
    return [rule(title, width, keys[0] if len(keys) == 1 else IN_MIB), *(fit(spans, width) for spans in rows)]


def _largest_range(shown: DeviceMap) -> str:
    ranges = runs(shown.blocks, lambda one, other: numbered_after(one.key[1], other.key[1]))
    largest = max(ranges, key=lambda run: sum(block.bytes for block in run))
    return short_name(range_name([block.key[1] for block in largest]))


def _marks(models: Sequence[Model], shown: DeviceMap, facts: _Facts) -> list[_Mark]:
    marks = []
    if facts.oom_stage is not None:
        at = layer_running(models, facts.oom_module)
        where = "in the optimizer's step" if facts.oom_stage == "optimizer" else "at an unknown layer"
        words = (f"OOM in {short_name(at[1])}", "OOM") if at else (f"× OOM {where}", "× OOM")
        marks.append(_Mark(palette.OOM, at, words))
    if high := shown.high:
        stage, place = clean(high.stage), clean(place_words(high))
        word = "peak" if is_the_peak(high, facts.peak_bytes) else "high"
        what = "peak" if word == "peak" else f"high of step {high.step}"
        full = f"{what}: {mib(high.bytes)} MiB in {stage}, {place}"
        labels = (full, f"{word} in {stage}, {place}", f"{word} in {stage}", word)
        marks.append(_Mark(palette.PEAK, shown.high_at, labels))
    return marks


def _note(shown: DeviceMap, facts: _Facts, hint: str) -> str:
    """Say how much of the peak the map leaves out, if it leaves out any."""
    if not facts.peak_bytes or (shown.high and is_the_peak(shown.high, facts.peak_bytes)):
        return ""
    share = f"{min(100, shown.bytes * 100 // facts.peak_bytes)}% of {clean(shown.device)}'s peak"
    if shown.high is None and shown.bytes >= facts.peak_bytes:
        return ""
    if shown.high is None:
        return f"Without activations: {share}. {hint}".rstrip()
    stage = f" in {clean(facts.peak_stage)}" if facts.peak_stage else ""
    return f"This is {share}, {mib(facts.peak_bytes)} MiB{stage}, which was not measured."


def short_name(name: str) -> str:
    """Shorten `model.layers.0-9` to `layers.0-9`, and `model.norm` to `norm`."""
    parts = clean(name).split(".")
    return ".".join(parts[-2:] if parts[-1][:1].isdecimal() else parts[-1:])
