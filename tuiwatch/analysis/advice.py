"""What to do about a job's memory, and how its code is pointed at."""

from tuiwatch.analysis.breakdown import breakdown
from tuiwatch.model.job import Allocator, Job, Place


def where(place: Place) -> str:
    return f"{place.file.rpartition('/')[2]}:{place.line}"


def defragment(job: Job) -> str:
    if job.expandable_segments:
        return "Free short-lived tensors before long-lived ones are made, or keep batch shapes constant."
    return "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."


def blames_eval(job: Job, stage: str | None) -> bool:
    """An evaluation with gradients on explains only what happens in one, under whatever name."""
    return job.eval_with_grad is not None and stage not in (None, "forward", "backward", "optimizer")


def use_less(job: Job, device: Allocator, stage: str | None, request_bytes: int = 0) -> str:
    """The one change that is likely to save most."""
    parts = breakdown(device)
    passing = parts.activations + request_bytes
    if blames_eval(job, stage):
        return "Evaluate under torch.no_grad()."
    if device.growth:
        return "Stop the leak: keep loss.item() or .detach(), not tensors with a graph."
    if stage == "eval":
        return "Use a smaller batch for evaluation."
    if stage == "optimizer" or parts.optimizer > max(passing, parts.parameters):
        return "Use an optimizer with less state (8-bit, Adafactor), or shard it with FSDP or ZeRO."
    if parts.parameters + parts.gradients > passing:
        return "Hold the weights in bf16 or quantized, or spread them over more GPUs."
    if stage in ("forward", "backward") or job.step:
        return "Use a smaller batch with gradient accumulation, or activation checkpointing."
    return "Hold less on the GPU at once: use a smaller batch, or load with map_location='cpu'."
