import os
import socket
import threading
import time
from contextlib import suppress
from dataclasses import replace

import pytest

from support.commands import MIB, eventually
from tuiwatch.collect.jobs import sockets
from tuiwatch.model.ending import Ending
from tuiwatch.model.job import Allocator, Job
from tuiwatch.model.layers import Layer, Model
from tuiwatch.system import paths, procfs
from tuiwatch.wire.jobs import message

ME = os.getpid()
JOB = Job(pid=7, started=1.0, time=2.0, step=1)
GPU_1 = "3c6ef362-51a7-4e00-8000-000000000000"

OTHER_JOB = """
    import os, socket
    from tuiwatch.system import paths
    listener = socket.socket(socket.AF_UNIX)
    directory = paths.claim_socket_directory(paths.socket_home())
    paths.at_address(listener.bind, os.path.join(directory, f"{os.getpid()}-c.sock"))
    listener.listen()
    pause()
    viewer = listener.accept()[0]
    viewer.sendall(%r)
    sys.stdin.readline()
"""


class Server:
    """A socket where a hook's would be. `greet` gets each viewer's connection."""

    def __init__(self, greet, name):
        self.path = os.path.join(paths.claim_socket_directory(paths.socket_home()), name)
        self.viewers = []
        self.greet = greet
        self._listener = socket.socket(socket.AF_UNIX)
        paths.at_address(self._listener.bind, self.path)
        self._listener.listen()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def _serve(self):
        with suppress(OSError):
            while True:
                self.viewers.append(self._listener.accept()[0])
                with suppress(OSError):
                    self.greet(self.viewers[-1])

    def close(self):
        for each in (self._listener, *self.viewers):
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self._thread.join(30)
        for each in (self._listener, *self.viewers):
            each.close()


@pytest.fixture
def serve():
    servers = []

    def start(greet, name="1-a.sock"):
        servers.append(Server(greet if callable(greet) else sending(greet), name))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def other_job(script):
    """A process of its own that serves `job` to one viewer."""

    def start(job, env=None):
        started = script(OTHER_JOB % message(job), env)
        started.next()
        started.process.stdin.write(b"\n")
        return started

    return start


def sending(data):
    return lambda viewer: viewer.sendall(data)


def closing_midway(viewer):
    viewer.sendall(message(JOB) + message(JOB)[:10])
    viewer.close()


def flooding(data):
    def greet(viewer):
        while True:
            viewer.sendall(data)

    return greet


def with_devices(*devices):
    return replace(JOB, devices=devices)


def test_the_first_sample_waits_for_a_job_on_no_gpu(serve, watch):
    serve(lambda viewer: (time.sleep(0.3), viewer.sendall(message(JOB))))
    (row,) = watch().sample().processes
    assert (row.pid, row.job, row.hook_error, row.gpus) == (ME, JOB, None, ())
    assert row.rss_bytes and row.command


def test_a_job_shows_without_a_driver(node, serve, watch):
    node.set("driver", "fail.nvmlInit", "DRIVER_NOT_LOADED")
    job = with_devices(Allocator("cuda:0", GPU_1))
    serve(message(job))
    assert watch().sample().process(ME).job == job


def test_updates_arrive_on_one_connection_and_nothing_is_sent_back(serve, watch):
    server, collector = serve(message(JOB)), watch()
    collector.sample()
    server.viewers[0].sendall(message(replace(JOB, step=2), JOB))
    assert collector.sample().process(ME).job.step == 2
    collector.close()
    assert [viewer.recv(1) for viewer in server.viewers] == [b""]


@pytest.mark.parametrize("late", [False, True])
def test_a_message_larger_than_the_sockets_buffer_arrives(serve, watch, late):
    job = replace(JOB, models=(Model("big", tuple(Layer(f"{n:0300}") for n in range(16_000))),))
    collector = watch()
    if late:
        collector.sample()
    serve(message(job))
    frame = collector.until(lambda frame: frame.processes and frame.processes[0].job) if late else collector.sample()
    assert frame.process(ME).job == job


def test_a_hook_that_turns_itself_off_is_told_for_a_while_and_its_socket_cleared(serve, watch, monkeypatch):
    server, collector = serve(message(JOB)), watch()
    assert collector.sample().processes
    server.close()
    (row,) = collector.sample().processes
    assert row.job == JOB and row.rss_bytes and "turned itself off" in row.hook_error
    monkeypatch.setattr(sockets, "KEEP_S", 0)
    assert collector.sample().processes == ()
    collector.until(lambda frame: not os.path.exists(server.path))


@pytest.mark.parametrize("uuid", [GPU_1, None])
@pytest.mark.parametrize("reaped", [False, True])
def test_a_killed_job_stays_for_a_while_with_its_last_state(node, watch, other_job, monkeypatch, uuid, reaped):
    job, collector = other_job(with_devices(Allocator("cuda:0", uuid, 5))), watch()
    node.set("gpu 1", "processes", f"{job.pid} C 100")
    alive = collector.sample().process(job.pid)
    job.process.kill()
    os.waitid(os.P_PID, job.pid, os.WEXITED | (0 if reaped else os.WNOWAIT))
    row = collector.sample().process(job.pid)
    assert row.job.ending.killed and row.job.devices[0].allocated_bytes == 5
    assert (row.user, row.command, placed(row)) == (alive.user, alive.command, [(1, None)])
    assert (row.gpus, row.cpu_percent, row.rss_bytes, row.hook_error) == ((), None, None, None)
    node.set("gpu 1", "processes", "")
    assert collector.sample().processes == (row,)
    monkeypatch.setattr(sockets, "KEEP_S", 0)
    assert collector.sample().processes == ()


def test_a_job_that_ends_keeps_its_own_ending_until_its_pid_is_reused(watch, other_job, monkeypatch):
    last = replace(JOB, ending=Ending(3.0, "ValueError"))
    job, collector = other_job(last), watch()
    collector.sample()
    job.finish()
    (row,) = collector.sample().processes
    assert (row.job, row.hook_error, row.rss_bytes) == (last, None, None)
    newcomer = procfs.stat(ME)._replace(start_ticks=1 << 60)
    monkeypatch.setattr(procfs, "stat", lambda pid: newcomer)
    assert collector.sample().processes == ()


def test_only_the_latest_ended_jobs_are_kept(watch, other_job, monkeypatch):
    monkeypatch.setattr(sockets, "MOST_KEPT", 1)
    collector = watch()
    for _ in range(2):
        job = other_job(JOB)
        collector.until(lambda frame, pid=job.pid: frame.process(pid))
        job.finish()
        assert [row.pid for row in collector.sample().processes] == [job.pid]


@pytest.mark.parametrize("name", ["1-a.sock", "2-b.sock"])
@pytest.mark.parametrize("hangs_up", [False, True])
def test_a_socket_that_is_bound_again_is_still_one_row(serve, watch, name, hangs_up):
    first, collector = serve(message(JOB)), watch()
    collector.sample()
    os.unlink(first.path)
    assert collector.sample().process(ME).job == JOB
    second = serve(b"", name)
    if hangs_up:
        first.close()
    assert [(row.job, row.hook_error) for row in collector.sample().processes] == [(JOB, None)]
    eventually(lambda: second.viewers)[0].sendall(message(replace(JOB, step=2)))
    assert [row.job.step for row in collector.sample().processes] == [2]


@pytest.mark.parametrize(
    ("greet", "words", "job"),
    [
        (b"", "does not answer", None),
        (b"GET / HTTP/1.1\n", "not JSON", None),
        (message(JOB) + b"\xff\x00\n", "not JSON", JOB),
        (b'{"version": 1, "job": {"pid": "x"}}\n', "pid", None),
        (b'{"version": 2, "job": {}}\n', "upgrade", None),
        (closing_midway, "middle", JOB),
        (flooding(message(JOB) * 100), "too much data", JOB),
        (flooding(b"x" * MIB), "over 64 MiB", None),
    ],
    ids=["silent", "nonsense", "later nonsense", "wrong type", "newer", "closes midway", "flood", "endless line"],
)
def test_a_bad_socket_costs_only_its_own_row(serve, watch, other_job, greet, words, job):
    healthy = other_job(JOB)
    serve(greet)
    frame = watch().until(lambda frame: words in (frame.process(ME).hook_error or ""))
    assert frame.process(ME).job == job
    assert (frame.process(healthy.pid).job, frame.process(healthy.pid).hook_error) == (JOB, None)
    assert len(frame.gpus) == 8


def test_later_samples_do_not_wait_for_a_silent_socket(serve, watch, monkeypatch):
    collector = watch()
    collector.sample()
    monkeypatch.setattr(sockets, "FIRST_MESSAGE_S", 600)
    serve(b"")
    began = time.monotonic()
    assert not any(collector.sample(600).processes for _ in range(30))
    assert time.monotonic() - began < 20
    monkeypatch.setattr(sockets, "FIRST_MESSAGE_S", 0)
    assert "does not answer" in collector.sample().process(ME).hook_error


def test_a_hook_that_falls_silent_keeps_its_last_job(serve, watch, monkeypatch):
    monkeypatch.setattr(sockets, "SILENCE_S", 0.5)
    server, collector = serve(message(JOB)), watch()
    row = collector.until(lambda frame: frame.process(ME).hook_error).process(ME)
    assert row.job == JOB and "silent" in row.hook_error
    server.viewers[0].sendall(message(JOB, JOB))
    assert collector.sample().process(ME).hook_error is None


def test_a_broken_hook_is_tried_again(serve, watch, impatient):
    server, collector = serve(b"nonsense\n"), watch()
    assert collector.sample().process(ME).hook_error
    server.greet = sending(message(JOB))
    assert collector.until(lambda frame: frame.process(ME).job).process(ME).hook_error is None


def test_a_job_from_another_namespace_is_not_taken_for_a_local_process(serve, watch, monkeypatch):
    monkeypatch.setattr(paths, "peer", lambda link: (0, os.geteuid()))
    serve(message(replace(JOB, pid=1, command=("python", "train.py"))))
    (row,) = watch().sample().processes
    assert (row.pid, row.command, row.user) == (1, ("python", "train.py"), None)


def placed(row):
    return [(device.gpu_index, device.driver_bytes and device.driver_bytes // MIB) for device in row.job.devices]


def test_devices_are_joined_by_uuid_whatever_their_order(node, serve, watch):
    node.set("gpu 5", "uuid", "GPU-ABCDEF")
    node.set("gpu 5", "processes", f"{ME} C 500")
    node.set("gpu 1", "processes", f"{ME} C 100")
    serve(message(with_devices(Allocator("cuda:0", "abcdef"), Allocator("cuda:1", GPU_1), Allocator("cuda:2", "0"))))
    (row,) = watch().sample().processes
    assert placed(row) == [(5, 500), (1, 100), (None, None)]


def test_a_mig_instance_is_joined_to_its_parent(machine, serve, watch):
    mig = machine("mig")
    mig.set("gpu 0 mig 1", "processes", f"{ME} C 300")
    serve(message(with_devices(Allocator("cuda:0", "9e3779b1-51a7-4e00-8000-000000000002"))))
    assert placed(watch(mig).sample().process(ME)) == [(0, 300)]


@pytest.mark.parametrize(
    ("listed_on", "visible", "expected"),
    [
        ([6], None, [(6, 106)]),
        ([0, 1], None, [(0, 100), (1, 101)]),
        ([1, 3], "3,1", [(3, 103), (1, 101)]),
        ([1, 3], "GPU-3c6e,3", [(1, 101), (3, 103)]),
        ([1, 3], "3,2", [(3, 103), (None, None)]),
        ([], None, [(None, None)]),
    ],
)
def test_without_uuids_only_a_gpu_that_lists_the_process_is_joined(
    node, watch, other_job, listed_on, visible, expected
):
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": visible} if visible else None
    job = other_job(with_devices(*(Allocator(f"cuda:{n}") for n in range(len(expected)))), env)
    for index in listed_on:
        node.set(f"gpu {index}", "processes", f"{job.pid} C {100 + index}")
    assert placed(watch().sample().process(job.pid)) == expected
