"""The options that name other hosts, and what the monitor, `snapshot` and `record` do with them.

Every local start imports this, so the rest is imported only where it is used.
"""

import argparse
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from tuiwatch.cli.errors import FAILED, UserError
from tuiwatch.cli.filters import selection_of
from tuiwatch.cli.output import emit, stdout_takes_colour

if TYPE_CHECKING:
    from tuiwatch.collect.remote import Remotes
    from tuiwatch.model.cluster import Cluster

_LARGEST_HOSTFILE_BYTES = 1 << 20
_FIRST_SCREEN_S = 0.5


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


def print_hosts(
    arguments: argparse.Namespace, *, width: int, ascii_only: bool, as_json: bool = False, output: str | None = None
) -> int:
    import json

    with _remotes(arguments, 1.0, details=True) as remotes:
        from tuiwatch.render.cluster import cluster_document, cluster_text

        nodes = remotes.wait()
    text = json.dumps(cluster_document(nodes), indent=2) + "\n" if as_json else cluster_text(nodes, width, ascii_only)
    emit(text, output)
    _require_an_answer(nodes)
    return 0


def watch_hosts(arguments: argparse.Namespace, save_snapshot: Callable[[str], str], *, ascii_only: bool) -> int:
    from tuiwatch.cli.recorder import Recorders
    from tuiwatch.tui.cluster import ClusterController
    from tuiwatch.tui.controller import Actions, Controller
    from tuiwatch.tui.monitor import run_monitor

    actions = Actions(save_snapshot, lambda _: None)
    screens = ClusterController(
        lambda: Controller(actions, ascii_only=ascii_only), save_snapshot, ascii_only=ascii_only
    )
    remotes = _remotes(arguments, arguments.interval)
    with ExitStack() as stack:
        recorders = None if arguments.record is None else stack.enter_context(closing(Recorders(arguments.record)))
        stack.enter_context(remotes).wait(_FIRST_SCREEN_S)

        def sample() -> "Cluster":
            return recorders.passing(remotes.sample()) if recorders else remotes.sample()

        # However slow the samples, a host that connects or fails shows within a second.
        return run_monitor(screens, sample, min(arguments.interval, 1.0), colour=stdout_takes_colour())


def record_hosts(arguments: argparse.Namespace, stopping: threading.Event) -> int:
    from tuiwatch.cli.progress import Progress
    from tuiwatch.cli.recorder import Recorders
    from tuiwatch.collect.remote.remotes import CONNECTING

    remotes, progress = _remotes(arguments, arguments.interval), Progress()
    failing: set[str] = set()
    with closing(Recorders(arguments.directory)) as recorders, remotes:
        progress.say(f"Recording into {arguments.directory}, a file a host. Ctrl-C stops.")
        end = None
        while True:
            recorders.passing(nodes := remotes.sample())
            for node in nodes:
                if node.error != CONNECTING and bool(node.error) != (node.target in failing):
                    failing ^= {node.target}
                    progress.say(f"{node.target}: {node.error or 'connected'}")
            # Logging in does not count toward the duration.
            if end is None and remotes.has_heard_all:
                end = time.monotonic() + arguments.duration
            if recorders.error or stopping.is_set() or (end is not None and time.monotonic() >= end):
                break
            stopping.wait(min(arguments.interval / 4, 0.25))
        recorders.passing(nodes := remotes.sample())
    if recorders.error:
        raise UserError(f"{recorders.error}.", FAILED)
    _require_an_answer(nodes)
    return 0


def _require_an_answer(nodes: "Cluster") -> None:
    if not any(node.frame for node in nodes):
        from tuiwatch.render.text import clean

        raise UserError(clean(f"no host answered. {nodes[0].target}: {nodes[0].error}"), FAILED)


def _remotes(arguments: argparse.Namespace, interval_s: float, *, details: bool = False) -> "Remotes":
    import shlex
    import shutil

    from tuiwatch.collect.remote import Remotes

    targets = _targets(arguments)
    try:
        ssh = shlex.split("ssh" if arguments.ssh is None else arguments.ssh)
    except ValueError as error:
        raise UserError(f"--ssh: {str(error).lower()}.") from None
    if not ssh or not shutil.which(ssh[0]):
        raise UserError(f"there is no program {''.join(ssh[:1])!r}. Install OpenSSH's client, or give --ssh COMMAND.")
    prepare = selection_of(arguments).apply
    return Remotes(targets, ssh=ssh, remote=arguments.remote, interval_s=interval_s, details=details, prepare=prepare)


def _targets(arguments: argparse.Namespace) -> list[str]:
    from tuiwatch.collect.remote.names import distinct, expand, hostfile_hosts
    from tuiwatch.files import read_text

    targets: list[str] = []
    source = "--hosts"
    try:
        for text in arguments.hosts:
            targets = distinct([*targets, *_some(expand(text))])
        for source in arguments.hostfile:
            targets = distinct([*targets, *_some(hostfile_hosts(read_text(source, _LARGEST_HOSTFILE_BYTES)))])
    except OSError as error:
        raise UserError(f"cannot read {source}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"{source}: {error}.") from None
    return targets


def _some(targets: list[str]) -> list[str]:
    if not targets:
        raise ValueError("it names no host")
    return targets
