"""These types say how a job ended, and where it waits if it has stalled."""

import re
import signal
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from tuiwatch.model.frozen import frozen
from tuiwatch.model.holders import SourceLine, ThreadStack

LONGEST_WORK_S = 1800
CRASHES = ("SIGSEGV", "SIGBUS", "SIGABRT", "SIGFPE", "SIGILL")


def signal_name(number: int) -> str:
    with suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"


@frozen
class Collective:
    """A `Collective` is a call of torch.distributed that a rank has begun, and that has not ended."""

    name: str
    place: SourceLine | None = None
    """This is the user's line that began it. Under NCCL, the main thread may have gone on from there."""
    number: int | None = None
    """This counts the collectives of its process group. It and `group` come from PyTorch's flight recorder."""
    group: str | None = None
    calls: int | None = None
    """The recorder holds this many calls from the same stack. A stray collective is a rare one."""


@frozen
class LoaderWorker:
    number: int | None
    pid: int
    frames: tuple[SourceLine, ...] = ()
    """The innermost frame comes first. There are none if the worker does not answer."""
    place: SourceLine | None = None

    @property
    def title(self) -> str:
        return f"DataLoader worker{'' if self.number is None else f' {self.number}'} (PID {self.pid})"


@frozen
class Stall:
    since: float
    place: SourceLine | None = None
    """This is the user's own innermost line on the main thread."""
    innermost: SourceLine | None = None
    is_cpu_busy: bool = False
    """A busy job either computes or spins while it waits for its GPU. Only the GPU's load tells which."""
    is_doubtful: bool = False
    """The viewer sets this if the job may be at work on the CPU."""
    threads: tuple[ThreadStack, ...] = ()
    collective: Collective | None = None
    worker: LoaderWorker | None = None
    """The job waits for a batch from this worker."""
    may_be_idle: bool = False
    """A rank that shows no sign of training may be a server. It has stalled only if another rank waits for it."""

    def doubted(self, now: float) -> "Stall | None":
        """Return what is left of a stall whose job may be at work: nothing, until it has lasted half an hour."""
        return replace(self, is_doubtful=True) if now - self.since >= LONGEST_WORK_S else None


@frozen
class Ending:
    time: float
    error: str | None = None
    """This is the uncaught exception, as `Type: text`."""
    killed: bool = False
    """This is true if a signal ended the job, or if it vanished with neither an exception nor a normal exit."""
    oom_killed: bool | None = None
    """The kernel's count of OOM kills rose as the job died, or as the worker did whose loss made it fail."""
    oom_evidence: str | None = None
    """This names the count that rose: `cgroup`, `machine`, or `since-start` for the cgroup's at an unknown time."""
    dismissed: bool = False
    """This is true if the process was a helper, and its own job terminated it."""
    status: int | None = None
    signal: str | None = None
    handled_signal: str | None = None
    """The job ended itself from within its own handler for this signal."""
    traceback: tuple[SourceLine, ...] = ()
    """The outermost frame comes first."""
    before_reboot: bool = False
    """This is true if the machine started again soon after the job's last sign of life."""

    @property
    def state(self) -> Literal["ended", "failed", "killed"]:
        return "killed" if self.killed else "failed" if self.error or self.status else "ended"

    @property
    def may_be_sigkill(self) -> bool:
        return self.killed and self.signal in (None, "SIGKILL")

    @property
    def error_type(self) -> str | None:
        return self.error and re.split(r"[^\w.]", self.error)[0]

    def as_reaped(self, exit_code: int) -> "Ending":
        """Return the ending as the job's parent has learned it. A code below 0 stands for a signal."""
        if exit_code >= 0:
            return Ending(self.time, status=exit_code) if self.killed else replace(self, status=exit_code)
        if exit_code == -signal.SIGKILL and self.killed:
            return replace(self, signal="SIGKILL")
        name = signal_name(-exit_code)
        return Ending(self.time, self.error, not self.error, signal=name, traceback=self.traceback)
