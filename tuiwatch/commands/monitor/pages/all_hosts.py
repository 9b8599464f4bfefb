"""This module lays out the page of hosts and their jobs, and the page of one job's ranks."""

from collections.abc import Callable, Sequence

from tuiwatch.analysis.findings import ClusterSummary
from tuiwatch.analysis.jobs import DistributedJob
from tuiwatch.commands.monitor.pages.processes import findings_and_doubts
from tuiwatch.render.layout import Page, Pane, list_width, place_words, still
from tuiwatch.render.panes.findings import findings_foot
from tuiwatch.render.panes.hosts import error_style, free_on, hosts_table
from tuiwatch.render.panes.processes import idle_doubts
from tuiwatch.render.panes.ranks import RANK_WIDTH, grid_columns, jobs_table, rank_facts, rank_grid, slow_rank_rows
from tuiwatch.render.panes.step_time import step_pane
from tuiwatch.render.table import cursor_row
from tuiwatch.render.text import BLANK, Row, row, rule, wrap
from tuiwatch.units import plural


def cluster_title(cluster: ClusterSummary) -> Row:
    live = [node for node in cluster.nodes if node.frame and node.error is None]
    gpus = sum(len(node.frame.gpus) for node in live if node.frame)
    style = "bold" if len(live) == len(cluster.nodes) else "bold red"
    hosts = f"{len(live)} of {plural(len(cluster.nodes), 'host')}", style
    free = sum(len(free_on(node)) for node in live)
    counts = f"  {plural(gpus, 'GPU')}{f', {free} free' * bool(free)}  {plural(len(cluster.jobs), 'distributed job')}"
    return row(("tuiwatch", "bold cyan"), "  ", hosts, counts)


def cluster_findings(cluster: ClusterSummary, width: int) -> list[Row]:
    live = [(node.target, node.frame) for node in cluster.nodes if node.frame and node.error is None]
    doubts = [f"{host}: {doubt}" for host, frame in live for doubt in idle_doubts(frame)]
    rows = findings_and_doubts(cluster.findings, doubts, width)
    if silent := sum(node.error is not None for node in cluster.nodes):
        rows += [
            BLANK,
            *wrap(f"There are no readings from {plural(silent, 'host')} while it is not connected.", width, "red"),
        ]
    return rows


def hosts_page(cluster: ClusterSummary, cursor: int, width: int, height: int) -> Page:
    """Lay out the hosts and the jobs. `cursor` counts through the hosts, and then the jobs."""
    nodes, jobs = cluster.nodes, cluster.jobs
    foot = findings_foot(cluster.findings, None, width, height)
    height -= len(foot)
    job_height = min(height, 2 + min(len(jobs), max(1, height // 3, height - len(nodes) - 5))) if jobs else 0
    host_height = min(2 + len(nodes), height - job_height)
    error = nodes[cursor].error if cursor < len(nodes) else None

    def host_rows(start: int, stop: int, width: int) -> list[Row]:
        heading, *lines = hosts_table(nodes[start:stop], width - 1)
        marked = (
            row(("▸" + first[0], "bold reverse"), *rest) if number == cursor else row(" ", first, *rest)
            for number, (first, *rest) in enumerate(lines, start)
        )
        return [row(" ", *heading), *marked]

    def job_rows(start: int, stop: int, width: int) -> list[Row]:
        heading, *lines = jobs_table(jobs[start:stop], width - 1)
        numbered = enumerate(lines, len(nodes) + start)
        return [row(" ", *heading), *(cursor_row(line, number == cursor, width) for number, line in numbered)]

    return {
        "hosts": _table_pane("Hosts", host_rows, range(len(nodes)), cursor, width, host_height),
        "jobs": _table_pane(
            "Distributed jobs", job_rows, range(len(nodes), len(nodes) + len(jobs)), cursor, width, job_height
        ),
        "details": still(
            [BLANK, *wrap(error, width, error_style(error))] if error else [], height - host_height - job_height
        ),
        "findings": still(foot),
    }


def _table_pane(
    title: str, rows: Callable[[int, int, int], Sequence[Row]], places: range, cursor: int, width: int, height: int
) -> Pane:
    room = max(1, height - 2)
    width, own = list_width(width, len(places), room), cursor - places.start

    def draw(top: int) -> list[Row]:
        place = place_words(top, room, len(places))
        return [rule(title, width, row((place, "dim")) if place else BLANK), *rows(top, top + room, width)]

    def click(_: int, line: int) -> str | None:
        return f"select({places[line]})" if 0 <= line < len(places) else None

    return Pane(height, draw, len(places), 2, range(own, own + 1) if cursor in places else None, click)


def ranks_page(cluster: ClusterSummary, job: DistributedJob | None, cursor: int, width: int, height: int) -> Page:
    if job is None:
        return {"details": still([BLANK, row((" The job has ended.", "yellow"))], height)}
    foot = findings_foot(cluster.findings, None, width, height)
    height -= len(foot)
    inner, facts = width - 1, [BLANK, *rank_facts(job.members[cursor], width)]
    head = [rule("Job", inner), *jobs_table([job], inner), *slow_rank_rows(job.slow_rank, inner)]
    head += [rule("Ranks", inner, row(("MiB; ▲ holds most", "dim")))]
    grid, across, count = rank_grid(job, cursor, width), grid_columns(width), len(job.members)
    own = max(0, min(len(head) + len(grid), height - len(facts)))
    step = step_pane(hooked, inner) if (hooked := job.members[cursor].process.job) else []
    facts += step if own + len(facts) + len(step) <= height else []

    def click(column: int, line: int) -> str | None:
        place = line * across + column // RANK_WIDTH
        return f"select({place})" if 0 <= place < count and column < across * RANK_WIDTH else None

    line = range(cursor // across, cursor // across + 1)
    return {
        "ranks": Pane(own, lambda top: head + grid[top:], len(grid), len(head), line, click),
        "details": still(facts, height - own),
        "findings": still(foot),
    }
