"""This module tells which GPUs a new job would see, and what it would take of one beyond its tensors.

The bounds on cache are the least and the most that nvidia-smi showed above the allocated peak in the published runs
of benchmarks/plan_published.py, once the context and NCCL are taken off.
"""

from collections.abc import Sequence
from typing import Literal

from tuiwatch.model.frozen import frozen
from tuiwatch.model.gpu import Gpu, Instance
from tuiwatch.units import GIB, MIB

Fit = Literal["fits", "tight", "does not fit"]

CONTEXT_BYTES = 512 * MIB
"""This is an allowance. A context's true size depends on the card and the driver, and is known only once it exists."""
NCCL_BYTES = 700_000_000
# Each bound is a share of the peak and a limit in bytes. Small jobs go by the share, and large ones by the limit.
_LEAST_CACHE = 0.07, 2.4 * GIB
_MOST_CACHE = 0.35, 8.5 * GIB
# Activations come and go in many sizes, so a step that is mostly activations leaves more cache than other large ones.
_MOST_CACHE_OF_ACTIVATIONS = 0.4, 14 * GIB


def visible(
    gpus: Sequence[Gpu], visible_devices: str | None, order: Sequence[int | None] | None = None
) -> list[Gpu | Instance]:
    """Return the devices that CUDA_VISIBLE_DEVICES chooses. The list ends at an entry that names no single device.

    `order` holds NVML's index for each of CUDA's numbers. Without it they are taken to be the same.
    """
    if visible_devices is None:
        return [gpu.instances[0] if gpu.instances else gpu for gpu in gpus]
    devices: list[Gpu | Instance] = [*gpus, *(instance for gpu in gpus for instance in gpu.instances)]
    numbers = {gpu.index: gpu.index for gpu in gpus} if order is None else dict(enumerate(order))
    indices = {str(number): index for number, index in numbers.items()}
    chosen: list[Gpu | Instance] = []
    for word in map(str.strip, visible_devices.split(",")):
        if word.startswith(("GPU-", "MIG-")):
            named = [device for device in devices if (device.uuid or "").startswith(word)]
        else:
            named = [gpu for gpu in gpus if gpu.index == indices.get(word)]
        if len(named) != 1:
            break
        device = named[0].instances[0] if isinstance(named[0], Gpu) and named[0].instances else named[0]
        if device in chosen:
            return []
        chosen.append(device)
    return chosen


@frozen
class Allowance:
    context_bytes: int
    nccl_bytes: int
    least_cache_bytes: int
    cache_bytes: int

    @property
    def least_bytes(self) -> int:
        return self.context_bytes + self.nccl_bytes + self.least_cache_bytes

    @property
    def bytes(self) -> int:
        return self.context_bytes + self.nccl_bytes + self.cache_bytes

    def verdict(self, spare_bytes: int) -> Fit:
        """Judge a job whose tensors leave so much of the GPU."""
        return "fits" if self.bytes <= spare_bytes else "tight" if self.least_bytes <= spare_bytes else "does not fit"


def allowance(peak_allocated_bytes: int, ranks: int = 1, activations_bytes: int = 0) -> Allowance:
    least, most = (_bound(peak_allocated_bytes, *each) for each in (_LEAST_CACHE, _MOST_CACHE))
    most = max(most, _bound(activations_bytes, *_MOST_CACHE_OF_ACTIVATIONS))
    return Allowance(CONTEXT_BYTES, NCCL_BYTES if ranks > 1 else 0, least, most)


def _bound(size_bytes: int, share: float, limit_bytes: float) -> int:
    return int(min(share * size_bytes, limit_bytes))
