import getpass
import os
import re

import pytest

from support.commands import tuiwatch
from support.terminal import Terminal


@pytest.fixture
def env(machine):
    node = machine("titanx4")
    node.set("gpu", "processes", "")
    node.set("gpu 0", "processes", f"{os.getpid()} C 700")
    node.set("gpu 3", "fail.*", "GPU_IS_LOST")
    return node.env()


def test_each_gpu_has_a_line_with_its_owners(env):
    used, free, _, lost = tuiwatch("snapshot", "--brief", env=env).stdout.splitlines()
    assert re.fullmatch(rf"0  GTX TITAN X  81C   39% +\d+/12205 MiB  {getpass.getuser()}\(700\)", used)
    assert free.endswith("MiB  free") and "LOST The GPU has fallen off the bus" in lost


def test_a_gpu_whose_owner_is_filtered_out_is_not_called_free(env):
    assert tuiwatch("snapshot", "--brief", "--gpu", 0, "--user", "nobody", env=env).stdout.endswith("  (others)\n")


@pytest.mark.parametrize("no_colour", [None, "1"])
def test_a_terminal_gets_colour_unless_it_is_refused(env, no_colour):
    with Terminal("snapshot", "--brief", env=env, variables={"NO_COLOR": no_colour}) as terminal:
        assert terminal.wait_for_exit() == 0 and "free" in terminal.text
        assert (b"\x1b[" in terminal.output) == (no_colour is None)


def test_a_log_is_dated_plain_added_to_and_never_replaced(env, tmp_path):
    words = ["snapshot", "--brief", "--gpu", 1, "-o", path := tmp_path / "gpus.txt"]
    with Terminal(*words, "--count", 2, "--interval", 0.05, env=env) as terminal:
        assert terminal.wait_for_exit() == 0
    assert tuiwatch(*words, "--count", 1, env=env).returncode == 0
    assert "add --count 1" in tuiwatch(*words, env=env).stderr
    assert re.fullmatch(r"(20[\d :-]{17}  1  GTX [ -~]+\n){3}", path.read_text())


@pytest.mark.parametrize("log", [["--brief"], ["--csv"], ["--csv", "--no-header"]])
def test_no_form_of_snapshot_replaces_a_log(env, tmp_path, log):
    tuiwatch("snapshot", *log, "--count", 2, "--interval", 0.05, "-o", path := tmp_path / "log", env=env)
    before = path.read_text()
    for form in ([], ["--json"], ["--csv"]):
        assert "is a log of several samples" in tuiwatch("snapshot", *form, "-o", path, env=env).stderr
    assert path.read_text() == before


def test_a_small_display_server_leaves_a_gpu_free_as_in_the_monitor(machine):
    node = machine("titanx4")
    node.set("gpu", "processes", f"{os.getpid()} G 4")
    assert tuiwatch("snapshot", "--brief", "--gpu", 1, env=node.env()).stdout.endswith("MiB  free\n")
