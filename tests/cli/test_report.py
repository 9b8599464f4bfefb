import json
import os
import socket
import time

import pytest

from support.commands import GIB, tuiwatch
from support.frames import NOW, frame, job, oom, stages
from support.recordings import record
from tuiwatch.model.job import Ending, Pace
from tuiwatch.model.recording import Header
from tuiwatch.wire.jobs import message


@pytest.fixture
def report(tmp_path):
    def run(jobs, *arguments):
        (tmp_path / "tuiwatch").mkdir(exist_ok=True)
        for number, each in enumerate(jobs):
            (tmp_path / "tuiwatch" / f"{number}.job.json").write_bytes(message(each))
        return tuiwatch("report", *arguments, env=os.environ | {"XDG_STATE_HOME": str(tmp_path)})

    return run


def test_with_no_job_on_disk_it_says_how_to_get_one(report):
    result = report([])
    assert (result.returncode, result.stdout) == (1, "") and "tuiwatch run" in result.stderr


def test_the_rank_that_ran_out_of_memory_is_shown_in_full(report):
    shared = {
        "launch": "a",
        "pace": Pace(NOW, 0.1, 50.0),
        "stages": stages(eval=3 * GIB),
        "command": ("x", "--token=abc"),
    }
    ranks = [
        job(rank=0, ending=Ending(NOW - 1, "RuntimeError: peer closed"), **shared),
        job(rank=1, pid=101, ending=Ending(NOW, "OutOfMemoryError"), events=(oom(),), **shared),
    ]
    text = report(ranks).stdout
    for part in ("2 ranks", "Rank 1, PID 101", "failed: OutOfMemoryError", "fatal", "eval sets", "logits =", "Layers"):
        assert part in text
    assert "abc" not in text
    document = json.loads(report(ranks, "--json").stdout)
    assert [(rank["rank"], rank["peak_allocated_bytes"]) for rank in document["ranks"]] == [(0, 3 * GIB), (1, 3 * GIB)]
    assert document["peak_used_bytes"] == {"min": None, "max": None}
    assert (document["samples_per_s"], document["metrics"], document["findings"][0]["pid"]) == (100, {}, 101)


@pytest.mark.parametrize(
    ("host", "pid", "age_s", "words"),
    [
        (None, None, 0, "is still running"),
        (None, None, 10**8, "without a last word"),
        (None, 1 << 30, 0, "without a last word"),
        ("elsewhere", None, 0, "is unknown"),
        ("elsewhere", None, 10**5, "without a last word"),
    ],
)
def test_a_job_without_an_ending_runs_only_if_its_own_process_lives(report, host, pid, age_s, words):
    then = time.time() - age_s
    assert (
        words
        in report([job(host=host or socket.gethostname(), pid=pid or os.getpid(), started=then, time=then)]).stdout
    )


def test_a_job_that_failed_beside_the_latest_is_named_and_can_be_shown(report):
    failed = job(pid=7, time=NOW - 9, ending=Ending(NOW - 9, "KeyError: 3"))
    jobs = [failed, job(pid=5, time=NOW - 900, ending=Ending(NOW - 900, "old")), job(ending=Ending(NOW))]
    latest = report(jobs)
    assert "PID 100 ended" in latest.stdout and latest.stderr.endswith("report --pid 7\n") and "5" not in latest.stderr
    assert "PID 7 failed: KeyError: 3" in report(jobs, "--pid", 7).stdout
    assert "The latest are: 100, 7, 5." in report(jobs, "--pid", 8).stderr
    assert report(jobs, "").returncode == 2


def test_two_runs_in_one_directory_are_said_to_be_two(tmp_path):
    for start in (0, 100):
        record(tmp_path / "r", [frame(time=NOW + start + second) for second in range(2)], Header("a", ("train",)))
        assert ("several runs" in tuiwatch("report", tmp_path / "r").stderr) == bool(start)
