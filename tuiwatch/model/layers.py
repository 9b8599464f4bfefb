"""A model's layer map."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Layer:
    """A repeated block, or a module with parameters that lies outside every such block."""

    name: str
    kind: str = ""
    """The module's class."""
    parameters: int = 0
    trainable_parameters: int = 0
    devices: Mapping[str, int] = field(default_factory=dict)
    """Bytes of parameters on each device."""
    dtypes: tuple[str, ...] = ()
    offloaded: bool = False
    tied_to: str | None = None
    """The earlier layer that counts the weights which this one shares."""

    @property
    def bytes(self) -> int:
        return sum(self.devices.values())


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    layers: tuple[Layer, ...] = ()

    @property
    def parameters(self) -> int:
        return sum(layer.parameters for layer in self.layers)

    @property
    def trainable_parameters(self) -> int:
        return sum(layer.trainable_parameters for layer in self.layers)

    @property
    def bytes(self) -> int:
        return sum(layer.bytes for layer in self.layers)

    @property
    def devices(self) -> dict[str, int]:
        return bytes_by_device(self.layers)


def bytes_by_device(layers: Iterable[Layer]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for layer in layers:
        for device, size in layer.devices.items():
            totals[device] = totals.get(device, 0) + size
    return totals
