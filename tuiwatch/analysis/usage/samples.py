"""Judges each sample: who holds which GPU, and whether they use it."""

import math
from collections import defaultdict
from itertools import pairwise
from statistics import median_low

from tuiwatch.model.frame import Frame
from tuiwatch.model.usage import Holding, Stretch, tick

_HARDLY_BUSY_PERCENT = 5
_LONGEST_INTERVAL_S = 3600
_LATENESS_S = 3
_BUSY, _IDLE, _UNKNOWN = "busy", "idle", "unknown"

# Whether no process was left out, the GPUs that answered, and the state of each user on each GPU.
_Verdict = tuple[bool, tuple[int, ...], tuple[tuple[str | None, int, str], ...]]


def is_gap(step_s: float, usual_s: float) -> bool:
    return step_s > 2 * min(usual_s, _LONGEST_INTERVAL_S) + _LATENESS_S


class Samples:
    """Gathers one stretch. Only the samples from `since` to `until` count toward its peaks."""

    def __init__(self, *, whole_host: bool, since: float = -math.inf, until: float = math.inf) -> None:
        self._whole_host, self._since, self._until = whole_host, since, until
        self._times: list[float] = []
        self._verdicts: list[_Verdict] = []
        self._peaks: dict[str | None, int] = {}

    def add(self, frame: Frame) -> None:
        if self._times and not self._times[-1] <= frame.time <= self._times[0] + _LONGEST_INTERVAL_S:
            return  # no recorder writes such a stretch, and its masks would have no bound
        whole = self._whole_host and not frame.hidden_processes
        loads = {gpu.index: gpu.utilization_percent for gpu in frame.gpus if gpu.state == "ok"}
        credited = dict.fromkeys(loads, 0)
        shares: dict[tuple[str | None, int], int | None] = {}
        used: dict[str | None, int] = {}
        for process in frame.processes:
            user = process.user
            for use in process.gpus:
                if (index := use.index) not in loads:
                    continue
                if share := use.sm_percent:
                    credited[index] += share
                if use.kind == "G":
                    continue
                if not shares.get(key := (user, index)):
                    # The driver credits the work of MPS's clients to its server.
                    is_zero = share == 0 and "M" not in use.kind and shares.get(key, 0) == 0
                    shares[key] = share or (0 if is_zero else None)
                if use.used_bytes is not None:
                    used[user] = used.get(user, 0) + use.used_bytes
        states = []
        for (user, index), share in shares.items():
            load = loads[index]
            if share:
                state = _BUSY
            elif load == 0 or (share == 0 and (load or 0) <= _HARDLY_BUSY_PERCENT + 2 * credited[index]):
                state = _IDLE
            else:
                is_alone = whole and sum(other == index for _, other in shares) == 1
                state = _BUSY if load and is_alone else _UNKNOWN
            states.append((user, index, state))
        self._times.append(frame.time)
        self._verdicts.append((whole, tuple(loads), tuple(states)))
        if self._since <= frame.time <= self._until:
            for user, used_bytes in used.items():
                if used_bytes > self._peaks.get(user, -1):
                    self._peaks[user] = used_bytes

    def stretch(self) -> Stretch | None:
        if not (times := self._times):
            return None
        steps = [later - earlier for earlier, later in pairwise(times)]
        usual_s = round(median_low(steps), 3) if steps else None
        sampled = whole = 0
        answering: dict[int, int] = defaultdict(int)
        masks: dict[tuple[str | None, int], dict[str, int]] = defaultdict(lambda: defaultdict(int))
        for (is_whole, gpus, states), mask in self._masks(usual_s or 0).items():
            sampled, whole = sampled | mask, whole | mask * is_whole
            for index in gpus:
                answering[index] |= mask
            for user, index, state in states:
                masks[user, index][state] |= mask
        holdings = [Holding(*key, sum(own.values()), own[_BUSY], own[_IDLE]) for key, own in masks.items()]
        parts = list(answering.items()), holdings, list(self._peaks.items())
        return Stretch(times[0], times[-1], usual_s, sampled, whole, *parts)

    def _masks(self, usual_s: float) -> dict[_Verdict, int]:
        """A sample stands for the time since the one before, as the driver's utilisation does."""
        masks = defaultdict(int, {self._verdicts[0]: 1})
        first = tick(self._times[0])
        for (earlier, later), verdict in zip(pairwise(self._times), self._verdicts[1:], strict=True):
            if not is_gap(later - earlier, usual_s):
                masks[verdict] |= (2 << tick(later) - first) - (2 << tick(earlier) - first)
        return masks
