"""What an out-of-memory error meant for the job, and what to do about it."""

from typing import Literal

from tuiwatch.analysis.advice import blames_eval, defragment, use_less
from tuiwatch.model.job import Event, Job, Neighbour, Oom
from tuiwatch.units import size

_WENT_ON_S = 5


def oom_events(job: Job) -> list[Event]:
    return [event for event in job.events if event.kind == "oom"]


def latest_ooms(job: Job) -> dict[str | None, Event]:
    return {event.device: event for event in job.events if event.kind == "oom"}


def outcome(job: Job, event: Event) -> Literal["caught", "fatal"] | None:
    """None if the job ended just afterwards without naming it, as one that logs its error and exits does."""
    ending = job.ending
    if ending is None:
        return "caught"
    if any(later.time > event.time for later in oom_events(job)):
        return "caught"
    if "outofmemory" in (ending.error or "").lower().replace(" ", "").replace("_", ""):
        return "fatal"
    return "caught" if (job.step or 0) > (event.step or 0) or job.time - event.time > _WENT_ON_S else None


def neighbour_name(neighbour: Neighbour) -> str:
    return f"PID {neighbour.pid}" + (f" ({neighbour.name})" if neighbour.name else "")


def explanation(oom: Oom, request_bytes: int | None) -> str:
    device = oom.allocator
    if oom.cause == "fragmentation":
        pieces = f"{size(device.cache_bytes)} of cache in pieces too small"
        return f"a leak had filled the card, but for {pieces}" if device.growth else f"fragmentation left {pieces}"
    if oom.cause == "cap":
        return f"its own {size(device.cap_bytes)} cap stopped it, with {size(oom.free_bytes)} free"
    if oom.cause == "neighbour":
        return f"neighbours held {size(oom.others_bytes)} of the card"
    if oom.cause == "full" and (request_bytes or 0) > device.allocated_bytes:
        return f"that is more than the card had left, {size(oom.free_bytes)} of {size(device.total_bytes)}"
    if oom.cause == "full":
        return f"the card was full, with {size(device.allocated_bytes)} of {size(device.total_bytes)} in tensors"
    return oom.cause


def oom_advice(job: Job, event: Event) -> str:
    oom = event.oom
    if oom is None:
        return "Use a smaller batch."
    device, request = oom.allocator, event.bytes or 0
    if device.growth or blames_eval(job, event.stage):  # whatever else is done, memory would fill again
        return use_less(job, device, event.stage, request)
    if oom.cause == "fragmentation":
        return defragment(job)
    if oom.cause == "cap":
        how = "the budget's reserve or fraction" if device.budget else "set_per_process_memory_fraction"
        return f"Raise the cap above {size(device.allocated_bytes + request)} ({how})."
    if oom.cause == "neighbour":
        largest = max(oom.neighbours, key=lambda neighbour: neighbour.used_bytes or 0, default=None)
        return f"Move to a free GPU, or wait for {neighbour_name(largest) if largest else 'the others'} to end."
    if device.total_bytes and request > device.total_bytes:
        return "Check that tensor's shape, or work in chunks: it alone is larger than the card."
    return use_less(job, device, event.stage, request)
