"""The tensors that an autograd graph has saved for backward. Unpacking one could run the job's hooks, so none is.

A node that Python has read keeps its wrapper, and PyTorch 2.14 frees such nodes by recursion: 50,000 on one path
overflow a stack of 8 MiB. So a walk goes only so deep, and less deep while earlier ones may lie further down its path.
"""

import weakref
from contextlib import suppress
from heapq import heappop, heappush
from time import monotonic
from typing import Any

from tuiwatch.hook.models.modules import attributes, members

_RAW = "_raw_saved_"
# After backward, a graph keeps its nodes and none of its tensors.
_EMPTY_SLOTS_OF_A_USED_GRAPH = 100
_MOST_DEPTH, _MOST_UNFINISHED_DEPTH = 5_000, 20_000


class _Mark:
    """It lives as long as the node at which a walk stopped."""


_unfinished: list[tuple[weakref.ref[_Mark], int]] = []


class GraphSearch:
    """Only while no backward runs, which frees saved tensors without the GIL."""

    def __init__(self, torch: Any) -> None:
        self._base, self._custom = torch._C._TensorBase, torch._C._FunctionBase
        self._saved_tensor, self._leaf = torch._C._autograd.SavedTensor, torch._C._functions.AccumulateGrad
        self._seen: dict[int, Any] = {}
        self._getters: dict[int, tuple[Any, list[Any]]] = {}

    @property
    def is_possible(self) -> bool:
        return hasattr(self._saved_tensor, "data")

    def has_graph(self, tensor: Any) -> bool:
        """It reads no node."""
        with suppress(RuntimeError):  # a view whose base has changed
            return not self._base.is_leaf.__get__(tensor)
        return False

    def age(self, tensor: Any) -> int:
        """Lower for a graph that was made later."""
        return self._age(self._base.grad_fn.__get__(tensor))

    def saved(self, tensor: Any, deadline: float) -> tuple[list[Any], bool]:
        """Of the nodes that no earlier call has reached, and whether that is all of them.

        The newest node goes first, so its depth is that of the longest path to it.
        """
        _unfinished[:] = [(mark, depth) for mark, depth in _unfinished if mark()]
        most_depth = min(_MOST_DEPTH, (_MOST_UNFINISHED_DEPTH - sum(depth for _, depth in _unfinished)) // 2)
        if not most_depth:
            return [], False
        root, saved, empty = self._base.grad_fn.__get__(tensor), list[Any](), 0
        pending, depths = [(self._age(root), id(root), root)], {id(root): 1}
        while pending and empty < _EMPTY_SLOTS_OF_A_USED_GRAPH:
            _, key, node = heappop(pending)
            if key in self._seen:
                continue
            if depths[key] >= most_depth or monotonic() > deadline:
                self._own(type(node))["metadata"].__get__(node)["tuiwatch"] = mark = _Mark()
                _unfinished.append((weakref.ref(mark), max([depths[key], *(depths[each[1]] for each in pending)])))
                return saved, False
            self._seen[key] = node
            following, slots = self._getters.get(id(type(node))) or self._getters_for(type(node))
            for slot in slots:
                found = self._read(slot, node)
                empty = 0 if found else empty + 1
                saved += found
            if issubclass(type(node), self._custom):  # what its forward has put on `ctx`
                kept = (each for value in members(attributes(node)) for each in (value, *members(value)))
                saved += (each for each in kept if issubclass(type(each), self._base))
            with suppress(RuntimeError):
                for child, _ in following.__get__(node):
                    if child is not None and type(child) is not self._leaf:
                        if id(child) not in depths:
                            heappush(pending, (self._age(child), id(child), child))
                        depths[id(child)] = max(depths.get(id(child), 0), depths[key] + 1)
        return saved, True

    def _read(self, slot: Any, node: Any) -> list[Any]:
        with suppress(RuntimeError):  # it has been freed
            raw = slot.__get__(node)
            packed = (each.data for each in (raw if type(raw) is tuple else [raw]) if type(each) is self._saved_tensor)
            return [each for each in packed if issubclass(type(each), self._base)]
        return []

    def _getters_for(self, kind: type) -> tuple[Any, list[Any]]:
        own = self._own(kind)
        getters = own["next_functions"], [getter for name, getter in own.items() if name.startswith(_RAW)]
        return self._getters.setdefault(id(kind), getters)

    def _age(self, node: Any) -> int:
        return -int(self._own(type(node))["_sequence_nr"](node))

    def _own(self, kind: type) -> Any:
        """torch's descriptors, and none of a subclass's."""
        return vars(self._custom if issubclass(kind, self._custom) else kind)
