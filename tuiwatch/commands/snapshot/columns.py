"""This module makes the rows of `snapshot --csv`. Columns may be added at the end, and never changed."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict
from typing import NamedTuple

from tuiwatch.cli.console import say
from tuiwatch.cli.options import nearest
from tuiwatch.errors import UserError
from tuiwatch.model.frame import Frame, GpuUse, Process
from tuiwatch.model.gpu import Activity, GpuDetails
from tuiwatch.render.words import as_text, command_line
from tuiwatch.units import MIB, clock, decimal

_Row = Mapping[str, object]

# Excel holds 32,767 characters in a cell, and spills the rest into new rows.
_LONGEST_CELL = 32_000
_GPU_COLUMNS = """
    time unix_time_s host gpu name state utilization_percent memory_used_mib memory_free_mib memory_total_mib
    temperature_c power_w power_limit_w fan_percent sm_clock_mhz memory_clock_mhz memory_utilization_percent
    sm_activity_percent tensor_activity_percent memory_bandwidth_percent encoder_percent decoder_percent
    pcie_tx_mib_per_s pcie_rx_mib_per_s nvlink_tx_mib_per_s nvlink_rx_mib_per_s throttle_reasons uuid error
    memory_temperature_c slowdown_temperature_c temperature_margin_c max_sm_clock_mhz max_memory_clock_mhz pstate
    memory_reserved_mib page_cache_mib shared_memory ecc_enabled ecc_uncorrected remap_pending remap_failed xids
    pcie_generation pcie_max_generation pcie_width pcie_max_width nvlinks
    persistence display_active compute_mode mig_enabled bus_id driver_version cuda_version
"""
_PROCESS_COLUMNS = """
    time unix_time_s host gpu pid user used_mib allocated_mib reserved_mib peak_allocated_mib ooms sm_percent
    cpu_percent rss_mib rank state stage step step_s data_wait_s samples_per_s command error
"""
# Scripts compare these, so they get no quote mark to keep a spreadsheet from taking them for numbers.
_BARE_COLUMNS = ("driver_version", "cuda_version", "bus_id", "xids")
_BARE_TEXT = re.compile(r"\d[\dA-Fa-f.: ]*")


class CsvTable(NamedTuple):
    names: list[str]
    rows_of: Callable[[Frame], Iterable[_Row]]

    @property
    def header(self) -> str:
        return ",".join(self.names) + "\n"

    def with_fields(self, fields: str) -> "CsvTable":
        names = [name.strip() for name in fields.split(",")]
        for name in (name for name in names if name not in self.names):
            guess = nearest(name, [each for each in self.names if name and name in each], cutoff=0)
            guess = guess or nearest(name, self.names)
            if self is GPUS and name in PROCESSES.names:
                guess = "It needs --processes. "
            raise UserError(f"there is no field {name[:80]!r}. {guess}The fields are: {', '.join(self.names)}.")
        return self._replace(names=names)

    def lines(self, frame: Frame, host: str) -> str:
        rows = list(self.rows_of(frame))
        if not rows and frame.driver.error:
            return self.failure(frame.time, host, frame.driver.error)
        return self._text(frame.time, host, rows)

    def failure(self, time: float, host: str, error: str) -> str:
        """Return a row that says why there are no others, so that a gap in a log explains itself."""
        error = error.replace("\n", " ")
        if "error" in self.names:
            return self._text(time, host, [{"error": error}])
        say(f"tuiwatch: {host}: {error}")
        return ""

    def _text(self, time: float, host: str, rows: Iterable[_Row]) -> str:
        output = io.StringIO()
        start = {"time": clock(time, "%Y-%m-%d %H:%M:%S"), "unix_time_s": decimal(time, 3), "host": _cell("host", host)}
        lines = ([start.get(name) or _cell(name, row.get(name)) for name in self.names] for row in rows)
        csv.writer(output, lineterminator="\n").writerows(lines)
        return output.getvalue()


def _cell(name: str, value: object) -> str:
    if isinstance(value, int | float):
        return decimal(round(value, 6), None)
    if name in _BARE_COLUMNS and _BARE_TEXT.fullmatch(str(value)):
        return str(value)
    return as_text(str(value))[:_LONGEST_CELL] if value else ""


def _mib(size_bytes: int | None) -> float | None:
    return None if size_bytes is None else round(size_bytes / MIB, 2)


def _gpu_rows(frame: Frame) -> Iterator[_Row]:
    for gpu in frame.gpus:
        details = gpu.details or GpuDetails()
        yield {
            **asdict(gpu),
            **asdict(details),
            **asdict(gpu.activity or Activity()),
            "gpu": gpu.index,
            "memory_used_mib": _mib(gpu.memory_used_bytes),
            "memory_free_mib": _mib(gpu.memory_free_bytes),
            "memory_total_mib": _mib(gpu.memory_total_bytes),
            "pcie_tx_mib_per_s": _mib(details.pcie_tx_bytes_per_s),
            "pcie_rx_mib_per_s": _mib(details.pcie_rx_bytes_per_s),
            "nvlink_tx_mib_per_s": _mib(details.nvlink_tx_bytes_per_s),
            "nvlink_rx_mib_per_s": _mib(details.nvlink_rx_bytes_per_s),
            "throttle_reasons": ", ".join(gpu.throttle_reasons or ()),
            "memory_reserved_mib": _mib(gpu.memory_reserved_bytes),
            "page_cache_mib": _mib(gpu.page_cache_bytes or None),
            "shared_memory": gpu.shared_memory if gpu.memory_total_bytes else None,
            "xids": " ".join(dict.fromkeys(str(each.code) for each in gpu.xids)),
            "driver_version": frame.driver.version,
            "cuda_version": frame.driver.cuda,
        }


def _process_rows(frame: Frame) -> Iterator[_Row]:
    for process in frame.processes:
        whole, uses = _process_cells(process), {use.index: use for use in process.gpus}
        if not process.gpu_indices:
            yield whole
        for index in process.gpu_indices:
            use, device = uses.get(index) or GpuUse(index), process.on_gpu(index)
            yield {
                **whole,
                "gpu": index,
                "used_mib": _mib(use.used_bytes),
                "sm_percent": use.sm_percent,
                "allocated_mib": device and _mib(device.allocated_bytes),
                "reserved_mib": device and _mib(device.reserved_bytes),
                "peak_allocated_mib": device and _mib(device.peak_allocated_bytes),
                "ooms": device and device.ooms,
            }


def _process_cells(process: Process) -> _Row:
    job = process.job
    timing, pace = (job.timing, job.pace) if job else (None, None)
    return {
        **{name: getattr(process, name) for name in ("pid", "user", "cpu_percent", "rank")},
        **{name: getattr(job, name, None) for name in ("state", "stage", "step")},
        "rss_mib": _mib(process.rss_bytes),
        "step_s": timing.step_s if timing else pace and pace.step_s,
        "data_wait_s": timing.data_wait_s if timing and timing.loader else None,
        "samples_per_s": (timing and timing.samples_per_s) or (pace and pace.samples_per_s),
        "command": command_line(process) if process.command else None,
        "error": process.hook_error,
    }


GPUS = CsvTable(_GPU_COLUMNS.split(), _gpu_rows)
PROCESSES = CsvTable(_PROCESS_COLUMNS.split(), _process_rows)
