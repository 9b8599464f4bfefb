"""A shared machine: owners, free GPUs, idle time, commands, folders, a GPU's page, and `/` on every page."""

import time
from contextlib import closing
from dataclasses import replace

import pytest

from support.commands import GIB, MIB, eventually, snapshot
from support.frames import NOW, frame, gpu, process
from support.monitor import screen_text
from support.terminal import Terminal
from tuiwatch.analysis.selection import Selection, free_gpus, owners_of
from tuiwatch.collect.unused_memory import UnusedMemory
from tuiwatch.commands.monitor.state import Actions
from tuiwatch.model.frame import GpuUse, Node
from tuiwatch.model.gpu import Xid
from tuiwatch.recording.reader import open_recordings
from tuiwatch.render.panes.hosts import hosts_table
from tuiwatch.render.panes.processes import listed
from tuiwatch.render.words import brief_command, telling_commands

ENV = "/home/ann/miniconda3/envs/llm/bin/"
TRAIN = (f"{ENV}python", "/home/ann/work/llm/train.py", "--config", "configs/base-with-a-long-name.yaml", "--lr")
SHARED = frame(
    [gpu(0, memory_used_bytes=17 * GIB), gpu(1)],
    [
        process(11, 9 * GIB, user="ann", command=(*TRAIN, "1e-4"), cwd="/home/ann/work"),
        process(12, 5 * GIB, user="ann", command=(*TRAIN, "3e-4")),
        process(13, user="bob", command=(f"{ENV}python", f"{ENV}vllm", "serve"), gpus=(GpuUse(0, 3 * GIB, 0, "C+G"),)),
    ],
)


def test_a_row_names_its_owners_or_says_free():
    assert [(each.user, each.used_bytes // GIB) for each in owners_of(SHARED, gpu(0))] == [("ann", 14), ("bob", 3)]
    for width, owners in ((80, "ann, bob"), (200, "ann 14336, bob 3072")):
        busy, free = (line for line in screen_text(SHARED, width=width).splitlines() if "/81920" in line)
        assert busy.endswith(owners) and free.endswith("FREE") and "Fan" not in screen_text(SHARED, width=width)


@pytest.mark.parametrize(
    "doubt",
    [
        {"processes_listed": False},
        {"memory_used_bytes": None},
        {"memory_used_bytes": 400 * MIB},
        {"state": "stale"},
        {"utilization_percent": 60},
        {"xids": (Xid(79, NOW),)},
    ],
)
def test_a_gpu_in_doubt_is_not_free(doubt):
    assert free_gpus(frame([gpu(0, **doubt), gpu(1)])) == [1]


def test_a_hidden_job_takes_a_gpu_and_a_small_display_server_does_not():
    shown = frame([gpu(0), gpu(1)], [process(used_bytes=None), process(7, gpus=(GpuUse(1, 4 * MIB, kind="G"),))])
    assert free_gpus(shown) == free_gpus(Selection(users=frozenset(["eve"])).apply(shown)) == [1]
    assert screen_text(shown, search="nobody").count("FREE") == 1


def test_a_host_has_the_owners_that_its_gpus_have():
    display = process(7, user="gdm", gpus=(GpuUse(1, 4 * MIB, kind="G"),))
    _, line = hosts_table([Node("alpha", replace(SHARED, processes=(*SHARED.processes, display)))], 200)
    assert "ann, bob " in "".join(text for text, _ in line)


def test_commands_keep_what_tells_them_apart():
    narrow, wide = (screen_text(SHARED, width=width, hidden=frozenset(["details"])) for width in (80, 200))
    assert "train.py … --lr 1e-4" in narrow and "train.py … --lr 3e-4" in narrow and " vllm serve" in narrow
    assert "python …/llm/train.py --config" in wide and "~/work" in wide and "miniconda" not in wide


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("python t.py --resume /data/exp/run{}/ckpt/last.pt", "t.py --resume …/run1/ckpt/last.pt"),
        ("python t.py" + " --a-long-option value" * 30 + " --seed {}", "t.py … --seed 1"),
        ("python t.py model=llama data=c4 optim.lr={}", "t.py … optim.lr=1"),
        ("python -u /home/ann/work/llm/t.py --data /data/set{}/bin/a.bin", "t.py --data …/set1/bin/a.bin"),
    ],
)
def test_two_runs_of_a_script_never_read_alike(command, told):
    first, second = (tuple(command.format(number).split()) for number in (1, 2))
    assert telling_commands(frozenset([first, second]))[first] == told
    assert len(command) > 300 or brief_command(first) != brief_command(second)


@pytest.mark.parametrize(
    ("search", "pids"),
    [("type:G", [13]), ("type:c !bob", [11, 12]), ("!type:g !1e-4", [12]), ("! type:", [11, 12, 13]), ("!gpu:0", [])],
)
def test_the_filter_takes_types_and_negations(search, pids):
    assert [each.pid for each in listed(SHARED, search=search)] == pids


def test_a_gpus_page_signals_the_process_under_its_cursor(monitor):
    sent = []
    screens = monitor(SHARED, actions=Actions(send_signal=lambda target, _: sent.append(target.pid)))
    assert "Processes on GPU 0" in screens.burst("tab", "enter", "down", "K", "n", "down", "up")
    screens.burst("K")
    screens.press("y")
    assert "vllm" not in screens.burst("/", *"!bob", "enter", "x", "x")
    assert "Send TERM to 1 process?" in screens.burst("K") and sent == [12]
    screens.burst("n", "ctrl+p", *"kill")
    assert "Kill or signal" in screens.wait_for("Kill or signal")


def test_slash_filters_the_open_page_and_its_cursor_keeps_to_the_matches(monitor):
    other = frame([gpu(0)])
    screens = monitor((Node("alpha", SHARED), Node("beta", other, "timed out"), Node("gamma", other)))
    assert screens.text.count("1 FREE") == 2
    assert "beta" not in screens.burst("/", *"free", "enter", "down") and "▸gamma" in screens.text
    assert "beta" in screens.burst("escape")
    text = screens.burst("?", "/", *"suspend", "enter")
    assert "suspend the monitor" in text and "this help" not in text


def test_idle_time_continues_from_a_recorder_only_for_the_same_unchanged_process():
    quiet = process(gpus=(GpuUse(0, 8 * GIB, 0),), rss_bytes=GIB)
    recorded = replace(quiet, quiet_since=NOW - 7200)

    def first(earlier, age_s=1):
        with closing(UnusedMemory()) as unused:
            unused.recorded.append(frame(processes=[earlier], time=NOW - age_s))
            return unused.annotate(frame(processes=[quiet]))

    assert "≥2h00m" in screen_text(first(recorded))
    assert "at least 2h00m" in screen_text(first(recorded), page="findings")
    for unknown in (first(recorded, 900), first(replace(recorded, started=NOW - 999)), first(quiet)):
        text = screen_text(unknown, page="findings")
        assert "Not known yet" in text and "Nothing looks wrong" not in text and unknown.processes[0].quiet_since == NOW


def test_idle_time_outlasts_a_short_silence_of_the_gpu_and_not_a_long_one():
    quiet = process(gpus=(GpuUse(0, 8 * GIB, 0),), rss_bytes=GIB)
    with closing(UnusedMemory()) as unused:
        samples = [frame([gpu(0, state="stale" if age else "ok")], [quiet], NOW + age) for age in (0, 5, 700)]
        assert [unused.annotate(each).processes[0].quiet_since for each in samples] == [NOW, NOW, None]


def test_a_new_monitor_learns_idle_time_from_a_running_recorder(machine, spawn, tmp_path):
    simulated, folder = machine(), tmp_path / "api_key=hunter2"
    folder.mkdir()
    holder = spawn(["/bin/sleep", "600"], cwd=folder)
    simulated.set("gpu 0", "processes", f"{holder.pid} C 9000")
    simulated.set("gpu 0", "utilization", 0)
    assert snapshot(simulated.env())["processes"][0]["cwd"] == f"{tmp_path}/api_key=***"
    with Terminal("record", "kept", "--interval", 0.1, env=simulated.env(), cwd=tmp_path) as recorder:
        recorder.wait_for("Recording into")
        eventually(lambda: any(each.stat().st_size for each in tmp_path.glob("kept/*.gz")))
        opened = time.time()
        with Terminal("--interval", 0.1, "--record", tmp_path / "seen", env=simulated.env()) as terminal:
            terminal.wait_for("sleep 600")

            def quiet_since():
                [recording], _ = open_recordings(str(tmp_path / "seen"))
                return recording.frame_at(recording.end).processes[0].quiet_since

            assert eventually(lambda: quiet_since() < opened)
