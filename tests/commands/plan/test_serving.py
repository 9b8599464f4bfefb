import json
import runpy
import statistics
from dataclasses import asdict
from pathlib import Path

import pytest

from support.commands import GIB
from tuiwatch.commands.plan.building import BuiltModel, build
from tuiwatch.commands.plan.gpus import parse_gpus
from tuiwatch.commands.plan.output import serving_rows
from tuiwatch.commands.plan.results import ServingOptions
from tuiwatch.commands.plan.serving.estimate import estimate_serving
from tuiwatch.errors import UserError
from tuiwatch.render.text import plain_text
from tuiwatch.units import MIB

BENCHMARK = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks" / "published_serving.py"))
config, CONFIGS = BENCHMARK["config"], BENCHMARK["CONFIGS"]
LLAMA = CONFIGS["Llama-3.1-8B"]
FALCON_40B = {"hidden_size": 8192, "num_attention_heads": 128, "num_kv_heads": 8, "new_decoder_architecture": True}
TWO_LAYERS = {"num_hidden_layers": 2}
STATE_AND_ATTENTION = TWO_LAYERS | {"layer_types": ["linear_attention", "full_attention"]}


@pytest.fixture
def serve(tmp_path):
    def estimate(values, gpus="79.19GiB", seq=1024, quantize=None, **options):
        (path := tmp_path / "config.json").write_text(json.dumps(values))
        built = build(str(path), options.get("dtype"), quantize=quantize)
        return estimate_serving(built, ServingOptions(seq, **options), parse_gpus(gpus) if gpus else ())

    return estimate


def text(serving):
    return " ".join(plain_text(serving_rows(serving, 80), 80).split())


def test_the_published_rows_are_met_and_no_verdict_is_wrong():
    errors = [(abs(error), cause) for error, cause in BENCHMARK["errors"]()]
    assert statistics.median(error for error, _ in errors) < 0.03
    assert all(error < 0.1 for error, cause in errors if not cause) and max(errors)[0] < 1


@pytest.mark.parametrize(
    ("values", "options", "activations_gib"),
    [
        (config("llama", 2, 4096, 11008, 32, 32, 32016, 16384), {}, 0.77),
        (config("phi3", 2, 5120, 17920, 40, 10, 100352, 16384), {}, 1.52),
        (config("qwen3_moe", 2, 2048, 6144, 32, 4, 151936, 40960, moe_intermediate_size=768), {}, 2.68),
        (LLAMA | TWO_LAYERS, {"dtype": "float32"}, 2.21),
    ],
    ids=["CodeLlama-7b", "phi-4", "Qwen3-30B-A3B", "Llama-3.1-8B in fp32"],
)
def test_activations_match_other_logs_of_the_same_source(serve, values, options, activations_gib):
    assert serve(values, **options).activations_bytes / GIB == pytest.approx(activations_gib, rel=0.03)


@pytest.mark.parametrize(
    ("values", "gpus", "layer_bytes"),
    [
        ({"model_type": "falcon"}, 1, 2 * 64 * 2),
        ({"model_type": "falcon"} | FALCON_40B, 2, 2 * 4 * 64 * 2),
        ({"model_type": "gpt_bigcode"}, 4, 2 * 64 * 2),
        ({"model_type": "gpt2"}, 1, 2 * 768 * 2),
        (LLAMA, 16, 2 * 128 * 2),
        (LLAMA | {"head_dim": 64}, 1, 2 * 8 * 64 * 2),
        (CONFIGS["DeepSeek-V2-Lite"], 4, 576 * 2),
    ],
)
def test_a_tokens_cache_follows_the_kind_of_attention(serve, values, gpus, layer_bytes):
    assert serve(values | TWO_LAYERS, tensor_parallel=gpus).kv_bytes_per_token == 2 * layer_bytes


def test_a_vision_language_model_is_read_from_its_text_config(serve):
    serving = serve({"model_type": "llava", "text_config": LLAMA | TWO_LAYERS})
    assert serving.kv_bytes_per_token == 8192 and "image or audio encoder" in text(serving)


def test_a_window_bounds_a_request_and_uneven_kinds_of_layer_are_padded(serve):
    values = config("gemma3_text", 8, 64, 128, 2, 1, 1000, 8192, head_dim=32, sliding_window=513)
    serving = serve(
        values | {"layer_types": ["sliding_attention"] * 5 + ["full_attention"] * 3}, seq=8192, batch_tokens=256
    )
    assert (serving.kv_bytes_per_token, serving.request_bytes) == (8 * 128, 128 * (3 * 8192 + 6 * (1024 + 16)))
    assert "its 513 tokens and two batches" in text(serving) and "from 8 layers to 9" in text(serving)


def test_a_window_over_the_whole_model_counts_too(serve):
    serving = serve({"model_type": "mistral"} | TWO_LAYERS, seq=32768, batch_tokens=1024)
    assert serving.request_bytes == (4096 + 2048 + 16) * serving.kv_bytes_per_token


@pytest.mark.parametrize(
    ("values", "block_tokens"),
    [
        (CONFIGS["Qwen3.5-27B"] | STATE_AND_ATTENTION, 832),
        ({"model_type": "qwen3_next"} | STATE_AND_ATTENTION, 576),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M*-"}, 1040),
        ({"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"]} | TWO_LAYERS, 272),
        ({"model_type": "jamba", "attn_layer_offset": 1} | TWO_LAYERS, 80),
        ({"model_type": "falcon_h1", "num_hidden_layers": 1}, 144),
        ({"model_type": "lfm2", "full_attn_idxs": [1]} | TWO_LAYERS, 16),
    ],
    ids=lambda each: each["model_type"] if isinstance(each, dict) else None,
)
def test_a_state_sets_the_size_of_a_block_and_takes_three(serve, values, block_tokens):
    serving = serve(values, seq=1)
    assert serving.request_bytes == (1 + 3) * block_tokens * serving.kv_bytes_per_token
    assert "a state of fixed size in 1 layer." in text(serving)


def test_a_hybrid_with_fewer_blocks_than_a_batch_has_requests_is_tight(serve):
    serving = serve(CONFIGS["Qwen3.5-27B"], seq=32768)
    assert serving.verdict == "tight" and "max_num_seqs of 256" in text(serving)
    assert serve(CONFIGS["Qwen3.5-27B"], seq=32768, batch_requests=256).verdict == "fits"


def test_heads_may_differ_by_layer_and_shared_layers_keep_nothing(serve):
    values = CONFIGS["Gemma-4-26B-A4B"] | {"num_hidden_layers": 12, "num_kv_shared_layers": 6}
    assert serve(values).kv_bytes_per_token == 2 * 2 * (5 * 8 * 256 + 2 * 512)
    assert serve(values, tensor_parallel=4).kv_bytes_per_token == 2 * 2 * (5 * 2 * 256 + 512)


@pytest.mark.parametrize(("gpus", "batch"), [("24GiB", 2048), ("79.19GiB", 8192), ("179GiB", 16384)])
def test_by_default_vllm_takes_the_whole_card_less_its_context_and_margin(serve, gpus, batch):
    serving = serve(LLAMA | TWO_LAYERS, gpus)
    assert (serving.options.batch_tokens, serving.budget_bytes, serving.verdict) == (batch, serving.room_bytes, "fits")
    assert serving.margin_bytes == 512 * MIB + max(GIB, int(0.75 * serving.activations_bytes))


def test_graphs_come_out_of_the_share(serve):
    captured, eager = (serve(LLAMA, enforce_eager=each) for each in (False, True))
    assert eager.kv_bytes - captured.kv_bytes == captured.graphs_bytes == pytest.approx(0.91 * GIB, rel=0.1)
    assert "CUDA graphs ≈" in text(captured) and "no CUDA graphs" in text(eager)


def test_a_request_takes_whole_blocks(serve):
    serving = serve(LLAMA | TWO_LAYERS, seq=17)
    assert (serving.request_bytes, serving.requests) == (32 * 8192, serving.tokens // 32)


def test_float32_is_served_in_16_bits_unless_asked_for(serve):
    values = LLAMA | TWO_LAYERS | {"dtype": "float32"}
    halved, kept = serve(values), serve(values, dtype="float32")
    assert (kept.weights_bytes, kept.kv_bytes_per_token) == (2 * halved.weights_bytes, 2 * 8192)
    assert "in 16 bits" in text(halved) and not kept.notes


def test_the_smallest_of_the_cards_used_decides_and_none_gives_no_count(serve):
    small = serve(LLAMA | TWO_LAYERS, "0,80GiB,24GiB,8GiB", tensor_parallel=2)
    assert (small.room_bytes, small.options.batch_tokens, small.options.batch_requests) == (24 * GIB, 2048, 256)
    assert small.verdict == "fits" and "Assumes vLLM 0.36 with all of the GPU" in text(small)
    unplaced = serve(LLAMA | TWO_LAYERS, None)
    assert (unplaced.kv_bytes, unplaced.requests, unplaced.verdict) == (None, None, None)
    assert "needs --gpus" in text(unplaced)


def test_a_share_that_leaves_nothing_for_warm_up_is_tight(serve):
    serving = serve(LLAMA | TWO_LAYERS, gpu_utilization=0.99)
    assert serving.verdict == "tight" and "Lower --gpu-utilization" in text(serving)


def test_each_change_gives_what_its_flags_then_give(serve):
    serving = serve(LLAMA, "24GiB", seq=65536)
    assert (serving.verdict, serving.requests) == ("does not fit", 0) and json.dumps(asdict(serving))
    options = {
        "--seq 32768": {"seq": 32768},
        "--kv-dtype fp8": {"kv_dtype": "fp8"},
        "--tensor-parallel 2": {"tensor_parallel": 2},
        "--quantize nf4": {"quantize": "nf4"},
    }
    assert [change.flags for change in serving.changes] == list(options)
    for change in serving.changes:
        after = serve(LLAMA, "24GiB", **{"seq": 65536} | options[change.flags])
        assert (change.requests, change.kv_bytes) == (after.requests, pytest.approx(after.kv_bytes, rel=0.005))
        assert change.flags in text(serving)


def test_a_smaller_batch_is_offered_where_it_is_enough(serve):
    (change, *_) = serve(LLAMA, "24GiB", seq=53000).changes
    assert change.flags == "--batch-tokens 1024 --batch-requests 32"
    assert change.kv_bytes == serve(LLAMA, "24GiB", seq=53000, batch_tokens=1024, batch_requests=32).kv_bytes


def test_a_change_for_a_hybrid_has_the_batch_with_which_vllm_starts(serve):
    hybrid = CONFIGS["Qwen3.5-27B"]
    change = next(each for each in serve(hybrid, "62GiB", seq=262144).changes if each.flags.startswith("--seq"))
    _, seq, flag, requests = change.flags.split()
    after = serve(hybrid, "62GiB", seq=int(seq), batch_requests=int(requests))
    assert (flag, change.verdict, change.kv_bytes) == ("--batch-requests", "fits", after.kv_bytes)


@pytest.mark.parametrize(
    "values", [CONFIGS["Mixtral-8x7B"], {"model_type": "deepseek_v3", "vocab_size": 32000}], ids=["experts", "latent"]
)
def test_nf4_is_served_with_its_experts_packed_and_as_it_was_offered(serve, values):
    values = values | TWO_LAYERS | {"dtype": "bfloat16", "max_position_embeddings": 4096}
    offered = next(change for change in serve(values, "6GiB").changes if change.flags == "--quantize nf4")
    serving = serve(values, "6GiB", quantize="nf4")
    assert serving.weights_bytes == pytest.approx(offered.weights_bytes, abs=1024) and "bnb-plugin" in text(serving)


def test_packed_weights_are_split_too(serve):
    one, two = (serve(LLAMA, quantize="nf4", tensor_parallel=gpus).weights_bytes for gpus in (1, 2))
    assert one / GIB == pytest.approx(5.64, abs=0.01) and two / one == pytest.approx(0.5, abs=0.005)


@pytest.mark.parametrize(
    ("values", "options", "said"),
    [
        ({"model_type": "bert"}, {}, "generates no text"),
        ({"model_type": "bert", "architectures": ["BertLMHeadModel"]}, {}, "an encoder,"),
        ({"model_type": "t5"}, {}, "encoder-decoder"),
        ({"model_type": "mamba"}, {}, "no attention"),
        ({"model_type": "minimax"}, {}, "a state of an unknown kind"),
        ({"model_type": "recurrent_gemma", "block_types": ["recurrent", "attention"]}, {}, "RecurrentBlock layers"),
        ({"model_type": "mixtral"}, {"quantize": "int8"}, "not with experts"),
        ({"model_type": "gpt2"}, {"seq": 1025}, "1,024 positions"),
        ({"model_type": "gpt2"}, {"tensor_parallel": 5}, "12 attention heads"),
        ({"model_type": "starcoder2"}, {"tensor_parallel": 3}, "2 KV heads"),
        ({"model_type": "gpt2"}, {"tensor_parallel": 4, "gpus": "2x24GiB"}, "there are 2"),
        ({"model_type": "gpt2"}, {"gpu_utilization": 95}, "up to 1"),
    ],
)
def test_what_cannot_be_estimated_is_refused_with_the_reason(serve, values, options, said):
    with pytest.raises(UserError, match=said):
        serve(values | TWO_LAYERS, **options)


def test_a_module_without_a_config_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(UserError, match="no transformers config"):
        estimate_serving(BuiltModel(torch.nn.Linear(2, 2)), ServingOptions(16), ())
