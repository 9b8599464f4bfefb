"""This module is the one guarded path into NVML, and takes single readings, each with its fallback for old drivers.

`Calls.ask` uses pynvml's wrappers. `Calls.call` goes to the library itself, for the few things that they get wrong:
they refuse text that is not UTF-8, and never fall back on an older symbol. It is also for the readings of every
sample, where the wrappers cost more than the calls.
"""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

import pynvml

UNAVAILABLE_32 = (1 << 32) - 1
UNAVAILABLE_64 = (1 << 64) - 1
MOST_NVLINKS = 36

_TEXT_BYTES = 96
_TEMPERATURE_V1 = 1 << 24 | 12
"""A structure's version holds its number and its size."""

# The obsolete `pynvml` distribution shadows nvidia-ml-py, and keeps the same code one level down.
binding: Any = getattr(pynvml, "nvml", pynvml)

OK: int = binding.NVML_SUCCESS
NOT_SUPPORTED: int = binding.NVML_ERROR_NOT_SUPPORTED
_PERMANENT = (NOT_SUPPORTED, binding.NVML_ERROR_FUNCTION_NOT_FOUND, binding.NVML_ERROR_ARGUMENT_VERSION_MISMATCH)

_COMPUTE_MODES = {0: "default", 1: "exclusive thread", 2: "prohibited", 3: "exclusive process"}
_THROTTLE_BITS = (
    "idle",
    "application clocks",
    "power cap",
    "hardware slowdown",
    "sync boost",
    "software thermal",
    "hardware thermal",
    "power brake",
    "display clock",
    "board limit",
    "reliability",
)
_UNCORRECTED_SINCE_RESET = binding.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, binding.NVML_VOLATILE_ECC


class GpuLost(Exception):
    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


def start() -> int:
    """Open a session, and return NVML's status. NVML counts sessions, so a job's own is not disturbed."""
    try:
        binding.nvmlInit()
    except binding.NVMLError as error:
        status = int(error.value)
        older = _function("nvmlInit_v2") if status == binding.NVML_ERROR_FUNCTION_NOT_FOUND else None
        return older() if older else status
    return OK


def stop() -> None:
    with suppress(binding.NVMLError):  # A driver that has gone away has no session left to close.
        binding.nvmlShutdown()


def exists(name: str) -> bool:
    return _function(name) is not None


def describe(status: int) -> str:
    return str(binding.NVMLError(status))


@cache
def _function(name: str) -> Callable[..., int] | None:
    try:
        function: Callable[..., int] = binding._nvmlGetFunctionPointer(name)
    except binding.NVMLError:
        return None
    return function


class Calls:
    """`Calls` calls NVML on one device, or with no handle on the system. One thread uses it at a time."""

    def __init__(self, handle: object = None) -> None:
        self._handle = () if handle is None else (handle,)
        self._unsupported: set[object] = set()
        self.status = OK
        """This is the latest call's status. Every way of lacking a feature reads NOT_SUPPORTED."""
        self.successes = 0
        self.failure = OK
        """This is the latest status that was neither success nor a lacking feature."""

    def ask(self, name: str, *select: object, also: tuple[object, ...] = ()) -> Any:
        """Return what pynvml's function gives, or None. `select` chooses what is read. It raises GpuLost."""
        status, answer = NOT_SUPPORTED, None
        if (name, select) not in self._unsupported and (function := getattr(binding, name, None)):
            try:
                status, answer = OK, function(*self._handle, *select, *also)
            except binding.NVMLError as error:
                status = error.value
        self._note((name, select), status)
        return answer

    def call(self, name: str, *arguments: object) -> bool:
        """Call the library's own function, and return whether it succeeded. It raises GpuLost."""
        function = None if name in self._unsupported else _function(name)
        self._note(name, function(*self._handle, *arguments) if function else NOT_SUPPORTED)
        return self.status == OK

    def forget_unsupported(self) -> None:
        self._unsupported.clear()

    def number(self, name: str, *select: int) -> int | None:
        """Return a reading, without the pending mode or the sampling period that some functions add."""
        answer = self.ask(name, *select)
        return known(answer[0] if isinstance(answer, list) else answer)

    def plain_number(self, name: str, kind: type[ctypes.c_uint | ctypes.c_ulonglong] = ctypes.c_uint) -> int | None:
        """Return a reading for which the library only fills in one number."""
        answer = kind()
        return known(answer.value) if self.call(name, ctypes.byref(answer)) else None

    def text(self, name: str) -> str | None:
        buffer = ctypes.create_string_buffer(_TEXT_BYTES)
        return (buffer.value.decode("utf-8", "replace") or None) if self.call(name, buffer, _TEXT_BYTES) else None

    def _note(self, key: object, status: int) -> None:
        self.status = status
        if status == OK:
            self.successes += 1
        elif status in _PERMANENT:
            self.status = NOT_SUPPORTED
            self._unsupported.add(key)
        elif status in (binding.NVML_ERROR_GPU_IS_LOST, binding.NVML_ERROR_RESET_REQUIRED):
            raise GpuLost(status)
        else:
            self.failure = status


def known(value: int | None) -> int | None:
    return None if value in (UNAVAILABLE_32, UNAVAILABLE_64) else value


class GpuMemory(NamedTuple):
    total_bytes: int | None = None
    used_bytes: int | None = None
    reserved_bytes: int | None = None
    absent: bool = False
    """This is true if the device has no memory of its own."""


class GpuSettings(NamedTuple):
    """`GpuSettings` are the readings that change seldom."""

    power_limit_w: float | None = None
    persistence: bool | None = None
    display_active: bool | None = None
    compute_mode: str | None = None
    ecc_enabled: bool | None = None
    ecc_uncorrected: int | None = None
    mig_enabled: bool | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None


def bus_id(calls: Calls) -> str | None:
    if (info := calls.ask("nvmlDeviceGetPciInfo")) is None:
        calls.call("nvmlDeviceGetPciInfo_v2", ctypes.byref(info := binding.nvmlPciInfo_v2_t()))
    return str(info.busId) or None


def memory(calls: Calls) -> GpuMemory:
    is_read = calls.call("nvmlDeviceGetMemoryInfo_v2", info := (ctypes.c_ulonglong * 5)(binding.nvmlMemory_v2))
    _, total, reserved, _, used = info
    if is_read and total:
        return GpuMemory(known(total), known(used), known(reserved))
    # The older call counts the driver's share as used, so it must not stand in for a passing failure.
    if calls.status == NOT_SUPPORTED and (older := calls.ask("nvmlDeviceGetMemoryInfo")) and older.total:
        return GpuMemory(known(older.total), known(older.used))
    return GpuMemory(absent=calls.status in (OK, NOT_SUPPORTED))


def utilization_percent(calls: Calls) -> tuple[int | None, int | None]:
    """Return the utilisation of the GPU, and of its memory bus."""
    rates = (ctypes.c_uint * 2)()
    is_read = calls.call("nvmlDeviceGetUtilizationRates", rates)
    return (percent(rates[0]), percent(rates[1])) if is_read else (None, None)


def percent(reading: int | None) -> int | None:
    """Return a share of time, or None for the nonsense that some drivers give where they have no reading."""
    return reading if reading is not None and reading <= 100 else None


def temperature_c(calls: Calls) -> int | None:
    reading = (ctypes.c_int * 3)(_TEMPERATURE_V1, binding.NVML_TEMPERATURE_GPU)
    degrees = reading[2] if calls.call("nvmlDeviceGetTemperatureV", reading) else None
    if calls.status == NOT_SUPPORTED:
        degrees = calls.number("nvmlDeviceGetTemperature", binding.NVML_TEMPERATURE_GPU)
    return None if degrees == -1 else degrees


def power_w(calls: Calls) -> float | None:
    return _watts(calls.plain_number("nvmlDeviceGetPowerUsage"))


def pstate(calls: Calls) -> int | None:
    state = calls.plain_number("nvmlDeviceGetPerformanceState")
    return state if state is not None and state <= 15 else None


def throttle_reasons(calls: Calls) -> tuple[str, ...] | None:
    bits = calls.plain_number("nvmlDeviceGetCurrentClocksEventReasons", ctypes.c_ulonglong)
    if calls.status == NOT_SUPPORTED:
        bits = calls.plain_number("nvmlDeviceGetCurrentClocksThrottleReasons", ctypes.c_ulonglong)
    return None if bits is None else _reasons(bits)


def settings(calls: Calls) -> GpuSettings:
    limit = calls.number("nvmlDeviceGetEnforcedPowerLimit") or calls.number("nvmlDeviceGetPowerManagementLimit")
    mode = calls.number("nvmlDeviceGetComputeMode")
    ecc = _flag(calls.number("nvmlDeviceGetEccMode"))
    remaps = calls.ask("nvmlDeviceGetRemappedRows") if ecc else None
    return GpuSettings(
        power_limit_w=_watts(limit or None),
        persistence=_flag(calls.number("nvmlDeviceGetPersistenceMode")),
        display_active=_flag(calls.number("nvmlDeviceGetDisplayActive")),
        compute_mode=None if mode is None else _COMPUTE_MODES.get(mode),
        ecc_enabled=ecc,
        ecc_uncorrected=calls.number("nvmlDeviceGetTotalEccErrors", *_UNCORRECTED_SINCE_RESET) if ecc else None,
        mig_enabled=_flag(calls.number("nvmlDeviceGetMigMode")),
        remap_pending=bool(remaps[2]) if remaps else None,
        remap_failed=bool(remaps[3]) if remaps else None,
    )


@lru_cache(maxsize=64)
def _reasons(bits: int) -> tuple[str, ...]:
    return tuple(reason for bit, reason in enumerate(_THROTTLE_BITS) if bits >> bit & 1)


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else round(milliwatts / 1000, 1)


def _flag(value: int | None) -> bool | None:
    return None if value is None else bool(value)
