"""Where in its code a thread is. Frames are never kept: they would pin tensors."""

import linecache
import os
import signal
import sys
import traceback
from types import FrameType

from tuiwatch.masking import mask_command
from tuiwatch.model.job import Place

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def users_place(thread: int | None = None) -> Place | None:
    """The innermost line outside every library; failing that, outside torch."""
    fallback = None
    frame = _top(thread)
    while frame:
        file = frame.f_code.co_filename
        if not file.startswith((_OURS, "<frozen")):
            if not ("-packages/" in file or file.startswith(_STANDARD_LIBRARY)):
                return _place(frame)
            if "-packages/" in file and "/torch/" not in file:
                fallback = fallback or _place(frame)
        frame = frame.f_back
    return fallback


def innermost_place(thread: int | None) -> Place | None:
    frame = _top(thread)
    return _place(frame) if frame else None


def _top(thread: int | None) -> FrameType | None:
    return sys._getframe() if thread is None else sys._current_frames().get(thread)


def _place(frame: FrameType) -> Place:
    file, line = frame.f_code.co_filename, frame.f_lineno or 0
    [code] = mask_command([linecache.getline(file, line).strip()[:200]])
    return Place(file, line, frame.f_code.co_name, code)


def comes_from_signal_handler(error: BaseException) -> bool:
    """A handler of the job's can run, and raise, in the middle of our code. It is given the frame below its own."""
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        values = [each for value in frame.f_locals.values() for each in (value if type(value) is tuple else [value])]
        is_ours = frame.f_code.co_filename.startswith(_OURS)
        if not is_ours and (
            frame.f_code in codes or any(value is frame.f_back for value in values if value is not None)
        ):
            return True
    return False
