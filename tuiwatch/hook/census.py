"""Keeps the layer maps and the breakdown up to date, within an allowance of time.

A busy job is counted on its own thread, between stages. Another thread would hold its tensors for
moments in which the job might free them, and so could raise its peak.
"""

import threading
import time
from typing import Any, NamedTuple

from tuiwatch.hook import internals
from tuiwatch.hook.layers import Carryover, map_model
from tuiwatch.hook.roster import Roster
from tuiwatch.hook.tally import Gradients, Tally
from tuiwatch.hook.tensors import Unreadable
from tuiwatch.model.layers import Model

_SHARE_OF_TIME = 0.002
_BURST_S = 0.5
_BUSY_PERIOD_S = 5.0
_FIRST_STEPS = 2


class Holdings(NamedTuple):
    parameter_bytes: int
    buffer_bytes: int
    gradient_bytes: int
    optimizer_bytes: int


class Census:
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._in_backward = False
        self._training_thread = threading.main_thread().ident
        self._counting = threading.Lock()
        self._allowance_s = _BURST_S
        self._counted_at = time.monotonic()
        self._tally = Tally(torch)
        self._gradients: dict[int, Gradients] = {}
        self._carryovers: dict[int, Carryover] = {}
        self.has_news = False
        self._steps_to_count = self._backwards_to_count = _FIRST_STEPS
        self.roster = Roster()
        self.models: tuple[Model, ...] = ()

    def add(self, model: Any) -> None:
        if self.roster.name(model):
            self._note_news()
            self.take_if_affordable()

    def found(self, module: Any) -> None:
        if self.roster.called(module):
            self._note_news()

    def add_optimizer(self, optimizer: Any) -> None:
        if self.roster.optimizers.add(optimizer):
            self._steps_to_count = _FIRST_STEPS

    def pass_begins(self, *, stepped: bool) -> None:
        if self.has_news or (not stepped and self._is_old()):
            self.take_if_affordable()

    def backward_begins(self) -> None:
        self._in_backward, self._training_thread = True, threading.get_ident()

    def backward_ends(self) -> None:
        self._in_backward = False
        with internals.unobserved(self._torch):
            for gradients in self._gradients.values():
                gradients.follow()
        if self._backwards_to_count:
            self._backwards_to_count -= 1
            self.take_if_affordable()

    def step_ends(self) -> None:
        if self._steps_to_count == _FIRST_STEPS and not self._tally.optimizer:
            self.take()  # however large the model, its optimizer's state is worth one count
        elif self._steps_to_count or self.has_news or self._is_old():
            self.take_if_affordable()
        self._steps_to_count = max(0, self._steps_to_count - 1)

    def measured(self, model_key: int, activations: dict[str, tuple[int, int | None]], note: str | None) -> None:
        carryover = self._carryovers.setdefault(model_key, Carryover())
        if activations or not carryover.activations:
            carryover.activations, carryover.note = activations, note
        self.has_news = True

    def holdings(self, device: str) -> Holdings:
        """Gradients that a running backward makes are not counted until it returns."""
        tally = self._tally
        gradient_bytes = sum(each.by_device[device] for each in self._gradients.values() if each.exist())
        return Holdings(tally.parameters[device], tally.buffers[device], gradient_bytes, tally.optimizer[device])

    def take_if_affordable(self) -> None:
        if self._allowance_s + (time.monotonic() - self._counted_at) * _SHARE_OF_TIME > 0:
            self.take()

    def take_while_quiet(self) -> None:
        """On the hook's thread. A named model that has no map yet is always worth the time."""
        if self.has_news and self.roster.has_named:
            self.take()
        else:
            self.take_if_affordable()

    def take(self) -> None:
        if self._in_backward:
            return
        if not self._counting.acquire(blocking=False):
            self.has_news = True  # the count under way began too early to see it
            return
        started, started_cpu = time.monotonic(), time.thread_time()
        try:
            self.has_news = False
            with internals.unobserved(self._torch):
                self._count()
        except Unreadable:
            pass  # the last count stands until the next
        finally:
            earned_s = (started - self._counted_at) * _SHARE_OF_TIME
            self._allowance_s = min(_BURST_S, self._allowance_s + earned_s) - (time.thread_time() - started_cpu)
            self._counted_at = started
            self._counting.release()

    def _count(self) -> None:
        tally = Tally(self._torch, reads_gradients=threading.get_ident() == self._training_thread)
        models, gradients = [], {}
        for reference in self.roster.optimizers:
            if (optimizer := reference()) is not None:
                tally.optimizer_state(optimizer)
        trees = self.roster.trees()
        self._carryovers = {tree.key: self._carryovers.get(tree.key) or Carryover() for tree in trees}
        for tree in trees:
            if (model := map_model(self._torch, tree, tally, self._carryovers[tree.key])).devices:
                models.append(model)
            if found := tally.take_gradients() or self._gradients.get(tree.key):
                gradients[tree.key] = found
        self._tally, self._gradients = tally, gradients
        if tuple(models) != self.models:
            self.models = tuple(models)

    def _note_news(self) -> None:
        self.has_news, self._backwards_to_count = True, _FIRST_STEPS

    def _is_old(self) -> bool:
        return time.monotonic() - self._counted_at > _BUSY_PERIOD_S
