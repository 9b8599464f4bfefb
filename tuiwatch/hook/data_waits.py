"""The time that one thread spends asking for batches: of a DataLoader, or within `stage("data")`."""

from collections.abc import Callable
from time import monotonic, thread_time
from typing import NamedTuple

from tuiwatch.hook import internals

_MOST_LOADERS = 32


class LoaderFacts(NamedTuple):
    worker_pids: tuple[int, ...]
    batch_size: int | None


class DataWaits:
    """Its totals only grow."""

    def __init__(self) -> None:
        self.depth = 0
        """A dataset may draw from another loader, and a `data` stage may hold one."""
        self.seconds = self.cpu_s = 0.0
        self.within: dict[str, float] = {}
        """The part that fell in each open stage, such as between two forward calls."""
        self.samples = self.epochs = 0
        self.loader: LoaderFacts | None = None
        """The last to give a batch."""
        self._loaders: dict[int, LoaderFacts] = {}
        """By the id of the iterator."""
        self.on_change: Callable[[], object] | None = None
        self._began = self._began_cpu_s = 0.0
        self._asking = 0

    def asks(self, iterator: object) -> LoaderFacts:
        """A DataLoader's iterator is asked for a batch."""
        loader, is_first = self._loaders.get(id(iterator)), internals.is_first_batch(iterator)
        if is_first or loader is None:
            if len(self._loaders) >= _MOST_LOADERS:
                self._loaders.clear()
            loader = self._loaders[id(iterator)] = LoaderFacts(*internals.workers_and_batch_size(iterator))
            self.epochs += is_first and not self._asking
        self._asking += 1
        self.begin(loads_here=not loader.worker_pids)
        return loader

    def is_given(self, loader: LoaderFacts | None, stage: str | None) -> None:
        """None at the end of an epoch, where the time goes to stopping the workers."""
        self._asking -= 1
        if not self._asking:
            self.loader, self.epochs = loader or self.loader, self.epochs + (loader is None)
            self.samples += (loader and loader.batch_size) or 0
        self.end(stage)

    def begin(self, *, loads_here: bool = False) -> None:
        if not self.depth:
            if self.on_change:
                self.on_change()
            self._began = monotonic()
        if loads_here and not self._began_cpu_s:
            self._began_cpu_s = thread_time()
        self.depth += 1

    def end(self, stage: str | None) -> None:
        if self.depth == 1:
            seconds = monotonic() - self._began
            self.seconds += seconds
            if stage:
                self.within[stage] = self.within.get(stage, 0.0) + seconds
            if self._began_cpu_s:
                self.cpu_s, self._began_cpu_s = self.cpu_s + thread_time() - self._began_cpu_s, 0.0
            if self.on_change:
                self.on_change()
        self.depth = max(0, self.depth - 1)
