"""This module learns the error, the exit status or the signal with which the job ends itself."""

import ctypes
import functools
import gc
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from time import time
from types import TracebackType
from typing import Any, NamedTuple, NoReturn

from tuiwatch.hook import call_stack
from tuiwatch.hook.call_stack import CodeLine, Sources
from tuiwatch.hook.endings.signals import is_fatal
from tuiwatch.hook.oom.errors import chained
from tuiwatch.masking import shortened
from tuiwatch.model.ending import Ending, signal_name

_OUTERMOST, _INNERMOST = 20, 60

# DataLoader and DataParallel raise a worker's error again, with its traceback as text.
_RAISED_AGAIN = re.compile(r"Caught \w+ (in [^\n]*?)\.?\nOriginal (Traceback.*)", re.DOTALL)
_FRAME = re.compile(r'(?m)^  File "(.*)", line (\d{1,9}), in (.*)$')


class Exit(NamedTuple):
    """An `Exit` describes the exception that ends the job. It holds no frame, whose files would then stay unflushed."""

    status: int | None
    text: str | None = None
    lines: Sequence[CodeLine] = ()
    worker_frames: Sequence[tuple[str, str, str]] = ()
    error_id: int = 0
    handled_signal: str | None = None
    runtime_error: BaseException | None = None
    """This is kept since it may tell of a lack of memory outside PyTorch's allocator."""
    is_own_error: bool = False
    """This is false for an exit, for Ctrl-C, and for a launcher's error that only tells of its child's."""


_uncaught_exit: list[Exit] = []
forget_exit = _uncaught_exit.clear


def notice_system_exit() -> None:
    """Note the SystemExit that nobody catches, since Python tells no exit handler the status.

    Python reads that exception's `code` with no frame on the stack, and multiprocessing reads it in `_bootstrap`.
    So `code` becomes a property that looks at who reads it.
    """
    slot = vars(SystemExit)["code"]

    def code(error: SystemExit, get_frame: Any = sys._getframe) -> object:  # Globals may be gone as Python shuts down.
        if (reader := get_frame().f_back) is None or reader.f_code.co_name == "_bootstrap":
            with suppress(Exception):
                if threading.get_native_id() == os.getpid():
                    _uncaught_exit[:] = [_described(error, error.__traceback__ if reader else _traceback_of(error))]
        return slot.__get__(error)

    gc.get_referents(vars(SystemExit))[0]["code"] = property(code, slot.__set__, slot.__delete__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    if sys.version_info < (3, 12):
        original = sys.exit

        @functools.wraps(original)
        def exit(status: Any = None, /) -> NoReturn:
            try:
                original(status)
            finally:
                del status  # Before 3.12, the exception becomes an object only if it passes such a block.

        _replace(sys, original, exit)


def _traceback_of(error: BaseException) -> TracebackType | None:
    """Return the whole traceback of an exit. Before Python 3.12, it is only one of the youngest objects."""
    if sys.version_info >= (3, 12):
        return error.__traceback__
    young = (each for age in (0, 1) for each in reversed(gc.get_objects(age)) if type(each) is TracebackType)
    return next((each for each in young if each.tb_frame.f_back is None), error.__traceback__)


def _described(error: BaseException, whole: TracebackType | None) -> Exit:
    """Describe an exception. A job that logs an error and exits with a status has ended with that error."""
    status, text, worker_frames = _status(error) if isinstance(error, SystemExit) else 1, None, []
    if (
        isinstance(error, SystemExit)
        and status
        and isinstance(error.code, int)
        and isinstance(error.__context__, Exception)
    ):
        error = error.__context__
        whole = error.__traceback__
    kind = type(error)
    if isinstance(error, SystemExit):
        text = f"SystemExit: {_first_line(error.code)}" if status else None
    else:
        first = next((each for each in error.args if isinstance(each, str)), next(iter(error.args), ""))
        if isinstance(error, OSError) and isinstance(error.filename, str):
            first = f"{error.strerror}: {error.filename}"
        if isinstance(first, str) and (again := _RAISED_AGAIN.match(first)):
            worker_frames, said = _FRAME.findall(again[2]), re.findall(r"(?m)^[\w.]+: (.*)", again[2])
            first = f"{''.join(said[-1:])} ({again[1]})".lstrip()
        text = f"{kind.__name__}: {_first_line(first)}".rstrip(": ")
    lines = [CodeLine(frame.f_code, number) for frame, number in traceback.walk_tb(whole)]
    is_of_a_child = kind.__module__.startswith(("torch.distributed.elastic", "torch.multiprocessing", "subprocess"))
    return Exit(
        status,
        text,
        lines,
        worker_frames,
        id(error),
        "SIGTERM" if kind.__name__ == "SIGTERMException" else None,  # Lightning raises this after its handler has run.
        error if any(isinstance(each, RuntimeError) for each in chained(error)) else None,
        isinstance(error, Exception) and not is_of_a_child,
    )


def final_exit(in_flight: BaseException | None) -> Exit:
    """Return how Python is ending. `in_flight` is an error that is still on its way up."""
    if in_flight:
        return _described(in_flight, in_flight.__traceback__)
    if _uncaught_exit:
        return _uncaught_exit[0]
    error, whole = getattr(sys, "last_value", None), getattr(sys, "last_traceback", None)
    # A console inside the job sets these too, for an error that has ended nothing.
    if error is None or hasattr(sys, "ps1") or "ipykernel" in sys.modules or (whole and whole.tb_frame.f_back):
        return Exit(0)
    described = _described(error, whole)
    return described._replace(status=None) if type(error) is KeyboardInterrupt else described


def ending_by_exit(final: Exit, sources: Sources) -> Ending:
    ending = _ending(final, sources, "SIGINT" if final.status is None else None)
    in_worker = tuple(sources.line(file, int(line), name) for file, line, name in final.worker_frames[-_INNERMOST:])
    return replace(ending, traceback=ending.traceback + in_worker)


def ending_here(sources: Sources, status: int | None, number: int | None) -> Ending:
    """Return the ending of a job that is about to call `os._exit` or exec, or to send itself a signal."""
    lines = call_stack.stack()[::-1] if number or status is not None else []
    return _ending(Exit(status, lines=lines), sources, signal_name(number) if number else None)


def _ending(final: Exit, sources: Sources, by_signal: str | None) -> Ending:
    handlers, status, error = call_stack.signal_handlers(), final.status, final.text
    handled = next((handlers[line.code] for line in final.lines if line.code in handlers), final.handled_signal)
    is_telling = error or status or by_signal or handled
    lines = [line for line in final.lines if is_telling and not call_stack.is_ours(line)]
    lines = lines[:_OUTERMOST] + lines[_OUTERMOST:][-_INNERMOST:]
    places = tuple(sources.line(line.code.co_filename, line.number or 0, line.code.co_name) for line in lines)
    killed = bool(by_signal) and not error
    return Ending(time(), error, killed, status=status, signal=by_signal, handled_signal=handled, traceback=places)


def _status(error: SystemExit) -> int:
    return error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)


def _first_line(value: object) -> str:
    """Return the start of a message. Any other object is named by its type, since printing it would run its code."""
    if isinstance(value, BaseException):
        value = next(iter(value.args), "")
    text = str(int(value)) if isinstance(value, int) else value if isinstance(value, str) else type(value).__name__
    return shortened(text.strip().partition("\n")[0], 300)


def notice_leaving(leaves: Callable[[int | None, int | None], None], stays: Callable[[], None]) -> None:
    """Call `leaves` with a status and a signal before a call that skips atexit, and `stays` if the job goes on."""

    def wrap(module: Any, name: str, outcome: Callable[..., tuple[int | None, int | None] | None]) -> None:
        original = getattr(module, name)

        @functools.wraps(original)
        def leave(*args: Any, **kwargs: Any) -> Any:
            if (expected := outcome(*args, *kwargs.values(), None, None)) is None:
                return original(*args, **kwargs)
            try:
                leaves(*expected)
                return original(*args, **kwargs)
            finally:
                stays()

        if original in os.supports_fd:
            os.supports_fd.add(leave)
        _replace(module, original, leave)

    def runs(program: Any, *_: object) -> tuple[None, None] | None:
        """Tell whether an exec could succeed, since `os.execvp` tries each folder of the PATH in turn."""
        can_run = not isinstance(program, str | bytes) or (os.path.isfile(program) and os.access(program, os.X_OK))
        return (None, None) if can_run else None

    def signals(own: Callable[[], int]) -> Callable[..., tuple[None, int] | None]:
        return lambda target, number, *_: (None, number) if target in (0, own()) and is_fatal(number) else None

    # Every `os.exec*` function ends in these two.
    wrap(os, "execv", runs)
    wrap(os, "execve", runs)
    wrap(os, "_exit", lambda status, *_: (status & 0xFF, None) if isinstance(status, int) else None)
    wrap(os, "kill", signals(os.getpid))
    wrap(os, "killpg", signals(os.getpgrp))
    wrap(signal, "raise_signal", lambda number, *_: (None, number) if is_fatal(number) else None)


def _replace(module: Any, original: Any, wrapper: Any) -> None:
    wrapper.__module__ = module.__name__  # It is pickled by this name.
    setattr(module, wrapper.__name__, wrapper)
    # The script may have imported the function by its name before it imported torch.
    if (script := getattr(sys.modules.get("__main__"), "__dict__", {})).get(wrapper.__name__) is original:
        script[wrapper.__name__] = wrapper
