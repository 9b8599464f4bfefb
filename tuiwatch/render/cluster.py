"""Several hosts and their jobs: on one screen, as text, and as JSON."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean

from tuiwatch.analysis.cluster import cluster_findings
from tuiwatch.analysis.findings import Finding
from tuiwatch.analysis.jobs import Distributed, distributed_jobs
from tuiwatch.model.cluster import Cluster, Node
from tuiwatch.model.frame import Frame, Host
from tuiwatch.model.gpu import Driver, Gpu
from tuiwatch.render.charts import bar, load_style, sparkline
from tuiwatch.render.document import SCHEMA, Document, distributed_document, finding_document, snapshot_document
from tuiwatch.render.findings import findings_foot, findings_page, findings_pane
from tuiwatch.render.gpus import short_name
from tuiwatch.render.jobs import grid_columns, jobs_table, rank_facts, rank_grid
from tuiwatch.render.overview import cursor_row, window_start
from tuiwatch.render.pages import help_page
from tuiwatch.render.snapshot import snapshot_text
from tuiwatch.render.table import Column, table
from tuiwatch.render.text import BLANK, Row, clean, crop_start, exactly, flow, plain_text, row, rule, spread, wrap
from tuiwatch.render.words import known, plural
from tuiwatch.units import short_size


@dataclass(frozen=True, slots=True)
class ClusterView:
    cursor: int = 0
    """Over the hosts, then the jobs."""
    job: tuple[str, ...] | None = None
    """The key of the job whose ranks are open."""
    rank: int = 0
    page: str | None = None
    """`help` or `findings`."""
    scroll: int = 0
    paused: bool = False
    message: str = ""


@dataclass(frozen=True, slots=True)
class Surveyed:
    """A cluster with what is derived from it, which a key press need not derive again."""

    nodes: Cluster
    jobs: Sequence[Distributed]
    findings: Sequence[Finding]

    def job(self, key: tuple[str, ...] | None) -> Distributed | None:
        return next((job for job in self.jobs if job.key == key), None)


def survey(nodes: Cluster) -> Surveyed:
    return Surveyed(nodes, distributed_jobs(nodes), cluster_findings(nodes))


def cluster_screen(cluster: Surveyed, view: ClusterView, width: int, height: int) -> tuple[list[Row], int]:
    """The rows, and how far the page really scrolled."""
    room, scroll = max(0, height - 2), 0
    if view.page:
        page = help_page(width) if view.page == "help" else findings_page(cluster.findings, width)
        if view.page == "findings" and (silent := sum(node.error is not None for node in cluster.nodes)):
            page += [BLANK, *wrap(f"Nothing is known of {plural(silent, 'host')} without a link.", width, "red")]
        scroll = max(0, min(view.scroll, len(page) - room))
        body = page[scroll:]
    else:
        foot = findings_foot(cluster.findings, None, width, height // 6)
        room -= len(foot)
        body = _ranks(cluster.job(view.job), view, width, room) if view.job else _lists(cluster, view, width, room)
        body = exactly(body, room) + foot
    return [_title(cluster, view, width), *exactly(body, max(0, height - 2)), _keys(view, width)][:height], scroll


def _title(cluster: Surveyed, view: ClusterView, width: int) -> Row:
    live = [node for node in cluster.nodes if node.frame and node.error is None]
    gpus = sum(len(_gpus(node)) for node in live)
    hosts = (
        f"{len(live)} of {plural(len(cluster.nodes), 'host')}",
        "bold" if len(live) == len(cluster.nodes) else "bold red",
    )
    left = row(
        ("tuiwatch", "bold cyan"),
        "  ",
        hosts,
        f"  {plural(gpus, 'GPU')}  {plural(len(cluster.jobs), 'distributed job')}",
    )
    return spread(left, row((" PAUSED ", "bold reverse yellow")) if view.paused else BLANK, width)


def _keys(view: ClusterView, width: int) -> Row:
    if view.message:
        return row((crop_start(clean(view.message), width), "bold"))
    hints = ("q quit", "? help", "enter open", "esc back", "tab hosts/jobs", "f findings", "s snapshot", "space pause")
    return flow([row((key, "bold cyan"), (f" {action}", "dim")) for key, action in map(str.split, hints)], width)[0]


def _gpus(node: Node) -> Sequence[Gpu]:
    return node.frame.gpus if node.frame else ()


def _sum(node: Node, field: str) -> int | None:
    values = [value for gpu in _gpus(node) if (value := getattr(gpu, field)) is not None]
    return round(sum(values)) if values else None


def hosts_table(nodes: Sequence[Node], width: int) -> list[Row]:
    def load(node: Node) -> str:
        values = [gpu.utilization_percent for gpu in _gpus(node) if gpu.utilization_percent is not None]
        return known(round(mean(values)) if values else None, "%")

    def memory(node: Node, room: int) -> Row:
        used, total = _sum(node, "memory_used_bytes") or 0, _sum(node, "memory_total_bytes") or 0
        return bar([(used, ("■", load_style(used / total)))], total, room) if total > 0 else BLANK

    def each_gpu(node: Node, room: int) -> Row:
        return sparkline([gpu.utilization_percent for gpu in _gpus(node)], room, "cyan")

    def used(node: Node) -> str:
        return "/".join(short_size(_sum(node, f"memory_{part}_bytes")) for part in ("used", "total"))

    strip_width = min(16, max([6, *(len(_gpus(node)) for node in nodes)]))
    columns: list[Column[Node]] = [
        Column("Host", lambda node: (clean(node.target), "bold"), left=True, least=12, most=40, keep_end=True),
        Column(
            "GPUs",
            lambda node: f"{len(_gpus(node))}× {short_name(_gpus(node)[0].name)}" if _gpus(node) else "",
            left=True,
            most=24,
            spare=4,
        ),
        Column("Power", lambda node: known(_sum(node, "power_w"), "W"), spare=5),
        Column("Util", load),
        Column("By GPU", draw=each_gpu, least=strip_width, most=strip_width, spare=3),
        Column("Memory", draw=memory, left=True, least=10, most=60, spare=1),
        Column("Used", used),
        Column("Procs", lambda node: str(len(node.frame.processes)) if node.frame else "", spare=2),
    ]
    heading, *rows = table(columns, nodes, width)
    reasons = [
        node.error or (node.frame.driver.error if node.frame and not node.frame.gpus else None) for node in nodes
    ]
    lines = (
        row(own[0], (clean(" ".join(reason.split())), "red")) if reason else own
        for own, reason in zip(rows, reasons, strict=True)
    )
    return [heading, *lines]


def _lists(cluster: Surveyed, view: ClusterView, width: int, height: int) -> list[Row]:
    nodes, jobs = cluster.nodes, cluster.jobs
    job_room = min(len(jobs), max(1, height // 3, height - len(nodes) - 5))
    host_room = max(1, height - 2 - (job_room + 2 if jobs else 0))
    start = window_start(len(nodes), min(view.cursor, len(nodes) - 1), host_room)
    shown = nodes[start : start + host_room]
    heading, *lines = hosts_table(shown, width - 1)
    place = row((f"{start + 1}-{start + len(shown)} of {len(nodes)}", "dim")) if len(shown) < len(nodes) else BLANK
    rows = [rule("Hosts", width, place), row(" ", *heading)]
    for number, (first, *rest) in enumerate(lines, start):
        rows.append(row(("▸" + first[0], "bold reverse"), *rest) if number == view.cursor else row(" ", first, *rest))
    if jobs:
        start = window_start(len(jobs), max(0, view.cursor - len(nodes)), job_room)
        heading, *lines = jobs_table(jobs[start : start + job_room], width - 1)
        rows += [rule("Distributed jobs", width), row(" ", *heading)]
        rows += [
            cursor_row(line, number == view.cursor, width) for number, line in enumerate(lines, len(nodes) + start)
        ]
    chosen = nodes[view.cursor] if view.cursor < len(nodes) else None
    return [*rows, BLANK, *wrap(chosen.error, width, "red")] if chosen and chosen.error else rows


def _ranks(job: Distributed | None, view: ClusterView, width: int, height: int) -> list[Row]:
    if job is None:
        return [BLANK, row((" The job has ended.", "yellow"))]
    cursor = min(view.rank, len(job.members) - 1)
    head = [rule("Job", width), *jobs_table([job], width), rule("Ranks", width, row(("MiB; ▲ holds most", "dim")))]
    grid, facts = rank_grid(job, cursor, width), rank_facts(job.members[cursor], width)
    room = max(1, height - len(head) - len(facts) - 1)
    start = window_start(len(grid), cursor // grid_columns(width), room)
    return [*head, *grid[start : start + room], BLANK, *facts]


def cluster_text(nodes: Cluster, width: int = 80, ascii_only: bool = False) -> str:
    """The hosts and jobs, then each host's own snapshot."""
    cluster = survey(nodes)
    rows = [rule("Hosts", width), *hosts_table(nodes, width)]
    for node in nodes:
        if node.error and len(node.error) > width // 2:  # its row may have cut it short
            rows += [BLANK, *wrap(f"{node.target}: {node.error}", width, lead=("! ", ""))]
    rows += [BLANK, rule("Distributed jobs", width), *jobs_table(cluster.jobs, width)] if cluster.jobs else []
    rows += [BLANK, *findings_pane(cluster.findings, width)] if cluster.findings else []
    parts = [plain_text(rows, width, ascii_only)]
    for node in nodes:
        if node.frame:
            heading = plain_text([rule(clean(node.target) + " (old)" * bool(node.error), width)], width, ascii_only)
            parts.append(heading + snapshot_text(node.frame, width=width, ascii_only=ascii_only))
    return "\n".join(parts)


def cluster_document(nodes: Cluster) -> Document:
    def host(node: Node) -> Document:
        empty = snapshot_document(Frame(0, Host(""), Driver())) | {"host": None, "time": None}
        return {"target": node.target, "error": node.error, **(snapshot_document(node.frame) if node.frame else empty)}

    cluster = survey(nodes)
    return {
        "schema": SCHEMA,
        "hosts": [host(node) for node in nodes],
        "jobs": [distributed_document(job) for job in cluster.jobs],
        "findings": [finding_document(finding) for finding in cluster.findings],
    }
