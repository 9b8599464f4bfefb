"""The statuses of docs/reference/exit-statuses.md that no command's own tests check."""

import signal

import pytest

from support.commands import tuiwatch
from support.terminal import Terminal


@pytest.mark.parametrize(
    ("line", "ready", "stop", "status"),
    [
        ("record runs", "Ctrl-C stops", "ctrl+c", 0),
        ("record runs", "Ctrl-C stops", signal.SIGHUP, 0),
        ("demo", "DEMO", signal.SIGTERM, 143),
        ("snapshot --brief --interval 1", "MiB", signal.SIGTERM, -signal.SIGTERM),
        ("pick --wait --max-load 0 -n 4", "GPU 0:", "ctrl+c", 130),
    ],
)
def test_a_command_that_is_stopped(machine, tmp_path, line, ready, stop, status):
    with Terminal(*line.split(), env=machine("titanx4").env(), cwd=tmp_path, size=(400, 24)) as terminal:
        terminal.wait_for(ready)
        terminal.press(stop) if stop == "ctrl+c" else terminal.process.send_signal(stop)
        assert terminal.wait_for_exit() == status


@pytest.mark.parametrize(
    ("line", "status"), [("pick -- ./plain", 126), ("fit --force -- no-such-program", 2), ("record plain/runs", 2)]
)
def test_a_command_that_cannot_start(machine, tmp_path, line, status):
    (tmp_path / "plain").touch()
    result = tuiwatch(*line.split(), env=machine().env(), cwd=tmp_path)
    assert (result.returncode, "tuiwatch: cannot" in result.stderr) == (status, True)
