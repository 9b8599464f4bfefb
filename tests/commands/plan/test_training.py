import json
import random
from pathlib import Path

import pytest
import torch

from support.commands import GIB, MIB
from tuiwatch.analysis.gpu_room import allowance
from tuiwatch.commands.plan.building import build
from tuiwatch.commands.plan.results import Recipe
from tuiwatch.commands.plan.training import repeats
from tuiwatch.commands.plan.training.estimate import largest_within
from tuiwatch.commands.plan.training.peaks import Estimator

MISTRAL = {"model_type": "mistral", "dtype": "bfloat16"}
LLAMA = {"model_type": "llama", "dtype": "bfloat16", "num_hidden_layers": 6, "hidden_size": 1024}
LLAMA |= {"intermediate_size": 2816, "num_attention_heads": 8}
LLAMA_2_70B = {"model_type": "llama", "dtype": "bfloat16", "num_hidden_layers": 80, "hidden_size": 8192}
LLAMA_2_70B |= {"intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
VISION = {"model_type": "clip_vision_model", "num_hidden_layers": 5, "hidden_size": 768}
LLAVA = {"model_type": "llava", "text_config": LLAMA, "vision_config": VISION}
OWN_MODELS = """
from torch import nn

class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)

    def forward(self, pair):
        return self.layer(pair[0]).tanh(), None

class Paired(nn.Sequential):
    def forward(self, x):
        return super().forward((x, None))[0]

def paired():
    return Paired(*(Pair() for _ in range(8)))

class Importing(nn.Linear):
    def forward(self, x):
        import absent_kernels

def importing():
    return Importing(4, 4)
"""
UNCHAINED = """
from torch import nn

class Ensemble(nn.Module):
    def __init__(self):
        super().__init__()
        self.members = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(6))

    def forward(self, x):
        return sum(member(x) for member in self.members)

class Twice(Ensemble):
    def forward(self, x):
        for member in [*self.members] * 2:
            x = member(x)
        return x

class Skips(Ensemble):
    def forward(self, x):
        kept = [x := member(x) for member in self.members]
        return sum(each.exp() for each in kept)

class Window(nn.Module):
    def __init__(self, width, index):
        super().__init__()
        self.layer, self.width, self.index = nn.Linear(64, 64), width, index

    def forward(self, x):
        y = self.layer(x).view(-1, self.width, 64)
        return x + ((y @ y.mT).softmax(-1) @ y).view_as(x)

def windows():
    return nn.Sequential(*(Window(width, index) for index, width in enumerate((2, 2, 64, 2, 64, 2, 64, 2))))

def shrinking():
    return nn.Sequential(*(nn.Sequential(nn.Conv1d(64, 64, 3), nn.ReLU()) for _ in range(6)))
"""


def training(run, model, options):
    return run(model, f"--train --json {options}")["training"]


def parts(plan, stage):
    return next(each["parts"] for each in plan["stages"] if each["name"] == stage)


def test_a_full_fine_tune_of_mistral_is_what_an_a100_measured(run, monkeypatch):
    monkeypatch.setenv("TORCH_CUBLAS_WORKSPACE_CACHE", "1")  # The PyTorch that was measured kept its workspaces.
    plan = training(run, MISTRAL, "--batch 4 --seq 4096 --checkpointing --gpus 80GiB")
    assert plan["peak_allocated_bytes"] == pytest.approx(72_434_837_504, abs=MIB)
    assert (plan["verdict"], plan["fits"], plan["changes"]) == ("fits", True, [])
    assert [sum(each["parts"].values()) for each in plan["stages"]] == [
        each["peak_allocated_bytes"] for each in plan["stages"]
    ]


@pytest.mark.parametrize(
    ("config", "recipe"),
    [
        ({"model_type": "gemma2"}, Recipe(2, 64, autocast="bfloat16")),
        ({"model_type": "t5", "num_layers": 5, "decoder_start_token_id": 0}, Recipe(2, 64, checkpointing=True)),
        ({"model_type": "deepseek_v3", "num_hidden_layers": 8}, Recipe(1, 64, shard="fsdp", ranks=4)),
        (LLAMA, Recipe(1, 64, lora=8, accumulate=2, shard="zero2", ranks=2)),
        (LLAMA, Recipe(4, 512, loss="chunked", lora=8, checkpointing=True, shard="fsdp1", ranks=2)),
    ],
)
def test_a_few_blocks_give_what_every_block_gives(run, config, recipe):
    Path("model.json").write_text(json.dumps({"num_hidden_layers": 7} | config))
    built = build("model.json")
    quick = Estimator(built)
    assert quick.stages(recipe) == Estimator(built, every_block=True).stages(recipe)
    assert len(quick.step(recipe).weights) < len(built.module.state_dict()) * (3 if recipe.lora else 1)
    assert max(weight.copies for weight in quick.step(recipe).weights) > 1


@pytest.mark.parametrize("name", ["Ensemble", "Twice", "Skips", "windows", "shrinking"])
def test_like_blocks_that_are_not_a_plain_chain_are_counted_right(run, name):
    Path("odd.py").write_text(UNCHAINED)
    built, recipe = build(f"odd.py:{name}"), Recipe(32, input_shape=(64, 64))
    assert repeats.find_stacks(torch, built.module)
    assert Estimator(built).stages(recipe) == Estimator(built, every_block=True).stages(recipe)


def test_lora_trains_fp32_adapters_and_says_each_default(run):
    document = run(LLAMA, "--train --seq 128 --lora 8 --lora-targets q_proj,v_proj --json")
    plan, adapters = document["training"], 6 * 2 * 2 * 8 * 1024
    assert plan["trainable_parameters"] == adapters
    assert parts(plan, "optimizer")["gradients_bytes"] == 4 * adapters
    assert document["model"]["trainable_parameters"] == 0
    halved = training(run, LLAMA, "--seq 128 --lora 8 --lora-targets q_proj,v_proj --lora-dtype bf16")
    assert parts(halved, "optimizer")["gradients_bytes"] == 2 * adapters
    text = run(LLAMA, "--train --seq 128 --lora 8 --quantize nf4")
    for default in ("all-linear", "float32 adapters", "with double quantisation", "no upcast", "dropout 0", "adamw"):
        assert default in text


def test_a_target_in_one_block_is_found(run):
    assert training(run, LLAMA, "--seq 8 --lora 8 --lora-targets layers.3.self_attn.q_proj")[
        "trainable_parameters"
    ] == (2 * 8 * 1024)


def test_an_upcast_doubles_what_is_not_quantised(run):
    plain, upcast = (
        parts(training(run, LLAMA, f"--seq 8 --lora 8 --quantize nf4 {option}"), "forward")["weights_bytes"]
        for option in ("", "--upcast")
    )
    assert upcast - plain == 2 * (2 * 32000 * 1024 + 13 * 1024)


def test_sharding_gives_one_rank_s_parts(run):
    alone, ddp, fsdp = (
        training(run, LLAMA, f"--seq 8 {options}")
        for options in ("", "--shard ddp --ranks 4", "--shard fsdp --gpus 4x8G")
    )
    whole = parts(alone, "optimizer")
    assert ddp["peak_allocated_bytes"] - alone["peak_allocated_bytes"] == whole["gradients_bytes"]
    assert parts(fsdp, "optimizer")["optimizer_bytes"] == whole["optimizer_bytes"] // 4
    assert parts(fsdp, "forward")["communication_bytes"] > 2 * 2 * 32000 * 1024
    assert (alone["nccl_bytes"], fsdp["ranks"]) == (0, 4)
    assert fsdp["nccl_bytes"] > 0


@pytest.mark.parametrize(
    ("peak_bytes", "used_mib", "ranks"),
    [
        (72_434_837_504, 77_256, 1),
        (36_225_939_968, 44_382, 2),
        (26_704_571_904, 29_576, 1),
        (15_144_870_400, 18_678, 2),
        (16_373_838_336, 19_912, 1),
        (9_424_594_432, 13_284, 2),
        (57_554_708_992, 63_398, 2),
        (36_731_843_072, 38_064, 1),
    ],
)
def test_a_card_just_as_large_as_a_published_run_used_is_tight(peak_bytes, used_mib, ranks):
    extra = allowance(peak_bytes, ranks)
    verdicts = [extra.verdict(spare_bytes) for spare_bytes in (GIB, used_mib * MIB - peak_bytes, 10 * GIB)]
    assert verdicts == ["does not fit", "tight", "fits"]


A100 = "--seq 4096 --checkpointing --autocast bf16 --gpus 79.15GiB"
ON_ATTENTION = "--lora 16 --lora-targets q_proj,k_proj,v_proj,o_proj --lora-dropout 0.1"


@pytest.mark.parametrize(
    ("model", "options", "peak_gib", "used_gib"),
    [
        (MISTRAL | {"vocab_size": 128256}, "--batch 4 --loss chunked", 23.2, 24.9),
        (MISTRAL, "--batch 4 --shard fsdp1 --ranks 2", 20.45, 25.6),
        (MISTRAL, "--batch 8 --quantize nf4 --upcast", 34.46, 45.0),
        (LLAMA_2_70B, "--batch 2 --quantize nf4 --shard fsdp1 --ranks 2", 43.48, 51.4),
    ],
)
def test_adapters_take_what_an_a100_measured_and_its_cache_is_allowed_for(run, model, options, peak_gib, used_gib):
    plan = training(run, model | {"sliding_window": None}, f"{A100} {ON_ATTENTION} {options}")
    assert plan["peak_allocated_bytes"] / GIB == pytest.approx(peak_gib, rel=0.03)
    assert plan["verdict"] == "fits"
    assert plan["needed_bytes"] / GIB >= used_gib


def test_a_run_that_ran_out_under_fsdp1_is_not_said_to_fit_and_is_offered_fsdp2(run):
    plan = training(run, LLAMA_2_70B, f"{A100} {ON_ATTENTION} --batch 4 --quantize nf4 --shard fsdp1 --ranks 2")
    assert plan["fits"] is False
    assert "--shard fsdp" in [each["flags"] for each in plan["changes"]]


def test_the_loss_is_named_and_a_chunked_one_is_the_first_change(run):
    model, given = LLAMA | {"vocab_size": 256000}, "--batch 4 --seq 2048 --lora 8 --gpus 16GiB"
    full, chunked = training(run, model, given), training(run, model, f"{given} --loss chunked")
    assert (full["loss"], full["verdict"], chunked["verdict"]) == ("full", "does not fit", "fits")
    assert full["changes"][0]["flags"] == "--loss chunked"
    assert full["changes"][0]["peak_allocated_bytes"] == chunked["peak_allocated_bytes"]
    assert "a full loss" in " ".join(full["assumptions"])
    assert "a chunked loss" in " ".join(chunked["assumptions"])


@pytest.mark.parametrize(
    "model",
    [
        {"model_type": "gpt2", "n_layer": 2},
        {"model_type": "gemma2", "num_hidden_layers": 2},
        {"model_type": "t5", "num_layers": 2, "decoder_start_token_id": 0},
        {"model_type": "bert", "num_hidden_layers": 2},
        LLAVA,
    ],
)
def test_a_chunked_loss_holds_no_logits_in_any_kind_of_language_model(run, model):
    full, chunked = (
        training(run, model, f"--batch 32 --seq 512 --lora 8 --loss {each}") for each in ("full", "chunked")
    )
    assert full["peak_allocated_bytes"] - chunked["peak_allocated_bytes"] > 32 * 512 * 30000 * 4
    assert full["trainable_parameters"] == chunked["trainable_parameters"]


@pytest.mark.parametrize(
    "model",
    [
        {
            "model_type": "phi",
            "num_hidden_layers": 1,
            "hidden_size": 64,
            "num_attention_heads": 2,
            "intermediate_size": 64,
        },
        {"model_type": "bart", "encoder_layers": 1, "decoder_layers": 1, "d_model": 64},
    ],
)
def test_a_chunked_loss_takes_in_the_bias_of_the_logits(run, model):
    document = run(model, "--train --json --batch 64 --seq 512 --loss chunked")
    assert document["notes"] == []
    assert document["training"]["peak_allocated_bytes"] < 64 * 512 * 50000 * 4


def test_a_chunked_loss_is_not_offered_with_an_adapter_on_the_head(run):
    given = "--batch 4 --seq 2048 --lora 8 --lora-targets q_proj,lm_head --gpus 16GiB"
    plan = training(run, LLAMA | {"vocab_size": 256000}, given)
    assert plan["changes"] and "chunked" not in json.dumps(plan)


def test_fsdp_on_the_same_gpus_is_offered_in_place_of_zero3(run):
    given = "--seq 512 --shard zero3 --loss chunked --checkpointing --optimizer adamw-fused --gpus 4x28GiB"
    assert training(run, MISTRAL, given)["changes"][0]["flags"] == "--shard fsdp"


def test_fsdp1_keeps_the_inputs_of_blocks_that_take_a_tuple(run):
    Path("own.py").write_text(OWN_MODELS)
    given = "--input-shape 4096x64 --lora 4 --lora-targets layer --checkpointing --ranks 2 --shard"
    first, second = (training(run, "own.py:paired", f"{given} {each}") for each in ("fsdp1", "fsdp"))
    assert first["peak_allocated_bytes"] > second["peak_allocated_bytes"]


def test_an_import_that_fails_in_forward_is_reported_as_one(run):
    Path("own.py").write_text(OWN_MODELS)
    said = run("own.py:importing", "--train --input-shape 4", status=2)
    assert "failed on an import: ModuleNotFoundError: No module named 'absent_kernels'" in said
    assert "fake tensors" not in said


@pytest.mark.parametrize(("name", "rest"), [("batch", "--seq 256"), ("seq", "--batch 2")])
def test_the_largest_fits_and_the_next_does_not(run, name, rest):
    found = training(run, LLAMA, f"{rest} --largest {name} --gpus 8GiB")
    at, beyond = (training(run, LLAMA, f"{rest} --{name} {found['largest'] + more} --gpus 8GiB") for more in (0, 1))
    assert (at["verdict"], beyond["verdict"]) == ("fits", "tight")
    assert at["stages"] == found["stages"]


def test_the_largest_seq_stops_at_the_model_s_positions_and_may_be_none(run):
    assert "is 1024, which is all that the model takes" in run(
        {"model_type": "gpt2"}, "--train --largest seq --gpus 80G"
    )
    assert "No --batch fits" in run(LLAMA, "--train --seq 8 --largest batch --gpus 600MiB")


def test_the_search_is_exact_and_short():
    chance = random.Random(0)
    for _ in range(300):
        lines = [(chance.randrange(10**10), chance.choice([0, chance.randrange(10**8)])) for _ in range(3)]
        lines.append((0, 10**5))
        limit, asked = chance.randrange(3 * 10**10), []

        def peak(value, lines=lines, asked=asked):
            asked.append(value)
            return max(start + slope * value for start, slope in lines)

        found = largest_within(peak, limit, 2)
        assert len(asked) <= 12
        assert peak(found + 1) > limit
        assert not found or peak(found) <= limit


def test_each_way_forward_fits_and_has_its_own_figure(run):
    given = "--batch 4 --seq 2048 --gpus 40GiB"
    changes = training(run, MISTRAL, given)["changes"]
    assert ["--lora" in each["flags"] for each in changes] == [True, False]
    for change in changes:
        plan = training(run, MISTRAL, f"{given} {change['flags']}")
        assert (plan["verdict"], plan["peak_allocated_bytes"]) == ("fits", change["peak_allocated_bytes"])


def test_a_change_for_a_float32_mixture_is_what_its_flags_give(run):
    mixture, given = {"model_type": "mixtral"}, "--seq 2048 --gpus 2x80GiB"
    changes = training(run, mixture, given)["changes"]
    assert "--lora 16 --dtype bfloat16 --shard fsdp --ranks 2" in changes[0]["flags"]
    assert (
        training(run, mixture, f"{given} {changes[0]['flags']}")["peak_allocated_bytes"]
        == (changes[0]["peak_allocated_bytes"])
    )
    assert not any("--quantize" in each["flags"] for each in changes)


def test_a_change_names_the_flag_that_it_replaces(run):
    changes = training(run, MISTRAL, "--seq 16384 --lora 16 --selective-checkpointing --gpus 48GiB")["changes"]
    assert changes[0]["flags"] == "--checkpointing and no --selective-checkpointing"


def test_a_mixture_takes_the_usual_targets(run):
    mixture = LLAMA | {"model_type": "qwen3_moe", "num_experts": 8}
    some, more = (
        training(run, mixture, f"--seq 8 --lora 8 --lora-targets q_proj{rest}") for rest in ("", ",down_proj")
    )
    assert some["trainable_parameters"] < more["trainable_parameters"]


def test_a_change_that_keeps_the_result_comes_first(run):
    changes = training(run, MISTRAL, "--batch 8 --seq 4096 --gpus 80GiB")["changes"]
    assert changes[0]["flags"] == "--optimizer adamw-fused --checkpointing"


def test_a_tower_that_gets_no_image_is_frozen_and_said_to_be(run):
    document = run(LLAVA, "--train --seq 16 --json")
    assert "frozen, since the batch does not reach them: model.vision_tower, model.multi" in document["notes"][0]
    trained = document["training"]["trainable_parameters"]
    assert trained == document["model"]["trainable_parameters"] == run(LLAMA, "--json")["model"]["parameters"]
    assert document["training"]["peak_allocated_bytes"] > 5 * 2 * trained


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ({"model_type": "mamba", "num_hidden_layers": 1}, "--train --seq 512", "one token at a time"),
        ({"model_type": "rwkv", "num_hidden_layers": 2}, "--train --seq 512", "one token at a time"),
        (
            LLAMA,
            "--train --seq 8 --lora 8 --lora-targets q_proj,qproj",
            "no layer 'qproj' to adapt. It has: embed_tokens, q_proj",
        ),
        (LLAMA, "--train --seq 8 --lora 8 --lora-targets mlp", "no layer 'mlp'"),
        (LLAVA, "--train --seq 8 --input-shape 3x336x336", "leave out --input-shape"),
        (LLAMA, "--train --seq 8 --quantize nf4", "add --lora"),
        (LLAMA | {"quantization_config": {"quant_method": "awq", "bits": 4}}, "--train --seq 8", "add --lora"),
        (LLAMA, "--train --seq 8 --lora 8 --upcast", "for a quantised model"),
        (LLAMA, "--train --seq 8 --lora-dropout 0", "add --lora"),
        (LLAMA, "--train --seq 8 --ranks 2", "add --shard"),
        (LLAMA, "--train --seq 8 --shard fsdp", "add --ranks"),
        (LLAMA, "--train --seq 8 --shard ddp --ranks 2 --bucket 5e7", "only under zero"),
        (LLAMA, "--train --seq 8 --shard zero2 --ranks 2 --optimizer adafactor", "cannot use adafactor"),
        (LLAMA, "--train --seq 8 --largest seq --gpus 8G", "leave out --seq"),
        (LLAMA, "--train --seq 8 --largest batch", "needs --gpus"),
        (LLAMA, "--train --serve --seq 8", "one at a time"),
        (LLAMA, "--train --seq 8 --tensor-parallel 2", "no meaning with --train"),
        (LLAMA, "--serve", "needs --seq"),
        (LLAMA, "--loss chunked", "add --train"),
        ({"model_type": "vit"}, "--train --loss chunked", "for a language model's logits"),
        ("nets.py:tied", "--train --seq 8 --loss chunked", "needs a get_output_embeddings() method"),
        (LLAMA, "--train --seq 8 --loss chunked --lora 8 --lora-targets lm_head", "cannot train an adapter there"),
        ({"model_type": "llama4_text", "num_hidden_layers": 1}, "--train --seq 8 --lora 8", "adapter on Llama4Router"),
        (LLAMA, "--quantize int8 --no-double-quant", "for --quantize nf4"),
    ],
)
def test_what_cannot_be_estimated_is_refused_with_the_reason(run, model, options, cause):
    assert cause in run(model, options, status=2)


def test_serving_has_the_documented_keys(run):
    serving = run(MISTRAL, "--serve --seq 4096 --kv-dtype fp8 --tensor-parallel 2 --gpus 24GiB --json")["serving"]
    assert serving["kv_bytes_per_token"] == 2 * 32 * 4 * 128
    assert serving["requests"] == serving["kv_bytes"] // (4096 * serving["kv_bytes_per_token"])
    assert serving["weights_bytes"] == pytest.approx(7_241_732_096, rel=0.01)
