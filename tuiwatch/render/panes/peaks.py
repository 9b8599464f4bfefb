"""This module shows which stage sets each device's peak, and what happened at each OOM."""

from collections.abc import Sequence
from itertools import pairwise

from tuiwatch.analysis.jobs import Trouble, trouble
from tuiwatch.analysis.layers import peak_place
from tuiwatch.analysis.oom.cures import Diagnosis
from tuiwatch.analysis.oom.diagnosis import diagnose
from tuiwatch.analysis.oom.need import operands
from tuiwatch.analysis.oom.shortage import Shortage, neighbour_name, oom_events, outcome
from tuiwatch.analysis.peak import is_inference, peak_advice, peak_stage, training_bytes
from tuiwatch.model.holders import DeviceWhy, TensorShape
from tuiwatch.model.job import Allocator, Event, Job, Oom, Stage
from tuiwatch.render.charts import bar
from tuiwatch.render.palette import METER, PEAK
from tuiwatch.render.panes.holders import holder_rows, line_rows, lines_heading, short_place
from tuiwatch.render.panes.layers import SHORT_DTYPES
from tuiwatch.render.panes.memory import breakdown_rows, events_table, input_shape
from tuiwatch.render.table import Cell, Column, table
from tuiwatch.render.text import BLANK, IN_MIB, Row, clean, crop, crop_start, row, rule, wrap
from tuiwatch.render.words import known_phrases, phrase
from tuiwatch.units import clock, duration, exact_count, mib, shape_text, size

_LABEL_WIDTH, _LONGEST_FACT = 9, 4000
_STYLES = {"": "cyan", "Cause": "bold red"}
# This leaves a screen of 24 rows room for the report's other lines and a prompt.
_BRIEF_ROWS = 19
MOST_EVENTS, MOST_OOMS = 12, 3
"""A snapshot or a report shows at most this many. The JSON has them all."""


def verdicts(job: Job) -> list[str]:
    """Return a sentence on the peak of each device in use, the highest peak first."""
    devices = sorted(job.devices, key=lambda device: -device.peak_allocated_bytes)
    return [verdict(job, device) + _benchmark_note(device) for device in devices if device.peak_allocated_bytes > 0]


def verdict(job: Job, device: Allocator) -> str:
    name, peak = device.device, device.peak_allocated_bytes
    stages = [stage for stage in job.stages if stage.device == name and _peak_bytes(stage) > 0]
    if job.outran_its_state:
        return f"{name} peaked at {size(peak)}. The job died too soon to save its stages, or what held its memory."
    if not stages:
        return f"{name} peaked at {size(peak)}; no stage has run on it."
    if top := peak_stage(job, device):
        step = "" if top.peak_step is None else f" at step {top.peak_step}"
        return f"{top.name} sets the peak on {name}: {size(_peak_bytes(top))}{step}{_margin_over_second(top, stages)}."
    if suspects := [stage.name for stage in stages if (stage.at_most_bytes or 0) >= peak]:
        return (
            f"{name} peaked at {size(peak)}, perhaps in {' or '.join(suspects)}: the stages' exact peaks are not known."
        )
    top = max(stages, key=_peak_bytes)
    return (
        f"The peak on {name}, {size(peak)}, was not in any stage: it may have come while loading. "
        f"The highest stage is {top.name}, at {'' if top.exact else '≥ '}{size(_peak_bytes(top))}."
    )


def headline(job: Job, device: Allocator, width: int) -> list[Row]:
    """Say which stage and layer set the peak, and what would lower it. It is not a finding."""
    stage, peak = peak_stage(job, device), device.peak_allocated_bytes
    if stage is None or (job.is_starting and job.step):
        return []
    training = training_bytes(job, device) if is_inference(stage) else 0
    lower = (each for each in job.stages if each.exact and _peak_bytes(each) < _peak_bytes(stage))
    text = f"{stage.name} sets the peak" + f" on {device.device}" * (len(job.devices) > 1)
    # Another stage may come within a hair of the peak, at a layer of its own.
    place = peak_place(job, device.device)
    is_other = place and any(each.name == place[0] and each.device == device.device for each in lower)
    text += f", {size(peak)}" + (f" {place[1]}" if place and not is_other else "")
    text += f": {peak / training:.1f} times training's." if 0 < 1.1 * training <= peak else "."
    rows = wrap(text, width, "bold", (f"{PEAK[0]} ", PEAK[1]))
    if advice := peak_advice(job, device):
        rows += wrap(f"{advice.text}: it saves up to {size(advice.saves_bytes)}.", width, lead=("→ ", "bold green"))
    return rows


def _peak_bytes(stage: Stage) -> int:
    return stage.peak_allocated_bytes or 0


def _margin_over_second(top: Stage, stages: list[Stage]) -> str:
    lower = (stage for stage in stages if _peak_bytes(stage) < _peak_bytes(top))
    second = max(lower, key=lambda stage: stage.at_most_bytes or _peak_bytes(stage), default=None)
    if second is None or not second.exact:
        return ""
    ratio = _peak_bytes(top) / _peak_bytes(second)
    margin = f"{ratio:.1f} times" if ratio >= 1.1 else f"{size(_peak_bytes(top) - _peak_bytes(second))} above"
    return f", {margin} {second.name}'s"


def _benchmark_note(device: Allocator) -> str:
    if not 0 < (needed_bytes := device.needed_for_tensors_bytes) < 0.9 * device.peak_allocated_bytes:
        return ""
    return f" That may be cudnn.benchmark trying algorithms: without its trials, the peak is {size(needed_bytes)}."


def stage_table(stages: Sequence[Stage], width: int) -> list[Row]:
    """List the stages by device, the highest peak first."""
    highest: dict[str, int] = {}
    for stage in stages:
        highest[stage.device] = max(highest.get(stage.device, 0), stage.peak_allocated_bytes or 0)
    scale = max([0, *highest.values(), *(stage.at_most_bytes or 0 for stage in stages)])

    def style(stage: Stage) -> str:
        return "yellow" if stage.peak_allocated_bytes == highest[stage.device] else "cyan"

    def peak(stage: Stage) -> Cell:
        if stage.peak_allocated_bytes is None:
            return "-", "dim"
        return ("" if stage.exact else "≥") + mib(stage.peak_allocated_bytes), style(stage)

    def share(stage: Stage, room: int) -> Row:
        least = stage.peak_allocated_bytes or 0
        doubt = (stage.at_most_bytes or least) - least
        return bar([(least, (METER, style(stage))), (doubt, ("░", style(stage)))], scale, room)

    bounded = any(stage.at_most_bytes is not None for stage in stages)
    bound: Column[Stage] = Column("At most", lambda stage: "" if stage.exact else mib(stage.at_most_bytes))
    columns: list[Column[Stage]] = [
        Column("Stage", lambda stage: (clean(stage.name), "magenta"), left=True, least=10, most=44),
        Column("Device", lambda stage: clean(stage.device), left=True, spare=0 if len(highest) > 1 else 6),
        Column("Peak", peak),
        *([bound] if bounded else []),
        Column("", draw=share, least=6, most=48 if scale else 0, spare=3),
        Column("At step", lambda stage: "-" if stage.peak_step is None else str(stage.peak_step), spare=1),
        Column("Count", lambda stage: exact_count(stage.count), spare=2),
        Column("CPU each", lambda stage: duration(stage.seconds / stage.count) if stage.count > 0 else "-", spare=4),
        Column("CPU total", lambda stage: duration(stage.seconds), spare=5),
    ]
    order = {device: place for place, device in enumerate(highest)}
    ranked = sorted(stages, key=lambda stage: (order[stage.device], -(stage.peak_allocated_bytes or 0)))
    return table(columns, ranked, width)


def stages_pane(job: Job, width: int) -> list[Row]:
    answer = [spans for sentence in verdicts(job) for spans in wrap(sentence, width, "bold")]
    body = stage_table(job.stages, width) if job.stages else [row(("No stage has run yet.", "dim"))]
    return [rule("Peaks by stage", width, IN_MIB), *answer, *(body if job.stages or not answer else [])]


def stages_corner(job: Job, device: str | None, width: int, height: int) -> list[Row]:
    """Draw as much of one device's table as fits a corner of the overview."""
    stages = [stage for stage in job.stages if device in (None, stage.device)]
    if not stages or height < 4:
        return []
    rows = [rule("Peaks by stage", width, IN_MIB), *stage_table(stages, width)]
    if len(rows) > height:
        rows[height - 1 :] = [row((f"… {len(rows) - height + 1} more: press p", "dim"))]
    return rows


def post_mortems(job: Job, width: int, most: int | None = None) -> list[Row]:
    """Describe each OOM, the newest first."""
    events = oom_events(job)[::-1]
    rows = [spans for event in events[:most] for spans in (BLANK, *post_mortem(job, event, width))]
    if most is not None and len(events) > most:
        rows.append(row((f"… and {len(events) - most} earlier, which the JSON lists", "dim")))
    return rows


def post_mortem(job: Job, event: Event, width: int, *, brief: bool = False) -> list[Row]:
    """Say what was asked for, where, why it failed, and what to do. The brief form suits one small screen."""
    count = device.ooms if brief and (device := job.device(event.device)) else 0
    when = known_phrases(f"the last of {count}" * (count > 1), outcome(job, event), clock(event.time))
    rows = [rule(f"Out of memory, {clean(event.device or 'GPU')}", width, row((when, "red")))]
    asked = size(event.bytes) if event.bytes or not (event.oom and event.oom.requester) else event.oom.requester
    request = ("a context" if asked == "context" else asked) + (
        f" in {event.stage}" if event.stage else ", not in any stage"
    )
    request = known_phrases(request, phrase("at step {}", event.step), phrase("with input {}", input_shape(event)))
    facts, oom, found = {"Request": request}, event.oom, diagnose(job, event)
    if oom and found:
        facts |= _where(Shortage(job, event, oom), max(12, width - _LABEL_WIDTH), brief) | _why(oom, found)
    for label, text in facts.items():
        rows += wrap(text, width, _STYLES.get(label, ""), (label.ljust(_LABEL_WIDTH), "dim")) if text else []
    if not (oom and found):
        return rows
    is_empty = oom.requester and not oom.allocator.reserved_bytes
    held = [] if is_empty else breakdown_rows(oom.allocator, max(1, width - _LABEL_WIDTH), large_only=brief)
    rows += [row((("" if y else "In use").ljust(_LABEL_WIDTH), "dim"), *spans) for y, spans in enumerate(held)]
    rows += [BLANK] * brief  # In plain text, nothing else sets the advice apart.
    for later, cure in enumerate(found.cures):
        saving = phrase("Saves about {}.", cure.saves_bytes or None, size)
        parts = cure.text, saving, "Changes the results." * cure.changes_results, found.note * (not later)
        style, lead = ("", ("or".center(_LABEL_WIDTH), "dim")) if later else ("bold", ("Advice → ", "bold green"))
        told = wrap(" ".join(filter(None, parts)), width, style, lead)
        rows += told if not (brief and later and len(rows) + len(told) > _BRIEF_ROWS) else []
    rows += wrap(f"No variables are shown: {oom.holders_error}.", width, "dim") if oom.holders_error else []
    return rows if brief else rows + _what_held_it(oom, event.time, width)


def _where(shortage: Shortage, room: int, brief: bool) -> dict[str, str]:
    """Return the facts of the failed call by their labels. One that is not known is empty."""
    seen, place = shortage.seen, shortage.oom.place
    forward = seen.forward if shortage.stage != "backward" else None
    blocks = f"after {forward.blocks_done} of {forward.blocks} blocks" if forward and forward.blocks > 1 else None
    tensors = phrase("on {}", " and ".join(map(_tensor, operands(shortage.oom))) or None)
    line = known_phrases(f"{place.file}:{place.line}", place.function and f"in {place.function}") if place else ""
    calls = " → ".join(
        f"{each.function}:{each.line}" if caller and caller.file == each.file else short_place(each)
        for caller, each in pairwise((None, *seen.calls))
        if each and len(seen.calls) > 1
    )
    most = room if brief else _LONGEST_FACT
    return {
        "Inputs": "" if brief else ", ".join(f"{each.name} {_tensor(each)}" for each in seen.inputs),
        "Module": known_phrases(seen.module, blocks) if seen.module else "",
        "Op": known_phrases(seen.operation, tensors) if seen.operation else "",
        "Line": crop_start(clean(line), most),
        "": crop(clean(place.code), most) if place else "",
        "Calls": crop_start(clean(calls), most),
    }


def _tensor(tensor: TensorShape) -> str:
    return f"{SHORT_DTYPES.get(tensor.dtype, tensor.dtype)}[{shape_text(tensor.shape)}]"


def _why(oom: Oom, found: Diagnosis) -> dict[str, str]:
    card = f"{size(oom.free_bytes)} free of {size(oom.allocator.total_bytes)}"
    card = known_phrases(card, phrase("cap {}", oom.allocator.cap_bytes, size))
    unseen = f"about {size(oom.others_bytes)}, used by processes that are not visible" if oom.others_bytes else ""
    names_no_cap, missing = found.cause == "cap" and not found.names_cap, found.missing_bytes
    return {
        "Cause": found.explanation + "; the job then reached its own cap" * names_no_cap,
        **({"Missing": f"about {size(missing)}; the card had {card}"} if missing else {"Card": card}),
        "Others": ", ".join(f"{neighbour_name(each)} {size(each.used_bytes)}" for each in oom.neighbours) or unseen,
    }


def _what_held_it(oom: Oom, time: float, width: int) -> list[Row]:
    holders = oom.holders
    ago_s = time - holders.time if holders else 0
    when = f", as found at an OOM {duration(round(ago_s))} earlier" if ago_s > 0.5 else ""
    rows: list[Row] = []
    if holders and holders.largest:
        rows += [row((f"Variables holding memory{when}", "dim")), *holder_rows(holders, width, len(holders.largest))]
    if oom.lines:
        device = DeviceWhy(oom.allocator.device, sum(line.bytes for line in oom.lines), lines=oom.lines)
        rows += [row((f"Lines that allocated it{when}", "dim")), lines_heading(oom.lines)]
        rows += [spans for line in oom.lines for spans in line_rows(line, device, width)]
    return rows


def events_pane(job: Job, width: int, most: int | None = None) -> list[Row]:
    events = job.events[::-1][:most]
    return [BLANK, rule("Events, newest first", width), *events_table(job, events, width)] if events else []


def peaks_page(job: Job, width: int, most_events: int | None = None, most_ooms: int | None = None) -> list[Row]:
    """Draw the stages, OOMs and events. If an OOM ended the job, the OOMs come first."""
    stages, ooms = stages_pane(job, width), post_mortems(job, width, most_ooms)
    is_answer = trouble(job) in (Trouble.FATAL_OOM, Trouble.OOM_BEFORE_END)
    return [*([*ooms[1:], BLANK, *stages] if is_answer else stages + ooms), *events_pane(job, width, most_events)]
