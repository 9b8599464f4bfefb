"""This module defines and reads what a job leaves of its last moments, if it is killed before it can save its state.

A running job keeps its step, stage and memory in a *page* of /dev/shm, which outlives it. A file beside its last state
begins with a copy of that page, at most a second old, for readers on other hosts. Further on, the file has a slot for
crashes and one for each of `SIGNALS`, in which Python's faulthandler writes a traceback as the job dies.
"""

import linecache
import os
import re
import signal
import stat
from contextlib import suppress
from dataclasses import replace

from tuiwatch.masking import mask_source
from tuiwatch.model.ending import Ending
from tuiwatch.model.holders import SourceLine
from tuiwatch.model.job import Allocator, Job
from tuiwatch.system.paths import LAST_STATE_SUFFIX

SUFFIX = ".moments"
PAGES = "/dev/shm"
PAGE_BYTES, COPIED_BYTES, SLOT_BYTES = 4096, 2048, 128 << 10
# These index the page's 64-bit words. From each of the last three on, there is a word for each GPU.
STEP, TIME_MS, NOTICES_CRASHES, ALLOCATED, RESERVED, PEAK = 0, 1, 2, 64, 128, 192
MOST_GPUS = 64
STAGE, PATH = slice(256, 512), slice(COPIED_BYTES, PAGE_BYTES)
SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGXCPU, signal.SIGUSR1, signal.SIGUSR2)

_CRASHES = {
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Aborted": "SIGABRT",
    "Floating": "SIGFPE",
    "Illegal instruction": "SIGILL",
}
_FRAME = re.compile(r'(?m)^  File "(.*)", line (\d{1,9}) in (.*)$')


def page_prefix() -> str:
    return f"tuiwatch-{os.geteuid()}-"


def page_path(job: Job) -> str:
    return os.path.join(PAGES, f"{page_prefix()}{job.pid}-{job.start_ticks}-{job.started:.6f}")


def slot_offset(number: int | None) -> int:
    """Return where the traceback for this signal begins. None stands for every kind of crash."""
    return PAGE_BYTES + SLOT_BYTES * (0 if number is None else 1 + SIGNALS.index(number))


def own_file(path: str, size_bytes: int, *, any_owner: bool = False) -> tuple[bytes, float]:
    """Return the start of a file and its date, or nothing if it is missing or another user has put it there."""
    with suppress(OSError, ValueError), open(os.open(path, os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
        info = os.fstat(file.fileno())
        if stat.S_ISREG(info.st_mode) and (any_owner or info.st_uid == os.geteuid()):
            return file.read(size_bytes), info.st_mtime
    return b"", 0.0


def with_last_moments(job: Job, last_state: str) -> Job:
    """Bring a job that has saved no ending up to date, and give it the ending that a signal has left."""
    path = last_state.removesuffix(LAST_STATE_SUFFIX) + SUFFIX
    data, written_at = own_file(path, slot_offset(SIGNALS[-1]) + SLOT_BYTES, any_owner=True)
    page = own_file(page_path(job), COPIED_BYTES)[0]
    if len(page) == COPIED_BYTES:
        job = replace(_advanced(job, page), step_is_exact=True)
    elif len(data) >= COPIED_BYTES:
        job = _advanced(job, data[:COPIED_BYTES])
    for number in (None, *SIGNALS):
        if dump := data[slot_offset(number) :][:SLOT_BYTES].partition(b"\0")[0].decode("latin-1"):
            name = number.name if number else next((name for text, name in _CRASHES.items() if text in dump[:60]), None)
            ending = Ending(max(job.time, written_at), killed=True, signal=name, traceback=_traceback(dump, job))
            return replace(job, ending=ending)
    return job


def _advanced(job: Job, page: bytes) -> Job:
    words = memoryview(page).cast("q")
    if not 0 < words[TIME_MS] < 1 << 44 or min(words[STEP], *words[ALLOCATED:]) < 0:
        return job
    if words[TIME_MS] / 1000 < job.time - 2 and words[STEP] < (job.step or 0):
        return job
    devices = {each.device: each for each in job.devices}
    for index in (index for index in range(MOST_GPUS) if words[PEAK + index]):
        saved, allocated = devices.get(name := f"cuda:{index}") or Allocator(name), words[ALLOCATED + index]
        peak, reserved = max(saved.peak_allocated_bytes, words[PEAK + index]), max(allocated, words[RESERVED + index])
        devices[name] = replace(
            saved,
            allocated_bytes=allocated,
            reserved_bytes=reserved,
            peak_allocated_bytes=peak,
            peak_reserved_bytes=max(saved.peak_reserved_bytes, reserved, peak),
        )
    step, stage = words[STEP], page[STAGE].rstrip(b"\0").decode(errors="ignore") or None
    stall = job.stall if (step, stage) == (job.step, job.stage) else None
    time = max(job.time, words[TIME_MS] / 1000)
    job = replace(job, notices_crashes=bool(words[NOTICES_CRASHES]))
    return replace(job, time=time, step=step, stage=stage, devices=tuple(devices.values()), stall=stall)


def _traceback(dump: str, job: Job) -> tuple[SourceLine, ...]:
    """Return the frames of the thread that got the signal, or if it ran no Python, those of the main thread."""
    threads = [each for each in dump.split("\n\n") if _FRAME.search(each)] or [""]
    thread = next((each for each in threads if each.startswith("Current thread")), threads[-1])
    frames = ((_unescaped(file), int(line), _unescaped(name)) for file, line, name in _FRAME.findall(thread)[::-1])
    own = (each for each in frames if "/tuiwatch/hook/" not in each[0])
    return tuple(SourceLine(file, line, name, _code(file, line, job)) for file, line, name in own)


def _unescaped(text: str) -> str:
    return re.sub(r"\\(x[0-9a-f]{2}|u[0-9a-ce-f][0-9a-f]{3}|U000[0-9a-f]{5})", lambda it: chr(int(it[1][1:], 16)), text)


def _code(file: str, line: int, job: Job) -> str:
    """Return the text of a line, unless its file has been edited since the job began."""
    with suppress(OSError, ValueError):
        if file.endswith(".py") and os.path.isfile(file) and os.path.getmtime(file) <= job.started:
            linecache.checkcache(file)
            return mask_source(linecache.getline(file, line).strip()[:200])
    return ""
