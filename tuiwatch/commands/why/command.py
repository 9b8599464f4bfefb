"""Say which lines make a job's peak, and which variables hold its memory.

A hooked job needs no restart: it records its next whole step, and then stops.
FILE is a snapshot from torch.cuda.memory._dump_snapshot, and needs no torch."""

import argparse
import os
import queue
import threading
from collections.abc import Callable

from tuiwatch.cli.console import say
from tuiwatch.cli.options import add_output, parse_count
from tuiwatch.cli.output import emit, json_text, needs_ascii
from tuiwatch.cli.selection import add_hosts, names_hosts, one_host
from tuiwatch.commands.why.asking import only_hooked_pid, request_layers, why_of_job
from tuiwatch.commands.why.output import USUAL_LINES, why_document, why_text
from tuiwatch.commands.why.snapshot_file import why_of_file
from tuiwatch.errors import FAILED, UserError
from tuiwatch.model.holders import Why
from tuiwatch.system.files import write_all
from tuiwatch.wire.jobs import LONGEST_STAGE, Reply, reply_line

EXAMPLES = """\
  tuiwatch why 4242                 the next step of a hooked job
  tuiwatch why 4242 --stage eval    its next evaluation, whenever that comes
  tuiwatch why 4242 --hosts node3   a job on another host
  tuiwatch why snapshot.pickle      a file that PyTorch wrote"""


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="PID | FILE", nargs="?", help="by default, the only hooked job")
    add("--stage", metavar="NAME", type=_stage, help="wait for this stage, and trace it")
    add(
        "--top",
        metavar="N",
        type=parse_count,
        help=f"lines and variables to list (default: {USUAL_LINES}; in JSON, all)",
    )
    add("--stream", type=lambda text: bytes.fromhex(text).decode(), help=argparse.SUPPRESS)
    add("--measure-layers", action="store_true", help=argparse.SUPPRESS)
    add_output(parser)
    add_hosts(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.stream is not None:
        return _stream(_pid(arguments.source), arguments.stream or None, arguments.measure_layers)
    why = _answer(arguments)
    if arguments.json:
        emit(json_text(why_document(why, arguments.top)), arguments.output)
    else:
        emit(why_text(why, arguments.width, arguments.top or USUAL_LINES, needs_ascii(arguments)), arguments.output)
    return 0


def _answer(arguments: argparse.Namespace) -> Why:
    source, stage = arguments.source, arguments.stage
    if names_hosts(arguments):
        return _from_host(arguments, _pid(source), _status_printer(stage))
    if source is None or (source.isascii() and source.isdecimal()):
        return why_of_job(only_hooked_pid() if source is None else _pid(source), stage, _status_printer(stage))
    if stage:
        raise UserError("--stage needs a running job: a snapshot file has no stages.")
    return why_of_file(source)


def _status_printer(stage: str | None) -> Callable[[str], None]:
    """Return what tells each status once. A wait for a stage may never end, so that is told even to a pipe."""
    told: set[str] = set()

    def tell(status: str) -> None:
        if status not in told and (stage or os.isatty(2)):
            told.add(status)
            say(status)

    return tell


def _from_host(arguments: argparse.Namespace, pid: int, tell: Callable[[str], None]) -> Why:
    from tuiwatch.commands.why.asking import Asker

    replies: queue.Queue[Reply] = queue.Queue()
    ssh, target = one_host(arguments)
    cancel = Asker(target, ssh, arguments.remote).why(pid, replies.put, arguments.stage)
    try:
        while (reply := replies.get()).status:
            tell(reply.status)
    finally:
        cancel()
    if reply.answer is None:
        raise UserError(f"{target}: {reply.refusal}", FAILED)
    return reply.answer


def _stream(pid: int, stage: str | None, measures_layers: bool) -> int:
    """Write replies for a monitor, or a `why` on another host. When that closes our input, the trace ends."""

    def leave_with_the_viewer() -> None:
        while os.read(0, 4096):
            pass
        os._exit(0)

    threading.Thread(target=leave_with_the_viewer, daemon=True).start()
    try:
        if measures_layers:
            request_layers(pid)
            last = Reply()
        else:
            last = Reply(answer=why_of_job(pid, stage, lambda status: write_all(1, reply_line(Reply(status)))))
    except UserError as error:
        last = Reply(refusal=str(error))
    write_all(1, reply_line(last))
    return 0


def _pid(text: str | None) -> int:
    if not (text and text.isascii() and text.isdecimal() and len(text) < 10 and int(text)):
        raise UserError(f"expected the PID of a job, not {(text or '')[:80]!r}.")
    return int(text)


def _stage(text: str) -> str:
    if not 0 < len(text) <= LONGEST_STAGE:
        raise argparse.ArgumentTypeError(f"expected a stage's name, such as eval, of up to {LONGEST_STAGE} characters")
    return text
