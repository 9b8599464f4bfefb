"""Why a figure is missing or doubtful."""

from collections.abc import Callable, Iterator, Sequence

from tuiwatch.collect.jobs.namespaces import Resolution
from tuiwatch.collect.nvidia.device import GpuReading
from tuiwatch.model.frame import UNLISTED
from tuiwatch.units import named_gpus

_NOTES: tuple[tuple[Callable[[GpuReading], bool], str], ...] = (
    (
        lambda reading: reading.gpu.shared_memory,
        "Memory on {gpus} is shared with the host, so the figures are the host's RAM.",
    ),
    (
        lambda reading: bool(reading.gpu.mig_enabled) and reading.gpu.utilization_percent is None,
        "Utilisation is N/A on {gpus}: the driver does not measure it under MIG.",
    ),
    (
        lambda reading: any(use.used_bytes is None for use in reading.listing.uses.values()),
        "Memory per process is N/A on {gpus}: the driver withholds it, as it does under WSL.",
    ),
    (
        lambda reading: reading.listing.garbled,
        "Impossible PIDs on {gpus} were dropped, and processes may be missing: "
        "this points to a mismatch between the driver and its NVML library.",
    ),
)


def notes(readings: Sequence[GpuReading]) -> Iterator[str]:
    for applies, text in _NOTES:
        if indices := [reading.gpu.index for reading in readings if applies(reading)]:
            yield text.format(gpus=named_gpus(indices))
    for error in dict.fromkeys(reading.listing.error for reading in readings if reading.listing.error):
        indices = [reading.gpu.index for reading in readings if reading.listing.error == error]
        yield f"{UNLISTED} {named_gpus(indices)}: {error}."


def namespace_notes(resolution: Resolution) -> Iterator[str]:
    cure = "Start the container with --pid=host, or run tuiwatch on the host."
    if count := len(resolution.foreign) + len(resolution.hidden):
        yield (
            f"The driver gives the host's PIDs, so {count} of its processes cannot be identified "
            f"from inside this container. {cure}"
        )
    elif resolution.guessed:
        yield f"The driver gives the host's PIDs, so its figures are matched to jobs by size, which is a guess. {cure}"
    for pid in sorted(resolution.hidden):
        yield f"The host's PID {pid} also uses a GPU, but has no row: a job here has the same number."
