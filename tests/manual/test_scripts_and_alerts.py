"""The guide to scripts and alerts does what it shows. Its chat is a server of the test's own."""

import json
import re
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from support.commands import eventually
from support.manual import ROOT, blocks
from support.programs import program
from support.terminal import Terminal

PAGE = ROOT / "docs/scripts-and-alerts.md"
BEFORE_THE_LOOP = """
import torch, types
model = torch.nn.Linear(64, 64, device="cuda")
optimizer = torch.optim.SGD(model.parameters())
loader, logged = [torch.ones(8, 64, device="cuda")] * 3, {}
wandb = types.SimpleNamespace(log=lambda figures, step: logged.update(figures))
def train(batch):
    model(batch).sum().backward()
    optimizer.step()
"""
UNTIL_STEPS_ARE_TIMED = """
while "time/step_s" not in logged:
    train(loader[0])
    wandb.log(tuiwatch.metrics(), step=0)
pause(**logged)
"""
FETCH = "python -c 'import sys, urllib.request as web; print(web.urlopen(sys.argv[1]).read().decode())'"


@pytest.fixture
def chat():
    """A webhook on a free local port. `posts` has what it was sent."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def terminal(reader, line):
    return Terminal("-c", line, command=("bash",), env=reader.env, cwd=reader.folder, size=(120, 35))


def has_rung(terminal):
    return b"\a" in re.sub(rb"\x1b\].*?\a", b"", bytes(terminal.output))


def test_scripts_and_alerts(read, chat, script):
    reader = read("docs/scripts-and-alerts.md", "rtx3090x6")
    reader.env["no_proxy"] = "127.0.0.1"
    job = reader.shell("exec tuiwatch run examples/train.py --eval-every 3")
    eventually(lambda: "evaluation" in job.output(), timeout=300)
    reader.run("--fields gpu,name")
    reader.run("--processes")
    reader.run("--json")

    log = reader.folder / "gpus.csv"
    logger = reader.shell(reader.take("--interval 10").line)
    eventually(lambda: log.exists() and log.read_text(), timeout=120)
    assert reader.stop(logger) == 0
    before = log.read_text()
    reader.run("--count 1 -o")
    assert log.read_text().removeprefix(before).count("\n") == 6 and log.read_text().count("unix_time_s") == 1
    reader.run("--brief")
    reader.run("-o memory.txt")
    reader.run("cat memory.txt")

    exporter = reader.start("tuiwatch export", swap={"export": "export --listen 0"})
    port = re.search(r":(\d+)/metrics", exporter.output())[1]
    fetch = {} if shutil.which("curl") else {"curl -s": FETCH}
    probe = f"{FETCH} http://127.0.0.1:{port}/metrics | grep -q breakdown_bytes"
    eventually(lambda: reader.shell(probe).wait(120) == 0, timeout=120)
    reader.run("curl", swap={"9835": port, **fetch})
    assert reader.stop(exporter) == 0

    about_the_job = reader.take("--pid 4242").line.replace("4242", str(job.pid))
    with terminal(reader, about_the_job) as ends, terminal(reader, reader.take("--notify-on free").line) as frees:
        for screen in (ends, frees):
            screen.wait_for(str(job.pid), 120)
            assert not has_rung(screen)
        reader.stop(job)
        ends.wait_for(f"Job {job.pid} of", 120)
        frees.wait_for(" is free.", 120)
        eventually(lambda: has_rung(ends) and has_rung(frees))

    (reader.folder / "train.py").write_text("print('trained')")
    with terminal(reader, reader.take("--notify bell train.py").line) as screen:
        assert screen.wait_for_exit(120) == 0
        eventually(lambda: has_rung(screen))
    reader.run("tee -a", status=1)
    reader.run("json.tool")

    loop = script(BEFORE_THE_LOOP + reader.script("wandb") + UNTIL_STEPS_ARE_TIMED, reader.env)
    assert loop.next()["gpu0/peak_allocated_mib"] > 0

    [(_, settings)] = blocks(PAGE, "toml")
    settings, count = re.subn(r"https://[^/]+", f"http://127.0.0.1:{chat.server_port}", settings)
    config = Path(reader.env["XDG_CONFIG_HOME"], "tuiwatch/config.toml")
    config.parent.mkdir(parents=True, exist_ok=True)
    config.write_text(settings)
    reader.run("chmod", swap={"~/.config": "$XDG_CONFIG_HOME"})
    reader.run("exit 3", status=3)
    assert (count, [post["exit_status"] for post in chat.posts]) == (1, [3])


def test_prometheus_accepts_the_settings_shown(tmp_path):
    [(_, settings)] = blocks(PAGE, "yaml")
    (tmp_path / "prometheus.yml").write_text(settings)
    shutil.copy(ROOT / "examples/alerts.yml", tmp_path)
    check = [program("promtool"), "check", "config", tmp_path / "prometheus.yml"]
    assert "6 rules found" in subprocess.check_output(check, text=True)
