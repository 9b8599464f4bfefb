"""This module finds the recorders that run on this host, and reads what they last wrote, where that is permitted."""

import glob
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress

from tuiwatch.errors import UserError
from tuiwatch.model.frame import Frame
from tuiwatch.recording.writer import SUFFIX, host_in_name, is_being_written
from tuiwatch.system import procfs


def ask_recorders(take: Callable[[Frame], None]) -> None:
    """Call `take` with each recorder's last frame, on another thread, since a read of a file or a process can hang."""
    with suppress(RuntimeError):
        threading.Thread(target=_read_recorders, args=[take], name="tuiwatch-recorders", daemon=True).start()


def _read_recorders(take: Callable[[Frame], None]) -> None:
    """Read only our own recorders and root's, since another user's could make any job look idle."""
    trusted = (0, os.getuid())
    for path in _open_recordings(trusted):
        from tuiwatch.recording.reader import Recording  # Most hosts have no recorder.

        with suppress(OSError, UserError):
            if os.path.isfile(path) and os.stat(path).st_uid in trusted and is_being_written(path):
                recording = Recording(path)
                if frame := recording.frame_at(recording.end):
                    take(frame)


def _open_recordings(users: tuple[int, ...]) -> Iterator[str]:
    """Yield the newest file of each recorder. It locks that file, and one of its arguments is the directory."""
    host, locks = host_in_name(os.uname().nodename), b""
    with suppress(OSError), open(f"{procfs.ROOT}/locks", "rb") as file:
        locks = file.read()
    for pid in set(map(int, re.findall(rb"FLOCK +\w+ +WRITE +(\d+)", locks))):
        words = os.fsdecode(procfs.command_line(pid)).split("\0") if procfs.owner(pid) in users else []
        if pid != os.getpid() and any(word == "record" or word.startswith("--record") for word in words):
            for word in words:
                folder = os.path.join(f"{procfs.ROOT}/{pid}/cwd", word.removeprefix("--record="))
                yield from sorted(glob.glob(f"{glob.escape(folder)}/{host}.{pid}.*{SUFFIX}"))[-1:]
