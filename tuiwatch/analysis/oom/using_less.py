"""For a job that simply needs too much: the one change that would make it fit."""

from tuiwatch.analysis.oom.shortage import Shortage
from tuiwatch.units import size

# What must always be on the card may take this much of it, and still leave room for a small batch.
_ROOM_AT_REST = 0.92
_SPREAD = "spread the model over more GPUs"


def use_less(shortage: Shortage) -> tuple[str, str]:
    """A name for what takes too much, and the advice."""
    seen, parts, room = shortage.seen, shortage.parts, _ROOM_AT_REST * shortage.limit
    weights, gradients, state, step = shortage.weights, shortage.gradients, shortage.state, shortage.for_this_step
    if shortage.shows("loading-checkpoint"):
        return "checkpoint", "Load the file with map_location='cpu', and move only what is needed to the GPU."
    if (shortage.shows("loading-model") and weights + shortage.request >= parts.kept) or weights > room:
        return "weights", _lighter_weights(shortage)
    if shortage.request > (shortage.device.total_bytes or shortage.limit):
        return "one-tensor", (
            "Work in chunks, tiles or smaller batches: this one request is larger than the card. "
            "If the inputs are small, check the line for a broadcast that you did not mean."
        )
    if shortage.trains and 2 * seen.weights.unoptimized_bytes >= seen.weights.gradient_bytes > 0:
        return "unfrozen", (
            "Freeze the weights that no optimizer updates, with requires_grad_(False), or run them under "
            "torch.no_grad(): they keep activations and gradients for nothing."
        )
    if weights + gradients + state > room:
        return _cheaper_training(shortage)
    at_rest = weights + gradients + state + parts.kept
    if parts.kept >= shortage.missing and parts.kept >= 0.1 * shortage.limit and (parts.kept > step or at_rest > room):
        return "kept", _keep_less(shortage)
    if shortage.stage == "optimizer":
        if state and seen.weights.state_bytes and weights + gradients + 1.5 * state > room:
            return "optimizer", "Make the optimizer with fused=True or foreach=False, so that its step copies less."
        return _cheaper_training(shortage)
    if shortage.stage is None and weights > (4 * step if shortage.steps else step):
        return "weights", _lighter_weights(shortage)
    advice = _smaller_step(shortage)
    if shortage.shows("resumes") and parts.kept >= max(shortage.missing, weights // 2):
        advice += f" {size(parts.kept)} stay between steps: if that is a loaded checkpoint, delete it first."
    return "step", advice


def _lighter_weights(shortage: Shortage) -> str:
    known = shortage.seen.weights
    halved = shortage.weights + shortage.request * shortage.shows("loading-model") - known.float32_bytes // 2
    several = f" There are {known.models} models: keep only the one in use on the GPU." * (known.models > 2)
    if 2 * known.float32_bytes > known.bytes and halved <= _ROOM_AT_REST * shortage.limit:
        return f"Halve the weights with bf16, casting them before or as they go to the GPU, or {_SPREAD}.{several}"
    return f"Quantize the weights to 8 or 4 bits, or {_SPREAD} (device_map='auto').{several}"


def _cheaper_training(shortage: Shortage) -> tuple[str, str]:
    needed = shortage.weights + shortage.gradients
    if needed > 0.85 * shortage.limit:
        advice = "Train fewer weights, with LoRA or by freezing layers, or shard them with FSDP or ZeRO."
        return "gradients", f"{advice} Weights and gradients alone need {size(needed)}, whatever the batch."
    kinds = "8-bit, Adafactor" if needed + shortage.state // 4 <= 0.85 * shortage.limit else "Adafactor, plain SGD"
    advice = f"Use an optimizer with less state ({kinds}), or shard it with FSDP or ZeRO."
    return "optimizer", advice + f" Its state needs {size(shortage.state)}, whatever the batch." * bool(shortage.state)


def _keep_less(shortage: Shortage) -> str:
    kept = shortage.parts.kept
    if shortage.shows("ddp") and kept < 1.5 * shortage.gradients:
        return "Give DistributedDataParallel gradient_as_bucket_view=True, so that it keeps no copy of the gradients."
    what = "a checkpoint (load it with map_location='cpu'), a data set" if shortage.shows("resumes") else "a data set"
    return (
        f"Delete or move to the CPU the {size(kept)} of tensors that stay between steps and belong to no model, "
        f"such as {what} or earlier outputs. Move one batch at a time to the GPU."
    )


def _smaller_step(shortage: Shortage) -> str:
    is_single = shortage.seen.batch_size == 1
    if shortage.trains:
        if is_single:
            return "Use activation checkpointing, or shorter or smaller inputs: the batch is already 1."
        if shortage.oom.circumstances and shortage.steps > 2 and not shortage.has_been_here:
            return (
                "Use a smaller batch, or limit the length of its samples. "
                f"This step needs more than any of the {shortage.steps:,} before it."
            )
        return "Use a smaller batch with gradient accumulation, or activation checkpointing."
    if shortage.shows("generating"):
        return "Generate with fewer beams or sequences at once, or from a shorter prompt. Avoid eager attention."
    if shortage.stage == "eval":
        if shortage.parts.gradients > shortage.for_this_step:
            return "Free the gradients before evaluation, with optimizer.zero_grad(set_to_none=True)."
        if is_single:
            return "Evaluate shorter or smaller inputs, or each in pieces: the batch is already 1."
        return "Use a smaller batch for evaluation."
    if shortage.parts.activations > 2 * shortage.request:
        return "Keep fewer tensors on the GPU: hold data and results on the CPU, and move one batch at a time."
    return "Work in chunks or smaller batches, and delete large tensors as soon as you are done with them."
