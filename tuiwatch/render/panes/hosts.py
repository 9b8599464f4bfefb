"""This module draws a host's title line and notices, and the table of many hosts."""

from collections import Counter
from collections.abc import Sequence

from tuiwatch.analysis.selection import free_gpus, owner_sizes
from tuiwatch.model.frame import CONNECTING, Frame, Node
from tuiwatch.model.gpu import Gpu
from tuiwatch.render.charts import bar, load_style, sparkline
from tuiwatch.render.palette import METER
from tuiwatch.render.panes.gpus import FREE, fitting, owner_texts, short_name
from tuiwatch.render.table import Cell, Column, table
from tuiwatch.render.text import BLANK, Row, clean, flow, labelled, row, row_width, spread, wrap
from tuiwatch.render.words import known, known_facts, phrase
from tuiwatch.units import clock, mib, plural, short_ram_size

WIDE_TITLE = 130
"""From this width, the title has room for the load average and swap."""


def driver_notice(frame: Frame, width: int) -> list[Row]:
    """Return the driver's error, or say that there is no GPU to show."""
    text = " ".join((frame.driver.error or "No GPU to show.").splitlines())
    return wrap(text, width, "yellow", ("! ", "bold yellow"))


def no_processes(frame: Frame) -> str:
    if frame.hidden_processes:
        return f"None matches --gpu, --user or --pid, which hide {plural(frame.hidden_processes, 'process')}."
    if frame.driver.error and not frame.gpus:
        return "No hooked job is running. To try tuiwatch without a GPU: tuiwatch demo"
    return "No process is using a GPU."


def notices(frame: Frame, width: int, most: int | None = None) -> list[Row]:
    rows = driver_notice(frame, width) if frame.gpus and frame.driver.error else []
    for note in frame.notes:
        rows += wrap(note, width, "dim", ("* ", "dim"))
    return rows[:most]


def host_facts(frame: Frame) -> list[Row]:
    host = frame.host
    ram = f"{short_ram_size(host.ram_used_bytes)}/{short_ram_size(host.ram_total_bytes)}"
    return known_facts(("CPU", phrase("{}%", host.cpu_percent)), ("RAM", ram))


def load_facts(frame: Frame) -> list[Row]:
    """Return the load average and the swap, where the frame has them."""
    host, facts = frame.host, []
    if host.load_average:
        facts.append(labelled("load", " ".join(f"{each:.{1 if each < 100 else 0}f}" for each in host.load_average)))
    if (total := host.swap_total_bytes) is not None:
        facts.append(
            labelled("swap", f"{short_ram_size(host.swap_used_bytes)}/{short_ram_size(total)}" if total else "none")
        )
    return facts


def driver_facts(frame: Frame) -> list[Row]:
    return [labelled("driver", known(frame.driver.version)), labelled("CUDA", known(frame.driver.cuda))]


def title_row(frame: Frame, width: int) -> Row:
    names = [row(("tuiwatch", "bold cyan")), row((clean(frame.host.name), "bold"))]
    load = load_facts(frame) if width >= WIDE_TITLE else []
    right = flow([*host_facts(frame), *load, row(clock(frame.time))], 200)[0]
    for gap in ("  ", " "):
        left = flow([*names, *driver_facts(frame)], 400, gap)[0]
        if row_width(left) + row_width(right) < width:
            break
    else:
        left = flow([*names, *driver_facts(frame)], max(0, width - row_width(right) - 1))[0]
    return spread(left, right, width)


def _gpus(node: Node) -> Sequence[Gpu]:
    return node.frame.gpus if node.frame else ()


def _sum(node: Node, field: str) -> int | None:
    values = [value for gpu in _gpus(node) if (value := getattr(gpu, field)) is not None]
    return round(sum(values)) if values else None


def free_on(node: Node) -> list[int]:
    """Return the host's free GPUs. Old readings prove none free."""
    return free_gpus(node.frame) if node.frame and node.error is None else []


def error_style(error: str) -> str:
    return "dim" if error == CONNECTING else "red"


def hosts_table(nodes: Sequence[Node], width: int) -> list[Row]:
    def load(node: Node) -> Cell:
        values = [gpu.utilization_percent for gpu in _gpus(node) if gpu.utilization_percent is not None]
        return f"{round(sum(values) / len(values))}%" if values else None

    def memory(node: Node, room: int) -> Row:
        used, total = _sum(node, "memory_used_bytes") or 0, _sum(node, "memory_total_bytes") or 0
        return bar([(used, (METER, load_style(used / total)))], total, room) if total > 0 else BLANK

    def each_gpu(node: Node, room: int) -> Row:
        # Without gaps, busy GPUs would merge into one block.
        loads = [gpu.utilization_percent for gpu in _gpus(node)]
        spaced = [each for load in loads for each in (None, load)][1:]
        return sparkline(spaced if len(spaced) <= room else loads, room, "cyan")

    def used(node: Node) -> str:
        return "/".join(mib(_sum(node, f"memory_{part}_bytes")) for part in ("used", "total"))

    def free(node: Node, room: int) -> Row:
        return row((badges[node.target], FREE) if node.target in badges else ("-", "dim"))

    def owners(node: Node, room: int) -> Row:
        sizes: Counter[str | None] = Counter()
        for own in owner_sizes(node.frame).values() if node.frame else ():
            sizes.update({user: held or 0 for user, held in own.items()})
        return row(fitting(owner_texts(sizes)[1:], room))

    badges = {node.target: f" {len(indices)} FREE " for node in nodes if (indices := free_on(node))}
    free_width = max([4, *map(len, badges.values())])
    strip_width = min(16, max([6, *(2 * len(_gpus(node)) - 1 for node in nodes)]))
    columns: list[Column[Node]] = [
        Column("Host", lambda node: (clean(node.target), "bold"), left=True, least=12, most=40, keep_end=True),
        Column(
            "GPUs",
            lambda node: f"{len(_gpus(node))}× {short_name(_gpus(node)[0].name)}" if _gpus(node) else "",
            left=True,
            most=30,
            spare=3,
        ),
        Column("Power", lambda node: phrase("{}W", _sum(node, "power_w")), spare=5, if_known=True),
        Column("Util", load, if_known=True),
        Column("By GPU", draw=each_gpu, least=strip_width, most=strip_width, spare=4),
        Column("Memory", draw=memory, left=True, least=10, most=60, spare=2),
        Column("MiB", used),
        Column("Free", draw=free, left=True, least=free_width, most=free_width),
        Column("Owners", draw=owners, left=True, least=8, most=32, spare=1),
        Column("Procs", lambda node: str(len(node.frame.processes)) if node.frame else "", spare=6),
    ]
    heading, *rows = table(columns, nodes, width)
    reasons = [
        node.error or (node.frame.driver.error if node.frame and not node.frame.gpus else None) for node in nodes
    ]
    lines = (
        row(own[0], (clean(" ".join(reason.split())), error_style(reason))) if reason else own
        for own, reason in zip(rows, reasons, strict=True)
    )
    return [heading, *lines]
