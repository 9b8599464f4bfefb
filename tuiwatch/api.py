"""This module gives Python what the commands print: `snapshot()`, `readings()`, `why()` and `%tuiwatch`."""

import dis
import os
import sys
import time
from contextlib import suppress
from types import FrameType
from typing import Any

from tuiwatch.hook.call_stack import comes_from_the_job, warn


class _Answer(str):
    """A prompt or a notebook shows this text as `print` would, without quotes or escapes."""

    def __repr__(self) -> str:
        return self.rstrip("\n")


def why() -> str:
    """Say what holds this job's GPU memory now, which stage set its peak, and why it has just run out, if it has.

    A call whose result is not used prints the text. It never raises: what went wrong is said in the text.
    """
    try:
        from tuiwatch.hook.calls import is_compiling
        from tuiwatch.hook.runtime import runtime

        if is_compiling():
            return ""
        text = _Answer(runtime.between_graphs(_explain))
    except Exception as error:
        if comes_from_the_job(error):
            raise
        text = _Answer(f"tuiwatch: there is no answer: {type(error).__name__}: {error}\n")
    if (caller := sys._getframe().f_back) and _drops_result(caller):
        with suppress(OSError, ValueError):
            print(text, end="", flush=True)
    return text


def load_ipython_extension(shell: Any) -> None:
    from tuiwatch.hook.notebook import hook_notebook

    def tuiwatch(line: str) -> None:
        """Say what holds this notebook's GPU memory, as `tuiwatch.why()` does."""
        if line.partition("#")[0].strip():
            warn("%tuiwatch takes no arguments. To run a command, write !tuiwatch in its place.")
        else:
            why()

    if shell:
        shell.register_magic_function(tuiwatch)
    hook_notebook()


def _drops_result(caller: FrameType) -> bool:
    """Tell whether the running call is a statement of its own. A prompt keeps such a result, and shows it itself."""
    following = (each.opname for each in dis.get_instructions(caller.f_code) if each.offset > caller.f_lasti)
    return next(following, None) == "POP_TOP"


def _explain() -> str:
    from tuiwatch.system.settings import disabled

    if disabled():
        return ""
    if sys.modules.get("torch") is None:
        return "tuiwatch: this process has not imported torch, so it has no tensors.\n"
    from tuiwatch.hook.calls import woken_hook
    from tuiwatch.hook.why.in_place import examine
    from tuiwatch.render.why_in_place import answer_text

    if not ((hook := woken_hook()) and (found := hook.guarded(examine, hook))):
        return "tuiwatch: there is no answer, since the hook is off in this process.\n"
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return answer_text(*found, ascii_only=not encoding.lower().startswith("utf"))


def snapshot(path: str | os.PathLike[str] | None = None) -> str:
    """Return the text of `tuiwatch snapshot`, and write it to `path` if one is given.

    It never raises: what went wrong is said in the text.
    """
    try:
        from tuiwatch.system.settings import disabled

        if disabled():
            return ""
        text = _take()
    except Exception as error:
        text = f"tuiwatch: no snapshot could be taken: {type(error).__name__}: {error}\n"
    if path is not None:
        try:
            from tuiwatch.system.files import write_whole

            write_whole(path, text)
        except Exception as error:
            text += f"tuiwatch: cannot write {path}: {getattr(error, 'strerror', None) or error}\n"
    return text


def readings() -> dict[str, Any]:
    """Return what `tuiwatch snapshot --json` prints, as a dictionary.

    It never raises: where nothing could be read, the lists are empty and `["driver"]["error"]` says why.
    """
    try:
        from tuiwatch.system.settings import DISABLE, disabled

        return _no_readings(f"{DISABLE} is set.") if disabled() else _read()
    except Exception as error:
        return _no_readings(f"No readings could be taken: {type(error).__name__}: {error}")


def _read() -> dict[str, Any]:
    import json

    from tuiwatch.collect.collector import Collector, sample_with_rates
    from tuiwatch.hook.calls import refresh
    from tuiwatch.render.documents import snapshot_document

    refresh()
    with Collector(details=True) as collector:
        # Going through text turns tuples into lists, and shares nothing with a frame.
        return dict(json.loads(json.dumps(snapshot_document(sample_with_rates(collector)))))


def _no_readings(reason: str) -> dict[str, Any]:
    """Return empty readings. Their keys are written out here, since importing may be what has failed."""
    unknown = "cpu_percent ram_total_bytes ram_used_bytes swap_total_bytes swap_used_bytes load_average"
    return {
        "schema": 1,
        "host": os.uname().nodename,
        "time": time.time(),
        **dict.fromkeys(unknown.split()),
        "driver": {"version": None, "cuda": None, "error": reason},
        **{name: [] for name in ("gpus", "processes", "users", "jobs", "findings", "notes")},
        "hidden_processes": 0,
    }


def _take() -> str:
    # A job's environment may lack the monitor's libraries, and an upgrade may have replaced ours.
    from tuiwatch.collect.collector import Collector
    from tuiwatch.hook.calls import refresh
    from tuiwatch.render.snapshot import snapshot_text

    refresh(waits_for_variables=True)  # A snapshot is often taken in the `except` block of an OOM.
    with Collector(details=True) as collector:
        return snapshot_text(collector.first_sample())
