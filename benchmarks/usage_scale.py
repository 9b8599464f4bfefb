"""Time and memory of `report --by user`: PYTHONPATH=tests python benchmarks/usage_scale.py

One made-up minute of a host with 8 GPUs and 32 processes is recorded, and then repeated with later times.
"""

import argparse
import gzip
import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
import zlib
from dataclasses import replace
from pathlib import Path

from support.commands import GIB
from support.frames import process
from support.recordings import busy_frames, record
from tuiwatch.model.frame import GpuUse
from tuiwatch.recording.writer import index_path

DAY_MINUTES = 1440


def minute():
    """Eight hooked ranks of one user, and 24 jobs of six others that are idle now and then."""
    chance = random.Random(0)
    for frame in busy_frames(60):
        uses = [GpuUse(n % 8, GIB, chance.choice([0, 0, 3, 20])) for n in range(24)]
        others = [process(200 + n, user=f"user{n % 6}", gpus=(use,)) for n, use in enumerate(uses)]
        yield replace(frame, processes=(*frame.processes, *others))


def repeat(source, directory, minutes):
    directory.mkdir()
    header, *lines = gzip.decompress(source.read_bytes()).splitlines()
    parts = [re.match(rb'\{"crc":\d+,("\w+":\{"time":)([\d.]+)(.*)', line).groups() for line in lines]
    entry, path = json.loads(Path(index_path(str(source))).read_text()), directory / source.name
    with path.open("wb") as file, open(index_path(str(path)), "w") as index:
        for shift_s in range(0, minutes * 60, 60):
            texts = (b"%s%.3f%s" % (head, float(at) + shift_s, rest) for head, at, rest in parts)
            body = b"".join(b'{"crc":%d,%s\n' % (zlib.crc32(text), text) for text in texts)
            data = gzip.compress(header + b"\n" + body, 1)
            digest = entry["digest"] | {key: round(entry["digest"][key] + shift_s, 3) for key in ("start", "end")}
            place = {"offset": file.tell(), "size": len(data), "crc": zlib.crc32(data), "digest": digest}
            print(json.dumps(entry | place, separators=(",", ":")), file=index)
            file.write(data)
    return Path(index_path(str(path)))


def measure(title, directory):
    def cpu_s():
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    began, cpu_before, rss_kib = time.perf_counter(), cpu_s(), 0
    command = [sys.executable, "-m", "tuiwatch", "report", directory, "--by=user", "--json"]
    report = subprocess.Popen(command, stdout=subprocess.PIPE)
    while report.poll() is None:
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{report.pid}/status").read_text()):
            rss_kib = int(found[1])
        time.sleep(0.02)
    cost = f"{time.perf_counter() - began:.1f} s, {cpu_s() - cpu_before:.1f} s of CPU, {rss_kib / 1024:.0f} MiB of RSS"
    top = json.load(report.stdout)["users"][0]
    print(f"{title}: {cost}; {top['user']} has {top['gpu_hours']:.2f} GPU-hours", flush=True)


def measure_each_kind(title, index):
    measure(title, index.parent)
    index.write_text(re.sub(r',"usage":.*', "}", index.read_text()))
    measure(f"{title}, with an index that has no usage", index.parent)
    index.unlink()
    measure(f"{title}, with no index", index.parent)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        source, day, week = Path(record(scratch, minute())), Path(scratch, "day"), Path(scratch, "week")
        measure_each_kind("a day", repeat(source, day, DAY_MINUTES))
        measure_each_kind("a week", repeat(source, week, 7 * DAY_MINUTES))


if __name__ == "__main__":
    main()
