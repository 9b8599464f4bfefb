"""What `make run` runs."""

import subprocess
import sys
from pathlib import Path

import psutil

from support.terminal import Terminal

COMMAND = (sys.executable, Path(__file__).parents[2] / "examples/watch_training.py")


def job_of(terminal):
    terminal.wait_for("q quit", timeout=180)
    children = psutil.Process(terminal.process.pid).children()
    return next(child for child in children if "examples/train.py" in child.cmdline())


def test_the_job_is_shown_and_ends_with_the_monitor():
    with Terminal(command=COMMAND, size=(160, 50)) as terminal:
        job = job_of(terminal)
        terminal.wait_for("lm_head")
        terminal.press("q")
        assert terminal.wait_for_exit() == 0
        assert not job.is_running()


def test_a_crash_of_the_job_is_shown():
    with Terminal(command=COMMAND) as terminal:
        job_of(terminal).kill()
        assert terminal.wait_for_exit() == 1
        assert "train.py ended with status -9" in terminal.text
        assert terminal.restored


def test_without_a_terminal_there_is_one_snapshot():
    result = subprocess.run(COMMAND, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
    assert "lm_head" in result.stdout
    assert ("Simulated" in result.stdout) == ("simulator" in result.stderr)
