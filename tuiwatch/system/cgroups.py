"""This module finds and reads a process's cgroup, in v1 and v2. The hook uses it too."""

import os
import re
from collections.abc import Callable
from functools import lru_cache

MOUNTS = "/proc/self/mountinfo"
VMSTAT = "/proc/vmstat"
OOM_COUNTERS = ("memory.events", "memory.oom_control")

# These leave out tmpfs and /dev/shm, which `file` and `cache` include and the kernel cannot drop.
_RECLAIMABLE_V2: tuple[str, ...] = ("active_file", "inactive_file", "slab_reclaimable")
_RECLAIMABLE_V1 = ("total_active_file", "total_inactive_file")

Read = Callable[[str], str]


def read(path: str) -> str:
    """Return a file's text, or nothing if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def number(path: str, read: Read = read) -> int | None:
    """Return the number in a file, or None. v2's `max` and v1's -1, which mean no limit, give None too."""
    text = read(path).strip()
    return int(text) if text.isdecimal() else None


def table(path: str, read: Read = read) -> dict[str, int]:
    """Read a file that has a name and a number on each line."""
    lines = (line.split() for line in read(path).splitlines())
    return {words[0].rstrip(":"): int(words[1]) for words in lines if len(words) > 1 and words[1].isdecimal()}


def membership(pid: int) -> str:
    return read(f"/proc/{pid}/cgroup")


def folders(pid: int, controller: str) -> tuple[str, ...]:
    """Return the folder of a process's cgroup and then its ancestors', as far as they are mounted here."""
    return folders_of(membership(pid), controller)


def folders_of(member_of: str, controller: str) -> tuple[str, ...]:
    """Return what `folders` does for every process with this `membership`, which spares reading the mounts for each."""
    return _folders(member_of, read(MOUNTS), controller)


@lru_cache(maxsize=8)
def _folders(member_of: str, mounts: str, controller: str) -> tuple[str, ...]:
    entries = (line.split(":", 2) for line in member_of.splitlines())
    paths = {name: entry[2] for entry in entries if len(entry) == 3 for name in entry[1].split(",")}
    is_v1 = controller in paths
    names = _names(paths.get(controller if is_v1 else "", ".."))
    # A cgroup outside our namespace is given as a path that leads above the root.
    if ".." in names:
        return ()
    found: tuple[str, ...] = ()
    for mount in re.finditer(r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", mounts, re.MULTILINE):
        root, point = _names(_unescaped(mount[1])), _unescaped(mount[2])
        has_controller = controller in mount[4].split(",") if is_v1 else mount[3] == "cgroup2"
        if has_controller and names[: len(root)] == root:
            below = names[len(root) :]
            chain = tuple(os.path.join(point, *below[:depth]) for depth in range(len(below), -1, -1))
            found = max(found, chain, key=len)
    return found


def memory_limit(folder: str, read: Read = read) -> tuple[int, int | None] | None:
    """Return a cgroup's limit on RAM, and how much of that holds what the kernel cannot drop."""
    if limit_bytes := number(f"{folder}/memory.max", read):
        stat, usage, reclaimable = table(f"{folder}/memory.stat", read), "memory.current", _RECLAIMABLE_V2
    elif limit_bytes := number(f"{folder}/memory.limit_in_bytes", read):
        stat, usage, reclaimable = table(f"{folder}/memory.stat", read), "memory.usage_in_bytes", _RECLAIMABLE_V1
        # In a container, this figure alone tells of the limits of ancestors.
        limit_bytes = stat.get("hierarchical_memory_limit") or limit_bytes
    else:
        return None
    if (usage_bytes := number(f"{folder}/{usage}", read)) is None or reclaimable[0] not in stat:
        return limit_bytes, None
    return limit_bytes, max(0, usage_bytes - sum(stat.get(name, 0) for name in reclaimable))


def oom_counter(pid: int) -> str | None:
    """Return the file in which the nearest cgroup counts the OOM killer's victims."""
    files = (f"{folder}/{name}" for folder in folders(pid, "memory") for name in OOM_COUNTERS)
    return next((path for path in files if oom_kills(path) is not None), None)


def oom_kills(path: str) -> int | None:
    found = re.search(r"(?m)^oom_kill (\d+)$", read(path))
    return int(found[1]) if found else None


def _names(path: str) -> list[str]:
    return [name for name in path.split("/") if name]


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)
