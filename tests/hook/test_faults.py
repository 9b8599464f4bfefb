"""A fault in the hook, or in the disk beneath it, is the hook's alone."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from support.commands import GIB, TUIWATCH, eventually, tuiwatch
from support.versions import needs
from tuiwatch.hook.publish.last_state import SaveSchedule
from tuiwatch.model.job import Allocator, Group, Job
from tuiwatch.system import paths

FAULTY = """
    import gc, torch, tuiwatch.hook.tracking.steps, weakref
    def broken(self):
        raise ZeroDivisionError("odd\\nfault --token=hunter2")
    with tuiwatch.stage("first"):
        torch.empty(GIB, dtype=torch.uint8, device="cuda")
    tuiwatch.hook.tracking.steps.StepCounter.active = broken
    def call():
        held = torch.empty(MIB, dtype=torch.uint8, device="cuda")
        torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
    gc.disable()
    call(), call()
    pause(peak=torch.cuda.max_memory_allocated(), ours=tuiwatch.peak_bytes(), held=torch.cuda.memory_allocated())
"""


@pytest.mark.parametrize("debug", ["", "1"])
def test_a_fault_turns_the_hook_off_keeps_its_traceback_and_holds_no_tensor(gpu, script, debug):
    job = script(FAULTY, gpu.env(cuda=True) | {"TUIWATCH_DEBUG": debug})
    assert job.next() == {"peak": GIB, "ours": GIB, "held": 0}
    job.finish()
    line, *printed = job.stderr.splitlines()
    assert line == "tuiwatch: the hook is off, and the job goes on (ZeroDivisionError: odd fault --token=***)"
    [rank] = json.loads(tuiwatch("report", "--json").stdout)["ranks"]
    assert rank["hook_fault"] == "ZeroDivisionError: odd fault --token=***"
    assert printed == (f"tuiwatch: {rank['hook_traceback']}".splitlines() if debug else [])
    for text in (rank["hook_traceback"], tuiwatch("report", "--width", 200).stdout):
        assert "in module_called" in text and "in broken" in text and "hunter2" not in text


def test_a_hook_that_fails_as_it_starts_leaves_its_traceback_too(script, monkeypatch):
    monkeypatch.setenv("TUIWATCH_DIR", "/dev/null/sockets")
    script("import torch\ntorch.nn.Linear(1, 1)", launcher=(TUIWATCH, "run")).finish()
    assert "in claim_socket_directory" in tuiwatch("report", "--width", 200).stdout


def test_a_hung_state_directory_holds_up_neither_steps_nor_the_socket_nor_the_exit(gpu, script):
    source = """
        import os, threading, torch, tuiwatch
        os.replace = lambda *_: threading.Event().wait()
        for _ in range(3):
            try:
                torch.empty(1000 * GIB, dtype=torch.uint8, device="cuda")
            except torch.cuda.OutOfMemoryError:
                tuiwatch.step()
            pause()
    """
    job = script(source, gpu.env(cuda=True))
    for step in range(1, 4):
        job.next()
        assert job.job().step == step
    job.finish()
    assert not list(Path(paths.last_state_directory()).glob("*.json"))


def test_a_hung_state_directory_does_not_stop_garbage_collection(script):
    source = """
        import gc, os, threading, torch, tuiwatch
        os.replace = lambda *_: threading.Event().wait()
        tuiwatch.watch()
        thresholds = [time.sleep(0.1) or gc.get_threshold()[0] for _ in range(20)]
        pause(usual=sorted(thresholds)[10])
    """
    assert script(source).next()["usual"] < 5000


@needs("gevent")
def test_under_gevent_the_hook_turns_off_and_blocks_no_signal(script):
    source = """
        from gevent import monkey
        monkey.patch_all()
        import signal, torch
        torch.nn.Linear(4, 4)(torch.ones(4))
        time.sleep(0.3)
        pause(blocked=len(signal.pthread_sigmask(signal.SIG_BLOCK, [])))
    """
    job = script(source, launcher=(TUIWATCH, "run"))
    assert job.next() == {"blocked": 0}
    job.finish()
    assert "the hook is off, and the job goes on (RuntimeError: gevent.thread has replaced" in job.stderr


def test_a_full_disk_is_a_note_until_there_is_room_and_leaves_no_scraps(script):
    source = """
        import resource, signal, torch, tuiwatch
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, limit[1]))
        tuiwatch.watch()
        pause()
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        pause()
    """
    job = script(source)
    job.next()
    assert job.job(lambda state: state.notes).notes == ("The job's last state cannot be kept on disk: File too large.",)
    job.next()
    job.job(lambda state: not state.notes)
    folder = paths.last_state_directory()
    eventually(lambda: [name[-9:] for name in os.listdir(folder) if not name.endswith(".moments")] == [".job.json"])


def write_times(job_at, seconds):
    schedule, times = SaveSchedule(0), [0]
    schedule.wrote(job_at(0), 0)
    for now in (tick / 2 for tick in range(1, 2 * seconds)):
        if schedule.is_time_to_look(now) and schedule.is_worth_writing(job_at(now), now):
            schedule.wrote(job_at(now), now)
            times.append(now)
    return times


def training(now, peak_bytes=GIB, **more):
    return Job(1, 0, now, step=int(now * 10), devices=(Allocator("cuda:0", peak_allocated_bytes=peak_bytes),), **more)


def test_a_job_that_only_goes_on_is_written_every_two_minutes_and_news_within_five_seconds():
    times = write_times(training, 3600)
    assert times[-1] - times[-2] == 120 and len(times) < 40
    moment = times[-2] + 11
    for changed in (lambda now: training(now, 2 * GIB), lambda now: training(now, notes=("new",))):
        later = write_times(lambda now, changed=changed: training(now) if now < moment else changed(now), 3600)
        assert any(moment <= each <= moment + 5 for each in later)
    stopped = write_times(lambda now: replace(training(min(now, moment)), time=now), 3600)
    assert any(moment <= each <= moment + 10 for each in stopped)


def test_many_ranks_with_constant_news_write_no_more_than_sixty_four_would():
    def writes(ranks):
        return ranks * len(write_times(lambda now: training(now, notes=(str(now),), group=Group("a", ranks)), 3600))

    assert writes(1024) <= 1.05 * writes(64)
