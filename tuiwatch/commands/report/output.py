"""This module gives a run's summary as plain text or JSON."""

from dataclasses import replace

from tuiwatch.analysis.findings import Finding
from tuiwatch.analysis.findings.training import loader_advice
from tuiwatch.analysis.history import History
from tuiwatch.analysis.jobs import Trouble, extremes, trouble
from tuiwatch.analysis.oom.shortage import latest_ooms
from tuiwatch.analysis.step_time import data_share, has_gpu_times
from tuiwatch.commands.report.ending import command_to_try, ending_rows, hung_stacks, last_place, last_step, state_label
from tuiwatch.commands.report.summary import Rank, Summary
from tuiwatch.render.documents import (
    SCHEMA,
    Document,
    counters_document,
    device_document,
    fields,
    finding_document,
    job_document,
    slow_rank_document,
    timing_document,
)
from tuiwatch.render.panes.findings import findings_pane
from tuiwatch.render.panes.layers import layers_page
from tuiwatch.render.panes.memory import allocator_pane, breakdown_pane, memory_pane, peak_pane
from tuiwatch.render.panes.peaks import MOST_EVENTS, MOST_OOMS, events_pane, post_mortem, post_mortems, stages_pane
from tuiwatch.render.panes.processes import batch_estimate, budgets, hook_notes, job_facts
from tuiwatch.render.panes.ranks import slow_rank_rows
from tuiwatch.render.panes.step_time import step_page, step_pane
from tuiwatch.render.table import Column, table
from tuiwatch.render.text import BLANK, IN_MIB, Row, clean, flow, labelled, plain_text, row, rule, wrap
from tuiwatch.render.words import command_line, known, known_phrases, phrase, short_command
from tuiwatch.units import UNKNOWN, clock, date, duration, mib, named_gpus, plural, ranges, rate, size
from tuiwatch.version import __version__

_SEEN_PEAKS = "It had no hook, so these peaks are the highest that were seen while recording."
_MOST_USED = "Most GPU mem"
_GRAPH_HEIGHT = 10
_MOST_FINDINGS = 12
_NEAR_PEAK = 0.95
"""Above this share of the peak, the peak's bar would repeat the breakdown's."""


def report_text(summary: Summary, width: int = 80, ascii_only: bool = False, *, full: bool = False) -> str:
    if not summary.ranks:
        rows = [row(f"tuiwatch {__version__}"), *_run(summary, width), row("No process computed on a GPU.")]
        return plain_text([*rows, *findings_pane(summary.findings, width)], width, ascii_only)
    if len(summary.jobs) > 1:
        return plain_text(_by_job(summary, width), width, ascii_only)
    worst, many = summary.worst, len(summary.ranks) > 1
    title = [row(f"tuiwatch {__version__}"), row(clean(worst.job.host)), row(date(worst.job.time))]
    title += [labelled("user", known(worst.user))] if summary.chosen_gpus is not None else []
    name = f"PID {worst.job.pid}" if worst.job.rank is None else f"Rank {worst.job.rank}, PID {worst.job.pid}"
    ooms = latest_ooms(worst.job).values()
    if ooms and all(event.oom for event in ooms) and not full:
        # A command is never wrapped, so that it can be copied.
        text = plain_text([*flow(title, width), *_after_oom(summary, name, width)], width, ascii_only)
        return text + (line if (line := command_to_try(worst.job)).isascii() or not ascii_only else "")
    rows = [*flow(title, width), *wrap(command_line(worst.frame.processes[0])[:4000], width, lead=("$ ", ""))]
    rows += _run(summary, width)
    rows += [BLANK, *_ranks(summary, width), BLANK, rule(name, width)] if many else []
    rows += ending_rows(summary, worst, width)
    rows += [
        *flow(_facts(worst), width),
        *last_place(summary, width),
        *hook_notes(worst.frame.processes[0], width),
        BLANK,
    ]
    waits = _unjudged_wait(summary, width)
    rows += (_findings(summary, summary.findings, width) if summary.findings or not waits else []) + waits
    rows += hung_stacks(summary, width)
    return plain_text([*rows, BLANK, *_in_full(worst, width), *_fault(summary, width)], width, ascii_only)


def _after_oom(summary: Summary, name: str, width: int) -> list[Row]:
    """Give the answer to each device's last OOM, and whatever else is serious. The rest is left to `--full`."""
    worst, job, process = summary.worst, summary.worst.job, summary.worst.frame.processes[0]
    if job.ending and trouble(job) == Trouble.FATAL_OOM:
        worst = replace(worst, job=replace(job, ending=replace(job.ending, error=job.ending.error_type)))
    rows, count = [row("$ ", short_command(process))], len(summary.ranks)
    with_oom = [rank.job for rank in summary.ranks if latest_ooms(rank.job)]
    shown = f"{name} is shown, as the worst of {count}. {len(with_oom)} of them ran out of memory."
    rows += wrap(shown, width) if count > 1 else []
    rows += ending_rows(summary, worst, width)
    for event in sorted(latest_ooms(job).values(), key=lambda event: -event.time):
        rows += post_mortem(job, event, width, brief=True)
    told = {("oom", each.pid) for each in with_oom}
    rest = [each for each in summary.findings if (each.kind, each.pid) not in told]
    serious = [each for each in rest if each.severity == "serious"]
    rows += [*(_findings(summary, serious, width) if serious else []), *hook_notes(process, width)]
    warnings = ", ".join(dict.fromkeys(each.kind for each in rest if each not in serious))
    more = known_phrases(phrase("warnings ({})", warnings or None), "ranks" * (count > 1), "variables")
    return [*rows, *_fault(summary, width), *wrap(f"For {more}, stages, layers and more, add --full.", width, "dim")]


def _by_job(summary: Summary, width: int) -> list[Row]:
    def gpus(job: Summary) -> str:
        places = {(rank.job.host, index) for rank in job.ranks for index in rank.gpus}
        spread = len({host for host, _ in places})
        return f"{len(places)} in all" if spread > 1 else ranges(index for _, index in places) or "-"

    def host(job: Summary) -> str:
        own = {rank.job.host for rank in job.ranks}
        return plural(len(own), "host") if len(own) > 1 else clean(job.worst.job.host)

    def first_seen(job: Summary) -> str:
        return clock(job.start or 0, "%a %H:%M")

    jobs = summary.jobs
    hosts = {rank.job.host for rank in summary.ranks}
    columns: list[Column[Summary]] = [
        *([Column("Host", host, left=True, most=20, spare=1)] if len(hosts) > 1 else []),
        Column("PID", lambda job: str(job.worst.job.pid)),
        Column("User", lambda job: known(job.worst.user), left=True, most=12),
        Column("GPUs", gpus, left=True, most=12),
        *([Column("Ranks", lambda job: str(len(job.ranks)), spare=4)] if len(jobs) < len(summary.ranks) else []),
        Column("State", lambda job: job.state, left=True, spare=2),
        *([Column("From", first_seen, spare=1)] if summary.chosen_gpus is not None else []),
        Column("Seen", lambda job: duration((job.end or 0) - (job.start or 0)), spare=3),
        Column(_MOST_USED, lambda job: mib(extremes(rank.peak_used_bytes for rank in job.ranks)[1])),
        Column("Command", lambda job: short_command(job.worst.frame.processes[0]), left=True, least=20),
    ]
    place = plural(len(hosts), "host") if len(hosts) > 1 else clean(min(hosts))
    rows = flow([row(f"tuiwatch {__version__}"), row(place), row(date(summary.end or 0))], width)
    rows += [*_run(replace(summary, ranks=()), width), BLANK, rule(plural(len(jobs), "job"), width, IN_MIB)]
    rows += [*table(columns, jobs, width), *wrap("For one job in full, add --pid and its PID.", width), BLANK]
    return rows + _findings(summary, summary.findings, width)


def _unjudged_wait(summary: Summary, width: int) -> list[Row]:
    """Tell of a long wait for data. It is no finding, as only a monitor or --timing can show that the GPU was idle."""
    timing = summary.timing
    if summary.start is not None or not (timing and timing.starved_steps) or has_gpu_times(timing):
        return []
    if any(each.kind == "data-starved" for each in summary.findings):
        return []
    text = f"{data_share(timing) or 0:.0%} of each step went to waiting for data. To see whether the GPU was idle"
    text += " meanwhile, use tuiwatch run --timing. If it was:"
    return [*wrap(text, width), *wrap(" ".join(loader_advice(timing.loader)), width, lead=("  → ", ""))]


def _findings(summary: Summary, found: list[Finding], width: int) -> list[Row]:
    if not found:
        return [row("No other findings." if summary.failed else "No findings.")]
    # The stacks that follow show each rank's line.
    stalls = [each for each in summary.hangs if each.kind == "stalled"]
    found = [each for each in found if each not in stalls[1:]]
    rows, hidden = findings_pane(found[:_MOST_FINDINGS], width, len(summary.ranks) > 1), len(found) - _MOST_FINDINGS
    return [*rows, row(f"… and {hidden} more, which the JSON lists")] if hidden > 0 else rows


def _run(summary: Summary, width: int) -> list[Row]:
    """Return the figures that only a recording has."""
    if summary.start is None or summary.end is None:
        return []
    rows = [BLANK, rule("Run", width), *(wrap(summary.label, width) if summary.label else [])]
    if (gpus := summary.chosen_gpus) is not None:
        part = f"{named_gpus(gpus)}, from" if gpus else "From"
        rows += wrap(f"{part} {date(summary.start)} to {date(summary.end)}.", width)
    least, most = extremes(rank.peak_used_bytes for rank in summary.ranks)
    if most is not None:
        top = next(rank.job for rank in summary.ranks if rank.peak_used_bytes == most)
        name = f"PID {top.pid}" if top.rank is None else f"rank {top.rank}"
        span = f"{mib(least)}–{mib(most)} MiB over ranks, the most in {name} on {top.host}"
        span = f"{mib(most)} MiB in each rank" if least == most else span
        rows += wrap(f"{_MOST_USED}: {span if len(summary.ranks) > 1 else mib(most) + ' MiB'}.", width)
    facts = {
        "recorded": duration(summary.end - summary.start),
        "first step after": summary.first_step_s and duration(summary.first_step_s),
        "samples/s": summary.samples_per_s and rate(summary.samples_per_s),
        "step time": summary.step_s and duration(summary.step_s),
        "waiting for data": None if summary.data_wait_share is None else _percent(summary.data_wait_share),
        "utilisation": known(summary.utilization_percent, "%"),
        "energy": UNKNOWN if summary.energy_j is None else f"{summary.energy_j / 3600:,.2f} Wh",
        "OOMs": summary.ooms,
        "exit status": summary.exit_status,
    }
    rows += flow([labelled(name, value) for name, value in facts.items() if value is not None], width)
    rows += flow([labelled(clean(name), f"{value:.15g}") for name, value in summary.metrics.items()], width)
    stages = [labelled(clean(name), size(peak)) for name, peak in summary.stage_peaks.items()]
    return rows + (flow([row("Stage peaks:"), *stages], width) if stages and len(summary.ranks) > 1 else [])


def _facts(rank: Rank) -> list[Row]:
    process, exact = rank.frame.processes[0], labelled("step", rank.job.step)
    return [labelled("step", last_step(rank)) if each == exact else each for each in job_facts(process)]


def _percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.0%}"


def _fault(summary: Summary, width: int) -> list[Row]:
    job = next((rank.job for rank in (summary.worst, *summary.ranks) if rank.job.hook_traceback), None)
    if job is None:
        return []
    rows = [BLANK, rule(f"The fault in tuiwatch's hook, in PID {job.pid}", width)]
    for line in (job.hook_traceback or "").splitlines():
        indent = " " * min(8, len(line) - len(line.lstrip()))
        rows += wrap(line.strip(), width, lead=(indent, ""))
    return rows


def _ranks(summary: Summary, width: int) -> list[Row]:
    columns: list[Column[Rank]] = [
        Column("Rank", lambda rank: known(rank.job.rank)),
        Column("Host", lambda rank: clean(rank.job.host), left=True, most=24, spare=3),
        Column("PID", lambda rank: str(rank.job.pid), spare=2),
        Column("State", lambda rank: state_label(summary, rank), left=True, most=20),
        Column("Step", last_step, spare=1),
        Column("Peak", lambda rank: mib(rank.peak_allocated_bytes)),
        Column("OOMs", _oom_count),
        Column("Samples/s", lambda rank: rate(rank.samples_per_s), spare=4),
    ]
    if summary.timing:
        columns.append(Column("Data wait", lambda rank: _percent(rank.data_wait_share), spare=1))
    if summary.start is not None:
        columns.insert(5, Column(_MOST_USED, lambda rank: mib(rank.peak_used_bytes)))
    least, most = extremes(rank.peak_allocated_bytes for rank in summary.ranks)
    span = f"at {size(most)}" if least == most else f"from {size(least)} to {size(most)}"
    totals = [] if most is None else [row(f"Tensors peak {span}.")]
    totals += [] if summary.samples_per_s is None else [row(f"{rate(summary.samples_per_s)} samples/s in all.")]
    heading = rule(plural(len(summary.ranks), "rank"), width, IN_MIB)
    return [heading, *table(columns, summary.ranks, width), *flow(totals, width), *_slow_rank(summary, width)]


def _oom_count(rank: Rank) -> str:
    return str(sum(device.ooms for device in rank.job.devices)) if rank.hooked or rank.job.devices else UNKNOWN


def _slow_rank(summary: Summary, width: int) -> list[Row]:
    """Name the slow rank and draw its step, since the rank that is shown in full may be another."""
    if (slow := summary.slow_rank) is None:
        return []
    job = next(rank.job for rank in summary.last_ranks if rank.job.rank == slow.rank)
    return [*slow_rank_rows(slow, width), BLANK, *step_pane(job, width, f"A recent step of rank {slow.rank}")]


def _in_full(rank: Rank, width: int) -> list[Row]:
    job, frame = rank.job, rank.frame
    if not rank.hooked:
        return (
            [*allocator_pane(frame.processes[0], width)[:-1], *wrap(_SEEN_PEAKS, width, "dim")] if job.devices else []
        )
    history = History(frame)
    ooms = post_mortems(job, width, MOST_OOMS)
    rows = [*ooms[1:], BLANK, *stages_pane(job, width)] if ooms else stages_pane(job, width)
    if job.devices:
        rows += [BLANK, *allocator_pane(frame.processes[0], width), *budgets(job, width), *batch_estimate(job, width)]
    for device in job.devices:
        if device.peak_reserved_bytes and not job.outran_its_state:
            is_at_peak = device.allocated_bytes >= _NEAR_PEAK * device.peak_allocated_bytes
            rows += [BLANK, *breakdown_pane(device, width), *([] if is_at_peak else peak_pane(device, width))]
            if job.trail:
                rows += [BLANK, *memory_pane(frame.processes[0], device, history, width, _GRAPH_HEIGHT)]
    rows += [BLANK, *step] if (step := step_page(job, width)) else []
    rows += events_pane(job, width, MOST_EVENTS)
    return [*rows, BLANK, *layers_page(job, width)] if job.models else rows


def report_document(summary: Summary) -> Document:
    def span(name: str) -> Document:
        least, most = extremes(getattr(rank, name) for rank in summary.ranks)
        return {"min": least, "max": most}

    return {
        "schema": SCHEMA,
        "ranks": [_rank(rank) for rank in summary.ranks],
        "jobs": [_recorded_job(job) for job in summary.jobs],
        **{name: span(name) for name in ("peak_used_bytes", "peak_allocated_bytes")},
        "samples_per_s": summary.samples_per_s,
        **fields(summary, "start end first_step_s step_s utilization_percent energy_j ooms label exit_status"),
        "timing": (timing := summary.timing) and timing_document(timing),
        "data_wait_share": summary.data_wait_share,
        "worst_rank": summary.worst_rank,
        "slow_rank": (slow := summary.slow_rank) and slow_rank_document(slow),
        "metrics": dict(summary.metrics),
        "findings": [finding_document(finding) for finding in summary.findings],
    }


def _recorded_job(job: Summary) -> Document:
    return {
        "user": job.worst.user,
        "command": list(job.worst.job.command),
        "ranks": [{**fields(rank.job, "rank host pid"), "gpus": list(rank.gpus)} for rank in job.ranks],
        "gpus": sorted({index for rank in job.ranks for index in rank.gpus}),
        "state": job.state,
        "peak_used_bytes": extremes(rank.peak_used_bytes for rank in job.ranks)[1],
        **fields(job, "start end samples_per_s ooms worst_rank"),
    }


def _rank(rank: Rank) -> Document:
    document = {
        **fields(rank.job, "rank host pid started time"),
        "command": list(rank.job.command),
        "gpus": list(rank.gpus),
        **fields(rank, "user state hooked first_step_s peak_used_bytes peak_allocated_bytes samples_per_s"),
        "data_wait_share": rank.data_wait_share,
        **job_document(rank.job),
    }
    if not rank.hooked:
        devices = rank.job.devices
        document["devices"] = [dict.fromkeys(device_document(each)) | counters_document(each) for each in devices]
    return document
