from dataclasses import replace

import pytest

from support.commands import GIB, MIB
from support.frames import allocator, frame, job, layer, mixture, oom, process, stages, weight
from support.monitor import Monitor
from tuiwatch.analysis.layers import peak_place
from tuiwatch.commands.monitor.state import Actions
from tuiwatch.model.ending import Ending
from tuiwatch.model.job import Circumstances
from tuiwatch.model.layers import MeasuredHigh, Model
from tuiwatch.render.panes.layer_map import layer_strips
from tuiwatch.render.panes.layers import layers_page
from tuiwatch.render.panes.peaks import headline
from tuiwatch.render.text import plain_text, row_width
from tuiwatch.wire.jobs import Reply

LAYERS = (
    layer("embed", weight("w", bytes=GIB)),
    layer("norm", weight("w", (8,))),
    layer("head", weight("w", bytes=GIB)),
)
IN_HEAD = MeasuredHigh("cuda:0", "eval", 4 * GIB, 30, "head", added_bytes={"head": 2 * GIB})


def measured(*highs, peak_bytes=4 * GIB, **fields):
    devices = (allocator(peak_allocated_bytes=peak_bytes),)
    return job(models=(Model("Net", LAYERS, highs=highs),), devices=devices, **fields)


def lines(shown, width=92, height=9):
    return plain_text(layer_strips(shown, width, height), width).splitlines()


def test_widths_follow_the_memory_and_the_higher_stage_marks_its_layer():
    shown = measured(replace(IN_HEAD, stage="backward", bytes=3 * GIB), IN_HEAD)
    _, marks, strip, names, _ = lines(shown)
    assert strip == "cuda:0 " + "▓" * 19 + " " + "▓" * 20 + "▇" * 40 + " 4096"
    assert names.index("└head 3072") == 27 and "norm" not in names
    assert marks.index("▼") == 57 and "in eval, in head" in marks and "%" not in marks
    assert peak_place(shown, "cuda:0") == ("eval", "in head")


def test_a_high_below_the_peak_is_not_called_the_peak():
    shown = measured(IN_HEAD, peak_bytes=8 * GIB, stages=stages(generate=8 * GIB))
    text = "\n".join(lines(shown))
    assert "high of step 30" in text and "50% of cuda:0's peak" in text and "in generate, which was not" in text
    assert peak_place(shown, "cuda:0") is None


def test_an_unknown_layer_gets_no_marker():
    shown = measured(replace(IN_HEAD, layer=None))
    assert "at an unknown layer" in lines(shown)[1] and "▼" not in "".join(lines(shown))
    assert peak_place(shown, "cuda:0") is None


def test_an_oom_is_marked_at_the_layer_that_holds_its_module():
    event = oom()
    event = replace(event, oom=replace(event.oom, circumstances=Circumstances(module="embed.inner")))
    assert lines(measured(events=(event,)))[1].index("× OOM in embed") == 27


@pytest.mark.parametrize("devices", [1, 6, 40])
def test_the_map_fits_any_room(devices):
    layers = tuple(layer(f"h.{n}", weight("w", device=f"cuda:{n * devices // 240}")) for n in range(240))
    shown = job(models=(Model("Deep", layers, highs=(replace(IN_HEAD, layer="h.2", added_bytes={"h.2": MIB}),)),))
    for width in (20, 80, 200):
        for height in range(4, 24):
            rows = layer_strips(shown, width, height)
            assert 2 < len(rows) <= height and max(map(row_width, rows)) <= width
            assert "▼" in plain_text(rows, width)
    assert layer_strips(job(models=()), 80, 9) == []


@pytest.mark.parametrize("readonly", [False, True])
def test_opening_the_page_asks_once_unless_readonly_and_arrows_zoom(readonly):
    asked = []
    actions = Actions(ask_layers=lambda pid, take: asked.append(pid) or take(Reply()) or (lambda: None))
    with Monitor(frame(processes=[process(job=job(models=(mixture(),)))]), actions=actions, readonly=readonly) as ui:
        assert "Layer map, Mixture" in ui.press("l")
        assert "Inside layers.0-3" in ui.press("down", "right")
        assert "Inside layers.0," in ui.press("right", "right") and "└mlp" in ui.text
        assert "Inside" not in ui.press("left", "left", "left")
    assert asked == ([] if readonly else [100])


@pytest.mark.parametrize(("top", "place"), [("eval", " in head"), ("optimizer", "")])
def test_the_headline_names_a_layer_only_if_it_was_measured_in_the_stage_of_the_peak(top, place):
    peaks = stages(**{"eval": 4 * GIB, top: 4 * GIB + 8 * MIB})
    shown = measured(IN_HEAD, peak_bytes=4 * GIB + 8 * MIB, stages=peaks, step=40)
    assert f"{top} sets the peak, 4.01 GiB{place}." in plain_text(headline(shown, shown.devices[0], 90), 90)


def test_a_job_that_has_ended_is_told_to_measure_from_the_start():
    assert "tuiwatch run --layers measures them." in plain_text(layers_page(measured(ending=Ending(0)), 80), 80)
