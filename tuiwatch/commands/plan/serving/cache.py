"""This module says what each kind of layer keeps for a request, and lays that out in blocks as vLLM does."""

from collections.abc import Mapping
from dataclasses import dataclass

from tuiwatch.commands.plan.quantization.formats import chunks

BLOCK_TOKENS = 16
_NEARLY_EQUAL = 1.5
# A request has its state, the one before it, and a checkpoint for the prefix cache.
_STATE_BLOCKS = 3


@dataclass(frozen=True, slots=True)
class KeysAndValues:
    """This is what an attention layer keeps for each token. Latent attention counts as one head."""

    heads: int
    head_elements: int
    window: int | None

    def token_bytes(self, gpus: int, element_bytes: float) -> int:
        return int(max(1, self.heads // gpus) * self.head_elements * element_bytes)


@dataclass(frozen=True, slots=True)
class State:
    """This is what a recurrent layer keeps for a request of any length."""

    elements: int
    float32_elements: int
    block_multiple: int
    """The layer's kernels need the tokens of a block to be a multiple of this."""

    def request_bytes(self, gpus: int, element_bytes: int) -> int:
        return (self.elements * element_bytes + self.float32_elements * 4) // gpus


LayerCache = KeysAndValues | State


@dataclass(frozen=True, slots=True)
class Blocks:
    token_bytes: int
    """This is one token's keys and values in all layers, without padding."""
    block_bytes: int
    request_blocks: int
    padded_layers: int


def lay_out(
    caches: Mapping[LayerCache, int], seq: int, tokens_in_flight: int, gpus: int, kv_bytes: float, state_bytes: int
) -> Blocks:
    """Size the blocks for these counts of layers. `kv_bytes` and `state_bytes` are the sizes of one value."""
    widths = {cache: cache.token_bytes(gpus, kv_bytes) for cache in caches if isinstance(cache, KeysAndValues)}
    # Every layer's page has one size, which must also hold a state.
    widest = max(widths.values())
    page_bytes = BLOCK_TOKENS * widest
    for state in (cache for cache in caches if isinstance(cache, State)):
        step_bytes = state.block_multiple * widest
        page_bytes = max(page_bytes, chunks(state.request_bytes(gpus, state_bytes), step_bytes) * step_bytes)

    def pages(cache: LayerCache) -> int:
        if isinstance(cache, State):
            return _STATE_BLOCKS
        # A narrower layer puts more tokens in a page if they fill it exactly, and is padded if not.
        fills = page_bytes % (BLOCK_TOKENS * widths[cache]) == 0
        tokens = page_bytes // (widths[cache] if fills else widest)
        if cache.window is None:
            return chunks(seq, tokens)
        return chunks(min(seq, cache.window - 1 + tokens_in_flight), tokens) + 1

    # A block has a page for each layer of a group. Groups are of one kind and one size, so a short one is padded.
    fewest, most = min(caches.values()), max(caches.values())
    group = most if most < _NEARLY_EQUAL * fewest else fewest
    groups = {cache: chunks(layers, group) for cache, layers in caches.items()}
    return Blocks(
        token_bytes=sum(width * caches[cache] for cache, width in widths.items()),
        block_bytes=group * page_bytes,
        request_blocks=sum(count * pages(cache) for cache, count in groups.items()),
        padded_layers=group * sum(groups.values()),
    )
