"""Reads the allocator of each device that the job uses."""

from typing import Any

from tuiwatch.hook.internals import Cuda
from tuiwatch.model.job import Allocator


class Counters:
    def __init__(self, torch: Any) -> None:
        self._cuda = Cuda(torch)
        self._last: dict[int, Allocator] = {}
        self.note: str | None = None

    def read(self) -> tuple[Allocator, ...]:
        cuda = self._cuda
        if not cuda.ready():
            return ()
        if (backend := cuda.backend()) != "native":
            self.note = f"The {backend} allocator's counters cannot be read safely, so they are not shown."
            return ()
        return tuple(self._device(index) for index in range(cuda.device_count()) if cuda.has_context(index))

    def _device(self, index: int) -> Allocator:
        last = self._last.get(index)
        uuid, total_bytes = (last.uuid, last.total_bytes or 0) if last else self._cuda.identity(index)
        stats = self._cuda.read(index)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        fraction = self._cuda.fraction(index)
        self._last[index] = Allocator(
            f"cuda:{index}",
            uuid,
            allocated["current"],
            reserved["current"],
            max(allocated["peak"], last.peak_allocated_bytes if last else 0),
            max(reserved["peak"], last.peak_reserved_bytes if last else 0),
            round(fraction * total_bytes) if fraction is not None and fraction < 1 else None,
            total_bytes,
            stats["num_alloc_retries"],
            stats["num_ooms"],
        )
        return self._last[index]
