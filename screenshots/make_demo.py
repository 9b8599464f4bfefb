"""This script records what `tuiwatch demo` plays: PYTHONPATH=tests python screenshots/make_demo.py"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from make import HOST, PROJECT, start, training

from support.commands import TUIWATCH
from tuiwatch.collect.collector import Collector
from tuiwatch.commands.monitor.demo import ANSWERS, DIRECTORY
from tuiwatch.commands.record.recorder import Recorder
from tuiwatch.commands.why.asking import Asker
from tuiwatch.model.frame import Frame
from tuiwatch.model.recording import Header
from tuiwatch.wire.codec import decode, dumps, loads
from tuiwatch.wire.jobs import Reply, reply_line

SECONDS, MORE_JOBS_AT_S, WHY_AT_S, LAYERS_AT_S = 90, 20, 38, (1, 32)
LABEL = "A recording made on a simulator: PyTorch's allocator is real, the GPUs aren't."
RECORDED = "This answer was recorded for the demo, 38 seconds in."
ROOT = Path(__file__).resolve().parents[1]
LEAKING = """\
import time, torch
from torch import nn

model = nn.Sequential(*(nn.Sequential(nn.Linear(4096, 4096), nn.GELU()) for _ in range(8))).cuda()
optimizer, total = torch.optim.AdamW(model.parameters()), 0
while True:
    batch = torch.randn(1024, 4096, device="cuda")
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    total += model(batch).square().mean()
    time.sleep(0.6)
"""


def without_paths(line, directory):
    text = line.decode().replace(sys.executable, "python")
    for folder in (directory, sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), ROOT, PROJECT):
        text = text.replace(f"{folder}/", "")
    return text


def neutral(frame, directory):
    """Return the frame without the names and paths of whoever records it."""
    frame = decode(Frame, loads(without_paths(dumps(frame), directory)))
    placeless = {"host": HOST, "oom_counter": None, "oom_kills_at_start": None}
    processes = (
        replace(each, user="ml", owner=None, cwd="/home/ml", job=each.job and replace(each.job, **placeless))
        for each in frame.processes
    )
    return replace(frame, host=replace(frame.host, name=HOST), processes=tuple(processes))


def main():
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(TUIWATCH_DIR=str(directory / "sockets"), XDG_STATE_HOME=str(directory / "state"))
        machine = training(stack, directory)
        machine.set("gpu 2", "kernel_us", 800)
        machine.set("gpu 3", "kernel_us", 8000)
        machine.load()
        (directory / "finetune.py").write_text(LEAKING)
        shutil.rmtree(DIRECTORY, ignore_errors=True)
        recorder = stack.enter_context(closing(Recorder(DIRECTORY, Header(HOST, label=LABEL))))
        collector, began, replies = stack.enter_context(Collector()), time.monotonic(), []
        for second in range(SECONDS):
            if second == MORE_JOBS_AT_S:
                for gpu, script, folder in (("3", "finetune.py", directory), ("2", "examples/slow_loader.py", PROJECT)):
                    env = machine.env(cuda=True) | {"CUDA_VISIBLE_DEVICES": gpu}
                    command = [TUIWATCH, "run", "--timing", sys.executable, script]
                    start(stack, command, cwd=folder, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            time.sleep(max(0, began + second - time.monotonic()))
            recorder.add(neutral(frame := collector.sample(), directory))
            for process in (each for each in frame.processes if each.job):
                if second in LAYERS_AT_S:
                    Asker().layers(process.pid, lambda _: None)
                elif second == WHY_AT_S:
                    Asker().why(process.pid, replies.append)
        answers = [replace(each.answer, notes=(*each.answer.notes, RECORDED)) for each in replies if each.answer]
        assert len(answers) == 3, replies
        lines = (without_paths(reply_line(Reply(answer=answer)), directory) for answer in answers)
        Path(ANSWERS).write_text("".join(lines))


if __name__ == "__main__":
    main()
