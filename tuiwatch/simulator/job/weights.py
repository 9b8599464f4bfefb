"""This module keeps a model's weights out of RAM while they are on the CPU, and lets bitsandbytes quantise them.

Files of weights are mapped and not read. Initialising or copying a large weight only gives the result untouched pages,
which read as zeros. Any other tensor may be the job's data, and keeps its values. Nothing changes on the GPU.
"""

import ctypes
import mmap
import os
import re
import sys
import weakref
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial, reduce
from typing import Any

from tuiwatch.simulator.job.imports import after_import, wrap_function
from tuiwatch.simulator.job.notes import note
from tuiwatch.simulator.job.operators import replace_kernel

_MOST_FLOATS, _MOST_INTEGERS = 1 << 16, 1 << 21
_LARGEST_READ_BYTES = 16 << 20
# Python's mmap module lacks these flags. Without the second, Linux refuses to map or fork more than its RAM.
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_WEIGHTS_NAME = re.compile(r"\.weight|\.\d+\.\w+\.\w")
_OUTLIER_SHARE = 0.05
_OUTLIERS = f"LLM.int8's outliers depend on values. {_OUTLIER_SHARE:.0%} of the columns were taken to have some."
_PAGED = "A paged optimizer's state is not counted. It lies outside PyTorch, and moves to RAM when the GPU is full."

_Arguments = tuple[Any, ...]


def install() -> None:
    after_import("torch", _torch_imported)
    after_import("bitsandbytes", _bitsandbytes_imported)


def _torch_imported(torch: Any) -> None:
    weights = _Weights(torch)
    torch.nn.modules.module.register_module_parameter_registration_hook(lambda _, __, own: weights.mark(own))
    wrap_function(torch, "load", weights.load)
    torch.UntypedStorage.from_file = staticmethod(partial(weights.map_file, torch.UntypedStorage.from_file))
    wrap_function(torch.nn.init, "_no_grad_trunc_normal_", weights.truncate)
    after_import("timm.layers.weight_init", lambda module: wrap_function(module, "_trunc_normal_", weights.truncate))
    replace_kernel(torch, "aten::copy_", weights.copy_from_gpu)


def _is_large(tensor: Any) -> bool:
    count = tensor.numel()
    return bool(count > _MOST_FLOATS and (count > _MOST_INTEGERS or tensor.is_floating_point()))


@cache
def _map_pages() -> Any:
    types = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    return ctypes.CFUNCTYPE(ctypes.c_void_p, *types)(("mmap", ctypes.CDLL(None)))


def _zero_without_ram(start: int, size_bytes: int) -> None:
    end = start + size_bytes
    first, last = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    _map_pages()(
        first, last - first, _READ_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED | _MAP_NORESERVE, -1, 0
    )
    ctypes.memset(start, 0, first - start)
    ctypes.memset(last, 0, end - last)


class _Weights:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._files: weakref.WeakKeyDictionary[mmap.mmap, range] = weakref.WeakKeyDictionary()
        """This holds the addresses of each safetensors file of weights that is mapped."""
        self._has_kernels = False

    def mark(self, tensor: Any) -> None:
        """Remember that a tensor's storage holds weights, if it is a large one on the CPU."""
        torch = self._torch
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if is_plain and tensor.is_cpu and _is_large(tensor):
            tensor.untyped_storage().tuiwatch_is_weight = True
            self._replace_kernels()

    def _replace_kernels(self) -> None:
        # A call through Python takes some microseconds, which a process with no weights on the CPU is spared.
        if not self._has_kernels:
            self._has_kernels = True
            initialisers = dict.fromkeys(("uniform_", "normal_", "zero_"), self._initialise)
            for name, kernel in {"copy_": self._copy, "cat": self._join, **initialisers}.items():
                replace_kernel(self._torch, f"aten::{name}", kernel, key="CPU")

    def _is_weight(self, tensor: Any) -> bool:
        if not (tensor.is_cpu and _is_large(tensor)):
            return False
        if getattr(tensor.untyped_storage(), "tuiwatch_is_weight", False) or type(tensor) is self._torch.nn.Parameter:
            return True
        return any(tensor.data_ptr() in addresses for addresses in [*self._files.values()])

    def _blank(self, tensor: Any) -> Any:
        """Let zeros stand for a tensor's values. A strided part of a storage is left as it is."""
        is_whole = tensor.nbytes == tensor.untyped_storage().nbytes()
        if is_whole or tensor.is_contiguous():
            _zero_without_ram(tensor.data_ptr(), tensor.nbytes)
        if is_whole:
            self.mark(tensor)
        return tensor

    def _initialise(self, operator: Any, native: Callable[[], Any], args: _Arguments, _: object) -> Any:
        tensor = args[0]
        if self._is_weight(tensor):
            return self._blank(tensor)
        is_large_zeros = tensor.nbytes > _LARGEST_READ_BYTES and operator._opname == "zero_" and tensor.is_contiguous()
        # A storage that cannot be resized may belong to a file, or to other processes too.
        if is_large_zeros and tensor.untyped_storage().resizable() and not tensor.is_shared():
            _zero_without_ram(tensor.data_ptr(), tensor.nbytes)
            return tensor
        return native()

    def truncate(self, initialise: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
        is_plain = type(tensor) in (self._torch.Tensor, self._torch.nn.Parameter)
        return self._blank(tensor) if is_plain and self._is_weight(tensor) else initialise(tensor, *args, **kwargs)

    def _copy(self, operator: Any, native: Callable[[], Any], args: _Arguments, _: object) -> Any:
        torch, (target, source, *_rest) = self._torch, args
        if not isinstance(source, torch.Tensor):
            # PyTorch is converting the number in an expression such as `x * 2`, and Python has been given it bare.
            exact = torch.uint64 if type(source) is int and source >= 1 << 63 else type(source)
            return operator(target, torch.scalar_tensor(source, dtype=exact, device="cpu"))
        if _is_large(target) and target.shape == source.shape:
            if self._is_weight(source) or type(target) is torch.nn.Parameter:
                return self._blank(target)
            target.untyped_storage().tuiwatch_is_weight = False
        return native()

    def copy_from_gpu(self, _: object, native: Callable[[], Any], args: _Arguments, __: object) -> Any:
        """Treat a large copy from the GPU as a weight, since it has no values either."""
        result, (target, source, *_rest) = native(), args
        return self._blank(result) if target.is_cpu and source.is_floating_point() and _is_large(source) else result

    def _join(self, _: object, native: Callable[[], Any], args: _Arguments, __: object) -> Any:
        torch, parts, axis = self._torch, args[0], args[1] if len(args) > 1 else 0
        # FSDP flattens small parameters, and padding, together with the large ones.
        large = [each for each in parts if each.dim() > 1 or _is_large(each)]
        if not (large and all(map(self._is_weight, large))):
            return native()
        shape = list(large[0].shape)
        shape[axis] = sum(each.shape[axis] for each in parts if each.numel())
        dtype = reduce(torch.promote_types, (each.dtype for each in parts))
        return self._blank(torch.empty(shape, dtype=dtype, device="cpu"))

    def load(self, load: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
        """Stand for `torch.load`, but map a large file and mark the state dicts in it."""
        with suppress(OSError, TypeError, ValueError, AttributeError):  # The file may be a buffer, or be missing.
            path = f if isinstance(f, str | os.PathLike) else f.name if f.tell() == 0 and f.raw else None
            if path and os.path.getsize(path) > _LARGEST_READ_BYTES and zipfile.is_zipfile(path):
                f, kwargs = os.fspath(path), kwargs | {"mmap": True}
        waiting, seen = [loaded := load(f, *args, **kwargs)], set()
        while waiting:
            if isinstance(each := waiting.pop(), Mapping) and id(each) not in seen:
                seen.add(id(each))
                waiting += each.values()
                if any(isinstance(name, str) and _WEIGHTS_NAME.search(name) for name in each):
                    for tensor in each.values():
                        self.mark(tensor)
        return loaded

    def map_file(self, from_file: Callable[..., Any], filename: Any, shared: bool = False, nbytes: int = 0) -> Any:
        if shared or nbytes <= _LARGEST_READ_BYTES:
            return from_file(filename, shared, nbytes)
        with open(filename, "rb") as file:
            mapped = mmap.mmap(file.fileno(), nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE, _READ_WRITE)
        storage = self._torch.frombuffer(mapped, dtype=self._torch.uint8).untyped_storage()
        # A safetensors file begins with the length of its header, which is a JSON object.
        header_bytes = min(int.from_bytes(mapped[:8], "little"), _LARGEST_READ_BYTES)
        if mapped[8:9] == b"{" and _WEIGHTS_NAME.search(mapped[8 : 8 + header_bytes].decode(errors="replace")):
            self._files[mapped] = range(storage.data_ptr(), storage.data_ptr() + nbytes)
            self._replace_kernels()
        return storage


def _bitsandbytes_imported(bitsandbytes: Any) -> None:
    torch = sys.modules["torch"]

    def quantise(operator: Any, native: Callable[[], Any], args: _Arguments, _: object) -> Any:
        if len(args) < 2 or not args[1]:
            return native()
        note("unseen", _OUTLIERS)
        given, threshold = args
        _mask = given.abs() >= threshold  # The real kernel holds this until it returns.
        columns = torch.arange(max(1, int(given.shape[-1] * _OUTLIER_SHARE)), device=given.device)
        return *operator(given, 0.0)[:2], columns

    def get_paged(allocate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        note("unseen", _PAGED)
        return allocate(*args, **kwargs)

    replace_kernel(torch, "bitsandbytes::int8_vectorwise_quant", quantise)
    wrap_function(getattr(bitsandbytes, "functional", None), "get_paged", get_paged)
