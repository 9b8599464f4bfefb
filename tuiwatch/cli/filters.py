"""The options that choose which GPUs and processes are shown."""

import argparse

from tuiwatch.analysis.selection import Selection
from tuiwatch.cli.errors import UserError
from tuiwatch.model.frame import Frame


def add_filters(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("filters (each takes a list with commas)")
    for option, metavar, parse, purpose in (
        ("--gpu", "N", _numbers, "only these GPUs, numbered as in nvidia-smi"),
        ("--user", "NAME", _names, "only these users' processes"),
        ("--pid", "PID", _numbers, "only these processes"),
    ):
        group.add_argument(option, metavar=metavar, type=parse, action="extend", default=[], help=purpose)


def selection_of(arguments: argparse.Namespace) -> Selection:
    return Selection(gpus=frozenset(arguments.gpu), users=frozenset(arguments.user), pids=frozenset(arguments.pid))


def require_gpus(selection: Selection, frame: Frame) -> None:
    if lack := lacking_gpus(selection, frame):
        raise UserError(lack)


def lacking_gpus(selection: Selection, frame: Frame) -> str | None:
    """In words, the indices that the machine lacks. A frame with no GPUs at all explains itself."""
    present = [gpu.index for gpu in frame.gpus]
    if present and (missing := sorted(selection.gpus.difference(present))):
        wanted, there = (", ".join(map(str, indices)) for indices in (missing, present))
        return f"there is no GPU {wanted} on {frame.host.name}. Its GPUs are: {there}."
    return None


def _names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(names):
        raise argparse.ArgumentTypeError(f"expected names such as ana,bo, not {text!r}")
    return names


def _numbers(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() for word in words):
        raise argparse.ArgumentTypeError(f"expected whole numbers such as 0,1, not {text!r}")
    return [int(word) for word in words]
