"""The tabs, the headline, the one kind of bar, and the words that tell the job's peak from a trace's high."""

from dataclasses import replace

import pytest

from support.commands import GIB, MIB
from support.frames import NOW, allocator, frame, job, mixture, oom, process, stages
from support.monitor import screen_text
from tuiwatch.analysis.peak import peak_advice, with_job_peaks
from tuiwatch.commands.monitor.state import Actions
from tuiwatch.commands.why.output import why_document, why_text
from tuiwatch.model.holders import AllocationLine, DeviceWhy, Why
from tuiwatch.model.job import Batches, Event, Held, Reading
from tuiwatch.wire.jobs import Reply


def trained(batch=8, **peaks_gib):
    peak = int(max(peaks_gib.values()) * GIB)
    held = Held(parameter_bytes=GIB, optimizer_bytes=2 * GIB)
    device = allocator(peak_allocated_bytes=peak, parameter_bytes=GIB, at_peak=held)
    peaks = stages(**{name: int(size * GIB) for name, size in peaks_gib.items()})
    return job(devices=(device,), stages=peaks, step=40, batches=Batches(size=batch), models=(mixture(),))


JOB = trained(eval=20, backward=10)
HEALTHY = frame(processes=[process(job=JOB)])
STEP = Why("step 41", (DeviceWhy("cuda:0", 10 * GIB, "backward", (AllocationLine(10 * GIB, 1),)),), 100)


@pytest.mark.parametrize("size", [(80, 24), (120, 35), (200, 55)])
def test_the_overview_says_what_sets_the_peak_and_what_to_do_in_mib(size):
    text = screen_text(HEALTHY, width=size[0], height=size[1])
    assert "eval sets the peak, 20480 MiB: 2.0 times training's." in text
    assert "Evaluate with a smaller batch: it saves up to 10240 MiB." in text
    assert "Layer map" in text and "GiB" not in text


@pytest.mark.parametrize(
    ("hooked", "saves_gib"),
    [
        (trained(backward=19, optimizer=5), 7),
        (trained(backward=19, eval=15), 4),
        (trained(optimizer=6, backward=4), 2),
        (trained(eval=19), 8),
        (trained(backward=19, eval=18), None),
        (trained(backward=19, batch=1), None),
        (trained(backward=4), None),
        (trained(my_stage=19), None),
    ],
)
def test_advice_saves_no_more_than_the_next_stage_allows_and_is_withheld_if_that_is_little(hooked, saves_gib):
    advice = peak_advice(replace(hooked, models=()), hooked.devices[0])
    assert (advice and advice.saves_bytes / GIB) == saves_gib


def test_a_finding_comes_first_and_takes_the_headlines_place():
    text = screen_text(frame(processes=[process(job=replace(JOB, events=(oom(),)))]))
    assert "Out of memory" in text.splitlines()[2] and "sets the peak" not in text


def test_a_click_on_a_tab_opens_its_page_and_the_open_page_always_has_a_tab(monitor):
    screens = monitor(HEALTHY)
    assert "Peaks by stage" in screens.click("p peaks") and "[ peaks ]" in screens.lines[1]
    assert "Peaks by stage" in screens.click("[ peaks")
    assert "[ users ]" in screens.press("u").splitlines()[1]
    assert "Processes" in screens.click("overview") and screens.lines[1].startswith("[  overview  ]")


def test_a_bars_parts_have_one_glyph_in_colour_and_their_own_without(monitor):
    for colour in (True, False):
        bar = next(line for line in monitor(HEALTHY, colour=colour).lines if "Breakdown" in line)
        assert "▇" in bar and ("▓" in bar) != colour


def test_why_points_to_the_jobs_peak_in_text_and_json():
    why = with_job_peaks(STEP, JOB)
    text, device = " ".join(why_text(why, 80, 9, False).split()), why_document(why, 9)["devices"][0]
    assert "High of step 41 on cuda:0: 10.00 GiB, in backward" in text
    assert "The job's peak is higher: 20.00 GiB, in eval. To trace it: tuiwatch why 100 --stage eval" in text
    assert (device["peak_bytes"], device["job_peak_bytes"], device["job_peak_stage"]) == (10 * GIB, 20 * GIB, "eval")
    assert "as high as the job's peak" in why_text(with_job_peaks(STEP, trained(backward=10)), 80, 9, False)


def test_tab_on_the_why_page_traces_the_stage_of_the_peak_first(monitor):
    asked = []

    def ask(_, take, stage=None):
        asked.append(stage)
        take(Reply(answer=with_job_peaks(STEP, JOB)))
        return lambda: None

    screens = monitor(HEALTHY, actions=Actions(ask_why=ask))
    assert "The job's peak is higher: 20480 MiB, in eval" in screens.press("w")
    screens.press("tab", "tab", "tab", "shift+tab")
    assert asked == [None, "eval", "backward", None, "backward"]


@pytest.mark.parametrize("width", [30, 40, 80])
def test_every_marker_has_a_label_and_start_up_has_none(width):
    trail = tuple(Reading(NOW - back, "cuda:0", 500 * MIB, GIB) for back in range(20, 0, -1))
    peaks = [(18, 0, None), (15, 1, "forward"), (8, 20, "backward"), (5, 30, "eval")]
    events = tuple(Event("peak", NOW - back, step, stage, "cuda:0", (60 + step) << 25) for back, step, stage in peaks)
    hooked = job(events=events, trail=trail, step=40)
    text = screen_text(frame(processes=[process(job=hooked)]), width=width, height=30)
    graph = "\n".join(line for line in text.splitlines() if line[5:6] in ("│", "┤"))
    assert "eval" in graph and "forward" not in graph and "peak" not in graph
    assert graph.count("▼") == 1 + ("backward" in graph)
