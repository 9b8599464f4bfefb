"""This module runs one forward and backward on fake tensors, which have shapes and no memory.

It makes a batch that suits the model, and has operators on CPU tensors keep what they would keep on CUDA.
"""

import copy
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from tuiwatch.commands.plan import internals
from tuiwatch.commands.plan.building import BuiltModel
from tuiwatch.commands.plan.config import BeyondPlan, as_user_error, require
from tuiwatch.commands.plan.quantization.applying import quantize
from tuiwatch.commands.plan.quantization.formats import bitsandbytes_quantization
from tuiwatch.commands.plan.results import Recipe
from tuiwatch.commands.plan.training import repeats, wrapping
from tuiwatch.commands.plan.training.optimizers import Weight
from tuiwatch.commands.plan.training.trace import PeakMoment, StepTrace, peak_moments
from tuiwatch.errors import UserError

_LONGEST_LOOP = 256
_ENOUGH_TO_TELL = 16

# CUDA's autocast differs from the CPU's for these operators.
_IN_FLOAT32 = (
    "acos asin cosh sinh tan erfinv exp expm1 log log10 log1p log2 reciprocal rsqrt softplus logsumexp"
    " pow.Tensor_Scalar pow.Tensor_Tensor layer_norm group_norm rms_norm cosine_similarity"
    " upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d"
    " upsample_trilinear3d upsample_bicubic2d"
)
_RESULT_IN_FLOAT32 = "softmax.int log_softmax.int sum sum.dim_IntList cumsum cumprod linalg_vector_norm"
_AS_GIVEN = (
    "cross_entropy_loss avg_pool3d max_pool3d adaptive_avg_pool3d adaptive_max_pool3d"
    " reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d replication_pad3d"
)
_FLASH_LARGEST_HEAD = 256
_ALIGNMENT = 8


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


def _for_chunked_loss(module: Any, batch: FakeBatch) -> FakeBatch:
    """Take the labels out of the batch, since the model's own loss would need the logits."""
    takes, kwargs = inspect.signature(module.forward).parameters, dict(batch.kwargs)
    labels = kwargs.pop("labels", None)
    if "decoder_input_ids" in takes:
        kwargs.setdefault("decoder_input_ids", labels)
    return FakeBatch(batch.args, kwargs | ({"use_cache": False} if "use_cache" in takes else {}))


def loss_of(torch: Any, output: Any) -> Any:
    """Return the model's own loss, or else the mean of its outputs."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is not None:
        return loss
    tensors = [leaf for leaf in internals.leaves(output) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
    if not tensors:
        raise BeyondPlan("the model returns no tensor that has a gradient, so it cannot be trained.")
    return sum(tensor.float().mean() for tensor in [each for each in tensors if each.dim() == 0] or tensors)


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


@contextmanager
def as_on_cuda(torch: Any) -> Iterator[None]:
    """Make CPU kernels keep what CUDA's do. They are replaced in the dispatcher, to cover C++ and recomputation."""
    with internals.kernel_overrides(torch) as library, ExitStack() as stack:
        library.impl("dropout", partial(_dropout, torch), "AutogradCPU")
        library.impl("scaled_dot_product_attention", partial(_attention, torch), "AutogradCPU")
        for names, rule in ((_IN_FLOAT32, _in_float32), (_RESULT_IN_FLOAT32, _result_in_float32)):
            for name in names.split():
                packet, _, overload = name.partition(".")
                operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
                library.impl(name, partial(rule, torch, operator), "AutocastCPU")
        for name in _AS_GIVEN.split():
            library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
        if masking := sys.modules.get("transformers.masking_utils"):
            stack.enter_context(internals.unpacked_sequences(masking))
        yield


def _is_half(torch: Any, value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def _in_float32(torch: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast("cpu", enabled=False):
        return operator(*(value.float() if _is_half(torch, value) else value for value in args), **kwargs)


def _result_in_float32(torch: Any, operator: Any, *args: Any, **kwargs: Any) -> Any:
    has_dtype = kwargs.get("dtype") or any(isinstance(value, torch.dtype) for value in args)
    if _is_half(torch, args[0]) and not has_dtype:
        kwargs["dtype"] = torch.float32
    with torch.autocast("cpu", enabled=False):
        return operator(*args, **kwargs)


def _dropout(torch: Any, tensor: Any, probability: float, train: bool) -> Any:
    """Apply dropout as CUDA does, with a mask of one byte an element. The CPU's mask has the input's dtype."""
    return torch.native_dropout(tensor, probability, True)[0] if train and probability else tensor


def _attention(
    torch: Any, query: Any, key: Any, value: Any, mask: Any = None, dropout: float = 0.0, causal: bool = False, **_: Any
) -> Any:
    """Run the first of flash, memory-efficient and plain attention that CUDA can use."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype)
    head, half = query.size(-1), _is_half(torch, query)
    if query.dim() == 2:
        return _attention(torch, query[None], key[None], value[None], mask, dropout, causal)[0]
    if query.dim() == 4 and query.dtype != torch.float64:
        if half and mask is None and head == value.size(-1) <= _FLASH_LARGEST_HEAD:
            padded = (_aligned(torch, tensor) for tensor in (query, key, value))
            output = internals.flash_attention(torch, next(padded), next(padded), next(padded), dropout, causal)
            return output[..., :head] if head % _ALIGNMENT else output
        if query.size(1) == key.size(1) and head % (8 if half else 4) == 0:
            if mask is not None:
                mask = _aligned(torch, mask)[..., : mask.size(-1)].expand(*query.shape[:3], key.size(2))
            return internals.efficient_attention(torch, query, key, value, mask, dropout, causal)
    return internals.math_attention(torch, query, key, value, mask, dropout, causal)


def _aligned(torch: Any, tensor: Any) -> Any:
    padding = -tensor.size(-1) % _ALIGNMENT
    return torch.nn.functional.pad(tensor, (0, padding)) if padding else tensor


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
        return _trace(torch, _copy_of(torch, built, []), recipe, [])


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

        if (head := wrapping.language_head(module)) is None:
            raise UserError(f"--loss chunked is for a language model's logits, and {type(module).__name__} makes none.")
        fuse_head(head)
    module.train()
    if recipe.checkpointing or recipe.selective_checkpointing:
        wrapping.checkpoint_blocks(torch, module, selective=recipe.selective_checkpointing)
    return notes


def _forward(torch: Any, module: Any, batch: FakeBatch, recipe: Recipe, device: str) -> Any:
    low = getattr(torch, recipe.autocast) if recipe.autocast else None
    with torch.autocast(device, low, enabled=low is not None):
        if recipe.loss == "full":
            return loss_of(torch, module(*batch.args, **batch.kwargs))
        batch = _for_chunked_loss(module, batch)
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
