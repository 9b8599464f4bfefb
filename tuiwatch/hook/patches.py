"""This module wraps the few entry points of torch that tell the stage. It leaves nothing on any model."""

import _thread
import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from tuiwatch.hook import internals
from tuiwatch.hook.data_waits import DataWaits
from tuiwatch.hook.thread_state import ThreadLocal
from tuiwatch.hook.tracking.detection import Call, Detector
from tuiwatch.hook.tracking.repeated_steps import (
    BACKWARD_BEGINS,
    BACKWARD_ENDS,
    MODEL_CALLED,
    STEP_BEGINS,
    STEP_ENDS,
    RepeatedSteps,
)

_REPORT_RETURN = Call.REPORT_RETURN
# Nobody waits for this lock. Its owner is inside a model's call, and learns so in a third of a thread-local's time.
_passing_through: Any = _thread.RLock()
_is_passing_through = _passing_through._is_owned
os.register_at_fork(after_in_child=_passing_through._at_fork_reinit)


def install(torch: Any, local: ThreadLocal, tell: Callable[..., object]) -> None:
    """Wrap torch's entry points. `tell` is given a method of `Detector` and its arguments, and must never raise."""
    compiling, tell = internals.compiling_test(torch), internals.never_compiled(torch, tell)
    graph_task, repeats = internals.graph_task_getter(torch), internals.never_compiled(torch, RepeatedSteps.repeats)
    wait_begins, wait_ends = (internals.never_compiled(torch, each) for each in (DataWaits.begin, DataWaits.end))

    def reached(note: tuple[object, int], _gradients: object) -> None:
        if not compiling():
            tell(Detector.layer_reached, note)

    def wrap_call(original: Any) -> Any:
        is_dispatcher = internals.only_dispatches(original)
        depth = 0 if is_dispatcher else 1

        def measured(module: Any, args: Any, kwargs: Any, outermost: bool) -> Any:
            tell(Detector.layer_called, module, args, outermost, reached)
            output = original(module, *args, **kwargs)
            tell(Detector.layer_returned, module, output, outermost, reached)
            return output

        @functools.wraps(original)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            # The order matters: torch.compile would guard on whatever it reads before it knows to stop.
            if compiling():
                return original(self, *args, **kwargs)
            # Standing in for torch's own dispatcher saves most of the time that this wrapper costs, and a frame.
            if (_is_passing_through() or local.thread.in_plain_call) and self._compiled_call_impl is None:
                return self._call_impl(*args, **kwargs) if kwargs else self._call_impl(*args)
            thread = local.thread
            if thread.in_call or thread.in_backward:
                if thread.measures_layers and thread.in_call:
                    return measured(self, args, kwargs, False)
                return original(self, *args, **kwargs)
            repeated = thread.repeater and repeats(thread.repeater, MODEL_CALLED, self, args, kwargs)
            if not (answer := repeated or tell(Detector.module_called, self, args, kwargs, sys._getframe(depth))):
                return original(self, *args, **kwargs)
            try:
                thread.in_call, thread.in_plain_call = True, is_dispatcher and not thread.measures_layers
                if thread.in_plain_call:
                    _passing_through.acquire(False)
                if thread.measures_layers:
                    output = measured(self, args, kwargs, True)
                elif is_dispatcher and self._compiled_call_impl is None:
                    output = self._call_impl(*args, **kwargs)
                else:
                    output = original(self, *args, **kwargs)
                if answer is _REPORT_RETURN:
                    tell(Detector.module_returned)
                return output
            finally:
                thread.in_call = thread.in_plain_call = False
                try:  # noqa: SIM105, since a signal handler could raise in any call before this one
                    _passing_through.release()
                except RuntimeError:
                    pass

        # `call` has the signature of torch's own dispatcher. Another library's may name its parameters otherwise.
        @functools.wraps(original)
        def any_call(*args: Any, **kwargs: Any) -> Any:
            return (call if args and "self" not in kwargs else original)(*args, **kwargs)

        for function in (measured, call, any_call):
            internals.skip_frame(torch, function)
        return call if is_dispatcher else any_call

    def wrap_backward(original: Any) -> Any:
        @functools.wraps(original)
        def backward(*args: Any, **kwargs: Any) -> Any:
            if compiling() or (thread := local.thread).in_backward or graph_task() != -1:
                return original(*args, **kwargs)
            task = None
            try:
                thread.in_backward, thread.sets_gradients = True, kwargs.get("accumulate_grad", True)
                if len(args) > 3 and args[3] is True and thread.sets_gradients:
                    thread.creates_graph = True
                task = (thread.repeater and repeats(thread.repeater, BACKWARD_BEGINS)) or tell(Detector.backward_begins)
                return original(*args, **kwargs)
            finally:
                thread.in_backward = False
                if task and not (thread.repeater and repeats(thread.repeater, BACKWARD_ENDS)):
                    tell(Detector.backward_ends, task)

        internals.skip_frame(torch, backward)
        return backward

    def wrap_next_batch(original: Any, iterator_class: type) -> Any:
        @functools.wraps(original)
        def next_batch(*args: Any, **kwargs: Any) -> Any:
            if compiling() or not (args and issubclass(type(args[0]), iterator_class)):
                return original(*args, **kwargs)
            thread = local.thread
            loader = wait_begins(thread.waits, args[0])
            try:
                return original(*args, **kwargs)
            except StopIteration:
                thread.waits.ran_out(loader)
                raise
            finally:
                wait_ends(thread.waits, thread.running and thread.running.detected, loader)

        internals.skip_frame(torch, next_batch)
        return next_batch

    def before_step(optimizer: Any, _args: object = None, _kwargs: object = None) -> None:
        if compiling():
            internals.call_after_graph(torch, before_step, optimizer)
        elif not ((repeater := local.thread.repeater) and repeats(repeater, STEP_BEGINS, optimizer)):
            tell(Detector.step_begins, optimizer)

    def after_step(optimizer: Any, _args: object = None, _kwargs: object = None) -> None:
        if compiling():
            internals.call_after_graph(torch, after_step, optimizer, before_step, stepped_in_graph)
        elif not ((repeater := local.thread.repeater) and repeats(repeater, STEP_ENDS, optimizer)):
            tell(Detector.step_ends, optimizer)

    def stepped_in_graph(optimizer: Any) -> None:
        """Count a step that one graph held whole. It is over by now, so it cannot be measured as a stage."""
        tell(Detector.step_begins, optimizer, False)

    def telling(method: Callable[..., object], *, before: bool = False) -> Callable[[Any], Any]:
        def wrap(original: Any) -> Any:
            @functools.wraps(original)
            def told(*args: Any, **kwargs: Any) -> Any:
                if compiling() or (subject := args[0] if args else kwargs.get("self")) is None:
                    return original(*args, **kwargs)
                if before:
                    tell(method, subject)
                result = original(*args, **kwargs)
                if not before:
                    tell(method, subject)
                return result

            internals.skip_frame(torch, told)
            return told

        return wrap

    graph = torch.cuda.CUDAGraph
    graph.capture_begin = telling(Detector.capture_begins, before=True)(graph.capture_begin)
    graph.capture_end = telling(Detector.capture_ends)(graph.capture_end)
    graph.reset = telling(Detector.graph_reset)(graph.reset)
    graph.replay = telling(Detector.graph_replayed)(graph.replay)
    internals.wrap_making_optimizers(torch, telling(Detector.optimizer_made))
    for function in (before_step, after_step, stepped_in_graph, reached):
        internals.skip_frame(torch, function)
    internals.wrap_module_call(torch, wrap_call)
    internals.wrap_backward(torch, wrap_backward)
    internals.wrap_next_batch(torch, wrap_next_batch)
    optimizers = importlib.import_module("torch.optim.optimizer")
    optimizers.register_optimizer_step_pre_hook(before_step)
    optimizers.register_optimizer_step_post_hook(after_step)


def notice_building(torch: Any, built: Callable[[Any, Any], None]) -> None:
    """Call `built` with each module that gets a parameter or a child, and with what it got."""
    compiling, built = internals.compiling_test(torch), internals.never_compiled(torch, built)
    is_tracing = internals.never_compiled(torch, internals.tracing_test(torch))

    def registered(module: Any, _name: str, member: Any) -> None:
        if not compiling() and member is not None and not is_tracing():
            built(module, member)

    internals.skip_frame(torch, registered)
    torch.nn.modules.module.register_module_module_registration_hook(registered)
    torch.nn.modules.module.register_module_parameter_registration_hook(registered)
