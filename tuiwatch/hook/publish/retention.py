"""This module deletes old last states, and marks those of helpers that the job itself has terminated.

It decides what to delete from names, sizes and dates alone, and keeps or deletes a launch whole. A launch's age is the
number of later days on which jobs ran. So a clock that jumps by a year adds one day, not 365.
"""

import functools
import os
import re
import signal
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass, field
from time import time
from typing import Any

from tuiwatch.hook.process_tree import start_ticks
from tuiwatch.hook.threads import rest
from tuiwatch.model.ending import Ending
from tuiwatch.model.job import Job
from tuiwatch.system import paths
from tuiwatch.system.paths import LAST_STATE_SUFFIX
from tuiwatch.wire import last_moments
from tuiwatch.wire.codec import WireError
from tuiwatch.wire.jobs import ending_line, read_last_state

KEPT_DAYS, FAILURES_KEPT_DAYS = 30, 180
MOST_BYTES = 256 << 20
# Small files count as this much, which limits their number too.
_LEAST_FILE_BYTES = 32 << 10
_DAY_S = 86400
# A running job writes every 2 minutes, which is all that can be known of one on another host.
_MAY_RUN_S = 600
GOOD_SUFFIX = ".ok" + LAST_STATE_SUFFIX
_BESIDE = (".draft", last_moments.SUFFIX)
_TO_END = (signal.SIGTERM, signal.SIGKILL)


@dataclass(slots=True)
class _Launch:
    has_failed: bool = False
    written_at: float = 0.0
    size_bytes: int = 0
    names: list[str] = field(default_factory=list)


def suffix(job: Job) -> str:
    """Return the end of the file's name. A job counts as a failure until it has ended well, since it may be killed."""
    is_good = job.state == "ended" and not any(device.ooms for device in job.devices)
    return GOOD_SUFFIX if is_good else LAST_STATE_SUFFIX


def prune(directory: str, names: list[str]) -> float:
    """Delete what is too old, and then the oldest of what is too much. Return the date of the newest file."""
    launches: dict[str, _Launch] = {}
    for name in (name for name in names if name.endswith((LAST_STATE_SUFFIX, *_BESIDE))):
        with suppress(OSError):  # Another job prunes too.
            info = rest(os.lstat, os.path.join(directory, name))
            launch = launches.setdefault(name.partition(".")[0] or name, _Launch())
            launch.has_failed |= not name.endswith((GOOD_SUFFIX, *_BESIDE))
            launch.written_at = max(launch.written_at, info.st_mtime)
            launch.size_bytes += 0 if name.endswith(last_moments.SUFFIX) else max(info.st_size, _LEAST_FILE_BYTES)
            launch.names.append(name)
    newest = max((launch.written_at for launch in launches.values()), default=0.0)
    days = sorted({launch.written_at // _DAY_S for launch in launches.values()})
    if len(days) > 1 and days[-1] - days[-2] > KEPT_DAYS:
        days = []  # The clock may have jumped, so nothing is deleted for its age today.
    total_bytes = sum(launch.size_bytes for launch in launches.values())
    for launch in sorted(launches.values(), key=lambda launch: (launch.has_failed, launch.written_at)):
        age_days = len(days) - bisect_right(days, launch.written_at // _DAY_S)
        is_due = total_bytes > MOST_BYTES or age_days > (FAILURES_KEPT_DAYS if launch.has_failed else KEPT_DAYS)
        if is_due and newest - launch.written_at > _MAY_RUN_S and not any(map(_runs_here, launch.names)):
            total_bytes -= launch.size_bytes
            for name in launch.names:
                with suppress(OSError):
                    rest(os.unlink, os.path.join(directory, name))
    return newest


def _runs_here(name: str) -> bool:
    """Tell whether the file's job still runs. One that is suspended, or whose hook is off, writes nothing."""
    found = re.search(r"-(\d+)-\d+-(\d+)(\.ok)?\.job\.json$", name)
    return found is not None and start_ticks(found[1]) == int(found[2])


def notice_terminations() -> None:
    """Wrap the two functions in which `terminate()` and `kill()` end, for a Pool, a Process or a Popen."""

    def wrap(original: Any, is_for_group: bool) -> Any:
        @functools.wraps(original)
        def send(*args: Any) -> Any:
            ends = len(args) == 2 and type(args[0]) is int and args[1] in _TO_END
            victims = _hooked_processes(args[0], is_for_group) if ends else []
            # A viewer may look as soon as it has died, and until then its own hook may replace the file.
            _record_termination(victims)
            original(*args)
            _record_termination(victims)

        send.__module__ = "os"  # It is pickled by this name.
        return send

    os.kill, os.killpg = wrap(os.kill, False), wrap(os.killpg, True)


def _hooked_processes(target: int, is_group: bool) -> list[tuple[int, int | None]]:
    found = []
    for path in paths.sockets_in(paths.socket_home()):
        pid = int(os.path.basename(path).partition("-")[0])
        with suppress(OSError):
            if pid != os.getpid() and (os.getpgid(pid) if is_group else pid) == target:
                found.append((pid, start_ticks(str(pid))))
    return found


def _record_termination(victims: list[tuple[int, int | None]]) -> None:
    """Add an ending to each victim's last state, since it cannot. One that lives on replaces it at its next save."""
    for path in filter(None, (paths.last_state_of(*each) for each in victims)):
        with suppress(OSError, WireError):
            if (job := read_last_state(path)).may_be_terminated and (not job.ending or job.ending.killed):
                with open(path, "ab") as file:
                    file.write(ending_line(Ending(time(), dismissed=True)))
                if not any(device.ooms for device in job.devices):
                    os.replace(path, path.removesuffix(LAST_STATE_SUFFIX) + GOOD_SUFFIX)
