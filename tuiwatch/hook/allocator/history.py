"""PyTorch's recorder of allocations. A process has only one, and the job's own use of it always wins."""

import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from itertools import chain, compress
from operator import is_
from time import monotonic, sleep
from typing import Any

from tuiwatch.hook.allocator.cuda import Cuda
from tuiwatch.hook.threads import call

MOST_EVENTS = 60_000
"""For each device. Older ones are dropped."""

_RECORDERS = ("_cuda_record_memory_history", "_cuda_record_memory_history_legacy")
_RETRY_S = 0.003


class Unavailable(Exception):
    """Its message says why."""


class History:
    def __init__(self, torch: Any, cuda: Cuda) -> None:
        self._torch, self._cuda = torch, cuda
        self.level: str | None = None
        """While it is ours: `state` keeps the stacks of live tensors, and `all` every event too."""
        self._lock = threading.RLock()
        self._originals: dict[str, Any] = {}
        self._caller: int | None = None

    @property
    def is_the_jobs(self) -> bool:
        return self.level is None and bool(self._torch._C._cuda_isHistoryEnabled())

    def record(self, level: str | None, patience_s: float) -> None:
        """It does nothing once the job records for itself. Raises Unavailable."""
        if self._cuda.in_place is None:
            reason = "its allocator keeps none" if self._cuda.backend() != "native" else "this PyTorch is unknown"
            raise Unavailable(f"allocations cannot be recorded, since {reason}")
        self._when_free(partial(self._record, level), patience_s)

    def snapshot(self, patience_s: float) -> dict[str, Any]:
        try:
            return self._snapshot(patience_s, None)
        except TypeError:  # an older one takes no pool
            return self._snapshot(patience_s)

    def _snapshot(self, patience_s: float, *arguments: object) -> dict[str, Any]:
        """It asks for `torch._inductor`, which would import that. So a None has that name during the call."""
        names = vars(self._torch)

        def attempt() -> list[Any]:
            hidden: list[bool] = []
            hide = map(hidden.append, map(is_, call(names.setdefault, "_inductor", None), [None]))
            take = call(self._torch._C._cuda_memorySnapshot, *arguments)
            try:  # in one chain of C calls, so that no other thread sees it
                return self._if_free(list, chain(hide, take, map(names.pop, compress(["_inductor"], hidden))))
            finally:
                if names.get("_inductor", True) is None:
                    del names["_inductor"]

        taken: dict[str, Any] = self._when_free(attempt, patience_s)[1]
        return taken

    def _if_free(self, function: Callable[..., Any], *arguments: object) -> list[Any]:
        assert self._cuda.in_place
        return self._cuda.in_place.if_all_free(function, *arguments)

    def _when_free(self, attempt: Callable[[], list[Any]], patience_s: float) -> Any:
        deadline = monotonic() + patience_s
        while not (result := attempt()):
            if monotonic() > deadline:
                raise Unavailable("the allocator was busy, and the hook never waits for it")
            sleep(_RETRY_S)
        return result[0]

    def _record(self, level: str | None) -> list[Any]:
        with self._lock:
            self._follow_calls()
            try:
                if level == self.level or self.is_the_jobs:
                    return [None]
                self._caller = threading.get_ident()
                self._torch.cuda.memory._record_memory_history(level, **self._options(level))
                self.level = level
                return [None]
            except BlockingIOError:
                return []
            finally:
                self._caller = None
                if self.level is None:
                    self._stop_following()

    def _options(self, level: str | None) -> dict[str, Any]:
        if level is None:
            return {}
        known = inspect.signature(self._torch.cuda.memory._record_memory_history_impl).parameters
        # A callback that is not global can be removed only by the thread that added it.
        newer = {"global_record_annotations": level == "all", "skip_actions": ["free_completed"]}
        options = {"context": "alloc" if level == "all" else "state", "stacks": "python", "max_entries": MOST_EVENTS}
        return options | {name: value for name, value in newer.items() if name in known}

    def _follow_calls(self) -> None:
        def following(original: Any) -> Any:
            @wraps(original)
            def record(*arguments: object, **options: object) -> Any:
                if self._caller == threading.get_ident():
                    if not self._if_free(original, *arguments):
                        raise BlockingIOError
                    return None
                with self._lock:
                    self._stop_following()
                    if self.level:
                        self.level = None
                        self._torch.cuda.memory._record_memory_history(None)  # or our events would be among the job's
                    return original(*arguments, **options)

            return record

        for name in () if self._originals else _RECORDERS:
            with suppress(AttributeError):
                self._originals[name] = getattr(self._torch._C, name)
                setattr(self._torch._C, name, following(self._originals[name]))

    def _stop_following(self) -> None:
        while self._originals:
            setattr(self._torch._C, *self._originals.popitem())
