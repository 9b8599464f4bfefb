"""Try tuiwatch with no GPU and no torch.

It replays a recording of real jobs on a simulated machine."""

import argparse
import os

import tuiwatch
from tuiwatch.cli.settings_file import add_screen_options, preferences_of, with_settings
from tuiwatch.commands.monitor.replay import play
from tuiwatch.recording.reader import open_recordings
from tuiwatch.wire.jobs import reply_in

EXAMPLES = """\
  tuiwatch demo    l shows the layers, w says why, and O jumps to an OOM"""

DIRECTORY = os.path.join(os.path.dirname(tuiwatch.__file__), "demo")
ANSWERS = os.path.join(DIRECTORY, "why.jsonl")
# The demo starts this far in, so that the graphs have something to show.
_FROM_S = 35


def configure(parser: argparse.ArgumentParser) -> None:
    add_screen_options(parser)


parse = with_settings


def run(arguments: argparse.Namespace) -> int:
    with open(ANSWERS, "rb") as file:
        answers = {each.answer.pid or 0: each for each in map(reply_in, file) if each and each.answer}
    return play(open_recordings(DIRECTORY)[0], "DEMO, simulated", preferences_of(arguments), _FROM_S, answers)
