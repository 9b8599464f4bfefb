"""No healthy job is called killed, and a killed one still is."""

import json
import os
import signal

import pytest

from support.commands import TUIWATCH, eventually, tuiwatch
from tuiwatch.collect.collector import Collector
from tuiwatch.recording.last_states import read_last_states
from tuiwatch.system import paths

JOB = """
from os import _exit
import multiprocessing, os, torch
def score(_=None):
    return torch.nn.Linear(4, 1)(torch.zeros(4)).item()
def train(steps=3):
    optimizer = torch.optim.SGD((model := torch.nn.Linear(4, 1)).parameters(), 0.1)
    for _ in range(steps):
        model(torch.zeros(4)).sum().backward(), optimizer.step()
def serve(work, ready):
    work(), ready.set(), time.sleep(600)
def start(work, **options):
    context = multiprocessing.get_context("fork")
    (child := context.Process(target=serve, args=(work, ready := context.Event()), **options)).start()
    ready.wait()
    return child
if __name__ == "__main__":
    torch.set_num_threads(1)
    {}
"""


@pytest.fixture
def start(script):
    return lambda source, *options: script(JOB.format(source), launcher=(TUIWATCH, "run", *options))


@pytest.fixture
def collector(machine):
    machine().load()
    with Collector() as opened:
        yield opened


def ranks(*arguments):
    return json.loads(tuiwatch("report", "--json", *arguments).stdout)["ranks"]


def row(collector, pid, condition=lambda row: True):
    return eventually(lambda: (found := collector.sample().process(pid)) and found.job and condition(found) and found)


def pool(method):
    return f"(pool := multiprocessing.get_context('{method}').Pool(1)).map(score, [1]); pool.terminate(); train()"


HEALTHY = {
    **{f"a pool by {method}": pool(method) for method in ("fork", "spawn", "forkserver")},
    "an executor": "from concurrent.futures import ProcessPoolExecutor as Pool; "
    "(pool := Pool(1, multiprocessing.get_context('fork'))).submit(score).result(); pool.shutdown(); train()",
    "a daemon that trains": "start(train, daemon=True); train()",
    "a child that its parent terminates": "train(); start(score).terminate()",
    "loader workers": "train(); next(iter(torch.utils.data.DataLoader(range(9), num_workers=1, collate_fn=score)))",
    "execv": "train(); os.execv('/bin/true', ['true'])",
    "execlpe": "train(); os.execlpe('true', 'true', {'PATH': '/none:/bin'})",
    "_exit": "train(); os._exit(0)",
}


@pytest.mark.parametrize("source", HEALTHY.values(), ids=HEALTHY)
def test_a_healthy_job_is_one_process_that_has_ended(start, source):
    (job := start(source)).finish()
    assert [(each["pid"], each["state"], each["step"]) for each in ranks()] == [(job.pid, "ended", 3)]


@pytest.mark.fresh_python
def test_a_recorded_job_with_a_helper_and_an_abrupt_exit_passes_the_gate(start, tmp_path):
    source = "train(9); child = start(score, daemon=True); time.sleep(1); child.terminate(); _exit(0)"
    start(source, "--record", tmp_path / "run").finish()
    assert [each["state"] for each in ranks(tmp_path / "run")] == ["ended"]
    assert tuiwatch("compare", tmp_path / "run", tmp_path / "run", "--fail-over", "5%").returncode == 0


def test_the_monitor_gives_a_helper_no_rank_and_calls_only_the_job_killed(start, collector, monkeypatch):
    monkeypatch.setenv("RANK", "1"), monkeypatch.setenv("WORLD_SIZE", "2")
    job = start("train(); child = start(score, daemon=True); pause(pid=child.pid); child.terminate(); pause()")
    helper = row(collector, job.next()["pid"])
    assert (helper.rank, helper.group, row(collector, job.pid).rank) == (None, None, 1)
    job.next()
    assert row(collector, helper.pid, lambda row: row.has_ended).job.state == "ended"
    job.process.terminate()
    assert row(collector, job.pid, lambda row: row.has_ended).job.state == "killed"
    job.finish(-signal.SIGTERM)
    assert [each["state"] for each in ranks()] == ["killed"] and "killed by SIGTERM" in tuiwatch("report").stdout


def test_a_child_that_trains_and_is_killed_is_called_killed(start):
    job = start("train(); child = start(train); pause(pid=child.pid)")
    pid = job.next()["pid"]
    eventually(lambda: any(each.pid == pid and each.step for each in read_last_states(paths.last_state_directory())[0]))
    os.kill(pid, signal.SIGKILL)
    job.finish()
    assert {each["pid"]: each["state"] for each in ranks()} == {job.pid: "ended", pid: "killed"}


def test_a_job_whose_exec_fails_goes_on_and_can_still_be_killed(start):
    job = start(
        "train(), os.chmod(__file__, 0o700)\n    try: os.execv(__file__, ['a'])\n    except OSError: train(), pause()"
    )
    job.next()
    assert job.job(lambda state: state.step == 6).ending is None and ranks()[0]["state"] == "running"
    job.process.kill()
    job.finish(-signal.SIGKILL)
    assert ranks()[0]["state"] == "killed"


@pytest.mark.parametrize("daemon", [True, False])
def test_a_helper_that_its_job_did_not_terminate_was_killed(start, collector, daemon):
    job = start(f"train(); child = start(score, daemon={daemon}); pause(pid=child.pid); child.join()")
    helper = row(collector, job.next()["pid"])
    os.kill(helper.pid, signal.SIGKILL)
    assert row(collector, helper.pid, lambda row: row.has_ended).job.state == "killed"
    job.finish()
    assert {each["pid"]: each["state"] for each in ranks()} == {job.pid: "ended", helper.pid: "killed"}


@pytest.mark.fresh_python
def test_a_server_that_was_started_before_torch_and_is_terminated_has_ended(script):
    source = """
        import os, signal, subprocess
        serve = "import time, torch; torch.nn.Linear(4, 1)(torch.zeros(4)); time.sleep(1); print(flush=True)"
        serve += "; time.sleep(600)"
        server = subprocess.Popen([sys.executable, "-c", serve], stdout=subprocess.PIPE, start_new_session=True)
        server.stdout.readline()
        import torch
        torch.nn.Linear(4, 1)(torch.zeros(4))
        os.killpg(server.pid, signal.SIGTERM), server.wait()
    """
    script(source, launcher=(TUIWATCH, "run")).finish()
    assert [each["state"] for each in ranks()] == ["ended", "ended"]


@pytest.mark.fresh_python
@pytest.mark.parametrize(
    ("source", "status", "error"),
    [
        ("sys.exit(3)", 3, "SystemExit: 3"),
        ("\n    try: 1 / 0\n    except Exception: sys.exit('loss is NaN')", 1, "SystemExit: loss is NaN"),
        ("sys.exit(0)", 0, None),
        ("\n    try: sys.exit(2)\n    except SystemExit: pass", 0, None),
        ("\n    try: sys.exit(2)\n    finally: sys.exit()", 0, None),
        ("import threading; (thread := threading.Thread(target=sys.exit, args=[1])).start(); thread.join()", 0, None),
    ],
    ids=["status", "message", "zero", "caught", "replaced", "in a thread"],
)
def test_a_job_that_exits_with_a_status_has_failed(start, source, status, error):
    start(f"train(); {source}").finish(status)
    assert [(each["state"], each["ending"]["error"]) for each in ranks()] == [("failed" if error else "ended", error)]
