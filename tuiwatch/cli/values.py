"""Kinds of value that the options of several commands take."""

import argparse
import math
from contextlib import suppress

from tuiwatch.units import parse_size

_WIDTHS = range(40, 1001)
# A wait much longer than this overflows the clock.
_LONGEST_INTERVAL_S = 1e9


def parse_size_option(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_count(text: str) -> int:
    if not text.isdecimal() or len(text) > 20 or not 0 < int(text) < 10**9:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def parse_seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected seconds above 0, such as 0.5, not {text!r}")


def parse_interval(text: str) -> float:
    return min(parse_seconds(text), _LONGEST_INTERVAL_S)


def parse_width(text: str) -> int:
    if not text.isdecimal() or len(text) > 20 or int(text) not in _WIDTHS:
        raise argparse.ArgumentTypeError(f"expected {_WIDTHS[0]} to {_WIDTHS[-1]} columns, not {text!r}")
    return int(text)
