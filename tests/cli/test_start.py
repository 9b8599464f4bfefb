"""What is slow to import stays out of a snapshot and of the first frame, unless a job needs it."""

import subprocess
import sys

from support.terminal import Terminal

SLOW = {"asyncio", "psutil", "rich", "textual", "torch", "tuiwatch.alerts.delivery", "tuiwatch.collect.remotes"}
FOR_HOOKED_JOBS = {"json", "socket", "statistics", "tuiwatch.analysis.oom.need", "tuiwatch.wire.codec"}
# The program notes its modules when it first paints, or else when it ends.
NOTING_MODULES = """
import pathlib, sys
from tuiwatch.cli.main import main
from tuiwatch.commands.monitor.terminal import Terminal

def note(*_):
    pathlib.Path(sys.argv[1]).write_text(" ".join(sys.modules))
    sys.exit()

Terminal.paint = note
note(main(sys.argv[2:]))
"""


def test_a_snapshot_of_plain_processes_imports_nothing_slow(machine, spawn, tmp_path):
    simulated = machine("a800x8")
    simulated.set("gpu 0", "processes", f"{spawn(['sleep', '60']).pid} C 1500 40")
    words = [sys.executable, "-c", NOTING_MODULES, tmp_path / "modules", "snapshot"]
    assert "sleep 60" in subprocess.check_output(words, env=simulated.env(), text=True)
    assert (SLOW | FOR_HOOKED_JOBS).intersection((tmp_path / "modules").read_text().split()) == set()


def test_the_first_frame_is_painted_before_anything_slow_is_imported(machine, tmp_path):
    command = (sys.executable, "-c", NOTING_MODULES)
    with Terminal(tmp_path / "modules", env=machine("a800x8").env(), size=(160, 50), command=command) as terminal:
        assert terminal.wait_for_exit() == 0
    assert SLOW.intersection((tmp_path / "modules").read_text().split()) == set()
