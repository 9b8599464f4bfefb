"""The guide to sizing a script or a model does what it shows."""

import json
import os

# A folder with the hub's name for this model takes the place of a download.
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}


def test_will_it_fit(read):
    reader = read("docs/will-it-fit.md", "rtx3090x6")
    no_gpu = os.environ | {name: reader.env[name] for name in ("PATH", "VIRTUAL_ENV", "LANG")} | {"HF_HUB_OFFLINE": "1"}
    assert "smaller batch of 4," in reader.run("--simulate --cards 24GiB,h100", env=no_gpu)
    assert "the largest batch is 6:" in reader.run("--simulate --cards 24GiB --largest", env=no_gpu)
    reader.run("fit --set")

    (model := reader.folder / "meta-llama/Llama-3.1-8B").mkdir(parents=True)
    (model / "config.json").write_text(json.dumps(LLAMA))
    reader.run("--gpus 2x12GiB", env=no_gpu)
    assert "The largest --batch that fits is 9." in reader.run("--train", env=no_gpu)
    assert "holds 59 requests" in reader.run("--serve", env=no_gpu)
