"""How busy a job's GPUs have lately been. One sample of utilisation says little."""

from collections import deque
from collections.abc import Iterable

from tuiwatch.model.gpu import Gpu

_SAMPLES = 10


class BusyGpus:
    def __init__(self) -> None:
        self._recent: dict[int, deque[int]] = {}

    def add(self, gpus: Iterable[Gpu]) -> None:
        earlier, self._recent = self._recent, {}
        for gpu in gpus:
            if gpu.state == "ok" and gpu.utilization_percent is not None:
                self._recent[gpu.index] = earlier.get(gpu.index) or deque(maxlen=_SAMPLES)
                self._recent[gpu.index].append(gpu.utilization_percent)

    def percent(self, indices: Iterable[int]) -> int | None:
        """The mean of the busiest."""
        recent = (self._recent[index] for index in indices if index in self._recent)
        return max((round(sum(each) / len(each)) for each in recent), default=None)
