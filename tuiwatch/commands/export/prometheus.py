"""This module turns a frame into Prometheus metric families. What is unknown, or no longer current, has no series."""

import math
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from tuiwatch.analysis.breakdown import breakdown
from tuiwatch.analysis.findings import findings
from tuiwatch.model.frame import Frame, Process
from tuiwatch.model.gpu import Gpu, GpuDetails, GpuState
from tuiwatch.model.job import Allocator, Job

MOST_PROCESSES = 128
MOST_STAGES = 16
MOST_DEVICES = 16
LONGEST_LABEL = 64

_MOST_REMEMBERED = 4096

HELP = {
    "sample_success": "1 if the latest sample succeeded. If not, no other metric is served.",
    "sample_timestamp_seconds": "When the latest sample was taken.",
    "driver_up": "1 if the driver answers.",
    "driver_info": "The driver's version, and the CUDA version that it supports.",
    "dropped": "How many processes, devices or stage names were left out to limit the number of series.",
    "gpu_info": "The GPU's identity, in the labels.",
    "gpu_state": "1 for the state that the GPU is in. Only a GPU that is ok has readings.",
    "gpu_memory_total_bytes": "The GPU's memory.",
    "gpu_memory_used_bytes": "Memory in use.",
    "gpu_memory_free_bytes": "Memory that is still available.",
    "gpu_utilization_ratio": "The share of time in which a kernel ran.",
    "gpu_sm_activity_ratio": "The share of the GPU's multiprocessors that were busy. Hopper and later.",
    "gpu_tensor_activity_ratio": "The share of time in which tensor cores worked. Hopper and later.",
    "gpu_memory_bandwidth_ratio": "The share of the memory's bandwidth in use. Hopper and later.",
    "gpu_temperature_celsius": "The core's temperature.",
    "gpu_power_watts": "Power drawn.",
    "gpu_power_limit_watts": "The limit on power.",
    "gpu_fan_ratio": "Fan speed, as a share of its nominal maximum.",
    "gpu_memory_reserved_bytes": "The driver's own share of the memory, which is neither used nor free.",
    "gpu_memory_utilization_ratio": "The share of time in which memory was read or written.",
    "gpu_encoder_utilization_ratio": "The video encoder's load.",
    "gpu_decoder_utilization_ratio": "The video decoder's load.",
    "gpu_memory_temperature_celsius": "The memory's temperature.",
    "gpu_slowdown_temperature_celsius": "The temperature at which the GPU slows down.",
    "gpu_temperature_margin_celsius": "The degrees that are left before the GPU slows down.",
    "gpu_clock_hertz": "The clock of the multiprocessors (sm) or of the memory.",
    "gpu_max_clock_hertz": "The highest that this clock can be.",
    "gpu_performance_state": "The P-state, from 0, the fastest, to 15.",
    "gpu_throttle_reason": "1 for each reason why the clocks are held down.",
    "gpu_mode_enabled": "1 if the mode is on: ecc, mig, persistence or display.",
    "gpu_compute_mode_info": "The compute mode, in the label.",
    "gpu_row_remap_pending": "1 if a faulty row of memory waits for a reset to be replaced.",
    "gpu_row_remap_failed": "1 if a faulty row of memory could not be replaced.",
    "gpu_pcie_generation": "The PCIe link's generation, which may drop while the GPU is idle.",
    "gpu_pcie_max_generation": "The highest generation that the link can have.",
    "gpu_pcie_lanes": "The PCIe link's width.",
    "gpu_pcie_max_lanes": "The greatest width that the link can have.",
    "gpu_pcie_bytes_per_second": "PCIe traffic from the GPU (tx) or to it (rx).",
    "gpu_nvlinks": "The number of active NVLinks.",
    "gpu_nvlink_bytes_per_second": "NVLink traffic from the GPU (tx) or to it (rx).",
    "gpu_ecc_uncorrected_errors_total": "Uncorrected ECC errors.",
    "gpu_xids": "The Xids that the driver reported in the last hour.",
    "gpu_ooms_total": "OOMs of hooked jobs since the exporter started, including jobs that have ended.",
    "process_info": "The process's user, its container, pod or Slurm job, and its rank, in the labels.",
    "process_gpu_memory_bytes": "The process's GPU memory, as nvidia-smi shows it.",
    "hook_up": "1 if the job's hook answers. If not, PyTorch's figures are left out.",
    "job_steps_total": "Optimizer steps, or calls of step().",
    "job_step_duration_seconds": "The time that a step takes.",
    "job_data_wait_seconds": "The time that a typical recent step waits for data, on the CPU's clock.",
    "job_stage_duration_seconds": "The time that a typical recent step spends in a stage, on the CPU's or GPU's clock.",
    "job_samples_per_second": "Throughput in samples.",
    "job_tokens_per_second": "Throughput in tokens.",
    "allocator_allocated_bytes": "Memory that tensors take up.",
    "allocator_reserved_bytes": "Memory that tensors take up, plus PyTorch's cache.",
    "allocator_peak_allocated_bytes": "The most that the job has allocated. With no hook, it is since the last reset.",
    "allocator_peak_reserved_bytes": "The most that the job has reserved. With no hook, it is since the last reset.",
    "allocator_cap_bytes": "The limit on reserved memory, if the job has one.",
    "allocator_retries_total": "Requests for memory that PyTorch tried again after emptying its cache.",
    "allocator_ooms_total": "Requests for memory that failed.",
    "allocator_breakdown_bytes": "What the memory is used for. All parts except outside add up to what is reserved.",
    "stage_peak_allocated_bytes": "A stage's peak. If the stage also has an upper bound, this is the lower bound.",
    "stage_peak_upper_bound_bytes": "The highest that a stage's peak can have been, if it is not known exactly.",
    "findings": "The number of current findings. Open the monitor to read them.",
}

Labels = dict[str, object]
_Reading = tuple[str, Labels, float | None]


class MetricFamily(NamedTuple):
    name: str
    kind: Literal["counter", "gauge"]
    help: str
    labels: tuple[str, ...]
    series: Mapping[tuple[str, ...], float]


@dataclass(frozen=True, slots=True)
class OomCounts:
    """This counts OOMs by GPU, since a fatal one ends its job, and the job's own counter, before any scrape."""

    by_gpu: Mapping[int, int] = field(default_factory=dict)
    counted: Mapping[tuple[int, float, str], int] = field(default_factory=dict)

    @classmethod
    def since(cls, frame: Frame) -> "OomCounts":
        """Start at 0, so that restarting the exporter raises no alert for old OOMs."""
        return cls(counted=cls().after(frame).counted)

    def after(self, frame: Frame) -> "OomCounts":
        by_gpu, counted = Counter(self.by_gpu), dict(self.counted)
        for job in (process.job for process in frame.processes if process.job):
            for device in job.devices:
                if device.gpu_index is not None and device.ooms > 0:
                    key = job.pid, job.started, device.device
                    before = counted.pop(key, 0)
                    counted[key] = max(before, device.ooms)
                    by_gpu[device.gpu_index] += counted[key] - before
        # Absent jobs are remembered too, because one may only have missed a sample.
        return OomCounts(by_gpu, dict(list(counted.items())[-_MOST_REMEMBERED:]))


def families(frame: Frame | None, ooms: OomCounts | None = None) -> list[MetricFamily]:
    """Return the frame's metrics. `frame` is None when sampling has failed."""
    readings: list[_Reading] = [("sample_success", {}, frame is not None)]
    readings += _frame_readings(frame, ooms) if frame else ()
    names: dict[str, tuple[str, ...]] = {}
    series: dict[str, dict[tuple[str, ...], float]] = {}
    for name, labels, value in readings:
        if value is not None and math.isfinite(value) and (value >= 0 or not name.endswith("_total")):
            names[name] = tuple(labels)
            series.setdefault(name, {}).setdefault(tuple(map(_label, labels.values())), float(value))
    return [
        MetricFamily(f"tuiwatch_{key}", "counter" if key.endswith("_total") else "gauge", text, names[key], series[key])
        for key, text in HELP.items()
        if key in series
    ]


def _label(value: object) -> str:
    text = "" if value is None else str(value)
    if len(text) <= LONGEST_LABEL and text.isprintable():
        return text
    # The checksum keeps apart two names that differ only in what is cut or replaced.
    suffix = f"~{zlib.crc32(text.encode(errors='surrogatepass')):08x}"
    return "".join(each if each.isprintable() else "?" for each in text[: LONGEST_LABEL - len(suffix)]) + suffix


def _frame_readings(frame: Frame, ooms: OomCounts | None) -> Iterator[_Reading]:
    yield "sample_timestamp_seconds", {}, frame.time
    yield "driver_up", {}, frame.driver.error is None
    if frame.driver.version:
        yield "driver_info", {"version": frame.driver.version, "cuda": frame.driver.cuda}, 1
    for gpu in {gpu.index: gpu for gpu in frame.gpus}.values():
        yield from _gpu_readings(gpu)
        if ooms is not None:
            yield "gpu_ooms_total", {"gpu": gpu.index}, ooms.by_gpu.get(gpu.index, 0)
    silent = {gpu.index for gpu in frame.gpus if gpu.state != "ok"}
    # A process that hangs as it exits still holds its memory.
    present = {each.pid: each for each in frame.processes if each.gpus or not each.has_ended}
    kept = sorted(present.values(), key=_most_telling_first)[:MOST_PROCESSES]
    dropped = Counter(processes=len(present) - len(kept), devices=0, stages=0)
    for process in kept:
        yield from _process_readings(process, silent)
        if job := _current_job(process):
            dropped["devices"] += len(job.devices[MOST_DEVICES:])
            dropped["stages"] += len(_stage_names(job)[MOST_STAGES:])
            yield from _job_readings(process.pid, job, silent)
    for what, count in dropped.items():
        yield "dropped", {"what": what}, count
    yield from _finding_readings(frame, {process.pid for process in kept})


def _current_job(process: Process) -> Job | None:
    job = process.job
    return None if job is None or job.ending or job.hook_fault or process.hook_error else job


def _most_telling_first(process: Process) -> tuple[bool, int, int]:
    return process.job is None, -(process.used_bytes or 0), process.pid


def _ratio(percent: float | None) -> float | None:
    return None if percent is None else percent / 100


def _gpu_readings(gpu: Gpu) -> Iterator[_Reading]:
    labels: Labels = {"gpu": gpu.index}
    yield "gpu_info", labels | {"uuid": gpu.uuid, "name": gpu.name, "bus_id": gpu.bus_id}, 1
    for state in get_args(GpuState):
        yield "gpu_state", labels | {"state": state}, gpu.state == state
    for (code, source), count in Counter((each.code, each.source) for each in gpu.xids).items():
        yield "gpu_xids", labels | {"xid": code, "source": source}, count
    if gpu.state == "ok":
        yield "gpu_memory_total_bytes", labels, gpu.memory_total_bytes
        yield "gpu_memory_used_bytes", labels, gpu.memory_used_bytes
        yield "gpu_memory_free_bytes", labels, gpu.memory_free_bytes
        yield "gpu_utilization_ratio", labels, _ratio(gpu.utilization_percent)
        yield "gpu_temperature_celsius", labels, gpu.temperature_c
        yield "gpu_power_watts", labels, gpu.power_w
        yield "gpu_power_limit_watts", labels, gpu.power_limit_w
        yield "gpu_fan_ratio", labels, _ratio(gpu.fan_percent)
        yield "gpu_ecc_uncorrected_errors_total", labels, gpu.ecc_uncorrected
        yield "gpu_memory_reserved_bytes", labels, gpu.memory_reserved_bytes
        yield "gpu_memory_utilization_ratio", labels, _ratio(gpu.memory_utilization_percent)
        yield from _mode_readings(gpu, labels)
        yield from _detail_readings(gpu.details or GpuDetails(), labels)
        if gpu.activity:
            yield "gpu_sm_activity_ratio", labels, _ratio(gpu.activity.sm_activity_percent)
            yield "gpu_tensor_activity_ratio", labels, _ratio(gpu.activity.tensor_activity_percent)
            yield "gpu_memory_bandwidth_ratio", labels, _ratio(gpu.activity.memory_bandwidth_percent)


def _mode_readings(gpu: Gpu, labels: Labels) -> Iterator[_Reading]:
    yield "gpu_performance_state", labels, gpu.pstate
    yield "gpu_row_remap_pending", labels, gpu.remap_pending
    yield "gpu_row_remap_failed", labels, gpu.remap_failed
    yield "gpu_mode_enabled", labels | {"mode": "ecc"}, gpu.ecc_enabled
    yield "gpu_mode_enabled", labels | {"mode": "mig"}, gpu.mig_enabled
    yield "gpu_mode_enabled", labels | {"mode": "persistence"}, gpu.persistence
    yield "gpu_mode_enabled", labels | {"mode": "display"}, gpu.display_active
    if gpu.compute_mode:
        yield "gpu_compute_mode_info", labels | {"mode": gpu.compute_mode}, 1
    for reason in gpu.throttle_reasons or ():
        yield "gpu_throttle_reason", labels | {"reason": reason}, 1


def _detail_readings(details: GpuDetails, labels: Labels) -> Iterator[_Reading]:
    yield "gpu_memory_temperature_celsius", labels, details.memory_temperature_c
    yield "gpu_slowdown_temperature_celsius", labels, details.slowdown_temperature_c
    yield "gpu_temperature_margin_celsius", labels, details.temperature_margin_c
    yield "gpu_encoder_utilization_ratio", labels, _ratio(details.encoder_percent)
    yield "gpu_decoder_utilization_ratio", labels, _ratio(details.decoder_percent)
    yield "gpu_clock_hertz", labels | {"domain": "sm"}, _hertz(details.sm_clock_mhz)
    yield "gpu_clock_hertz", labels | {"domain": "memory"}, _hertz(details.memory_clock_mhz)
    yield "gpu_max_clock_hertz", labels | {"domain": "sm"}, _hertz(details.max_sm_clock_mhz)
    yield "gpu_max_clock_hertz", labels | {"domain": "memory"}, _hertz(details.max_memory_clock_mhz)
    yield "gpu_pcie_generation", labels, details.pcie_generation
    yield "gpu_pcie_max_generation", labels, details.pcie_max_generation
    yield "gpu_pcie_lanes", labels, details.pcie_width
    yield "gpu_pcie_max_lanes", labels, details.pcie_max_width
    yield "gpu_pcie_bytes_per_second", labels | {"direction": "tx"}, details.pcie_tx_bytes_per_s
    yield "gpu_pcie_bytes_per_second", labels | {"direction": "rx"}, details.pcie_rx_bytes_per_s
    yield "gpu_nvlinks", labels, details.nvlinks
    yield "gpu_nvlink_bytes_per_second", labels | {"direction": "tx"}, details.nvlink_tx_bytes_per_s
    yield "gpu_nvlink_bytes_per_second", labels | {"direction": "rx"}, details.nvlink_rx_bytes_per_s


def _hertz(mhz: int | None) -> int | None:
    return None if mhz is None else mhz * 10**6


def _process_readings(process: Process, silent: set[int]) -> Iterator[_Reading]:
    labels: Labels = {"pid": process.pid}
    owner = process.owner and f"{process.owner.kind}:{process.owner.name or process.owner.id}"
    yield "process_info", labels | {"user": process.user, "owner": owner, "rank": process.rank}, 1
    for use in process.gpus:
        if use.index not in silent:
            yield "process_gpu_memory_bytes", labels | {"gpu": use.index}, use.used_bytes
    for device in process.outside.devices[:MOST_DEVICES] if process.outside else ():
        yield from _allocator_readings(device, labels | {"device": device.device, "gpu": device.gpu_index})
    if (process.job or process.hook_error) and not process.has_ended:
        yield "hook_up", labels, _current_job(process) is not None


def _allocator_readings(device: Allocator, place: Labels) -> Iterator[_Reading]:
    yield "allocator_allocated_bytes", place, device.allocated_bytes
    yield "allocator_reserved_bytes", place, device.reserved_bytes
    yield "allocator_peak_allocated_bytes", place, device.peak_allocated_bytes
    yield "allocator_peak_reserved_bytes", place, device.peak_reserved_bytes
    yield "allocator_cap_bytes", place, device.cap_bytes
    yield "allocator_retries_total", place, device.retries
    yield "allocator_ooms_total", place, device.ooms


def _stage_names(job: Job) -> list[str]:
    """Return the stages' names in the job's own order, so that a new name displaces no series."""
    return list(dict.fromkeys(stage.name for stage in job.stages if stage.peak_allocated_bytes is not None))


def _job_readings(pid: int, job: Job, silent: set[int]) -> Iterator[_Reading]:
    labels: Labels = {"pid": pid}
    yield "job_steps_total", labels, job.step
    if job.pace:
        yield "job_step_duration_seconds", labels, job.pace.step_s
        yield "job_samples_per_second", labels, job.pace.samples_per_s
        yield "job_tokens_per_second", labels, job.pace.tokens_per_s
    if job.timing:
        yield "job_data_wait_seconds", labels, job.timing.data_wait_s
        for timed in job.timing.stages[:MOST_STAGES]:
            yield "job_stage_duration_seconds", labels | {"stage": timed.name, "clock": "cpu"}, timed.cpu_s
            yield "job_stage_duration_seconds", labels | {"stage": timed.name, "clock": "gpu"}, timed.gpu_s
    places: dict[str, Labels] = {}
    for device in job.devices[:MOST_DEVICES]:
        place = places[device.device] = labels | {"device": device.device, "gpu": device.gpu_index}
        yield from _allocator_readings(device, place)
        for part, size_bytes in breakdown(device)._asdict().items():
            if part != "outside" or device.gpu_index not in silent:
                yield "allocator_breakdown_bytes", place | {"part": part}, size_bytes
    names = set(_stage_names(job)[:MOST_STAGES])
    for stage in job.stages:
        if stage.name in names and stage.device in places:
            place = places[stage.device] | {"stage": stage.name}
            yield "stage_peak_allocated_bytes", place, stage.peak_allocated_bytes
            yield "stage_peak_upper_bound_bytes", place, stage.at_most_bytes


def _finding_readings(frame: Frame, kept: set[int]) -> Iterator[_Reading]:
    """Count the findings. Those of a process that was dropped are counted without its PID."""
    ended = {process.pid for process in frame.processes if process.has_ended}
    counts = Counter(
        (finding.kind, index, finding.pid if finding.pid in kept else None)
        for finding in findings(frame)
        if finding.pid not in ended or finding.kind in ("orphaned-memory", "rank-behind")
        for index in dict.fromkeys(finding.gpus or (None,))
    )
    for (kind, index, pid), count in counts.items():
        yield "findings", {"kind": kind, "gpu": index, "pid": pid}, count
