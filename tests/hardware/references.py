"""What NVIDIA's own readers say of each GPU, under a snapshot's names. Sizes are MiB.

As a script, it prints pynvml's answer as JSON.
"""

import csv
import json
import subprocess
import sys


def _is_on(text):
    return {"Enabled": True, "Disabled": False}[text]


# A snapshot's name, nvidia-smi's, and how its text is read.
_QUERIES = {
    "index": ("index", int),
    "uuid": ("uuid", str),
    "name": ("name", str),
    "bus_id": ("pci.bus_id", str),
    "driver": ("driver_version", str),
    "memory_total": ("memory.total", float),
    "memory_used": ("memory.used", float),
    "utilization_percent": ("utilization.gpu", int),
    "temperature_c": ("temperature.gpu", int),
    "power_w": ("power.draw", float),
    "power_limit_w": ("enforced.power.limit", float),
    "fan_percent": ("fan.speed", int),
    "pstate": ("pstate", lambda text: int(text.removeprefix("P"))),
    "persistence": ("persistence_mode", _is_on),
    "display_active": ("display_active", _is_on),
    "compute_mode": ("compute_mode", lambda text: text.lower().replace("_", " ")),
    "ecc_enabled": ("ecc.mode.current", _is_on),
    "ecc_uncorrected": ("ecc.errors.uncorrected.volatile.total", int),
    "mig_enabled": ("mig.mode.current", _is_on),
}
FIELDS = (*_QUERIES, "processes")


def by_nvidia_smi(env):
    def ask(query):
        return subprocess.check_output(["nvidia-smi", query, "--format=csv,noheader,nounits"], env=env, text=True)

    names = ",".join(name for name, _ in _QUERIES.values())
    return read_nvidia_smi(ask(f"--query-gpu={names}"), ask("--query-compute-apps=gpu_uuid,pid,used_gpu_memory"))


def read_nvidia_smi(gpus_text, processes_text):
    def rows(text):
        return csv.reader(filter(None, text.splitlines()), skipinitialspace=True)

    def value(read, text):
        return None if text.startswith("[") or text == "N/A" else read(text)

    gpus = [
        {field: value(read, text) for (field, (_, read)), text in zip(_QUERIES.items(), row, strict=True)}
        for row in rows(gpus_text)
    ]
    for gpu in gpus:
        own = (row for row in rows(processes_text) if row[0] == gpu["uuid"])
        gpu["processes"] = {pid: value(float, size) for _, pid, size in own}
    return gpus


def by_pynvml(env):
    return json.loads(subprocess.check_output([sys.executable, __file__], env=env))


def _ask_pynvml(nvml, index):
    handle = nvml.nvmlDeviceGetHandleByIndex(index)

    def get(name, *arguments, then=lambda value: value):
        try:
            return then(getattr(nvml, f"nvmlDeviceGet{name}")(handle, *arguments))
        except nvml.NVMLError:
            return None

    def mib(size_bytes):
        return size_bytes / 2**20 if size_bytes else size_bytes

    modes = ["default", "exclusive thread", "prohibited", "exclusive process"]
    return {
        "index": index,
        "uuid": get("UUID"),
        "name": get("Name"),
        "bus_id": get("PciInfo", then=lambda info: info.busId),
        "driver": nvml.nvmlSystemGetDriverVersion(),
        "memory_total": get("MemoryInfo", nvml.nvmlMemory_v2, then=lambda memory: mib(memory.total)),
        "memory_used": get("MemoryInfo", nvml.nvmlMemory_v2, then=lambda memory: mib(memory.used)),
        "utilization_percent": get("UtilizationRates", then=lambda rates: rates.gpu),
        "temperature_c": get("Temperature", nvml.NVML_TEMPERATURE_GPU),
        "power_w": get("PowerUsage", then=lambda milliwatts: milliwatts / 1000),
        "power_limit_w": get("EnforcedPowerLimit", then=lambda milliwatts: milliwatts / 1000),
        "fan_percent": get("FanSpeed"),
        "pstate": get("PerformanceState"),
        "persistence": get("PersistenceMode", then=bool),
        "display_active": get("DisplayActive", then=bool),
        "compute_mode": get("ComputeMode", then=modes.__getitem__),
        "ecc_enabled": get("EccMode", then=lambda modes: bool(modes[0])),
        "ecc_uncorrected": get("TotalEccErrors", nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC),
        "mig_enabled": get("MigMode", then=lambda modes: bool(modes[0])),
        "processes": {each.pid: mib(each.usedGpuMemory) or None for each in get("ComputeRunningProcesses") or ()},
    }


if __name__ == "__main__":
    import pynvml

    pynvml.nvmlInit()
    print(json.dumps([_ask_pynvml(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount())]))
