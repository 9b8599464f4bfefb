"""This module lets a simulated trial tell `fit` what it could not see, what it held back, and why it must give up."""

import json
import os
from functools import cache
from typing import Literal, NamedTuple

from tuiwatch.system import settings

NOTES_FILE = "notes.jsonl"
Kind = Literal["unseen", "held back", "doubt", "unsupported"]


class Note(NamedTuple):
    kind: Kind
    """After a `doubt`, no card is said to fit. After something `unsupported`, the trial gives no verdict at all."""
    text: str
    """An `unseen` or `unsupported` note is a whole sentence. One of what was `held back` is a path or a few words."""
    allowance_bytes: int = 0
    """The verdict leaves this much of the card for what was not seen. Of notes with one `topic`, the largest counts."""
    topic: str = ""


def folder() -> str:
    """Return the trial's own folder, which is deleted after it."""
    return os.environ[settings.SIMULATED]


@cache
def note(kind: Kind, text: str, allowance_bytes: int = 0, topic: str = "") -> None:
    with open(os.path.join(folder(), NOTES_FILE), "a") as file:
        file.write(json.dumps(Note(kind, text, allowance_bytes, topic)) + "\n")
