import os
import pwd
import sys
import time

import psutil
import pytest

from support.commands import MIB, eventually
from tuiwatch.collect.host import processes
from tuiwatch.collect.host.processes import HostReader
from tuiwatch.system import procfs

WAIT = "import sys; sys.stdin.read()"


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A sample leaves out what /proc has not given in time, which on a busy machine can be anything."""
    for name in ("_FIRST_WAIT_S", "_LATER_WAIT_S"):
        monkeypatch.setattr(processes, name, 10)


@pytest.fixture
def on_gpu(node, spawn):
    def start(source=WAIT, *arguments):
        process = spawn([sys.executable, "-c", f"print(flush=True)\n{source}", *arguments], stdin=-1, stdout=-1)
        process.stdout.readline()
        node.set("gpu 0", "processes", f"{process.pid} C 100")
        return process

    return start


@pytest.fixture
def made_up_proc(tmp_path, monkeypatch):
    """A /proc of the test's own, for what cannot be arranged in the real one."""
    root = tmp_path / "proc"
    root.mkdir()
    (root / "stat").write_text("cpu 1 0 1 8 0 0 0 0\nbtime 1000\n")
    monkeypatch.setattr(procfs, "ROOT", str(root))

    def write(pid, command, *, name="python", start_ticks=0, cpu_ticks=0):
        directory = root / str(pid)
        directory.mkdir(exist_ok=True)
        (directory / "stat").write_text(f"{pid} ({name}) S{' 0' * 10} {cpu_ticks}{' 0' * 7} {start_ticks} 0 5 0 0 0 0")
        if command is not None:
            (directory / "cmdline").write_text(command + "\0")
        return directory

    return write


def test_a_process_is_described_as_psutil_describes_it(on_gpu, watch):
    process = on_gpu()
    frame = watch().sample()
    row, expected = frame.process(process.pid), psutil.Process(process.pid)
    assert (row.user, list(row.command)) == (expected.username(), expected.cmdline())
    assert row.started == pytest.approx(expected.create_time(), abs=2)
    assert row.rss_bytes == pytest.approx(expected.memory_info().rss, abs=4 * MIB)
    assert frame.host.ram_total_bytes == psutil.virtual_memory().total


def test_cpu_use_is_unknown_until_there_are_two_readings(on_gpu, watch):
    process = on_gpu("while True: pass")
    collector = watch()
    first = collector.sample()
    assert (first.host.cpu_percent, first.process(process.pid).cpu_percent) == (None, None)
    frame = collector.until(lambda frame: frame.host.cpu_percent and frame.process(process.pid).cpu_percent)
    assert frame.host.cpu_percent <= 100


def test_awkward_arguments_stay_text_and_secrets_are_masked(on_gpu, watch):
    process = on_gpu(WAIT, b"caf\xe9", "[red]\x1b[2J\n模型", "", "--api-key", "hunter2")
    command = watch().sample().process(process.pid).command
    assert command[3:] == ("caf\ufffd", "[red]\x1b[2J\n模型", "", "--api-key", "***")


def test_a_process_that_has_ended_keeps_what_is_known(on_gpu, watch):
    process = on_gpu()
    collector = watch()
    before = collector.sample().process(process.pid)
    process.kill()
    process.wait()
    row = collector.sample().process(process.pid)
    assert (row.user, row.command, row.used_bytes, row.rss_bytes) == (before.user, before.command, 100 * MIB, None)


def test_a_pid_that_is_not_in_proc_keeps_its_row(node, watch):
    node.set("gpu 0", "processes", "5000001 C 100")
    collector = watch()
    (row,) = collector.sample().processes
    assert (row.user, row.command, row.started, row.used_bytes) == (None, (), None, 100 * MIB)
    assert collector.sample().processes[0] is row


def test_a_user_without_a_name_is_shown_by_number(on_gpu, watch, monkeypatch):
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    process = on_gpu()
    assert watch().sample().process(process.pid).user == str(os.geteuid())


def test_a_changed_command_line_is_noticed(on_gpu, watch):
    process = on_gpu("import os; input(); os.execvp('sleep', ['sleep', '600'])")
    collector = watch()
    collector.sample()
    process.stdin.write(b"\n")
    process.stdin.flush()
    collector.until(lambda frame: frame.process(process.pid).command == ("sleep", "600"))


def test_a_reused_pid_inherits_nothing(node, watch, made_up_proc):
    node.set("gpu 0", "processes", "42 C 100")
    made_up_proc(42, "first", name="a) b (c")
    collector = watch()
    assert collector.sample().process(42).command == ("first",)
    made_up_proc(42, "second", name="a) b (c", start_ticks=7 * procfs.TICKS_PER_S, cpu_ticks=900)
    row = collector.sample().process(42)
    assert (row.command, row.started, row.cpu_percent) == (("second",), 1007, None)


def test_a_command_line_that_blocks_costs_only_itself(node, watch, made_up_proc):
    node.set("gpu 0", "processes", "42 C 100, 43 C 100")
    wedged = made_up_proc(42, None) / "cmdline"
    os.mkfifo(wedged)
    made_up_proc(43, "healthy")
    collector = watch()
    began = time.monotonic()
    assert [row.command for row in collector.sample(60).processes] == [("[python]",), ("healthy",)]
    assert time.monotonic() - began < 30
    wedged.write_text("at last")
    collector.until(lambda frame: frame.process(42).command == ("at last",))


def test_many_processes_are_all_described_at_once_and_then_take_turns(node, watch, made_up_proc):
    pids = range(100, 500)
    node.set("gpu 0", "processes", ", ".join(f"{pid} C 1" for pid in pids))
    for pid in pids:
        made_up_proc(pid, f"worker {pid}")
    collector = watch()
    assert all(row.command == (f"worker {row.pid}",) and row.rss_bytes for row in collector.sample().processes)
    eventually(lambda: all(row.cpu_percent == 0 for row in collector.sample().processes))


def test_a_host_with_no_memory_available_has_all_of_it_used(tmp_path, monkeypatch):
    (tmp_path / "meminfo").write_text("MemTotal:  4 kB\nMemAvailable:  0 kB\n")
    monkeypatch.setattr(procfs, "ROOT", str(tmp_path))
    assert HostReader().read().ram_used_bytes == 4096


def test_a_stat_file_that_is_kept_open_follows_its_process_and_is_closed(spawn):
    def open_files():
        return [each.path for each in psutil.Process().open_files() if f"/proc/{process.pid}/" in each.path]

    process, stats = spawn(["sleep", "60"]), procfs.OpenStats()
    assert stats.read(process.pid).start_ticks == procfs.stat(process.pid).start_ticks and len(open_files()) == 1
    stats.keep_only([])
    assert open_files() == [] and stats.read(process.pid)
    process.kill()
    process.wait()
    assert stats.read(process.pid) is None and open_files() == []
