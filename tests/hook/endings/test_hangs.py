"""A hang is named while it lasts and after the job has gone, and a job that only looks hung is left alone."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from support.commands import TUIWATCH, eventually, snapshot, tuiwatch
from support.versions import needs_torch
from tuiwatch.recording.last_states import read_last_states
from tuiwatch.system import paths

START = """
import os, threading, torch, torch.distributed as dist, tuiwatch.hook.tracking.steps
tuiwatch.hook.tracking.steps.STALL_S = 1.2
rank = int(os.environ.get("RANK", 0))
def build():
    global net, optimizer
    net = torch.nn.Linear(4, 1).cuda()
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
"""
RANKS = """
dist.init_process_group("gloo"), build()
{watch}
def only_one():
    {odd}
def average():
    dist.all_reduce(torch.ones(1))
for step in range(99):
    net(torch.zeros(4, device="cuda")).sum().backward(), average(), optimizer.step()
    if step == {step} and rank == {rank}:
        only_one()
"""
LOADER = """
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 999
    def __getitem__(self, index):
        if index == {index}:
            threading.Event().wait()
        return torch.zeros(4)
if __name__ == "__main__":
    build()
    {watch}
    for x in torch.utils.data.DataLoader(Rows(), 4, num_workers=2, multiprocessing_context="{method}"):
        net(x.cuda()).sum().backward(), optimizer.step()
"""
TORCHRUN = (Path(sys.executable).with_name("torchrun"), "--standalone", "--nproc-per-node=2")


@pytest.fixture
def node(machine):
    return machine("rtx3090x6")


@pytest.fixture
def start(node, script):
    started = []

    def begin(source, *launcher, **variables):
        started.append(script(START + source, node.env(cuda=True) | variables, launcher=launcher or (TUIWATCH, "run")))
        return started[-1]

    yield begin
    for job in started:  # torchrun must get the chance to end its ranks.
        job.process.terminate(), job.process.wait(60)


def saved(count, condition):
    def jobs():
        found = read_last_states(paths.last_state_directory())[0]
        return sum(bool(condition(each)) for each in found) >= count and found

    return eventually(jobs, timeout=120)


def after_the_end(job, number=signal.SIGTERM):
    job.process.send_signal(number), job.process.wait(60)
    return json.loads(tuiwatch("report", "--json").stdout), " ".join(tuiwatch("report").stdout.split())


def kinds(document):
    return [each["kind"] for each in document["findings"]]


@pytest.mark.parametrize(("step", "watches", "recorder"), [(20, False, "2000"), (0, True, "2000"), (0, False, "0")])
def test_ranks_in_different_collectives_are_named_live_and_afterwards(start, node, step, watches, recorder):
    source = RANKS.format(watch="tuiwatch.watch()" * watches, odd="dist.barrier()", step=step, rank=1)
    job = start(source, *() if watches else (TUIWATCH, "run"), *TORCHRUN, TORCH_FR_BUFFER_SIZE=recorder)
    saved(2, lambda each: each.stall and each.stall.collective and each.step == step + 1 and not each.stall.is_cpu_busy)
    live = eventually(lambda: "rank-behind" in kinds(found := snapshot(node.env())) and found)
    document, text = after_the_end(job)
    for found in (live, document):
        assert kinds(found) == ["rank-behind", "stalled", "stalled"]
        odd, others = found["findings"][0]["message"].split("while")
        assert (
            odd.startswith("Rank 1 ") and f"step {step + 1}" in odd and "in barrier" in odd and "all_reduce" in others
        )
    places = [each["stall"]["place"]["function"] for each in document["ranks"]]
    assert (document["worst_rank"], places) == (1, ["average", "only_one"])
    assert "only_one() dist.barrier()" in text and "average() dist.all_reduce(" in text and "hung, SIGTERM" in text


@needs_torch(2, 14)
def test_of_two_ranks_that_have_come_equally_far_the_one_in_the_rare_collective_is_blamed(start):
    source = RANKS.format(watch="", odd="pass", step=0, rank=0).replace(
        "    dist.all_reduce(", "    step == 20 and rank == 1 and dist.barrier()\n    dist.all_reduce("
    )
    job = start(source, TUIWATCH, "run", *TORCHRUN)
    saved(2, lambda each: each.stall and each.stall.collective and each.stall.collective.calls and each.step == 20)
    assert after_the_end(job)[0]["worst_rank"] == 1


@needs_torch(2, 14)
def test_the_flight_recorder_finds_a_collective_that_the_main_thread_has_left_and_the_alert_keeps_it(start, tmp_path):
    # Like a rank under NCCL, rank 0 begins a collective, goes on, and spins.
    source = """
dist.init_process_group("gloo"), build(), optimizer.step()
def begin():
    return dist.all_reduce(torch.ones(1), async_op=True)
def spin():
    while True: pass
def forget():
    threading.Event().wait()
forget() if rank else (begin(), spin())
"""
    alerts = tmp_path / "alerts"
    job = start(source, TUIWATCH, "run", "--notify", f"tee -a {alerts}", *TORCHRUN)
    saved(2, lambda each: each.stall and each.step and not each.stall.is_cpu_busy)
    eventually(lambda: alerts.exists() and "needs attention" in alerts.read_text())
    document, text = after_the_end(job)
    collective = document["ranks"][0]["stall"]["collective"]
    assert (collective["name"], collective["number"], collective["place"]["function"]) == ("all_reduce", 1, "begin")
    assert document["worst_rank"] == 1 and "in no collective, while 1 other waits in all_reduce #1" in text
    last = json.loads("{" + alerts.read_text().rpartition("\n{")[2])
    assert (
        last["finding"]["kind"] == "stalled"
        and "Rank 1 hung at job.py" in last["text"]
        and "wait()" not in last["text"]
    )


@pytest.mark.parametrize(
    ("index", "method", "watches", "number"),
    [(100, "fork", False, signal.SIGKILL), (0, "fork", True, signal.SIGINT), (100, "spawn", False, signal.SIGTERM)],
)
@pytest.mark.fresh_python
def test_a_stuck_worker_is_shown_at_its_own_line(start, node, index, method, watches, number):
    source = LOADER.format(index=index, method=method, watch="tuiwatch.watch()" * watches)
    job = start(source, *[sys.executable] * watches)
    [state] = saved(1, lambda each: each.stall and each.stall.worker and each.stall.worker.place)
    stacks = tuiwatch("stacks", job.pid, env=node.env()).stdout
    assert "DataLoader worker" in stacks and "__getitem__()" in stacks and "Feeder" not in stacks
    document, text = after_the_end(job, number)
    if number != signal.SIGINT:
        os.kill(state.stall.worker.pid, signal.SIGKILL)
    [rank] = document["ranks"]
    assert (kinds(document), rank["step"], rank["stall"]["worker"]["number"]) == (
        ["stalled"],
        index // 4,
        index // 4 % 2,
    )
    assert "which is at job.py:" in text and "__getitem__() threading.Event().wait()" in text


def test_a_rank_that_never_joins_is_named_before_any_model_is_built(start):
    job = start(
        "def stray():\n    time.sleep(600)\nrank and stray()\ndist.init_process_group('gloo')",
        TUIWATCH,
        "run",
        *TORCHRUN,
    )
    saved(
        2, lambda each: each.stall and not each.stall.is_cpu_busy and (each.stall.may_be_idle or each.stall.collective)
    )
    document, text = after_the_end(job)
    assert document["worst_rank"] == 1 and "in no collective, while 1 other waits in init_process_group" in text


LOOK_ALIKES = {
    "a slow download": "file = open('weights', 'wb', 0)\n    while not time.sleep(0.05): file.write(bytes(1024))",
    "a silent connection": "import socket; (pair := socket.socketpair())[0].makefile().read()",
    "another's download": "import filelock as f; (own := f.FileLock('a')).acquire(); f.FileLock('a').acquire()",
    "a compile": "while True: pass",
    "a model that loads": "kept = []\n    while not time.sleep(0.2): kept.append(b'w' * 5 * MIB)",
    "a prompt": "input()",
    "a pool": "import concurrent.futures as it; it.ThreadPoolExecutor().submit(time.sleep, 600).result()",
    "a pipe": "import subprocess; subprocess.Popen(['cat'], stdout=-1, stdin=-1).stdout.read()",
    "a poll": "while not os.path.exists('data'): time.sleep(0.5)",
}


def stays_quiet(node, count):
    """Look throughout five times the pause that makes a stall."""
    began = max(each.time for each in saved(count, lambda each: each.events))
    while (found := snapshot(node.env()))["time"] < began + 6:
        assert kinds(found) == []


@pytest.mark.parametrize("work", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_a_slow_start_is_no_hang(start, node, work):
    job = start(f"build(), tuiwatch.mark('ready')\nif True:\n    {work}")
    stays_quiet(node, 1)
    assert kinds(after_the_end(job)[0]) == []


@pytest.mark.parametrize(
    "source",
    [
        f"build(), tuiwatch.mark('ready')\nif rank == 0:\n    {LOOK_ALIKES['a slow download']}\ndist.barrier()",
        f"tuiwatch.mark('ready')\nif rank == 0:\n    {LOOK_ALIKES['a silent connection']}\ndist.barrier()",
        "tuiwatch.mark('ready'), time.sleep(600)",
    ],
    ids=["rank 0 downloads", "rank 0 waits for a request", "every rank is idle"],
)
def test_ranks_that_wait_at_start_up_for_good_reason_are_not_hung(start, node, source):
    job = start(f"dist.init_process_group('gloo')\n{source}", TUIWATCH, "run", *TORCHRUN)
    stays_quiet(node, 2)
    document, text = after_the_end(job)
    assert kinds(document) == [] and "hung" not in text


def test_a_server_that_waits_is_not_hung(start, node):
    job = start("torch.nn.Linear(4, 1).cuda().eval(), tuiwatch.mark('ready'), threading.Event().wait()")
    stays_quiet(node, 1)
    assert kinds(after_the_end(job)[0]) == []


@pytest.mark.parametrize("then", ["pass", "1 / 0", "optimizer.step(), os.kill(os.getpid(), 9)"])
def test_a_pause_that_the_job_came_back_from_is_not_in_its_report(start, then):
    job = start(f"build(), [optimizer.step() for _ in range(5)]\npause()\n{then}")
    job.next(), job.job(lambda state: state.stall)
    job.process.communicate(timeout=60)
    assert kinds(json.loads(tuiwatch("report", "--json").stdout)) == []
