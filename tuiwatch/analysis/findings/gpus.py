"""These findings are about a faulty GPU, and about GPU memory that is kept from others for nothing."""

from collections import Counter
from collections.abc import Iterator

from tuiwatch.analysis.findings.finding import Finding, Severity
from tuiwatch.model.frame import Frame, GpuUse, Process
from tuiwatch.model.gpu import LOSSES, RESET, Gpu, Xid
from tuiwatch.model.job import Job
from tuiwatch.units import GIB, MIB, duration, named_gpus, size

_RESTART = "Restart the job; if it recurs, run it with CUDA_LAUNCH_BLOCKING=1 to find the kernel."
_LOOK_UP = "Look it up in NVIDIA's Xid catalog, and read dmesg."
_FUSER = "Root can look with fuser -v /dev/nvidia*"
_XIDS = {
    13: ("a kernel raised an exception, most often an access out of range", _RESTART),
    31: ("a kernel touched an address that is not mapped", _RESTART),
    43: ("its work was stopped after its own fault", _RESTART),
    48: ("a double-bit ECC error", RESET),
    62: ("its microcontroller has halted", RESET),
    64: ("a bad row of memory could not be remapped", RESET),
    68: ("the video decoder raised an exception", "Restart the job, and check the video that it decodes."),
    74: ("an NVLink fault", "Have the link checked: nvidia-smi nvlink -e shows its errors."),
    79: ("it has fallen off the bus", "Reboot, and have its power and seating checked."),
    92: ("single-bit ECC errors are frequent", "Report it to whoever runs the machine."),
    94: ("a memory error that was contained to one job", "Restart that job."),
    95: ("a memory error that could not be contained", RESET),
    109: ("a context switch timed out, most often in a kernel that does not end", _RESTART),
    119: ("its firmware did not answer in time", RESET),
    120: ("its firmware has faulted", RESET),
    140: ("an ECC error from which it could not recover", RESET),
    154: ("the action needed to recover it has changed", "See GPU Recovery Action in nvidia-smi -q."),
}
_OTHER_XIDS = {
    "hardware": ("a fault of the GPU", _LOOK_UP),
    "application": ("it sent the GPU a command that is not valid", _RESTART),
    "unknown": ("tuiwatch cannot tell its cause, or whether it does harm", _LOOK_UP),
}
_HEAT = ("software thermal", "hardware thermal")
_SUPPLY = ("hardware slowdown", "power brake")
_SURELY_A_CONTEXT_BYTES = 640 * MIB
_PERHAPS_A_CONTEXT_BYTES = 1600 * MIB
_NEGLIGIBLE_BYTES = 32 * MIB


def gpu_lost(frame: Frame) -> Iterator[Finding]:
    for gpu in frame.gpus:
        if gpu.state == "lost":
            what, advice = LOSSES.get(gpu.loss or "", (gpu.error or "", RESET))
            message = f"GPU {gpu.index} is lost. {what}"
            yield Finding("gpu-lost", None, (gpu.index,), message, advice, severity="serious")


def xid_fault(frame: Frame) -> Iterator[Finding]:
    for gpu in frame.gpus:
        yield from (_xid(frame, gpu, each) for each in reversed(gpu.xids) if each.source == "hardware")


def xid_warning(frame: Frame) -> Iterator[Finding]:
    """Find the Xids that are no hardware fault. No application is blamed on a faulty GPU, where sound ones fail too."""
    for gpu in frame.gpus:
        told = ("unknown",) if any(each.disables_gpu for each in gpu.xids) else ("unknown", "application")
        yield from (_xid(frame, gpu, each) for each in reversed(gpu.xids) if each.source in told)


def _xid(frame: Frame, gpu: Gpu, xid: Xid) -> Finding:
    meaning, advice = _XIDS.get(xid.code) or _OTHER_XIDS[xid.source]
    when = f"{duration(age_s)} ago" if (age_s := int(frame.time - xid.time)) > 0 else "just now"
    whose = ", an application's error and not the GPU's" * (xid.source == "application")
    message = f"GPU {gpu.index} had Xid {xid.code} {when}{whose}: {meaning}."
    severity: Severity = "serious" if xid.source == "hardware" else "warning"
    return Finding("xid", None, (gpu.index,), message, advice, severity=severity, xid=xid.code)


def ecc(frame: Frame) -> Iterator[Finding]:
    """Find GPUs with bad memory. Corrected errors do no harm, and are left out."""
    for gpu in frame.gpus:
        faults = [f"{gpu.ecc_uncorrected} uncorrected ECC errors since its last reset"] if gpu.ecc_uncorrected else []
        faults += ["bad memory that could not be remapped"] if gpu.remap_failed else []
        faults += ["bad memory that a reset would remap"] if gpu.remap_pending else []
        if faults:
            advice = "Keep jobs off it, and have it replaced." if gpu.remap_failed else RESET
            message = f"GPU {gpu.index} has {', and '.join(faults)}."
            yield Finding("ecc", None, (gpu.index,), message, advice, severity="serious")


def throttled(frame: Frame) -> Iterator[Finding]:
    """Find GPUs that heat or their power supply has slowed. A power cap under load is ordinary, and is left out."""
    for gpu in (gpu for gpu in frame.gpus if gpu.state == "ok"):
        if reasons := [each for each in gpu.throttle_reasons or () if each in _HEAT or each in _SUPPLY]:
            is_hot = any(each in _HEAT for each in reasons)
            heat = f", at {gpu.temperature_c} C" if gpu.temperature_c is not None else ""
            advice = "Check its fans and airflow." if is_hot else "Have its power supply and cooling checked."
            message = f"GPU {gpu.index} is slowed: {', '.join(reasons)}{heat}."
            yield Finding("throttled", None, (gpu.index,), message, advice)


def stray_context(frame: Frame) -> Iterator[Finding]:
    """Find each process that works on one GPU and only occupies others."""
    spread = [
        (process, uses) for process in frame.processes if len(process.gpus) > 1 and len(uses := _compute(process)) > 1
    ]
    homes = {process.pid: _home(process, uses) for process, uses in spread}
    visits = {(home.index, use.index) for process, uses in spread if (home := homes[process.pid]) for use in uses}
    visitors = Counter(visited for home_index, visited in visits if home_index != visited)
    for process, uses in spread:
        if (home := homes[process.pid]) is None or process.hidden_gpus:
            continue
        if not (others := [use for use in uses if use.index != home.index]):
            continue
        # Several processes, each at home on its own GPU and all on one other, are ranks.
        is_rank = process.rank is not None or (len(others) == 1 and visitors[others[0].index] > 1)
        if _are_stray(process, home, others, is_rank):
            sizes = [use.used_bytes for use in others if use.used_bytes is not None]
            where = named_gpus(use.index for use in others)
            where += f" ({size(sum(sizes))}{' in all' * (len(sizes) > 1)})" if sizes else ""
            message = f"Works on GPU {home.index}, and holds an idle context on {where}."
            indices = tuple(use.index for use in others)
            yield Finding("stray-context", process.pid, indices, message, _cure(process, home, is_rank))


def _compute(process: Process) -> list[GpuUse]:
    return [use for use in process.gpus if use.computes]


def _home(process: Process, uses: list[GpuUse]) -> GpuUse | None:
    weights = {each.gpu_index: each.parameter_bytes for each in process.job.devices} if process.job else {}
    home = max(uses, key=lambda use: (weights.get(use.index, 0), use.sm_percent or 0, use.used_bytes or 0))
    return home if home.used_bytes or weights else None


def _are_stray(process: Process, home: GpuUse, others: list[GpuUse], is_rank: bool) -> bool:
    if process.job and all(process.job.on_gpu(use.index) for use in (home, *others)):
        return _stray_by_hook(process.job, home, others, is_rank)
    sizes = [use.used_bytes or 0 for use in others]
    if any(use.sm_percent for use in others) or not all(sizes):
        return False
    # Size alone cannot tell a large context from the last few layers of a model.
    if max(sizes) <= _SURELY_A_CONTEXT_BYTES:
        return bool(home.sm_percent) or (home.used_bytes or 0) >= 2 * max(sizes)
    is_busy = bool(home.sm_percent) and (home.used_bytes or 0) >= 1.5 * max(sizes)
    return is_busy and (is_rank or (len(sizes) > 1 and len(set(sizes)) == 1 and sizes[0] <= _PERHAPS_A_CONTEXT_BYTES))


def _stray_by_hook(job: Job, home: GpuUse, others: list[GpuUse], is_rank: bool) -> bool:
    own = job.on_gpu(home.index)
    devices = [device for use in others if (device := job.on_gpu(use.index))]
    if own is None or not own.peak_allocated_bytes or any(device.parameter_bytes for device in devices):
        return False
    # What a rank has loaded onto another's GPU may still be there; a lone job may keep its data on one.
    if is_rank and own.parameter_bytes:
        return True
    return all(device.allocated_bytes <= min(_NEGLIGIBLE_BYTES, own.peak_allocated_bytes // 16) for device in devices)


def _cure(process: Process, home: GpuUse, is_rank: bool) -> str:
    if is_rank:
        return "Call torch.cuda.set_device(local_rank) before any other CUDA call, and load with map_location='cpu'."
    if process.owner and process.owner.kind == "pod":
        return "Request one GPU for the pod, or set CUDA_VISIBLE_DEVICES in its spec."
    docker = f"docker run --gpus '\"device={home.index}\"'"
    docker += f" or NVIDIA_VISIBLE_DEVICES={home.index} (NV_GPU for the old wrapper)"
    if process.owner and process.owner.kind == "container":
        return f"A container does not inherit CUDA_VISIBLE_DEVICES: use {docker}."
    bare = f"Start it with CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES={home.index}"
    return f"{bare}." if process.user else f"{bare}; for a container, {docker}."


def idle_holder(frame: Frame) -> Iterator[Finding]:
    for process in frame.processes:
        if (
            process.idle_since is not None
            and (process.used_bytes or 0) >= GIB
            and all("G" not in use.kind for use in process.gpus)
        ):
            indices = tuple(use.index for use in process.gpus)
            idle = f"at least {duration(frame.time - process.idle_since)}"
            message = f"Holds {size(process.used_bytes)} on {named_gpus(indices)}, and has run nothing for {idle}."
            advice = f"Ask {process.user or 'its owner'} whether it is still needed."
            yield Finding("idle-holder", process.pid, indices, message, advice)


def orphaned_memory(frame: Frame) -> Iterator[Finding]:
    for gpu in frame.gpus:
        if orphans := gpu.orphans:
            ended = ", ".join(map(str, orphans.ended_pids))
            message = f"{size(orphans.bytes)} of GPU {gpu.index} is held for " + (
                f"PID {ended}, which has ended" if ended else "no listed process"
            )
            advice = "Nothing that can be seen from here ties a process to it.", _FUSER
            if survivors := orphans.survivors:
                message += f"; kept open by {', '.join(f'PID {each.pid} ({each.name})' for each in survivors)}"
                advice = f"End these leftover forks: kill {' '.join(str(each.pid) for each in survivors)}", ""
            yield Finding("orphaned-memory", next(iter(orphans.ended_pids), None), (gpu.index,), f"{message}.", *advice)
