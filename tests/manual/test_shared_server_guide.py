"""The commands of the guide to a shared server do what it shows."""

import getpass
import os
import re
import shutil
import signal
import subprocess
import sys

from support.commands import GIB, eventually
from support.frames import NOW, frame, gpu, process
from support.manual import ROOT, missing
from support.recordings import record
from support.sshd import free_port
from support.terminal import Terminal
from tuiwatch.model.frame import GpuUse

HOLDERS = (("python train.py", 17416, 97), ("python -m ipykernel_launcher", 11264, 0), ("python train.py", 21480, 88))


def test_a_shared_server(read, spawn, tmp_path):
    reader = read("docs/shared-server.md", "rtx3090x6")
    reader.machine.set("gpu", "count", 4)
    holders = []
    for index, (command, mib, load) in enumerate(HOLDERS):
        holders.append(spawn([command], executable=shutil.which("cat"), stdin=subprocess.PIPE))
        reader.machine.set(f"gpu {index}", "processes", f"{holders[-1].pid} C {mib} {load}")
        reader.machine.set(f"gpu {index}", "utilization", load)
    end_the_idle_holder(reader, holders[1])
    pick_gpus(reader)
    install(reader, tmp_path)
    administer(reader, tmp_path)


def as_our_own(shown):
    """Only root can start the processes of other users, so the page's owners stand for whoever runs the test."""
    return [re.sub(r"\b(ann|bo)\b", getpass.getuser()[:9] + "...", line) for line in shown]


def end_the_idle_holder(reader, holder):
    brief = reader.take("--brief")
    output = subprocess.check_output(brief.line, shell=True, env=reader.env, text=True)
    assert missing(as_our_own(brief.shown), output) == []

    monitor = reader.take("--gpu 1")
    with Terminal(*monitor.line.split()[1:], env=reader.env) as terminal:
        terminal.wait_for(lambda text: not missing(as_our_own(monitor.shown), text), 120)
        terminal.press("K")
        terminal.wait_for("Send TERM to 1 process?")
        # A y that comes faster than anyone could read the question does not count, so it is pressed until it does.
        assert eventually(lambda: terminal.press("y") or holder.poll(), timeout=60) == -signal.SIGTERM


def pick_gpus(reader):
    (reader.folder / "train.py").write_text("import os\nprint(os.environ['CUDA_VISIBLE_DEVICES'])")
    reader.env["PET_MASTER_PORT"] = str(free_port())

    def claim_afresh():
        """A claim outlasts its command by a moment, and picks with different directories do not see each other's."""
        reader.env["TUIWATCH_DIR"] += "-"

    for text in ("-- python", "-- tuiwatch run"):
        assert reader.run(text).count("GPU-") == 1
        claim_afresh()
    reader.run("pick -n 2 --", status=1)
    waiting = reader.start("--wait")
    reader.machine.set("gpu 1", "processes", "")
    assert eventually(lambda: waiting.poll() is not None, timeout=300)
    assert (waiting.returncode, waiting.output().count(",GPU-")) == (0, 2), waiting.output()
    claim_afresh()
    assert reader.run("gpus=").count("GPU-") == 1


def install(reader, tmp_path):
    """Install from a copy of the source into the test's own folders, and not for everyone."""
    source = tmp_path / "repository"
    shutil.copytree(ROOT / "tuiwatch", source / "tuiwatch", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    places = {f"PIPX_{name}": str(tmp_path / name) for name in ("HOME", "BIN_DIR", "MAN_DIR", "COMPLETION_DIR")}
    env = os.environ | places | {"PATH": reader.env["PATH"], "UV_PYTHON": sys.executable}
    reader.run("pipx install", swap={"sudo ": "", " --global": "", "git+URL": source.as_uri()}, env=env)
    assert (tmp_path / "BIN_DIR/tuiwatch").exists()
    assert list(tmp_path.glob("HOME/venvs/tuiwatch/lib/*/site-packages/prometheus_client"))


def afternoon():
    """Yield a frame a minute for eight hours, with a gap. bo works for the first hour only."""
    for minute in (*range(241), *range(260, 481)):
        uses = [("ann", 17 * GIB, 97), ("bo", 11 * GIB, 90 * (minute <= 60)), ("ann", 21 * GIB, 88)]
        gpus = [gpu(index, utilization_percent=load) for index, (*_, load) in enumerate(uses)]
        held = [process(100 + n, user=user, gpus=(GpuUse(n, *use),)) for n, (user, *use) in enumerate(uses)]
        yield frame(gpus, held, NOW + 60 * minute)


def administer(reader, tmp_path):
    recordings = tmp_path / "recordings"
    record(recordings, afternoon())
    ours, units = {"sudo ": "", "/var/lib/tuiwatch": recordings}, {"sudo ": "", "/etc/systemd/system": tmp_path}
    assert "--interval 1 --keep 90d --keep 20GiB" in reader.run("tuiwatch record", swap=ours | units)
    reader.run("chgrp", swap=ours | {"gpu-admins": os.getgid()})
    reader.run("chmod", swap=ours)
    assert "--listen 127.0.0.1:9835" in reader.run("tuiwatch export", swap=units)
    for _ in range(3):
        names = [word for word in reader.take("systemctl").line.split() if word.startswith("tuiwatch")]
        assert names and all((tmp_path / f"{name}.service").exists() for name in names)

    reader.env["TZ"] = "UTC"
    assert re.search(r"bo +7\.67 +87%", reader.run("--by user", swap=ours))
    reader.run("--csv", swap=ours)
    assert "\nbo,7.66" in (reader.folder / "september.csv").read_text()
