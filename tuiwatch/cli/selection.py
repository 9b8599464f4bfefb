"""This module holds the options that choose which GPUs, processes and hosts a command looks at.

Every local start imports it, so what other hosts need is imported only where it is used.
"""

import argparse
import re
from dataclasses import replace
from typing import TYPE_CHECKING

from tuiwatch.analysis.selection import Selection
from tuiwatch.errors import FAILED, UserError

if TYPE_CHECKING:
    from tuiwatch.collect.remotes import Remotes
    from tuiwatch.model.frame import Cluster, Frame


_LONGEST_RANGE = 1024
_LARGEST_HOSTFILE_BYTES = 1 << 20


def add_filters(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("filters (each takes a list with commas)")
    for option, metavar, parse, purpose in (
        ("--gpu", "N", parse_numbers, "only these GPUs, numbered as in nvidia-smi"),
        ("--user", "NAME", _names, "only these users' processes"),
        ("--pid", "PID", parse_numbers, "only these processes"),
    ):
        group.add_argument(option, metavar=metavar, type=parse, action="extend", default=[], help=purpose)


def selection_of(arguments: argparse.Namespace) -> Selection:
    return Selection(gpus=frozenset(arguments.gpu), users=frozenset(arguments.user), pids=frozenset(arguments.pid))


def _names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(names):
        raise argparse.ArgumentTypeError(f"expected names such as ana,bo, not {text!r}")
    return names


def parse_numbers(text: str) -> list[int]:
    """Parse a list such as `0,2-3`, which is how the screens write GPUs."""
    numbers: list[int] = []
    for word in text.split(","):
        match = re.fullmatch(r"(\d{1,20})(?:-(\d{1,20}))?", word.strip())
        if not match or not 0 <= (last := int(match[2] or match[1])) - int(match[1]) < _LONGEST_RANGE:
            raise argparse.ArgumentTypeError(f"expected whole numbers such as 0,1 or 0-3, not {text[:80]!r}")
        numbers += range(int(match[1]), last + 1)
    return numbers


def add_hosts(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("other hosts, over ssh")
    group.add_argument("--hosts", metavar="LIST", action="append", default=[], help="such as a,b or 'node[01-16]'")
    group.add_argument("--hostfile", metavar="FILE", action="append", default=[], help="plain, MPI or DeepSpeed")
    group.add_argument("--ssh", metavar="COMMAND", help="instead of ssh, such as 'ssh -J login'")
    group.add_argument("--remote", metavar="PATH", help="tuiwatch on those hosts, if it is not found")


def names_hosts(arguments: argparse.Namespace) -> bool:
    named = bool(arguments.hosts or arguments.hostfile)
    if not named and (arguments.ssh is not None or arguments.remote is not None):
        raise UserError("--ssh and --remote need --hosts or --hostfile.")
    return named


def require_an_answer(nodes: "Cluster") -> None:
    if not any(node.frame for node in nodes):
        from tuiwatch.render.text import clean

        raise UserError(clean(f"no host answered. {nodes[0].target}: {nodes[0].error}"), FAILED)
    max((node.frame.driver for node in nodes if node.frame), key=lambda driver: driver.answered).require_answer()


def remotes_of(arguments: argparse.Namespace, interval_s: float, *, details: bool = False) -> "Remotes":
    from tuiwatch.cli.console import say
    from tuiwatch.collect.remotes import Remotes

    targets, ssh = _targets(arguments), _ssh(arguments)
    selection = selection_of(arguments)

    def prepare(frame: "Frame") -> "Frame":
        """Apply the filters. Hosts may differ, so a GPU that one lacks gets a note and is not an error."""
        chosen, lack = selection.apply(frame), selection.lacking_gpus(frame)
        return replace(chosen, notes=(f"Note that {lack}", *chosen.notes)) if lack else chosen

    return Remotes(
        targets, ssh=ssh, remote=arguments.remote, interval_s=interval_s, details=details, prepare=prepare, tell=say
    )


def one_host(arguments: argparse.Namespace) -> tuple[list[str], str]:
    """Return the ssh command and the host, for a command that accepts only one host."""
    if len(targets := _targets(arguments)) > 1:
        raise UserError(f"a PID is on one host, and {len(targets)} were named.")
    return _ssh(arguments), targets[0]


def _ssh(arguments: argparse.Namespace) -> list[str]:
    import shlex
    import shutil

    try:
        ssh = shlex.split("ssh" if arguments.ssh is None else arguments.ssh)
    except ValueError as error:
        raise UserError(f"--ssh: {str(error).lower()}.") from None
    if not ssh or not shutil.which(ssh[0]):
        raise UserError(f"there is no program {''.join(ssh[:1])!r}. Install OpenSSH's client, or give --ssh COMMAND.")
    return ssh


def _targets(arguments: argparse.Namespace) -> list[str]:
    from tuiwatch.collect.host_names import distinct, expand, hostfile_hosts
    from tuiwatch.system.files import read_text

    targets: list[str] = []
    source = "--hosts"
    try:
        for text in arguments.hosts:
            targets = distinct([*targets, *_at_least_one(expand(text))])
        for source in arguments.hostfile:
            targets = distinct([*targets, *_at_least_one(hostfile_hosts(read_text(source, _LARGEST_HOSTFILE_BYTES)))])
    except OSError as error:
        raise UserError(f"cannot read {source}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"{source}: {error}.") from None
    return targets


def _at_least_one(targets: list[str]) -> list[str]:
    if not targets:
        raise ValueError("it names no host")
    return targets
