"""Sums storages by device and by use, each storage once."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tuiwatch.hook import internals
from tuiwatch.hook.tensors import Piece, Unreadable, pieces


class Backward:
    """While it runs, the autograd engine sets gradients without the interpreter's lock, and none may be read."""

    running = False


class Gradients(NamedTuple):
    """What a model's gradients take when they exist, and one parameter that shows whether they do."""

    by_device: "Counter[str]"
    module: "weakref.ref[Any]"
    name: str

    def exist(self, backward: Backward) -> bool:
        module = self.module()
        parameter = None if module is None else dict(internals.own_parameters(module)).get(self.name)
        return parameter is not None and gradient_of(parameter, backward) is not None


def gradient_of(parameter: Any, backward: Backward) -> Any:
    if not parameter.is_leaf:
        return None
    # No other thread can run between the test and the read.
    gradient = False if backward.running else parameter.grad
    if gradient is False:
        raise Unreadable("backward is running")
    return gradient


class Tally:
    def __init__(self, torch: Any, backward: Backward) -> None:
        self._torch, self._backward = torch, backward
        self._seen: set[int] = set()
        self.parameters: Counter[str] = Counter()
        self.buffers: Counter[str] = Counter()
        self.optimizer: Counter[str] = Counter()
        self._gradients: Gradients | None = None

    def parameter(self, module: "weakref.ref[Any]", name: str, tensor: Any, parts: list[Piece]) -> None:
        self._add(self.parameters, parts)
        if (gradient := gradient_of(tensor, self._backward)) is not None:
            self._gradients = self._gradients or Gradients(Counter(), module, name)
            self._add(self._gradients.by_device, pieces(self._torch, gradient))

    def buffer(self, parts: list[Piece]) -> None:
        self._add(self.buffers, parts)

    def take_gradients(self) -> Gradients | None:
        """Those of the parameters since the last call."""
        gradients, self._gradients = self._gradients, None
        return gradients

    def optimizer_state(self, optimizer: Any) -> None:
        """Its parameters that are in no watched model, such as master copies, count as parameters."""
        for group in list(optimizer.param_groups):
            for parameter in list(group.get("params", ())):
                self._add(self.parameters, pieces(self._torch, parameter))
        # Indexing `state` would insert entries.
        for tensor in self._tensors_in(getattr(optimizer, "state", None)):
            self._add(self.optimizer, pieces(self._torch, tensor))

    def _tensors_in(self, value: object, depth: int = 4) -> Iterator[Any]:
        if isinstance(value, self._torch.Tensor):
            yield value
        elif depth and isinstance(value, dict | list | tuple):
            for each in list(value.values() if isinstance(value, dict) else value):
                yield from self._tensors_in(each, depth - 1)

    def _add(self, totals: "Counter[str]", parts: Iterable[Piece]) -> None:
        for piece in parts:
            if piece.storage not in self._seen:
                self._seen.add(piece.storage)
                totals[piece.device] += piece.storage_bytes
