"""This module describes and sizes each quantised format, and reads one from a config's quantization_config.

It imports no torch, so that mistakes are told at once.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tuiwatch.commands.plan.config import BeyondPlan, ModelConfig, read_modelopt_file
from tuiwatch.errors import UserError

QUANTIZATION_KEY = "quantization_config"
NF4_PARAMETER_BYTES = 0.51587
"""This is a rough figure, with double quantisation."""

_FLOAT32_BYTES = 4
_BLOCK = 64
_BLOCK_OF_SCALES = 256
_WITHOUT_IT = f"Without {QUANTIZATION_KEY} you get the unquantised sizes."
_SKIP_LISTS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignored_layers", "ignore")


def chunks(length: int, size: int | None) -> int:
    """Count the pieces of that size that cover the length. With no size, one does."""
    return -(-length // size) if size else 1


@dataclass(frozen=True, slots=True)
class Blockwise:
    """This is bitsandbytes' 4-bit format: a scale for every 64 values, which double quantisation stores in a byte."""

    name: str
    double_quant: bool
    bits: int = 4

    def scale_bytes(self, rows: int, columns: int) -> int:
        blocks, table_bytes = chunks(rows * columns, _BLOCK), (1 << self.bits) * _FLOAT32_BYTES
        if not self.double_quant:
            return table_bytes + blocks * _FLOAT32_BYTES
        scales, byte_table, offset = chunks(blocks, _BLOCK_OF_SCALES), 256, 1
        return table_bytes + blocks + (scales + byte_table + offset) * _FLOAT32_BYTES


@dataclass(frozen=True, slots=True)
class Tiled:
    """This format has a scale for each tile. A row is one output's weights, and a side of None spans the matrix."""

    name: str
    bits: int
    tile_rows: int | None
    tile_columns: int | None
    scale_bits: int = 32
    zero_points: bool = False
    """This is true if each tile also has a zero point, as wide as a value."""
    group_index: bool = False
    """This is true if each column has an int32 that names its group."""

    def scale_bytes(self, rows: int, columns: int) -> int:
        tiles = chunks(rows, self.tile_rows) * chunks(columns, self.tile_columns)
        return chunks(tiles * (self.scale_bits + self.bits * self.zero_points), 8) + 4 * columns * self.group_index


Format = Blockwise | Tiled

LLM_INT8 = Tiled("int8", 8, 1, None)
MXFP4 = Tiled("mxfp4", 4, 1, 32, scale_bits=8)
_NVFP4 = Tiled("nvfp4", 4, 1, 16, scale_bits=8)
_MODELOPT_FORMATS = {
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "FP8": Tiled("fp8", 8, None, None),
    "W8A16_FP8": Tiled("fp8", 8, None, None),
    "FP8_PER_CHANNEL_PER_TOKEN": Tiled("fp8", 8, 1, None),
    "FP8_PB_WO": Tiled("fp8", 8, 128, 128),
    "MXFP8": Tiled("mxfp8", 8, 1, 32, scale_bits=8),
}


@dataclass(frozen=True, slots=True)
class Quantization:
    method: str
    description: str
    trainable_with_lora: bool
    linear: Format | None
    """This is the format of the linear layers, or None to leave them alone."""
    experts: Format | None
    """This is the format of a mixture's experts, or None to leave them alone."""
    skipped: tuple[str, ...] = ()
    """These name the modules to leave alone, or are patterns for them, as a config gives them."""
    only: tuple[str, ...] = ()
    """If there are any of these patterns, only the modules that they match are quantised."""
    text_blocks_only: bool = False
    includes_head: bool = False
    within: tuple[str, ...] = ()
    """These keys lead to the sub-config whose part of the model is quantised."""
    compute_dtype: str | None = None
    """Products are computed in this dtype, or if it is None in the weights' former one."""
    kv_dtype: str | None = None
    """This is the KV cache's type, `fp8` or `nvfp4`, if the checkpoint names one."""
    by_layer: tuple[tuple[Format, tuple[str, ...]], ...] = ()
    """Each of these is a format, with the names of the layers that have it in place of the usual one."""


def bitsandbytes_quantization(method: str, double_quant: bool = True) -> Quantization:
    """Return what bitsandbytes does to a model as transformers 5 loads it. Experts are no Linear layers there."""
    if method == "nf4":
        return _four_bit(method, double_quant)
    return Quantization(method, "int8 (LLM.int8)", True, LLM_INT8, None)


def _four_bit(kind: str, double_quant: bool) -> Quantization:
    stored = Blockwise(kind, double_quant)
    description = f"{kind} {'with' if double_quant else 'without'} double quantisation"
    return Quantization(kind, description, True, stored, None)


@dataclass(frozen=True, slots=True)
class _Settings:
    values: dict[str, Any]
    where: str

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def wrong(self, key: str, wanted: str) -> UserError:
        return UserError(f"{self.where}.{key} is {json.dumps(self.values.get(key))[:60]}, but must be {wanted}.")

    def unsupported(self, what: str) -> UserError:
        return BeyondPlan(f"{self.where} {what}, which plan cannot size. {_WITHOUT_IT}")

    def choice(self, key: str, default: Any, *allowed: Any) -> Any:
        value = self.get(key, default)
        if not any(type(value) is type(each) and value == each for each in allowed):
            raise self.wrong(key, " or ".join(map(json.dumps, allowed)))
        return value

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.choice(key, default, True, False))

    def part(self, key: str) -> "_Settings":
        if not isinstance(self.get(key, {}), dict):
            raise self.wrong(key, "an object")
        return _Settings(self.get(key, {}), f"{self.where}.{key}")

    def names(self, key: str) -> tuple[str, ...]:
        given = self.get(key, [])
        if isinstance(given, list):
            names = tuple(name for each in given for name in (each if isinstance(each, list) else [each]))
            if all(isinstance(name, str) and name for name in names):
                return names
        raise self.wrong(key, "a list of modules' names")

    def group_size(self, default: int | None) -> int | None:
        size = self.get("group_size", default)
        if type(size) is not int or not (size > 0 or size == -1):
            raise self.wrong("group_size", "a positive whole number, or -1 for whole rows")
        return None if size == -1 else size

    def block(self, key: str) -> tuple[int, int]:
        sides = self.get(key, [128, 128])
        if not (isinstance(sides, list) and len(sides) == 2 and all(type(side) is int and side > 0 for side in sides)):
            raise self.wrong(key, "two positive whole numbers")
        return sides[0], sides[1]


def quantization_in(config: ModelConfig) -> Quantization | None:
    found = dict(_statements(config.values, ()))
    file = None if found else read_modelopt_file(config)
    if file:
        found = {(): file.values}
    if not found:
        return None
    (within, values), *others = found.items()
    where = file.label if file else f"{config.label}: {'.'.join((*within, QUANTIZATION_KEY))}"
    if others:
        raise BeyondPlan(f"{where} is one of several, but plan can size only one for a model.")
    if not isinstance(values, dict):
        raise UserError(f"{where} must be an object with a quant_method.")
    settings = _Settings(values, where)
    # bitsandbytes' first configs name no method.
    method = settings.get("quant_method", "bitsandbytes" if {"load_in_4bit", "load_in_8bit"} & set(values) else None)
    if str(method).lower().startswith("modelopt") or (method is None and {"quant_algo", "quantization"} & set(values)):
        method, settings = "modelopt", settings.part("quantization") if "quantization" in values else settings
    if not isinstance(method, str):
        raise settings.wrong("quant_method", f"one of {', '.join(_READERS)}")
    if method.lower() not in _READERS:
        raise BeyondPlan(f"{where} has the method {method[:40]!r}, but plan can size only {', '.join(_READERS)}.")
    quantization = _READERS[method.lower()](settings)
    if settings.flag("dequantize"):
        raise settings.unsupported("asks for its weights to be dequantised")
    if quantization.experts is None and str(config.values.get("transformers_version")).startswith("4."):
        # That version had a Linear for each expert, so it saved them quantised.
        quantization = replace(quantization, experts=quantization.linear)
    if config.values.get("expert_dtype") == "fp4":
        quantization = replace(quantization, experts=MXFP4, description=f"{quantization.description}, mxfp4 experts")
    skipped = tuple(name for key in _SKIP_LISTS for name in settings.names(key))
    return replace(quantization, skipped=quantization.skipped + skipped, within=within)


def _statements(values: dict[str, Any], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield each quantization_config with its path. An outer one stands for those inside it, as in transformers."""
    if values.get(QUANTIZATION_KEY) not in (None, {}):
        yield path, values[QUANTIZATION_KEY]
        return
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _statements(value, (*path, key))


def _bitsandbytes(settings: _Settings) -> Quantization:
    four, eight = settings.flag("load_in_4bit"), settings.flag("load_in_8bit")
    if four == eight:
        raise UserError(f"{settings.where} must set exactly one of load_in_4bit and load_in_8bit.")
    if eight:
        if settings.flag("llm_int8_has_fp16_weight"):
            raise settings.unsupported("keeps 16-bit weights (llm_int8_has_fp16_weight)")
        return bitsandbytes_quantization("int8")
    kind = settings.choice("bnb_4bit_quant_type", "fp4", "nf4", "fp4")
    compute = settings.choice("bnb_4bit_compute_dtype", "float32", "bfloat16", "float16", "float32")
    plain = _four_bit(kind, settings.flag("bnb_4bit_use_double_quant"))
    return replace(plain, compute_dtype=compute, description=f"{plain.description}, computing in {compute}")


def _gptq(settings: _Settings) -> Quantization:
    bits, group = settings.choice("bits", None, 2, 3, 4, 8), settings.group_size(128)
    rules = settings.part("dynamic").values
    if not all(rule.startswith("-:") for rule in rules):
        raise settings.unsupported("gives some layers settings of their own (dynamic)")
    stored = Tiled(f"int{bits}", bits, 1, group, 16, zero_points=True, group_index=True)
    return replace(
        _uniform("gptq", f"GPTQ, {_layout(stored)}", True, stored),
        skipped=tuple(f"re:{rule.removeprefix('-:')}" for rule in rules),
        only=settings.names("modules_in_block_to_quantize"),
        text_blocks_only=True,
        includes_head=settings.flag("lm_head"),
    )


def _awq(settings: _Settings) -> Quantization:
    bits = settings.choice("bits", 4, 2, 3, 4, 8)
    stored = Tiled(f"int{bits}", bits, 1, settings.group_size(128), 16, zero_points=True)
    return replace(_uniform("awq", f"AWQ, {_layout(stored)}", True, stored), text_blocks_only=True)


def _fp8(settings: _Settings) -> Quantization:
    rows, columns = (
        settings.block("weight_block_size") if settings.get("weight_block_size") is not None else (None,) * 2
    )
    stored = Tiled("fp8", 8, rows, columns)
    return _uniform("fp8", f"FP8, {_layout(stored)}", True, stored)


def _fbgemm_fp8(_: _Settings) -> Quantization:
    stored = Tiled("fp8", 8, 1, None)
    return _uniform("fbgemm_fp8", f"FP8, {_layout(stored)}", False, stored)


def _mxfp4(_: _Settings) -> Quantization:
    return Quantization("mxfp4", f"MXFP4 experts, {_layout(MXFP4)}", False, None, MXFP4)


def _compressed_tensors(settings: _Settings) -> Quantization:
    groups = settings.part("config_groups")
    if len(groups.values) != 1:
        raise settings.unsupported(f"has {len(groups.values)} config_groups, not one")
    if settings.part("sparsity_config").get("format", "dense") != "dense":
        raise settings.unsupported("has sparse weights")
    formats = "pack-quantized int-quantized float-quantized naive-quantized nvfp4-pack-quantized mxfp4-pack-quantized"
    packed = "pack" in settings.choice("format", None, *formats.split())
    group = groups.part(next(iter(groups.values)))
    weights, targets = group.part("weights"), group.names("targets")
    bits, kind = weights.choice("num_bits", None, 4, 8), weights.choice("type", "int", "int", "float")
    usual = "group" if weights.get("group_size") else "tensor"
    strategy = weights.choice("strategy", usual, "tensor", "channel", "group", "tensor_group", "block")
    tile: tuple[int | None, int | None]
    if strategy == "block":
        tile = weights.block("block_structure")
    else:
        tile = None if strategy == "tensor" else 1, weights.group_size(None) if "group" in strategy else None
    stored = Tiled(
        f"{'fp' if kind == 'float' else 'int'}{bits}",
        bits if packed else 8,
        *tile,
        scale_bits=8 if (kind, bits) == ("float", 4) else 16,
        zero_points=not weights.flag("symmetric", True),
        group_index=weights.get("actorder") in ("group", True),
    )
    quantization = _uniform("compressed-tensors", f"compressed-tensors {stored.name}, {_layout(stored)}", False, stored)
    return replace(quantization, only=() if "Linear" in targets else targets, kv_dtype=_kv_dtype(settings))


def _modelopt(settings: _Settings) -> Quantization:
    skipped = tuple(map(_as_built, settings.names("exclude_modules") + settings.names("ignore")))
    by_name = {"": settings}
    if str(settings.get("quant_algo")).upper() == "MIXED_PRECISION":
        layers = settings.part("quantized_layers")
        by_name = {_as_built(name): layers.part(name) for name in layers.values}
    formats = {name: _modelopt_format(each) for name, each in by_name.items()}
    if not formats:
        raise settings.wrong("quantized_layers", "an object that names some layers")
    usual, *others = dict.fromkeys(formats.values())
    description = " and ".join(sorted({stored.name.upper() for stored in formats.values()}))
    return replace(
        _uniform("modelopt", f"ModelOpt {description}", False, usual),
        by_layer=tuple((other, tuple(name for name in formats if formats[name] == other)) for other in others),
        skipped=(*dict.fromkeys(skipped), "vision_tower", "vision_model"),
        only=tuple(filter(None, formats)),
        # The first exports list no exceptions, and leave the head alone all the same.
        includes_head=any(name.endswith("lm_head") for name in formats) or ("" in formats and bool(skipped)),
        kv_dtype=_kv_dtype(settings),
    )


def _modelopt_format(settings: _Settings) -> Tiled:
    if (algorithm := str(settings.get("quant_algo")).upper()) not in _MODELOPT_FORMATS:
        raise settings.wrong("quant_algo", f"one that plan can size: {', '.join(_MODELOPT_FORMATS)}")
    return _MODELOPT_FORMATS[algorithm]


def _as_built(name: str) -> str:
    """Turn a checkpoint's name for a layer into the built model's, which holds all of a layer's experts in one."""
    return re.sub(r"(?<=\.experts)\.\d+\b.*", "", re.sub(r"^backbone\.", "model.", name))


def _kv_dtype(settings: _Settings) -> str | None:
    scheme = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    if isinstance(scheme, dict):
        return {"8": "fp8", "4": "nvfp4"}.get(str(scheme.get("num_bits")))
    return {"FP8": "fp8", "NVFP4": "nvfp4"}.get(str(scheme).upper())


def _uniform(method: str, description: str, trainable_with_lora: bool, stored: Tiled) -> Quantization:
    return Quantization(method, description, trainable_with_lora, stored, stored)


def _layout(stored: Tiled) -> str:
    rows, columns = stored.tile_rows, stored.tile_columns
    if columns is None:
        return f"{stored.bits} bits with a scale for each {'row' if rows else 'matrix'}"
    return f"{stored.bits} bits in " + (f"groups of {columns}" if rows == 1 else f"blocks of {rows}x{columns}")


_READERS: dict[str, Callable[[_Settings], Quantization]] = {
    "bitsandbytes": _bitsandbytes,
    "gptq": _gptq,
    "awq": _awq,
    "fp8": _fp8,
    "fbgemm_fp8": _fbgemm_fp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
}
