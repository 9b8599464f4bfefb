"""The README's commands and those of the first guide do what they show."""

import os
import shlex
import shutil
import subprocess
import sys

from support.manual import ROOT
from support.programs import program


def test_the_readme(read, tmp_path):
    reader = read("README.md", "rtx3090x6")
    shutil.copy(ROOT / "examples/train.py", reader.folder)
    job = reader.start("tuiwatch run", until="step 1")
    reader.screen("see who holds it", "train.py")
    reader.stop(job)
    assert "train.py" in reader.run("tuiwatch report")
    no_gpu = os.environ | {"PATH": reader.env["PATH"]}
    assert "On a simulated 24GiB, the command fits" in reader.run("fit --simulate", env=no_gpu)
    for text, recipe in (("make run", "examples/watch_training.py"), ("make test", "pytest")):
        assert recipe in reader.run(text, swap={text: f"make -n -C {shlex.quote(str(ROOT))} {text.split()[1]}"})

    program("git")
    source = tmp_path / "repository"
    shutil.copytree(ROOT / "tuiwatch", source / "tuiwatch", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    commit = "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm all"
    subprocess.run(commit, shell=True, cwd=source, check=True)
    ways = reader.take("pipx install").line.replace("URL", source.as_uri()).split("# or:")
    homes = ("PIPX_HOME", "PIPX_BIN_DIR"), ("UV_TOOL_DIR", "UV_TOOL_BIN_DIR")
    for line, (home, programs) in zip(ways, homes, strict=True):
        env = no_gpu | {home: str(tmp_path / home), programs: str(tmp_path / programs)}
        subprocess.run(line.split(), env=env | {"UV_PYTHON": sys.executable, "PIPX_MAN_DIR": env[home]}, check=True)
        assert "simulator" in subprocess.check_output([tmp_path / programs / "tuiwatch", "demo"], text=True)
    doctor = [tmp_path / "PIPX_BIN_DIR/tuiwatch", "doctor"]
    assert "ok      OOM: " in subprocess.check_output(doctor, env=reader.env, cwd=reader.folder, text=True)


def test_getting_started(read, tmp_path):
    reader = read("docs/getting-started.md", "rtx3090x6")
    reader.run("--eval-batch 512", status=1)
    reader.run("tuiwatch report")
    reader.run("report --full")
    reader.start("--eval-batch 64")
    reader.screen("tuiwatch", "examples/")
    reader.run("tuiwatch why")

    assert reader.take("activate").line == ". .venv/bin/activate"
    line = reader.take("gpusim").line.replace(".venv/machine", shlex.quote(str(tmp_path / "machine")))
    env = os.environ | {"PATH": reader.env["PATH"]}
    assert "RTX 3090" in subprocess.check_output(
        line, shell=True, input="tuiwatch snapshot", cwd=ROOT, env=env, text=True
    )
