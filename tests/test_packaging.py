"""What users install, outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.terminal import Terminal

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
HOOKED = "import sys, torch; torch.nn.Linear(2, 2); print(sys.modules['tuiwatch.hook.launch'].__file__)"


def as_wheel(tmp_path):
    shutil.copytree(ROOT / "tuiwatch", tmp_path / "source/tuiwatch", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    subprocess.run(
        [*PIP, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, tmp_path / "source"], check=True
    )
    return next(tmp_path.glob("*.whl"))


def as_git_url(_):
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_an_installed_copy_runs_the_monitor_run_snapshot_and_demo(package, machine, tmp_path):
    site = tmp_path / "site"
    subprocess.run(
        [*PIP, "install", "--no-deps", "--no-build-isolation", "--target", site, package(tmp_path)], check=True
    )
    command = os.fspath(site / "bin/tuiwatch")
    here = {"env": machine("titanx4").env() | {"PYTHONPATH": os.fspath(site)}, "cwd": tmp_path}

    def output(*arguments):
        return subprocess.check_output([command, *arguments], text=True, **here)

    assert "19691" in output("snapshot") and "made on a simulator" in output("demo")
    assert output("run", sys.executable, "-c", HOOKED).startswith(os.fspath(site))
    with Terminal(command=(command,), **here) as terminal:
        terminal.wait_for("19691")
        terminal.press("q")
        assert terminal.wait_for_exit() == 0
