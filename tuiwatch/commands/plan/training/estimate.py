"""This module says whether a training step fits the GPUs, and how large it may be."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from math import isqrt

from tuiwatch.analysis.gpu_room import allowance
from tuiwatch.commands.plan.gpus import GpuRoom
from tuiwatch.commands.plan.results import Largest, Recipe, Training
from tuiwatch.commands.plan.training.assumptions import assumptions
from tuiwatch.commands.plan.training.changes import changes_that_fit
from tuiwatch.commands.plan.training.peaks import Estimator, activations_bytes, allowance_for, highest_bytes

_LARGEST_VALUE = 10**8
_LONGEST_LEAP = 64
_GUESSES = 12
_FIRST_SEQ = 1024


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
    extra = allowance_for(stages, recipe)
    verdict = extra.verdict(room(recipe.ranks) - highest_bytes(stages)) if rooms else None
    return Training(
        recipe,
        stages,
        step.input_shape,
        step.trainable_parameters,
        assumptions(estimator.built, recipe),
        f"cuda:{smallest(recipe.ranks)}" if rooms else None,
        room(recipe.ranks) if rooms else None,
        extra.context_bytes,
        extra.nccl_bytes,
        extra.least_cache_bytes,
        extra.cache_bytes,
        verdict,
        largest,
        changes_that_fit(estimator, recipe, room, len(by_room)) if verdict not in (None, "fits") else (),
    )


def _largest(estimator: Estimator, recipe: Recipe, name: str, room_bytes: int) -> Largest:
    def excess_bytes(value: int) -> int:
        """Return the activations beyond the most that would fit. Unlike the allowance, these grow on straight lines."""
        stages = estimator.stages(_with_size(recipe, name, value))
        others_bytes = highest_bytes(stages) - activations_bytes(stages)

        def is_too_much(size_bytes: int) -> bool:
            peak_bytes = others_bytes + size_bytes
            return peak_bytes + allowance(peak_bytes, recipe.ranks, size_bytes).bytes > room_bytes

        return activations_bytes(stages) + 1 - bisect_left(range(room_bytes), True, key=is_too_much)

    first, most = (_FIRST_SEQ, estimator.built.positions or _LARGEST_VALUE) if name == "seq" else (2, _LARGEST_VALUE)
    value = largest_within(excess_bytes, 0, first, most)
    return Largest(name, value, value == most)


def _with_size(recipe: Recipe, name: str, value: int) -> Recipe:
    return replace(recipe, batch=value) if name == "batch" else replace(recipe, seq=value)
