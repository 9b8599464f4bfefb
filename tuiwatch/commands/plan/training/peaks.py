"""This module traces a recipe's step, and gives each stage's peak with its parts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tuiwatch.analysis.gpu_room import Allowance, allowance
from tuiwatch.commands.plan.building import BuiltModel
from tuiwatch.commands.plan.config import require
from tuiwatch.commands.plan.results import Parts, Recipe
from tuiwatch.commands.plan.training.optimizers import Weight
from tuiwatch.commands.plan.training.repeats import find_stacks
from tuiwatch.commands.plan.training.sharding import rank_memory
from tuiwatch.commands.plan.training.step import Step, trace_step
from tuiwatch.commands.plan.training.trace import PeakMoment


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
        return highest_bytes(self.stages(recipe))


def highest_bytes(stages: Mapping[str, Parts]) -> int:
    return max(parts.total for parts in stages.values())


def activations_bytes(stages: Mapping[str, Parts]) -> int:
    return max(parts.activations for parts in stages.values())


def allowance_for(stages: Mapping[str, Parts], recipe: Recipe) -> Allowance:
    return allowance(highest_bytes(stages), recipe.ranks, activations_bytes(stages))


def fits(stages: Mapping[str, Parts], recipe: Recipe, room_bytes: int) -> bool:
    return allowance_for(stages, recipe).verdict(room_bytes - highest_bytes(stages)) == "fits"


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
