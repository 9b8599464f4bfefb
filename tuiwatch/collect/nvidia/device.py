"""This module reads one GPU on a poller's thread: its figures, its Xid errors and the processes on it."""

import ctypes
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ctypes import byref, c_uint, c_ulonglong
from dataclasses import replace
from operator import itemgetter
from struct import Struct
from typing import NamedTuple

from tuiwatch.collect.nvidia import nvml
from tuiwatch.collect.nvidia.details import ActivityReader, DetailReader
from tuiwatch.collect.nvidia.nvml import OK, Calls, GpuLost, binding, exists, percent
from tuiwatch.model.frame import GpuUse
from tuiwatch.model.gpu import LOSSES, Activity, Gpu, GpuDetails, GpuState, Instance, Xid

SELDOM_S = 5.0
RETRY_S = 2.0
_MOST_XIDS_A_POLL, _XID_KEPT_S = 1024, 3600

_PROCESS_LISTS = {
    "C": "nvmlDeviceGetComputeRunningProcesses",
    "G": "nvmlDeviceGetGraphicsRunningProcesses",
    "M": "nvmlDeviceGetMPSComputeRunningProcesses",
}
# pynvml knows only the newest entry, and so misreads an older driver's lists.
_ENTRY_16, _ENTRY_24, _ENTRY_32 = Struct("=I4xQ"), Struct("=I4xQ8x"), Struct("=I4xQ16x")
_LARGEST_ENTRY_BYTES = 32
_MOST_ENTRIES = 1 << 16
_IMPOSSIBLE_PIDS = (0, nvml.UNAVAILABLE_32)
_SAMPLE_LISTS = ("nvmlDeviceGetProcessUtilization", "nvmlDeviceGetProcessesUtilizationInfo")
_SAMPLE = Struct("=I4xQI12x")
"""A sample of utilisation begins with a PID, a time and a share of the SMs."""
_USUAL_SAMPLES = 256
_SAMPLE_WINDOW_S = 1.5

Sizes = dict[int, int | None]


class Xids:
    """`Xids` holds a GPU's errors. The driver keeps no history, so only those since the monitor started are seen."""

    def __init__(self) -> None:
        self.recent: tuple[Xid, ...] = ()
        self._system = Calls()
        self._events: object = None
        self._event = binding.c_nvmlEventData_t()

    def listen(self, calls: Calls) -> None:
        self.close()
        if events := self._system.ask("nvmlEventSetCreate"):
            self._events = events
            calls.ask("nvmlDeviceRegisterEvents", binding.nvmlEventTypeXidCriticalError, also=(events,))
            if calls.status != OK:
                self.close()

    def read(self) -> None:
        event, now = self._event, time.time()
        name = "nvmlEventSetWait_v2" if exists("nvmlEventSetWait_v2") else "nvmlEventSetWait"
        with suppress(GpuLost):
            for _ in range(_MOST_XIDS_A_POLL if self._events else 0):
                if not self._system.call(name, self._events, byref(event), 0):
                    break
                others = (each for each in self.recent if each.code != event.eventData)
                self.recent = (*others, Xid(event.eventData, now))
        self.recent = self.recent and tuple(each for each in self.recent if now - each.time <= _XID_KEPT_S)

    def close(self) -> None:
        events, self._events = self._events, None
        if events:
            with suppress(GpuLost):
                self._system.call("nvmlEventSetFree", events)


class Listing(NamedTuple):
    uses: Mapping[int, GpuUse] = {}
    """This is keyed by PID."""
    garbled: bool = False
    """This is true if the driver also listed PIDs that cannot exist."""
    error: str | None = None
    unmatched_work: bool = False
    """This is true if the driver credits work to a PID that it does not list."""
    under_wsl: bool = False


class ProcessLister:
    def __init__(self, index: int) -> None:
        self._index = index
        self._buffer = ctypes.create_string_buffer(128 * _LARGEST_ENTRY_BYTES)
        self._samples = ctypes.create_string_buffer(_USUAL_SAMPLES * _SAMPLE.size)
        self._layouts = ("_v3", _newest_layout()), ("_v2", _ENTRY_24), ("", _ENTRY_16)
        self._empty_kinds: set[str] = set()
        self._uses: dict[int, GpuUse] = {}

    def read(self, calls: Calls, instances: Sequence[Calls], *, thorough: bool) -> Listing:
        """List the processes. Unless `thorough`, skip the slow graphics and MPS lists while they are empty."""
        sizes: Sizes = {}
        kinds: dict[int, str] = {}
        error = None
        for kind, name in _PROCESS_LISTS.items():
            if not thorough and kind in self._empty_kinds:
                continue
            found = self._sizes(name, [calls])
            if found is None and instances:
                # The whole of a MIG GPU can be listed only with privileges.
                found = self._sizes(name, instances)
            if kind != "C":
                (self._empty_kinds.discard if found else self._empty_kinds.add)(kind)
            elif found is None:
                error = nvml.describe(calls.status)
            if found and not kinds:
                kinds, sizes = dict.fromkeys(found, kind), found
                continue
            for pid, size in (found or {}).items():
                kinds[pid] = f"{kinds[pid]}+{kind}" if pid in kinds else kind
                # Each list gives the process's whole size. Some drivers give 0 where they cannot tell.
                sizes[pid] = max(size or 0, sizes.get(pid) or 0) or None
        garbled = [kinds.pop(pid) for pid in _IMPOSSIBLE_PIDS if pid in kinds]
        load = self._load(calls) if kinds else None
        uses = {}
        for pid, kind in kinds.items():
            size, share = sizes[pid] or None, None if load is None else load.get(pid, 0)
            use = self._uses.get(pid)
            if use is None or use.used_bytes != size or use.sm_percent != share or use.kind != kind:
                use = GpuUse(self._index, size, share, kind)
            uses[pid] = use
        self._uses = uses
        unmatched_work = load is not None and any(map(load.get, load.keys() - kinds.keys()))
        # Only a driver that runs on Windows has a driver model.
        under_wsl = not all(sizes.values()) and calls.call("nvmlDeviceGetDriverModel", byref(c_uint()), byref(c_uint()))
        return Listing(uses, bool(garbled), error, unmatched_work, under_wsl)

    def _sizes(self, name: str, devices: Sequence[Calls]) -> Sizes | None:
        lists = [entries for calls in devices if (entries := self._entries(calls, name)) is not None]
        sizes: Sizes = {}
        unavailable = nvml.UNAVAILABLE_64
        for entries in lists:
            for pid, size in entries:
                sizes[pid] = None if size == unavailable else size + (sizes[pid] or 0) if pid in sizes else size
        return sizes if lists else None

    def _entries(self, calls: Calls, name: str) -> Iterator[tuple[int, ...]] | None:
        for suffix, layout in self._layouts:
            entries = self._fetch(calls, name + suffix, layout)
            if calls.status != nvml.NOT_SUPPORTED:
                return entries
        return None

    def _load(self, calls: Calls) -> dict[int, int | None] | None:
        """Return the SM utilisation by PID. The driver leaves out idle processes."""
        since_us = int((time.time() - _SAMPLE_WINDOW_S) * 1e6)
        # pynvml would ask the driver twice, the first time only for the size.
        buffer, count = self._samples, c_uint(_USUAL_SAMPLES)
        is_read = calls.call(_SAMPLE_LISTS[0], buffer, byref(count), c_ulonglong(since_us))
        if is_read and count.value < _USUAL_SAMPLES:
            entries = _SAMPLE.iter_unpack(ctypes.string_at(buffer, count.value * _SAMPLE.size))
            return {pid: share if share <= 100 else None for pid, _, share in sorted(entries, key=itemgetter(1))}
        if calls.status == binding.NVML_ERROR_NOT_FOUND:
            return {}
        for name in _SAMPLE_LISTS:
            samples = calls.ask(name, also=(since_us,)) or ()
            if calls.status in (nvml.OK, binding.NVML_ERROR_NOT_FOUND):
                return {each.pid: percent(each.smUtil) for each in sorted(samples, key=lambda each: each.timeStamp)}
        return None

    def _fetch(self, calls: Calls, name: str, layout: Struct) -> Iterator[tuple[int, ...]] | None:
        # The list can grow again between one call and the next.
        for _ in range(3):
            room = len(self._buffer) // _LARGEST_ENTRY_BYTES
            count = c_uint(room)
            if calls.call(name, byref(count), self._buffer):
                return layout.iter_unpack(ctypes.string_at(self._buffer, min(count.value, room) * layout.size))
            if calls.status != binding.NVML_ERROR_INSUFFICIENT_SIZE:
                break
            room = max(room, min(2 * count.value, _MOST_ENTRIES))
            self._buffer = ctypes.create_string_buffer(room * _LARGEST_ENTRY_BYTES)
        return None


def _newest_layout() -> Struct:
    # Drivers 535.43 to 535.86 grew the entry without renaming the call: https://github.com/XuehaiPan/nvitop/pull/89
    grown = nvml.exists("nvmlDeviceGetConfComputeMemSizeInfo")
    return _ENTRY_32 if grown and not nvml.exists("nvmlDeviceGetRunningProcessDetailList") else _ENTRY_24


class GpuReading(NamedTuple):
    gpu: Gpu
    listing: Listing = Listing()


class _MigInstance(NamedTuple):
    calls: Calls
    name: str | None
    uuid: str | None


class Device:
    def __init__(self, index: int) -> None:
        self.latest = GpuReading(Gpu(index))
        """This is replaced whole, so that another thread can read it while a call hangs."""
        self._index = index
        self._uuid: str | None = None
        self._name: str | None = None
        self._bus_id: str | None = None
        self._minor_number: int | None = None
        self._calls: Calls | None = None
        self._lister = ProcessLister(index)
        self._settings = nvml.GpuSettings()
        self._xids = Xids()
        self._mig_instances: list[_MigInstance] = []
        self._details: DetailReader | None = None
        self._activity: ActivityReader | None = None
        self._thorough_at = 0.0
        self._retry_at = 0.0

    def poll(self, *, details: bool, activity: bool, quick: bool) -> None:
        if time.monotonic() < self._retry_at:
            return
        with self._noticing_loss():
            # Xids come before the readings, which fail once an Xid has taken the GPU away.
            self._xids.read()
            if calls := self._calls or self._open():
                self._read(calls, details=details, activity=activity, quick=quick)

    @property
    def activity_due_at(self) -> float | None:
        reader = self._activity
        return reader.due_at if reader else None

    def poll_activity(self) -> None:
        """Add activity to the latest reading, and read nothing else again."""
        with self._noticing_loss():
            gpu = replace(self.latest.gpu, activity=self._read_activity(wanted=True))
            self.latest = self.latest._replace(gpu=gpu)

    @contextmanager
    def _noticing_loss(self) -> Iterator[None]:
        try:
            yield
        except GpuLost as error:
            loss = "off-the-bus" if error.status == binding.NVML_ERROR_GPU_IS_LOST else "needs-reset"
            self._give_up("lost", " ".join(LOSSES[loss]), loss)

    def close(self) -> None:
        self._xids.close()
        self._stop_activity()

    def without_readings(self, state: GpuState, error: str | None, loss: str | None = None) -> GpuReading:
        identity = self._index, self._uuid, self._name, self._bus_id
        return GpuReading(Gpu(*identity, state, error, xids=self._xids.recent, loss=loss))

    def _open(self) -> Calls | None:
        system = Calls()
        handle = system.ask("nvmlDeviceGetHandleByIndex", self._index)
        if handle is None:
            self._give_up("error", f"The driver cannot open this GPU: {nvml.describe(system.status)}.")
            return None
        self._calls = Calls(handle)
        self._thorough_at = 0.0
        self._identify(self._calls)
        self._minor_number = self._calls.number("nvmlDeviceGetMinorNumber")
        self._xids.listen(self._calls)
        if self.latest.gpu.state == "ok":
            # Should the first reading hang, the row still says which GPU it is.
            self.latest = self.without_readings("ok", None)
        return self._calls

    def _identify(self, calls: Calls) -> None:
        self._uuid = self._uuid or calls.text("nvmlDeviceGetUUID")
        self._name = self._name or calls.text("nvmlDeviceGetName")
        self._bus_id = self._bus_id or nvml.bus_id(calls)

    def _give_up(self, state: GpuState, error: str, loss: str | None = None) -> None:
        self._calls = self._details = None
        self._stop_activity()
        self._retry_at = time.monotonic() + RETRY_S
        self.latest = self.without_readings(state, error, loss)

    def _read(self, calls: Calls, *, details: bool, activity: bool, quick: bool) -> None:
        calls.successes, calls.failure = 0, nvml.OK
        if thorough := time.monotonic() >= self._thorough_at:
            self._read_seldom(calls)
        memory = nvml.memory(calls)
        shared = memory.absent and not self._settings.mig_enabled
        utilization, memory_utilization = nvml.utilization_percent(calls)
        gpu = Gpu(
            self._index,
            self._uuid,
            self._name,
            self._bus_id,
            memory_total_bytes=memory.total_bytes,
            memory_used_bytes=memory.used_bytes,
            memory_reserved_bytes=memory.reserved_bytes,
            shared_memory=shared,
            utilization_percent=utilization,
            memory_utilization_percent=memory_utilization,
            temperature_c=nvml.temperature_c(calls),
            power_w=nvml.power_w(calls),
            fan_percent=calls.plain_number("nvmlDeviceGetFanSpeed"),
            pstate=nvml.pstate(calls),
            throttle_reasons=nvml.throttle_reasons(calls),
            instances=tuple(map(_instance, self._mig_instances)),
            details=self._read_details(calls, wanted=details, quick=quick, shared=shared),
            activity=self._read_activity(wanted=activity),
            xids=self._xids.recent,
            minor_number=self._minor_number,
            **self._settings._asdict(),
        )
        listing = self._lister.read(calls, [part.calls for part in self._mig_instances], thorough=thorough)
        if calls.successes:
            self.latest = GpuReading(gpu, listing)
        else:
            reason = nvml.describe(calls.failure or nvml.NOT_SUPPORTED)
            self._give_up("error", f"The driver gives no readings for this GPU: {reason}.")

    def _read_seldom(self, calls: Calls) -> None:
        self._thorough_at = time.monotonic() + SELDOM_S
        self._identify(calls)
        earlier, self._settings = self._settings, nvml.settings(calls)
        if bool(earlier.mig_enabled) != bool(self._settings.mig_enabled):
            # MIG decides which calls are supported.
            calls.forget_unsupported()
        self._mig_instances = _mig_instances(calls) if self._settings.mig_enabled else []

    def _read_details(self, calls: Calls, *, wanted: bool, quick: bool, shared: bool) -> GpuDetails | None:
        if not wanted:
            self._details = None
            return None
        # A GPU on the CPU's own package reports a PCIe link that means nothing.
        self._details = self._details or DetailReader(calls, on_pcie=not shared)
        return self._details.read(quick=quick)

    def _read_activity(self, *, wanted: bool) -> Activity | None:
        # Under MIG, activity belongs to each instance.
        if not wanted or self._calls is None or self._settings.mig_enabled:
            self._stop_activity()
            return None
        self._activity = self._activity or ActivityReader(self._calls)
        return self._activity.read()

    def _stop_activity(self) -> None:
        reader, self._activity = self._activity, None
        if reader:
            reader.close()


def _mig_instances(calls: Calls) -> list[_MigInstance]:
    slots = range(calls.number("nvmlDeviceGetMaxMigDeviceCount") or 0)
    handles = [calls.ask("nvmlDeviceGetMigDeviceHandleByIndex", slot) for slot in slots]
    parts = [Calls(handle) for handle in handles if handle is not None]
    return [_MigInstance(part, part.text("nvmlDeviceGetName"), part.text("nvmlDeviceGetUUID")) for part in parts]


def _instance(part: _MigInstance) -> Instance:
    memory = nvml.memory(part.calls)
    return Instance(part.name, part.uuid, memory.total_bytes, memory.used_bytes)
