"""This module names the reason for an OOM and its cure, judged by how the memory came to be full."""

import math
from collections.abc import Callable

from tuiwatch.analysis.layers import cached_by_identity
from tuiwatch.analysis.oom.cures import Cure, Diagnosis, cures_for, largest_batch
from tuiwatch.analysis.oom.mistakes import MISTAKES, MUCH_SHARE, holder_to_blame
from tuiwatch.analysis.oom.need import Estimate
from tuiwatch.analysis.oom.shortage import defragment, neighbour_name, where
from tuiwatch.model.holders import main_input
from tuiwatch.model.job import Event, Job
from tuiwatch.units import plural, shape_text, size


def diagnose(job: Job, event: Event) -> Diagnosis | None:
    if event.oom is None:
        return None
    # The screen asks at each repaint, so the answer is kept under the few facts of the job on which it depends.
    facts = {name: getattr(job, name) for name in ("rank", "expandable_segments", "eval_with_grad", "batches")}
    return _diagnose(event, Job(0, 0, 0, **facts))


@cached_by_identity(256)
def _diagnose(event: Event, job: Job) -> Diagnosis:
    assert event.oom
    shortage = Estimate(job, event, event.oom)
    found = next(filter(None, (rule(shortage) for rule in _IN_ORDER)), None) or _own_need(shortage)
    if requester := event.oom.requester:
        what = "CUDA could not open a context" if requester == "context" else f"{requester} could not allocate"
        found = found._replace(explanation=f"{what}: {found.explanation}", missing_bytes=None)
    if holder := holder_to_blame(shortage, found.reason):
        note = f"{found.note} Look at `{holder.name}`, which holds {size(holder.bytes)}.".lstrip()
        held_in = f", in `{holder.name}`" if found.reason == "growth" else ""
        return found._replace(explanation=found.explanation + held_in, note=note)
    return found


def _outside_pytorch(shortage: Estimate) -> Diagnosis | None:
    outside = shortage.parts.outside or 0
    if outside < 0.25 * (shortage.device.total_bytes or 0) or not shortage.goes_on_with(
        shortage.limit + outside, outside
    ):
        return None
    cures = {
        "jax": "Set XLA_PYTHON_CLIENT_PREALLOCATE=false, so that JAX does not take the card.",
        "tensorflow": "Set TF_FORCE_GPU_ALLOW_GROWTH=true, so that TensorFlow does not take the card.",
    }
    advice = " ".join(cure for clue, cure in cures.items() if shortage.shows(clue))
    advice = advice or "Free or limit the GPU memory of the other CUDA libraries in this process."
    return Diagnosis(
        "full", "other-library", f"the process held {size(outside)} outside PyTorch", (Cure(advice, outside),)
    )


def _curable_cause(shortage: Estimate) -> str | None:
    """Return `fragmentation`, `cap` or `neighbour`, if the job would go on without that."""
    oom = shortage.oom
    if oom.circumstances is None:  # An old stored OOM holds too little to tell.
        return None if oom.cause == "full" else oom.cause
    usable, card = shortage.limit - shortage.pooled, shortage.card - shortage.pooled
    if shortage.in_pieces >= shortage.missing and shortage.goes_on_with(usable, shortage.in_pieces):
        return "fragmentation"
    if card > usable and shortage.goes_on_with(card, card - usable):
        return "cap"
    has_neighbour = oom.others_bytes and shortage.goes_on_with(card + oom.others_bytes, oom.others_bytes)
    return "neighbour" if has_neighbour else None


def _curable(shortage: Estimate, cause: str | None = None) -> Diagnosis | None:
    """Diagnose a step that would fit the card. The ways to make it smaller follow, for a user who cannot have that."""
    cause, oom, device = cause or _curable_cause(shortage), shortage.oom, shortage.device
    if cause is None:
        return None
    reason, gained = cause, oom.others_bytes
    # Only those that hold most of the others' memory are named: much of it may be in no list.
    largest = next((each for each in oom.neighbours if 2 * (each.used_bytes or 0) >= oom.others_bytes), None)
    siblings_bytes = sum(each.used_bytes or 0 for each in oom.neighbours if each.is_sibling)
    if cause == "fragmentation":
        explanation = f"fragmentation left {size(shortage.in_pieces)} of cache in pieces too small to use"
        text, gained = defragment(shortage.job), shortage.in_pieces
    elif cause == "cap":
        how = "the budget's reserve or fraction" if device.budget else "set_per_process_memory_fraction"
        explanation = f"its own {size(device.cap_bytes)} cap stopped it, with {size(oom.free_bytes)} free"
        text = f"Remove the cap, or raise it well above {size(shortage.whole_need)} ({how})."
        gained = shortage.card - shortage.limit
    elif 2 * siblings_bytes >= oom.others_bytes and shortage.job.rank is not None:
        reason, explanation = "ranks-share-a-gpu", f"other ranks held {size(oom.others_bytes)} of the card"
        text = "Give each rank its own GPU: call torch.cuda.set_device(local_rank) first, and load with map_location."
    else:
        explanation = f"other processes held {size(oom.others_bytes)} of the card"
        if oom.requester and (first := next(iter(oom.neighbours), None)) and first.used_bytes:
            rest = f", and others {size(gained - first.used_bytes)}" * (first.used_bytes < (1 - MUCH_SHARE) * gained)
            explanation = f"{neighbour_name(first)} held {size(first.used_bytes)} of the card{rest}"
        text = f"Move to a free GPU, or wait for {neighbour_name(largest) if largest else 'the others'} to end."
    own = _own_need(shortage)
    others = [each for each in own.cures if each.saves_bytes][:2]
    cures = (Cure(text, gained or None), *others)
    return own._replace(
        cause=cause, reason=reason, explanation=explanation, cures=cures, note="", names_cap=cause == "cap"
    )


def _holder_of_card(shortage: Estimate) -> Diagnosis | None:
    """Diagnose a failure at which PyTorch kept its cache, unless the job's own tensors had filled the card."""
    oom, cache = shortage.oom, shortage.releasable
    if oom.requester and oom.free_bytes >= oom.NO_ROOM_BYTES + cache:
        cure = (
            "Run it again with CUDA_LAUNCH_BLOCKING=1 while you watch the card: a larger request, a process that has "
        )
        cure += "since ended, a lack of pinned RAM or an earlier kernel's fault can each cause this error."
        explanation = f"the card had {size(oom.free_bytes)} free when the job ended, so the cause is not known"
        return Diagnosis("full", "unexplained", explanation, (Cure(cure),))
    if oom.requester and oom.others_bytes > shortage.device.reserved_bytes:
        return _curable(shortage, "neighbour")
    if not (cache >= shortage.missing > 0 and shortage.whole_need <= shortage.limit):
        return None
    before = f"just before {where(oom.place)}" if oom.place else "first"
    cures = [f"Call torch.cuda.empty_cache() {before}, since {oom.requester} cannot use PyTorch's cache."]
    cures += [f"Make a small call of {oom.requester} as the job starts, so that it takes its memory first."]
    share = math.floor(100 * shortage.limit / (shortage.device.total_bytes or math.inf)) / 100
    cures += [f"Leave it room, with torch.cuda.set_per_process_memory_fraction({share})."]
    if oom.was_rejected:
        cures = ["Remove throw_on_cudamalloc_oom from PYTORCH_CUDA_ALLOC_CONF, so that PyTorch empties its cache."]
    explanation = f"PyTorch kept {size(cache)} of the card as unused cache"
    return Diagnosis("full", "cache", explanation, (Cure(cures[0], cache), *map(Cure, cures[1:])))


def _private_pools(shortage: Estimate) -> Diagnosis | None:
    pooled = shortage.pooled
    if pooled < MUCH_SHARE * shortage.limit or not shortage.goes_on_with(shortage.limit - shortage.in_pieces, pooled):
        return None
    cure = "Let the CUDA graphs share one pool (pool=), or delete the graphs and MemPools that are no longer needed."
    more = "With torch.compile, use a smaller batch, or a mode without CUDA graphs."
    explanation = f"{size(pooled)} was set aside in private pools, which other tensors cannot use"
    return Diagnosis(shortage.plain_cause, "private-pools", explanation, (Cure(cure, pooled),), more)


def _loading(shortage: Estimate) -> Diagnosis | None:
    """Diagnose what goes wrong before the first step: a checkpoint on the GPU, or weights that are being made fp32."""
    weights, place = shortage.seen.weights, shortage.oom.place
    if shortage.shows("loading-checkpoint"):
        cure = Cure("Load the file with map_location='cpu', and move only what is needed to the GPU.")
        return Diagnosis(shortage.plain_cause, "checkpoint", "a file was being loaded straight onto the GPU", (cure,))
    half_bytes = weights.bytes - weights.float32_bytes
    is_converting = shortage.shows("upcasting") and not shortage.shows("in-call") and shortage.stage != "backward"
    if is_converting and weights.float32_bytes > 0.1 * weights.bytes and 2 * half_bytes >= shortage.request > 0:
        whole, at = weights.float32_bytes + 2 * half_bytes, f" at {where(place)}" if place else ""
        cure = Cure(f"Keep the weights in bf16 or fp16: remove the call{at} that makes them fp32.", whole // 2)
        explanation = f"the half-precision weights were being made fp32{at}, which doubles them to {size(whole)}"
        missing_bytes = max(shortage.missing, whole - shortage.limit)
        return Diagnosis(shortage.plain_cause, "upcast", explanation, (cure,), missing_bytes=missing_bytes)
    return None


def _own_need(shortage: Estimate) -> Diagnosis:
    """Diagnose a step that is simply too large."""
    need, seen, (reason, cures) = shortage.need, shortage.seen, cures_for(shortage)
    total, limit = max(need.total(), shortage.whole_need), shortage.limit - shortage.pooled
    room = (
        f"its cap is {size(shortage.device.cap_bytes)}"
        if shortage.plain_cause == "cap"
        else f"{size(limit)} is available"
    )
    what, part = _largest_part(shortage, reason)
    in_all = f", of {size(total)} in all" * (total > 1.01 * part)
    explanation, card_bytes = f"{what} {size(int(part))}{in_all}; {room}", shortage.device.total_bytes
    note = "The batch is already 1." if seen.batch_size == 1 and reason == "step" and cures[0].saves_bytes else ""
    if reason == "one-tensor" and not shortage.requested and shortage.request > (card_bytes or limit):
        explanation = (
            f"one tensor was more than the card had free, {size(shortage.oom.free_bytes)} of {size(card_bytes)}"
        )
        note = "If the inputs are small, check the line for a broadcast that you did not mean."
    now, before = main_input(seen.inputs), main_input(seen.largest_before)
    if now and before and shortage.is_outlier:
        word = "longest" if now.shape[0] == before.shape[0] else "largest"
        explanation = (
            f"input {shape_text(now.shape)}, where the {word} before was {shape_text(before.shape)}: {explanation}"
        )
    batch = largest_batch(shortage, need)
    missing_bytes = max(total - limit, shortage.missing)
    has_cap = shortage.plain_cause == "cap"
    return Diagnosis(shortage.plain_cause, reason, explanation, tuple(cures), note, has_cap, missing_bytes, batch)


def _largest_part(shortage: Estimate, reason: str) -> tuple[str, float]:
    """Return the words for what takes too much, up to its size, and that size."""
    need, seen, tensor = shortage.need, shortage.seen, shortage.requested
    if reason == "attention" and (shape := shortage.scores):
        every = ", over all layers," * shortage.builds_graph
        axes = " (batch × heads × length × length)" * (len(shape) == 4)
        return f"attention scores of {shape_text(shape)}{axes}{every} take about", need.scores
    if reason == "logits" and (forward := seen.forward):
        return (
            f"the logits of {forward.tokens} tokens over a vocabulary of {forward.vocabulary} take about",
            need.logits,
        )
    if reason == "kv-cache":
        return f"by the last token, the KV cache of {plural(seen.batch_size or 1, 'sequence')} takes about", need.saved
    if reason == "one-tensor":
        kind = "a broadcast to" if tensor and tensor.kind == "broadcast" else "one tensor of"
        return f"{kind} {shape_text(tensor.shape)} takes" if tensor else "one tensor takes", shortage.request
    if reason == "optimizer":
        is_state = not need.fits(shortage.room, 0) and not need._replace(copies=0).fits(shortage.room, 0)
        return ("the optimizer's state takes", need.state) if is_state else ("the optimizer's step copies", need.copies)
    fixed = {
        "weights": (
            f"the {'float32 ' * (2 * seen.weights.float32_bytes > seen.weights.bytes)}weights take",
            need.weights,
        ),
        "gradients": ("the weights with their gradients and optimizer state take", need.fixed - need.kept),
        "unfrozen": (
            "weights that no optimizer updates keep activations, and gradients of",
            seen.weights.unoptimized_bytes,
        ),
        "kept": (f"{'preallocated caches' if shortage.caches else 'tensors that stay between steps'} take", need.kept),
        "checkpoint": ("what looks like a loaded checkpoint is still on the GPU, and takes", need.kept),
    }
    of = f" of input {shape_text(main.shape)}" if (main := main_input(seen.inputs)) and not shortage.is_outlier else ""
    at_once = ", all run at once," * bool(of and not shortage.builds_graph and (seen.batch_size or 0) > 1)
    return fixed.get(reason, (f"the activations{of}{at_once} take about", need.activations()))


# What would fill any amount of room comes before what more room would cure.
_IN_ORDER: tuple[Callable[[Estimate], Diagnosis | None], ...] = (
    _holder_of_card,
    *MISTAKES,
    _outside_pytorch,
    _loading,
    _curable,
    _private_pools,
)
