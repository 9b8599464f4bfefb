"""A stretch of usage as the index holds it. Masks are in hexadecimal, and `*` repeats the mask `sampled`."""

from typing import Any

from tuiwatch.model.usage import Holding, Stretch, tick
from tuiwatch.wire.codec import decode


def to_json(stretch: Stretch) -> dict[str, Any]:
    def text(mask: int) -> str:
        return "*" if mask == stretch.sampled else f"{mask:x}"

    return {
        "step_s": stretch.step_s,
        "sampled": f"{stretch.sampled:x}",
        "whole": text(stretch.whole),
        "answering": [(index, text(mask)) for index, mask in stretch.answering],
        "holdings": [(user, index, *map(text, masks)) for user, index, *masks in stretch.holdings],
        "peaks": stretch.peaks,
    }


def from_json(data: Any, start: float, end: float) -> Stretch | None:
    """None if it is absent or unsound."""

    def mask(text: str) -> int:
        return sampled if text == "*" else int(text, 16) & sampled

    def name(user: object) -> str | None:
        return None if user is None else decode(str, user)

    try:
        sampled = int(data["sampled"], 16)
        if sampled < 1 or sampled.bit_length() > tick(end) - tick(start) + 1:
            return None
        return Stretch(
            start,
            end,
            None if data["step_s"] is None else decode(float, data["step_s"]),
            sampled,
            mask(data["whole"]),
            [(decode(int, index), mask(text)) for index, text in data["answering"]],
            [
                Holding(name(user), decode(int, index), mask(held), mask(busy), mask(idle))
                for user, index, held, busy, idle in data["holdings"]
            ],
            [(name(user), decode(int, used_bytes)) for user, used_bytes in data["peaks"]],
        )
    except (TypeError, KeyError, ValueError):
        return None
