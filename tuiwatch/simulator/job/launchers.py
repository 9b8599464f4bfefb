"""This module makes each launcher start rank 0 alone, with the true world size, and contact no other machine."""

import os
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from tuiwatch.simulator.job.imports import after_import, wrap_after_import
from tuiwatch.simulator.job.notes import note

_HERE = "127.0.0.1"
# These kernels of DeepSpeed's only change, in place, the state that its Python has allocated.
_OPTIMIZER_OPS = {"fused_adam", "fused_lamb", "fused_lion", "cpu_adam", "cpu_adagrad", "cpu_lion"}


def install() -> None:
    # Lightning and DeepSpeed start a Python for each rank, and are content if it succeeds.
    if (rank := os.environ.get("LOCAL_RANK", "")).isdecimal() and int(rank):
        os._exit(0)
    stand_ins: dict[str, Callable[..., Any]] = {
        "torch.distributed.launcher.api:launch_agent": _torchrun,
        "torch.multiprocessing.spawn:start_processes": _spawn,
        "accelerate.commands.launch:_validate_launch_command": _accelerate,
        "accelerate.utils.other:is_port_in_use": lambda *_, **__: False,
        "lightning.fabric.utilities.device_parser:_sanitize_gpu_ids": _lightning,
        "lightning_fabric.utilities.device_parser:_sanitize_gpu_ids": _lightning,
        "deepspeed.launcher.runner:parse_args": _deepspeed,
    }
    wrap_after_import(stand_ins)
    after_import("deepspeed.ops.op_builder.builder", lambda module: setattr(module.OpBuilder, "load", _deepspeed_op))


def _show_gpus(count: int) -> None:
    if len(os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")) < count:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(count)))


def _torchrun(_: object, config: Any, entrypoint: Any, args: list[Any], **__: object) -> dict[int, Any]:
    # An elastic job has its largest shards when it has its fewest nodes.
    size = config.min_nodes * config.nproc_per_node
    variables = {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "TORCHELASTIC_RESTART_COUNT"), 0),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), size),
        "LOCAL_WORLD_SIZE": config.nproc_per_node,
        "GROUP_WORLD_SIZE": config.min_nodes,
        "ROLE_NAME": config.role,
        "MASTER_ADDR": _HERE,
        "MASTER_PORT": 29500,
        "TORCHELASTIC_MAX_RESTARTS": config.max_restarts,
        "TORCHELASTIC_RUN_ID": config.run_id or "none",
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    _show_gpus(config.nproc_per_node)
    if callable(entrypoint):
        return {0: entrypoint(*args)}
    if status := subprocess.call([entrypoint, *(str(each).replace("${local_rank}", "0") for each in args)]):
        sys.exit(status if status > 0 else 128 - status)
    return {0: None}


def _spawn(start: Any, fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **options: Any) -> Any:
    if nprocs > 1:
        note("unseen", f"Only the first of {nprocs} spawned processes ran.", topic="ranks")
        _show_gpus(nprocs)
    return start(fn, args, min(1, nprocs), *rest, **options)


def _accelerate(validate: Any, args: Any) -> Any:
    # On a machine with one GPU, accelerate would start a single process that is no rank.
    _show_gpus((args.num_processes or 1) // (args.num_machines or 1))
    return validate(args)


def _lightning(check: Any, gpus: list[int], *args: Any, **kwargs: Any) -> Any:
    if sys.modules["torch"].cuda.is_initialized():
        return gpus  # It is too late to show more GPUs, but rank 0 needs only the first.
    _show_gpus(max(gpus, default=0) + 1)
    return check(gpus, *args, **kwargs)


def _deepspeed(parse: Any, *args: Any, **kwargs: Any) -> Any:
    options = parse(*args, **kwargs)
    if not hasattr(options, "no_ssh") and os.path.isfile(options.hostfile):
        sys.exit("This DeepSpeed would start the job on other machines. Simulating a hostfile needs version 0.14.5.")
    vars(options).update(no_ssh=True, node_rank=0, master_addr=_HERE)
    return options


class _NoKernels:
    def __getattr__(self, name: str) -> Callable[..., int]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *_, **__: 0


def _deepspeed_op(builder: Any, *_: object, **__: object) -> _NoKernels:
    """Stand in for an op that DeepSpeed would compile."""
    if builder.name not in _OPTIMIZER_OPS:
        raise RuntimeError(f"The simulator has nothing to stand in for DeepSpeed's {builder.name} op.")
    return _NoKernels()
