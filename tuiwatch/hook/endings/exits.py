"""This module learns the error, the exit status or the signal with which the job ends itself."""

import ctypes
import functools
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from time import time
from types import TracebackType
from typing import Any, NoReturn

from tuiwatch.hook import call_stack
from tuiwatch.hook.call_stack import CodeLine, Sources
from tuiwatch.hook.endings.signals import is_fatal
from tuiwatch.masking import shortened
from tuiwatch.model.ending import Ending, signal_name

_OUTERMOST, _INNERMOST = 20, 60

_uncaught_exit: list[tuple[BaseException, TracebackType | None]] = []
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
                    _uncaught_exit[:] = [(error, error.__traceback__ if reader else _traceback_of(error))]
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


def final_error(in_flight: BaseException | None = None) -> BaseException | None:
    """Return the error with which the job is ending. A job that logs one and exits with a status ends with that one."""
    error = in_flight or (_uncaught_exit[0][0] if _uncaught_exit else None)
    if isinstance(error, SystemExit):
        is_after_error = _status(error) and isinstance(error.code, int) and isinstance(error.__context__, Exception)
        return error.__context__ if is_after_error else error
    is_interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
    return error or (None if is_interactive else getattr(sys, "last_value", None))


def ending_by_exit(in_flight: BaseException | None, sources: Sources) -> Ending:
    """Return the ending of a job whose Python is shutting down. `in_flight` is an error that is still on its way up."""
    if (error := final_error(in_flight)) is None:
        return Ending(time(), status=0)
    last, whole = _uncaught_exit[0] if _uncaught_exit and not in_flight else (in_flight or error, None)
    frames = traceback.walk_tb(whole if whole and error is last else error.__traceback__)
    lines = [CodeLine(frame.f_code, number) for frame, number in frames]
    status = _status(last) if isinstance(last, SystemExit) else 1
    if isinstance(error, SystemExit):
        text = f"SystemExit: {_first_line(error.code)}" if status else None
        return _ending(lines, sources, text, status)
    first = next((each for each in error.args if isinstance(each, str)), "")
    text = f"{type(error).__name__}: {_first_line(first)}".rstrip(": ")
    if type(error) is KeyboardInterrupt and not in_flight:
        return _ending(lines, sources, text, None, "SIGINT")
    return _ending(lines, sources, text, status)


def ending_here(sources: Sources, status: int | None, number: int | None) -> Ending:
    """Return the ending of a job that is about to call `os._exit` or exec, or to send itself a signal."""
    lines = call_stack.stack()[::-1] if number or status is not None else []
    return _ending(lines, sources, None, status, signal_name(number) if number else None)


def _ending(
    lines: list[CodeLine], sources: Sources, error: str | None, status: int | None, by_signal: str | None = None
) -> Ending:
    handlers = call_stack.signal_handlers()
    handled = next((handlers[line.code] for line in lines if line.code in handlers), None)
    lines = [line for line in lines if not call_stack.is_ours(line)] if error or status or by_signal or handled else []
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
