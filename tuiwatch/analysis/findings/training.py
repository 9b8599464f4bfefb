"""These findings are about a training loop: a leak, needless gradients or a wait for data."""

from collections.abc import Iterator

from tuiwatch.analysis.findings.finding import Finding, gpus_of, hooked
from tuiwatch.analysis.oom.shortage import latest_ooms, stop_the_leak, where
from tuiwatch.analysis.step_time import data_share
from tuiwatch.model.frame import Frame, Process
from tuiwatch.model.job import DATA, OTHER, STARVED_SHARE, Allocator, Loader, Timing
from tuiwatch.units import duration, plural, size

_BUSY_PERCENT = 80
_BUSY_SHARE = 0.6
_FULL_MACHINE_PERCENT = 90
_LESS_WORK = "do less for each sample: decode or tokenise once beforehand, or move transforms to the GPU"
_PREFETCH = "Load the next batches in other processes or threads while the model runs, as a DataLoader's workers do."
_STORAGE = "copy the data to a local disk or read it in larger pieces"


def leak(frame: Frame) -> Iterator[Finding]:
    """Find memory that every step adds and none gives back."""
    for process, job in hooked(frame):
        for device in job.devices:
            if (growth := device.growth) is None or growth.bytes_each <= 0:
                continue
            unit = growth.unit
            message = f"{device.device} leaks {size(growth.bytes_each)} a {unit}, over the last {growth.over} {unit}s"
            if not job.ending and (limit := _limit_bytes(frame, device)) is not None:
                # It is the top of a step that meets the limit.
                high = max(device.allocated_bytes, device.recent_peak_bytes or 0)
                left = max(0, limit - high) // growth.bytes_each
                message += f": about {left:,} {unit}s until the limit of {size(limit)}"
            from tuiwatch.analysis.oom.diagnosis import diagnose  # Only a hooked job needs this slow import.

            cure, more = stop_the_leak(unit), "Ignore this if you are filling a buffer on purpose."
            event = latest_ooms(job).get(device.device)
            if event and (found := diagnose(job, event)) and found.reason == "growth":
                cure, more = found.cure, found.note
            elif not job.ending:
                cure, more = f"To find the variable, press w, or run: tuiwatch why {process.pid}.", f"{cure} {more}"
            yield Finding("leak", process.pid, gpus_of(job, device.device), f"{message}.", cure, more)


def _limit_bytes(frame: Frame, device: Allocator) -> int | None:
    if device.cap_bytes is not None:
        return device.cap_bytes
    gpu = frame.gpu(device.gpu_index)
    return None if gpu is None or gpu.memory_free_bytes is None else device.reserved_bytes + gpu.memory_free_bytes


def eval_with_grad(frame: Frame) -> Iterator[Finding]:
    """Find a model in eval mode that builds a graph which nothing uses."""
    for process, job in hooked(frame):
        if seen := job.eval_with_grad:
            message = f"{seen.model} runs in eval mode with gradients on"
            message += f", at {where(seen.place)}" if seen.place else ""
            message += f"; one call kept {size(seen.kept_bytes)}" if seen.kept_bytes else ""
            advice = "Evaluate under torch.no_grad() or torch.inference_mode()."
            yield Finding("eval-with-grad", process.pid, gpus_of(job, seen.device), f"{message}.", advice)


def data_starved(frame: Frame) -> Iterator[Finding]:
    """Find jobs whose GPU waits for the data loader. The wait does no harm while the GPU still has earlier work."""
    for process, job in hooked(frame):
        timing = job.timing
        if not (timing and timing.starved_steps) or job.stall or (share := data_share(timing) or 0) <= STARVED_SHARE:
            continue
        busy_percent = _gpu_busy_percent(process, timing)
        if job.devices and (busy_percent is None or busy_percent >= _BUSY_PERCENT):
            continue
        message = f"{share:.0%} of each step goes to waiting for data "
        message += f"({duration(timing.data_wait_s)} of {duration(timing.step_s)})"
        message += f", and the GPU is busy {busy_percent}% of the time" if job.devices else ""
        advice = loader_advice(timing.loader, process.cpu_limit, frame.host.cpu_percent)
        yield Finding("data-starved", process.pid, tuple(process.gpu_indices), f"{message}.", *advice)


def _gpu_busy_percent(process: Process, timing: Timing) -> int | None:
    """Return the GPU's load by the driver, or by the job's own timing if that is all there is or shows it busy."""
    timed = [stage.gpu_s for stage in timing.stages if stage.gpu_s is not None and stage.name not in (DATA, OTHER)]
    by_clock = round(min(100, 100 * sum(timed) / timing.step_s)) if timed else None
    by_driver = None if process.has_ended else process.gpu_busy_percent
    return by_clock if by_driver is None or (by_clock or 0) >= _BUSY_PERCENT else by_driver


def loader_advice(
    loader: Loader | None, cpu_limit: float | None = None, machine_percent: float | None = None
) -> tuple[str, str]:
    """Return the cure for a slow loader, and the rest of the advice."""
    if loader is None:
        return _PREFETCH, ""
    cores = max(1, int(min(loader.cores or 1, cpu_limit or loader.cores or 1)))
    may_use, workers, busy = f"the job may use {plural(cores, 'core')}", loader.workers, loader.busy_cores
    if not workers:
        seen = "The DataLoader has no workers, so the job loads each batch itself"
        if busy is not None and busy < _BUSY_SHARE:
            return "Set num_workers: try 4.", f"{seen}, and is mostly blocked meanwhile, as on a disk or network."
        cure = f"Set num_workers: try {min(8, cores - 1)}." if cores > 1 else "Get more cores for workers."
        return cure, f"{seen}; {may_use}."
    these = f"The loader's {plural(workers, 'worker')}"
    if busy is None:
        return f"Raise num_workers, or {_LESS_WORK}.", f"The loader has {plural(workers, 'worker')}, and {may_use}."
    taken = f"{busy:.1f} of {plural(cores, 'core')}"
    if busy >= _BUSY_SHARE * min(workers, cores):
        if workers < cores - 1:
            return f"Raise num_workers: try {min(2 * workers, cores - 1)}.", f"{these} stay busy, on {taken}."
        return f"Get more cores, or {_LESS_WORK}.", f"{these} stay busy on {taken}, so more would not help."
    if (machine_percent or 0) >= _FULL_MACHINE_PERCENT:
        return f"Free some cores, or {_LESS_WORK}.", f"{these} get only {taken}, as the machine's cores are all busy."
    more = f"Or {_STORAGE}. {these} use little CPU: they are blocked, as on a disk or network."
    return f"Raise num_workers: try {2 * workers}.", more
