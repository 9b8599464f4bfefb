"""The variable that turns the hook off."""

import os
from collections.abc import Mapping


def disabled(variables: Mapping[str, str] = os.environ) -> bool:
    return variables.get("TUIWATCH_DISABLE", "").lower() not in ("", "0", "false", "no")
