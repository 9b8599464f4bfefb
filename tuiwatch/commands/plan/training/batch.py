"""This module makes a batch of fake tensors that suits the model."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from tuiwatch.commands.plan import internals
from tuiwatch.commands.plan.building import BuiltModel
from tuiwatch.commands.plan.results import Recipe
from tuiwatch.errors import UserError


class FakeBatch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def make_batch(torch: Any, built: BuiltModel, recipe: Recipe, device: str) -> FakeBatch:
    module = built.module
    dtype = next((each.dtype for each in module.parameters() if each.is_floating_point()), torch.float32)
    if built.example is not None:
        return _like_example(torch, built.example, recipe, dtype, device)
    size, config = recipe.batch or 1, getattr(module, "config", None)
    main = getattr(module, "main_input_name", None)
    shape = recipe.input_shape or (_image_shape(config) if main == "pixel_values" else None)
    if recipe.seq and built.positions and recipe.seq > built.positions:
        raise UserError(f"--seq {recipe.seq} is beyond the model's {built.positions} positions.")
    if shape and main == "input_ids":
        raise UserError(f"{type(module).__name__} is given tokens alone: leave out --input-shape, and give --seq N.")
    if shape:
        inputs = torch.zeros(size, *shape, dtype=dtype, device=device)
    elif recipe.seq and main in (None, "input_ids"):
        inputs = torch.zeros(size, recipe.seq, dtype=torch.long, device=device)
    else:
        wanted = {None: "--seq N or --input-shape SHAPE", "input_ids": "--seq N, for its tokens"}
        needs = wanted.get(main, f"--input-shape SHAPE, for its {main}")
        raise UserError(f"to estimate training, {type(module).__name__} needs {needs}.")
    if main is None:
        return FakeBatch((inputs,), {})
    return FakeBatch((), {main: inputs, **_targets(torch, module, inputs, recipe.seq)})


def for_chunked_loss(module: Any, batch: FakeBatch) -> FakeBatch:
    """Take the labels out of the batch, since the model's own loss would need the logits."""
    takes, kwargs = inspect.signature(module.forward).parameters, dict(batch.kwargs)
    labels = kwargs.pop("labels", None)
    if "decoder_input_ids" in takes:
        kwargs.setdefault("decoder_input_ids", labels)
    return FakeBatch(batch.args, kwargs | ({"use_cache": False} if "use_cache" in takes else {}))


def _targets(torch: Any, module: Any, inputs: Any, seq: int | None) -> dict[str, Any]:
    takes, kind = inspect.signature(module.forward).parameters, type(module).__name__
    if "labels" in takes and kind.endswith("Classification") and not kind.endswith("TokenClassification"):
        single = module.config.num_labels == 1
        return {"labels": inputs.new_zeros(len(inputs), dtype=torch.float32 if single else torch.long)}
    name = "labels" if "labels" in takes else "decoder_input_ids" if "decoder_input_ids" in takes else None
    if not inputs.is_floating_point():
        return {name: inputs} if name else {}
    if "decoder_input_ids" in takes and seq is None:
        raise UserError(f"to estimate training, {kind} also needs --seq N, for the tokens that it writes.")
    return {name: inputs.new_zeros(len(inputs), seq, dtype=torch.long)} if name and seq else {}


def _like_example(torch: Any, example: Any, recipe: Recipe, dtype: Any, device: str) -> FakeBatch:
    if recipe.seq or recipe.input_shape:
        raise UserError("the function gives example inputs, so leave out --seq and --input-shape.")
    example = dict(example) if isinstance(example, Mapping) else example
    tensors = (leaf for leaf in internals.leaves(example) if isinstance(leaf, torch.Tensor) and leaf.dim())
    given = next(map(len, tensors), None)

    def remade(tensor: Any) -> Any:
        resized = recipe.batch and tensor.dim() and len(tensor) == given
        shape = (recipe.batch, *tensor.shape[1:]) if resized else tensor.shape
        return torch.zeros(shape, dtype=dtype if tensor.is_floating_point() else tensor.dtype, device=device)

    inputs = internals.map_tensors(torch, remade, example)
    if isinstance(inputs, dict):
        return FakeBatch((), inputs)
    return FakeBatch(tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {})


def _image_shape(config: Any) -> tuple[int, ...] | None:
    side = getattr(config, "image_size", None)
    return (getattr(config, "num_channels", 3), side, side) if isinstance(side, int) else None
