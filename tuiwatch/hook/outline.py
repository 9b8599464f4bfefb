"""Cuts a model into layers: its repeated blocks, and the modules outside them.

Modules are held weakly, so that the job can free one at any moment, even in the middle of a walk.
"""

import weakref
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from tuiwatch.hook import internals

_PARALLEL_WRAPPERS = frozenset({"DistributedDataParallel", "DataParallel", "DeepSpeedEngine"})


class Node(NamedTuple):
    name: str
    kind: str
    module: "weakref.ref[Any]"
    children: "list[Node]"
    key: int
    """The module's id."""

    def walk(self) -> "Iterator[Node]":
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending += reversed(node.children)


def unwrapped(module: Any) -> Any:
    """The user's own module, inside torch.compile's and the data-parallel wrappers."""
    for name, child in internals.children(module):
        parallel = name == "module" and any(kind.__name__ in _PARALLEL_WRAPPERS for kind in type(module).__mro__)
        if parallel or (name in internals.WRAPPER_NAMES and not internals.own_parameters(module)):
            return unwrapped(child)
    return module


def outline(root: "weakref.ref[Any]", name: str = "", above: frozenset[int] = frozenset()) -> Node | None:
    module = root()
    if module is None or id(module) in above:
        return None
    above |= {id(module)}
    module = unwrapped(module)
    kind, held, key = type(module).__name__, weakref.ref(module), id(module)
    below = [(own, weakref.ref(child)) for own, child in internals.children(module)]
    del module
    nodes = (
        outline(child, name if own in internals.WRAPPER_NAMES else joined(name, own), above) for own, child in below
    )
    return Node(name, kind, held, [node for node in nodes if node], key)


def joined(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def layers_of(node: Node) -> Iterator[tuple[Node, bool]]:
    """Each layer in order, and whether the modules beneath it are part of it."""
    yield node, False
    repeats = _repeats(node)
    for child in node.children:
        if _is_numbered(child) and (repeats[_signature(child)] > 1 or not _holds_blocks(child)):
            yield child, True
        else:
            yield from layers_of(child)


def _is_numbered(node: Node) -> bool:
    return node.name.rpartition(".")[2].isdecimal()


def _signature(node: Node) -> tuple[str, ...]:
    """A plain container's class says nothing, so its children speak for it."""
    plain = node.kind in ("Sequential", "ModuleList", "ModuleDict")
    return (node.kind, *(child.kind for child in node.children if plain))


def _repeats(node: Node) -> "Counter[tuple[str, ...]]":
    return Counter(_signature(child) for child in node.children if _is_numbered(child))


def _holds_blocks(node: Node) -> bool:
    for each in node.walk():
        repeats = _repeats(each)
        if any(child.children and _is_numbered(child) and repeats[_signature(child)] > 1 for child in each.children):
            return True
    return False
