import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import GIB, tuiwatch
from support.frames import NOW, allocator, frame, gpu, job, process
from support.recordings import record
from support.terminal import Terminal
from tuiwatch.commands.monitor import player
from tuiwatch.commands.monitor.player import Player
from tuiwatch.commands.monitor.state import Actions
from tuiwatch.model.job import Event, Group
from tuiwatch.recording.reader import Recording

SPIKE_AT, OOM_AT = 1234, 2000


def at(second):
    events = (Event("oom", NOW + OOM_AT, OOM_AT, "eval", "cuda:0", GIB),) * (second >= OOM_AT)
    device = allocator(recent_peak_bytes=(70 if second == SPIKE_AT else 2) * GIB)
    card = gpu(memory_used_bytes=(71 if second == SPIKE_AT else 3) * GIB)
    return frame([card], [process(job=job(step=second, devices=(device,), events=events))], NOW + second)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return record(tmp_path_factory.mktemp("long"), map(at, range(2400)))


def replaying(path):
    recording = Recording(path)
    return Player([recording], recording.frame_at(0), playing=False, title="REPLAY")


def test_keys_step_seek_and_jump(path):
    player = replaying(path)

    def step_after(keys):
        for key in keys:
            player.press(key)
        return player.shown()[0].processes[0].job.step

    assert [step_after(keys) for keys in ("]]", "[", "}}", "{", "5", "O", "G", "N", "g", "F")] == [
        2,
        1,
        121,
        61,
        1199,
        OOM_AT,
        2399,
        OOM_AT,
        0,
        OOM_AT,
    ]
    assert player.press("O").message == "No later OOM."


def test_zooming_out_never_hides_a_spike(path):
    player = replaying(path)
    player.press("G")
    for columns in (41, 5, 2):
        player.press("-")
        shown, history = player.shown()
        points = history.memory(shown.processes[0], "cuda:0", 200)
        assert len(points) <= columns and max(point.allocated_bytes for point in points) == 70 * GIB
        assert max(point.used_bytes for point in history.gpu(0, 200)) == 71 * GIB


@pytest.mark.parametrize("live", [False, True])
def test_no_key_breaks_a_replay_or_a_rewound_monitor(monitor, path, live):
    chance, keys = random.Random(0), [*"[]{}gGnNPOF<>-+= m0379lpfteuKxs/?", "enter", "escape", "escape"]
    screens = monitor(at(0), **({"rewind": player.Rewind()} if live else {"player": replaying(path)}))
    for second in range(0, 600, 30):
        screens.burst(*chance.choices(keys, k=6))
        assert "tuiwatch" in screens.show(at(second))


def test_the_live_monitor_scrolls_back_within_bounded_memory_and_returns(monitor, monkeypatch):
    monkeypatch.setattr(player, "KEPT_BYTES", 6000)
    past, sent = player.Rewind(), []
    screens = monitor(*map(at, range(600)), actions=Actions(send_signal=sent.append), rewind=past, size=(160, 40))

    def after(keys):
        return screens.press(*keys)

    assert NOW < past.start < NOW + 540
    assert "step 538" in after("{[") and "HISTORY" in after("")
    assert "This is the past" in after("K")
    screens.show(at(600))
    assert "step 600" in after("G") and "HISTORY" not in after("")


def test_replay_plays_jumps_and_saves_that_moment(path, tmp_path):
    with Terminal("replay", Path(path).parent, cwd=tmp_path, size=(120, 30)) as terminal:
        terminal.wait_for(lambda text: re.search(r"REPLAY.* [2-9]\.0s/", text))
        terminal.press("O")
        terminal.wait_for("Here: OOM of PID 100")
        terminal.press("s")
        terminal.wait_for("Saved")
        terminal.press("q")
        assert terminal.wait_for_exit() == 0
    assert f"step {OOM_AT}" in next(tmp_path.glob("tuiwatch-*.txt")).read_text()


def test_the_monitor_records_while_it_watches(machine, tmp_path):
    with Terminal("--record", tmp_path / "r", env=machine("titanx4").env()) as terminal:
        terminal.wait_for("19691")
        terminal.press("q")
        assert terminal.wait_for_exit() == 0
    replayed = tuiwatch("replay", tmp_path / "r")
    assert "7252 MiB" in replayed.stdout and replayed.stderr == ""


def test_the_demo_says_that_it_is_simulated_and_needs_no_torch_and_no_driver():
    with Terminal("demo") as terminal:
        terminal.wait_for(lambda text: "DEMO, simulated" in text and "in the loss after lm_head ▼" in text)
        terminal.press("w")
        terminal.wait_for("train.py:")
    source = "import sys; from tuiwatch.cli.main import main; main(['demo'])"
    source += "; assert not {'torch', 'pynvml'} & set(sys.modules)"
    assert "made on a simulator" in subprocess.check_output([sys.executable, "-c", source], text=True)


def test_a_recording_of_format_version_1_still_opens_whole():
    [path] = (Path(__file__).parents[2] / "recording/version-1").glob("*.gz")
    recording = Recording(str(path))
    frames = list(recording.frames())
    assert (len(frames), recording.skipped, recording.header.host) == (90, [], "node-a")
    trained = next(each.job for each in frames[-1].processes if each.command[-1] == "examples/train.py")
    assert trained.models[0].parameters == 134_404_608 and {each.name for each in trained.stages} >= {
        "eval",
        "backward",
    }
    assert {"peak", "oom", "finding"} <= {moment.kind for moment in recording.moments()}
    assert "finetune.py" in tuiwatch("report", path.parent).stdout


def test_a_jump_selects_the_process_whose_event_it_is():
    with Terminal("demo") as terminal:
        terminal.wait_for("DEMO")
        terminal.press("O", "p")
        terminal.wait_for("Out of memory, cuda:0")


def test_a_recorded_jobs_ranks_open(tmp_path):
    ranks = [process(100 + n, rank=n, group=Group("a", 2)) for n in range(2)]
    record(tmp_path, [frame(processes=ranks, time=NOW + second) for second in range(3)])
    with Terminal("replay", tmp_path) as terminal:
        terminal.wait_for("r opens the ranks")
        terminal.press("r")
        assert "REPLAY" in terminal.wait_for("holds most")
        terminal.press("g", "]")
        terminal.wait_for(lambda text: "paused" in text and "1.0s/2.0s" in text and "holds most" in text)
