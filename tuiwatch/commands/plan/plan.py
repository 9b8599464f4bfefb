"""This module puts a plan together: the model's map, its placement, and the estimate for training or serving it."""

import atexit
import gc
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial

from tuiwatch.commands.plan.building import BuiltModel, build
from tuiwatch.commands.plan.config import MissingLibrary, as_user_error, install_command, require
from tuiwatch.commands.plan.environment import plan_in_environment
from tuiwatch.commands.plan.gpus import GpuRoom, device_map, undivided_device_map
from tuiwatch.commands.plan.results import Plan, Recipe, ServingOptions, Training
from tuiwatch.commands.plan.serving.estimate import estimate_serving
from tuiwatch.commands.plan.training.assumptions import freeze_untrained, untrained_notes
from tuiwatch.commands.plan.training.estimate import plan_training
from tuiwatch.commands.plan.training.peaks import Estimator
from tuiwatch.commands.plan.training.wrapping import check_targets
from tuiwatch.errors import UserError
from tuiwatch.hook.models.layers import map_alone

_UNPLACED = "unplaced"
_GUESSED = "The model reads tensors' values, which were taken as 0: a real step may branch otherwise."


@dataclass(frozen=True, slots=True)
class PlanRequest:
    model: str
    rooms: Sequence[GpuRoom]
    dtype: str | None = None
    trust_remote_code: bool = False
    quantize: str | None = None
    double_quant: bool = True
    recipe: Recipe | None = None
    largest: str | None = None
    serving: ServingOptions | None = None


def plan_model(request: PlanRequest, progress: Callable[[str], None] = lambda _: None) -> Plan:
    is_function = request.model.rpartition(":")[0].endswith(".py")
    libraries = ["torch"] if is_function else ["torch", "transformers", "huggingface_hub"]
    runs_own_code = is_function or request.trust_remote_code
    return plan_in_environment(partial(_plan_here, request), progress, libraries, runs_own_code)


def _plan_here(request: PlanRequest, progress: Callable[[str], None]) -> Plan:
    # With no GPU in sight, neither a library nor the user's code can open a context.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # The libraries warn of the GPUs that they cannot see, and log the tracebacks of errors that they also raise.
    logging.disable(logging.ERROR)
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            progress("Loading PyTorch, and building the model without its weights")
            with _without_garbage_collection():
                built = build(
                    request.model, request.dtype, request.trust_remote_code, request.quantize, request.double_quant
                )
            return _plan_of(built, request, progress)
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause garbage collection, which would scan the libraries' long-lived objects again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        # Triton prints pages of warnings about leaks if its objects are still frozen when Python ends.
        atexit.register(gc.unfreeze)
        gc.enable()


def _plan_of(built: BuiltModel, request: PlanRequest, progress: Callable[[str], None]) -> Plan:
    rooms = request.rooms
    training, notes = _training(built, request.recipe, request, progress) if request.recipe else (None, [])
    serving = estimate_serving(built, request.serving, rooms) if request.serving else None
    progress("Placing the layers")
    try:
        places = device_map(built.module, rooms) if rooms else None
    except MissingLibrary:
        places = undivided_device_map(built.module, rooms)
        if places is None and not (training or serving):
            raise
        notes.append(f"The model is kept whole, since dividing it needs accelerate: {install_command('accelerate')}")
    built.module.hf_device_map = {"": _UNPLACED} if places is None else places
    with as_user_error(f"cannot map {type(built.module).__name__}"):
        model = map_alone(require("torch"), built.module)
    limits = {f"cuda:{index}": room.weights_bytes for index, room in enumerate(rooms)}
    quantization = built.quantization.description if built.quantization else None
    return Plan(model, limits, places, (*built.notes, *notes), quantization, training, serving)


def _training(
    built: BuiltModel, recipe: Recipe, request: PlanRequest, progress: Callable[[str], None]
) -> tuple[Training, list[str]]:
    stored = built.quantization
    if stored and not stored.trainable_with_lora:
        raise UserError(
            f"weights in {stored.method} cannot be trained, even with adapters. Plan the unquantised model."
        )
    if stored and not recipe.lora:
        raise UserError(f"quantised weights ({stored.method}) cannot be trained themselves: add --lora R, such as 16.")
    if recipe.upcast and not stored:
        raise UserError("--upcast is for a quantised model: add --quantize, or train in fp32 with --dtype fp32.")
    check_targets(built.module, recipe)
    estimator = Estimator(built, progress)
    training = plan_training(estimator, recipe, request.rooms, request.largest)
    step = estimator.step(training.recipe)
    freeze_untrained(built.module, step, recipe)
    return training, [*untrained_notes(built.module, step), *[_GUESSED] * step.guessed]
