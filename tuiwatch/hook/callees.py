"""What is known of each module that the job calls itself."""

import weakref
from typing import Any

from tuiwatch.hook import internals
from tuiwatch.hook.census import Census
from tuiwatch.hook.outline import unwrapped

_MOST_CALLEES = 256


class Callee:
    def __init__(self, module: Any) -> None:
        self.module = weakref.ref(module)
        self.key = id(unwrapped(module))
        self.has_parameters = not internals.is_compilers_graph(module) and any(True for _ in module.parameters())
        self.is_graph = internals.is_graph(module)
        self.trains_in_eval_mode = False
        self.assists = False
        """It runs without gradients as a part of each training step, as a teacher or a frozen encoder does."""
        self.optimized: bool | None = None


class Callees:
    def __init__(self, census: Census) -> None:
        self._census = census
        self._known: dict[int, Callee] = {}
        self._met_a_model = False

    def model(self, module: Any) -> Callee | None:
        """None for a loss or a transform. A module without parameters is a model only in a job with no weights."""
        callee = self._known.get(id(module))
        if callee is None or callee.module() is not module:
            if len(self._known) >= _MOST_CALLEES:
                self._known.clear()
            callee = self._known[id(module)] = Callee(module)
            if callee.has_parameters:
                self._met_a_model = True
                self._census.found(module)
        if callee.has_parameters:
            return callee
        has_another = self._met_a_model or self._census.models or self._census.roster.has_built_weights
        # torch.compile runs its graphs with gradients off, whatever the stage.
        return None if has_another or callee.is_graph else callee

    def is_optimized(self, callee: Callee) -> bool:
        """Whether an optimizer updates it. False until one is known."""
        module, optimizers = callee.module(), [each() for each in self._census.roster.optimizers]
        if callee.optimized is None and optimizers and module is not None:
            groups = (group for optimizer in optimizers if optimizer is not None for group in optimizer.param_groups)
            updated = {id(parameter) for group in groups for parameter in group.get("params", ())}
            callee.optimized = any(id(each) in updated and each.requires_grad for each in module.parameters())
        return bool(callee.optimized)
