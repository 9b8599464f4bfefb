import json
import os
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest

from support.commands import GIB, tuiwatch
from support.frames import NOW, frame, gpu, process
from support.recordings import record
from tuiwatch.cli.period import parse_time, settled
from tuiwatch.model.frame import GpuUse
from tuiwatch.recording.writer import index_path


def lab(second):
    """Have ana on GPU 0 throughout and on GPU 1 until second 200, when bo takes it. cy calls in for a moment."""
    own = [GpuUse(0, 8 * GIB), *[GpuUse(1, (5 if second == 70 else 2) * GIB)] * (second < 200)]
    processes = [process(1, user="ana", gpus=tuple(own))]
    processes += [process(2, user="bo", gpus=(GpuUse(1, 3 * GIB),))] * (second >= 200)
    processes += [process(3, user="cy", gpus=(GpuUse(1, GIB),))] * (second == 270)
    held = [sum(use.used_bytes for each in processes for use in each.gpus if use.index == n) for n in (0, 1)]
    return frame([gpu(n, memory_used_bytes=held[n]) for n in (0, 1)], processes, NOW + second)


def at(second):
    return datetime.fromtimestamp(NOW + second).isoformat(" ")


@pytest.fixture
def recording(tmp_path):
    return record(tmp_path, map(lab, range(400)))


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize(
    ("part", "expected"),
    [
        (["--gpu", 1], {"ana": 5, "bo": 3, "cy": 1}),
        (["--gpu", 1, "--since", at(71), "--until", at(269)], {"ana": 2, "bo": 3}),
        (["--since", at(271)], {"ana": 8, "bo": 3}),
    ],
)
def test_both_reports_say_who_had_a_gpu_and_how_much_of_it(recording, has_index, part, expected):
    if not has_index:
        os.unlink(index_path(recording))
    for by, key in (([], "jobs"), (["--by", "user"], "users")):
        found = json.loads(tuiwatch("report", recording, *by, *part, "--json").stdout)[key]
        assert {each["user"]: each["peak_used_bytes"] / GIB for each in found} == expected


def test_a_lone_jobs_report_and_a_replay_name_the_user(recording):
    part = ["--gpu", 1, "--since", at(210), "--until", at(220)]
    text = tuiwatch("report", recording, *part).stdout
    assert "user bo" in text and f"GPU 1, from {at(210)}" in text
    text = tuiwatch("replay", recording, *part).stdout
    assert at(220) in text and " bo " in text and " ana " not in text


@pytest.mark.parametrize("command", [["report"], ["report", "--by", "user"], ["replay"]])
def test_what_is_not_in_the_recording_is_answered_with_what_is(recording, command):
    assert f"The recording covers {at(0)}" in tuiwatch(*command, recording, "--since", at(500)).stderr
    assert "has no GPU 7. Its GPUs are: 0-1." in tuiwatch(*command, recording, "--gpu", 7).stderr


def period(since, until):
    night = SimpleNamespace(start=datetime(2026, 3, 3, 20).timestamp(), end=datetime(2026, 3, 4, 8).timestamp())
    return [datetime.fromtimestamp(each) for each in settled([night], parse_time(since), parse_time(until))]


def test_a_time_alone_is_found_in_the_recording():
    assert period("10pm", "6:30") == [datetime(2026, 3, 3, 22), datetime(2026, 3, 4, 6, 30)]
    assert period("9:00", "now")[0] == datetime(2026, 3, 4, 9)


def test_a_days_name_is_its_latest_turn():
    since, until = period("Tue 22:00", "wednesday 6am")
    assert (since.weekday(), since.hour, until - since) == (1, 22, timedelta(hours=8))
    assert timedelta(0) <= datetime.now() - since < timedelta(7)
    since, until = period("yesterday 22:00", "today")
    assert until - since == timedelta(hours=2)


def test_the_end_that_says_more_about_the_day_places_the_other():
    assert period("22:00", "2026-02-20 6:00") == [datetime(2026, 2, 19, 22), datetime(2026, 2, 20, 6)]
    assert period("mon", "2026-02-20")[0] == datetime(2026, 2, 16)
    running = SimpleNamespace(start=0, end=datetime.now().timestamp())
    since, until = map(datetime.fromtimestamp, settled([running], parse_time("22:00"), parse_time("wed 6:00")))
    assert (since.weekday(), until - since) == (1, timedelta(hours=8))
    assert period("6:00", "6:00") == [datetime(2026, 3, 4, 6), datetime(2026, 3, 5, 6)]


def test_the_last_day_of_the_calendar_is_refused_in_words(recording):
    done = tuiwatch("report", recording, "--since", "9999-12-31 23:00", "--until", "6:00")
    assert done.returncode == 2 and "Traceback" not in done.stderr


@pytest.mark.parametrize("text", ["", "22", "25:00", "13pm", "someday", "tue 22", "2026-02-30 10:00"])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(ValueError, match="expected a time such as"):
        parse_time(text)
