"""Leaves the job's state on disk, for `tuiwatch report`: one file a process, holding one line of `wire.jobs`."""

import os
import re
import time
from contextlib import suppress
from dataclasses import replace

from tuiwatch import places
from tuiwatch.files import write_whole
from tuiwatch.model.job import Job
from tuiwatch.wire.jobs import message

KEPT_LAUNCHES = 20
_KEPT_FILES = 2000
_YOUNG_S = 10.0
_DRAFT_IS_ABANDONED_S = 60.0
_PERIOD_S = {"young": 1.0, "old": 5.0}


class LastState:
    def __init__(self) -> None:
        self._directory = os.environ.get("TUIWATCH_TRIAL") or places.last_state_directory()
        self._path: str | None = None
        self._began = time.monotonic()
        self._written_at = 0.0
        self._job: Job | None = None

    def is_due(self) -> bool:
        now = time.monotonic()
        return now - self._written_at >= _PERIOD_S["young" if now - self._began < _YOUNG_S else "old"]

    def write(self, job: Job) -> None:
        """Raises OSError."""
        self._written_at, self._job = time.monotonic(), job
        if self._path is None or not os.path.isdir(self._directory):
            os.makedirs(self._directory, mode=0o700, exist_ok=True)
            os.chmod(self._directory, 0o700)
            own = _plain(f"{job.host}-{job.pid}-{job.started:.0f}")
            launch = _plain(job.launch) if job.launch else own
            self._path = os.path.join(self._directory, f"{launch}.{own}{places.LAST_STATE_SUFFIX}")
            self._prune(launch)
        write_whole(self._path, message(replace(job, stall=None) if job.ending else job), 0o600, sync=False)

    def add_fault(self, fault: str) -> None:
        """Or the silence from here on would read as a kill. Raises OSError."""
        if self._job:
            self.write(replace(self._job, hook_fault=fault))

    def _prune(self, own_launch: str) -> None:
        files = []
        for entry in os.scandir(self._directory):
            with suppress(OSError):  # another rank prunes too
                if entry.name.endswith(places.LAST_STATE_SUFFIX):
                    files.append((entry.stat().st_mtime, entry.name))
                elif entry.name.endswith(".draft") and time.time() - entry.stat().st_mtime > _DRAFT_IS_ABANDONED_S:
                    os.unlink(entry.path)
        kept = {own_launch}
        for place, (_, name) in enumerate(sorted(files, reverse=True)):
            if len(kept) < KEPT_LAUNCHES:
                kept.add(name.partition(".")[0])
            if name.partition(".")[0] not in kept or place >= _KEPT_FILES:
                with suppress(OSError):
                    os.unlink(os.path.join(self._directory, name))


def _plain(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", text)[-100:]
