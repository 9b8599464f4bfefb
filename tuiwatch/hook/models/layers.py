"""This module builds a model's layer map, and sums its storages by device and by use, each storage once."""

import math
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from tuiwatch.hook import internals
from tuiwatch.hook.models import modules
from tuiwatch.hook.models.modules import OutlineEntry, joined, layers_of, outline
from tuiwatch.hook.models.tensors import Piece, Tensors, accelerate_offload, moved_scales
from tuiwatch.model.layers import Layer, MeasuredHigh, Model, Tensor
from tuiwatch.units import MIB


class Gradients:
    """This holds the size of a model's gradients, and follows one of them to tell whether they exist."""

    def __init__(self) -> None:
        self.own_bytes: dict[str, int] = {}
        """This gives the size that was last seen, by the parameter's full name."""
        self.by_device: Counter[str] = Counter()
        self.followed: tuple[weakref.ref[Any], str] | None = None
        """These are the module and the name of the parameter whose gradient is followed."""
        self.reader: object = None
        self.optimizer: int | None = None
        """`reader` is the thread that calls the model. This is the id of the followed parameter's optimizer."""
        self._counted: dict[str, Counter[str]] = {}
        self._storage: object = None
        self._freed: list[object] = []

    def update(self, counted: "dict[str, Counter[str]]", names: set[str]) -> None:
        """Take new sizes. Parameters that were not read keep their last figure, while the model has them."""
        self._counted = {name: sizes for name, sizes in (self._counted | counted).items() if name in names}
        by_device: Counter[str] = Counter()
        for sizes in self._counted.values():
            by_device.update(sizes)
        self.by_device = by_device

    def choose(self, followed: "tuple[weakref.ref[Any], str]", tensors: Tensors) -> None:
        self.followed, self._storage = followed, None
        self.follow(tensors)

    def follow(self, tensors: Tensors) -> None:
        """Find the followed gradient again, since a backward may have made the gradients anew."""
        if not self.followed or (self._storage and not self._freed):
            return
        module, name = self.followed
        storage = tensors.gradient_storage(module(), name)
        # The reference is never called, which would keep the storage for a moment.
        self._freed = []
        self._storage = None if storage is None else weakref.ref(storage, self._freed.append)

    def exist(self) -> bool:
        return self._storage is not None and not self._freed


class ByteTotals:
    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors
        self._seen: set[int] = set()
        self._state_bytes: dict[int, int] = {}
        self.parameters: Counter[str] = Counter()
        self.buffers: Counter[str] = Counter()
        self.optimizer: Counter[str] = Counter()

    def state_bytes(self, parameter: Any) -> int:
        return self._state_bytes.get(id(parameter), 0)

    def optimizer_state(self, optimizer: Any) -> None:
        """Add an optimizer's state and parameters, which may be master copies in no model.

        Do this before the models.
        """
        for parameter in modules.optimized(optimizer):
            self.add(self.parameters, self.tensors.pieces(parameter))
        for parameter, own in modules.items(modules.optimizer_attributes(optimizer).get("state")):
            parts = [piece for tensor in self._tensors_in(own) for piece in self.tensors.pieces(tensor)]
            self.add(self.optimizer, parts)
            # Adam's count of steps stays on the CPU, and is no part of what a layer costs its device.
            scalars = sum(piece.bytes for piece in parts if piece.device == "cpu" and piece.bytes <= 8)
            self._state_bytes[id(parameter)] = sum(piece.bytes for piece in parts) - scalars

    def add(self, totals: "Counter[str]", parts: Iterable[Piece]) -> int:
        """Add each new storage to the totals. Return the parts' own bytes, whatever their storages hold besides."""
        own_bytes = 0
        for piece in parts:
            own_bytes += piece.bytes
            if piece.storage not in self._seen:
                self._seen.add(piece.storage)
                totals[piece.device] += piece.storage_bytes
        return own_bytes

    def _tensors_in(self, value: object, depth: int = 4) -> Iterator[Any]:
        if self.tensors.is_tensor(value):
            yield value
        elif depth:
            for each in modules.members(value):
                yield from self._tensors_in(each, depth - 1)


@dataclass(slots=True)
class LastCount:
    """A `LastCount` is what one count of a model keeps for the next."""

    gradients: Gradients = field(default_factory=Gradients)
    activations: Mapping[str, tuple[int, int | None]] = field(default_factory=dict)
    highs: tuple[MeasuredHigh, ...] = ()
    note: str | None = None
    variable: str | None = None


class _Entry(NamedTuple):
    """An `_Entry` has a `Tensor`'s fields. Most are the same as an earlier layer's, and never become one."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    device: str
    bytes: int
    parameters: int = 0
    trainable: bool = False
    buffer: bool = False
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    tied_to: str | None = None


def map_alone(torch: Any, module: Any) -> Model:
    """Map a model that belongs to no running job. Tensors on `meta` go where its `hf_device_map` says."""
    tree = outline(weakref.ref(module))
    assert tree is not None
    with internals.unobserved(torch):
        return map_model(tree, ByteTotals(Tensors(torch)), LastCount())


def map_model(tree: OutlineEntry, totals: ByteTotals, last_count: LastCount) -> Model:
    """Map a model, and add whatever is mapped to `totals`."""
    mapper = _Mapper(totals, last_count)
    for node, whole in layers_of(tree):
        mapper.add(node, whole)
    layers = mapper.layers
    if any(device.startswith("cuda") for layer in layers for device in layer.devices):
        # A scale or a temperature may stay on the CPU at no cost.
        layers = [replace(layer, offloaded=True) if layer.devices.get("cpu", 0) >= MIB else layer for layer in layers]
    return Model(tree.kind, tuple(layers), last_count.note, last_count.highs)


class _Mapper:
    def __init__(self, totals: ByteTotals, last_count: LastCount) -> None:
        self._tensors, self._totals, self._last_count = totals.tensors, totals, last_count
        self._owners: dict[object, tuple[str, str]] = {}
        """This gives the layer and the full name under which each piece of memory is counted."""
        self._places: dict[tuple[_Entry, ...], int] = {}
        self._device_map: dict[str, object] = {}
        self.layers: list[Layer] = []
        self._devices: dict[str, int] = {}
        self._offloaded = False
        self._tied_to: str | None = None

    def add(self, top: OutlineEntry, whole: bool) -> None:
        self._devices, self._offloaded, self._tied_to = {}, False, None
        entries = tuple(entry for node in (top.walk() if whole else [top]) for entry in self._entries(top, node))
        if not entries:
            return
        like = self._places.setdefault(entries, len(self.layers))
        is_new = like == len(self.layers)
        weights = [entry for entry in entries if not entry.buffer]
        kept_bytes, transient_bytes = self._last_count.activations.get(top.name, (None, None))
        self.layers.append(
            Layer(
                top.name or "(root)",
                top.kind,
                sum(entry.parameters for entry in weights),
                sum(entry.parameters for entry in weights if entry.trainable),
                self._devices,
                tuple(dict.fromkeys(entry.dtype for entry in weights or entries)),
                self._offloaded,
                self._tied_to,
                sum(entry.bytes for entry in entries if entry.buffer),
                sum(entry.gradient_bytes for entry in weights),
                sum(entry.optimizer_bytes for entry in weights),
                kept_bytes,
                transient_bytes,
                tuple(Tensor(*entry) for entry in entries) if is_new else (),
                None if is_new else like,
            )
        )

    def _entries(self, top: OutlineEntry, node: OutlineEntry) -> Iterator[_Entry]:
        module = node.module()
        if module is None:
            return
        for key, home in modules.items(modules.attributes(module).get("hf_device_map")):
            self._device_map[joined(node.name, key).rstrip(".")] = home
        tensors, within = self._tensors, node.name[len(top.name) :].lstrip(".")
        for name, tensor in modules.own_parameters(module):
            if tensors.is_tensor(tensor):
                held = (tensor, *moved_scales(module, name, tensor))
                parts = [piece for each in held for piece in tensors.pieces(each)]
                yield self._parameter(top, node, name, tensor, parts)._replace(name=joined(within, name))
        for name, tensor in tensors.packed_parameters(module):
            shape, dtype = tensors.shape_and_dtype(tensor)
            size_bytes = tensor.numel() * tensor.element_size()
            self._devices["cpu"] = self._devices.get("cpu", 0) + size_bytes
            yield _Entry(joined(within, name), shape, dtype, "cpu", size_bytes, tensor.numel())
        for name, tensor in modules.own_buffers(module):
            if tensors.is_tensor(tensor):
                self._totals.add(self._totals.buffers, parts := tensors.pieces(tensor))
                owner = self._claim(top, joined(node.name, name), tensor, parts)
                size_bytes = 0 if owner else sum(piece.bytes for piece in parts)
                device = self._home(node, name, parts[0].device if parts else tensors.device(tensor))
                form = tensors.shape_and_dtype(tensor)
                yield _Entry(joined(within, name), *form, device, size_bytes, buffer=True, tied_to=owner and owner[1])

    def _parameter(self, top: OutlineEntry, node: OutlineEntry, name: str, tensor: Any, parts: list[Piece]) -> _Entry:
        full_name, trainable = joined(node.name, name), self._tensors.requires_grad(tensor)
        shape, dtype = self._tensors.shape_and_dtype(tensor)
        owner = self._claim(top, full_name, tensor, parts)
        homes = [self._home(node, name, piece.device) for piece in parts] or [self._tensors.device(tensor)]
        self._offloaded |= bool(parts) and parts[0].device == "meta" and homes[0] in ("cpu", "disk")
        self._devices.setdefault(homes[0], 0)
        if owner:
            self._tied_to = self._tied_to or (owner[0] if owner[0] != top.name else None)
            return _Entry(name, shape, dtype, homes[0], 0, 0, trainable, tied_to=owner[1])
        for home, piece in zip(homes, parts, strict=False):
            self._devices[home] = self._devices.get(home, 0) + piece.bytes
        size_bytes = self._totals.add(self._totals.parameters, parts)
        gradient_bytes = self._last_count.gradients.own_bytes.get(full_name, 0) if trainable else 0
        state_bytes = self._totals.state_bytes(tensor)
        return _Entry(
            name, shape, dtype, homes[0], size_bytes, math.prod(shape), trainable, False, gradient_bytes, state_bytes
        )

    def _claim(self, top: OutlineEntry, full_name: str, tensor: Any, parts: list[Piece]) -> tuple[str, str] | None:
        """Claim this memory, or return its earlier owner. An empty shard has only its object to go by."""
        first = parts[0] if parts else None
        place = (first.storage, first.offset_bytes, first.bytes) if first and first.bytes else id(tensor)
        if owner := self._owners.get(place):
            return owner
        if first and first.bytes and (owner := self._owners.get((first.storage, 0, first.storage_bytes))):
            return owner  # This is a view of a tensor that fills its storage.
        self._owners[place] = top.name, full_name
        return None

    def _home(self, node: OutlineEntry, name: str, device: str) -> str:
        """Return the device, or where accelerate keeps or would put a tensor that it has left on `meta`."""
        if device != "meta":
            return device
        path = joined(node.name, name)
        while path and path not in self._device_map:
            path = path.rpartition(".")[0]
        home = self._device_map.get(path)
        if home is None:
            return accelerate_offload(node.module(), name) or device
        return f"cuda:{home}" if isinstance(home, int) else str(home)
