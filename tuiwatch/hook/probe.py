"""Measures each layer's activations in one pass, from the calls that the hook already sees."""

from tuiwatch.hook import internals
from tuiwatch.hook.census import Census
from tuiwatch.hook.ledger import Span
from tuiwatch.hook.outline import Node, layers_of
from tuiwatch.hook.stages import Stages

# The first pass also allocates the libraries' workspaces, so the second replaces it.
_PASSES = 2
_COMPILED = "Activations by layer are unknown: compiled code cannot be seen into."
_NO_GPU = "Activations by layer are measured only on a GPU."

_Key = tuple[int, str]


class Gate:
    """Calls inside the outermost one, on whatever thread, pass straight through unless a probe is on."""

    in_call = False
    in_backward = False
    probing = False


class Probe:
    """A layer keeps whatever was added from its call to the next layer's, so the layers sum to the pass."""

    def __init__(self, gate: Gate, stages: Stages, census: Census) -> None:
        self._gate, self._stages, self._census = gate, stages, census
        self._passes_left = {"forward": 0, "eval": 0}
        self._layers: dict[int, _Key] = {}
        self._found: dict[_Key, tuple[int, int | None]] = {}
        self._open: tuple[_Key, int] | None = None
        self._running: int | None = None

    def want(self) -> None:
        """Measure the next passes: those of training if there are any, else those of evaluation."""
        self._passes_left = dict.fromkeys(self._passes_left, _PASSES)

    def begin(self, stage: str) -> None:
        self.finish()
        if not self._passes_left[stage]:
            return
        self._passes_left[stage] -= 1
        if stage == "forward":
            self._passes_left["eval"] = 0
        self._layers = {
            node.key: (tree.key, node.name)
            for tree in self._census.roster.trees()
            for node, whole in layers_of(tree)
            if (whole or not node.children) and _has_weights(node)
        }
        self._gate.probing = True

    def called(self, key: int) -> None:
        if self._running is None and (layer := self._layers.get(key)):
            allocated_bytes = self._close()
            self._open, self._running = (layer, allocated_bytes), key

    def returned(self, key: int, outermost: bool) -> None:
        if key == self._running and self._open:
            (layer, start_bytes), spans = self._open, self._cut()
            kept_bytes, transient_bytes = self._found.get(layer, (0, 0))
            peak_bytes = sum(span.least_peak_bytes for span in spans) - start_bytes
            exact = transient_bytes is not None and all(span.least_peak_bytes == span.most_peak_bytes for span in spans)
            self._found[layer] = kept_bytes, max(transient_bytes or 0, peak_bytes) if exact else None
            self._running = None
        if outermost:
            self._close()
            self._report()

    def finish(self) -> None:
        if self._gate.probing:
            self._gate.probing = False
            self._found, self._open, self._running = {}, None, None

    def _report(self) -> None:
        found, on_gpu = self._found, bool(self._stages.look())
        for model in {model for model, _ in self._layers.values()}:
            own = {name: (max(0, kept), peak) for (key, name), (kept, peak) in found.items() if key == model}
            note = None if own and on_gpu else _NO_GPU if own else _COMPILED if not found else None
            self._census.measured(model, own if on_gpu else {}, note)

    def _cut(self) -> list[Span]:
        return self._stages.switch(self._stages.detected, resumed=True)

    def _close(self) -> int:
        allocated_bytes = sum(span.allocated_bytes for span in self._cut())
        if self._open:
            layer, start_bytes = self._open
            kept_bytes, transient_bytes = self._found.get(layer, (0, 0))
            self._found[layer], self._open = (kept_bytes + allocated_bytes - start_bytes, transient_bytes), None
        return allocated_bytes


def _has_weights(node: Node) -> bool:
    """What a module without any keeps, such as a ReLU, goes to the layer before it."""
    modules = (each.module() for each in node.walk())
    return any(module is not None and internals.own_parameters(module) for module in modules)
