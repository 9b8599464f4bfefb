"""This module lays out a host's first screen: its GPUs and processes, above the details of the selected one."""

from collections.abc import Callable, Sequence
from functools import partial

from tuiwatch.analysis.findings import Finding, findings
from tuiwatch.analysis.history import History
from tuiwatch.analysis.jobs import alone, distributed_jobs
from tuiwatch.analysis.selection import user_totals
from tuiwatch.commands.monitor.pages.view import View, is_tagged, selected_device
from tuiwatch.model.frame import Frame, Process
from tuiwatch.model.gpu import Gpu
from tuiwatch.model.job import Allocator, Job
from tuiwatch.render.layout import Page, Pane, list_width, place_words, still
from tuiwatch.render.panes.findings import findings_foot
from tuiwatch.render.panes.gpus import gpu_graph, gpu_heading, gpu_pane, gpu_table
from tuiwatch.render.panes.hosts import WIDE_TITLE, driver_notice, load_facts, no_processes, notices
from tuiwatch.render.panes.layer_map import NEXT_RUN_HINT, layer_strips
from tuiwatch.render.panes.memory import allocator_pane, breakdown_pane, breakdown_rows, memory_pane
from tuiwatch.render.panes.peaks import headline, stages_corner
from tuiwatch.render.panes.processes import SORTS, hook_hint, hook_notes, process_facts, process_layout, users_line
from tuiwatch.render.panes.ranks import jobs_table
from tuiwatch.render.panes.step_time import cpu_only_note, step_graph, step_pane, step_strip
from tuiwatch.render.table import Layout, cursor_row
from tuiwatch.render.text import BESIDE_GAP, BLANK, Row, beside, exactly, restyle, row, row_width, rule

_TWO_COLUMNS_WIDTH, _SIDE_WIDTH = 70, 110
"""From these widths on, a process with no hook and a hooked job have panes beside their graphs."""
_LEAST_GRAPH_ROWS, _MOST_GRAPH_ROWS = 8, 16
_LEAST_MAP_ROWS, _USUAL_MAP_ROWS, _LEAST_JOB_GRAPH_ROWS = 4, 6, 7
_LEAST_DETAILS_ROWS, _ROOMY_ROWS = 5, 30
_MOST_FINDINGS_MEASURED = 8


def details_rows(
    frame: Frame,
    history: History,
    view: View,
    chosen: Process | Gpu,
    width: int,
    height: int,
    *,
    is_healthy: bool,
    can_measure: bool,
) -> list[Row]:
    if isinstance(chosen, Gpu):
        rows = gpu_pane(chosen, width, details=False)
        return rows + gpu_graph(chosen, history, width, height - len(rows))
    if (job := chosen.job) is None:
        if width < _TWO_COLUMNS_WIDTH:
            return memory_pane(chosen, selected_device(chosen, view), history, width, min(height, _MOST_GRAPH_ROWS))
        return _unhooked_details(frame, chosen, history, view, width, height)
    device, gap = selected_device(chosen, view), [BLANK] * (height >= _ROOMY_ROWS)
    if chosen.hook_error:
        rows = hook_notes(chosen, width)
    else:
        rows = headline(job, device, width) if device and is_healthy else []
        rows = [*gap, *rows, *gap] if rows else []
        room = height - len(rows)
        # The map comes first, and leaves room for a graph only if both can be read.
        spare = room - _LEAST_JOB_GRAPH_ROWS
        own = max(min(spare, _USUAL_MAP_ROWS), room * 2 // 5) if spare >= _LEAST_MAP_ROWS else room
        hint = "Press l to measure them." if can_measure and not job.ending else NEXT_RUN_HINT
        strips = layer_strips(job, width, own, hint)
        rows += [*strips, *gap] if strips else []
    if width < _SIDE_WIDTH or height - len(rows) < _LEAST_JOB_GRAPH_ROWS:
        return rows + _under_map(chosen, job, device, history, width, height - len(rows), is_empty=len(rows) < 4)
    left, right = _halves(width)
    room = height - len(rows)
    own = room * 3 // 5 if device and room >= _MOST_GRAPH_ROWS + _LEAST_GRAPH_ROWS else room
    graphs = memory_pane(chosen, device, history, left, own)
    graphs += _gpu_corner(frame, device.gpu_index if device else None, history, left, room - len(graphs))
    return rows + beside(graphs, left, _beside_graph(frame, chosen, job, device, right, room))


def _under_map(
    process: Process, job: Job, device: Allocator | None, history: History, width: int, height: int, *, is_empty: bool
) -> list[Row]:
    """Draw the graph if it has room to be read or nothing else is drawn, and the bars that still fit above it."""
    has_graph = height >= (_LEAST_DETAILS_ROWS if is_empty else _LEAST_JOB_GRAPH_ROWS)
    room = height - _LEAST_JOB_GRAPH_ROWS * has_graph
    bars = [breakdown_rows(device, width, compact=True)] if device and device.reserved_bytes else []
    bars += [] if process.hook_error else [step_strip(job, width), cpu_only_note(job, width)]
    rows: list[Row] = []
    for own in bars:
        if len(rows) + len(own) > room:
            break
        rows += own
    return rows + (memory_pane(process, device, history, width, height - len(rows)) if has_graph else [])


def _beside_graph(
    frame: Frame, process: Process, job: Job, device: Allocator | None, width: int, height: int
) -> list[Row]:
    """Stack the panes that fit whole, the most telling first."""
    is_roomy, is_timed = height >= _MOST_GRAPH_ROWS + _LEAST_GRAPH_ROWS, not process.hook_error
    parts = breakdown_pane if is_roomy else partial(breakdown_rows, compact=True)
    panes: list[Callable[[], list[Row]]] = [
        lambda: stages_corner(job, device.device if device else None, width, max(6, height // 3)),
        lambda: parts(device, width) if device and device.reserved_bytes else [],
        lambda: (step_pane if is_roomy else step_strip)(job, width) if is_timed else [],
        lambda: allocator_pane(process, width) if device else [],
        lambda: [rule(f"PID {process.pid}", width), *process_facts(process, frame.time, width)],
        lambda: step_graph(job.step_times, width) if is_timed else [],
    ]
    rows: list[Row] = []
    for draw in panes:
        if len(rows) < height - 1 and (own := draw()) and len(rows) + len(own) <= height:
            rows += [*own, *[BLANK] * is_roomy]
    return rows


def _halves(width: int) -> tuple[int, int]:
    left = (width - BESIDE_GAP) * 13 // 25
    return left, width - left - BESIDE_GAP


def _unhooked_details(
    frame: Frame, process: Process, history: History, view: View, width: int, height: int
) -> list[Row]:
    left, right = _halves(width)
    facts = [rule(f"PID {process.pid}", right), *process_facts(process, frame.time, right)]
    facts = [*allocator_pane(process, right), *facts] if process.devices else facts
    only_draws = all(use.kind == "G" for use in process.gpus)
    hint = [] if process.foreign or process.hook_error or only_draws else hook_hint(right)
    facts += [BLANK, *hint] if hint and len(facts) + len(hint) < height else []
    graph = memory_pane(process, selected_device(process, view), history, left, min(height, _MOST_GRAPH_ROWS))
    rows = beside(graph, left, facts)[:height]
    return rows + _gpu_corner(frame, next(iter(process.gpu_indices), None), history, width, height - len(rows))


def _gpu_corner(frame: Frame, index: int | None, history: History, width: int, height: int) -> list[Row]:
    gpu = frame.gpu(index)
    if gpu is None or height < _LEAST_GRAPH_ROWS:
        return []
    return [BLANK, gpu_heading(gpu, width), *gpu_graph(gpu, history, width, height - 2)]


def overview(
    frame: Frame,
    history: History,
    view: View,
    processes: Sequence[Process],
    chosen: Process | Gpu | None,
    width: int,
    height: int,
    *,
    can_measure: bool = True,
) -> Page:
    """Lay out the page. The details take rows from the lists only if a hooked job has something to show."""
    if view.maximised:
        if isinstance(chosen, Gpu):
            return {"gpus": _gpu_list(frame, history, chosen, width, height)}
        return {"processes": _process_list(frame, processes, chosen, view, width, height)}
    found, pid = findings(frame), chosen.pid if isinstance(chosen, Process) else None
    first = [] if "findings" in view.hidden else _first_findings(found, pid, width, height)
    foot, is_healthy = _foot(frame, width, height), all(each.pid != pid for each in found)
    height -= len(first) + len(foot)
    gpu_rows = 0 if "gpus" in view.hidden else 1 + sum(map(_lines_of, frame.gpus))
    gpu_rows = gpu_rows if frame.gpus else len(driver_notice(frame, width))
    process_rows = 2 + max(1, len(processes))
    has_details = chosen is not None and "details" not in view.hidden
    wanted = max(9, height * 9 // 20) if has_details and any(each.job or each.hook_error for each in processes) else 0
    least_processes = min(process_rows, max(6 if height >= 14 else 3, height // 3))
    gpu_height, process_height, _, more_processes = _share(
        height,
        (min(gpu_rows, max(2, height // 2)), gpu_rows),
        (least_processes, 0),
        (wanted, 0),
        (0, process_rows - least_processes),
    )
    process_height += more_processes
    rest = height - gpu_height - process_height
    users = [users_line(totals, width)] if rest > wanted and len(totals := user_totals(processes)) > 1 else []
    rest -= len(users)
    if rest < _LEAST_DETAILS_ROWS and process_height < process_rows:
        process_height, rest = process_height + rest, 0
    shown = chosen if has_details and rest >= _LEAST_DETAILS_ROWS else None
    gpus = _gpu_list(frame, history, chosen, width, gpu_height)
    draw_details = partial(details_rows, is_healthy=is_healthy, can_measure=can_measure)
    details = draw_details(frame, history, view, shown, width, rest) if shown else []
    return {
        "findings": still(first),
        "gpus": gpus if frame.gpus else still(driver_notice(frame, width), gpu_height),
        "processes": _process_list(frame, processes, chosen, view, width, process_height),
        "details": still([*users, *exactly(details, rest), *foot]),
    }


def _first_findings(found: Sequence[Finding], pid: int | None, width: int, height: int) -> list[Row]:
    """Draw the findings in a height that does not depend on the cursor, so that the lists beneath stay still."""
    pids = {each.pid for each in found[:_MOST_FINDINGS_MEASURED]}
    most = max((len(findings_foot(found, each, width, height)) for each in pids), default=0)
    return exactly(findings_foot(found, pid, width, height), most)


def _foot(frame: Frame, width: int, height: int) -> list[Row]:
    rows: list[Row] = []
    if height >= 16 and (jobs := distributed_jobs(alone(frame))):
        rows += [rule("Distributed jobs", width, row(("r opens the ranks", "dim")))]
        rows += jobs_table(jobs[: height // 10], width)
    return rows + (notices(frame, width, most=height // 8) if height >= 8 else [])


def _share(height: int, *claims: tuple[int, int]) -> list[int]:
    """Share out the rows. Each claim gets its first figure, in order, before any grows to its second."""
    given = [0] * len(claims)
    for stage in (0, 1):
        for place, claim in enumerate(claims):
            given[place] += max(0, min(claim[stage] - given[place], height - sum(given)))
    return given


def _lines_of(gpu: Gpu) -> int:
    return 1 + len(gpu.instances) * (gpu.state == "ok")


def _gpu_list(frame: Frame, history: History, chosen: Process | Gpu | None, width: int, height: int) -> Pane:
    owners = [gpu for gpu in frame.gpus for _ in range(_lines_of(gpu))]
    followed = chosen.gpu_indices[:1] if isinstance(chosen, Process) else []
    own = [line for line, gpu in enumerate(owners) if gpu is chosen or gpu.index in followed]

    def draw(top: int) -> list[Row]:
        heading, groups = gpu_table(frame, frame.gpus, history, list_width(width, len(owners), height - 1) - 1)
        rows: list[Row] = []
        for gpu, (first, *rest) in zip(frame.gpus, groups, strict=True):
            # Reverse video would turn the bars inside out, so it covers the index and name alone.
            lead = restyle(row("▸", *first[:2]), "reverse") if gpu is chosen else ((" ", ""), *first[:2])
            rows.append(lead + first[2:])
            rows += [row(" ", *spans) for spans in rest]
        return [row(" ", *heading), *rows[top:]]

    def click(_: int, line: int) -> str | None:
        return f"select_gpu({owners[line].index})" if 0 <= line < len(owners) else None

    return Pane(height, draw, len(owners), 1, range(own[0], own[-1] + 1) if own else None, click)


def _process_list(
    frame: Frame, processes: Sequence[Process], chosen: Process | Gpu | None, view: View, width: int, height: int
) -> Pane:
    room = max(1, height - 2)
    is_narrow, width = width < WIDE_TITLE, list_width(width, len(processes), room)
    indent = 1 + 2 * bool(view.tagged)
    drawn: list[Layout[Process]] = []

    def draw(top: int) -> list[Row]:
        title = _list_title(frame, view, place_words(top, room, len(processes)), width, with_load=is_narrow)
        if not processes:
            return [
                title,
                row((" " + ("None matches. Esc clears the filter." if view.search else no_processes(frame)), "dim")),
            ]
        shown = processes[top : top + room]
        drawn[:] = [process_layout(shown, frame.time, width - indent, SORTS[view.sort].heading, view.shift)]
        heading, *rows = drawn[0].rows(SORTS[view.sort].heading)
        if view.tagged:
            marks = [("● " if is_tagged(process, view) else "  ", "bold yellow") for process in shown]
            rows = [row(mark, *spans) for mark, spans in zip(marks, rows, strict=True)]
        lines = [cursor_row(spans, process is chosen, width) for process, spans in zip(shown, rows, strict=True)]
        return [title, row(" " * indent, *heading), *lines]

    def click(column: int, line: int) -> str | None:
        if line == -1 and drawn:
            title = drawn[0].title_at(column - indent)
            return next((f"sort_by('{name}')" for name, sort in SORTS.items() if sort.heading == title), None)
        return f"select_process({processes[line].pid})" if 0 <= line < len(processes) else None

    cursor = next((range(line, line + 1) for line, process in enumerate(processes) if process is chosen), None)
    return Pane(height, draw, len(processes), 2, cursor, click)


def _list_title(frame: Frame, view: View, place: str, width: int, *, with_load: bool) -> Row:
    """Return the list's heading, with the load and swap if the screen's title has no room for them."""
    title = "Processes" + view.filter_words
    notes = [f"{len(view.tagged)} tagged" * bool(view.tagged), "reversed" * view.reverse, place, "MiB"]
    aside = row((", ".join(filter(None, notes)), "dim"))
    fuller = row(*(span for fact in load_facts(frame) for span in (*fact, ("  ", ""))), *aside) if with_load else aside
    return rule(title, width, fuller if row_width(row(title, *fuller)) + 8 <= width else aside)
