"""This module runs one forward and backward on fake tensors, which have shapes and no memory."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tuiwatch.commands.plan import internals
from tuiwatch.commands.plan.building import BuiltModel, import_failure
from tuiwatch.commands.plan.config import BeyondPlan, as_user_error, error_summary, require
from tuiwatch.commands.plan.quantization.applying import quantize
from tuiwatch.commands.plan.quantization.formats import bitsandbytes_quantization
from tuiwatch.commands.plan.results import Recipe
from tuiwatch.commands.plan.training import repeats, wrapping
from tuiwatch.commands.plan.training.batch import FakeBatch, for_chunked_loss, make_batch
from tuiwatch.commands.plan.training.cuda_kernels import as_on_cuda
from tuiwatch.commands.plan.training.optimizers import Weight
from tuiwatch.commands.plan.training.trace import PeakMoment, StepTrace, peak_moments
from tuiwatch.errors import UserError

_LONGEST_LOOP = 256
_ENOUGH_TO_TELL = 16


class _TokenLoops:
    """This refuses a model that goes through its input a token at a time, which would take minutes to trace."""

    def __init__(self, torch: Any, name: str, seq: int | None) -> None:
        self._select = torch.ops.aten.select.int
        self._name, self._seq = name, seq if seq and seq > _LONGEST_LOOP else None
        self._taken: set[int] = set()

    def see(self, operator: Any, args: tuple[Any, ...]) -> None:
        # A first dimension of that length is more likely the experts of a mixture.
        if operator is self._select and args[1] and args[0].size(args[1]) == self._seq:
            self._taken.add(args[2])
            if len(self._taken) > _ENOUGH_TO_TELL:
                raise BeyondPlan(
                    f"{self._name} takes one token at a time here, so it can be estimated only up to --seq "
                    f"{_LONGEST_LOOP}. A GPU may have a kernel for it that needs far less."
                )


@dataclass(frozen=True, slots=True)
class Step:
    moments: list[PeakMoment]
    workspace_bytes: int
    weights: list[Weight]
    """Under FSDP, these are this rank's shards."""
    trainable_parameters: int
    trained: list[str]
    unused: list[str]
    """These are the parameters that could have been trained, but got no gradient."""
    input_shape: tuple[int, ...]
    guessed: bool
    notes: tuple[str, ...]


def trace_step(built: BuiltModel, recipe: Recipe, stacks: list[repeats.Stack]) -> Step:
    torch = require("torch")
    with as_user_error(f"cannot train {type(built.module).__name__} on fake tensors"):
        if stacks and not wrapping.names_single_blocks(recipe):
            # A model may need its every block in ways that cannot be foreseen. A true fault fails again below.
            try:
                return _trace(torch, _copy_of(torch, built, stacks), recipe, stacks)
            except UserError:
                raise
            except Exception:
                stacks.clear()
        try:
            return _trace(torch, _copy_of(torch, built, []), recipe, [])
        except ImportError as error:
            if built.rebuild:
                raise import_failure(type(built.module).__name__, error_summary(error)) from error
            raise


def _copy_of(torch: Any, built: BuiltModel, stacks: list[repeats.Stack]) -> BuiltModel:
    """Return a copy to change. A function's model is built anew, as a closure in a copy would call the original."""
    if not built.rebuild:
        return replace(built, module=copy.deepcopy(built.module, repeats.stand_ins(torch, built.module, stacks)))
    built = built.rebuild()
    stand_ins = repeats.stand_ins(torch, built.module, stacks)
    for stack in stacks:
        blocks = built.module.get_submodule(stack.name)
        for index in stack.runs_as:
            blocks[index] = stand_ins[id(blocks[index])]
    return built


def _prepare(torch: Any, module: Any, recipe: Recipe, copies: dict[int, int]) -> tuple[str, ...]:
    """Cast, quantise, adapt and checkpoint the model as the recipe asks, and return notes for the user."""
    for parameter in module.parameters() if recipe.dtype else ():
        if parameter.is_floating_point():
            parameter.data = parameter.data.to(getattr(torch, str(recipe.dtype)))
    notes = quantize(torch, module, bitsandbytes_quantization(recipe.quantize), copies) if recipe.quantize else ()
    if recipe.lora:
        wrapping.add_adapters(torch, module, recipe)
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise UserError(f"{type(module).__name__} has no trainable parameters.")
    if recipe.loss == "chunked":
        # That module imports torch, which must wait until the options' and the config's mistakes have been told.
        from tuiwatch.commands.plan.training.chunked_loss import fuse_head

        if reason := wrapping.why_no_chunked_loss(module, recipe):
            raise UserError(f"--loss chunked {reason}.")
        fuse_head(module)
    module.train()
    if recipe.checkpointing or recipe.selective_checkpointing:
        wrapping.checkpoint_blocks(torch, module, selective=recipe.selective_checkpointing)
    return notes


def loss_of(torch: Any, output: Any) -> Any:
    """Return the model's own loss, or else the mean of its outputs."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is not None:
        return loss
    tensors = [leaf for leaf in internals.leaves(output) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    if not tensors:
        raise BeyondPlan("the model returns no tensor that has a gradient, so it cannot be trained.")
    return sum(tensor.float().mean() for tensor in [each for each in tensors if each.dim() == 0] or tensors)


def _forward(torch: Any, module: Any, batch: FakeBatch, recipe: Recipe, device: str) -> Any:
    low = getattr(torch, recipe.autocast) if recipe.autocast else None
    with torch.autocast(device, low, enabled=low is not None):
        if recipe.loss == "full":
            return loss_of(torch, module(*batch.args, **batch.kwargs))
        batch = for_chunked_loss(module, batch)
        output = module(*batch.args, **batch.kwargs)
        return loss_of(torch, getattr(output, "logits", output))


def _trace(torch: Any, built: BuiltModel, recipe: Recipe, stacks: list[repeats.Stack]) -> Step:
    """Trace one step, with fake tensors on `cpu`: fake `cuda` ones need a driver for backward."""
    mode = internals.fake_mode()
    module, trace = built.module, StepTrace(torch, mode)
    loops = _TokenLoops(torch, type(module).__name__, recipe.seq)
    notes = _prepare(torch, module, recipe, repeats.copies(module, stacks))
    trained: set[int] = set()

    def run(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        loops.see(operator, args)
        return trace.run(operator, args, kwargs)

    def has_gradient(parameter: Any) -> None:
        trained.add(id(parameter))
        trace.becomes_gradient(parameter.grad)

    with ExitStack() as stack:
        mesh = stack.enter_context(wrapping.device_mesh(torch, "cpu", recipe.ranks)) if recipe.is_fsdp else None
        stack.enter_context(as_on_cuda(torch))
        stack.enter_context(mode)
        internals.replace_tensors(torch, module, partial(internals.fake_like, torch, mode))
        if mesh:
            wrapping.shard(torch, module, mesh, recipe)
            stack.enter_context(wrapping.watching_resizes(torch, trace.resized))
            trace.is_sharded = True
        kept = wrapping.keep_block_inputs(torch, module) if wrapping.keeps_block_inputs(recipe) else []
        tensors = list(_tensors(module, repeats.copies(module, stacks)))
        for _, tensor, _ in tensors:
            trace.ignore(tensor)
            if tensor.requires_grad and tensor.is_leaf:
                tensor.register_post_accumulate_grad_hook(has_gradient)
        repeats.mark_blocks(torch, module, stacks, trace)
        stack.enter_context(internals.dispatch_mode(run))
        batch = make_batch(torch, built, recipe, "cpu")
        loss = _forward(torch, module, batch, recipe, "cpu")
        trace.begin("backward")
        loss.backward()
        trace.begin("backward")  # What is freed now belongs to no block.
        kept.clear()
        trace.end()
    weights = [_weight(torch, tensor, id(tensor) in trained, times) for _, tensor, times in tensors]
    count = sum(tensor.numel() * times for _, tensor, times in tensors if id(tensor) in trained)
    names = [name for name, tensor, _ in tensors if id(tensor) in trained]
    unused = [name for name, tensor, _ in tensors if tensor.requires_grad and id(tensor) not in trained]
    inputs = (leaf for leaf in internals.leaves(tuple(batch)) if isinstance(leaf, torch.Tensor))
    shape = next((tuple(leaf.shape) for leaf in inputs), ())
    moments = peak_moments(trace.spans)
    return Step(moments, trace.workspace_bytes, weights, count, names, unused, shape, trace.guessed, notes)


def _tensors(module: Any, copies: dict[int, int]) -> Iterator[tuple[str, Any, int]]:
    """Yield each tensor once, with its name and the number of blocks that it stands for."""
    seen = set()
    for prefix, part in module.named_modules():
        for name, tensor in internals.own_tensors(part):
            if id(tensor) not in seen:
                seen.add(id(tensor))
                yield f"{prefix}.{name}".lstrip("."), tensor, copies.get(id(part), 1)


def _weight(torch: Any, tensor: Any, is_trained: bool, copies: int) -> Weight:
    shape, is_buffer = tuple(internals.local_shard(tensor).shape), not isinstance(tensor, torch.nn.Parameter)
    return Weight(shape, tensor.element_size(), is_trained, copies, is_buffer)
