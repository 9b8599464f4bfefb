"""What a tensor really occupies, and what it stands for."""

from typing import Any, NamedTuple

from tuiwatch.hook import foreign, internals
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
            return _all_pieces(torch, inner)
    if tensor.__dict__ and (stand_ins := foreign.stand_ins(tensor)):
        return [piece for each in stand_ins if isinstance(each, torch.Tensor) for piece in _plain_pieces(torch, each)]
    return _plain_pieces(torch, tensor)


def _all_pieces(torch: Any, tensors: Any) -> list[Piece]:
    return [piece for each in tensors if isinstance(each, torch.Tensor) for piece in pieces(torch, each)]


def _plain_pieces(torch: Any, tensor: Any) -> list[Piece]:
    if tensor.layout is not torch.strided:
        return _all_pieces(torch, internals.sparse_parts(tensor))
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


def shape_and_dtype(torch: Any, tensor: Any) -> tuple[tuple[int, ...], str]:
    """Of the tensor that this one stands for. A lazy one has no elements yet."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    if type(tensor) is not torch.nn.Parameter and torch.nn.parameter.is_lazy(tensor):
        return (0,), dtype
    shape, packing = foreign.logical_form(tensor) if tensor.__dict__ else (None, None)
    return tuple(map(int, tensor.shape if shape is None else shape)), packing or dtype
