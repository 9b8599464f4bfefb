"""This module names the glyph and the colour of each part of a bar.

A part has a glyph of its own, so that a bar reads without colour. In colour, `solid` draws the parts alike.
"""

import re

METER = "▇"
"""A plain meter is a run of this. It leaves a gap above, so that rows of bars do not fuse."""

WEIGHTS = ("▓", "blue")
GRADIENTS = ("▒", "magenta")
OPTIMIZER = ("▚", "green")
ACTIVATIONS = (METER, "cyan")
KEPT = ("▀", "red")
CACHE = ("▬", "dim")
OUTSIDE = ("░", "dim")
EMPTY = ("·", "dim")

PEAK = ("▼", "bold yellow")
OOM = ("×", "bold red")

_TO_METER = str.maketrans({glyph: METER for glyph, _ in (WEIGHTS, GRADIENTS, OPTIMIZER, KEPT, CACHE)})
has_parts = re.compile(f"[{''.join(map(chr, _TO_METER))}]").search


def solid(text: str) -> str:
    """Return the text with each part's glyph turned into a meter's."""
    return text if text.isascii() else text.translate(_TO_METER)
