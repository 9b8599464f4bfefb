"""This module words the model's values alike in every pane, and escapes users' text for Markdown and CSV."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial
from itertools import dropwhile
from typing import TypeVar

from tuiwatch.model.ending import CRASHES, Ending
from tuiwatch.model.frame import Owner, Process
from tuiwatch.model.job import Job
from tuiwatch.render.text import Row, clean, crop, labelled
from tuiwatch.units import UNKNOWN

_Figure = TypeVar("_Figure")
_PLAIN_ARGUMENT = re.compile(r"[^\s'\"]+")
_PYTHON = re.compile(r"^python[\d.]*t?(?: -[BEIOPsSu]+)*(?: -m)? (?!-)")
_PROGRAM_FOLDER = re.compile(r"(?:^python\S* |(?<!\S))/\S*/(?:bin|site-packages)/")
_OPTION = re.compile(r" (?=--[A-Za-z]|-[A-Za-z](?! /\S*(?:/bin/|\.py\b))|[\w.+]+=)")
_LONG_FOLDER = re.compile(r"(?<![^\s=])(?:/[^\s/]+){2,}(?=(?:/[^\s/]+){2})")
# This matches Markdown's own marks, and what GitHub would turn into a mention, a formula, an emoji or a link.
_MARKDOWN_MARKS = re.compile(r"[\\`*_\[\]<>|~#&@$!]|:(?=\S)|(?<=www)\.|^[-+=](?!\d)|(?<=\d)[.)](?= )")
_CRASH_CAUSES = {
    "SIGSEGV": "a segmentation fault in native code",
    "SIGBUS": "a bus error, as from a full /dev/shm or a mapped file that has changed",
    "SIGABRT": "native code aborted, and its log should say why",
    "SIGFPE": "an arithmetic fault in native code",
    "SIGILL": "native code used an instruction that this CPU lacks",
}
_ABRUPT_CAUSES = {
    "limit": "",
    "ram": ", perhaps for lack of RAM: the kernel's OOM killer has ended a process in its cgroup since the job began",
    "reboot": ", and the machine started again soon afterwards",
    "sigkill": ", with no exception, crash or SIGTERM. It probably got SIGKILL, or else native code exited",
    "unknown": ", with no exception or normal exit. It was killed, or it crashed: see its log",
}


@lru_cache(maxsize=1024, typed=True)
def known(value: object, unit: str = "") -> str:
    if value is None:
        return UNKNOWN
    return f"{value:.0f}{unit}" if isinstance(value, float) else f"{clean(str(value))}{unit}"


def phrase(template: str, figure: _Figure | None, write: Callable[[_Figure], str] = known) -> str | None:
    """Return the template with the figure written into its braces, or None if the figure is unknown."""
    return None if figure is None else template.format(write(figure))


def known_phrases(*phrases: str | None) -> str:
    """Join the phrases with commas, leaving out those that are None."""
    return ", ".join(filter(None, phrases))


def known_facts(*facts: tuple[str, object]) -> list[Row]:
    """Return a row for each label and value, leaving out those whose value is None."""
    return [labelled(label, value) for label, value in facts if value is not None]


def ending_words(job: Job, *, with_text: bool = True) -> str:
    """Finish a sentence that begins with the job's name. An error's own text is given only `with_text`."""
    ending = job.ending
    assert ending
    if ending.oom_killed:
        how = "was probably" if ending.oom_evidence == "cgroup" else "may have been"
        whose = "its cgroup's" if ending.oom_evidence == "cgroup" else "the machine's"
        who = how if ending.killed else f"failed because it lost a worker, which {how}"
        return f"{who} killed for lack of RAM: {whose} count of the kernel's OOM kills rose as it died."
    if ending.dismissed:
        return "was terminated by its own job."
    signal, handled = clean(ending.signal or ""), clean(ending.handled_signal or "")
    limit = " at its Slurm time limit" * job.met_time_limit
    if ending.killed and ending.signal in CRASHES:
        return f"crashed with {ending.signal}: {_CRASH_CAUSES[ending.signal]}."
    if ending.killed and signal:
        return f"was killed by {signal}{limit}{', as when its terminal closes' * (signal == 'SIGHUP')}."
    if ending.killed:
        return f"ended abruptly{limit}{_ABRUPT_CAUSES[_abrupt_kind(job, ending)]}."
    how = f" in its handler for {handled}{limit}" if handled else ""
    if ending.state == "ended":
        return f"ended{how} with {'no uncaught error' if ending.status is None else 'exit status 0'}."
    status = None if (ending.status, ending.error_type) == (1, "OutOfMemoryError") else ending.status
    how += f" with exit status {status}" if status else f" by {signal}" if signal else ""
    error = ending.error if with_text else ending.error_type
    is_telling = error and error not in ("SystemExit", f"SystemExit: {ending.status}")
    return f"failed{how}: {crop(clean(error[:1000]), 240)}" if error and (is_telling or not how) else f"failed{how}."


def _abrupt_kind(job: Job, ending: Ending) -> str:
    if job.met_time_limit:
        return "limit"
    if ending.oom_evidence or ending.before_reboot:
        return "ram" if ending.oom_evidence else "reboot"
    return "sigkill" if job.notices_crashes else "unknown"


def command_line(process: Process) -> str:
    words = (
        word if _PLAIN_ARGUMENT.fullmatch(word) or len(process.command) == 1 else f"'{word}'"
        for word in process.command
    )
    return " ".join(words) or UNKNOWN


def short_command(process: Process, longest: int = 300) -> str:
    """Return the command without its program's folder, which would crowd out the script's name."""
    if not process.command and process.foreign:
        return "(the host's PID)"
    if not process.command:
        return UNKNOWN
    program, *arguments = process.command[:longest]
    if " " not in program:
        program = program.rpartition("/")[2]
    return clean(" ".join([program, *arguments])[:longest])


@lru_cache(maxsize=1024)
def brief_command(command: tuple[str, ...], longest: int = 300) -> str:
    """Return the command without its environment's folders, and with the last two parts of its script's path."""
    text = short_command(Process(0, command=command), longest + 700) if command else ""
    head, *options = _OPTION.split(text, maxsplit=1)
    return " ".join([_LONG_FOLDER.sub("…", _PROGRAM_FOLDER.sub("", head)), *options])[:longest]


@lru_cache(maxsize=8)
def telling_commands(commands: frozenset[tuple[str, ...]]) -> dict[tuple[str, ...], str]:
    """Return each command without its interpreter, and without the options that all runs of its script share."""
    runs: dict[str, dict[tuple[str, ...], list[str]]] = {}
    for command in commands:
        script, _, rest = _PYTHON.sub("", brief_command(command, 4000)).partition(" ")
        runs.setdefault(script.rpartition("/")[2], {})[command] = [script, *_OPTION.split(rest)]
    told = {}
    for name, own in runs.items():
        shared = set.intersection(*map(set, own.values()))
        is_alone = all(shared.issuperset(parts) for parts in own.values())
        folders = set.intersection(*(set("/".join(parts).split("/")) for parts in own.values()))
        for command, (script, *options) in own.items():
            kept = [each for each in options if is_alone or each not in shared]
            lead = name if script in shared and script.startswith(("/", "…")) else script.removeprefix("…/")
            text = " ".join([lead, *["…"] * (kept != options and any(options)), *kept]).strip()
            told[command] = _LONG_FOLDER.sub(partial(_own_folders, folders), text)[:300]
    return told


def _own_folders(shared: set[str], path: re.Match[str]) -> str:
    """Return the path without the first folders that all runs of a script share."""
    return "/".join(["…", *dropwhile(shared.__contains__, path[0].split("/")[1:])])


def owner_words(owner: Owner, *, whole: bool = False) -> str:
    """Name a container, pod or Slurm job, as in `docker trainer`, `pod 3f2a9c1b-77d` or `slurm 4412`."""
    kind = (owner.runtime or owner.kind) if owner.kind == "container" else owner.kind
    number = owner.id if owner.kind == "slurm" or (whole and owner.kind == "pod") else owner.id[:12]
    if whole:
        extras = [each for each in (owner.name, owner.runtime) if each]
        return clean(f"{owner.kind} {number}" + (f" ({', '.join(extras)})" if extras else ""))
    return clean(f"{kind} {number if owner.kind == 'slurm' else owner.name or number}")


def escaped(text: str) -> str:
    return _MARKDOWN_MARKS.sub(lambda match: "\\" + match[0], clean(text))


def markdown_table(titles: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> str:
    """Return a Markdown table whose first `left` columns are aligned left, and the rest right."""
    rule = ["---" if place < left else "---:" for place in range(len(titles))]
    lines = [map(escaped, titles), rule, *(map(escaped, cells) for cells in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def as_text(name: str) -> str:
    """Mark a CSV cell as text if a spreadsheet would run it as a formula, or read it as a number or a date."""
    name = clean(name)
    return f"'{name}" if name.lstrip()[:1] in tuple("=+-@.0123456789") else name
