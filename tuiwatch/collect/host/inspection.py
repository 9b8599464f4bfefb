"""This module reads a process's environment or relatives, or signals it, on request. None of it enters a frame.

It never acts on another process that has taken the PID.
"""

import os
import signal
import time
from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from functools import partial
from typing import Literal

from tuiwatch.collect.poller import Poller, Task
from tuiwatch.masking import mask_command, mask_variable
from tuiwatch.model.frame import Process
from tuiwatch.model.frozen import frozen
from tuiwatch.system import procfs

Signal = Literal["INT", "TERM", "KILL"]
SIGNALS: tuple[Signal, ...] = ("INT", "TERM", "KILL")

_LONGEST_ENVIRONMENT_BYTES = 1 << 21
_PATIENCE_S = 0.5


class RefusedError(Exception):
    """A request cannot be carried out, and the message tells the user why."""


@frozen
class Identity:
    """An `Identity` names a process. Unlike a PID alone, it never comes to mean another."""

    pid: int
    started: float


@frozen
class TreeProcess:
    pid: int
    parent: int
    user: str | None = None
    command: tuple[str, ...] = ()
    rss_bytes: int | None = None


@frozen
class ProcessTree:
    relatives: tuple[TreeProcess, ...]


@frozen
class Environment:
    variables: tuple[tuple[str, str], ...]
    """These are the names and values, with secrets already masked."""


def identify(process: Process) -> Identity | str:
    """Return a process's identity, or the reason why its PID must be left alone."""
    if process.foreign:
        return "its PID is the host's, and may name another process here"
    if process.has_ended:
        return "it has ended"
    if process.started is None:
        return "its start time is unknown, so its PID cannot be checked"
    return Identity(process.pid, process.started)


class Identities:
    """This checks identities. Make it with the collector, as setting the clock moves the boot time that both use."""

    def __init__(self) -> None:
        self._boot_time = procfs.boot_time()
        self.clock_set_s = 0
        """The starts that it is asked about have been moved by this much."""

    def check(self, identity: Identity) -> None:
        """Raise RefusedError unless the PID still names that process."""
        # A /proc of another namespace would vouch for a different process than the one that gets a signal.
        if self._boot_time is None or procfs.read("self/stat").partition(b" ")[0] != b"%d" % os.getpid():
            raise RefusedError("/proc does not describe this namespace, so its PID cannot be checked")
        stat = procfs.stat(identity.pid)
        if stat is None and not procfs.is_gone(identity.pid):
            raise RefusedError("/proc hides it, so its PID cannot be checked")
        start_ticks = round((identity.started - self.clock_set_s - self._boot_time) * procfs.TICKS_PER_S)
        state = stat.state_of(start_ticks) if stat else procfs.ProcessState.GONE
        if state is procfs.ProcessState.GONE:
            raise RefusedError("it has ended")
        if state is procfs.ProcessState.REUSED:
            raise RefusedError("it has ended, and another process has its PID")


def read_environment(identities: Identities, target: Identity) -> Environment:
    """Return what the process started with. This blocks for as long as a wedged process holds its memory map."""
    identities.check(target)
    try:
        with open(f"{procfs.ROOT}/{target.pid}/environ", "rb") as file:
            identities.check(target)
            entries = file.read(_LONGEST_ENVIRONMENT_BYTES).decode("utf-8", "replace").split("\0")
    except PermissionError:
        raise RefusedError("permission denied; only its owner or root may read it") from None
    except OSError as error:
        identities.check(target)
        raise RefusedError(error.strerror or str(error)) from None
    # A process that sets its own title overwrites the start, and may leave a value without its name.
    pairs = (entry.partition("=") for entry in entries)
    return Environment(tuple(mask_variable(name, value) for name, equals, value in pairs if name and equals))


class ProcessTreeReader:
    def __init__(self, identities: Identities) -> None:
        self._identities = identities
        self._poller = Poller("tuiwatch-family")
        self._users: dict[int, str] = {}

    def read(self, targets: Collection[Identity]) -> ProcessTree:
        """Return the targets that still run, with their ancestors and descendants."""
        try:
            everyone = procfs.every_stat()
        except OSError as error:
            raise RefusedError(f"/proc cannot be listed: {error.strerror}") from None
        roots = set()
        for target in targets:
            with suppress(RefusedError):
                self._identities.check(target)
                roots.add(target.pid)
        stats = {pid: everyone[pid] for pid in sorted(_relatives(everyone, roots & everyone.keys()))}
        uids = {pid: uid for pid in stats if (uid := procfs.owner(pid)) is not None}
        lines: dict[int, bytes] = {}

        def read_line(pid: int) -> None:
            lines[pid] = procfs.command_line(pid)

        # One wedged process, or a silent directory server, must not hide the rest.
        tasks: dict[Hashable, Task] = {pid: partial(read_line, pid) for pid in stats}
        tasks |= {("user", uid): partial(self._look_up, uid) for uid in uids.values() if uid not in self._users}
        self._poller.run(tasks, time.monotonic() + _PATIENCE_S)
        relatives = []
        for pid, stat in stats.items():
            line = lines.get(pid) or b"[%s]%s" % (stat.name, b" <defunct>" * stat.dead)
            user = self._users.get(uids[pid], str(uids[pid])) if pid in uids else None
            command = mask_command(line.decode("utf-8", "replace").split("\0"))
            relatives.append(TreeProcess(pid, stat.parent, user, command, stat.rss_bytes))
        return ProcessTree(tuple(relatives))

    def close(self) -> None:
        self._poller.close()

    def _look_up(self, uid: int) -> None:
        self._users[uid] = procfs.user_name(uid)


def _relatives(everyone: Mapping[int, procfs.Stat], roots: set[int]) -> set[int]:
    children = procfs.children_by_parent(everyone)
    found = roots.union(*(procfs.descendants(pid, children) for pid in roots))
    for pid in roots:
        while (pid := everyone[pid].parent) in everyone and pid not in found:
            found.add(pid)
    return found


def send_signal(identities: Identities, target: Identity, name: Signal) -> None:
    """Send the signal, or raise RefusedError."""
    if target.pid <= 1:
        raise RefusedError(
            "ending PID 1 would end the whole system or container" if target.pid == 1 else "it has no PID"
        )
    if target.pid == os.getpid():
        raise RefusedError("it is this monitor")
    number = signal.Signals[f"SIG{name}"]
    handle = _open_pidfd(target.pid)
    try:
        # It is checked after opening, so that the handle is known to be this process's.
        identities.check(target)
        if handle is None:
            os.kill(target.pid, number)
        else:
            signal.pidfd_send_signal(handle, number)
    except ProcessLookupError:
        raise RefusedError("it has ended") from None
    except PermissionError:
        raise RefusedError("permission denied; only its owner or root may signal it") from None
    except OSError as error:
        raise RefusedError(error.strerror or str(error)) from None
    finally:
        if handle is not None:
            os.close(handle)


def _open_pidfd(pid: int) -> int | None:
    """Return a pidfd, or None: kernels before 5.3, some sandboxes and some builds of Python have none."""
    if not hasattr(os, "pidfd_open") or not hasattr(signal, "pidfd_send_signal"):
        return None
    try:
        return os.pidfd_open(pid)
    except OSError:
        return None
