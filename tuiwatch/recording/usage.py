"""This module judges who holds which GPU in each sample, and whether they use it, for a recording's index.

The index holds a stretch's masks in hexadecimal, and `*` repeats the mask `sampled`.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import compress, pairwise
from statistics import median_low
from typing import Any

from tuiwatch.model.frame import Frame
from tuiwatch.model.gpu import is_load_explained
from tuiwatch.model.recording import Holding, Stretch, tick
from tuiwatch.wire.codec import decode

_LONGEST_INTERVAL_S = 3600
_LATENESS_S = 3

# A layout is whether no process was left out, the GPUs that answered, and each user on each GPU.
_Layout = tuple[bool, tuple[int, ...], tuple[tuple[str | None, int], ...]]
# Each user on each GPU has a percentage if busy, 0 if idle, and None if that cannot be told.
_Verdicts = list[int | None]


def is_gap(step_s: float, usual_s: float) -> bool:
    return step_s > 2 * min(usual_s, _LONGEST_INTERVAL_S) + _LATENESS_S


class Samples:
    """`Samples` gathers one stretch. Its peaks count only from `since` to `until`, and on `gpus` if any are given."""

    def __init__(
        self, *, whole_host: bool, since: float = -math.inf, until: float = math.inf, gpus: Collection[int] = ()
    ) -> None:
        self._whole_host, self._since, self._until, self._gpus = whole_host, since, until, gpus
        self._times: list[float] = []
        self._runs: list[tuple[_Layout, list[_Verdicts]]] = []
        self._peaks: dict[str | None, int] = {}

    def add(self, frame: Frame) -> None:
        if self._times and not self._times[-1] <= frame.time <= self._times[0] + _LONGEST_INTERVAL_S:
            return  # No recorder writes such a stretch, and its masks would have no bound.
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
                if share:
                    shares[user, index] = share
                elif not (earlier := shares.get(key := (user, index), 0)):
                    # The driver credits the work of MPS's clients to its server.
                    shares[key] = share if earlier == 0 and "M" not in use.kind else None
                if use.used_bytes is not None and (not self._gpus or index in self._gpus):
                    used[user] = used.get(user, 0) + use.used_bytes
        for key, share in shares.items():
            if not share:
                load = loads[index := key[1]]
                if load == 0 or (share == 0 and is_load_explained(load or 0, credited[index])):
                    shares[key] = 0
                else:
                    is_alone = whole and sum(other == index for _, other in shares) == 1
                    shares[key] = load if is_alone else None
        layout = whole, tuple(loads), tuple(shares)
        if not self._runs or self._runs[-1][0] != layout:
            self._runs.append((layout, []))
        self._runs[-1][1].append(list(shares.values()))
        self._times.append(frame.time)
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
        masks: dict[tuple[str | None, int], tuple[int, int, int]] = {}
        each_mask = self._masks(usual_s or 0)
        for (is_whole, gpus, keys), rows in self._runs:
            counted = [(mask, row) for row, mask in zip(rows, each_mask, strict=False) if mask is not None]
            if not counted:
                continue
            own, kept = zip(*counted, strict=True)
            mask = sum(own)
            sampled, whole = sampled | mask, whole | mask * is_whole
            for index in gpus:
                answering[index] |= mask
            for key, verdicts in zip(keys, zip(*kept, strict=True), strict=True):
                held, busy, idle = masks.get(key, (0, 0, 0))
                now_busy = sum(compress(own, verdicts))
                unknown = sum(compress(own, [each is None for each in verdicts])) if None in verdicts else 0
                masks[key] = held | mask, busy | now_busy, idle | mask - now_busy - unknown
        holdings = [Holding(*key, *three) for key, three in masks.items()]
        parts = list(answering.items()), holdings, list(self._peaks.items())
        return Stretch(times[0], times[-1], usual_s, sampled, whole, *parts)

    def _masks(self, usual_s: float) -> Iterator[int | None]:
        """Yield each sample's ticks: those since the sample before, as for the driver's utilisation. None is a gap."""
        yield 1
        first = tick(self._times[0])
        for earlier, later in pairwise(self._times):
            mask = (2 << tick(later) - first) - (2 << tick(earlier) - first)
            yield None if is_gap(later - earlier, usual_s) else mask


def to_json(stretch: Stretch) -> dict[str, Any]:
    def text(mask: int) -> str:
        return "*" if mask == stretch.sampled else f"{mask:x}"

    return {
        "step_s": stretch.step_s,
        "sampled": f"{stretch.sampled:x}",
        "whole": text(stretch.whole),
        "answering": [(index, text(mask)) for index, mask in stretch.answering],
        "holdings": [(user, index, *map(text, masks)) for user, index, *masks in stretch.holdings],
        "peaks": stretch.peaks,
    }


def from_json(data: Any, start: float, end: float) -> Stretch | None:
    """Return the stretch that an index holds, or None if it is absent or unsound."""

    def mask(text: str) -> int:
        return sampled if text == "*" else int(text, 16) & sampled

    def name(user: object) -> str | None:
        return None if user is None else decode(str, user)

    try:
        sampled = int(data["sampled"], 16)
        if sampled < 1 or sampled.bit_length() > tick(end) - tick(start) + 1:
            return None
        return Stretch(
            start,
            end,
            None if data["step_s"] is None else decode(float, data["step_s"]),
            sampled,
            mask(data["whole"]),
            [(decode(int, index), mask(text)) for index, text in data["answering"]],
            [
                Holding(name(user), decode(int, index), mask(held), mask(busy), mask(idle))
                for user, index, held, busy, idle in data["holdings"]
            ],
            [(name(user), decode(int, used_bytes)) for user, used_bytes in data["peaks"]],
        )
    except (TypeError, KeyError, ValueError):
        return None
