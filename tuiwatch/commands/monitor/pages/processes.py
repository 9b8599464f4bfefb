"""This module lays out the process tree, a process's environment, and the question before a signal is sent."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from tuiwatch.analysis.findings import Finding
from tuiwatch.collect.host.inspection import (
    SIGNALS,
    Environment,
    Identity,
    ProcessTree,
    RefusedError,
    Signal,
    TreeProcess,
    identify,
)
from tuiwatch.commands.monitor.pages.view import same_process
from tuiwatch.model.frame import Frame, Process
from tuiwatch.render.layout import Page, document, still
from tuiwatch.render.panes.findings import findings_page
from tuiwatch.render.panes.processes import GPU_MEMORY, driver_cell
from tuiwatch.render.table import Cell, Column, cursor_row, table
from tuiwatch.render.text import BLANK, IN_MIB, Row, clean, crop, row, rule, wrap
from tuiwatch.render.words import brief_command, known, owner_words, short_command
from tuiwatch.units import UNKNOWN, plural, ranges, short_ram_size

Reading = ProcessTree | Environment | str | None
"""A `Reading` is what was read for the open page, or the reason why nothing was, or None while it is being read."""

_GPU_PREFIXES = ("CUDA_", "NVIDIA_", "NCCL_", "PYTORCH_", "TORCH_", "CUBLAS_", "CUDNN_", "TORCHELASTIC_", "MASTER_")
_RANK_ENDINGS = ("_RANK", "_WORLD_SIZE", "_PROCID", "_LOCALID", "_GPUS")
_LONGEST_VALUE = 2000
_CHOICE_WIDTH = 10
_HOW_IDLE_IS_KNOWN = (
    "Ten idle minutes make a finding. The monitor knows of the time before it opened only from a running "
    "tuiwatch record whose files you can read."
)
_SIGNAL_MEANINGS = {
    "INT": "INT is Ctrl-C: Python raises KeyboardInterrupt, and cleans up.",
    "TERM": "TERM asks it to end. A job that handles this can save its work first.",
    "KILL": "KILL ends it at once. Nothing is saved, and its children may stay behind.",
}


Send = Callable[[Identity, Signal], None]


class Branch(NamedTuple):
    members: tuple[TreeProcess, ...]
    lasts: tuple[bool, ...]
    """This says, for each level below the root, whether the branch there is the last among its siblings."""


def branches(tree: ProcessTree, apart: Collection[int]) -> list[Branch]:
    """List the tree from the top. Leaves with one parent, user and command share a branch, unless in `apart`."""
    pids = {each.pid for each in tree.relatives}
    children: dict[int | None, list[TreeProcess]] = {}
    for each in tree.relatives:
        children.setdefault(each.parent if each.parent in pids else None, []).append(each)

    def below(parent: int | None) -> list[tuple[TreeProcess, ...]]:
        alike: dict[object, list[TreeProcess]] = {}
        for each in children.get(parent, []):
            alone = each.pid in apart or each.pid in children
            alike.setdefault(each.pid if alone else (each.user, each.command), []).append(each)
        return [tuple(group) for group in reversed(alike.values())]

    found = []
    waiting = [Branch(members, ()) for members in below(None)]
    while waiting:
        found.append(branch := waiting.pop())
        groups = below(branch.members[0].pid)
        waiting += [Branch(members, (*branch.lasts, place == 0)) for place, members in enumerate(groups)]
    return found


def process_tree_page(frame: Frame, reading: Reading, pid: int | None, width: int) -> tuple[list[Row], int]:
    """Return the page's rows, and the index of the selected process's row."""
    title = rule("Process tree", width, IN_MIB)
    if not isinstance(reading, ProcessTree):
        return [title, *_no_reading_rows(reading, width)], 0
    local = {each.pid: each for each in frame.processes if isinstance(identify(each), Identity)}
    shown = branches(reading, local)

    def gpus(branch: Branch) -> Cell:
        process = local.get(branch.members[0].pid)
        return (ranges(process.gpu_indices) or "-", "cyan") if process else ""

    def driver(branch: Branch) -> Cell:
        process = local.get(branch.members[0].pid)
        return driver_cell(process) if process else ""

    def command(branch: Branch, room: int) -> Row:
        first, count = branch.members[0], len(branch.members)
        words = brief_command(first.command) or UNKNOWN
        guides = _guides(branch, max(1, room // 5))
        return row((guides, "dim"), (f"×{count} " * (count > 1), "yellow"), (words, "bold" * (first.pid in local)))

    columns: list[Column[Branch]] = [
        Column("PID", lambda branch: str(branch.members[0].pid)),
        Column("User", lambda branch: known(branch.members[0].user), left=True, most=10, spare=2),
        Column("GPU", gpus, most=9, spare=1),
        Column(GPU_MEMORY, driver),
        Column("RSS", _rss, spare=3),
        Column("Command", draw=command, left=True, least=20),
    ]
    heading, *lines = table(columns, shown, width - 1)
    rows, cursor = [title, row(" ", *heading)] if shown else [title], 0
    for branch, spans in zip(shown, lines, strict=True):
        if branch.members[0].pid == pid and pid in local:
            cursor = len(rows)
        rows.append(cursor_row(spans, cursor == len(rows), width))
    if missing := len(frame.processes) - sum(branch.members[0].pid in local for branch in shown):
        note = f"Left out: {plural(missing, 'process')} that ended, or that cannot be seen from here."
        rows += [BLANK, *wrap(note, width, "dim", (" ", ""))]
    return rows, cursor


def _rss(branch: Branch) -> str:
    """Return the branch's RSS. Forks share pages, so their sum is marked as an upper bound."""
    return "≤" * (len(branch.members) > 1) + short_ram_size(sum(each.rss_bytes or 0 for each in branch.members))


def _guides(branch: Branch, most: int) -> str:
    if not branch.lasts:
        return ""
    *above, last = branch.lasts[-most:]
    guides = "".join("  " if ended else "│ " for ended in above) + ("└ " if last else "├ ")
    return "…" + guides if len(branch.lasts) > most else guides


def environment_page(process: Process, reading: Reading, width: int) -> list[Row]:
    rows = [rule(f"Environment of PID {process.pid}", width), row((" $ ", "dim"), short_command(process))]
    if not isinstance(reading, Environment):
        return rows + _no_reading_rows(reading, width)
    rows += wrap("As it started; later changes do not show. Secrets are masked as ***.", width, "dim", (" ", ""))
    variables = sorted(reading.variables, key=lambda pair: (pair[0] != "CUDA_VISIBLE_DEVICES", pair[0]))
    for title, about_gpus, style in (("GPUs and ranks", True, "bold cyan"), ("Others", False, "cyan")):
        own = [pair for pair in variables if _is_about_gpus(pair[0]) == about_gpus]
        rows += [BLANK, rule(title, width), *([] if own else [row((" None is set.", "dim"))])]
        for name, value in own:
            lead = f" {crop(clean(name), max(8, width * 2 // 3))}="
            rows += wrap(value[:_LONGEST_VALUE] + "…" * (len(value) > _LONGEST_VALUE), width, lead=(lead, style))
    return rows


def _is_about_gpus(name: str) -> bool:
    return name.startswith(_GPU_PREFIXES) or f"_{name}".endswith(_RANK_ENDINGS)


def _no_reading_rows(reading: Reading, width: int) -> list[Row]:
    if isinstance(reading, str):
        return [BLANK, *wrap(f"Not available: {reading}.", width, "yellow", (" ", ""))]
    return [BLANK, row((" Reading…", "dim"))]


def findings_and_doubts(found: Sequence[Finding], doubts: Sequence[str], width: int) -> list[Row]:
    """Return the page of findings, which says that nothing looks wrong only if nothing is in doubt."""
    rows = findings_page(found, width) if found or not doubts else [rule("Findings", width), row("None so far.")]
    if doubts:
        rows += [BLANK, rule("Not known yet", width)]
        rows += [spans for doubt in doubts for spans in wrap(doubt, width, lead=("? ", "bold"))]
        rows += wrap(_HOW_IDLE_IS_KNOWN, width, "dim")
    return rows


class SignalTarget(NamedTuple):
    process: Process
    refusal: str | None = None


class SignalRequest(NamedTuple):
    """A `SignalRequest` is a signal that awaits its confirmation, or that is `done`."""

    targets: tuple[SignalTarget, ...]
    signal: Signal = "TERM"
    done: bool = False


def signal_page(request: SignalRequest, width: int, most_height: int) -> Page:
    """Lay out the dialog, in which only the list of processes scrolls."""
    count = sum(target.refusal is None for target in request.targets)
    if request.done:
        title = f"Sent {request.signal} to {count} of {len(request.targets)}" if count else "No signal was sent"
    else:
        title = f"Send {request.signal} to {plural(count, 'process')}?"
    lines = [spans for target in request.targets for spans in _target_rows(target, request, width - 1)]
    choices = [] if request.done else _choices(request, width)
    return {
        "question": still([row((f" {title}", "bold yellow")), BLANK]),
        "body": document(lines, max(1, min(len(lines), most_height - len(choices) - 2))),
        "choices": still(choices)._replace(click=_clicked_choice),
    }


def _choices(request: SignalRequest, width: int) -> list[Row]:
    choices = [
        (f" {'●' if on else '○'} {number} {name}".ljust(_CHOICE_WIDTH), "bold reverse" if on else "")
        for number, name in enumerate(SIGNALS, 1)
        for on in [name == request.signal]
    ]
    return [BLANK, row(" ", *choices), *wrap(_SIGNAL_MEANINGS[request.signal], width, "dim", (" ", ""))]


def _clicked_choice(column: int, line: int) -> str | None:
    place = (column - 1) // _CHOICE_WIDTH
    return f"choose({place + 1})" if line == 1 and 0 <= place < len(SIGNALS) else None


def _target_rows(target: SignalTarget, request: SignalRequest, width: int) -> list[Row]:
    process = target.process
    facts = [crop(known(process.user), 16)]
    facts += [f"GPU {ranges(sorted([*process.gpu_indices, *process.hidden_gpus]))}"] if process.gpu_indices else []
    facts += [crop(owner_words(process.owner), 24)] if process.owner else []
    rows = [
        row(
            (f" PID {process.pid}", "bold"),
            f"  {'  '.join(facts)}  ",
            brief_command(process.command) or short_command(process),
        )
    ]
    if target.refusal is not None:
        lead = "   Not sent: " if request.done else "   Left out: "
        rows += wrap(f"{target.refusal}.", width, "red", (lead, "bold red"))
    elif request.done:
        rows.append(row((f"   Sent {request.signal}.", "green")))
    return rows


def request_for(processes: Sequence[Process], frame: Frame, listed: Sequence[Process]) -> SignalRequest:
    """Return a request whose targets are now fixed. `frame` must be the one that the user saw."""
    targets = tuple(_signal_target(each, frame, listed) for each in processes)
    return SignalRequest(targets, done=all(each.refusal for each in targets))


def send_to_targets(request: SignalRequest, send: Send) -> SignalRequest:
    return request._replace(targets=tuple(_sent(each, request.signal, send) for each in request.targets), done=True)


def _signal_target(chosen: Process, frame: Frame, listed: Sequence[Process]) -> SignalTarget:
    process = next((each for each in frame.processes if same_process(each, chosen)), None)
    if process is None:
        return SignalTarget(chosen, "it has ended, or has left the GPUs")
    identity = identify(process) if any(each.pid == process.pid for each in listed) else "the filter hides it"
    return SignalTarget(process, identity if isinstance(identity, str) else None)


def _sent(target: SignalTarget, name: Signal, send: Send) -> SignalTarget:
    identity = identify(target.process)
    if target.refusal is None and isinstance(identity, Identity):
        try:
            send(identity, name)
        except RefusedError as refusal:
            return target._replace(refusal=str(refusal))
    return target
