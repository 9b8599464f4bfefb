"""This module reads call stacks: where a thread is, whose fault an error is, and how the job exited.

It keeps no frame, since a frame would keep its tensors alive.
"""

import linecache
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from tuiwatch.allocation_lines import is_above_torch
from tuiwatch.hook.models.modules import attributes
from tuiwatch.hook.threads import without_collection
from tuiwatch.masking import mask_error, mask_source, shortened
from tuiwatch.model.ending import signal_name
from tuiwatch.model.holders import SourceLine, ThreadStack
from tuiwatch.system import settings

T = TypeVar("T")
OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
NEEDS_THE_GIL = "on a free-threaded Python it needs the GIL, so set PYTHON_GIL=1"
_DISPATCHING = re.compile(r"/torch/(_|overrides|library|utils/_)")
_MOST_FRAMES, _DEEPEST_STACK, _MOST_THREADS = 40, 200, 64


class CodeLine(NamedTuple):
    code: CodeType
    number: int


def stack(thread: int | None = None) -> list[CodeLine]:
    """Return a thread's stack, or by default the caller's, with the innermost line first."""
    lines = []
    # A collection inside _current_frames() can deadlock the interpreter.
    frame: FrameType | None = (
        sys._getframe(1) if thread is None else list(without_collection(sys._current_frames))[2].get(thread)
    )
    while frame:
        lines.append(CodeLine(frame.f_code, frame.f_lineno or 0))
        frame = frame.f_back
    return lines


def is_ours(line: CodeLine) -> bool:
    return line.code.co_filename.startswith(OURS)


def is_users(line: CodeLine) -> bool:
    file = line.code.co_filename
    return not ("-packages/" in file or file.startswith((OURS, "<frozen", STANDARD_LIBRARY)))


def users_line(thread: int | None = None) -> SourceLine | None:
    return users_line_in(stack(thread))


def users_line_in(lines: list[CodeLine]) -> SourceLine | None:
    """Return the innermost line outside every library, or failing that, outside torch."""
    in_libraries = (line for line in lines if "-packages/" in line.code.co_filename and not is_ours(line))
    others = (line for line in in_libraries if "/torch/" not in line.code.co_filename)
    return next(map(source_line, chain(filter(is_users, lines), others)), None)


def users_names(lines: list[CodeLine]) -> set[str]:
    """Return every name and keyword in the user's code on this stack, and in the functions that it defines."""
    names: set[str] = set()
    pending: list[object] = [*{line.code for line in lines if is_users(line)}]
    while pending:
        if type(each := pending.pop()) is CodeType:
            names.update(each.co_names, each.co_varnames)
            pending += each.co_consts
        elif type(each) is tuple:
            names.update(name for name in each if type(name) is str)
    return names


def cell_or_file(file: str) -> str:
    """Return a notebook cell's label in place of the file name that IPython made up for it."""
    shell = getattr(
        getattr(sys.modules.get("IPython.core.interactiveshell"), "InteractiveShell", None), "_instance", None
    )
    number = getattr(getattr(shell, "compile", None), "_filename_map", {}).get(file)
    return f"Cell In[{number}]" if type(number) is int else file


def source_line(line: CodeLine) -> SourceLine:
    text = linecache.getline(line.code.co_filename, line.number).strip()[:200]
    return SourceLine(cell_or_file(line.code.co_filename), line.number, line.code.co_name, text)


class Sources:
    def __init__(self, started: float) -> None:
        self._started = started
        self.edited: set[str] = set()

    def text(self, file: str, line: int) -> str:
        """Return a line's text, or nothing if the file has been edited since the job began, as lines may have moved."""
        if not is_above_torch(file):
            return ""
        with suppress(OSError, ValueError):
            if file not in linecache.cache and os.stat(file).st_mtime > self._started:
                self.edited.add(file)
                return ""
        return linecache.getline(file, line).strip()[:200]

    def line(self, file: str, line: int, function: str) -> SourceLine:
        return SourceLine(cell_or_file(file), line, function, self.text(file, line))


def thread_stacks(sources: Sources) -> tuple[ThreadStack, ...]:
    """Return where each of the job's threads is, with the main thread first."""
    names = {each.ident: attributes(each).get("_name") for each in threading.enumerate()}
    main = threading.main_thread().ident
    idents = sorted(list(without_collection(sys._current_frames))[2], key=lambda ident: ident != main)
    found = []
    for ident in idents[:_MOST_THREADS]:
        lines = stack(ident)
        if lines and not is_ours(lines[-1]):
            shown = [each for each in lines if not is_ours(each)][:_DEEPEST_STACK]
            frames = tuple(sources.line(each.code.co_filename, each.number, each.code.co_name) for each in shown)
            name = names.get(ident)
            found.append(ThreadStack(name[:100] if type(name) is str else "", frames))
    return tuple(found)


def operation_frame(innermost: FrameType | None) -> FrameType | None:
    """Return the frame whose operation is running: the first outside the hook and PyTorch's own dispatching."""
    frames = (frame for frame, _ in traceback.walk_stack(innermost)) if innermost else ()
    others = (each for each in frames if not each.f_code.co_filename.startswith(OURS))
    return next((each for each in others if not _DISPATCHING.search(each.f_code.co_filename)), None)


def module_calls(read: Callable[[Any, Any, Any], T]) -> list[T]:
    """Return what `read` makes of the module and the arguments of each call on this thread, the outermost first."""
    found = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "call" and frame.f_code.co_filename.startswith(OURS):
            copy = frame.f_locals
            found.append(read(copy["self"], copy["args"], copy["kwargs"]))
            # Before Python 3.13, the frame would keep the copy and its tensors. A tracer would write it back.
            if type(copy) is dict and frame.f_trace is None:
                copy.clear()
    return found[::-1]


def signal_handlers() -> dict[object, str | None]:
    """Return the code of each of the job's handlers, with its signal's name, or None if it serves several."""
    found: dict[object, str | None] = {}
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        if code := getattr(getattr(handler, "func", handler), "__code__", None):
            found[code] = None if code in found else signal_name(number)
    return found


def comes_from_the_job(error: BaseException) -> bool:
    """Tell whether the job raised this inside our code, as from a signal handler, which is given the frame below.

    The locals of our own frames are left alone: a copy of them would hold the error, and so make a cycle.
    """
    codes = signal_handlers()
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in (each for each in frames if not each.f_code.co_filename.startswith(OURS)):
        values = [each for value in frame.f_locals.values() for each in (value if type(value) is tuple else [value])]
        if frame.f_code in codes or any(value is frame.f_back for value in values if value is not None):
            return True
    # Libraries for timeouts raise a class of their own in another thread, wherever that thread is.
    package = type(error).__module__.partition(".")[0]
    is_foreign = package not in sys.stdlib_module_names and package not in ("torch", "tuiwatch")
    return is_foreign and frames[-1].f_code.co_filename.startswith((OURS, STANDARD_LIBRARY))


def may_lack_the_gil() -> bool:
    """Tell whether this is a free-threaded Python that was not told to keep the GIL, on which the hook relies.

    The present state is not enough, since such a Python turns the GIL on for a moment while it imports an extension.
    """
    is_on = getattr(sys, "_is_gil_enabled", lambda: True)()
    return not is_on or ("t" in sys.abiflags and getattr(sys.flags, "gil", None) != 1)


def warn(text: str) -> None:
    with suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"tuiwatch: {text}\n")


def warn_hook_is_off(error: BaseException) -> None:
    warn(f"the hook is off, and the job goes on ({error_text(error)})")
    if os.environ.get(settings.DEBUG, "") not in ("", "0"):
        warn(traceback_text(error))


def traceback_text(error: BaseException) -> str:
    """Format the traceback of this error alone, since what it was raised from may be the job's."""
    lines = "".join(traceback.format_tb(error.__traceback__, limit=-_MOST_FRAMES)).splitlines()
    lines = [mask_source(line) if line.startswith("    ") else line for line in lines if line.strip(" ^~")]
    return "\n".join(["Traceback (most recent call last):", *lines, error_text(error)])


def error_text(error: BaseException) -> str:
    return mask_error(shortened(" ".join(f"{type(error).__name__}: {error}".split()), 1000))
