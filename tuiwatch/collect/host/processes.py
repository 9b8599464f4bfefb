"""This module reads the host's load, and each process's command, owner and limits, cheaply enough for a thousand.

Importing psutil would slow every start by a tenth: see benchmarks/plumbing.py.
"""

import os
import re
import time
from collections.abc import Collection, Hashable, Mapping
from functools import lru_cache, partial
from operator import attrgetter
from typing import NamedTuple

from tuiwatch.collect.poller import Poller, Task
from tuiwatch.masking import mask_command
from tuiwatch.model.frame import Host, Owner
from tuiwatch.model.job import Group
from tuiwatch.system import cgroups, procfs, ranks, settings

_OWNER_VARIABLES = ("HOSTNAME", "SLURM_JOB_ID", "SLURM_JOB_NAME")
_SLURM = re.compile(r"/(?:slurm(?:_[^/\n]+)?/uid_\d+|[^/\n]*slurmstepd\.scope)/job_(\d+)(?:/|$)", re.MULTILINE)
_SLURM_UNIQUE_ID = re.compile(r"slurmstepd\.scope/(s[0-9A-Z]{13})(?:/|$)", re.MULTILINE)
_POD = re.compile(r"kubepods.*?[/-]pod([0-9a-f]{8}[0-9a-f_-]{24,28})")
_CONTAINER = re.compile(r"(?:([a-z-]+)[/-])?(?<![0-9a-f])([0-9a-f]{64})(?:\.scope)?(?=/|$)", re.MULTILINE)
_RUNTIMES = {"docker": "docker", "libpod": "podman", "containerd": "containerd", "crio": "cri-o"}
_SHORT_ID = 12
_LONGEST_NAME = 253

# With more processes than this, they take turns.
_READS_PER_SAMPLE = 96
# CPU time moves in ticks of 10 ms, so a shorter span gives noise.
_SHORTEST_SPAN_S = 0.2
# A young process is the likeliest to rename itself.
_REREAD_S = (2.0, 30.0)
_FIRST_WAIT_S, _LATER_WAIT_S = 1.5, 0.3
_RECHECK_S = 10.0
_CGROUP_S = 30.0
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", settings.DIR, *_OWNER_VARIABLES, *ranks.VARIABLES)


class HostReader:
    def __init__(self) -> None:
        self._name = os.fsencode(os.uname().nodename).decode("utf-8", "replace")
        self._ticks: tuple[int, int] | None = None
        self._cpu_percent: float | None = None

    def read(self) -> Host:
        # The columns after these eight are guests' time, which user time already includes.
        ticks = [int(word) for word in procfs.read("stat", 256).partition(b"\n")[0].split()[1:9]]
        every, idle = sum(ticks), sum(ticks[3:5])
        if self._ticks and (elapsed := every - self._ticks[0]) > 0:
            self._cpu_percent = round(100 * min(1.0, max(0.0, 1 - (idle - self._ticks[1]) / elapsed)), 1)
        self._ticks, memory = (every, idle), procfs.read("meminfo")
        ram, swap = _in_use(memory, b"MemTotal:", b"MemAvailable:"), _in_use(memory, b"SwapTotal:", b"SwapFree:")
        return Host(self._name, self._cpu_percent, *ram, *swap, tuple(map(float, procfs.read("loadavg").split()[:3])))


def _in_use(meminfo: bytes, total_label: bytes, free_label: bytes) -> tuple[int | None, int | None]:
    """Return the total, and what is used of it."""
    total, free = _size_bytes(meminfo, total_label), _size_bytes(meminfo, free_label)
    return total, None if total is None or free is None else max(0, total - free)


def _size_bytes(meminfo: bytes, label: bytes) -> int | None:
    words = meminfo.partition(label)[2].split(None, 1)
    return int(words[0]) * 1024 if words else None


def cpu_limit(pid: int) -> float | None:
    """Return how many cores the process's cgroup and its ancestors let it keep busy, or None if there is no quota."""
    return min((cores for folder in cgroups.folders(pid, "cpu") if (cores := _cores(folder))), default=None)


def _cores(folder: str) -> float | None:
    words = cgroups.read(f"{folder}/cpu.max").split() or [
        cgroups.read(f"{folder}/cpu.cfs_{name}_us").strip() for name in ("quota", "period")
    ]
    if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
        return round(int(words[0]) / int(words[1]), 3)
    return None


def owner(cgroup: str, variables: Mapping[str, str]) -> Owner | None:
    """Return what a process runs under. A Slurm job comes first, whatever container it or its node runs in."""
    if job := _slurm_job(cgroup, variables):
        return job
    prefix, container = found[-1] if (found := _CONTAINER.findall(cgroup)) else ("", "")
    runtime = _RUNTIMES.get(prefix.rpartition("-")[2])
    name = variables.get("HOSTNAME", "")[:_LONGEST_NAME]
    if pod := _POD.search(cgroup):
        return Owner("pod", pod[1].replace("_", "-"), name or None, runtime)
    if container:
        # Unless it is given one, a container's host name only repeats its ID.
        return Owner("container", container[:_SHORT_ID], None if container.startswith(name) else name, runtime)
    return None


def _slurm_job(cgroup: str, variables: Mapping[str, str]) -> Owner | None:
    given = _number(variables.get("SLURM_JOB_ID", ""))
    name = variables.get("SLURM_JOB_NAME", "")[:_LONGEST_NAME] or None
    if job := _SLURM.search(cgroup):
        return Owner("slurm", job[1], name if given is None or str(given) == job[1] else None)
    if given is not None:
        return Owner("slurm", str(given), name)
    return Owner("slurm", job[1], name) if (job := _SLURM_UNIQUE_ID.search(cgroup)) else None


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) <= 10 else None


class SocketHome(NamedTuple):
    """A `SocketHome` is where a job puts its socket. The processes of one container share it."""

    mounts: str | None
    home: str | None
    """This is the folder for sockets that the job was given."""


def socket_home_of(pid: int, home: str | None) -> SocketHome | None:
    """Return where a process puts its socket, or None if our own directories cover it or we may not look."""
    mounts = procfs.link(f"{pid}/ns/mnt")
    # A viewer that was given a directory is asked to keep to it, where paths mean the same to both.
    chose_its_own = home and not os.environ.get(settings.DIR)
    if mounts is None or (mounts == procfs.link("self/ns/mnt") and not chose_its_own):
        return None
    return SocketHome(mounts, os.path.join(procfs.link(f"{pid}/cwd") or "/", home) if home else None)


class ProcessFacts:
    """`ProcessFacts` describe one process, from its start to its end. A reused PID gets new facts."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.uid: int | None = None
        self.started: float | None = None
        self.cpu_percent: float | None = None
        self.rss_bytes: int | None = None
        self.command: tuple[str, ...] = ()
        self.command_read = False
        """Until this is true, `command` is at best the name, in brackets."""
        self.cwd: str | None = None
        self.visible_devices: str | None = None
        self.is_in_pci_order = False
        self.owner: Owner | None = None
        self.rank: int | None = None
        self.numbered_by_srun = False
        self.group: Group | None = None
        self.view: SocketHome | None = None
        self.environment_read = False
        self.uses_gpu: bool | None = False
        self.check_due_at = 0.0
        self.stat: procfs.Stat | None = None
        self.read_at = 0.0
        self.command_due_at = 0.0
        self.stat_at_command: procfs.Stat | None = None
        self.cpu_limit: float | None = None
        self.oom_counter: str | None = None
        self.cgroup_due_at = 0.0
        self._baseline: tuple[float, int] | None = None

    def update(self, stat: procfs.Stat | None, now: float) -> None:
        self.read_at = now
        if stat is None:
            self.cpu_percent = self.rss_bytes = None
            return
        if self.stat is None or stat.name != self.stat.name:
            self.command_due_at = 0.0
            self.command = self.command or _arguments(b"[%s]" % stat.name)
        self.stat, self.rss_bytes = stat, stat.rss_bytes
        if self._baseline is not None:
            then, ticks = self._baseline
            if now - then < _SHORTEST_SPAN_S:
                return
            self.cpu_percent = round(100 * max(0, stat.cpu_ticks - ticks) / procfs.TICKS_PER_S / (now - then), 1)
        self._baseline = now, stat.cpu_ticks

    def read_command(self) -> None:
        if line := procfs.command_line(self.pid):
            self.command, self.command_read = _arguments(line), True
        if folder := procfs.link(f"{self.pid}/cwd"):
            self.cwd = _arguments(os.fsencode(folder))[0]

    def read_environment(self) -> None:
        variables = procfs.variables(self.pid, _VARIABLES)
        self.visible_devices = variables.get("CUDA_VISIBLE_DEVICES")
        self.is_in_pci_order = variables.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        self.owner = owner(procfs.read(f"{self.pid}/cgroup", 1 << 14).decode("utf-8", "replace"), variables)
        self.rank, self.group = ranks.rank_of(variables), ranks.group_of(variables)
        self.numbered_by_srun = ranks.may_be_unrelated(variables) and "MASTER_ADDR" not in variables
        self.view = socket_home_of(self.pid, variables.get(settings.DIR))
        self.environment_read = True

    def read_cgroup(self) -> None:
        self.cpu_limit = cpu_limit(self.pid)
        self.oom_counter = cgroups.oom_counter(self.pid) or self.oom_counter

    def check_gpu_use(self) -> None:
        self.uses_gpu = procfs.uses_gpu(self.pid)


class ProcessTable:
    def __init__(self) -> None:
        self._poller = Poller("tuiwatch-proc")
        self._facts: dict[int, ProcessFacts] = {}
        self._stats = procfs.OpenStats()
        self._users: dict[int, str] = {}
        self._boot_time = procfs.boot_time()
        self._wait_s = _FIRST_WAIT_S

    def read(self, pids: Collection[int], deadline: float, *, always: Collection[int]) -> Mapping[int, ProcessFacts]:
        """Return the facts of these processes. Those in `always` never skip a turn, and have their cgroup read."""
        known, now = self._facts, time.monotonic()
        self._facts = {pid: known.get(pid) or ProcessFacts(pid) for pid in pids}
        self._stats.keep_only(pids)
        tasks: dict[Hashable, Task] = {}
        for turn, facts in enumerate(sorted(self._facts.values(), key=attrgetter("read_at"))):
            if turn < _READS_PER_SAMPLE or facts.pid in always or facts.pid not in known:
                self._refresh(facts, now, tasks)
        for pid in always:
            if (job := self._facts.get(pid)) and now >= job.cgroup_due_at:
                job.cgroup_due_at = now + _CGROUP_S
                tasks["cgroup", pid] = job.read_cgroup
        if tasks:
            self._poller.run(tasks, min(deadline, time.monotonic() + self._wait_s))
        self._wait_s = _LATER_WAIT_S
        return self._facts

    def use_gpus(self, pids: Collection[int], deadline: float) -> dict[int, bool | None]:
        """Tell whether each PID of the last `read` uses a GPU: False without evidence, None if we may not look."""
        now = time.monotonic()
        tasks: dict[Hashable, Task] = {}
        for pid in pids:
            facts = self._facts.get(pid)
            # NVML itself opens the devices in this process.
            if facts and facts.stat and not facts.uses_gpu and now >= facts.check_due_at and pid != os.getpid():
                facts.check_due_at = now + _RECHECK_S
                tasks["gpu", pid] = facts.check_gpu_use
        if tasks:
            self._poller.run(tasks, min(deadline, now + _FIRST_WAIT_S))
        return {pid: pid in self._facts and self._facts[pid].uses_gpu for pid in pids}

    def user(self, facts: ProcessFacts) -> str | None:
        """Return the user's name, or the number where there is none."""
        return None if facts.uid is None else self._users.get(facts.uid) or str(facts.uid)

    def close(self) -> None:
        self._poller.close()

    def close_files(self) -> None:
        """Close what `read` keeps open. No other thread may be reading."""
        self._stats.keep_only(())

    def _refresh(self, facts: ProcessFacts, now: float, tasks: dict[Hashable, Task]) -> None:
        pid = facts.pid
        stat = self._stats.read(pid) if facts.stat else procfs.stat(pid)
        if stat and facts.stat and stat.start_ticks != facts.stat.start_ticks:
            facts = self._facts[pid] = ProcessFacts(pid)
        facts.update(stat, now)
        if stat is None or now < facts.command_due_at:
            return
        soonest_s, latest_s = _REREAD_S
        # A process that has only slept since its command was read has not renamed itself.
        if facts.command_read and stat == facts.stat_at_command and now < facts.command_due_at + latest_s:
            return
        facts.stat_at_command = stat
        if self._boot_time is not None:
            facts.started = self._boot_time + stat.start_ticks / procfs.TICKS_PER_S
        facts.command_due_at = now + min(latest_s, max(soonest_s, time.time() - (facts.started or 0)))
        tasks["command", pid] = facts.read_command
        if not facts.environment_read:
            tasks["environment", pid] = facts.read_environment
        if (uid := procfs.owner(pid)) is not None:
            facts.uid = uid
            if uid not in self._users:
                tasks["user", uid] = partial(self._look_up, uid)

    def _look_up(self, uid: int) -> None:
        self._users[uid] = procfs.user_name(uid)


@lru_cache(maxsize=128)
def _arguments(line: bytes) -> tuple[str, ...]:
    return mask_command(line.decode("utf-8", "replace").split("\0"))
