import itertools
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from support.commands import GIB
from support.frames import NOW, allocator, frame, gpu, job, layer, process, stages, values, weight
from support.monitor import screen_rows, screen_text
from tuiwatch.commands.monitor.app import HOST_PAGES
from tuiwatch.commands.why.output import why_text
from tuiwatch.model.frame import Frame, GpuUse
from tuiwatch.model.holders import Why
from tuiwatch.model.job import Event, Reading
from tuiwatch.model.layers import Model
from tuiwatch.render.documents import snapshot_document
from tuiwatch.render.snapshot import snapshot_text
from tuiwatch.render.text import crop


def lines(*frames, **options):
    return screen_text(*frames, **options).splitlines()


@given(values(Frame), st.sampled_from([0, 1, 7, 30, 80, 140, 200]), st.integers(0, 60), st.booleans())
def test_any_frame_renders_on_every_page_at_any_size(any_frame, width, height, ascii_only):
    chosen = [{"pid": each.pid} for each in any_frame.processes] + [
        {"gpu_index": each.index} for each in any_frame.gpus
    ]
    for page, view in itertools.product([None, *HOST_PAGES], chosen or [{}]):
        rows = screen_rows(any_frame, any_frame, page=page, width=width, height=height, ascii_only=ascii_only, **view)
        assert len(rows) == height
        for text in ("".join(text for text, _ in spans) for spans in rows):
            assert cell_len(text) == width and text.isprintable() and (text.isascii() or not ascii_only)


@given(values(Frame), st.integers(40, 200))
def test_any_frame_gives_a_plain_snapshot_within_its_width(any_frame, width):
    for line in snapshot_text(any_frame, width=width).split("\n"):
        assert cell_len(line) <= width and line.isprintable()
    assert json.loads(json.dumps(snapshot_document(any_frame), allow_nan=False))["schema"] == 1


@pytest.mark.parametrize(
    ("given_text", "shown"),
    [
        ("[/data/x]", "[/data/x]"),
        ("[red]", "[red]"),
        ("\x1b[2J", "\\e[2J"),
        ("a\nb", "a\\nb"),
        ("模型", "模型"),
        ("\u202eab", "\\u202eab"),
    ],
)
def test_users_text_stays_text_and_columns_stay_aligned(given_text, shown):
    odd = process(1, user=given_text, command=("run", given_text))
    table = list(lines(frame(processes=[odd, process(2, command=("run", "x"))]))[5:7])
    assert table[0].endswith(f"run {shown}")
    assert len({cell_len(line[: line.index(" run ")]) for line in table}) == 1


def test_unknown_readings_are_never_drawn_as_zero():
    blind = gpu(memory_total_bytes=None, memory_used_bytes=None, utilization_percent=None, power_w=None)
    shown = lines(frame([blind, gpu(1)], [process(used_bytes=None), process(101, index=1)]))
    assert shown[2].split()[-5:] == ["33C", "N/A", "N/A", "N/A", "ml"]
    assert shown[7].split()[:5] == ["100", "ml", "0", "C", "N/A"]


def test_a_column_is_left_out_only_if_no_row_has_its_figure():
    alone = lines(frame([gpu(utilization_percent=None)], [process(used_bytes=None)]))
    assert alone[1].split() == ["GPU", "Name", "Temp", "Power", "Memory", "MiB", "Owners"]
    assert alone[4].split() == ["PID", "User", "GPU", "Type", "Age", "Command"]
    assert "Fan" in lines(frame([gpu(), gpu(1, fan_percent=0)]))[1]


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX PRO 6000 Max-Q"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000 Server"),
        ("NVIDIA RTX 5000 Ada Generation Laptop GPU", "RTX 5000 Ada Laptop"),
        ("NVIDIA GeForce RTX 2080 Super with Max-Q Design", "RTX 2080 Super Max-Q"),
        ("Tesla V100-SXM2-32GB", "Tesla V100-SXM2-32GB"),
        ("A name of which no word can go", "A name of which no word can go"),
    ],
)
def test_a_long_name_loses_whole_words_and_is_not_cut(name, short):
    sizes = {"memory_total_bytes": 200 * GIB, "memory_used_bytes": 100 * GIB, "power_limit_w": 1200.0}
    shown = lines(frame([gpu(name=name, fan_percent=30, pstate=0, **sizes)]))[2]
    assert f" 0 {short} " in " ".join(shown.split()) and " 102400/204800 " in shown


def test_a_process_that_only_draws_is_not_offered_the_hook():
    def offered(kind):
        return any(
            "tuiwatch run" in line for line in lines(frame(processes=[process(gpus=(GpuUse(0, GIB, 0, kind),))]))
        )

    assert offered("C") and offered("C+G") and not offered("G")


def test_columns_hold_with_large_power_limits_and_lists_scroll():
    gpus = [gpu(index, power_w=80.0 * index, power_limit_w=1200.0) for index in range(16)]
    crowd = frame(gpus, [process(pid, index=pid % 16) for pid in range(1, 1001)])
    rows = [line for line in lines(crowd, width=160, height=60) if "/1200W" in line]
    assert len(rows) == 16 and len({line.index("/1200W") for line in rows}) == 1
    assert any(line.startswith("▸ 15") and "1200/1200W" in line for line in lines(crowd, gpu_index=15))
    assert any(line.startswith("▸1000") for line in lines(crowd, pid=1000))


def test_a_lost_gpu_says_so_in_its_row():
    shown = lines(frame([gpu(0), gpu(1, state="lost", error="It has fallen off the bus.")]))
    assert shown[3].split(maxsplit=2) == ["1", "A800-SXM4-80GB", "LOST It has fallen off the bus."]


def test_the_graph_labels_each_new_peak_and_draws_the_cap_with_its_headroom():
    peaks = (
        Event("peak", NOW - 50, 1, "forward", "cuda:0", GIB),
        Event("peak", NOW - 5, 2000, "eval", "cuda:0", 3 * GIB),
    )
    trail = tuple(Reading(NOW - back, "cuda:0", GIB // 2, GIB) for back in range(60, 0, -1))
    hooked = process(job=job(events=peaks, trail=trail, devices=(allocator(cap_bytes=4 * GIB),)))
    text = "\n".join(lines(frame(processes=[hooked]), page="process", pid=100))
    assert "▼ forward 1.0G, step 1" in text and "eval 3.0G, step 2000 ▼" in text
    assert "cap 4.00 GiB" in text and "1.00 GiB headroom" in text
    later = [frame(processes=[replace(hooked, job=replace(hooked.job, trail=()))], time=NOW + 99)]
    assert "◀ eval 3.0G, step 2000" in "\n".join(lines(*later))


def test_a_peak_names_its_stage_wherever_it_stands_in_a_narrow_graph():
    trail = tuple(Reading(NOW - back, "cuda:0", GIB // 2, GIB) for back in range(60, 0, -1))
    for back in range(1, 40):
        peak = Event("peak", NOW - back, 200_000, "eval", "cuda:0", 3 * GIB)
        shown = lines(frame(processes=[process(job=job(events=(peak,), trail=trail))]), width=80, height=24)
        assert any("eval 3.0G" in line and ("▼" in line or "◀" in line) for line in shown)


def test_a_snapshot_has_the_time_host_versions_and_each_jobs_panes():
    text = snapshot_text(frame(processes=[process(job=job(torch_version="2.14.1"))]))
    for part in (
        "tuiwatch 0.",
        "node-a",
        "2026-",
        "driver 580.65",
        "CUDA 13.0",
        "torch 2.14.1",
        "blocks.0-3 ×4",
        "Allocated",
    ):
        assert part in text


def test_a_snapshot_shows_what_a_process_holds_on_each_of_its_gpus():
    spread = process(gpus=(GpuUse(0, 7252 << 20), GpuUse(1, 195 << 20)))
    text = snapshot_text(frame([gpu(0), gpu(1)], [spread]))
    assert "GPU 0 7252 MiB" in text and "GPU 1 195 MiB" in text


@pytest.mark.parametrize("size", [(80, 24), (140, 30), (160, 50)])
def test_a_graph_has_room_and_its_scale_ends_at_its_highest_figure(size):
    shown = lines(
        frame(processes=[process(job=job(stages=stages(a=GIB, b=GIB, c=GIB)))]), width=size[0], height=size[1]
    )
    top = next(y for y, line in enumerate(shown) if "3.4G┤" in line)
    column = shown[top].index("┤")
    assert sum(line[column : column + 1] in ("┤", "│") for line in shown[top:]) >= 4


def test_a_narrow_layer_pane_shrinks_its_names_rather_than_cut_every_row():
    tied = layer("transformer.word_embeddings", weight("w")), layer("head", tied_to="transformer.word_embeddings")
    shown = lines(frame(processes=[process(job=job(models=(Model("Net", tied),)))]))
    assert any("embeddings" in line for line in shown) and not any(line.endswith("…") for line in shown)


def test_cropping_counts_cells_and_leaves_no_gap_after_combining_marks():
    assert crop("ที่" * 20, 12) == "ที่" * 11 + "…"


@given(values(Why), st.integers(40, 200))
def test_any_answer_to_why_is_plain_text_within_its_width(why, width):
    for line in why_text(why, width, 3, False).split("\n"):
        assert cell_len(line) <= width and line.isprintable()
