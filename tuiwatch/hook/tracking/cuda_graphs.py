"""CUDA graphs. A replay calls no module and moves no counter, and a graph's pool is cache that nothing else can use."""

import weakref
from typing import Any, NamedTuple

from tuiwatch.hook.allocator.peaks import AllocatorPeaks


class _Capture(NamedTuple):
    graph: "weakref.ref[Any]"
    steps: int
    cache_bytes: dict[int, int]


class Graphs:
    def __init__(self, allocator: AllocatorPeaks) -> None:
        self._allocator = allocator
        self._begun: dict[int, _Capture] = {}
        self._captured: dict[int, _Capture] = {}
        self.replays = self.replayed_steps = 0

    @property
    def is_capturing(self) -> bool:
        return any(each.graph() is not None for each in self._begun.copy().values())

    def capture_begins(self, graph: Any, step: int) -> None:
        with self._allocator.lock:  # so that no other thread is about to ask an event
            self._begun[id(graph)] = _Capture(weakref.ref(graph), step, self._cache_bytes())

    def capture_ends(self, graph: Any, step: int) -> None:
        key, captured = id(graph), self._captured
        if before := self._begun.pop(key, None):
            grown = {index: size - before.cache_bytes.get(index, 0) for index, size in self._cache_bytes().items()}
            captured[key] = _Capture(weakref.ref(graph, lambda _: captured.pop(key, None)), step - before.steps, grown)

    def replayed(self, graph: Any) -> int:
        """Returns the steps that the graph holds."""
        steps = capture.steps if (capture := self._captured.get(id(graph))) else 0
        self.replays, self.replayed_steps = self.replays + 1, self.replayed_steps + steps
        return steps

    def pool_bytes(self, index: int) -> int:
        """The cache that captures have added. A later one may have filled some of an earlier one's."""
        return max(0, sum(each.cache_bytes.get(index, 0) for each in self._captured.copy().values()))

    def _cache_bytes(self) -> dict[int, int]:
        with self._allocator.lock:
            self._allocator.look()
            known = ((index, gpu.counters) for index, gpu in self._allocator.gpus.items())
            return {index: each.reserved_bytes - each.allocated_bytes for index, each in known if each}
