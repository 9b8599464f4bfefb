"""Every key in every state: none crashes the monitor, and the help names each that does something."""

import random
import string

import pytest

from support.commands import GIB
from support.frames import NOW, frame, gpu, job, mixture, oom, process, stages
from support.last_states import past_job, save
from support.terminal import KEYS, Terminal
from tuiwatch.commands.monitor import keymap
from tuiwatch.commands.monitor.app import CLUSTER_PAGES, HOST_PAGES
from tuiwatch.commands.monitor.player import Rewind
from tuiwatch.commands.monitor.screens.host import SignalDialog
from tuiwatch.commands.monitor.screens.jobs import JobsScreen, ReportScreen
from tuiwatch.commands.monitor.screens.overviews import HostsScreen, OverviewScreen, RanksScreen
from tuiwatch.commands.monitor.state import Actions
from tuiwatch.model.job import Group

PRINTABLE = string.ascii_letters + string.digits + string.punctuation
NAMED = [
    " ",
    "backspace",
    "enter",
    "escape",
    "tab",
    "shift+tab",
    "up",
    "down",
    "left",
    "right",
    "home",
    "end",
    "pageup",
    "pagedown",
]
SCREENS = [OverviewScreen, HostsScreen, RanksScreen, SignalDialog, *HOST_PAGES.values(), *CLUSTER_PAGES.values()]
SCREENS += [JobsScreen, ReportScreen]


def at(second, ranks=3):
    events = (oom(time=NOW + 70),) * (second >= 70)
    own = job(step=second, models=(mixture(),), stages=stages(forward=GIB), events=events)
    processes = [process(100 + n, index=n % 2, job=own, rank=n, group=Group("a", 3)) for n in range(ranks)]
    return frame([gpu(0), gpu(1)], processes, NOW + second)


@pytest.mark.parametrize("screen", SCREENS)
def test_a_screen_binds_the_keys_of_its_keymap_alone_and_the_help_names_each(screen):
    keys = [key for group in screen.KEYS for key in group.keys]
    bound = [each for own in screen._merged_bindings.key_to_bindings.values() for each in own]
    assert len(bound) == sum(len(key.names.split()) for key in keys)
    helped = {entry for _, entries in keymap.help_sections() for entry in entries}
    assert {(key.label, key.meaning) for key in keys} <= helped


@pytest.mark.parametrize("seed", range(4))
def test_no_long_run_of_keys_frames_and_sizes_breaks_the_whole_monitor(monitor, seed):
    chance, second, letters = random.Random(seed), 140, "?hlpteufrxKy123s/,.[]{}gGnNPOF<>-+mzdD!RJ"
    save(past_job(1), past_job(2, events=(oom(),)))
    screens = monitor(*map(at, range(0, 140, 20)), actions=Actions(send_signal=lambda *_: None), rewind=Rewind())
    for _ in range(25):
        screens.show(at(second := second + 7, ranks=chance.randrange(4)))
        screens.burst(*(chance.choice(NAMED if chance.random() < 0.4 else letters) for _ in range(10)))
        size = chance.choice([(80, 24), (160, 50), (chance.randrange(1, 200), chance.randrange(1, 60))])
        assert screens.resize(*size).count("\n") == size[1]


@pytest.mark.parametrize("words", [("--readonly", "--interval=0.1"), ("demo",)])
def test_random_keys_and_resizes_never_end_the_installed_command(machine, tmp_path, words):
    chance = random.Random(0)
    keys = [*PRINTABLE.replace("q", ""), *(key for key in KEYS if key not in ("ctrl+c", "ctrl+z", "escape"))]
    keys += ["\x1b\x1b", "\x1b[Z", "\x1b[99;9~", "\x1b[<0;3;3M", "\x1b[<0;3;3m", "\x1b[<65;9;9M", "é", "模", "\x00"] * 3
    with Terminal(*words, env=machine("titanx4").env(), cwd=tmp_path) as terminal:
        terminal.wait_for("Processes")
        for _ in range(20):
            terminal.press(*chance.choices(keys, k=30))
            terminal.resize(chance.randrange(1, 200), chance.randrange(1, 60))
            terminal.wait_until_quiet(0.02)
        terminal.resize(80, 24)
        terminal.press("escape", "escape", "ctrl+l")
        terminal.wait_for("tuiwatch")
        terminal.press("ctrl+c")
        assert terminal.wait_for_exit() == 0 and terminal.restored
