"""This module launches Triton's and Inductor's kernels as nothing, without compiling or tuning them.

`torch.compile` still writes and runs its own code around the kernels, so its buffers and fusions are the real ones.
"""

import ast
import os
import sys
from functools import cache
from types import SimpleNamespace
from typing import Any

from tuiwatch.simulator.job.imports import after_import
from tuiwatch.simulator.job.notes import folder, note
from tuiwatch.simulator.job.operators import tensors_in
from tuiwatch.simulator.job.values import Origin

_MOST_UNFUSED = 1 << 20
_TUNING_BYTES = 256 << 20
_TUNING = "Triton's kernels were not tuned. The verdict allows 256 MiB for the buffer with which they are timed."
_INTEGERS = "Integers that a Triton kernel writes are not computed. A shape that depends on them could be larger."
_NO_HUB = "Kernels from the Hugging Face Hub could not be loaded. PyTorch's own layers ran, and may need more memory."
_ENVIRONMENT = {
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "0",
    "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE": "0",
    # PyTorch would otherwise compile a few of its own operators, such as an outer product, with Triton or CuTe.
    "TORCH_DISABLE_NATIVE_JIT": "1",
    "USE_PYTORCH_KERNEL_CACHE": "0",
}


def install() -> None:
    caches = {name: os.path.join(folder(), name.lower()) for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
    os.environ.update(_ENVIRONMENT | caches)

    def inductors_cache() -> str:
        # A script may name its own cache, which must not keep the choices that were made here.
        os.makedirs(path := caches["TORCHINDUCTOR_CACHE_DIR"], exist_ok=True)
        return path

    _replace("triton.backends.nvidia.driver", "", CudaUtils=lambda: SimpleNamespace(get_device_properties=_properties))
    _replace("triton.runtime.jit", "JITFunction", run=_run_triton)
    _replace("triton.runtime.autotuner", "Autotuner", _bench=_time, check_disk_cache=lambda *args: args[-1]())
    _replace("torch._inductor.runtime.cache_dir_utils", "", cache_dir=inductors_cache)
    _replace("torch._inductor.runtime.triton_heuristics", "CachingAutotuner", precompile=_time, run=_run_inductor)
    _replace("torch._inductor.runtime.benchmarking", "benchmarker", benchmark_gpu=_time)
    _replace("torch._inductor.codegen.triton", "TritonScheduling", benchmark_codegened_module=lambda *_: (1.0, ""))
    # A real run pads a matrix of an odd size if that proves faster, and the padded copy needs more memory.
    _replace("torch._inductor.fx_passes.pad_mm", "", is_padded_faster=lambda *_: True)
    after_import("torch._inductor.select_algorithm", _choose_without_timing)
    after_import("torch._inductor.graph", _leave_integers_unfused)
    after_import("transformers.integrations.hub_kernels", _do_without_the_hub)


def _replace(module_name: str, owner_name: str, **replacements: Any) -> None:
    """Replace attributes of a module, or of a class or an object in it, if this version of the library has it."""

    def patch(module: Any) -> None:
        if owner := getattr(module, owner_name, None) if owner_name else module:
            for name, replacement in replacements.items():
                setattr(owner, name, replacement)

    after_import(module_name, patch)


def _properties(device: int) -> dict[str, int]:
    card = sys.modules["torch"].cuda.get_device_properties(device)
    return {
        "max_shared_mem": card.shared_memory_per_block_optin,
        "max_num_regs": card.regs_per_multiprocessor,
        "multiprocessor_count": card.multi_processor_count,
        "warpSize": card.warp_size,
        "sm_clock_rate": 1_410_000,
        "mem_clock_rate": 2_619_000,
        "mem_bus_width": 5120,
    }


def _time(*_: object, **__: object) -> float:
    note("unseen", _TUNING, _TUNING_BYTES)
    return 1.0


def _choose_without_timing(module: Any) -> None:
    choose = module.AlgorithmSelectorCache.__call__

    def choose_first(self: Any, name: str, choices: list[Any], *args: Any, **kwargs: Any) -> Any:
        # A library's kernel cannot be fused with its neighbours, so it needs at least as much memory as Triton's.
        unfused = [each for each in choices if isinstance(each, module.ExternKernelCaller)]
        return choose(self, name, [*filter(None, unfused + choices)][:1], *args, **kwargs)

    module.AlgorithmSelectorCache.__call__ = choose_first


def _leave_integers_unfused(module: Any) -> None:
    """Have PyTorch's own operators make a graph's small integers, so that counts and token ids keep their values."""
    is_unfused, torch = getattr(module, "fallback_node_due_to_unsupported_type", None), module.torch

    def is_of_small_integers(node: Any) -> bool:
        result, name = node.meta.get("val"), str(node.target)
        if not isinstance(result, torch.Tensor) or result.is_floating_point() or not result.is_cuda:
            return False
        if not name.startswith(("aten.", "prims.iota.", "prims.convert_element_type.")):
            return False
        tensors = tensors_in(torch, result, [each.meta.get("val") for each in node.all_input_nodes])
        sizes = [size if isinstance(size := each.numel(), int) else size.node.hint for each in tensors]
        is_new = not any(each.alias_info for each in node.target._schema.arguments)
        return is_new and None not in sizes and max(sizes) <= _MOST_UNFUSED

    if is_unfused:
        module.fallback_node_due_to_unsupported_type = lambda node: is_unfused(node) or is_of_small_integers(node)


def _do_without_the_hub(module: Any) -> None:
    """Keep a model's own layers where transformers cannot fetch faster ones, as on a machine with no network."""
    kernelize: Any = getattr(module, "_kernels_kernelize", None)

    def try_to_kernelize(*args: Any, **kwargs: Any) -> None:
        try:
            kernelize(*args, **kwargs)
        except Exception:  # Each HTTP library has errors of its own.
            note("unseen", _NO_HUB)
            module._kernels_kernelize = lambda *_, **__: None

    if kernelize:
        module._kernels_kernelize = try_to_kernelize


class _CompiledKernel:
    """A launch or a warm-up returns this. Some scripts size their grid by it, and then launch it themselves."""

    n_regs, n_spills = 32, 0
    metadata = SimpleNamespace(shared=1024, num_warps=4, num_stages=1)

    def __init__(self, function: Any) -> None:
        self._function = function

    def _init_handles(self) -> None:
        pass

    def __getitem__(self, grid: Any) -> Any:
        return self._function[grid]


def _run_triton(self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> _CompiledKernel:
    if not warmup:
        _forget_values(self.src, dict(zip(self.arg_names, args, strict=False)) | kwargs)
    return _CompiledKernel(self)


def _run_inductor(self: Any, *args: Any, **_: Any) -> None:
    # Inductor leaves constants out of a call, so only its tensors can be matched with names.
    pointers = (name for name, kind in self.triton_meta["signature"].items() if str(kind).startswith("*"))
    tensors = (each for each in args if hasattr(each, "untyped_storage"))
    _forget_values(self.fn.src, dict(zip(pointers, tensors, strict=False)))


def _forget_values(source: str, arguments: dict[str, Any]) -> None:
    """Mark what a kernel may have written as having no values. Token ids that it only reads keep theirs."""
    for name in _written_names(source) & arguments.keys():
        tensor = getattr(arguments[name], "base", arguments[name])  # A descriptor holds its tensor as `base`.
        if hasattr(tensor, "untyped_storage"):
            tensor.untyped_storage().tuiwatch_origin = Origin.NONE
            if not tensor.is_floating_point():
                note("unseen", _INTEGERS)


@cache
def _written_names(source: str) -> frozenset[str]:
    """Return the names from which a kernel makes an address that it stores to, or hands to another function."""
    nodes = [*ast.walk(ast.parse(source))]
    written: set[str] = set()
    for call in (each for each in nodes if isinstance(each, ast.Call)):
        called = ast.unparse(call.func)
        if "store" in called or "atomic_" in called:
            written |= _addresses(call.func, *call.args[:1] or call.keywords)
        elif not called.startswith(("tl.", "triton.language.")):
            written |= _addresses(*call.args, *call.keywords)
    assignments = [each for each in nodes if isinstance(each, ast.Assign | ast.AnnAssign | ast.AugAssign)]
    known = 0
    while known < (known := len(written)):
        for each in assignments:
            if each.value and written & _addresses(*each.targets if isinstance(each, ast.Assign) else [each.target]):
                written |= _addresses(each.value)
    return frozenset(written)


def _addresses(*nodes: ast.AST) -> set[str]:
    """Return the names in some expressions, apart from those that are only loaded from."""
    names = {each.id for each in nodes if isinstance(each, ast.Name)}
    kept = (each for each in nodes if not (isinstance(each, ast.Call) and ast.unparse(each.func).endswith("load")))
    return names.union(*(_addresses(*ast.iter_child_nodes(each)) for each in kept))
