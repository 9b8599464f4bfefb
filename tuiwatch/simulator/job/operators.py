"""This module puts Python kernels in place of PyTorch's own for CUDA tensors.

A dispatch mode would be simpler, but under one PyTorch takes other paths, which need other memory.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from tuiwatch.hook.internals import skip_frame

_NUMBERS = (int, float, bool, complex)

Kernel = Callable[[Any, Callable[[], Any], tuple[Any, ...], dict[str, Any]], Any]
"""A `Kernel` is given the operator, a function that runs the kernel which it replaces, and the call's arguments."""
_kernels: dict[tuple[str, str], Kernel] = {}


@cache
def _library(torch: Any, namespace: str) -> Any:
    return torch.library.Library(namespace, "IMPL")


def operator_named(torch: Any, name: str) -> Any:
    """Return the operator of a name such as `aten::add.Tensor`, or None if this PyTorch lacks it."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)


def replace_kernel(torch: Any, name: str, kernel: Kernel, key: str = "CUDA") -> None:
    if (operator := operator_named(torch, name)) is None:
        return
    if earlier := _kernels.get((name, key)):
        # PyTorch finds a Python kernel by its operator, so one cannot call another through the dispatcher.
        _kernels[name, key] = lambda own, native, *given: kernel(own, lambda: earlier(own, native, *given), *given)
        return
    _kernels[name, key] = kernel
    original = torch.library.get_kernel(operator, key)

    tensor_places = [place for place, each in enumerate(operator._schema.arguments) if str(each.type) == "Tensor"]

    def run(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        def native() -> Any:
            # A number that stands for a tensor has come to Python as a number, and cannot go back as one.
            given = [*args]
            for place in (place for place in tensor_places if place < len(args) and type(args[place]) in _NUMBERS):
                dtype = torch.result_type(next(tensors_in(torch, args), args[place]), args[place])
                given[place] = torch.ones((), dtype=dtype, device="cpu")
            return original.call_boxed(keys, *given, **kwargs)

        return _kernels[name, key](operator, native, args, kwargs)

    # At a graph break, torch.compile would otherwise compile this kernel as if it were the script's own code.
    skip_frame(torch, run, callees=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch warns once that a kernel is being overridden.
        _library(torch, name.partition("::")[0]).impl(operator, run, key, with_keyset=True, allow_override=True)


def tensors_in(torch: Any, *values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(torch, *value)


def with_tensors(torch: Any, value: Any, change: Callable[[Any], Any]) -> Any:
    """Return arguments or results with each tensor changed."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(with_tensors(torch, each, change) for each in value)
    if isinstance(value, dict):
        return {name: with_tensors(torch, each, change) for name, each in value.items()}
    return change(value) if isinstance(value, torch.Tensor) else value
