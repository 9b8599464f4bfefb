"""These types hold a model's layer map."""

from collections.abc import Iterable, Mapping
from dataclasses import field

from tuiwatch.model.frozen import frozen


@frozen
class Tensor:
    name: str
    """This is the tensor's name within its layer."""
    shape: tuple[int, ...] = ()
    """This is the whole tensor's shape, even if this process holds it packed or only a shard of it."""
    dtype: str = ""
    device: str = ""
    bytes: int = 0
    parameters: int = 0
    """This is 0 for a buffer, and for a tensor that is counted elsewhere."""
    trainable: bool = False
    buffer: bool = False
    gradient_bytes: int = 0
    """This is the gradient's size when it was last seen, since `zero_grad` frees it for a part of each step."""
    optimizer_bytes: int = 0
    tied_to: str | None = None
    """This is the full name of the tensor under which this one is counted."""


@frozen
class Layer:
    """A `Layer` is a repeated block, or a module with tensors that lies outside every such block."""

    name: str
    kind: str = ""
    """This is the name of the module's class."""
    parameters: int = 0
    trainable_parameters: int = 0
    devices: Mapping[str, int] = field(default_factory=dict)
    """This gives the bytes of parameters on each device. A layer of buffers alone has none."""
    dtypes: tuple[str, ...] = ()
    offloaded: bool = False
    tied_to: str | None = None
    """This names the earlier layer that counts the weights which this one shares."""
    buffer_bytes: int = 0
    gradient_bytes: int = 0
    optimizer_bytes: int = 0
    kept_bytes: int | None = None
    """A measured pass left this much allocated for backward."""
    transient_bytes: int | None = None
    """This is the most that a call of the layer added, for however short a time."""
    tensors: tuple[Tensor, ...] = ()
    like: int | None = None
    """This is the index of an earlier layer with the same tensors, which are not repeated here."""

    @property
    def bytes(self) -> int:
        return sum(self.devices.values())


@frozen
class MeasuredHigh:
    """A `MeasuredHigh` is one model's part in the moment at which a measured pass had most allocated on a device."""

    device: str
    stage: str
    bytes: int = 0
    step: int = 0
    layer: str | None = None
    """This layer was running, or was the last to have run. It is None if that is unknown, or is another model's."""
    is_after_layer: bool = False
    in_loss: bool = False
    """The loss stands for all that runs between the last layer's return and backward, or the model's next call."""
    added_bytes: Mapping[str, int] = field(default_factory=dict)
    """This gives what each layer had added since the pass began, with any gradients that it had made."""
    loss_bytes: int = 0
    step_bytes: int = 0
    """The optimizer's step had added this much."""
    had_gradients: bool = False
    """This is true if the gradients existed as the pass began."""
    had_state: bool = True
    """This is false if the optimizer had no state as the pass began."""
    new_gradients: tuple[str, ...] = ()
    """Backward had come through these layers."""

    def is_same_moment(self, other: "MeasuredHigh") -> bool:
        return (self.device, self.stage, self.bytes) == (other.device, other.stage, other.bytes)


@frozen
class Model:
    name: str
    layers: tuple[Layer, ...] = ()
    note: str | None = None
    highs: tuple[MeasuredHigh, ...] = ()
    """Each device has at most two: that of a training step, and that of an evaluation pass."""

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

    def tensors_of(self, layer: Layer) -> tuple[Tensor, ...]:
        is_repeat = layer.like is not None and 0 <= layer.like < len(self.layers)
        return self.layers[layer.like or 0].tensors if is_repeat else layer.tensors


def bytes_by_device(layers: Iterable[Layer]) -> dict[str, int]:
    totals: dict[str, int] = {}
    for layer in layers:
        for device, size in layer.devices.items():
            totals[device] = totals.get(device, 0) + size
    return totals
