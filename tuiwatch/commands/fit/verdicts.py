"""This module decides which cards a configuration fits, and searches for the largest value that does."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tuiwatch.analysis.gpu_room import allowance
from tuiwatch.commands.fit.configs import with_values
from tuiwatch.commands.fit.results import Card, LargestValue, Trial, TrialConfig, Verdict

RunTrial = Callable[[TrialConfig, Card | None, int | None], Trial]
"""This runs a configuration and, if it is given a card, caps it at that many bytes."""

# Blocks are rounded differently when memory is short, so even the peak of tensors can fall a little.
_SURELY_TOO_MUCH = 1.05
_MUCH_IN_PIECES = 0.05
_LARGEST_VALUE = 1 << 24
_FIRST_VALUES_MAY_FAIL = 2
_MOST_GUESSES, _FIRST_LEAP, _LONGEST_LEAP = 8, 4, 64


def verdict(trial: Trial, card: Card) -> Verdict | None:
    """Judge a trial, or return None if only a run as on that card can tell."""
    if trial.overhead_bytes is None or trial.status == "failed":
        return Verdict(False if trial.status == "oom" else None)
    if (
        (own := trial.simulation)
        and own.card.model
        and card.model
        and own.card.model.capability != card.model.capability
    ):
        return None  # PyTorch and the script may choose other kernels and types there.
    limit_bytes = trial.room_bytes(card)
    allocated_bytes, reserved_bytes = _tensor_bytes(trial), trial.peak_reserved_bytes or 0
    if trial.status == "oom":
        return Verdict(False) if limit_bytes <= (trial.cap_bytes or 0) else None if trial.simulation else Verdict(None)
    if trial.reason:
        return Verdict(False if allocated_bytes > limit_bytes else None)
    if reserved_bytes <= limit_bytes:
        return Verdict(True, limit_bytes - reserved_bytes, tight=_is_tight(trial, limit_bytes))
    return Verdict(False, limit_bytes - allocated_bytes) if allocated_bytes > limit_bytes * _SURELY_TOO_MUCH else None


def _is_tight(trial: Trial, limit_bytes: int) -> bool:
    """Tell whether a long run's cache may pass the limit, which is already less the context and NCCL."""
    return _with_cache_bytes(_tensor_bytes(trial)) > limit_bytes


def _with_cache_bytes(tensor_bytes: int) -> int:
    return tensor_bytes + allowance(tensor_bytes).cache_bytes


def _tensor_bytes(trial: Trial) -> int:
    return trial.needed_bytes or trial.peak_allocated_bytes or 0


def _fragmentation(fitting: Trial, failing: Trial, ratio: float) -> int:
    """Return the fragmented cache that stopped the failing trial, if its tensors would have fitted otherwise."""
    cap_bytes = failing.cap_bytes or 0
    would_fit = (fitting.needed_bytes or 0) * ratio <= cap_bytes
    return failing.in_pieces_bytes if would_fit and failing.in_pieces_bytes >= _MUCH_IN_PIECES * cap_bytes else 0


def _guess(tried: Mapping[int, Trial], fitting: Sequence[int], failing: int | None, card: Card) -> int | None:
    """Return the value at which the first stage would just fill the card, going by the last two that fitted."""
    if len(fitting) < 2:  # At the smallest values, a stage's peak is often one that does not grow.
        return min(_LARGEST_VALUE, _FIRST_LEAP * fitting[0]) if fitting and failing is None else None
    (low, high), room_bytes = fitting[-2:], tried[fitting[-1]].room_bytes(card)
    before, now = ({each.name: each.peak_allocated_bytes or 0 for each in tried[value].stages} for value in (low, high))
    grown = {name: peak - before[name] for name, peak in now.items() if peak > before.get(name, peak)}
    if not grown:
        return None
    reached = min(high + (room_bytes - now[name]) * (high - low) / size for name, size in grown.items())
    # Once a guess has failed for the cache that it left out, the answer is probably not far below.
    below = math.inf if failing is None else failing - max(1, (failing - high) // 4)
    return max(high + 1, int(min(reached, below, _LONGEST_LEAP * high, _LARGEST_VALUE)))


def _guess_not_tight(tried: Mapping[int, Trial], roomy: int, card: Card) -> int:
    """Return the largest value that would not be tight, if the peak is on a line from `roomy` to the next one tried."""
    tight = min(value for value in tried if value > roomy)
    low_bytes, high_bytes = _tensor_bytes(tried[roomy]), _tensor_bytes(tried[tight])

    def is_tight(value: int) -> bool:
        tensor_bytes = low_bytes + (high_bytes - low_bytes) * (value - roomy) // (tight - roomy)
        return _with_cache_bytes(tensor_bytes) > tried[tight].room_bytes(card)

    return roomy + bisect_left(range(roomy + 1, tight), True, key=is_tight)


class TrialSearch:
    """A `TrialSearch` runs trials. Whenever it is interrupted, `trials` and `searches` hold all that is finished."""

    def __init__(self, run: RunTrial, cards: Sequence[Card], own_card: bool) -> None:
        """Set `own_card` if the one card is the GPU that the trials run on, with whatever else is on it."""
        self._run, self._cards, self._own_card = run, cards, own_card
        self._measured: Trial | None = None
        """This is the first trial of a search that has told the overhead."""
        self.trials: list[Trial] = []
        self.searches: list[LargestValue] = []

    def measure(self, config: TrialConfig, *, explains: bool = False) -> None:
        """Judge a configuration. If it `explains`, it is also run on each card that is too small, for a diagnosis."""
        trial = self._run(config, None, None)
        verdicts = {card.name: self._verdict(trial, card) for card in self._cards}
        self.trials.append(replace(trial, verdicts={name: each or Verdict(None) for name, each in verdicts.items()}))
        for card in self._cards:
            first = verdicts[card.name]
            if first is None or (explains and first.fits is False and card.name not in trial.out_of_memory):
                (rerun, settled), last = self._under_cap(config, card, trial.room_bytes(card)), self.trials[-1]
                ooms, reason = {**last.out_of_memory, **rerun.out_of_memory}, last.reason
                if rerun.status == "failed" and not reason:
                    reason = f"on {card.name}, {rerun.reason}"
                verdicts_now = {**last.verdicts, card.name: first if first and not settled.fits else settled}
                self.trials[-1] = replace(last, verdicts=verdicts_now, out_of_memory=ooms, reason=reason)

    def search(self, config: TrialConfig, key: str, start: int, card: Card) -> None:
        """Find the largest value that fits: double it, bisect, and run the answer once more."""
        fitting, failing, doubt = [0], None, None
        tried: dict[int, Trial] = {}
        value, failures_allowed = start, _FIRST_VALUES_MAY_FAIL
        while True:
            trial, fits = self._probe(with_values(config, {key: str(value)}), card)
            tried[value] = trial
            if trial.status == "failed" and fitting == [0] and failing is None:
                # A small value may be refused, as batch norm refuses a batch of 1.
                if failures_allowed:
                    value, failures_allowed = 2 * value, failures_allowed - 1
                    continue
                self.searches.append(LargestValue(config, key, card, None, f"the command failed: {trial.reason}"))
                return
            if fits and value == fitting[-1]:
                break
            is_simulated = trial.simulation is not None
            if fits:
                fitting.append(value)
            else:
                fitting = [each for each in fitting if each < value]
                why = "the GPU in use has less than that card" if trial.status == "oom" else trial.reason
                failing, doubt = value, None if fits is False else f"{key}={value} gave no verdict: {why}"
            if failing is None and value >= _LARGEST_VALUE:
                doubt = f"the search stops at {value}; does {key} change the memory at all?"
                break
            value = 2 * value if failing is None else (fitting[-1] + failing) // 2
            # A simulated trial always ends the same, so it is not repeated. It can harm nothing, so the search leaps.
            if value == 0 or (is_simulated and value == fitting[-1]):
                break
            if is_simulated and len(tried) < _MOST_GUESSES:
                value = _guess(tried, fitting[1:], failing, card) or value
        largest = fitting[-1]
        in_pieces_bytes = (
            _fragmentation(tried[largest], tried[failing], failing / largest) if largest and failing else 0
        )
        roomy = max((each for each in fitting[1:] if not tried[each].verdicts[card.name].tight), default=None)
        # A search that has leapt may have tried no value of use that is not tight.
        if roomy and 2 * roomy < largest and (value := _guess_not_tight(tried, roomy, card)) > roomy:
            trial, fits = self._probe(with_values(config, {key: str(value)}), card)
            roomy = value if fits and not trial.verdicts[card.name].tight else roomy
        tight = bool(largest) and roomy != largest
        self.searches.append(LargestValue(config, key, card, largest or None, doubt, in_pieces_bytes, tight, roomy))

    def _verdict(self, trial: Trial, card: Card) -> Verdict | None:
        if self._own_card and (trial.status == "oom" or not trial.reason):
            room_bytes = (trial.cap_bytes or 0) - (trial.peak_reserved_bytes or 0)
            limit_bytes = min(trial.cap_bytes or card.total_bytes, card.total_bytes - (trial.overhead_bytes or 0))
            tight = _is_tight(trial, limit_bytes)
            return Verdict(True, room_bytes, tight=tight) if trial.status == "ok" else Verdict(False)
        return verdict(trial, card)

    def _probe(self, config: TrialConfig, card: Card) -> tuple[Trial, bool | None]:
        trial, found = None, None
        if self._measured is None or self._own_card:
            trial = self._run(config, None, None)
            found, self._measured = self._verdict(trial, card), None if trial.overhead_bytes is None else trial
        if trial is None or found is None:
            room_bytes = self._measured.room_bytes(card) if self._measured else card.total_bytes
            trial, found = self._under_cap(config, card, room_bytes)
        verdicts = {each.name: verdict(trial, each) or Verdict(None) for each in self._cards}
        self.trials.append(replace(trial, verdicts=verdicts | {card.name: found}))
        return self.trials[-1], found.fits

    def _under_cap(self, config: TrialConfig, card: Card, room_bytes: int) -> tuple[Trial, Verdict]:
        trial = self._run(config, card, max(1, room_bytes))
        if trial.status == "oom":
            # A run that fails early has loaded fewer libraries, so its own overhead says less than the cap does.
            was_capped = trial.cap_bytes is None or trial.cap_bytes >= room_bytes or trial.simulation
            return trial, Verdict(False, rerun=True) if was_capped else Verdict(None)
        if trial.simulation and verdict(trial, card) is None and trial.room_bytes(card) < room_bytes:
            return self._under_cap(config, card, trial.room_bytes(card))  # This run has shown more to allow for.
        found = verdict(trial, card) or Verdict(None)
        return trial, replace(found, rerun=found.fits is not None and trial.cap_bytes == room_bytes)
