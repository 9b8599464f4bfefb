"""Quantises a model on the meta device."""

from typing import Any

from tuiwatch.errors import UserError
from tuiwatch.plan.quantization import internals
from tuiwatch.plan.quantization.methods import Quantization
from tuiwatch.plan.quantization.selection import candidates
from tuiwatch.units import GIB

_EXPERTS_NOTE = (
    "The experts are sized as {method}, as transformers 4 loads them. transformers 5 holds them in one tensor, "
    "which bitsandbytes leaves unquantised: {extra:.1f} GiB more."
)


def quantize(torch: Any, module: Any, quantization: Quantization) -> tuple[str, ...]:
    """Packs the weights in place, and returns notes for the user."""
    # Its classes derive from torch's, and a config's mistakes are told before torch is imported.
    from tuiwatch.plan.quantization.layers import pack_experts, pack_linear

    kind = type(module).__name__
    if any(map(internals.packed_names, module.modules())):
        raise UserError(f"{kind} is already quantised.")
    found = [(part, names) for part, names in candidates(torch, module, quantization) if names or quantization.linear]
    if not found:
        what = "linear layers besides its head" if quantization.linear else "experts"
        raise UserError(f"{quantization.method} has nothing to quantise: {kind} has no {what}, or all are skipped.")
    saved_bytes = 0
    for part, names in found:
        if names:
            saved_bytes += _own_bytes(part)
            pack_experts(part, names, quantization.experts, quantization.compute_dtype)
            saved_bytes -= _own_bytes(part)
        elif quantization.linear:
            pack_linear(part, quantization.linear, quantization.compute_dtype)
    if saved_bytes and quantization.method in ("nf4", "fp4", "int8"):
        return (_EXPERTS_NOTE.format(method=quantization.method, extra=saved_bytes / GIB),)
    return ()


def _own_bytes(module: Any) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)))
