"""This module names every environment variable of tuiwatch's own, and gives the environment that we started with."""

import os
from collections.abc import Mapping

# Users set these.
DIR = "TUIWATCH_DIR"
DISABLE = "TUIWATCH_DISABLE"
DEBUG = "TUIWATCH_DEBUG"
READ_COUNTERS = "TUIWATCH_READ_COUNTERS"
# `run` gives these to its job.
LAUNCH = "TUIWATCH_LAUNCH"
RESERVE = "TUIWATCH_RESERVE"
FRACTION = "TUIWATCH_FRACTION"
LAYERS = "TUIWATCH_LAYERS"
PASSIVE = "TUIWATCH_PASSIVE"
TRACE = "TUIWATCH_TRACE"
TIMING = "TUIWATCH_TIMING"
RECORDED = "TUIWATCH_RECORDED"
# `fit` gives these to a trial: a folder for its last states, the steps to take, and the cap of the card on trial.
TRIAL = "TUIWATCH_TRIAL"
TRIAL_STEPS = "TUIWATCH_TRIAL_STEPS"
TRIAL_CAP = "TUIWATCH_TRIAL_CAP"
# `fit --simulate` gives this to a trial too: the folder of its simulated machine.
SIMULATED = "TUIWATCH_SIMULATED"

_COERCED_LOCALES = ("C.UTF-8", "C.utf8", "UTF-8")


def disabled(variables: Mapping[str, str] = os.environ) -> bool:
    return variables.get(DISABLE, "").lower() not in ("", "0", "false", "no")


def reads_counters() -> bool:
    return os.environ.get(READ_COUNTERS, "").lower() not in ("0", "false", "no")


def trial_cap_bytes() -> int | None:
    return int(os.environ.get(TRIAL_CAP) or 0) or None


def inherited_environment() -> dict[str, str]:
    """Return our environment, without the LC_CTYPE that Python gives itself in the C locale."""
    environment = dict(os.environ)
    if environment.get("LC_CTYPE") not in _COERCED_LOCALES:
        return environment
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = file.read().split(b"\0")
    except OSError:
        return environment
    del environment["LC_CTYPE"]
    for name, _, value in (entry.partition(b"=") for entry in entries):
        if name == b"LC_CTYPE":
            environment.setdefault("LC_CTYPE", os.fsdecode(value))
    return environment
