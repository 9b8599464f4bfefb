"""This module puts a distributed job on PyTorch's fake process group, where every other rank has this one's values."""

import functools
import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from tuiwatch.simulator.job.imports import after_import
from tuiwatch.simulator.job.notes import note
from tuiwatch.simulator.job.operators import replace_kernel, tensors_in

_POINT_TO_POINT = {"send", "recv_", "recv_any_source_"}
_RANKS_DIFFER = "Ranks send each other tensors, as the stages of a pipeline do, so rank 0 cannot stand for the rest."
# NCCL copies the list of tensors that each of these operators is given into one flat tensor.
_FLATTENED_LISTS = {"allgather_": "output_tensors", "reduce_scatter_": "input_tensors"}
# NCCL takes tensors of any shape for these operators, while the fake group needs the shapes to match.
_ANY_SHAPE = {
    "_allgather_base_",
    "_reduce_scatter_base_",
    "allgather_into_tensor_coalesced_",
    "reduce_scatter_tensor_coalesced_",
}


def install() -> None:
    after_import("torch.distributed.distributed_c10d", _fake_groups)
    after_import("torch.distributed", _local_stores)


def _local_stores(distributed: Any) -> None:
    if not distributed.is_available():
        return

    class LocalStore(distributed.HashStore):  # type: ignore[misc]
        host, port = "127.0.0.1", 0

        def __init__(self, *_: object, **__: object) -> None:
            super().__init__()

    for module in (distributed, sys.modules["torch.distributed.rendezvous"]):
        vars(module).update(TCPStore=LocalStore, FileStore=LocalStore)


def _fake_groups(c10d: Any) -> None:
    if (new_group := getattr(c10d, "_new_process_group_helper", None)) is None:
        return

    @functools.wraps(new_group)
    def new_fake_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(new_group).bind(*args, **kwargs).arguments
        rank, size, backend = given["group_rank"], given["group_size"], given["backend"]
        if not c10d.is_initialized() and size > 1:
            if rank and import_module("multiprocessing").parent_process():
                sys.exit(0)  # The script has started a process for each rank by itself.
            text = f"Only rank {rank} of {size} ran, and the others were taken to be like it."
            note("unseen", text, topic="ranks")
        options = _fake_options(c10d.torch)
        group, store = new_group(**given | {"backend": "fake", "backend_options": options})
        if group in c10d._world.pg_map:
            # Libraries choose their paths by the name of the backend that was asked for.
            c10d._world.pg_map[group] = (backend, store)
            c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(backend))
        return group, store

    c10d._new_process_group_helper = new_fake_group
    # These would wait for the other ranks, or read what they had sent.
    c10d._store_based_barrier = c10d.monitored_barrier = c10d.broadcast_object_list = lambda *_, **__: None
    c10d.ProcessGroup.monitored_barrier = c10d.monitored_barrier


@functools.cache
def _fake_options(torch: Any) -> Any:
    """Load the fake backend, and return the options under which a sum counts each rank, where PyTorch has them."""
    fake = import_module("torch.testing._internal.distributed.fake_pg").FakeProcessGroup
    collectives = _Collectives(torch)
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
        if name.startswith("c10d::") and name != "c10d::check_for_nan":
            for key in ("CPU", "CUDA"):
                replace_kernel(torch, name, collectives.run, key)
    options = fake.Options() if hasattr(fake, "Options") else None
    if options is not None and hasattr(options, "simulate_uniform_ranks"):
        options.simulate_uniform_ranks = True
    return options


class _Collectives:
    """This class adds what NCCL does to memory, and the fake group does not."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._communicators: set[str] = set()
        self._in_flight: Any = None

    def run(self, operator: Any, native: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        torch, name = self._torch, operator._opname
        if name in _POINT_TO_POINT:
            note("unsupported", _RANKS_DIFFER)
            raise RuntimeError(_RANKS_DIFFER)
        tensors = [*tensors_in(torch, args[:2])]
        if name in _ANY_SHAPE and any(each.dim() != 1 for each in tensors):
            return operator(*map(_flat, args[:2]), *args[2:], **kwargs)
        if "gather" in name and len({each.untyped_storage() for each in tensors}) == len(tensors) == 2:
            tensors[0].data.zero_()  # A tensor that is only written in parts would count as having no values.
        given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
        group = torch.distributed.ProcessGroup.unbox(given["process_group"])
        if any(each.is_cuda for each in tensors) and self._uses_nccl(group):
            self._in_flight = None
            self._allow_for(group)
            if name in _FLATTENED_LISTS:
                parts = given[_FLATTENED_LISTS[name]][0]
                flat = parts[0].new_empty(sum(each.numel() for each in parts))
                # NCCL keeps it until the script waits, which is taken to be just before its next collective.
                self._in_flight = flat if given.get("async_op", True) else None
        result = native()
        if name == "allreduce_" and not hasattr(_fake_options(torch), "simulate_uniform_ranks"):
            return self._summed(given["tensors"], given["reduce_op"], group.size())
        return result

    def _summed(self, tensors: list[Any], reduction: Any, size: int) -> tuple[list[Any], Any]:
        """Finish an all-reduce for an older fake group, which counts one rank and gives DDP no result."""
        c10d, future = self._torch._C._distributed_c10d, self._torch.futures.Future()
        for each in tensors if reduction.op() == int(c10d.ReduceOp.SUM) else ():
            each.data.mul_(size if each.dtype != self._torch.bool else True)
        future.set_result(tensors)
        return tensors, c10d._create_work_from_future(future).boxed()

    def _uses_nccl(self, group: Any) -> bool:
        return "cuda:gloo" not in self._torch.distributed.distributed_c10d._world.pg_backend_config.get(group, "")

    def _allow_for(self, group: Any) -> None:
        from tuiwatch.analysis.gpu_room import NCCL_BYTES

        if group.size() > 1:
            self._communicators.add(group.group_name)
            count = len(self._communicators)
            text = (
                f"NCCL's buffers are not simulated. The verdict allows {count * NCCL_BYTES >> 20} MiB for those of "
                + (f"{count} process groups." if count > 1 else "one process group.")
            )
            note("unseen", text, count * NCCL_BYTES, "NCCL")


def _flat(tensors: Any) -> Any:
    return [*map(_flat, tensors)] if isinstance(tensors, list) else tensors.data.reshape(-1)
