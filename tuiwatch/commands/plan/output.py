"""This module writes a plan as text or as JSON. Keys may be added to the JSON, and never changed."""

from dataclasses import asdict

from tuiwatch.analysis.layers import folded_names
from tuiwatch.commands.plan.results import Largest, Plan, Recipe, Serving, ServingChange, Training
from tuiwatch.model.job import Job
from tuiwatch.render.charts import bar
from tuiwatch.render.documents import SCHEMA, Document, fields, model_document
from tuiwatch.render.palette import METER
from tuiwatch.render.panes.layers import layer_map, layers_page
from tuiwatch.render.table import Column, table
from tuiwatch.render.text import BLANK, Row, plain_text, row, rule, wrap
from tuiwatch.units import count, mib, plural, size

_TITLES = {"peak": "Peak, MiB", "communication": "Buffers"}
_MOST_NAMES = 6


def _training_rows(training: Training, width: int) -> list[Row]:
    ranks = training.recipe.ranks
    trained = f"Input {'×'.join(map(str, training.input_shape))}, {count(training.trainable_parameters)} trained"
    return [
        rule("Training, estimated", width, row((f"on each of {ranks} GPUs" if ranks > 1 else "on one GPU", "dim"))),
        *wrap(f"{trained} parameters. Assumes {'; '.join(training.assumptions)}.", width),
        BLANK,
        *_stage_table(training, width),
        BLANK,
        *(wrap(_largest_words(training.largest, training.recipe), width) if training.largest else []),
        *wrap(_training_verdict(training), width),
        *_training_changes(training, width),
    ]


def _stage_table(training: Training, width: int) -> list[Row]:
    sizes = {stage: {"peak": parts.total, **asdict(parts)} for stage, parts in training.stages.items()}

    def column(part: str) -> Column[str]:
        mark = "≈" * (part == "peak")
        return Column(_TITLES.get(part, part.capitalize()), lambda stage: mark + mib(sizes[stage][part]))

    shown = [part for part in sizes["forward"] if part != "communication" or training.recipe.shard]
    return table([Column("Stage", str, left=True), *map(column, shown)], list(sizes), width)


def _largest_words(largest: Largest, recipe: Recipe) -> str:
    if not largest.value:
        return f"No --{largest.of} fits, not even 1. These figures are for {getattr(recipe, largest.of)}."
    why = ", which is all that the model takes" if largest.is_model_limit else ""
    return f"The largest --{largest.of} that fits is {largest.value}{why}."


def _training_verdict(training: Training) -> str:
    extras = (
        "PyTorch's cache, the CUDA context and NCCL" if training.nccl_bytes else "PyTorch's cache and the CUDA context"
    )
    needs = f"an estimated {size(training.peak_allocated_bytes)} of tensors, and {size(training.least_needed_bytes)}"
    needs += f" to {size(training.needed_bytes)} with {extras}"
    if training.verdict is None:
        return f"Training needs {needs}."
    verdict = "is tight" if training.verdict == "tight" else training.verdict
    text = f"Training {verdict}: it needs {needs}; {training.device} has {size(training.room_bytes)}."
    return text + " It may run, or run out of memory." * (training.verdict == "tight")


def _training_changes(training: Training, width: int) -> list[Row]:
    if not training.changes:
        return wrap("No change that was tried makes it fit.", width) if training.fits is False else []
    lines = (
        " ".join([f"{each.flags}: a peak of ≈{size(each.peak_allocated_bytes)}.", *each.notes])
        for each in training.changes
    )
    title = wrap("It would fit with any one of these, the least intrusive first:", width)
    return [BLANK, *title, *(each for line in lines for each in wrap(line, width, lead=("  ", "")))]


def serving_rows(serving: Serving, width: int) -> list[Row]:
    gpus = serving.options.tensor_parallel
    aside = f"on each of {gpus} GPUs" if gpus > 1 else "on one GPU"
    return [
        rule("Serving, estimated", width, row((aside, "dim"))),
        *wrap(_serving_assumptions(serving), width),
        *_serving_table(serving, width),
        *wrap(_serving_verdict(serving), width),
        *_serving_changes(serving, width),
        *(line for note in serving.notes for line in wrap(note, width, lead=("Note: ", "dim"))),
    ]


def _serving_assumptions(serving: Serving) -> str:
    options = serving.options
    cache = options.kv_dtype or "the model's type"
    graphs = "no CUDA graphs" if options.enforce_eager else "CUDA graphs (--enforce-eager has none)"
    share = "all" if options.gpu_utilization == 1 else f"{options.gpu_utilization:g}"
    return (
        f"Assumes vLLM {serving.vllm_version} with {share} of the GPU (--gpu-utilization), batches of up to "
        f"{options.batch_tokens:,} tokens (--batch-tokens) and {options.batch_requests:,} requests (--batch-requests), "
        f"{graphs}, and a KV cache in {cache} (--kv-dtype)."
    )


def _serving_table(serving: Serving, width: int) -> list[Row]:
    parts = {
        "weights": serving.weights_bytes,
        "activations": serving.activations_bytes,
        "CUDA graphs": serving.graphs_bytes,
        "NCCL and libraries" if serving.options.tensor_parallel > 1 else "libraries": serving.other_bytes,
        "context and margin": serving.margin_bytes,
    }
    if serving.kv_bytes and serving.requests:
        parts["KV cache"] = serving.kv_bytes
    else:
        parts["KV cache, one request"] = serving.request_bytes
    most = max(parts.values())
    columns: list[Column[str]] = [
        Column("Part", str, left=True),
        Column("Estimate, MiB", lambda part: f"≈{mib(parts[part])}"),
        Column("", draw=lambda part, room: bar([(parts[part], (METER, ""))], most, room, (" ", "")), least=4, most=40),
    ]
    return table(columns, [part for part in parts if parts[part]], width)


def _serving_verdict(serving: Serving) -> str:
    length = plural(serving.options.seq, "token")
    cache = f"A request's cache takes {size(serving.request_bytes)}."
    needs = f"request of {length} needs an estimated {size(serving.needed_bytes)}"
    if serving.requests is None:
        return f"One {needs}. {cache} No GPU was found, so a count of requests needs --gpus, such as --gpus 80GiB."
    part = "all" if serving.budget_bytes == serving.room_bytes else size(serving.budget_bytes)
    share = f"vLLM gets {part} of the GPU's {size(serving.room_bytes)}"
    if not serving.requests:
        return f"Serving does not fit: one {needs}, and {share}. {cache}"
    text = f"Serving {'is tight' if serving.verdict == 'tight' else 'fits'}: the cache holds "
    text += f"{plural(serving.requests, 'request')} of {length}, or {serving.tokens:,} tokens in all. {cache} {share}."
    if serving.requests > (serving.options.batch_requests or serving.requests):
        text += f" It runs no more than {serving.options.batch_requests:,} at once."
    return text


def _serving_changes(serving: Serving, width: int) -> list[Row]:
    if not serving.changes:
        return []
    lines = (wrap(_serving_change(change), width, lead=("  ", "")) for change in serving.changes)
    return [BLANK, *wrap("It would fit with any one of these:", width), *(line for each in lines for line in each)]


def _serving_change(change: ServingChange) -> str:
    requests = plural(change.requests, "request") + (", tight" if change.verdict == "tight" else "")
    return f"{change.flags}: {requests} ({size(change.weights_bytes)} of weights, {size(change.kv_bytes)} of cache)"


def plan_text(plan: Plan, width: int, ascii_only: bool = False) -> str:
    is_spread = len(plan.model.devices) > 1
    rows = layers_page(Job(0, 0, 0, models=(plan.model,)), width) if is_spread else layer_map([plan.model], width)
    rows += [BLANK, rule("Placement", width), *wrap(_placement_words(plan), width)]
    rows += [BLANK, *_training_rows(plan.training, width)] if plan.training else []
    rows += [BLANK, *serving_rows(plan.serving, width)] if plan.serving else []
    rows += [BLANK] if plan.notes else []
    rows += [line for note in plan.notes for line in wrap(note, width, lead=("Note: ", "dim"))]
    return plain_text(rows, width, ascii_only)


def _placement_words(plan: Plan) -> str:
    weights = f"{size(plan.model.bytes)} of weights" + (f" in {plan.quantization}" if plan.quantization else "")
    if plan.fits is None and plan.limits:
        return f"{weights}, which no single GPU holds."
    if plan.fits is None:
        return f"{weights}. No GPU was found, so placement needs --gpus, such as --gpus 2x24GiB."
    offered = sum(map(bool, plan.limits.values()))
    gpus = f"{plural(offered, 'GPU')} with {size(sum(plan.limits.values()))} of room"
    if plan.fits:
        gpus = gpus if len(plan.model.devices) >= offered else f"{len(plan.model.devices)} of the {gpus}"
        return f"Fits: {weights} on {gpus}. Nothing goes to the CPU. Activations and any KV cache come on top."
    names = folded_names(layer.name for layer in plan.model.layers if "cpu" in layer.devices)
    listed = ", ".join(names[:_MOST_NAMES]) + (", …" if len(names) > _MOST_NAMES else "")
    text = f"Does not fit: of {weights} on {gpus}, {size(plan.model.devices.get('cpu', 0))} would be offloaded"
    text += f" to the CPU: {listed}."
    if plan.model.bytes <= sum(plan.limits.values()):
        text += " accelerate splits no block, and keeps room on the first GPU to bring in the largest layer."
    return text


def plan_document(plan: Plan) -> Document:
    return {
        "schema": SCHEMA,
        "model": model_document(plan.model),
        "fits": plan.fits,
        "gpus": [{"device": device, "limit_bytes": limit} for device, limit in plan.limits.items()],
        "device_map": plan.device_map,
        "training": _training_document(plan.training) if plan.training else None,
        "serving": {"estimate": True, **asdict(plan.serving)} if plan.serving else None,
        "quantization": plan.quantization,
        "notes": list(plan.notes),
    }


def _training_document(training: Training) -> Document:
    return {
        "estimate": True,
        **{name: value for name, value in asdict(training.recipe).items() if name not in ("dtype", "quantize")},
        **fields(training, "peak_allocated_bytes context_bytes nccl_bytes cache_bytes needed_bytes least_needed_bytes"),
        **fields(training, "device room_bytes fits verdict input_shape trainable_parameters assumptions"),
        "largest": training.largest and training.largest.value,
        "largest_of": training.largest and training.largest.of,
        "stages": [
            {
                "name": name,
                "device": training.device,
                "peak_allocated_bytes": parts.total,
                "exact": False,
                "parts": {f"{part}_bytes": size for part, size in asdict(parts).items()},
            }
            for name, parts in training.stages.items()
        ],
        "changes": [asdict(change) for change in training.changes],
    }
