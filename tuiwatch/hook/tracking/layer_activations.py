"""This module measures, on request, each layer's activations in a training step and in an evaluation pass.

Forward is followed through the calls that the hook already sees. To follow backward, it leaves a note on the autograd
node of each layer's input and output. A note holds no tensor, and is removed when the measured step ends.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from tuiwatch.hook import internals
from tuiwatch.hook.allocator.peaks import PeakSpan
from tuiwatch.hook.models import modules
from tuiwatch.hook.models.counting import TensorCounter
from tuiwatch.hook.models.modules import OutlineEntry, layers_of
from tuiwatch.hook.thread_state import TaskStages
from tuiwatch.hook.tracking.layer_timeline import LayerKey, Stretch, Timeline
from tuiwatch.hook.tracking.stages import Stages
from tuiwatch.hook.tracking.steps import StepCounter
from tuiwatch.model.job import OTHER, SAME_PEAK_RATIO
from tuiwatch.model.layers import MeasuredHigh

# Batches vary, so a pass that falls short of its stage's peak is followed by another, up to this many.
_MOST_PASSES = 8
_MOST_STRETCHES = 50_000
_STAGES = {"forward": ("forward", "backward", "optimizer"), "eval": ("eval",)}
_COMPILED = "Activations by layer are unknown: the hook cannot see inside compiled code."
_OVERLAP = "Activations by layer are unknown: other threads used the GPU during the pass."
_NO_GPU = "Activations by layer are measured only on a GPU."

Reached = Callable[[tuple[object, int], object], None]
"""Autograd calls this with a note and the gradients, and it passes the note on to `LayerActivations.reached`."""


class _Call(NamedTuple):
    key: int
    layer: LayerKey
    start_bytes: int


class _Result(NamedTuple):
    activations: dict[LayerKey, tuple[int, int | None]]
    """This gives each layer's kept bytes and its transient bytes."""
    highs: list[tuple[int, MeasuredHigh]]
    models: list[Callable[[], object]]

    @property
    def bytes(self) -> int:
        return sum({high.device: high.bytes for _, high in self.highs}.values())


class _Pass:
    """A `_Pass` is the measurement that is under way. The allocator's lock guards it."""

    def __init__(self, task: TaskStages, kind: str, timeline: Timeline, overlaps: int, *, warms_up: bool) -> None:
        self.task, self.kind, self.timeline, self.overlaps, self.warms_up = task, kind, timeline, overlaps, warms_up
        self.token, self.first_call = object(), task.calls
        self.layers: dict[int, LayerKey] = {}
        self.names: dict[int, list[str]] = {}
        self.models: list[Callable[[], object]] = []
        """These are weak references."""
        self.open = Stretch(kind)
        self.running: list[_Call] = []
        self.transients: dict[LayerKey, int | None] = {}
        self.notes: list[tuple[int, Any]] = []
        """Each note is the number of stretches that came before a node, and the handle that removes it."""
        self.forward_length = 0
        self.saw_compiled = False

    def saw(self, spans: list[PeakSpan]) -> None:
        """Take a reading. Whoever else cuts or looks meanwhile reports here too, so that no peak is lost."""
        known = {span.device: span for span in self.open.spans}
        for device, least, most, allocated in spans:
            _, old_least, old_most, _ = known.get(device, (0, 0, 0, 0))
            known[device] = PeakSpan(device, max(least, old_least), max(most, old_most), allocated)
        self.open.spans = [*known.values()]

    def undoing(self, reached: int) -> Stretch:
        """Return the stretch of backward that begins here. Its layer is unknown if several run before the next note."""
        earlier = bisect_left(self.notes, reached, key=lambda note: note[0])
        until = self.notes[earlier - 1][0] if earlier else 0
        undone = self.timeline.stretches[until:reached]
        owners = {(each.layer, each.is_loss) for each in undone if each.layer or each.is_loss}
        layer, is_loss = owners.pop() if len(owners) == 1 else (None, False)
        return Stretch("backward", layer, any(each.is_running for each in undone), False, is_loss, reached=reached)


class LayerActivations:
    """A layer keeps whatever was added from its call to the next layer's."""

    def __init__(self, stages: Stages, counter: TensorCounter, progress: StepCounter) -> None:
        self._stages, self._counter, self._progress = stages, counter, progress
        self._passes_left = dict.fromkeys(_STAGES, 0)
        self._pass: _Pass | None = None
        self._highest: dict[str, _Result] = {}
        self._awaits_state = False
        """Training was measured before the first step, which makes the optimizer's state."""

    def request(self) -> None:
        """Measure the next training step and the next evaluation pass. Any thread may call this."""
        self._passes_left = dict.fromkeys(_STAGES, _MOST_PASSES)
        self._stages.allocator.shortcut.invalidate()

    @property
    def is_idle(self) -> bool:
        """Tell whether training may take its shortcut, which an evaluation ends anyway."""
        return self._pass is None and not (self._passes_left["forward"] or self._awaits_state)

    def begin(self, task: TaskStages, kind: str) -> None:
        if self._awaits_state and self._progress.step:
            self._awaits_state, self._passes_left["forward"] = False, _MOST_PASSES
        if not (self._pass or self._passes_left[kind]):
            return
        stages = self._stages
        with stages.allocator.lock:
            if other := self._pass:
                if other.task is not task and other.task.is_inside:
                    return
                self._end(other)
            if not self._passes_left[kind]:
                return
            self._passes_left[kind] -= 1
            start = {span.device: span.allocated_bytes for span in stages.split(task)}
            counted = {device: self._counter.counted_bytes(f"cuda:{device}") for device in start}
            # The job's first pass also allocates the libraries' workspaces, so the next replaces it.
            warms_up = task.calls == 1 and stages.records.keys().isdisjoint(_STAGES)
            timeline = Timeline(self._progress.step, start, counted, {}, [])
            self._pass = now = _Pass(task, kind, timeline, stages.overlaps, warms_up=warms_up)
            for tree in self._counter.registry.trees():
                found = [(node.name, keys) for node, whole in layers_of(tree) if (keys := _keys(node, whole))]
                now.layers |= {key: (tree.key, name) for name, keys in found for key in keys}
                now.names[tree.key] = [name for name, _ in found]
                now.models.append(tree.module)
            # A pass of a model that has gone would hide those of a smaller one that takes its place.
            kept = self._highest.items()
            self._highest = {key: old for key, old in kept if all(model() is not None for model in old.models)}
            stages.on_peaks, task.thread.measures_layers = now.saw, True

    def called_again(self, task: TaskStages) -> None:
        """Begin anew at each call of an evaluation. The calls that lead to one backward are measured together."""
        if task.detected == "eval" and (self._pass or self._passes_left["eval"]):
            if task.thread.measures_layers:
                self.finish(task)
                self._counter.pass_begins(task.thread, stepped=True)
            self.begin(task, "eval")

    def called(self, module: Any, args: Any, outermost: bool, reached: Reached) -> None:
        with self._stages.allocator.lock:
            if not ((now := self._pass) and now.open.reached is None):
                return
            now.saw_compiled |= modules.is_compiled(module)
            if outermost:
                now.running.clear()  # An error may have ended the call before.
                self._cut(now, Stretch(now.kind))
            layer = now.layers.get(key := id(modules.unwrapped(module)))
            if layer and (not now.running or now.running[-1].layer != layer):
                now.running.append(_Call(key, layer, self._cut(now, Stretch(now.kind, layer, True))))
                self._leave_note(now, args, reached)

    def returned(self, module: Any, output: Any, outermost: bool, reached: Reached) -> None:
        with self._stages.allocator.lock:
            if not ((now := self._pass) and now.open.reached is None):
                return
            if (running := now.running) and running[-1].key == id(modules.unwrapped(module)):
                self._cut(now, Stretch(now.kind, running[-2:][0].layer, len(running) > 1))
                running.pop()
                self._leave_note(now, output, reached)
            if outermost:
                # A model may compute its own loss, after its last layer.
                now.open.is_loss = now.open.layer is not None and not now.open.is_running
                self._cut(now, Stretch(now.kind, now.open.layer, in_model=False, is_loss=True))
                self._leave_note(now, output, reached)
                if now.task.calls == 1 or now.kind == "eval":
                    self._report(now)
            if len(now.timeline.stretches) > _MOST_STRETCHES:
                self._passes_left[now.kind] = 0
                self._end(now)

    def backward_begins(self, task: TaskStages) -> None:
        with self._stages.allocator.lock:
            if not ((now := self._pass) and now.task is task):
                return
            if now.open.reached is not None:
                self._cut(now, Stretch("backward", in_model=False, reached=0))
                return
            if internals.compiles_autograd():  # It would compile the notes too.
                _remove_notes(now)
            self._cut(now, now.open)
            now.kind, now.forward_length = "forward", len(now.timeline.stretches)
            for stretch in now.timeline.stretches:
                stretch.stage = "forward"
            now.open = now.undoing(now.forward_length)
            for device, before in now.timeline.counted.items():
                if not self._counter.counted_bytes(f"cuda:{device}").gradient_bytes:
                    now.timeline.freed_gradients[device] = before.gradient_bytes

    def reached(self, note: tuple[object, int]) -> None:
        """Note that backward has come back to a point of the forward pass. Autograd's threads call this."""
        with self._stages.allocator.lock:
            if (now := self._pass) and now.token is note[0] and note[1] < (now.open.reached or 0):
                self._cut(now, now.undoing(note[1]))

    def stage_begins(self, task: TaskStages, stage: str = OTHER) -> None:
        """Go on with a stage that has no layers: the optimizer's, or whatever follows backward."""
        with self._stages.allocator.lock:
            if (now := self._pass) and now.task is task and now.forward_length:
                self._cut(now, Stretch(stage, in_model=False, reached=0))
                self._report(now)

    def ran_out(self, task: TaskStages) -> None:
        """Publish the pass as far as it has come, since an OOM may end the job."""
        with self._stages.allocator.lock:
            if (now := self._pass) and now.task is task:
                self._cut(now, now.open)
                self._report(now)
                self._counter.allow_a_count()

    def finish(self, task: TaskStages) -> None:
        with self._stages.allocator.lock:
            if (now := self._pass) and now.task is task:
                self._cut(now, Stretch(OTHER))
                self._end(now)

    def _end(self, now: _Pass) -> None:
        self._pass, self._stages.on_peaks, now.task.thread.measures_layers = None, None, False
        _remove_notes(now)
        result, records = self._report(now), self._stages.records
        peaks = [each.peaks for each in (*map(records.get, _STAGES[now.kind]), now.task.so_far) if each]
        falls_short = any(
            high.bytes * SAME_PEAK_RATIO < least
            for _, high in result.highs
            for own in peaks
            for device, (least, _, _) in own.items()
            if high.device == f"cuda:{device}"
        )
        # A loop's second call is often higher than its first, whose output is still alive.
        was_first_call = now.kind == "eval" and now.task.calls == 2 and now.first_call == 1
        # With accumulation, the next batch is higher, since it runs beside this one's gradients.
        accumulates = now.forward_length and all(each.stage != "optimizer" for each in now.timeline.stretches)
        was_first_call |= bool(accumulates) and not any(high.had_gradients for _, high in result.highs)
        self._awaits_state |= now.kind == "forward" and not now.timeline.step
        if now.warms_up:
            self._highest.pop(now.kind, None)
        elif not (falls_short or was_first_call):
            self._passes_left[now.kind] = 0
        if not self._passes_left[now.kind]:
            self._counter.allow_a_count()

    def _cut(self, now: _Pass, following: Stretch) -> int:
        """End the open stretch, credit its peak to each running call, and return what is allocated now."""
        self._stages.split(now.task)
        spans = now.open.spans
        peak_bytes = sum(span.least_peak_bytes for span in spans)
        exact = all(span.least_peak_bytes == span.most_peak_bytes for span in spans)
        for call in now.running:
            most_bytes = now.transients.get(call.layer, 0)
            known = exact and most_bytes is not None
            now.transients[call.layer] = max(most_bytes or 0, peak_bytes - call.start_bytes) if known else None
        now.timeline.stretches.append(now.open)
        now.open = replace(following, spans=())
        return sum(span.allocated_bytes for span in spans)

    def _leave_note(self, now: _Pass, value: Any, reached: Reached) -> None:
        if self._stages.allocator.gpus:
            note = now.token, len(now.timeline.stretches)
            if handle := internals.before_backward_of(self._counter.tensors.torch, value, partial(reached, note)):
                now.notes.append((note[1], handle))

    def _report(self, now: _Pass) -> _Result:
        """Publish the highest pass of each kind so far, and return this one."""
        kept = now.timeline.kept()
        activations = {layer: (max(0, kept[layer]), most) for layer, most in now.transients.items()}
        result = _Result(activations, [*now.timeline.highs(now.names)], now.models)
        overlaps = self._stages.overlaps != now.overlaps
        if result.highs and not overlaps and result.bytes >= self._highest.get(now.kind, result).bytes:
            self._highest[now.kind] = result
        results = [self._highest[kind] for kind in _STAGES if kind in self._highest]
        # A model that took no part in the highest passes has this one's activations.
        sources = [*results, result] if result.highs and not overlaps else results
        for model in now.names:
            owns = ({name: own for (key, name), own in each.activations.items() if key == model} for each in sources)
            own = next(filter(None, owns), {})
            note = _OVERLAP if overlaps else _NO_GPU if not result.highs else _COMPILED if now.saw_compiled else None
            highs = tuple(high for each in results for key, high in each.highs if key == model)
            self._counter.measured(model, own, highs, None if own else note)
        return result


def _remove_notes(now: _Pass) -> None:
    while now.notes:
        now.notes.pop()[1].remove()


def _keys(node: OutlineEntry, whole: bool) -> list[int]:
    """Return the ids of this layer's modules, or none if it has no weights: the layer before it is then charged."""
    if whole:
        # A block may be a list that is never called itself.
        return [each.key for each in node.walk()] if any(map(_has_weights, node.walk())) else []
    return [node.key] if _has_weights(node) else []


def _has_weights(node: OutlineEntry) -> bool:
    module = node.module()
    return module is not None and bool(modules.own_parameters(module))
