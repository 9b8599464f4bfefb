"""This module makes the hook's calls to PyTorch's CUDA allocator, and its few to the driver.

The calls to the driver create no context.
"""

import ctypes
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import wraps
from itertools import pairwise
from typing import Any

from tuiwatch.allocator_layout import Counters, counters_of
from tuiwatch.hook.allocator import counters
from tuiwatch.hook.internals import never_compiled, skip_frame
from tuiwatch.hook.process_tree import has_torch
from tuiwatch.model.job import Neighbour

Stats = dict[str, Any]

_MOST_PROCESSES = 512
_UNAVAILABLE = (1 << 64) - 1
_MEMORY_V2 = 2 << 24 | 40
_MOST_READINGS = 32
_PEAK_READERS = ("_cuda_memoryStats", "_accelerator_getDeviceStats")
_PEAK_RESETTERS = ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats")
_TOUCHES_PEAKS = re.compile(r"_(cuda|accelerator)_(?!.*([Hh]ost|Accumulated)).*(Stats|[Pp]eak)")


class _NvmlProcess(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint), ("bytes", ctypes.c_ulonglong), ("instances", ctypes.c_uint * 2))


def device_uuid(index: int) -> str | None:
    """Return a CUDA device's UUID, once CUDA has started."""
    device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
        if cuda.cuDeviceGet(ctypes.byref(device), index) or cuda.cuDeviceGetUuid_v2(raw, device):
            return None
    except (OSError, AttributeError):
        return None
    return "-".join(raw.raw[start:end].hex() for start, end in pairwise((0, 4, 6, 8, 10, 16)))


def holders(uuid: str | None, reserved_bytes: int | None) -> tuple[int | None, tuple[Neighbour, ...]]:
    """Return the driver's figure for this process, and the other processes on the GPU, largest first.

    NVML is asked at an OOM, as PyTorch itself does for its message. Without a context, `reserved_bytes` is None.
    """
    sizes = _bytes_by_pid(uuid)
    own_pid: int | None = os.getpid()
    if own_pid not in sizes and reserved_bytes is not None:
        # In a container NVML gives host PIDs. Ours is the closest that holds all that we have reserved.
        large_enough = {pid: size for pid, size in sizes.items() if size and size >= reserved_bytes}
        own_pid = min(large_enough, key=large_enough.__getitem__, default=None)
    others = sorted((pid for pid in sizes if pid != own_pid), key=lambda pid: -(sizes[pid] or 0))
    names = {pid: name_and_parent(pid)[0] for pid in others[:8] if os.getpid() in sizes or has_torch(str(pid))}
    return sizes.get(own_pid or 0), tuple(Neighbour(pid, sizes[pid], names.get(pid)) for pid in others[:8])


def card_memory(index: int) -> tuple[int, int] | None:
    """Return a CUDA device's free and usable bytes from NVML, which needs no context."""
    found, memory = None, (ctypes.c_ulonglong * 5)(_MEMORY_V2)
    for nvml, handle in _nvml_device(device_uuid(index)):
        if (query := getattr(nvml, "nvmlDeviceGetMemoryInfo_v2", None)) and not query(handle, memory):
            _, total_bytes, drivers_bytes, free_bytes, _ = memory
            found = free_bytes, total_bytes - drivers_bytes
    return found


def _nvml_device(uuid: str | None) -> Iterator[tuple[Any, ctypes.c_void_p]]:
    """Yield NVML with the device's handle, unless either is missing. Run it to its end, which closes NVML."""
    try:
        nvml, handle = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
    except OSError:
        return
    if uuid and not nvml.nvmlInit_v2():
        names = (f"{kind}-{uuid}".encode() for kind in ("GPU", "MIG"))
        if any(not nvml.nvmlDeviceGetHandleByUUID(name, ctypes.byref(handle)) for name in names):
            yield nvml, handle
        nvml.nvmlShutdown()


def _bytes_by_pid(uuid: str | None) -> dict[int, int | None]:
    sizes: dict[int, int | None] = {}
    for nvml, handle in _nvml_device(uuid):
        for kind in ("Compute", "Graphics"):
            # _v2 has had one layout throughout, which _v3 has not.
            query = getattr(nvml, f"nvmlDeviceGet{kind}RunningProcesses_v2", None)
            count, entries = ctypes.c_uint(_MOST_PROCESSES), (_NvmlProcess * (2 * _MOST_PROCESSES))()
            if query and not query(handle, ctypes.byref(count), entries):
                listed = entries[: count.value]
                sizes |= {each.pid: None if each.bytes in (0, _UNAVAILABLE) else each.bytes for each in listed}
    return sizes


def name_and_parent(pid: int) -> tuple[str | None, int | None]:
    with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", errors="replace") as file:
        name, _, rest = file.read().partition("(")[2].rpartition(")")
        return name, int(rest.split()[1])
    return None, None


class Cuda:
    """`Cuda` wraps PyTorch's allocator. Use it once `ready`; then only asking what is free can create a context."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._native = torch._C
        self.read: Any = getattr(self._native, "_cuda_memoryStats", None)
        self.in_place: counters.LiveCounters | None = None
        self.has_context: Any = getattr(self._native, "_cuda_hasPrimaryContext", None)
        self._get_fraction = getattr(self._native, "_cuda_getMemoryFraction", None)
        self._set_fraction: Any = getattr(self._native, "_cuda_setMemoryFraction", None)
        self._fractions: dict[int, float] = {}
        if self._set_fraction and not self._get_fraction:
            # Before torch 2.6 a cap can be known only by seeing it set.
            self._replace("_cuda_setMemoryFraction", lambda _, fraction, index: self.set_fraction(index, fraction))

    def ready(self) -> bool:
        return self.read is not None and bool(self._torch.cuda.is_initialized())

    def exists(self) -> bool:
        """Tell whether there is a GPU. Before CUDA starts, torch asks NVML."""
        return self.read is not None and bool(self._torch.cuda.device_count())

    def start(self) -> bool:
        if self.exists() and self._torch.cuda.is_available():
            self._torch.cuda.init()
        return self.ready()

    def when_started(self, action: Callable[[], None]) -> None:
        """Call `action` as CUDA starts, or now if it has. An exception from it would fail the job's own start."""
        if self.read is not None:
            self._torch.cuda._lazy_call(action)

    def find_counters(self) -> bool:
        """Find the native allocator's counters, so that they can be read without waiting. Return whether it did."""
        self.in_place = counters.find(self.read, self.device_count())
        if self.in_place:
            self.in_place.read(0)
        return self.in_place is not None

    def wait_for_counters(self, index: int) -> Counters:
        """Read the counters as `memory_stats()` does, waiting with the GIL for as long as the allocator is busy."""
        return counters_of(self.read(index))

    def backend(self) -> str:
        return str(self._native._cuda_getAllocatorBackend())

    def device_count(self) -> int:
        return int(self._native._cuda_getDeviceCount())

    def current_device(self) -> int:
        return int(self._torch.cuda.current_device())

    def capturing(self) -> bool:
        return bool(self._native._cuda_isCurrentStreamCapturing())

    def timing_event(self) -> Any:
        """Make an event that is never freed. A forked worker would free its copy, and CUDA fails in a fork."""
        event = self._torch.cuda.Event(enable_timing=True)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(event))
        return event

    def current_stream(self, index: int) -> Any:
        return self._torch.cuda.current_stream(index)

    def identity(self, index: int) -> tuple[str | None, int]:
        """Return the device's UUID and its usable size."""
        properties = self._torch.cuda.get_device_properties(index)
        if hasattr(properties, "uuid"):  # PyTorch has had this since 2.5.
            return str(properties.uuid), int(properties.total_memory)

        return device_uuid(index), int(properties.total_memory)

    def card_name(self, index: int) -> str:
        return str(self._torch.cuda.get_device_properties(index).name)

    def free_and_total(self, index: int) -> tuple[int, int]:
        free, total = self._torch.cuda.mem_get_info(index)
        return free, total

    def free_reserved_and_total(self, index: int) -> tuple[int, int, int]:
        """Return figures of one moment, though another thread may allocate between the driver's answer and torch's.

        If that thread never rests, each reading is a lower bound on the room, and the highest is taken.
        """
        readings, read = [], self.in_place.read if self.in_place else self.wait_for_counters
        for _ in range(_MOST_READINGS):
            before = read(index)
            free, total = self.free_and_total(index)
            if not (before and (after := read(index))):
                readings.append((free, 0, total))
                continue
            released = after.total_released_bytes - before.total_released_bytes
            held_throughout = min(before.reserved_bytes - max(0, released), after.reserved_bytes)
            readings.append((free, max(0, held_throughout), total))
            if not released and before.reserved_bytes == after.reserved_bytes:
                return readings[-1]
        return max(readings, key=sum)

    def fraction(self, index: int) -> float | None:
        if self.backend() != "native":  # Another allocator's getter creates a context, and answers nonsense.
            return self._fractions.get(index)
        return float(self._get_fraction(index)) if self._get_fraction else self._fractions.get(index)

    def set_fraction(self, index: int, fraction: float) -> None:
        self._set_fraction(fraction, index)
        self._fractions[index] = fraction

    def set_cap(self, index: int, cap_bytes: int, total_bytes: int) -> None:
        # The allocator rounds the product down.
        self.set_fraction(index, min(1.0, (cap_bytes + 0.25) / total_bytes))

    def caps_without_context(self) -> bool:
        return self.backend() == "native" and bool(self._torch.__version__ >= "2.10")

    def expandable_segments(self) -> bool:
        applied = getattr(self._native, "_accelerator_getAllocatorSettings", str)()
        settings = applied or os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
        return "expandable_segments:True" in settings.replace(" ", "")

    def benchmarks_cudnn(self) -> bool:
        return bool(self._native._get_cudnn_benchmark())

    def observe_ooms(self, observer: Callable[[int, int, int], object]) -> bool:
        """Call `observer` with each OOM's device, request and free bytes. Return False if this PyTorch cannot."""
        attach = getattr(self._native, "_cuda_attach_out_of_memory_observer", None)
        # Before 2.4, all devices but the first get an empty observer, which turns their OOMs into another error.
        if not (
            attach and self.backend() == "native" and (self._torch.__version__ >= "2.4" or self.device_count() == 1)
        ):
            return False
        attach(lambda index, request_bytes, _limit, free_bytes: observer(index, request_bytes, free_bytes))
        return True

    def unknown_peak_functions(self) -> list[str]:
        known = (*_PEAK_READERS, *_PEAK_RESETTERS)
        return [name for name in dir(self._native) if _TOUCHES_PEAKS.match(name) and name not in known]

    def intercept_peaks(self, read: Callable[[Any, Any], Stats], reset: Callable[[Any, Any], object]) -> None:
        """Replace torch's functions that read and reset peaks. Each of ours is given torch's own and a device."""
        for names, ours in ((_PEAK_READERS, read), (_PEAK_RESETTERS, reset)):
            for name in names:
                self._replace(name, never_compiled(self._torch, ours))

    def limit_fraction(self, most: Callable[[int], float]) -> None:
        self._replace(
            "_cuda_setMemoryFraction", lambda _, share, index: self.set_fraction(index, min(share, most(index)))
        )

    def intercept_fraction(self, ours: Callable[[int], float | None]) -> None:
        self._replace("_cuda_getMemoryFraction", lambda original, index: ours(index) or original(index))

    def _replace(self, name: str, ours: Callable[..., Any]) -> None:
        """Replace a function of `torch._C`, keeping its name for pickle. `ours` is given the original first."""
        if original := getattr(self._native, name, None):

            @wraps(original)
            def replacement(*arguments: object, **options: object) -> Any:
                return original(*arguments, **options) if options else ours(original, *arguments)

            replacement.__module__, replacement.__qualname__ = "torch._C", name
            skip_frame(self._torch, replacement)
            setattr(self._native, name, replacement)
