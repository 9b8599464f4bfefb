"""Asking does no harm, and says clearly when it cannot be done."""

import json
import os
import re
import signal
import socket
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress

import pytest

from support.commands import MIB, TUIWATCH, eventually, tuiwatch
from support.frames import job as made_up_job
from support.jobs import Script, hook_sockets
from support.sshd import Site
from support.terminal import Terminal
from tuiwatch.system import paths
from tuiwatch.wire.jobs import message, request_line

TRAINS = """
    import copy, gc, select, torch, tuiwatch, weakref
    model = torch.nn.Linear(1024, 1024).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    tuiwatch.watch(model, optimizer)
    def train():
        print("paused {}", flush=True)
        while not select.select([0], [], [], 0.02)[0]:
            model(torch.empty(4096, 1024, device="cuda")).sum().backward()
            optimizer.step()
        sys.stdin.readline()
"""


def why(pid, *options):
    result = tuiwatch("why", pid, "--json", *options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_a_look_runs_none_of_the_jobs_code_keeps_nothing_and_counts_shared_storage_once(gpu, script):
    source = """
    calls = []
    def noting(name):
        return lambda *_: calls.append(name) or 0
    class Meta(type):
        __eq__ = noting("metaclass")
        __hash__ = type.__hash__
    class Nosy(list, metaclass=Meta):
        __slots__ = ("slot", "__weakref__")
        __repr__, __len__, __iter__, __getattr__, __bool__, __eq__ = map(noting, "abcdef")
        __class__, __dict__ = property(noting("class")), property(noting("dict"))
    class Sub(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            calls.append("function")
    def take(mib):
        return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")
    nosy, data = Nosy([take(64)]), take(256)
    nosy.slot, views, state = take(32), [data[:9], data[9:]], {"small": take(1), "large": take(128)}
    odd = torch.Tensor._make_subclass(Sub, take(16))
    with torch.autograd.graph.saved_tensors_hooks(lambda each: [each], noting("unpack")):
        hooked = model(torch.empty(8, 1024, device="cuda"))
    halves = (whole := model(torch.empty(8, 1024, device="cuda")) * 2).chunk(2)
    whole.mul_(2)
    copies = [copy.deepcopy(model) for _ in range(2)]
    gc.disable()
    def run():
        settings = locals()
        local = take(512)
        alive = weakref.ref(local)
        train()
        del local
        records = torch._C._cuda_isHistoryEnabled()
        pause(calls=calls + list(settings), freed=alive() is None, records=records, interval=sys.getswitchinterval())
    run()
    """
    job = script(TRAINS + source, gpu.env(cuda=True))
    job.next()
    [device] = why(job.pid)["devices"]
    sizes = {each["name"]: each["bytes"] // MIB for each in device["holders"] if each["bytes"] >= MIB}
    assert sizes == {
        "run(): local": 512,
        "data": 256,
        "state['large']": 129,
        "nosy": 64,
        "nosy.slot": 32,
        "odd": 16,
        "copies": 8,
    }
    assert job.next() == {"calls": [], "freed": True, "records": False, "interval": 0.005}
    assert job.finish() == "" and job.stderr == ""


@pytest.mark.parametrize("begins", ["before", "during"])
def test_a_job_that_records_its_own_history_keeps_it(gpu, script, begins):
    source = """
    if sys.argv[1] == "during":
        print("paused {}", flush=True)
        while not torch._C._cuda_isHistoryEnabled():
            model(torch.empty(7, 1024, device="cuda"))
            time.sleep(0.01)
    torch.cuda.memory._record_memory_history()
    marker = torch.empty(12345, dtype=torch.uint8, device="cuda")
    train()
    sizes = [each["size"] for each in torch.cuda.memory._snapshot()["device_traces"][0] if each["action"] == "alloc"]
    pause(records=torch._C._cuda_isHistoryEnabled(), first=sizes[0])
    """
    job = script(TRAINS + source, gpu.env(cuda=True), arguments=[begins])
    job.next()
    answer = why(job.pid)
    assert "its own history" in answer["notes"][0]
    assert any("marker" in (line["code"] or "") for line in answer["devices"][0]["lines"])
    if begins == "during":
        assert job.process.stdout.readline().startswith(b"paused")
    assert job.next() == {"records": True, "first": 12345} and job.stderr == ""


def test_a_viewer_that_goes_away_ends_the_trace_and_nonsense_starts_none(gpu, script):
    source = """
    import tuiwatch
    with tuiwatch.stage("long"):
        while True:
            pause(records=torch._C._cuda_isHistoryEnabled())
    """
    job = script(TRAINS + source, gpu.env(cuda=True))
    job.next()
    [path] = hook_sockets()
    for nonsense in (b'{"version":1,"ask":"exec"}\n', b"\xff" * 5000, b'{"version":1,"ask":"why","stage":7}\n'):
        with paths.connect(path) as link:
            link.sendall(nonsense)
            job.job()
            assert job.next() == {"records": False}
    with paths.connect(path) as link:
        link.sendall(request_line("long"))
        eventually(lambda: job.next()["records"])
    eventually(lambda: not job.next()["records"], timeout=10)


def test_a_job_that_is_stopped_or_ends_gets_a_clear_message(gpu, script, spawn):
    job = script(TRAINS + "    train()", gpu.env(cuda=True))
    job.next()
    job.process.send_signal(signal.SIGSTOP)
    result = tuiwatch("why", job.pid)
    assert result.returncode == 1 and "does not answer" in result.stderr
    job.process.send_signal(signal.SIGCONT)
    waiting = spawn([TUIWATCH, "why", "--stage", "evl"], stderr=-1, text=True)
    assert "It has not run yet. The stages so far: " in waiting.stderr.readline()
    job.finish()
    assert "ended before it could answer" in waiting.stderr.read() and waiting.wait() == 1


SPIKES_EARLY = """
    import torch, tuiwatch
    tuiwatch.watch()
    for turn in range(3):
        with tuiwatch.stage("load"):
            torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
            kept = torch.empty(MIB, dtype=torch.uint8, device="cuda")
            if turn == {turn}:
                pause()
        del kept
        while turn == {turn} and not Path("go").exists():
            time.sleep(0.02)
    pause()
"""


@pytest.mark.parametrize("turn", [0, 1])
def test_the_end_of_a_stage_is_never_given_as_the_whole_of_it(gpu, script, spawn, turn):
    """A stage that recurs is traced again from its start. One that may not recur is named as a part."""
    job = script("    from pathlib import Path" + SPIKES_EARLY.format(turn=turn), gpu.env(cuda=True))
    job.next()
    asking = spawn([TUIWATCH, "why", str(job.pid), "--json", "--stage", "load"], stdout=-1, stderr=-1, text=True)
    assert "Tracing load" in asking.stderr.readline()
    job.process.stdin.write(b"\n")
    again = "Waiting for load" in asking.stderr.readline()
    (job.path.parent / "go").touch()
    answer = json.loads(asking.stdout.read())
    if again:
        assert (turn, answer["subject"], answer["devices"][0]["peak_bytes"]) == (1, "load", 256 * MIB)
    else:
        assert re.fullmatch(r"the last [\d.]+ s of load", answer["subject"])
        assert turn == 0 or float(answer["subject"].split()[2]) >= 3


@contextmanager
def hook_that_repeats(line):
    """Stand in for this process's hook, which writes `line` again and again whatever it is asked."""
    directory = paths.claim_socket_directory(paths.socket_home())
    with socket.socket(socket.AF_UNIX) as listener:
        paths.at_address(listener.bind, f"{directory}/{os.getpid()}-ab.sock")
        listener.listen()

        def serve():
            with suppress(OSError), listener.accept()[0] as link:
                while True:
                    link.sendall(line)
                    time.sleep(0.1)

        threading.Thread(target=serve, daemon=True).start()
        yield


@pytest.mark.parametrize(
    ("line", "told"),
    [(message(made_up_job()), "does not answer"), (b'{"version":2,"job":{}}\n', "format version 2")],
    ids=["never replies", "another format"],
)
def test_a_hook_that_cannot_be_asked_ends_in_a_clear_error(line, told):
    with hook_that_repeats(line):
        result = tuiwatch("why", os.getpid())
    assert result.returncode == 1 and told in result.stderr


@pytest.mark.parametrize(
    ("words", "told"),
    [
        ([], "No hooked job is running"),
        (["1"], "has no running hook"),
        (["4194303"], "there is no process"),
        (["0"], "expected the PID"),
        (["1", "--hosts", "a,b"], "on one host"),
        (["a.pickle", "--stage", "eval"], "needs a running job"),
    ],
)
def test_bad_input_is_explained(words, told):
    result = tuiwatch("why", *words)
    assert result.returncode == 2 and told in result.stderr


def test_an_allocator_with_no_history_still_gives_holders(gpu, script):
    env = gpu.env(cuda=True) | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    job = script(TRAINS + "    data = torch.empty(64 * MIB, device='cuda'); train()", env)
    job.next()
    answer = why(job.pid)
    assert "lines cannot be shown" in answer["notes"][0] and answer["devices"][0]["holders"][0]["name"] == "data"


def test_w_asks_in_the_monitor_unless_it_is_readonly(gpu, script):
    job = script(TRAINS + "    data = torch.empty(64 * MIB, device='cuda'); train()", gpu.env(cuda=True))
    job.next()
    for options, words in (([], "Variables holding memory on cuda:0"), (["--readonly"], "not traced under --readonly")):
        with Terminal("--pid", job.pid, *options, env=gpu.env(), size=(100, 40)) as terminal:
            terminal.wait_for("w why")
            terminal.press("w")
            terminal.wait_for(words)


def test_a_rank_on_another_host_answers_through_ssh(tmp_path, spawn):
    with closing(Site(tmp_path)) as site:
        site.servers[0].start()
        env = site.servers[0].job_env() | {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": "1"}
        source = TRAINS + "    data = torch.empty(64 * MIB, device='cuda'); train()"
        job = Script(source, env, tmp_path, spawn, launcher=(sys.executable,))
        job.next()
        answer = why(job.pid, "--hosts", "node1", "--stage", "backward", *site.options)
        assert (answer["subject"], answer["devices"][0]["holders"][0]["name"]) == ("backward", "data")
        assert "Connection refused" in tuiwatch("why", job.pid, "--hosts", "down", *site.options).stderr
        with Terminal("--hosts", "node1", *site.options, size=(100, 40)) as terminal:
            terminal.wait_for("1/2")
            terminal.press("tab", "enter", "enter", "w")
            assert re.search(r"256 MiB.* data", terminal.wait_for("Variables holding memory on cuda:0"))
