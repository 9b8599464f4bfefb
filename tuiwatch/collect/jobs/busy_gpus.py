"""How busy each job's GPUs have lately been while it stepped. One sample of utilisation says little."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from statistics import fmean

from tuiwatch.model.job import Job

_SAMPLES = 10
# A hook tells of its steps about once a second.
_LATE_S = 1.5


@dataclass(slots=True)
class _Readings:
    step: int | None
    stepped_at: float
    stepping: deque[int] = field(default_factory=lambda: deque(maxlen=_SAMPLES))
    since_step: list[int] = field(default_factory=list)
    """They count only if the next step comes in time, since a checkpoint idles the GPU too."""


class BusyGpus:
    def __init__(self) -> None:
        self._by_pid: dict[int, _Readings] = {}

    def percent(self, pid: int, job: Job, now_percent: int | None) -> int | None:
        """Give it each sample. The first stands alone, if the hook says that the job was stepping."""
        if now_percent is None:
            return None
        if (known := self._by_pid.get(pid)) is None:
            self._by_pid[pid] = _Readings(job.step, job.time)
            return None if job.has_paused else now_percent
        is_in_time = job.time - known.stepped_at <= 2 * (job.timing.step_s if job.timing else 0) + _LATE_S
        if job.step == known.step:
            known.since_step = [*known.since_step, now_percent] if is_in_time else []
        else:
            known.stepping.extend([*known.since_step, now_percent] if is_in_time or _kept_pace(known, job) else [])
            known.step, known.stepped_at, known.since_step = job.step, job.time, []
        # The driver's figure lags, so the first samples of a pause may have counted.
        return round(fmean(sorted(known.stepping)[len(known.stepping) // 5 :])) if known.stepping else None

    def keep_only(self, pids: Collection[int]) -> None:
        self._by_pid = {pid: known for pid, known in self._by_pid.items() if pid in pids}


def _kept_pace(known: _Readings, job: Job) -> bool:
    """For samples that lie many steps apart."""
    steps, step_s = (job.step or 0) - (known.step or 0), job.timing.step_s if job.timing else 0
    return steps * step_s >= 0.7 * (job.time - known.stepped_at)
