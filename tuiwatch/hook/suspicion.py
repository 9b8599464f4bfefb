"""A model that runs in eval mode with gradients on is a mistake, unless backward follows."""

import time
from dataclasses import replace
from typing import Any

from tuiwatch.hook.callees import Callee
from tuiwatch.hook.ledger import Span
from tuiwatch.hook.outline import unwrapped
from tuiwatch.hook.source import users_place
from tuiwatch.model.job import EvalWithGrad

BACKWARD_IS_LATE_S = 1.0


class Suspicion:
    def __init__(self) -> None:
        self.suspect: EvalWithGrad | None = None
        self.culprit: EvalWithGrad | None = None
        self._callee: Callee | None = None
        self._start: list[Span] = []
        self._returned_at: float | None = None

    def arouse(self, module: Any, callee: Callee, start: list[Span]) -> bool:
        """True if the call that is about to run should be measured."""
        if self.culprit or not any(each.requires_grad for each in module.parameters()):
            return False
        self.suspect = EvalWithGrad(type(unwrapped(module)).__name__, place=users_place())
        self._callee, self._start, self._returned_at = callee, start, None
        return True

    def call_returned(self, spans: list[Span]) -> None:
        self._returned_at = time.monotonic()
        before = {span.device: span.allocated_bytes for span in self._start}
        kept = [(span.allocated_bytes - before.get(span.device, 0), span.device) for span in spans]
        if self.suspect and kept:
            self.suspect = replace(self.suspect, kept_bytes=max(0, max(kept)[0]), device=f"cuda:{max(kept)[1]}")

    def acquit(self) -> None:
        if self.suspect and self._callee:
            self.suspect, self._callee.trains_in_eval_mode = None, True

    def convict(self) -> None:
        self.culprit, self.suspect = self.culprit or self.suspect, None

    def convict_if_back_in_training(self) -> None:
        if self.suspect and self._callee and getattr(self._callee.module(), "training", False):
            self.convict()

    def verdict(self) -> EvalWithGrad | None:
        waited = self._returned_at is not None and time.monotonic() - self._returned_at > BACKWARD_IS_LATE_S
        return self.culprit or (self.suspect if waited else None)
