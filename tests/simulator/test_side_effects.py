"""A simulated trial changes no file and publishes nothing, though its script believes that it has."""

import ctypes
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from support.commands import TUIWATCH, eventually, snapshot, tuiwatch
from tuiwatch.wire import last_moments

HAS_LANDLOCK = ctypes.CDLL(None).syscall(444, None, ctypes.c_size_t(0), 1) >= 2
WITHOUT_LANDLOCK = """
import runpy, sys, tuiwatch.simulator.files
tuiwatch.simulator.files._landlock = lambda *_: None
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
FIT = ["fit", "--simulate", "--json", "--whole", "--cards", "24GiB"]
USERS_FILES = ["last.pt", "out/a.pt", "out/deep/b.pt", "old/c.pt", "data/d.txt", "train.log", "model.safetensors"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in USERS_FILES:
        (path := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"real {name}\n")
    monkeypatch.chdir(tmp_path / "project")
    Path("latest").symlink_to("last.pt")
    Path("linked").symlink_to(Path("data").absolute())
    for name in ("HF_HOME", "TORCH_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    return Path.cwd()


@pytest.fixture
def server(monkeypatch):
    """This server has one small file at every path, and lists the requests that would change something."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            for name, value in {"Content-Length": "2", "ETag": '"abc"', "X-Repo-Commit": "a" * 40}.items():
                self.send_header(name, value)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD(), self.wfile.write(b"[]")

        def do_POST(self):
            running.changes.append(self.path), self.do_GET()

        do_PUT = do_DELETE = do_POST

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.changes = []
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{running.server_port}")
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield running
        running.shutdown()


def tree(folder):
    def state(path):
        found = path.lstat()
        return found.st_mode, found.st_mtime_ns, found.st_ctime_ns, found.st_size

    return {path: state(path) for path in (folder, *folder.rglob("*"))}


def trials(script, *options, launcher=()):
    Path("../script.py").write_text(script)
    command = [*launcher, TUIWATCH, *FIT, "--logs", "../logs", *options, "--", sys.executable, "../script.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.stdout, result.stderr
    found = json.loads(result.stdout)["trials"]
    logs = "".join(Path(each["log"]).read_text() for each in found)
    assert logs.count("went on") == len(found), logs
    return found


FILES = r"""
import ctypes, os, shutil, sqlite3, subprocess, sys
from pathlib import Path
def text(name): return Path(name).read_text()
def shell(line, **options): subprocess.run(line, shell=True, check=True, **options)

assert text("last.pt") == "real last.pt\n" and not os.path.exists("new"), "an earlier trial shows"
Path("latest").write_text("made up")
assert text("last.pt") == "made up" and os.path.islink("latest")
shutil.rmtree("out")
assert not os.path.exists("out/a.pt") and "out" not in os.listdir()
os.makedirs("out/deep")
assert os.listdir("out") == ["deep"] and os.listdir("out/deep") == []
os.rename("old", "older")
os.chdir("older")
assert os.getcwd().endswith("project/older") and os.listdir() == ["c.pt"] and text("c.pt") == "real old/c.pt\n"
os.link("c.pt", "hard"), Path("hard").write_text("x"), os.truncate("../linked/d.txt", 4)
os.chdir("..")
folder = os.open("data", os.O_RDONLY)
os.close(os.open("e.txt", os.O_CREAT | os.O_WRONLY, dir_fd=folder))
os.chmod(folder, 0o700), os.utime(folder, (0, 0)), os.chmod("model.safetensors", 0o600), os.utime("data", (0, 0))
assert sorted(os.listdir("linked")) == ["d.txt", "e.txt"] and text("data/d.txt") == "real"
shell("echo more >> train.log && sed -i s/more/most/ train.log && mkdir -p new/a && cp -a data new/a && mv new/a new/b")
assert text("train.log") == "real train.log\nmost\n" and text("new/b/data/d.txt") == "real"
shell("rm -r data && echo 'touch new/ran' > new/s.sh && chmod +x new/s.sh && new/s.sh", env={"PATH": os.defpath})
shell("echo >> /dev/stdout")
assert not os.path.exists("linked/d.txt") and os.path.exists("new/ran")
with sqlite3.connect("new/runs.db") as database:
    database.execute("create table runs (loss)")
ctypes.CDLL(shutil.copy(sys.modules["_sqlite3"].__file__, "new/built.so"))
with open("huge.bin", "a+b") as file:
    file.write(b"end" + bytes(1 << 20)), file.write(bytes(1 << 20))
assert os.path.getsize("huge.bin") == (1 << 34) + 3 + (2 << 20) and os.stat("huge.bin").st_blocks < 1 << 19
print("went on")
"""


@pytest.mark.parametrize("launcher", [(), (sys.executable, "-c", WITHOUT_LANDLOCK)], ids=["as it is", "no Landlock"])
def test_each_trial_sees_its_own_changes_and_the_user_sees_none(project, launcher):
    with open("huge.bin", "wb") as file:
        file.truncate(1 << 34)
    before = tree(project)
    first, second = trials(FILES, "--set", "seed=1,2", "--env", "SEED={seed}", launcher=launcher)
    assert tree(project) == before
    assert first["held_back"] == second["held_back"] and "a file of over 128 MiB" in json.dumps(first)
    assert first["held_back"] == [
        "deleting data/",
        "deleting old/",
        *(f"overwriting {name}" for name in ("huge.bin", "last.pt", "model.safetensors", "out/", "train.log")),
        "writing new/",
        "writing older/",
    ]


@pytest.mark.skipif(not HAS_LANDLOCK, reason="this kernel has no Landlock")
def test_the_kernel_stops_a_write_that_goes_around_the_view(project):
    trials("import ctypes; assert ctypes.CDLL('libc.so.6').unlink(b'last.pt') == -1; print('went on')")
    assert Path("last.pt").exists()


TRAINING = r"""
import os, urllib.request, huggingface_hub, requests, safetensors.torch, torch, transformers
server = os.environ["HF_ENDPOINT"]
downloaded = huggingface_hub.hf_hub_download("org/base", "config.json")
assert open(downloaded).read() == "[]" == requests.get(server).text
open(downloaded, "w").write("made up")
config = transformers.LlamaConfig(vocab_size=40000, hidden_size=256, num_hidden_layers=1, intermediate_size=64)
model = transformers.LlamaForCausalLM(config)
rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 4
options = transformers.TrainingArguments("out", max_steps=1, save_steps=1, push_to_hub=True, dataloader_num_workers=1)
trainer = transformers.Trainer(model, options, train_dataset=rows)
trainer.train(), trainer.push_to_hub(), model.push_to_hub("org/tuned")
torch.save(model.state_dict(), "last.pt"), safetensors.torch.save_file(model.state_dict(), "model.safetensors")
assert torch.load("last.pt").keys() == safetensors.torch.load_file("model.safetensors").keys()
for name in ("last.pt", "model.safetensors"):
    assert os.stat(name).st_blocks * 512 < os.path.getsize(name) / 4, name
requests.post(f"{server}/webhook", json={"loss": 0}).raise_for_status()
urllib.request.urlopen(urllib.request.Request(f"{server}/bucket", bytes(1 << 22), method="PUT"))
huggingface_hub.get_session().delete(f"{server}/runs").raise_for_status()
print("went on")
"""


def test_checkpoints_and_pushes_are_held_back_and_downloads_are_kept(project, server, tmp_path):
    before = tree(project)
    (trial,) = trials(TRAINING)
    assert trial["status"] == "ok" and tree(project) == before and server.changes == []
    assert {"overwriting last.pt", "overwriting model.safetensors"} < set(trial["held_back"])
    assert trial["held_back"][-2:] == ["pushing to the Hugging Face Hub", "sending to 127.0.0.1 over HTTP"]
    assert len(trial["held_back"]) == 5
    (kept,) = tmp_path.glob("HF_HOME/hub/models--org--base/snapshots/*/config.json")
    assert kept.read_text() == "[]" and not (tmp_path / "TORCH_HOME").exists()


def test_side_effects_can_be_allowed(project, server):
    script = "import os, urllib.request as u; os.remove('last.pt'); u.urlopen(os.environ['HF_ENDPOINT'] + '/x', b'1')"
    (trial,) = trials(f"{script}; print('went on')", "--side-effects")
    assert trial["held_back"] == [] and not Path("last.pt").exists() and server.changes == ["/x"]


def test_a_trial_leaves_the_last_moments_of_a_dead_job_alone(project):
    page = bytearray(last_moments.PAGE_BYTES)
    path = os.fsencode(project / "train.log")
    page[last_moments.PATH.start : last_moments.PATH.start + len(path)] = path
    (left := Path(last_moments.PAGES, f"{last_moments.page_prefix()}{os.getpid()}-0-0")).write_bytes(page)
    try:
        (trial,) = trials("import torch; x = torch.ones(9, device='cuda'); print('went on')")
    finally:
        left.unlink(missing_ok=True)
    assert trial["held_back"] == []


def test_no_monitor_sees_a_simulated_trial_and_it_leaves_nothing(project, tmp_path, machine):
    os.mkfifo(gate := tmp_path / "gate")
    script = f"import os, torch; x = torch.ones(9, device='cuda'); print(os.getpid(), flush=True); open({str(gate)!r})"
    command = [TUIWATCH, *FIT, "--logs", tmp_path / "logs", "--", sys.executable, "-c", script]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as fit:
        try:
            pid = eventually(lambda: "".join(path.read_text() for path in tmp_path.glob("logs/*/1.log")).strip())
            env = machine("rtx3090x6").env()
            assert snapshot(env)["jobs"] == []
            assert pid not in tuiwatch("jobs", "--json", env=env).stdout
            gate.write_text("")
            assert fit.wait(60) == 0
        finally:
            fit.terminate()
    left = [path for name in ("state", "sockets") for path in (tmp_path / name).rglob("*") if not path.is_dir()]
    assert left == [] and not list(Path("/dev/shm").glob(f"*[-_]{pid}[-_]*"))
