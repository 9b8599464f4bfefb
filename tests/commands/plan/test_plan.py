import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import GIB, MIB, tuiwatch
from support.models import LLAMA_70B
from support.versions import TORCH

ROOT = Path(__file__).parents[3]
SMALL = {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 1000}
REMOTE = """
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

class OwnConfig(PreTrainedConfig):
    model_type = "own"

class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.layer = nn.Linear(3, 5)
"""


def peaks(document):
    return {stage["name"]: stage["peak_allocated_bytes"] for stage in document["training"]["stages"]}


def test_the_70b_model_is_placed_to_the_byte(run):
    document = run(LLAMA_70B, "--gpus 21GiB,5x23GiB --json --device-map map.json")
    block, table = 2 * 855_654_400, 2 * 1_050_673_152
    assert document["fits"] is False
    assert document["model"]["parameters"] == 70_553_706_496
    assert document["model"]["devices"] == {
        "cuda:0": table + 10 * block,
        **{f"cuda:{n}": 14 * block for n in range(1, 5)},
        "cuda:5": 14 * block + 2 * 8192,
        "cpu": table,
    }
    places = json.loads(Path("map.json").read_text())
    assert [places[name] for name in ("model.layers.9", "model.layers.10", "lm_head")] == [0, 1, "cpu"]


def test_the_text_says_what_is_offloaded(run):
    assert "offloaded to the CPU: lm_head." in run(LLAMA_70B, "--gpus 21GiB,5x23GiB")
    assert "Fits: " in run(LLAMA_70B, "--gpus 6x23GiB")


def test_a_model_is_balanced_over_gpus_that_could_each_hold_it(run):
    assert list(run({"model_type": "gpt2"}, "--gpus 2x24G --json")["model"]["devices"]) == ["cuda:0", "cuda:1"]


@pytest.mark.parametrize(
    ("config", "name", "parameters"),
    [
        ({"model_type": "gpt2"}, "GPT2LMHeadModel", 124_439_808),
        ({"architectures": ["GPT2Model"]}, "GPT2Model", 124_439_808),
        ({"model_type": "t5", "architectures": ["T5WithLMHeadModel"]}, "T5ForConditionalGeneration", 60_506_624),
    ],
)
def test_tied_weights_count_once(run, config, name, parameters):
    model = run(config, "--gpus 8G --json")["model"]
    assert (model["name"], model["parameters"], model["devices"]) == (name, parameters, {"cuda:0": 4 * parameters})


def test_a_function_s_tied_weights_stay_tied_in_another_dtype(run):
    assert run("nets.py:tied", "--dtype bf16 --json")["model"]["bytes"] == 1600


def test_without_gpus_the_map_is_still_given(run):
    assert "placement needs --gpus" in run(SMALL)
    assert run(SMALL, "--json")["fits"] is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_config_saved_on_windows_reads_the_same(run, encoding):
    saved = json.dumps(SMALL, indent=1).replace("\n", "\r\n").encode(encoding)
    assert run(saved, "--json") == run(SMALL, "--json")


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("missing.json", "", "no file or folder 'missing.json'"),
        (".", "", "has no config.json"),
        (b'{"model_type": ', "", "not valid JSON"),
        (b"\x80\x81", "", "not valid JSON"),
        ([], "", "JSON object"),
        ({}, "", "no model_type"),
        ({"model_type": "nonesuch"}, "", "unknown architecture 'nonesuch'"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}}, "", "--trust-remote-code"),
        (SMALL | {"n_embd": 0}, "", "n_embd is 0"),
        (SMALL | {"vocab_size": -5}, "", "vocab_size is -5"),
        (SMALL | {"n_layer": 10**9}, "", "n_layer is 1000000000"),
        (SMALL | {"n_head": 7}, "", "divisible"),
        (SMALL, "--train --seq 1025", "1024 positions"),
        (SMALL, "--train", "needs --seq"),
        (SMALL, "--batch 2", "add --train"),
        (SMALL, "--device-map map.json", "needs --gpus"),
        ("nets.py", "", "name the function"),
        ("nets.py:absent", "", "no function 'absent'"),
        ("nets.py:broken", "", "KeyError: 'width'"),
        ("nets.py:nothing", "", "returned NoneType"),
        ("nets.py:net", "--train --input-shape 7", "cannot train Sequential"),
    ],
)
def test_bad_input_is_told_by_its_cause(run, model, options, cause):
    assert cause in run(model, options, status=2)


def test_help_and_mistakes_are_told_without_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert tuiwatch("plan", "--help", env=env).returncode == 0
    assert "there is no file" in tuiwatch("plan", tmp_path / "absent.json", "--gpus", "8G", env=env).stderr


def test_a_missing_library_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "tuiwatch[plan]" in run(SMALL, status=1)


def test_checkpointing_lowers_the_estimate_and_a_larger_batch_raises_it(run):
    plain, saving, larger = (
        peaks(run("nets.py:with_example", f"--train --json {options}"))["forward"]
        for options in ("", "--checkpointing", "--batch 8")
    )
    assert saving < plain < larger


def test_adamw_peaks_at_five_times_the_weights_and_fused_at_four(run):
    for optimizer, copies in (("adamw", 5), ("adamw-fused", 4), ("sgd", 2)):
        document = run("nets.py:net", f"--train --input-shape 256 --optimizer {optimizer} --json")
        workspaces = 16.25 * MIB if TORCH < (2, 15) else 0
        assert peaks(document)["optimizer"] - workspaces == pytest.approx(copies * document["model"]["bytes"], rel=0.01)


def test_training_fits_only_with_room_for_the_context(run):
    document = run(SMALL, "--train --seq 64 --gpus 400MiB --json")
    assert document["fits"] is True
    assert document["training"]["peak_allocated_bytes"] < 400 * MIB
    assert document["training"]["fits"] is False
    assert [(stage["name"], stage["exact"]) for stage in document["training"]["stages"]] == [
        ("forward", False),
        ("backward", False),
        ("optimizer", False),
    ]
    assert "Training fits: it needs an estimated" in run(SMALL, "--train --seq 64 --autocast --gpus 1GiB")


def test_a_mixture_of_experts_trains_beyond_a_default_rotary_length(run):
    sizes = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 64, "vocab_size": 100}
    assert "Training needs" in run({"model_type": "mixtral", **sizes}, "--train --seq 200000")


def test_a_branch_on_a_value_is_noted(run):
    assert "taken as 0" in run("nets.py:branching", "--train")


def test_a_hub_that_cannot_be_reached_is_named(tmp_path):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{refusing.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        result = tuiwatch("plan", "someone/model", "--gpus", "8G", env=env)
    assert result.returncode == 2
    assert "hub cannot be reached" in result.stderr


def test_trusted_code_is_planned_on_this_machine_s_free_memory(machine, tmp_path):
    (tmp_path / "own.py").write_text(REMOTE)
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    env = machine("rtx3090x6").env(cuda=True) | {"CUDA_VISIBLE_DEVICES": "4,1", "HF_HOME": str(tmp_path / "hub")}
    result = tuiwatch("plan", tmp_path, "--trust-remote-code", "--json", env=env)
    assert (result.returncode, result.stderr) == (0, "")
    document = json.loads(result.stdout)
    assert document["model"]["parameters"] == 20
    assert [22 * GIB < gpu["limit_bytes"] < 24 * GIB for gpu in document["gpus"]] == [True, True]


def test_estimates_are_within_three_percent_of_the_allocator(machine):
    rows = ["BERT base 16×512, adamw, autocast", "ConvNet", "LoRA 8", "Gemma"]
    rows += ["FSDP2 over 4", "FSDP2 over 8", "selective", "LoRA 16, FSDP2", "FSDP1"]
    env = machine().env(cuda=True)
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "tests"), env.get("PYTHONPATH")]))
    benchmark = [sys.executable, ROOT / "benchmarks/plan_accuracy.py", *rows]
    result = subprocess.run(benchmark, env=env, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(result.stdout.splitlines()) == 2 + 13
