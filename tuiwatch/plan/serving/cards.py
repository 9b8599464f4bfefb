"""Which GPUs a server would use."""

from collections.abc import Sequence


def smallest_used(sizes: Sequence[int], gpus: int) -> int | None:
    """vLLM takes the first ones, and gives each the cache of the smallest. A lone size stands for any number."""
    return min(sizes[:gpus], default=None)


def too_few(sizes: Sequence[int], gpus: int) -> bool:
    return 1 < len(sizes) < gpus
