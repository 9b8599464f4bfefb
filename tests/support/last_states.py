"""Last states of made-up jobs, in the test's own state directory."""

import os
from pathlib import Path

from support.frames import NOW, job
from tuiwatch.model.ending import Ending
from tuiwatch.system.paths import last_state_directory
from tuiwatch.wire.jobs import message


def past_job(pid, start=0, **fields):
    """It ran on this host for a minute, from `start` seconds after NOW."""
    times = {"started": NOW + start, "time": NOW + start + 60, "ending": Ending(NOW + start + 60)}
    plain = {"pid": pid, "host": os.uname().nodename, "command": ("python", "train.py"), "step": 90, "start_ticks": 1}
    return job(**(times | plain | fields))


def save(*jobs):
    """Name and date each file as the hook does, and return the paths."""
    (directory := Path(last_state_directory())).mkdir(parents=True, exist_ok=True)
    paths = []
    for each in jobs:
        own = f"host-{each.pid}-{each.started:.0f}-{each.start_ticks}"
        paths.append(directory / f"{each.launch or own}.{own}.job.json")
        paths[-1].write_bytes(message(each))
        os.utime(paths[-1], (each.time, each.time))
    return paths
