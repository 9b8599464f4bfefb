"""The monitor's list of running and past jobs, and a job's report."""

import threading

from support.frames import NOW, frame, oom
from support.last_states import past_job, save
from support.terminal import Terminal
from tuiwatch.commands.monitor.screens import jobs
from tuiwatch.model.ending import Ending
from tuiwatch.model.frame import Node


def test_enter_opens_the_report_and_escape_returns_to_the_same_row(monitor):
    save(past_job(11, 100), past_job(12, ending=Ending(NOW, "OutOfMemoryError"), events=(oom(),)))
    screens = monitor(frame())
    screens.press("J")
    screens.wait_for("─ PID 11")
    assert "PID 12 failed" in screens.press("down", "enter") and "enter --full" in screens.text
    assert "Layers" in screens.press("enter", "end") and "--full" not in screens.text
    screens.press("s")
    assert "PID 12 failed" in screens.saved[0]
    assert "─ PID 12" in screens.press("escape")
    assert "PID 11 ended" in screens.click(" 11 ", times=2)
    assert "the job's report" in screens.press("?") and "Processes" in screens.press("escape")


def test_the_cursor_stays_on_its_job_and_the_end_of_the_list_brings_older_ones(monitor):
    save(*(past_job(1000 + n, 100 * n) for n in range(60)))
    screens = monitor((Node("a", frame()),))
    screens.press("J")
    screens.wait_for("of 50+")
    save(past_job(2000, 9000))
    screens.press("end")
    assert "─ PID 1010" in screens.wait_for("of 61")


def test_a_slow_disk_holds_up_no_key(monitor, monkeypatch):
    answers, list_jobs = threading.Event(), jobs.list_jobs
    monkeypatch.setattr(jobs, "list_jobs", lambda limit: answers.wait(30) and list_jobs(limit))
    screens = monitor(frame())
    assert "Reading…" in screens.press("J", "down", "enter") and "Processes" in screens.press("escape")
    answers.set()
    screens.press("J")
    assert "Processes" not in screens.wait_for("tuiwatch run COMMAND")


def test_a_replay_keeps_the_user_s_own_jobs_out():
    with Terminal("demo") as terminal:
        terminal.wait_for("Processes")
        terminal.press("J")
        assert "Your jobs" not in terminal.wait_for("run: tuiwatch jobs")
