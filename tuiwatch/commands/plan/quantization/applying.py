"""This module finds the layers that a quantisation applies to, and packs them on the meta device."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tuiwatch.commands.plan import internals
from tuiwatch.commands.plan.quantization.formats import LLM_INT8, Blockwise, Format, Quantization
from tuiwatch.errors import UserError
from tuiwatch.units import size

# Configs name modules as the checkpoint does, and transformers 5 has moved or renamed these.
_WRAPPERS = re.compile(r"^((model|language_model)\.)+")
_RENAMED = {"block_sparse_moe": "mlp"}

_EXPERTS_NOTE = (
    "With bitsandbytes, transformers 5 leaves the experts unquantised, and they take {size}. "
    "A checkpoint in GPTQ, AWQ, FP8 or MXFP4 has them packed."
)


def layers_to_quantize(torch: Any, model: Any, quantization: Quantization) -> Iterator[tuple[Any, list[str]]]:
    """Yield each linear layer with no names, and each group of experts with the names of its matrices."""
    named = dict(model.named_modules())
    skipped = _matcher([*quantization.skipped, *internals.kept_in_float32(model)])
    wanted = _matcher(quantization.only) if quantization.only else None
    scope = _scope(model, named, quantization)
    head, shared = _head(model, named), _shared_weights(named)
    for name, module in named.items():
        linear, matrices = _is_linear(torch, module, quantization), _expert_matrices(module)
        if not (linear or matrices) or skipped(name) or (linear and id(module.weight) in shared):
            continue
        if module is head:
            if quantization.includes_head:
                yield module, []
            continue
        in_block = any(part.isdigit() for part in name.split("."))
        if not f"{name}.".startswith(scope) or (quantization.text_blocks_only and not in_block):
            continue
        if linear and (not wanted or wanted(name)):
            yield module, []
        elif matrices and (not wanted or any(map(wanted, _expert_aliases(name)))):
            yield module, matrices


def _is_linear(torch: Any, module: Any, quantization: Quantization) -> bool:
    """Tell whether it is a linear layer. A router or MultiheadAttention's projection is not."""
    kind = type(module).__name__
    if isinstance(module, torch.nn.Linear):
        if quantization.experts is None:
            # bitsandbytes under transformers 5 passes over every subclass, such as Falcon's.
            return type(module) is torch.nn.Linear
        return kind.endswith("Linear") and kind != "NonDynamicallyQuantizableLinear"
    return kind == "Conv1D" and hasattr(module, "nf")


def _expert_matrices(module: Any) -> list[str]:
    kind = type(module).__name__
    if "Expert" not in kind:
        return []
    # DBRX stacks its experts along the rows.
    dimensions = 2 if kind == "DbrxExpertGLU" else 3
    own = internals.own_parameters(module)
    return [name for name, parameter in own.items() if parameter.dim() == dimensions and "bias" not in name]


def _expert_aliases(name: str) -> list[str]:
    """Return the names that a config may use for experts, each of which has its own layers in a checkpoint."""
    return [name, f"{name}.0.down_proj", f"{name}.0.w2"]


def _head(model: Any, named: dict[str, Any]) -> Any:
    """Return the output embeddings, or else the last layer with weights."""
    if hasattr(model, "get_output_embeddings") and (head := model.get_output_embeddings()) is not None:
        return head
    return next((module for module in reversed(named.values()) if internals.own_parameters(module)), None)


def _shared_weights(named: dict[str, Any]) -> set[int]:
    seen: set[int] = set()
    shared: set[int] = set()
    for module in named.values():
        for key in map(id, internals.own_parameters(module).values()):
            (shared if key in seen else seen).add(key)
    return shared


def _scope(model: Any, named: dict[str, Any], quantization: Quantization) -> tuple[str, ...]:
    """Return the prefixes of the names in the quantised part of the model."""
    whole = config = getattr(model, "config", None)
    for key in quantization.within:
        config = getattr(config, key, None)
    if quantization.text_blocks_only and config is not None and not getattr(config, "is_encoder_decoder", False):
        config = config.get_text_config()
    if config is whole:
        return ("",)
    configs = {name: vars(module).get("config") for name, module in named.items()}
    # Some models give their parts copies.
    found = [name for name, own in configs.items() if own is config]
    found = found or [name for name, own in configs.items() if type(own) is type(config)]
    if config is None or not found:
        where = ".".join(quantization.within) or "text_config"
        raise UserError(f"cannot tell which part of {type(model).__name__} the quantised {where} describes.")
    return tuple(f"{name}." for name in found)


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Return a test for names. A pattern is `re:` and an expression, or parts of a name with * for anything."""
    if not patterns:
        return lambda _: False
    try:
        expression = re.compile("|".join(f"(?:{_expression(pattern)})" for pattern in patterns))
    except re.error as error:
        raise UserError(f"quantization_config has a bad pattern for modules: {error.msg}.") from error

    def matches(name: str) -> bool:
        bare = _WRAPPERS.sub("", name)
        forms = (name, bare, f"model.{bare}", f"language_model.model.{bare}")
        return any(map(expression.match, dict.fromkeys(forms)))

    return matches


def _expression(pattern: str) -> str:
    for old, new in _RENAMED.items():
        pattern = pattern.replace(old, new)
    if pattern.startswith("re:"):
        return pattern.removeprefix("re:")
    bare = _WRAPPERS.sub("", pattern).removesuffix(".weight")
    # transformers reads these as expressions, in which a dot also matches itself; vLLM reads them as globs.
    body = re.sub(r"(?<![.\])])\*", ".*", bare)
    start = "" if _WRAPPERS.match(pattern) else r"(?:.*\.)?"
    return rf"{start}(?:{body})(?:(?<=\.)|(?=\.|$))"


def quantize(torch: Any, module: Any, quantization: Quantization, copies: Mapping[int, int] = {}) -> tuple[str, ...]:
    """Pack the weights in place, and return notes. `copies` says, by id, how many a module stands for."""
    # That module imports torch, which must wait until a config's mistakes have been told.
    from tuiwatch.commands.plan.quantization.layers import pack_experts, pack_linear

    kind = type(module).__name__
    if any(map(internals.packed_names, module.modules())):
        raise UserError(f"{kind} is already quantised.")
    layers = layers_to_quantize(torch, module, quantization)
    found = [(part, names) for part, names in layers if names or quantization.linear]
    if not found:
        what = "plain Linear layers besides its head" if quantization.linear else "experts"
        raise UserError(f"{quantization.method} has nothing to quantise: {kind} has no {what}, or all are skipped.")
    own: dict[int, Format] = {}
    for stored, patterns in quantization.by_layer:
        matches = _matcher(patterns)
        own |= {id(part): stored for name, part in module.named_modules() if matches(name)}
    left_bytes = 0
    for part, names in found:
        if names and quantization.experts:
            pack_experts(part, names, own.get(id(part), quantization.experts), quantization.compute_dtype)
        elif names:
            left_bytes += _own_bytes(part) * copies.get(id(part), 1)
        elif quantization.linear:
            pack_linear(part, own.get(id(part), quantization.linear), quantization.compute_dtype)
    return (_EXPERTS_NOTE.format(size=size(left_bytes)),) if left_bytes else ()


def unsharded_scales(module: Any) -> set[Any]:
    """Return the scales that bitsandbytes keeps whole on every rank, for fully_shard's `ignored_params`."""
    return {
        getattr(part, name)
        for part in module.modules()
        for name in internals.packed_names(part)
        if name.endswith("_scales") and _by_bitsandbytes(internals.packing_of(part, name).format)
    }


def _by_bitsandbytes(stored: object) -> bool:
    return isinstance(stored, Blockwise) or stored == LLM_INT8


def _own_bytes(module: Any) -> int:
    return sum(parameter.nbytes for parameter in module.parameters(recurse=False))
