"""This module has operators on CPU tensors keep what they would keep on CUDA."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from tuiwatch.commands.plan import internals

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
