"""These types hold the driver's view of a GPU."""

from typing import Literal

from tuiwatch.errors import FAILED, UserError
from tuiwatch.model.frozen import frozen

GpuState = Literal["ok", "stale", "lost", "error"]

RESET = "Stop its jobs, tuiwatch and other monitors, then run nvidia-smi --gpu-reset as root, or reboot."
LOSSES = {
    "off-the-bus": ("The GPU has fallen off the bus.", "Look for an Xid in dmesg, then reboot."),
    "needs-reset": ("The GPU needs a reset.", RESET),
}
"""This maps each way of losing a GPU to its description and its cure."""

# These follow NVIDIA's Xid catalog. NVIDIA's Kubernetes plugin also counts 68 and 109 as an application's.
_XID_SOURCES = {
    "hardware": {46, 48, 54, 62, 64, 74, 79, 92, 94, 95, 110, 119, 120, 136, 140, 143, 154, 155, 156, 158, 171, 172},
    "application": {11, 13, 25, 31, 32, 43, 68, 69, 80, 109},
    "harmless": {45, 63, 106, 107},
}


@frozen
class Driver:
    version: str | None = None
    cuda: str | None = None
    error: str | None = None
    """This says why there are no GPUs to show, and what to do about it."""
    answered: bool = True
    """This is false until the driver has given some GPU's readings, or a reason for having none."""

    def require_answer(self) -> None:
        if not self.answered:
            raise UserError(self.error or "", FAILED)


@frozen
class Instance:
    """An `Instance` is one MIG instance."""

    name: str | None = None
    uuid: str | None = None
    memory_total_bytes: int | None = None
    memory_used_bytes: int | None = None


@frozen
class GpuDetails:
    """These readings are taken only while someone looks at them."""

    sm_clock_mhz: int | None = None
    max_sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    max_memory_clock_mhz: int | None = None
    memory_temperature_c: int | None = None
    slowdown_temperature_c: int | None = None
    encoder_percent: int | None = None
    decoder_percent: int | None = None
    pcie_generation: int | None = None
    pcie_max_generation: int | None = None
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    pcie_tx_bytes_per_s: int | None = None
    pcie_rx_bytes_per_s: int | None = None
    nvlinks: int | None = None
    nvlink_tx_bytes_per_s: int | None = None
    nvlink_rx_bytes_per_s: int | None = None
    temperature_margin_c: int | None = None
    """The GPU slows down after this many more degrees. Newer GPUs give this and no slowdown temperature."""


@frozen
class Activity:
    """This says how much of a GPU was at work between two samples. Utilisation only says whether any of it was."""

    sm_activity_percent: float | None = None
    tensor_activity_percent: float | None = None
    memory_bandwidth_percent: float | None = None


@frozen
class Xid:
    code: int
    time: float

    @property
    def source(self) -> str:
        """Return `hardware`, `application` or `harmless`, or `unknown` where the code alone does not tell."""
        return next((source for source, codes in _XID_SOURCES.items() if self.code in codes), "unknown")

    @property
    def disables_gpu(self) -> bool:
        """Tell whether the GPU is unfit for work. It goes on after corrected (92) or contained (94) memory errors."""
        return self.source == "hardware" and self.code not in (92, 94)


@frozen
class Survivor:
    pid: int
    name: str = ""


@frozen
class Orphans:
    """This memory has outlived its process, because a child still has the device open."""

    bytes: int
    ended_pids: tuple[int, ...] = ()
    survivors: tuple[Survivor, ...] = ()


@frozen
class Gpu:
    index: int
    uuid: str | None = None
    name: str | None = None
    bus_id: str | None = None
    state: GpuState = "ok"
    """A stale GPU has stopped answering and keeps its last readings; a lost one has none."""
    error: str | None = None
    memory_total_bytes: int | None = None
    memory_used_bytes: int | None = None
    memory_reserved_bytes: int | None = None
    """This is the driver's own share, which is in the total but neither used nor free."""
    shared_memory: bool = False
    """The GPU has no memory of its own, and the memory fields are the host's."""
    utilization_percent: int | None = None
    memory_utilization_percent: int | None = None
    temperature_c: int | None = None
    power_w: float | None = None
    power_limit_w: float | None = None
    fan_percent: int | None = None
    pstate: int | None = None
    persistence: bool | None = None
    display_active: bool | None = None
    compute_mode: str | None = None
    ecc_enabled: bool | None = None
    ecc_uncorrected: int | None = None
    throttle_reasons: tuple[str, ...] | None = None
    mig_enabled: bool | None = None
    instances: tuple[Instance, ...] = ()
    details: GpuDetails | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    xids: tuple[Xid, ...] = ()
    orphans: Orphans | None = None
    page_cache_bytes: int = 0
    """This is part of the used memory. On Grace systems Linux keeps files there, and gives it back on demand."""
    loss: str | None = None
    """This is a key of `LOSSES`, if the GPU is lost."""
    activity: Activity | None = None
    """This is read only while it is wanted, and only Hopper and later GPUs have it."""
    minor_number: int | None = None
    """This is the N of the GPU's /dev/nvidiaN."""
    processes_listed: bool = True
    """This is false if the GPU answers, but the driver refuses to list its processes."""

    @property
    def memory_free_bytes(self) -> int | None:
        if self.memory_total_bytes is None or self.memory_used_bytes is None:
            return None
        held_bytes = self.memory_used_bytes - self.page_cache_bytes + (self.memory_reserved_bytes or 0)
        return max(0, self.memory_total_bytes - held_bytes)


def is_load_explained(load_percent: float, credited_percent: float) -> bool:
    """Tell whether the shares credited to a GPU's processes account for its load. The driver samples the two apart."""
    return load_percent <= 5 + 2 * credited_percent
