"""A job under `run --record` or `--notify` has the signals, output and exit status that it has under plain `run`."""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from support.commands import TUIWATCH, eventually, tuiwatch
from support.terminal import Terminal

CATCHABLE = sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
PRINTS_ITS_SIGNALS = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print(os.getpid(), flush=True)
while True:
    print(signal.sigwaitinfo(signal.valid_signals()).si_signo, flush=True)
"""
LAST = signal.SIGRTMAX


@pytest.fixture
def run(tmp_path):
    return [TUIWATCH, "run", "--notify", "true", "--record", str(tmp_path / "r"), "--metric", r"x=(\d+)"]


@pytest.fixture
def start(run, spawn):
    """Start a command that first prints its PID, in a process group of its own, as a shell does."""
    started = []

    def start(*command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        started.append(running := spawn([*run, *command], preexec_fn=os.setpgrp, **pipes))
        return running, psutil.Process(int(running.stdout.readline()))

    yield start
    for running in started:
        with suppress(ProcessLookupError):
            os.killpg(running.pid, signal.SIGKILL)
        running.stdin.close()
        running.stdout.close()


@pytest.fixture
def printer(start):
    running, job = start(sys.executable, "-c", PRINTS_ITS_SIGNALS)
    lines = queue.SimpleQueue()

    def read():
        with suppress(ValueError, OSError):
            for line in running.stdout:
                lines.put(int(line))

    threading.Thread(target=read, daemon=True).start()
    return running, job, lambda: lines.get(timeout=30)


def has_taken_its_signals(pid):
    """Until then, the kernel merges a second signal of the same kind with the first."""
    return f"ShdPnd:\t{0:016}" in Path(f"/proc/{pid}/status").read_text()


def is_stopped(pid):
    return psutil.Process(pid).status() == psutil.STATUS_STOPPED


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_every_signal_comes_once(printer, send):
    running, _, next_signal = printer
    # SIGCONT and the signals that stop a process discard each other while they wait.
    for numbers in ([each for each in CATCHABLE if each != signal.SIGCONT], [signal.SIGCONT]):
        for number in numbers:
            send(running.pid, number)
        assert sorted(next_signal() for _ in numbers) == numbers
    running.send_signal(LAST)
    assert next_signal() == LAST


def test_signals_in_a_row_all_come_however_each_was_addressed(printer):
    running, job, next_signal = printer

    children = psutil.Process(running.pid).children()
    same_group = [each.pid for each in children if os.getpgid(each.pid) == running.pid]

    def one_by_one(pid, number):
        for process in (psutil.Process(pid), *psutil.Process(pid).children(recursive=True)):
            process.send_signal(number)

    for send in (os.killpg, os.kill, os.kill, os.killpg, os.killpg, one_by_one, os.kill):
        send(running.pid, signal.SIGTERM)
        assert next_signal() == signal.SIGTERM
        eventually(lambda: all(map(has_taken_its_signals, (running.pid, *same_group))))
    for send in (os.kill, os.killpg) * 10:
        send(running.pid, signal.SIGRTMIN)
    running.send_signal(LAST)
    assert [next_signal() for _ in range(21)] == [signal.SIGRTMIN] * 20 + [LAST]
    assert job.is_running()


def test_a_signal_to_a_stopped_group_comes_once(printer):
    running, job, next_signal = printer
    job.suspend()
    eventually(lambda: is_stopped(running.pid))
    os.killpg(running.pid, signal.SIGTERM)
    time.sleep(1.5)  # The witness forgets a signal after a second.
    os.killpg(running.pid, signal.SIGCONT)
    running.send_signal(LAST)
    assert [next_signal() for _ in range(3)] == [signal.SIGTERM, signal.SIGCONT, LAST]


def test_tuiwatch_and_the_job_stop_and_go_on_together(start):
    running, job = start("sh", "-c", "echo $$; exec sleep 600")
    ways = [(running.pid, running.pid), (-running.pid, running.pid), (job.pid, job.pid), (running.pid, -running.pid)]
    for number in (signal.SIGTSTP, signal.SIGSTOP):
        for stopped, continued in ways:
            os.kill(stopped, number)
            assert os.WSTOPSIG(os.waitpid(running.pid, os.WUNTRACED)[1]) == number
            eventually(lambda: is_stopped(job.pid))
            os.kill(continued, signal.SIGCONT)
            eventually(lambda: job.status() == psutil.Process(running.pid).status() == psutil.STATUS_SLEEPING)
    job.suspend()
    eventually(lambda: is_stopped(running.pid))
    job.kill()
    assert running.wait(30) == -signal.SIGKILL


def test_ctrl_z_fg_and_ctrl_c_work_in_a_shell(run):
    job = "sh -c 'echo up-$0; read line; echo got-$line; exec sleep 600'"
    with Terminal(command=("bash", "--norc", "+o", "history", "-i"), size=(200, 24)) as terminal:
        terminal.press(f"{' '.join(map(repr, run[:-1]))} x=x {job}\n")
        terminal.wait_for("up-sh")
        terminal.press("\x1a")
        terminal.wait_for("Stopped")
        # Until the job has stopped too, its `read` can take what is typed for the shell.
        below = psutil.Process(terminal.process.pid).children(recursive=True)
        [reading] = [each for each in below if each.name() == "sh"]
        eventually(lambda: is_stopped(reading.pid))
        terminal.press("fg; echo status-$?\n")
        eventually(lambda: terminal.text.count("up-$0") == 3)
        terminal.press("typed\n")
        terminal.wait_for("got-typed")
        terminal.press("\x03")
        terminal.wait_for("no line of the job's output")
        terminal.press("echo status-$?\n")
        terminal.wait_for("status-130")


@pytest.mark.parametrize("number", [signal.SIGABRT, signal.SIGPIPE, signal.SIGRTMIN + 1])
def test_a_death_by_signal_is_the_exit_status(start, number):
    running, _ = start("sh", "-c", "ulimit -c 0; echo $$; exec sleep 600")
    running.send_signal(number)
    assert running.wait(30) == -number


def test_killing_tuiwatch_in_a_flood_of_output_loses_none(start):
    running, _ = start("sh", "-c", "echo $$; exec seq 200000")
    first = running.stdout.read(1000)
    running.kill()
    assert (first + running.stdout.read()).split() == [b"%d" % (n + 1) for n in range(200000)]


def test_killing_every_process_of_tuiwatch_leaves_the_job_its_stdout(start):
    running, job = start("sh", "-c", "echo $$; read line; echo $line")
    parent = psutil.Process(running.pid)
    for process in (*(each for each in parent.children() if each != job), parent):
        process.kill()
    running.stdin.write(b"still here\n")
    assert running.stdout.read() == b"still here\n"


def test_a_reader_that_leaves_ends_the_job_by_sigpipe(start):
    running, _ = start("sh", "-c", "echo $$; exec yes")
    running.stdout.close()
    assert running.wait(30) == -signal.SIGPIPE


def test_the_job_starts_with_the_signal_mask_and_descriptors_of_plain_run(run):
    command = ("sh", "-c", "grep '^Sig[IB]' /proc/self/status; ls /proc/self/fd")
    assert tuiwatch(*run[1:], *command).stdout == tuiwatch("run", *command).stdout
