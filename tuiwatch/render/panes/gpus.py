"""This module draws the table of GPUs, and each GPU's details and graph."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import islice

from tuiwatch.analysis.history import History
from tuiwatch.analysis.selection import free_gpus, owner_sizes
from tuiwatch.model.frame import Frame
from tuiwatch.model.gpu import Activity, Gpu, GpuDetails, Instance
from tuiwatch.render.charts import AXIS_WIDTH, Plot, bar, legend_rows, load_style, sparkline, with_axis
from tuiwatch.render.palette import CACHE, METER
from tuiwatch.render.table import Cell, Column, table
from tuiwatch.render.text import BLANK, Row, cells, clean, flow, labelled, row, rule, wrap
from tuiwatch.render.words import known, known_facts, known_phrases, phrase
from tuiwatch.units import mib, size

_Line = tuple[Gpu, Gpu | Instance]

FREE = "bold reverse green"
"""A free GPU has this style, which stands out without colour too."""
_HOT_C = 85
_LONG_NAME = 22
_FILLER = re.compile(r"\b(?:Tesla|Quadro|Blackwell|Workstation|Generation|Edition|GPU|with|Design)\b")
_WHOLE_NAMES_WIDTH = 70
_ON_OFF = {True: "on", False: "off", None: None}


@lru_cache(maxsize=64)
def short_name(name: str | None) -> str:
    """Return the name without the vendor's, and if it is still long, without words that its model number implies."""
    name = known(name).removeprefix("NVIDIA ").removeprefix("GeForce ")
    return " ".join(_FILLER.sub("", name).split()) if len(name) > _LONG_NAME else name


def instance_name(gpu: Gpu, instance: Instance) -> str:
    """Return the profile, such as `3g.40gb`, or the instance's number if the driver gives no name."""
    return clean(instance.name or f"device {gpu.instances.index(instance)}").rpartition("MIG ")[2]


def owner_texts(sizes: Mapping[str | None, int | None]) -> Sequence[str]:
    """Return ways to name these users, each shorter than the last. Whoever holds the most comes first."""
    return _owner_texts(*sizes.items())


@lru_cache(maxsize=256)
def _owner_texts(*held: tuple[str | None, int | None]) -> Sequence[str]:
    sizes = dict(held)
    users = sorted(sizes, key=lambda user: -(sizes[user] or 0))
    names = [clean(user or "unknown") for user in users]
    sized = (name + (phrase(" {}", sizes[user], mib) or "") for name, user in zip(names, users, strict=True))
    counted = (f"{', '.join(names[:count])} +{len(names) - count}" for count in range(min(4, len(names) - 1), 0, -1))
    return [", ".join(sized), ", ".join(names), *counted]


def fitting(texts: Sequence[str], room: int) -> str:
    return next((text for text in texts if cells(text) <= room), texts[-1])


def gpu_table(frame: Frame, gpus: Sequence[Gpu], history: History | None, width: int) -> tuple[Row, list[list[Row]]]:
    """Return the heading, and each GPU's rows: its own, and then one for each MIG instance."""
    cache = _cache_by_gpu(frame)
    has_trend = history and any(gpu.utilization_percent is not None for gpu in gpus)
    lines: list[_Line] = []
    for gpu in gpus:
        lines += [(gpu, gpu), *((gpu, each) for each in gpu.instances)]
    owners = {index: owner_texts(sizes) for index, sizes in owner_sizes(frame).items() if sizes}
    free, owners_width = free_gpus(frame), max([7, *(cells(texts[0]) for texts in owners.values())])
    has_memory = any(part.memory_total_bytes for _, part in lines)

    def reading(title: str, cell: Callable[[Gpu], Cell], spare: int = 0, room: int = 0) -> Column[_Line]:
        def own_cell(line: _Line) -> Cell:
            return cell(line[0]) if line[1] is line[0] else ""

        return Column(title, own_cell, spare=spare, room=room, if_known=True)

    def name(line: _Line) -> str:
        gpu, part = line
        return f"└ MIG {instance_name(gpu, part)}" if isinstance(part, Instance) else short_name(gpu.name)

    def trend(line: _Line, room: int) -> Row:
        points = history.gpu(line[0].index, room) if history and line[1] is line[0] else []
        return sparkline([point.utilization_percent for point in points], room, "cyan")

    def memory(line: _Line, room: int) -> Row:
        gpu, part = line
        cache_bytes = cache.get(gpu.index, 0) * (part is gpu)
        return _memory_bar(part.memory_used_bytes, part.memory_total_bytes, cache_bytes, max(0, room - 5))

    def owned(line: _Line, room: int) -> Row:
        gpu, part = line
        if part is not gpu:
            return BLANK
        if gpu.index in free:
            return row((" FREE ", FREE))
        if gpu.index in owners:
            return row(fitting(owners[gpu.index], room))
        return row(("others" if gpu.index in frame.gpus_of_hidden else "unknown", "dim"))

    # Readings keep a fixed width, so that columns stand still as they change.
    columns: list[Column[_Line]] = [
        reading("GPU", lambda gpu: (str(gpu.index), "bold")),
        Column("Name", name, left=True, least=14 if width < _WHOLE_NAMES_WIDTH else 0, most=36, spare=1),
        reading("Fan", lambda gpu: phrase("{}%", gpu.fan_percent), 6, room=4),
        reading("Temp", _temperature, 2),
        reading("Perf", lambda gpu: phrase("P{}", gpu.pstate), 7),
        reading("Power", _power, 3),
        reading("Util", lambda gpu: phrase("{}%", gpu.utilization_percent)),
        Column("", draw=trend, least=8, most=24 if has_trend else 0, spare=5),
        Column("Memory", draw=memory, left=True, least=13, most=80 if has_memory else 0, spare=4),
        Column("MiB", lambda line: _memory_figure(line[1]), if_known=True),
        Column("Owners", draw=owned, left=True, least=8, most=min(48, -(-owners_width // 8) * 8), spare=1),
    ]
    heading, *rows = table(columns, lines, width)
    drawn = iter(rows)
    return heading, [_gpu_rows(gpu, list(islice(drawn, 1 + len(gpu.instances)))) for gpu in gpus]


def _cache_by_gpu(frame: Frame) -> dict[int | None, int]:
    cache: dict[int | None, int] = {}
    for process in frame.processes:
        for device in () if process.has_ended else process.devices:
            cache[device.gpu_index] = cache.get(device.gpu_index, 0) + device.cache_bytes
    return cache


def _gpu_rows(gpu: Gpu, rows: list[Row]) -> list[Row]:
    if gpu.state == "ok":
        return rows
    gap = "" if len(rows[0]) > 2 else " "
    return [row(*rows[0][:2], (f"{gap}{gpu.state.upper()} ", "bold red"), (clean(gpu.error or ""), "red"))]


def _temperature(gpu: Gpu) -> Cell:
    degrees = gpu.temperature_c
    return None if degrees is None else (f"{degrees}C", "red" if degrees >= _HOT_C else "")


def _power(gpu: Gpu) -> Cell:
    if gpu.power_w is None or gpu.power_limit_w is None:
        return phrase("{}W", gpu.power_w)
    limit = known(gpu.power_limit_w)
    return f"{known(gpu.power_w):>{len(limit)}}/{limit}W"


def _memory_figure(memory: Gpu | Instance) -> Cell:
    if memory.memory_total_bytes is None and memory.memory_used_bytes is None:
        return None
    total, shared = mib(memory.memory_total_bytes), isinstance(memory, Gpu) and memory.shared_memory
    return f"{mib(memory.memory_used_bytes):>{len(total)}}/{total}" + " shared" * shared


@lru_cache(maxsize=64)
def _memory_bar(used: int | None, total: int | None, cache_bytes: int, width: int) -> Row:
    """Draw a bar of this width, and its percentage after it."""
    if used is None or not total:
        return BLANK
    cache = max(0, min(cache_bytes, used))
    parts = [(used - cache, (METER, load_style(used / total))), (cache, CACHE)]
    return row(*bar(parts, total, width), f"{used / total:5.0%}")


def gpu_facts(gpu: Gpu) -> list[Row]:
    """Return the modes that nvidia-smi's table has and ours has no room for."""
    ecc = _ON_OFF[gpu.ecc_enabled]
    if gpu.ecc_uncorrected is not None:
        ecc = f"{known(ecc)}, {gpu.ecc_uncorrected} uncorrected"
    return [
        *known_facts(("persistence", _ON_OFF[gpu.persistence]), ("display", _ON_OFF[gpu.display_active])),
        *([labelled("ECC", ecc, "red" if gpu.ecc_uncorrected else "")] if ecc else []),
        *known_facts(
            ("compute mode", gpu.compute_mode),
            ("MIG", _ON_OFF[gpu.mig_enabled]),
            ("fan", phrase("{}%", gpu.fan_percent)),
            ("P-state", phrase("P{}", gpu.pstate)),
            ("throttle", None if gpu.throttle_reasons is None else ", ".join(gpu.throttle_reasons) or "none"),
        ),
    ]


def _out_of(template: str, now: float | None, most: float | None) -> str | None:
    return phrase(template, now if now is None or most is None else f"{known(now)} of {known(most)}")


def _activity_text(gpu: Gpu) -> str:
    activity = gpu.activity or Activity()
    return known_phrases(
        phrase("SMs {}%", activity.sm_activity_percent),
        phrase("tensor cores {}%", activity.tensor_activity_percent),
        phrase("memory bandwidth {}%", activity.memory_bandwidth_percent),
    )


def _detail_lines(gpu: Gpu) -> list[tuple[str, str]]:
    more = gpu.details or GpuDetails()
    margin = more.temperature_margin_c
    limit = f"{-margin}C over its limit" if margin and margin < 0 else phrase("{}C below its limit", margin)
    power = _out_of("power {} W", gpu.power_w, gpu.power_limit_w) or phrase("power limit {} W", gpu.power_limit_w)
    measured = [each for each in gpu.instances if None not in (each.memory_used_bytes, each.memory_total_bytes)]
    lines: dict[str, list[str | None]] = {
        "UUID": [phrase("{}", gpu.uuid)],
        "Memory": [phrase("{} MiB used", gpu.memory_used_bytes, mib), phrase("{} free", gpu.memory_free_bytes, mib),
                   phrase("{} kept by the driver", gpu.memory_reserved_bytes, mib)],
        "MIG": [f"{instance_name(gpu, each)} uses {mib(each.memory_used_bytes)}/{mib(each.memory_total_bytes)} MiB"
                for each in measured],
        "Load": [phrase("GPU {}%", gpu.utilization_percent), phrase("memory bus {}%", gpu.memory_utilization_percent),
                 phrase("encoder {}%", more.encoder_percent), phrase("decoder {}%", more.decoder_percent)],
        "Active": [_activity_text(gpu)],
        "Heat": [phrase("GPU {}C", gpu.temperature_c), phrase("slows at {}C", more.slowdown_temperature_c), limit,
                 phrase("memory {}C", more.memory_temperature_c), power],
        "Clocks": [_out_of("SM {} MHz", more.sm_clock_mhz, more.max_sm_clock_mhz),
                   _out_of("memory {} MHz", more.memory_clock_mhz, more.max_memory_clock_mhz)],
        "PCIe": [_out_of("gen {}", more.pcie_generation, more.pcie_max_generation),
                 _out_of("{} lanes", more.pcie_width, more.pcie_max_width),
                 phrase("TX {}/s", more.pcie_tx_bytes_per_s, size), phrase("RX {}/s", more.pcie_rx_bytes_per_s, size)],
        "NVLink": [phrase("{} links", more.nvlinks or None), phrase("TX {}/s", more.nvlink_tx_bytes_per_s, size),
                   phrase("RX {}/s", more.nvlink_rx_bytes_per_s, size)],
    }  # fmt: skip
    return [(label, text) for label, phrases in lines.items() if (text := known_phrases(*phrases))]


def details_table(gpus: Sequence[Gpu], width: int) -> list[Row]:
    """Return a table of clocks, codecs and links, with a row for each GPU whose details were read."""

    def column(title: str, names: str, spare: int = 0) -> Column[Gpu]:
        def cell(gpu: Gpu) -> Cell:
            values = [getattr(gpu.details, name) for name in names.split()]
            return None if set(values) == {None} else "/".join(map(known, values))

        return Column(title, cell, spare=spare, if_known=True)

    columns: list[Column[Gpu]] = [
        Column("GPU", lambda gpu: str(gpu.index)),
        column("SM MHz/max", "sm_clock_mhz max_sm_clock_mhz"),
        column("Memory MHz/max", "memory_clock_mhz max_memory_clock_mhz", 1),
        column("Enc/Dec %", "encoder_percent decoder_percent", 3),
        column("PCIe gen/lanes", "pcie_generation pcie_width", 2),
        column("NVLinks", "nvlinks", 4),
        column("C below limit", "temperature_margin_c", 5),
    ]
    return table(columns, [gpu for gpu in gpus if gpu.details], width)


def activity_rows(gpus: Sequence[Gpu], width: int) -> list[Row]:
    """Return a line for each GPU that has a reading."""
    lines = [wrap(text, width, lead=(f"GPU {gpu.index} active: ", "")) for gpu in gpus if (text := _activity_text(gpu))]
    return [BLANK, *(spans for line in lines for spans in line)] if lines else []


def gpu_heading(gpu: Gpu, width: int) -> Row:
    return rule(f"GPU {gpu.index}  {known(gpu.name)}", width)


def gpu_pane(gpu: Gpu, width: int, *, details: bool) -> list[Row]:
    rows = [gpu_heading(gpu, width)]
    if gpu.state != "ok":
        rows += wrap(gpu.error or "", width, "red", (f"{gpu.state.upper()} ", "bold red"))
    for label, text in _detail_lines(gpu) if details else ():
        rows += wrap(text, width, lead=(f"{label:8}", "dim"))
    return rows + flow([*known_facts(("bus", gpu.bus_id)), *gpu_facts(gpu)], width)


def gpu_graph(gpu: Gpu, history: History, width: int, height: int) -> list[Row]:
    if height < 4:
        return []
    points = history.gpu(gpu.index, width - AXIS_WIDTH)
    plot, total = Plot(width - AXIS_WIDTH, height - 1, 100), gpu.memory_total_bytes
    used = (100 * point.used_bytes / total if total and point.used_bytes is not None else None for point in points)
    plot.line(plot.levels(used), "green", "╌")
    plot.line(plot.levels(point.utilization_percent for point in points), "cyan")
    load = phrase("{}%", gpu.utilization_percent)
    legend = [row(("─ ", "cyan"), *labelled("utilisation", load))] if load else []
    legend.append(row(("╌ ", "green"), *labelled("memory", f"{size(gpu.memory_used_bytes)} of {size(total)}")))
    return [*with_axis(plot.rows(), "100%", "50%"), *legend_rows(legend, width)[:1]]
