"""These tests load large and quantised models in simulated trials."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.programs import program

LOADING = """
import copy, os, resource, torch, safetensors.torch
from torch import nn

def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

torch.ones(1, device="cuda").item()
data = torch.arange(6_000_000.0)
torch.save({"model": {"0.weight": data.view(2000, 3000).clone()}, "replay": data}, "mixed.pt")
safetensors.torch.save_file({"latents": data}, "data.safetensors")
safetensors.torch.save_file({"0.weight": data}, "model.safetensors")
before_mib = peak_mib()

model = nn.Sequential(*(nn.Linear(16384, 16384) for _ in range(28)))
nn.init.trunc_normal_(model[0].weight)
model[1].weight.data.normal_()
model[2].weight = nn.Parameter(torch.zeros(16384, 16384))
with torch.serialization.skip_data():
    torch.save(model.state_dict(), "model.pt")
model.load_state_dict(torch.load("model.pt"))
halved = {name: each.half() for name, each in torch.load("model.pt").items()}
os.remove("model.pt")
average = copy.deepcopy(model).half()
flat = torch.cat([each.detach().flatten() for each in model[:4].parameters()])
assert flat.shape == (4 * 16384 * 16385,)
model.to("cuda", torch.bfloat16)
saved = {name: each.cpu().float() for name, each in model.state_dict().items()}
assert peak_mib() - before_mib < 300, peak_mib() - before_mib
if not os.fork():
    os._exit(0)

assert not safetensors.torch.load_file("model.safetensors")["0.weight"].clone().any()
for kept in (data, torch.load("mixed.pt")["replay"], safetensors.torch.load_file("data.safetensors")["latents"]):
    assert torch.cat([kept.double(), kept.clone()]).mul(2)[-1] == 11_999_998
reused = torch.ones(6_000_000, device="cuda").cpu().copy_(data)
assert reused.clone()[-1] == data[-1] and not reused.zero_().any()
assert torch.randn(1000, 1000).std() > 0.9 and (torch.ones(2) * 2.5 + 3).tolist() == [5.5, 5.5]
"""
QUANTISED = """
import bitsandbytes as bnb, torch

layers = [
    bnb.nn.Linear4bit(1024, 1024, quant_type="nf4", compress_statistics=True),
    bnb.nn.Linear4bit(1024, 1024, quant_type="fp4", compress_statistics=False),
    bnb.nn.Linear8bitLt(1024, 1024, has_fp16_weights=False, threshold=6.0),
    torch.nn.Linear(1024, 1024, dtype=torch.half),
]
model = torch.nn.Sequential(*layers).cuda()
for kind, state_bytes in ((bnb.optim.AdamW8bit, 2.03 * 2**20), (bnb.optim.PagedAdamW32bit, 0)):
    optimizer = kind([model[-1].weight])
    for rows in (1, 8, 8192):
        model(torch.randn(rows, 1024, device="cuda", dtype=torch.half, requires_grad=True)).sum().backward()
    before = torch.cuda.memory_allocated()
    optimizer.step()
    assert abs(torch.cuda.memory_allocated() - before - state_bytes) < 20_000
"""


def simulate(folder, script, *options):
    program("g++")
    (folder / "job.py").write_text(script)
    tuiwatch = Path(sys.executable).with_name("tuiwatch")
    command = [tuiwatch, "fit", "--simulate", "--json", "--whole", "--logs", "logs", *options]
    done = subprocess.run([*command, "--", sys.executable, "job.py"], cwd=folder, capture_output=True, timeout=300)
    (trial,) = json.loads(done.stdout)["trials"]
    assert trial["status"] == "ok", (folder / trial["log"]).read_text()
    return trial


def test_a_7b_model_takes_no_ram_and_the_jobs_data_keeps_its_values(tmp_path):
    trial = simulate(tmp_path, LOADING, "--cards", "80GiB", "--side-effects")
    assert trial["peak_allocated_bytes"] == pytest.approx(28 * 16384 * 16385 * 2 + 24e6, rel=0.001)


@pytest.mark.parametrize("card", ["t4", "h100"])
def test_bitsandbytes_runs_and_says_what_was_not_seen(tmp_path, card):
    caveats = " ".join(simulate(tmp_path, QUANTISED, "--cards", card)["caveats"])
    assert "LLM.int8's outliers" in caveats
    assert "paged optimizer's state" in caveats
    assert "largest shape" not in caveats
