"""All that the table of GPUs has no room for."""

from collections.abc import Sequence

from tuiwatch.analysis.history import History
from tuiwatch.model.gpu import Activity, Gpu, GpuDetails
from tuiwatch.render.panes.gpus import power_text, pstate_text
from tuiwatch.render.primitives.charts import AXIS_WIDTH, Plot, legend_rows, with_axis
from tuiwatch.render.primitives.table import Column, table
from tuiwatch.render.primitives.text import BLANK, Row, flow, labelled, row, rule, wrap
from tuiwatch.render.primitives.words import known, on_off
from tuiwatch.units import UNKNOWN, mib, size


def gpu_facts(gpu: Gpu) -> list[Row]:
    """What nvidia-smi's table has and ours has no room for."""
    ecc = on_off(gpu.ecc_enabled) + ("" if gpu.ecc_uncorrected is None else f", {gpu.ecc_uncorrected} uncorrected")
    throttle = UNKNOWN if gpu.throttle_reasons is None else ", ".join(gpu.throttle_reasons) or "none"
    return [
        labelled("bus", known(gpu.bus_id)),
        labelled("persistence", on_off(gpu.persistence)),
        labelled("display", on_off(gpu.display_active)),
        labelled("ECC", ecc, "red" if gpu.ecc_uncorrected else ""),
        labelled("compute mode", known(gpu.compute_mode)),
        labelled("MIG", on_off(gpu.mig_enabled)),
        labelled("fan", known(gpu.fan_percent, "%")),
        labelled("P-state", pstate_text(gpu)),
        labelled("throttle", throttle),
    ]


def _rates(sent: int | None, received: int | None) -> str:
    return ", ".join(
        f"{way} {UNKNOWN if rate is None else size(rate) + '/s'}" for way, rate in (("TX", sent), ("RX", received))
    )


def _activity_text(gpu: Gpu) -> str:
    activity = gpu.activity or Activity()
    return (
        f"SMs {known(activity.sm_activity_percent, '%')}, "
        f"tensor cores {known(activity.tensor_activity_percent, '%')}, "
        f"memory bandwidth {known(activity.memory_bandwidth_percent, '%')}"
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
        ("Active", _activity_text(gpu)),
        ("Heat", f"GPU {known(gpu.temperature_c, 'C')}, memory {known(more.memory_temperature_c, 'C')}, "
                 f"slows at {known(more.slowdown_temperature_c, 'C')}; power {power_text(gpu).strip()}"),
        ("Clocks", f"SM {known(more.sm_clock_mhz)} of {known(more.max_sm_clock_mhz)} MHz, "
                   f"memory {known(more.memory_clock_mhz)} of {known(more.max_memory_clock_mhz)} MHz"),
        ("PCIe", f"{link}, {_rates(more.pcie_tx_bytes_per_s, more.pcie_rx_bytes_per_s)}"),
        ("NVLink", nvlink if more.nvlinks else UNKNOWN),
    ]  # fmt: skip


def details_table(gpus: Sequence[Gpu], width: int) -> list[Row]:
    """The details that one sample can give, for every GPU that has them."""

    def pair(title: str, first: str, second: str, spare: int = 0) -> Column[Gpu]:
        def cell(gpu: Gpu) -> str:
            values = [getattr(gpu.details, name) for name in (first, second)]
            return UNKNOWN if values == [None, None] else "/".join(map(known, values))

        return Column(title, cell, spare=spare)

    columns: list[Column[Gpu]] = [
        Column("GPU", lambda gpu: str(gpu.index)),
        pair("SM MHz/max", "sm_clock_mhz", "max_sm_clock_mhz"),
        pair("Memory MHz/max", "memory_clock_mhz", "max_memory_clock_mhz", 1),
        pair("Enc/Dec %", "encoder_percent", "decoder_percent", 3),
        pair("PCIe gen/lanes", "pcie_generation", "pcie_width", 2),
        Column("NVLinks", lambda gpu: known(gpu.details and gpu.details.nvlinks), spare=4),
    ]
    return table(columns, [gpu for gpu in gpus if gpu.details], width)


def activity_rows(gpus: Sequence[Gpu], width: int) -> list[Row]:
    """A line for each GPU, unless none has a reading."""
    if not any(gpu.activity for gpu in gpus):
        return []
    lines = (wrap(_activity_text(gpu), width, lead=(f"GPU {gpu.index} active: ", "")) for gpu in gpus)
    return [BLANK, *(spans for line in lines for spans in line)]


def gpu_heading(gpu: Gpu, width: int) -> Row:
    return rule(f"GPU {gpu.index}  {known(gpu.name)}", width)


def gpu_pane(gpu: Gpu, width: int, *, details: bool) -> list[Row]:
    rows = [gpu_heading(gpu, width)]
    if gpu.state != "ok":
        rows += wrap(gpu.error or "", width, "red", (f"{gpu.state.upper()} ", "bold red"))
    for label, text in _detail_lines(gpu) if details else ():
        rows += wrap(text, width, lead=(f"{label:8}", "dim"))
    return rows + flow(gpu_facts(gpu), width)


def gpu_graph(gpu: Gpu, history: History, width: int, height: int) -> list[Row]:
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
    return [*with_axis(plot.rows(), "100%", "50%"), legend_rows(legend, width)[0]]
