"""Compares `plan --train` with the real allocator, and times case A.

    PYTHONPATH=tests python -m gpusim --cuda a800x8 python benchmarks/plan_accuracy.py

On a real GPU, leave out the simulator. Words after the script choose the rows whose names hold one.
Exits with 1 if any stage is more than 5% off.
"""

import gc
import json
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch import nn
from transformers import masking_utils

from support.models import LLAMA_70B
from tuiwatch.plan.building import build
from tuiwatch.plan.internals import unpacked_sequences
from tuiwatch.plan.training.recipe import Recipe
from tuiwatch.plan.structure import replace_tensors
from tuiwatch.plan.training.estimate import estimate, train

MIB = 1 << 20
TOLERANCE = 0.05
CONFIGS = {
    "GPT-2": {"model_type": "gpt2"},
    "Llama 1.1B": {
        "model_type": "llama",
        "num_hidden_layers": 22,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
    },
    "BERT base": {"model_type": "bert"},
    "T5 small": {"model_type": "t5", "decoder_start_token_id": 0},
}
BF16 = "bfloat16"
CASES = [
    ("GPT-2", None, Recipe(8, 1024)),
    ("GPT-2", None, Recipe(1, 128)),
    ("GPT-2", None, Recipe(8, 1024, autocast=BF16)),
    ("GPT-2", None, Recipe(8, 512, checkpointing=True)),
    ("Llama 1.1B", BF16, Recipe(4, 2048)),
    ("Llama 1.1B", None, Recipe(2, 1024, autocast=BF16, optimizer="adamw-fused")),
    ("Llama 1.1B", BF16, Recipe(8, 2048, checkpointing=True)),
    ("BERT base", None, Recipe(16, 512)),
    ("BERT base", None, Recipe(16, 512, autocast="float16", checkpointing=True)),
    ("T5 small", None, Recipe(16, 512)),
    ("T5 small", None, Recipe(16, 256, autocast=BF16)),
    ("ConvNet", None, Recipe(128, input_shape=(3, 64, 64), optimizer="sgd-momentum")),
    ("ConvNet", None, Recipe(128, input_shape=(3, 64, 64), autocast=BF16, checkpointing=True)),
]


def convnet():
    def block(given, made):
        layers = nn.Conv2d(given, made, 3, padding=1), nn.BatchNorm2d(made), nn.ReLU()
        return nn.Sequential(*layers, nn.Conv2d(made, made, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 100)
    return nn.Sequential(block(3, 128), block(128, 256), block(256, 512), *head)


def measure(built, recipe):
    """Each stage's peak, as the CUDA allocator counted it."""
    peaks, stages = {}, []

    def begin(stage):
        if stages:
            peaks[stages[-1]] = max(peaks.get(stages[-1], 0), torch.cuda.max_memory_allocated())
        stages.append(stage)
        torch.cuda.reset_peak_memory_stats()

    gc.collect()
    torch.cuda.empty_cache()
    replace_tensors(torch, built.module, lambda tensor: torch.zeros_like(tensor, device="cuda"))
    # The simulator computes nothing, so transformers would find packed sequences in stale positions.
    with unpacked_sequences(masking_utils):
        train(torch, built, recipe, "cuda", begin)
    begin(None)
    return peaks


def compare(model, dtype, recipe):
    real, estimated = measure(build(model, dtype), recipe), estimate(build(model, dtype), recipe).peak_bytes
    errors = {stage: estimated[stage] / real[stage] - 1 for stage in real}
    return max(real.values()), max(estimated.values()), errors


def describe(dtype, recipe):
    shape = "×".join(map(str, (recipe.batch, *(recipe.input_shape or (recipe.seq,)))))
    autocast = recipe.autocast and f"autocast {recipe.autocast}"
    return ", ".join(filter(None, [shape, dtype, recipe.optimizer, autocast, recipe.checkpointing and "checkpointing"]))


def time_case_a(path):
    path.write_text(json.dumps(LLAMA_70B))
    for name, options in (("place", ""), ("estimate", "--train --batch 1 --seq 4096")):
        command = [sys.executable, "-m", "tuiwatch", "plan", path, "--gpus", "21GiB,5x23GiB", *options.split()]
        began, used = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used
        print(f"Case A, {name}: {time.monotonic() - began:.1f} s, CPU {cpu_s:.1f} s")


def main(words):
    warnings.simplefilter("ignore")
    worst = 0
    print("| Model | Step | Allocator, MiB | Estimate, MiB | Peak | Forward | Backward | Optimizer |")
    print("| --- | --- |" + " ---: |" * 6)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "config.json"
        for name, dtype, recipe in CASES:
            step = describe(dtype, recipe)
            if words and not any(word in f"{name} {step}" for word in words):
                continue
            path.write_text(json.dumps(CONFIGS.get(name)))
            real, estimated, errors = compare(str(path) if name in CONFIGS else f"{__file__}:convnet", dtype, recipe)
            worst = max(worst, *map(abs, errors.values()))
            shares = " | ".join(f"{error:+.1%}" for error in (estimated / real - 1, *errors.values()))
            print(f"| {name} | {step} | {real / MIB:.0f} | {estimated / MIB:.0f} | {shares} |", flush=True)
        if not words:
            time_case_a(path)
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
