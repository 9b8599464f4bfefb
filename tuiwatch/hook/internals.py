"""Every private name of PyTorch that the hook uses, each behind a check."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

Stats = dict[str, Any]

# What torch.compile, FSDP and activation checkpointing call the module that they wrap.
WRAPPER_NAMES = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})


class Cuda:
    """CUDA's allocator. Nothing here starts CUDA or creates a context: ask only once `ready`."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._native = torch._C
        self.read: Any = getattr(self._native, "_cuda_memoryStats", None)

    def ready(self) -> bool:
        return self.read is not None and bool(self._torch.cuda.is_initialized())

    def backend(self) -> str:
        return str(self._native._cuda_getAllocatorBackend())

    def device_count(self) -> int:
        return int(self._native._cuda_getDeviceCount())

    def has_context(self, index: int) -> bool:
        return bool(self._native._cuda_hasPrimaryContext(index))

    def identity(self, index: int) -> tuple[str | None, int]:
        """The device's UUID, which torch has since 2.5, and its usable size."""
        properties = self._torch.cuda.get_device_properties(index)
        uuid = getattr(properties, "uuid", None)
        return None if uuid is None else str(uuid), int(properties.total_memory)

    def fraction(self, index: int) -> float | None:
        getter = getattr(self._native, "_cuda_getMemoryFraction", None)
        return float(getter(index)) if getter else None


def unobserved(torch: Any) -> AbstractContextManager[object]:
    """Keeps our reading of tensors from the job's own function modes and tensor subclasses."""
    disable = getattr(torch._C, "DisableTorchFunction", nullcontext)
    return disable()


def children(module: Any) -> list[tuple[str, Any]]:
    return _entries(module, "_modules")


def own_parameters(module: Any) -> list[tuple[str, Any]]:
    return _entries(module, "_parameters")


def own_buffers(module: Any) -> list[tuple[str, Any]]:
    return _entries(module, "_buffers")


def _entries(module: Any, registry: str) -> list[tuple[str, Any]]:
    entries = module.__dict__.get(registry)
    if not entries:
        return []
    # One call copies a dictionary, so that the job's thread cannot change it midway.
    entries = entries.copy() if isinstance(entries, dict) else entries
    return [(name, value) for name, value in entries.items() if value is not None]


def inner_tensors(tensor: Any) -> Iterator[Any] | None:
    """What a wrapper subclass, such as DTensor, really holds. Its own size and pointer mislead."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return None
    return (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])


def sparse_parts(tensor: Any) -> list[Any]:
    layout = str(tensor.layout)
    if layout == "torch.sparse_coo":
        return [tensor._indices(), tensor._values()]
    if layout in ("torch.sparse_csr", "torch.sparse_bsr"):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if layout in ("torch.sparse_csc", "torch.sparse_bsc"):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return []


def storage_of(tensor: Any) -> tuple[int, int]:
    """An identity that also serves for meta tensors, which have no address; and the storage's size."""
    storage = tensor.untyped_storage()
    return storage._cdata, storage.nbytes()


def accelerate_offload(module: Any, name: str) -> str | None:
    """`cpu` or `disk`, if a hook of accelerate's loads this tensor for each call."""
    top = getattr(module, "__dict__", {}).get("_hf_hook")
    for hook in getattr(top, "hooks", None) or [top]:
        if getattr(hook, "offload", False):
            weights = hook.weights_map
            on_disk = getattr(getattr(weights, "dataset", None), "index", None) or ()
            return "disk" if getattr(weights, "prefix", "") + name in on_disk else "cpu"
    return None
