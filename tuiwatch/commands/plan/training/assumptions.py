"""This module says what an estimate assumed: the defaults that move it, and the weights that it took as frozen."""

import re
from collections.abc import Iterator
from typing import Any

from tuiwatch.commands.plan.building import BuiltModel
from tuiwatch.commands.plan.quantization.formats import bitsandbytes_quantization
from tuiwatch.commands.plan.results import Recipe
from tuiwatch.commands.plan.training import sharding
from tuiwatch.commands.plan.training.step import Step
from tuiwatch.commands.plan.training.wrapping import keeps_block_inputs, why_no_chunked_loss

_MOST_NAMES = 4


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


def assumptions(built: BuiltModel, recipe: Recipe) -> tuple[str, ...]:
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
    elif not why_no_chunked_loss(built.module, recipe):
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
