"""The few changes that would make a step fit, the least intrusive first."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields, replace
from itertools import islice

from tuiwatch.analysis.allowance import judge
from tuiwatch.errors import UserError
from tuiwatch.model.plan import Change, Recipe
from tuiwatch.plan.training.checkpointing import can_checkpoint
from tuiwatch.plan.training.estimate import Estimator, stage_peaks
from tuiwatch.plan.training.moments import Moment
from tuiwatch.plan.training.optimizers import Weight

_MOST_CHANGES = 3
_LORA_RANK = 16
_MORE_RANKS = (2, 4, 8, 16, 32, 64, 128, 256, 512)
_SHORTEST_SEQ = 128
_NF4_BYTES = 0.516
# A trace takes a few tenths of a second, so a rough figure first rules out what is far off, and two are tried.
_TRACES_A_CHANGE = 2

Room = Callable[[int], int]
"""What each of so many ranks has."""


def changes(estimator: Estimator, given: Recipe, room: Room, gpus: int) -> tuple[Change, ...]:
    """Each is traced, so its figure is what its options give."""
    found = (_first_that_fits(estimator, given, method, room) for method in _methods(estimator, given, gpus))
    return tuple(islice(filter(None, found), _MOST_CHANGES))


def _methods(estimator: Estimator, given: Recipe, gpus: int) -> Iterator[list[Recipe]]:
    """First what leaves the result as it is, then what trains otherwise, and last what takes more GPUs or less text."""

    def gently(recipe: Recipe) -> list[Recipe]:
        return list(_with_the_same_result(estimator, recipe))

    yield gently(given)
    is_sharded = given.shard in ("fsdp", "zero3")
    if not is_sharded and max(gpus, given.ranks) > 1:
        yield gently(_sharded(given, max(gpus, given.ranks)))
    if given.optimizer.startswith("adam") and not given.lora and given.shard in (None, "ddp"):
        yield gently(replace(given, optimizer="adamw-8bit")) if given.optimizer != "adamw-8bit" else []
    if hasattr(estimator.built.module, "config"):
        adapted = replace(given, lora=given.lora or _LORA_RANK)
        yield [] if given.lora else gently(adapted)
        yield [] if estimator.built.quantization else gently(replace(adapted, quantize="nf4"))
    more = [ranks for ranks in _MORE_RANKS if ranks > max(gpus, given.ranks)]
    yield [recipe for ranks in more for recipe in gently(_sharded(given, ranks))]
    if given.seq:
        lengths = (given.seq >> halvings for halvings in range(1, (given.seq // _SHORTEST_SEQ).bit_length()))
        yield [recipe for seq in lengths for recipe in gently(replace(given, seq=seq))]


def _sharded(recipe: Recipe, ranks: int) -> Recipe:
    return replace(recipe, shard="fsdp", ranks=ranks, bucket=None)


def _with_the_same_result(estimator: Estimator, recipe: Recipe) -> Iterator[Recipe]:
    """Ever more thrifty: a fused optimizer, checkpointing, and the batch in several parts."""
    yield recipe
    if recipe.optimizer == "adamw" and not recipe.lora:
        yield (recipe := replace(recipe, optimizer="adamw-fused"))
    if not recipe.checkpointing and can_checkpoint(estimator.built.module):
        yield (recipe := replace(recipe, checkpointing=True, selective_checkpointing=False))
    batch, accumulate = recipe.batch or 1, recipe.accumulate
    for parts in (*(parts for parts in range(2, min(batch, 1025)) if batch % parts == 0), batch)[: batch - 1]:
        yield replace(recipe, batch=batch // parts, accumulate=accumulate * parts)


def _first_that_fits(estimator: Estimator, given: Recipe, recipes: list[Recipe], room: Room) -> Change | None:
    def fits(peak_bytes: int, recipe: Recipe) -> bool:
        return judge(peak_bytes, room(recipe.ranks), recipe.ranks) == "fits"

    # A change that this model cannot take is no way forward.
    with suppress(UserError):
        hopeful = (each for each in recipes if each != given and _may_fit(estimator, given, each, fits))
        for recipe in islice(hopeful, _TRACES_A_CHANGE):
            if fits(peak_bytes := estimator.peak_bytes(recipe), recipe):
                return Change(_options(given, recipe), peak_bytes, estimator.step(recipe).notes)
    return None


def _may_fit(estimator: Estimator, given: Recipe, recipe: Recipe, fits: Callable[[int, Recipe], bool]) -> bool:
    """By a rough figure from a trace that is at hand, or that the other changes will share."""
    weights = [_roughly(weight, given, recipe) for weight in estimator.step(given).weights]
    kept = 0 if recipe.lora and not given.lora else (given.ranks if given.shard == "fsdp" else 1)
    share = kept / (recipe.ranks if recipe.shard == "fsdp" else 1)
    scale = (recipe.batch or 1) * (recipe.seq or 1) / ((given.batch or 1) * (given.seq or 1))
    # FSDP holds what is outside the blocks and about three blocks whole, which a trace without it lacks.
    whole = estimator.step(given).weights if recipe.shard == "fsdp" != given.shard else []
    gathered_bytes = sum(weight.allocated_bytes for weight in whole)

    def peak_bytes(moments: list[Moment], scale: float) -> int:
        scaled = [
            each._replace(activations=int(each.activations * scale), gradients=int(each.gradients * share))
            for each in moments
        ]
        return max(parts.total for parts in stage_peaks(scaled, weights, gathered_bytes, recipe).values())

    like = replace(given, checkpointing=recipe.checkpointing, selective_checkpointing=recipe.selective_checkpointing)
    return fits(peak_bytes(estimator.step(given).moments[-1:], 0), recipe) and fits(
        peak_bytes(estimator.step(like).moments, scale), recipe
    )


def _roughly(weight: Weight, given: Recipe, recipe: Recipe) -> Weight:
    share = (given.ranks if given.shard == "fsdp" else 1) / (recipe.ranks if recipe.shard == "fsdp" else 1)
    if recipe.quantize and len(weight.shape) > 1 and (weight.copies > 1 or not given.lora):
        share *= _NF4_BYTES / weight.element_bytes
    shape = weight.shape if share == 1 else (int(weight.elements * share),)
    return replace(weight, shape=shape, trainable=weight.trainable and recipe.lora == given.lora)


def _options(given: Recipe, recipe: Recipe) -> str:
    names = (each.name for each in fields(Recipe) if getattr(recipe, each.name) != getattr(given, each.name))
    values = ((name, getattr(recipe, name)) for name in names)
    return " ".join(f"--{name}" if value is True else f"--{name} {value}" for name, value in values if value)
