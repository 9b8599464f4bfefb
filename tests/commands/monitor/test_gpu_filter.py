"""Under a filter of GPUs, every figure and every choice is about those GPUs."""

import re

import pytest

from support.commands import GIB, MIB
from support.frames import allocator, frame, gpu, job, process
from tuiwatch.commands.monitor.state import Actions
from tuiwatch.model.frame import GpuUse, OutsideCounters

GPUS = [gpu(index) for index in range(4)]
WIDE = process(501, user="ann", gpus=(GpuUse(0, 50000 * MIB, 95), GpuUse(3, 2000 * MIB, 7)))
HERE = process(502, 9000 * MIB, 3, user="bob")
AWAY = process(503, 30000 * MIB, 1, user="cy")


@pytest.fixture
def screens(monitor):
    sent = []
    actions = Actions(send_signal=lambda target, _: sent.append(target.pid))
    started = monitor(frame(GPUS, [WIDE, HERE, AWAY]), actions=actions, size=(120, 40))
    started.sent = sent
    return started


def rows(text):
    """Return the PID, GPUs and GPU memory of each listed process."""
    return re.findall(r"(50\d) +\w+ +([\d,-]+) +C +(\d+)", text)


def test_the_figures_the_order_the_totals_and_the_signal_follow_the_filter(screens):
    text = screens.burst("/", *"gpu:3", "enter")
    assert rows(text) == [("502", "3", "9000"), ("501", "3", "2000")] and "95%" not in text
    assert re.search(r"By user +bob 9000 MiB +ann 2000 MiB\n", text)
    users = screens.press("u")
    assert re.findall(r"(ann|bob|cy) +1 +(\S+) +(\d+)", users) == [("bob", "3", "9000"), ("ann", "3", "2000")]
    assert 'with "gpu:3"' in users
    screens.press("escape", "K"), screens.press("y")
    assert screens.sent == [502]
    assert rows(screens.press("escape"))[0] == ("501", "0,3", "52000")


def test_a_saved_snapshot_follows_the_filter_and_says_so(screens):
    screens.burst("/", *"gpu:3", "enter", "s")
    assert rows(screens.saved[0]) == [("502", "3", "9000"), ("501", "3", "2000")] and '"gpu:3"' in screens.saved[0]


def test_the_graph_of_all_gpus_is_not_passed_off_as_one_gpus_and_a_signal_names_them_all(screens):
    text = screens.burst("/", *"gpu:3", "enter", "down")
    assert "2000 MiB" in text and "Clear the filter" in text
    assert "PID 501  ann  GPU 0,3" in screens.press("K")


def test_a_tagged_process_that_the_filter_hides_gets_no_signal(screens):
    screens.burst("x", "x", "/", *"gpu:3", "enter")
    assert "the filter hides it" in screens.press("K")
    screens.press("y")
    assert screens.sent == [501]


def test_a_page_opened_from_a_gpu_is_about_the_largest_process_on_it(screens):
    screens.press("up")
    assert "PID 502" in screens.press("l")


@pytest.mark.parametrize(("indices", "tensors"), [((0, 3), "1024"), ((None, None), "N/A")])
@pytest.mark.parametrize("is_hooked", [False, True])
def test_tensors_are_those_on_the_chosen_gpu_or_unknown(monitor, indices, tensors, is_hooked):
    sizes = zip(indices, (40 * GIB, GIB), strict=True)
    devices = tuple(
        allocator(device=f"cuda:{n}", gpu_index=at, allocated_bytes=size) for n, (at, size) in enumerate(sizes)
    )
    source = {"job": job(devices=devices)} if is_hooked else {"outside": OutsideCounters(devices)}
    screens = monitor(frame(GPUS, [process(501, gpus=WIDE.gpus, **source)]), size=(120, 40))
    assert re.search(rf"C +2000 +{tensors} ", screens.burst("/", *"gpu:3", "enter"))
