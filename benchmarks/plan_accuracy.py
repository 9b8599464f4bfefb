"""Compares `plan --train` with the real allocator.

    PYTHONPATH=tests python -m gpusim --cuda a800x8 python benchmarks/plan_accuracy.py

On a real GPU, leave out the simulator. Words after the script choose the rows whose names hold one.
Exits with 1 if any stage is more than 3% off.
"""

import gc
import json
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import peft
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.checkpoint import checkpoint
from transformers import masking_utils

from tuiwatch.commands.plan.building import build
from tuiwatch.commands.plan.internals import blocks, one_rank_of, replace_tensors, unpacked_sequences
from tuiwatch.commands.plan.results import Recipe
from tuiwatch.commands.plan.training.batch import make_batch
from tuiwatch.commands.plan.training.peaks import Estimator
from tuiwatch.commands.plan.training.step import loss_of
from tuiwatch.commands.plan.training.wrapping import checkpoint_blocks

MIB = 1 << 20
TOLERANCE = 0.03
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
    "Gemma-2 2B": {"model_type": "gemma2"},
    "BERT base": {"model_type": "bert"},
    "T5 small": {"model_type": "t5", "decoder_start_token_id": 0},
}
# With few logits, the peak falls at the end of backward, where FSDP1 differs.
CONFIGS["Llama 1.1B, few words"] = CONFIGS["Llama 1.1B"] | {"vocab_size": 2048, "use_cache": False}
OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "adamw-fused": partial(torch.optim.AdamW, fused=True),
    "sgd-momentum": partial(torch.optim.SGD, momentum=0.9),
}
BF16 = "bfloat16"
CASES = [
    ("GPT-2", None, Recipe(8, 1024)),
    ("GPT-2", None, Recipe(1, 128)),
    ("GPT-2", None, Recipe(2, 256, accumulate=2)),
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
    ("GPT-2", None, Recipe(8, 1024, lora=8, lora_targets="c_attn")),
    ("Llama 1.1B", BF16, Recipe(2, 1024, lora=16)),
    ("Llama 1.1B", BF16, Recipe(4, 2048, autocast=BF16, checkpointing=True, lora=64, lora_dropout=0.1)),
    ("Gemma-2 2B", BF16, Recipe(1, 1024, lora=16, lora_targets="q_proj,v_proj")),
    ("T5 small", None, Recipe(16, 256, lora=8)),
    ("GPT-2", None, Recipe(4, 512, shard="fsdp", ranks=4)),
    ("Llama 1.1B", BF16, Recipe(1, 128, shard="fsdp", ranks=8)),
    ("Llama 1.1B", None, Recipe(2, 2048, autocast=BF16, selective_checkpointing=True, shard="fsdp", ranks=8)),
    ("Llama 1.1B", BF16, Recipe(2, 1024, checkpointing=True, lora=16, shard="fsdp", ranks=2)),
    ("Gemma-2 2B", BF16, Recipe(1, 512, checkpointing=True, accumulate=2, shard="fsdp", ranks=4)),
    ("BERT base", None, Recipe(16, 512, shard="fsdp", ranks=2)),
    ("Llama 1.1B, few words", BF16, Recipe(8, 2048, checkpointing=True, lora=16, shard="fsdp1", ranks=2)),
    ("Llama 1.1B, few words", BF16, Recipe(8, 2048, checkpointing=True, shard="fsdp1", ranks=2)),
]


def convnet():
    def block(given, made):
        layers = nn.Conv2d(given, made, 3, padding=1), nn.BatchNorm2d(made), nn.ReLU()
        return nn.Sequential(*layers, nn.Conv2d(made, made, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 100)
    return nn.Sequential(block(3, 128), block(128, 256), block(256, 512), *head)


def with_fsdp1(model, layers):
    """Wrap each block, and checkpoint it from outside its wrapper, as the Trainer of transformers 4.48 did."""

    def checkpointed(forward, hidden, **kwargs):
        return checkpoint(partial(forward, **kwargs), hidden, use_reentrant=True)

    model.enable_input_require_grads()
    is_adapted = isinstance(model, peft.PeftModel)
    policy = peft.utils.other.fsdp_auto_wrap_policy(model) if is_adapted else ModuleWrapPolicy({type(layers[0])})
    model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=0)
    for block in layers:
        block.forward = partial(checkpointed, block.forward)
    return model


def train(built, recipe, begin):
    """Run two steps on the GPU, with every block, as a user would write them."""
    model = built.module
    replace_tensors(torch, model, lambda tensor: torch.zeros_like(tensor, device="cuda"))
    batch = make_batch(torch, built, recipe, "cuda")
    if (recipe.checkpointing or recipe.selective_checkpointing) and recipe.shard != "fsdp1":
        checkpoint_blocks(torch, model, selective=recipe.selective_checkpointing)
    low = getattr(torch, recipe.autocast) if recipe.autocast else None
    if recipe.lora:
        targets = recipe.lora_targets if recipe.lora_targets == "all-linear" else recipe.lora_targets.split(",")
        config = peft.LoraConfig(r=recipe.lora, target_modules=targets, lora_dropout=recipe.lora_dropout)
        model = peft.get_peft_model(model, config)
    if recipe.shard == "fsdp1":
        model = with_fsdp1(model, built.module.model.layers)
    elif recipe.shard:
        mesh = init_device_mesh("cuda", (recipe.ranks,))
        for unit in (*blocks(torch, built.module), model):
            fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=low))
    optimizer = OPTIMIZERS[recipe.optimizer]([each for each in model.train().parameters() if each.requires_grad])
    for _ in range(2):
        for _ in range(recipe.accumulate):
            begin("forward")
            with torch.autocast("cuda", low, enabled=low is not None):
                loss = loss_of(torch, model(*batch.args, **batch.kwargs))
            begin("backward")
            loss.backward()
        begin("optimizer")
        optimizer.step()
        optimizer.zero_grad()


def measure(built, recipe):
    """Return each stage's peak, as the CUDA allocator counted it."""
    peaks, stages = {}, []

    def begin(stage):
        if stages:
            peaks[stages[-1]] = max(peaks.get(stages[-1], 0), torch.cuda.max_memory_allocated())
        stages.append(stage)
        torch.cuda.reset_peak_memory_stats()

    gc.collect()
    torch.cuda.empty_cache()
    # FSDP1 leaves tensors of an earlier row in cycles that Python cannot collect.
    earlier_bytes = torch.cuda.memory_allocated() if recipe.shard == "fsdp1" else 0
    # The simulator computes nothing, so transformers would find packed sequences in stale positions.
    with unpacked_sequences(masking_utils), one_rank_of(torch, recipe.ranks):
        train(built, recipe, begin)
    begin(None)
    return {stage: peak - earlier_bytes for stage, peak in peaks.items()}


def compare(model, dtype, recipe):
    real = measure(build(model, dtype), recipe)
    estimated = {stage: parts.total for stage, parts in Estimator(build(model, dtype)).stages(recipe).items()}
    errors = {stage: estimated[stage] / real[stage] - 1 for stage in real}
    return max(real.values()), max(estimated.values()), errors


def describe(dtype, recipe):
    words = [
        "×".join(map(str, (recipe.batch, *(recipe.input_shape or (recipe.seq,))))),
        dtype,
        recipe.optimizer,
        recipe.autocast and f"autocast {recipe.autocast}",
        recipe.checkpointing and "checkpointing",
        recipe.selective_checkpointing and "selective checkpointing",
        recipe.accumulate > 1 and f"{recipe.accumulate} batches",
        recipe.lora and f"LoRA {recipe.lora}",
        recipe.shard and f"FSDP{1 if recipe.shard == 'fsdp1' else 2} over {recipe.ranks}",
    ]
    return ", ".join(filter(None, words))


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
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
