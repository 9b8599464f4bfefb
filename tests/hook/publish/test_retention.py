"""Last states are kept by age and size, and failures longest."""

import os
import time
from contextlib import suppress
from pathlib import Path

import pytest

from support.commands import eventually, tuiwatch
from tuiwatch.hook.endings.last_moments import LastMoments
from tuiwatch.hook.process_tree import start_ticks
from tuiwatch.hook.publish import retention
from tuiwatch.hook.publish.last_state import LastState
from tuiwatch.model.ending import Ending
from tuiwatch.model.job import Job
from tuiwatch.recording.last_states import read_last_states
from tuiwatch.system import paths

DAY, NOW = 86400, time.time()
GOOD, FAILED = Ending(NOW), Ending(NOW, "KeyError: 3")


@pytest.fixture
def directory():
    return Path(paths.last_state_directory())


@pytest.fixture
def leave(directory):
    """`leave(pid, ending, age)` is a real last state of that age in seconds. Rank 1 does no pruning."""

    def write(pid, ending, age_s, **fields):
        job = Job(pid, NOW - age_s - 1, NOW - age_s, ending=ending, **{"rank": 1} | fields)
        (state := LastState(LastMoments())).write(job)
        for path in (state._path, state._stem + ".moments"):
            with suppress(FileNotFoundError):
                os.utime(path, (job.time, job.time))

    return write


def pruned(directory):
    retention.prune(str(directory), os.listdir(directory))
    return {job.pid for job in read_last_states(str(directory))[0]}


def test_a_sweep_keeps_every_report_and_an_early_failure_can_be_shown(leave, directory):
    for pid in range(1, 401):
        leave(pid, FAILED if pid == 3 else GOOD, 60 * (400 - pid))
    assert len(pruned(directory)) == 400
    assert "PID 3 failed: KeyError: 3" in tuiwatch("report", "--pid", 3).stdout
    assert len(read_last_states(str(directory), newest=10)[0]) == 10


def test_good_launches_go_after_30_days_of_use_and_failed_or_killed_ones_after_180(leave, directory):
    for days in range(200):
        for first, ending in ((1000, GOOD), (2000, FAILED), (3000, None)):
            leave(first + days, ending, days * DAY)
    assert pruned(directory) == {*range(1000, 1031), *range(2000, 2181), *range(3000, 3181)}


def test_over_the_size_the_oldest_good_launches_go_first_and_each_goes_whole(leave, directory, monkeypatch):
    monkeypatch.setattr(retention, "MOST_BYTES", 5 * (32 << 10))
    for pid, ending, hours in ((1, GOOD, 9), (2, FAILED, 9), (3, GOOD, 5), (4, GOOD, 5), (5, GOOD, 2), (6, GOOD, 0)):
        leave(pid, ending, hours * 3600, launch=f"../launch {hours}")
    assert pruned(directory) == {1, 2, 5, 6}


def test_a_running_jobs_file_outlasts_every_limit(leave, directory, monkeypatch):
    monkeypatch.setattr(retention, "MOST_BYTES", 0)
    leave(os.getpid(), None, 9 * DAY, start_ticks=start_ticks())
    leave(os.getppid(), None, 9 * DAY, start_ticks=start_ticks(str(os.getppid())) + 1)
    leave(1 << 30, None, 120, host="elsewhere")
    assert pruned(directory) == {os.getpid(), 1 << 30}


@pytest.mark.parametrize("wrong_age_s", [-365 * DAY, NOW - 5], ids=["a year ahead", "1970"])
def test_a_job_under_a_wrong_clock_deletes_nothing_and_hides_no_later_job(leave, directory, wrong_age_s):
    for days in range(31):
        leave(1000 + days, GOOD, days * DAY)
    leave(os.getpid(), GOOD, wrong_age_s, start_ticks=start_ticks())
    assert len(pruned(directory)) == 32 and "PID 1000 " in tuiwatch("report").stdout


def test_a_job_whose_clock_is_behind_does_not_pass_for_the_oldest(leave, directory):
    for days in range(40):
        leave(1000 + days, GOOD, (days - 400) * DAY)
    (state := LastState(LastMoments())).write(Job(os.getpid(), NOW, NOW, start_ticks=start_ticks()))
    eventually(lambda: os.path.getmtime(state._path) > NOW + 399 * DAY)
    state.write(Job(os.getpid(), NOW, NOW, ending=GOOD))
    assert os.path.getmtime(state._path) > NOW + 399 * DAY and len(os.listdir(directory)) == 32
