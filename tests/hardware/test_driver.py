"""Our readings against NVIDIA's own. `make test-gpu` runs these on a real GPU."""

import shutil

import pytest

from hardware.references import FIELDS, by_nvidia_smi, by_pynvml, read_nvidia_smi
from support.commands import GIB, MIB, TUIWATCH, snapshot
from support.terminal import Terminal

HOLDER = """
    import torch
    kept = torch.zeros(GIB, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    pause()
"""
# How far a reading may lie outside the two that the reference takes around it.
SLACK = {
    "memory_total": 1,
    "memory_used": 1,
    "power_limit_w": 0.1,
    "utilization_percent": 5,
    "temperature_c": 2,
    "power_w": 10,
    "fan_percent": 2,
    "pstate": 0,
}
MOVING = {*SLACK, "processes"} - {"memory_total", "power_limit_w"}
# A GPU that has just gone idle, or drives a display, changes between one reader and the next.
TRIES = 10


def in_common_terms(document):
    def mib(size_bytes):
        return None if size_bytes is None else size_bytes / MIB

    def processes(index):
        uses = ((process, use) for process in document["processes"] for use in process["gpus"])
        return {
            str(each["pid"]): mib(use["used_bytes"])
            for each, use in uses
            if (use["index"], use["kind"][0]) == (index, "C")
        }

    return [
        gpu
        | {
            name: None if gpu["shared_memory"] else mib(gpu[f"{name}_bytes"])
            for name in ("memory_total", "memory_used")
        }
        | {"driver": document["driver"]["version"], "processes": processes(gpu["index"])}
        for gpu in document["gpus"]
    ]


def agrees(field, before, ours, after):
    if field == "processes":
        # In a container the reference may give the host's PIDs, and a snapshot the job's own.
        before, ours, after = (sorted(size or 0 for size in each.values()) for each in (before, ours, after))
        return any(ours == pytest.approx(each, abs=1) for each in (before, after))
    if field in SLACK and None not in (before, ours, after):
        return min(before, after) - SLACK[field] <= ours <= max(before, after) + SLACK[field]
    return ours in (before, after)


@pytest.mark.parametrize("reference", [by_nvidia_smi, by_pynvml])
def test_a_snapshot_agrees_field_by_field(gpu, script, reference):
    if reference is by_nvidia_smi and not gpu.is_real:
        pytest.skip("nvidia-smi runs only on a real driver")
    assert reference is by_pynvml or shutil.which("nvidia-smi"), "nvidia-smi is not on PATH"
    job = script(HOLDER, gpu.env(cuda=True), launcher=(TUIWATCH, "run"))
    job.next()
    own = snapshot(gpu.env(), "--pid", job.pid)["processes"][0]["torch"]["devices"][0]["gpu_index"]
    # Others' work keeps the readings of their GPUs moving.
    unconfirmed = {(index, field) for index in range(len(reference(gpu.env()))) for field in FIELDS}
    unconfirmed -= {(index, field) for index, field in unconfirmed if index != own and field in MOVING}
    for _ in range(TRIES):
        readings = reference(gpu.env()), in_common_terms(snapshot(gpu.env())), reference(gpu.env())
        gpus = list(zip(*readings, strict=True))
        table = [(each[1]["index"], field, *(one[field] for one in each)) for each in gpus for field in FIELDS]
        unconfirmed -= {row[:2] for row in table if agrees(*row[1:])}
        if not unconfirmed:
            break
    print(f"GPU, field, {reference.__name__} before, tuiwatch, after", *table, sep="\n")
    assert unconfirmed == set()
    assert readings[1][own]["shared_memory"] or readings[1][own]["memory_used"] >= 1024


def test_a_hooked_job_is_joined_to_its_gpu_and_its_parts_sum_to_the_drivers_figure(gpu, script):
    job = script(HOLDER, gpu.env(cuda=True), launcher=(TUIWATCH, "run"))
    job.next()
    [process] = snapshot(gpu.env(), "--pid", job.pid)["processes"]
    [device], [use] = process["torch"]["devices"], process["gpus"]
    assert (device["gpu_index"], device["allocated_bytes"]) == (use["index"], GIB)
    assert sum(size or 0 for size in device["breakdown"].values()) == (use["used_bytes"] or GIB)
    with Terminal(env=gpu.env()) as terminal:
        terminal.wait_for(str(job.pid))
        terminal.press("tab", "enter")
        terminal.wait_for(lambda text: "Clocks" in text and "SM N/A" not in text)
        terminal.press("q")
        assert terminal.wait_for_exit() == 0


def test_nvidia_smis_words_are_read():
    line = "0, GPU-1, NVIDIA H100, 00000000:1B:00.0, 580.65, 81559, 1550, 7, 33, 117.25, 700.00, [N/A], P0, Enabled, "
    line += "Disabled, Exclusive_Process, Enabled, 0, [Not Supported]\n"
    [gpu] = read_nvidia_smi(line, "GPU-1, 42, 1540\nGPU-2, 43, [N/A]\n")
    assert tuple(gpu) == FIELDS
    assert tuple(gpu.values())[5:] == (
        *(81559, 1550, 7, 33, 117.25, 700, None, 0, True, False, "exclusive process", True, 0, None),
        {"42": 1540},
    )
