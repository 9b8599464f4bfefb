import os
import subprocess
import sys

import pytest

from support.commands import TUIWATCH, tuiwatch
from tuiwatch import __version__
from tuiwatch.cli.main import COMMANDS


def test_the_version_is_printed_by_the_command_and_the_module():
    by_module = subprocess.run([sys.executable, "-m", "tuiwatch", "--version"], capture_output=True, text=True)
    assert tuiwatch("--version").stdout == by_module.stdout == f"tuiwatch {__version__}\n"


def test_help_lists_every_command_and_each_has_examples():
    overview = tuiwatch("--help").stdout
    assert "examples:" in overview
    assert (
        overview.index("every day:") < overview.index("  report ") < overview.index("  export ") < overview.index("-V")
    )
    for name in COMMANDS:
        assert f"\n  {name} " in overview
        own = tuiwatch(name, "--help").stdout
        assert f"examples:\n  tuiwatch {name}" in own
        assert max(map(len, (overview + own).splitlines())) <= 80, own
    assert (tuiwatch("help").stdout, tuiwatch("help", name).stdout) == (overview, own)


def test_without_a_driver_the_reason_reads_as_a_paragraph_and_the_demo_is_offered(machine):
    broken = machine()
    broken.set("driver", "fail.*", "DRIVER_NOT_LOADED")
    text = tuiwatch("snapshot", "--width=200", env=broken.env()).stdout
    assert "driver is not loaded. Run sudo" in text and "tuiwatch demo" in text


@pytest.mark.parametrize(
    ("words", "told"),
    [
        *((f"--interval={value}", "expected seconds") for value in ("0", "-1", "nan", "inf", "soon")),
        ("--gpu 0,,1", "expected whole numbers"),
        ("--gpu 3-1", "expected whole numbers"),
        ("--gpu 2-4", "no GPU 4"),
        ("--pid me", "expected whole numbers"),
        ("--user ,", "expected names"),
        ("--gpu 2,9", "no GPU 9"),
        ("snapshot --json --gpu 4", "0, 1, 2, 3"),
        ("snapshot --width 39", "40 to"),
        ("snapshots", "no command 'snapshots'. Did you mean snapshot?"),
        ("train.py", "tuiwatch run COMMAND"),
        ("--gpu 0 snapshot", "A command comes before its options"),
        ("--intervl 2", "unknown option '--intervl'. Did you mean --interval?"),
        ("--read", "unknown option '--read'. Did you mean --readonly?"),
        ("--frobnicate", "unknown option '--frobnicate'. See tuiwatch --help."),
        ("--sort cpu", "unknown option '--sort'. It is a setting"),
        ("--json", "Did you mean: tuiwatch snapshot --json"),
        ("snapshot --jsno", "unknown option '--jsno'. Did you mean --json?"),
        ("run --recrod=x python", "unknown option '--recrod'. Did you mean --record?"),
        ("pick --wiat", "unknown option '--wiat'. Did you mean --wait?"),
    ],
)
def test_bad_input_is_explained_with_status_2(machine, words, told):
    result = tuiwatch(*words.split(), env=machine("titanx4").env())
    assert (result.returncode, result.stdout) == (2, "")
    assert told in result.stderr
    assert "Traceback" not in result.stderr


def test_a_reader_that_has_left_is_no_error(machine):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([TUIWATCH, "snapshot"], env=machine().env(), stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


def test_a_full_disk_behind_stdout_is_told_in_one_line(machine):
    with open("/dev/full", "w") as full:
        result = subprocess.run([TUIWATCH, "snapshot"], env=machine().env(), stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (1, b"tuiwatch: cannot write the output: No space left on device.\n")


def test_options_that_hide_every_process_say_so(machine):
    assert "which hide 1 process." in tuiwatch("--user", "nobody", env=machine("titanx4").env()).stdout
