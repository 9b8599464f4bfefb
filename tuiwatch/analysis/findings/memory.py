"""These findings are about a job that has run out of GPU memory or RAM, is close to that, or has offloaded layers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tuiwatch.analysis.findings.finding import Finding, gpus_of, hooked
from tuiwatch.analysis.jobs import JobKey, job_key
from tuiwatch.analysis.layers import OFF_GPU, cached_by_identity, folded_names
from tuiwatch.analysis.oom.shortage import EXPAND_SEGMENTS, defragment, latest_ooms, oom_events, outcome, where
from tuiwatch.model.frame import Frame, Process
from tuiwatch.model.gpu import Gpu
from tuiwatch.model.job import Allocator, Job
from tuiwatch.model.layers import Model
from tuiwatch.units import GIB, MIB, duration, named_gpus, plural, ram_size, size

_NEAR_CAP = 0.9
_MUCH_SPLIT, _LEAST_SPLIT_BYTES = 0.1, 128 * MIB
_HEADROOM, _LEAST_HEADROOM_BYTES = 0.1, GIB
_MOST_NAMED = 3

_WORKERS_GROW = (
    "Each worker copies the Python lists and dicts of a dataset as it reads them: keep them in NumPy or Arrow arrays, "
    "cache nothing in __getitem__, or use fewer workers."
)
_JOB_GROWS = "Look for a list or a cache that gains something at each step, such as outputs moved to the CPU."
_MORE_RAM = "Give the job more RAM (--mem in Slurm, --memory in Docker), or use fewer DataLoader workers."
_OR_MOVE = "If others have filled the GPU, move to a free one."
_SHRINK = "Load the model in 8 or 4 bits, or on more GPUs."


def oom_killed(frame: Frame) -> Iterator[Finding]:
    """Find each job that the kernel may have killed for lack of RAM, or whose worker it killed."""
    for process, job in hooked(frame):
        if (ending := job.ending) and (ending.oom_killed or (ending.killed and ending.oom_evidence)):
            who = "A worker" if not ending.killed else "It" if process.rank is None else f"Rank {process.rank}"
            how = "was probably" if ending.oom_evidence == "cgroup" else "may have been"
            message, more = f"{who} {how} killed for lack of RAM.", "dmesg names the process that the kernel killed."
            yield Finding("oom-killed", process.pid, (), message, _MORE_RAM, more, "serious")


def oom(frame: Frame) -> Iterator[Finding]:
    """Find each device's latest failed request."""
    for process, job in hooked(frame):
        from tuiwatch.analysis.oom.diagnosis import diagnose  # Only a hooked job needs this slow import.

        for name, event in reversed(latest_ooms(job).items()):
            device = job.device(name)
            count = max(device.ooms if device else 0, sum(each.device == name for each in oom_events(job)))
            message = f"Out of memory on {name or 'a GPU'}"
            times, result = "once" if count == 1 else f"{count} times", outcome(job, event)
            message += f" ({result}, {times})" if result else f" ({times}, just before the job ended)"
            message += f": asked for {size(event.bytes)}" if event.bytes else ": a request failed"
            message += f" in {event.stage}" if event.stage else ""
            message += "" if event.step is None else f" at step {event.step}"
            message += f", {where(event.oom.place)}" if event.oom and event.oom.place else ""
            message += f"; {found.explanation}" if (found := diagnose(job, event)) else ""
            advice = (found.cure, found.more_advice) if found else ("Use a smaller batch.", _OR_MOVE)
            yield Finding("oom", process.pid, gpus_of(job, name), f"{message}.", *advice, "serious")


def without_a_hook(frame: Frame) -> Iterator[Finding]:
    """Find the OOMs and fragmentation that the counters alone can show."""
    for process in frame.processes:
        for device in process.outside.devices if process.outside else ():
            if not (device.ooms or device.retries):
                continue
            gpus = () if device.gpu_index is None else (device.gpu_index,)
            if device.ooms:
                message = f"{plural(device.ooms, 'request')} for memory failed on {device.device}, and the job went on."
                cure = "If its log shows an OOM, start it with tuiwatch run to learn the cause."
                more = "Requests that fail while cuDNN tries out algorithms count here too, and are harmless."
                yield Finding("oom", process.pid, gpus, message, cure, more)
            if harm := _stuck_cache(device):
                message, more = f"{device.device} is fragmented: {harm}.", "If that is set, keep batch shapes constant."
                yield Finding("fragmentation", process.pid, gpus, message, EXPAND_SEGMENTS, more)


def _stuck_cache(device: Allocator) -> str | None:
    """Describe the cache that is stuck, if it has caused retries beyond those of the requests that failed."""
    split = min(device.split_bytes, device.cache_bytes)
    if device.retries > device.ooms and split >= max(_LEAST_SPLIT_BYTES, _MUCH_SPLIT * device.reserved_bytes):
        return f"{size(split)} of cache is stuck between live tensors, after {plural(device.retries, 'retry')}"
    return None


def near_cap(frame: Frame) -> Iterator[Finding]:
    """Find devices whose tensors came near their cap. Cache does not count: PyTorch frees it before it fails."""
    for process, job in hooked(frame):
        for device in job.devices:
            cap, peak = device.cap_bytes or 0, device.needed_bytes
            if cap > 0 and peak >= _NEAR_CAP * cap:
                message = f"{device.device} peaked at {size(peak)}, {peak / cap:.0%} of its {size(cap)} cap."
                advice = "Raise the cap, or use a smaller batch in the stage that peaks."
                yield Finding("near-cap", process.pid, gpus_of(job, device.device), message, advice)


def fragmentation(frame: Frame) -> Iterator[Finding]:
    """Find devices where cache in pieces has made a request fail, or made the allocator retry."""
    for process, job in hooked(frame):
        from tuiwatch.analysis.oom.diagnosis import diagnose  # Only a hooked job needs this slow import.

        latest = latest_ooms(job)
        for device in job.devices:
            event = latest.get(device.device)
            found = diagnose(job, event) if event else None
            if device.growth or job.eval_with_grad or (found and found.cause != "fragmentation"):
                continue  # Any card that fills up has some cache in pieces at the end.
            if found and event and event.oom:
                cache, asked = size(event.oom.allocator.cache_bytes), size(event.bytes) if event.bytes else "memory"
                harm: str | None = f"{asked} could not be allocated, as {cache} of cache was in small pieces"
            elif not (harm := _stuck_cache(device)):
                continue
            message = f"{device.device} is fragmented: {harm}."
            yield Finding("fragmentation", process.pid, gpus_of(job, device.device), message, defragment(job))


def host_memory(frame: Frame) -> Iterator[Finding]:
    """Find jobs whose RAM will reach its limit. Ranks grow alike, so only a job's fastest is named."""
    fastest: dict[JobKey, tuple[int, Finding]] = {}
    for process, job in hooked(frame):
        memory = process.host_memory
        if job.ending or not memory or not (growth := memory.growth) or not (limit := memory.limit):
            continue
        in_workers = growth.workers_bytes_per_s > growth.job_bytes_per_s
        owner = "its cgroup's" if limit.kind == "cgroup" else "the machine's"
        message = (
            f"RAM will reach {owner} {ram_size(limit.bytes)} in about {duration(max(1, growth.seconds_left))}: "
            f"it has grown by {ram_size(60 * growth.bytes_per_s)} a minute for {duration(growth.seen_s)}, "
            f"mostly in {'its ' + plural(memory.workers, 'worker') if in_workers else 'the job itself'}."
        )
        # The length of an epoch is unknown, since only the job's own code could tell it.
        message += " That holds unless an epoch ends first and its workers restart." * in_workers
        finding = Finding("host-memory", process.pid, (), message, _WORKERS_GROW if in_workers else _JOB_GROWS)
        key = job_key(frame.host.name, process)
        if key not in fastest or growth.bytes_per_s > fastest[key][0]:
            fastest[key] = growth.bytes_per_s, finding
    return (finding for _, finding in fastest.values())


class _Offload(NamedTuple):
    words: str
    sizes: list[int]
    """These are the layers' sizes, the largest first."""


def offloaded(frame: Frame) -> Iterator[Finding]:
    """Find jobs with layers on the CPU or on disk, which are copied to a GPU for every call, or run on the CPU."""
    for process, job in hooked(frame):
        if not job.ending and (offload := _offload(job.models)):
            verdict, advice = _verdict(offload.sizes, _own_room(frame, process, job), _unused_room(frame))
            yield Finding("offloaded", process.pid, tuple(process.gpu_indices), f"{offload.words}; {verdict}.", advice)


@cached_by_identity(64)
def _offload(models: Sequence[Model]) -> _Offload | None:
    names: list[str] = []
    sizes: list[int] = []
    homes: set[str] = set()
    for model in models:
        if set(model.devices) <= {"cpu"}:
            continue
        away = [each for each in model.layers if each.offloaded and any(each.devices.get(at, 0) > 0 for at in OFF_GPU)]
        owner = f"{model.name}'s " if len(models) > 1 else ""
        names += [owner + name for name in folded_names(layer.name for layer in away)]
        sizes += [sum(layer.devices.get(home, 0) for home in OFF_GPU) for layer in away]
        homes.update(home for layer in away for home in OFF_GPU if layer.devices.get(home))
    if not sizes:
        return None
    named = ", ".join(names[:_MOST_NAMED]) + (f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else "")
    source = " and ".join(words for home, words in (("cpu", "the CPU"), ("disk", "disk")) if home in homes)
    words = f"{named} ({size(sum(sizes))}) {'runs' if len(sizes) == 1 else 'run'} from {source}"
    return _Offload(words, sorted(sizes, reverse=True))


def _room_bytes(gpu: Gpu | None, limit_bytes: int | None = None) -> int | None:
    if gpu is None or gpu.state != "ok" or gpu.instances or (free := gpu.memory_free_bytes) is None:
        return None
    headroom = max(_LEAST_HEADROOM_BYTES, int(_HEADROOM * (gpu.memory_total_bytes or 0)))
    return max(0, (free if limit_bytes is None else min(free, limit_bytes)) - headroom)


def _own_room(frame: Frame, process: Process, job: Job) -> dict[int, int]:
    limits = {each.gpu_index: each.cap_bytes - each.reserved_bytes for each in job.devices if each.cap_bytes}
    rooms = {index: _room_bytes(frame.gpu(index), limits.get(index)) for index in process.gpu_indices}
    return {index: room for index, room in rooms.items() if room is not None}


def _unused_room(frame: Frame) -> dict[int, int]:
    living = (process for process in frame.processes if not process.has_ended)
    used = {index for process in living for index in process.gpu_indices}.union(frame.gpus_of_hidden)
    return {gpu.index: room for gpu in frame.gpus if gpu.index not in used and (room := _room_bytes(gpu))}


def _place(sizes: Sequence[int], *choices: Mapping[int, int]) -> list[int]:
    """Return the GPU of each layer that finds room, whole. Earlier choices are filled first."""
    left = {index: rooms[index] for rooms in choices for index in sorted(rooms, key=rooms.__getitem__, reverse=True)}
    places = []
    for size_bytes in sizes:
        if (index := next((index for index, room in left.items() if room >= size_bytes), None)) is not None:
            left[index] -= size_bytes
            places.append(index)
    return places


def _verdict(sizes: Sequence[int], own: Mapping[int, int], unused: Mapping[int, int]) -> tuple[str, str]:
    places = _place(sizes, own, unused)
    if not places:
        if not own:
            return "the GPUs' free memory is unknown", "If they have room, raise max_memory and load the model again."
        return "no GPU has room for " + ("it" if len(sizes) == 1 else "any of them"), _SHRINK
    added = [index for index in places if index in unused]
    if len(places) < len(sizes):
        return f"there is room for only {len(places)} of these {len(sizes)} layers, on {named_gpus(places)}", _SHRINK
    if added:
        advice = f"Add {named_gpus(added)} to CUDA_VISIBLE_DEVICES and max_memory, and load the model again."
        return f"there is room with the unused {named_gpus(added)}", advice
    advice = "Raise max_memory there, or give a device_map, and load the model again."
    return f"there is room on {named_gpus(places)}", advice
