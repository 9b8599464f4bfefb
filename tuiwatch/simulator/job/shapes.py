"""This module runs the operators of cuDNN, cuFFT, cuSOLVER and CUTLASS by their shapes alone.

Those libraries would need a real GPU even to plan their work. Their results are allocated as PyTorch's meta kernels
describe them, and the verdict allows for the workspaces that they would take.
"""

from collections.abc import Callable
from typing import Any

from tuiwatch.simulator.job.notes import note
from tuiwatch.simulator.job.operators import replace_kernel, tensors_in, with_tensors

# If a large workspace finds no room, PyTorch goes on to an algorithm that needs less.
_ROUNDED_BYTES, _LARGEST_WORKSPACE_BYTES = 64 << 20, 1 << 30
_LIBRARIES = {
    "cuDNN": ("aten::convolution", "aten::convolution_backward"),
    "cuFFT": ("aten::_fft_c2c", "aten::_fft_c2r", "aten::_fft_r2c"),
    "CUTLASS": ("aten::_grouped_mm", "aten::_scaled_grouped_mm", "aten::_scaled_mm", "aten::_int_mm"),
    "cuSOLVER": (
        *(f"aten::_linalg_{name}" for name in ("det", "eigh", "slogdet", "solve_ex", "svd")),
        *(f"aten::linalg_{name}" for name in ("cholesky_ex", "inv_ex", "lu", "lu_factor_ex", "lu_solve", "qr")),
        *("aten::linalg_solve_triangular", "aten::cholesky_solve", "aten::cholesky_inverse"),
    ),
}


def _grouped_product_in_float32(torch: Any, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Allocate the experts' product. CUDA takes float32, but an older PyTorch gives its shape only for 16 bits."""

    def halved(own: Any) -> Any:
        dtype = torch.bfloat16 if own.is_floating_point() else own.dtype
        return torch.empty_strided(own.shape, own.stride(), dtype=dtype, device="meta")

    described = operator(*with_tensors(torch, args, halved), **with_tensors(torch, kwargs, halved))
    return torch.empty_strided(described.shape, described.stride(), dtype=torch.float32, device=args[0].device)


def install(torch: Any) -> None:
    def by_shape(library: str) -> Callable[..., Any]:
        def run(operator: Any, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            is_grouped = operator is torch.ops.aten._grouped_mm.default
            if is_grouped and args[0].dtype == torch.float32 and torch.__version__ < "2.16":
                return _grouped_product_in_float32(torch, operator, args, kwargs)
            inputs = [*tensors_in(torch, args)]

            def like(device: Any) -> Callable[[Any], Any]:
                return lambda own: torch.empty_strided(own.shape, own.stride(), dtype=own.dtype, device=device)

            described = operator(*with_tensors(torch, args, like("meta")), **with_tensors(torch, kwargs, like("meta")))
            result = with_tensors(torch, described, like(inputs[0].device))
            if library != "CUTLASS":
                # A convolution's usual workspace holds its operands in another layout.
                size_bytes = sum(each.nbytes for each in tensors_in(torch, inputs, result))
                allowance_bytes = min(_LARGEST_WORKSPACE_BYTES, size_bytes + -size_bytes % _ROUNDED_BYTES)
                note(
                    "unseen",
                    f"{library}'s workspaces are not simulated, and the verdict allows for them.",
                    allowance_bytes,
                )
            return result

        return run

    for library, names in _LIBRARIES.items():
        for name in names:
            replace_kernel(torch, name, by_shape(library))
    # PyTorch's own batch norm, recurrent layers and attention keep about the same tensors as cuDNN's do.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    type(torch.backends.cudnn).enabled = property(lambda _: True, lambda *_: None)
    torch._C._set_cudnn_enabled = torch._C._set_sdp_use_cudnn = lambda _: None
