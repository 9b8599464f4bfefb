"""This module runs the trials of `fit --simulate`, each on a simulated machine of its own."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path

from tuiwatch.allocation_lines import users_place
from tuiwatch.analysis.jobs import blame_order
from tuiwatch.analysis.oom.shortage import latest_ooms, where
from tuiwatch.cli.console import say
from tuiwatch.commands.fit import configs
from tuiwatch.commands.fit.results import Card, Simulation, Trial, TrialConfig
from tuiwatch.commands.fit.trials import FitRequest, TrialRun, TrialRunner, Waiting, run_trial, trial_of
from tuiwatch.commands.run.launch import Launch, python_of
from tuiwatch.simulator import files
from tuiwatch.simulator.cards import card_of_size
from tuiwatch.simulator.job.notes import Note
from tuiwatch.simulator.trial import Simulator, read_notes

_ALWAYS = (
    "Activations have no values, so a branch that depends on them may go the other way on a GPU.",
    "The driver's and the context's shares of the card are estimates.",
)


@cache
def _simulator(python: str) -> Simulator:
    return Simulator.for_python(python, say)


def simulated_cards(cards: Sequence[Card]) -> tuple[Card, ...]:
    return tuple(replace(each, model=each.model or card_of_size(each.total_bytes)) for each in cards)


class SimulatedRunner(TrialRunner):
    def __init__(self, request: FitRequest, template: configs.Template, cards: Sequence[Card]) -> None:
        super().__init__(request, template, (), request.reserve_bytes or 0)
        self._largest = max(cards, key=lambda each: each.total_bytes)

    def launch(self, config: TrialConfig) -> Launch:
        _simulator(python_of(launch := super().launch(config)))
        return launch

    def measure(self, config: TrialConfig, card: Card | None, launch: Launch, log: str, waiting: Waiting) -> Trial:
        card, request = card or self._largest, self._request
        model = card.model
        assert model
        if request.overhead_bytes is not None:
            model = replace(model, measured_reserved_mib=(request.overhead_bytes >> 20) - model.context_mib)
        # The trial's Unix sockets are in its folder, and their paths can have only 107 bytes.
        above = "/tmp" if len(os.path.realpath(tempfile.gettempdir())) > 35 else None
        with tempfile.TemporaryDirectory(prefix="tuiwatch.simulated-", dir=above, ignore_cleanup_errors=True) as name:
            simulator, folder = _simulator(python_of(launch)), Path(os.path.realpath(name))
            given = simulator.environment(launch.environment, folder, model, request.simulated_gpus)
            guard = files.private_view(simulator.files, given, folder, log)
            with nullcontext((given, None)) if request.side_effects else guard as (environment, preexec):
                ran = run_trial(launch._replace(environment=environment), log, self._timeout_s, waiting, preexec)
            notes = files.held_back(folder, given) + read_notes(folder)
        trial = trial_of(config, ran, log, (), self._timeout_s)
        unseen = _largest_of_each_topic(notes)
        simulation = Simulation(
            card,
            (*(each.text for each in unseen), *_ALWAYS),
            tuple(each.text for each in notes if each.kind == "held back"),
            sum(each.allowance_bytes for each in unseen),
            request.overhead_bytes is not None,
            request.reserve_bytes or 0,
        )
        stages = tuple(replace(each, seconds=0.0) for each in trial.stages)
        trial = replace(trial, simulation=simulation, step_s=None, stages=stages)
        unsupported = next((each.text.rstrip(".") for each in notes if each.kind == "unsupported"), None)
        if unsupported or trial.status == "failed":
            reason = f"could not be simulated: {unsupported or _failure(trial, ran)}"
            return Trial(config, "failed", log, reason, simulation=simulation)
        outside_bytes = (model.context_mib << 20) + simulation.allowance_bytes
        failed = next((job for job in sorted(ran.jobs, key=blame_order) if latest_ooms(job)), None)
        return replace(
            trial,
            reason=trial.reason or next((each.text for each in notes if each.kind == "doubt"), None),
            ranks=max((job.group.size for job in ran.jobs if job.group and job.devices), default=trial.ranks),
            overhead_bytes=model.overhead_bytes + simulation.allowance_bytes,
            peak_used_bytes=trial.peak_reserved_bytes and trial.peak_reserved_bytes + outside_bytes,
            out_of_memory={card.name: failed} if failed and trial.status == "oom" else {},
        )


def _largest_of_each_topic(notes: Sequence[Note]) -> list[Note]:
    unseen = sorted((each for each in notes if each.kind == "unseen"), key=lambda each: each.allowance_bytes)
    return list({each.topic or each.text: each for each in unseen}.values())


def _failure(trial: Trial, ran: TrialRun) -> str:
    """Return why a trial failed, with the user's line, which is a stuck job's if it timed out."""
    jobs = sorted(ran.jobs, key=blame_order)
    places = (users_place(job.ending.traceback[::-1]) if job.ending else job.stall and job.stall.place for job in jobs)
    place = next(filter(None, places), None)
    return f"{(trial.reason or '').rstrip('.')}" + (f", at {where(place)}" if place else "")
