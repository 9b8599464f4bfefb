"""Recording real jobs, and the reports and comparisons of them."""

import csv
import json
import os
import resource
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import GIB, MIB, TUIWATCH, eventually, tuiwatch
from support.frames import NOW, frame, process
from support.recordings import record
from support.terminal import Terminal
from tuiwatch.commands.monitor.live import save_snapshot
from tuiwatch.commands.record.recorder import Recorder
from tuiwatch.model.job import Job, Pace
from tuiwatch.model.recording import Header
from tuiwatch.recording.writer import Writer, index_path

TORCHRUN = [Path(TUIWATCH).with_name("torchrun"), "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
RANKS = """
import os, sys, time, torch, tuiwatch
torch.distributed.init_process_group("gloo")
rank, gib, pause_s = torch.distributed.get_rank(), int(sys.argv[1]), float(sys.argv[2])
torch.cuda.set_device(rank)
model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(12):
    model(torch.ones(8, device="cuda")).sum().backward(), optimizer.step()
    time.sleep(pause_s if step else 0.7)
    tuiwatch.step(samples=10)
torch.empty((gib << 30) + (rank * 200 << 20), dtype=torch.uint8, device="cuda")
open(f"truth-{gib}-{rank}", "w").write(str(torch.cuda.max_memory_reserved() + (414 << 20)))
"""
# No PyTorch: it asks the CUDA runtime itself.
OTHER = """
import ctypes, sys, time
cuda = ctypes.CDLL("libcuda.so.1")
print("graph built in 22.23 s", file=sys.stderr)
assert cuda.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(3 << 30)) == 0
sys.stdout.buffer.write(b"\\xff 99.0 samples/s\\r\\x1b[1m1,132.6\\x1b[0m samples/s")
time.sleep(1.5)
"""


def report(directory):
    return json.loads(tuiwatch("report", directory, "--json").stdout)


def test_two_torchrun_jobs_and_one_other_give_the_table_with_true_figures(machine, tmp_path):
    node = machine()
    node.set("gpu 5", "processes", "4242 C 70000")
    here = {"env": node.env(cuda=True), "cwd": tmp_path}
    (tmp_path / "ranks.py").write_text(RANKS)
    for name, gib, pause_s in (("a", 4, 0.05), ("b", 5, 0.2)):
        result = tuiwatch("run", "--record", name, *TORCHRUN, "ranks.py", gib, pause_s, **here)
        assert result.returncode == 0, result.stderr
        found = report(tmp_path / name)
        truth = [int((tmp_path / f"truth-{gib}-{rank}").read_text()) for rank in range(2)]
        assert [(each["rank"], each["peak_used_bytes"], each["state"]) for each in found["ranks"]] == [
            (0, truth[0], "ended"),
            (1, truth[1], "ended"),
        ]
        assert found["peak_used_bytes"] == {"min": truth[0], "max": truth[1]} and found["skipped"] == []
        assert 0 < found["samples_per_s"] <= 20 / pause_s and found["energy_j"] > 0 and found["first_step_s"] > 0.7
    assert "rank 1" in tuiwatch("report", tmp_path / "b").stdout

    metrics = ["--metric", r"samples/s=([\d.,]+) samples/s", "--metric=graph_s=built in [0-9.]+"]
    other = subprocess.run(
        [TUIWATCH, "run", "--record=c", *metrics, sys.executable, "-c", OTHER], capture_output=True, **here
    )
    assert (other.stdout, other.stderr) == (
        b"\xff 99.0 samples/s\r\x1b[1m1,132.6\x1b[0m samples/s",
        b"graph built in 22.23 s\n",
    )
    found = report(tmp_path / "c")
    assert (found["peak_used_bytes"]["max"], found["metrics"]) == (
        3 * GIB + 414 * MIB,
        {"graph_s": 22.23, "samples/s": 1132.6},
    )
    assert "graph_s 22.23" in tuiwatch("report", tmp_path / "c").stdout

    table = tuiwatch("compare", "a", "b", "c", **here).stdout
    assert f"{truth[0] // MIB}–{truth[1] // MIB}" in table and "3486" in table and "1132.60" in table
    gate = tuiwatch("compare", "a", "b", "--fail-over", "5%", **here)
    assert gate.returncode == 1 and "Most GPU mem, MiB rose" in gate.stderr
    assert tuiwatch("compare", "a", "a", "--fail-over", "0", **here).returncode == 0


def test_a_recorded_job_keeps_its_signals_its_status_and_its_terminal(tmp_path, spawn):
    run = ["run", "--record", tmp_path / "r", "--metric", r"x=(\d+)"]
    assert tuiwatch(*run, "sh", "-c", "echo 1; exit 7").returncode == 7
    job = spawn([TUIWATCH, *run, "sh", "-c", "echo 1; exec sleep 60"], stdout=subprocess.PIPE)
    job.stdout.readline()
    job.terminate()
    assert job.wait(30) == -signal.SIGTERM
    with Terminal(*run, "sh", "-c", "test -t 1 && stty size <&1", size=(91, 17)) as terminal:
        terminal.wait_for("17 91")
        assert terminal.wait_for_exit() == 0


def test_a_disk_that_refuses_stops_the_recording_and_not_the_job(machine, tmp_path):
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))

    # Python would leave its bytecode cut short, and fail every later test.
    env = machine("busy").env() | {"PYTHONDONTWRITEBYTECODE": "1"}
    tuiwatch("snapshot", env=env)  # the simulator makes its own file once
    result = tuiwatch(
        "run", "--record", tmp_path / "r", "sh", "-c", "sleep 1; echo done", env=env, preexec_fn=small_disk
    )
    assert (result.returncode, result.stdout) == (0, "done\n") and "the recording has stopped" in result.stderr
    result = tuiwatch("record", tmp_path / "r", env=env, preexec_fn=small_disk)
    assert result.returncode == 1 and "File too large" in result.stderr
    assert not list((tmp_path / "r").iterdir())


def test_empty_files_of_earlier_starts_are_removed_and_a_starting_recorders_are_not(tmp_path):
    for name in ("node-a.1.1.jsonl.gz", "node-a.1.1.index", "mine.jsonl.gz"):
        (tmp_path / name).touch()
    starting = Writer(str(tmp_path), Header("node-a"))
    Recorder(str(tmp_path), Header("node-a")).close()
    assert set(map(str, tmp_path.iterdir())) == {f"{tmp_path}/mine.jsonl.gz", starting.path, index_path(starting.path)}
    starting.close()


def test_reports_say_nothing_of_a_running_recorders_file_until_it_is_killed(machine, tmp_path, spawn):
    directory = tmp_path / "r"
    recorder = spawn([TUIWATCH, "record", directory, "--interval=0.1"], env=machine("titanx4").env())
    eventually(lambda: any(path.stat().st_size > 900 for path in directory.glob("*.gz")))
    starting = Writer(str(directory), Header("node-b"))
    commands = ["report"], ["report", "--by=user"], ["replay"]
    results = [tuiwatch(*command, directory) for command in commands]
    assert [(each.returncode, each.stderr) for each in results] == [(0, "")] * 3
    starting.close(), recorder.kill(), recorder.wait(30)
    assert "it is cut short;" in tuiwatch("report", directory, "--by=user").stderr


def modes(*paths):
    return {stat.S_IMODE(path.stat().st_mode) for path in paths}


@pytest.mark.parametrize("command", ["record DIR --duration=0.1", "run --record DIR true"])
def test_recordings_are_the_owners_alone_whatever_the_umask(machine, tmp_path, command):
    directory = tmp_path / "runs" / "a"
    assert (
        tuiwatch(*command.replace("DIR", "runs/a/").split(), env=machine().env(), cwd=tmp_path, umask=0).returncode == 0
    )
    assert (modes(directory, directory.parent), modes(*directory.iterdir())) == ({0o700}, {0o600})


@pytest.mark.parametrize(("mode", "expected"), [(0o2750, 0o640), (0o2777, 0o640), (0o777, 0o600), (0o2700, 0o600)])
def test_only_a_setgid_directory_shares_recordings_with_its_group(tmp_path, mode, expected):
    tmp_path.chmod(mode)
    record(tmp_path, [frame()])
    assert modes(*tmp_path.iterdir()) == {expected}
    record(tmp_path / "new", [frame()])
    assert modes(*(tmp_path / "new").iterdir()) == {0o600}


def test_a_running_recorder_shares_its_file_once_the_directory_is_shared(tmp_path):
    writer = Writer(str(tmp_path), Header("node-a"))
    writer.add(frame(time=NOW))
    tmp_path.chmod(0o2750)
    writer.add(frame(time=NOW + 60))
    assert modes(*tmp_path.iterdir()) == {0o640}
    writer.close()


def test_a_snapshot_saved_by_a_key_is_the_owners_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert modes(Path(save_snapshot("python train.py"))) == {0o600}


def test_nodes_share_a_directory_and_a_killed_recorder_leaves_a_readable_file(machine, tmp_path, spawn):
    command, directory = [TUIWATCH, "record", tmp_path / "r", "--interval=0.1"], tmp_path / "r"
    killed, stopped = (spawn(command, env=machine(name).env()) for name in ("titanx4", "unified"))
    eventually(lambda: sum(path.stat().st_size > 900 for path in directory.glob("*.gz")) == 2)
    killed.kill(), stopped.terminate()
    assert (killed.wait(30), stopped.wait(30)) == (-9, 0)
    found = report(directory)
    assert {each["pid"]: each["peak_used_bytes"] // MIB for each in found["ranks"]} == {19691: 7837, 5120: 41200}
    # The simulated PIDs belong to no process, so after ten seconds on a slow machine their memory counts as orphaned.
    kinds = [each["kind"] for each in found["findings"] if each["kind"] != "orphaned-memory"]
    assert kinds == ["stray-context"] and len(found["skipped"]) == 1


def test_names_stay_text_in_markdown_and_in_a_spreadsheet(tmp_path):
    names = ["=SUM(A1)", "a|b*<i>", "1e-4"]
    for name in names:
        record(tmp_path / name, [frame(processes=[process()], time=NOW, metrics={"@x": -2.5})])
    rows = list(csv.reader(tuiwatch("compare", "--csv", *names, cwd=tmp_path).stdout.splitlines()))
    assert rows[0][:4] == ["Figure", "'=SUM(A1)", "a|b*<i>", "'1e-4"] and ["'@x", "-2.5"] in [row[:2] for row in rows]
    assert "| \\=SUM(A1) | a\\|b\\*\\<i\\> |" in tuiwatch("compare", "--markdown", *names, cwd=tmp_path).stdout
    assert [
        run["name"] for run in json.loads(tuiwatch("compare", "--json", *names, cwd=tmp_path).stdout)["runs"]
    ] == names


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("report missing", "cannot read missing"),
        ("report .", "holds no recording"),
        ("report /etc/passwd", "no row of an nccl-tests table"),
        ("record /dev/null/x", "cannot record into"),
        ("run --metric x=y true", "needs --record"),
        ("run --record r --metric x=( true", "not a regular expression"),
    ],
)
def test_bad_input_is_named(tmp_path, arguments, said):
    result = tuiwatch(*arguments.split(), cwd=tmp_path)
    assert result.returncode == 2 and said in result.stderr


def test_a_signal_to_the_group_comes_once_and_a_child_outlives_the_job(tmp_path, spawn):
    source = """
import signal, subprocess, time
caught = []
signal.signal(signal.SIGTERM, lambda *_: caught.append(1))
print("x 1.2k", flush=True)
while not caught:
    time.sleep(0.01)
time.sleep(0.5)
subprocess.Popen("sleep 2; echo late", shell=True)
print(len(caught))
"""
    command = [TUIWATCH, "run", "--record", tmp_path, "--metric", r"x=x (\S+)", sys.executable, "-c", source]
    job = spawn(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)
    job.stdout.readline()
    os.killpg(job.pid, signal.SIGTERM)
    assert job.stdout.read() == "1\nlate\n" and "'1.2k', which is not a plain number" in job.stderr.read()


def test_reruns_and_double_recordings_do_not_add_up_and_a_failed_run_fails_the_gate(tmp_path):
    def run(name, start, **last):
        state = Job(1, start, start + 9, step=9, pace=Pace(start, 0.1, 50.0))
        record(
            tmp_path / name, [frame(processes=[process(job=state)], time=start + 9, **last)], Header("a", ("train",))
        )

    run("once", NOW), run("twice", NOW), run("twice", NOW), run("twice", NOW + 99), run("failed", NOW, exit_status=1)
    assert (report(tmp_path / "twice")["samples_per_s"], len(report(tmp_path / "twice")["ranks"])) == (50, 2)
    gate = tuiwatch("compare", "once", "twice", "failed", "--fail-over=5%", cwd=tmp_path)
    warning, failure = gate.stderr.splitlines()
    assert "twice holds several runs" in warning
    assert (gate.returncode, failure) == (1, "tuiwatch: failed: Failed is 1, and was 0 in once.")
