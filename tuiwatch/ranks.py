"""A process's place in a distributed job, as its launcher's variables tell it."""

from collections.abc import Mapping

from tuiwatch.model.job import Group

# A launcher inside another comes first, as torchrun does inside srun.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID")),
    (
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"),
    ),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", ("PMI_KVSNAME", "PMI_JOBID", "SLURM_JOB_ID", "SLURM_STEP_ID")),
    ("SLURM_PROCID", "SLURM_NTASKS", "", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
)
VARIABLES = frozenset(name for *counts, keys in _LAUNCHERS for name in (*counts, *keys) if name)


def rank_of(variables: Mapping[str, str]) -> int | None:
    for rank, size, _, _ in _LAUNCHERS:
        # Slurm numbers even a lone batch script.
        if (number := _number(variables, rank)) is not None and (
            rank != "SLURM_PROCID" or (_number(variables, size) or 0) > 1
        ):
            return number
    return None


def group_of(variables: Mapping[str, str], world_size: int | None = None) -> Group | None:
    """`world_size` is torch.distributed's own, which is known even if no launcher has set it."""
    for rank, size, local_size, keys in _LAUNCHERS:
        count = _number(variables, size)
        if _number(variables, rank) is not None and count and count > 1 and world_size in (None, count):
            return _group(variables, keys, count, _is_on_one_host(variables, local_size, count))
    return (
        _group(variables, _LAUNCHERS[0][3], world_size, _is_on_one_host(variables, "", world_size))
        if world_size and world_size > 1
        else None
    )


def _is_on_one_host(variables: Mapping[str, str], local_size: str, size: int) -> bool:
    if (here := _number(variables, local_size)) is not None:
        return here == size
    return variables.get("MASTER_ADDR", "").startswith(("localhost", "127.", "::1", "0.0.0.0"))


def _group(variables: Mapping[str, str], keys: tuple[str, ...], size: int, one_host: bool) -> Group:
    values = [variables[name][:100] for name in keys if name in variables]
    return Group(":".join(values), size, one_host or not values)


def _number(variables: Mapping[str, str], name: str) -> int | None:
    text = variables.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 10 else None
