"""This module keeps the page and the file that `wire.last_moments` describes.

The job's threads only store to memory. They never touch a disk, which could be slow, full or gone.
"""

import ctypes
import mmap
import os
from contextlib import suppress
from functools import lru_cache, partial
from time import time

from tuiwatch.hook.endings import signals
from tuiwatch.hook.process_tree import start_ticks
from tuiwatch.hook.publish import descriptors
from tuiwatch.hook.threads import rest
from tuiwatch.model.job import Job
from tuiwatch.wire import last_moments as layout
from tuiwatch.wire.last_moments import COPIED_BYTES, MOST_GPUS, PAGE_BYTES, PATH, STAGE, TIME_MS

_MAP_FIXED = 0x10
_SILENT_S = 600
# Python's own mmap would keep a descriptor open, at a low number.
_map = ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_ssize_t] * 6)(("mmap", ctypes.PyDLL(None)))


@lru_cache(maxsize=256)
def stage_bytes(name: str | None) -> bytes:
    room = STAGE.stop - STAGE.start
    return (name or "").encode(errors="replace")[:room].ljust(room, b"\0")


class LastMoments:
    def __init__(self) -> None:
        self.page = mmap.mmap(-1, PAGE_BYTES, mmap.MAP_PRIVATE)
        self.words = memoryview(self.page).cast("q")
        self._paths: list[str] = []
        self._slots: dict[int | None, descriptors.Descriptor] = {}

    def note_memory(self, kind: int, index: int, size_bytes: int) -> None:
        if index < MOST_GPUS:
            self.words[kind + index] = size_bytes

    def keep(self, job: Job, path: str) -> None:
        """Copy the page to the file, making both if need be. Only the saver thread calls this, as it may block."""
        self.words[TIME_MS] = int(time() * 1000)
        with suppress(OSError):
            if not self._is_open():
                self._open(job, path)
            signals.write_tracebacks_to({number: each.fileno() for number, each in self._slots.items()})
            self.words[layout.NOTICES_CRASHES] = signals.notices_crashes()
            rest(partial(os.pwrite, self._slots[None].fileno(), self.page[:COPIED_BYTES]), 0)

    def tick(self, *, is_disk_stuck: bool) -> None:
        """Make sure that a signal still ends the job at once, and that no traceback goes to a file of the job's."""
        self.words[TIME_MS] = int(time() * 1000)
        if is_disk_stuck or not self._is_open():
            signals.write_no_tracebacks()
            self.words[layout.NOTICES_CRASHES] = False
        signals.let_in_stuck_signals()

    def close(self) -> None:
        """Let go of the page and the file, as a forked child must."""
        signals.write_no_tracebacks()
        slots, self._slots = self._slots, {}
        for each in slots.values():
            with suppress(OSError):
                each.close()

    def delete(self) -> None:
        self.close()
        while self._paths:
            with suppress(OSError):
                rest(os.unlink, self._paths.pop())

    def _is_open(self) -> bool:
        slots = list(self._slots.values())
        return bool(slots) and all(each.is_ours for each in slots)

    def _open(self, job: Job, path: str) -> None:
        self.delete()
        self._paths = [path, page_path := layout.page_path(job)]
        slots: dict[int | None, descriptors.Descriptor] = {}
        self.page[PATH] = os.fsencode(path)[:COPIED_BYTES].ljust(COPIED_BYTES, b"\0")
        # Without /dev/shm, the file's copy is all that there is.
        with suppress(OSError), descriptors.create(page_path) as file:
            if os.write(file.fileno(), self.page) == PAGE_BYTES:
                address, flags = ctypes.addressof(ctypes.c_char.from_buffer(self.page)), mmap.MAP_SHARED | _MAP_FIXED
                _map(address, PAGE_BYTES, mmap.PROT_READ | mmap.PROT_WRITE, flags, file.fileno(), 0)
        try:
            for number in (None, *layout.SIGNALS):
                slots[number] = descriptors.create(path, is_new=number is None)
                os.lseek(slots[number].fileno(), layout.slot_offset(number), os.SEEK_SET)
        except OSError:
            for each in slots.values():
                each.close()
            raise
        self._slots = slots


def clear_pages_of_dead_jobs() -> None:
    """Delete the pages that this user's dead jobs have left in RAM. Their files get the last figures first."""
    with suppress(OSError):
        for name in (name for name in os.listdir(layout.PAGES) if name.startswith(layout.page_prefix())):
            page = layout.own_file(path := os.path.join(layout.PAGES, name), PAGE_BYTES)[0]
            pid, ticks, *_ = *name.split("-")[2:], ""
            if len(page) < PAGE_BYTES or str(start_ticks(pid)) == ticks:
                continue
            # A job in another container may be alive, though its PID means nothing here.
            if time() - memoryview(page).cast("q")[TIME_MS] / 1000 > _SILENT_S:
                rest(partial(_copy_to_file, page), page[PATH].partition(b"\0")[0])
                os.unlink(path)


def _copy_to_file(page: bytes, path: bytes) -> None:
    """Keep the file's date, which is the time of the job's death if a signal has written to it."""
    with suppress(OSError), descriptors.create(os.fsdecode(path), is_new=False) as file:
        before = os.stat(file.fileno())
        os.write(file.fileno(), page[:COPIED_BYTES])
        os.utime(file.fileno(), ns=(before.st_atime_ns, before.st_mtime_ns))
