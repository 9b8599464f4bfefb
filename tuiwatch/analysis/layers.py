"""This module shows a model as a tree of ranges, layers, submodules and tensors.

Identical neighbouring layers are folded into a range. A branch is built when it is first opened.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

from tuiwatch.model.job import SAME_PEAK_RATIO, Job
from tuiwatch.model.layers import Layer, MeasuredHigh, Model, Tensor, bytes_by_device
from tuiwatch.units import MIB

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

LayerKey = tuple[str, ...]
"""A key is the model's index, then the names down to a node. It outlives a change of the layer map."""

OFF_GPU = ("cpu", "disk")
_MOST_REVEALED_TENSORS = 1000
_DEEPEST = 64
_FORM = attrgetter("shape", "dtype", "device", "bytes", "trainable", "buffer", "tied_to")


class _ByIdentity:
    """This cache key holds its value, so that the value's address cannot pass to another object."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def cached_by_identity(most: int) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Cache as `lru_cache` does, but by the first argument's identity: a large frozen value is costly to hash."""

    def decorate(function: Callable[..., R]) -> Callable[P, R]:
        @lru_cache(most)
        def derive(first: _ByIdentity, *rest: Any, **named: Any) -> R:
            return function(first.value, *rest, **named)

        return cast("Callable[P, R]", lambda first, *rest, **named: derive(_ByIdentity(first), *rest, **named))

    return decorate


def highest_measured(models: Sequence[Model], device: str) -> tuple[int, MeasuredHigh] | None:
    """Return the highest moment that was measured on a device, with the index of the model that was running."""
    highs = ((index, high) for index, model in enumerate(models) for high in model.highs if high.device == device)
    return max(highs, key=lambda each: (each[1].bytes, each[1].layer is not None), default=None)


def is_the_peak(high: MeasuredHigh, peak_bytes: int) -> bool:
    return high.bytes * SAME_PEAK_RATIO >= peak_bytes


def place_words(high: MeasuredHigh) -> str:
    """Say where the moment fell, as in `in layers.3` or `in the loss after lm_head`."""
    layer = f"layer {high.layer}" if high.layer and high.layer.isdecimal() else high.layer
    if high.in_loss:
        return f"in the loss after {layer}" if high.layer else "in the loss"
    if high.layer is None:
        return "in its step" if high.stage == "optimizer" else "at an unknown layer"
    return f"{'after' if high.is_after_layer else 'in'} {layer}"


def peak_place(job: Job, device: str) -> tuple[str, str] | None:
    """Return the stage of a device's peak and the words for its layer, or None unless both were measured."""
    found, allocator = highest_measured(job.models, device), job.device(device)
    if not (found and allocator and is_the_peak(high := found[1], allocator.peak_allocated_bytes)):
        return None
    return (high.stage, place_words(high)) if high.layer or high.in_loss else None


def runs(items: Iterable[T], follows: Callable[[T, T], bool]) -> list[list[T]]:
    found: list[list[T]] = []
    for item in items:
        if found and follows(found[-1][-1], item):
            found[-1].append(item)
        else:
            found.append([item])
    return found


def numbered_after(earlier: str, later: str) -> bool:
    """Tell whether the names differ only in a rising number. It may skip, as a module with no weights is no layer."""
    (stem, number), (later_stem, later_number) = _split(earlier), _split(later)
    return number is not None and later_number is not None and stem == later_stem and later_number > number


def alike(earlier: Layer, later: Layer) -> bool:
    """Tell whether two layers belong in one range. A checkpointed block's smaller activations set it apart."""
    less, more = sorted((earlier.kept_bytes or 0, later.kept_bytes or 0))
    return numbered_after(earlier.name, later.name) and _form(earlier) == _form(later) and more <= 2 * less + MIB


def range_name(names: Sequence[str]) -> str:
    return names[0] + (f"-{_split(names[-1])[1]}" if len(names) > 1 else "")


def folded_names(names: Iterable[str]) -> list[str]:
    """Fold names into ranges. Only unbroken runs are folded, since no count stands beside them."""

    def is_next(earlier: str, later: str) -> bool:
        return numbered_after(earlier, later) and _split(later)[1] == (_split(earlier)[1] or 0) + 1

    return [range_name(run) for run in runs(names, is_next)]


def summed(layers: Sequence[Layer]) -> Layer:
    """Return a range as one layer. Its layers run in turn, so their transients do not add up."""
    kept = [layer.kept_bytes for layer in layers if layer.kept_bytes is not None]
    first = layers[0]
    return Layer(
        range_name([layer.name for layer in layers]),
        first.kind,
        sum(layer.parameters for layer in layers),
        sum(layer.trainable_parameters for layer in layers),
        bytes_by_device(layers),
        first.dtypes,
        first.offloaded,
        first.tied_to,
        sum(layer.buffer_bytes for layer in layers),
        sum(layer.gradient_bytes for layer in layers),
        sum(layer.optimizer_bytes for layer in layers),
        sum(kept) if kept else None,
        max((layer.transient_bytes for layer in layers if layer.transient_bytes is not None), default=None),
    )


def _split(name: str) -> tuple[str, int | None]:
    stem = name.rstrip("0123456789")
    return stem, int(name[len(stem) :]) if 0 < len(name) - len(stem) < 10 else None


def _form(layer: Layer) -> tuple[object, ...]:
    sizes = layer.parameters, layer.trainable_parameters, layer.devices, layer.dtypes
    return layer.kind, sizes, layer.offloaded, layer.tied_to


@dataclass(eq=False, repr=False)
class LayerNode:
    figures: Layer
    """These are the totals of everything below the node, under its name within its parent."""
    path: str
    """This is the node's whole dotted name."""
    members: Sequence["LayerNode"] = ()
    """Only a range has members."""
    tensors: Sequence[Tensor] = ()
    skip: int = 0
    """This many characters of its tensors' names belong to the nodes above it."""
    tensor: Tensor | None = None

    @property
    def opens(self) -> bool:
        return bool(self.members or self.tensors)

    @property
    def only_buffers(self) -> bool:
        if self.members:
            return self.members[0].only_buffers
        return not self.figures.devices and not self.figures.parameters

    @cached_property
    def children(self) -> Sequence["LayerNode"]:
        if self.members:
            return self.members
        if self.path.count(".") >= _DEEPEST:
            return [self._leaf(tensor) for tensor in self.tensors]
        groups: dict[str, list[Tensor]] = {}
        for tensor in self.tensors:
            groups.setdefault(_head(tensor.name[self.skip :]), []).append(tensor)
        parts = (self._part(head, tensors) for head, tensors in groups.items())
        return [_range(run) for run in runs(parts, _is_repeat)]

    def _part(self, head: str, tensors: list[Tensor]) -> "LayerNode":
        name = tensors[0].name[self.skip :]
        # A module of one tensor is shown as that tensor, unless it may be one of a range.
        if len(tensors) == 1 and (name == head or not _is_numbered(head)):
            return self._leaf(tensors[0])
        figures = _figures(head, tensors, self.figures.offloaded)
        return LayerNode(figures, f"{self.path}.{head}", tensors=tensors, skip=self.skip + len(head) + 1)

    def _leaf(self, tensor: Tensor) -> "LayerNode":
        name = tensor.name[self.skip :]
        return LayerNode(_figures(name, [tensor], self.figures.offloaded), f"{self.path}.{name}", tensor=tensor)


class TreeLine(NamedTuple):
    key: LayerKey
    node: LayerNode
    is_open: bool = False

    @property
    def depth(self) -> int:
        return len(self.key) - 2


Forest = tuple[tuple[LayerNode, ...], ...]
"""A forest holds the top-level nodes of each model."""


@cached_by_identity(32)
def forest(models: Sequence[Model], search: str = "") -> Forest:
    """Return the models' trees. With a search, they hold and count only the tensors whose whole names contain it.

    A search that begins with `!` keeps the other tensors.
    """
    trees = []
    for model in models:
        nodes = _matches(model, search.lower()) if search else map(_layer_node, *_shown(model))
        trees.append(tuple(_range(run) for run in runs(nodes, lambda one, other: alike(one.figures, other.figures))))
    return tuple(trees)


@cached_by_identity(4)
def lines(trees: Forest, opened: frozenset[LayerKey], by_size: bool) -> list[list[TreeLine]]:
    """Return each model's nodes, without those that a closed node hides."""

    def walk(above: LayerKey, nodes: Sequence[LayerNode]) -> Iterator[TreeLine]:
        for node in sorted(nodes, key=_size, reverse=True) if by_size else nodes:
            key = (*above, node.figures.name)
            is_open = key in opened and node.opens
            yield TreeLine(key, node, is_open)
            if is_open:
                yield from walk(key, node.children)

    return [list(walk((str(place),), nodes)) for place, nodes in enumerate(trees)]


def place_of(cursor: LayerKey, shown: Sequence[TreeLine]) -> int:
    """Return the index of this key's line, or if that has gone, of the nearest one above it in the tree."""
    places = {line.key: place for place, line in enumerate(shown)}
    return next((places[cursor[:end]] for end in range(len(cursor), 1, -1) if cursor[:end] in places), 0)


def revealing(trees: Forest, search: str) -> frozenset[LayerKey]:
    """Return the nodes to open so that the first matches show. A range's first member stands for the rest."""
    opened: set[LayerKey] = set()

    def reveal(above: LayerKey, node: LayerNode) -> None:
        if node.opens and search.lower() not in (node.members[0] if node.members else node).path.lower():
            key = (*above, node.figures.name)
            opened.add(key)
            for child in node.members[:1] or node.children:
                reveal(key, child)

    cost = 0
    for place, nodes in enumerate(trees):
        for node in nodes:
            if cost < _MOST_REVEALED_TENSORS:
                before = len(opened)
                reveal((str(place),), node)
                cost += len((node.members[0] if node.members else node).tensors) * (len(opened) > before)
    return frozenset(opened)


def _size(node: LayerNode) -> int:
    return node.figures.bytes + node.figures.buffer_bytes


def _shown(model: Model) -> tuple[list[Layer], list[Sequence[Tensor]]]:
    layers = [layer for layer in model.layers if layer.devices or layer.parameters or layer.buffer_bytes >= MIB]
    return layers, [model.tensors_of(layer) for layer in layers]


def _layer_node(layer: Layer, tensors: Sequence[Tensor]) -> LayerNode:
    return LayerNode(layer, layer.name, tensors=tensors)


def _matches(model: Model, search: str) -> Iterator[LayerNode]:
    known: dict[tuple[int, tuple[str, ...], bool], tuple[list[Tensor], Layer]] = {}
    search, is_wanted = search.removeprefix("!") or search, not search.startswith("!") or search == "!"
    for layer in model.layers:
        tensors, prefix = model.tensors_of(layer), f"{layer.name.lower()}."
        if search in prefix:
            yield from [_layer_node(layer, tensors)] if is_wanted else []
            continue
        # A match may begin in the layer's name and end in the tensor's.
        ends = tuple(
            search[at + 1 :] for at, char in enumerate(search) if char == "." and prefix.endswith(search[: at + 1])
        )
        case = id(tensors), ends, layer.offloaded
        if case not in known:
            names = ((each, each.name.lower()) for each in tensors)
            found = [each for each, name in names if (search in name or name.startswith(ends)) == is_wanted]
            known[case] = found, _figures("", found, layer.offloaded)
        found, figures = known[case]
        if found:
            yield _layer_node(replace(figures, name=layer.name, kind=layer.kind), found)


def _figures(name: str, tensors: Sequence[Tensor], may_be_offloaded: bool) -> Layer:
    devices: dict[str, int] = {}
    parameters = trainable = buffer_bytes = gradient_bytes = optimizer_bytes = 0
    for tensor in tensors:
        if tensor.buffer:
            buffer_bytes += tensor.bytes
            continue
        devices[tensor.device] = devices.get(tensor.device, 0) + tensor.bytes
        parameters += tensor.parameters
        trainable += tensor.parameters if tensor.trainable else 0
        gradient_bytes += tensor.gradient_bytes
        optimizer_bytes += tensor.optimizer_bytes
    return Layer(
        name,
        "",
        parameters,
        trainable,
        devices,
        tuple({tensor.dtype: None for tensor in tensors if not (tensor.buffer and devices)}),
        may_be_offloaded and not devices.keys().isdisjoint(OFF_GPU),
        tensors[0].tied_to if tensors and all(tensor.tied_to for tensor in tensors) else None,
        buffer_bytes,
        gradient_bytes,
        optimizer_bytes,
    )


def _head(name: str) -> str:
    """Return the first part of a dotted name, with its index if it is a list: `experts.3`."""
    first, _, rest = name.partition(".")
    second = rest.partition(".")[0]
    return f"{first}.{second}" if second.isdecimal() and not first.isdecimal() else first


def _is_numbered(name: str) -> bool:
    return name.rpartition(".")[2].rpartition("_")[2].isdecimal()


def _contents(node: LayerNode) -> list[object]:
    return [_FORM(node.tensor)] if node.tensor else [(each.name[node.skip :], _FORM(each)) for each in node.tensors]


def _is_repeat(earlier: LayerNode, later: LayerNode) -> bool:
    name = later.figures.name
    return _is_numbered(name) and numbered_after(earlier.figures.name, name) and _contents(earlier) == _contents(later)


def _range(run: list[LayerNode]) -> LayerNode:
    if len(run) == 1:
        return run[0]
    figures = summed([node.figures for node in run])
    return LayerNode(figures, run[0].path.removesuffix(run[0].figures.name) + figures.name, members=run)
