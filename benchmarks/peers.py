"""tuiwatch beside nvitop and gpustat, in one run on the simulator's busy machine: make bench"""

import argparse
import fcntl
import os
import re
import select
import struct
import subprocess
import sys
import tempfile
import termios
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import psutil

from gpusim import Machine

BIN = Path(sys.executable).parent
LIVE = {"tuiwatch": [], "nvitop": ["--interval", "1", "-m", "full"], "gpustat": ["-i", "1", "-cup"]}
ONCE = {"tuiwatch": ["snapshot"], "nvitop": ["-1"], "gpustat": ["-cup"]}
SETTLE_S = 4
TURNS, LIVE_TURNS = 31, 3


class Watched:
    """A monitor in a 160×50 terminal."""

    def __init__(self, stack, name, env):
        self.terminal, own = os.openpty()
        fcntl.ioctl(own, termios.TIOCSWINSZ, struct.pack("4H", 50, 160, 0, 0))
        began = time.monotonic()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), own)
        self.process = stack.enter_context(
            subprocess.Popen([BIN / name, *LIVE[name]], env=env, start_new_session=True, **streams)
        )
        stack.callback(os.close, self.terminal)
        stack.callback(self.process.kill)
        os.close(own)
        seen = b""
        while b"A800" not in seen:
            seen += self.read()
        self.first_frame_s = time.monotonic() - began

    def read(self):
        """A program that asks the terminal something waits for seconds if no answer comes."""
        data = os.read(self.terminal, 1 << 16)
        for question in re.findall(rb"\x1b\[(?:6n|0?c)", data):
            os.write(self.terminal, b"\x1b[1;1R" if question.endswith(b"n") else b"\x1b[?62c")
        return data

    def drain(self, seconds):
        """Returns how many bytes came."""
        count, end = 0, time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            if select.select([self.terminal], [], [], left)[0]:
                count += len(self.read())
        return count


def cpu_s(process):
    """The process's own clock counts nanoseconds, where /proc's ticks of 10 ms would be a twentieth of the result."""
    times = process.cpu_times()
    return time.clock_gettime(~process.pid << 3 | 2) + times.children_user + times.children_system


def live(name, env, seconds):
    with ExitStack() as stack:
        monitor = Watched(stack, name, env)
        monitor.drain(SETTLE_S)
        process = psutil.Process(monitor.process.pid)
        before_s = cpu_s(process)
        sent = monitor.drain(seconds)
        return (
            100 * (cpu_s(process) - before_s) / seconds,
            sent / seconds,
            process.memory_info().rss / 2**20,
        )


def first_frame_s(name, env):
    with ExitStack() as stack:
        return Watched(stack, name, env).first_frame_s


def snapshot_s(name, env):
    began = time.monotonic()
    subprocess.run([BIN / name, *ONCE[name]], env=env, stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - began


def populate(stack, machine, count):
    sleepers = [stack.enter_context(subprocess.Popen(["cat"], stdin=subprocess.PIPE)) for _ in range(count)]
    for index in range(8):
        machine.set(f"gpu {index}", "processes", ", ".join(f"{each.pid} C 1500 40" for each in sleepers[index::8]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20, help="of each live measurement")
    seconds, figures = parser.parse_args().seconds, {}
    with tempfile.TemporaryDirectory() as scratch:
        machine = Machine("busy", Path(scratch))
        env = machine.env() | {"TERM": "xterm-256color", "LANG": "C.UTF-8", "TUIWATCH_DIR": f"{scratch}/sockets"}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        with ExitStack() as stack:
            populate(stack, machine, 32)
            for title, measure in (("One snapshot, s", snapshot_s), ("First frame, s", first_frame_s)):
                turns = [[measure(name, env) for name in LIVE] for _ in range(TURNS)]
                figures[title] = [median(column) for column in zip(*turns, strict=True)]
            turns = [[live(name, env, seconds) for name in LIVE] for _ in range(LIVE_TURNS)]
            medians = (map(median, zip(*own, strict=True)) for own in zip(*turns, strict=True))
            columns = zip(*medians, strict=True)
            figures |= dict(zip(("CPU %, 32 processes", "Terminal bytes a second", "RSS, MiB"), columns, strict=True))
        with ExitStack() as stack:
            populate(stack, machine, 320)
            turns = [[live(name, env, seconds)[0] for name in LIVE] for _ in range(LIVE_TURNS)]
            figures["CPU %, 320 processes"] = [median(column) for column in zip(*turns, strict=True)]
            figures["The same, just started"] = turns[0]
    print(f"{'':26}{''.join(f'{name:>10}' for name in LIVE)}  × nvitop")
    for title, values in figures.items():
        print(f"{title:26}{''.join(f'{value:10.2f}' for value in values)}{values[0] / values[1]:10.3f}")


if __name__ == "__main__":
    main()
