"""This module gives a language model a loss that never holds all the logits, and allocates what TRL's does.

Its class derives from torch's, so importing this module imports torch.
"""

from typing import Any

from tuiwatch.commands.plan.config import require

torch = require("torch")
_Function: Any = torch.autograd.Function

_TILE_TOKENS, _TILE_WORDS = 4096, 32768


def _tile(hidden: Any, dtype: Any) -> Any:
    return hidden.new_empty(min(len(hidden), _TILE_TOKENS), _TILE_WORDS, dtype=dtype)


class _TiledLoss(_Function):  # type: ignore[misc]
    """Each pass computes the logits a tile at a time, and backward sums its gradients in float32."""

    @staticmethod
    def forward(context: Any, dtype: Any, hidden: Any, *parameters: Any) -> Any:
        context.save_for_backward(hidden, *parameters)
        context.dtype = dtype
        _logits = _tile(hidden, dtype)
        return hidden.new_empty(len(hidden), 1, dtype=torch.float32)

    @staticmethod
    def backward(context: Any, _: Any) -> Any:
        given = list(zip(context.saved_tensors, context.needs_input_grad[1:], strict=True))
        sums = [torch.zeros_like(tensor, dtype=torch.float32) if is_needed else None for tensor, is_needed in given]
        _logits = _tile(given[0][0], context.dtype)
        pairs = zip(sums, given, strict=True)
        return None, *(None if total is None else total.to(tensor.dtype) for total, (tensor, _) in pairs)


def fuse_head(module: Any) -> None:
    """Make the output layer return each token's loss in place of its logits."""
    head = module.get_output_embeddings()
    if hasattr(module, "final_logits_bias"):
        # BART and its kin add this to the head's result, which would make it as wide as the logits again.
        module.final_logits_bias = module.final_logits_bias[:, :1]

    def forward(hidden: Any) -> Any:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else hidden.dtype
        # Choosing the tokens that have a label copies them.
        labelled = hidden.flatten(0, -2).clone()
        return _TiledLoss.apply(dtype, labelled, *head.parameters()).view(*hidden.shape[:-1], 1)

    head.forward = forward
