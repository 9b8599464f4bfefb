"""This module packs linear layers and experts in place, and runs them, with or without LoRA.

They allocate what bitsandbytes' kernels and peft's classes do, and compute nothing of use. Their classes derive from
torch's, so importing this module imports torch.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

from tuiwatch.commands.plan import internals
from tuiwatch.commands.plan.config import BeyondPlan, require
from tuiwatch.commands.plan.quantization.formats import LLM_INT8, Blockwise, Format, chunks

torch = require("torch")
_Function: Any = torch.autograd.Function
_Linear: Any = torch.nn.Linear

# More experts than this take turns in groups: what they save is the same, and their temporaries are small anyway.
_MOST_TURNS = 8


# It has no slots, since the layer map reads `shape` and `quant_type` from the instance's dictionary.
@dataclass(frozen=True)
class Packing:
    """A `Packing` describes the weight that a packed parameter stands for."""

    shape: tuple[int, ...]
    quant_type: str
    format: Format
    rows: int
    """This counts the rows of one matrix. Experts have a matrix each."""
    columns: int
    dtype: Any
    """This is the weight's dtype before it was packed."""
    compute_dtype: Any

    def __deepcopy__(self, _: object) -> "Packing":
        return self


def _packed_product(inputs: Any, packing: Packing, bias: Any = None) -> Any:
    if packing.format == LLM_INT8:
        return _Int8Product.apply(inputs, bias, packing)
    bias = None if bias is None else bias.to(packing.compute_dtype)
    return _DequantizedProduct.apply(inputs.to(packing.compute_dtype), bias, packing).to(inputs.dtype)


def _dequantized(like: Any, packing: Packing, dtype: Any) -> tuple[Any, Any]:
    """Allocate the matrix, and the scales that double quantisation has to restore first."""
    nested = isinstance(packing.format, Blockwise) and packing.format.double_quant
    scales = like.new_empty(packing.rows * packing.columns // 64, dtype=torch.float32) if nested else None
    return like.new_empty(packing.rows, packing.columns, dtype=dtype), scales


def _bias_gradient(context: Any, gradient: Any) -> Any:
    return gradient.reshape(-1, gradient.size(-1)).sum(0) if context.needs_input_grad[1] else None


class _DequantizedProduct(_Function):  # type: ignore[misc]
    """This product restores the matrix for each pass, and drops it again. A frozen matrix needs no saved input."""

    @staticmethod
    def forward(context: Any, inputs: Any, bias: Any, packing: Packing) -> Any:
        context.packing = packing
        matrix, _scales = _dequantized(inputs, packing, inputs.dtype)
        return torch.nn.functional.linear(inputs, matrix, bias)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        matrix = _dequantized(gradient, context.packing, context.packing.dtype)[0].to(gradient.dtype)
        return gradient @ matrix, _bias_gradient(context, gradient), None


class _Int8Product(_Function):  # type: ignore[misc]
    """LLM.int8 quantises its input too, and sums in int32. The few outlying columns are left out."""

    @staticmethod
    def forward(context: Any, inputs: Any, bias: Any, packing: Packing) -> Any:
        context.packing = packing
        # bitsandbytes keeps the input in an attribute, which neither checkpointing nor backward releases.
        context.kept = inputs if context.needs_input_grad[0] else None
        half = inputs.to(torch.float16)
        _quantized = torch.empty_like(half, dtype=torch.int8)
        half.abs().ge(0)  # This stands for the search for outliers.
        del half
        sums = inputs.new_empty(*inputs.shape[:-1], packing.rows, dtype=torch.int32)
        return sums.to(torch.float16).to(inputs.dtype)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        matrix = gradient.new_empty(context.packing.rows, context.packing.columns)
        return gradient @ matrix, _bias_gradient(context, gradient), None


@contextmanager
def adapting_packed_layers(module: Any) -> Iterator[None]:
    """Wrap a call of get_peft_model, so that it adapts packed layers. A model that has none is left alone."""
    # peft takes the size of the experts' adapters from the shape of their parameters.
    others = (part for part in module.modules() if not isinstance(part, torch.nn.Linear))
    packed = [(part, name, getattr(part, name)) for part in others for name in internals.packed_names(part)]
    for part, name, parameter in packed:
        packing = internals.packing_of(part, name)
        unpacked = torch.empty(packing.shape, dtype=packing.dtype, device=parameter.device)
        setattr(part, name, torch.nn.Parameter(unpacked, requires_grad=False))
    try:
        yield
    finally:
        for part, name, parameter in packed:
            setattr(part, name, parameter)
    for part in module.modules():
        if hasattr(part, "lora_A") and internals.packed_names(base := part.get_base_layer()):
            part.forward = MethodType(_lora_over_linear if hasattr(base, "in_features") else _lora_over_experts, part)


def _lora_over_linear(layer: Any, inputs: Any) -> Any:
    """Run LoRA as peft does over packed layers: sum in the base's dtype, with no fp32 input under autocast."""
    total = layer.base_layer(inputs)
    if isinstance(internals.packing_of(layer.base_layer, "weight").format, Blockwise):
        total = total.clone()
    for name, down in layer.lora_A.items():
        inputs = _cast(inputs, down.weight.dtype)
        update = layer.lora_B[name](down(layer.lora_dropout[name](inputs))) * layer.scaling[name]
        update = _cast(update, total.dtype)
        total = total + update
    return total


def _lora_over_experts(layer: Any, *args: Any, adapters: tuple[Any, ...] = (), **kwargs: Any) -> Any:
    """Hand the adapter to the experts to apply. peft would add it to the weights, which packed ones do not allow."""
    return layer.base_layer(*args, adapters=(*adapters, layer), **kwargs)


def _with_expert_adapter(layer: Any, inputs: Any, total: Any) -> Any:
    for name, rank in layer.r.items():
        down, up = layer.lora_A[name].weight[:rank].T, layer.lora_B[name].weight[:, :rank].T
        if len(down) != inputs.size(-1):
            down, up = up.T, down.T
        total = total + _cast(_cast(inputs, down.dtype) @ down @ up * layer.scaling[name], total.dtype)
    return total


def _cast(tensor: Any, dtype: Any) -> Any:
    return tensor if torch.is_autocast_enabled(tensor.device.type) else tensor.to(dtype)


class QuantizedLinear(_Linear):  # type: ignore[misc]
    """This packed layer stays a Linear, so that peft takes it as a target."""

    def forward(self, input: Any) -> Any:
        return _packed_product(input, internals.packing_of(self, "weight"), self.bias)


def pack_linear(layer: Any, stored: Format, compute_dtype: str | None) -> None:
    transposed = not isinstance(layer, torch.nn.Linear)
    packing = _pack(layer, "weight", stored, transposed, compute_dtype)
    layer.__class__ = QuantizedLinear
    layer.out_features, layer.in_features = packing.rows, packing.columns
    if layer.bias is not None:
        layer.bias.requires_grad_(False)


def pack_experts(experts: Any, names: list[str], stored: Format, compute_dtype: str | None) -> None:
    llama4 = type(experts).__name__ == "Llama4TextExperts"
    for name in names:
        _pack(experts, name, stored, getattr(experts, "is_transposed", llama4), compute_dtype)
    usual = hasattr(experts, "has_gate") and set(names) == {_first_matrix(experts), "down_proj"}
    experts.forward = MethodType(_routed_forward if usual else _dense_forward if llama4 else _refuse, experts)


def _pack(module: Any, name: str, stored: Format, transposed: bool, compute_dtype: str | None) -> Packing:
    weight = getattr(module, name)
    *stack, rows, columns = shape = tuple(weight.shape)
    if transposed:
        rows, columns = columns, rows
    compute = getattr(torch, compute_dtype) if compute_dtype else weight.dtype
    packing = Packing(shape, stored.name, stored, rows, columns, weight.dtype, compute)
    # Both are flat, so that FSDP shards them evenly.
    values, scales = (
        torch.nn.Parameter(torch.empty(math.prod(stack) * size_bytes, dtype=torch.uint8, device="meta"), False)
        for size_bytes in (chunks(rows * columns * stored.bits, 8), stored.scale_bytes(rows, columns))
    )
    internals.store_packed(module, name, values, packing)
    # They count towards the weights' bytes, but stand for no parameters.
    internals.store_packed(module, f"{name}_scales", scales, replace(packing, shape=(0,)))
    return packing


def _first_matrix(experts: Any) -> str:
    return "gate_up_proj" if experts.has_gate else "up_proj"


def _one_expert(experts: Any, name: str, inputs: Any, adapters: tuple[Any, ...]) -> Any:
    biases = getattr(experts, f"{name}_bias", None)
    output = _packed_product(inputs, internals.packing_of(experts, name), None if biases is None else biases[0])
    for adapter in adapters:
        if adapter.parameter_name == name:
            output = _with_expert_adapter(adapter, inputs, output)
    return output


def _routed_forward(
    experts: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any, adapters: tuple[Any, ...] = ()
) -> Any:
    """Run one expert after another, each with an even share of the tokens."""
    turns = min(internals.packing_of(experts, "down_proj").shape[0], top_k_index.numel(), _MOST_TURNS)
    total = torch.zeros_like(hidden_states)
    for _ in range(turns):
        tokens = top_k_index.new_zeros(chunks(top_k_index.numel(), turns), dtype=torch.long)
        states = _one_expert(experts, _first_matrix(experts), hidden_states[tokens], adapters)
        states = internals.apply_gate(experts, states) if experts.has_gate else experts.act_fn(states)
        states = _one_expert(experts, "down_proj", states, adapters)
        if getattr(experts, "has_post_expert_norm", False):
            states = internals.apply_norm(experts, states, tokens)
        total.index_add_(0, tokens, (states * top_k_weights[tokens, :1]).to(total.dtype))
    return total


def _dense_forward(experts: Any, hidden_states: Any, adapters: tuple[Any, ...] = ()) -> Any:
    """Give every token to every expert, as Llama 4 does."""
    outputs = []
    for share in hidden_states.chunk(min(experts.num_experts, _MOST_TURNS)):
        gate, up = _one_expert(experts, "gate_up_proj", share, adapters).chunk(2, dim=-1)
        outputs.append(_one_expert(experts, "down_proj", up * experts.act_fn(gate), adapters))
    return torch.cat(outputs)


def _refuse(experts: Any, *_: Any, **__: Any) -> Any:
    raise BeyondPlan(f"plan can size quantised {type(experts).__name__}, but cannot run a step through them.")
