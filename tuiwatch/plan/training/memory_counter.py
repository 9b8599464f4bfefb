"""Counts live storages as the CUDA allocator would."""

import weakref
from functools import partial
from typing import Any

from tuiwatch.hook.internals import sparse_parts
from tuiwatch.plan import internals

_BLOCK_BYTES = 512
# PyTorch's default before Hopper. The forward thread and the backward thread each take one, for good.
_CUBLAS_WORKSPACE_BYTES = 2 * 4096 * 1024 + 8 * 16 * 1024


class MemoryCounter:
    """Sees each operator's results. torch's own MemTracker does too, but takes minutes at 80 layers."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._live: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._live_bytes = 0
        self._stage: str | None = None
        aten = torch.ops.aten
        self._products = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}
        self._with_workspace: set[str | None] = set()
        self.peak_bytes: dict[str, int] = {}
        self.guessed = False
        """The model read a tensor's value, and was told 0."""

    def begin(self, stage: str) -> None:
        self._stage = stage
        self.peak_bytes[stage] = max(self.peak_bytes.get(stage, 0), self._live_bytes)

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if internals.updates_lists_in_place(operator):
            # They allocate nothing, and on fake tensors take most of a step's time.
            return None
        if internals.reads_a_value(self._torch, operator):
            if self._stage == "optimizer":
                # The step count, which is divided by.
                return 1.0
            if not internals.known_value(args[0]):
                self.guessed = True
                return False if args[0].dtype == self._torch.bool else 0.0 if args[0].is_floating_point() else 0
        result = _grouped_product(*args) if internals.is_grouped_product(operator) else operator(*args, **kwargs)
        if operator in self._products and self._stage not in self._with_workspace:
            self._with_workspace.add(self._stage)
            self._live_bytes += _CUBLAS_WORKSPACE_BYTES
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, self._torch.Tensor):
                for part in sparse_parts(tensor) or [tensor]:
                    self._count(part.untyped_storage())
        return result

    def _count(self, storage: Any) -> None:
        key = id(storage)
        if key in self._live:
            return
        size_bytes = -(-storage.nbytes() // _BLOCK_BYTES) * _BLOCK_BYTES
        self._live[key] = weakref.ref(storage, partial(self._free, key)), size_bytes
        self._live_bytes += size_bytes
        if self._stage and self._live_bytes > self.peak_bytes[self._stage]:
            self.peak_bytes[self._stage] = self._live_bytes

    def _free(self, key: int, _: object) -> None:
        self._live_bytes -= self._live.pop(key)[1]


def _grouped_product(left: Any, right: Any, offsets: Any = None, *_: Any) -> Any:
    """The experts' product. Its fake kernel refuses float32, which CUDA takes."""
    groups = () if left.dim() != right.dim() else (len(left if offsets is None else offsets),)
    return left.new_empty(*groups, left.size(-2), right.size(-1))
