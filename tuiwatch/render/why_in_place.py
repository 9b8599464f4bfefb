"""This module writes the answer of `tuiwatch.why()`: a fresh OOM, what holds the memory now, and the peak's stage."""

from dataclasses import replace

from tuiwatch.analysis.oom.shortage import latest_ooms
from tuiwatch.model.holders import DeviceWhy, Why
from tuiwatch.model.job import Allocator, Job
from tuiwatch.render.panes.holders import holder_rows, line_rows, lines_heading
from tuiwatch.render.panes.layers import layer_map
from tuiwatch.render.panes.memory import breakdown_rows
from tuiwatch.render.panes.peaks import post_mortem, stages_pane
from tuiwatch.render.text import BLANK, Row, plain_text, row, rule, wrap
from tuiwatch.render.words import known_phrases, phrase
from tuiwatch.units import size

_WIDTH, _MOST_VARIABLES = 80, 10
_NO_STAGE = "No stage has run under the hook yet. Ask again after a step, to see which one sets the peak."
_UNSEEN_OOM = (
    "An OOM came before the hook began, so its cause is not known. "
    "The next will be explained, and so will any in a job that is started with tuiwatch run."
)


def answer_text(job: Job, why: Why, ascii_only: bool) -> str:
    ooms = latest_ooms(job).values()
    fresh = [event for event in ooms if event.step == job.step]
    parts = [post_mortem(job, event, _WIDTH) for event in fresh]
    told = [event.oom.lines for event in fresh if event.oom]
    found = {each.device: replace(each, lines=()) if each.lines in told else each for each in why.devices}
    used = [device for device in job.devices if device.peak_reserved_bytes]
    for device in used:
        parts += _memory_now(device, found.get(device.device) or DeviceWhy(device.device))
    parts += [stages_pane(job, _WIDTH)] if job.stages else []
    parts += [] if used else [layer_map(job.models, _WIDTH)]
    notes = [*why.notes, *job.notes]
    if not used:
        notes.append("The job has no tensors on a GPU.")
    elif not job.stages:
        notes.append(_NO_STAGE)
    if not ooms and any(device.ooms for device in used):
        notes.append(_UNSEEN_OOM)
    parts.append([spans for note in notes for spans in wrap(note, _WIDTH, lead=("* ", ""))])
    title = known_phrases(f"PID {job.pid}", phrase("rank {}", job.rank), phrase("step {}", job.step or None))
    rows = [spans for part in parts if part for spans in (BLANK, *part)]
    return plain_text([row(f"tuiwatch: {title}"), *rows], _WIDTH, ascii_only)


def _memory_now(device: Allocator, found: DeviceWhy) -> list[list[Row]]:
    name, now, peak = device.device, size(device.allocated_bytes), size(device.peak_allocated_bytes)
    figures = row(f"Tensors take {now} of {size(device.reserved_bytes)} reserved. Their peak was {peak}.")
    # The driver is not asked, so the bar leaves out what is outside PyTorch.
    bar = breakdown_rows(replace(device, driver_bytes=device.reserved_bytes), _WIDTH)
    parts = [[rule(f"Memory on {name} now", _WIDTH), figures, *bar]]
    if found.holders:
        table = holder_rows(found.holders, _WIDTH, _MOST_VARIABLES)
        parts.append([rule(f"Variables holding memory on {name}", _WIDTH), *table])
    if found.lines:
        whole = replace(found, peak_bytes=sum(line.bytes for line in found.lines))
        table = [spans for line in found.lines for spans in line_rows(line, whole, _WIDTH)]
        parts.append([rule(f"Lines that allocated it on {name}", _WIDTH), lines_heading(found.lines), *table])
    return parts
