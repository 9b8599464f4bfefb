"""Size and speed of recordings: PYTHONPATH=tests python benchmarks/recording_scale.py

The frames are made up, with readings as noisy as a real node's; the files are real.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from support.recordings import busy_frames, record
from tuiwatch.model.recording import Header
from tuiwatch.recording.reader import Recording

HOUR_S = 3600


def timed(action):
    began = time.perf_counter()
    result = action()
    return time.perf_counter() - began, result


def report(directory):
    """Wall time and the most RSS of the real command."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "tuiwatch", "report", directory], stdout=subprocess.DEVNULL)
    time.sleep(0.05)
    rss_kib = 0
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text()
        rss_kib = int(status.partition("VmHWM:")[2].split()[0]) if "VmHWM:" in status else rss_kib
        time.sleep(0.005)
    assert process.returncode == 0
    return time.perf_counter() - began, rss_kib


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, default=24, help="of the long recording")
    hours = parser.parse_args().hours
    with tempfile.TemporaryDirectory() as scratch:
        long, short, nodes = (Path(scratch, name) for name in ("long", "short", "nodes"))
        path = record(long, busy_frames(int(hours * HOUR_S)))
        megabytes = sum(map(os.path.getsize, long.iterdir())) / 1e6 * 24 / hours
        open_s, recording = timed(lambda: Recording(path))
        times = [random.Random(seed).uniform(recording.start, recording.end) for seed in range(40)]
        seeks_s = [timed(lambda at=at: recording.frame_at(at))[0] for at in times]
        print(f"a day takes {megabytes:.1f} MB, from {hours:g} h; it opens in {open_s * 1e3:.0f} ms")
        print(f"a seek takes {median(seeks_s) * 1e3:.0f} ms, and at most {max(seeks_s) * 1e3:.0f} ms")

        record(short, busy_frames(int(hours * HOUR_S / 10)))
        print(f"ten times the length takes {report(long)[1] / report(short)[1]:.2f} times the RSS to report")

        one = Path(record(nodes, busy_frames(HOUR_S), Header("node-0")))
        for own in list(nodes.iterdir()):
            for number in range(1, 16):
                shutil.copy(own, one.with_name(own.name.replace("node-0", f"node-{number}")))
        print(f"a report over 16 nodes × 1 hour takes {report(nodes)[0]:.1f} s")


if __name__ == "__main__":
    main()
