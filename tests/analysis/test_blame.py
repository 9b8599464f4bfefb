"""The alert, the report and the monitor name the same rank when one brings the others down."""

import json
import os
import shlex
import socket
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from support.cgroups import Cgroups
from support.commands import GIB, tuiwatch
from support.frames import NOW, allocator, frame, job, oom, process
from support.recordings import record
from tuiwatch.alerts.delivery import AlertSettings, Delivery, Receiver
from tuiwatch.alerts.events import HostAlerts, JobAlerts
from tuiwatch.analysis.jobs import alone
from tuiwatch.cli.alerts import EVENTS
from tuiwatch.model.ending import Ending
from tuiwatch.model.job import Group
from tuiwatch.recording.reader import open_recordings
from tuiwatch.render.documents import snapshot_document
from tuiwatch.render.snapshot import snapshot_text
from tuiwatch.wire.jobs import message

CLOSED = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.1]:4"
PIPE = "RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:400] writev [10.0.0.1]:4: Broken pipe"
RESET = "ConnectionResetError: [Errno 104] Connection reset by peer"
NCCL = "DistBackendError: NCCL error in: NCCLUtils.cpp:77, remote process exited or there was a network error"
# The victims are dated first and peak highest, so that neither time nor size gives the answer.
LOST_PEER, KILLED = Ending(NOW + 1, CLOSED), Ending(NOW + 1, killed=True)
OOM_KILLED = Ending(NOW + 2, killed=True, oom_killed=True, oom_evidence="cgroup")
OUT_OF_MEMORY = {"ending": Ending(NOW + 2, "OutOfMemoryError: CUDA out of memory."), "events": (oom(time=NOW + 1),)}
CASES = {
    "no RAM": ({"ending": OOM_KILLED}, LOST_PEER, "Rank 1 was probably killed for lack of RAM"),
    "no RAM, and a launcher": ({"ending": OOM_KILLED}, KILLED, "Rank 1 was probably killed for lack of RAM"),
    "a GPU's OOM": (OUT_OF_MEMORY, Ending(NOW + 1, "RuntimeError: Timed out"), "Out of memory on cuda:0"),
    "a GPU's OOM, and a launcher": (OUT_OF_MEMORY, KILLED, "Out of memory on cuda:0"),
    "an OOM that is logged": (OUT_OF_MEMORY | {"ending": Ending(NOW + 2)}, LOST_PEER, "just before the job ended"),
    "an error": ({"ending": Ending(NOW + 2, "KeyError: 3")}, LOST_PEER, "No other findings"),
    "an error, and a launcher": ({"ending": Ending(NOW + 2, "KeyError: 3")}, KILLED, "failed: KeyError"),
    "its own connection": ({"ending": Ending(NOW + 2, RESET)}, KILLED, "failed: ConnectionResetError"),
    "a crash, and a broken pipe": ({"ending": Ending(NOW + 2, killed=True)}, Ending(NOW + 1, PIPE), "ended abruptly"),
    "a crash": ({"ending": Ending(NOW + 2, killed=True)}, Ending(NOW + 1, NCCL), "ended abruptly"),
}


def ranks(culprit=None, victim=None):
    """Return a frame of three ranks, of which rank 1 has the `culprit`'s fields."""

    def rank(number, **fields):
        devices = (allocator(peak_allocated_bytes=(3 if number == 1 else 4) * GIB),)
        own = job(pid=100 + number, rank=number, group=Group("g", 3), launch="a", devices=devices, **fields)
        return process(own.pid, rank=number, group=own.group, job=own, **({"gpus": ()} if own.ending else {}))

    processes = rank(0, ending=victim), rank(1, **culprit or {}), rank(2, ending=victim)
    return frame(processes=processes, time=NOW + 3 * bool(culprit))


def delivery(sent):
    return Delivery(AlertSettings((Receiver("list", sent.append),), frozenset(EVENTS)), pytest.fail)


def report(*arguments):
    text, document = tuiwatch("report", *arguments).stdout, json.loads(tuiwatch("report", "--json", *arguments).stdout)
    return " ".join(text.split()), document


def save_last_states(tmp_path, jobs):
    (directory := tmp_path / "state" / "tuiwatch").mkdir(parents=True)
    for each in jobs:
        (directory / f"a.{each.pid}.job.json").write_bytes(message(each))


@pytest.mark.parametrize(("culprit", "victim", "words"), CASES.values(), ids=CASES)
def test_every_view_blames_the_rank_that_brought_the_others_down(tmp_path, culprit, victim, words):
    frames, sent = [ranks(), ranks(culprit, victim)], []
    watching, running = HostAlerts(delivery(sent)), JobAlerts(delivery(sent), ("torchrun",))
    for each in frames:
        watching.pass_through(alone(each))
        running.add(each)
    watching.close()
    running.end(99, 1, oom_kill=False)
    assert [alert.details[0][:6] for alert in sent] == ["Rank 1", "Rank 1"]
    assert all(alert.events[0] in ("failed", "killed") for alert in sent)
    assert snapshot_document(frames[1])["jobs"][0]["worst_rank"] == 1 and "rank 1" in snapshot_text(frames[1])
    record(tmp_path / "run", frames)
    save_last_states(tmp_path, (each.job for each in frames[1].processes))
    assert words in report("--full", tmp_path / "run")[0] and words in report("--full")[0]
    for text, document in (report(tmp_path / "run"), report()):
        assert "Rank 1, PID 101" in text and "likeliest cause" in text and "No findings" not in text
        assert ("Out of memory, cuda:0" if "events" in culprit else words) in text
        assert document["worst_rank"] == document["jobs"][0]["worst_rank"] == 1
        assert document["jobs"][0]["state"] in ("failed", "killed")


@pytest.mark.parametrize(
    ("ending", "words"), [(KILLED, "3 ranks ended abruptly, and which went first"), (LOST_PEER, "lost another rank")]
)
def test_a_report_says_so_if_nothing_points_to_one_rank(tmp_path, ending, words):
    save_last_states(tmp_path, (each.job for each in ranks({"ending": ending}, ending).processes))
    text, _ = report()
    assert words in text and "likeliest cause" not in text


@pytest.mark.parametrize(("error", "worst", "kinds"), [(CLOSED, 1, ["oom-killed"]), ("KeyError: 3", 0, [])])
def test_an_oom_kill_that_nobody_watched_is_laid_only_on_the_rank_to_blame(tmp_path, spawn, error, worst, kinds):
    (gone := spawn(["true"])).wait()
    (counter := tmp_path / "memory.events").write_text("oom_kill 1\n")
    now = time.time()
    failed = job(rank=0, launch="a", host=socket.gethostname(), started=now, time=now, ending=Ending(now, error))
    silent = replace(failed, pid=gone.pid, rank=1, ending=None, oom_counter=str(counter), oom_kills_at_start=0)
    save_last_states(tmp_path, [failed, silent])
    text, document = report()
    assert (document["worst_rank"], [each["kind"] for each in document["findings"]]) == (worst, kinds)
    assert ("Rank 1 may have been killed for lack of RAM" in text) == bool(kinds)


def test_an_oom_kill_among_several_silent_ranks_is_laid_on_none(tmp_path):
    silent = Ending(NOW, killed=True, oom_evidence="since-start")
    save_last_states(tmp_path, (each.job for each in ranks({"ending": silent}, silent).processes))
    assert [each["message"][:16] for each in report()[1]["findings"]] == ["One of the ranks"]


RANK = """
import os, signal, sys, time, torch
directory, counter = sys.argv[1:]
rank = int(os.environ["RANK"])
torch.distributed.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0)
while not (rank == 0 and os.path.exists(f"{directory}/seen")):
    model(torch.ones(2)).sum().backward(), optimizer.step(), time.sleep(0.05)
with open(counter, "r+") as file:
    file.write("oom_kill 1")
os.kill(os.getpid(), signal.SIGKILL)
"""
# The kernel's counter is a file of the test's, and rank 0 dies once both ranks have been seen to step.
TUIWATCH = """
import pathlib, sys
from tuiwatch.alerts.events import JobAlerts
from tuiwatch.cli.main import main
from tuiwatch.system import cgroups
directory, add = pathlib.Path(sys.argv.pop(1)), JobAlerts.add
cgroups.MOUNTS, cgroups.membership = str(directory / "mountinfo"), lambda _: "0::/slurm/job/step"
def watch(self, frame):
    add(self, frame)
    if sum(bool(each.job and each.job.step) for each in frame.processes) == 2:
        (directory / "seen").touch()
JobAlerts.add = watch
sys.exit(main())
"""


def test_a_real_rank_that_is_killed_for_lack_of_ram_is_blamed_for_its_peers_error(machine, tmp_path, monkeypatch):
    (files := Cgroups(tmp_path, monkeypatch)).write("slurm/job/step/memory.events", {"oom_kill": 0})
    (script := tmp_path / "train.py").write_text(RANK)
    rank = shlex.join(map(str, [sys.executable, script, tmp_path, files.root / "slurm/job/step/memory.events"]))
    options = ["--record", tmp_path / "run", "--notify", f"tee {tmp_path}/alert.json"]
    command = [sys.executable, "-c", TUIWATCH, tmp_path, "run", *options, "sh", "-c", f"RANK=0 {rank} & RANK=1 {rank}"]
    env = machine().env() | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 1 and "by peer" in result.stderr, result.stderr

    assert "Rank 0 was probably killed for lack of RAM" in json.loads((tmp_path / "alert.json").read_text())["text"]
    [recording], _ = open_recordings(os.fspath(tmp_path / "run"))
    assert snapshot_document(recording.frame_at(recording.end))["jobs"][0]["worst_rank"] == 0
    text, document = report(tmp_path / "run")
    assert "Rank 0, PID" in text and "Rank 0 was probably killed for lack of RAM" in text and "No findings" not in text
    assert (document["worst_rank"], document["findings"][0]["kind"]) == (0, "oom-killed")
    text, document = report()
    assert "Rank 0, PID" in text and "No findings" not in text and document["worst_rank"] == 0
