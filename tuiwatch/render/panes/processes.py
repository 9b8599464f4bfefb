"""This module filters and sorts the processes, and draws their table, one process's facts, and each user's totals."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

from tuiwatch.analysis.selection import UserTotal, on_gpus
from tuiwatch.model.frame import Frame, HostMemory, Process
from tuiwatch.model.job import Job
from tuiwatch.render.search import matches
from tuiwatch.render.table import Cell, Column, Layout, table
from tuiwatch.render.text import IN_MIB, Row, clean, flow, labelled, row, row_width, rule, wrap
from tuiwatch.render.words import (
    brief_command,
    command_line,
    ending_words,
    known,
    known_facts,
    known_phrases,
    owner_words,
    phrase,
    short_command,
    telling_commands,
)
from tuiwatch.units import (
    GIB,
    UNKNOWN,
    clock,
    duration,
    mib,
    plural,
    ram_size,
    ranges,
    rate,
    short_ram_size,
    short_size,
    size,
)

GPU_MEMORY = "GPU mem"
"""Every table has this heading for nvidia-smi's figure."""
_GPUS = re.compile(r"gpu:\d[\d,-]*")
_COMMAND_SHOWN = 300
_IDLE_SHOWN_S = 10
"""A shorter pause is part of a healthy job's work."""
_FOREIGN = "This PID is the host's, and cannot be looked up in this container. Run tuiwatch on the host to see it."
_GUESSED = "A guess: the driver gives the host's PIDs, so its figures were matched to this job by their size."


class Sort(NamedTuple):
    heading: str
    key: Callable[[Process], Any]


def sm_percent(process: Process) -> int | None:
    return max((use.sm_percent for use in process.gpus if use.sm_percent is not None), default=None)


def kinds(process: Process) -> str:
    if len(process.gpus) == 1 and "+" not in process.gpus[0].kind:
        return process.gpus[0].kind
    return "+".join(sorted({kind for use in process.gpus for kind in use.kind.split("+")}))


def counter(process: Process, name: str) -> int | None:
    """Return the named counter, summed over the process's devices, or None if it has no device."""
    return sum(map(getattr, devices, repeat(name))) if (devices := process.devices) else None


def _unknown_last(text: str | None) -> tuple[bool, str | None]:
    return text is None, text


CYCLED_SORTS = {
    "memory": Sort(GPU_MEMORY, lambda process: (process.job is None, -(process.used_bytes or 0))),
    "sm": Sort("SM", lambda process: -(sm_percent(process) or 0)),
    "cpu": Sort("CPU", lambda process: -(process.cpu_percent or 0)),
    "rss": Sort("RSS", lambda process: -(process.rss_bytes or 0)),
    "age": Sort("Age", lambda process: process.started or float("inf")),
    "command": Sort("Command", short_command),
    "pid": Sort("PID", lambda process: process.pid),
    "user": Sort("User", lambda process: _unknown_last(process.user)),
    "gpu": Sort("GPU", lambda process: (not process.gpu_indices, process.gpu_indices)),
}
"""The keys `.` and `,` step through these sorts. The other sorts' columns are not always shown."""
SORTS = CYCLED_SORTS | {
    "tensors": Sort("Tensors", lambda process: -(counter(process, "allocated_bytes") or 0)),
    "peak": Sort("Peak", lambda process: -(counter(process, "peak_allocated_bytes") or 0)),
    "stage": Sort("Stage", lambda process: _unknown_last(process.job.stage if process.job else None)),
    "step": Sort("Step", lambda process: -((process.job.step if process.job else 0) or 0)),
    "owner": Sort("Runs in", lambda process: _unknown_last(owner_words(process.owner) if process.owner else None)),
    "type": Sort("Type", kinds),
}
DEFAULT_SORT = "memory"
"""This sort puts hooked jobs first."""


def listed(frame: Frame, sort: str = DEFAULT_SORT, search: str = "", *, reverse: bool = False) -> list[Process]:
    """Return the processes that match every word of `search`, sorted, with those that have ended last."""
    processes = filtered(frame, search).processes
    ordered = sorted(processes, key=SORTS[sort].key, reverse=reverse)
    ended = [each for each in ordered if each.job and each.has_ended]
    return [each for each in ordered if not each.has_ended] + ended if ended else ordered


def filtered(frame: Frame, search: str) -> Frame:
    """Return the frame with the processes that match. After `gpu:`, they have only their figures on those GPUs."""
    if not (words := search.casefold().split()):
        return frame
    words = [word for word in words if word.lstrip("!") not in ("gpu:", "user:", "type:")]  # These are half typed.
    processes = [each for each in frame.processes if matches(words, partial(_matches, each))]
    shown = {each.pid for each in processes}
    in_use = {use.index for each in frame.processes if each.pid not in shown for use in each.gpus if use.computes}
    if chosen := " ".join(filter(_GPUS.fullmatch, words)):
        processes = [on_gpus(each, _named_gpus(each, chosen)) for each in processes]
    return replace(frame, processes=tuple(processes), gpus_of_hidden=(*frame.gpus_of_hidden, *in_use))


def _named_gpus(process: Process, words: str) -> list[int]:
    spans = [(int(first), int(last or first)) for first, last in re.findall(r"(\d+)(?:-(\d+))?", words)]
    return [index for index in process.gpu_indices if any(first <= index <= last for first, last in spans)]


def _matches(process: Process, word: str) -> bool:
    if word.startswith("type:"):
        own = set(kinds(process).casefold().split("+"))
        return any(own.issuperset(each.strip("+").split("+")) for each in word.removeprefix("type:").split(",") if each)
    if word.startswith("user:"):
        return (process.user or "").casefold() in filter(None, word.removeprefix("user:").split(","))
    if _GPUS.fullmatch(word):
        return bool(_named_gpus(process, word))
    owner = f"{owner_words(process.owner, whole=True)} {process.owner.id}" if process.owner else ""
    return (
        word in " ".join([str(process.pid), process.user or "", owner, process.cwd or "", *process.command]).casefold()
    )


def _age(process: Process, now: float) -> str | None:
    now = process.job.ending.time if process.job and process.job.ending else now
    return None if process.started is None else _in_minutes(now - process.started)


def _in_minutes(seconds: float) -> str:
    """Write a time that keeps growing. After a minute it has no seconds, so that a list of processes stands still."""
    return f"{seconds // 60:.0f}m" if 60 <= seconds < 3600 else duration(max(0, int(seconds)))


def _idle(process: Process, now: float, least_s: float = _IDLE_SHOWN_S) -> str | None:
    """Return the least time for which the process has run no kernel, or None if it is at work or may be."""
    since = process.quiet_since or process.idle_since
    return None if since is None or now - since < least_s else _in_minutes(now - since)


def _idle_cell(process: Process, now: float) -> Cell:
    if idle := _idle(process, now):
        return f"≥{idle}", "yellow" if process.idle_since else ""
    return None if process.gpus and sm_percent(process) is None else ("-", "dim")


def idle_doubts(frame: Frame) -> list[str]:
    """Return a sentence for each large process that may have been idle for longer than has been seen."""
    doubts = []
    for process in frame.processes:
        if (process.used_bytes or 0) >= GIB and process.idle_since is None and "G" not in kinds(process):
            holds = f"PID {process.pid} ({known(process.user)}) holds {size(process.used_bytes)}"
            if idle := _idle(process, frame.time, 0):
                doubts.append(f"{holds}, and has run nothing for at least {idle}.")
            elif not sm_percent(process) and process.job is None:
                doubts.append(f"{holds}, and the driver does not say whether it is at work.")
    return doubts


def _folder(process: Process) -> Cell:
    """Return the working directory, with `~` for its user's home."""
    if process.cwd is None:
        return None
    rest = f"{process.cwd}/".removeprefix(f"/home/{process.user}/")
    return clean(process.cwd if rest.startswith("/") else f"~/{rest}"[:-1]), "dim"


def _counter(process: Process, name: str, style: str) -> Cell:
    unknown = UNKNOWN if process.outside or (process.job and process.hidden_gpus) else "-"
    return (unknown, "dim") if (held := counter(process, name)) is None else (mib(held), style)


def _stage(process: Process) -> Cell:
    if process.job and process.job.ending:
        state = process.job.state
        return state.ljust(9), "dim" if state == "ended" else "bold red"
    if process.hook_error:
        return "no data".ljust(9), "red"
    return (
        (clean(process.job.stage).ljust(9), "magenta") if process.job and process.job.stage else ("-".ljust(9), "dim")
    )


def _step(process: Process) -> Cell:
    return str(process.job.step) if process.job and process.job.step is not None else ("-", "dim")


def driver_cell(process: Process) -> Cell:
    if process.gpus and process.used_bytes is None and not process.guessed:
        return None
    return "~" * process.guessed + mib(process.used_bytes) if process.gpus else ("-", "dim")


def _owner(process: Process) -> Cell:
    return (owner_words(process.owner), "blue") if process.owner else ("-", "dim")


def _command(process: Process, shift: int) -> Cell:
    if not (process.command or process.foreign or shift):
        return None
    whose = "(the host's PID) " * bool(process.foreign and process.command)
    brief = "" if shift else brief_command(process.command)
    text = whose + (brief or short_command(process, _COMMAND_SHOWN + shift))
    return "…" + text[shift + 1 :] if shift else text, "dim" * process.foreign


def process_layout(
    processes: Sequence[Process], now: float, width: int, sort: str = "", shift: int = 0
) -> Layout[Process]:
    """Lay out the table. The column named `sort` is never dropped for room, and `shift` scrolls the commands."""

    def column(title: str, cell: Callable[[Process], Cell], spare: int, **options: Any) -> Column[Process]:
        options["steady"] = not shift and title not in ("Age", "Idle")  # Those two depend on the time too.
        options.setdefault("if_known", title != sort)
        return Column(title, cell, spare=0 if title == sort else spare, **options)

    def telling(process: Process) -> str:
        if shift or process.foreign or not process.command:
            return (_command(process, shift) or (UNKNOWN,))[0]
        return telling_commands(commands).get(process.command) or brief_command(process.command)

    commands = frozenset(process.command for process in processes)
    idle = [column("Idle", lambda process: _idle_cell(process, now), 3, room=7)]
    # Counters that cannot be read stay as N/A, because a note under the table says how to get them.
    counted = [
        column("Tensors", lambda process: _counter(process, "allocated_bytes", "cyan"), 2, if_known=False),
        column("Peak", lambda process: _counter(process, "peak_allocated_bytes", "yellow"), 3, if_known=False),
    ]
    hooked = [column("Stage", _stage, 5, left=True, most=12), column("Step", _step, 6)]
    owned = [column("Runs in", _owner, 4, left=True, least=12, most=28)]
    has_jobs = any(process.job or process.hook_error for process in processes)
    has_counters = any(process.devices or (process.outside and process.hidden_gpus) for process in processes)
    # The commands keep their width as they scroll, so that the other columns stand still.
    unshifted = max((len(brief_command(process.command)) for process in processes), default=0) if shift else 0
    least = 20 if has_jobs else 28
    columns = [
        column("PID", lambda process: str(process.pid), 0),
        column("User", lambda process: phrase("{}", process.user), 4, left=True, most=10),
        *(owned if any(process.owner for process in processes) else []),
        column("GPU", lambda process: ranges(process.gpu_indices) or "-", 1, most=9),
        column("Type", lambda process: clean(kinds(process)) or "-", 12, left=True),
        column(GPU_MEMORY, driver_cell, 0, if_known=True),
        *(counted if has_jobs or has_counters else []),
        *(hooked if has_jobs else []),
        column("SM", lambda process: phrase("{}%", sm_percent(process)), 7, room=4),
        column("CPU", lambda process: phrase("{}%", process.cpu_percent), 8, room=4),
        column("RSS", lambda process: phrase("{}", process.rss_bytes, short_ram_size), 9, room=5),
        column("Age", lambda process: _age(process, now), 11, room=5),
        *(idle if any(_idle(process, now) for process in processes) else []),
        column("Directory", _folder, 10, left=True, least=12, most=28, keep_end=True),
        column("Command", partial(_command, shift=shift), 0, left=True, least=least, room=unshifted, shorter=telling),
    ]
    return Layout(columns, processes, width)


def process_facts(process: Process, now: float, width: int) -> list[Row]:
    """Draw all the facts of a process that the table may have had no room for."""
    job = process.job
    facts = known_facts(
        ("user", process.user),
        ("age", _age(process, now)),
        ("idle", phrase("for at least {}", _idle(process, now))),
        ("CPU", phrase("{}%", process.cpu_percent)),
        ("RSS", phrase("{}", process.rss_bytes, ram_size)),
    )
    facts += _ram_facts(process.host_memory) if process.host_memory else []
    facts += [labelled("in", owner_words(process.owner, whole=True))] if process.owner else []
    facts += job_facts(process)
    mark = "~" * process.guessed
    figures = (
        known_phrases(phrase("{} MiB", use.used_bytes, mib), phrase("SM {}%", use.sm_percent), f"type {use.kind}")
        for use in process.gpus
    )
    uses = [labelled(f"GPU {use.index}", mark + text) for use, text in zip(process.gpus, figures, strict=True)]
    command = wrap(command_line(process)[:4000], width, lead=("$ ", "dim"))
    if not process.command:
        command = [] if process.foreign else wrap("Its command cannot be read from here.", width, "dim")
    command += wrap(process.cwd, width, lead=("in ", "dim")) if process.cwd else []
    if job and (ending := job.ending):
        style = "dim" if ending.state == "ended" else "red"
        command += wrap(f"At {clock(ending.time)} it {ending_words(job)}", width, style)
    doubts = wrap(_FOREIGN, width, "dim", ("* ", "dim")) if process.foreign else []
    doubts += wrap(_GUESSED, width, "dim", ("~ ", "dim")) if process.guessed else []
    if process.outside and process.outside.error:
        doubts[:0] = wrap(f"Tensors, cache and peak are N/A: {process.outside.error}.", width, "yellow", ("* ", "dim"))
    return [*command, *flow(facts, width), *flow(uses, width, "   "), *doubts, *hook_notes(process, width)]


def _ram_facts(memory: HostMemory) -> list[Row]:
    bound = "" if memory.exact else "at most "
    workers = f" with {plural(memory.workers, 'worker')}" if memory.workers else ""
    facts = [labelled("RAM", f"{bound}{ram_size(memory.bytes)}{workers}")]
    if limit := memory.limit:
        facts.append(labelled(f"{clean(limit.kind)} RAM", f"{ram_size(limit.used_bytes)} of {ram_size(limit.bytes)}"))
    return facts


def job_facts(process: Process) -> list[Row]:
    shown: list[tuple[str, object]] = [("rank", process.rank)]
    if job := process.job:
        shown += [("step", job.step), ("stage", job.stage)]
        if pace := job.pace:
            rates = (("samples/s", pace.samples_per_s), ("tokens/s", pace.tokens_per_s))
            shown.append(("step time", None if pace.step_s is None else duration(pace.step_s)))
            shown += [(label, rate(value)) for label, value in rates if value is not None]
            shown.append(("hook to first step", duration(pace.first_step_time - job.started)))
        shown.append(("torch", job.torch_version))
    return known_facts(*shown)


def budgets(job: Job, width: int) -> list[Row]:
    told = (device.budget for device in job.devices if device.budget)
    return [spans for budget in told for spans in wrap(budget, width, lead=("Budget ", "dim"))]


def batch_estimate(job: Job, width: int) -> list[Row]:
    from tuiwatch.analysis.oom.need import batch_that_fits  # Only a hooked job needs this slow import.

    if not (job.batches and (fits := batch_that_fits(job))):
        return []
    text = f"{job.batches.size} now. An estimated {fits} would fit on a GPU that the job has to itself"
    text += ", within its cap" * any(device.cap_bytes for device in job.devices)
    text += ", at the longest input so far" * job.batches.varies
    peaks = {each.name: each.peak_allocated_bytes or 0 for each in job.stages}
    text += ", if evaluation's batch grows with it" * (peaks.get("eval", 0) > peaks.get("backward", 0) > 0)
    return wrap(text + ".", width, lead=("Batch ", "dim"))


def hook_notes(process: Process, width: int) -> list[Row]:
    rows = wrap(process.hook_error, width, "red", ("! ", "bold red")) if process.hook_error else []
    for note in process.job.notes if process.job else ():
        rows += wrap(note, width, "dim", ("* ", "dim"))
    return rows


def hook_hint(width: int) -> list[Row]:
    return [
        *wrap("To see its stages, layers and variables, start it with", width, "dim"),
        row(("  tuiwatch run COMMAND", "cyan")),
        *wrap("or add to its script:", width, "dim"),
        row(("  import tuiwatch", "cyan")),
        row(("  tuiwatch.watch(model, optimizer)", "cyan")),
    ]


def users_pane(totals: Sequence[UserTotal], width: int, filter_words: str = "") -> list[Row]:
    columns: list[Column[UserTotal]] = [
        Column("User", lambda total: known(total.user), left=True, least=8, most=32),
        Column("Processes", lambda total: str(total.processes), spare=2),
        Column("On GPU", lambda total: ranges(total.gpus) or "-", spare=1, most=24),
        Column(GPU_MEMORY, lambda total: (_bound(total) + mib(total.used_bytes), "cyan")),
        Column("CPU", lambda total: phrase("{}%", total.cpu_percent), spare=3, if_known=True),
        Column("RSS", _total_rss, spare=4, if_known=True),
    ]
    nobody = "No process matches." if filter_words else "No process is using a GPU."
    rows = table(columns, totals, width - 1) if totals else [row((nobody, "dim"))]
    return [rule(f"Users{filter_words}", width, IN_MIB), *(row(" ", *spans) for spans in rows)]


def users_line(totals: Sequence[UserTotal], width: int) -> Row:
    items = [row(known(each.user), (f" {_bound(each)}{short_size(each.used_bytes)}", "cyan")) for each in totals]
    lead = row((" By user", "dim"))
    first, *rest = flow([lead, *items], width)
    more = row(("  … u for all", "dim"))
    return flow([lead, *items], width - row_width(more))[0] + more if rest else first


def _total_rss(total: UserTotal) -> Cell:
    return phrase("≤{}" if total.rss_bytes and not total.rss_exact else "{}", total.rss_bytes, short_ram_size)


def _bound(total: UserTotal) -> str:
    return "" if total.exact or total.used_bytes is None else "≥"
