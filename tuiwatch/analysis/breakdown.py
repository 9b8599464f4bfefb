"""Where one device's memory goes."""

from typing import NamedTuple

from tuiwatch.model.job import Allocator


class Breakdown(NamedTuple):
    """In bytes. The first six sum to what is reserved, and `outside` is the rest of the driver's figure."""

    parameters: int
    buffers: int
    gradients: int
    optimizer: int
    activations: int
    """Every other live tensor."""
    cache: int
    outside: int | None


def breakdown(device: Allocator) -> Breakdown:
    # Tensors are counted at another moment than the allocator is read, so they may exceed it.
    rest = live = max(0, min(device.allocated_bytes, device.reserved_bytes))
    parts = []
    for counted in (device.parameter_bytes, device.buffer_bytes, device.gradient_bytes, device.optimizer_bytes):
        parts.append(max(0, min(counted, rest)))
        rest -= parts[-1]
    parameters, buffers, gradients, optimizer = parts
    driver, reserved = device.driver_bytes, device.reserved_bytes
    outside = driver - reserved if driver is not None and driver >= reserved else None
    return Breakdown(parameters, buffers, gradients, optimizer, rest, reserved - live, outside)
