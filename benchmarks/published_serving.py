"""Compare `plan --serve` with vLLM's start-up logs that others have published.

    python benchmarks/published_serving.py

The starts are vLLM 0.19's on H100s, from llm-d-incubation/llm-d-planner (d3121e0). The requests name their sources.
"""

import json
import tempfile
from functools import cache
from pathlib import Path

from tuiwatch.commands.plan.building import build
from tuiwatch.commands.plan.gpus import parse_gpus
from tuiwatch.commands.plan.results import ServingOptions
from tuiwatch.commands.plan.serving.estimate import estimate_serving
from tuiwatch.units import GIB


def config(model_type, layers, hidden, intermediate, heads, kv_heads, vocabulary, positions, **more):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "max_position_embeddings": positions,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    } | more


DEEPSEEK = {
    "kv_lora_rank": 512,
    "q_lora_rank": None,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
}
GEMMA_2 = {"tie_word_embeddings": True, "sliding_window": 4096}
GEMMA_3 = {"tie_word_embeddings": True, "sliding_window": 1024}
GEMMA_4 = GEMMA_3 | {"head_dim": 256, "attention_k_eq_v": True, "num_global_key_value_heads": 2}
GEMMA_4 |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
GEMMA_4 |= {"hidden_size_per_layer_input": 0}
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
SIGLIP |= {"image_size": 896, "patch_size": 14, "vision_use_head": False}
FP8 = {"targets": ["Linear"], "weights": {"num_bits": 8, "type": "float", "strategy": "channel"}}
FP8 = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": FP8}}
QWEN_MOE = {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632, "num_experts_per_tok": 4}
QWEN_3_5 = {"head_dim": 256, "mamba_ssm_dtype": "float32"}


def gemma_3(*sizes, **more):
    text = config("gemma3_text", *sizes, 262208, 131072, **GEMMA_3, **more)
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    return {"model_type": "gemma3", "text_config": text, "vision_config": SIGLIP, "dtype": "bfloat16"}


CONFIGS = {
    "Llama-3.1-8B": config("llama", 32, 4096, 14336, 32, 8, 128256, 131072),
    "Qwen2.5-72B": config("qwen2", 80, 8192, 29568, 64, 8, 152064, 32768),
    "Mixtral-8x7B": config("mixtral", 32, 4096, 14336, 32, 8, 32000, 32768, num_local_experts=8, num_experts_per_tok=2),
    "DeepSeek-V2-Lite": config("deepseek_v2", 27, 2048, 10944, 16, 16, 102400, 163840, **DEEPSEEK),
    "Gemma-2-9B": config("gemma2", 42, 3584, 14336, 16, 8, 256000, 8192, head_dim=256, **GEMMA_2),
    "Gemma-2-27B": config("gemma2", 46, 4608, 36864, 32, 16, 256000, 8192, head_dim=128, **GEMMA_2),
    "Gemma-3-4B": gemma_3(34, 2560, 10240, 8, 4, head_dim=256),
    "Gemma-3-27B": gemma_3(62, 5376, 21504, 32, 16, head_dim=128),
    "Gemma-4-26B-A4B": config("gemma4_text", 30, 2816, 2112, 16, 8, 262144, 262144, **GEMMA_4),
    "Llama-3.3-70B-FP8": config("llama", 80, 8192, 28672, 64, 8, 128256, 131072, quantization_config=FP8),
    "Qwen1.5-MoE": config("qwen2_moe", 24, 2048, 5632, 16, 16, 151936, 8192, num_experts=60, **QWEN_MOE),
    "gpt-oss-20b": config("gpt_oss", 24, 2880, 2880, 64, 8, 201088, 131072, num_local_experts=32)
    | {"quantization_config": {"quant_method": "mxfp4"}},
    "Olmo-3-7B": config("olmo3", 32, 4096, 11008, 32, 32, 100278, 65536, sliding_window=4096),
    "Qwen3.5-27B": config("qwen3_5_text", 64, 5120, 17408, 24, 4, 248320, 262144, linear_num_value_heads=48) | QWEN_3_5,
    "Qwen3.6-35B-A3B": config("qwen3_5_moe_text", 40, 2048, 512, 16, 2, 248320, 262144, **QWEN_3_5),
}

# Each row has the model, its options, and one GPU's weights, activations and KV cache in GiB, and tokens.
# After the first seven, tokens are worked out from the logged blocks. gpt-oss-20b logged its sizes before it failed.
STARTS = [
    ("Llama-3.1-8B", {}, (14.99, 1.89, 58.11, 476_016)),
    ("Llama-3.1-8B", {"kv_dtype": "fp8"}, (14.99, 1.89, 58.11, 952_032)),
    ("Llama-3.1-8B", {"tensor_parallel": 4}, (3.77, 1.89, 67.44, 2_209_792)),
    ("Qwen2.5-72B", {"tensor_parallel": 2}, (67.80, 2.29, 3.04, 19_920)),
    ("Mixtral-8x7B", {"tensor_parallel": 2}, (43.51, 1.21, 28.44, 465_936)),
    ("DeepSeek-V2-Lite", {}, (29.43, 1.93, 43.61, 1_505_552)),
    ("Gemma-2-9B", {}, (17.22, 3.65, 54.12, 168_880)),
    ("Gemma-2-27B", {}, (50.72, 3.66, 20.59, 58_672)),
    ("Gemma-3-4B", {}, (8.58, 3.89, 62.51, 468_144)),
    ("Gemma-3-27B", {}, (51.45, 3.99, 19.53, 36_560)),
    ("Llama-3.3-70B-FP8", {"tensor_parallel": 2}, (33.88, 1.96, 37.28, 244_304)),
    ("Qwen1.5-MoE", {}, (26.67, 2.47, 45.83, 250_304)),
    ("gpt-oss-20b", {}, (13.64, 2.87, 58.47, None)),
]
# The Triton kernel for MXFP4 keeps no workspace for the experts. Without it, the activations come to 2.86 GiB.
CAUSES = {"gpt-oss-20b": "workspace"}
# Each row has the model, its options, and whether its warm-up passed. All the other starts' did.
WARM_UPS = [
    ("gpt-oss-20b", {}, False),
    ("gpt-oss-20b", {"tensor_parallel": 2}, False),
    ("gpt-oss-20b", {"tensor_parallel": 2, "gpu_utilization": 0.9}, True),
    *((name, options, True) for name, options, _ in STARTS if name != "gpt-oss-20b"),
]
# Each row has the model, its options, one request's cache in GiB, and the cause of a large error.
REQUESTS = [
    # This is worked out from the source of vLLM 0.36.
    ("Gemma-3-27B", {"seq": 131_072}, 18, ""),
    # vllm-project/vllm#29796 divides 57.18 GiB by 11.12 requests. That vLLM had one batch of 2,048 tokens in flight.
    ("Olmo-3-7B", {"seq": 34_048, "batch_tokens": 1024}, 5.14, "whole share"),
    # Its counts of requests are those of the whole share, 0.9 of 79.25 GiB, as open-instruct works them out.
    ("Olmo-3-7B", {"seq": 34_048, "batch_tokens": 1024}, 0.9 * 79.25 / 11.12, ""),
    ("Olmo-3-7B", {"seq": 6144, "batch_tokens": 1024}, 0.9 * 79.25 / 23.73, ""),
    # noonghunna/club-3090#612 has 5.98 GiB for 4.33 requests, under vLLM 0.24.
    ("Qwen3.6-35B-A3B", {"seq": 131_072, "kv_dtype": "fp8"}, 5.98 / 4.33, ""),
    # vllm-project/vllm#41789 has 11.67 GiB for 193,624 tokens, with one batch of 16,384 tokens in flight.
    ("Gemma-4-26B-A4B", {"seq": 32_768, "kv_dtype": "fp8", "batch_tokens": 8192}, 11.67 * 32_768 / 193_624, ""),
]


@cache
def built(name):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "config.json")).write_text(json.dumps(CONFIGS[name]))
        return build(str(path))


def serve(name, **options):
    return estimate_serving(built(name), ServingOptions(**options), parse_gpus("79.19GiB"))


def label(name, options):
    gpus, kv_dtype = options.get("tensor_parallel"), options.get("kv_dtype")
    return name + (f", {gpus} GPUs" if gpus else "") + (f", {kv_dtype} cache" if kv_dtype else "")


def heading(*titles):
    print(f"\n| {' | '.join(titles)} |\n| ---{' | ---:' * (len(titles) - 1)} |")


def percent(error):
    return f"{round(error, 3):+.1%}".replace("+0.0%", "0.0%").replace("-0.0%", "0.0%")


def start_errors():
    heading("Served", "Weights, GiB", "Activations, GiB", "KV cache, GiB", "Tokens")
    for name, options, published in STARTS:
        # vLLM 0.19 left its graphs outside the share, so none of the cache went to them.
        found = serve(name, seq=8192, gpu_utilization=0.95, enforce_eager=True, **options)
        ours = found.weights_bytes / GIB, found.activations_bytes / GIB, found.kv_bytes / GIB, found.tokens
        errors = {index: ours[index] / real - 1 for index, real in enumerate(published) if real}
        cells = (f"{real:,} ({percent(errors[index])})" if real else "" for index, real in enumerate(published))
        print(f"| {label(name, options)} | {' | '.join(cells)} |")
        yield (max(errors.values(), key=abs), CAUSES.get(name, "")) if found.verdict == "fits" else (1, "")


def request_errors():
    heading("One request", "Tokens", "Published, GiB", "Estimate", "Error", "Cause")
    for name, options, published_gib, cause in REQUESTS:
        found = serve(name, **options)
        error = (ours := found.request_bytes / GIB) / published_gib - 1
        cells = (
            label(name, options),
            f"{options['seq']:,}",
            f"{published_gib:.2f}",
            f"{ours:.2f}",
            percent(error),
            cause,
        )
        print(f"| {' | '.join(cells)} |")
        yield (error, cause) if found.requests else (1, "")


def wrong_verdicts():
    """Check, with graphs, that just the starts that failed are warned of, and that Gemma 3 needs only one GPU."""
    wrong = [] if serve("Gemma-3-27B", seq=131_072).verdict == "fits" else ["Gemma-3-27B"]
    for name, options, passed in WARM_UPS:
        found = serve(name, **{"seq": 8192, "gpu_utilization": 0.95} | options)
        is_warned = found.verdict == "tight" and any(note.startswith("Warm-up") for note in found.notes)
        if is_warned == passed or not found.requests:
            wrong.append(label(name, options))
    print(f"\nOf {len(WARM_UPS) + 1} verdicts on serving, these are wrong: {'; '.join(wrong) or 'none'}.")
    return wrong


def errors():
    """Print the tables, and yield each row's error with its cause. A wrong verdict is an error of 1."""
    yield from start_errors()
    yield from request_errors()
    yield from ((1, "") for _ in wrong_verdicts())


if __name__ == "__main__":
    unexplained = [error for error, cause in errors() if abs(error) > 0.1 and not cause]
    raise SystemExit(1 if unexplained else 0)
