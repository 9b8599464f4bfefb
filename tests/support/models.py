"""Source for jobs that hold well-known models."""

import json

LLAMA_70B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}

# accelerate places and dispatches it; only the weights' values are never written.
PLACED_70B = f"""
import accelerate, torch, transformers, tuiwatch
config = transformers.AutoConfig.for_model(**json.loads({json.dumps(LLAMA_70B)!r}))
with accelerate.init_empty_weights():
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
room = {{0: "21GiB", **dict.fromkeys(range(1, 6), "23GiB"), "cpu": "100GiB"}}
places = accelerate.infer_auto_device_map(model, room, no_split_module_classes=["LlamaDecoderLayer"])
for name, place in places.items():
    model.get_submodule(name).to_empty(device=place)
model = accelerate.dispatch_model(model, places)
tuiwatch.watch(model)
"""
