"""Each way of hooking a job does what the guide shows."""

import json
import subprocess
import sys
import sysconfig
from textwrap import indent

from support.commands import eventually, tuiwatch
from support.manual import ROOT, blocks, missing

MODEL = """\
import time, torch
model = torch.nn.Sequential(torch.nn.Linear(4096, 4096), torch.nn.ReLU(), torch.nn.Linear(4096, 4096)).cuda()
"""
TRAINING = """
optimizer = torch.optim.AdamW(model.parameters())
{watch}
{budget}

@torch.no_grad()
def collect(model):
    return model(torch.empty(65536, 4096, device=0))[:512].clone()

for _ in range(30):
{stage}
    model(batch).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
time.sleep(0.1)
"""


def test_hooking_a_job(read, tmp_path):
    reader = read("docs/hooking-a-job.md", "rtx3090x6")
    reader.env["CUDA_VISIBLE_DEVICES"] = "0"
    folder = reader.folder
    (folder / "train.py").write_text(MODEL)

    def last_job():
        return json.loads(tuiwatch("report", "--json", env=reader.env).stdout)

    reader.run("wide_resnet.py")
    reader.run("tuiwatch report")
    reader.run("torchrun")
    assert [rank["rank"] for rank in last_job()["ranks"]] == [0, 1]
    (folder / "train.sh").write_text("#!/bin/sh\npython train.py --from-shell\n")
    (folder / "train.sh").chmod(0o755)
    reader.run("./train.sh")
    assert "--from-shell" in str(last_job())

    [(_, cell)], [(_, shown)] = blocks(reader.page, "ipython"), blocks(reader.page, "text")
    (folder / "notebook.ipy").write_text(f"{MODEL}{cell}%tuiwatch\n")
    notebook = reader.shell("ipython notebook.ipy", reader.env | {"IPYTHONDIR": str(tmp_path / "ipython")})
    assert (notebook.wait(600), missing([shown, "Variables holding memory"], notebook.output())) == (0, [])

    # `enable` gets an environment of its own, or it would hook the jobs of other tests.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    python, [packages] = tmp_path / "env/bin/python", tmp_path.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(f"{ROOT}\n{sysconfig.get_path('purelib')}\n")
    its_own = {"tuiwatch": f"{python} -m tuiwatch"}
    assert str(packages) in reader.run("enable", swap=its_own)
    reader.output_of(f"{python} train.py --enabled")
    assert "--enabled" in str(last_job())
    reader.run("disable", swap=its_own)
    assert not list(packages.glob("tuiwatch*"))

    # Where Yama is on, a job must allow a process that is not its parent to read it.
    allow = "import ctypes; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_ulong(-1), 0, 0, 0)"
    (folder / "plain.py").write_text(f"{allow}\n{(folder / 'examples/wide_resnet.py').read_text()}\ntime.sleep(600)")
    plain = reader.shell("exec python plain.py --steps 2")
    eventually(lambda: "step 2" in plain.output(), timeout=300)
    reader.run_until_shown("tuiwatch snapshot")
    assert "plain.py" in reader.run("sudo", swap={"sudo": "env PATH=/usr/bin:/bin"})
    reader.stop(plain)

    watch, stage, budget = map(reader.script, ("watch(", "stage(", "budget("))
    (folder / "own.py").write_text(MODEL + TRAINING.format(watch=watch, stage=indent(stage, "    "), budget=budget))
    assert missing(["cuda:0: cap 19904 MiB"], reader.output_of("python own.py")) == []
    reader.run("tuiwatch report")
    reader.run("--reserve")
    reader.run("tuiwatch report")
