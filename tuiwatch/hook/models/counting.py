"""This module keeps the layer maps and the breakdown of memory up to date, within an allowance of time.

A busy job is counted on a thread of its own, between stages. Ours would hold its tensors for moments in which the job
might free them, and so could raise its peak.

torch frees a gradient, letting other threads run, before it clears the pointer. So `.grad` is read only:
- on the job's only thread;
- as a backward that has just set them ends, of the models that this thread has called, while no other thread trains;
- inside `optimizer.step()`, of that optimizer's parameters, which the step itself has just read.
"""

import gc
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from time import monotonic, thread_time
from typing import Any, NamedTuple

from tuiwatch.hook import internals, threads
from tuiwatch.hook.models import modules
from tuiwatch.hook.models.layers import ByteTotals, Gradients, LastCount, map_model
from tuiwatch.hook.models.modules import OutlineEntry, joined
from tuiwatch.hook.models.registry import ModelRegistry
from tuiwatch.hook.models.tensors import Tensors, TensorUnreadable
from tuiwatch.hook.thread_state import JobThread
from tuiwatch.model.layers import MeasuredHigh, Model

_SHARE_OF_TIME = 0.002
_BURST_S = 0.5
_BUSY_PERIOD_S = 5.0
_FIRST_STEPS = 2
_MOVED = "This is where the layers were before the job moved them off the GPU."


class CountedBytes(NamedTuple):
    parameter_bytes: int
    buffer_bytes: int
    gradient_bytes: int
    optimizer_bytes: int


class CountContext(NamedTuple):
    """A `CountContext` says which thread counts, and when. `thread` is None for the hook's own."""

    thread: JobThread | None = None
    after_backward: bool = False
    optimizer: Any = None
    before_pass: bool = False

    @property
    def is_at_work(self) -> bool:
        return self.before_pass or self.after_backward or self.optimizer is not None


class TensorCounter:
    def __init__(self, tensors: Tensors) -> None:
        self._torch, self.tensors = tensors.torch, tensors
        self._trainers: list[JobThread] = []
        self._lock, self._counting = threading.RLock(), False
        self._allowance_s = _BURST_S
        self._counted_at = monotonic()
        self._totals = ByteTotals(self.tensors)
        self._last_counts: dict[int, LastCount] = {}
        self._gradients: list[Gradients] = []
        self.needs_count = False
        self._steps_to_count: dict[int, int] = {}
        self._backwards_to_count = _FIRST_STEPS
        self.registry = ModelRegistry()
        self.models: tuple[Model, ...] = ()
        self.counted: list[tuple[OutlineEntry, Model]] = []
        self._for_report: dict[int, Model] = {}
        self._has_ended = False

    @property
    def models_for_report(self) -> tuple[Model, ...]:
        """Return the maps, or if the job has since taken its models off the GPU, the last ones from before that."""
        return tuple(self._for_report.values())

    def find_existing(self) -> None:
        """Find the models and the optimizers that were made before the hook began."""
        module_kind, optimizer_kind = self._torch.nn.Module, self._torch.optim.Optimizer
        found = [each for each in gc.get_objects() if modules.is_a(each, (module_kind, optimizer_kind))]
        inner = {id(child) for each in found if modules.is_a(each, module_kind) for _, child in modules.children(each)}
        for each in found:
            if not modules.is_a(each, module_kind):
                self.add_optimizer(each)
            elif id(each) not in inner and (modules.children(each) or modules.own_parameters(each)):
                self.registry.built(each, None, True)

    def add(self, model: Any, thread: JobThread) -> None:
        if self.registry.name(model):
            self._request_count()
            self.count_if_affordable(CountContext(thread))

    def found(self, module: Any) -> None:
        if self.registry.called(module):
            self._request_count()

    def add_optimizer(self, optimizer: Any) -> None:
        if self.registry.optimizers.add(optimizer):
            known = self._steps_to_count.copy().items()
            living = {key: left for key, left in known if key in self.registry.optimizers}
            self._steps_to_count = living | {id(optimizer): _FIRST_STEPS}

    def count_if_old(self, thread: JobThread) -> None:
        if self._is_old():
            self.count_if_affordable(CountContext(thread))

    def count_at_exit(self, thread: JobThread) -> None:
        """Count once more, but keep the last maps if the models have been freed with the function that made them."""
        before = self._for_report
        self.count(CountContext(thread))
        if sum(model.bytes for model in self.models_for_report) < sum(model.bytes for model in before.values()):
            self._for_report = before
        self._has_ended, self.models = True, self.models_for_report

    def pass_begins(self, thread: JobThread, *, stepped: bool) -> None:
        if self.needs_count or (not stepped and self._is_old()):
            self.count_if_affordable(CountContext(thread, before_pass=True))

    def add_trainer(self, thread: JobThread) -> None:
        """Add a thread that is about to change gradients. A count that assumed no such thread must end first."""
        is_held = self._lock.acquire(timeout=_BUSY_PERIOD_S)  # A signal handler may have stopped that count.
        self._trainers, thread.trains = [*self._living_trainers(), thread], True
        if is_held:
            self._lock.release()

    def backward_ends(self, thread: JobThread) -> None:
        if len(self._trainers) == 1 and thread.sets_gradients:
            for gradients in self._gradients if threads.is_jobs_only_thread() else self.gradients_for(thread):
                gradients.follow(self.tensors)
            if self._backwards_to_count:
                self._backwards_to_count -= 1
                self.count_if_affordable(CountContext(thread, after_backward=True))

    def gradients_for(self, thread: JobThread) -> list[Gradients]:
        """Return the gradients that the only training thread may read as its backward ends."""
        return [each for each in self._gradients if each.reader is thread]

    def is_settled(self, optimizer: Any) -> bool:
        """Tell whether one thread trains, and no count is wanted in the next step."""
        wanted = self.needs_count or self._backwards_to_count or self._steps_to_count.get(id(optimizer))
        return len(self._trainers) == 1 and not wanted

    def step_ends(self, thread: JobThread, optimizer: Any) -> None:
        for gradients in self._gradients:
            is_followed = gradients.reader is thread and thread.sets_gradients and len(self._trainers) == 1
            if gradients.optimizer == id(optimizer) and not is_followed:
                gradients.follow(self.tensors)
        left = self._steps_to_count.get(id(optimizer), 0)
        if left or self.needs_count or monotonic() - self._counted_at > _BUSY_PERIOD_S:
            # However large the model, its optimizer's state is worth one count.
            is_first = left == _FIRST_STEPS and not self._totals.optimizer
            is_worth_it = is_first and modules.items(modules.optimizer_attributes(optimizer).get("state"))
            if (is_worth_it or self.is_affordable()) and self.count(CountContext(thread, optimizer=optimizer)) and left:
                self._steps_to_count[id(optimizer)] = left - 1

    def measured(
        self,
        model_key: int,
        activations: dict[str, tuple[int, int | None]],
        highs: tuple[MeasuredHigh, ...],
        note: str | None,
    ) -> None:
        last_count = self._last_counts.setdefault(model_key, LastCount())
        if activations or not last_count.activations:
            last_count.activations, last_count.note = activations, note
        last_count.highs, self.needs_count = highs, True

    def allow_a_count(self) -> None:
        """Let the next count happen whatever it costs, since someone is waiting for it."""
        self._allowance_s = max(self._allowance_s, 0.0)

    def counted_bytes(self, device: str) -> CountedBytes:
        """Return the last count of a device. Gradients that a running backward makes are left out until it returns."""
        totals = self._totals
        gradient_bytes = sum([each.by_device[device] for each in self._gradients if each.exist()])
        # This runs for each token of a generation, and a Counter's missing key and a named tuple's `__new__` are slow.
        buffer_bytes, optimizer_bytes = totals.buffers.get(device, 0), totals.optimizer.get(device, 0)
        return tuple.__new__(CountedBytes, (totals.parameters[device], buffer_bytes, gradient_bytes, optimizer_bytes))

    def is_affordable(self) -> bool:
        return self._allowance_s + (monotonic() - self._counted_at) * _SHARE_OF_TIME > 0

    def count_if_affordable(self, context: CountContext) -> bool:
        return self.is_affordable() and self.count(context)

    def count(self, context: CountContext) -> bool:
        """Count the job's tensors, unless backward or another count is running. Return whether it did."""
        if context.thread and (context.thread.in_backward or internals.graph_task_getter(self._torch)() != -1):
            return False
        if self._counting or not self._lock.acquire(blocking=False):
            self.needs_count = True  # The count under way began too early to see the change.
            return False
        started, started_cpu = monotonic(), thread_time()
        try:
            self._counting, self.needs_count = True, False
            with internals.unobserved(self._torch):
                self._count(context)
        except TensorUnreadable:
            pass  # The last count stands until the next.
        finally:
            self._counting = False
            self._lock.release()
            earned_s = (started - self._counted_at) * _SHARE_OF_TIME
            self._allowance_s = min(_BURST_S, self._allowance_s + earned_s) - (thread_time() - started_cpu)
            self._counted_at = started
        return True

    def _count(self, context: CountContext) -> None:
        tensors, self._trainers = Tensors(self._torch), self._living_trainers()
        tensors.may_unpack = context.thread is None or all(each is context.thread for each in self._trainers)
        totals, counted = ByteTotals(tensors), []
        for reference in self.registry.optimizers:
            totals.optimizer_state(reference())
        for reference in self.registry.made_optimizers:  # It may have loaded a checkpoint's state.
            is_new = id(reference()) not in self.registry.optimizers
            if is_new and modules.items(modules.optimizer_attributes(reference()).get("state")):
                totals.optimizer_state(reference())
        trees = self.registry.trees()
        self._last_counts = {tree.key: self._last_counts.get(tree.key) or LastCount() for tree in trees}
        for tree in trees:
            self._count_gradients(tree, totals, context)
            if (model := map_model(tree, totals, self._last_counts[tree.key])).devices:
                counted.append((tree, model))
        self._totals = totals
        last_counts = self._last_counts.copy().values()  # Another thread's `measured` may add one.
        self._gradients = [each.gradients for each in last_counts if each.gradients.followed]
        self.counted, living = counted, {node.key for tree in trees for node in tree.walk()}
        self.registry.called_at = {key: at for key, at in self.registry.called_at.copy().items() if key in living}
        if self._has_ended:
            return
        if (models := tuple(self._titled(counted, on_jobs_thread=context.thread is not None))) != self.models:
            self.models = models
        self._keep_for_report(dict(zip((tree.key for tree, _ in counted), models, strict=True)), context)

    def _keep_for_report(self, maps: dict[int, Model], context: CountContext) -> None:
        """Take the new maps, unless layers have only left the GPU, and the job is not at work on what is left there."""
        before, now = _layers_on_gpus(self._for_report), _layers_on_gpus(maps)
        if (now and context.is_at_work) or not now < before:
            self._for_report = maps
            return
        for key in {key for key, _ in before - now} & maps.keys():
            if _MOVED not in (note := self._for_report[key].note or ""):
                self._for_report[key] = replace(self._for_report[key], note=f"{_MOVED} {note}".rstrip())

    def _titled(self, counted: list[tuple[OutlineEntry, Model]], *, on_jobs_thread: bool) -> Iterator[Model]:
        """Name the models. Those of one class are told apart by the script's names for them, or else by number."""
        repeats, numbers = Counter(model.name for _, model in counted), Counter[str]()
        has_twins = len(repeats) < len(counted)
        script = modules.items(modules.attributes(sys.modules.get("__main__"))) if has_twins and on_jobs_thread else []
        names = {
            id(modules.unwrapped(value)): name
            for name, value in reversed(script)
            if modules.is_a(value, self._torch.nn.Module) and type(name) is str
        }
        for tree, model in counted:
            last_count = self._last_counts[tree.key]
            last_count.variable = names.get(tree.key) if script else last_count.variable
            numbers[model.name] += 1
            variable = last_count.variable
            title = f"{variable} ({model.name})" if variable else f"{model.name} #{numbers[model.name]}"
            yield replace(model, name=title) if repeats[model.name] > 1 else model

    def _count_gradients(self, tree: OutlineEntry, totals: ByteTotals, context: CountContext) -> None:
        thread, optimizer = context.thread, context.optimizer
        if thread is None:
            return
        is_alone = threads.is_jobs_only_thread() and all(each is thread for each in self._trainers)
        is_own = any(node.key in thread.called for node in tree.walk())
        reads_all = is_alone or (is_own and context.after_backward and len(self._trainers) == 1)
        stepped = set(map(id, modules.optimized(optimizer)))
        if not (reads_all or stepped):
            return
        gradients, followed, followed_is_stepped = self._last_counts[tree.key].gradients, None, False
        counted: dict[str, Counter[str]] = {}
        names = set()
        for node in tree.walk():
            for name, parameter in modules.own_parameters(node.module()):
                names.add(full_name := joined(node.name, name))
                if (reads_all or id(parameter) in stepped) and self.tensors.is_tensor(parameter):
                    counted[full_name] = Counter()
                    if (gradient := self.tensors.gradient(parameter)) is not None:
                        gradients.own_bytes[full_name] = totals.add(counted[full_name], self.tensors.pieces(gradient))
                        if followed is None:
                            followed, followed_is_stepped = (node.module, name), id(parameter) in stepped
        if followed:
            gradients.update(counted, names)
            gradients.reader = thread if is_own else None
            gradients.optimizer = id(optimizer) if followed_is_stepped else None
            gradients.choose(followed, self.tensors)

    def _living_trainers(self) -> list[JobThread]:
        return [each for each in self._trainers if each.lifetime()]

    def _request_count(self) -> None:
        self.needs_count, self._backwards_to_count = True, _FIRST_STEPS

    def _is_old(self) -> bool:
        return monotonic() - self._counted_at > _BUSY_PERIOD_S


def _layers_on_gpus(maps: dict[int, Model]) -> set[tuple[int, str]]:
    layers = ((key, layer) for key, model in maps.items() for layer in model.layers)
    return {(key, layer.name) for key, layer in layers if any(name.startswith("cuda") for name in layer.devices)}
