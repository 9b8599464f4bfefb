"""This module tells which process of a launch this is: the main one, a rank, or a helper that may be terminated."""

import os
import sys
from time import time
from typing import Any

from tuiwatch.hook.process_tree import has_torch, variable
from tuiwatch.masking import shortened
from tuiwatch.model.job import SPAWNED, Group, Job
from tuiwatch.system import cgroups, paths, ranks, settings


def bare_job(torch: Any) -> Job:
    now, oom_counter = time(), cgroups.oom_counter(os.getpid())
    return Job(
        os.getpid(),
        now,
        now,
        str(torch.__version__),
        host=os.uname().nodename,
        is_unrelated_task=True,
        oom_counter=oom_counter,
        oom_kills_at_start=cgroups.oom_kills(oom_counter) if oom_counter else None,
        time_limit=float(limit) if (limit := os.environ.get("SLURM_JOB_END_TIME", "")[:12]).isdecimal() else None,
    )


def rank_and_group() -> tuple[int | None, Group | None]:
    if has_process_group():
        distributed = sys.modules["torch.distributed"]
        return int(distributed.get_rank()), ranks.group_of(os.environ, int(distributed.get_world_size()))
    return ranks.rank_of(os.environ), ranks.group_of(os.environ)


def is_launched_as_rank() -> bool:
    """Tell whether a launcher such as torchrun has numbered this process, and not only one of its ancestors."""
    has_peers = "LOCAL_RANK" in os.environ and ranks.group_of(os.environ) is not None
    return has_peers and variable(str(os.getppid()), "LOCAL_RANK") is None and not _has_hook(os.getppid())


def is_unrelated_task() -> bool:
    communicates = has_process_group() or "horovod" in sys.modules or "mpi4py" in sys.modules
    return ranks.may_be_unrelated(os.environ) and not communicates


def launch() -> str | None:
    variables = os.environ
    if _is_slurm_task():
        return f"slurm-{variables['SLURM_JOB_ID']}-{variables['SLURM_STEP_ID']}"
    if settings.LAUNCH in variables:
        return variables[settings.LAUNCH]
    has_siblings = ranks.rank_of(variables) is not None or ("__mp_main__" in sys.modules and _is_child())
    return f"{os.uname().nodename}-{os.getppid()}-{variables.get('TORCHELASTIC_RUN_ID', '')}" if has_siblings else None


def command() -> tuple[str, ...]:
    """Return the command. A spawned child is given its parent's script and arguments, in place of `-c` and code."""
    is_spawned = sys.orig_argv[-1:] == [SPAWNED] and SPAWNED not in sys.argv
    words = [sys.orig_argv[0], *map(str, sys.argv), SPAWNED] if is_spawned else sys.orig_argv
    return tuple(shortened(word, 4096) for word in words[:500])


def _is_slurm_task() -> bool:
    variables = os.environ
    in_step = "SLURM_JOB_ID" in variables and 0 < len(variables.get("SLURM_STEP_ID", "")) < 10
    return in_step and variables.get("SLURM_NTASKS", "1") != "1"


def _is_child() -> bool:
    return sys.modules["multiprocessing"].parent_process() is not None


class Lineage:
    def __init__(self) -> None:
        self._inherited_rank = _fork_inherited_group or ranks.rank_of(os.environ) is not None
        self._had_own_group = False
        parent, launch = os.getppid(), os.environ.get(settings.LAUNCH)
        is_of_launch = bool(launch) and variable(str(parent), settings.LAUNCH) == launch
        self._is_jobs_child = is_of_launch and _has_hook(parent)
        self.parent_is_hooked = _is_fork_of_hooked or _has_hook(parent) or (is_of_launch and has_torch(str(parent)))

    def is_helper(self, step: int) -> bool:
        """Tell whether this is a daemon, such as a Pool's worker, or a job's child that takes no steps."""
        self._had_own_group |= has_process_group() and not _fork_inherited_group
        if self._had_own_group:
            return False
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing and (parent := multiprocessing.parent_process()):
            if multiprocessing.current_process().daemon:
                return True
            # A job may start its workers before it builds a model, and so before its hook has a socket.
            self._is_jobs_child = self._is_jobs_child or self._inherited_rank or (not step and _has_hook(parent.pid))
        return self._is_jobs_child and not step


def _has_hook(pid: int) -> bool:
    return any(os.path.basename(path).startswith(f"{pid}-") for path in paths.sockets_in(paths.socket_home()))


def has_process_group() -> bool:
    return bool(getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)())


def _note_fork() -> None:
    global _fork_inherited_group, _is_fork_of_hooked
    _fork_inherited_group, _is_fork_of_hooked = has_process_group(), hasattr(os.kill, "__wrapped__")


_fork_inherited_group = _is_fork_of_hooked = False
os.register_at_fork(after_in_child=_note_fork)
