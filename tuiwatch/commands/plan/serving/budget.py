"""This module divides vLLM's share of a GPU: the KV cache gets what weights, activations and the rest leave."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from tuiwatch.analysis.gpu_room import CONTEXT_BYTES
from tuiwatch.commands.plan.config import require
from tuiwatch.commands.plan.quantization.applying import layers_to_quantize
from tuiwatch.commands.plan.quantization.formats import bitsandbytes_quantization, chunks
from tuiwatch.commands.plan.results import Serving, ServingOptions
from tuiwatch.commands.plan.serving.cache import BLOCK_TOKENS, Blocks, lay_out
from tuiwatch.commands.plan.serving.decoder import TextDecoder
from tuiwatch.units import GIB, MIB, size

Split = Literal["whole", "even", "keys", "fused", "vocabulary"]

# Every GPU keeps routers whole, and latent attention's projections down to the latent.
_ON_EVERY_GPU = re.compile(r"\.(gate|router|shared_expert_gate|q_a_proj|kv_a_proj_with_mqa)(\.|$)")
_KEYS = re.compile(r"\.[kv]_proj$")
_FUSED = re.compile(r"\.(query_key_value|c_attn|qkv_proj|Wqkv|W_pack)$")

# The next two are an H100's. Other cards need a little less.
_CUBLAS_WORKSPACE_BYTES = 32 * MIB
_MULTIPROCESSORS = 132
_FLOAT_BYTES = 4
_MOST_UNPACKED_TOKENS = 65536
_UNPACKED_REQUESTS = 8
_LOGPROBS_TOKENS = 1024
# vLLM's plugin for bitsandbytes undoes double quantisation as it loads.
_FOUR_BIT_BYTES = 0.5625
_KV_BYTES = {"fp8": 1, "nvfp4": 0.5625}
# vLLM schedules a batch while the one before it runs.
_BATCHES_IN_FLIGHT = 2

# vLLM logs these on H100s, for every model alike. The larger is mostly NCCL's buffers.
_OTHER_ALONE_BYTES = GIB // 4
_OTHER_PARALLEL_BYTES = int(2.1 * GIB)
# The context and NCCL's start take this before vLLM counts anything: on one GPU, on two, and on more.
_START_BYTES = CONTEXT_BYTES, 3 * GIB // 2, int(2.1 * GIB)
# vLLM leaves the larger of these free, the second as a share of its activations.
_LEAST_MARGIN_BYTES, _MARGIN_SHARE = GIB, 0.75
# Each captured size takes this much, and more for each layer. Both are fitted to nine models' logs on H100s.
_GRAPH_BYTES, _GRAPH_LAYER_BYTES = 10 * MIB, 300 * 1024
# vLLM's batch, in tokens and in requests, depends on the card's least size.
_BATCHES = {160 * GIB: (16384, 1024), 70 * GIB: (8192, 1024), 0: (2048, 256)}
_USUAL_CARD_BYTES = 80 * GIB
# In published logs, warm-up failed with 1.3 times the logits of the largest graph to spare, and passed from 2.0.
_WARM_UP_LOGITS = 1.5
# An estimate of all but the cache may be off by the larger of these.
_LEAST_DOUBT_BYTES, _DOUBT_SHARE = GIB // 2, 0.01


@dataclass(frozen=True, slots=True)
class ServedWeights:
    stored_bytes: Mapping[Split, int]
    quantizable: Mapping[Split, int]
    """This counts the parameters that quantising would pack: none, if some are packed already."""
    element_bytes: int


def read_weights(module: Any, decoder: TextDecoder, element_bytes: int, halved: bool, four_bit: bool) -> ServedWeights:
    """Sum the weights by how vLLM splits them among GPUs.

    With `halved`, float32 is loaded in 16 bits. `four_bit` says that the model is in bitsandbytes' 4 bits.
    """
    ends = module.get_input_embeddings(), module.get_output_embeddings()
    stored: Counter[Split] = Counter()
    quantizable: Counter[Split] = Counter()
    seen: set[int] = set()
    any_packed = False
    # vLLM quantises experts too, whether or not transformers does.
    packable = {id(part) for part, _ in layers_to_quantize(require("torch"), module, bitsandbytes_quantization("nf4"))}
    for name, part in module.named_modules():
        own = [*part.parameters(recurse=False), *part.buffers(recurse=False)]
        # A causal mask is transformers' own: vLLM's kernels need none.
        tensors = [each for each in own if id(each) not in seen and str(each.dtype) != "torch.bool"]
        seen.update(map(id, tensors))
        packed = any(not each.is_floating_point() or each.element_size() == 1 for each in part.parameters(False))
        any_packed |= packed
        matrices = sum(each.numel() for each in tensors if each.dim() > 1)
        in_layers = name.startswith(decoder.layers_name + ".")
        linear = packed or hasattr(part, "in_features") or (in_layers and matrices > 0)
        by_token = part in ends or name.endswith("embed_tokens_per_layer")
        split: Split = "vocabulary" if by_token else _split(name, in_layers) if linear else "whole"
        if four_bit and (packed or ("Expert" in type(part).__name__ and matrices)):
            stored[split] += int(_FOUR_BIT_BYTES * _stands_for(part))
            continue
        for each in tensors:
            narrowed = halved and not packed and each.is_floating_point() and each.element_size() == 4
            stored[split] += each.numel() * (2 if narrowed else each.element_size())
        if id(part) in packable:
            quantizable[split] += _stands_for(part)
    return ServedWeights(stored, {} if any_packed else quantizable, element_bytes)


def _stands_for(part: Any) -> int:
    """Count the parameters of a layer that may be packed in 4 bits."""
    own = (each for name, each in part.named_parameters(recurse=False) if not name.endswith("_scales"))
    return sum(each.numel() * (1 if each.is_floating_point() else 2) for each in own)


def _split(name: str, in_layers: bool) -> Split:
    if not in_layers:
        return "even"
    if _ON_EVERY_GPU.search(name):
        return "whole"
    return "keys" if _KEYS.search(name) else "fused" if _FUSED.search(name) else "even"


def in_four_bits(weights: ServedWeights) -> ServedWeights:
    saved = weights.element_bytes - _FOUR_BIT_BYTES
    stored = {key: each - int(saved * weights.quantizable.get(key, 0)) for key, each in weights.stored_bytes.items()}
    return ServedWeights(stored, {}, weights.element_bytes)


def _weights_bytes(weights: ServedWeights, decoder: TextDecoder, gpus: int) -> int:
    kv_heads = decoder.kv_heads_each(gpus)
    shares: dict[Split, float] = {
        "whole": 1,
        "even": 1 / gpus,
        "keys": kv_heads / decoder.kv_heads,
        "fused": (decoder.heads // gpus + 2 * kv_heads) / (decoder.heads + 2 * decoder.kv_heads),
        "vocabulary": decoder.padded_vocabulary / decoder.vocabulary / gpus,
    }
    own_bytes = round(sum(each * shares[split] for split, each in weights.stored_bytes.items()))
    return own_bytes + decoder.rotary_elements * weights.element_bytes


def _activations_bytes(
    decoder: TextDecoder, gpus: int, seq: int, tokens: int, requests: int, element_bytes: int
) -> int:
    """Return the peak of vLLM's warm-up, which takes a full batch through the model and then the sampler."""
    forward_bytes = _forward_elements(decoder, gpus, seq, tokens) * element_bytes
    kept_bytes = _CUBLAS_WORKSPACE_BYTES + _expert_workspace_elements(decoder, gpus, tokens) * element_bytes
    logprobs_bytes = min(tokens, _LOGPROBS_TOKENS) * decoder.vocabulary * element_bytes
    return kept_bytes + max(forward_bytes, logprobs_bytes, _sampler_bytes(decoder, tokens, requests, element_bytes))


def _forward_elements(decoder: TextDecoder, gpus: int, seq: int, tokens: int) -> int:
    """Count the activations at the widest point of one layer, since layers run one at a time."""
    # These are the embeddings, the residual, and a sublayer's input and output.
    stream = 4 * tokens * decoder.hidden
    # An MLP holds the gate, the up-projection and their product. Experts have their workspace for these.
    only_experts = decoder.intermediate == decoder.expert_intermediate
    mlp = 0 if only_experts else 3 * tokens * decoder.intermediate // gpus
    if not decoder.latent_size:
        return stream + mlp
    # Prefill turns a stretch of the latent cache back into keys and values.
    unpacked = min(_UNPACKED_REQUESTS * seq, _MOST_UNPACKED_TOKENS)
    return stream + max(mlp, unpacked * decoder.heads // gpus * (decoder.head_size + decoder.value_size))


def _expert_workspace_elements(decoder: TextDecoder, gpus: int, tokens: int) -> int:
    """Count the two buffers that the experts' kernels write in turn, and that are never freed."""
    width = decoder.expert_intermediate // gpus
    return tokens * decoder.experts_per_token * (max(width, decoder.hidden) + max(2 * width, decoder.hidden))


def _sampler_bytes(decoder: TextDecoder, tokens: int, requests: int, element_bytes: int) -> int:
    """Return the sampler's peak. Every GPU gathers all the logits, so tensor parallelism saves nothing here."""
    logits_bytes = _logits_bytes(decoder, requests, element_bytes)
    top_k_bytes = min(requests, _MULTIPROCESSORS) * decoder.vocabulary * _FLOAT_BYTES
    return logits_bytes + top_k_bytes + (tokens + requests) * decoder.hidden * element_bytes


def _logits_bytes(decoder: TextDecoder, requests: int, element_bytes: int) -> int:
    """Count the logits, and the three float32 tensors of their shape with which the sampler picks among them."""
    return requests * decoder.vocabulary * (element_bytes + 3 * _FLOAT_BYTES)


def _largest_graph(decoder: TextDecoder, options: ServingOptions) -> int:
    """Return the tokens of the largest batch that vLLM captures as a CUDA graph, or 0 if it captures none."""
    if options.enforce_eager:
        return 0
    # vLLM itself makes this exception by name.
    most = 1024 if decoder.model_type == "gpt_oss" else min(512, 2 * (options.batch_requests or 0))
    return min(most, options.batch_tokens or 0)


def _graphs_bytes(decoder: TextDecoder, largest: int) -> int:
    sizes = sum(tokens <= largest for tokens in (1, 2, 4, *range(8, 256, 8), *range(256, largest + 1, 16)))
    return sizes * (_GRAPH_BYTES + decoder.layers * _GRAPH_LAYER_BYTES)


def cache_blocks(decoder: TextDecoder, options: ServingOptions, element_bytes: int) -> Blocks:
    in_flight = _BATCHES_IN_FLIGHT * (options.batch_tokens or 0)
    kv_bytes = _KV_BYTES[options.kv_dtype] if options.kv_dtype else element_bytes
    return lay_out(decoder.caches, options.seq, in_flight, options.tensor_parallel, kv_bytes, element_bytes)


def divide_memory(
    decoder: TextDecoder, weights: ServedWeights, asked: ServingOptions, room_bytes: int | None
) -> Serving:
    tokens, requests = next(batch for least, batch in _BATCHES.items() if (room_bytes or _USUAL_CARD_BYTES) >= least)
    tokens = asked.batch_tokens or tokens
    requests = min(asked.batch_requests or requests, tokens)
    options = replace(asked, batch_tokens=tokens, batch_requests=requests)
    gpus, element_bytes = options.tensor_parallel, weights.element_bytes
    layout = cache_blocks(decoder, options, element_bytes)
    activations_bytes = _activations_bytes(decoder, gpus, options.seq, tokens, requests, element_bytes)
    margin_bytes = max(_LEAST_MARGIN_BYTES, int(_MARGIN_SHARE * activations_bytes))
    budget_bytes = int(options.gpu_utilization * (room_bytes or 0))
    outside_bytes = (room_bytes or 0) - budget_bytes
    needs = Serving(
        options=options,
        weights_bytes=_weights_bytes(weights, decoder, gpus),
        activations_bytes=activations_bytes,
        graphs_bytes=_graphs_bytes(decoder, _largest_graph(decoder, options)),
        other_bytes=_OTHER_PARALLEL_BYTES if gpus > 1 else _OTHER_ALONE_BYTES,
        margin_bytes=max(0, _START_BYTES[min(gpus, 3) - 1] + margin_bytes - outside_bytes),
        kv_bytes_per_token=layout.token_bytes,
        request_bytes=layout.request_blocks * layout.block_bytes,
    )
    if room_bytes is None:
        return needs
    kv_bytes = max(0, budget_bytes - needs.needed_bytes + needs.request_bytes)
    blocks = kv_bytes // layout.block_bytes
    found = replace(
        needs,
        room_bytes=room_bytes,
        budget_bytes=budget_bytes,
        kv_bytes=kv_bytes,
        tokens=blocks * chunks(options.seq, BLOCK_TOKENS) * BLOCK_TOKENS // layout.request_blocks,
        requests=blocks // layout.request_blocks,
    )
    if not found.requests:
        return replace(found, verdict="does not fit")
    risks = tuple(_risks(decoder, found, outside_bytes, element_bytes))
    return replace(found, verdict="tight" if risks else "fits", notes=risks)


def fewer_batch_requests(decoder: TextDecoder, found: Serving, element_bytes: int) -> int | None:
    """Return the `max_num_seqs` with which vLLM would start, if this is a hybrid with too few blocks for its own."""
    blocks = (found.kv_bytes or 0) // cache_blocks(decoder, found.options, element_bytes).block_bytes
    is_checked = decoder.state_layers and _largest_graph(decoder, found.options)
    return 1 << blocks.bit_length() - 1 if is_checked and 0 < blocks < (found.options.batch_requests or 0) else None


def _risks(decoder: TextDecoder, found: Serving, outside_bytes: int, element_bytes: int) -> Iterator[str]:
    """Yield each reason why vLLM may not start, although a request fits."""
    graph_requests = min(_largest_graph(decoder, found.options), found.options.batch_requests or 0)
    doubt_bytes = max(_LEAST_DOUBT_BYTES, _DOUBT_SHARE * (found.needed_bytes - found.request_bytes))
    if (spare_bytes := (found.kv_bytes or 0) - found.request_bytes) < doubt_bytes:
        yield f"One request leaves only {size(spare_bytes)} to spare, which is within this estimate's error."
    if fewer := fewer_batch_requests(decoder, found, element_bytes):
        yield (
            "vLLM refuses to start a hybrid with fewer blocks than requests in a batch. "
            f"Give it a max_num_seqs of {fewer} (--batch-requests)."
        )
    warm_up_bytes = CONTEXT_BYTES + _WARM_UP_LOGITS * _logits_bytes(decoder, graph_requests, element_bytes)
    if found.options.gpu_utilization < 1 and outside_bytes < warm_up_bytes:
        yield (
            f"Warm-up may need {size(warm_up_bytes)} outside the share, which leaves {size(outside_bytes)}. It then "
            "fails if vLLM has to size its cache first, as older versions do. Lower --gpu-utilization, or leave it out."
        )
