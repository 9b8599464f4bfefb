"""This module draws the page of all that is known of one process."""

from collections.abc import Sequence

from tuiwatch.analysis.findings import Finding
from tuiwatch.analysis.history import History
from tuiwatch.model.frame import Frame, Process
from tuiwatch.render.panes.findings import findings_pane
from tuiwatch.render.panes.layers import layers_page
from tuiwatch.render.panes.memory import allocator_pane, breakdown_pane, memory_pane, peak_pane
from tuiwatch.render.panes.processes import batch_estimate, budgets, hook_hint, hook_notes, process_facts
from tuiwatch.render.panes.step_time import step_page
from tuiwatch.render.text import BLANK, Row, rule


def process_page(
    frame: Frame, process: Process, history: History, width: int, graph_height: int, found: Sequence[Finding] = ()
) -> list[Row]:
    job = process.job
    rows = [rule(f"PID {process.pid}", width), *process_facts(process, frame.time, width)]
    rows += findings_pane([each for each in found if each.pid == process.pid], width, with_pid=False)
    if job is None and process.devices:
        rows += allocator_pane(process, width)
        for device in process.devices if graph_height else ():
            rows += memory_pane(process, device, history, width, graph_height)
        return rows + ([BLANK, *hook_hint(width)] if graph_height else [])
    if job is None or not job.devices:
        rows += memory_pane(process, None, history, width, graph_height) if graph_height else []
        return rows + ([*step_page(job, width), *layers_page(job, width)] if job else [BLANK, *hook_hint(width)])
    rows += [*allocator_pane(process, width), *budgets(job, width), *batch_estimate(job, width)]
    for device in job.devices if graph_height else ():
        if device.peak_reserved_bytes and not job.outran_its_state:
            rows += [*breakdown_pane(device, width), *peak_pane(device, width)]
            rows += memory_pane(process, device, history, width, graph_height)
    return rows + step_page(job, width) + layers_page(job, width)


def unhooked_page(process: Process, width: int) -> list[Row]:
    """Draw what stands in for a page that needs the hook: the hook's error, or how to add the hook."""
    return [rule(f"PID {process.pid}", width), *(hook_notes(process, width) or hook_hint(width))]
