"""This module estimates how many requests fit when vLLM serves a model, and what would help if none does."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tuiwatch.commands.plan.building import BuiltModel
from tuiwatch.commands.plan.config import as_user_error
from tuiwatch.commands.plan.gpus import GpuRoom
from tuiwatch.commands.plan.quantization.formats import LLM_INT8, Blockwise
from tuiwatch.commands.plan.results import Serving, ServingChange, ServingOptions
from tuiwatch.commands.plan.serving import budget
from tuiwatch.commands.plan.serving.decoder import TextDecoder, read_decoder
from tuiwatch.errors import UserError
from tuiwatch.units import GIB, plural

_SHORTEST_SEQ = 512
_MOST_GPUS = 64
_SMALL_BATCH_TOKENS, _SMALL_BATCH_REQUESTS = 1024, 32
_FOUR_BIT_NOTE = (
    "vLLM needs vllm-bnb-plugin for nf4. Unlike transformers, it quantises experts too, and undoes double quantisation."
)
_EIGHT_BIT_NOTE = "vLLM needs vllm-bnb-plugin for int8, and a checkpoint that was saved in int8."


def _smallest_used(sizes: Sequence[int], gpus: int) -> int | None:
    """Return the smallest of the roomiest GPUs, by which vLLM sizes every cache. A lone size stands for any number."""
    return min(sorted(sizes, reverse=True)[:gpus], default=None)


def _too_few_gpus(sizes: Sequence[int], gpus: int) -> bool:
    return 1 < len(sizes) < gpus


@dataclass(frozen=True, slots=True)
class _Setup:
    weights: budget.ServedWeights
    options: ServingOptions
    flags: tuple[str, ...] = ()

    def changed(self, flags: str, options: ServingOptions, weights: budget.ServedWeights | None = None) -> "_Setup":
        return _Setup(weights or self.weights, options, (*self.flags, flags))

    def with_batch_requests(self, requests: int) -> "_Setup":
        others = (each for each in self.flags if not each.startswith("--batch-requests"))
        options = replace(self.options, batch_requests=requests)
        return _Setup(self.weights, options, (*others, f"--batch-requests {requests}"))


def _changes_that_fit(
    decoder: TextDecoder, weights: budget.ServedWeights, options: ServingOptions, sizes: Sequence[int]
) -> tuple[ServingChange, ...]:
    def first(setups: Iterable[_Setup]) -> ServingChange | None:
        for setup in setups:
            room_bytes = _smallest_used(sizes, setup.options.tensor_parallel)
            found = budget.divide_memory(decoder, setup.weights, setup.options, room_bytes)
            if found.requests and (fewer := budget.fewer_batch_requests(decoder, found, weights.element_bytes)):
                return first([setup.with_batch_requests(fewer)])
            if found.kv_bytes and found.requests and found.verdict:
                flags = " ".join(setup.flags)
                return ServingChange(flags, found.weights_bytes, found.kv_bytes, found.requests, found.verdict)
        return None

    now = _Setup(weights, options)
    packed = list(_quantized(now))
    alone = [first(each) for each in (_smaller_batch(now), _shorter(now), _fp8(now), packed)]
    tried = [*alone[:-1], first(_more_gpus(now, decoder, sizes)), alone[-1]]
    if packed and not any(alone):
        # Nothing alone does without more GPUs, so the smallest weights are tried with the rest.
        tried.append(first([*_fp8(packed[0]), *_shorter(packed[0]), *_more_gpus(packed[0], decoder, sizes)]))
    if not any(tried):
        tried.append(first(each for more in _more_gpus(now, decoder, sizes) for each in _shorter(more)))
    return tuple(change for change in tried if change)


def _smaller_batch(setup: _Setup) -> Iterator[_Setup]:
    tokens = min(setup.options.batch_tokens or _SMALL_BATCH_TOKENS, _SMALL_BATCH_TOKENS)
    requests = min(setup.options.batch_requests or tokens, tokens, _SMALL_BATCH_REQUESTS)
    smaller = setup.changed(f"--batch-tokens {tokens}", replace(setup.options, batch_tokens=tokens))
    yield smaller.with_batch_requests(requests)


def _shorter(setup: _Setup) -> Iterator[_Setup]:
    seq = 1 << setup.options.seq.bit_length()
    while (seq := seq // 2) >= _SHORTEST_SEQ:
        if seq < setup.options.seq:
            yield setup.changed(f"--seq {seq}", replace(setup.options, seq=seq))


def _fp8(setup: _Setup) -> Iterator[_Setup]:
    if setup.options.kv_dtype is None:
        yield setup.changed("--kv-dtype fp8", replace(setup.options, kv_dtype="fp8"))


def _more_gpus(setup: _Setup, decoder: TextDecoder, sizes: Sequence[int]) -> Iterator[_Setup]:
    for gpus in range(setup.options.tensor_parallel + 1, _MOST_GPUS + 1):
        if not decoder.why_not_split(gpus):
            cards = f" --gpus {gpus}x{min(sizes) / GIB:.4g}GiB" if _too_few_gpus(sizes, gpus) else ""
            yield setup.changed(f"--tensor-parallel {gpus}{cards}", replace(setup.options, tensor_parallel=gpus))


def _quantized(setup: _Setup) -> Iterator[_Setup]:
    if setup.weights.quantizable:
        yield setup.changed("--quantize nf4", setup.options, budget.in_four_bits(setup.weights))


def estimate_serving(built: BuiltModel, options: ServingOptions, rooms: Sequence[GpuRoom]) -> Serving:
    # A size of 0 leaves a GPU out, unless all are full.
    sizes = [room.free_bytes for room in rooms if room.free_bytes] or [0] * bool(rooms)
    _check_options(options, sizes)
    stored = built.quantization
    options = replace(options, kv_dtype=options.kv_dtype or (stored.kv_dtype if stored else None))
    four_bit = stored is not None and isinstance(stored.linear, Blockwise)
    eight_bit = stored is not None and stored.linear is LLM_INT8
    with as_user_error(f"--serve cannot estimate {type(built.module).__name__}", UserError):
        decoder = read_decoder(built.module)
        stored_bytes = built.module.get_input_embeddings().weight.element_size()
        halved = stored_bytes == 4 and options.dtype is None
        weights = budget.read_weights(built.module, decoder, 2 if halved else stored_bytes, halved, four_bit)
    if stored_bytes > 4:
        raise UserError("vLLM serves no model in fp64. Give --dtype bf16, fp16 or fp32.")
    if eight_bit and (decoder.experts_per_token or options.tensor_parallel > 1):
        raise UserError("vLLM serves bitsandbytes' int8 only on one GPU, and not with experts. Try --quantize nf4.")
    _check_model(options, decoder, built.positions)
    serving = budget.divide_memory(decoder, weights, options, _smallest_used(sizes, options.tensor_parallel))
    changes = _changes_that_fit(decoder, weights, options, sizes) if serving.requests == 0 else ()
    notes = [*serving.notes, *_notes(serving, decoder, weights.element_bytes, halved)]
    if four_bit or eight_bit or any("--quantize" in change.flags for change in changes):
        notes.append(_EIGHT_BIT_NOTE if eight_bit else _FOUR_BIT_NOTE)
    return replace(serving, changes=changes, notes=tuple(notes))


def _check_options(options: ServingOptions, sizes: Sequence[int]) -> None:
    if not 0 < options.gpu_utilization <= 1:
        raise UserError("--gpu-utilization is a share of the GPU: give a number above 0 and up to 1, such as 0.9.")
    if options.batch_tokens and options.batch_tokens < (options.batch_requests or 0):
        raise UserError("each request of a batch takes a token, so --batch-tokens cannot be below --batch-requests.")
    if _too_few_gpus(sizes, options.tensor_parallel):
        raise UserError(
            f"--tensor-parallel {options.tensor_parallel} needs that many GPUs, and there are {len(sizes)}. "
            "Give more in --gpus, or one size for them all."
        )


def _check_model(options: ServingOptions, decoder: TextDecoder, positions: int | None) -> None:
    if positions and options.seq > positions:
        raise UserError(f"--seq {options.seq} is beyond the model's {positions:,} positions.")
    if what := decoder.why_not_split(options.tensor_parallel):
        possible = [str(gpus) for gpus in range(1, decoder.heads + 1) if not decoder.why_not_split(gpus)]
        raise UserError(
            f"--tensor-parallel {options.tensor_parallel} does not suit this model: {what} cannot be split evenly. "
            f"It can take {', '.join(possible)}."
        )


def _notes(serving: Serving, decoder: TextDecoder, element_bytes: int, halved: bool) -> Iterator[str]:
    gpus, layers = serving.options.tensor_parallel, sum(decoder.caches.values())
    if halved:
        yield "vLLM serves a float32 model in 16 bits, so it is sized that way. --dtype fp32 keeps it as it is."
    if decoder.window and decoder.window < serving.options.seq:
        yield (
            f"A layer with a window keeps at most its {decoder.window:,} tokens and two batches, so a lower "
            "--batch-tokens can leave room for more requests."
        )
    if decoder.state_layers:
        yield f"Each request's cache includes a state of fixed size in {plural(decoder.state_layers, 'layer')}."
    if (padded := budget.cache_blocks(decoder, serving.options, element_bytes).padded_layers) > layers:
        yield f"vLLM groups layers by their kind, which pads the cache from {layers} layers to {padded}."
    if gpus > 1 and decoder.latent_size:
        yield "Latent attention keeps its whole cache on every GPU."
    elif gpus > decoder.kv_heads:
        yield f"There are more GPUs than KV heads ({decoder.kv_heads}), so each head's cache is on several."
    if decoder.has_tower:
        yield "The weights include the image or audio encoder. Its activations are left out."
