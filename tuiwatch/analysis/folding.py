"""Folds identical neighbouring layers into ranges."""

from collections.abc import Sequence
from dataclasses import dataclass

from tuiwatch.model.layers import Layer


@dataclass(frozen=True, slots=True)
class Fold:
    """Layers that differ only in the number that ends their names."""

    layers: tuple[Layer, ...]

    @property
    def first(self) -> Layer:
        return self.layers[0]

    @property
    def name(self) -> str:
        return self.first.name + (f"-{_split(self.layers[-1].name)[1]}" if len(self.layers) > 1 else "")

    @property
    def parameters(self) -> int:
        return self.first.parameters * len(self.layers)

    @property
    def bytes(self) -> int:
        return self.first.bytes * len(self.layers)


def fold(layers: Sequence[Layer]) -> list[Fold]:
    runs: list[list[Layer]] = []
    for layer in layers:
        if runs and _follows(runs[-1][-1], layer):
            runs[-1].append(layer)
        else:
            runs.append([layer])
    return [Fold(tuple(run)) for run in runs]


def _split(name: str) -> tuple[str, int | None]:
    stem = name.rstrip("0123456789")
    return stem, int(name[len(stem) :]) if 0 < len(name) - len(stem) < 10 else None


def _shape(layer: Layer) -> tuple[object, ...]:
    return (
        layer.kind,
        layer.parameters,
        layer.trainable_parameters,
        layer.devices,
        layer.dtypes,
        layer.offloaded,
        layer.tied_to,
    )


def _follows(earlier: Layer, later: Layer) -> bool:
    """Numbers may skip, since a module without parameters is no layer."""
    (stem, number), (later_stem, later_number) = _split(earlier.name), _split(later.name)
    if number is None or later_number is None:
        return False
    return stem == later_stem and later_number > number and _shape(earlier) == _shape(later)
