"""This module finds hf_quant_config.json, in which some of ModelOpt's checkpoints state their quantisation."""

import os
import re
from dataclasses import replace

from tuiwatch.commands.plan.config import ModelConfig, as_user_error, read_config, require
from tuiwatch.errors import UserError

_FILE = "hf_quant_config.json"
# Only a model with such a name is worth another request to the hub.
_LIKELY_NAME = re.compile(r"fp[48]|modelopt", re.IGNORECASE)


def read_modelopt_file(config: ModelConfig) -> ModelConfig | None:
    """Read the file from the config's own folder or hub repository, or return None if it is not there."""
    if os.path.exists(config.label):
        path = os.path.join(config.origin, _FILE)
        is_beside = os.path.basename(config.label) == "config.json" and os.path.isfile(path)
        return read_config(path) if is_beside else None
    hub = require("huggingface_hub")
    fetched = hub.try_to_load_from_cache(config.origin, _FILE)
    if fetched is None and _LIKELY_NAME.search(config.origin):
        with as_user_error(f"cannot fetch the {_FILE} of {config.origin}", UserError):
            fetched = hub.file_exists(config.origin, _FILE) and hub.hf_hub_download(config.origin, _FILE)
    return replace(read_config(fetched), label=f"{config.label}: {_FILE}") if isinstance(fetched, str) else None
