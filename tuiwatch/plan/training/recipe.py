"""The choices that shape a training step."""

from dataclasses import dataclass
from typing import Any

# `foreach` is what CUDA takes by default. Its temporaries are as large as the model.
OPTIMIZERS: dict[str, tuple[str, dict[str, Any]]] = {
    "adamw": ("AdamW", {"foreach": True}),
    "adamw-fused": ("AdamW", {"fused": True}),
    "adam": ("Adam", {"foreach": True}),
    "sgd": ("SGD", {"foreach": True}),
    "sgd-momentum": ("SGD", {"foreach": True, "momentum": 0.9}),
    "rmsprop": ("RMSprop", {"foreach": True}),
}


@dataclass(frozen=True, slots=True)
class Recipe:
    batch: int | None = None
    seq: int | None = None
    input_shape: tuple[int, ...] | None = None
    """Of one sample."""
    optimizer: str = "adamw"
    autocast: str | None = None
    checkpointing: bool = False
