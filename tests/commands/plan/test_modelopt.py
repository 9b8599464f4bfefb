import json
from pathlib import Path

import pytest

pytest.importorskip("transformers")

TINY = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
TINY |= {"num_key_value_heads": 4, "vocab_size": 512, "dtype": "bfloat16", "max_position_embeddings": 64}
LLAMA = {"model_type": "llama", **TINY}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4, **TINY}
ATTENTION, MLP, HEAD = 4 * 128 * 128, 3 * 128 * 256, 512 * 128
# Each is what one parameter saves, in bytes.
NVFP4, FP8 = 2 - 0.5625, 1
FP8_CACHE = {"dynamic": False, "num_bits": 8, "type": "float"}
SERVE = "--serve --seq 16 --gpus 24GiB --json"


def saved_bytes(run, model, stated):
    plain, packed = (run(each, "--json")["model"]["bytes"] for each in (model, model | {"quantization_config": stated}))
    return pytest.approx(plain - packed, abs=64)


@pytest.mark.parametrize(
    ("stated", "saved"),
    [
        ({"quant_algo": "NVFP4", "ignore": ["lm_head"]}, 2 * (ATTENTION + MLP) * NVFP4),
        ({"quant_algo": "NVFP4"}, 2 * (ATTENTION + MLP) * NVFP4),
        ({"quant_algo": "NVFP4", "ignore": ["model.layers.*.self_attn*"]}, (2 * MLP + HEAD) * NVFP4),
        ({"quant_algo": "FP8", "exclude_modules": ["lm_head", "backbone.layers.0.*"]}, (ATTENTION + MLP) * FP8),
    ],
)
def test_all_but_the_excluded_layers_are_packed(run, stated, saved):
    assert saved_bytes(run, LLAMA, {"quant_method": "modelopt"} | stated) == saved


def test_mixed_precision_packs_only_the_layers_that_it_lists(run):
    layers = {f"model.layers.0.block_sparse_moe.experts.{index}.w1": {"quant_algo": "NVFP4"} for index in range(4)}
    layers["model.layers.1.self_attn.q_proj"] = {"quant_algo": "FP8"}
    layers["model.layers.1.self_attn.o_proj"] = {"quant_algo": "W4A16_NVFP4"}
    stated = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    assert saved_bytes(run, MIXTRAL, stated) == 4 * MLP * NVFP4 + 128 * 128 * (FP8 + NVFP4)


def test_a_file_beside_the_config_may_state_it_all(run):
    stated = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": ["lm_head"]}
    Path("config.json").write_text(json.dumps(LLAMA))
    Path("hf_quant_config.json").write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": stated}))
    plan = run(".", SERVE)
    assert (plan["quantization"], plan["serving"]["options"]["kv_dtype"]) == ("ModelOpt NVFP4", "fp8")
    assert run(LLAMA, SERVE)["quantization"] is None
    Path("hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}))
    assert 'hf_quant_config.json.quantization.quant_algo is "W4A8_AWQ"' in run("config.json", status=2)


@pytest.mark.parametrize(
    "stated",
    [
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        {
            "quant_method": "compressed-tensors",
            "format": "nvfp4-pack-quantized",
            "config_groups": {
                "group_0": {
                    "targets": ["Linear"],
                    "weights": {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16},
                }
            },
        },
    ],
)
def test_a_checkpoint_chooses_the_type_of_its_cache(run, stated):
    plain = run(LLAMA, SERVE)["serving"]
    packed = run(LLAMA | {"quantization_config": stated | {"kv_cache_scheme": FP8_CACHE}}, SERVE)["serving"]
    assert plain["kv_bytes_per_token"] == 2 * packed["kv_bytes_per_token"]
    assert plain["weights_bytes"] - packed["weights_bytes"] == 2 * (ATTENTION + MLP) * NVFP4
