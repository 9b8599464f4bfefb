"""This is an ordinary fine-tuning script, with the settings of fms-acceleration's benchmarks.

simulated_published.py runs it under `tuiwatch fit --simulate`.
"""

import argparse
import os
import tempfile
import time
from functools import partial

import torch
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, Trainer, TrainerCallback, TrainingArguments
from transformers.conversion_mapping import WeightRenaming, register_checkpoint_conversion_mapping
from transformers.models.mixtral import modeling_mixtral

TOKENS, LOSS_CHUNK_TOKENS = 4096, 1024


class Costs(TrainerCallback):
    """This prints what the run has cost since its imports."""

    def __init__(self):
        self.began = time.monotonic(), time.process_time()

    def on_pre_optimizer_step(self, *_, **__):
        with open("/proc/self/status") as status:
            peak_kib = next(line.split()[1] for line in status if line.startswith("VmHWM"))
        print("\ncosts", time.monotonic() - self.began[0], time.process_time() - self.began[1], peak_kib, flush=True)

    on_step_end = on_pre_optimizer_step


class CheckpointAroundFsdp(TrainerCallback):
    """This checkpoints each block from outside its FSDP wrapper, as transformers 4.48 did. Version 5 does so inside."""

    def on_train_begin(self, *_, model, **__):
        def checkpointed(forward, hidden, **kwargs):
            return checkpoint(partial(forward, **kwargs), hidden, use_reentrant=True)

        for block in model.get_decoder().layers:
            block.module.gradient_checkpointing = False
            block.forward = partial(checkpointed, block.forward)


class ChunkedLossTrainer(Trainer):
    """Like Liger's fused loss, this never holds all the logits."""

    def compute_loss(self, model, inputs, **_):
        def summed(hidden, labels):
            return torch.nn.functional.cross_entropy(model.lm_head(hidden).float(), labels, reduction="sum")

        with self.accelerator.autocast():
            hidden = model.get_decoder()(inputs["input_ids"], use_cache=False).last_hidden_state.flatten(0, 1)
            labels = inputs["labels"].roll(-1, 1).flatten()
            chunks = zip(hidden.split(LOSS_CHUNK_TOKENS), labels.split(LOSS_CHUNK_TOKENS), strict=True)
            return sum(checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks) / len(labels)


class LinearExperts(torch.nn.Module):
    """This is Mixtral's mixture with a Linear for each weight, as it was when the runs were published.

    transformers 5 merges the experts into one tensor, which bitsandbytes does not quantise.
    """

    def __init__(self, config):
        super().__init__()
        up = config.hidden_size, config.intermediate_size
        self.gate = modeling_mixtral.MixtralTopKRouter(config)
        self.experts = torch.nn.ModuleList(torch.nn.Module() for _ in range(config.num_local_experts))
        for each in self.experts:
            each.w1, each.w2, each.w3 = (torch.nn.Linear(*shape, bias=False) for shape in (up, up[::-1], up))

    def forward(self, hidden):
        tokens = hidden.flatten(0, 1)
        _, shares, chosen = self.gate(tokens)
        result = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, places = torch.where(chosen == number)
            own = tokens[rows]
            own = expert.w2(torch.nn.functional.silu(expert.w1(own)) * expert.w3(own))
            result.index_add_(0, rows, own * shares[rows, places, None].to(own.dtype))
        return result.view_as(hidden)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--method", choices=["full", "LoRA", "QLoRA"], default="full")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--upcast", action="store_true")
    parser.add_argument("--loss", choices=["full", "chunked"], default="full")
    options, costs = parser.parse_args(), Costs()
    is_sharded = int(os.environ.get("WORLD_SIZE", 1)) > 1
    fsdp_config = {
        "version": 1,
        "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
        "use_orig_params": False,
        "backward_prefetch": "backward_pre",
    }
    arguments = TrainingArguments(
        tempfile.gettempdir(),
        per_device_train_batch_size=options.batch,
        # With this, accelerate would keep FSDP's trained shards in fp32. The published full runs have them in bf16.
        bf16=options.method != "full",
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": True},
        optim="adamw_torch",
        save_strategy="no",
        report_to="none",
        **({"fsdp": True, "fsdp_config": fsdp_config} if is_sharded else {}),
    )
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_quant_storage=torch.bfloat16 if is_sharded else torch.uint8,
    )
    quantization = {"quantization_config": nf4} if options.method == "QLoRA" else {}
    if quantization:
        modeling_mixtral.MixtralSparseMoeBlock = LinearExperts
        register_checkpoint_conversion_mapping(
            "mixtral", [WeightRenaming(".block_sparse_moe.", ".mlp.")], overwrite=True
        )
    # The published runs used no kernels from the Hub, which transformers would now download.
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.bfloat16, use_cache=False, use_kernels=False, **quantization
    )
    if options.upcast:
        model = prepare_model_for_kbit_training(model)
    if options.method != "full":
        targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
        model = get_peft_model(model, LoraConfig(r=16, lora_dropout=0.1, target_modules=targets, task_type="CAUSAL_LM"))
    samples = [{"input_ids": each, "labels": each} for each in torch.randint(model.config.vocab_size, (512, TOKENS))]
    trainer = ChunkedLossTrainer if options.loss == "chunked" else Trainer
    callbacks = [costs, CheckpointAroundFsdp()] if is_sharded else [costs]
    trainer(model, arguments, train_dataset=samples, callbacks=callbacks).train()


if __name__ == "__main__":
    main()
