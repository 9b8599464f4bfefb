"""The pages that open from the overview, each as long as it needs to be."""

from collections.abc import Sequence

from tuiwatch.analysis.findings import Finding
from tuiwatch.analysis.history import History
from tuiwatch.model.frame import Frame, Process
from tuiwatch.render.breakdown import breakdown_pane
from tuiwatch.render.findings import findings_pane
from tuiwatch.render.layers import layer_map
from tuiwatch.render.memory import counters_table, memory_pane
from tuiwatch.render.processes import budgets, hook_hint, process_facts
from tuiwatch.render.text import BLANK, Row, row, rule, wrap

_MIB = row(("MiB", "dim"))

KEYS = (
    ("q, Ctrl-C", "quit; jobs go on"),
    ("?, h", "this help"),
    ("↑ ↓, k j", "move or scroll; also PgUp, PgDn, Home and End"),
    ("Tab", "jump between the GPUs and the processes"),
    ("← →", "graph another device of the job"),
    ("Enter", "open the GPU or process"),
    ("Esc", "go back, or clear the filter, then the tags"),
    ("l", "layer map"),
    ("p", "the stage that peaks, OOMs and events"),
    ("r", "distributed jobs and their ranks"),
    ("f", "all findings"),
    ("u", "each user's totals"),
    ("t", "the process tree around the GPU processes"),
    ("e", "the process's environment, with secrets masked"),
    ("x", "tag or untag the process (●)"),
    ("K", "signal the tagged processes, or else the selected one; it asks first"),
    ("/", "filter by PID, user, container, pod, Slurm job or command"),
    (", .", "sort by the previous or next column"),
    ("Space", "pause"),
    ("s", "save a snapshot in the current directory"),
    ("Ctrl-Z", "suspend the monitor; Ctrl-L redraws it"),
)
_TREE_KEYS = (
    ("→, Enter", "open a range, a layer or a submodule; Enter also closes it"),
    ("←", "close it, or go to its parent"),
    ("/", "filter by name, down to single tensors"),
    (", .", "sort by the model's order or by size"),
    ("Kept", "activations held for backward; Transient is the most that a call adds"),
)
_SIGNAL_KEYS = (
    ("← →, 1 2 3", "choose INT, TERM or KILL"),
    ("y", "send it; a pasted y does not count"),
    ("n, Esc", "cancel"),
)
_TIME_KEYS = (
    ("[ ], { }", "a sample back or on; a minute. In a live monitor, these go into its history"),
    ("g, G, 0-9", "the start; the end, or live again; tenths of the way"),
    ("n, N", "the next or previous event; P, O, F: the next peak, OOM, finding"),
    ("< >, - +", "play slower or faster; zoom the graphs out or in"),
    ("m", "the next node of a recording"),
)
_TERMS = (
    ("Driver", "what nvidia-smi shows: reserved, plus the CUDA context and libraries"),
    ("Tensors", "allocated by PyTorch now; Peak is the most ever, between samples too"),
    ("Reserved", "allocated, plus PyTorch's cache (□ in a GPU's bar)"),
    ("▼ × ▾", "in a graph: a new peak, an OOM, a mark"),
    ("~", "a guess: the driver's figure was matched to the job by its size"),
    ("N/A", "unknown, which is not 0"),
)


def help_page(width: int) -> list[Row]:
    rows = []
    sections = (
        ("Keys", KEYS),
        ("History and replay", _TIME_KEYS),
        ("Terms", _TERMS),
        ("In the layer map", _TREE_KEYS),
        ("After K", _SIGNAL_KEYS),
    )
    for title, entries in sections:
        rows.append(rule(title, width))
        for name, meaning in entries:
            rows += wrap(meaning, width, lead=(f" {name:11}", "bold cyan"))
    return rows


def process_page(
    frame: Frame, process: Process, history: History, width: int, graph_height: int, found: Sequence[Finding] = ()
) -> list[Row]:
    job = process.job
    rows = [rule(f"PID {process.pid}", width), *process_facts(process, frame.time, width)]
    rows += findings_pane([each for each in found if each.pid == process.pid], width, with_pid=False)
    if job is None or not job.devices:
        rows += memory_pane(process, None, history, width, graph_height) if graph_height else []
        return rows + (layer_map(job.models, width) if job else [BLANK, *hook_hint(width)])
    rows += [rule("Allocator", width, _MIB), *counters_table(job, width), *budgets(job, width)]
    for device in job.devices if graph_height else ():
        if device.peak_reserved_bytes:
            rows += breakdown_pane(device, width)
            rows += memory_pane(process, device, history, width, graph_height)
    return rows + layer_map(job.models, width)


def no_layers_page(width: int) -> list[Row]:
    return [rule("Layers", width), row(("No model is watched yet.", "dim"))]
