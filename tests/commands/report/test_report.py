import json
import os
import re
import socket
import time
from pathlib import Path

import pytest

from support.commands import GIB, TUIWATCH, tuiwatch
from support.frames import NOW, allocator, frame, gpu, job, oom, process, stages
from support.recordings import record
from tuiwatch.hook.process_tree import start_ticks
from tuiwatch.model.ending import Ending, Stall
from tuiwatch.model.job import Group, Growth, Held, Pace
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
    brief, text = report(ranks).stdout, report(ranks, "--full").stdout
    assert "Rank 1, PID 101 is shown, as the worst of 2. 1 of them ran out of memory." in brief
    assert "That is the likeliest cause" in brief and "abc" not in brief
    for part in ("2 ranks", "Rank 1, PID 101", "failed: OutOfMemoryError", "fatal", "eval sets", "logits =", "Layers"):
        assert part in text
    assert "abc" not in text
    document = json.loads(report(ranks, "--json").stdout)
    assert [(rank["rank"], rank["peak_allocated_bytes"]) for rank in document["ranks"]] == [(0, 3 * GIB), (1, 3 * GIB)]
    assert document["peak_used_bytes"] == {"min": None, "max": None}
    assert (document["samples_per_s"], document["metrics"], document["findings"][0]["pid"]) == (100, {}, 101)


LONG_BATCH = """
    import torch
    blocks = [torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.GELU()) for _ in range(24)]
    model = torch.nn.Sequential(torch.nn.Embedding(1000, 2048), *blocks).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train(length):
        model(torch.zeros(8, length, dtype=torch.long, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for length in LENGTHS:
        train(length)
"""


@pytest.fixture
def trained(machine, script):
    def run(lengths, status):
        env = machine("rtx3090x6").env(cuda=True)
        script(LONG_BATCH.replace("LENGTHS", lengths), env, launcher=(TUIWATCH, "run")).finish(status=status)

    return run


def test_after_an_oom_one_screen_says_what_where_why_and_what_to_do(trained):
    trained("(300, 500, 400, 12000)", 1)
    brief, full = (tuiwatch("report", "--width", 80, *more).stdout for more in ((), ("--full",)))
    answer = ("with input 8×12000", " blocks", "fp32[8×12000×2048]", "in train", "→ train:", "Cause", "Missing")
    places = [brief.index(part) for part in (*answer, "In use", "Advice →", "Saves about", "    or   ", "add --full.")]
    assert places == sorted(places) and len(brief.splitlines()) <= 24
    assert re.search(r"tuiwatch fit --simulate --cards rtx3090 -- python \S+job.py\n$", brief)
    assert "Changes the results." in " ".join(brief.split())
    for part in ("Tried to allocate", "Findings", "int64[8×12000]", "Variables", "Peaks by stage", "Events", "Layers"):
        assert part in full and part not in brief
    assert "Others" not in full and "would fit on a GPU" not in full and re.search(r"peak .* 8×500", full)


@pytest.mark.parametrize(("lengths", "varies"), [("(500,) * 4", False), ("(300, 500, 400, 300)", True)])
def test_a_healthy_jobs_report_estimates_the_batch_that_would_fit(trained, lengths, varies):
    trained(lengths, 0)
    text = " ".join(tuiwatch("report").stdout.split())
    assert re.search(r"Batch 8 now. An estimated \d+ would fit on a GPU that the job has to itself", text)
    assert ("at the longest input so far" in text) == varies and "--full" not in text


def test_a_short_report_keeps_another_error_and_serious_findings_and_names_the_warnings(report):
    leaky = {"devices": (allocator(growth=Growth(GIB, 14)),), "events": (oom(),)}
    assert "failed: KeyError: 3" in report([job(ending=Ending(NOW, "KeyError: 3"), **leaky)]).stdout
    text = report([job(ending=Ending(NOW, killed=True, oom_killed=True, oom_evidence="cgroup"), **leaky)]).stdout
    assert "Give the job more RAM" in text and "warnings (leak)" in text and text.count("Out of memory") == 1


def test_an_oom_of_an_earlier_release_has_no_empty_rows():
    text = tuiwatch("report", Path(__file__).parents[2] / "recording" / "version-1.job.json").stdout
    assert "train.py:42, in main" in text and "Advice →" in text
    assert not re.search(r"(?m)^(Module|Op|Calls|Inputs) |None|N/A", text)


@pytest.mark.parametrize(("allocated_bytes", "has_both"), [(GIB, True), (3 * GIB, False)])
def test_the_peaks_bar_is_left_out_where_it_would_repeat_the_breakdown(report, allocated_bytes, has_both):
    text = report([job(devices=(allocator(allocated_bytes=allocated_bytes, at_peak=Held(GIB)),))]).stdout
    assert "Breakdown" in text and ("At the peak" in text) == has_both and "would fit" not in text


@pytest.mark.parametrize(
    ("host", "pid", "age_s", "words"),
    [
        (None, None, 0, "is still running"),
        (None, None, 10**8, "ended abruptly"),
        (None, 1 << 30, 0, "ended abruptly"),
        ("elsewhere", None, 0, "is unknown"),
        ("elsewhere", None, 10**5, "silent since"),
    ],
)
def test_a_job_without_an_ending_runs_only_if_its_own_process_lives(report, host, pid, age_s, words):
    then = time.time() - age_s
    assert (
        words
        in report([job(host=host or socket.gethostname(), pid=pid or os.getpid(), started=then, time=then)]).stdout
    )


def test_a_running_job_is_found_whatever_its_clock_said(report):
    running = job(host=socket.gethostname(), pid=os.getpid(), started=5.0, time=9.0, start_ticks=start_ticks())
    assert "is still running" in report([running]).stdout


def test_a_rank_that_waits_for_one_that_works_is_not_stalled(report):
    def ranks(*stalls):
        shared = {"launch": "a", "group": Group("a", 2), "host": "elsewhere"}
        return report([job(pid=rank + 1, rank=rank, stall=each, **shared) for rank, each in enumerate(stalls)]).stdout

    assert "No step" not in ranks(None, Stall(NOW - 99)) and "No step" in ranks(Stall(NOW - 99), Stall(NOW - 99))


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


def test_a_hosts_recording_is_reported_by_job(tmp_path):
    ranks = [process(10 + n, index=n, user="ana", rank=n, group=Group("localhost:1", 2, True)) for n in range(2)]
    others = [process(20 + n, index=2, user="bo", command=("python", f"sweep{n}.py")) for n in range(3)]
    gpus = [gpu(index) for index in range(3)]
    record(tmp_path, (frame(gpus, [*ranks, *others], NOW + second) for second in range(3)))
    jobs = json.loads(tuiwatch("report", tmp_path, "--json").stdout)["jobs"]
    assert sorted((each["user"], each["command"][1], each["gpus"], len(each["ranks"])) for each in jobs) == [
        ("ana", "train.py", [0, 1], 2),
        *(("bo", f"sweep{n}.py", [2], 1) for n in range(3)),
    ]
    text = tuiwatch("report", tmp_path).stdout
    assert "4 jobs" in text and "5 ranks" not in text and "sweep2.py" in text
    one = tuiwatch("report", tmp_path, "--pid", 11).stdout
    assert "2 ranks" in one and "sweep" not in one
    gate = tuiwatch("compare", tmp_path, tmp_path, "--fail-over", "5%")
    assert gate.returncode == 1 and "4 unrelated jobs" in gate.stderr


def test_the_gate_fails_a_run_that_has_lost_its_memory_figures(tmp_path):
    for name, devices in (("gpu", (allocator(),)), ("cpu", ())):
        own = process(job=job(devices=devices, pace=Pace(NOW - 9, 0.5)), **({} if devices else {"gpus": ()}))
        record(tmp_path / name, (frame([gpu()], [own], NOW + second) for second in range(3)))
    same, fallen = (
        tuiwatch("compare", tmp_path / "gpu", tmp_path / name, "--fail-over", "5%") for name in ("gpu", "cpu")
    )
    assert (same.returncode, fallen.returncode) == (0, 1)
    assert "is unknown, though" in fallen.stderr


def test_an_endless_file_and_a_cut_last_state_are_refused_for_what_they_are(tmp_path):
    for command in (["report"], ["compare", "/dev/zero"]):
        result = tuiwatch(*command, "/dev/zero", timeout=30)
        assert result.returncode == 2 and "a device" in result.stderr
    whole = Path(__file__).parents[2] / "recording" / "version-1.job.json"
    assert tuiwatch("report", whole).returncode == 0
    for length in (5, 200):
        (tmp_path / "copy.json").write_bytes(whole.read_bytes()[:length])
        result = tuiwatch("report", tmp_path / "copy.json")
        assert result.returncode == 2 and "last state" in result.stderr and "nccl" not in result.stderr
