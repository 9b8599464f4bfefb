"""This module writes the result of `fit` as text, Markdown or JSON. Keys may be added to the JSON, never changed."""

from collections.abc import Callable, Iterator

from tuiwatch.analysis.oom.diagnosis import diagnose
from tuiwatch.analysis.oom.shortage import latest_ooms
from tuiwatch.commands.fit.results import Card, FitResult, LargestValue, Trial, Verdict
from tuiwatch.render.documents import SCHEMA, Document, event_document, fields, stage_document
from tuiwatch.render.panes.peaks import post_mortem
from tuiwatch.render.panes.processes import GPU_MEMORY
from tuiwatch.render.table import Column, table
from tuiwatch.render.text import BLANK, Row, clean, flow, labelled, plain_text, row, rule, wrap
from tuiwatch.render.words import escaped, markdown_table
from tuiwatch.units import duration, exact_count, mib, shape_text, short_size, size

_Field = tuple[str, Callable[[Trial], str]]

_LEGEND = "Sizes are MiB. The number after a verdict is the memory left over, or the least that is missing."
_SIMULATED, _MOST_HELD = row("simulated"), 8
_RERUN = "* Checked by another run, with memory limited to that card's size."
_TIGHT = "Tight: the trial fitted, but a long run keeps more cache than a few steps do, so it may not fit."
_VARIES = (
    "A verdict that ends in ? holds only for the inputs that its trial saw, and a longer one may come later. "
    "Put the longest samples first, or try --whole."
)


def progress_words(trial: Trial) -> str:
    return trial.reason or f"{'simulated ' * bool(trial.simulation)}peak {size(trial.peak_allocated_bytes)}"


def fit_text(fit: FitResult, width: int, ascii_only: bool) -> str:
    rows: list[Row] = []
    for trial in () if fit.searches else fit.trials:
        rows += [*_details(trial, width), BLANK]
    figures = _summary_figures(fit)
    columns: list[Column[Trial]] = [
        Column("Configuration", lambda trial: clean(str(trial.config)), left=True, least=22),
        *(Column(title, cell, spare=len(figures) - place) for place, (title, cell) in enumerate(figures)),
        *(Column(title, cell, left=True) for title, cell in _verdict_columns(fit)),
    ]
    # Many cards widen the table rather than lose a verdict.
    width = max(width, 23 + 15 * len(fit.cards))
    rows += [rule("Summary", width, _SIMULATED if fit.simulated else BLANK), *table(columns, fit.trials, width)]
    for paragraph in _notes(fit):
        rows += wrap(paragraph, width)
    for title, texts in _simulators_limits(fit).items():
        rows += [BLANK, row(title), *(line for text in texts for line in wrap(text, width, lead=("- ", "")))]
    rows += [BLANK, *(line for paragraph in _recommendation(fit) for line in wrap(paragraph, width))]
    text = plain_text(rows, width, ascii_only)
    # A path is never wrapped, so that it can be copied.
    return text + "".join(f"{clean(line)}\n" for line in _failures(fit))


def fit_markdown(fit: FitResult) -> str:
    stages = dict.fromkeys(stage.name for trial in fit.trials for stage in trial.stages)
    shown: list[_Field] = [
        ("Configuration", lambda trial: str(trial.config)),
        ("Parameters", lambda trial: exact_count(trial.parameters)),
        ("Trainable", lambda trial: exact_count(trial.trainable_parameters)),
        ("Start", lambda trial: mib(trial.start_bytes)),
        ("Loaded", lambda trial: mib(trial.loaded_bytes)),
        *((name, _stage_peak(name)) for name in stages),
        *_summary_figures(fit),
        *_verdict_columns(fit),
    ]
    cells = ([cell(trial) for _, cell in shown] for trial in fit.trials)
    limits = (f"{title} {' '.join(texts)}" for title, texts in _simulators_limits(fit).items())
    cures = (each for trial in fit.trials if not fit.searches for each in _diagnoses(trial))
    paragraphs = [*_notes(fit), *limits, *cures, *_recommendation(fit), *_failures(fit)]
    return markdown_table([title for title, _ in shown], cells) + "".join(f"\n{escaped(each)}\n" for each in paragraphs)


def _simulators_limits(fit: FitResult) -> dict[str, list[str]]:
    simulations = [trial.simulation for trial in fit.trials if trial.simulation]
    judged = [trial.simulation for trial in fit.trials if trial.simulation and trial.status != "failed"]
    held = list(dict.fromkeys(text for each in simulations for text in each.held_back))
    more = [f"… and {len(held) - _MOST_HELD} more, which the JSON lists"] if len(held) > _MOST_HELD else []
    parts = {
        "What the simulator could not see:": list(dict.fromkeys(text for each in judged for text in each.caveats)),
        "What it held back, since its values are not real:": held[:_MOST_HELD] + more,
    }
    return {title: texts for title, texts in parts.items() if texts}


def _diagnoses(trial: Trial) -> Iterator[str]:
    for name, job in trial.out_of_memory.items():
        for found in filter(None, (diagnose(job, event) for event in latest_ooms(job).values())):
            yield f"{trial.config} ran out of memory on {name}: {found.explanation}. {found.advice}"


def _recommendation(fit: FitResult) -> Iterator[str]:
    if fit.interrupted:
        yield "Interrupted: these are the trials that had finished."
    for search in fit.searches:
        yield _search_words(search, fit.simulated)
        if search.in_pieces_bytes:
            yield (
                f"Fragmentation set that limit: the next value failed with {size(search.in_pieces_bytes)} of cache in "
                "pieces. More may fit with --env PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
            )
    for card in () if fit.searches or not fit.trials else fit.cards:
        yield _best_for(fit, card)
    answers = [{**each.config.values, each.key: str(each.largest)} for each in fit.searches]
    shown = (trial for trial in fit.trials if not answers or trial.config.values in answers)
    if caveats := {str(trial.config): text for trial in shown for text in _caveats(fit, trial)}:
        yield from (*(f"{config}: {text}" for config, text in caveats.items()), _VARIES)
    if fit.never_evaluated:
        yield "Evaluation never ran in these trials. If the script evaluates later, that may need more: try --whole."


def _caveats(fit: FitResult, trial: Trial) -> list[str]:
    if not (given := trial.longest_input) or not any(each.fits for each in trial.verdicts.values()):
        return []
    text = f"Inputs vary in length, and the longest in the trial was {shape_text(given.shape)}."
    lengths = [f"about {length} on {card.name}" for card in fit.cards if (length := trial.length_that_fits(card))]
    return [
        f"{text} The longest to fit is {', and '.join(lengths)}, or less with eager attention." if lengths else text
    ]


def _search_words(search: LargestValue, is_simulated: bool) -> str:
    where = f"On {_card_words(search.card, is_simulated)}" + (f", with {search.config}" if search.config.values else "")
    doubt = f" ({search.doubt})" if search.doubt else ""
    if search.largest is None:
        return f"{where}, no value of {search.key} {'was found to fit' if doubt else 'fits'}{doubt}."
    next_one = "" if doubt else f": {'it ran twice, and ' * (not is_simulated)}{search.largest + 1} does not fit"
    text = f"{where}, the largest {search.key} is {'at least ' if doubt else ''}{search.largest}{next_one}{doubt}."
    if not search.tight:
        return text
    text += " That is tight: a long run keeps more cache, and may not fit."
    roomy = search.largest_not_tight
    return (
        f"{text} Of the values tried, {roomy} is the largest that is not tight."
        if roomy and 2 * roomy >= search.largest
        else text
    )


def _card_words(card: Card, is_simulated: bool) -> str:
    return f"a simulated {card.name}" if is_simulated else card.name


def _best_for(fit: FitResult, card: Card) -> str:
    fitting, name = [trial for trial in fit.trials if trial.verdicts[card.name].fits], _card_words(card, fit.simulated)
    if not fitting:
        if all(trial.verdicts[card.name].fits is None for trial in fit.trials):
            return f"For {name} there is no verdict: no trial ran to its end, or within that much memory."
        has_advice = any(card.name in trial.out_of_memory for trial in fit.trials)
        advice = "See the advice above." if has_advice else "Try a smaller batch with gradient accumulation."
        is_alone = not any(trial.config.values for trial in fit.trials) and len(fit.trials) == 1
        return f"On {name}, {'the command does not fit' if is_alone else 'none was found to fit'}. {advice}"
    fitting.sort(key=lambda trial: trial.peak_allocated_bytes or 0, reverse=True)
    best = next((trial for trial in fitting if not trial.verdicts[card.name].tight), None)
    tight = f"{fitting[0].config} passed its trial, but is tight: a long run may not fit."
    if best is None:
        return f"On {name}, {tight}"
    verdict = best.verdicts[card.name]
    spare = "only just" if verdict.rerun and not fit.simulated else f"with {size(verdict.headroom_bytes)} to spare"
    what = f"the largest configuration that fits is {best.config}" if best.config.values else "the command fits"
    text = f"On {name}, {what}, {spare}."
    return text if best is fitting[0] else f"{text} {tight}"


def _summary_figures(fit: FitResult) -> list[_Field]:
    """Return the summary's figures, in the order in which a narrow table drops them."""
    return [
        *([] if fit.simulated else [("Step", lambda trial: duration(trial.step_s))]),
        ("Reserved", lambda trial: mib(trial.peak_reserved_bytes)),
        (GPU_MEMORY, lambda trial: mib(trial.peak_used_bytes)),
        ("Peak", lambda trial: mib(trial.peak_allocated_bytes) if trial.status == "ok" else trial.status),
    ]


def _verdict_columns(fit: FitResult) -> list[_Field]:
    def of(card: Card) -> _Field:
        return card.name, lambda trial: _verdict_words(trial.verdicts[card.name], bool(trial.longest_input))

    return [of(card) for card in fit.cards]


def _verdict_words(verdict: Verdict, varies: bool) -> str:
    word = "?" if verdict.fits is None else "no" if not verdict.fits else "tight" if verdict.tight else "yes"
    word, room = f"{word}?" if verdict.fits and varies else word, verdict.headroom_bytes
    return word + "*" * verdict.rerun + ("" if room is None else f" {'-' if room < 0 else '+'}{short_size(abs(room))}")


def _stage_peak(name: str) -> Callable[[Trial], str]:
    return lambda trial: next((mib(each.peak_allocated_bytes) for each in trial.stages if each.name == name), "-")


def _details(trial: Trial, width: int) -> list[Row]:
    worst = (
        f"worst of {trial.ranks} ranks" + ("" if trial.rank is None else f": {trial.rank}") if trial.ranks > 1 else ""
    )
    aside = f"simulated {trial.simulation.card.name}" if trial.simulation else worst
    rows = [rule(clean(str(trial.config)), width, row(clean(aside)) if aside else BLANK)]
    rows += wrap(trial.reason, width, lead=("! ", "")) if trial.reason else []
    if trial.peak_allocated_bytes is None:
        return rows
    model = [
        labelled("parameters", exact_count(trial.parameters)),
        labelled("trainable", exact_count(trial.trainable_parameters)),
    ]
    model += [labelled("at start", size(trial.start_bytes)), labelled("loaded", size(trial.loaded_bytes))]
    stages = [labelled(clean(stage.name), size(stage.peak_allocated_bytes)) for stage in trial.stages]
    peaks = [labelled("peak", size(trial.peak_allocated_bytes)), labelled("reserved", size(trial.peak_reserved_bytes))]
    peaks += [labelled("GPU mem", size(trial.peak_used_bytes))]
    peaks += [] if trial.simulation else [labelled("a step", duration(trial.step_s))]
    rows += [*flow(model, width), *flow(stages, width), *flow(peaks, width)]
    for name, job in trial.out_of_memory.items():
        for event in latest_ooms(job).values():
            heading = rule(f"Out of memory on a simulated {clean(name)}", width)
            rows += [BLANK, heading, *post_mortem(job, event, width)[1:]]
    return rows


def _notes(fit: FitResult) -> list[str]:
    notes = [f"{'Every figure is simulated. ' * fit.simulated}{_LEGEND}"]
    if overhead_bytes := max((trial.overhead_bytes or 0 for trial in fit.trials), default=0):
        notes[0] += f" A verdict leaves {'up to ' * fit.simulated}{size(overhead_bytes)} for the driver and the context"
        notes[0] += ", and for what the simulator could not see." if fit.simulated else "."
    if any(verdict.rerun for trial in fit.trials for verdict in trial.verdicts.values()):
        notes.append(_RERUN)
    if any(verdict.word == "tight" for trial in fit.trials for verdict in trial.verdicts.values()):
        notes.append(_TIGHT)
    return notes


def _failures(fit: FitResult) -> list[str]:
    shown = [trial for trial in fit.trials if trial.reason and not (fit.searches and trial.status == "oom")]
    return [f"{trial.config}: {trial.reason}. Log: {trial.log}" for trial in shown]


def fit_document(fit: FitResult) -> Document:
    tightest = min(fit.searches, key=lambda search: search.largest or 0, default=None)
    return {
        "schema": SCHEMA,
        "simulated": fit.simulated,
        "cards": {card.name: card.total_bytes for card in fit.cards},
        "trials": [_trial_document(fit, trial) for trial in fit.trials],
        "largest": tightest and tightest.largest,
        "searches": [
            {
                "config": dict(each.config.values),
                "card": each.card.name,
                **fields(each, "key largest doubt in_pieces_bytes tight largest_not_tight"),
            }
            for each in fit.searches
        ],
        "recommendation": list(_recommendation(fit)),
        "never_evaluated": fit.never_evaluated,
        "interrupted": fit.interrupted,
    }


def _trial_document(fit: FitResult, trial: Trial) -> Document:
    simulation = trial.simulation
    return {
        "config": dict(trial.config.values),
        "name": trial.config.name,
        **fields(trial, "status reason log ranks rank steps step_s start_bytes loaded_bytes parameters"),
        **fields(trial, "trainable_parameters needed_bytes peak_allocated_bytes peak_reserved_bytes"),
        **fields(trial, "peak_used_bytes overhead_bytes"),
        "stages": [stage_document(stage) | ({"seconds": None} if simulation else {}) for stage in trial.stages],
        "fits": {name: verdict.fits for name, verdict in trial.verdicts.items()},
        "verdicts": {name: verdict.word for name, verdict in trial.verdicts.items()},
        "headroom_bytes": {name: verdict.headroom_bytes for name, verdict in trial.verdicts.items()},
        "caveats": [*_caveats(fit, trial), *(simulation.caveats if simulation else ())],
        "simulated": simulation is not None,
        "card": simulation and simulation.card.name,
        "held_back": list(simulation.held_back) if simulation else [],
        "allowance_bytes": simulation.allowance_bytes if simulation else 0,
        "ooms": [
            {"card": name, **event_document(job, event)}
            for name, job in trial.out_of_memory.items()
            for event in latest_ooms(job).values()
        ],
        "longest_input": (given := trial.longest_input) and list(given.shape),
        "length_that_fits": {card.name: trial.length_that_fits(card) for card in fit.cards},
    }
