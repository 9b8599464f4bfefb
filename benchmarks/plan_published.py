"""Compares `plan` with what others have measured on real GPUs. It needs no GPU.

    python benchmarks/plan_published.py

Training: foundation-model-stack/fms-acceleration, scripts/benchmarks/refs/a100_80gb.csv and a100_80gb_liger.csv, and
pytorch/torchtitan, benchmarks/llama3_h100_202412_torchtitan.md. Serving: see published_serving.py.
Exits with 1 if the median error is over 3%, a row with no stated cause is over 10% off, or a verdict is wrong.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import published_serving

from tuiwatch.cli.main import main as tuiwatch

MIB, GIB = 1 << 20, 1 << 30
MAX_MEDIAN_ERROR, MAX_UNEXPLAINED_ERROR = 0.03, 0.1
CONFIGS = published_serving.CONFIGS | {
    "Mistral-7B": published_serving.config("mistral", 32, 4096, 14336, 32, 8, 32000, 32768),
    "Llama-3-8B": published_serving.config("llama", 32, 4096, 14336, 32, 8, 128256, 8192),
    "Llama-2-70B": published_serving.config("llama", 80, 8192, 28672, 64, 8, 32000, 4096),
}
# An A100 of 80 GB leaves this much to a job.
FMS = "--seq 4096 --checkpointing --autocast bf16 --gpus 79.15GiB"
LORA = "--lora 16 --lora-targets q_proj,k_proj,v_proj,o_proj --lora-dropout 0.1"
# This is how the transformers of that time quantised a model, a mixture's experts included.
NF4 = {
    "transformers_version": "4.48.1",
    "quantization_config": {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": "bfloat16",
    },
}
CHUNKED = "--loss chunked"


class Run(NamedTuple):
    model: str
    method: str
    gpus: int
    batch: int
    peak_bytes: float | None
    """This is None for a run that ran out of memory."""
    used_mib: float | None = None
    option: str = ""

    def __str__(self):
        return f"{self.model}, {self.method}, {self.gpus}×{self.batch} {self.option}".strip()


# These are from 876e2ed.
A100_RUNS = [
    Run("Mistral-7B", "full", 1, 4, 72_434_837_504, 77_256),
    Run("Mistral-7B", "full", 2, 2, 36_225_939_968, 44_382),
    Run("Mistral-7B", "LoRA", 1, 4, 26_704_571_904, 29_576),
    Run("Mistral-7B", "LoRA", 2, 2, 15_144_870_400, 18_678),
    Run("Mistral-7B", "LoRA", 2, 4, 20.45 * GIB),
    Run("Mistral-7B", "QLoRA", 1, 4, 16_373_838_336, 19_912),
    Run("Mistral-7B", "QLoRA", 1, 8, 34.46 * GIB, 45.0 * 1024, "--upcast"),
    Run("Mistral-7B", "QLoRA", 2, 2, 9_424_594_432, 13_284),
    Run("Mixtral-8x7B", "LoRA", 1, 4, None),
    Run("Mixtral-8x7B", "LoRA", 2, 2, 57_554_708_992, 63_398),
    Run("Mixtral-8x7B", "QLoRA", 1, 4, 36_731_843_072, 38_064),
    Run("Llama-3-8B", "LoRA", 1, 4, 23.2 * GIB, option=CHUNKED),
    Run("Llama-2-70B", "QLoRA", 2, 2, 43.48 * GIB),
    Run("Llama-2-70B", "QLoRA", 2, 4, None),
]
# Those with a chunked loss are from 12ebdb9, and the others from 04702cc.
FURTHER_RUNS = [
    Run("Mistral-7B", "LoRA", 1, 8, 37_098_695_168, 43_195),
    Run("Mixtral-8x7B", "LoRA", 2, 4, 64_347_637_760, 69_848),
    Run("Mixtral-8x7B", "QLoRA", 2, 4, 29_369_087_488, 32_957),
    Run("Llama-2-70B", "QLoRA", 1, 4, 68_159_977_472, 72_829),
    Run("Llama-2-70B", "QLoRA", 1, 8, None),
    Run("Llama-2-70B", "LoRA", 2, 2, None),
    Run("Llama-3-8B", "full", 1, 8, 80_318_490_624, 79_881, CHUNKED),
    Run("Llama-3-8B", "full", 4, 16, 60_306_944_512, 79_252, f"{CHUNKED} --dtype fp32"),
    Run("Llama-3-8B", "LoRA", 1, 16, 50_891_223_040, 53_115, CHUNKED),
    Run("Llama-3-8B", "LoRA", 1, 32, None, option=CHUNKED),
    Run("Llama-3-8B", "LoRA", 2, 8, 36_071_997_952, 41_607, CHUNKED),
    Run("Llama-3-8B", "LoRA", 4, 16, 57_380_385_280, 66_909, CHUNKED),
    Run("Llama-3-8B", "QLoRA", 1, 4, 14_411_297_792, 15_527, CHUNKED),
    Run("Llama-3-8B", "QLoRA", 1, 32, 74_089_427_968, 78_505, CHUNKED),
    Run("Llama-3-8B", "QLoRA", 2, 16, 55_506_208_256, 63_878, CHUNKED),
    Run("Llama-3-8B", "QLoRA", 4, 32, None, option=CHUNKED),
]
TITAN = "--batch 2 --seq 8192 --dtype fp32 --autocast bf16 --selective-checkpointing --shard fsdp --gpus 95GiB"
H100_RUNS = [(8, 82.4), (128, 67.0)]


def training(values, options):
    with tempfile.TemporaryDirectory() as folder:
        config, result = Path(folder, "config.json"), Path(folder, "plan.json")
        config.write_text(json.dumps(values))
        assert tuiwatch(["plan", str(config), "--train", *options.split(), "--json", "-o", str(result)]) == 0
        return json.loads(result.read_text())["training"]


def table(*titles):
    print(f"\n| {' | '.join(titles)} |\n| --- |{' ---: |' * (len(titles) - 1)}")


def needs(plan):
    return f"{plan['least_needed_bytes'] / GIB:.1f} to {plan['needed_bytes'] / GIB:.1f}"


def a100_errors(runs):
    """Yield each run's error. A run that ran must not be refused, and one that ran out must not be said to fit."""
    table("Run", "Measured peak, GiB", "Estimate", "Error", "nvidia-smi", "`plan` allows", "Verdict")
    for run in runs:
        options = f"{FMS} {LORA * (run.method != 'full')} --batch {run.batch} {run.option}"
        options += f" --shard fsdp1 --ranks {run.gpus}" if run.gpus > 1 else ""
        plan = training(CONFIGS[run.model] | (NF4 if run.method == "QLoRA" else {}), options)
        estimate = plan["peak_allocated_bytes"]
        error = estimate / run.peak_bytes - 1 if run.peak_bytes else None
        cells = (
            str(run),
            f"{run.peak_bytes / GIB:.2f}" if run.peak_bytes else "out of memory",
            f"{estimate / GIB:.2f}",
            f"{round(error, 3) + 0:+.1%}" if run.peak_bytes else "",
            f"{run.used_mib * MIB / GIB:.1f}" if run.used_mib else "",
            needs(plan),
            plan["verdict"],
        )
        print(f"| {' | '.join(cells)} |", flush=True)
        if plan["verdict"] == ("does not fit" if run.peak_bytes else "fits"):
            yield 1, ""
        elif run.peak_bytes:
            yield error, ""


def h100_errors():
    """Yield the errors against torchtitan's reserved memory, with the allowance for the cache in the estimate."""
    table("Run", "Measured reserved, GiB", "Estimated peak", "With cache", "Error")
    for gpus, reserved_gib in H100_RUNS:
        plan = training(CONFIGS["Llama-3.1-8B"], f"{TITAN} --ranks {gpus}")
        peak = plan["peak_allocated_bytes"]
        estimate = (peak + plan["cache_bytes"]) / GIB
        error = estimate / reserved_gib - 1
        print(f"| Llama-3.1-8B, {gpus} GPUs | {reserved_gib} | {peak / GIB:.1f} | {estimate:.1f} | {error:+.1%} |")
        yield error, ""


def main():
    rows = [*a100_errors(A100_RUNS), *a100_errors(FURTHER_RUNS), *h100_errors(), *published_serving.errors()]
    errors = [abs(error) for error, _ in rows]
    median, worst = statistics.median(errors), max(errors)
    print(f"\nOver {len(errors)} rows, the median error is {median:.1%} and the largest {worst:.1%}.")
    is_unexplained = any(abs(error) > MAX_UNEXPLAINED_ERROR and not cause for error, cause in rows)
    return int(median > MAX_MEDIAN_ERROR or is_unexplained)


if __name__ == "__main__":
    sys.exit(main())
