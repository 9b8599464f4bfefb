"""The limit on a process's RAM, and how much of it is taken."""

from collections.abc import Iterable

from tuiwatch import cgroups
from tuiwatch.model.frame import Host
from tuiwatch.model.host_memory import RamLimit
from tuiwatch.units import MIB

# v1 writes "no limit" as a number near 2**63.
_NO_LIMIT_BYTES = 1 << 60
# These leave out tmpfs and /dev/shm, which `file` and `cache` include and the kernel cannot drop.
_RECLAIMABLE_V2 = ("active_file", "inactive_file", "slab_reclaimable")
_RECLAIMABLE_V1 = ("total_active_file", "total_inactive_file")


def ram_limit(folders: Iterable[str], host: Host) -> RamLimit | None:
    """Of these cgroups, the one with the least room. Without a limit below the machine's, the machine."""
    total_bytes = host.ram_total_bytes
    limits = (limit for limit in map(_limit, folders) if limit and limit.bytes < (total_bytes or _NO_LIMIT_BYTES))
    machine = RamLimit("machine", total_bytes, _whole_mib(host.ram_used_bytes)) if total_bytes else None
    return min(limits, key=lambda limit: limit.bytes - (limit.used_bytes or 0), default=machine)


def _limit(folder: str) -> RamLimit | None:
    stat = cgroups.table(f"{folder}/memory.stat")
    if limit_bytes := cgroups.number(f"{folder}/memory.max"):
        return RamLimit("cgroup", limit_bytes, _used(f"{folder}/memory.current", stat, _RECLAIMABLE_V2))
    # In a container, this figure alone tells of the limits of ancestors.
    if limit_bytes := stat.get("hierarchical_memory_limit") or cgroups.number(f"{folder}/memory.limit_in_bytes"):
        return RamLimit("cgroup", limit_bytes, _used(f"{folder}/memory.usage_in_bytes", stat, _RECLAIMABLE_V1))
    return None


def _used(path: str, stat: dict[str, int], reclaimable: tuple[str, ...]) -> int | None:
    if (usage_bytes := cgroups.number(path)) is None or reclaimable[0] not in stat:
        return None
    return _whole_mib(max(0, usage_bytes - sum(stat.get(name, 0) for name in reclaimable)))


def _whole_mib(size_bytes: int | None) -> int | None:
    """A recording stores what has changed, and the last digits always have."""
    return size_bytes and max(1, round(size_bytes / MIB)) * MIB
