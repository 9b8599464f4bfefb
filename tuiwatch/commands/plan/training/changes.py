"""This module looks for the least intrusive changes of options with which a step would fit."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import islice

from tuiwatch.commands.plan.quantization.formats import NF4_PARAMETER_BYTES
from tuiwatch.commands.plan.results import Change, Recipe
from tuiwatch.commands.plan.training.optimizers import Weight
from tuiwatch.commands.plan.training.peaks import Estimator, fits, stage_peaks
from tuiwatch.commands.plan.training.trace import PeakMoment
from tuiwatch.commands.plan.training.wrapping import can_checkpoint, why_no_chunked_loss
from tuiwatch.errors import UserError

_MOST_CHANGES = 3
_LORA_RANK = 16
_MORE_RANKS = (2, 4, 8, 16, 32, 64, 128, 256, 512)
_SHORTEST_SEQ = 128
# A trace takes a few tenths of a second, so a rough figure first rules out what is far off, and two are tried.
_TRACES_A_CHANGE = 2

_RoomOfRanks = Callable[[int], int]
"""This gives the bytes that each rank has, for a number of ranks."""


def changes_that_fit(estimator: Estimator, given: Recipe, room: _RoomOfRanks, gpus: int) -> tuple[Change, ...]:
    """Return a few changes that make the step fit. Each is traced, so its figure is what its options give."""
    found: list[Change] = []
    needed: list[set[str]] = []
    for recipes in _recipes_to_try(estimator, given, gpus):
        # What only adds to an earlier change is no other way.
        others = [each for each in recipes if not any(names <= _changed(given, each).keys() for names in needed)]
        if len(found) < _MOST_CHANGES and (recipe := _first_that_fits(estimator, given, others, room)):
            found.append(Change(_flags(given, recipe), estimator.peak_bytes(recipe), estimator.step(recipe).notes))
            needed.append(set(_changed(given, recipe)))
    return tuple(found)


def _recipes_to_try(estimator: Estimator, given: Recipe, gpus: int) -> Iterator[list[Recipe]]:
    """Yield first what keeps the result, then what trains otherwise, and last what takes more GPUs or less text."""

    def with_savings(recipe: Recipe) -> list[Recipe]:
        return [replace(each, loss=loss) for each in _with_the_same_result(estimator, recipe) for loss in losses]

    built, gpus = estimator.built, max(gpus, given.ranks)
    can_chunk = given.loss == "full" and not why_no_chunked_loss(built.module, given)
    losses = ("full", "chunked") if can_chunk else (given.loss,)
    can_shard = gpus > 1 and given.shard != "fsdp"
    is_fp32 = any(str(each.dtype) == "torch.float32" for each in islice(built.module.parameters(), 1))
    halved = replace(given, dtype="bfloat16") if is_fp32 and not built.quantization else given
    yield [replace(given, loss=loss) for loss in losses]
    yield with_savings(given)
    yield with_savings(_sharded(given, gpus)) if can_shard else []
    yield with_savings(halved) if halved != given else []
    if given.optimizer in ("adam", "adamw", "adamw-fused") and not given.lora and given.shard in (None, "ddp"):
        yield with_savings(replace(halved, optimizer="adamw-8bit"))
    if hasattr(built.module, "config"):
        adapted = replace(halved, lora=given.lora or _LORA_RANK)
        yield [] if given.lora else with_savings(adapted) + with_savings(_sharded(adapted, gpus)) * can_shard
        yield [] if built.quantization else with_savings(replace(adapted, quantize="nf4"))
    more = [ranks for ranks in _MORE_RANKS if ranks > gpus]
    yield [recipe for ranks in more for recipe in with_savings(_sharded(given, ranks))]
    if given.seq:
        lengths = (given.seq >> halvings for halvings in range(1, (given.seq // _SHORTEST_SEQ).bit_length()))
        yield [recipe for seq in lengths for recipe in with_savings(replace(given, seq=seq))]


def _sharded(recipe: Recipe, ranks: int) -> Recipe:
    return replace(recipe, shard="fsdp", ranks=ranks, bucket=None)


def _with_the_same_result(estimator: Estimator, recipe: Recipe) -> Iterator[Recipe]:
    """Yield the recipe, and then add in turn a fused optimizer, checkpointing, and the batch in several parts."""
    yield recipe
    if recipe.optimizer == "adamw" and not recipe.lora:
        yield (recipe := replace(recipe, optimizer="adamw-fused"))
    if not recipe.checkpointing and can_checkpoint(estimator.built.module):
        yield (recipe := replace(recipe, checkpointing=True, selective_checkpointing=False))
    batch, accumulate = recipe.batch or 1, recipe.accumulate
    for parts in (*(parts for parts in range(2, min(batch, 1025)) if batch % parts == 0), batch)[: batch - 1]:
        yield replace(recipe, batch=batch // parts, accumulate=accumulate * parts)


def _first_that_fits(estimator: Estimator, given: Recipe, recipes: list[Recipe], room: _RoomOfRanks) -> Recipe | None:
    # A change that this model cannot take is no way forward.
    with suppress(UserError):
        hopeful = (each for each in recipes if each != given and _may_fit(estimator, given, each, room(each.ranks)))
        for recipe in islice(hopeful, _TRACES_A_CHANGE):
            if fits(estimator.stages(recipe), recipe, room(recipe.ranks)):
                return recipe
    return None


def _may_fit(estimator: Estimator, given: Recipe, recipe: Recipe, room_bytes: int) -> bool:
    """Judge by a rough figure, from a trace that is at hand or that the other changes will share."""
    weights = [_rough_weight(weight, given, recipe) for weight in estimator.step(given).weights]
    kept = 0 if recipe.lora and not given.lora else given.fsdp_ranks
    share = kept / recipe.fsdp_ranks
    scale = (recipe.batch or 1) * (recipe.seq or 1) / ((given.batch or 1) * (given.seq or 1))
    scale, share = (scale / 2, share / 2) if recipe.dtype else (scale, share)
    # FSDP holds what is outside the blocks and about three blocks whole, which a trace without it lacks.
    whole = estimator.step(given).weights if recipe.is_fsdp and not given.is_fsdp else []
    gathered_bytes = sum(weight.allocated_bytes for weight in whole)

    def would_fit(moments: list[PeakMoment], scale: float) -> bool:
        scaled = [
            each._replace(activations=int(each.activations * scale), gradients=int(each.gradients * share))
            for each in moments
        ]
        return fits(stage_peaks(scaled, weights, gathered_bytes, recipe), recipe, room_bytes)

    like = replace(given, checkpointing=recipe.checkpointing, selective_checkpointing=recipe.selective_checkpointing)
    like = replace(like, loss=recipe.loss, shard=recipe.shard if given.is_fsdp else given.shard)
    return would_fit(estimator.step(given).moments[-1:], 0) and would_fit(estimator.step(like).moments, scale)


def _rough_weight(weight: Weight, given: Recipe, recipe: Recipe) -> Weight:
    share = given.fsdp_ranks / recipe.fsdp_ranks
    if recipe.quantize and len(weight.shape) == 2 and (weight.copies > 1 or not given.lora):
        share *= NF4_PARAMETER_BYTES / weight.element_bytes
    elif recipe.dtype:
        share /= 2
    shape = weight.shape if share == 1 else (int(weight.elements * share),)
    return replace(weight, shape=shape, trainable=weight.trainable and recipe.lora == given.lora)


def _changed(given: Recipe, recipe: Recipe) -> dict[str, object]:
    return {name: value for name, value in asdict(recipe).items() if value != getattr(given, name)}


def _flags(given: Recipe, recipe: Recipe) -> str:
    changed = {f"--{name.replace('_', '-')}": value for name, value in _changed(given, recipe).items()}
    added = " ".join(flag if value is True else f"{flag} {value}" for flag, value in changed.items() if value)
    return " and no ".join([added, *(flag for flag, value in changed.items() if not value)])
