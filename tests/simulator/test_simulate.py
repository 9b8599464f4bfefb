"""`fit --simulate` judges a script with no GPU as the allocator would, and never judges one that it cannot run."""

import json
import os
import re
import shlex
import subprocess
import sys
import venv

import pytest

from support.commands import GIB, MIB, TUIWATCH, tuiwatch
from tuiwatch.simulator.cards import CARDS, named_card

TRAIN = """
import sys, time, torch
batch = int(sys.argv[-1])
net = torch.nn.Sequential(torch.nn.Embedding(999, 2048), *(torch.nn.Linear(2048, 2048) for _ in range(6))).cuda()
optimizer = torch.optim.AdamW(net.parameters())
for _ in range(4):
    net(torch.ones(batch, 4096, dtype=torch.long).cuda()).float().square().mean().backward()
    optimizer.step(), optimizer.zero_grad()
print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()), time.sleep(0.1)
"""


@pytest.fixture
def simulate(tmp_path):
    def run(source, *options, arguments=(), status=0, text=False):
        (tmp_path / "train.py").write_text(source)
        words = ["fit", "--simulate", "--logs", tmp_path / "logs", *(() if text else ["--json"]), *options]
        result = tuiwatch(*words, "--", sys.executable, "train.py", *arguments, cwd=tmp_path, timeout=900)
        assert result.returncode == status, result.stderr + result.stdout
        return result.stdout if text else json.loads(result.stdout)

    return run


def test_its_figures_are_those_of_the_allocator_alone_and_are_marked_as_simulated(simulate, machine, tmp_path):
    found = simulate(TRAIN, "--cards", "4GiB,80GiB", arguments=[32])
    bare = subprocess.check_output([sys.executable, "train.py", "32"], env=machine().env(cuda=True), cwd=tmp_path)
    [trial] = found["trials"]
    assert [trial["peak_allocated_bytes"], trial["peak_reserved_bytes"]] == [*map(int, bare.split())]
    assert found["simulated"] and trial["caveats"] and trial["verdicts"] == {"4GiB": "does not fit", "80GiB": "fits"}
    assert [(each["card"], each["batch_that_fits"] < 32) for each in trial["ooms"]] == [("4GiB", True)]
    assert {trial["step_s"], *(stage["seconds"] for stage in trial["stages"])} == {None}


def test_the_largest_value_is_found_in_a_few_trials_and_the_next_runs_out(simulate):
    found = simulate(TRAIN, "--cards", "24GiB", "--largest", "batch", arguments=["{batch}"])
    fits = {int(trial["config"]["batch"]): trial["fits"]["24GiB"] for trial in found["trials"]}
    assert fits[found["largest"]] and not fits[found["largest"] + 1] and found["largest"] > 50 and len(fits) <= 9
    [search] = found["searches"]
    assert found["largest"] / 2 <= search["largest_not_tight"] < found["largest"]


def test_a_trial_that_runs_out_has_the_diagnosis_and_no_times(simulate):
    text = " ".join(simulate(TRAIN, "--cards", "rtx3080", arguments=[64], text=True).split())
    for part in (
        "Out of memory on a simulated rtx3080",
        ":7, in <module>",
        "Cause",
        "Advice → Use a smaller batch",
        "Saves",
        "the command does not fit",
    ):
        assert part in text
    assert "Every figure is simulated" in text and not re.search(r"\d(ms|s)\b|\d:\d\d:", text)


def test_a_named_card_has_its_own_memory_and_capability(simulate):
    source = """
import torch
weights = torch.nn.Linear(4, 4).cuda()
capability, total = torch.cuda.get_device_capability(), torch.cuda.mem_get_info()[1] >> 20
assert (capability, total) in [((9, 0), 81079), ((7, 5), 14912)] and torch.cuda.device_count() == 1
torch.empty(10 << 30, dtype=torch.uint8 if capability >= (8, 0) else torch.half, device="cuda")
"""
    [trial] = simulate(source, "--whole", "--cards", "Tesla T4,h100")["trials"]
    assert trial["fits"] == {"Tesla T4": False, "h100": True} and [each["card"] for each in trial["ooms"]] == [
        "Tesla T4"
    ]


def test_cards_are_found_as_people_write_them():
    assert [named_card(name) for name in ("RTX 4090", "A100_80GB", "a100-80g", "A100", "a10g", "h1000")] == [
        *(CARDS[name] for name in ("rtx4090", "a100-80gb", "a100-80gb", "a100-40gb", "a10g")),
        None,
    ]
    result = tuiwatch("fit", "--simulate", "--cards", "v900", "--", "true")
    assert result.returncode == 2 and "no card is named 'v900'" in result.stderr and "h100" in result.stderr


def test_data_has_real_values_and_what_depends_on_activations_needs_the_most(simulate):
    source = """
import torch
ids = torch.ones(4, 4096, dtype=torch.long)
ids[0, 100:] = 0
mask = ids.cuda() != 0
assert mask.sum(1).tolist() == [100, 4096, 4096, 4096] and len(ids.cuda()[mask]) == 12388 and not mask.all()
x = torch.nn.Linear(512, 512).cuda()(torch.randn(4096, 512, device="cuda"))
assert torch.bincount(x[:, :8].softmax(-1).topk(2).indices.flatten()).tolist() == [1024] * 8
assert len(x[x[:, 0] > 0.9]) == 4096 and torch.isfinite(x.mean()) and not x.isnan().any()
top, places = (scores := x[:, 0].sigmoid()).topk(800)
assert len(places[top > 0.5]) == 800 and (scores < 0.1).any() and (scores > 0.999).sum().item() == 4096
assert (scores.cpu() > 0.9).all() and not (x > 1e4).any() and 0 < x[0, :256].argmax().item() < 255
edges = torch.arange(9_000_000).view(2, -1).cuda()
assert edges.max().item() == 8_999_999 and sorted(torch.randperm(100, device="cuda").tolist()) == [*range(100)]
import torchvision
assert len(torchvision.ops.nms(x[:50, :4].detach(), scores[:50].detach(), 0.5)) == 50
del edges
net = torch.nn.Sequential(torch.nn.Conv2d(3, 64, 3), torch.nn.BatchNorm2d(64), torch.nn.ConvTranspose2d(64, 8, 2))
net.cuda()
lstm, torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark = torch.nn.LSTM(64, 64).cuda(), True, True
assert torch.linalg.qr(x.detach()).R.shape == (512, 512) and torch.fft.rfft(x).shape == (4096, 257)
optimizer, scaler = torch.optim.AdamW(net.parameters()), torch.amp.GradScaler()
for _ in range(3):
    with torch.autocast("cuda"):
        loss = net(torch.randn(32, 3, 128, 128, device="cuda")).mean() + lstm(torch.ones(9, 4, 64).cuda())[0].sum()
    scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()
"""
    [trial] = simulate(source, "--cards", "24GiB")["trials"]
    caveats = " ".join(trial["caveats"])
    assert (trial["steps"], trial["fits"]) == (3, {"24GiB": True}) and trial["peak_allocated_bytes"] < 400 * MIB
    assert all(part in caveats for part in ("cuDNN's workspaces", "spread evenly", "largest shape"))
    assert trial["overhead_bytes"] > GIB - 128 * MIB + trial["allowance_bytes"] and trial["allowance_bytes"] > 64 * MIB


@pytest.mark.parametrize(
    "fault", ["raise NotImplementedError('a custom kernel')", "import ctypes; ctypes.string_at(0)"]
)
def test_a_script_that_cannot_run_gets_its_line_and_no_verdict(simulate, fault):
    source = f"import torch\ntorch.nn.Linear(4, 4).cuda()\n{fault}\n"
    [trial] = simulate(source, status=1)["trials"]
    assert re.fullmatch("could not be simulated: .*, at train.py:3", trial["reason"])
    assert set(trial["fits"].values()) == {None} and trial["peak_allocated_bytes"] is None


def test_no_card_is_said_to_fit_if_a_shape_could_have_any_size(simulate):
    source = """
import torch
durations = torch.nn.Linear(512, 1).cuda()(torch.ones(512, 512, device="cuda")).flatten()
assert len(durations.unique()) == 512
torch.repeat_interleave(durations.exp().long())
"""
    [trial] = simulate(source, "--cards", "80GiB")["trials"]
    assert (trial["status"], trial["fits"]) == ("ok", {"80GiB": None}) and "any size" in trial["reason"]


def test_a_shell_script_that_sets_its_own_paths_is_still_simulated(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    line = f"export PYTHONPATH=. LD_LIBRARY_PATH=/none; env -u LD_PRELOAD {shlex.quote(sys.executable)} train.py 2"
    result = tuiwatch("fit", "--simulate", "--json", "--logs", tmp_path, "--", "sh", "-c", line, cwd=tmp_path)
    assert [(trial["status"], trial["steps"]) for trial in json.loads(result.stdout)["trials"]] == [("ok", 3)]


def test_a_reserve_holds_on_every_card_and_staged_data_is_found(simulate, tmp_path, monkeypatch):
    (tmp_path / "staged/images").mkdir(parents=True), (tmp_path / "staged/images/.cat.jpg").touch()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "staged"))
    source = f"import os\nassert any('.cat.jpg' in files for *_, files in os.walk(os.environ['TMPDIR']))\n{TRAIN}"
    [trial] = simulate(source, "--set", "b=32", "--reserve", "20GiB", arguments=["{b}"])["trials"]
    assert trial["fits"] == {"24GiB": False, "80GiB": True}


def test_a_missing_compiler_or_pytorch_says_what_to_install_and_that_plan_needs_neither(tmp_path):
    venv.create(tmp_path / "bare")
    without_torch = tuiwatch("fit", "--simulate", "--", tmp_path / "bare/bin/python", "-c", "pass")
    env = os.environ | {"PATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache"), "CXX": ""}
    without_compiler = tuiwatch("fit", "--simulate", "--", sys.executable, "-c", "pass", env=env)
    for result, cure in ((without_torch, "pip install"), (without_compiler, "apt install g++")):
        assert result.returncode == 1 and cure in result.stderr and "plan MODEL --train needs neither" in result.stderr


@pytest.mark.fresh_python
def test_the_command_in_the_report_of_an_oom_finds_the_batch(machine, tmp_path):
    (tmp_path / "my train.py").write_text(TRAIN)
    job = [TUIWATCH, "run", "my train.py", "--note={x}", "--batch-size", "400"]
    assert subprocess.run(job, env=machine("rtx3090x6").env(cuda=True), cwd=tmp_path, capture_output=True).returncode
    words = shlex.split(tuiwatch("report").stdout.splitlines()[-1].partition(": ")[2])
    assert words[3:] == [
        *["--cards", "rtx3090", "--largest", "batch", "--", "python"],
        "my train.py",
        "--note={{x}}",
        job[-2],
        "{batch}",
    ]


def test_plan_points_to_it_for_what_it_cannot_express():
    result = tuiwatch("plan", "gpt2", "--train", "--optimizer", "shampoo")
    assert result.returncode == 2 and "tuiwatch fit --simulate -- python train.py" in result.stderr
