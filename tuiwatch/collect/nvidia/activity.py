"""How much of a GPU is at work, from NVML's performance monitoring (GPM), which Hopper and later GPUs have."""

import time
from contextlib import suppress
from typing import Any

from tuiwatch.collect.nvidia.nvml import OK, Calls, GpuLost, binding
from tuiwatch.model.gpu import Activity

# NVML needs its two samples to be over 100 ms apart.
SHORTEST_SPAN_S = 0.11

# In the order of Activity's fields.
_METRICS = ("NVML_GPM_METRIC_SM_UTIL", "NVML_GPM_METRIC_ANY_TENSOR_UTIL", "NVML_GPM_METRIC_DRAM_BW_UTIL")


class ActivityReader:
    """Lives as long as activity is wanted, so a mean never spans a time when nobody looked."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._system = Calls()
        self._supported: bool | None = None
        self._samples: list[object] = []
        self._latest: Activity | None = None
        self.due_at: float | None = None
        """When a second sample can be taken, on the monotonic clock. None while there is no first."""

    def read(self) -> Activity | None:
        """The mean since the last reading, so the first gives None."""
        if self.due_at is not None and time.monotonic() < self.due_at:
            return self._latest
        has_earlier, self.due_at, self._latest = self.due_at is not None, None, None
        if self._is_supported() and self._allocate() and self._calls.call("nvmlGpmSampleGet", self._samples[1]):
            self.due_at = time.monotonic() + SHORTEST_SPAN_S
            self._latest = self._between(*self._samples) if has_earlier else None
            self._samples.reverse()
        return self._latest

    def close(self) -> None:
        while self._samples:
            with suppress(GpuLost):
                self._system.call("nvmlGpmSampleFree", self._samples.pop())

    def _is_supported(self) -> bool:
        if self._supported is None and (answer := self._calls.ask("nvmlGpmQueryDeviceSupport")) is not None:
            self._supported = bool(answer.isSupportedDevice)
        return bool(self._supported)

    def _allocate(self) -> bool:
        while len(self._samples) < 2:
            if (sample := self._system.ask("nvmlGpmSampleAlloc")) is None:
                return False
            self._samples.append(sample)
        return True

    def _between(self, earlier: object, later: object) -> Activity | None:
        request = binding.c_nvmlGpmMetricsGet_t(binding.NVML_GPM_METRICS_GET_VERSION, len(_METRICS), earlier, later)
        metrics = request.metrics[: len(_METRICS)]
        for metric, name in zip(metrics, _METRICS, strict=True):
            metric.metricId = getattr(binding, name)
        if self._system.ask("nvmlGpmMetricsGet", also=(request,)) is None:
            return None
        return Activity(*map(_percent, metrics))


def _percent(metric: Any) -> float | None:
    # The call succeeds even when a metric fails. NaN is outside the range too.
    value = round(float(metric.value), 1)
    return value if metric.nvmlReturn == OK and 0 <= value <= 100 else None
