"""Run a command with the hook in every Python of it that uses torch. The script needs no edit.

COMMAND is a script, -m and a module, or any program: python, torchrun, accelerate, a shell script.
Everything from COMMAND on is the command's own, as are its streams, signals and exit status.
"""

import argparse
import errno
import math
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from tuiwatch.cli.errors import UserError
from tuiwatch.cli.launching import NOT_EXECUTABLE, NOT_FOUND, HookOptions, Launch, prepare
from tuiwatch.cli.values import parse_size_option

EXAMPLES = """\
  tuiwatch run train.py --batch 32                    then open tuiwatch in another terminal
  tuiwatch run --reserve 1GiB -m package.train        leave 1 GiB of each card free
  tuiwatch run torchrun --nproc-per-node 4 train.py   hook every rank"""

_TAKE_A_VALUE = ("--reserve", "--fraction")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] [--] COMMAND [ARGUMENT ...]"
    parser.add_argument(
        "--reserve", metavar="SIZE", type=parse_size_option, help="cap the job so that SIZE of each GPU stays free"
    )
    parser.add_argument("--fraction", metavar="F", type=_fraction, help="cap the job at this share of each GPU")
    parser.add_argument("--layers", action="store_true", help="measure one step's activations, layer by layer")
    parser.add_argument("--passive", action="store_true", help="leave the allocator's peaks alone; some become bounds")


def parse(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """argparse never sees the command: it would take -m for an option of ours, and drop the command's own `--`."""
    end = 0
    while end < len(words) and words[end].startswith("-") and words[end] != "--" and not words[end].startswith("-m"):
        end += 2 if words[end] in _TAKE_A_VALUE else 1
    arguments = parser.parse_args(words[:end])
    arguments.command = words[end + 1 :] if "--" in words[end : end + 1] else words[end:]
    return arguments


def run(arguments: argparse.Namespace) -> int:
    options = HookOptions(arguments.reserve, arguments.fraction, arguments.passive, arguments.layers)
    launch = prepare(arguments.command, options)
    if launch.warning and sys.stderr:
        with suppress(OSError):
            print(f"tuiwatch: {launch.warning}", file=sys.stderr, flush=True)
    _become(launch)


def _become(launch: Launch) -> NoReturn:
    # Python ignores these two, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(launch.program, launch.argv, launch.environment)
    except OSError as error:
        if error.errno == errno.ENOEXEC and _is_text(launch.program):
            # A shell runs a script that has no #! line by itself.
            _become(launch._replace(program="/bin/sh", argv=("sh", launch.program, *launch.argv[1:])))
        if error.errno == errno.ENOENT:
            reason = "the interpreter that it names is missing. Check its first line."
            raise UserError(f"cannot run {launch.program!r}: {reason}", NOT_FOUND) from None
        raise UserError(f"cannot run {launch.program!r}: {error.strerror}.", NOT_EXECUTABLE) from None


def _is_text(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return b"\0" not in file.readline(256)
    except OSError:
        return False


def _fraction(text: str) -> float:
    try:
        fraction = float(text)
    except ValueError:
        fraction = math.nan
    if not 0 < fraction <= 1:
        raise argparse.ArgumentTypeError(f"expected a number above 0 and at most 1, such as 0.9, not {text!r}")
    return fraction
