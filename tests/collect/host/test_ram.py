"""Real processes that fork and grow. A socket stands in for the hook, which would only add an import of torch."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest

from support.cgroups import Cgroups
from support.commands import GIB, MIB, eventually, tuiwatch
from tuiwatch.analysis.findings import findings
from tuiwatch.collect.host import ram
from tuiwatch.commands.report.sources import rank_on_disk
from tuiwatch.model.job import Job
from tuiwatch.render.documents import snapshot_document
from tuiwatch.render.snapshot import snapshot_text
from tuiwatch.system import procfs

HOOK = """
import mmap, os, signal, socket, sys, threading, time
from tuiwatch.system import paths
from tuiwatch.model.job import Job
from tuiwatch.wire.jobs import message
def hook(step=5):
    listener = socket.socket(socket.AF_UNIX)
    directory = paths.claim_socket_directory(paths.socket_home())
    paths.at_address(listener.bind, os.path.join(directory, f"{os.getpid()}-c.sock"))
    listener.listen()
    viewers, line = [], message(Job(os.getpid(), time.time(), time.time(), step=step))
    def serve():
        while True:
            viewers.append(listener.accept()[0])
            viewers[-1].sendall(line)
    threading.Thread(target=serve, daemon=True).start()
def worker(work=lambda: None):
    (alive, held), (ready, done) = os.pipe(), os.pipe()
    if (pid := os.fork()) == 0:
        os.close(held)
        kept = work()
        os.write(done, b".")
        os.read(alive, 1)
        os._exit(0)
    os.read(ready, 1)
    return pid
"""
SHARING = """
data, shared = b"x" * (100 * MIB), mmap.mmap(-1, 40 * MIB)
shared.write(data[: 40 * MIB])
pids = [worker(lambda: (shared.find(b"y", 0), b"z" * (20 * MIB))) for _ in range(3)]
hook()
pause(workers=pids)
"""
GROWING = """
def grow():
    kept, began = [], time.monotonic()
    while len(kept) < 400:
        while len(kept) < 50 * (time.monotonic() - began):
            kept.append(b"x" * MIB)
        time.sleep(0.01)
start = threading.Thread(target=grow, daemon=True).start
%s
pause()
"""
COUNTER = "slurm/job/step/memory.events"


@pytest.fixture
def files(tmp_path, monkeypatch):
    laid_out = Cgroups(tmp_path, monkeypatch)
    laid_out.write(COUNTER, {"oom": 3, "oom_kill": 2})
    return laid_out


@pytest.fixture
def start(script):
    def started(source="hook()\npause()"):
        job = script(HOOK + source)
        job.values = job.next()
        return job

    return started


def seen(collector, job, condition=lambda process: process.host_memory):
    return collector.until(lambda frame: (process := frame.process(job.pid)) and condition(process))


def test_pages_that_workers_share_are_counted_once(watch, start, files):
    files.write("slurm/job/memory.max", 2 * GIB)
    job = start(SHARING)
    frame = seen(watch(), job)
    memory = snapshot_document(frame)["processes"][0]["host_memory"]
    assert 200 * MIB <= memory["bytes"] <= 240 * MIB
    assert (memory["workers"], memory["exact"], memory["limit_bytes"]) == (3, True, 2 * GIB)
    assert "MiB with 3 workers" in snapshot_text(frame, width=120, ascii_only=False)


def test_a_child_on_a_gpu_is_a_job_of_its_own_and_is_read_only_when_looked_at(node, watch, start):
    job = start(SHARING)
    child = job.values["workers"][0]
    node.set("gpu 0", "processes", f"{child} C 500 0")
    collector = watch()
    frame = seen(collector, job)
    assert (frame.process(job.pid).host_memory.workers, frame.process(child).host_memory) == (2, None)
    collector.show_process(child)
    collector.until(lambda frame: frame.process(child).host_memory)
    assert watch(details=True).sample().process(child).host_memory.workers == 0


def test_without_pss_the_figure_is_marked_as_a_bound(watch, start, monkeypatch):
    monkeypatch.setattr(ram, "_LARGEST_WALKED_BYTES", 0)
    job = start(SHARING)
    frame = seen(watch(), job)
    assert frame.process(job.pid).host_memory.bytes > 500 * MIB
    assert "RAM at most " in snapshot_text(frame, width=120, ascii_only=False)


def test_a_read_that_hangs_delays_no_sample_and_is_not_repeated(watch, start, monkeypatch):
    calls, released = [], threading.Event()
    monkeypatch.setattr(ram, "PERIOD_S", 0)
    monkeypatch.setattr(ram, "share_of", lambda pid, **_: calls.append(pid) or (released.wait(30) and None))
    job, collector = start(), watch()
    seen(collector, job, lambda _: calls)
    began = time.monotonic()
    assert all(collector.sample().process(job.pid).host_memory is None for _ in range(5))
    assert (time.monotonic() - began < 2, calls) == (True, [job.pid])
    released.set()


@pytest.mark.parametrize(
    ("source", "words"), [("worker(start); hook()", "its 1 worker"), ("start(); hook()", "the job itself")]
)
def test_growth_towards_the_limit_is_a_finding_that_names_what_grows(watch, start, files, monkeypatch, source, words):
    for module, name, value in ((ram, "PERIOD_S", 0.1), (ram, "_REST_PER_CPU_S", 0), (ram, "_SHORTEST_S", 1)):
        monkeypatch.setattr(module, name, value)
    files.write("slurm/job/memory.max", 600 * MIB)
    files.write("slurm/job/memory.stat", {"active_file": 0})
    job, collector = start(GROWING % source), watch()

    def found():
        family = [job.pid, *procfs.children_by_parent(procfs.every_stat()).get(job.pid, ())]
        files.write("slurm/job/memory.current", sum(ram.share_of(pid).held_bytes for pid in family))
        return [each for each in findings(collector.sample()) if each.kind == "host-memory"]

    (finding,) = eventually(found)
    assert finding.message.startswith("RAM will reach its cgroup's 600 MiB in about ")
    assert f"mostly in {words}." in finding.message and ("unless an epoch ends" in finding.message) == (
        "worker" in words
    )


def test_what_a_job_loads_before_its_first_step_is_not_growth(watch, start, monkeypatch):
    judged = []
    monkeypatch.setattr(ram, "ram_growth", lambda *arguments: judged.append(arguments))
    seen(watch(), start("hook(step=None)\npause()"))
    assert not judged


def test_a_hooked_job_has_its_cpu_quota(watch, start, files):
    files.write("slurm/cpu.max", "150000 100000")
    job = start()
    assert seen(watch(), job).process(job.pid).cpu_limit == 1.5


@pytest.mark.parametrize(
    ("kills", "machine_kills", "verdict"),
    [(3, 8, (True, "cgroup")), (2, 7, (False, None)), (2, 8, (False, None)), (None, 8, (True, "machine"))],
    ids=["the OOM killer", "kill -9", "kill -9 as another cgroup runs out", "the cgroup is removed"],
)
def test_a_kill_is_the_oom_killers_only_if_its_count_rose(watch, start, files, kills, machine_kills, verdict):
    job, collector = start(), watch()
    seen(collector, job)
    files.write(COUNTER, {"oom_kill": kills} if kills else {})
    files.vmstat.write_text(f"oom_kill {machine_kills}\n")
    job.process.kill()
    seen(collector, job, lambda process: process.has_ended)
    ending = snapshot_document(collector.sample())["processes"][0]["torch"]["ending"]
    assert (ending["oom_killed"], ending["oom_evidence"]) == verdict


def test_one_oom_kill_explains_one_death(watch, start, files):
    small, large, collector = start(), start("data = b'x' * (50 * MIB)\nhook()\npause()"), watch()
    seen(collector, small)
    seen(collector, large)
    files.write(COUNTER, {"oom_kill": 3})
    for job in (large, small):
        job.process.kill()
        job.process.wait()
    frame = collector.until(lambda frame: all(each.has_ended for each in frame.processes))
    assert [frame.process(job.pid).job.ending.oom_killed for job in (large, small)] == [True, False]


@pytest.mark.parametrize(("death", "is_oom"), [(signal.SIGKILL, True), (signal.SIGTERM, False)])
def test_a_recorded_run_and_its_report_tell_of_the_oom_killer(node, files, tmp_path, death, is_oom):
    ours = f"""if True:
        import sys
        from tuiwatch.system import cgroups
        from tuiwatch.cli.main import main
        cgroups.MOUNTS, cgroups.membership = {str(tmp_path / "mountinfo")!r}, lambda _: "0::/slurm/job/step"
        sys.exit(main())"""
    (job := tmp_path / "job.py").write_text(f"""{HOOK}
hook()
time.sleep(1.5)
with open({str(files.root / COUNTER)!r}, "r+") as counter:
    counter.write("oom 4\\noom_kill 3")
os.kill(os.getpid(), {int(death)})
""")
    command = [sys.executable, "-c", ours, "run", "--record", tmp_path / "run", "--", sys.executable, job]
    result = subprocess.run(command, env=node.env(), capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == -death, result.stderr
    assert ("was probably killed for lack of RAM" in result.stderr) == is_oom
    assert ("lack of RAM" in tuiwatch("report", tmp_path / "run").stdout) == is_oom
    (rank,) = json.loads(tuiwatch("report", tmp_path / "run", "--json").stdout)["ranks"]
    assert (bool(rank["ending"]["oom_killed"]), rank["ending"]["signal"] == "SIGTERM") == (is_oom, not is_oom)


def test_a_death_that_nobody_watched_gets_only_a_hint(files, spawn):
    (gone := spawn(["true"])).wait()
    job = Job(gone.pid, time.time(), time.time(), host=os.uname().nodename, oom_counter=str(files.root / COUNTER))
    endings = [rank_on_disk(replace(job, oom_kills_at_start=count)).job.ending for count in (1, 2)]
    assert [(each.oom_killed, each.oom_evidence) for each in endings] == [(None, "since-start"), (None, None)]
