"""Lets PyTorch free a long autograd graph that a search has read.

A node that Python has read keeps its wrapper, and PyTorch 2.14 frees such nodes by recursion: 50,000 in a row overflow
a stack of 8 MiB. So, now and then along each path, a node's `metadata` also holds its inputs' nodes. PyTorch drops
that after the node's own hold on them, so we free them, and do it in a loop.
"""

from threading import get_ident
from typing import Any

STRETCH_NODES = 256
"""By sequence number, which falls along every path. The recursion stays within one stretch."""


class FreedInTurn:
    """It lives as long as a node that holds the same nodes, so it keeps nothing alive for longer."""

    __slots__ = ("_nodes",)

    def __init__(self, nodes: list[Any]) -> None:
        self._nodes = nodes

    # The defaults outlast this module's variables at exit.
    def __del__(self, waiting: dict[int, list[Any]] = {}, thread: Any = get_ident) -> None:  # noqa: B006
        own, ident = self._nodes, thread()
        if ident in waiting:
            waiting[ident] += own
            own.clear()
            return
        try:
            waiting[ident] = own
            while own:
                own.pop()
        finally:
            del waiting[ident]
