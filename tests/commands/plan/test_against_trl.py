"""`--loss chunked` is checked against TRL's own trainer, on the real allocator and a simulated driver."""

import json
import os
import sys
from pathlib import Path

import pytest

from support.commands import tuiwatch

LLAMA = {"model_type": "llama", "dtype": "bfloat16", "num_hidden_layers": 4, "hidden_size": 2048, "vocab_size": 128256}
LLAMA |= {"intermediate_size": 2048, "num_attention_heads": 16}
JOB = """
import datasets, peft, tokenizers, torch, transformers, trl

with torch.device("cuda"):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained("model.json"))
model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end")
rows = datasets.Dataset.from_dict({"input_ids": [[1] * 2048] * 32})
settings = trl.SFTConfig("out", per_device_train_batch_size=4, max_length=2048, bf16=True, report_to="none")
trl.SFTTrainer(model, settings, train_dataset=rows, processing_class=tokenizer).train()
"""


def test_a_chunked_loss_is_within_five_percent_of_sft_trainer(run):
    pytest.importorskip("trl")
    options = "--batch 4 --seq 2048 --lora 8 --checkpointing --autocast bf16 --loss chunked"
    planned = run(LLAMA, f"--train --json {options}")["training"]
    Path("job.py").write_text(JOB)
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    environment.pop("TUIWATCH_DISABLE")
    command = "fit", "--simulate", "--json", "--cards", "a100", "--logs", "logs", "--", sys.executable, "job.py"
    (trial,) = json.loads(tuiwatch(*command, env=environment).stdout)["trials"]
    assert planned["peak_allocated_bytes"] == pytest.approx(trial["peak_allocated_bytes"], rel=0.05)
