"""Small language models, their tokenizer and data sets, in local folders that transformers and TRL can load.

`python -m tests.support.language_models FOLDER` writes a Llama and a data set for each of TRL's trainers.
"""

import json
import sys
from pathlib import Path

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
EXPERTS = {
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 32},
}
_CHAT = "{% for m in messages %}{{ m['role'] }} {{ m['content'] }} </s> {% endfor %}"


def tokenizer(vocab_size=2048):
    """Return a tokenizer with one token for each of the words w3, w4 and so on."""
    import tokenizers
    import transformers

    names = ["<pad>", "</s>", "<unk>", *(f"w{each}" for each in range(3, vocab_size - 1))]
    names.append("abcdef")  # transformers encodes this word to prepare its stop strings.
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: at for at, name in enumerate(names)}, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="</s>", unk_token="<unk>", chat_template=_CHAT
    )


def model(model_type="llama", vocab_size=2048, **changes):
    import transformers

    tokens = {"vocab_size": vocab_size, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **SIZES | EXPERTS.get(model_type, {}) | tokens | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def save_model(folder, model_type="llama", vocab_size=2048, **changes):
    model(model_type, vocab_size, **changes).save_pretrained(folder)
    tokenizer(vocab_size).save_pretrained(folder)
    return str(folder)


def rows(trainer, count=64, words=24):
    """Return examples for the trainer `sft`, `dpo` or `grpo`."""
    columns = {"sft": ["text"], "dpo": ["prompt", "chosen", "rejected"], "grpo": ["prompt"]}[trainer]
    texts = ("".join(f" w{3 + (row + each) % 50}" for each in range(words - row % 4)) for row in range(count))
    return [dict.fromkeys(columns, text) for text in texts]


def save_data(folder, trainer, **sizes):
    """Write a folder that `datasets.load_dataset` and TRL's `--dataset_name` accept."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "train.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows(trainer, **sizes)))
    return str(folder)


if __name__ == "__main__":
    save_model(Path(sys.argv[1], "llama"))
    for name in ("sft", "dpo", "grpo"):
        save_data(Path(sys.argv[1], name), name)
