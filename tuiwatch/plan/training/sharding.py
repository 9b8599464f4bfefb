"""What one rank holds besides activations: alone, under DDP, or under DeepSpeed's ZeRO."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tuiwatch.errors import UserError
from tuiwatch.plan.training.optimizers import FP32_BYTES, Weight, state_bytes, step_bytes, total_bytes, trained

REDUCE_BUCKET_ELEMENTS = 500_000_000


@dataclass(frozen=True, slots=True)
class Held:
    """Bytes on one rank."""

    weights: int
    gradients: int
    optimizer: int
    communication: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.communication


def holdings(
    shard: str | None,
    ranks: int,
    weights: Sequence[Weight],
    optimizer: str,
    accumulate: int,
    bucket_elements: int | None = None,
) -> Callable[[str, int], Held]:
    size, gradients = total_bytes(weights), total_bytes(trained(weights))
    zero = shard not in (None, "ddp")
    if zero and optimizer in ("adafactor", "adamw-8bit"):
        raise UserError(f"ZeRO cannot use {optimizer}.")
    share = [Weight((sum(w.elements * w.copies for w in trained(weights)) // ranks,), FP32_BYTES, True)]
    stepped = share if zero else weights
    state = state_bytes(optimizer, stepped) + zero * total_bytes(share)
    step = step_bytes(optimizer, stepped)
    buckets = 2 * (bucket_elements or REDUCE_BUCKET_ELEMENTS) if zero else gradients if shard else 0

    def held(stage: str, made_bytes: int) -> Held:
        made = gradients if accumulate > 1 else made_bytes
        return Held(
            size // (ranks if shard == "zero3" else 1),
            made // (ranks if shard in ("zero2", "zero3") else 1),
            state + step * (stage == "optimizer"),
            buckets,
        )

    return held


def assumptions(shard: str | None, bucket_elements: int | None = None) -> str:
    return ""
