"""This module estimates each stage's peak, and says whether the step fits, how large it may be and what would help."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from itertools import islice, pairwise
from math import isqrt
from typing import Any

from tuiwatch.analysis.gpu_room import Allowance, allowance
from tuiwatch.commands.plan.building import BuiltModel
from tuiwatch.commands.plan.config import require
from tuiwatch.commands.plan.gpus import GpuRoom
from tuiwatch.commands.plan.quantization.formats import NF4_PARAMETER_BYTES, bitsandbytes_quantization
from tuiwatch.commands.plan.results import Change, Largest, Parts, Recipe, Training
from tuiwatch.commands.plan.training import sharding
from tuiwatch.commands.plan.training.optimizers import Weight
from tuiwatch.commands.plan.training.repeats import find_stacks
from tuiwatch.commands.plan.training.sharding import rank_memory
from tuiwatch.commands.plan.training.step import Step, trace_step
from tuiwatch.commands.plan.training.trace import PeakMoment
from tuiwatch.commands.plan.training.wrapping import can_checkpoint, keeps_block_inputs, language_head
from tuiwatch.errors import UserError

_LARGEST_VALUE = 10**8
_LONGEST_LEAP = 64
_GUESSES = 12
_FIRST_SEQ = 1024
_MOST_CHANGES = 3
_LORA_RANK = 16
_MORE_RANKS = (2, 4, 8, 16, 32, 64, 128, 256, 512)
_SHORTEST_SEQ = 128
# A trace takes a few tenths of a second, so a rough figure first rules out what is far off, and two are tried.
_TRACES_A_CHANGE = 2

_RoomOfRanks = Callable[[int], int]
"""This gives the bytes that each rank has, for a number of ranks."""

_MOST_NAMES = 4


class Estimator:
    """An `Estimator` traces steps of one model. Recipes that differ only after backward share a trace."""

    def __init__(
        self, built: BuiltModel, progress: Callable[[str], None] = lambda _: None, every_block: bool = False
    ) -> None:
        self.built, self._progress = built, progress
        self._stacks = [] if every_block else find_stacks(require("torch"), built.module)
        self._steps: dict[Recipe, Step] = {}

    def step(self, recipe: Recipe) -> Step:
        traced = replace(recipe, optimizer="adamw", accumulate=1, bucket=None)
        traced = traced if recipe.is_fsdp else replace(traced, shard=None, ranks=1)
        if traced not in self._steps:
            tokens = f" of {recipe.seq:,} tokens" if recipe.seq else ""
            self._progress(f"Tracing step {len(self._steps) + 1}: a batch of {recipe.batch or 1:,}{tokens}")
            self._steps[traced] = trace_step(self.built, traced, self._stacks)
        return self._steps[traced]

    def stages(self, recipe: Recipe) -> dict[str, Parts]:
        step = self.step(recipe)
        return stage_peaks(step.moments, step.weights, step.workspace_bytes, recipe)

    def peak_bytes(self, recipe: Recipe) -> int:
        return _peak_bytes(self.stages(recipe))


def _peak_bytes(stages: Mapping[str, Parts]) -> int:
    return max(parts.total for parts in stages.values())


def _activations_bytes(stages: Mapping[str, Parts]) -> int:
    return max(parts.activations for parts in stages.values())


def _allowance(stages: Mapping[str, Parts], recipe: Recipe) -> Allowance:
    return allowance(_peak_bytes(stages), recipe.ranks, _activations_bytes(stages))


def _fits(stages: Mapping[str, Parts], recipe: Recipe, room_bytes: int) -> bool:
    return _peak_bytes(stages) + _allowance(stages, recipe).bytes <= room_bytes


def stage_peaks(
    moments: Sequence[PeakMoment], weights: Sequence[Weight], workspace_bytes: int, recipe: Recipe
) -> dict[str, Parts]:
    # FSDP has run for real, so the weights are its shards and the moments have its buffers.
    shard, ranks = (None, 1) if recipe.is_fsdp else (recipe.shard, recipe.ranks)
    held_at = rank_memory(shard, ranks, weights, recipe.optimizer, recipe.accumulate, recipe.bucket)
    peaks: dict[str, Parts] = {}
    for moment in moments:
        held = held_at(moment.stage, moment.gradients)
        activations, communication = moment.activations + workspace_bytes, moment.communication + held.communication
        parts = Parts(held.weights, held.gradients, held.optimizer, activations, communication)
        if moment.stage not in peaks or parts.total > peaks[moment.stage].total:
            peaks[moment.stage] = parts
    return peaks


def freeze_untrained(module: Any, step: Step, recipe: Recipe) -> None:
    """Freeze what the step did not train, so that the layer map calls trainable only what was counted so."""
    trained = set(map(_in_any_block, step.trained))
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(not recipe.lora and _in_any_block(name) in trained)


def untrained_notes(module: Any, step: Step) -> Iterator[str]:
    reached = {prefix for name in step.trained for prefix in _prefixes(name)}
    outermost = (next(prefix for prefix in _prefixes(name) if prefix not in reached) for name in step.unused)
    if names := list(dict.fromkeys(map(_in_any_block, outermost))):
        listed = ", ".join(names[:_MOST_NAMES]) + (", …" if len(names) > _MOST_NAMES else "")
        note = f"Counted as frozen, since the batch does not reach them: {listed}."
        if hasattr(getattr(module, "config", None), "vision_config"):
            note += (
                " The batch is text alone. Count an image's tokens in --seq; the tower's own activations come on top."
            )
        yield note


def _in_any_block(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def _prefixes(name: str) -> Iterator[str]:
    words = name.split(".")
    return (".".join(words[: end + 1]) for end in range(len(words)))


def _assumptions(built: BuiltModel, recipe: Recipe) -> tuple[str, ...]:
    """Name each choice that moves the estimate, with the option that changes it."""
    return (*_weight_assumptions(built, recipe), *_step_assumptions(built, recipe), *_sharding_assumptions(recipe))


def _weight_assumptions(built: BuiltModel, recipe: Recipe) -> Iterator[str]:
    dtypes = (each.dtype for each in built.module.parameters() if each.is_floating_point())
    dtype = str(next(dtypes, "float32")).removeprefix("torch.")
    if not (stored := built.quantization):
        yield f"{dtype} weights (--dtype)"
    else:
        yield stored.description + " (--no-double-quant)" * (stored == bitsandbytes_quantization("nf4"))
        yield "other weights upcast to float32" if recipe.upcast else f"other weights in {dtype}, no upcast (--upcast)"
    if recipe.lora:
        yield f"LoRA of rank {recipe.lora} on {recipe.lora_targets} (--lora-targets)"
        is_cast = recipe.shard in sharding.ZERO_STAGES
        yield "adapters cast to the weights' dtype" if is_cast else f"{recipe.lora_dtype} adapters (--lora-dtype)"
        yield f"dropout {recipe.lora_dropout:g} (--lora-dropout)"


def _step_assumptions(built: BuiltModel, recipe: Recipe) -> Iterator[str]:
    if recipe.loss == "chunked":
        yield "a chunked loss, which never holds all the logits (--loss)"
    elif language_head(built.module) is not None:
        yield "a full loss over all the logits, unlike TRL's SFTTrainer and Liger (--loss chunked)"
    yield f"{recipe.optimizer} (--optimizer)"
    yield f"autocast to {recipe.autocast}" if recipe.autocast else "no autocast (--autocast)"
    if recipe.checkpointing or recipe.selective_checkpointing:
        yield "checkpointing" if recipe.checkpointing else "selective checkpointing"
    else:
        yield "no checkpointing (--checkpointing)"
    yield f"{recipe.accumulate} batches a step" if recipe.accumulate > 1 else "no accumulation (--accumulate)"


def _sharding_assumptions(recipe: Recipe) -> Iterator[str]:
    if recipe.is_fsdp:
        units = f"FSDP{1 if recipe.shard == 'fsdp1' else 2} with a unit a block"
        yield units + (f", gathered and reduced in {recipe.autocast}" if recipe.autocast else "")
        if keeps_block_inputs(recipe):
            yield "reentrant checkpoints around those units, as in transformers 4.48 (for version 5, --shard fsdp)"
    elif recipe.shard:
        yield sharding.assumptions(recipe.shard, recipe.bucket) + " (--bucket)" * (recipe.shard != "ddp")


def largest_within(peak_of: Callable[[int], int], limit_bytes: int, first: int, most: int = _LARGEST_VALUE) -> int:
    """Return the largest value whose peak is within the limit, or 0 if even 1 is too much.

    A peak is the highest of several straight lines, so two values on one line tell the answer.
    """
    peaks: dict[int, int] = {}
    value = min(first, most)
    while True:
        peaks[value] = peak_of(value)
        low = max((each for each in peaks if peaks[each] <= limit_bytes), default=0)
        high = min((each for each in peaks if peaks[each] > limit_bytes), default=most + 1)
        if low + 1 >= high:
            return low
        # Beyond two values on one side of the limit, the peak is on their line or above it.
        bounds = [
            one + (limit_bytes - peaks[one]) * (other - one) // (peaks[other] - peaks[one])
            for one, other in pairwise(sorted(peaks))
            if one != low and peaks[other] > peaks[one]
        ]
        guess = min(bounds, default=high)
        if high > most:
            guess = min(guess, low * (_LONGEST_LEAP if len(peaks) > 1 else 8))
        elif len(peaks) >= _GUESSES:
            guess = (low + high) // 2
        elif guess > high or not bounds:
            guess = isqrt(low * high)
        value = max(low + 1, min(high - 1, guess))


def _changes_that_fit(estimator: Estimator, given: Recipe, room: _RoomOfRanks, gpus: int) -> tuple[Change, ...]:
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
        saving = _with_the_same_result(estimator, recipe)
        return [each for other in saving for each in _with_either_loss(estimator, other)]

    built, gpus = estimator.built, max(gpus, given.ranks)
    can_shard = gpus > 1 and given.shard not in ("fsdp", "zero3")
    is_fp32 = any(str(each.dtype) == "torch.float32" for each in islice(built.module.parameters(), 1))
    halved = replace(given, dtype="bfloat16") if is_fp32 and not built.quantization else given
    yield list(_with_either_loss(estimator, given))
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


def _with_either_loss(estimator: Estimator, recipe: Recipe) -> Iterator[Recipe]:
    yield recipe
    if recipe.loss == "full" and language_head(estimator.built.module) is not None:
        yield replace(recipe, loss="chunked")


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
            if _fits(estimator.stages(recipe), recipe, room(recipe.ranks)):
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
        return _fits(stage_peaks(scaled, weights, gathered_bytes, recipe), recipe, room_bytes)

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


def plan_training(estimator: Estimator, recipe: Recipe, rooms: Sequence[GpuRoom], largest_of: str | None) -> Training:
    by_room = sorted((index for index, room in enumerate(rooms) if room.free_bytes), key=lambda n: -rooms[n].free_bytes)
    by_room = by_room or list(range(len(rooms)))

    def smallest(ranks: int) -> int:
        """Return the index of the smallest GPU used. Ranks beyond the given GPUs are taken to have ones like them."""
        return min(by_room[:ranks], key=lambda index: rooms[index].free_bytes)

    def room(ranks: int) -> int:
        return rooms[smallest(ranks)].free_bytes

    largest = _largest(estimator, recipe, largest_of, room(recipe.ranks)) if largest_of else None
    if largest:
        # If none fits, the changes that would help are those for a size worth training at.
        least = min(_FIRST_SEQ, estimator.built.positions or _FIRST_SEQ) if largest.of == "seq" else 1
        recipe = _with_size(recipe, largest.of, largest.value or least)
    step, stages = estimator.step(recipe), estimator.stages(recipe)
    extra = _allowance(stages, recipe)
    verdict = extra.verdict(room(recipe.ranks) - _peak_bytes(stages)) if rooms else None
    return Training(
        recipe,
        stages,
        step.input_shape,
        step.trainable_parameters,
        _assumptions(estimator.built, recipe),
        f"cuda:{smallest(recipe.ranks)}" if rooms else None,
        room(recipe.ranks) if rooms else None,
        extra.context_bytes,
        extra.nccl_bytes,
        extra.least_cache_bytes,
        extra.cache_bytes,
        verdict,
        largest,
        _changes_that_fit(estimator, recipe, room, len(by_room)) if verdict not in (None, "fits") else (),
    )


def _largest(estimator: Estimator, recipe: Recipe, name: str, room_bytes: int) -> Largest:
    def excess_bytes(value: int) -> int:
        """Return the activations beyond the most that would fit. Unlike the allowance, these grow on straight lines."""
        stages = estimator.stages(_with_size(recipe, name, value))
        others_bytes = _peak_bytes(stages) - _activations_bytes(stages)

        def is_too_much(size_bytes: int) -> bool:
            peak_bytes = others_bytes + size_bytes
            return peak_bytes + allowance(peak_bytes, recipe.ranks, size_bytes).bytes > room_bytes

        return _activations_bytes(stages) + 1 - bisect_left(range(room_bytes), True, key=is_too_much)

    first, most = (_FIRST_SEQ, estimator.built.positions or _LARGEST_VALUE) if name == "seq" else (2, _LARGEST_VALUE)
    value = largest_within(excess_bytes, 0, first, most)
    return Largest(name, value, value == most)


def _with_size(recipe: Recipe, name: str, value: int) -> Recipe:
    return replace(recipe, batch=value) if name == "batch" else replace(recipe, seq=value)
