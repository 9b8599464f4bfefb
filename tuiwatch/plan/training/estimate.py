"""Estimates each stage's peak by training on fake tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tuiwatch.errors import UserError
from tuiwatch.plan import internals
from tuiwatch.plan.training.batches import loss_of, make_batch
from tuiwatch.plan.building import Built
from tuiwatch.plan.training.cuda_rules import as_on_cuda
from tuiwatch.plan.errors import blamed, require
from tuiwatch.plan.training.memory_counter import MemoryCounter
from tuiwatch.plan.training.recipe import OPTIMIZERS, Recipe
from tuiwatch.plan.structure import blocks, replace_tensors

# The optimizer's state first exists at the end of step one.
_STEPS = 2


@dataclass(frozen=True, slots=True)
class Estimate:
    peak_bytes: dict[str, int]
    """By stage."""
    input_shape: tuple[int, ...]
    guessed: bool


def estimate(built: Built, recipe: Recipe) -> Estimate:
    """Leaves the model's tensors fake. They are on `cpu`: fake `cuda` ones need a driver for backward."""
    torch = require("torch")
    counter = MemoryCounter(torch)

    def fake(tensor: Any) -> Any:
        return torch.empty_like(tensor, device="cpu")

    with blamed(f"cannot train {type(built.module).__name__} on fake tensors"):
        with as_on_cuda(torch), internals.fake_mode(), internals.dispatch_mode(counter.run):
            replace_tensors(torch, built.module, fake)
            shape = train(torch, built, recipe, "cpu", counter.begin)
        return Estimate(counter.peak_bytes, shape, counter.guessed)


def train(torch: Any, built: Built, recipe: Recipe, device: str, begin: Callable[[str], None]) -> tuple[int, ...]:
    """The plain loop that estimates stand for. Returns the shape of its first input."""
    module = built.module.train()
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not parameters:
        raise UserError(f"{type(module).__name__} has no trainable parameters.")
    batch = make_batch(torch, built, recipe, device)
    if recipe.checkpointing:
        _checkpoint(torch, module)
    kind, options = OPTIMIZERS[recipe.optimizer]
    optimizer = getattr(torch.optim, kind)(parameters, lr=1e-3, **options)
    low = getattr(torch, recipe.autocast) if recipe.autocast else None
    for _ in range(_STEPS):
        begin("forward")
        with torch.autocast(device, low, enabled=low is not None):
            loss = loss_of(torch, module(*batch.args, **batch.kwargs))
        begin("backward")
        loss.backward()
        begin("optimizer")
        optimizer.step()
        optimizer.zero_grad()
    return next((tuple(leaf.shape) for leaf in internals.leaves(tuple(batch)) if isinstance(leaf, torch.Tensor)), ())


def _checkpoint(torch: Any, module: Any) -> None:
    if hasattr(module, "gradient_checkpointing_enable"):
        module.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        return
    found = set(blocks(torch, module))
    if not found:
        raise UserError("--checkpointing needs blocks of layers in a ModuleList or Sequential; this model has none.")
    for block in found:
        block.forward = partial(require("torch.utils.checkpoint").checkpoint, block.forward, use_reentrant=False)
