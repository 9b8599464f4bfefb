"""A frame as the JSON that programs rely on. Keys may be added here, and never changed."""

from typing import Any

from tuiwatch.model.frame import Frame, Process
from tuiwatch.model.gpu import Gpu
from tuiwatch.model.job import Allocator, Event, Job
from tuiwatch.model.layers import Model

SCHEMA = 1
Document = dict[str, Any]


def fields(value: object, names: str) -> Document:
    return {name: getattr(value, name) for name in names.split()}


def snapshot_document(frame: Frame) -> Document:
    return {
        "schema": SCHEMA,
        "host": frame.host.name,
        "time": frame.time,
        **fields(frame.host, "cpu_percent ram_total_bytes ram_used_bytes"),
        "driver": fields(frame.driver, "version cuda error"),
        "gpus": [_gpu(gpu) for gpu in frame.gpus],
        "processes": [_process(process) for process in frame.processes],
        "findings": [],
        "notes": list(frame.notes),
    }


def _gpu(gpu: Gpu) -> Document:
    return {
        **fields(gpu, "index uuid name bus_id state error memory_total_bytes memory_used_bytes shared_memory"),
        **fields(gpu, "utilization_percent temperature_c power_w power_limit_w fan_percent pstate persistence"),
        **fields(gpu, "display_active compute_mode ecc_enabled ecc_uncorrected throttle_reasons mig_enabled"),
        "instances": [fields(each, "name uuid memory_total_bytes memory_used_bytes") for each in gpu.instances],
    }


def _process(process: Process) -> Document:
    return {
        **fields(process, "pid user"),
        "command": list(process.command),
        "rank": process.job.rank if process.job else None,
        **fields(process, "cpu_percent rss_bytes started hook_error"),
        "gpus": [fields(use, "index used_bytes sm_percent kind") for use in process.gpus],
        "torch": job_document(process.job) if process.job else None,
    }


def job_document(job: Job) -> Document:
    return {
        "version": job.torch_version,
        **fields(job, "stage step"),
        "devices": [_device(device) for device in job.devices],
        "stages": [],
        "events": [event_document(event) for event in job.events],
        "models": [model_document(model) for model in job.models],
        "notes": list(job.notes),
    }


def _device(device: Allocator) -> Document:
    return {
        **fields(device, "device gpu_index allocated_bytes reserved_bytes peak_allocated_bytes peak_reserved_bytes"),
        **fields(device, "cap_bytes retries ooms"),
    }


def event_document(event: Event) -> Document:
    return fields(event, "kind time step stage device bytes")


def model_document(model: Model) -> Document:
    names = "name kind parameters trainable_parameters bytes devices dtypes offloaded tied_to"
    return {
        **fields(model, "name parameters trainable_parameters bytes devices"),
        "layers": [fields(layer, names) for layer in model.layers],
    }
