"""A GPU that waits for the data loader."""

from collections.abc import Iterator

from tuiwatch.analysis.findings.finding import Finding, hooked
from tuiwatch.analysis.step_time import data_share
from tuiwatch.model.frame import Frame, Process
from tuiwatch.model.timing import DATA, OTHER, STARVED_SHARE, Loader, Timing
from tuiwatch.units import duration, plural

_BUSY_PERCENT = 80
_BUSY_SHARE = 0.6
_FULL_MACHINE_PERCENT = 90
_LESS_WORK = "do less for each sample: decode or tokenise once beforehand, or move transforms to the GPU"
_STORAGE = "copy the data to a local disk or read it in larger pieces"


def data_starved(frame: Frame) -> Iterator[Finding]:
    """Waiting does no harm while the GPU still has work from before."""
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
        yield Finding("data-starved", process.pid, tuple(process.gpu_indices), f"{message}.", advice)


def _gpu_busy_percent(process: Process, timing: Timing) -> int | None:
    """Either witness can clear the job. The driver's figure also counts other processes' work."""
    timed = [stage.gpu_s for stage in timing.stages if stage.gpu_s is not None and stage.name not in (DATA, OTHER)]
    by_clock = round(min(100, 100 * sum(timed) / timing.step_s)) if timed else None
    by_driver = None if process.has_ended else process.gpu_busy_percent
    return by_clock if by_driver is None or (by_clock or 0) >= _BUSY_PERCENT else by_driver


def loader_advice(loader: Loader | None, cpu_limit: float | None = None, machine_percent: float | None = None) -> str:
    if loader is None:
        return "Load the next batches in other processes or threads while the model runs, as a DataLoader's workers do."
    cores = max(1, int(min(loader.cores or 1, cpu_limit or loader.cores or 1)))
    may_use, workers, busy = f"the job may use {plural(cores, 'core')}", loader.workers, loader.busy_cores
    if not workers:
        seen = "The DataLoader has no workers, so the job loads each batch itself"
        if busy is not None and busy < _BUSY_SHARE:
            return f"Set num_workers: try 4. {seen}, and is mostly blocked meanwhile, as on a disk or network."
        cure = f"Set num_workers: try {min(8, cores - 1)}" if cores > 1 else "Get more cores for workers"
        return f"{cure}. {seen}; {may_use}."
    these = f"The loader's {plural(workers, 'worker')}"
    if busy is None:
        return f"Raise num_workers, or {_LESS_WORK}. The loader has {plural(workers, 'worker')}, and {may_use}."
    taken = f"{busy:.1f} of {plural(cores, 'core')}"
    if busy >= _BUSY_SHARE * min(workers, cores):
        if workers < cores - 1:
            return f"Raise num_workers: try {min(2 * workers, cores - 1)}. {these} stay busy, on {taken}."
        return f"Get more cores, or {_LESS_WORK}. {these} stay busy on {taken}, so more would not help."
    if (machine_percent or 0) >= _FULL_MACHINE_PERCENT:
        return f"Free some cores, or {_LESS_WORK}. {these} get only {taken}, as the machine's cores are all busy."
    cure = f"Raise num_workers: try {2 * workers}. Or {_STORAGE}"
    return f"{cure}. {these} use little CPU: they are blocked, as on a disk or network."
