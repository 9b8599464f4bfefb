"""This module records when each storage of a step is made and freed, at the size that CUDA's allocator gives it.

It then plays the trace back at the model's full depth, for the moments at which a stage may peak.
"""

import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

from tuiwatch.commands.plan import internals
from tuiwatch.commands.plan.training.optimizers import block_rounded
from tuiwatch.hook.internals import sparse_parts

_PLAIN = int, float, str, type(None)
# This is PyTorch's default before Hopper.
_CUBLAS_WORKSPACE_BYTES = 2 * 4096 * 1024 + 8 * 16 * 1024

Place = tuple[int, int]
"""A `Place` names a block by the number of its list and its index there."""


class FakeOperators:
    """This runs operators and caches their results' shapes. FakeTensorMode's own cache is several times as slow."""

    _results: ClassVar[dict[Any, tuple[Any, ...] | None]] = {}
    """This holds the shape, strides and dtype of each new tensor, or None for a view. Every trace shares it."""

    def __init__(self, torch: Any, mode: Any) -> None:
        self._torch, self._mode = torch, mode
        self._fake, self._device = internals.fake_tensor_class(), torch.device("cpu")
        self._plain = (*_PLAIN, torch.dtype, torch.device, torch.layout, torch.memory_format)

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator is self._torch.ops.prim.device.default and isinstance(args[0], self._fake):
            return args[0].fake_device
        if internals.is_grouped_product(operator):
            return _grouped_product(*args)
        try:
            key = operator, self._key(args), self._key(list(kwargs.items()))
        except LookupError:
            return operator(*args, **kwargs)
        if key in self._results:
            with internals.on_meta(self._mode):
                if layout := self._results[key]:
                    made = self._torch.empty_strided(*layout[:2], dtype=layout[2], device="meta")
                else:
                    made = operator(*args, **kwargs)
                return self._fake(self._mode, made, self._device)
        result = operator(*args, **kwargs)
        if self._is_plain(result) and result.fake_device == self._device:
            if operator.is_view:
                self._results[key] = None
            elif not any(self._shares_storage(result, each) for each in internals.leaves((args, kwargs))):
                self._results[key] = result.shape, result.stride(), result.dtype
        return result

    def _is_plain(self, value: Any) -> bool:
        return type(value) is self._fake and value.constant is None and value.layout is self._torch.strided

    def _shares_storage(self, result: Any, given: Any) -> bool:
        return isinstance(given, self._fake) and given.untyped_storage() is result.untyped_storage()

    def _key(self, value: Any) -> Any:
        if self._is_plain(value):
            return value.shape, value.stride(), value.dtype
        if isinstance(value, tuple | list):
            return tuple(map(self._key, value))
        if isinstance(value, self._plain):
            return type(value), value
        raise LookupError


def _grouped_product(left: Any, right: Any, offsets: Any = None, *_: Any) -> Any:
    """Return the shape of the experts' product. Its own fake kernel refuses float32, which CUDA takes."""
    groups = () if left.dim() != right.dim() else (len(left if offsets is None else offsets),)
    return left.new_empty(*groups, left.size(-2), right.size(-1))


@dataclass(eq=False, slots=True)
class TracedAllocation:
    bytes: int
    part: str
    """This is `activations`, `communication` or `gradients`."""
    made_in: "TraceSpan"
    freed_in: "TraceSpan | None" = None


@dataclass(eq=False, slots=True)
class TraceSpan:
    """A `TraceSpan` is a stretch of a stage: one block's, or what lies around the blocks."""

    stage: str
    block: Place | None = None
    is_repeat: bool = False
    """A repeat stands for a block that did not run, and would have done what `block` did."""
    events: list[tuple[TracedAllocation, int]] = field(default_factory=list)
    """Each allocation comes with 1 where it is made, and with -1 where it is freed."""


class StepTrace:
    """A `StepTrace` sees each operator's results. torch's own MemTracker does too, but is ten times as slow."""

    def __init__(self, torch: Any, mode: Any) -> None:
        self._torch, self._operators = torch, FakeOperators(torch, mode)
        self._live: dict[int, tuple[weakref.ref[Any], TracedAllocation | None]] = {}
        aten = torch.ops.aten
        self._products = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}
        # Before PyTorch 2.15, forward's thread and backward's each keep a workspace. Later, a product borrows one.
        self._keeps_workspaces = torch.__version__ < "2.15" or os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE") == "1"
        self._with_workspace: set[str] = set()
        self.span = TraceSpan("forward")
        self.spans = [self.span]
        self.watchers: list[Callable[[tuple[Any, ...]], None]] = []
        """Each is given the arguments of every operator that forward runs outside the blocks."""
        self.is_sharded = False
        self.guessed = False
        """This is true if the model read a tensor's value, and was told 0."""

    @property
    def workspace_bytes(self) -> int:
        return len(self._with_workspace) * _CUBLAS_WORKSPACE_BYTES

    def begin(self, stage: str, block: Place | None = None) -> None:
        self.span = TraceSpan(stage, block)
        self.spans.append(self.span)

    def repeat(self, block: Place) -> None:
        self.spans.append(TraceSpan(self.span.stage, block, is_repeat=True))

    def end(self) -> None:
        """Stop recording, since what is freed from here on has outlived the step."""
        self._live.clear()

    def ignore(self, tensor: Any) -> None:
        """Leave a weight out of the trace, since weights are counted by their shapes."""
        for storage in self._storages(tensor):
            self._live[id(storage)] = weakref.ref(storage, partial(self._free, id(storage))), None

    def becomes_gradient(self, tensor: Any) -> None:
        for storage in self._storages(tensor):
            allocation = self._live.get(id(storage), (None, None))[1]
            if allocation and allocation.part != "gradients":
                self._replace(storage, "gradients")

    def resized(self, storage: Any) -> None:
        """Record a resize. FSDP frees and gathers a block's weights in this way, which no operator shows."""
        self._replace(storage, "communication")

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if internals.reads_a_value(self._torch, operator) and not internals.known_value(args[0]):
            self.guessed = True
            return False if args[0].dtype == self._torch.bool else 0.0 if args[0].is_floating_point() else 0
        if self.span.stage == "forward" and not self.span.block:
            for watcher in self.watchers:
                watcher(args)
        result = self._operators.run(operator, args, kwargs)
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, self._torch.Tensor):
                for storage in self._storages(tensor):
                    if id(storage) not in self._live:
                        is_buffer = self.is_sharded and internals.called_by_fsdp()
                        self._add(storage, "communication" if is_buffer else "activations")
        if operator in self._products:
            self._use_workspace()
        return result

    def _use_workspace(self) -> None:
        if self._keeps_workspaces:
            self._with_workspace.add(self.span.stage)
        else:
            workspace = TracedAllocation(_CUBLAS_WORKSPACE_BYTES, "activations", self.span, self.span)
            self.span.events += [(workspace, 1), (workspace, -1)]

    def _storages(self, tensor: Any) -> Iterator[Any]:
        tensor = internals.local_shard(tensor)
        return (part.untyped_storage() for part in sparse_parts(tensor) or [tensor])

    def _add(self, storage: Any, part: str) -> None:
        allocation = TracedAllocation(block_rounded(storage.nbytes()), part, self.span)
        self._live[id(storage)] = weakref.ref(storage, partial(self._free, id(storage))), allocation
        self.span.events.append((allocation, 1))

    def _replace(self, storage: Any, part: str) -> None:
        self._free(id(storage))
        self._add(storage, part)

    def _free(self, key: int, _: object = None) -> None:
        if allocation := self._live.pop(key, (None, None))[1]:
            allocation.freed_in = self.span
            self.span.events.append((allocation, -1))


class PeakMoment(NamedTuple):
    stage: str
    activations: int
    communication: int
    gradients: int
    """These are the gradients that this backward has finished so far."""


def peak_moments(spans: Sequence[TraceSpan]) -> list[PeakMoment]:
    """Return the moments at which a stage may peak. The last is what stays when backward ends."""
    ran = {(span.stage, span.block): span for span in spans if span.block and not span.is_repeat}
    repeats = Counter(span.block for span in spans if span.is_repeat and span.stage == "forward")
    trained = {block for stage, block in ran if stage == "backward"}
    replays = {key: _replay(span, ran, trained) for key, span in ran.items() if span.block in repeats}
    live: Counter[str] = Counter()
    found: list[PeakMoment] = []
    for span in spans:
        if not span.is_repeat:
            changes = [(each, sign * _copies(each, sign, repeats)) for each, sign in span.events]
            found += _highest(span.stage, changes, live)
        elif span.block and (replay := replays.get((span.stage, span.block))):
            start = _moment(span.stage, live)
            found += [PeakMoment(span.stage, *map(int.__add__, start[1:], rise[1:])) for rise in replay.rises]
            live.update(replay.kept)
    return [*found, _moment("optimizer", live)]


class _Replay(NamedTuple):
    rises: list[PeakMoment]
    kept: Counter[str]
    """This is the change that outlasts the block. What it hands to its neighbour is not in it."""


def _replay(span: TraceSpan, ran: dict[tuple[str, Place], TraceSpan], trained: set[Place]) -> _Replay:
    assert span.block
    kept: Counter[str] = Counter()
    for each in _made(span):
        is_saved = span.stage == "forward" and _freed_among_blocks(each) == "backward" and span.block in trained
        if is_saved or not _freed_among_blocks(each):
            kept[each.part] += each.bytes
    if span.stage == "backward":
        for each in _made(ran["forward", span.block]):
            if _freed_among_blocks(each) == "backward":
                kept[each.part] -= each.bytes
    return _Replay(_highest(span.stage, span.events, Counter()), kept)


def _made(span: TraceSpan) -> Iterator[TracedAllocation]:
    return (each for each, sign in span.events if sign > 0)


def _freed_among_blocks(allocation: TracedAllocation) -> str | None:
    """Return the stage in which a block of the same list frees it, if one does. Each repeat then frees its own."""
    made, freed = allocation.made_in, allocation.freed_in
    return freed.stage if made.block and freed and freed.block and freed.block[0] == made.block[0] else None


def _copies(allocation: TracedAllocation, sign: int, repeats: Counter[Place | None]) -> int:
    """Count the allocations that an event stands for. The repeats' share of a KV cache goes with the block's own."""
    return 1 if sign > 0 or _freed_among_blocks(allocation) else 1 + repeats[allocation.made_in.block]


def _highest(stage: str, changes: Sequence[tuple[TracedAllocation, int]], live: Counter[str]) -> list[PeakMoment]:
    """Update `live`, and return the highest moment for each total of gradients, which sharding weighs differently."""
    best = {live["gradients"]: _moment(stage, live)}
    for allocation, times in changes:
        live[allocation.part] += times * allocation.bytes
        so_far = best.get(live["gradients"])
        if not so_far or live["activations"] + live["communication"] > so_far.activations + so_far.communication:
            best[live["gradients"]] = _moment(stage, live)
    return list(best.values())


def _moment(stage: str, live: Counter[str]) -> PeakMoment:
    return PeakMoment(stage, live["activations"], live["communication"], live["gradients"])
