"""This module finds the GPUs that a plan may use, and where accelerate would put each layer on them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tuiwatch.analysis.gpu_room import CONTEXT_BYTES, visible
from tuiwatch.cli.console import say
from tuiwatch.commands.plan import internals
from tuiwatch.commands.plan.config import as_user_error, require
from tuiwatch.model.gpu import Gpu, Instance
from tuiwatch.simulator.cards import named_card
from tuiwatch.units import MIB, parse_size

_MOST_GPUS = 1024
_REPEAT = re.compile(r"(?:(\d{1,9})\s*[x×*])?(.*)", re.IGNORECASE | re.DOTALL)
_UNLIMITED_BYTES = 1 << 62


@dataclass(frozen=True, slots=True)
class GpuRoom:
    """A `GpuRoom` is the memory that one GPU offers."""

    free_bytes: int
    weights_bytes: int
    """This is what accelerate may fill with weights: its `max_memory`."""


def parse_gpus(text: str) -> tuple[GpuRoom, ...]:
    """Parse sizes such as `21GiB,5x23GiB` or `8xh100`. A size of 0 leaves that GPU out, as in `max_memory`."""
    sizes: list[int] = []
    for item in text.split(","):
        match = _REPEAT.fullmatch(item.strip())
        assert match is not None
        times = int(match[1] or 1)
        if not 0 < times <= _MOST_GPUS - len(sizes):
            raise ValueError(f"{item.strip()[:40]!r}: the number of GPUs must be from 1 to {_MOST_GPUS}")
        sizes += [_usable_bytes(match[2])] * times
    if not any(sizes):
        raise ValueError("a size of 0 holds nothing: give at least one GPU some memory, such as 24GiB")
    return tuple(GpuRoom(size, size) for size in sizes)


def _usable_bytes(text: str) -> int:
    card = named_card(text)
    return (card.total_mib - card.reserved_mib) * MIB if card else parse_size(text)


def free_rooms(gpus: Sequence[Gpu], visible_devices: str | None) -> tuple[GpuRoom, ...]:
    """Return the room on each visible GPU. One whose memory cannot be read keeps its number, and takes nothing."""
    sizes = [_free_bytes(gpu) for gpu in visible(gpus, visible_devices)]
    # Given a single GPU and no max_memory, accelerate leaves a tenth of it free.
    share = 0.9 if len(sizes) == 1 else 1
    return tuple(GpuRoom(size, int(share * max(0, size - CONTEXT_BYTES))) for size in sizes)


def _free_bytes(device: Gpu | Instance) -> int:
    if isinstance(device, Gpu):
        return (device.memory_free_bytes or 0) if device.state == "ok" else 0
    if device.memory_total_bytes is None or device.memory_used_bytes is None:
        return 0
    return max(0, device.memory_total_bytes - device.memory_used_bytes)


def local_rooms() -> tuple[GpuRoom, ...]:
    # The collector needs pynvml, which the user's Python may lack when it imports this module.
    from tuiwatch.collect.collector import Collector

    with Collector(counters=False) as collector:
        frame = collector.first_sample(say)
    frame.driver.require_answer()
    return free_rooms(frame.gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))


def undivided_device_map(module: Any, rooms: Sequence[GpuRoom]) -> dict[str, int | str] | None:
    """Place the model whole, which needs no accelerate. Return None if only dividing it could make it fit."""
    size_bytes = sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
    if size_bytes > sum(room.weights_bytes for room in rooms):
        return {"": "cpu"}
    holding = [index for index, room in enumerate(rooms) if room.weights_bytes >= max(1, size_bytes)]
    return {"": holding[0]} if holding else None


def device_map(module: Any, rooms: Sequence[GpuRoom]) -> dict[str, int | str]:
    """Place the layers as `device_map="auto"` does: balanced over the GPUs, with the CPU for what is left."""
    torch, accelerate = require("torch"), require("accelerate")
    # A block's residual sum needs both ends on one device.
    whole = internals.no_split_classes(module) or sorted(
        {type(block).__name__ for block in internals.blocks(torch, module)} - {"Sequential"}
    )
    limits: dict[int | str, int] = {index: room.weights_bytes for index, room in enumerate(rooms) if room.weights_bytes}
    several = len(limits) > 1
    limits["cpu"] = _UNLIMITED_BYTES
    with as_user_error(f"accelerate cannot place {type(module).__name__}"):
        if several:
            limits = accelerate.utils.get_balanced_memory(module, limits, no_split_module_classes=whole)
        return dict(accelerate.infer_auto_device_map(module, limits, no_split_module_classes=whole))
