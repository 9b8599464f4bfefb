"""This module notices an evaluation that builds a graph for no backward pass."""

import threading
from dataclasses import replace
from time import monotonic
from typing import Any

from tuiwatch.hook import call_stack
from tuiwatch.hook.allocator.peaks import PeakSpan
from tuiwatch.hook.models import modules
from tuiwatch.hook.models.registry import CalledModel
from tuiwatch.hook.tracking.stages import BACKWARD_IS_LATE_S
from tuiwatch.model.job import EvalWithGrad


class EvalWithGradCheck:
    """This finds a model that runs in eval mode with gradients on, which is a mistake unless backward follows.

    Only the thread that called the model can show that no backward follows.
    """

    def __init__(self) -> None:
        self.pending: EvalWithGrad | None = None
        self.confirmed: EvalWithGrad | None = None
        self._thread: int | None = None
        self._called: CalledModel | None = None
        self._start: list[PeakSpan] = []
        self._returned_at: float | None = None

    @property
    def is_here(self) -> bool:
        return self.pending is not None and self._thread == threading.get_ident()

    def begin(self, module: Any, called: CalledModel, start: list[PeakSpan]) -> bool:
        """Begin to suspect the call that is about to run, and return whether it should be measured."""
        if self.confirmed or (self.pending and not self.is_here) or not called.trainable():
            return False
        self.pending = EvalWithGrad(type(modules.unwrapped(module)).__name__, place=call_stack.users_line())
        self._thread, self._called, self._start, self._returned_at = threading.get_ident(), called, start, None
        return True

    def call_returned(self, spans: list[PeakSpan]) -> None:
        self._returned_at = monotonic()
        before = {span.device: span.allocated_bytes for span in self._start}
        kept = [(span.allocated_bytes - before.get(span.device, 0), span.device) for span in spans]
        if (pending := self.pending) and kept:
            self.pending = replace(pending, kept_bytes=max(0, max(kept)[0]), device=f"cuda:{max(kept)[1]}")

    def backward_follows(self, *, has_own_pass: bool) -> None:
        """Clear the suspicion. Another thread's backward does so too, unless that thread has called a model itself."""
        if self.pending and self._called and (self.is_here or not has_own_pass):
            self.pending, self._called.trains_in_eval_mode = None, True

    def confirm(self) -> None:
        if self.is_here:
            self.confirmed, self.pending = self.confirmed or self.pending, None

    def confirm_if_back_in_training(self) -> None:
        module = self._called.module() if self.is_here and self._called else None
        if module is not None and modules.is_training(module):
            self.confirm()

    def result(self) -> EvalWithGrad | None:
        returned_at = self._returned_at
        waited = returned_at is not None and monotonic() - returned_at > BACKWARD_IS_LATE_S
        return self.confirmed or (self.pending if waited else None)
