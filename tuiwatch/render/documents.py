"""This module gives a frame as the JSON that programs rely on. Keys may be added here, and never changed."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from tuiwatch.analysis.breakdown import breakdown, peak_breakdown, split_breakdown
from tuiwatch.analysis.findings import Finding, findings, summarise_cluster
from tuiwatch.analysis.jobs import DistributedJob, alone, distributed_jobs
from tuiwatch.analysis.oom.diagnosis import diagnose
from tuiwatch.analysis.oom.need import batch_that_fits, operands
from tuiwatch.analysis.oom.shortage import outcome
from tuiwatch.analysis.selection import UserTotal, user_totals
from tuiwatch.analysis.step_time import SlowRank
from tuiwatch.model.ending import Ending, Stall
from tuiwatch.model.frame import Cluster, Frame, GpuUse, Host, HostMemory, Node, Process
from tuiwatch.model.gpu import Activity, Driver, Gpu, GpuDetails, Orphans
from tuiwatch.model.holders import AllocationLine, Holder, SourceLine, TensorShape
from tuiwatch.model.job import Allocator, Batches, Circumstances, Event, Job, Stage, Timing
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
        **fields(frame.host, "cpu_percent ram_total_bytes ram_used_bytes swap_total_bytes swap_used_bytes"),
        "load_average": list(frame.host.load_average) or None,
        "driver": fields(frame.driver, "version cuda error"),
        "gpus": [_gpu(gpu) for gpu in frame.gpus],
        "processes": [_process(process) for process in frame.processes],
        "users": [_user(total) for total in user_totals(frame.processes)],
        "jobs": [distributed_document(job) for job in distributed_jobs(alone(frame))],
        "findings": [finding_document(finding) for finding in findings(frame)],
        "notes": list(frame.notes),
        "hidden_processes": frame.hidden_processes,
    }


def _gpu(gpu: Gpu) -> Document:
    return {
        **fields(gpu, "index uuid name bus_id state error memory_total_bytes memory_used_bytes shared_memory"),
        **fields(gpu, "utilization_percent temperature_c power_w power_limit_w fan_percent pstate persistence"),
        **fields(gpu, "display_active compute_mode ecc_enabled ecc_uncorrected throttle_reasons mig_enabled"),
        **fields(gpu, "remap_pending remap_failed page_cache_bytes processes_listed"),
        **fields(gpu.activity or Activity(), "sm_activity_percent tensor_activity_percent memory_bandwidth_percent"),
        **fields(gpu, "memory_free_bytes memory_reserved_bytes memory_utilization_percent loss"),
        **asdict(gpu.details or GpuDetails()),
        "orphans": gpu.orphans and _orphans(gpu.orphans),
        "xids": [fields(xid, "code time source") for xid in gpu.xids],
        "instances": [fields(each, "name uuid memory_total_bytes memory_used_bytes") for each in gpu.instances],
    }


def _orphans(orphans: Orphans) -> Document:
    survivors = [fields(each, "pid name") for each in orphans.survivors]
    return {"bytes": orphans.bytes, "ended_pids": list(orphans.ended_pids), "survivors": survivors}


def _user(total: UserTotal) -> Document:
    return {
        **fields(total, "user processes used_bytes exact cpu_percent rss_bytes rss_exact"),
        "gpus": list(total.gpus),
    }


def _process(process: Process) -> Document:
    return {
        **fields(process, "pid user rank"),
        "command": list(process.command),
        "owner": process.owner and fields(process.owner, "kind id name runtime"),
        **fields(process, "foreign guessed cwd quiet_since"),
        **fields(process, "cpu_percent rss_bytes started hook_error idle_since cpu_limit gpu_busy_percent"),
        "world_size": process.group and process.group.size,
        "gpus": [_use(use, process) for use in process.gpus],
        "counters": [counters_document(device) for device in process.outside.devices] if process.outside else [],
        "counter_events": [_event(event) for event in process.outside.events] if process.outside else [],
        "host_memory": process.host_memory and _host_memory(process.host_memory),
        "counters_error": process.outside and process.outside.error,
        "torch": job_document(process.job) if process.job else None,
    }


def _host_memory(memory: HostMemory) -> Document:
    return {
        **fields(memory, "bytes exact workers workers_bytes"),
        **{f"limit_{name}": getattr(memory.limit, name, None) for name in ("kind", "bytes", "used_bytes")},
        "growth": memory.growth and asdict(memory.growth),
    }


def _use(use: GpuUse, process: Process) -> Document:
    device, names = process.on_gpu(use.index), ("allocated_bytes", "reserved_bytes", "peak_allocated_bytes")
    return {**fields(use, "index used_bytes sm_percent kind"), **{name: getattr(device, name, None) for name in names}}


def counters_document(device: Allocator) -> Document:
    return fields(
        device, "device gpu_index allocated_bytes reserved_bytes peak_allocated_bytes peak_reserved_bytes retries ooms"
    )


def job_document(job: Job) -> Document:
    return {
        "version": job.torch_version,
        **fields(job, "stage step step_is_exact hook_fault hook_traceback"),
        "devices": [device_document(device) for device in job.devices],
        "stages": [stage_document(stage) for stage in job.stages],
        "events": [event_document(job, event) for event in job.events],
        "models": [model_document(model) for model in job.models],
        "notes": list(job.notes),
        "pace": job.pace and fields(job.pace, "first_step_time step_s samples_per_s tokens_per_s"),
        "timing": job.timing and timing_document(job.timing),
        "step_times": [fields(point, "step seconds") for point in job.step_times],
        "ending": job.ending and _ending(job, job.ending),
        "stall": job.stall and _stall(job.stall),
        "batch": job.batches and _batch(job, job.batches),
        "expandable_segments": job.expandable_segments,
    }


def _ending(job: Job, ending: Ending) -> Document:
    return {
        **fields(ending, "time error killed oom_killed oom_evidence status signal handled_signal"),
        "traceback": [_place(each) for each in ending.traceback],
        "at_time_limit": job.met_time_limit,
    }


def _stall(stall: Stall) -> Document:
    return {
        "since": stall.since,
        "place": _place(stall.place),
        "innermost": _place(stall.innermost),
        "threads": [asdict(each) for each in stall.threads],
        "collective": stall.collective and asdict(stall.collective),
        "worker": stall.worker and asdict(stall.worker),
    }


def _place(place: SourceLine | None) -> Document | None:
    return fields(place, "file line function code") if place else None


def timing_document(timing: Timing) -> Document:
    return {
        **fields(timing, "step_s data_wait_s"),
        "stages": [fields(stage, "name cpu_s gpu_s") for stage in timing.stages],
        **fields(timing, "samples_per_s gpu_device epoch_start_share"),
        "loader": timing.loader and fields(timing.loader, "workers batch_size cores busy_cores"),
    }


def device_document(device: Allocator) -> Document:
    at_peak = peak_breakdown(device)
    return {
        **fields(device, "device gpu_index allocated_bytes reserved_bytes peak_allocated_bytes peak_reserved_bytes"),
        **fields(device, "cap_bytes budget retries ooms pool_bytes peak_without_trials_bytes"),
        **fields(device, "total_bytes driver_bytes recent_peak_bytes split_bytes"),
        "growth": device.growth and fields(device.growth, "bytes_each over unit"),
        **_parts(device),
        "peak_breakdown": at_peak and fields(at_peak, "parameters buffers gradients optimizer kept activations"),
    }


def _parts(device: Allocator) -> Document:
    parts, is_known = split_breakdown(device), device.kept_bytes is not None
    kept, step = (parts.kept, parts.activations + parts.graphs) if is_known else (None, None)
    return {"breakdown": breakdown(device)._asdict(), "kept_bytes": kept, "step_bytes": step}


def stage_document(stage: Stage) -> Document:
    return fields(stage, "name device peak_allocated_bytes exact at_most_bytes peak_step count seconds")


def _event(event: Event) -> Document:
    return fields(event, "kind time step stage device bytes text")


def _batch(job: Job, batches: Batches) -> Document:
    return {**fields(batches, "size varies"), "inputs": _shapes(batches.largest), "that_fits": batch_that_fits(job)}


def _shapes(tensors: Iterable[TensorShape]) -> list[Document]:
    return [{"name": each.name, "shape": list(each.shape), "dtype": each.dtype} for each in tensors]


def event_document(job: Job, event: Event) -> Document:
    document = {**_event(event), "cause": None}
    if event.kind == "peak":
        document["inputs"] = _shapes(event.inputs)
    if (oom := event.oom) and (found := diagnose(job, event)):
        seen = oom.circumstances or Circumstances()
        document |= {
            **fields(found, "cause reason explanation advice missing_bytes batch_that_fits"),
            "cures": [each._asdict() for each in found.cures],
            **fields(seen, "module operation"),
            "operands": _shapes(operands(oom)),
            "calls": [_place(each) for each in seen.calls],
            "inputs": _shapes(seen.inputs),
            "largest_inputs_before": _shapes(seen.largest_before),
            "blocks": seen.forward and seen.forward.blocks,
            "blocks_done": seen.forward and seen.forward.blocks_done,
            **fields(oom, "free_bytes others_bytes requester"),
            **fields(oom.allocator, "allocated_bytes reserved_bytes cap_bytes total_bytes"),
            **_parts(oom.allocator),
            "neighbours": [fields(each, "pid name used_bytes") for each in oom.neighbours],
            "place": _place(oom.place),
            "outcome": outcome(job, event),
            "holders": [holder_document(each) for each in oom.holders.largest] if oom.holders else [],
            "holders_time": oom.holders and oom.holders.time,
            **fields(oom, "holders_error holders_pending"),
            "lines": [line_document(each) for each in oom.lines],
        }
    return document


def distributed_document(job: DistributedJob) -> Document:
    ranks = [
        {"rank": each.rank, "target": each.node.target, "pid": each.process.pid, "used_bytes": each.memory_bytes}
        for each in job.members
    ]
    return {
        **fields(job, "world_size hosts step samples_per_s"),
        "used_bytes": dict(zip(("min", "max"), job.memory_bytes, strict=True)),
        "worst_rank": job.worst.rank,
        "slow_rank": (slow := job.slow_rank) and slow_rank_document(slow),
        "ranks": ranks,
    }


def slow_rank_document(slow: SlowRank) -> Document:
    return {**fields(slow, "rank stage"), "clock": slow.clock.lower(), **fields(slow, "seconds others_s step_s")}


def finding_document(finding: Finding) -> Document:
    return {**fields(finding, "kind pid"), "gpus": list(finding.gpus), **fields(finding, "message advice severity")}


def model_document(model: Model) -> Document:
    names = "name kind parameters trainable_parameters bytes devices dtypes offloaded tied_to"
    names += " buffer_bytes gradient_bytes optimizer_bytes kept_bytes transient_bytes"
    return {
        **fields(model, "name parameters trainable_parameters bytes devices note"),
        "buffer_bytes": sum(layer.buffer_bytes for layer in model.layers),
        "layers": [fields(layer, names) for layer in model.layers if layer.devices],
    }


def cluster_document(nodes: Cluster) -> Document:
    empty = snapshot_document(Frame(0, Host(""), Driver())) | {"host": None, "time": None}

    def host(node: Node) -> Document:
        return {"target": node.target, "error": node.error, **(snapshot_document(node.frame) if node.frame else empty)}

    cluster = summarise_cluster(nodes)
    return {
        "schema": SCHEMA,
        "hosts": [host(node) for node in nodes],
        "jobs": [distributed_document(job) for job in cluster.jobs],
        "findings": [finding_document(finding) for finding in cluster.findings],
    }


def line_document(line: AllocationLine) -> Document:
    beneath = (
        {"depth": each.depth, **place_fields(each.place), "bytes": each.bytes, "tensors": each.tensors}
        for each in line.beneath
    )
    return {
        **place_fields(line.place),
        "stage": line.stage,
        "bytes": line.bytes,
        "tensors": line.tensors,
        "kind": "line" if line.place else "smaller" if line.folded else "no-frames" if line.has_no_frames else "before",
        "beneath": list(beneath),
    }


def holder_document(holder: Holder) -> Document:
    return {**asdict(holder), "growing": None if holder.grown_bytes is None else holder.grown_bytes > 0}


def place_fields(place: SourceLine | None) -> Document:
    return asdict(place) if place else dict.fromkeys(("file", "line", "function", "code"))
