"""Learns of OOMs from their exceptions, on a PyTorch whose observer cannot be used."""

import re
from collections.abc import Callable
from typing import Any

from tuiwatch.units import parse_size

# PyTorch 2.3 writes the GPU's number as a character, which for GPU 0 ends the message.
_MESSAGE = (
    r"(?s)CUDA out of memory\. Tried to allocate (\d{1,20}(?:\.\d{1,9})? (?:bytes|[KMG]iB))\. GPU (?:(\d{1,9})|(.?))"
)


def observe(error_class: Any, observer: Callable[[int, int], object], uncompiled: Callable[[Any], Any]) -> None:
    """`observer` is given the device, and the request as the message rounds it."""
    initialise = error_class.__init__

    def noting(error: BaseException, *arguments: object) -> None:
        initialise(error, *arguments)
        if arguments and isinstance(arguments[0], str) and (match := re.match(_MESSAGE, arguments[0])):
            observer(int(match[2]) if match[2] else ord(match[3] or "\0"), parse_size(match[1]))

    error_class.__init__ = uncompiled(noting)
