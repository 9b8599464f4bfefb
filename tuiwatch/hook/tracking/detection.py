"""This module tells each thread's and task's stage from its outermost model calls, backward passes and steps.

A pass, `forward` or `eval`, lasts until something else begins, so that it includes the loss. An `eval` is also
credited to its parts: `generate`, and a row for each model.
"""

from collections import defaultdict
from collections.abc import Callable
from enum import Enum
from functools import partial
from time import monotonic
from types import FrameType
from typing import Any

from tuiwatch.hook import call_stack, internals, thread_state
from tuiwatch.hook.models import modules
from tuiwatch.hook.models.counting import TensorCounter
from tuiwatch.hook.models.registry import CalledModel, elements, main_shape
from tuiwatch.hook.models.tensors import Inputs
from tuiwatch.hook.thread_state import JobThread, TaskStages, ThreadLocal
from tuiwatch.hook.tracking.cuda_graphs import Graphs
from tuiwatch.hook.tracking.eval_with_grad import EvalWithGradCheck
from tuiwatch.hook.tracking.kept_memory import KeptMemory, LeakCheck
from tuiwatch.hook.tracking.layer_activations import LayerActivations, Reached
from tuiwatch.hook.tracking.repeated_steps import RepeatedSteps
from tuiwatch.hook.tracking.stages import BACKWARD_IS_LATE_S, GENERATE, Stages
from tuiwatch.hook.tracking.step_timer import StepTimer
from tuiwatch.hook.tracking.steps import StepCounter
from tuiwatch.model.job import DATA, Batches, Growth

_CALLS_OF_A_LOOP = 4
_MOST_MODELS, _MOST_KNOWN = 100, 256
_STEPS_BETWEEN_TRIES = 8
_TRAINING_STAGES = {"forward", "backward", "optimizer"}


def batch_size(shape: tuple[int, ...], thread: JobThread | None) -> int | None:
    """Return a call's batch size. A loader's own is preferred, since a job may stack or transpose its batches."""
    loader = thread and thread.waits.loader
    if loader and (own := loader.batch_size) and shape and (shape[0] % own == 0 or shape[1:2] == (own,)):
        return own
    return shape[0] if len(shape) > 1 else None


def _is_generating(frame: FrameType | None) -> bool:
    while frame and not (frame.f_code.co_name == GENERATE and frame.f_code.co_varnames[:1] == ("self",)):
        frame = frame.f_back
    return frame is not None


def _may_be_output(inputs: Inputs, batch: Inputs) -> bool:
    """Tell whether a model's inputs may come from the model before it. Token ids do not, nor does the job's batch."""
    own, of_batch = ([(shape[1:], dtype) for _, _, shape, dtype in each] for each in (inputs, batch))
    return not own or (own != of_batch and any("float" in str(dtype) for _, dtype in own))


class CalledModels:
    def __init__(self, counter: TensorCounter) -> None:
        self._counter = counter
        self._known: dict[int, CalledModel] = {}
        self._met_a_model = False

    def model(self, module: Any) -> CalledModel | None:
        """Return None for a loss or a transform. A module without parameters is a model only in a job with none."""
        called = self._known.get(id(module))
        if called is None or called.module() is not module:
            if modules.is_replica(module):
                return None
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            called = self._known[id(module)] = CalledModel(module, self._counter.tensors)
            if called.has_parameters:
                self._met_a_model = True
                self._counter.found(module)
        if called.has_parameters:
            return called
        has_another = self._met_a_model or self._counter.models or self._counter.registry.has_built_weights
        # torch.compile runs its graphs with gradients off, whatever the stage.
        return None if has_another or called.is_graph else called

    def is_optimized(self, called: CalledModel) -> bool:
        """Tell whether a known optimizer updates the model."""
        if called.optimized is None and (optimizers := self._counter.registry.optimizers):
            updated = (id(parameter) for each in optimizers for parameter in modules.optimized(each()))
            called.optimized = not called.trainable().isdisjoint(updated)
        return bool(called.optimized)


class Call(Enum):
    """A `Call` tells the wrapper whether to report the return of a model's call."""

    PLAIN = 1
    REPORT_RETURN = 2


class Detector:
    def __init__(
        self,
        grad_enabled: Callable[[], bool],
        graph_task: Callable[[], int],
        local: ThreadLocal,
        stages: Stages,
        progress: StepCounter,
        counter: TensorCounter,
        graphs: Graphs,
    ) -> None:
        """Make a detector. `graph_task` gives -1 unless autograd is running the caller."""
        self.local, self.grad_enabled, self._graph_task = local, grad_enabled, graph_task
        self.stages, self._progress, self.counter = stages, progress, counter
        self._called_models = CalledModels(counter)
        self.layer_activations = LayerActivations(stages, counter, progress)
        self.eval_check = EvalWithGradCheck()
        self.kept_memory, self.graphs = KeptMemory(stages.allocator, counter.counted_bytes), graphs
        self.timer = StepTimer(stages)
        self.passes_in_flight = 0
        self._cut_short = False
        self._latest: CalledModel | None = None
        self._trained: tuple[CalledModel, JobThread] | None = None
        self._steps_to_next_try = 0
        self._step_leaks: dict[int, LeakCheck] = defaultdict(partial(LeakCheck, "step"))
        self._call_leaks: dict[int, LeakCheck] = defaultdict(partial(LeakCheck, "call"))
        self.is_the_jobs: Callable[[Exception], bool] = lambda _: True
        self.on_first_pass: Callable[[], None] | None = None
        self.on_optimizer_step: Callable[[], None] | None = None
        self.listener: Callable[[bool], None] | None = None
        """This is called on the job's thread after each event, with whether that was a call of a model."""
        self.notes_backward_calls = False
        self.last_backward_call: list[call_stack.CodeLine] = []

    def task(self) -> TaskStages:
        """Return the caller's stages. Autograd's own threads work for the thread that called backward."""
        thread = self.local.thread
        is_autograds = not thread.in_backward and self._graph_task() != -1
        return (self.stages.in_backward() if is_autograds else None) or thread_state.current(thread)

    def module_called(self, module: Any, args: Any, kwargs: Any, wrapper: FrameType) -> Call | None:
        """Begin or continue a pass, and return None if the module is not a model. `wrapper` is the hook's own frame."""
        if self._graph_task() != -1 or (called := self._called_models.model(module)) is None:
            return None
        self.counter.registry.called_at[called.key] = self._progress.active()
        thread = self.local.thread
        task = thread.running = thread_state.current(thread)
        if called.key not in thread.called:
            thread.called = {called.key, *(thread.called if len(thread.called) < _MOST_MODELS else ())}
        with_grad = self.grad_enabled()
        task.held_at_call = dict(self.stages.allocator.allocated()) if task.detected == "forward" else {}
        answer = self._begin_or_continue(task, module, called, with_grad, args or kwargs)
        if task.detected == "eval":
            site = (caller := wrapper.f_back) and id(caller.f_code), called
            if task.part_at.get(site, "") != task.part:
                part = task.part_at.get(site) or (GENERATE if _is_generating(caller) else None)
                task.part_at[site] = self._enter_part(task, called, part, args, kwargs)
        # This comes last, since a peak that is noted as the pass before ends is of that pass's inputs.
        called.given(args, kwargs, with_grad)
        task.latest, task.latest_has_grad, self._latest = called, with_grad, called
        return answer

    def _begin_or_continue(
        self, task: TaskStages, module: Any, called: CalledModel, with_grad: bool, inputs: Any
    ) -> Call:
        first = task.first
        trains = with_grad and (called.trains_in_eval_mode or modules.is_training(module))
        if first and task.detected in ("forward", "eval") and first.has_parameters >= called.has_parameters:
            if called is first and with_grad == task.with_grad:
                if not with_grad or task.detected == ("forward" if trains else "eval"):
                    return self._called_again(task, module, called)
            elif self._joins(task, called, first, with_grad, trains):
                self.stages.resume(task)
                if task.calls == 1 and called.key in task.members and task.repeated in (None, called):
                    task.repeated = called
                    self.kept_memory.call_begins(task.batch_bytes, at_rest=not task.with_grad)
                if len(task.members) < _MOST_MODELS:
                    task.members[called.key] = with_grad or task.members.get(called.key, False)
                if called is not first:
                    task.last_called = None
                return Call.PLAIN
        task.batch_bytes = self.counter.tensors.batch_bytes(inputs)
        return self._begin_pass(task, module, called, with_grad, trains)

    def _enter_part(self, task: TaskStages, called: CalledModel, part: str | None, args: Any, kwargs: Any) -> str:
        """Credit the evaluation to this part, or by default to the model's own row, and return its name."""
        stages, before, is_fed = self.stages, task.latest, False
        row = called.row = called.row or self.counter.registry.row(called)
        if len(task.part_at) >= _MOST_KNOWN:
            task.part_at.clear()
        if (part := part or row) == task.part:
            return part
        first_input = id(next(iter(args or kwargs.values()), None))
        may_follow = not task.latest_has_grad and task.parts.keys().isdisjoint((row, GENERATE)) and part != GENERATE
        # Two models are judged once, when the one first follows the other.
        if may_follow and before and before.row not in (None, row) and not stages.records.keys() >= {row, before.row}:
            is_rival = task.calls > 1 or not task.part or first_input == task.first_input
            is_fed = _may_be_output(self.counter.tensors.inputs(args, kwargs), before.last if is_rival else ())
        with stages.allocator.lock:
            stages.models[row], task.first_input = stages.models.get(row, True) and not is_fed, first_input
            stages.begin_part(task, part)
        return part

    def module_returned(self) -> None:
        self.eval_check.call_returned(self.stages.look())

    def layer_called(self, module: Any, args: Any, outermost: bool, reached: Reached) -> None:
        self.layer_activations.called(module, args, outermost, reached)

    def layer_returned(self, module: Any, output: Any, outermost: bool, reached: Reached) -> None:
        self.layer_activations.returned(module, output, outermost, reached)

    def layer_reached(self, note: tuple[object, int]) -> None:
        self.layer_activations.reached(note)

    def backward_begins(self) -> TaskStages:
        thread = self.local.thread
        task = thread.running = thread_state.current(thread)
        if thread.measures_layers:
            self.layer_activations.backward_begins(task)
        self._progress.active()
        if self.notes_backward_calls:
            self.last_backward_call = call_stack.stack()
        if self.eval_check.pending:
            self.eval_check.backward_follows(has_own_pass=task.first is not None)
        # An evaluation without gradients stays one, unless it lies between a forward and its backward.
        led_here = task.detected == "eval" and (task.with_grad or task.follows_forward)
        # With no pass, no model was called in plain sight, as when a compiled function holds the call.
        was_hidden = task.detected is None and task.first is None and self.stages.open in ((), (task,))
        if led_here or (was_hidden and task.active_at):
            self.stages.relabel(task, "forward")
        task.before_backward, self._cut_short = task.detected, False
        self._call_leaks.clear()
        if not thread.trains:
            self.counter.add_trainer(thread)
        if task.first:
            self.passes_in_flight = max(self.passes_in_flight, task.calls)
            self._trained = task.first, thread
        task.held_at_backward = sum(span.allocated_bytes for span in self.stages.switch(task, "backward"))
        self.kept_memory.follow_peak()
        return task

    def backward_ends(self, task: TaskStages) -> None:
        if task.thread.measures_layers:
            self.layer_activations.stage_begins(task)
        if task.thread.in_call:
            after = task.before_backward
        else:
            task.first, after = None, "optimizer" if task.stepping and self._is_stepping(task) else None
        # A backward that frees more than it makes peaks early, before most of the gradients exist.
        if sum(span.allocated_bytes for span in self.stages.switch(task, after, resumed=True)) < task.held_at_backward:
            self.kept_memory.follow_peak()
        self.counter.backward_ends(task.thread)
        self.last_call_passed()
        self.kept_memory.follow_peak()

    # An optimizer that steps inside backward, a parameter at a time, is a part of backward.
    def step_begins(self, optimizer: Any, is_stage: bool = True) -> None:
        thread = self.local.thread
        if thread.in_backward or self._graph_task() != -1:
            return
        task = thread.running = thread_state.current(thread)
        self.counter.add_optimizer(optimizer)
        if not thread.trains:
            self.counter.add_trainer(thread)
        if self.eval_check.pending:
            self.eval_check.confirm()
        task.stepping = True
        if thread.measures_layers:
            self.layer_activations.stage_begins(task, "optimizer")
        if is_stage and task.detected != "optimizer":
            self.stages.switch(task, "optimizer")

    def step_ends(self, optimizer: Any) -> None:
        """End the optimizer's stage. An optimizer that wraps another ends twice, and counts once."""
        task = self.local.thread.running
        if task is None or not task.stepping or task.thread.in_backward:
            return
        if task.thread.measures_layers:
            self.layer_activations.finish(task)
        task.stepping, task.first = False, None
        self.stages.switch(task, None)
        made_at = self.counter.registry.made_optimizers.added_at(id(optimizer)) or 0.0
        for _ in range(steps := task.optimizer_turns.steps_for(id(optimizer), made_at)):
            self.stepped(self.stages.since)
        self.counter.step_ends(task.thread, optimizer)
        self.kept_memory.follow_peak()
        if steps and not self._progress.counted_by_user:
            self.kept_memory.step_ends(self._progress.step)
        if self.on_optimizer_step:
            self.on_optimizer_step()
        elif steps:
            self._try_shortcut(task, optimizer)

    def optimizer_made(self, optimizer: Any) -> None:
        self.counter.registry.made_optimizers.add(optimizer)

    def capture_begins(self, graph: Any) -> None:
        self.graphs.capture_begins(graph, self._progress.step)

    def capture_ends(self, graph: Any) -> None:
        self.graphs.capture_ends(graph, self._progress.step)

    def graph_reset(self, graph: Any) -> None:
        self.graphs.forget(graph)

    def graph_replayed(self, graph: Any) -> None:
        now, steps = self._progress.active(), self.graphs.replayed(graph)
        for _ in range(steps):
            self.stepped(now)
        if steps and self.on_optimizer_step:
            self.on_optimizer_step()

    def stepped(self, now: float) -> None:
        """Count a step of an optimizer or a graph's replay, unless the job counts its own steps."""
        if not self._progress.counted_by_user:
            self._progress.advance(now)
            self.timer.step_ends(self.local.thread, self._progress.step, now)
            for index, gpu in self.stages.allocator.gpus.items():
                self._step_leaks[index].add(gpu.high_bytes)

    def user_steps(self, samples: float, tokens: float) -> None:
        if self._progress.count_by_user():
            self._step_leaks.clear()
        self._progress.advance(now := monotonic(), samples, tokens)
        self.timer.step_ends(self.local.thread, self._progress.step, now, self._progress.samples)
        for index, size_bytes in self.stages.allocator.allocated():
            self._step_leaks[index].add(size_bytes)
        self.kept_memory.step_ends(self._progress.step)

    def enter(self, token: object, name: str, counts: bool) -> None:
        self._progress.active()
        task = self.task()
        self.stages.enter(task, token, name, self._carried_over(task), counts=counts)
        if name == DATA:
            task.thread.waits.begin()

    def leave(self, token: object) -> None:
        task = self.task()
        if owner := next((each for each in (task, *self.stages.open) if (token, DATA) in each.own), None):
            owner.thread.waits.end(owner.detected)
        self.stages.leave(task, token, self._carried_over(task))

    def cut_short(self) -> None:
        """Note that no backward will come for the open pass, because of an OOM or the job's end."""
        self._cut_short = True
        if self.task().calls > 1:
            self.eval_check.confirm()

    def batches(self) -> Batches | None:
        """Describe the inputs of the model that the job trains, or else of the last that it has called."""
        called, thread = self._trained or (self._latest, None)
        if called is None:
            return None
        inputs = max(called.largest.get(bool(thread), ()), () if thread else called.last, key=elements)
        shape, memory = main_shape(inputs), self.kept_memory
        carried_bytes = max(map(memory.added_bytes, self.stages.allocator.gpus), default=0)
        size, varies = batch_size(shape, thread), called.varies[True] or (not thread and called.varies[False])
        return Batches(called.described(inputs), size, varies, memory.accumulates, carried_bytes >> 24 << 24)

    def last_call_passed(self) -> None:
        """Count the trained model's last inputs, which otherwise count only once another call follows."""
        if self._trained:
            self._trained[0].passed()

    def growth(self, index: int) -> Growth | None:
        # Calls pile up memory in any unrolled loop, until its backward comes.
        is_late = self._cut_short or self.stages.quiet_s > 2 * BACKWARD_IS_LATE_S
        by_call, by_step = self._call_leaks.get(index) if is_late else None, self._step_leaks.get(index)
        return (by_step.growth() if by_step else None) or (by_call.growth() if by_call else None)

    def _is_stepping(self, task: TaskStages) -> bool:
        """Tell whether the task is still in a step, by its stack, since a step that raises never reports its end."""
        task.stepping = task.stepping and internals.is_in_optimizer_step()
        return task.stepping

    def _carried_over(self, task: TaskStages) -> str | None:
        """Return the detected stage that goes on across the edge of a user's stage, since its call has not returned."""
        is_inside = task.thread.in_call or task.thread.in_backward or self._is_stepping(task)
        return task.detected if is_inside else None

    def _joins(self, task: TaskStages, called: CalledModel, first: CalledModel, with_grad: bool, trains: bool) -> bool:
        """Tell whether this call belongs to the pass that is under way."""
        in_forward, in_a_loop = task.detected == "forward", task.calls >= _CALLS_OF_A_LOOP
        if with_grad == task.with_grad:
            if trains and in_a_loop and self.eval_check.is_here:
                self.eval_check.confirm()
                return False
            return with_grad or not in_forward or not self._called_models.is_optimized(called)
        if not with_grad:
            return in_forward and called.key != first.key and not self._called_models.is_optimized(called)
        if in_a_loop or GENERATE in task.parts or called.key in task.members or self._called_models.is_optimized(first):
            return False
        self.stages.relabel(task, "forward")
        first.assists, task.first, task.with_grad, task.calls = True, called, True, 1
        return True

    def _begin_pass(self, task: TaskStages, module: Any, called: CalledModel, with_grad: bool, trains: bool) -> Call:
        if notify := self.on_first_pass:
            self.on_first_pass = None
            notify()
        if task.thread.measures_layers:
            self.layer_activations.finish(task)
        if self.eval_check.pending:
            self.eval_check.confirm_if_back_in_training()
        self.counter.pass_begins(task.thread, stepped=self._progress.step > 0)
        assists = called.assists and not with_grad and not self._called_models.is_optimized(called)
        task.follows_forward = task.detected == "forward"
        spans = self.stages.switch(task, "forward" if trains or assists else "eval")
        task.with_grad, task.calls, task.members = with_grad, 1, {called.key: with_grad}
        task.first = task.last_called = called
        task.repeated = None
        self.kept_memory.follow_peak()
        self.kept_memory.call_begins(task.batch_bytes, at_rest=True, trains=trains)
        self.layer_activations.begin(task, "forward" if trains or assists else "eval")
        is_checked = with_grad and not trains and self.eval_check.begin(module, called, spans)
        return Call.REPORT_RETURN if is_checked else Call.PLAIN

    def _called_again(self, task: TaskStages, module: Any, called: CalledModel) -> Call:
        self.stages.allocator.shortcut.invalidate()
        task.calls += 1
        self.stages.resume(task)
        self.layer_activations.called_again(task)
        in_forward = task.detected == "forward"
        self.kept_memory.call_begins(task.batch_bytes, at_rest=not (in_forward and task.with_grad))
        spans = []
        if task.with_grad and (in_forward or self.eval_check.pending or self.eval_check.confirmed):
            for span in (spans := self.stages.look()):
                self._call_leaks[span.device].add(span.allocated_bytes)
        if in_forward and task.calls == _CALLS_OF_A_LOOP and not (task.with_grad and modules.is_training(module)):
            # What was taken for a part of training has turned out to be a loop of its own.
            self.stages.relabel(task, "eval")
            called.trains_in_eval_mode = False
            if task.with_grad and self.eval_check.begin(module, called, spans):
                return Call.REPORT_RETURN
        return Call.PLAIN

    def _try_shortcut(self, task: TaskStages, optimizer: Any) -> None:
        last, task.thread.repeater = task.thread.repeater, None
        if last and not last.has_stepped:  # This job's steps do not repeat in the simple way.
            self._steps_to_next_try = _STEPS_BETWEEN_TRIES
        self._steps_to_next_try = max(0, self._steps_to_next_try - 1)
        called, stages = task.last_called, self.stages
        if (
            self.listener
            or stages.on_switch
            or self._steps_to_next_try
            or not (called and task.with_grad and self.counter.is_settled(optimizer))
        ):
            return
        with stages.allocator.lock:
            is_alone = stages.open in ((), (task,)) and not task.within
            is_plain = stages.records.keys() >= _TRAINING_STAGES and _TRAINING_STAGES.isdisjoint(n for _, n in task.own)
            is_quiet = self.layer_activations.is_idle and not (
                self.eval_check.pending or self._cut_short or self._call_leaks
            )
            if is_alone and is_plain and is_quiet and stages.allocator.sees_every_peak:
                task.thread.repeater = repeater = RepeatedSteps(
                    task, called, optimizer, stages, self.counter, self.grad_enabled, self.stepped, self.is_the_jobs
                )
                stages.allocator.shortcut.begin(repeater)
