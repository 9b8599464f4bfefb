import pytest

from support.commands import GIB, MIB
from support.frames import NOW, allocator, frame, gpu, job, oom, process, stages
from tuiwatch.analysis.findings import findings
from tuiwatch.model.ending import Ending, Stall
from tuiwatch.model.holders import SourceLine
from tuiwatch.model.job import EvalWithGrad, Event, Growth, Pace

FATAL = Ending(NOW, "torch.OutOfMemoryError: CUDA out of memory.")
STALL = Stall(NOW - 90, SourceLine("/a/train.py", 7, "main", "next(loader)"), SourceLine("/lib/queue.py", 171, "get"))


def found(device=None, **fields):
    hooked = job(devices=(allocator(**device or {}),), **fields)
    return findings(frame([gpu(memory_used_bytes=79 * GIB)], [process(job=hooked), process(5)]))


@pytest.mark.parametrize(
    ("device", "fields"),
    [
        ({}, {"stages": stages(forward=GIB, eval=3 * GIB), "pace": Pace(NOW, 0.02)}),
        ({"cap_bytes": 10 * GIB, "reserved_bytes": 10 * GIB, "peak_reserved_bytes": 10 * GIB}, {}),
        ({"cap_bytes": 10 * GIB, "peak_allocated_bytes": 9 * GIB - 1}, {}),
        ({"split_bytes": GIB}, {}),
        ({"split_bytes": 20 * MIB, "retries": 3}, {}),
        ({}, {"events": (Event("mark", NOW, text="oom"),)}),
        ({}, {"ending": Ending(NOW), "stall": STALL}),
    ],
)
def test_a_healthy_job_gets_no_finding(device, fields):
    assert found(device, **fields) == []


@pytest.mark.parametrize(("cap", "steps"), [(None, 128), (10 * GIB, 512)])
def test_a_leak_counts_the_steps_to_the_cap_or_else_to_the_cards_end(cap, steps):
    (leak,) = found({"growth": Growth(16 * MIB, 14), "cap_bytes": cap})
    assert (leak.kind, leak.pid, leak.gpus) == ("leak", 100, (0,))
    assert "16 MiB a step" in leak.message and f"about {steps} steps" in leak.message


def test_a_leak_makes_no_forecast_without_a_limit():
    assert "until" not in found({"growth": Growth(MIB, 14), "gpu_index": None})[0].message


def test_eval_with_grad_names_the_line_and_what_it_kept():
    (only,) = found(eval_with_grad=EvalWithGrad("Net", GIB, SourceLine("/a/train.py", 9), "cuda:0"))
    assert only.kind == "eval-with-grad" and "train.py:9" in only.message and "1.00 GiB" in only.message


@pytest.mark.parametrize("on", [False, True])
def test_expandable_segments_are_advised_only_while_off(on):
    retried = found({"split_bytes": GIB, "retries": 1}, expandable_segments=on)
    failed = found(events=(oom("fragmentation"),), expandable_segments=on)
    assert [each.kind for each in retried + failed] == ["fragmentation", "oom", "fragmentation"]
    assert {"expandable_segments" in each.advice for each in retried + failed} == {not on}


def test_near_cap_starts_at_nine_tenths():
    (only,) = found({"cap_bytes": 10 * GIB, "peak_allocated_bytes": 9 * GIB})
    assert only.kind == "near-cap" and "90%" in only.message


@pytest.mark.parametrize(
    ("ending", "time", "word"),
    [
        (None, NOW, "caught, 7 times"),
        (Ending(NOW), NOW - 60, "caught, 7 times"),
        (Ending(NOW), NOW, "7 times, just before the job ended"),
        (FATAL, NOW, "fatal, 7 times"),
        (Ending(NOW, "KeyError: 1"), NOW - 60, "caught, 7 times"),
        (Ending(NOW, killed=True), NOW, "7 times, just before the job ended"),
    ],
)
def test_a_device_gets_one_oom_finding_with_its_count_and_outcome(ending, time, word):
    (only,) = found({"ooms": 7}, events=(oom(time=NOW - 99), oom(time=time)), ending=ending)
    assert f"({word})" in only.message and "train.py:42" in only.message


@pytest.mark.parametrize(
    ("event", "advice"),
    [
        (oom("cap", cap_bytes=4 * GIB), "above 9.00 GiB"),
        (oom("neighbour"), "PID 77 (vllm)"),
        (oom(), "checkpointing"),
        (oom(stage="eval"), "evaluation"),
        (oom(stage="optimizer"), "optimizer"),
        (oom(stage=None, request=MIB, parameter_bytes=2 * GIB), "weights"),
        (oom(request=500 * GIB), "broadcast"),
        (oom(growth=Growth(MIB, 14)), "leak"),
    ],
)
def test_an_ooms_advice_fits_its_cause_stage_and_breakdown(event, advice):
    assert advice in found(events=(event,))[0].advice


def test_a_stall_says_where_the_main_thread_is_and_outranks_a_leak():
    stalled, _ = found({"growth": Growth(MIB, 14)}, stall=STALL, step=12)
    assert all(part in stalled.message for part in ("1m30s", "step 12", "train.py:7", "queue.py:171"))


@pytest.mark.parametrize(("stage", "blamed"), [("eval", True), ("validation", True), ("forward", False), (None, False)])
def test_eval_with_gradients_is_blamed_only_for_an_oom_in_an_evaluation(stage, blamed):
    first, *_ = found(events=(oom(stage=stage),), eval_with_grad=EvalWithGrad("Net"))
    assert ("no_grad" in first.advice) == blamed


def test_a_request_beyond_the_card_is_neither_a_full_card_nor_fragmentation():
    [only] = found({"retries": 1, "ooms": 1, "split_bytes": GIB}, events=(oom(request=900 * GIB),))
    assert "more than the card had free, 1.00 GiB of 79.00 GiB" in only.message


def test_a_leak_comes_before_the_fragmentation_that_an_earlier_release_blamed():
    first, *_ = found(events=(oom("fragmentation", growth=Growth(MIB, 14)),))
    assert "grew by 1.0 MiB with each step" in first.message and "Stop the leak" in first.advice


def test_what_has_stopped_a_job_is_serious_and_what_may_stop_it_is_a_warning():
    every = found({"growth": Growth(16 * MIB, 14)}, events=(oom(),), stall=STALL)
    assert {each.kind: each.severity for each in every} == {"oom": "serious", "stalled": "serious", "leak": "warning"}
