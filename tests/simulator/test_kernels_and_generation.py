"""Triton, torch.compile, `generate`, experts and TRL's trainers under `fit --simulate`."""

import json
import os
import sys
from pathlib import Path

from tests.support.commands import tuiwatch

KERNELS = """
import torch, triton, triton.language as tl
from torch.nn.attention.flex_attention import flex_attention

@triton.autotune([triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})], key=[], cache_results=True)
@triton.heuristics({"EVEN": lambda _: True})
@triton.jit
def mark(ids, marks, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    places = marks + tl.load(ids + tl.arange(0, BLOCK))
    tl.store(places, 1.0)

ids, marks = torch.arange(8, device="cuda"), torch.zeros(8, device="cuda")
mark[(1,)](ids, marks)
found["ids"], found["marked"] = ids.tolist(), len(marks.nonzero())
found["tuned_mib"] = torch.cuda.max_memory_allocated() >> 20
found["capability"] = triton.runtime.driver.active.get_current_target().arch

def peak_mib(function, *inputs):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function(*inputs)
    return (torch.cuda.max_memory_allocated() - before) >> 20

def chain(x):
    return x.sin() + x.cos()

x = torch.empty(4096, 4096, device="cuda")
found["peaks_mib"] = [peak_mib(chain, x), peak_mib(torch.compile(chain), x)]
found["rows"] = len(torch.compile(lambda x, ids: x[: ids.sum().item()] * 2)(x, ids))
tuned = torch.compile(lambda x: (x @ x).relu(), mode="max-autotune")
found["tuned_rows"] = [len(tuned(x)) for _ in range(3)]
heads = torch.empty(1, 8, 8192, 64, device="cuda", dtype=torch.bfloat16)
found["flex_mib"] = peak_mib(torch.compile(flex_attention), heads, heads, heads)
"""

GENERATION = """
import torch
from tests.support import language_models

tokenizer, model = language_models.tokenizer(64), language_models.model(vocab_size=64, num_hidden_layers=1).cuda()
prompts = tokenizer(["w3 w4"] * 4, return_tensors="pt").to("cuda")
found["texts"] = [
    model.generate(**prompts, max_new_tokens=6, **options).tolist()
    for options in (
        {"stop_strings": ["w3"], "tokenizer": tokenizer},
        {"do_sample": True, "top_k": 5, "top_p": 0.9},
        {"num_beams": 3, "early_stopping": True},
    )
]
found["powers"] = (2 ** torch.arange(3, device="cuda") & 6).tolist()
chosen = torch.empty(8192, 128, device="cuda").topk(8).indices
mask = torch.nn.functional.one_hot(chosen, 128).permute(2, 1, 0)
found["tokens"] = [len(torch.where(mask[expert])[0]) for expert in (0, 127)]
"""

TRAINERS = """
import datasets, trl
from tests.support import language_models

model = language_models.save_model("model", "mixtral", vocab_size=64, num_hidden_layers=1)
common = {"output_dir": "out", "max_steps": 1, "save_strategy": "no", "logging_steps": 1}

def data(trainer):
    return datasets.Dataset.from_list(language_models.rows(trainer))

trl.SFTTrainer(model, trl.SFTConfig(**common), train_dataset=data("sft")).train()
settings = trl.GRPOConfig(**common, max_completion_length=6, fp16=True)
grpo = trl.GRPOTrainer(model, lambda prompts, **_: [1.0] * len(prompts), settings, train_dataset=data("grpo"))
grpo.train()
found["shortest"] = grpo.state.log_history[0]["completions/min_length"]
"""


def simulate(folder, source, **environment):
    """Return what a script has put in `found`, and all that fit has said about it."""
    (folder / "job.py").write_text(f"import json\nfound = {{}}\n{source}\nprint('\\nfound', json.dumps(found))")
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "HF_HUB_OFFLINE": "1", **environment}
    options = ["--simulate", "--json", "--whole", "--cards", "h100", "--logs", folder / "logs"]
    result = tuiwatch("fit", *options, "--", sys.executable, "job.py", cwd=folder, env=environment)
    log = "".join(each.read_text() for each in (folder / "logs").rglob("*.log"))
    assert result.returncode == 0, result.stderr + log
    return json.loads(log.partition("\nfound ")[2].splitlines()[0]), result.stdout


def test_kernels_launch_as_nothing_and_compiled_code_keeps_its_fusions(tmp_path):
    cache = tmp_path / "cache"
    found, said = simulate(tmp_path, KERNELS, TORCHINDUCTOR_CACHE_DIR=str(cache), TRITON_CACHE_DIR=str(cache))
    assert (found["ids"], found["marked"], found["tuned_mib"], found["capability"]) == ([*range(8)], 8, 0, 90)
    assert found["peaks_mib"] == [192, 64]
    assert (found["rows"], found["tuned_rows"]) == (28, [4096] * 3)
    assert found["flex_mib"] < 16
    assert "allows 256 MiB" in said
    assert not cache.exists()


def test_generate_runs_to_its_limit_and_tokens_are_spread_over_many_experts(tmp_path):
    found, _ = simulate(tmp_path, GENERATION)
    assert {(len(text), 1 in text) for texts in found["texts"] for text in texts} == {(8, False)}
    assert found["powers"] == [0, 2, 4]
    assert found["tokens"] == [512, 512]


def test_trl_trains_a_mixture_of_experts_on_completions_of_full_length(tmp_path):
    found, _ = simulate(tmp_path, TRAINERS)
    assert found["shortest"] == 6
