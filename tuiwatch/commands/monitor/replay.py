"""Play a recording on the monitor's own screens. Press ? for the keys."""

import argparse
import os
from collections.abc import Mapping, Sequence

from tuiwatch.cli.console import say
from tuiwatch.cli.output import emit
from tuiwatch.cli.period import add_period, chosen_part
from tuiwatch.cli.preferences import Preferences
from tuiwatch.cli.settings_file import add_screen_options, preferences_of, with_settings
from tuiwatch.commands.monitor.live import watch_replay
from tuiwatch.commands.monitor.player import Player
from tuiwatch.errors import UserError
from tuiwatch.recording.reader import open_recordings
from tuiwatch.recording.timeline import Timeline
from tuiwatch.render.snapshot import snapshot_text
from tuiwatch.wire.jobs import Reply

EXAMPLES = """\
  tuiwatch replay runs/tonight          n jumps to the next peak, OOM or finding
  tuiwatch replay runs/tonight | less   its last moment, as text
  tuiwatch replay DIR --gpu 3 --since 'tue 22:00' --until 6:00"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", help="a recording's directory, or one host's file in it")
    add_period(parser)
    add_screen_options(parser)


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    arguments = with_settings(parser, words)
    # The settings file names this machine's GPUs, and a recording may be another's.
    arguments.gpu = [] if "gpu" in arguments.from_file else arguments.gpu
    return arguments


def run(arguments: argparse.Namespace) -> int:
    recordings, skipped = open_recordings(arguments.directory)
    try:
        return play(chosen_part(recordings, arguments), "REPLAY", preferences_of(arguments))
    finally:
        for text in [*skipped, *(text for recording in recordings for text in recording.skipped)]:
            say(f"tuiwatch: {text}.")


def play(
    recordings: Sequence[Timeline],
    title: str,
    preferences: Preferences,
    from_s: float = 0,
    answers: Mapping[int, Reply] = {},
) -> int:
    on_screen = os.isatty(1)
    first = recordings[0].frame_at(recordings[0].start + from_s if on_screen else recordings[0].end)
    if first is None:
        raise UserError(f"the recording of {recordings[0].header.host} has no readable sample.")
    player = Player(recordings, first, playing=True, title=title)
    player.answers = answers
    player.finish_graph()
    if not on_screen:
        emit(snapshot_text(*player.shown(), ascii_only=preferences.ascii_only))
        return 0
    return watch_replay(player, preferences)
