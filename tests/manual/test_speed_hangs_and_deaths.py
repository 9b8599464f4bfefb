"""The guide to deaths, hangs and slow steps does what it shows, and every finding has its rule in the reference."""

import ast
import re
import signal
from textwrap import indent

from support.commands import eventually, snapshot
from support.manual import ROOT
from tuiwatch.recording.last_states import read_last_states

OWN_SCRIPT = """\
import itertools, time, torch, tuiwatch
model = torch.nn.Linear(4, 1).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
batches = (time.sleep(0.05) or torch.ones(4, device="cuda") for _ in itertools.count())
while True:
{fetch}
    model(batch).sum().backward(), optimizer.step()
    print("stepped")
"""


def test_speed_hangs_and_deaths(read, tmp_path):
    reader = read("docs/speed-hangs-and-deaths.md", "rtx3090x6")
    # The hang takes 30 s to be found, so it goes on beside the rest, with folders and a GPU of its own.
    usual, states = reader.env, tmp_path / "hung"
    reader.env = apart = usual | {
        "XDG_STATE_HOME": str(states),
        "TUIWATCH_DIR": str(tmp_path / "apart"),
        "CUDA_VISIBLE_DEVICES": "1",
    }
    hung = reader.start("examples/hang.py")
    reader.env = usual

    (reader.folder / "train.py").write_text(OWN_SCRIPT.format(fetch=indent(reader.script("stage("), "    ")))
    killed = reader.shell("exec tuiwatch run train.py")
    eventually(lambda: killed.output().count("stepped") > 20, timeout=300)
    (process,) = (each for each in snapshot(usual)["processes"] if each["pid"] == killed.pid)
    assert process["torch"]["timing"]["data_wait_s"] > 0.04
    killed.kill()
    killed.wait()
    reader.run("examples/crash.py", status=-signal.SIGSEGV)
    reader.run("tuiwatch report")
    reader.run("tuiwatch jobs")
    reader.run("tuiwatch report 2")

    slow = reader.start("examples/slow_loader.py", until="loss")
    eventually(lambda: slow.output().count("loss") > 60, timeout=120)
    # One sample of the GPU's load cannot always be trusted, and a snapshot then leaves the finding out.
    reader.run_until_shown("tuiwatch snapshot")
    reader.stop(slow)

    def has_hung():
        jobs = read_last_states(str(states / "tuiwatch"))[0]
        return sum(bool(job.stall and not job.stall.is_cpu_busy) for job in jobs) == 2

    eventually(has_hung, timeout=180)
    reader.run("tuiwatch stacks", env=apart)
    hung.terminate()
    hung.wait(120)
    reader.run("tuiwatch report", env=apart)

    faster = reader.start("--workers 4", until="loss")
    eventually(lambda: faster.output().count("loss") > 200, timeout=120)
    reader.stop(faster)
    reader.run("tuiwatch report")


def test_the_reference_has_a_heading_for_every_kind_of_finding_and_no_other():
    place_of_kind, kinds = {"Finding": 0, "rank_finding": 1}, set()
    for path in ROOT.glob("tuiwatch/**/*.py"):
        calls = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call))
        for call in calls:
            place = place_of_kind.get(ast.unparse(call.func))
            # `rank_finding`, in finding.py, only passes its caller's kind on.
            if place is not None and path.name != "finding.py":
                kinds.add(ast.literal_eval(call.args[place]))
    page = (ROOT / "docs/reference/findings.md").read_text()
    headings = re.findall(r"(?m)^## `?(.*?)`?$", page)
    assert sorted(headings) == sorted(kinds)
    assert re.findall(r"(?m)^\| \[`(.*?)`\]", page) == headings
