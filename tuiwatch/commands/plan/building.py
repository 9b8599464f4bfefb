"""This module builds the user's model on the meta device, where tensors have shapes and no memory."""

import os
import re
import runpy
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tuiwatch.commands.plan import internals
from tuiwatch.commands.plan.config import BeyondPlan, ModelConfig, as_user_error, error_summary, read_config, require
from tuiwatch.commands.plan.quantization import applying, formats
from tuiwatch.errors import UserError

# The order matters: encoders such as BERT have a causal class too, and BART has several.
_HEADS = (
    "AutoModelForSeq2SeqLM",
    "AutoModelForMaskedLM",
    "AutoModelForImageTextToText",
    "AutoModelForSpeechSeq2Seq",
    "AutoModelForCausalLM",
    "AutoModelForImageClassification",
    "AutoModel",
)
_KERNEL_KEYS = ("attn_implementation", "experts_implementation")
_OF_DEVICES = re.compile(r"meta(?![a-z])|cuda|gpu|nvidia|nccl", re.IGNORECASE)
_MISTAKES = (SyntaxError, NameError, KeyError, AttributeError, FileNotFoundError)


@dataclass(frozen=True, slots=True)
class BuiltModel:
    module: Any
    example: Any = None
    """These are the example inputs that the user's function returned with the model."""
    notes: tuple[str, ...] = ()
    positions: int | None = None
    """This is the longest sequence that the model takes."""
    quantization: formats.Quantization | None = None
    rebuild: "Callable[[], BuiltModel] | None" = None
    """This calls the user's function again, since what it returns may not survive being copied."""


def build(
    model: str,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    quantize: str | None = None,
    double_quant: bool = True,
) -> BuiltModel:
    asked = formats.bitsandbytes_quantization(quantize, double_quant) if quantize else None
    path, _, function = model.rpartition(":")
    if path.endswith(".py"):
        built = _quantized(_from_function(os.path.expanduser(path), function, dtype), asked)
        return replace(built, rebuild=partial(build, model, dtype, trust_remote_code, quantize, double_quant))
    source = read_config(model)
    stated = formats.quantization_in(source)
    if stated and asked:
        raise UserError(f"{source.label} is already quantised ({stated.description}), so leave out --quantize.")
    return _quantized(_from_config(source, dtype, trust_remote_code, stated or asked), stated or asked)


def _quantized(built: BuiltModel, quantization: formats.Quantization | None) -> BuiltModel:
    if quantization is None:
        return built
    with as_user_error(f"cannot quantise {type(built.module).__name__}"):
        notes = applying.quantize(require("torch"), built.module, quantization)
    return replace(built, notes=built.notes + notes, quantization=quantization)


def _from_function(path: str, name: str, dtype: str | None) -> BuiltModel:
    if not os.path.isfile(path):
        raise UserError(f"there is no file {path}.")
    torch = require("torch")
    # It finds the modules beside it, as a script does, and those of the project that it lies in, as with `python -m`.
    folder = os.path.dirname(os.path.abspath(path))
    package = os.path.relpath(folder).replace(os.sep, ".")
    is_in_project = not package.startswith(".")
    folders = [folder, os.getcwd()] if is_in_project else [folder]
    if sys.path[: len(folders)] != folders:
        sys.path[:0] = folders
    words, sys.argv = sys.argv, [path]
    try:
        with torch.device("meta"):
            function = runpy.run_path(path, run_name=f"{package}." * is_in_project + "tuiwatch_planned").get(name)
            result = function() if callable(function) else None
    except (Exception, SystemExit) as error:
        raise _failure(path, name, error) from error
    finally:
        sys.argv = words
    if not callable(function):
        raise UserError(f"{path} has no function {name!r}.")
    module, example = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
    if not isinstance(module, torch.nn.Module):
        raise UserError(f"{path}:{name} returned {type(module).__name__}, not a module or (module, example inputs).")
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        raise UserError(f"{path}:{name} has lazy layers, whose sizes are unknown. Call the model once in {name}.")

    def without_values(tensor: Any) -> Any:
        cast = getattr(torch, dtype) if dtype and tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to("meta", cast)

    with as_user_error(f"cannot move {path}:{name} to the meta device"):
        internals.replace_tensors(torch, module, without_values)
    return BuiltModel(module, example, positions=_positions(getattr(module, "config", None)))


def _failure(path: str, name: str, error: BaseException) -> UserError:
    """Say what the user's code raised and on which of its lines, and blame the meta device only if that may be why."""
    libraries = re.compile(rf"<|{re.escape(os.path.dirname(os.__file__))}/|.*/(site|dist)-packages/")
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [frame for frame in frames if frame.filename == path or not libraries.match(frame.filename)]
    if isinstance(error, SyntaxError) and error.filename:
        own.append(traceback.FrameSummary(error.filename, error.lineno or 1, name))
    cause = (f"{own[-1].filename}, line {own[-1].lineno}: " if own else "") + error_summary(error)
    if isinstance(error, ImportError):
        return import_failure(f"{path}:{name}", cause)
    if not isinstance(error, _MISTAKES) and _OF_DEVICES.search(f"{error} {own[-1].line if own else ''}"):
        return BeyondPlan(f"{path}:{name} failed on the meta device, which has no values and no GPU: {cause}")
    return UserError(f"{path}:{name} failed: {cause}")


def import_failure(what: str, cause: str) -> UserError:
    advice = "If that is not your project's, activate its environment, and see that it has torch."
    return UserError(f"{what} failed on an import: {cause}\nThe Python was {sys.executable}. {advice}")


def _from_config(
    source: ModelConfig, dtype: str | None, trust_remote_code: bool, quantization: formats.Quantization | None
) -> BuiltModel:
    torch, transformers = require("torch"), require("transformers")
    transformers.logging.set_verbosity_error()
    values, notes = _without_downloads(source.values), []
    with as_user_error(f"cannot build a model from {source.label}"):
        names = values.get("architectures") or []
        names = [names] if isinstance(names, str) else names
        values["architectures"] = names or None
        remote = values.get("auto_map") if trust_remote_code else None
        named = _named_class(transformers, names)
        config = _config_class(transformers, source, named, remote).from_dict(values)
        if remote and (heads := [remote[head] for head in _HEADS if head in remote]):
            wanted = [name for name in remote.values() if str(name).rpartition(".")[2] in names]
            kind = _remote_class(source, (wanted or heads)[0])
        elif named and isinstance(config, named.config_class):
            kind = named
        else:
            kind = _class_with_head(transformers, config, source.label)
            notes += [f"{names[0]} is no known class for this config, so this is {kind.__name__}."] if names else []
        chosen = getattr(torch, dtype) if dtype else config.dtype or config.get_text_config().dtype
        if chosen is None and quantization:
            # from_pretrained takes the checkpoint's own dtype, and these two methods' kernels need fp16.
            half = "float16" if quantization.method in ("gptq", "awq") else "bfloat16"
            chosen = getattr(torch, half)
            notes.append(f"The config states no dtype, so what is not quantised is taken as {half}; --dtype sets it.")
        with torch.device("meta"):
            module = internals.from_config(kind, config, chosen or torch.float32)
    # Rotary positions have no table to run out of, so a library's default is no limit of the user's model.
    stated = "max_position_embeddings" in (source.values.get("text_config") or source.values)
    unlimited = not stated and getattr(config.get_text_config(), "rope_parameters", None)
    return BuiltModel(module, notes=tuple(notes), positions=None if unlimited else _positions(config))


def _positions(config: Any) -> int | None:
    text = config.get_text_config() if hasattr(config, "get_text_config") else config
    most = getattr(text, "max_position_embeddings", None)
    return most if isinstance(most, int) and most > 0 else None


def _without_downloads(values: dict[str, Any]) -> dict[str, Any]:
    """Drop the settings that would fetch a backbone's weights, or run kernels from the hub or a quantiser."""
    return {
        key: _without_downloads(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if key not in ("use_pretrained_backbone", formats.QUANTIZATION_KEY)
        and (value == "eager" or not any(part in key for part in _KERNEL_KEYS))
    }


def _named_class(transformers: Any, names: list[str]) -> Any:
    kinds = (getattr(transformers, name, None) for name in names)
    return next((kind for kind in kinds if isinstance(kind, type) and getattr(kind, "config_class", None)), None)


def _config_class(transformers: Any, source: ModelConfig, named: Any, remote: Any) -> Any:
    model_type = source.values.get("model_type")
    if remote and "AutoConfig" in remote:
        return _remote_class(source, remote["AutoConfig"])
    if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
        return transformers.CONFIG_MAPPING[model_type]
    if source.values.get("auto_map") and not remote:
        raise UserError(f"{source.label} needs its own Python code to run. If you trust it, add --trust-remote-code.")
    if model_type is not None:
        raise BeyondPlan(
            f"{source.label}: unknown architecture {model_type!r} in transformers {transformers.__version__}. "
            "Check model_type, upgrade transformers, or give file.py:function."
        )
    if named is None:
        raise BeyondPlan(f"{source.label} names no known architecture: it has no model_type.")
    return named.config_class


def _remote_class(source: ModelConfig, reference: str) -> Any:
    return require("transformers.dynamic_module_utils").get_class_from_dynamic_module(reference, source.origin)


def _class_with_head(transformers: Any, config: Any, label: str) -> Any:
    for head in _HEADS:
        kinds = internals.classes_by_config(getattr(transformers, head))
        if type(config) in kinds:
            kind = kinds[type(config)]
            return kind[0] if isinstance(kind, tuple | list) else kind
    raise BeyondPlan(f"{label}: transformers has no model class for {config.model_type!r}. Name one in architectures.")
