"""The guide to memory does what it shows."""

import re

from support.commands import eventually

OWN_SCRIPT = """\
import sys
import torch
sys.path.append("examples")
sys.argv += ["--steps", "2"]
from wide_resnet import main
{snapshot}
batch = torch.empty(1024, 1024, device="cuda")
{why}
"""


def test_memory(read):
    reader = read("docs/memory.md", "rtx3090x6")
    reader.run("--batch 2048", status=1)
    assert int(re.search(r"smaller batch of (\d+)", reader.run("tuiwatch report"))[1]) >= 512
    reader.run("--batch 512")

    job = reader.start("leak.py", until="step 1")
    eventually(lambda: "step 40\n" in job.output(), timeout=300)
    reader.run_until_shown("tuiwatch snapshot")
    reader.run("tuiwatch why")
    reader.stop(job)

    job = reader.start("--steps 100000", until="step 1")
    eventually(lambda: "step 3 " in job.output(), timeout=300)
    reader.run("why --top")
    reader.screen("tuiwatch", "examples/", "l", "Transient")
    reader.run_until_shown("tuiwatch snapshot")
    assert re.search(r"RSS [\d.]+ [MG]iB\s+RAM [\d.]+ [MG]iB\s+(machine|cgroup) RAM", reader.run("tuiwatch snapshot"))
    reader.stop(job)

    source = OWN_SCRIPT.format(snapshot=reader.script("_dump_snapshot"), why=reader.script("tuiwatch.why()"))
    (reader.folder / "own.py").write_text(source)
    assert re.search(r"4.0 MiB +\d+% +1  batch", reader.output_of("python own.py"))
    reader.run("snapshot.pickle")
