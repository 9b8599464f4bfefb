import csv
import json
import os
import random
import re
import time
from pathlib import Path

import pytest

from support.commands import GIB, tuiwatch
from support.frames import NOW, frame, gpu, process
from support.recordings import record, write_raw
from tuiwatch.cli.period import parse_time
from tuiwatch.commands.usage.totals import usage_by_user
from tuiwatch.model.frame import GpuUse
from tuiwatch.model.recording import Header
from tuiwatch.recording.writer import index_path
from tuiwatch.wire.codec import dumps


def on(pid, user, *uses):
    return process(pid, user=user, gpus=tuple(GpuUse(*use) for use in uses))


def lab(second):
    """ana works on GPU 0 for 100 s, with two processes. bo sits on GPU 0, and from second 51 works on GPU 1."""
    share, later = 40 * (second <= 100), second > 50
    processes = [
        on(1, "ana", (0, (9 if second == 70 else 2) * GIB, share)),
        on(2, "ana", (0, GIB, 0)),
        on(3, "bo", (0, GIB, 0), *[(1, GIB, None)] * later),
        on(4, "gdm", (1, GIB, 0, "G")),
    ]
    return frame([gpu(0, utilization_percent=share), gpu(1, utilization_percent=90 * later)], processes, NOW + second)


def seconds(directory, since=None, until=None):
    """Each user's held and idle seconds and peak GiB, and the gaps."""
    usage = usage_by_user(str(directory), since and NOW + since, until and NOW + until)
    users = {
        each.user: (each.held_ticks / 10, each.idle_ticks / 10, each.peak_used_bytes / GIB) for each in usage.users
    }
    return users, [(gap.start - NOW, gap.end - NOW, gap.kind, gap.gpu) for gap in usage.gaps]


LAB = {"ana": (200, 100, 10), "bo": (350, 200, 2)}


@pytest.mark.parametrize("index", ["whole", "earlier", "unsound", "none"])
def test_the_figures_are_the_same_with_any_index(tmp_path, index):
    path = Path(index_path(record(tmp_path, map(lab, range(201)))))
    if index == "none":
        path.unlink()
    elif index != "whole":
        path.write_text(re.sub(r',"usage":.*', "}" if index == "earlier" else ',"usage":[1]}', path.read_text()))
    assert seconds(tmp_path) == (LAB, [])
    assert seconds(tmp_path, 75.5, 119.5) == ({"ana": (44, 19.5, 3), "bo": (88, 44, 2)}, [])


@pytest.mark.parametrize("seed", range(5))
def test_the_samples_and_the_index_agree_on_a_host_where_everything_changes(tmp_path, seed):
    chance = random.Random(seed)
    pick = chance.choice

    def at(second):
        gpus = [gpu(n, utilization_percent=pick([None, 0, 4, 90]), state=pick(["ok"] * 9 + ["stale"])) for n in (0, 1)]
        uses = [(n, pick([None, GIB, second]), pick([None, 0, 0, 30]), pick(["C", "C", "G", "M+C"])) for n in (0, 1)]
        pids = chance.sample(range(1, 6), pick([0, 3, 5]))
        processes = [on(pid, [None, "ana", "bo"][pid % 3], *chance.sample(uses, pick([1, 1, 2]))) for pid in pids]
        return frame(gpus, processes, NOW + second)

    index = index_path(record(tmp_path, [at(second) for second in range(200) if not 80 < second < 95]))
    indexed = usage_by_user(str(tmp_path), None, None)
    os.unlink(index)
    assert len(indexed.users) == 3 and usage_by_user(str(tmp_path), None, None) == indexed


def test_recorders_of_one_host_count_once_and_hosts_add_up(tmp_path):
    record(tmp_path, map(lab, range(131)))
    record(tmp_path, map(lab, range(95, 201)))
    record(tmp_path, map(lab, range(20, 180)), Header("node-a", ("train",)))
    assert seconds(tmp_path) == (LAB, [])
    record(tmp_path, map(lab, range(41)), Header("node-b"))
    assert seconds(tmp_path) == ({"ana": (240, 100, 10), "bo": (390, 240, 2)}, [(40, 200, "not-recorded", None)])


def test_time_that_was_not_recorded_is_named_and_not_counted(tmp_path):
    def at(second):
        gpus = [gpu(0), gpu(1, state="stale" if 30 < second <= 35 else "ok")]
        return frame([] if 40 < second <= 42 else gpus, [on(1, None, (1, GIB, 0))], NOW + second)

    record(tmp_path, map(at, [*range(11), *range(25, 51), *range(500, 511)]))
    record(tmp_path, map(at, range(505, 521)), Header("node-a", filtered=True))
    assert seconds(tmp_path, -10, 530) == (
        {None: (48, 48, 1)},
        [
            (-10, 0, "not-recorded", None),
            (10, 25, "not-recorded", None),
            (30, 35, "gpu-silent", 1),
            (40, 42, "driver-silent", None),
            (50, 500, "not-recorded", None),
            (510, 520, "some-processes", None),
            (520, 530, "not-recorded", None),
        ],
    )


def test_rare_samples_are_no_gaps(tmp_path):
    record(tmp_path, map(lab, [300, 600, 900, 1200, 9000, 9300]))
    users, gaps = seconds(tmp_path)
    assert users["ana"][0] == 1200 and gaps == [(1200, 9000, "not-recorded", None)]


def test_a_damaged_minute_is_a_gap(tmp_path):
    path = Path(record(tmp_path, map(lab, range(201))))
    place, data = json.loads(Path(index_path(str(path))).read_text().splitlines()[1])["offset"], path.read_bytes()
    path.write_bytes(data[:place] + bytes(40) + data[place + 40 :])
    users, gaps = seconds(tmp_path)
    assert users["ana"][0] == 139 and gaps == [(59, 120, "not-recorded", None)]
    assert "skipped the rest of the minute" in usage_by_user(str(tmp_path), None, None).skipped[0]


@pytest.mark.parametrize("entry", [7, -1, [-1, {}], [0, {}, 0]])
def test_a_change_of_the_wrong_shape_ends_its_minute(tmp_path, entry):
    first = json.loads(dumps(frame([gpu()], [], NOW)))
    lines = [{"tuiwatch": "recording", "version": 1, "header": {"host": "a"}}, {"frame": first}]
    write_raw(tmp_path / "a.jsonl.gz", [json.dumps(each).encode() for each in [*lines, {"change": {"gpus~": [entry]}}]])
    assert "an item that is not there" in usage_by_user(str(tmp_path), None, None).skipped[0]


@pytest.mark.parametrize(("load", "use"), [(80, (None,)), (80, (0, "M+C")), (None, (None,))])
def test_a_shared_gpu_without_figures_for_each_process_is_neither_idle_nor_busy(tmp_path, load, use):
    processes = [on(1, "ana", (0, GIB, *use)), on(2, "bo", (0, None, *use))]
    record(tmp_path, [frame([gpu(utilization_percent=load)], processes, NOW + second) for second in range(11)])
    ana, bo = usage_by_user(str(tmp_path), None, None).users
    assert (ana.idle_share, ana.unclear_ticks, ana.shared_ticks, bo.peak_used_bytes) == (None, 100, 100, None)


def test_many_minutes_without_an_index_are_read_in_parallel(tmp_path):
    os.unlink(index_path(record(tmp_path, map(lab, range(200, 2601, 20)))))
    assert seconds(tmp_path) == ({"ana": (2400, 2400, 3), "bo": (4800, 2400, 2)}, [])


def test_the_first_releases_recording_is_summed():
    [user] = usage_by_user(str(Path(__file__).parents[2] / "recording/version-1"), None, None).users
    assert (user.user, round(user.held_ticks / 36000, 2), round(user.peak_used_bytes / GIB)) == ("ml", 0.09, 65)


def test_the_command_gives_text_json_and_csv(tmp_path):
    record(tmp_path, map(lab, range(201)))
    by_user = "report", tmp_path, "--by", "user"
    text = tuiwatch(*by_user, "--since", "2020-01-01").stdout
    assert re.search(r"ana +0.06 +50% +10.00 GiB", text) and "node-a, 2020-01-01 00:00:00 to" in text
    bo = json.loads(tuiwatch(*by_user, "--json").stdout)["users"][0]
    assert (bo["user"], bo["gpu_hours"], bo["idle_share"]) == ("bo", 350 / 3600, 200 / 350)
    rows = list(csv.reader(tuiwatch(*by_user, "--csv").stdout.splitlines()))
    assert rows[2][:4] == ["ana", "0.055556", "50.0", "10240"]
    assert "is not before --until" in tuiwatch(*by_user, "--since=1d", "--until=2d").stderr


def test_a_period_that_ends_before_the_recordings_is_refused(tmp_path):
    record(tmp_path, [frame(time=NOW + second) for second in range(3)])
    assert "before the recordings begin" in tuiwatch("report", tmp_path, "--by", "user", "--until", "2020-01-01").stderr


def test_a_time_is_a_date_or_an_age():
    assert parse_time("2026-03-01T14:30Z") == parse_time("2026-03-01 15:30+01:00") == 1772375400
    assert parse_time("7d") == pytest.approx(time.time() - 7 * 86400, abs=5)
    with pytest.raises(ValueError, match="expected a time"):
        parse_time("2026-13-01")
