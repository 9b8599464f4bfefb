import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.commands import GIB
from support.frames import NOW, frame, gpu, job, process
from tuiwatch.render.text import plain_text
from tuiwatch.tui.controller import Actions, Controller

PROCESSES = [process(1, GIB, user="ann"), process(2, 5 * GIB, user="bob"), process(3, 2 * GIB, job=job())]
FRAME = frame([gpu(0), gpu(1)], PROCESSES)


class Monitor:
    def __init__(self):
        self.saved, self.details = [], []
        self.controller = Controller(Actions(lambda text: self.saved.append(text) or "here.txt", self.details.append))
        self.controller.show(FRAME)

    def press(self, *keys):
        for key in keys:
            assert self.controller.press(key)
        return plain_text(self.controller.rows(80, 24), 80)

    def pids(self, *keys):
        lines = self.press(*keys).splitlines()
        return [int(line[1:].split()[0]) for line in lines if line.endswith("train.py") and "│" not in line]

    def cursor(self, *keys):
        return next(line for line in self.press(*keys).splitlines() if line.startswith("▸"))[1:].split()[:2]


@pytest.fixture
def monitor():
    return Monitor()


def test_hooked_jobs_come_first_and_other_columns_sort(monitor):
    assert monitor.pids() == [3, 2, 1]
    assert monitor.pids(",", ",", ",") == [1, 2, 3]


def test_the_filter_takes_any_letter_and_escape_clears_it(monitor):
    assert "None matches" in monitor.press("/", "q", "s", " ")
    assert monitor.saved == []
    assert monitor.pids("escape", "/", *"BOB", "enter") == [2]
    assert monitor.pids("escape") == [3, 2, 1]


def test_the_cursor_stays_on_its_process_when_the_list_moves(monitor):
    assert monitor.cursor("j") == ["2", "bob"]
    monitor.controller.show(frame(processes=[process(9, 9 * GIB), *PROCESSES]))
    assert monitor.cursor() == ["2", "bob"]
    monitor.press("enter")
    monitor.controller.show(frame(processes=[process(9)]))
    assert "PID 2 has ended" in monitor.press()


def test_slow_readings_are_asked_for_only_while_a_gpu_is_open(monitor):
    assert "NVLink" in monitor.press("up", "enter")
    monitor.press("escape")
    assert monitor.details == [None, 1, None]


def test_a_paused_screen_stands_still_and_saves_what_it_shows(monitor):
    paused = monitor.press(" ")
    monitor.controller.show(frame([gpu(0, name="Later")], time=NOW + 1))
    assert monitor.press() == paused and "PAUSED" in paused
    assert "Saved here.txt" in monitor.press("s") and "Later" not in monitor.saved[0]
    assert "Later" in monitor.press(" ")


KEYS = [
    *"?hjklpst/,. eK模",
    "up",
    "down",
    "left",
    "right",
    "enter",
    "escape",
    "tab",
    "end",
    "home",
    "pagedown",
    "backspace",
]


@given(
    st.lists(st.sampled_from(KEYS) | st.sampled_from([FRAME, frame([]), frame()]) | st.integers(0, 170), max_size=40)
)
def test_no_run_of_keys_frames_and_sizes_breaks_the_screen(happenings):
    controller, width = Monitor().controller, 80
    for happening in happenings:
        if isinstance(happening, str):
            assert controller.press(happening)
        elif isinstance(happening, int):
            width = happening
        else:
            controller.show(happening)
        assert len(controller.rows(width, width // 3)) == width // 3
