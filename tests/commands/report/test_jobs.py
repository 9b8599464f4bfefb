"""The list of jobs, and the report on one of its rows."""

import json
import os
import sys
from dataclasses import replace

import pytest

from support.commands import GIB, TUIWATCH, eventually, tuiwatch
from support.frames import NOW, allocator
from support.last_states import past_job, save
from tuiwatch.commands.report.job_list import list_jobs
from tuiwatch.model.ending import Ending
from tuiwatch.model.job import Group
from tuiwatch.wire.jobs import read_last_state

SPAWNED = ("python", "-c", "from multiprocessing.spawn import spawn_main", "--multiprocessing-fork")
IDLE = {"step": None, "devices": ()}


def rows(*words):
    return json.loads(tuiwatch("jobs", "--json", *words).stdout)["jobs"]


def rank(pid, number, start, one_host=True, **fields):
    return past_job(pid, start, **({"rank": number, "group": Group("a", 2, one_host), "launch": "a"} | fields))


def test_with_no_jobs_it_says_how_to_start_one():
    result = tuiwatch("jobs")
    assert result.returncode == 0 and "tuiwatch run COMMAND" in result.stdout and rows() == []


def test_a_row_gives_the_command_the_outcome_the_steps_and_the_peak_in_80_columns():
    command = ("/env/bin/python3", "-u", "/home/ml/train.py", "\x1b[2J", "--token=abc", "x" * 99)
    failed = rank(11, 1, 100, command=command, ending=Ending(NOW, "KeyError: 3"), step=91)
    [path, *_] = save(past_job(5), rank(10, 0, 100, command=command, devices=(allocator(peak_allocated_bytes=GIB),)))
    save(failed)
    path.with_name("cut.job.json").write_text("{")
    result = tuiwatch("jobs")
    _, first, second, *_ = lines = result.stdout.splitlines()
    assert all(part in first for part in (" 10 ", "KeyError", " 91 ", "3.0G", r"2× train.py \e[2J"))
    assert second.split()[0] == "2" and max(map(len, lines)) <= 80
    assert result.returncode == 0 and "cut.job.json" in result.stderr
    wanted = {"row": 1, "pid": 10, "ranks": 2, "state": "failed", "step": 91, "peak_allocated_bytes": 3 * GIB}
    assert wanted.items() <= rows()[0].items() and "abc" not in str(rows())


LAUNCHES = {
    "scripts in turn": ([past_job(1, launch="a"), past_job(2, 61, launch="a")], [[2], [1]]),
    "scripts at once": ([past_job(1, launch="a"), past_job(2, 1, launch="a")], [[2], [1]]),
    "torchrun twice": ([rank(1, 0, 0), rank(2, 1, 1), rank(4, 1, 70), rank(3, 0, 71)], [[3, 4], [1, 2]]),
    "two hosts": ([rank(1, 0, 0, False), rank(2, 1, 1, False, host="b", launch="b")], [[1, 2]]),
    "one address, two launches": ([rank(1, 0, 0), rank(2, 1, 1, launch="b")], [[2], [1]]),
    "a sweep under srun": ([rank(n + 1, n, n, is_unrelated_task=True) for n in range(2)], [[2], [1]]),
    "a helper": ([past_job(1, launch="a"), past_job(2, 1, launch="a", is_helper=True, **IDLE)], [[1]]),
    "a helper under watch()": ([past_job(1), past_job(2, 1, is_helper=True, **IDLE)], [[1]]),
    "spawned ranks": (
        [past_job(1, launch="a", **IDLE), rank(2, 0, 1, command=SPAWNED), rank(3, 1, 2, command=SPAWNED)],
        [[2, 3, 1]],
    ),
    "spawned ranks after a killed script": (
        [past_job(1, launch="a", ending=None), rank(2, 0, 70, command=SPAWNED), rank(3, 1, 71, command=SPAWNED)],
        [[2, 3], [1]],
    ),
    "a task that fails at once": (
        [past_job(1, launch="a"), past_job(2, 1, launch="a", ending=Ending(NOW, "KeyError"), **IDLE)],
        [[2], [1]],
    ),
}


@pytest.mark.parametrize(("processes", "wanted"), LAUNCHES.values(), ids=LAUNCHES)
def test_a_row_is_what_a_user_would_call_one_job(processes, wanted):
    save(*processes)
    assert [[each.job.pid for each in job.summary.ranks] for job in list_jobs(None).jobs] == wanted


def test_a_limit_reads_few_files_and_moves_no_row():
    old_scripts = [past_job(n, 100 * n, launch="a") for n in range(1, 9)]
    ranks = [rank(1000 + n, n, 90_000) for n in range(70)]
    [oldest, *_] = save(past_job(9, -900), *old_scripts, *(past_job(n, 100 * n) for n in range(10, 500)), *ranks)
    every = [job.main.pid for job in list_jobs(None).jobs]
    oldest.write_text("damaged")
    os.utime(oldest, (0, 0))
    few = list_jobs(5)
    assert [job.main.pid for job in few.jobs] == every[:5] and few.has_more and not few.skipped
    assert len(rows()) == 20 and len(rows("--all")) == 499 and "--all" in tuiwatch("jobs", "-n", 2).stdout


def test_report_takes_a_row_or_a_pid_and_a_file_wins(tmp_path):
    save(past_job(4242, 300, launch="a"), past_job(4243, 200, launch="a"), past_job(1, 100), past_job(7))
    save(past_job(7, -100, ending=Ending(NOW, "KeyError: 3")))
    for words, pid in {("2",): 4243, ("4243",): 4243, ("--pid", "4243"): 4243, ("--pid", "1"): 1}.items():
        result = tuiwatch("report", *words)
        assert f"PID {pid} ended" in result.stdout and "4242" not in result.stdout and not result.stderr
    both, twice, neither = (tuiwatch("report", number) for number in (1, 7, 6))
    assert "PID 4242 ended" in both.stdout and "report --pid 1" in both.stderr
    assert "PID 7 ended" in twice.stdout and "2 jobs had PID 7" in twice.stderr
    assert "PID 7 failed" in tuiwatch("report", 5).stdout
    assert neither.returncode == 2 and "the row or the PID 6" in neither.stderr
    assert tuiwatch("report", 0).returncode == tuiwatch("report", 2, "--pid", 7).returncode == 2
    save(past_job(99))[0].rename(tmp_path / "2")
    assert "PID 99 ended" in tuiwatch("report", 2, cwd=tmp_path).stdout


def test_a_running_job_comes_first_with_its_step_as_it_is_now(gpu, script):
    source = """
        import torch
        model = torch.nn.Linear(8, 8).cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(9):
            model(torch.zeros(2, 8, device="cuda")).sum().backward()
            optimizer.step()
        pause()
    """
    job = script(source, gpu.env(cuda=True), launcher=(TUIWATCH, "run", sys.executable))
    job.next()
    [ended] = save(past_job(5, 10**9))
    [path] = eventually(lambda: set(ended.parent.glob("*.job.json")) - {ended})
    saved = read_last_state(str(path))
    path.unlink()
    save(replace(saved, step=1))
    assert eventually(lambda: [(each["state"], each["step"]) for each in rows()] == [("running", 9), ("ended", 90)])
    job.finish()


def test_the_latest_report_has_the_ranks_of_every_host_and_blames_the_first_to_fail():
    failed, lost_its_peer = Ending(NOW + 50, "ValueError: bad batch"), Ending(NOW + 60, "RuntimeError: closed by peer")
    save(
        past_job(7, -500, launch="earlier"),
        rank(10, 0, 0, one_host=False, ending=lost_its_peer),
        rank(11, 1, 0, one_host=False, host="node-b", launch="b", time=NOW + 50, ending=failed),
    )
    result = tuiwatch("report", "--json")
    assert [each["pid"] for each in json.loads(result.stdout)["ranks"]] == [10, 11]
    assert (result.stdout, result.stderr) == (tuiwatch("report", "1", "--json").stdout, "")


def test_a_job_that_died_before_it_saved_a_stage_is_given_no_breakdown():
    save(
        past_job(7, stages=(), models=(), devices=(allocator(),), ending=Ending(NOW + 1, killed=True, signal="SIGSEGV"))
    )
    text = " ".join(tuiwatch("report").stdout.split())
    assert "died too soon to save its stages" in text and "activations" not in text
