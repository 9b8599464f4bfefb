"""This module draws the table of a model's layers, its totals, and the layers that each device holds."""

from collections.abc import Callable, Iterable, Sequence

from tuiwatch.analysis.layers import LayerNode, TreeLine, cached_by_identity, folded_names, forest
from tuiwatch.model.job import Job
from tuiwatch.model.layers import Layer, Model
from tuiwatch.render.charts import bar
from tuiwatch.render.palette import METER, WEIGHTS
from tuiwatch.render.panes.layer_map import NEXT_RUN_HINT, layer_strips, short_name
from tuiwatch.render.table import Cell, Column, Layout, table
from tuiwatch.render.text import BLANK, IN_MIB, Row, cells, clean, row, row_width, rule, wrap
from tuiwatch.units import count, exact_count, exact_mib, mib, plural, shape_text

SHORT_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}
_BESIDE_WEIGHTS: tuple[tuple[str, Callable[[Layer], int | None], int], ...] = (
    ("Grads", lambda layer: layer.gradient_bytes or None, 4),
    ("Optim", lambda layer: layer.optimizer_bytes or None, 3),
    ("Kept", lambda layer: layer.kept_bytes, 1),
    ("Transient", lambda layer: layer.transient_bytes, 2),
)
_MOST_FOOTNOTES = 6
_MOST_MAP_ROWS = 200


def split_text(layer: Layer) -> str:
    return ", ".join(f"{clean(device)} {exact_mib(held)}" for device, held in layer.devices.items()) + " MiB"


def dtype_text(layer: Layer) -> str:
    return clean("+".join(SHORT_DTYPES.get(dtype, dtype) for dtype in layer.dtypes))


def _name(line: TreeLine, in_tree: bool) -> str:
    node = line.node
    name = clean(node.figures.name) + (f" ×{len(node.members)}" if node.members else "")
    return " " * line.depth + ("- " if line.is_open else "+ " if node.opens else "  ") + name if in_tree else name


def _devices_text(devices: Iterable[str]) -> str:
    """Name the devices briefly, as in `cuda:0,1+cpu`."""
    numbers: dict[str, list[str]] = {}
    for device in devices:
        kind, colon, number = device.partition(":")
        numbers.setdefault(kind + colon, []).append(number)
    return clean("+".join(kind + ",".join(each) for kind, each in numbers.items()))


def _device(node: LayerNode) -> Cell:
    tensors = [node.tensor] if node.tensor else (node.members[0] if node.members else node).tensors[:1]
    devices = list(node.figures.devices) or [tensor.device for tensor in tensors]
    return _devices_text(devices) or "-"


def _trainable(layer: Layer) -> Cell:
    if layer.trainable_parameters >= layer.parameters:
        return "all" if layer.parameters else "-"
    return count(layer.trainable_parameters) if layer.trainable_parameters > 0 else ("frozen", "dim")


def _remark(node: LayerNode, largest: int, room: int) -> Row:
    """Return the fullest remark on the layer that fits, or else a tensor's shape or a bar of its size."""
    layer = node.figures
    shape = row((shape_text(node.tensor.shape), "dim")) if node.tensor else ()
    if layer.offloaded:
        words, style = ["offloaded"], "bold yellow"
    elif layer.tied_to is not None:
        partly = "partly " if layer.bytes else ""
        words, style = [f"{partly}tied to {clean(layer.tied_to)}", f"{partly}tied", "tied"], "magenta"
    elif node.only_buffers:
        label = "buffer" if node.tensor else "buffers"
        words, style = [f"{label} {exact_mib(layer.buffer_bytes)} MiB", label], "blue"
    elif len(layer.devices) > 1:
        words, style = [split_text(layer), "split"], "dim"
    else:
        # A bar would give the smallest layer a whole cell.
        shown_bytes = layer.bytes if 2 * layer.bytes * room >= largest else 0
        return shape or bar([(shown_bytes, (METER, WEIGHTS[1]))], largest, room, (" ", ""))
    forms = [row(*shape, " ", (each, style)) for each in words if shape] + [row((each, style)) for each in words]
    return next((form for form in forms if row_width(form) <= room), forms[-1])


def layer_layout(nodes: Sequence[LayerNode], width: int, in_tree: bool = False, deep: bool = False) -> Layout[TreeLine]:
    """Size the columns by the top level, whose figures are longest. `deep` adds room for tensors' names."""
    tops = [TreeLine(("", ""), node) for node in nodes]
    layers = [node.figures for node in nodes]
    largest = max((layer.bytes for layer in layers), default=0)
    worded = any(each.offloaded or each.tied_to for each in layers) or any(node.only_buffers for node in nodes)
    frozen = any(layer.trainable_parameters < layer.parameters for layer in layers)
    extras = [extra for extra in _BESIDE_WEIGHTS if any(extra[1](layer) is not None for layer in layers)]
    mixed = any(len(layer.dtypes) > 1 for layer in layers)
    exact = width >= 76 + 9 * len(extras) + 7 * mixed + 30 * deep
    parameters = exact_count if exact else count
    sized = exact_mib if width >= 56 else mib

    def amount(read: Callable[[Layer], int | None]) -> Callable[[TreeLine], Cell]:
        return lambda line: "" if (held := read(line.node.figures)) is None else sized(held)

    def weights(line: TreeLine) -> Cell:
        layer = line.node.figures
        return ("-", "dim") if line.node.only_buffers or (layer.tied_to and not layer.bytes) else sized(layer.bytes)

    def each(line: TreeLine) -> str:
        return exact_mib(line.node.members[0].figures.bytes) if line.node.members else ""

    longest = max((cells(_name(line, in_tree)) for line in tops), default=0)
    least = (30 if deep else 22 + 2 * in_tree) if width >= 56 else 16 if worded else 19
    columns: list[Column[TreeLine]] = [
        Column(
            "  Layer" if in_tree else "Layer",
            lambda line: _name(line, in_tree),
            left=True,
            least=least,
            most=56,
            keep_end=True,
            indented=in_tree,
            room=max(longest + 1, 38) if deep else 0,
        ),
        Column("Type", lambda line: (clean(line.node.figures.kind), "dim"), left=True, most=24, spare=12),
        Column("Device", lambda line: _device(line.node), left=True, most=20),
        Column("Dtype", lambda line: dtype_text(line.node.figures), left=True, most=20, spare=7),
        Column(
            "Parameters" if exact else "Params",
            lambda line: parameters(line.node.figures.parameters) if line.node.figures.parameters else ("-", "dim"),
            spare=5,
            room=7 * deep,
        ),
        Column(
            "Train", lambda line: _trainable(line.node.figures), spare=6 if frozen else 11, room=7 * (deep and frozen)
        ),
        *([Column("Each", each, spare=10)] if deep or any(node.members for node in nodes) else []),
        Column("Weights" if extras else "MiB", weights),
        *(Column(title, amount(read), spare=spare) for title, read, spare in extras),
        Column(
            "",
            draw=lambda line, room: _remark(line.node, largest, room),
            least=12 if deep else 9 if worded else 5,
            most=40,
            spare=0 if worded or deep or not extras else 9,
        ),
    ]
    return Layout(columns, tops, width)


def _device_rows(model: Model, width: int) -> list[Row]:
    totals = model.devices
    layers = [layer for layer in model.layers if layer.devices]
    most = max(12, width * 3 // 5)

    def held(device: str) -> str:
        names = [layer.name for layer in layers if device in layer.devices]
        ranges = [short_name(name) for name in folded_names(names)]
        forms = (", ".join(ranges), f"{ranges[0]} … {ranges[-1]}, {len(names)} in all")
        return next((form for form in forms if cells(form) <= most), plural(len(names), "layer"))

    columns: list[Column[str]] = [
        Column("Device", clean, left=True),
        Column("Holds", held, left=True, most=most),
        Column("MiB", lambda device: exact_mib(totals[device])),
    ]
    return table(columns, list(totals), width)


def layer_map(models: Sequence[Model], width: int) -> list[Row]:
    """Draw each model's layers, its total, and what each device holds."""
    return list(_cached_map(tuple(models), width))


def layers_page(job: Job, width: int) -> list[Row]:
    """Draw a job's map above its tables."""
    hint = NEXT_RUN_HINT if job.ending else "In the monitor, l measures them."
    return [*layer_strips(job, width, _MOST_MAP_ROWS, hint), *layer_map(job.models, width)]


def model_title(model: Model) -> str:
    return f"Layers, {clean(model.name)}"


def model_foot(model: Model, nodes: Sequence[LayerNode], width: int) -> list[Row]:
    """Draw what stands below a model's layers: its total and its notes."""
    rows = [_total(model, width), *_footnotes(nodes, width)]
    return rows + (wrap(model.note, width, "yellow") if model.note else [])


@cached_by_identity(16)
def _cached_map(models: Sequence[Model], width: int) -> list[Row]:
    rows: list[Row] = []
    for model, nodes in zip(models, forest(models), strict=True):
        rows += [BLANK] if rows else []
        rows += [rule(model_title(model), width, IN_MIB), *layer_layout(nodes, width).rows()]
        rows += model_foot(model, nodes, width)
        rows += [BLANK, *_device_rows(model, width)] if len(model.devices) > 1 else []
    return rows


def _total(model: Model, width: int) -> Row:
    whole, trainable = model.parameters, model.trainable_parameters
    buffer_bytes = sum(layer.buffer_bytes for layer in model.layers)
    buffers = row((f", buffers {exact_mib(buffer_bytes)}", "dim")) if buffer_bytes else BLANK
    weights = f"{exact_mib(model.bytes)} MiB", "bold"
    share = "all" if trainable == whole > 0 else exact_count(trainable)
    full = row(("Total ", "bold"), f"{exact_count(whole)} parameters, {share} trainable, ", weights)
    short = row(("Total ", "bold"), f"{count(whole)} parameters, ", weights)
    return next((form for form in (full + buffers, full) if row_width(form) <= width), short)


def _footnotes(nodes: Sequence[LayerNode], width: int) -> list[Row]:
    """Say which layers are tied or split, since a narrow last column has no room to."""
    notes = []
    for layer in (node.figures for node in nodes):
        if layer.tied_to is not None:
            notes.append(
                f"{layer.name} is {'partly ' if layer.bytes else ''}tied to {layer.tied_to}, and counted there."
            )
        if len(layer.devices) > 1:
            notes.append(f"{layer.name} is split: {split_text(layer)}.")
    if len(notes) > _MOST_FOOTNOTES:
        notes[_MOST_FOOTNOTES - 1 :] = [f"… and {len(notes) - _MOST_FOOTNOTES + 1} more that are tied or split."]
    return [spans for note in notes for spans in wrap(note, width, "dim")]
