"""Every screen, as text, against the one in stored/. After a change that is meant, run with --store-screens."""

import time
from dataclasses import replace
from pathlib import Path

import pytest

from support.commands import GIB, MIB
from support.frames import NOW, allocator, frame, gpu, job, mixture, oom, process, stages
from support.last_states import past_job, save
from support.timings import timed, timed_job, timing
from tuiwatch.collect.host.inspection import Environment, ProcessTree, TreeProcess
from tuiwatch.commands.monitor.state import Actions
from tuiwatch.model.ending import Ending
from tuiwatch.model.frame import Node, OutsideCounters
from tuiwatch.model.holders import (
    AllocationLine,
    Cost,
    DeviceWhy,
    Holder,
    Holders,
    LibraryCall,
    ProcessStacks,
    SourceLine,
    ThreadStack,
    Why,
)
from tuiwatch.model.job import Event, Group, Reading
from tuiwatch.wire.jobs import Reply

GPUS = [gpu(n, memory_used_bytes=9 * n * GIB, utilization_percent=14 * n) for n in range(8)]
CROWD = frame(GPUS, [process(900 + n, (40 - n) * 99 * MIB, n % 8, user=("ann", "bob")[n % 2]) for n in range(30)])
TRAIL = tuple(Reading(NOW - back, "cuda:0", (1 + back % 3) * GIB // 2, 3 * GIB) for back in range(60, 0, -1))
JOB = job(
    devices=(allocator(parameter_bytes=GIB),),
    models=(mixture(),),
    stages=stages(forward=GIB, eval=3 * GIB),
    events=(oom(),),
    trail=TRAIL,
    step=2001,
)
TRAINING = frame(GPUS[:2], [process(100, 4 * GIB, job=JOB), process(200, index=1, user="bob")])
RANKS = [process(100 + n, (9 + n % 3) * GIB, n % 8, rank=n, group=Group("a", 16)) for n in range(16)]
HOSTS = (Node("a", frame(GPUS, RANKS[:8])), Node("b", frame(GPUS, RANKS[8:])), Node("c", None, "Connection refused"))
ON_CPU, ON_BOTH = (
    frame(GPUS[:2], [process(100, 4 * GIB, job=replace(JOB, events=(), **timed(timing(gpu_ms=gpu_ms))))])
    for gpu_ms in (None, (20, 55, 105, 16, 4))
)
SPLITS = [(80, 30, 70, 12, 8) if n == 2 else (2, 30, 148, 12, 8) for n in range(4)]
WAITING = [
    process(
        100 + n,
        9 * GIB,
        n,
        job=timed_job(split, rank=n, devices=(allocator(gpu_index=n),)),
        rank=n,
        group=Group("a", 4),
    )
    for n, split in enumerate(SPLITS)
]
LOSS = SourceLine("/home/ml/train.py", 42, "train", "loss = F.cross_entropy(logits.float(), labels)")
CALL = LibraryCall(0, SourceLine("/env/site-packages/torch/nn/functional.py", 3494, "cross_entropy"), GIB, 1)
LINES = (AllocationLine(2 * GIB, 2, LOSS, "forward", (CALL,)), AllocationLine(GIB, 9))
HOLDERS = Holders(
    "cuda:0", NOW, 2 * GIB, GIB, (Holder("train(): losses", GIB // 2, 40, True, GIB // 2, grown_bytes=MIB),)
)
WHY = Why(
    "step 2002", (DeviceWhy("cuda:0", 3 * GIB, "forward", LINES, HOLDERS, parameter_bytes=GIB),), 100, Cost(0.3, 0.1)
)
UNHOOKED = OutsideCounters((allocator(),), (Event("peak", NOW, device="cuda:0", bytes=3 * GIB),))
PAST = [
    past_job(300 + n, 90_000 * n - 10**8, host="a", command=("python", "train.py", f"--lr=1e-{n}"), step=900 * n)
    for n in range(1, 5)
]
PAST[2] = replace(PAST[2], ending=Ending(PAST[2].time, "KeyError: 'lr'"))


def stacks_of(pid):
    waits = SourceLine("/env/site-packages/torch/distributed/distributed_c10d.py", 4888, "barrier")
    own = SourceLine(
        "/home/ml/train.py", 61 if pid == 102 else 70, "train", "save(model)" if pid == 102 else "dist.barrier()"
    )
    return ProcessStacks(pid, (ThreadStack("MainThread", (own,) if pid == 102 else (waits, own)),))


ACTIONS = Actions(
    read_process_tree=lambda _: ProcessTree(tuple(TreeProcess(pid, 1) for pid in (100, 200))),
    read_environment=lambda _: Environment((("CUDA_VISIBLE_DEVICES", "0"), ("HOME", "/home/ml"))),
    send_signal=print,
    ask_stacks=lambda pids, take: take(Reply(stacks=tuple(map(stacks_of, pids)))) or (lambda: None),
    ask_why=lambda _, take: take(Reply(answer=WHY)) or (lambda: None),
)
SCREENS = {
    "crowd": (CROWD, "", "Processes"),
    "filter": (CROWD, "/ g p u : 3", "filter:"),
    "gpu": (CROWD, "up enter", "Processes on GPU 7"),
    "users": (CROWD, "u", "Users"),
    "signal": (CROWD, "x x K", "Send TERM"),
    "overview": (TRAINING, "", "Layer map"),
    "process": (TRAINING, "enter", "PID 100"),
    "layers": (TRAINING, "l down right", "layers.2"),
    "peaks": (TRAINING, "p", "Peaks by stage"),
    "why": (TRAINING, "w right", "functional.py"),
    "findings": (TRAINING, "f", "Out of memory"),
    "tree": (TRAINING, "t", "Command"),
    "environment": (TRAINING, "e", "HOME"),
    "jobs": (TRAINING, "J", "Outcome"),
    "help": (TRAINING, "?", "layer map"),
    "unhooked": (frame(GPUS[:2], [process(100, 4 * GIB, outside=UNHOOKED)]), "", "Allocator"),
    "stacks": (frame(GPUS, RANKS[:8]), "S", "differs"),
    "hosts": (HOSTS, "", "Hosts"),
    "ranks": (HOSTS, "tab enter", "holds most"),
    "step": (ON_CPU, "", "Layer map"),
    "step-on-gpu": (ON_BOTH, "", "Layer map"),
    "step-table": (ON_BOTH, "enter end", "Step time over the run"),
    "slow-rank": (frame(GPUS[:4], WAITING), "r", "The others wait"),
}


@pytest.fixture(autouse=True)
def in_utc(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize("size", [(80, 24), (160, 50)], ids=["80x24", "160x50"])
@pytest.mark.parametrize("name", SCREENS)
def test_a_screen_is_as_stored(monitor, request, name, size):
    shown, keys, words = SCREENS[name]
    save(*PAST)
    screens = monitor(shown, size=size, actions=ACTIONS)
    screens.press(*keys.split())
    text, path = screens.wait_for(words), Path(__file__).with_name("stored") / "{}x{}".format(*size) / f"{name}.txt"
    if request.config.getoption("--store-screens"):
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, "utf-8")
    assert text == path.read_text("utf-8")
