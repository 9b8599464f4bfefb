"""The layer map."""

from collections.abc import Sequence

from tuiwatch.analysis.folding import Fold, fold
from tuiwatch.model.layers import Layer, Model
from tuiwatch.render.charts import bar
from tuiwatch.render.table import Cell, Column, table
from tuiwatch.render.text import BLANK, Row, clean, row, rule
from tuiwatch.render.words import plural
from tuiwatch.units import MIB, count, mib, size

_DEVICE_STYLES = ("cyan", "green", "magenta", "blue")
_SHORT_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}


def device_style(device: str) -> str:
    number = device.partition(":")[2]
    return _DEVICE_STYLES[int(number[-2:]) % len(_DEVICE_STYLES)] if number.isdecimal() else "yellow"


def exact_mib(size_bytes: int) -> str:
    return "<0.01" if 0 < size_bytes < MIB / 200 else f"{size_bytes / MIB:.2f}"


def _name(group: Fold) -> str:
    return clean(group.name) + (f" ×{len(group.layers)}" if len(group.layers) > 1 else "")


def _device(layer: Layer) -> Cell:
    return clean("+".join(layer.devices)) or "-", device_style(next(iter(layer.devices), ""))


def _dtype(layer: Layer) -> str:
    return clean("+".join(_SHORT_DTYPES.get(dtype, dtype) for dtype in layer.dtypes))


def _trainable(layer: Layer) -> Cell:
    if layer.trainable_parameters >= layer.parameters:
        return "all" if layer.parameters else "-"
    return count(layer.trainable_parameters) if layer.trainable_parameters > 0 else ("frozen", "dim")


def _share(group: Fold, largest: int, room: int) -> Row:
    """A bar, or the word that matters more."""
    layer = group.first
    if layer.offloaded:
        return row(("offloaded", "bold yellow"))
    if layer.tied_to is not None and not layer.bytes:
        tied = f"tied to {clean(layer.tied_to)}"
        return row((tied if len(tied) <= room else "tied", "dim"))
    return bar([(group.bytes, ("■", device_style(next(iter(layer.devices), ""))))], largest, room, (" ", ""))


def layer_table(model: Model, width: int) -> list[Row]:
    folds = fold(model.layers)
    largest = max((group.bytes for group in folds), default=0)
    worded = any(group.first.offloaded for group in folds)
    parameters = "{:,}".format if width >= 76 else count
    columns: list[Column[Fold]] = [
        Column("Layer", _name, left=True, least=22 if width >= 56 else 16 if worded else 19, most=56, keep_end=True),
        Column("Type", lambda group: (clean(group.first.kind), "dim"), left=True, most=24, spare=6),
        Column("Device", lambda group: _device(group.first), left=True, most=20),
        Column("Dtype", lambda group: _dtype(group.first), left=True, most=14, spare=3),
        Column("Parameters" if width >= 76 else "Params", lambda group: parameters(group.parameters), spare=2),
        Column("Train", lambda group: _trainable(group.first), spare=4),
        Column("Each", lambda group: exact_mib(group.first.bytes) if len(group.layers) > 1 else "", spare=5),
        Column("MiB", lambda group: exact_mib(group.bytes) if width >= 56 else mib(group.bytes)),
        Column("", draw=lambda group, room: _share(group, largest, room), least=9 if worded else 4, most=40),
    ]
    return table(columns, folds, width)


def device_table(model: Model, width: int) -> list[Row]:
    totals = model.devices
    largest = max(totals.values(), default=0)

    def held(device: str) -> str:
        return plural(sum(device in layer.devices for layer in model.layers), "layer")

    def share(device: str, room: int) -> Row:
        return bar([(totals[device], ("■", device_style(device)))], largest, room, (" ", ""))

    columns: list[Column[str]] = [
        Column("Device", lambda device: (clean(device), device_style(device)), left=True),
        Column("Holds", held),
        Column("MiB", lambda device: exact_mib(totals[device])),
        Column("", draw=share, least=4, most=48),
    ]
    return table(columns, list(totals), width)


def model_total(model: Model) -> Row:
    counts = f"{model.parameters:,} parameters, {model.trainable_parameters:,} trainable, "
    return row(("Total ", "bold"), counts, (f"{exact_mib(model.bytes)} MiB", "bold"))


def layer_map(models: Sequence[Model], width: int) -> list[Row]:
    """Each model whole: its layers, its total, and what each device holds."""
    rows: list[Row] = []
    for model in models:
        rows += [BLANK] if rows else []
        rows += [rule(f"Layers, {clean(model.name)}", width), *layer_table(model, width), model_total(model)]
        rows += [BLANK, *device_table(model, width)] if len(model.devices) > 1 else []
    return rows


def layers_pane(models: Sequence[Model], width: int, height: int) -> list[Row]:
    """As much of the map as fits a corner of the overview."""
    rows: list[Row] = []
    for model in models:
        total = row((f"{count(model.parameters)}, {size(model.bytes)}", "dim"))
        rows += [rule(f"Layers, {clean(model.name)}", width, total), *layer_table(model, width)]
    if len(rows) > height > 1:
        rows[height - 1 :] = [row((f"… {len(rows) - height + 1} more: press l", "dim"))]
    return rows
