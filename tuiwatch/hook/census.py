"""Keeps the watched models' maps up to date, within an allowance of time."""

import time
import weakref
from typing import Any

from tuiwatch.hook.layers import map_model
from tuiwatch.hook.outline import unwrapped
from tuiwatch.hook.tensors import Unreadable
from tuiwatch.model.layers import Model

_SHARE_OF_TIME = 0.002
_BURST_S = 0.5


class Census:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._watched: dict[int, weakref.ref[Any]] = {}
        self._allowance_s = _BURST_S
        self._counted_at = time.monotonic()
        self._maps: dict[int, Model] = {}

    @property
    def models(self) -> tuple[Model, ...]:
        return tuple(self._maps.copy().values())

    def add(self, model: Any) -> None:
        inner = unwrapped(model)
        self._watched[id(inner)] = weakref.ref(inner)
        self._map(id(inner), self._watched[id(inner)])

    def affordable(self) -> bool:
        return self._allowance_s + (time.monotonic() - self._counted_at) * _SHARE_OF_TIME > 0

    def take(self) -> None:
        started, started_cpu = time.monotonic(), time.thread_time()
        for key, root in self._watched.copy().items():
            self._map(key, root)
        earned_s = (started - self._counted_at) * _SHARE_OF_TIME
        self._allowance_s = min(_BURST_S, self._allowance_s + earned_s) - (time.thread_time() - started_cpu)
        self._counted_at = started

    def _map(self, key: int, root: "weakref.ref[Any]") -> None:
        try:
            model = map_model(self._torch, root)
        except Unreadable:
            return
        if model is None:
            self._watched.pop(key, None)
            self._maps.pop(key, None)
        elif model != self._maps.get(key):
            self._maps[key] = model
