"""After a job has gone, its report gives the cause, the line, the step, the stage and the memory."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from support.commands import MIB, TUIWATCH, eventually, tuiwatch
from tuiwatch.collect.collector import Collector
from tuiwatch.hook.endings import last_moments as writer
from tuiwatch.recording.last_states import read_last_states
from tuiwatch.system import paths
from tuiwatch.wire import last_moments
from tuiwatch.wire.jobs import message

JOB = """
import ctypes, os, signal, torch, tuiwatch
libc = ctypes.CDLL(None)
class Net(torch.nn.Linear):
    def forward(self, x):
        if step == 90 and os.environ.get("RANK", "1") == "1":
            kept = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
            with tuiwatch.stage("score"):
                die()
        return super().forward(x)
def die():
    {death}
{setup}
net = Net(256, 1).cuda()
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for step in range(100):
    net(torch.zeros(32, 256, device="cuda")).sum().backward(), optimizer.step()
    {each_step}
"""
WAIT = "pause()"
# Each has the line that ends the job, the signal that the test sends, and the state, status and signal that result.
DEATHS = {
    "an error": ("{}['label']", None, "failed", 1, None),
    "sys.exit": ("sys.exit('loss is NaN')", None, "failed", 1, None),
    "raise SystemExit": ("raise SystemExit(3)", None, "failed", 3, None),
    "exit": ("exit(260)", None, "failed", 4, None),
    "os._exit": ("os._exit(5)", None, "failed", 5, None),
    "its own SIGKILL": ("os.kill(os.getpid(), signal.SIGKILL)", None, "killed", None, "SIGKILL"),
    "its own SIGSEGV": ("os.kill(os.getpid(), signal.SIGSEGV)", None, "killed", None, "SIGSEGV"),
    "a segfault": ("ctypes.string_at(0)", None, "killed", None, "SIGSEGV"),
    "an abort": ("libc.abort()", None, "killed", None, "SIGABRT"),
    "SIGTERM": (WAIT, signal.SIGTERM, "killed", None, "SIGTERM"),
    "SIGHUP": (WAIT, signal.SIGHUP, "killed", None, "SIGHUP"),
    "Ctrl-C": (WAIT, signal.SIGINT, "failed", None, "SIGINT"),
}


@pytest.fixture
def start(machine, script):
    node = machine("rtx3090x6")

    def begin(death=WAIT, setup="", each_step="", launcher=(TUIWATCH, "run"), **variables):
        source = JOB.format(death=death, setup=setup, each_step=each_step)
        return script(source, node.env(cuda=True) | variables, launcher=launcher)

    begin.node = node
    return begin


def report():
    return json.loads(tuiwatch("report", "--json").stdout), " ".join(tuiwatch("report").stdout.split())


def end(job, number):
    job.next()
    job.process.send_signal(number)
    return job.process.wait(60)


def own_lines(ending):
    return [each["function"] for each in ending["traceback"] if each["file"].endswith("job.py")]


@pytest.mark.parametrize("watches", [False, True], ids=["run", "watch"])
@pytest.mark.parametrize(("death", "sent", "state", "status", "name"), DEATHS.values(), ids=DEATHS)
def test_each_death_has_its_cause_line_step_stage_and_memory(start, watches, death, sent, state, status, name):
    job = start(death, "tuiwatch.watch()", launcher=(sys.executable,)) if watches else start(death)
    assert (end(job, sent) if sent else job.process.wait(120)) == (status or -signal.Signals[name])
    document, text = report()
    [rank] = document["ranks"]
    ending = rank["ending"]
    assert (rank["state"], ending["status"], ending["signal"]) == (state, status, name)
    assert (rank["step"], rank["stage"]) == (90, "score") and own_lines(ending)[:3] == ["<module>", "forward", "die"]
    assert rank["devices"][0]["peak_allocated_bytes"] > 64 * MIB and not ending["at_time_limit"]
    assert state == "failed" or rank["devices"][0]["allocated_bytes"] > 64 * MIB
    assert (name or f"exit status {status}") in text and "at step 90, in score" in text and "die()" in text
    assert "at least" not in text and document["findings"] == []


def test_a_kill_from_outside_has_the_true_step_and_claims_no_more_than_is_known(start):
    job = start("pass", each_step="step == 95 and pause()")
    assert end(job, signal.SIGKILL) == -signal.SIGKILL
    document, text = report()
    [rank] = document["ranks"]
    assert (rank["state"], rank["step"], rank["stage"], rank["ending"]["signal"]) == ("killed", 96, None, None)
    assert "It probably got SIGKILL" in text and "at least" not in text


@pytest.mark.parametrize(("death", "status", "name"), [(WAIT, None, "SIGKILL"), ("libc._exit(7)", 7, None)])
@pytest.mark.fresh_python
def test_a_parent_that_records_adds_what_only_it_can_know(start, tmp_path, death, status, name):
    job = start(death, "pause(pid=os.getpid())", launcher=(TUIWATCH, "run", "--record", tmp_path / "run"))
    pid = job.next()["pid"]
    if name:
        job.next(), os.kill(pid, signal.SIGKILL)
    job.finish(status or -signal.SIGKILL)
    [rank] = report()[0]["ranks"]
    assert (rank["step"], rank["ending"]["status"], rank["ending"]["signal"]) == (90, status, name)


def test_another_host_sees_the_signal_and_the_time_limit_in_a_shared_home(start):
    job = start(SLURM_JOB_END_TIME="1")
    job.next()
    [saved], _ = read_last_states(directory := paths.last_state_directory())
    moments = next(Path(directory).glob("*.moments"))
    eventually(lambda: memoryview(moments.read_bytes()).cast("q")[last_moments.STEP] == 90)
    job.process.terminate(), job.process.wait()
    os.unlink(last_moments.page_path(saved))
    for limit_s, is_at_limit in [(-20, True), (3600, False), (-3600, False)]:
        moved = replace(saved, host="node-7", time_limit=time.time() + limit_s, step=5, step_is_exact=False)
        next(Path(directory).glob("*.job.json")).write_bytes(message(moved))
        document, text = report()
        ending = document["ranks"][0]["ending"]
        assert (saved.time_limit, ending["signal"], ending["at_time_limit"]) == (1, "SIGTERM", is_at_limit)
        assert ("Slurm time limit" in text) == is_at_limit and "step at least 90" in text


@pytest.mark.parametrize(
    ("handler", "status", "words"),
    [
        ("sys.exit(143)", 143, "failed in its handler for SIGTERM at its Slurm time limit with exit status 143"),
        ("sys.exit(0)", 0, "ended in its handler for SIGTERM at its Slurm time limit with exit status 0"),
        ("(signal.signal(15, signal.SIG_DFL), signal.raise_signal(15))", -15, "killed by SIGTERM at its Slurm"),
    ],
)
def test_a_job_that_ends_in_its_own_handler_says_so(start, handler, status, words):
    setup = f"signal.signal(signal.SIGTERM, lambda *_: {handler})"
    assert end(start(setup=setup, SLURM_JOB_END_TIME=str(int(time.time()))), signal.SIGTERM) == status
    assert words in report()[1]


def test_its_own_error_at_the_time_limit_is_not_laid_on_slurm(start):
    start("1 / 0", SLURM_JOB_END_TIME=str(int(time.time()))).finish(1)
    assert "ZeroDivisionError" in (text := report()[1]) and "Slurm" not in text


def test_a_signal_is_noticed_again_once_the_job_has_put_the_default_back(start):
    job = start(each_step="signal.signal(15, signal.signal(15, print))")
    job.next()
    eventually(lambda: int(Path(f"/proc/{job.pid}/status").read_text().split("SigCgt:")[1].split()[0], 16) >> 14 & 1)
    job.process.terminate(), job.process.wait()
    assert report()[0]["ranks"][0]["ending"]["signal"] == "SIGTERM"


def test_a_sigterm_ends_a_job_whose_main_thread_can_only_be_killed(start, tmp_path):
    # A parent waits for vfork as it does for a dead NFS mount: no handler runs, but a fatal signal ends the wait.
    os.mkfifo(fifo := tmp_path / "fifo")
    opening = f"libc.posix_spawn_file_actions_addopen(actions := (ctypes.c_char * 256)(), 0, b'{fifo}', 0, 0)"
    job = start(f"pause(); {opening}; libc.posix_spawn(None, b'/bin/true', actions, None, (ctypes.c_char_p * 1)(), 0)")
    job.next(), job.process.stdin.write(b"\n")
    try:
        eventually(lambda: Path(f"/proc/{job.pid}/stat").read_text().rpartition(")")[2].split()[0] == "D")
        job.process.terminate()
        assert job.process.wait(30) == -signal.SIGTERM
    finally:
        os.close(os.open(fifo, os.O_RDWR))
    assert report()[0]["ranks"][0]["ending"]["signal"] == "SIGTERM"


def test_the_monitor_sees_the_signal_and_the_true_step(start):
    job = start()
    job.next(), start.node.load()
    with Collector() as collector:
        eventually(lambda: (row := collector.sample().process(job.pid)) and row.job)
        job.process.terminate()
        ended = eventually(lambda: (row := collector.sample().process(job.pid)) and row.has_ended and row.job)
    assert (ended.ending.signal, ended.step, ended.ending.traceback[-1].function) == ("SIGTERM", 90, "pause")


@pytest.mark.fresh_python
@pytest.mark.parametrize(
    "death", ["{}['label']", "sys.exit('NaN')", "ctypes.string_at(0)", "libc.kill(os.getpid(), 9)"]
)
def test_under_torchrun_the_first_rank_to_fail_leads(start, death):
    torchrun = (TUIWATCH, "run", Path(sys.executable).with_name("torchrun"), "--standalone", "--nproc-per-node=2")
    setup, each_step = "torch.distributed.init_process_group('gloo')", "torch.distributed.barrier()"
    start(death, setup, each_step, torchrun).finish(1)
    document, text = report()
    assert document["worst_rank"] == 1 and "likeliest cause" in text and "at step 90, in score" in text


@pytest.mark.parametrize("ending", ["raise ValueError('bad row')", "sys.exit(3)"])
def test_a_child_of_multiprocessing_that_fails_has_failed(script, ending):
    source = f"""
        import multiprocessing, torch
        def train():
            torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), 0.1).step()
            {ending}
        (child := multiprocessing.get_context("fork").Process(target=train)).start(), child.join()
    """
    script(source, launcher=(TUIWATCH, "run")).finish()
    [rank] = report()[0]["ranks"]
    assert (rank["state"], rank["ending"]["status"]) == ("failed", 3 if "exit" in ending else 1)


def test_a_job_that_logs_an_error_and_exits_is_reported_with_that_error(start):
    start("pass", each_step="\n    try: die() or 1 / (50 - step)\n    except Exception: sys.exit(2)").finish(2)
    ending = report()[0]["ranks"][0]["ending"]
    assert (ending["status"], ending["error"]) == (2, "ZeroDivisionError: division by zero")


def test_an_error_in_backward_is_placed_there(start):
    start("pass", each_step="step == 50 and net.weight.register_hook(lambda _: 1 / 0)").finish(1)
    assert "at step 51, in backward" in report()[1]


def test_a_healthy_job_leaves_only_its_last_state(start):
    (job := start("pass")).finish()
    document, text = report()
    assert document["ranks"][0]["ending"]["status"] == 0 and "No findings" in text and "Where it ended" not in text
    assert [name.endswith(".ok.job.json") for name in os.listdir(paths.last_state_directory())] == [True]
    assert not list(Path(last_moments.PAGES).glob(f"{last_moments.page_prefix()}{job.pid}-*"))


def test_an_old_page_is_cleared_from_ram_and_its_step_is_kept(start):
    end(start(), signal.SIGKILL)
    [job], _ = read_last_states(paths.last_state_directory())
    with open(page := last_moments.page_path(job), "r+b") as file:
        file.seek(8 * last_moments.TIME_MS)
        file.write(int((time.time() - 2 * writer._SILENT_S) * 1000).to_bytes(8, sys.byteorder))
    subprocess.run([sys.executable, "-c", f"import {writer.__name__} as it; it.clear_pages_of_dead_jobs()"], check=True)
    assert not os.path.exists(page) and "step at least 90" in report()[1]


@pytest.mark.parametrize(
    "damage", [b"", b"\xff" * 5000, bytes(4096) + b'Fatal\n  File "\\udc80\x1b[2J", line 1 in f\n']
)
def test_a_damaged_file_of_last_moments_still_gives_a_report(start, damage):
    end(start(), signal.SIGKILL)
    os.unlink(last_moments.page_path(read_last_states(paths.last_state_directory())[0][0]))
    next(Path(paths.last_state_directory()).glob("*.moments")).write_bytes(damage)
    document, text = report()
    assert document["ranks"][0]["state"] == "killed" and "ended abruptly" in text and "\x1b" not in text


def test_an_error_in_a_loader_worker_has_its_own_message_and_line_even_before_any_model(script):
    source = """
        import torch
        torch.multiprocessing.set_start_method("fork")
        def read(rows):
            open("missing.png")
        next(iter(torch.utils.data.DataLoader(range(9), num_workers=1, collate_fn=read)))
    """
    script(source, launcher=(TUIWATCH, "run")).finish(1)
    ending = report()[0]["ranks"][0]["ending"]
    assert (
        "missing.png" in ending["error"] and "worker" in ending["error"] and own_lines(ending) == ["<module>", "read"]
    )


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ("open('data.csv')", 1, "FileNotFoundError: No such file or directory: data.csv"),
        ("torch.nn.Linear(1, 1); import code; code.InteractiveInterpreter().runsource('1 / 0')", 0, "exit status 0"),
        ("torch.nn.Linear(1, 1)\nclass SIGTERMException(SystemExit): pass\nraise SIGTERMException", 0, "for SIGTERM"),
    ],
    ids=["before any model", "a console's old error", "as Lightning stops"],
)
def test_other_endings(script, source, status, words):
    script(f"import torch; {source}", launcher=(TUIWATCH, "run")).finish(status)
    assert words in report()[1]
