"""This module is the one way to write a size, a count, a time or a list of GPUs, on every screen and report."""

import re
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

UNKNOWN = "N/A"

_IN_MIB = ContextVar("in_mib", default=False)
_SIZE = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?:([kmgt])(?:i?b?)|b|bytes)", re.IGNORECASE | re.ASCII)


def parse_size(text: str) -> int:
    """Parse a size. `24GiB`, `24G`, `24 gb` and `24576MiB` are the same, as cards are sold in binary gigabytes."""
    if text.strip() == "0":
        return 0
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError(f"{text[:40]!r} is not a size: give a number and a unit, such as 512MiB or 24GiB")
    return round(float(match[1]) * (1 << 10 * "bkmgt".index((match[2] or "b").lower())))


def mib(size_bytes: int | None) -> str:
    """Write whole MiB, as in nvidia-smi's table. Only nothing is shown as 0."""
    if size_bytes is None:
        return UNKNOWN
    return "<1" if 0 < size_bytes <= MIB // 2 else str(round(size_bytes / MIB))


@contextmanager
def sizes_in_mib() -> Iterator[None]:
    """Write every GPU size in MiB within this block, as the monitor does. Other threads are not affected."""
    token = _IN_MIB.set(True)
    try:
        yield
    finally:
        _IN_MIB.reset(token)


def size(size_bytes: float | None) -> str:
    """Write a size of GPU memory as `2.76 GiB`, or on the monitor as `2826 MiB`."""
    if size_bytes is None or not _IN_MIB.get():
        return ram_size(size_bytes)
    if 0 < abs(size_bytes) < MIB:
        return f"{exact_mib(int(size_bytes))} MiB"
    return f"{size_bytes / MIB:.{1 if 0 < abs(size_bytes) < 10 * MIB else 0}f} MiB"


def short_size(size_bytes: float | None) -> str:
    """Write a size of GPU memory as `2.8G`, or on the monitor as `2826 MiB`."""
    return size(size_bytes) if _IN_MIB.get() else short_ram_size(size_bytes)


def bare_size(size_bytes: float | None) -> str:
    """Write a size of GPU memory as `2.8G`, or on the monitor as `2826`, for a place whose heading says MiB."""
    return mib(round(size_bytes)) if size_bytes is not None and _IN_MIB.get() else short_ram_size(size_bytes)


def ram_size(size_bytes: float | None) -> str:
    """Write three or four digits and a unit: `512 B`, `7.5 MiB`, `414 MiB`, `2.76 GiB`."""
    if size_bytes is None:
        return UNKNOWN
    magnitude = abs(size_bytes)
    if magnitude >= GIB:
        return f"{size_bytes / GIB:.{2 if magnitude < 100 * GIB else 1}f} GiB"
    for unit, name in ((MIB, "MiB"), (KIB, "KiB")):
        if magnitude >= unit:
            return f"{size_bytes / unit:.{1 if magnitude < 10 * unit else 0}f} {name}"
    return f"{size_bytes:.0f} B"


def short_ram_size(size_bytes: float | None) -> str:
    """Write a size in at most five characters below a tebibyte: `414M`, `66.6G`."""
    if size_bytes is None:
        return UNKNOWN
    if size_bytes >= 1000 * MIB:
        return f"{size_bytes / GIB:.{1 if size_bytes < 99.9 * GIB else 0}f}G"
    if size_bytes > 0 and _IN_MIB.get():  # On the monitor, M is left to mean millions of parameters.
        return f"{max(0.01, size_bytes / GIB):.2f}G"
    if size_bytes >= 1000 * KIB:
        return f"{size_bytes / MIB:.0f}M"
    return f"{max(1, size_bytes / KIB):.0f}K" if size_bytes > 0 else "0"


def count(number: int) -> str:
    """Write a count as `8,192`, `855.7M` or `70.55B`."""
    if number >= 10**9:
        return f"{number / 1e9:.2f}B"
    return f"{number / 1e6:.1f}M" if number >= 10**6 else f"{number:,}"


@lru_cache(maxsize=256)
def duration(seconds: float | None) -> str:
    """Write a time as `20ms`, `4.2s`, `42s`, `7m05s`, `3h20m` or `12d04h`."""
    if seconds is None:
        return UNKNOWN
    if seconds < 10:
        return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f}ms" if 0 < seconds < 1 else f"{max(0, seconds):.1f}s"
    minutes, rest = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def named_gpus(indices: Iterable[int]) -> str:
    """Name GPUs as `GPU 3` or `GPUs 0, 1 and 3`."""
    *others, last = map(str, sorted(set(indices)))
    return f"GPUs {', '.join(others)} and {last}" if others else f"GPU {last}"


def plural(number: int, noun: str) -> str:
    many = noun + "es" if noun.endswith("s") else re.sub("ry$", "rie", noun) + "s"
    return f"{number:,} {noun if number == 1 else many}"


def clock(seconds: float, pattern: str = "%H:%M:%S") -> str:
    try:
        return time.strftime(pattern, time.localtime(seconds))
    except (OverflowError, OSError, ValueError):
        return UNKNOWN


def date(seconds: float) -> str:
    return clock(seconds, "%Y-%m-%d %H:%M:%S %Z")


def ranges(numbers: Iterable[int]) -> str:
    """Write numbers as `0-3,6`."""
    if len(ordered := sorted(numbers)) == 1:
        return str(ordered[0])
    runs: list[list[int]] = []
    for number in ordered:
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def exact_mib(size_bytes: int) -> str:
    return "<0.01" if 0 < size_bytes < MIB / 200 else f"{size_bytes / MIB:.2f}"


def exact_count(number: int | None) -> str:
    return UNKNOWN if number is None else f"{number:,}"


def rate(per_s: float | None) -> str:
    """Write a rate of samples or tokens, or a dash for a job that gives none."""
    return "-" if per_s is None else f"{per_s:,.1f}"


def decimal(value: float | None, decimals: int | None, unknown: str = UNKNOWN) -> str:
    return unknown if value is None else f"{value:.15g}" if decimals is None else f"{value:.{decimals}f}"


def shape_text(shape: Iterable[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"
