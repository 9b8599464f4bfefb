"""This module finds and checks a Hugging Face config, and turns the libraries' failures into errors for the user.

It imports no torch, so that mistakes are told at once.
"""

import json
import os
import re
import shlex
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tuiwatch.errors import FAILED, UserError, install_extra
from tuiwatch.units import MIB

TRY_YOUR_SCRIPT = "To size your own script with no GPU, run: tuiwatch fit --simulate -- python train.py"

_OLDEST = {"torch": (2, 7), "transformers": (5, 0), "peft": (0, 18)}
_LONGEST_REASON = 400
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_HUB_TIMEOUT_S = 5
_MODELOPT_FILE = "hf_quant_config.json"
# Only a model with such a name is worth another request to the hub for that file.
_MODELOPT_NAME = re.compile(r"fp[48]|modelopt", re.IGNORECASE)
_LARGEST_CONFIG_BYTES = 32 * MIB
# Even without weights, each layer is a few dozen Python objects that take milliseconds to build.
_MOST_LAYERS = 2000
_LARGEST_DIMENSION = 2**31 - 1
_LAYER_COUNT = re.compile(r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers")
_DIMENSION = re.compile(
    r"(hidden|intermediate|vocab)_size|n_(embd|head|heads|inner|positions)|d_(model|ff|kv)|dim|(head|ffn|hidden)_dim"
    r"|num_(attention_|key_value_)?heads|max_position_embeddings"
)


class BeyondPlan(UserError):
    """`plan` cannot express this set-up, though a simulated run of the user's own script can."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}\n{TRY_YOUR_SCRIPT}")


class MissingLibrary(UserError):
    """Its message says how to mend tuiwatch's own environment, and `for_environment` how to mend the user's."""

    def __init__(self, requirement: str, cause: str) -> None:
        super().__init__(f"plan needs {requirement} ({cause}). {install_extra('plan')}", FAILED)
        self.requirement = requirement
        self.for_environment = f"plan needs {requirement} ({cause}). Run: {install_command(requirement)}"


def install_command(requirement: str) -> str:
    """Return the command that installs into this Python. An environment that uv made has no pip."""
    python, wanted = shlex.quote(sys.executable), shlex.quote(requirement)
    return f"{python} -m pip install {wanted}" if find_spec("pip") else f"uv pip install -p {python} {wanted}"


def require(name: str) -> Any:
    """Import a library of the `plan` extra, or a module of one, or else say how to install it."""
    try:
        module = import_module(name)
    except ImportError as error:
        raise MissingLibrary(name.partition(".")[0], error_summary(error)) from error
    if oldest := _OLDEST.get(name):
        # A folder that merely has the library's name has no version.
        version = getattr(module, "__version__", "no release of it")
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
            raise MissingLibrary(f"{name}>={oldest[0]}.{oldest[1]}", f"{sys.executable} has {version}")
    return module


@contextmanager
def as_user_error(what: str, kind: type[UserError] = BeyondPlan) -> Iterator[None]:
    """Turn whatever the user's own code or config raises into a UserError that begins with `what`."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise kind(f"{what}: {error_summary(error)}") from error


def error_summary(error: BaseException) -> str:
    text = " ".join(str(error).partition("\nException raised from")[0].split())
    return f"{type(error).__name__}: {text[:_LONGEST_REASON]}".rstrip(": ")


@dataclass(frozen=True, slots=True)
class ModelConfig:
    values: dict[str, Any]
    label: str
    """This is its name in messages."""
    origin: str
    """This is the folder or hub name that holds its code, if it has any."""


def read_config(model: str) -> ModelConfig:
    path = Path(os.path.expanduser(model))
    if model and os.path.isdir(path):
        path /= "config.json"
        if not os.path.exists(path):
            raise UserError(f"{model} has no config.json. Give the model's own folder, or the config file itself.")
    if model and os.path.exists(path):
        return ModelConfig(_parse(path, str(path)), str(path), str(path.parent))
    if model.endswith((".json", ".py")) or not _HUB_NAME.fullmatch(model):
        raise UserError(f"there is no file or folder {model!r}. MODEL may also be a hub name, or file.py:function.")
    return ModelConfig(_parse(_download(model), model), model, model)


def read_modelopt_file(config: ModelConfig) -> ModelConfig | None:
    """Read ModelOpt's hf_quant_config.json from the config's folder or repository, or return None if it is absent."""
    if os.path.exists(config.label):
        path = os.path.join(config.origin, _MODELOPT_FILE)
        is_beside = os.path.basename(config.label) == "config.json" and os.path.isfile(path)
        return read_config(path) if is_beside else None
    hub = require("huggingface_hub")
    place = config.origin, _MODELOPT_FILE
    fetched = hub.try_to_load_from_cache(*place)
    if fetched is None and _MODELOPT_NAME.search(config.origin):
        with as_user_error(f"cannot fetch the {_MODELOPT_FILE} of {config.origin}", UserError):
            fetched = hub.file_exists(*place) and hub.hf_hub_download(*place)
    label = f"{config.label}: {_MODELOPT_FILE}"
    return replace(read_config(fetched), label=label) if isinstance(fetched, str) else None


def _parse(path: Path, label: str) -> dict[str, Any]:
    if path.suffix == ".py":
        raise UserError(f"name the function that builds the model, as in {label}:build")
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_CONFIG_BYTES + 1)
        if len(data) > _LARGEST_CONFIG_BYTES:
            raise UserError(f"{label} is too large to be a config. Give config.json, not the weights.")
        values = json.loads(data)
        if not isinstance(values, dict):
            raise UserError(f"{label} is not a model's config: it must be a JSON object with a model_type.")
        _check_sizes(values, f"{label}: ")
    except OSError as error:
        raise UserError(f"cannot read {label}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{label} is not valid JSON: {error}.") from error
    return values


def _check_sizes(values: dict[str, Any], where: str) -> None:
    for key, value in values.items():
        if isinstance(value, dict) and key.endswith(("config", "coder")):
            _check_sizes(value, f"{where}{key}.")
        most = _MOST_LAYERS if _LAYER_COUNT.fullmatch(key) else _LARGEST_DIMENSION if _DIMENSION.fullmatch(key) else 0
        unlimited = (key, value) == ("max_position_embeddings", -1)
        if not most or unlimited or value is None or isinstance(value, list | dict):
            continue
        if type(value) is not int or not 0 < value <= most:
            raise UserError(f"{where}{key} is {json.dumps(value)[:40]}, but must be a whole number from 1 to {most:,}.")


def _download(name: str) -> Path:
    hub = require("huggingface_hub")
    with as_user_error(f"{name} is neither a file nor a hub name", UserError):
        url = hub.hf_hub_url(name, "config.json")
        cached = hub.try_to_load_from_cache(name, "config.json")
    # The download retries a dead hub for half a minute, and its own timeout does not cover DNS.
    pool = ThreadPoolExecutor(1)
    probe = pool.submit(hub.get_hf_file_metadata, url, timeout=_HUB_TIMEOUT_S)
    pool.shutdown(wait=False)
    error = probe.exception() if wait([probe], _HUB_TIMEOUT_S + 1).done else TimeoutError("no answer")
    if error is None:
        with as_user_error(f"cannot fetch the config of {name}", UserError):
            return Path(hub.hf_hub_download(name, "config.json"))
    if isinstance(cached, str):
        return Path(cached)
    if getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404):
        raise UserError(
            f"{name} is no file or folder here, and the hub gives no config.json for it. "
            "Check the name; a gated or private model needs `hf auth login`."
        )
    raise UserError(
        f"{name} is no file or folder here, and the Hugging Face hub cannot be reached ({error_summary(error)}). "
        "Give the path of its config.json."
    )
