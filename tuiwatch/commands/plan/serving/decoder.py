"""This module reads a text decoder's dimensions and each layer's cache, and refuses a cache that it cannot size."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from tuiwatch.commands.plan.config import require
from tuiwatch.commands.plan.serving.cache import BLOCK_TOKENS, KeysAndValues, LayerCache, State
from tuiwatch.errors import UserError

_ATTENTION = re.compile(r"Attention|Attn|MLA")
_TOWER = re.compile(r"vision|visual|image|audio")
_WINDOW_KEYS = {
    "sliding_attention": "sliding_window",
    "attention": "sliding_window",
    "chunked_attention": "attention_chunk_size",
}
_STATE_KINDS = {"linear_attention", "mamba", "conv"}
_UNCACHED_KINDS = {"mlp", "moe"}
_KNOWN_KINDS = {"full_attention", "hybrid", *_WINDOW_KEYS, *_STATE_KINDS, *_UNCACHED_KINDS}
_DELTA_BLOCK_TOKENS = 64
_LATENT_BLOCK_TOKENS = 128
_VOCABULARY_MULTIPLE = 64


@dataclass(frozen=True, slots=True)
class TextDecoder:
    layers_name: str
    """This is the path of its list of layers."""
    layers: int
    caches: Mapping[LayerCache, int]
    """This counts the layers that keep each kind of cache."""
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    latent_size: int
    """This is what latent attention caches for a token in a layer, or 0."""
    intermediate: int
    expert_intermediate: int
    experts_per_token: int
    vocabulary: int
    rotary_elements: int
    """This is the size of vLLM's table of sines and cosines."""
    has_tower: bool
    model_type: str

    @property
    def window(self) -> int | None:
        windows = (cache.window for cache in self.caches if isinstance(cache, KeysAndValues) and cache.window)
        return min(windows, default=None)

    @property
    def state_layers(self) -> int:
        return sum(layers for cache, layers in self.caches.items() if isinstance(cache, State))

    @property
    def padded_vocabulary(self) -> int:
        return -(-self.vocabulary // _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE

    def kv_heads_each(self, gpus: int) -> int:
        return max(1, self.kv_heads // gpus)

    def why_not_split(self, gpus: int) -> str | None:
        if self.heads % gpus:
            return f"its {self.heads} attention heads"
        if not self.latent_size and self.kv_heads % gpus and gpus % self.kv_heads:
            return f"its {self.kv_heads} KV heads"
        if self.padded_vocabulary % gpus:
            return f"its vocabulary, padded to {self.padded_vocabulary:,} tokens,"
        width = next((each for each in (self.intermediate, self.expert_intermediate) if each % gpus), None)
        return f"its MLP of width {width:,}" if width else None


def read_decoder(module: Any) -> TextDecoder:
    whole = getattr(module, "config", None)
    if whole is None or not hasattr(whole, "get_text_config"):
        _refuse(module, "it has no transformers config to say what its KV cache holds")
    if getattr(whole, "is_encoder_decoder", False):
        _refuse(module, "it is an encoder-decoder, whose cache also depends on the encoder's input")
    if not (hasattr(module, "can_generate") and module.can_generate()):
        _refuse(module, "it generates no text, so it keeps no KV cache")
    config = whole.get_text_config()
    # A config whose heads differ by layer gives them only for a layer.
    if getattr(config, "per_layer_attributes", None):
        config = config.per_layer_config[0]
    name, layers = _layers(module, config)
    _check_attention(module, config, layers)
    hidden, heads, vocabulary = (_number(config, key) for key in ("hidden_size", "num_attention_heads", "vocab_size"))
    if not (hidden and heads and vocabulary):
        _refuse(module, "its config gives no attention heads, hidden size or vocabulary that hold for every layer")
    rank, rotary_size = _number(config, "kv_lora_rank"), _number(config, "qk_rope_head_dim")
    head_size = _number(config, "qk_nope_head_dim" if rank else "head_dim", "kv_channels") or hidden // heads
    experts_per_token = _number(
        config, "num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts"
    )
    intermediate = _number(config, "intermediate_size", "ffn_hidden_size", "ffn_dim", "n_inner") or 4 * hidden
    kv_heads, value_size = _kv_heads(config) or heads, _number(config, "v_head_dim") or head_size
    stated = (1, rank + rotary_size, 0) if rank else (kv_heads, head_size, value_size)
    caches = Counter(_caches(module, config, layers, stated))
    if not any(isinstance(cache, KeysAndValues) for cache in caches):
        _refuse(module, "none of its layers keeps a KV cache of its own")
    return TextDecoder(
        layers_name=name,
        layers=len(layers),
        caches=caches,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        value_size=value_size,
        latent_size=rank + rotary_size if rank else 0,
        intermediate=intermediate,
        expert_intermediate=(_number(config, "moe_intermediate_size") or intermediate) if experts_per_token else 0,
        experts_per_token=experts_per_token,
        vocabulary=vocabulary,
        rotary_elements=_rotary_positions(config) * (rotary_size or head_size),
        has_tower=whole.get_text_config() is not whole,
        model_type=config.model_type,
    )


def _refuse(module: Any, why: str) -> NoReturn:
    raise UserError(f"--serve cannot estimate {type(module).__name__}: {why}. Without --serve, plan sizes its weights.")


def _number(config: Any, *keys: str) -> int:
    """Return a dimension by the first that the config has of the names that families give it, or else 0."""
    return next((value for key in keys if type(value := getattr(config, key, None)) is int and value > 0), 0)


def _kv_heads(config: Any) -> int:
    # The larger Falcons keep the flag of the smaller, and ignore it.
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", False):
        return 1
    nested = _number(getattr(config, "attn_config", None), "kv_n_heads")
    return nested or _number(config, "num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num")


def _rotary_positions(config: Any) -> int:
    """Count the rows of vLLM's rotary tables. Each kind of layer may have its own, which linear scaling lengthens."""
    stated = None if getattr(config, "alibi", False) else getattr(config, "rope_parameters", None)
    tables = ([each for each in stated.values() if isinstance(each, dict)] or [stated]) if stated else []
    lengths = sum(each["factor"] if each.get("rope_type") == "linear" else 1 for each in tables)
    return int(lengths * _number(config, "max_position_embeddings"))


def _layers(module: Any, config: Any) -> tuple[str, list[Any]]:
    kind, count = require("torch").nn.ModuleList, _number(config, "num_hidden_layers", "num_layers")
    for name, part in module.named_modules():
        if isinstance(part, kind) and len(part) == count and not _TOWER.search(name) and any(map(_has_parts, part)):
            return name, list(part)
    _refuse(module, "no single stack of decoder layers matches its config")


def _has_parts(layer: Any) -> bool:
    return any(True for _ in layer.children())


def _recurrent(layer: Any) -> list[Any]:
    """Return the parts that keep a state. Each starts with a short convolution over the tokens."""
    convolution = require("torch").nn.Conv1d
    return [part for part in layer.modules() if any(isinstance(child, convolution) for child in part.children())]


def _attentions(layer: Any) -> list[Any]:
    return [part for part in layer.modules() if _ATTENTION.search(type(part).__name__) and not _recurrent(part)]


def _check_attention(module: Any, config: Any, layers: list[Any]) -> None:
    found = [_attentions(layer) for layer in layers]
    if not any(found):
        _refuse(module, "it has no attention of a known kind, so it keeps no KV cache that can be sized")
    if unknown := set(getattr(config, "layer_types", None) or ()) - _KNOWN_KINDS:
        _refuse(module, f"the cache of its {min(unknown)} layers is not sized")
    if getattr(config, "cross_attention_layers", None) or getattr(config, "add_cross_attention", False):
        _refuse(module, "its cross-attention also caches an encoder's output")
    if _number(config, "index_topk"):
        _refuse(module, "its sparse attention keeps a second cache, which is not sized")
    # Some decoders' configs leave is_decoder false, and some of their layers never say that they are causal.
    causal = [part.is_causal for parts in found for part in parts if hasattr(part, "is_causal")]
    if causal and not any(causal) and not getattr(config, "is_decoder", False):
        _refuse(module, "it is an encoder, so it keeps no KV cache")


def _caches(module: Any, config: Any, layers: list[Any], stated: tuple[int, int, int]) -> Iterator[LayerCache]:
    """Yield each layer's caches. `stated` has the config's KV heads, and the sizes of a key and of a value."""
    kinds = getattr(config, "layer_types", None) or ["attention"] * len(layers)
    # The last layers of some models read the cache of earlier ones.
    own = len(layers) - _number(config, "num_kv_shared_layers")
    for layer, kind in zip(layers[:own], kinds, strict=False):
        recurrent, attentions = _recurrent(layer), _attentions(layer)
        yield from (_state(module, config, part) for part in recurrent)
        if attentions and kind not in _STATE_KINDS:
            window = _number(config, _WINDOW_KEYS[kind]) if kind in _WINDOW_KEYS else None
            heads, key_size, value_size = _heads(module, attentions, stated)
            yield KeysAndValues(heads, key_size + value_size, window or None)
        elif not recurrent and kind not in _UNCACHED_KINDS:
            _refuse(module, "some of its layers keep a state of an unknown kind in place of a KV cache")


def _heads(module: Any, attentions: list[Any], stated: tuple[int, int, int]) -> tuple[int, int, int]:
    """Read a layer's KV heads, key size and value size from its projections, if it has separate ones."""
    found = [part for part in attentions if hasattr(getattr(part, "k_proj", None), "out_features")]
    if not found:
        return stated
    attention = found[0]
    key_size = _number(attention, "head_dim") or stated[1]
    heads, rest = divmod(attention.k_proj.out_features, key_size)
    if rest or len(found) > 1:
        _refuse(module, "its layers' keys are not one set of whole heads")
    # A layer that makes its values from its keys still caches both.
    values = getattr(getattr(attention, "v_proj", None), "out_features", heads * key_size)
    return heads, key_size, values // heads


def _state(module: Any, config: Any, part: Any) -> State:
    """Size the state of a gated delta net, of Kimi's variant of it, of Mamba, or of a convolution alone."""
    convolutions = [child for child in part.children() if isinstance(child, require("torch").nn.Conv1d)]
    inputs = sum(each.in_channels * (each.kernel_size[0] - 1) for each in convolutions)
    in_float32 = "float32" in (getattr(config, key, None) for key in ("mamba_ssm_dtype", "mamba_ssm_cache_dtype"))
    multiple = BLOCK_TOKENS
    if hasattr(part, "head_v_dim"):
        matrix, multiple = part.num_v_heads * part.head_k_dim * part.head_v_dim, _DELTA_BLOCK_TOKENS
    elif hasattr(part, "forget_gate"):
        matrix, multiple, in_float32 = part.num_heads * part.head_dim**2, _LATENT_BLOCK_TOKENS, True
    elif hasattr(part, "ssm_state_size"):
        matrix = part.intermediate_size * part.ssm_state_size
    elif type(part).__name__.endswith("ShortConv"):
        matrix = 0
    else:
        _refuse(module, f"the state that its {type(part).__name__} layers keep is not sized")
    return State(inputs, matrix, multiple) if in_float32 else State(inputs + matrix, 0, multiple)
