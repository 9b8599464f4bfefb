"""These types hold what `tuiwatch fit` finds."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from tuiwatch.analysis.gpu_room import Fit
from tuiwatch.analysis.oom.need import batch_that_fits
from tuiwatch.model.holders import TensorShape, main_input
from tuiwatch.model.job import Job, Stage
from tuiwatch.simulator.cards import CardModel


@dataclass(frozen=True, slots=True)
class TrialConfig:
    values: Mapping[str, str]
    name: str | None = None

    def __str__(self) -> str:
        return self.name or " ".join(f"{key}={value}" for key, value in self.values.items()) or "the command"


@dataclass(frozen=True, slots=True)
class Card:
    name: str
    total_bytes: int
    model: CardModel | None = None
    """This is set for a card that was given by its name, and for every card of a simulation."""


@dataclass(frozen=True, slots=True)
class Verdict:
    fits: bool | None
    """This is None if the trial cannot tell."""
    headroom_bytes: int | None = None
    """This is what is left of the card or, below 0, the least that is missing."""
    rerun: bool = False
    """This is true if a run under this card's cap settled the verdict."""
    tight: bool = False
    """This is true if the trial fitted, but the cache that a long run may grow would not."""

    @property
    def word(self) -> Fit | None:
        return None if self.fits is None else "does not fit" if not self.fits else "tight" if self.tight else "fits"


@dataclass(frozen=True, slots=True)
class Simulation:
    """A `Simulation` holds what only a simulated trial has."""

    card: Card
    caveats: tuple[str, ...] = ()
    held_back: tuple[str, ...] = ()
    allowance_bytes: int = 0
    """Verdicts leave this much for what the simulator could not see."""
    overhead_is_given: bool = False
    reserve_bytes: int = 0


@dataclass(frozen=True, slots=True)
class Trial:
    """A `Trial` is one run of one configuration, with the figures of its worst rank and device.

    A new figure is a field here, which `trials.trial_of` fills in and `output` shows.
    """

    config: TrialConfig
    status: Literal["ok", "oom", "failed"]
    log: str
    reason: str | None = None
    """This says why the trial failed or, if it is ok, why its figures may be too low."""
    ranks: int = 0
    rank: int | None = None
    steps: int | None = None
    step_s: float | None = None
    start_bytes: int | None = None
    loaded_bytes: int | None = None
    parameters: int | None = None
    trainable_parameters: int | None = None
    stages: tuple[Stage, ...] = ()
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    peak_used_bytes: int | None = None
    """This is the peak by the driver's count."""
    overhead_bytes: int | None = None
    """This is what a card loses to the driver, the context and libraries."""
    cap_bytes: int | None = None
    needed_bytes: int | None = None
    """This is the peak, without the workspaces that `cudnn.benchmark` only tried."""
    in_pieces_bytes: int = 0
    """This is the cache, at its OOM, that expandable segments would have made usable."""
    verdicts: Mapping[str, Verdict] = field(default_factory=dict)
    varying: Job | None = None
    """This is the job's state, if its inputs varied in length and it was stopped before it had seen them all."""
    out_of_memory: Mapping[str, Job] = field(default_factory=dict)
    """This holds the job's state for each card on which it ran out of memory, by the card's name."""
    simulation: Simulation | None = None

    def room_bytes(self, card: Card) -> int:
        """Return what PyTorch may reserve of a card."""
        own, overhead_bytes = self.simulation, self.overhead_bytes or 0
        if own and card.model and not own.overhead_is_given:
            overhead_bytes = card.model.overhead_bytes + own.allowance_bytes
        return card.total_bytes - overhead_bytes - (own.reserve_bytes if own else 0)

    @property
    def longest_input(self) -> TensorShape | None:
        return main_input(self.varying.batches.largest) if self.varying and self.varying.batches else None

    def length_that_fits(self, card: Card) -> int | None:
        """Estimate the longest batch of token ids that fits. Other inputs do not say which axis is their length."""
        job, given, verdict = self.varying, self.longest_input, self.verdicts[card.name]
        if not (job and job.batches and given and verdict.fits and len(given.shape) == 2 and "int" in given.dtype):
            return None
        had_bytes = (self.peak_reserved_bytes or 0) + (verdict.headroom_bytes or 0)
        room_bytes = min(had_bytes, self.room_bytes(card))
        devices = tuple(replace(each, cap_bytes=room_bytes, total_bytes=2 * card.total_bytes) for each in job.devices)
        # Activations grow with the length as they do with the batch.
        return batch_that_fits(replace(job, devices=devices, batches=replace(job.batches, size=given.shape[1])))


@dataclass(frozen=True, slots=True)
class LargestValue:
    """This is the largest value of `key` that fits one card, with the other values as in `config`."""

    config: TrialConfig
    key: str
    card: Card
    largest: int | None
    doubt: str | None = None
    """This says why a larger value might fit too."""
    in_pieces_bytes: int = 0
    """If fragmentation set the limit, this is the cache that the next value could not use."""
    tight: bool = False
    largest_not_tight: int | None = None
    """This is the largest value that was tried, and fits without being tight."""


@dataclass(frozen=True, slots=True)
class FitResult:
    cards: tuple[Card, ...]
    trials: tuple[Trial, ...]
    searches: tuple[LargestValue, ...] = ()
    interrupted: bool = False
    simulated: bool = False

    @property
    def never_evaluated(self) -> bool:
        """Tell whether the trials took training steps, and none of them reached an evaluation."""
        ran = [trial for trial in self.trials if trial.status == "ok"]
        names = {stage.name for trial in ran for stage in trial.stages}
        return any(trial.steps for trial in ran) and "eval" not in names
