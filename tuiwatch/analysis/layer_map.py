"""This module lays out what each device holds as blocks, in the model's order, at the highest moment measured."""

from collections.abc import Sequence
from typing import NamedTuple

from tuiwatch.analysis.layers import cached_by_identity, highest_measured
from tuiwatch.model.layers import Layer, MeasuredHigh, Model

OUTSIDE_MODELS = -1
LOSS, OPTIMIZER_STEP, OTHER = (OUTSIDE_MODELS, "loss"), (OUTSIDE_MODELS, "optimizer step"), (OUTSIDE_MODELS, "other")

BlockKey = tuple[int, str]
"""A key is a model's index and a layer's name."""


class Block(NamedTuple):
    key: BlockKey
    parts: tuple[int, ...]
    """These are the bytes of weights, gradients, optimizer state, activations, and what belongs to no layer."""

    @property
    def bytes(self) -> int:
        return sum(self.parts)


class DeviceMap(NamedTuple):
    device: str
    blocks: list[Block]
    high: MeasuredHigh | None = None
    high_at: BlockKey | None = None

    @property
    def bytes(self) -> int:
        return sum(block.bytes for block in self.blocks)


@cached_by_identity(32)
def device_maps(models: Sequence[Model]) -> list[DeviceMap]:
    devices = {device: None for model in models for device, held in model.devices.items() if held > 0}
    return [_device_map(models, device) for device in devices]


def layer_running(models: Sequence[Model], module: str | None) -> BlockKey | None:
    """Return the layer that holds the module with this path, unless there is none, or several models have one."""
    found = []
    for index, model in enumerate(models if module else ()):
        names = [layer.name for layer in model.layers if f"{module}.".startswith(f"{layer.name}.")]
        found += [(index, max(names, key=len))] if names else []
    return found[0] if len(found) == 1 else None


def _device_map(models: Sequence[Model], device: str) -> DeviceMap:
    index, high = highest_measured(models, device) or (0, None)
    blocks = []
    for place, model in enumerate(models):
        own = next((each for each in model.highs if high and each.is_same_moment(high)), None)
        passed = frozenset(own.new_gradients if own else ())
        for layer in model.layers:
            if any(parts := _parts(layer, device, own, layer.name in passed)):
                blocks.append(Block((place, layer.name), parts))
    if high is None:
        return DeviceMap(device, blocks)
    blocks += [Block(LOSS, (0, 0, 0, high.loss_bytes, 0))] if high.loss_bytes > 0 or high.in_loss else []
    blocks += [Block(OPTIMIZER_STEP, (0, 0, 0, max(0, high.step_bytes), 0))] if high.stage == "optimizer" else []
    rest = high.bytes - sum(block.bytes for block in blocks)
    blocks = [*blocks, Block(OTHER, (0, 0, 0, 0, rest))] if rest > 0 else _trimmed(blocks, -rest)
    at = LOSS if high.in_loss else OPTIMIZER_STEP if high.stage == "optimizer" else high.layer and (index, high.layer)
    return DeviceMap(device, blocks, high, at or None)


def _parts(layer: Layer, device: str, high: MeasuredHigh | None, has_passed: bool) -> tuple[int, ...]:
    weights = max(0, layer.devices.get(device, 0))
    share = weights / layer.bytes if layer.bytes > 0 else 0
    buffers, gradients, state = (
        max(0, round(share * each)) for each in (layer.buffer_bytes, layer.gradient_bytes, layer.optimizer_bytes)
    )
    added = high.added_bytes.get(layer.name, 0) if high else 0
    if high and not high.had_gradients:
        gradients *= has_passed
        added -= gradients
    return weights + buffers, gradients, state if high is None or high.had_state else 0, max(0, added), 0


def _trimmed(blocks: list[Block], excess_bytes: int) -> list[Block]:
    """Take off the activations that later layers have freed, which are taken to be the oldest."""
    trimmed = []
    for key, (*fixed, activations, other) in blocks:
        freed = max(0, min(activations, excess_bytes))
        excess_bytes -= freed
        trimmed.append(Block(key, (*fixed, activations - freed, other)))
    return trimmed
