import re
from dataclasses import replace

import pytest
from hypothesis import given

from support.commands import GIB, MIB
from support.frames import NOW, allocator, frame, gpu, job, oom, process, stages, values
from support.monitor import screen_text
from tuiwatch.analysis.findings import findings
from tuiwatch.analysis.history import History
from tuiwatch.analysis.selection import Selection
from tuiwatch.commands.report.output import report_text
from tuiwatch.commands.report.summary import Rank, Summary
from tuiwatch.model.ending import Ending
from tuiwatch.model.holders import TensorShape
from tuiwatch.model.job import Batches, Event, Growth, Job, Pace, Reading, Stage
from tuiwatch.render.documents import snapshot_document
from tuiwatch.render.panes.memory import breakdown_rows
from tuiwatch.render.panes.peaks import verdicts
from tuiwatch.render.snapshot import snapshot_text
from tuiwatch.render.text import plain_text
from tuiwatch.units import sizes_in_mib

STAGES = stages(backward=GIB, eval=3 * GIB)


def shown(*processes, **options):
    return screen_text(frame(processes=processes), **options)


@pytest.mark.parametrize(
    ("rows", "sentence"),
    [
        (STAGES, "eval sets the peak on cuda:0: 3.00 GiB at step 2000, 3.0 times backward's."),
        (stages(epoch=3 * GIB, eval=3 * GIB), "eval sets the peak"),
        (stages(forward=GIB), "was not in any stage"),
        ((Stage("forward", "cuda:0", GIB, 3 * GIB),), "perhaps in forward"),
        ((), "no stage has run"),
    ],
)
def test_the_verdict_claims_only_what_the_figures_show(rows, sentence):
    assert sentence in verdicts(job(stages=rows))[0]


def test_the_peaks_page_and_the_snapshot_tell_the_answer_then_stages_ooms_and_events():
    rows = (*STAGES, Stage("forward", "cuda:0", 512 * MIB, 900 * MIB), Stage("load", "cpu", count=1))
    hooked = process(job=job(stages=rows, events=(oom("neighbour"), Event("mark", NOW, text="saved\x1b"))))
    parts = ("eval sets", "≥512", " 900", "train.py:42, in main", "logits =", "(vllm) 20", "Advice", "saved\\e")
    for text in (shown(hooked, height=40, page="peaks", pid=100), snapshot_text(frame(processes=[hooked]))):
        places = [text.index(part, text.index("Peaks by stage")) for part in parts]
        assert places == sorted(places)


def test_the_peaks_page_leads_with_an_oom_that_ended_the_job():
    failed = process(job=job(stages=STAGES, events=(oom(),), ending=Ending(NOW, "OutOfMemoryError")))
    text = shown(failed, height=40, page="peaks", pid=100)
    assert text.index("Advice") < text.index("Peaks by stage")


def test_a_peaks_row_has_its_input_only_if_there_is_room():
    inputs = (TensorShape("pixels", (64, 3, 1024, 1024), "float32"),)
    peaked = process(job=job(events=(Event("peak", NOW, 7, "forward", "cuda:0", GIB, inputs=inputs),)))
    assert "64×3×1024×1024" in shown(peaked, page="peaks", pid=100)
    assert "64×" not in shown(peaked, page="peaks", pid=100, width=50)


def test_a_jobs_details_estimate_the_batch_that_would_fit():
    healthy = job(stages=stages(forward=3 * GIB, backward=3 * GIB), step=2001, batches=Batches(size=16))
    assert "Batch 16 now. An estimated " in shown(process(job=healthy), page="process", pid=100)


def test_the_stacked_bar_has_a_glyph_for_each_part_in_ascii_too():
    counted = dict.fromkeys(["parameter_bytes", "buffer_bytes", "gradient_bytes", "optimizer_bytes"], 300 * MIB)
    for ascii_only in (False, True):
        assert len(set(plain_text(breakdown_rows(allocator(**counted), 80)[:1], 80, ascii_only).strip())) == 6


def test_the_overview_has_the_breakdown_and_when_wide_the_stages():
    hooked = process(job=job(stages=STAGES))
    assert "cache 1024" in shown(hooked)
    assert all(part in shown(hooked, width=160, height=50) for part in ("cache 1024 MiB", "Peaks by stage"))


def test_the_foot_leads_with_the_selected_jobs_finding_and_f_opens_them_all():
    leaky = job(devices=(allocator(growth=Growth(MIB, 14)),))
    both = process(1, job=job(events=(oom(),))), process(2, job=leaky)
    text = shown(*both, pid=2)
    assert "PID 2: cuda:0 leaks" in text and "1 more: press f" in text
    assert all(part in shown(*both, page="findings") for part in ("PID 1: Out of memory", "PID 2: cuda:0 leaks"))


def test_at_80_columns_a_findings_message_and_its_cure_are_whole():
    both = process(1, job=job(events=(oom(),))), process(2, job=job(devices=(allocator(growth=Growth(MIB, 14)),)))
    with sizes_in_mib():
        all_found = findings(frame(processes=both))
    for found in all_found:
        words = " ".join(shown(*both, pid=found.pid).replace("1 more: press f", "").split())
        assert found.message in words and found.advice.partition(". ")[0] in words


def test_a_legend_lists_no_empty_part_and_never_starts_as_a_heading_does():
    text = shown(process(job=job(devices=(allocator(parameter_bytes=GIB),))), width=160, height=50)
    assert "weights 1024 MiB" in text and not re.search("(buffers|gradients|optimizer) 0", text)
    assert [line[:8] for line in text.splitlines() if "utilisation" in line] == ["      ─ "]


def test_the_graph_marks_ooms_and_marks_and_stands_as_high_as_the_recent_peak():
    trail = tuple(Reading(NOW - back, "cuda:0", GIB, GIB) for back in range(60, 0, -1))
    device = allocator(recent_peak_bytes=3 * GIB, budget="free less 1 GiB")
    events = (Event("mark", NOW - 40), oom(time=NOW - 20))
    hooked = process(job=job(devices=(device,), events=events, trail=trail, pace=Pace(NOW, 0.02, 128.0)))
    text = shown(hooked, height=50, page="process", pid=100)
    assert all(part in text for part in ("× OOM", "▾", "Budget free less 1 GiB", "samples/s 128.0"))
    assert History(frame(processes=[hooked])).memory(hooked, "cuda:0", 1)[0].allocated_bytes == 3 * GIB


@pytest.mark.parametrize(
    ("ending", "word"), [(Ending(NOW), "ended"), (Ending(NOW, "E"), "failed"), (Ending(NOW, killed=True), "killed")]
)
def test_an_ended_job_says_so_sorts_last_and_holds_no_cache(ending, word):
    now = frame([gpu(memory_used_bytes=GIB)], [process(1, gpus=(), job=job(ending=ending)), process(2)])
    lines = screen_text(now, hidden=frozenset(["findings"])).splitlines()
    assert not {"═", "▬"} & set(lines[3]) and word in lines[7]
    assert len(History(now, replace(now, time=NOW + 9)).memory(now.processes[0], "cuda:0", 9)) == 1


def test_selecting_a_gpu_hides_the_stages_of_the_others():
    two = job(devices=(allocator(), allocator(device="cuda:1", gpu_index=1)), stages=STAGES)
    narrowed = Selection(gpus=frozenset({1})).apply(frame([gpu(0), gpu(1)], [process(job=two)]))
    assert narrowed.processes[0].job.stages == ()


def test_the_json_has_breakdown_stages_causes_and_findings():
    hooked = job(stages=STAGES, events=(Event("mark", NOW, text="saved"), oom("cap")))
    document = snapshot_document(frame(processes=[process(job=hooked)]))
    torch = document["processes"][0]["torch"]
    assert (
        " ".join(torch["devices"][0]["breakdown"]) == "parameters buffers gradients optimizer activations cache outside"
    )
    assert torch["stages"][1].items() >= {"name": "eval", "peak_allocated_bytes": 3 * GIB, "exact": True}.items()
    assert [event["cause"] for event in torch["events"]] == [None, "cap"]
    assert document["findings"][0].items() >= {"kind": "oom", "pid": 100, "gpus": [0]}.items()


@given(values(Job))
def test_any_job_gives_a_plain_report_within_its_width(any_job):
    for full in (False, True):
        for line in report_text(Summary((Rank(any_job, "unknown"),) * 2), 60, ascii_only=True, full=full).split("\n"):
            # A command is never wrapped, so that it can be copied.
            assert (len(line) <= 60 or line.startswith("Next, with no GPU: ")) and line.isprintable()
