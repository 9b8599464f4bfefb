"""This module narrows a recording to a period and to some GPUs, for whatever reads a whole one."""

from collections.abc import Iterator
from dataclasses import replace

from tuiwatch.analysis.selection import Selection
from tuiwatch.model.frame import Frame
from tuiwatch.model.recording import Digest
from tuiwatch.recording.timeline import Timeline


class Excerpt(Timeline):
    """An `Excerpt` is a part of a timeline. Its period must hold a frame, and no `gpus` means all of them."""

    def __init__(self, whole: Timeline, since: float, until: float, gpus: frozenset[int]) -> None:
        super().__init__()
        self.header, self.begins_late = whole.header, since > whole.start
        self._whole, self._selection = whole, Selection(gpus)
        self._members_of_whole: list[int] = []
        for member in whole._members(since, until):
            times = [whole._starts[member], whole._ends[member]]
            if times[0] < since or until < times[1]:
                times = [frame.time for frame in whole._frames_of(member) if since <= frame.time <= until]
            if times:
                self._members_of_whole.append(member)
                self._starts.append(times[0])
                self._ends.append(times[-1])
                self._moves_s.append(0)

    def _decode(self, member: int) -> Iterator[Frame]:
        return map(self._selection.apply, self._whole.frames(self._starts[member], self._ends[member]))

    def _stored_digest(self, member: int) -> Digest | None:
        whole, own, span = self._whole, self._members_of_whole[member], (self._starts[member], self._ends[member])
        if span != (whole._starts[own], whole._ends[own]):
            return None
        digest = next(whole.digests(*span), None)
        if not (digest and self._selection.gpus):
            return digest
        first, following = (next(whole.frames(moment), None) for moment in (span[0], span[1] + 1e-4))
        if first and following and _places(first) == _places(following):
            return self._on_gpus(digest, first)
        return None

    def _on_gpus(self, digest: Digest, first: Frame) -> Digest | None:
        """Narrow the digest of a minute by its first frame, or return None if only all its frames can tell."""
        if {(each.pid, each.started) for each in digest.processes} != _places(first).keys():
            return None
        shown = self._selection.apply(first)
        gpus = tuple(each for each in digest.gpus if each.index in self._selection.gpus)
        held = {gpu.index: gpu.memory_used_bytes for gpu in shown.gpus}
        processes = []
        for seen in digest.processes:
            if (process := shown.process(seen.pid)) is None:
                continue
            if process.hidden_gpus:
                # The digest sums a process's memory over all its GPUs.
                if any(each.most_used_bytes != held.get(each.index) for each in gpus):
                    return None
                names = {each.device for each in process.devices}
                devices = tuple(each for each in seen.devices if each.device in names)
                seen = replace(seen, most_used_bytes=process.used_bytes, devices=devices)
            processes.append(seen)
        moments = tuple(each for each in digest.moments if each.pid is None or shown.process(each.pid))
        return replace(digest, gpus=gpus, processes=tuple(processes), moments=moments)


def _places(frame: Frame) -> dict[tuple[int, float | None], list[int]]:
    return {(each.pid, each.started): sorted(each.gpu_indices) for each in frame.processes}
