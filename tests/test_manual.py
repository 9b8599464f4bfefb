"""Runs the commands that the README and the first page show, and follows the manual's links."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import eventually
from support.terminal import Terminal

ROOT = Path(__file__).parents[1]
README, FIRST_PAGE = ROOT / "README.md", ROOT / "docs/getting-started.md"
BIN = Path(sys.executable).parent


def commands(page, program):
    """Each command of that program, with the lines of output that are shown for it."""
    found = []
    for kind, block in re.findall(r"(?ms)^```(sh|console)\n(.*?)^```", page.read_text()):
        lines = block.splitlines()
        found += [(line, []) for line in lines] if kind == "sh" else [(lines[0].removeprefix("$ "), lines[1:])]
    split = ((shlex.split(line, comments=True), shown) for line, shown in found)
    return [(words, shown) for words, shown in split if program in words[:2]]


def missing(shown, output):
    """Times, PIDs and the lengths of rules and bars vary; `...` stands for anything."""

    def steady(text):
        return " ".join(re.sub(r"PID \d+|[\d.]+m?s\b|[─■▇·]+", " ", text).split())

    rest, absent = steady(output), []
    for part in filter(None, (steady(part) for line in shown for part in line.split("..."))):
        _, found, after = rest.partition(part)
        rest, absent = (after, absent) if found else (rest, [*absent, part])
    return absent


@pytest.mark.parametrize("page", [README, FIRST_PAGE], ids=lambda page: page.name)
def test_a_page_s_commands_do_what_it_shows(page, machine, spawn, tmp_path):
    env = machine("rtx3090x6").env(cuda=True) | {"VIRTUAL_ENV": str(BIN.parent), "LANG": "C.UTF-8"}
    env["PATH"] = f"{BIN}{os.pathsep}{env['PATH']}"
    # The pages' figures hold cuBLAS's workspaces, which PyTorch 2.15 and later keep only when asked to.
    env["TORCH_CUBLAS_WORKSPACE_CACHE"] = "1"
    log, job, shown_commands = tmp_path / "output", None, commands(page, "tuiwatch")
    assert len(shown_commands) >= 5
    for words, shown in shown_commands:
        if words[1:] in ([], ["demo"]):
            with Terminal(*words[1:], env=env) as terminal:
                terminal.wait_for("examples/" if job or words[1:] else "RTX 3090")
                terminal.press("q")
                assert terminal.wait_for_exit() == 0
        elif words[1] == "doctor":
            continue  # The test of the ways to install runs it.
        elif words[1] == "run":
            with log.open("w") as output:
                job = spawn(words, env=env, cwd=ROOT, stdout=output, stderr=output)
            eventually(lambda shown=shown: not missing(shown or ["step 2"], log.read_text()), timeout=120)
            assert "Error" not in "".join(shown) or job.wait(30) == 1
        else:
            if words[1] == "report" and job.poll() is None:
                job.send_signal(signal.SIGINT)
                job.wait(30)
            # A simulated trial is for a machine with no GPU, as this one is.
            where = {"env": os.environ | {"PATH": env["PATH"]}, "cwd": ROOT} if "--simulate" in words else {"env": env}
            result = subprocess.run(words, capture_output=True, text=True, timeout=300, check=True, **where)
            assert missing(shown or ["RTX 3090" if "--brief" in words else "train.py"], result.stdout) == [], (
                result.stdout
            )


def test_the_ways_to_install_give_the_command(machine, tmp_path):
    source = tmp_path / "checkout"
    shutil.copytree(ROOT / "tuiwatch", source / "tuiwatch", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    for tool, homes in (("pipx", ("PIPX_HOME", "PIPX_BIN_DIR")), ("uv", ("UV_TOOL_DIR", "UV_TOOL_BIN_DIR"))):
        [(words, _)] = commands(README, tool)
        env = os.environ | dict(zip(homes, (str(tmp_path / tool), str(tmp_path / tool / "bin")), strict=True))
        env |= {"PATH": f"{BIN}{os.pathsep}{env['PATH']}", "UV_PYTHON": sys.executable}
        subprocess.run(words, env=env | {"PIPX_MAN_DIR": str(tmp_path / "man")}, cwd=source, check=True)
        assert "simulator" in subprocess.check_output([tmp_path / tool / "bin/tuiwatch", "demo"], text=True)
    [(words, _)] = [each for each in commands(README, "tuiwatch") if each[0][1:] == ["doctor"]]
    env = machine().env(cuda=True) | {"VIRTUAL_ENV": str(BIN.parent)}
    checked = subprocess.check_output([tmp_path / "pipx/bin/tuiwatch", *words[1:]], env=env, cwd=tmp_path, text=True)
    assert "ok      OOM: " in checked


def test_the_make_targets_exist_and_the_simulator_s_shell_has_gpus(tmp_path):
    recipes = [subprocess.check_output([*words, "-n"], cwd=ROOT, text=True) for words, _ in commands(README, "make")]
    assert "examples/watch_training.py" in recipes[0] and "pytest" in recipes[1]
    [(words, _)] = commands(FIRST_PAGE, "python")
    line = " ".join(words).replace(".venv/machine", shlex.quote(str(tmp_path)))
    env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    output = subprocess.check_output(["sh", "-c", line], input="tuiwatch snapshot", cwd=ROOT, env=env, text=True)
    assert "RTX 3090" in output


@pytest.mark.parametrize("page", [README, *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], path
