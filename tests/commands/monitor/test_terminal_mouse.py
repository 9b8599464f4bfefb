"""The mouse and the keys in the installed monitor: directly, through a real `ssh -t`, and in a real tmux."""

import shlex
import subprocess
from contextlib import closing

import pytest

from support.commands import TUIWATCH
from support.programs import program
from support.sshd import Site
from support.terminal import Terminal

THIRTY = ", ".join(f"{4_100_000 + n} C {3000 - n}" for n in range(30))


def mouse(terminal, words, button=0, times=1):
    lines = terminal.wait_for(words).split("\n")
    x, y = next((line.index(words) + 1, y) for y, line in enumerate(lines, 1) if words in line)
    terminal.press((f"\x1b[<{button};{x};{y}M" + f"\x1b[<{button};{x};{y}m" * (button < 64)) * times)


@pytest.fixture(params=["direct", "ssh", "tmux"])
def terminal(request, machine, tmp_path):
    if request.param == "ssh":
        with closing(Site(tmp_path)) as site:
            site.servers[0].start()
            site.servers[0].machine.set("gpu 3", "processes", THIRTY)
            with Terminal("-t", "node1", TUIWATCH, command=shlex.split(site.options[1])) as remote:
                yield remote
        return
    simulated = machine()
    simulated.set("gpu 3", "processes", THIRTY)
    tmux = [program("tmux"), "-u", "-f", "/dev/null", "-S", "tmux.sock"] if request.param == "tmux" else []
    command = [*tmux, "set", "-g", "status", "off", ";", "new-session", TUIWATCH] if tmux else [TUIWATCH]
    with Terminal(command=command, env=simulated.env(), cwd=tmp_path) as local:
        yield local
        if tmux:
            subprocess.run([*tmux, "kill-server"], cwd=tmp_path, capture_output=True)


def test_clicks_the_wheel_the_filter_and_the_palette_work(terminal):
    terminal.wait_for("1-10 of 30")
    terminal.press("pagedown")
    terminal.wait_for("11-20 of 30")
    mouse(terminal, "4100013", button=64, times=2)
    terminal.wait_for("7-16 of 30")
    mouse(terminal, "4100009")
    terminal.wait_for("▸4100009")
    mouse(terminal, "GPU mem")
    terminal.wait_for("▸4100029")
    mouse(terminal, "4100027", times=2)
    terminal.wait_for("─ PID 4100027")
    mouse(terminal, "esc back")
    terminal.wait_for("[  overview  ]")
    terminal.press("/gpu:2\r")
    terminal.wait_for("None matches")
    terminal.press("escape", "\x10")
    terminal.wait_for("All findings")
    terminal.press("totals")
    terminal.wait_until_gone("All findings")
    terminal.press("enter")
    terminal.wait_for("─ Users")
    terminal.press("q")
    assert terminal.wait_for_exit() == 0


@pytest.mark.parametrize("words", [(), ("--no-mouse",)])
def test_the_terminal_is_never_asked_for_bare_motion_and_is_given_its_mouse_back(machine, words):
    with Terminal(*words, env=machine().env()) as terminal:
        terminal.wait_for("A800")
        terminal.press("?")
        terminal.wait_for("esc back")
        assert (1000 << 5 in terminal.screen.mode) == (not words) and b"1003h" not in terminal.output
        terminal.press("q")
        assert terminal.wait_for_exit() == 0 and not {1000 << 5, 1002 << 5, 1006 << 5} & terminal.screen.mode
