"""What an out-of-memory error meant for the job, and the words that its findings share."""

from typing import Literal

from tuiwatch.model.holders import SourceLine
from tuiwatch.model.job import Event, Job, Neighbour

EXPAND_SEGMENTS = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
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


def stop_the_leak(unit: str) -> str:
    """`unit` is `step` or `call`."""
    return (
        f"Stop the leak: if you add a tensor to a list or a sum in each {unit}, add its .item() or .detach().cpu() "
        f"instead; if you carry a state to the next {unit}, .detach() it."
    )


def where(place: SourceLine) -> str:
    return f"{place.file.rpartition('/')[2]}:{place.line}"


def defragment(job: Job) -> str:
    if job.expandable_segments:
        return "Free short-lived tensors before long-lived ones are made, or keep batch shapes constant."
    return EXPAND_SEGMENTS
