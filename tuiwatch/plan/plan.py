"""A model's map, placement and training estimate, put together."""

import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from typing import Any

from tuiwatch.analysis.visible_gpus import CONTEXT_BYTES
from tuiwatch.hook.models.layers import map_alone
from tuiwatch.model.plan import Plan, Training
from tuiwatch.plan import internals
from tuiwatch.plan.building import Built, build
from tuiwatch.plan.errors import blamed, require
from tuiwatch.plan.gpus import GpuMemory
from tuiwatch.plan.training.recipe import Recipe
from tuiwatch.plan.structure import blocks
from tuiwatch.plan.training.estimate import estimate

_UNPLACED = "unplaced"


def plan_model(
    model: str, dtype: str | None, rooms: Sequence[GpuMemory], recipe: Recipe | None, *, trust_remote_code: bool
) -> Plan:
    # With no GPU in sight, neither a library nor the user's code can open a context.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # The libraries warn of the GPUs that they cannot see, and log the tracebacks of errors that they also raise.
    logging.disable(logging.ERROR)
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with _uncollected():
                built = build(model, dtype, trust_remote_code)
            return make_plan(built, rooms, recipe)
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def _uncollected() -> Iterator[None]:
    """The libraries' imports make objects that never die, and which the collector would scan again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def make_plan(built: Built, rooms: Sequence[GpuMemory], recipe: Recipe | None = None) -> Plan:
    torch = require("torch")
    places = device_map(built.module, rooms) if rooms else None
    built.module.hf_device_map = {"": _UNPLACED} if places is None else places
    with blamed(f"cannot map {type(built.module).__name__}"):
        model = map_alone(torch, built.module)
    del built.module.hf_device_map
    limits = {f"cuda:{index}": room.weights_bytes for index, room in enumerate(rooms)}
    plan = Plan(model, limits, places, None, built.notes)
    return _with_training(plan, built, rooms, recipe) if recipe else plan


def _with_training(plan: Plan, built: Built, rooms: Sequence[GpuMemory], recipe: Recipe) -> Plan:
    result = estimate(built, recipe)
    free = {device: room.free_bytes for device, room in zip(plan.limits, rooms, strict=True)}
    device = max(free, key=free.__getitem__, default=None)
    choices = recipe.optimizer, recipe.autocast, recipe.checkpointing
    room_bytes = free[device] if device else None
    training = Training(result.peak_bytes, result.input_shape, *choices, device, room_bytes, CONTEXT_BYTES)
    guess = ("The model reads tensors' values, which were taken as 0: a real step may branch otherwise.",)
    return replace(plan, training=training, notes=plan.notes + (guess if result.guessed else ()))


_UNLIMITED_BYTES = 1 << 62


def device_map(module: Any, rooms: Sequence[GpuMemory]) -> dict[str, int | str]:
    """As `device_map="auto"`: balanced over the GPUs, with the CPU for what is left."""
    torch, accelerate = require("torch"), require("accelerate")
    # A block's residual sum needs both ends on one device.
    whole = internals.no_split_classes(module) or sorted(
        {type(block).__name__ for block in blocks(torch, module)} - {"Sequential"}
    )
    limits: dict[int | str, int] = {index: room.weights_bytes for index, room in enumerate(rooms) if room.weights_bytes}
    several = len(limits) > 1
    limits["cpu"] = _UNLIMITED_BYTES
    with blamed(f"accelerate cannot place {type(module).__name__}"):
        if several:
            limits = accelerate.utils.get_balanced_memory(module, limits, no_split_module_classes=whole)
        return dict(accelerate.infer_auto_device_map(module, limits, no_split_module_classes=whole))
