"""What `plan` takes beyond its imports, for a 70B Llama and one five times as deep.

PYTHONPATH=tests python benchmarks/plan_speed.py
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from support.models import LLAMA_70B

TIMED = """
import gc, sys, time
gc.disable()
import accelerate, peft, torch.distributed.fsdp, transformers.models.llama.modeling_llama
from tuiwatch.cli.main import main
gc.freeze()
imports_s = time.process_time()
assert main(["plan", *sys.argv[1:], "--train", "-o", "/dev/null"]) == 0
print(imports_s, time.process_time() - imports_s)
"""
QLORA = "--lora 16 --quantize nf4 --checkpointing --gpus 80GiB"
CASES = [
    ("A full fine-tune", 80, "--seq 4096 --gpus 1000GiB"),
    ("The same, at 400 layers", 400, "--seq 4096 --gpus 5000GiB"),
    ("With the changes that would make it fit", 80, "--seq 4096 --gpus 80GiB"),
    ("LoRA under FSDP2", 80, "--seq 4096 --lora 16 --checkpointing --shard fsdp --gpus 8x80GiB"),
    ("QLoRA, `--largest batch`", 80, f"--seq 1024 {QLORA} --largest batch"),
    ("QLoRA, `--largest seq`", 80, f"{QLORA} --largest seq"),
]

print("| Question | CPU beyond the imports, s | As a share of the imports |\n| --- | ---: | ---: |")
with tempfile.TemporaryDirectory() as folder:
    for name, layers, options in CASES:
        (config := Path(folder, "config.json")).write_text(json.dumps(LLAMA_70B | {"num_hidden_layers": layers}))
        output = subprocess.check_output([sys.executable, "-c", TIMED, config, *options.split()], text=True)
        imports_s, plan_s = map(float, output.split())
        print(f"| {name} | {plan_s:.1f} | {plan_s / imports_s:.2f} |", flush=True)
