"""The overview of a shared server, by keys and by mouse."""

import re
from dataclasses import replace

import pytest

from support.commands import GIB, MIB
from support.frames import NOW, allocator, frame, gpu, job, process
from support.monitor import screen_text
from tuiwatch.commands.monitor.state import Actions

COMMAND = ("python", "train.py", *(f"--option-{n}=value" for n in range(12)), "--the-end")
PROCESSES = [
    process(1000 + n, (40 - n) * 100 * MIB, n % 8, user=("ann", "anna", "bob")[n % 3], cpu_percent=n, command=COMMAND)
    for n in range(30)
]
CROWD = frame(map(gpu, range(8)), PROCESSES)


def pids(text):
    return [int(pid) for pid in re.findall(r"(?m)^[ ▸●]+(1\d\d\d) ", text)]


def cursor(text):
    return int(re.search(r"(?m)^▸[ ●]*(\d+)", text)[1])


@pytest.fixture
def crowd(monitor):
    return monitor(CROWD, actions=Actions(send_signal=print))


def test_the_rows_go_to_processes_unless_a_hooked_job_has_something_to_show(crowd):
    assert len(pids(crowd.text)) == 11 and "GPU memory of" not in crowd.text
    text = crowd.show(replace(CROWD, processes=(*PROCESSES, process(1999, job=job()))))
    assert len(pids(text)) == 5 and "Memory, cuda:0" in text


def test_a_flat_graph_stays_small_and_a_wider_screen_never_shows_less_of_a_command():
    alone = frame(processes=PROCESSES[:1])
    assert (
        sum("┤" in line or line.startswith("     │") for line in screen_text(alone, width=160, height=14).split("\n"))
        == 4
    )
    hooked = replace(CROWD, processes=(replace(PROCESSES[0], job=job()), *PROCESSES[1:]))
    for shown in (CROWD, hooked):
        rows = (
            re.search(r"▸.*?((python )?train.*)", screen_text(shown, width=each, height=50))[1]
            for each in range(120, 200)
        )
        lengths = [len(row) for row in rows]
        assert lengths == sorted(lengths)


def test_a_page_key_moves_one_page(crowd):
    places = [re.search(r"(\d+-\d+) of 30", crowd.press(key))[1] for key in ("pagedown", "pagedown", "pageup", "home")]
    assert places == ["12-22", "20-30", "9-19", "1-11"]
    assert cursor(crowd.press("down", "pagedown")) == 1012


def test_a_sort_shows_the_top_and_can_be_reversed(crowd):
    text = crowd.press("end", ".", ".")
    assert "1-11 of 30" in text and pids(text)[:2] == [1029, 1028] and cursor(text) == 1029
    assert pids(text := crowd.press("end", "R"))[:2] == [1000, 1001] and "reversed" in text


def test_commands_scroll_sideways_to_their_end_and_back(crowd):
    first = crowd.text
    assert "--the-end" not in first and "--the-end" in crowd.burst(*["right"] * 30)
    assert crowd.lines[12].count("…") == 1
    assert crowd.burst(*["left"] * 30) == first


def test_the_arrows_still_choose_the_device_of_a_job_that_has_two(monitor):
    two = job(devices=(allocator(), allocator(device="cuda:1", gpu_index=1)))
    screens = monitor(frame([gpu(0), gpu(1)], [process(job=two, command=COMMAND)]))
    assert "Memory, cuda:1" in screens.press("right") and " train" in screens.text
    assert "Memory, cuda:1" in screens.press("shift+right") and "python train" not in screens.text


def test_x_tags_and_moves_on(crowd):
    assert cursor(text := crowd.press("x", "x")) == 1002 and text.count("●") == 2


@pytest.mark.parametrize(
    ("search", "found"),
    [
        ("gpu:3", [1003, 1011, 1019, 1027]),
        ("gpu:0-1,7 user:ann", [1000, 1009, 1015, 1024]),
        ("USER:Anna gpu:1", [1001, 1025]),
        ("gpu:3 bob", [1011]),
        ("gpu:9", []),
    ],
)
def test_the_filter_takes_gpus_and_whole_user_names(crowd, search, found):
    assert pids(crowd.burst("/", *search, "enter")) == found


def test_matches_can_be_chosen_while_the_filter_is_typed(crowd):
    assert cursor(crowd.press("/", *"gpu:3", "down")) == 1011
    assert cursor(crowd.click("1019")) == 1019 and "filter:" not in crowd.text and len(pids(crowd.text)) == 4


def test_keys_that_come_at_once_are_taken_in_order(crowd):
    text = crowd.burst("/", *"gpu:4", "backspace", "3", "enter", "j", "enter")
    assert "─ PID 1011" in text and 'with "gpu:3"' in crowd.press("escape")


def test_a_list_can_be_maximised_and_panes_hidden(crowd):
    assert len(pids(crowd.press("z"))) == 20 and "A800" not in crowd.text
    assert pids(crowd.press("tab")) == [] and "A800" in crowd.text
    assert len(pids(crowd.press("z", "D", "down"))) == 20 and cursor(crowd.press("up", "up")) == 1000
    assert "GPU memory of" in crowd.press("/", "1", "0", "0", "1", "enter") and "GPU memory of" not in crowd.press("d")


def test_the_footer_follows_the_selected_row_and_stays_beside_a_message(crowd):
    assert "K signal" in crowd.lines[-1] and "l layers" not in crowd.lines[-1]
    crowd.press("tab", "s")
    assert crowd.lines[-2] == "Saved here.txt" and "tab processes" in crowd.lines[-1] and "K " not in crowd.lines[-1]
    crowd.show(frame(processes=[process(job=job())]))
    assert "l layers" in crowd.press("tab").splitlines()[-1]


def test_a_click_selects_and_a_double_click_opens(crowd):
    assert cursor(crowd.click("1004")) == 1004 and "─ PID 1006" in crowd.click("1006", times=2)
    crowd.click("esc back")
    assert "Processes on GPU 5" in crowd.click("5 A800", times=2)


def test_a_click_on_a_heading_sorts_and_a_second_reverses(crowd):
    crowd.resize(160, 50)
    assert pids(crowd.click("CPU  "))[0] == 1029
    assert pids(crowd.click("CPU  "))[0] == 1000


def test_the_wheel_scrolls_and_new_frames_leave_the_list_there_until_a_key(crowd):
    assert "7-17 of 30" in crowd.wheel("1004", 3) and "7-17 of 30" in crowd.show(replace(CROWD, time=NOW + 1))
    assert cursor(crowd.click("1010")) == 1010
    crowd.wheel("1010", 9)
    assert cursor(crowd.press("down")) == 1011


def test_the_palette_runs_a_command_and_offers_themes(crowd):
    crowd.press("ctrl+p", *"totals")
    crowd.wait_for("Each user's totals  (u)")
    crowd.press("enter")
    crowd.wait_for("─ Users")
    for words, shown in (("theme", "Theme: choose"), ("gruvbox", "gruvbox")):
        crowd.press(*["ctrl+p"] * (words == "theme"), *words)
        crowd.wait_for(shown)
        crowd.press("enter")
    crowd.wait_for("─ Users")
    assert crowd.app.theme == "gruvbox" and "zed" in crowd.show(frame(processes=[process(user="zed")]))


def test_the_palette_survives_a_doubled_enter_and_a_screen_with_no_room(crowd):
    crowd.press("ctrl+p", *"reverse")
    crowd.wait_for("Reverse the order")
    crowd.burst("enter", "enter")
    crowd.wait_for("tuiwatch")
    crowd.resize(3, 2)
    crowd.press("ctrl+p", "pageup", "pagedown", "escape", "escape")
    assert "Processes" in crowd.resize(80, 24)


@pytest.mark.parametrize("width", [80, 160])
def test_load_swap_and_each_gpus_share_of_memory_are_shown(width):
    host = replace(CROWD.host, load_average=(1.5, 2.25, 130.0), swap_total_bytes=8 * GIB, swap_used_bytes=GIB)
    text = screen_text(replace(CROWD, host=host, gpus=(gpu(memory_used_bytes=60 * GIB),)), width=width)
    assert "load 1.5 2.2 130" in text and "swap 1.0G/8.0G" in text and " 75% " in text
