"""Counters read out of real jobs that have never heard of tuiwatch. See also `make test-torch-releases`."""

import json
import os
import signal
import subprocess
import time

import pytest

from support.commands import GIB, MIB, TUIWATCH, eventually, snapshot, tuiwatch
from support.programs import program
from support.terminal import Terminal
from tuiwatch.collect.collector import Collector
from tuiwatch.commands.export.prometheus import families

PRELUDE = """
    import os, torch
    def take(mib, device=0):
        return torch.empty(mib * MIB, dtype=torch.uint8, device=f"cuda:{device}")
    def tell(*devices):
        names = ("allocated_bytes.all.current", "reserved_bytes.all.current", "allocated_bytes.all.peak",
                 "reserved_bytes.all.peak", "num_alloc_retries", "num_ooms")
        pause(figures=[[torch.cuda.memory_stats(each)[name] for name in names] for each in devices or [0]])
"""
NAMES = ("allocated_bytes", "reserved_bytes", "peak_allocated_bytes", "peak_reserved_bytes", "retries", "ooms")


def seen(simulated, job, **variables):
    document = snapshot(simulated.env() | variables)
    return next(each for each in document["processes"] if each["pid"] == job.pid), document["findings"]


@pytest.mark.fresh_python
@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
@pytest.mark.parametrize("sizes", [(3000, 700), (900, 900)], ids=["unlike", "alike"])
def test_figures_equal_the_jobs_own_on_two_gpus_given_out_of_order(machine, script, sizes, settings):
    source = f"""
    kept = [take({sizes[0]}), take({sizes[1]}, 1), torch.empty(5, device="cuda:0"), torch.empty(500, device="cuda:1")]
    take(400), take(410, 1)
    tell(0, 1)
    """
    simulated = machine()
    variables = {"CUDA_VISIBLE_DEVICES": "5,2", "PYTORCH_CUDA_ALLOC_CONF": settings}
    job = script(PRELUDE + source, simulated.env(cuda=True) | variables)
    own, (process, found) = job.next()["figures"], seen(simulated, job)
    assert [[each[name] for name in NAMES] for each in process["counters"]] == own
    assert {use["index"]: [use[name] for name in NAMES[:3]] for use in process["gpus"]} == {
        5: own[0][:3],
        2: own[1][:3],
    }
    assert (process["torch"], process["counters_error"], found) == (None, None, [])


def test_an_oom_is_counted_and_told_and_a_reset_is_followed(machine, script):
    source = """
    kept = take(2000)
    for _ in range(2):
        try:
            take(90_000)
        except torch.cuda.OutOfMemoryError:
            take(500)
    tell()
    torch.cuda.reset_peak_memory_stats(), torch.cuda.reset_accumulated_memory_stats()
    del kept
    tell()
    """
    simulated = machine()
    job = script(PRELUDE + source, simulated.env(cuda=True))
    for kinds in (["oom"], []):
        own, (process, found) = job.next()["figures"], seen(simulated, job)
        assert [[each[name] for name in NAMES] for each in process["counters"]] == own
        assert [each["kind"] for each in found] == kinds
    text = tuiwatch("snapshot", env=simulated.env()).stdout
    assert "since the job's last reset" in text and "Tensors" in text


def test_gpus_that_cannot_be_told_apart_are_not_guessed(machine, script):
    source = """
    os.environ["CUDA_VISIBLE_DEVICES"] = "3,1"
    kept = take(900), take(900, 1)
    tell()
    more = take(2000, 1)
    tell()
    """
    simulated = machine()
    job = script(PRELUDE + source, simulated.env(cuda=True))
    for indices in ([None, None], [3, 1]):
        job.next()
        assert [each["gpu_index"] for each in seen(simulated, job)[0]["counters"]] == indices


@pytest.mark.fresh_python
@pytest.mark.parametrize(
    ("before", "after"),
    [("0,1", "'1,0'"), ("0,1", "'0,1'"), ("0,1", None), (None, "'1,0'")],
    ids=["changed", "put back", "removed", "set"],
)
def test_gpus_that_a_script_reorders_are_unknown_until_their_sizes_differ(machine, script, before, after):
    source = f"""
    os.environ["CUDA_VISIBLE_DEVICES"] = "1,0"
    kept = take(900), take(900, 1)
    os.environ.update(CUDA_VISIBLE_DEVICES={after}) if {after} else os.environ.pop("CUDA_VISIBLE_DEVICES")
    pause()
    more = take(9000)
    pause()
    """
    simulated = machine()
    simulated.set("gpu", "count", 2)
    job = script(PRELUDE + source, simulated.env(cuda=True) | ({"CUDA_VISIBLE_DEVICES": before} if before else {}))
    job.next()
    simulated.load()
    with Collector() as collector:
        devices = eventually(lambda: collector.sample().process(job.pid).devices)
        assert [(each.gpu_index, each.reserved_bytes) for each in devices] == [(None, 900 * MIB)] * 2
        job.next()
        eventually(lambda: [each.gpu_index for each in collector.sample().process(job.pid).devices] == [1, 0])


@pytest.mark.fresh_python
def test_a_job_that_never_chose_its_gpus_has_them_in_the_machines_order(machine, script):
    simulated = machine()
    job = script(PRELUDE + "    kept = take(900), take(900, 1), take(900, 2); pause()", simulated.env(cuda=True))
    job.next()
    assert [each["gpu_index"] for each in seen(simulated, job)[0]["counters"]] == [0, 1, 2]


def test_another_allocator_and_the_setting_give_no_figures(machine, script, tmp_path):
    simulated = machine()
    job = script(PRELUDE + "    kept = take(100); pause()", simulated.env(cuda=True))
    other = simulated.env(cuda=True) | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    asynchronous = script(PRELUDE + "    kept = take(100); pause()", other)
    job.next(), asynchronous.next()
    process = seen(simulated, asynchronous)[0]
    assert process["gpus"][0]["allocated_bytes"] is None and "not PyTorch's native one" in process["counters_error"]
    assert seen(simulated, job)[0]["counters"] and not seen(simulated, job, TUIWATCH_READ_COUNTERS="0")[0]["counters"]
    (tmp_path / "config/tuiwatch").mkdir(parents=True)
    (tmp_path / "config/tuiwatch/config.toml").write_text("read_counters = false")
    assert seen(simulated, job)[0]["counters"] == []


def test_a_hook_that_is_out_of_reach_is_not_read_past(machine, script, tmp_path):
    simulated = machine()
    job = script(PRELUDE + "    import tuiwatch; tuiwatch.watch(); kept = take(100); pause()", simulated.env(cuda=True))
    job.next()
    assert "it has a hook" in seen(simulated, job, TUIWATCH_DIR=str(tmp_path / "elsewhere"))[0]["counters_error"]


def test_a_busy_job_never_gives_a_torn_figure_and_after_exec_none(machine, script):
    source = """
    import select
    kept = take(1000)
    pause()
    while not select.select([0], [], [], 0)[0]:
        for _ in range(200):
            take(64)
    os.execv("/bin/sh", ["sh", "-c", "read line; echo 'paused {}'; read line"])
    """
    simulated = machine()
    job = script(PRELUDE + source, simulated.env(cuda=True))
    job.next()
    job.process.stdin.write(b"\n")
    simulated.load()
    with Collector() as collector:
        sizes = {
            each.allocated_bytes // MIB for _ in range(300) for each in collector.sample().process(job.pid).devices
        }
        assert sizes and sizes <= {1000, 1064}
        job.process.send_signal(signal.SIGSTOP)
        frame = eventually(lambda: (frame := collector.sample()).process(job.pid).devices and frame)
        assert str(1064 * MIB) in str([each for each in families(frame) if "peak_allocated" in each.name])
        job.process.send_signal(signal.SIGCONT)
        job.next()
        simulated.set("gpu 0", "processes", f"{job.pid} C 1300")
        assert [collector.sample().process(job.pid).devices for _ in range(2)] == [(), ()]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_an_unprivileged_user_sees_the_reason(machine, script):
    simulated = machine()
    job = script(PRELUDE + "    kept = take(100); pause()", simulated.env(cuda=True))
    job.next()
    # It may read our files, to be able to start, and no more.
    rights = ("--inh-caps=+dac_override", "--ambient-caps=+dac_override")
    command = [program("setpriv"), "--reuid=65534", "--regid=65534", "--clear-groups", *rights, TUIWATCH, "snapshot"]
    text = " ".join(subprocess.check_output(command, env=simulated.env(), text=True).split())
    assert f"N/A for PID {job.pid}: it is another user's. Its owner needs no root" in text


def test_the_monitor_marks_a_peak_between_samples_and_a_recording_keeps_it(machine, script, tmp_path):
    simulated = machine()
    job = script(PRELUDE + "    kept = take(1024); pause(); take(5 * 1024); pause()", simulated.env(cuda=True))
    job.next()
    with Terminal("--interval", 0.2, "--record", tmp_path / "r", env=simulated.env(), size=(160, 40)) as terminal:
        terminal.wait_for("allocated 1024 MiB")
        time.sleep(0.5)
        job.next()
        terminal.wait_for(
            lambda text: "peak 6144 MiB ▼" in text or "▼ peak 6144 MiB " in text.partition("allocated 1024 MiB")[0]
        )
        terminal.press("q")
        assert terminal.wait_for_exit() == 0
    [rank] = json.loads(tuiwatch("report", tmp_path / "r", "--json").stdout)["ranks"]
    assert (rank["hooked"], rank["peak_allocated_bytes"]) == (False, 6 * GIB)
