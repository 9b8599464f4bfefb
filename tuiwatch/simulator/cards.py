"""This module describes the cards that can be simulated.

Sizes are what nvidia-smi shows as total and as reserved. Those with no reserved size are the makers' figures.
"""

import re
from dataclasses import dataclass

from tuiwatch.units import MIB

_USUAL_CAPABILITY = 80


@dataclass(frozen=True, slots=True)
class CardModel:
    title: str
    total_mib: int
    capability: int = _USUAL_CAPABILITY
    """This is the compute capability, as 89 for 8.9."""
    measured_reserved_mib: int | None = None

    @property
    def reserved_mib(self) -> int:
        """Return what the driver keeps. The estimate lies a little above nearly every card that was measured."""
        return (
            min(960, 320 + self.total_mib // 160) if self.measured_reserved_mib is None else self.measured_reserved_mib
        )

    @property
    def context_mib(self) -> int:
        return 640 if self.capability >= 90 else 448

    @property
    def overhead_bytes(self) -> int:
        return (self.reserved_mib + self.context_mib) * MIB


CARDS = {
    "t4": CardModel("Tesla T4", 15360, 75, 448),
    "l4": CardModel("NVIDIA L4", 23034, 89),
    "a10": CardModel("NVIDIA A10", 23028, 86),
    "a10g": CardModel("NVIDIA A10G", 23028, 86),
    "a40": CardModel("NVIDIA A40", 46068, 86),
    "a6000": CardModel("NVIDIA RTX A6000", 49140, 86),
    "l40s": CardModel("NVIDIA L40S", 46068, 89, 609),
    "a100-40gb": CardModel("NVIDIA A100-SXM4-40GB", 40960, 80, 518),
    "a100-80gb": CardModel("NVIDIA A100-SXM4-80GB", 81920, 80),
    "h100": CardModel("NVIDIA H100 80GB HBM3", 81559, 90, 480),
    "h200": CardModel("NVIDIA H200", 143771, 90),
    "b200": CardModel("NVIDIA B200", 183359, 100, 728),
    "gb200": CardModel("NVIDIA GB200", 189471, 100, 742),
    "gb300": CardModel("NVIDIA GB300", 284208, 103, 947),
    "rtx3060": CardModel("NVIDIA GeForce RTX 3060", 12288, 86),
    "rtx3080": CardModel("NVIDIA GeForce RTX 3080", 10240, 86),
    "rtx3090": CardModel("NVIDIA GeForce RTX 3090", 24576, 86),
    "rtx4070": CardModel("NVIDIA GeForce RTX 4070", 12282, 89),
    "rtx4080": CardModel("NVIDIA GeForce RTX 4080", 16376, 89, 434),
    "rtx4090": CardModel("NVIDIA GeForce RTX 4090", 24564, 89),
    "rtx5090": CardModel("NVIDIA GeForce RTX 5090", 32607, 120),
}
# A bare name stands for the smaller card, so that it never gives a wrong "fits".
_ALIASES = {"a100": "a100-40gb", "h100-80gb": "h100", "rtx4080super": "rtx4080", "rtxa6000": "a6000"}


def named_card(name: str) -> CardModel | None:
    """Find a card by a name such as `h100`, `RTX 4090` or `A100_80GB`."""

    def plain(text: str) -> str:
        return re.sub(r"nvidia|geforce|tesla|[\W_]|(?<=\dg)i?b$", "", text.lower())

    known = CARDS | {alias: CARDS[own] for alias, own in _ALIASES.items()}
    return next((card for own, card in known.items() if plain(own) == plain(name)), None)


def card_option(title: str | None, usable_bytes: int) -> str:
    """Return the word for `--cards` that stands for a real card: its name, or a size with no more room than it has."""
    usable_mib = usable_bytes // MIB
    alike = (name for name, card in CARDS.items() if card.title == title and 0 < card.total_mib - usable_mib < 1024)
    return next(alike, f"{usable_mib + CardModel('', usable_mib).reserved_mib}MiB")


def card_of_size(total_bytes: int) -> CardModel:
    return CardModel("Simulated GPU", total_bytes // MIB)
