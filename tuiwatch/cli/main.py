"""This module finds the command, runs it, and turns what stops it into an exit status.

The command NAME is the module `commands.NAME.command`, unless `_MODULES` names another. With no name, it is the
monitor. Only the one that runs is imported. It has `configure(parser)`, `run(arguments) -> int` and `EXAMPLES`, and its
docstring is its `--help` text. One that needs more than argparse gives also has `parse(parser, words)`.
"""

import argparse
import gc
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from tuiwatch.cli.options import Parser, nearest
from tuiwatch.errors import UserError
from tuiwatch.version import __version__

_MONITOR = "(none)"
_GROUPS = {
    "every day": {
        _MONITOR: "watch every GPU, and see who holds it",
        "run": "run a script or launcher, unedited, so that tuiwatch sees inside",
        "report": "why the last job ran out of memory, died or hung",
        "fit": "whether a script fits a card; --simulate needs no GPU",
    },
    "look closer": {
        "why": "the lines that make a job's peak, and the variables that hold it",
        "stacks": "where each thread or rank of a job is, to see why it is stuck",
        "jobs": "list your running and past jobs, and how each ended",
        "plan": "a model's memory to load, fine-tune or serve, with no script",
        "snapshot": "print the GPUs and jobs once, as text, CSV or JSON",
    },
    "share, record and compare": {
        "pick": "choose free GPUs, and run a command on them",
        "record": "record this host, without a screen",
        "replay": "play a recording on the monitor's screens",
        "compare": "set runs or logs side by side, or fail CI if one is worse",
        "export": "serve Prometheus metrics",
    },
    "set up": {
        "demo": "try tuiwatch on a bundled recording, with no GPU",
        "doctor": "check tuiwatch against this machine, or gather a bug report",
        "enable": "see inside every PyTorch job of this environment, as with run",
        "disable": "undo enable",
        "completion": "print a completion script for bash, zsh or fish",
    },
}
COMMANDS = {name: summary for group in _GROUPS.values() for name, summary in group.items() if name != _MONITOR}
_HIDDEN = ("stream",)
_MODULES = {
    "stacks": "why.stacks",
    "enable": "run.enable",
    "disable": "run.disable",
    "replay": "monitor.replay",
    "demo": "monitor.demo",
    "jobs": "report.jobs",
    "compare": "report.compare",
    "completion": "completion",
    "stream": "stream",
}
_READ_PROCESSES = ("snapshot", "record", "export", "stream", "doctor")
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def main(argv: Sequence[str] | None = None) -> int:
    # Most objects come from imports and never die, so collecting often, or at the end, only takes time.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except UserError as error:
        from tuiwatch.cli.console import say

        for line in f"tuiwatch: {error}".split("\n"):
            say(line)
        return error.status
    except BrokenPipeError:
        # The reader has all that it wants. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        gc.freeze()


def _dispatch(words: list[str]) -> int:
    if words[:1] == ["help"]:
        words = [*words[1:2], "--help"]
    name = words.pop(0) if words and not words[0].startswith("-") else None
    if name is not None and name not in COMMANDS and name not in _HIDDEN:
        raise UserError(f"there is no command {name!r}. {_instead_of(name)}")
    parser, command = parser_for(name)
    parse = getattr(command, "parse", Parser.parse_args)
    arguments = parse(parser, words)
    if name in _READ_PROCESSES:
        from tuiwatch.cli.settings_file import apply_shared_settings

        apply_shared_settings()
    return int(command.run(arguments))


def parser_for(name: str | None) -> tuple[Parser, ModuleType]:
    """Import a command, and return its parser and its module. A name of None stands for the monitor."""
    module = _MODULES.get(name or "", f"{name or 'monitor'}.command")
    command = import_module(f"tuiwatch.commands.{module}")
    parser = Parser(
        prog=f"tuiwatch {name}" if name else "tuiwatch",
        usage=None if name else "%(prog)s [options]\n       %(prog)s COMMAND [options]",
        description=command.__doc__ if name else f"{command.__doc__}\n{_command_list()}",
        epilog=f"examples:\n{command.EXAMPLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    if name is None:
        parser.add_argument("-V", "--version", action="version", version=f"tuiwatch {__version__}")
    command.configure(parser)
    return parser, command


def _instead_of(name: str) -> str:
    if name.endswith(".py") or name.startswith(("python", "torchrun", "accelerate")):
        return "To start a job with the hook in it, write: tuiwatch run COMMAND"
    return f"{nearest(name, COMMANDS)}The commands are: {', '.join(COMMANDS)}. See tuiwatch --help."


def _command_list() -> str:
    lines = []
    for title, group in _GROUPS.items():
        lines += ["", f"{title}:", *(f"  {name:<12}{summary}" for name, summary in group.items())]
    return "\n".join([*lines, "", "Each command has its own --help. The options below are the monitor's."])
