"""This module finds the stage that sets a device's peak, and the change that would lower that peak."""

from dataclasses import replace
from typing import NamedTuple

from tuiwatch.analysis.breakdown import peak_breakdown
from tuiwatch.model.holders import DeviceWhy, Why
from tuiwatch.model.job import Allocator, Job, Stage
from tuiwatch.units import MIB

_PASSES = ("forward", "backward")
_TRAINING = (*_PASSES, "optimizer")
_INFERENCE = ("eval", "generate")
# Advice must save this share of the peak, and this many bytes.
_WORTH_ADVICE, _LEAST_SAVING_BYTES = 0.15, 256 * MIB


class Advice(NamedTuple):
    text: str
    saves_bytes: int
    """The change lowers the peak by at most this much."""


def peak_stage(job: Job, device: Allocator) -> Stage | None:
    """Return the stage that is known to set the device's peak."""
    name = device.device
    # Nested stages tie, and the last peak event names the innermost.
    named = next((each.stage for each in reversed(job.events) if each.kind == "peak" and each.device == name), None)
    stages = (stage for stage in job.stages if stage.device == name and stage.peak_allocated_bytes)
    top = max(stages, key=lambda stage: (stage.peak_allocated_bytes, stage.name == named), default=None)
    if top and ((top.peak_allocated_bytes or 0) >= device.peak_allocated_bytes or (top.exact and top.name == named)):
        return top
    return None


def is_inference(stage: Stage) -> bool:
    return stage.name.partition(":")[0] in _INFERENCE


def training_bytes(job: Job, device: Allocator) -> int:
    """Return the most that training may have allocated, or 0 if the job has not trained."""
    return _highest(job, device, _TRAINING)


def _highest(job: Job, device: Allocator, names: tuple[str, ...]) -> int:
    stages = (stage for stage in job.stages if stage.device == device.device and stage.name in names)
    return max((stage.at_most_bytes or stage.peak_allocated_bytes or 0 for stage in stages), default=0)


def peak_advice(job: Job, device: Allocator) -> Advice | None:
    """Return the change that would lower the peak, unless it would save little or the facts are in doubt."""
    stage, parts, peak = peak_stage(job, device), peak_breakdown(device), device.peak_allocated_bytes
    # A peak that cudnn.benchmark's trials have made says nothing of the batch.
    if not (stage and stage.exact and parts) or device.needed_for_tensors_bytes < 0.9 * peak:
        return None
    can_halve = job.batches is not None and (job.batches.size or 0) > 1
    if is_inference(stage) and (training := training_bytes(job, device)):
        text, freed, floor = "Evaluate with a smaller batch", parts.activations, training
    elif is_inference(stage) and can_halve:
        text, freed, floor = "Halve the batch", parts.activations // 2, 0
    elif stage.name in _PASSES and can_halve and not job.is_starting:
        # With accumulation, the gradients of one half stay alive while the other half runs.
        weights = sum(model.parameters for model in job.models)
        trained = sum(model.trainable_parameters for model in job.models) / weights if weights else 1
        freed = parts.activations // 2 - max(0, int(trained * parts.parameters) - parts.gradients)
        text, floor = "Halve the batch and accumulate gradients", _highest(job, device, ("optimizer", *_INFERENCE))
    elif stage.name == "optimizer" and not job.is_starting:
        text, freed = "Give the optimizer fused=True, or failing that foreach=False", parts.activations
        floor = _highest(job, device, (*_PASSES, *_INFERENCE))
    else:
        return None
    saves_bytes = min(freed, peak - floor)
    return Advice(text, saves_bytes) if saves_bytes >= max(_WORTH_ADVICE * peak, _LEAST_SAVING_BYTES) else None


def with_job_peaks(why: Why, job: Job) -> Why:
    """Add each device's lifetime peak to an answer, so that what was traced is not taken for it."""

    def with_peak(traced: DeviceWhy) -> DeviceWhy:
        if (device := job.device(traced.device)) is None:
            return traced
        if (traced.peak_bytes or 0) > device.peak_allocated_bytes:
            return replace(traced, job_peak_bytes=traced.peak_bytes, job_peak_stage=traced.stage)
        stage = peak_stage(job, device)
        return replace(traced, job_peak_bytes=device.peak_allocated_bytes, job_peak_stage=stage.name if stage else None)

    return replace(why, devices=tuple(map(with_peak, why.devices)))
