"""Sums storages by device and by use, each storage once."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from tuiwatch.hook import internals
from tuiwatch.hook.tensors import Piece, pieces


class Gradients:
    """What a model's gradients take when they exist, and one of them that shows whether they do.

    Only the thread that trains may read `.grad`: torch frees a gradient, letting other threads run,
    before it clears the pointer. Other threads go by a weak reference to its storage.
    """

    def __init__(self, torch: Any, module: "weakref.ref[Any]", name: str) -> None:
        self._torch, self._module, self._name = torch, module, name
        self._storage: Any = None
        self.by_device: Counter[str] = Counter()
        self.follow()

    def follow(self) -> None:
        """On the thread that trains, after each backward."""
        module = self._module()
        parameter = None if module is None else dict(internals.own_parameters(module)).get(self._name)
        gradient = None if parameter is None else _gradient(parameter)
        self._storage = None if gradient is None else internals.weak_storage(self._torch, gradient)

    def exist(self) -> bool:
        storage = self._storage
        return storage is not None and not storage.expired()


def _gradient(parameter: Any) -> Any:
    return parameter.grad if parameter.is_leaf else None


class Tally:
    def __init__(self, torch: Any, *, reads_gradients: bool = False) -> None:
        self._torch, self._reads_gradients = torch, reads_gradients
        self._seen: set[int] = set()
        self._state_bytes: dict[int, int] = {}
        self.parameters: Counter[str] = Counter()
        self.buffers: Counter[str] = Counter()
        self.optimizer: Counter[str] = Counter()
        self._gradients: Gradients | None = None

    def parameter(
        self, module: "weakref.ref[Any]", name: str, tensor: Any, parts: list[Piece]
    ) -> tuple[int | None, int]:
        """The bytes of its gradient, None if it has none now, and of its optimizer state."""
        self._add(self.parameters, parts)
        state_bytes = self._state_bytes.get(id(tensor), 0)
        if not self._reads_gradients or (gradient := _gradient(tensor)) is None:
            return None, state_bytes
        self._gradients = self._gradients or Gradients(self._torch, module, name)
        return self._add(self._gradients.by_device, pieces(self._torch, gradient)), state_bytes

    def buffer(self, parts: list[Piece]) -> None:
        self._add(self.buffers, parts)

    def take_gradients(self) -> Gradients | None:
        """Those of the parameters since the last call."""
        gradients, self._gradients = self._gradients, None
        return gradients

    def optimizer_state(self, optimizer: Any) -> None:
        """Call it before the models. Parameters that are in none of them, such as master copies, count too."""
        for group in list(optimizer.param_groups):
            for parameter in list(group.get("params", ())):
                self._add(self.parameters, pieces(self._torch, parameter))
        # Indexing `state` would insert entries.
        state = getattr(optimizer, "state", None)
        for parameter, own in list(state.items()) if isinstance(state, dict) else ():
            parts = [piece for tensor in self._tensors_in(own) for piece in pieces(self._torch, tensor)]
            self._add(self.optimizer, parts)
            # Adam's count of steps stays on the CPU, and is no part of what a layer costs its device.
            scalars = sum(piece.bytes for piece in parts if piece.device == "cpu" and piece.bytes <= 8)
            self._state_bytes[id(parameter)] = sum(piece.bytes for piece in parts) - scalars

    def _tensors_in(self, value: object, depth: int = 4) -> Iterator[Any]:
        if isinstance(value, self._torch.Tensor):
            yield value
        elif depth and isinstance(value, dict | list | tuple):
            for each in list(value.values() if isinstance(value, dict) else value):
                yield from self._tensors_in(each, depth - 1)

    def _add(self, totals: "Counter[str]", parts: Iterable[Piece]) -> int:
        """Returns the parts' own bytes, whatever their storages hold besides."""
        own_bytes = 0
        for piece in parts:
            own_bytes += piece.bytes
            if piece.storage not in self._seen:
                self._seen.add(piece.storage)
                totals[piece.device] += piece.storage_bytes
        return own_bytes
