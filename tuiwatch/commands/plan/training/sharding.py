"""This module sizes what one rank holds besides activations: alone, under DDP, or under DeepSpeed's ZeRO.

ZeRO follows DeepSpeed 0.20 with its default settings and one parameter group.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate as running_totals
from itertools import groupby

from tuiwatch.commands.plan.config import BeyondPlan
from tuiwatch.commands.plan.training.optimizers import (
    FP32_BYTES,
    Weight,
    block_rounded,
    state_bytes,
    step_bytes,
    total_bytes,
    trained,
)
from tuiwatch.errors import UserError

ZERO_STAGES = ("zero1", "zero2", "zero3")
HALF_BYTES = 2
FP64_BYTES = 8

# These are DeepSpeed's defaults.
REDUCE_BUCKET_ELEMENTS = 500_000_000
SUB_GROUP_ELEMENTS = 1_000_000_000
MAX_LIVE_ELEMENTS = 1_000_000_000
PREFETCH_ELEMENTS = 50_000_000
PERSISTENT_ELEMENTS = 100_000

NOT_UNDER_ZERO = {
    "adafactor": "it needs each weight's rows and columns, and ZeRO gives it a flat slice of them all",
    "adamw-8bit": "DeepSpeed does not support 8-bit state on its flat slices",
}


@dataclass(frozen=True, slots=True)
class RankState:
    """A `RankState` is the bytes that one rank holds besides activations."""

    weights: int
    gradients: int
    optimizer: int
    communication: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.communication


def rank_memory(
    shard: str | None,
    ranks: int,
    weights: Sequence[Weight],
    optimizer: str,
    accumulate: int,
    bucket_elements: int | None = None,
) -> Callable[[str, int], RankState]:
    """Return a function that gives what the fullest rank holds from the second step on.

    It takes the stage and the bytes of gradients made so far. For "optimizer" it gives the peak of `step()`. `weights`
    are in the model's order.
    """
    _check(shard, ranks, weights, optimizer, bucket_elements)
    if shard not in ZERO_STAGES:
        return _replicated(weights, optimizer, accumulate, buckets=shard == "ddp")
    zero = _Zero(weights, ranks, optimizer, bucket_elements or REDUCE_BUCKET_ELEMENTS)
    if shard == "zero3":
        return _zero3(zero)
    return _zero1(zero, accumulate) if shard == "zero1" else _zero2(zero, accumulate)


def assumptions(shard: str | None, bucket_elements: int | None = None) -> str:
    if shard == "ddp":
        return "DDP's buckets are a second copy of the gradients (gradient_as_bucket_view=False)"
    if shard not in ZERO_STAGES:
        return ""
    bucket = f"a reduce bucket of {bucket_elements or REDUCE_BUCKET_ELEMENTS:,} elements"
    last = f"up to {MAX_LIVE_ELEMENTS:,} parameters gathered" if shard == "zero3" else "no overlap_comm"
    return f"DeepSpeed with fp32 master weights, no offload, {bucket} and {last}"


def _check(
    shard: str | None, ranks: int, weights: Sequence[Weight], optimizer: str, bucket_elements: int | None
) -> None:
    if shard not in ZERO_STAGES:
        if bucket_elements is not None:
            raise UserError("The size of a bucket changes memory only under zero1, zero2 and zero3.")
        return
    if bucket_elements is not None and bucket_elements < 1:
        raise UserError(f"A reduce bucket needs at least one element, not {bucket_elements}.")
    if optimizer in NOT_UNDER_ZERO:
        raise BeyondPlan(f"{shard} cannot use {optimizer}: {NOT_UNDER_ZERO[optimizer]}. Use adamw, or ddp.")
    if not any(weight.elements for weight in trained(weights)):
        raise UserError(f"{shard} needs a trainable parameter, and this model has none.")
    if any(weight.element_bytes > FP32_BYTES for weight in trained(weights)):
        raise BeyondPlan(f"{shard} cannot train fp64 weights: DeepSpeed takes fp32, bf16 or fp16.")
    if shard == "zero3" and any(weight.element_bytes < HALF_BYTES and not weight.is_buffer for weight in weights):
        raise BeyondPlan("zero3 cannot be estimated for quantized weights. Use zero2, which keeps them whole.")


def _in_order(weights: Sequence[Weight]) -> Iterator[Weight]:
    """Yield every copy, block after block."""
    for copies, run in groupby(weights, lambda weight: weight.copies):
        yield from list(run) * copies


class _Backward:
    """This lists the gradients in the order in which backward makes them: the reverse of the model's."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.gradients = list(_in_order(trained(weights)))[::-1]
        self.made_bytes = list(running_totals(gradient.allocated_bytes for gradient in self.gradients))
        self.total_bytes = total_bytes(trained(weights))

    def latest(self, made_bytes: int) -> int:
        """Return the index of the newest gradient."""
        return min(bisect_left(self.made_bytes, made_bytes), len(self.gradients) - 1)

    def latest_bytes(self, made_bytes: int) -> int:
        """Return the newest gradient's size. It exists whole for a moment, even if it is then added to another."""
        return self.gradients[self.latest(made_bytes)].allocated_bytes if made_bytes and self.gradients else 0


def _replicated(
    weights: Sequence[Weight], optimizer: str, accumulate: int, buckets: bool
) -> Callable[[str, int], RankState]:
    backward = _Backward(weights)
    size, state, gradients = total_bytes(weights), state_bytes(optimizer, weights), backward.total_bytes
    communication = gradients if buckets else 0
    stepping = RankState(size, gradients, state + step_bytes(optimizer, weights), communication)

    def held(stage: str, made_bytes: int) -> RankState:
        if stage == "optimizer":
            return stepping
        kept = gradients + backward.latest_bytes(made_bytes) if accumulate > 1 else made_bytes
        return RankState(size, kept, state, communication)

    return held


class _Zero:
    """This holds the formulas that ZeRO's three stages share."""

    def __init__(self, weights: Sequence[Weight], ranks: int, optimizer: str, bucket_elements: int) -> None:
        self.ranks, self.optimizer, self.bucket_elements = ranks, optimizer, bucket_elements
        self.backward = _Backward(weights)
        self.sizes = [gradient.elements for gradient in self.backward.gradients]
        half = any(weight.element_bytes == HALF_BYTES and not weight.is_buffer for weight in weights)
        self.element_bytes = HALF_BYTES if half else FP32_BYTES
        # DeepSpeed casts fp32 adapters to the model's dtype.
        self.weights = [
            replace(weight, element_bytes=self.element_bytes) if weight.trainable else weight for weight in weights
        ]
        self.bucket_bytes = self.bytes_of(bucket_elements)
        self.share = self.slice_of(sum(self.sizes))

    def bytes_of(self, elements: int) -> int:
        return block_rounded(elements * self.element_bytes)

    def slice_of(self, elements: int) -> int:
        return -(-elements // self.ranks)

    def buckets(self, sizes: Sequence[int]) -> Iterator[tuple[int, int, int]]:
        """Yield each bucket's first element, its elements, and the index of the gradient at which it is reduced."""
        start = filled = 0
        for index, size in enumerate(sizes):
            if filled and filled + size > self.bucket_elements:
                yield start, filled, index
                start, filled = start + filled, 0
            filled += size
        yield start, filled, len(sizes) - 1

    def resting_bytes(self, groups: Sequence[int]) -> int:
        """Return the size of the master weights and their state."""
        masters = [Weight((elements,), FP32_BYTES, True) for elements in groups]
        return total_bytes(masters) + state_bytes(self.optimizer, masters)

    def update_bytes(self, elements: int) -> int:
        """Return the size of a flat slice's fp32 gradient and of the optimizer's temporaries."""
        master = Weight((elements,), FP32_BYTES, True)
        return master.allocated_bytes + step_bytes(self.optimizer, [master])

    def flattening_bytes(self, elements: int) -> int:
        """Return what it takes to join gradients into one tensor, and to make 16-bit ones fp32."""
        fp32_bytes = block_rounded(elements * FP32_BYTES) if self.element_bytes < FP32_BYTES else 0
        return self.bytes_of(elements) + fp32_bytes

    def owned_bytes(self) -> int:
        """Return the most gradients that a rank owns: whole ones, for each parameter that reaches into its slice."""
        ends = [0, *running_totals(reversed(self.sizes))]
        return self.bytes_of(
            max(
                ends[bisect_left(ends, min(start + self.share, ends[-1]))] - ends[bisect_left(ends, start + 1) - 1]
                for start in range(0, ends[-1], self.share)
            )
        )

    def flat_step(self) -> RankState:
        """Return the peak of a step of stage 1 or 2."""
        size, resting, owned = total_bytes(self.weights), self.resting_bytes([self.share]), self.owned_bytes()
        norm = min(max(self.sizes), self.share) * FP64_BYTES
        before = RankState(size, owned, resting + max(norm, self.flattening_bytes(self.share)), 0)
        gradient = block_rounded(self.share * FP32_BYTES)
        during = RankState(size, gradient, resting + self.update_bytes(self.share) - gradient, 0)
        return max(before, during, key=lambda held: held.total)


def _zero1(zero: _Zero, accumulate: int) -> Callable[[str, int], RankState]:
    """Model stage 1, where gradients stay whole until backward ends, and are then reduced through one bucket."""
    size, resting, stepping = total_bytes(zero.weights), zero.resting_bytes([zero.share]), zero.flat_step()
    whole = list(running_totals(map(zero.bytes_of, zero.sizes)))
    _, first_bucket, _ = next(zero.buckets(zero.sizes[::-1]))
    # Rank 0 makes room for its own gradients when only one bucket's worth have been freed.
    freed = zero.bytes_of(first_bucket) if first_bucket <= zero.bucket_elements else 0
    at_the_end = max(0, zero.owned_bytes() - freed)

    def held(stage: str, made_bytes: int) -> RankState:
        if stage == "optimizer":
            return stepping
        gradients = whole[-1] if accumulate > 1 else 0
        if not made_bytes:
            # The bucket is let go only after a reduction.
            return RankState(size, gradients, resting, zero.bucket_bytes if accumulate > 1 else 0)
        index = zero.backward.latest(made_bytes)
        adding = zero.bytes_of(zero.sizes[index]) if accumulate > 1 else 0
        reducing = at_the_end if index == len(whole) - 1 else 0
        return RankState(size, max(gradients, whole[index]) + max(adding, reducing), resting, zero.bucket_bytes)

    return held


def _zero2(zero: _Zero, accumulate: int) -> Callable[[str, int], RankState]:
    """Model stage 2, where gradients pass through one bucket as they come, and a rank keeps its own."""
    size, resting, stepping = total_bytes(zero.weights), zero.resting_bytes([zero.share]), zero.flat_step()
    owned = zero.owned_bytes()
    earlier = owned if accumulate > 1 else 0
    buckets = list(zero.buckets(zero.sizes))
    first_reduced = buckets[0][2]
    # A bucket that spans two ranks' slices is copied to be reduced.
    copies = _largest_so_far(
        len(zero.sizes),
        {
            index: zero.bytes_of(filled)
            for start, filled, index in buckets
            if start // zero.share != (start + filled - 1) // zero.share
        },
    )

    def held(stage: str, made_bytes: int) -> RankState:
        if stage == "optimizer":
            return stepping
        if not made_bytes:
            return RankState(size, earlier, resting, 0)
        index = zero.backward.latest(made_bytes)
        # With one bucket in all, its copy is gone before a rank's own gradients get their room.
        kept = owned if index >= first_reduced and len(buckets) > 1 else 0
        return RankState(
            size, earlier + kept + zero.bytes_of(zero.sizes[index]), resting, zero.bucket_bytes + copies[index]
        )

    return held


def _zero3(zero: _Zero) -> Callable[[str, int], RankState]:
    """Model stage 3, where each parameter is gathered ahead of its use, and the bucket and gradients always exist."""
    parameters = [weight for weight in _in_order(zero.weights) if not weight.is_buffer]
    small = [weight for weight in parameters if weight.elements <= PERSISTENT_ELEMENTS]
    size = (
        total_bytes([weight for weight in zero.weights if weight.is_buffer])
        + sum(block_rounded(zero.slice_of(weight.elements) * weight.element_bytes) for weight in parameters)
        + sum(weight.allocated_bytes for weight in small)
    )
    slices = [zero.slice_of(elements) for elements in reversed(zero.sizes)]
    groups = list(_sub_groups(slices))
    gradients, resting = zero.bytes_of(sum(slices)), zero.resting_bytes(groups)
    if zero.element_bytes == FP32_BYTES:
        # Unlike stages 1 and 2, it takes fp32 weights as their own masters.
        resting -= sum(map(zero.bytes_of, groups))
    temporaries = max(max(slices) * FP64_BYTES, zero.flattening_bytes(max(groups)), zero.update_bytes(max(groups)))
    stepping = RankState(size, gradients, resting + temporaries, zero.bucket_bytes)

    # Prefetching runs further ahead at every module, until it meets the limit or the end of the step.
    gathered = [weight.elements if weight.elements > PERSISTENT_ELEMENTS else 0 for weight in parameters]
    ahead = [zero.bytes_of(min(elements, MAX_LIVE_ELEMENTS)) for elements in running_totals(gathered)]
    to_come = [ahead_bytes for weight, ahead_bytes in zip(parameters, ahead, strict=True) if weight.trainable][::-1]
    # Parameters that were fetched together are copied out of one buffer.
    unpacking = zero.bytes_of(min(max(gathered) + PREFETCH_ELEMENTS, sum(gathered)))
    # Reduce-scatter takes a reordered copy of the bucket.
    copies = _largest_so_far(
        len(zero.sizes), {index: zero.bytes_of(filled) for _, filled, index in zero.buckets(zero.sizes)}
    )

    def held(stage: str, made_bytes: int) -> RankState:
        if stage == "optimizer":
            return stepping
        if not made_bytes:
            return RankState(size, gradients, resting, zero.bucket_bytes + ahead[-1] + unpacking * (stage == "forward"))
        index = zero.backward.latest(made_bytes)
        communication = zero.bucket_bytes + to_come[index] + copies[index]
        return RankState(size, gradients + zero.bytes_of(zero.sizes[index]), resting, communication)

    return held


def _sub_groups(slices: Sequence[int]) -> Iterator[int]:
    """Yield the elements of each flat tensor that stage 3 updates in turn."""
    filled = 0
    for elements in slices:
        filled += elements
        if filled >= SUB_GROUP_ELEMENTS:
            yield filled
            filled = 0
    if filled:
        yield filled


def _largest_so_far(count: int, sizes: dict[int, int]) -> list[int]:
    """Return the running maximum, so that a caller who samples moments cannot miss a brief copy."""
    return list(running_totals((sizes.get(index, 0) for index in range(count)), max))
