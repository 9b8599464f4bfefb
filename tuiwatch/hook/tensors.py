"""What a tensor really occupies."""

from typing import Any, NamedTuple

from tuiwatch.hook import internals
from tuiwatch.hook.source import comes_from_signal_handler


class Unreadable(Exception):
    """A tensor has no storage to measure, for the moment."""


class Piece(NamedTuple):
    """A stretch of one storage."""

    device: str
    storage: int
    storage_bytes: int
    offset_bytes: int
    bytes: int


def pieces(torch: Any, tensor: Any) -> list[Piece]:
    if type(tensor) not in (torch.nn.Parameter, torch.Tensor):
        if torch.nn.parameter.is_lazy(tensor):
            return []
        if (inner := internals.inner_tensors(tensor)) is not None:
            return [piece for each in inner if isinstance(each, torch.Tensor) for piece in pieces(torch, each)]
    if tensor.layout is not torch.strided:
        return [piece for part in internals.sparse_parts(tensor) for piece in pieces(torch, part)]
    try:
        storage, storage_bytes = internals.storage_of(tensor)
    except RuntimeError as error:  # such as what vmap or functional_call has put in a parameter's place
        if comes_from_signal_handler(error):
            raise
        raise Unreadable(str(error)) from None
    element_bytes = tensor.element_size()
    # expand() inflates the count of elements, and FSDP frees a storage under its tensor.
    own_bytes = min(tensor.numel() * element_bytes, storage_bytes)
    return [Piece(str(tensor.device), storage, storage_bytes, tensor.storage_offset() * element_bytes, own_bytes)]


def logical_count(torch: Any, tensor: Any) -> int:
    """The parameters that a tensor stands for."""
    return 0 if torch.nn.parameter.is_lazy(tensor) else int(tensor.numel())


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")
