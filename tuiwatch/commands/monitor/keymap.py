"""This module lists every key, and draws the help page. The bindings, footer and palette come from the same list."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from tuiwatch.render.panes.processes import GPU_MEMORY
from tuiwatch.render.text import BESIDE_GAP, Row, beside, rule, wrap

FAR = 1 << 30
"""A move by this many lines reaches the end of any list."""

_LABELS = {
    "up": "↑",
    "down": "↓",
    "left": "←",
    "right": "→",
    "shift+left": "Shift-←",
    "shift+right": "Shift-→",
    "escape": "Esc",
    "pageup": "PgUp",
    "pagedown": "PgDn",
    "shift+tab": "Shift-Tab",
    "comma": ",",
}

Section = tuple[str, Sequence[tuple[str, str]]]
"""A `Section` of the help page has a title, and names with their meanings."""

_TWO_COLUMNS_WIDTH = 130
_TERMS = (
    ("Hook", "the part of tuiwatch inside your job; tuiwatch run adds it"),
    ("Stage", "a part of the loop: forward, backward, optimizer, eval or generate"),
    ("Allocated", "memory that tensors use now; the Tensors column"),
    ("Peak", "the most ever allocated, even between two samples"),
    ("High", "the most allocated in the step or stage that why has traced"),
    ("Cache", "freed memory that PyTorch keeps to reuse (grey, or ▬, in a bar)"),
    ("Reserved", "all that PyTorch has taken from the GPU: allocated + cache"),
    ("Outside", "memory that is not PyTorch's: the CUDA context, libraries"),
    (GPU_MEMORY, "what nvidia-smi shows for a process: reserved + outside"),
    ("Cap", "a limit that the job has set on its own GPU memory"),
    ("OOM", "an out-of-memory error"),
    ("kept", "in a bar: other tensors that stay from step to step"),
    ("Kept", "of a layer: the activations that it saves for backward"),
    ("Transient", "of a layer: the most memory that one call of it adds"),
    ("▼ × ▾", "in a graph: a new peak, an OOM, a mark"),
    ("~", "a guess: the driver's figure was matched to the job by its size"),
    ("FREE", "a sound GPU with no job, no load and no memory in use"),
    ("Idle", "the process has run no kernel for at least this long"),
    ("N/A", "unknown, which is not 0"),
)


class Key(NamedTuple):
    names: str
    """These are Textual's names for the key, with spaces between them."""
    action: str
    """This is the Textual action to run. `{}` in it stands for the name that was pressed."""
    meaning: str
    hint: str = ""
    """This is the key's word in the footer. A key without one is never shown there."""
    needs: str = ""
    """Unless the screen's `facts` include this, the key passes to its next entry."""
    suits: str = ""
    """Unless the screen's `facts` include this, the footer and the palette leave the key out."""

    @property
    def label(self) -> str:
        names = self.names.split()
        return f"{names[0]}-{names[-1]}" if names[0].isdecimal() else " ".join(map(_label, names))

    @property
    def short_label(self) -> str:
        first = self.names.split()[0]
        return first if len(first) == 1 else _label(first).lower().replace("ctrl-", "^")

    @property
    def first_action(self) -> str:
        return self.action.format(self.names.split()[0])


class KeyGroup(NamedTuple):
    title: str
    keys: tuple[Key, ...]


Keymap = tuple[KeyGroup, ...]
"""A `Keymap` holds a screen's groups of keys. Of two entries for one key, the earlier is tried first."""

GENERAL = KeyGroup(
    "On every page",
    (
        Key("q", "app.quit", "quit; your jobs keep running", "quit"),
        Key("? h", "open('help')", "this help", "help"),
        Key("ctrl+p", "palette", "find a command or a theme by its name", "menu"),
    ),
)
COMMON = KeyGroup(
    GENERAL.title,
    (
        Key("escape", "back", "go back", "back", needs="earlier page"),
        Key("up k", "move(-1)", "move or scroll up"),
        Key("down j", "move(1)", "move or scroll down"),
        Key("pageup", "page(-1)", "a page up"),
        Key("pagedown", "page(1)", "a page down"),
        Key("home", f"move(-{FAR})", "to the top"),
        Key("end", f"move({FAR})", "to the bottom"),
    ),
)
TOOLS = KeyGroup(
    GENERAL.title,
    (
        Key("f", "open('findings')", "all findings", "findings"),
        Key("J", "open('jobs')", "your running and past jobs, and their reports", "jobs", suits="live"),
        Key("s", "snapshot", "save a snapshot in the current directory", "snapshot"),
        Key("space", "pause", "pause or resume the screen", "pause"),
    ),
)
APP = KeyGroup(
    GENERAL.title,
    (
        Key("ctrl+l", "app.redraw", "redraw the screen"),
        Key("ctrl+z", "app.to_shell", "suspend the monitor"),
        Key("ctrl+c", "app.quit", "quit, also while typing"),
    ),
)
"""These are bound to the app, so they also work in the filter and the palette."""
FILTER = KeyGroup(
    "In the filter",
    (
        Key("enter", "keep_filter", "keep it", "keep", needs="typing"),
        Key("escape", "drop_filter", "clear it", "clear", needs="typing"),
        Key("up", "move_in_filter(-1)", "the previous match", needs="typing"),
        Key("down", "move_in_filter(1)", "the next match", needs="typing"),
    ),
)
_FILTER_KEY = Key("/", "filter", "filter this page by word or !word, processes by gpu:3, user:NAME, type:C", "filter")
_SEARCH = KeyGroup(GENERAL.title, (_FILTER_KEY,))
MATCHES = KeyGroup(
    FILTER.title,
    (
        Key("escape", "search('')", "clear the page's filter", "unfilter", needs="search"),
        Key("up k", "next_match(-1)", "the previous match", needs="matches"),
        Key("down j", "next_match(1)", "the next match", needs="matches"),
        *FILTER.keys,
    ),
)
CLEARING = KeyGroup(
    "GPUs and processes",
    (
        Key("escape", "clear_filter", "clear the filter", "unfilter", needs="filter"),
        Key("escape", "untag", "untag every process", "untag", needs="tags"),
    ),
)
SELECTION = KeyGroup(
    CLEARING.title,
    (
        Key("enter", "enter", "details of the GPU or process", "details", suits="overview"),
        Key(
            "w",
            "open_process('why')",
            "why: the lines that make the peak, and the variables that hold memory",
            "why",
            suits="can ask",
        ),
        Key("l", "open_process('layers')", "layer map", "layers", suits="job"),
        Key("p", "open_process('peaks')", "peaks by stage, OOMs and events", "peaks", suits="job"),
        Key(
            "K", "signal", "kill or signal the tagged processes, or this one; it asks first", "signal", suits="signals"
        ),
        _FILTER_KEY,
    ),
)
LISTS = KeyGroup(
    CLEARING.title,
    (
        Key("tab shift+tab", "other_list", "jump between the GPUs and the processes", "processes", suits="gpu"),
        Key("right", "device(1)", "graph the job's next device", "device", needs="devices"),
        Key("left", "device(-1)", "graph the job's previous device", needs="devices"),
        Key(".", "sort(1)", "sort by the next column", "sort"),
        Key("comma", "sort(-1)", "sort by the previous column"),
        Key("z", "maximise", "maximise the list with the cursor, or restore it", "zoom"),
        Key("R I", "reverse", "reverse the order"),
        Key("right shift+right", "shift(1)", "scroll the commands to the right"),
        Key("left shift+left", "shift(-1)", "scroll the commands to the left"),
        Key("d", "hide('details')", "hide or show the details under the lists"),
        Key("D", "hide('gpus')", "hide or show the GPUs"),
        Key("!", "hide('findings')", "hide or show the findings"),
    ),
)
INSPECTION = KeyGroup(
    CLEARING.title,
    (
        Key("x", "tag", "tag or untag the process (●)", "tag", suits="process"),
        Key(
            "S",
            "open_process('stacks')",
            "stacks: where its threads, or its job's ranks, are",
            "stacks",
            suits="process",
        ),
        Key("t", "open_process('tree')", "process tree", "tree", suits="process"),
        Key("e", "open_process('environment')", "environment, with secrets masked", "env", suits="process"),
        Key("u", "open('users')", "each user's totals", "users"),
        Key("r", "ranks", "distributed jobs and their ranks"),
    ),
)
TIME = KeyGroup(
    "History and replay",
    (
        Key("space", "play", "pause", "pause", needs="playing"),
        Key("space", "play", "resume playing", "play", needs="past"),
        Key("n", "travel('n')", "the next event", "event", needs="past"),
        Key("[", "rewind('[')", "back one sample; this also works while live", "earlier", suits="past"),
        Key("]", "travel(']')", "forward one sample", "later", needs="past"),
        Key("G", "travel('G')", "the end, or live again", needs="past"),
        Key("{", "rewind('{{')", "back one minute"),
        Key("}", "travel('}}')", "forward one minute", needs="past"),
        Key("g", "rewind('g')", "the start"),
        Key("0 1 2 3 4 5 6 7 8 9", "travel('{}')", "jump to 10%, 20% and so on", needs="past"),
        Key("N", "rewind('N')", "the previous event"),
        Key("P", "travel('P')", "the next peak", needs="past"),
        Key("O", "travel('O')", "the next OOM", needs="past"),
        Key("F", "travel('F')", "the next finding", needs="past"),
        Key(">", "travel('>')", "play faster", "faster", needs="past"),
        Key("<", "travel('<')", "play slower", needs="past"),
        Key("-", "rewind('-')", "zoom the graphs out"),
        Key("+ =", "travel('+')", "zoom the graphs in", needs="past"),
        Key("m", "travel('m')", "the next host of a recording", needs="past"),
    ),
)
LAYERS = KeyGroup(
    "In the layer map",
    (
        Key("escape", "clear_layer_filter", "clear its filter", "unfilter", needs="layer filter"),
        Key("right", "tree_key('right')", "open a range, a layer or a submodule", "open", needs="layers"),
        Key("left", "tree_key('left')", "close it, or go to its parent", "close", needs="layers"),
        Key("enter", "toggle_layer", "open or close it", needs="layers"),
        Key("/", "filter_layers", "filter by name, down to single tensors", "filter", needs="layers"),
        Key(". comma", "sort_layers", "sort by size, or in the model's order", "sort", needs="layers"),
    ),
)
WHY = KeyGroup(
    "After w or S",
    (
        Key("right", "open_line(True)", "open the library's frames beneath a line", "open", needs="answer"),
        Key("left", "open_line(False)", "close them", "close", needs="answer"),
        Key("enter", "open_line", "open or close them", needs="answer"),
        Key("tab", "next_stage(1)", "trace the next stage, the peak's first", "stage", needs="stages"),
        Key("shift+tab", "next_stage(-1)", "trace the previous stage", needs="stages"),
    ),
)
AGAIN = KeyGroup("After w or S", (Key("a", "ask_again", "ask again", "again"),))
JOBS = KeyGroup(
    "After J",
    (
        Key("enter", "report", "the job's report", "report", needs="listed job"),
        Key("enter", "full_report", "in a report on an OOM: all that is known", "--full", needs="short report"),
    ),
)
SIGNAL = KeyGroup(
    "After K",
    (
        Key("y", "send", "send it; a pasted y does not count", "send", needs="question"),
        Key("escape n", "cancel", "cancel", "cancel", needs="question"),
        Key("right tab", "next_signal(1)", "the next signal", "signal", needs="question"),
        Key("left shift+tab", "next_signal(-1)", "the previous signal", needs="question"),
        Key("1 2 3", "choose({})", "INT, TERM or KILL", needs="question"),
    ),
)
CLUSTER = KeyGroup(
    "Hosts and ranks",
    (
        Key("enter", "enter", "open a host, a job or a rank", "open", needs="list"),
        Key("tab", "other_list", "jump between the hosts and the jobs", "hosts/jobs", needs="two lists"),
        Key("S", "stacks", "stacks: where each rank is", "stacks", needs="ranks"),
        Key("right", "rank(1)", "the next rank", needs="ranks"),
        Key("left", "rank(-1)", "the previous rank", needs="ranks"),
    ),
)

OVERVIEW_KEYS: Keymap = (FILTER, GENERAL, CLEARING, COMMON, SELECTION, TIME, LISTS, INSPECTION, TOOLS)
HOST_KEYS: Keymap = (GENERAL, MATCHES, COMMON, SELECTION, TIME, INSPECTION, TOOLS)
LAYER_KEYS: Keymap = (FILTER, GENERAL, LAYERS, *HOST_KEYS[1:])
WHY_KEYS: Keymap = (GENERAL, WHY, AGAIN, *HOST_KEYS[1:])
STACK_KEYS: Keymap = (GENERAL, AGAIN, *HOST_KEYS[1:])
CLUSTER_KEYS: Keymap = (GENERAL, MATCHES, COMMON, CLUSTER, _SEARCH, TIME, TOOLS)
CLUSTER_STACK_KEYS: Keymap = (GENERAL, AGAIN, *CLUSTER_KEYS[1:])
# Under a past job, a hint of findings would seem to offer that job's own.
_TOOLS_UNDER_JOBS = TOOLS._replace(keys=tuple(key if key.names == "s" else key._replace(hint="") for key in TOOLS.keys))
JOB_KEYS: Keymap = (GENERAL, MATCHES, COMMON, JOBS, _SEARCH, _TOOLS_UNDER_JOBS)
SIGNAL_KEYS: Keymap = (SIGNAL, COMMON, KeyGroup(GENERAL.title, GENERAL.keys[:1]))
_IN_HELP = (
    SELECTION,
    INSPECTION,
    LISTS,
    CLEARING,
    GENERAL,
    COMMON,
    TOOLS,
    APP,
    TIME,
    LAYERS,
    WHY,
    AGAIN,
    JOBS,
    SIGNAL,
    CLUSTER,
    FILTER,
)


def is_enabled(key: Key, facts: Collection[str]) -> bool:
    """Tell whether the key works now. While a filter is being typed, only the filter's keys do."""
    return key.needs == "typing" if "typing" in facts else not key.needs or key.needs in facts


def offered(keymap: Keymap, facts: Collection[str]) -> Iterator[Key]:
    """Yield the keys that apply now, each with the meaning that it has now."""
    taken: set[str] = set()
    for key in (key for group in keymap for key in group.keys if is_enabled(key, facts)):
        free = [name for name in key.names.split() if name not in taken]
        taken.update(free)
        if free and (not key.suits or key.suits in facts):
            yield key._replace(names=" ".join(free))


def help_sections(first: KeyGroup | None = None) -> list[tuple[str, list[tuple[str, str]]]]:
    sections: dict[str, list[tuple[str, str]]] = {first.title: []} if first else {}
    for group in _IN_HELP:
        sections.setdefault(group.title, []).extend((key.label, key.meaning) for key in group.keys)
    return list(sections.items())


def _label(name: str) -> str:
    return name if len(name) == 1 else _LABELS.get(name) or name.title().replace("+", "-")


def help_page(keys: Sequence[Section], width: int) -> list[Row]:
    sections = [*keys, ("Terms", _TERMS)]
    if width < _TWO_COLUMNS_WIDTH:
        return [spans for section in sections for spans in _section(section, width)]
    half = (width - BESIDE_GAP) // 2
    blocks = [_section(section, half) for section in sections]
    total, left, right = sum(map(len, blocks)), list[Row](), list[Row]()
    for block in blocks:
        (right if right or 2 * len(left) + len(block) > total else left).extend(block)
    return beside(left, half, right)


def _section(section: Section, width: int) -> list[Row]:
    title, entries = section
    lines = (wrap(meaning, width, lead=(f" {name:14} ", "bold cyan")) for name, meaning in entries)
    return [rule(title, width), *(spans for own in lines for spans in own)]
