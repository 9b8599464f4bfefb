from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from support.frames import frame, job, process, values
from support.monitor import screen_text
from support.timings import timed_job, timing
from tuiwatch.commands.export.prometheus import families
from tuiwatch.model.job import Group, StepTime, Timing
from tuiwatch.render.documents import snapshot_document
from tuiwatch.render.panes.step_time import step_page, step_pane, step_strip
from tuiwatch.render.snapshot import snapshot_text
from tuiwatch.render.text import plain_text

ON_GPU = (20, 54, 106, 16, 4)


def running(shown):
    return frame(processes=[process(job=shown)])


def test_the_overview_tells_the_stages_apart_in_ascii():
    text = screen_text(running(timed_job()), ascii_only=True)
    assert "k data 40%  # forward 15%  + backward 35%  o optimizer 6%  = other 4%" in text
    assert "Step 200ms CPU kkk" in text and "160.0 samples/s" in text


def test_times_are_named_for_their_clock():
    on_cpu, on_both = (snapshot_text(running(timed_job(gpu_ms=gpu_ms))) for gpu_ms in (None, ON_GPU))
    assert "CPU time" in on_cpu and "GPU time" not in on_cpu and "run --timing" in on_cpu
    assert "CPU time" in on_both and "106.0ms" in on_both and "run --timing" not in on_both
    assert "run --timing" not in snapshot_text(running(timed_job(devices=())))


def test_a_job_with_no_timing_shows_none():
    assert "recent step" not in snapshot_text(running(job()))
    assert snapshot_document(running(job()))["processes"][0]["torch"]["timing"] is None


def test_programs_get_the_split():
    shown = running(timed_job(gpu_ms=ON_GPU))
    document = snapshot_document(shown)["processes"][0]["torch"]["timing"]
    assert (document["step_s"], document["data_wait_s"]) == (0.2, 0.08)
    assert document["stages"][1] == {"name": "forward", "cpu_s": 0.03, "gpu_s": 0.054}
    series = {each.name: each.series for each in families(shown)}
    assert series["tuiwatch_job_data_wait_seconds"] == {("100",): 0.08}
    assert series["tuiwatch_job_stage_duration_seconds"]["100", "forward", "gpu"] == 0.054


def test_a_snapshot_names_the_rank_that_the_others_wait_for():
    splits = enumerate([(2, 30, 148, 12, 8), (80, 30, 70, 12, 8)])
    ranks = [process(100 + n, job=timed_job(split, rank=n), rank=n, group=Group("a", 2)) for n, split in splits]
    assert "The others wait for rank 1" in snapshot_text(frame(processes=ranks))
    assert snapshot_document(frame(processes=ranks))["jobs"][0]["slow_rank"]["rank"] == 1


def test_a_step_that_is_not_split_still_has_its_time():
    shown = running(job(timing=replace(timing(), stages=())))
    assert "Step 200ms" in screen_text(shown) and "not split" in snapshot_text(shown)


@given(values(Timing), st.lists(values(StepTime), max_size=4), st.sampled_from([1, 9, 40, 160]))
def test_no_timing_breaks_a_pane(step, times, width):
    shown = job(timing=step, step_times=tuple(times))
    for draw in (step_strip, step_pane, step_page):
        assert plain_text(draw(shown, width), width).replace("\n", "").isprintable()
