"""Why a request failed."""

from dataclasses import replace

from tuiwatch.model.job import Allocator, Oom, Place
from tuiwatch.units import MIB

# Where the driver hides our own figure, this much beyond what we have reserved is taken to be ours.
_USUAL_CONTEXT_BYTES = 768 * MIB


def examine(request_bytes: int, free_bytes: int, allocator: Allocator, place: Place | None) -> Oom:
    from tuiwatch.hook.driver import holders

    own_bytes, neighbours = holders(allocator.uuid, allocator.reserved_bytes)
    used_bytes = (allocator.total_bytes or 0) - free_bytes
    others_bytes = max(0, used_bytes - (own_bytes or allocator.reserved_bytes + _USUAL_CONTEXT_BYTES))
    why = cause(request_bytes, free_bytes, others_bytes, allocator)
    return Oom(why, replace(allocator, driver_bytes=own_bytes), free_bytes, others_bytes, neighbours, place)


def cause(request_bytes: int, free_bytes: int, others_bytes: int, allocator: Allocator) -> str:
    under_cap_bytes = (
        free_bytes if allocator.cap_bytes is None else max(0, allocator.cap_bytes - allocator.reserved_bytes)
    )
    needed_bytes = request_bytes - allocator.cache_bytes
    if needed_bytes <= min(free_bytes, under_cap_bytes):
        return "fragmentation"
    if needed_bytes <= free_bytes:
        return "cap"
    return "neighbour" if needed_bytes - free_bytes <= others_bytes else "full"
