from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.commands import GIB
from support.frames import NOW, frame, gpu, job, mixture, process, values
from support.monitor import Monitor
from tuiwatch.collect.host.inspection import Environment, ProcessTree, TreeProcess
from tuiwatch.commands.monitor.state import Actions
from tuiwatch.model.frame import GpuUse
from tuiwatch.model.layers import Model

PROCESSES = [
    process(1, GIB, user="ann"),
    process(2, 5 * GIB, user="bob"),
    process(3, 2 * GIB, job=job(models=(mixture(),))),
]
FRAME = frame([gpu(0), gpu(1)], PROCESSES)


class Local(Monitor):
    def __init__(self, first=FRAME, **options):
        self.details = []
        actions = Actions(
            self.details.append,
            lambda targets: ProcessTree(tuple(TreeProcess(each.pid, each.pid - 1) for each in targets)),
            lambda _: Environment((("RANK", "\x1b[2J"),)),
            lambda *_: None,
        )
        super().__init__(first, actions=actions, **options)

    def pids(self, *keys):
        lines = self.press(*keys).splitlines()
        return [int(line[1:].split()[0]) for line in lines if line.endswith("train.py") and "│" not in line]

    def cursor(self, *keys):
        return next(line for line in self.press(*keys).splitlines() if line.startswith("▸"))[1:].split()[:2]


@pytest.fixture
def monitor():
    with Local() as local:
        yield local


def test_hooked_jobs_come_first_and_other_columns_sort(monitor):
    assert monitor.pids() == [3, 2, 1]
    assert monitor.pids(",", ",", ",") == [1, 2, 3]


def test_the_filter_takes_any_letter_and_escape_clears_it(monitor):
    assert "None matches" in monitor.press("/", "q", "s", "space")
    assert monitor.saved == []
    assert monitor.pids("escape", "/", *"BOB", "enter") == [2]
    assert monitor.pids("escape") == [3, 2, 1]


def test_the_cursor_stays_on_its_process_when_the_list_moves(monitor):
    assert monitor.cursor("j") == ["2", "bob"]
    monitor.show(frame(processes=[process(9, 9 * GIB), *PROCESSES]))
    assert monitor.cursor() == ["2", "bob"]
    monitor.press("enter")
    monitor.show(frame(processes=[process(9)]))
    for key in ("enter", "e", "l", "p", "K"):
        assert "PID 2 has ended" in monitor.press(key)


def test_a_gpus_details_say_who_is_on_it_with_their_share_of_it(monitor):
    both = process(4, user="eve", gpus=(GpuUse(0, 7 * GIB), GpuUse(1, 3 * GIB)))
    monitor.show(frame(FRAME.gpus, [*PROCESSES, both]))
    text = monitor.press("tab", "down", "enter")
    assert "Processes on GPU 1" in text and "bob" not in text
    assert next(line for line in text.splitlines() if "eve" in line)[1:].split()[:5] == ["4", "eve", "1", "C", "3072"]


def test_an_environment_is_read_on_request_and_stays_text(monitor):
    monitor.press("e")
    monitor.wait_for("RANK=\\e[2J")


def test_a_pages_own_key_closes_it_and_another_pages_key_takes_its_place(monitor):
    first = monitor.press("down", "up")
    assert "Peaks by stage" in monitor.press("l", "p") and monitor.press("escape") == first
    assert "this help" in monitor.press("?", "pagedown") and monitor.press("?") == first


def test_the_tree_keeps_the_columns_of_activations_at_80_columns_when_it_is_open(monitor):
    sized = {"kept_bytes": GIB, "transient_bytes": GIB, "gradient_bytes": GIB, "optimizer_bytes": GIB}
    model = replace(mixture(), layers=tuple(replace(each, **sized) for each in mixture().layers))
    monitor.show(frame(processes=[process(job=job(models=(model,)))]))
    for keys in (["l"], ["down", "enter"]):
        assert {"Kept", "Transient"} <= set(monitor.press(*keys).split())


def test_a_click_selects_a_layer_and_a_double_click_opens_it(monitor):
    monitor.press("l")
    assert "▸+ layers.0-3" in monitor.click("+ layers.0-3") and "+ layers.2" not in monitor.text
    assert "+ layers.2" in monitor.click("+ layers.0-3", times=2)


def test_slow_readings_are_asked_for_only_while_a_gpu_is_open(monitor):
    assert "Processes on GPU 1" in monitor.press("up", "enter")
    monitor.press("escape")
    assert monitor.details == [1, None]


def test_a_paused_screen_stands_still_and_saves_what_it_shows(monitor):
    paused = monitor.press("space")
    monitor.show(frame([gpu(0, name="Later")], time=NOW + 1))
    assert monitor.press() == paused and "PAUSED" in paused
    assert "Saved here.txt" in monitor.press("s") and "Later" not in monitor.saved[0]
    assert "Later" in monitor.press("space")


def test_the_tree_opens_from_a_range_to_a_tensor_and_closes_again(monitor):
    assert monitor.cursor("l", "down") == ["+", "layers.0-3"]
    assert "experts.0-7 ×8" in monitor.press("enter", "down", "right", "down", "down", "down", "right")
    assert monitor.cursor(*["right"] * 6) == ["gate.weight", "cuda:0"]
    assert "layers.0.mlp.experts.0.gate.weight  1024×1024" in monitor.press()
    assert monitor.cursor("left") == ["-", "experts.0"]
    assert monitor.cursor(*["left"] * 12) == ["+", "layers.0-3"]


@pytest.mark.parametrize(
    ("search", "found"), [("Q.BIAS", "q.bias"), ("2.mlp.experts.5.up", "up.weight"), ("inv", "inv_freq")]
)
def test_the_trees_filter_finds_what_is_closed_and_leaves_the_processes_alone(monitor, search, found):
    before = monitor.press("l", "down", "enter")
    text = monitor.press("/", *search, "enter")
    assert found in text and "embed" not in text and "Matching" in text
    assert monitor.press("escape") == before
    assert "None matches" in monitor.press("/", *"zz", "enter")
    text = monitor.press("escape", "/", *"!layers", "enter")
    assert " embed " in text and "+ layers" not in text and "None matches" not in text
    assert monitor.pids("l") == [3, 2, 1]


def test_the_tree_sorts_by_size_and_back(monitor):
    assert monitor.cursor("l", ".", "home") == ["+", "layers.0-3"]
    assert monitor.cursor(",", "home") == ["+", "embed"]


def test_a_long_tree_keeps_its_heading_columns_and_cursor_as_it_scrolls_and_changes(monitor):
    monitor.show(frame(processes=[process(job=job(models=(mixture(60, 266),)))]))
    lines = monitor.press("l", "down", "enter").splitlines()
    place = next(place for place, line in enumerate(lines) if "Params" in line)
    cursor = monitor.cursor("pagedown", "pagedown")
    assert int(cursor[1].removeprefix("layers.")) > 15
    monitor.show(frame(processes=[process(job=job(models=(mixture(60, 266),)))]))
    assert monitor.cursor() == cursor
    text = monitor.press("end")
    assert lines[place][:-1] in text and "Total" in text


@settings(max_examples=15)
@given(
    st.lists(values(Model) | st.just(mixture()), min_size=1, max_size=2),
    st.lists(st.sampled_from([*"/,.ae1", "enter", "right", "right", "left", "down", "up", "end", "backspace"])),
    st.integers(1, 170),
)
def test_no_run_of_keys_breaks_the_tree_of_any_model(models, keys, width):
    with Local(frame(processes=[process(job=job(models=tuple(models)))]), size=(width, 1 + width // 3)) as monitor:
        for key in ("l", *keys):
            assert monitor.burst(key).replace("\n", "").isprintable()
