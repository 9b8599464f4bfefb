"""Tells the stage from the job's outermost module calls, backward passes and optimizer steps.

`forward` and `eval` last until something else begins, so that they include the loss.
"""

import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tuiwatch.hook import internals
from tuiwatch.hook.census import Census
from tuiwatch.hook.growth import Floors
from tuiwatch.hook.ledger import Span
from tuiwatch.hook.outline import unwrapped
from tuiwatch.hook.progress import Progress
from tuiwatch.hook.source import users_place
from tuiwatch.hook.stages import Stages
from tuiwatch.model.job import EvalWithGrad, Growth

_BACKWARD_IS_LATE_S = 1.0
_CALLS_OF_A_LOOP = 4
_MOST_CALLEES = 256


class _Callee:
    """What is known of a module that the job calls itself."""

    def __init__(self, module: Any) -> None:
        self.module = weakref.ref(module)
        self.has_parameters = next(module.parameters(), None) is not None
        self.trains_in_eval_mode = False
        self.is_compiler_output = not self.has_parameters and internals.is_graph(module)
        """torch.compile runs these with gradients off, whatever the stage."""


class Detector:
    def __init__(self, grad_enabled: Callable[[], bool], stages: Stages, progress: Progress, census: Census) -> None:
        self._grad_enabled = grad_enabled
        self._stages, self._progress, self._census = stages, progress, census
        self._callees: dict[int, _Callee] = {}
        self._stepping = False
        self._with_grad = False
        self._first: _Callee | None = None
        """The callee that opened this forward or eval."""
        self._suspect: EvalWithGrad | None = None
        """The open stage began in eval mode with gradients on. If backward follows, it was a forward."""
        self._suspect_callee: _Callee | None = None
        self._suspect_start: list[Span] = []
        self._calls = 0
        self._before_backward: str | None = None
        self._returned_at: float | None = None
        self._culprit: EvalWithGrad | None = None
        self._step_floors: dict[int, Floors] = {}
        self._call_floors: dict[int, Floors] = {}
        self.backward_thread: int | None = None

    def module_called(self, module: Any) -> bool:
        """True if `module_returned` should follow."""
        self._progress.active()
        callee = self._callees.get(id(module))
        if callee is None or callee.module() is not module:
            callee = self._meet(module)
        if callee.is_compiler_output:
            return False
        with_grad, detected = self._grad_enabled(), self._stages.detected
        if detected in ("forward", "eval") and with_grad == self._with_grad:
            again = callee is self._first
            trains = with_grad and (module.training or callee.trains_in_eval_mode)
            # Another module, such as a loss or a frozen teacher, belongs to the pass that is under way.
            after_many = self._suspect and trains and callee.has_parameters and self._calls >= _CALLS_OF_A_LOOP
            if after_many:
                self._convict()
            elif not again or trains == (detected == "forward"):
                if again and with_grad:
                    self._called_again()
                return False
        elif self._stepping and not callee.has_parameters:
            return False
        return self._begin_pass(module, callee, with_grad)

    def module_returned(self) -> None:
        self._returned_at = time.monotonic()
        before = {span.device: span.allocated_bytes for span in self._suspect_start}
        kept = [(span.allocated_bytes - before.get(span.device, 0), span.device) for span in self._stages.look()]
        if self._suspect and kept:
            self._suspect = replace(self._suspect, kept_bytes=max(0, max(kept)[0]), device=f"cuda:{max(kept)[1]}")

    def backward_begins(self) -> None:
        self._progress.active()
        detected = self._stages.detected
        if self._suspect and self._suspect_callee:
            self._suspect_callee.trains_in_eval_mode = True
        if detected == "eval" and self._with_grad:
            self._stages.relabel("forward")
        elif detected is None and self._stages.cuts and self._first is None:
            # No module was called in plain sight, as when the whole step is one compiled function.
            self._stages.relabel("forward")
        self._suspect, self._call_floors = None, {}
        self._before_backward = self._stages.detected
        self._census.backward_begins()
        self.backward_thread = threading.get_ident()
        self._stages.switch("backward")

    def backward_ends(self, in_call: bool) -> None:
        self.backward_thread, self._first = None, self._first if in_call else None
        self._stages.switch(self._before_backward if in_call else "optimizer" if self._stepping else None, resumed=True)
        self._census.backward_ends()

    def step_begins(self, optimizer: Any) -> None:
        self._census.add_optimizer(optimizer)
        if self._stages.detected != "optimizer":
            self._convict()
            self._stages.switch("optimizer")
        self._stepping = True

    def step_ends(self) -> None:
        """An optimizer that wraps another ends twice, and counts once."""
        if not self._stepping:
            return
        self._stepping, self._first = False, None
        spans = self._stages.switch(None)
        if not self._progress.counted_by_user:
            self._stepped(spans)
        self._census.step_ends()

    def user_steps(self, samples: float, tokens: float) -> None:
        if not self._progress.counted_by_user:
            self._step_floors = {}
            self._progress.count_by_user()
        self._stepped(self._stages.look(), samples, tokens)

    def enter(self, token: object, name: str, in_call: bool) -> None:
        self._progress.active()
        self._stages.enter(token, name, self._carried_over(in_call))

    def leave(self, token: object, in_call: bool) -> None:
        self._stages.leave(token, self._carried_over(in_call))

    def eval_with_grad(self) -> EvalWithGrad | None:
        waited = self._returned_at is not None and time.monotonic() - self._returned_at > _BACKWARD_IS_LATE_S
        return self._culprit or (self._suspect if waited else None)

    def growth(self, index: int) -> Growth | None:
        # Calls pile up memory in any unrolled loop, until its backward comes.
        by_call = self._call_floors.get(index) if self._stages.quiet_s > 2 * _BACKWARD_IS_LATE_S else None
        by_step = self._step_floors.get(index)
        return (by_step.growth() if by_step else None) or (by_call.growth() if by_call else None)

    def _carried_over(self, in_call: bool) -> str | None:
        """The user's stage ends a pass whose call has returned, but not one that it is a part of."""
        if in_call or self._stepping:
            return self._stages.detected
        return None

    def _meet(self, module: Any) -> _Callee:
        if len(self._callees) >= _MOST_CALLEES:
            self._callees.clear()
        callee = self._callees[id(module)] = _Callee(module)
        if callee.has_parameters:
            self._census.found(module)
        return callee

    def _begin_pass(self, module: Any, callee: _Callee, with_grad: bool) -> bool:
        suspected = self._suspect_callee.module() if self._suspect_callee else None
        if suspected is not None and suspected.training:
            self._convict()
        self._census.pass_begins(stepped=self._progress.step > 0)
        trains = with_grad and (module.training or callee.trains_in_eval_mode)
        spans = self._stages.switch("forward" if trains else "eval")
        self._with_grad, self._first, self._calls = with_grad, callee, 1
        if trains or not with_grad or self._culprit or not any(each.requires_grad for each in module.parameters()):
            return False
        self._suspect = EvalWithGrad(type(unwrapped(module)).__name__, place=users_place())
        self._suspect_callee, self._suspect_start, self._returned_at = callee, spans, None
        return True

    def _convict(self) -> None:
        """Training has gone on, and no backward came for the suspect."""
        self._culprit, self._suspect = self._culprit or self._suspect, None

    def _called_again(self) -> None:
        self._calls += 1
        if self._stages.detected == "forward" or self._suspect or self._culprit:
            _add(self._call_floors, self._stages.look(), "call")

    def _stepped(self, spans: list[Span], samples: float = 0, tokens: float = 0) -> None:
        self._progress.advance(samples, tokens)
        _add(self._step_floors, spans, "step")


def _add(floors: dict[int, Floors], spans: list[Span], unit: str) -> None:
    for span in spans:
        (floors.get(span.device) or floors.setdefault(span.device, Floors(unit))).add(span.allocated_bytes)
