"""This module reads OOMs from exceptions. One outside PyTorch's allocator is known only from the job's last."""

import re
import traceback
from collections.abc import Callable, Iterator
from operator import itemgetter
from types import FrameType
from typing import Any, NamedTuple

from tuiwatch.hook import call_stack, internals
from tuiwatch.units import parse_size

_SIZE = r"(?P<size>\d{1,20}(?:\.\d{1,9})? (?:bytes|[KMG]iB))"
# PyTorch 2.3 writes the GPU's number as a character, which for GPU 0 ends the message.
_DEVICE = r"(?:(?P<index>\d{1,9})|(?P<character>.?))"
REJECTED = "Allocation was preemptively rejected"
_MESSAGES = (
    rf"(?s)CUDA out of memory\. Tried to allocate {_SIZE}\. GPU {_DEVICE}",
    rf"(?s)Allocation on device {_DEVICE}(?:.*?Requested +: {_SIZE})?",
    rf"CUDA out of memory\. {REJECTED}.*Requested size: {_SIZE}(?P<index>)(?P<character>)",
)
_LIBRARIES = ("BLAS", "DNN", "FFT", "SOLVER", "SPARSE")
_REQUESTERS = {
    "NCCL": r"Cuda failure (2 )?'out of memory'|Failed to CUDA [cm]alloc",
    "Triton": r"Triton Error \[CUDA\]: out of memory",
    **{f"cu{name}": rf"CU{name}_\w*(ALLOC|DEVICE_ALLOCATION)_FAILED" for name in _LIBRARIES},
    "CUDA": r"CUDA (\w+ )?error: out of memory|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation",
}
_PINNED = re.compile(r"(?i)pin_memory(?!=False)|pinned|on host|host ?(alloc|register)|mallochost")
_OWN_WORDS = re.compile(r"(?i)\W*(cu|nccl|triton)")
_RELAYED = re.compile(r"(?<!Original )Traceback \(most recent call last\)")
_MOST_CHAINED = 16


class OomRequest(NamedTuple):
    device: int | None
    """This is None if the message does not name a device."""
    bytes: int
    """This is rounded as in the message, and is 0 if the message does not say."""


def request_in(message: str) -> OomRequest | None:
    if match := next(filter(None, (re.match(pattern, message) for pattern in _MESSAGES)), None):
        device = int(match["index"]) if match["index"] else ord(match["character"] or "\0")
        is_named = match["index"] or match["character"] or message.startswith("CUDA out of memory. Tried")
        return OomRequest(device if is_named else None, parse_size(match["size"]) if match["size"] else 0)
    return None


class OutsideOom(NamedTuple):
    requester: str
    frames: dict[FrameType, call_stack.CodeLine]
    """These are the traceback's frames, the innermost first."""
    is_pinning: bool
    is_quoted: bool
    """The error does not begin as those of CUDA and its libraries do."""

    @property
    def module_calls(self) -> list[tuple[Any, ...]]:
        """Return the module and the arguments of each call that the error came through, the outermost first."""
        calls = (each for each, line in self.frames.items() if call_stack.is_ours(line) and line.code.co_name == "call")
        return [itemgetter("self", "args", "kwargs")(each.f_locals) for each in calls if each.f_locals][::-1]


def chained(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error, and then each one from which it was raised."""
    for _ in range(_MOST_CHAINED):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def outside_oom(outermost: BaseException | None) -> OutsideOom | None:
    """Find an OOM outside the allocator in this error or those that led to it, unless it was another process's."""
    found, frames = None, dict[FrameType, call_stack.CodeLine]()
    for error in chained(outermost):
        text = " ".join(each for each in error.args if type(each) is str)
        if _RELAYED.search(text) or type(error).__name__.endswith("RemoteTraceback"):
            return None
        for frame, number in traceback.walk_tb(error.__traceback__):
            while frame in frames:  # An earlier error's traceback begins at the frame that caught it.
                frames.popitem()
            frames[frame] = call_stack.CodeLine(frame.f_code, number or 0)
        if requester := next((name for name, words in _REQUESTERS.items() if re.search(words, text)), None):
            source = [call_stack.source_line(each).code for each in [*frames.values()][-1:]]
            is_pinning, is_quoted = any(map(_PINNED.search, [text, *source])), not _OWN_WORDS.match(text)
            found = OutsideOom(requester, dict(reversed(frames.items())), is_pinning, is_quoted)
    return found


def observe_errors(torch: Any, observer: Callable[[Any, str], object]) -> None:
    """Call `observer` with each new OutOfMemoryError and its message."""
    error_class = torch.cuda.OutOfMemoryError
    own = vars(error_class).get("__init__")

    def noting(error: Any, /, *arguments: object, **options: object) -> None:
        # In a subclass of the job's, the next `__init__` may be that of another base class.
        initialise = own.__get__(error) if own else super(error_class, error).__init__
        initialise(*arguments, **options)
        if arguments and type(arguments[0]) is str:
            observer(error, arguments[0])

    error_class.__init__ = internals.never_compiled(torch, noting)
