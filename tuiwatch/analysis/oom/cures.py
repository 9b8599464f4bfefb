"""This module finds the changes with which a step that is simply too large would fit.

Each change is arithmetic on the step's `Need`. One is offered only if it saves enough, alone or with others, and never
if the job has made it already.
"""

import math
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import NamedTuple

from tuiwatch.analysis.oom.need import Estimate, Need
from tuiwatch.analysis.oom.shortage import where
from tuiwatch.model.holders import TensorShape, main_input
from tuiwatch.units import GIB, shape_text, size

_MOST_CURES, _MOST_TOGETHER, _SHORTEST = 3, 4, 16
# A part must be this share of the activations before the trouble is named after it.
_DOMINANT = 0.4


class Cure(NamedTuple):
    text: str
    saves_bytes: int | None = None
    changes_results: bool = False


class Diagnosis(NamedTuple):
    """A `Diagnosis` gives the reason for one OOM, and its cures, the best first."""

    cause: str
    """This is `fragmentation`, `cap`, `neighbour` or `full`."""
    reason: str
    explanation: str
    cures: tuple[Cure, ...]
    note: str = ""
    names_cap: bool = False
    """This is true if the explanation already speaks of the job's cap."""
    missing_bytes: int | None = None
    batch_that_fits: int | None = None

    @property
    def cure(self) -> str:
        return self.cures[0].text

    @property
    def more_advice(self) -> str:
        saving = f"That saves about {size(saves)}." if (saves := self.cures[0].saves_bytes) else ""
        return f"{saving} {self.note}".strip()

    @property
    def advice(self) -> str:
        return f"{self.cure} {self.more_advice}".rstrip()


class _Change(NamedTuple):
    reason: str
    """This names what takes too much, if this change is the first cure."""
    text: str
    apply: Callable[[Need], Need]
    changes_results: bool = False
    is_first: bool = False
    """It removes what makes this step large, so it comes before a smaller batch."""
    is_mistake: bool = False
    """No job wants what it removes, so it is a part of every cure."""


def largest_batch(estimate: Estimate, need: Need) -> int | None:
    """Return the largest batch below the job's own that fits, or None if there is none or the batch is unknown."""
    batch = estimate.seen.batch_size
    return (batch and need._replace(accumulates=True).largest(batch, estimate.room, batch - 1)) or None


def dominant_reason(estimate: Estimate) -> str:
    """Name the kind of activation that takes most, or `step` if none stands out."""
    need = estimate.need
    parts = {"attention": need.scores, "logits": need.logits, "one-tensor": need.one_operation}
    parts["kv-cache"] = need.saved * estimate.shows("generating")
    reason = max(parts, key=parts.__getitem__)
    return reason if parts[reason] > _DOMINANT * need.activations() else "step"


def cures_for(estimate: Estimate) -> tuple[str, list[Cure]]:
    """Return the reason and the cures. Those that leave the results unchanged come first."""
    need, batch = estimate.need, estimate.seen.batch_size or 1
    changes = [each for each in _changes(estimate) if each.apply(need).total() < need.total() or each.is_first]
    found: list[tuple[tuple[bool, int, int, bool], tuple[_Change, ...], Cure]] = []
    for count in range(_MOST_TOGETHER + 1):
        if count > 1 and any(not cure.changes_results for *_, cure in found):
            break
        for more in combinations([each for each in changes if not each.is_mistake], count):
            chosen = (*(each for each in changes if each.is_mistake), *more)
            after = need
            for change in chosen:
                after = change.apply(after)
            smaller = None if chosen and after.fits(estimate.room) else largest_batch(estimate, after)
            is_enough = smaller or (chosen and after.fits(estimate.room))
            has_less = any(set(own) <= set(chosen) and (smaller or not had_batch) for (*_, had_batch), own, _ in found)
            if is_enough and not has_less:
                texts = [*(each.text for each in chosen), *([_smaller_batch(estimate, smaller)] if smaller else [])]
                alters = any(each.changes_results for each in chosen) or bool(smaller and estimate.shows("batch-norm"))
                cure = Cure(_sentence(texts), max(1, need.total() - after.total((smaller or batch) / batch)), alters)
                is_first = all(each.is_first for each in chosen)
                found.append(
                    ((alters, len(texts), 1 if not chosen else 0 if is_first else 2, bool(smaller)), chosen, cure)
                )
    found.sort(key=lambda each: each[0])
    cures = [cure for *_, cure in found[:_MOST_CURES]] + [*_shorter_inputs(estimate)]
    if not cures:
        is_fixed = need.fixed > need.activations()
        return _largest_fixed(need, estimate.room) if is_fixed else dominant_reason(estimate), [
            Cure(_last_resort(estimate, is_fixed))
        ]
    reasons = (each.reason for _, chosen, _ in found[:1] for each in chosen if each.reason)
    return next(reasons, dominant_reason(estimate)), cures[:_MOST_CURES]


def _sentence(texts: list[str]) -> str:
    text = "; and ".join(texts)
    return f"{text[0].upper()}{text[1:]}."


def _largest_fixed(need: Need, room: float) -> str:
    if need.weights + need.gradients > room:
        return "weights" if need.weights > room else "gradients"
    parts = {"weights": need.weights, "optimizer": need.state, "kept": need.kept}
    return max(parts, key=parts.__getitem__)


def _last_resort(estimate: Estimate, is_fixed: bool) -> str:
    if estimate.stage == "optimizer":
        return "Use an optimizer with less state and fewer copies, or shard it with FSDP or ZeRO."
    if is_fixed:
        return "Spread the weights over more GPUs, with device_map='auto', FSDP or ZeRO."
    if estimate.seen.batch_size is None and estimate.stage in ("forward", "backward"):
        other = "" if estimate.shows("checkpointing") else ", or activation checkpointing"
        return f"Use a smaller batch with gradient accumulation{other}."
    if estimate.seen.batch_size is None and estimate.stage == "eval":
        return "Use a smaller batch for evaluation."
    if estimate.seen.batch_size == 1:
        return "Use smaller inputs, or work on each in tiles or chunks: the batch is already 1."
    return "Use a smaller batch, or work in chunks and delete large tensors as soon as you are done with them."


def _smaller_batch(estimate: Estimate, batch: int) -> str:
    seen = estimate.seen
    if any(len(each.shape) == 2 and each.shape[0] == 2 < batch and "int" in each.dtype for each in seen.inputs):
        return f"work on sampled subgraphs of at most {batch} nodes, as NeighborLoader or ClusterLoader makes them"
    if estimate.trains:
        return f"use a smaller batch of {batch}, with gradient accumulation to make up the {seen.batch_size}"
    if estimate.shows("generating"):
        return f"generate with fewer beams or sequences at once: {batch} in all, in place of {seen.batch_size}"
    if estimate.shows("trainer-evaluation") or not seen.call_site:
        return f"use a smaller batch of {batch} for evaluation"
    pieces = f"call {seen.method or 'the model'} in pieces at {where(seen.call_site)}"
    return f"{pieces}, with a smaller batch of {batch} in place of {seen.batch_size}"


def _shorter_inputs(estimate: Estimate) -> Iterator[Cure]:
    main, need = main_input(estimate.seen.inputs), estimate.need
    percent = need.largest(100, estimate.room, 99)
    if (
        not main
        or not percent
        or need.one_operation
        or (max(main.shape[1:], default=0) * percent < 100 * _SHORTEST and not estimate.shows("generating"))
    ):
        return
    saves_bytes = need.total() - need.total(percent / 100)
    if estimate.shows("generating"):
        if length := estimate.holders and estimate.holders.max_length:
            yield Cure(f"Limit the prompt and the new tokens to {length * percent // 100} in all.", saves_bytes, True)
    elif len(main.shape) == 2 and "int" in main.dtype:
        yield Cure(f"Limit samples to {main.shape[1] * percent // 100} tokens.", saves_bytes, True)
    elif len(main.shape) in (2, 3) and (estimate.seen.batch_size == 1 or _is_longer(estimate, main)):
        length = max(main.shape[1:]) * percent // 100
        yield Cure(f"Split or cut the input along its length, to at most {length}.", saves_bytes, True)
    elif len(sides := main.shape[2:]) > 1:
        smaller = [max(1, int(each * (percent / 100) ** (1 / len(sides)))) for each in sides]
        patch = shape_text(each - each % 32 or each for each in smaller)
        yield Cure(f"Crop or resize the inputs to {patch}, or work in tiles of that size.", saves_bytes, True)


def _is_longer(estimate: Estimate, main: TensorShape) -> bool:
    before = main_input(estimate.seen.largest_before)
    return before is not None and math.prod(main.shape[1:]) > math.prod(before.shape[1:])


def _changes(estimate: Estimate) -> Iterator[_Change]:
    yield from _of_large_tensors(estimate)
    yield from _of_idle_memory(estimate)
    yield from _of_saved_activations(estimate)
    yield from _of_weights(estimate)


def _of_large_tensors(estimate: Estimate) -> Iterator[_Change]:
    need, dominant, place = estimate.need, dominant_reason(estimate), estimate.oom.place
    # Where SDPA is on already, scores come from its fallback, or else from code that it cannot replace.
    if need.scores and (not estimate.shows("sdpa") or "scaled_dot_product" in (estimate.seen.operation or "")):
        text = "use SDPA, which never stores the attention scores: F.scaled_dot_product_attention, "
        text += 'attn_implementation="sdpa" in transformers, or need_weights=False in MultiheadAttention'
        if estimate.shows("sdpa"):
            text = "let SDPA use a fused kernel: give it 4-D tensors, and ask for no attention weights"
        yield _Change("attention", text, lambda need: need._replace(scores=0), is_first=dominant == "attention")
    if need.logits > GIB:
        text = "compute the logits and the loss in chunks of tokens, or with a fused linear cross-entropy"
        text = text if estimate.builds_graph else "compute the logits in chunks of tokens, or only for those you need"
        yield _Change("logits", text, lambda need: need._replace(logits=GIB), is_first=dominant == "logits")
    if need.one_operation and estimate.makes_a_table:
        text = (
            f"do not hold the tensor{f' of {where(place)}' if place else ''} whole on the GPU: keep it on the CPU or "
        )
        text += "sparse, or build only the rows that each step needs"
        yield _Change("one-tensor", text, _scaled(one_operation=0), is_first=True)
    elif need.one_operation:
        free = max(0, estimate.room - need._replace(one_operation=0).total())
        pieces = max(2, math.ceil(1.5 * need.one_operation / free)) if free else 2
        text = f"work in chunks{f' at {where(place)}' if place else ''}: at least {pieces} of them"
        if (tensor := estimate.requested) and tensor.shape[0] >= pieces:
            text += f", of {math.ceil(tensor.shape[0] / pieces)} rows each"
        text += ", and keep only what you need of each"
        if tensor and tensor.kind == "broadcast":
            # Training would keep every chunk for backward.
            avoid = "avoid the broadcast, with torch.cdist, a matrix product or matching shapes"
            text = avoid if estimate.builds_graph else f"{avoid}, or {text}"
        left = need.one_operation / pieces
        yield _Change("one-tensor", text, lambda need: need._replace(one_operation=left), is_first=True)


def _of_idle_memory(estimate: Estimate) -> Iterator[_Change]:
    need, weights = estimate.need, estimate.seen.weights
    if need.copies and estimate.shows("foreach"):
        text = "make the optimizer with fused=True or foreach=False, so that its step copies less"
        yield _Change("optimizer", text, lambda need: need._replace(copies=0), is_first=True)
    if need.gradients and not estimate.builds_graph:
        text = "free the gradients before evaluation, with optimizer.zero_grad(set_to_none=True)"
        yield _Change("", text, lambda need: need._replace(gradients=0), is_first=True)
    if estimate.trains and 2 * weights.unoptimized_bytes >= weights.gradient_bytes > 0:
        left = 1 - weights.unoptimized_bytes / weights.gradient_bytes
        text = "freeze the weights that no optimizer updates, with requires_grad_(False)"
        yield _Change("unfrozen", text, _scaled(gradients=left, saved=max(left, 0.15)), is_first=True)
    if estimate.shows("ddp") and need.gradients <= need.kept < 1.5 * need.gradients:
        text = "give DistributedDataParallel gradient_as_bucket_view=True, so that it keeps no copy of the gradients"
        yield _Change("kept", text, lambda now: now._replace(kept=now.kept - need.gradients), is_first=True)
    elif sum(each.bytes for each in estimate.caches) > max(0, estimate.limit / 4) and not estimate.shows("generating"):
        text = f"preallocate a smaller cache in `{estimate.caches[0].name}`: a quarter of its batch or length, or less"
        yield _Change("kept", text, _scaled(kept=0.25), is_first=True)
    elif _holds_checkpoint(estimate):
        text = "delete the checkpoint once load_state_dict has read it, or load it with map_location='cpu'"
        yield _Change("checkpoint", text, _scaled(kept=0), is_first=True, is_mistake=True)
    elif need.kept >= 0.1 * estimate.limit:
        text = f"delete or move to the CPU the {size(int(need.kept))} of tensors that stay between steps and "
        text += "belong to no model, such as a data set or earlier outputs"
        yield _Change("kept", text, _scaled(kept=0), is_first=need.kept > need.activations())


def _holds_checkpoint(estimate: Estimate) -> bool:
    """Tell whether what stays between steps has a state dict's size and many tensors, in a job that loads one."""
    kept, weights, holders = estimate.need.kept, estimate.seen.weights.bytes, estimate.holders
    many = (each.bytes for each in holders.largest if each.tensors >= 4 and not each.keeps_graph) if holders else [kept]
    return estimate.shows("resumes") and max(GIB / 2, weights / 2) <= kept <= min(4.5 * weights, 2 * sum(many))


def _of_saved_activations(estimate: Estimate) -> Iterator[_Change]:
    forward = estimate.seen.forward
    if not (estimate.builds_graph and forward):
        return
    if (
        forward.blocks >= 3
        and forward.block_elements
        and forward.layers_in_block
        and not estimate.shows("checkpointing")
    ):
        # Each segment keeps only its input, and one segment at a time is computed again.
        block, of_input = forward.block_elements / forward.elements, 1 / forward.layers_in_block
        blocks_in_segment = max(1, math.sqrt(of_input / block))
        left = min(1, of_input / blocks_in_segment + 1.2 * blocks_in_segment * block)
        is_off = estimate.shows("checkpointing-off-in-eval")
        text = "use activation checkpointing"
        text += f", in about {round(forward.blocks / blocks_in_segment)} segments" * (
            forward.layers_in_block < 3 < blocks_in_segment + 2
        )
        text = "call model.train(), since eval() has switched the model's checkpointing off" if is_off else text
        change = _scaled(saved=left, scores=min(1, 2.5 / forward.blocks))
        yield _Change("", text, change, estimate.shows("batch-norm"), is_first=is_off)
    if not estimate.is_half:
        casts = estimate.seen.weights.float32_bytes / 2
        halved = _scaled(saved=0.7, working=0.5)
        text = "train in mixed precision, under torch.autocast with bfloat16"
        yield _Change("", text, lambda need: halved(need)._replace(weights=need.weights + casts), True)


def _of_weights(estimate: Estimate) -> Iterator[_Change]:
    need, weights = estimate.need, estimate.seen.weights
    is_float32 = 2 * weights.float32_bytes > weights.bytes
    if estimate.trains and need.state >= need.gradients > 0:
        text = "use an optimizer with less state (8-bit, Adafactor), or shard it with FSDP or ZeRO"
        yield _Change("optimizer", text, _scaled(state=0.25 if is_float32 else 0.5, copies=0), True)
    if estimate.trains and 4 * need.gradients > need.weights:
        text = "train fewer weights, with LoRA or by freezing layers, or shard them with FSDP or ZeRO"
        yield _Change("gradients", text, _scaled(gradients=0.02, state=0.02, copies=0), True)
    if is_float32 and 4 * (need.fixed - need.kept) > need.total():
        text = "halve the weights with bf16, casting them before or as they go to the GPU"
        halves = dict.fromkeys(("weights", "gradients", "state", "copies"), 0.5)
        yield _Change("weights", text, _scaled(**halves, **({} if estimate.is_half else {"saved": 0.6})), True)
    if 4 * need.gradients <= need.weights > 0.2 * need.total() and not estimate.shows("quantized"):
        text = "quantize the weights to 4 bits, or spread the model over more GPUs with device_map='auto'"
        yield _Change("weights", text, _scaled(weights=0.16 if is_float32 else 0.3), True)


def _scaled(**factors: float) -> Callable[[Need], Need]:
    return lambda need: need._replace(**{name: getattr(need, name) * factor for name, factor in factors.items()})
