"""Tells the stage from the job's outermost model calls, backward passes and optimizer steps.

A pass, `forward` or `eval`, lasts until something else begins, so that it includes the loss.
"""

import threading
from collections.abc import Callable
from enum import Enum
from typing import Any

from tuiwatch.hook import internals
from tuiwatch.hook.callees import Callee, Callees
from tuiwatch.hook.census import Census
from tuiwatch.hook.growth import Floors
from tuiwatch.hook.ledger import Span
from tuiwatch.hook.outline import unwrapped
from tuiwatch.hook.probe import Probe
from tuiwatch.hook.progress import Progress
from tuiwatch.hook.stages import Stages
from tuiwatch.hook.suspicion import BACKWARD_IS_LATE_S, Suspicion
from tuiwatch.model.job import Growth

_CALLS_OF_A_LOOP = 4


class Call(Enum):
    """What to do about a call of a model."""

    PLAIN = 1
    REPORT_RETURN = 2


class Detector:
    def __init__(
        self, grad_enabled: Callable[[], bool], stages: Stages, progress: Progress, census: Census, probe: Probe
    ) -> None:
        self._grad_enabled = grad_enabled
        self._stages, self._progress, self._census = stages, progress, census
        self._probe = probe
        self._callees = Callees(census)
        self.suspicion = Suspicion()
        self._stepping = False
        self._first: Callee | None = None
        """The callee that opened this pass."""
        self._members: set[int] = set()
        self._calls = 0
        self._with_grad = self._follows_forward = False
        self._before_backward: str | None = None
        self._cut_short = False
        self._step_floors: dict[int, Floors] = {}
        self._call_floors: dict[int, Floors] = {}
        self.backward_thread: int | None = None
        self.on_first_pass: Callable[[], None] | None = None
        self.on_optimizer_step: Callable[[], None] | None = None

    def module_called(self, module: Any) -> Call | None:
        """None if the module is no model."""
        callee = self._callees.model(module)
        if callee is None:
            return None
        self._progress.active()
        with_grad, first = self._grad_enabled(), self._first
        trains = with_grad and (module.training or callee.trains_in_eval_mode)
        if first and self._stages.detected in ("forward", "eval") and first.has_parameters >= callee.has_parameters:
            if callee is first and with_grad == self._with_grad:
                if not with_grad or self._stages.detected == ("forward" if trains else "eval"):
                    return self._called_again(module, callee)
            elif self._joins(callee, first, with_grad, trains):
                if len(self._members) < 100:
                    self._members.add(callee.key)
                return Call.PLAIN
        return self._begin_pass(module, callee, with_grad, trains)

    def module_returned(self) -> None:
        self.suspicion.call_returned(self._stages.look())

    def layer_called(self, module: Any) -> None:
        self._probe.called(id(unwrapped(module)), internals.is_compiled(module))

    def layer_returned(self, module: Any, outermost: bool) -> None:
        self._probe.returned(id(unwrapped(module)), outermost)

    def backward_begins(self) -> None:
        self._probe.finish()
        self._progress.active()
        self.suspicion.acquit()
        detected = self._stages.detected
        # An evaluation without gradients stays one, unless it lies between a forward and its backward.
        led_here = detected == "eval" and (self._with_grad or self._follows_forward)
        # With no pass, no model was called in plain sight, as when a compiled function holds the call.
        if led_here or (detected is None and self._stages.cuts and self._first is None):
            self._stages.relabel("forward")
        self._before_backward, self._call_floors, self._cut_short = self._stages.detected, {}, False
        self._census.backward_begins()
        self.backward_thread = threading.get_ident()
        self._stages.switch("backward")

    def backward_ends(self, in_call: bool) -> None:
        self.backward_thread, self._first = None, self._first if in_call else None
        after = self._before_backward if in_call else "optimizer" if self._is_stepping() else None
        self._stages.switch(after, resumed=True)
        self._census.backward_ends()

    def step_begins(self, optimizer: Any) -> None:
        self._census.add_optimizer(optimizer)
        self.suspicion.convict()
        if self._stages.detected != "optimizer":
            self._stages.switch_or_extend("optimizer")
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
        if self.on_optimizer_step:
            self.on_optimizer_step()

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

    def cut_short(self) -> None:
        """An OOM or the job's end: no backward will come for the open pass."""
        self._cut_short = True
        if self._calls > 1:
            self.suspicion.convict()

    def growth(self, index: int) -> Growth | None:
        # Calls pile up memory in any unrolled loop, until its backward comes.
        is_late = self._cut_short or self._stages.quiet_s > 2 * BACKWARD_IS_LATE_S
        by_call, by_step = self._call_floors.get(index) if is_late else None, self._step_floors.get(index)
        return (by_step.growth() if by_step else None) or (by_call.growth() if by_call else None)

    def _is_stepping(self) -> bool:
        """A step that raises tells nobody that it has ended."""
        self._stepping = self._stepping and internals.is_in_optimizer_step()
        return self._stepping

    def _carried_over(self, in_call: bool) -> str | None:
        """The user's stage ends a pass whose call has returned, but not one that it is a part of."""
        return self._stages.detected if in_call or self._is_stepping() else None

    def _joins(self, callee: Callee, first: Callee, with_grad: bool, trains: bool) -> bool:
        """Whether this call belongs to the pass that is under way."""
        in_forward, in_a_loop = self._stages.detected == "forward", self._calls >= _CALLS_OF_A_LOOP
        if with_grad == self._with_grad:
            if trains and in_a_loop and self.suspicion.suspect:
                self.suspicion.convict()
                return False
            return with_grad or not in_forward or not self._callees.is_optimized(callee)
        if not with_grad:
            return in_forward and callee.key != first.key and not self._callees.is_optimized(callee)
        if in_a_loop or callee.key in self._members or self._callees.is_optimized(first):
            return False
        self._stages.relabel("forward")
        first.assists, self._first, self._with_grad, self._calls = True, callee, True, 1
        return True

    def _begin_pass(self, module: Any, callee: Callee, with_grad: bool, trains: bool) -> Call:
        if self.on_first_pass:
            notify, self.on_first_pass = self.on_first_pass, None
            notify()
        self.suspicion.convict_if_back_in_training()
        self._census.pass_begins(stepped=self._progress.step > 0)
        assists = callee.assists and not with_grad and not self._callees.is_optimized(callee)
        self._follows_forward = self._stages.detected == "forward"
        spans = self._stages.switch("forward" if trains or assists else "eval")
        self._with_grad, self._first, self._calls, self._members = with_grad, callee, 1, {callee.key}
        self._probe.begin("forward" if with_grad else "eval")
        suspected = with_grad and not trains and self.suspicion.arouse(module, callee, spans)
        return Call.REPORT_RETURN if suspected else Call.PLAIN

    def _called_again(self, module: Any, callee: Callee) -> Call:
        self._calls += 1
        self._probe.finish()
        in_forward = self._stages.detected == "forward"
        spans = []
        if self._with_grad and (in_forward or self.suspicion.suspect or self.suspicion.culprit):
            _add(self._call_floors, spans := self._stages.look(), "call")
        if in_forward and self._calls == _CALLS_OF_A_LOOP and not (self._with_grad and module.training):
            # What was taken for a part of training has turned out to be a loop of its own.
            self._stages.relabel("eval")
            callee.trains_in_eval_mode = False
            if self._with_grad and self.suspicion.arouse(module, callee, spans):
                return Call.REPORT_RETURN
        return Call.PLAIN

    def _stepped(self, spans: list[Span], samples: float = 0, tokens: float = 0) -> None:
        self._progress.advance(samples, tokens)
        _add(self._step_floors, spans, "step")


def _add(floors: dict[int, Floors], spans: list[Span], unit: str) -> None:
    for span in spans:
        (floors.get(span.device) or floors.setdefault(span.device, Floors(unit))).add(span.allocated_bytes)
