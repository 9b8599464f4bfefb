"""Every key that the commands really print stands in the reference, under that command or the shared objects."""

import json
import re
import sys

from support.commands import eventually, tuiwatch
from support.manual import ROOT
from tuiwatch.cli.main import main

PAGE = (ROOT / "docs/reference/formats.md").read_text()
SECTIONS = dict(re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", PAGE))
# The keys of these objects are the user's own names, such as those of cards, devices and layers.
MAPS = {"cards", "config", "verdicts", "fits", "headroom_bytes", "length_that_fits", "change_percent", "metrics"}
MAPS |= {"devices", "device_map", "added_bytes"}
JOB = """
import contextlib, os, torch, tuiwatch
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, device="cuda") for _ in range(3)))
optimizer = torch.optim.AdamW(model.parameters())
tuiwatch.watch(model, optimizer)
kept = torch.empty(GIB, dtype=torch.uint8, device="cuda")
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(800_000, 1), batch_size=8)):
    model(batch.expand(8, 1024).cuda()).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(0.05)
    if step == 9:
        with contextlib.suppress(torch.OutOfMemoryError):
            torch.empty(500 * GIB, dtype=torch.uint8, device="cuda")
        pause()
    if step > 9 and os.path.exists("stop"):
        raise KeyError("stop")
"""
TRIAL = """
import sys, torch
model = torch.nn.Linear(8, 8, device="cuda")
optimizer = torch.optim.SGD(model.parameters())
kept = torch.empty(int(sys.argv[1]) << 34, dtype=torch.uint8, device="cuda")
while True:
    model(torch.ones(2, 8, device="cuda")).sum().backward()
    optimizer.step()
"""
NCCL_LOG = """\
#  size count type redop root time algbw busbw #wrong   time algbw busbw #wrong
   1048576 262144 float sum -1 51.5 20.36 35.63 0   50.0 20.97 36.70 0
"""
LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 256, "num_attention_heads": 4}


def keys(value, name=None):
    if isinstance(value, list):
        return {key for item in value for key in keys(item)}
    if isinstance(value, dict) and name not in MAPS:
        return {*value, *(key for own, item in value.items() for key in keys(item, own))}
    return set()


def check(text, *headings, has=()):
    """`has` names keys that only a full document has, so that empty lists cannot pass for documented ones."""
    page = "".join(SECTIONS[heading] for heading in (*headings, "Shared objects"))
    documented = {"schema", *re.findall(r"\w+", " ".join(re.findall(r"(?s)```.*?```|`[^`]+`", page)))}
    found = keys(json.loads(text))
    assert (found - documented, set(has) - found) == (set(), set())


def output(env, *words):
    result = tuiwatch(*words, "--json", env=env)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_documents_about_a_job(machine, script, spawn, tmp_path):
    env = machine("rtx3090x6").env(cuda=True)
    job = script(JOB, env | {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"})
    job.next()
    job.searched_oom()
    job.process.stdin.write(b"\n")
    recording = tmp_path / "recording"
    recorder = spawn([sys.executable, "-m", "tuiwatch", "record", recording, "--interval", "0.2"], env=env)
    check(output(env, "snapshot"), "snapshot", has=["cures", "viewed_bytes", "tied_to", "limit_kind", "worst_rank"])
    check(output(env, "why"), "why", has=["beneath", "keeps_graph", "points"])
    check(output(env, "stacks", job.pid), "stacks", has=["frames"])
    eventually(lambda: '"busy_cores"' in tuiwatch("report", recording, "--json", env=env).stdout)
    (job.path.parent / "stop").touch()
    job.finish(status=1)
    recorder.terminate()
    recorder.wait(60)
    check(output(env, "report"), "report", has=["traceback", "severity"])
    check(output(env, "report", recording, "--by", "user"), "report", has=["gpu_hours"])
    check(output(env, "compare", recording, recording), "compare", "report", has=["hooked"])
    check(output(env, "jobs"), "jobs", has=["last_seen"])


def test_the_documents_that_need_no_job(machine, tmp_path):
    node = machine("mig")
    env = node.env()
    check(output(env, "snapshot"), "snapshot", has=["instances"])
    (tmp_path / "nccl.log").write_text(NCCL_LOG)
    check(output(env, "report", tmp_path / "nccl.log"), "report", has=["busbw"])
    # With no driver, doctor starts no job, which would take seconds.
    node.set("driver", "fail.nvmlInit", "DRIVER_NOT_LOADED")
    check(tuiwatch("doctor", "--json", env=env).stdout, "doctor", has=["fix"])
    tuiwatch("run", "--notify", "tee alert.json", "false", env=env, cwd=tmp_path)
    check((tmp_path / "alert.json").read_text(), "Alerts", has=["exit_status"])


def test_fit(machine, python, tmp_path):
    env = machine("rtx3090x6").env(cuda=True)
    (tmp_path / "trial.py").write_text(TRIAL)
    words = ["fit", "--json", "--largest", "batch", "--", *python(env), "trial.py", "{batch}"]
    result = tuiwatch(*words, env=env, cwd=tmp_path)
    check(result.stdout, "fit", has=["largest_not_tight", "at_most_bytes"])


def test_plan(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    for mode, key in (("--train", "parts"), ("--serve", "enforce_eager")):
        assert main(["plan", str(tmp_path), mode, "--seq", "128", "--gpus", "24GiB", "--json"]) == 0
        check(capfd.readouterr().out, "plan", has=[key, "tied_to"])
