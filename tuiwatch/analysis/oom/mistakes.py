"""This module finds the mistakes that would fill a card of any size, and the variable that holds their memory."""

import math
import re

from tuiwatch.analysis.oom.cures import Cure, Diagnosis, dominant_reason
from tuiwatch.analysis.oom.need import KV_CACHE, Estimate
from tuiwatch.analysis.oom.shortage import stop_the_leak, where
from tuiwatch.model.holders import Holder
from tuiwatch.units import size

_ALIKE = 0.6
MUCH_SHARE = 0.1
_MAY_BE_TEACHERS = 2

_NO_GRAD = "Run the model under torch.no_grad() or torch.inference_mode()."
_BUFFER = re.compile("buffer|memory|replay|rollout|experience|transition", re.IGNORECASE)
_EACH = {"call": "call of the model"}
_UNPIN = {
    "except": "Retry after the except block has ended, and not inside it, so that the error's traceback is freed.",
    "prompt": "Free the last error's traceback before you retry: run 1/0 to replace it, or set sys.last_traceback, "
    "sys.last_value and sys.last_exc to None; then call gc.collect().",
    "variable": "Do not keep the earlier error, whose traceback holds the tensors: keep str(error), then gc.collect().",
}


def holder_to_blame(shortage: Estimate, reason: str) -> Holder | None:
    """Return the variable that holds the memory which the advice is about, but only if the sizes agree."""
    if (holders := shortage.holders) is None:
        return None
    seen, kept = shortage.seen, shortage.parts.kept
    if reason == "traceback":
        errors = (each for each in holders.largest if each.is_exception and 2 * each.bytes >= seen.pinned_bytes)
        return next(errors, None)
    if reason in ("kept", "checkpoint"):
        return next((each for each in holders.largest if not each.graph_bytes and _is_alike(each.bytes, kept)), None)
    if reason not in ("growth", "gathered-logits", "graph-without-backward"):
        return None
    size_bytes = seen.grown_bytes or (kept if reason == "gathered-logits" else 0)
    alike = [each for each in holders.largest if _is_alike(each.bytes, size_bytes)]
    # What grows has a tensor or a graph for each round. A data set or a pool of the same size has not.
    rounds = size_bytes / seen.growth.bytes_each if seen.growth and seen.growth.bytes_each > 0 else math.inf
    piled = [each for each in holders.largest if 2 * each.graph_bytes > each.bytes or each.tensors >= _ALIKE * rounds]
    if own := [each for each in piled if each in alike]:
        return min(own, key=lambda each: abs(each.bytes - size_bytes))
    if piled and _is_alike(sum(each.bytes for each in piled), size_bytes):
        return piled[0]
    # Growth that is seen late, as that of a metric which is copied at each epoch, is only a part of its holder.
    if metrics := [each for each in holders.largest if each.metric and each.bytes >= _ALIKE * size_bytes / 2 > 0]:
        return metrics[0]
    # While a cache is extended, its new copy has no name yet.
    is_explained = 2 * holders.unnamed_bytes < size_bytes or shortage.shows("kv-cache")
    return alike[0] if len(alike) == 1 and is_explained else None


def _is_alike(one_bytes: int, other_bytes: int) -> bool:
    return other_bytes > 0 and _ALIKE <= one_bytes / other_bytes <= 1 / _ALIKE


def _matters(shortage: Estimate, size_bytes: int) -> bool:
    return size_bytes > 0 and size_bytes >= MUCH_SHARE * shortage.device.allocated_bytes


def _pinned(shortage: Estimate) -> Diagnosis | None:
    seen = shortage.seen
    if not _matters(shortage, seen.pinned_bytes) or seen.pinned_by not in _UNPIN:
        return None
    explanation = f"an earlier error's traceback still held {size(seen.pinned_bytes)}"
    more = "If the same work failed before, it must also be made smaller."
    return Diagnosis(
        shortage.plain_cause, "traceback", explanation, (Cure(_UNPIN[seen.pinned_by], seen.pinned_bytes),), more
    )


def _old_models(shortage: Estimate) -> Diagnosis | None:
    count, size_bytes = shortage.seen.old_models, shortage.seen.old_model_bytes
    if not _matters(shortage, size_bytes) or 2 * size_bytes < shortage.missing:
        return None
    if count <= _MAY_BE_TEACHERS and not shortage.goes_on_with(shortage.limit + size_bytes, size_bytes):
        return None
    old = "1 old model is" if count == 1 else f"{count} old models are"
    cure = "Free each old model before you make the next: drop every reference to it and to its optimizer, "
    cure += "such as in a list or an lru_cache, then call gc.collect()."
    more = "Move one that you still need to the CPU."
    explanation = f"{old} still alive, holding {size(size_bytes)}"
    return Diagnosis(shortage.plain_cause, "old-models", explanation, (Cure(cure, size_bytes),), more)


def _needless_graph(shortage: Estimate) -> Diagnosis | None:
    seen = shortage.seen
    is_seen = shortage.job.eval_with_grad and shortage.stage not in (None, "forward", "backward", "optimizer")
    if shortage.oom.circumstances is None:
        is_needless = bool(is_seen)
    elif not seen.calls_with_graph or shortage.shows("backward-is-next"):
        is_needless = False
    elif seen.usual_calls:
        is_needless = shortage.stage == "eval" or seen.calls_with_graph > 2 * seen.usual_calls + 1
    else:
        is_needless = not shortage.shows("backward-follows") or bool(is_seen)
    saved_bytes = shortage.parts.activations + seen.grown_bytes
    # A request that the card could never hold is the trouble, whatever else is wrong.
    if (
        shortage.request > shortage.limit
        or not is_needless
        or (shortage.oom.circumstances and not _matters(shortage, saved_bytes))
    ):
        return None
    loose_bytes = min(saved_bytes, shortage.parts.activations + shortage.parts.kept)
    explanation = "the model ran with gradients on, though no backward followed these calls"
    return Diagnosis(
        shortage.plain_cause, "graph-without-backward", explanation, (Cure(_NO_GRAD, loose_bytes or None),)
    )


def _gathered_logits(shortage: Estimate) -> Diagnosis | None:
    has_grown = _has_grown(shortage) and shortage.seen.growth and shortage.seen.growth.unit == "call"
    has_gathered = shortage.shows("gathering") or _matters(shortage, shortage.parts.kept - shortage.parts.activations)
    if not (shortage.shows("trainer-evaluation") and (has_grown or has_gathered)):
        return None
    advice = (
        "Give the Trainer a preprocess_logits_for_metrics that reduces the logits, such as to their argmax, "
        "or set eval_accumulation_steps to gather them on the CPU."
    )
    explanation = "the Trainer gathers every batch's logits on the GPU for its metrics"
    return Diagnosis(shortage.plain_cause, "gathered-logits", explanation, (Cure(advice, shortage.parts.kept or None),))


def _has_grown(shortage: Estimate) -> bool:
    grown = shortage.seen.grown_bytes
    outweighs = 4 * grown >= max(shortage.in_pieces, shortage.oom.others_bytes)
    return grown > 0 and 2 * grown >= shortage.missing and (outweighs or _matters(shortage, grown))


def _growth(shortage: Estimate) -> Diagnosis | None:
    seen = shortage.seen
    growth = shortage.device.growth if shortage.oom.circumstances is None else _has_grown(shortage) and seen.growth
    # In `generate`, the KV cache is meant to grow, and how far is a matter for arithmetic.
    if not growth or (shortage.shows("generating") and dominant_reason(shortage) == "kv-cache"):
        return None
    cure, more = _stop_growth(shortage, growth.unit, holder_to_blame(shortage, "growth"))
    explanation = f"memory grew by {size(growth.bytes_each)} with each {_EACH.get(growth.unit, growth.unit)}"
    explanation += f", {size(seen.grown_bytes)} in all" if seen.grown_bytes else ""
    return Diagnosis(shortage.plain_cause, "growth", explanation, (Cure(cure, seen.grown_bytes or None),), more)


def _stop_growth(shortage: Estimate, unit: str, holder: Holder | None) -> tuple[str, str]:
    """Return the cure that suits what holds the growth, and any more advice."""
    seen = shortage.seen
    has_no_graph = holder and 2 * holder.graph_bytes <= holder.bytes
    if hook := seen.keeping_hook:
        cure = f"Stop the leak: make the forward hook {hook.function} ({where(hook)}) empty its store after each step, "
        return cure + "or keep .detach().cpu() copies, or remove it.", ""
    if shortage.shows("create-graph") and not (holder and has_no_graph and holder.tensors > 2):
        cure = "Take the gradient with torch.autograd.grad, in place of backward(create_graph=True)."
        return cure, "That backward ties each tensor and its .grad in a cycle, which is never freed."
    if holder and holder.metric and has_no_graph:
        return f"Call {holder.metric}.reset() after each compute(), since the metric keeps all that it is given.", ""
    if holder and holder.viewed_bytes and has_no_graph:
        cure = f"Keep a .detach().clone() of each slice in `{holder.name}`, since a slice keeps its whole tensor alive."
        return cure, f"The slices themselves take {size(holder.viewed_bytes)}."
    if holder and has_no_graph and not holder.keeps_graph and _BUFFER.search(holder.name):
        return f"Keep the buffer `{holder.name}` on the CPU, and move only each sampled batch to the GPU.", ""
    if unit == "step" and not (holder and has_no_graph):
        return stop_the_leak("step"), ""
    if seen.calls_with_graph > 2 and not has_no_graph:
        cure = "Call backward() sooner, after each batch or every few time steps, and detach what is carried over."
        return cure, "If this loop only evaluates, run it under torch.no_grad()."
    if shortage.shows("kv-cache") and (not holder or KV_CACHE.search(holder.name)):
        return "Limit the KV cache: generate fewer tokens or fewer sequences at once, or keep only its last tokens.", ""
    kept = f"what you keep in `{holder.name}`" if holder else "what you keep from each call"
    return f"Move {kept} to the CPU, with .detach().cpu(), or remove the entries that you are done with.", ""


MISTAKES = (_pinned, _old_models, _needless_graph, _gathered_logits, _growth)
"""These rules are tried in this order."""
