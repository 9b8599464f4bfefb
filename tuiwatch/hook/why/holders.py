"""Which names keep GPU tensors alive, apart from the models' and the optimizers' own."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from time import monotonic, time
from typing import Any, NamedTuple

from tuiwatch.hook import internals, threads
from tuiwatch.hook.faults import comes_from_the_job, in_words
from tuiwatch.hook.models import modules
from tuiwatch.hook.models.tensors import Tensors, Unreadable
from tuiwatch.hook.state import State
from tuiwatch.hook.why.graphs import GraphSearch
from tuiwatch.hook.why.names import NameSearch, Path
from tuiwatch.hook.why.roots import roots, variables
from tuiwatch.masking import mask_command
from tuiwatch.model.holders import Holder, Holders

_BLOCK_BYTES = 512
_OUTWEIGHS = 0.9
_MUCH_SHARE, _MUCH_BYTES = 0.1, 128 << 20
"""More than cuBLAS's workspaces explain. With so much unnamed, libraries' own variables are searched too."""
_looking = threading.Lock()

_Storage = tuple[str, int]
"""A device, and an identity."""


class Look(NamedTuple):
    devices: tuple[Holders, ...]
    """With every holder."""
    totals: Mapping[tuple[str, str], int]
    """By device and by the name before any key, which is the same from one look to the next."""
    stems: Mapping[str, str]


def look(torch: Any, state: State, budget_s: float) -> Look | None:
    """On any thread. None if another is looking. It meets any object, so a fault costs only its result."""
    if not _looking.acquire(blocking=False):
        return None
    try:
        # Inside backward, on the only GPU's thread: once the caller rests, no node runs until we return.
        is_inside = internals.graph_task_getter(torch)() != -1
        holds_up_backward = is_inside and len(state.allocator.gpus) == 1 and threads.job_is_resting()
        with threads.others_paused(budget_s), internals.unobserved(torch):
            own_wrappers: list[Any] = []
            # Freeing a wrapper lets other threads run, so ours must outlive our hold on the job's objects.
            return _Search(torch, state, budget_s, own_wrappers).run(holds_up_backward)
    except Exception as error:
        if comes_from_the_job(error):
            raise
        state.notes[f"The search for variables failed ({in_words(error)[:200]})."] = None
        return None
    finally:
        _looking.release()


def compared(looks: Sequence[Look], most: int) -> tuple[Holders, ...]:
    """The last look's largest holders, with their growth since the one before."""
    if not looks:
        return ()
    last, earlier = looks[-1], looks[-2] if len(looks) > 1 else None
    is_whole = not any(device.is_cut_short for each in looks[-2:] for device in each.devices)

    def grown(device: str, holder: Holder) -> Holder:
        key = device, last.stems[holder.name]
        if earlier is None or not (is_whole or key in earlier.totals):
            return holder
        return replace(holder, grown_bytes=last.totals[key] - earlier.totals.get(key, 0))

    def named(holder: Holder) -> Holder:
        return replace(holder, name=mask_command([holder.name])[0])

    return tuple(
        replace(
            each,
            largest=tuple(named(grown(each.device, holder)) for holder in each.largest[:most]),
            smaller_bytes=sum(holder.bytes for holder in each.largest[most:]),
        )
        for each in last.devices
    )


class _Search:
    def __init__(self, torch: Any, state: State, budget_s: float, own_wrappers: list[Any]) -> None:
        self._torch, self._state, self._own_wrappers = torch, state, own_wrappers
        self._began, self._budget_s = monotonic(), budget_s
        self._tensors, self._graphs = Tensors(torch), GraphSearch(torch)
        self._tensors.may_unpack = False
        self._sizes: dict[_Storage, int] = {}
        self._models: set[_Storage] = set()
        self._named: dict[_Storage, Path] = {}
        self._saved: dict[_Storage, Path] = {}
        self._with_graph: dict[str, list[tuple[Any, Path]]] = defaultdict(list)
        self._unwalked: dict[str, float] = {}
        self._measured: set[int] = set()
        self._is_quiet = not state.stages.in_backward() and internals.graph_task_getter(torch)() == -1
        self._reads_gradients = self._is_quiet and threads.is_jobs_only_thread()
        self._has_all_models = True
        self._allocated = {f"cuda:{index}": size for index, size in self._counters()}

    def _counters(self) -> Iterator[tuple[int, int]]:
        in_place = self._state.cuda.in_place
        for index, gpu in list(self._state.allocator.gpus.items()):
            if counters := (in_place and in_place.read(index)) or gpu.counters:
                yield index, counters.allocated_bytes

    def _by(self, share: float) -> float:
        return self._began + share * self._budget_s

    def run(self, holds_up_backward: bool) -> Look:
        found, registry = roots(), self._state.counter.registry
        names = NameSearch(
            self._torch, found, {*registry.called_at.copy(), *(id(each()) for each in registry.models())}
        )
        names.follow(found.users, self._by(0.3))
        is_whole = all(names.follow(each, self._by(0.45)) for each in found.others) and names.finish(self._by(0.55))
        for optimizer in filter(lambda each: each is not None, registry.all_optimizers()):
            names.own_optimizer(modules.optimizer_attributes(optimizer))
        for model in (each() for each in registry.models()):
            names.own_unless_left_over(model)
        names.follow([("a model", each()) for each in registry.models()], self._by(0.6))
        is_whole &= self._measure(names, self._by(0.8))
        if (self._is_quiet or holds_up_backward) and self._graphs.is_possible:
            is_whole &= self._walk_graphs(self._by(1))
        look = self._look(is_whole)
        if is_whole and any(
            each.unnamed_bytes > max(_MUCH_BYTES, _MUCH_SHARE * each.allocated_bytes) for each in look.devices
        ):
            for module, namespace in reversed(found.libraries):
                if not names.follow(((f"{module}.{name}", each) for name, each in variables(namespace)), self._by(0.9)):
                    break
            self._measure(names, self._by(1))
            return self._look(is_whole)
        return look

    def _storages(self, tensor: Any) -> list[_Storage]:
        with suppress(Unreadable):
            pieces = [each for each in self._tensors.pieces(tensor) if each.device in self._allocated]
            sizes = {
                (each.device, each.storage): -(-each.storage_bytes // _BLOCK_BYTES) * _BLOCK_BYTES for each in pieces
            }
            self._sizes |= sizes
            return [storage for storage, size in sizes.items() if size]
        return []

    def _gradient_storages(self, tensor: Any) -> list[_Storage]:
        gradient = None
        with suppress(RuntimeError):  # a view whose base has changed
            gradient = self._tensors.gradient(tensor) if self._reads_gradients else None
        self._own_wrappers.append(gradient)
        return [] if gradient is None else self._storages(gradient)

    def _measure(self, names: NameSearch, deadline: float) -> bool:
        """Names take turns, so that a list of a million scalars cannot use up the time."""
        turns: Counter[str] = Counter()
        ranked: list[tuple[int, int, Any, Path]] = []
        for tensor, path in names.tensors:
            if id(tensor) not in self._measured and id(tensor) not in names.models_own:
                turns[path.name] += 1
                ranked.append((max(turns[path.name], 2000), len(ranked), tensor, path))
        for *_, tensor, path in sorted(ranked, key=lambda each: each[:2]):
            if monotonic() > deadline:
                self._has_all_models = False
                return False
            self._measured.add(id(tensor))
            for storage in self._storages(tensor):
                self._named.setdefault(storage, path)
            if self._graphs.has_graph(tensor):
                self._with_graph[path.name].append((tensor, path))
            else:
                for storage in self._gradient_storages(tensor):
                    self._named.setdefault(storage, path.attribute("grad"))
        for key, tensor in names.models_own.items():
            if monotonic() > deadline:
                self._has_all_models = False
                break
            if key not in self._measured:
                self._measured.add(key)
                self._models.update(self._storages(tensor), self._gradient_storages(tensor))
        return True

    def _walk_graphs(self, deadline: float) -> bool:
        """A name with many graphs gets them before one with a single graph, which may be a part of one of those.

        False if a name's size can be neither counted nor estimated.
        """
        for name, own in sorted(self._with_graph.items(), key=lambda pair: -len(pair[1])):
            for done, (root, path) in enumerate(reversed(own)):
                for tensor in self._graphs.saved(root, deadline) if monotonic() < deadline else ():
                    self._own_wrappers.append(tensor)
                    for storage in self._storages(tensor) if id(tensor) not in self._measured else ():
                        self._saved.setdefault(storage, path)
                if monotonic() >= deadline:
                    self._unwalked[name] = (len(own) - done) / done if done else 0
                    break
        return all(self._unwalked.values())

    def _look(self, is_whole: bool) -> Look:
        by_name: dict[tuple[str, str], list[tuple[Path, int, bool]]] = defaultdict(list)
        for storage, path in (self._saved | self._named).items():
            if storage not in self._models:
                by_name[storage[0], path.name].append((path, self._sizes[storage], storage not in self._named))
        holders = {key: self._holder(key[1], parts) for key, parts in by_name.items()}
        devices = []
        for device, allocated_bytes in sorted(self._allocated.items()):
            own = {name: holder for (on, name), holder in holders.items() if on == device}
            found = Holders(device, round(time(), 2), allocated_bytes, self._model_bytes(device), tuple(own.values()))
            spare = found.unnamed_bytes
            for name in own.keys() & self._unwalked.keys():
                holder = own[name]
                spare -= (more := min(spare, round(holder.graph_bytes * self._unwalked[name])))
                own[name] = holders[device, name] = replace(
                    holder, bytes=holder.bytes + more, graph_bytes=holder.graph_bytes + more, is_estimate=more > 0
                )
            largest = tuple(sorted(own.values(), key=lambda holder: -holder.bytes))
            devices.append(replace(found, largest=largest, is_cut_short=not is_whole))
        totals = {key: holder.bytes for key, holder in holders.items()}
        return Look(tuple(devices), totals, {holder.name: key[1] for key, holder in holders.items()})

    def _model_bytes(self, device: str) -> int:
        counted = self._state.counter.counted_bytes(device)
        if not self._has_all_models:
            return sum(counted)
        found = sum(self._sizes[storage] for storage in self._models if storage[0] == device)
        return found + (0 if self._reads_gradients else counted.gradient_bytes)

    def _holder(self, name: str, parts: list[tuple[Path, int, bool]]) -> Holder:
        by_key: Counter[str] = Counter()
        for path, size, _ in parts:
            by_key[path.key] += size
        [(key, most)], size = by_key.most_common(1), by_key.total()
        return Holder(
            name + key * (most >= _OUTWEIGHS * size),
            size,
            max(sum(not is_saved for *_, is_saved in parts), len(self._with_graph.get(name, ()))),
            keeps_graph=name in self._with_graph,
            graph_bytes=sum(size for _, size, is_saved in parts if is_saved),
            is_exception=any(path.is_exception for path, *_ in parts),
        )
