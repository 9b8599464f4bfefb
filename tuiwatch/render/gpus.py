"""The host's line, the table of GPUs, and one GPU's details."""

from collections.abc import Iterator, Sequence

from tuiwatch.analysis.history import History
from tuiwatch.model.frame import Frame
from tuiwatch.model.gpu import Gpu, GpuDetails, Instance
from tuiwatch.render.charts import AXIS_WIDTH, Plot, bar, load_style, sparkline, with_axis
from tuiwatch.render.table import Cell, Column, table
from tuiwatch.render.text import BLANK, Row, clean, fit, flow, labelled, row, row_width, rule, spread, wrap
from tuiwatch.render.words import clock, known, switch
from tuiwatch.units import UNKNOWN, mib, short_size, size

_HOT_C = 85


def host_facts(frame: Frame) -> list[Row]:
    host = frame.host
    ram = f"{short_size(host.ram_used_bytes)}/{short_size(host.ram_total_bytes)}"
    return [labelled("CPU", known(host.cpu_percent, "%")), labelled("RAM", ram)]


def driver_facts(frame: Frame) -> list[Row]:
    return [labelled("driver", known(frame.driver.version)), labelled("CUDA", known(frame.driver.cuda))]


def title_row(frame: Frame, width: int) -> Row:
    names = [row(("tuiwatch", "bold cyan")), row((clean(frame.host.name), "bold"))]
    right = flow([*host_facts(frame), row(clock(frame.time))], 200)[0]
    for gap in ("  ", " "):
        left = flow([*names, *driver_facts(frame)], 400, gap)[0]
        if row_width(left) + row_width(right) < width:
            break
    else:
        left = flow([*names, *driver_facts(frame)], max(0, width - row_width(right) - 1))[0]
    return spread(left, right, width)


def short_name(name: str | None) -> str:
    return known(name).removeprefix("NVIDIA ").removeprefix("GeForce ")


def gpu_table(frame: Frame, gpus: Sequence[Gpu], history: History | None, width: int) -> tuple[Row, list[list[Row]]]:
    """The heading, and each GPU's rows: its own, then one for each MIG instance."""
    cache = _cache_by_gpu(frame)

    def trend(gpu: Gpu, room: int) -> Row:
        points = history.gpu(gpu.index, room) if history else []
        return sparkline([point.utilization_percent for point in points], room, "cyan")

    def memory(gpu: Gpu, room: int) -> Row:
        return _memory_bar(gpu, cache.get(gpu.index, 0), room)

    # Readings keep a fixed width, so that columns stand still as they change.
    columns: list[Column[Gpu]] = [
        Column("GPU", lambda gpu: (str(gpu.index), "bold")),
        Column("Name", lambda gpu: short_name(gpu.name), left=True, least=14, most=26, spare=1),
        Column("Fan", lambda gpu: known(gpu.fan_percent, "%").rjust(4), spare=6 if _any_fan(gpus) else 9),
        Column("Temp", _temperature, spare=2),
        Column("Perf", lambda gpu: UNKNOWN if gpu.pstate is None else f"P{gpu.pstate}", spare=7),
        Column("Power", _power, spare=3),
        Column("Util", lambda gpu: known(gpu.utilization_percent, "%")),
        Column("", draw=trend, least=8, most=24 if history else 0, spare=5),
        Column("Memory", draw=memory, left=True, least=12, most=80, spare=4),
        Column("MiB", _memory_figure),
    ]
    heading, *rows = table(columns, gpus, width)
    return heading, [list(_gpu_rows(gpu, own, width)) for gpu, own in zip(gpus, rows, strict=True)]


def _any_fan(gpus: Sequence[Gpu]) -> bool:
    return any(gpu.fan_percent is not None for gpu in gpus)


def _cache_by_gpu(frame: Frame) -> dict[int | None, int]:
    cache: dict[int | None, int] = {}
    for process in frame.processes:
        for device in process.job.devices if process.job and not process.job.ending else ():
            cache[device.gpu_index] = cache.get(device.gpu_index, 0) + device.cache_bytes
    return cache


def _gpu_rows(gpu: Gpu, own: Row, width: int) -> Iterator[Row]:
    if gpu.state != "ok":
        yield row(*own[:2], (f"{gpu.state.upper()} ", "bold red"), (clean(gpu.error or ""), "red"))
        return
    yield own
    for instance in gpu.instances:
        name = row(("  └ ", "dim"), "MIG " + known(instance.name).rpartition("MIG ")[2])
        figure = f"{_used_of_total(instance):>13}"
        yield spread(name, row(*_memory_bar(instance, 0, width // 4), figure), row_width(own))


def _temperature(gpu: Gpu) -> Cell:
    return known(gpu.temperature_c, "C"), "red" if (gpu.temperature_c or 0) >= _HOT_C else ""


def _power(gpu: Gpu) -> str:
    if gpu.power_limit_w is None:
        return known(gpu.power_w, "W")
    limit = known(gpu.power_limit_w)
    return f"{known(gpu.power_w):>{len(limit)}}/{limit}W"


def _used_of_total(memory: Gpu | Instance) -> str:
    total = mib(memory.memory_total_bytes)
    return f"{mib(memory.memory_used_bytes):>{len(total)}}/{total}"


def _memory_figure(gpu: Gpu) -> str:
    return _used_of_total(gpu) + (" shared" if gpu.shared_memory else "")


def _memory_bar(memory: Gpu | Instance, cache_bytes: int, width: int) -> Row:
    used, total = memory.memory_used_bytes, memory.memory_total_bytes
    if used is None or not total:
        return fit(BLANK, width)
    style, cache = load_style(used / total), max(0, min(cache_bytes, used))
    return bar([(used - cache, ("■", style)), (cache, ("□", style))], total, width)


def gpu_facts(gpu: Gpu) -> list[Row]:
    """What nvidia-smi's table has and ours has no room for."""
    ecc = switch(gpu.ecc_enabled) + ("" if gpu.ecc_uncorrected is None else f", {gpu.ecc_uncorrected} uncorrected")
    throttle = UNKNOWN if gpu.throttle_reasons is None else ", ".join(gpu.throttle_reasons) or "none"
    return [
        labelled("bus", known(gpu.bus_id)),
        labelled("persistence", switch(gpu.persistence)),
        labelled("display", switch(gpu.display_active)),
        labelled("ECC", ecc, "red" if gpu.ecc_uncorrected else ""),
        labelled("compute mode", known(gpu.compute_mode)),
        labelled("MIG", switch(gpu.mig_enabled)),
        labelled("fan", known(gpu.fan_percent, "%")),
        labelled("P-state", UNKNOWN if gpu.pstate is None else f"P{gpu.pstate}"),
        labelled("throttle", throttle),
    ]


def _rates(sent: int | None, received: int | None) -> str:
    return ", ".join(
        f"{way} {UNKNOWN if rate is None else size(rate) + '/s'}" for way, rate in (("TX", sent), ("RX", received))
    )


def _detail_lines(gpu: Gpu) -> list[tuple[str, str]]:
    more = gpu.details or GpuDetails()
    link = f"gen {known(more.pcie_generation)} of {known(more.pcie_max_generation)}"
    link += f", {known(more.pcie_width)} of {known(more.pcie_max_width)} lanes"
    nvlink = f"{more.nvlinks} links, {_rates(more.nvlink_tx_bytes_per_s, more.nvlink_rx_bytes_per_s)}"
    return [
        ("UUID", known(gpu.uuid)),
        ("Memory", f"{mib(gpu.memory_used_bytes)} MiB used, {mib(gpu.memory_free_bytes)} free, "
                   f"{mib(gpu.memory_reserved_bytes)} kept by the driver"),
        ("Load", f"GPU {known(gpu.utilization_percent, '%')}, memory bus {known(gpu.memory_utilization_percent, '%')}, "
                 f"encoder {known(more.encoder_percent, '%')}, decoder {known(more.decoder_percent, '%')}"),
        ("Heat", f"GPU {known(gpu.temperature_c, 'C')}, memory {known(more.memory_temperature_c, 'C')}, "
                 f"slows at {known(more.slowdown_temperature_c, 'C')}; power {_power(gpu).strip()}"),
        ("Clocks", f"SM {known(more.sm_clock_mhz)} of {known(more.max_sm_clock_mhz)} MHz, "
                   f"memory {known(more.memory_clock_mhz)} of {known(more.max_memory_clock_mhz)} MHz"),
        ("PCIe", f"{link}, {_rates(more.pcie_tx_bytes_per_s, more.pcie_rx_bytes_per_s)}"),
        ("NVLink", nvlink if more.nvlinks else UNKNOWN),
    ]  # fmt: skip


def details_table(gpus: Sequence[Gpu], width: int) -> list[Row]:
    """The details that one sample can give, for every GPU that has them."""

    def pair(title: str, first: str, second: str, spare: int = 0) -> Column[Gpu]:
        return Column(
            title, lambda gpu: "/".join(known(getattr(gpu.details, name)) for name in (first, second)), spare=spare
        )

    columns: list[Column[Gpu]] = [
        Column("GPU", lambda gpu: str(gpu.index)),
        pair("SM MHz/max", "sm_clock_mhz", "max_sm_clock_mhz"),
        pair("Memory MHz/max", "memory_clock_mhz", "max_memory_clock_mhz", 1),
        pair("Enc/Dec %", "encoder_percent", "decoder_percent", 3),
        pair("PCIe gen/lanes", "pcie_generation", "pcie_width", 2),
        Column("NVLinks", lambda gpu: known(gpu.details and gpu.details.nvlinks), spare=4),
    ]
    return table(columns, [gpu for gpu in gpus if gpu.details], width)


def gpu_pane(gpu: Gpu, history: History, width: int, height: int, *, details: bool) -> list[Row]:
    rows = [rule(f"GPU {gpu.index}  {known(gpu.name)}", width)]
    if gpu.state != "ok":
        rows += wrap(gpu.error or "", width, "red", (f"{gpu.state.upper()} ", "bold red"))
    for label, text in _detail_lines(gpu) if details else ():
        rows += wrap(text, width, lead=(f"{label:8}", "dim"))
    rows += flow(gpu_facts(gpu), width)
    return rows + _graph(gpu, history, width, height - len(rows))


def _graph(gpu: Gpu, history: History, width: int, height: int) -> list[Row]:
    if height < 4:
        return []
    points = history.gpu(gpu.index, width - AXIS_WIDTH)
    plot, total = Plot(width - AXIS_WIDTH, height - 1, 100), gpu.memory_total_bytes
    used = (100 * point.used_bytes / total if total and point.used_bytes is not None else None for point in points)
    plot.line(plot.levels(used), "green", "╌")
    plot.line(plot.levels(point.utilization_percent for point in points), "cyan")
    legend = [
        row(("─ ", "cyan"), *labelled("utilisation", known(gpu.utilization_percent, "%"))),
        row(("╌ ", "green"), *labelled("memory", f"{size(gpu.memory_used_bytes)} of {size(total)}")),
    ]
    return [*with_axis(plot.rows(), "100%", "50%"), flow(legend, width)[0]]
