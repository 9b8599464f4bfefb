"""This module makes `generate` in transformers run to its limit, where its cache and its texts are largest."""

import sys
from itertools import count
from typing import Any

from tuiwatch.simulator.job.imports import after_import
from tuiwatch.simulator.job.values import Origin, origin_of


def install() -> None:
    after_import("transformers.generation.stopping_criteria", _stop_only_at_the_limit)
    after_import("transformers.generation.utils", _keep_every_beam)


def _stop_only_at_the_limit(module: Any) -> None:
    is_done = module.StoppingCriteriaList.__call__

    def is_at_limit(self: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        limits = [each for each in self if isinstance(each, module.MaxLengthCriteria)]
        if not limits or not input_ids.is_cuda:
            return is_done(self, input_ids, *args, **kwargs)
        # A caller such as GRPO cuts each text at its first end token, so none may be left in it.
        for ends in (each.eos_token_id for each in self if type(each).__name__ == "EosTokenCriteria"):
            ids, newest = ends.flatten().tolist(), input_ids[:, -1]
            ordinary = next(each for each in count(min(ids, default=0) // 2) if each not in ids)
            newest.masked_fill_(sys.modules["torch"].isin(newest, ends.to(newest.device)), ordinary)
        # Texts of full length are the worst case, so a shape that depends on their tokens needs no caveat.
        if origin_of(input_ids) == Origin.CHOSEN:
            input_ids.untyped_storage().tuiwatch_origin = Origin.REAL
        return is_done(limits, input_ids, *args, **kwargs)

    module.StoppingCriteriaList.__call__ = is_at_limit


def _keep_every_beam(module: Any) -> None:
    keep_best: Any = getattr(module.GenerationMixin, "_update_finished_beams", None)

    def could_improve(is_early_stop_heuristic_unsatisfied: Any, *_: Any, **__: Any) -> Any:
        return is_early_stop_heuristic_unsatisfied

    def keep_longest(self: Any, **state: Any) -> Any:
        # The best beams are chosen among the finished and the running ones, so all of those are made equally long.
        for name in ("sequences", "beam_indices"):
            state[name] = state[f"topk_running_{name}"][:, : state["num_beams"]]
        return keep_best(self, **state)

    if keep_best:
        module.GenerationMixin._update_finished_beams = keep_longest
        module.GenerationMixin._check_early_stop_heuristic = staticmethod(could_improve)
