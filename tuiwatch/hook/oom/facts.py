"""This module gathers the facts of each request for memory that fails. What they mean is for `analysis` to say.

It learns of OOMs from the allocator, and from their exceptions, which show that one has reached the job. The variables
that held the memory are found while the job goes on, and added afterwards.
"""

import math
import os
import re
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from time import monotonic, sleep, time
from typing import Any, TypeVar

from tuiwatch.hook import call_stack, internals
from tuiwatch.hook.allocator.cuda import card_memory, device_uuid, holders, name_and_parent
from tuiwatch.hook.models import modules
from tuiwatch.hook.models.counting import CountContext
from tuiwatch.hook.models.registry import described, main_shape
from tuiwatch.hook.models.tensors import TensorUnreadable
from tuiwatch.hook.oom import clues, forward
from tuiwatch.hook.oom.errors import REJECTED, OutsideOom, request_in
from tuiwatch.hook.state import State
from tuiwatch.hook.tracking.detection import batch_size
from tuiwatch.hook.tracking.kept_memory import Trend
from tuiwatch.hook.why.answers import Answers
from tuiwatch.hook.why.forked_copy import MOST_S
from tuiwatch.hook.why.search import VariableSearch, holders_with_growth
from tuiwatch.model.holders import AllocationLine
from tuiwatch.model.job import Allocator, Circumstances, Event, Oom
from tuiwatch.system import settings
from tuiwatch.units import GIB

T = TypeVar("T")
_NAMED_DEVICE = re.compile(r"(?:cuda[:(]|device[=(])(\d{1,3})\b")

_MOST_HOLDERS, _RETRY_S = 5, 5.0
_EXIT_WAIT_S, _KILL_WAIT_S, _POLL_S = 10.0, 2.0, 0.005
# A fork pauses the job in proportion to its RAM, and nobody has asked for this search.
_MOST_JOB_BYTES = 64 * GIB
_UNFINISHED = "the search for them had not finished"
# Where the driver hides our own figure, this much beyond what we have reserved is taken to be ours.
_USUAL_CONTEXT_BYTES = 768 << 20
_RECOUNT_S = 1.0
_MOST_CALLS, _MOST_MODULE_INPUTS = 20, 8
# With these errors, a request that failed inside a convolution can end a job without an OutOfMemoryError.
_OTHER_ERRORS = ("out of memory", "unable to find an engine", "valid cuDNN algorithm", "TorchScript")


class OomVariables:
    """This finds the variables that held the memory at an OOM. Its result serves later OOMs for a minute."""

    def __init__(self, torch: Any, state: State, answers: Answers, on_result: Callable[[], object]) -> None:
        self._torch, self._state, self._answers, self._on_result = torch, state, answers, on_result
        self._search: VariableSearch | None = None
        self._lines: dict[str, tuple[AllocationLine, ...]] = {}
        self._began = self._began_at = -math.inf

    def search_if_due(self, operation: str | None) -> None:
        """Start a search unless a recent one will do. Call this on the thread whose request has failed."""
        now, last = monotonic(), self._search
        # With no call between these two lines, only one of several threads that fail together starts a search.
        if now - self._began > (_RETRY_S if last and last.failure else MOST_S) and (last is None or last.is_over):
            self._began, self._began_at = now, time()
            # An OOM that only its exception has confirmed may have left the frame of its operation.
            here = forward.failed_operation()
            self._search = VariableSearch(self._torch, self._state, here.operand_names * (here.text == operation))
            self._search.start(_MOST_JOB_BYTES, self._on_result)
            self._lines = self._answers.live_lines()

    def added_to(self, event: Event) -> Event:
        """Return the event with all that is known so far. Call this with the allocator's lock."""
        if not event.oom:
            return event
        result, failure = (search.result, search.failure) if (search := self._search) else (None, None)
        found = holders_with_growth([result], _MOST_HOLDERS) if result else ()
        holders = next((each for each in found if each.device == event.device), None)
        if holders and event.time > self._began_at:  # The search was of an earlier OOM's operation.
            holders = replace(holders, operands=())
        error = None if result else failure or _UNFINISHED
        lines = self._lines.get(event.oom.allocator.device, ())
        known = replace(event.oom, holders=holders, lines=lines, holders_error=error)
        return replace(event, oom=replace(known, holders_pending=not (result or failure)))

    def complete_events(self) -> None:
        def completed(event: Event) -> Event:
            return self.added_to(event) if event.oom and event.oom.holders_pending else event

        with self._state.allocator.lock:
            self._state.event_log.amend(completed)

    def wait(self) -> None:
        """Give a search some seconds to finish."""
        self._wait(_EXIT_WAIT_S)

    def wait_at_exit(self) -> None:
        """Wait for a search, unless Ctrl-C ends the wait sooner."""
        with suppress(KeyboardInterrupt):
            self.wait()

    def cancel(self) -> None:
        if self._search:
            self._search.is_cancelled = True
            self._wait(_KILL_WAIT_S)

    def _wait(self, most_s: float) -> None:
        deadline = monotonic() + most_s
        while self._search and not self._search.is_over and monotonic() < deadline:
            sleep(_POLL_S)


class OomRecorder:
    """This records OOMs on the thread that asked for the memory, which in backward is one of autograd's own."""

    def __init__(self, torch: Any, state: State, variables: OomVariables) -> None:
        self._torch, self._state, self._variables = torch, state, variables
        self.has_observer = False
        self._unconfirmed: tuple[int, Event] | None = None
        self._last_error: weakref.ref[BaseException] | None = None
        self._last_message = ""
        self._recount_due = 0.0
        self._trends: dict[int, tuple[int, Trend | None]] = {}

    def request_failed(self, index: int, request_bytes: int, free_bytes: int) -> bool:
        """Record an OOM, and return whether it did. One that may be cuDNN's own waits until an exception shows it."""
        self._unconfirmed, state = None, self._state
        if (event := self._event(index, request_bytes, free_bytes)) is None:
            return False
        if state.cuda.benchmarks_cudnn() or clues.may_be_cudnns(
            call_stack.stack(), internals.autograd_node(self._torch)
        ):
            self._unconfirmed = index, event
            state.allocator.gpus[index].harmless_ooms += 1
            return False
        return self._record(index, event)

    def error_made(self, error: BaseException, message: str) -> bool:
        if (request := request_in(message)) is None:
            return False
        is_copy = bool(self._last_message) and message != self._last_message and message.startswith(self._last_message)
        if (self.has_observer and REJECTED not in message) or is_copy:
            is_noted = not is_copy and self._confirm()
        else:
            index = self._fullest_gpu() if request.device is None else request.device
            event = self._event(index, request.bytes, self._state.cuda.free_and_total(index)[0])
            if event and event.oom and REJECTED in message:
                event = replace(event, oom=replace(event.oom, was_rejected=True))
            is_noted = event is not None and self._record(index, event)
        if not is_copy:
            self._last_error, self._last_message = weakref.ref(error), message
        return is_noted

    def job_ends(self, error: str | None, outside: OutsideOom | None) -> None:
        if outside:
            self._record_outside(outside)
        elif error and any(words in error for words in _OTHER_ERRORS):
            self._confirm()

    def _record_outside(self, outside: OutsideOom) -> None:
        state, cuda = self._state, self._state.cuda
        cards = {index: card for index in range(cuda.exists() and cuda.device_count()) if (card := card_memory(index))}
        full = [index for index, (free_bytes, _) in cards.items() if free_bytes < Oom.NO_ROOM_BYTES]
        # The error names no device. A library fails where the job already is, but a context may be meant for any card.
        state.devices(may_wait=True)  # The job may have used a card since the last look.
        own = sorted(cards.keys() & state.allocator.gpus, key=cards.__getitem__)
        likely, current = [*own], cuda.current_device() if cuda.ready() else 0
        if outside.requester == "CUDA" or not own:
            is_plain = len(full) == 1 and not (state.progress.step or outside.is_pinning)
            likely = [*filter(cards.__contains__, self._named_devices(outside)), *own, current, *full * is_plain]
        index = next((each for each in likely if each in full), likely[0])
        if outside.is_quoted and index not in full:
            return  # The words are another machine's, as in a server's reply.
        if outside.is_pinning and (index in own or index not in full):
            return  # It is RAM that has run out, unless pinning first had to open a context.
        if index in cards and (event := self._event(index, 0, *cards[index], outside)):
            self._record(index, event)
        else:
            state.event_log.add(Event("oom", time(), state.progress.step, state.stage_here(), text=outside.requester))

    def _named_devices(self, outside: OutsideOom) -> list[int]:
        """Return the first device that the traceback names, in a line or in a variable called `device`."""
        values = (frame.f_locals.get("device") for frame in outside.frames)
        texts = [f"device={each}" for each in values if type(each) in (int, str, self._torch.device)]
        texts += [call_stack.source_line(each).code for each in outside.frames.values()]
        return [int(each) for each in _NAMED_DEVICE.findall(" ".join(texts))[:1]]

    def _fullest_gpu(self) -> int:
        """Return the index of the job's GPU that has the least room left."""
        rooms = {
            each.device: (each.cap_bytes or each.total_bytes or 0) - each.reserved_bytes
            for each in self._state.devices(may_wait=True)
        }
        return int(min(rooms, key=rooms.__getitem__, default="cuda:0").removeprefix("cuda:"))

    def _confirm(self) -> bool:
        waiting, self._unconfirmed = self._unconfirmed, None
        if waiting:
            self._state.allocator.gpus[waiting[0]].harmless_ooms -= 1
        return waiting is not None and self._record(*waiting)

    def _record(self, index: int, event: Event) -> bool:
        state = self._state
        state.detector.cut_short()
        if called := state.detector.task().latest:
            called.failed()
        if gpu := state.allocator.gpus.get(index):
            self._variables.search_if_due(seen.operation if (seen := event.oom and event.oom.circumstances) else None)
        with state.allocator.lock:
            if gpu:
                gpu.ooms += 1
            state.event_log.add(self._variables.added_to(event) if gpu else event)
        return True

    def _event(
        self, index: int, request_bytes: int, free_bytes: int, total_bytes: int = 0, outside: OutsideOom | None = None
    ) -> Event | None:
        state, counter, task = self._state, self._state.counter, self._state.detector.task()
        state.detector.layer_activations.ran_out(task)
        if monotonic() > self._recount_due or counter.is_affordable():
            _ = counter.count(CountContext(state.detector.local.thread)) or counter.count(CountContext())
            self._recount_due = monotonic() + _RECOUNT_S
        allocator = next((each for each in state.devices(may_wait=True) if each.device == f"cuda:{index}"), None)
        if (is_unopened := allocator is None) and outside:
            allocator = Allocator(f"cuda:{index}", device_uuid(index), total_bytes=total_bytes, ooms=1)
        if allocator is None:
            return None
        stack = [*outside.frames.values()] if outside else call_stack.stack()
        if internals.autograd_node(self._torch):
            stack += call_stack.stack(task.thread.ident)
        own_bytes, neighbours = holders(allocator.uuid, None if is_unopened else allocator.reserved_bytes)
        usual_bytes = 0 if is_unopened else allocator.reserved_bytes + _USUAL_CONTEXT_BYTES
        others_bytes = max(0, (allocator.total_bytes or 0) - free_bytes - (own_bytes or usual_bytes))
        lacks_context = is_unopened and not own_bytes and free_bytes < Oom.NO_ROOM_BYTES
        facts = Oom(
            "full" if outside else _obstacle(request_bytes, free_bytes, others_bytes, allocator),
            replace(allocator, driver_bytes=own_bytes),
            free_bytes,
            others_bytes,
            tuple(
                replace(each, is_sibling=name_and_parent(each.pid)[1] == os.getppid()) if each.name else each
                for each in neighbours
            ),
            call_stack.users_line_in(stack),
            self._circumstances(index, request_bytes, allocator, stack, outside),
            requester=outside and ("context" if lacks_context else outside.requester),
        )
        step, stage = state.progress.step, state.stage_here()
        return Event("oom", time(), step, stage, allocator.device, request_bytes or None, oom=facts)

    def _circumstances(
        self,
        index: int,
        request_bytes: int,
        allocator: Allocator,
        stack: list[call_stack.CodeLine],
        outside: OutsideOom | None,
    ) -> Circumstances:
        detector = self._state.detector
        task, signs = detector.task(), clues.stack_clues(stack, call_stack.users_names(stack))
        trend = self._trend(index, allocator.allocated_bytes, request_bytes)
        called = task.first if task.detected in ("forward", "eval") else None
        builds_graph = called is not None and task.with_grad and bool(called.trainable())
        signs |= {"in-call"} if task.thread.in_call or (outside and outside.module_calls) else set()
        signs |= {"backward-follows"} if self._state.counter.registry.all_optimizers() else set()
        signs |= {"ddp"} if task.last_called and task.last_called.is_ddp else set()
        signs |= set() if self._state.cuda.backend() == "native" else {"other-allocator"}
        signs |= {"create-graph"} if task.thread.creates_graph else set()
        signs |= {"autocast"} if self._torch.is_autocast_enabled() else set()
        found = Circumstances(
            tuple(sorted(signs)),
            task.detected,
            None,
            task.calls if builds_graph else 0,
            detector.passes_in_flight,
            trend.grown_bytes if trend else 0,
            trend.growth if trend else None,
        )
        in_use = set(task.members if task.is_inside or builds_graph else ())
        forward.forget_classes()
        with internals.unobserved(self._torch):
            found = _if_possible(self._with_place, found, index, request_bytes, stack, outside) or found
            found = _if_possible(self._with_holders, found, index, in_use) or found
        # The traceback that is alive now is this OOM's own, and not an earlier error's.
        return replace(found, pinned_bytes=0, pinned_by=None) if outside else found

    def _trend(self, index: int, allocated_bytes: int, request_bytes: int) -> Trend | None:
        """Return how memory has grown. A full card cannot grow, so an earlier OOM's trend holds while it stays full."""
        held_bytes, trend = self._trends.get(index, (0, None))
        if not trend or 4 * abs(held_bytes - allocated_bytes) > trend.grown_bytes:
            trend = self._state.detector.kept_memory.trend(index, allocated_bytes + request_bytes)
            self._trends[index] = allocated_bytes, trend
        return trend

    def _with_place(
        self,
        found: Circumstances,
        index: int,
        request_bytes: int,
        stack: list[call_stack.CodeLine],
        outside: OutsideOom | None,
    ) -> Circumstances:
        """Add where the OOM struck, in the user's code and in the model, and what the model was given."""
        state, node = self._state, internals.autograd_node(self._torch)
        task, tensors = state.detector.task(), state.counter.tensors
        operation = forward.Operation("") if outside else forward.failed_operation()

        def read(module: Any, *given: Any) -> tuple[int, Any]:
            return id(modules.unwrapped(module)), tensors.inputs(*given)

        calls = [read(*each) for each in outside.module_calls] if outside else call_stack.module_calls(read)
        is_upcast = re.search(r"float32|\.float\(\)", operation.source) or any(
            line.code.co_name == "float" for line in stack
        )
        signs = {*found.clues, *["sdpa"] * ("scaled_dot_product" in operation.text)}
        signs |= {"upcasting"} if is_upcast and clues.doubles_a_weight(state.counter, request_bytes) else set()
        found = replace(
            found,
            clues=tuple(sorted(signs)),
            operation=(node if node and not calls else operation.text) or None,
            calls=tuple(map(call_stack.source_line, [*filter(call_stack.is_users, stack)][:_MOST_CALLS][::-1])),
            module_inputs=described(tuple(each for _, own in calls[::-1] for each in own[:2]))[:_MOST_MODULE_INPUTS],
        )
        counted, called = [tree for tree, _ in state.counter.counted], task.latest if task.detected else None
        if not (called and (outlines := forward.tree_of(counted, called.module()))):
            return found
        (tree, top), in_call, inputs = outlines, [key for key, _ in calls], called.described(called.last)
        shape, site = main_shape(called.last), forward.call_site(stack, tree)
        signs |= {*clues.model_clues(top, state.counter.registry.all_optimizers())}
        signs |= {"gradients-in-forward"} if site and clues.keeps_gradients(site[0], stack) else set()
        signs |= set() if task.latest_has_grad else {"no-grad"}
        names, records = {each.key: each.name for each in tree.walk()}, state.stages.records
        ended = (records[name].peaks.get(index, (0,))[0] for name in ("forward", "backward") if name in records)
        return replace(
            found,
            clues=tuple(sorted(signs)),
            batch_size=batch_size(shape, task.thread),
            module=next((names[key] or tree.kind for key in reversed(in_call) if key in names), None),
            call_site=site and call_stack.source_line(site[0]),
            method=site and (site[1] or None),
            inputs=inputs,
            largest_before=called.described(called.largest.get(task.latest_has_grad, ())),
            peak_before_bytes=max(ended, default=0),
            forward=_if_possible(forward.forward_pass, top, in_call, inputs, stack),
            held_at_call_bytes=task.held_at_call.get(index, 0),
            held_at_backward_bytes=task.held_at_backward if task.detected == "backward" else 0,
            calls_to_come=clues.calls_to_come(site[0]) if site and task.calls == 1 else 0,
        )

    def _with_holders(self, found: Circumstances, index: int, in_use: set[int]) -> Circumstances:
        counter, device, is_loading = self._state.counter, f"cuda:{index}", "loading-model" in found.clues
        steps, members = self._state.progress.step, self._state.detector.task().members.copy()
        called = {key for key, with_grad in members.items() if with_grad} or set(members)
        old = clues.old_models(counter, device, in_use, monotonic() if is_loading else None, steps)
        pinned_bytes, holder = 0, None
        for kept_by, error in clues.earlier_errors(self._last_error() if self._last_error else None):
            pinned = clues.pinned_by(error, device, counter.tensors)
            # What a graph holds cannot be walked, but it has stayed since the call that failed.
            size = max(pinned.tensor_bytes, self._state.detector.kept_memory.added_bytes(index) * pinned.has_graph)
            size += sum(clues.size_on(model, device) for tree, model in old if tree.key in pinned.modules)
            if size > pinned_bytes:
                pinned_bytes, holder = size, kept_by
        return replace(
            found,
            keeping_hook=clues.keeping_hook(counter, device, found.grown_bytes) if found.grown_bytes else None,
            old_models=len(old),
            old_model_bytes=sum(clues.size_on(each.model, device) for each in old),
            pinned_bytes=pinned_bytes,
            pinned_by=holder,
            weights=clues.weights(counter, device, old, called, is_loading=is_loading),
        )


def _if_possible(read: Callable[..., T], *arguments: object) -> T | None:
    """Return None for what cannot be read of an unusual model, which must not cost the OOM itself."""
    try:
        return read(*arguments)
    except Exception as error:
        if call_stack.comes_from_the_job(error):
            raise
        if os.environ.get(settings.DEBUG, "0") != "0" and not isinstance(error, TensorUnreadable):
            call_stack.warn(call_stack.traceback_text(error))
        return None


def _obstacle(request_bytes: int, free_bytes: int, others_bytes: int, allocator: Allocator) -> str:
    """Name what stood in the way of this one request."""
    under_cap_bytes = (
        free_bytes if allocator.cap_bytes is None else max(0, allocator.cap_bytes - allocator.reserved_bytes)
    )
    needed_bytes = request_bytes - allocator.cache_bytes
    if needed_bytes <= min(free_bytes, under_cap_bytes):
        return "fragmentation"
    if needed_bytes <= free_bytes:
        return "cap"
    return "neighbour" if needed_bytes - free_bytes <= others_bytes else "full"
