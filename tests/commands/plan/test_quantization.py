import copy
import json
import weakref

import pytest

from tuiwatch.commands.plan import internals
from tuiwatch.commands.plan.building import build
from tuiwatch.commands.plan.internals import replace_tensors
from tuiwatch.commands.plan.quantization.applying import quantize
from tuiwatch.commands.plan.quantization.formats import bitsandbytes_quantization
from tuiwatch.commands.plan.quantization.layers import adapting_packed_layers
from tuiwatch.commands.plan.training.cuda_kernels import as_on_cuda
from tuiwatch.errors import UserError
from tuiwatch.hook.models.layers import map_alone

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

MIB = 2**20
LLAMA_7B = {"model_type": "llama", "dtype": "float16"}
TINY = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
TINY |= {"num_key_value_heads": 4, "vocab_size": 512, "pad_token_id": 0}
LLAMA = {"model_type": "llama", **TINY}
GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 1000}
VISION = {"model_type": "clip_vision_model", "num_hidden_layers": 2}


@pytest.fixture
def built(tmp_path):
    def from_values(values, stated=None, **options):
        path = tmp_path / "config.json"
        path.write_text(json.dumps(values if stated is None else {**values, "quantization_config": stated}))
        return build(str(path), **options)

    return from_values


def stored_bytes(module):
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def counted(module):
    return sum(layer.parameters for layer in map_alone(torch, module).layers)


def packed(module):
    return {
        name
        for name, parameter in module.named_parameters()
        if parameter.dtype == torch.uint8 and "_scales" not in name
    }


def peak_bytes(module, step):
    live, totals = weakref.WeakSet(), []

    def count(operator, args, kwargs):
        result = operator(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            live.add(result.untyped_storage())
            totals.append(sum(storage.nbytes() for storage in live))
        return result

    with as_on_cuda(torch), internals.fake_mode(), internals.dispatch_mode(count):
        replace_tensors(torch, module, lambda tensor: torch.empty_like(tensor, device="cpu"))
        step()
    return max(totals)


def test_gpt_oss_20b_is_as_large_as_its_checkpoint(built):
    model = built(
        {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}, {"quant_method": "mxfp4"}
    )
    assert map_alone(torch, model.module).bytes == 13_761_264_768
    assert counted(model.module) == 20_914_757_184
    assert "bfloat16" in model.notes[0] and not model.quantization.trainable_with_lora


@pytest.mark.parametrize(
    ("stated", "gigabytes"),
    [
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, 3.89),
        ({"quant_method": "gptq", "bits": 4, "group_size": 32}, 4.27),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 3.89),
        ({"load_in_8bit": True}, 7.01),
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}, 3.87),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.17),
    ],
)
def test_llama_7b_is_sized_as_stored(built, stated, gigabytes):
    module = built(LLAMA_7B, stated).module
    assert round(stored_bytes(module) / 1e9, 2) == gigabytes
    assert counted(module) == 6_738_415_616


@pytest.mark.parametrize(("double_quant", "each_bytes"), [(True, 0.51587), (False, 0.5625)])
def test_nf4_takes_its_known_bytes_a_parameter(built, double_quant, each_bytes):
    model = built({**LLAMA_7B, "num_hidden_layers": 1}, quantize="nf4", double_quant=double_quant)
    assert stored_bytes(model.module.model.layers[0].mlp) / (3 * 4096 * 11008) == pytest.approx(each_bytes, abs=5e-5)
    assert model.quantization.description == f"nf4 {'with' if double_quant else 'without'} double quantisation"
    assert model.module.lm_head.weight.dtype == torch.float16


def compressed(kind, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": kind, "config_groups": groups}


@pytest.mark.parametrize(
    ("stated", "size_bytes"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, 32768 + 2 * 4),
        ({"quant_method": "fp8"}, 32768 + 4),
        ({"quant_method": "fbgemm_fp8"}, 32768 + 256 * 4),
        (compressed("pack-quantized", num_bits=4, strategy="group", group_size=32), 16384 + 1024 * 2),
        (compressed("float-quantized", num_bits=8, type="float", strategy="channel"), 32768 + 256 * 2),
        (compressed("nvfp4-pack-quantized", num_bits=4, type="float", group_size=16), 16384 + 2048),
    ],
)
def test_a_matrix_has_the_scales_of_its_format(built, stated, size_bytes):
    assert stored_bytes(built(LLAMA, stated).module.model.layers[0].mlp.up_proj) == size_bytes


@pytest.mark.parametrize(
    ("patterns", "left"),
    [
        (["down_proj"], 12),
        (["mlp.gate"], 14),
        (["model.layers.1"], 7),
        (["model.layers.*.self_attn"], 6),
        (["*.mlp.*"], 8),
        (["re:.*[qk]_proj$"], 10),
    ],
)
def test_listed_modules_stay_as_they_were(built, patterns, left):
    assert len(packed(built(LLAMA, {"quant_method": "fp8", "modules_to_not_convert": patterns}).module)) == left


@pytest.mark.parametrize(
    ("inner", "outer"),
    [
        ({"quant_method": "fp8"}, None),
        (None, {"quant_method": "gptq", "bits": 4}),
        (None, {"quant_method": "fp8", "modules_to_not_convert": ["vision_tower", "multi_modal_projector"]}),
    ],
)
def test_a_quantised_language_model_leaves_its_tower_alone(built, inner, outer):
    text = {**LLAMA, "quantization_config": inner}
    names = packed(built({"model_type": "llava", "text_config": text, "vision_config": VISION}, outer).module)
    assert len(names) == 14 and all("language_model" in name for name in names)


NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def test_a_mixture_s_experts_are_quantised_only_in_a_checkpoint_of_transformers_4(built):
    mixtral = {"model_type": "mixtral", "dtype": "bfloat16"}
    loaded, saved_by_5, saved_by_4 = (
        built(mixtral, quantize="nf4"),
        *(built(mixtral | {"transformers_version": version}, NF4) for version in ("5.3.0", "4.48.1")),
    )
    assert [round(stored_bytes(each.module) / 1e9, 1) for each in (loaded, saved_by_5, saved_by_4)] == [
        91.4,
        91.4,
        24.5,
    ]
    assert counted(loaded.module) == counted(saved_by_4.module) == 46_702_792_704
    assert "unquantised, and they take 84.00 GiB" in loaded.notes[0]


@pytest.mark.parametrize(
    "values",
    [
        GPT2,
        {"model_type": "mixtral", **TINY},
        {"model_type": "qwen2_moe", **TINY},
        {"model_type": "gpt_oss", **TINY},
        {"model_type": "llama4_text", **TINY},
        {"model_type": "falcon_h1", **TINY},
    ],
)
def test_bitsandbytes_packs_the_layers_that_transformers_replaces(built, values):
    from transformers import BitsAndBytesConfig
    from transformers.integrations.bitsandbytes import replace_with_bnb_linear

    real = replace_with_bnb_linear(built(values).module, ["lm_head"], BitsAndBytesConfig(**NF4))
    replaced = {f"{name}.weight" for name, part in real.named_modules() if type(part).__name__ == "Linear4bit"}
    assert packed(built(values, quantize="nf4").module) == replaced


@pytest.mark.parametrize(
    ("stated", "said"),
    [
        ({"quant_method": "aqlm"}, "'aqlm', but plan can size only"),
        ({"bits": 4}, "quant_method is null"),
        ("gptq", "must be an object"),
        ({"quant_method": "gptq", "bits": "4"}, 'bits is "4"'),
        ({"quant_method": "awq", "group_size": 0}, "group_size is 0"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp": {"bits": 8}}}, "dynamic"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "two positive whole numbers"),
        ({"quant_method": "fp8", "modules_to_not_convert": "lm_head"}, "a list of modules"),
        ({"quant_method": "fp8", "modules_to_not_convert": ["re:("]}, "bad pattern"),
        ({"quant_method": "bitsandbytes"}, "exactly one of"),
        ({"quant_method": "mxfp4"}, "has no experts"),
    ],
)
def test_what_cannot_be_sized_is_refused(built, stated, said):
    with pytest.raises(UserError, match=said):
        built(LLAMA, stated)


def test_bitsandbytes_passes_over_falcon_s_own_linear_class_and_gptq_does_not(built):
    falcon = {"model_type": "falcon", "num_hidden_layers": 2, "dtype": "bfloat16"}
    with pytest.raises(UserError, match="nf4 has nothing to quantise"):
        built(falcon, quantize="nf4")
    assert len(packed(built(falcon, {"quant_method": "gptq", "bits": 4}).module)) == 8


def test_a_quantised_config_cannot_be_quantised_again(built):
    with pytest.raises(UserError, match="leave out --quantize"):
        built(LLAMA, {"quant_method": "awq"}, quantize="nf4")


def test_copies_keep_their_counts_and_leave_the_original_alone(built):
    original = built(GPT2).module
    what_if = copy.deepcopy(original)
    quantize(torch, what_if, bitsandbytes_quantization("nf4"))
    again = copy.deepcopy(what_if)
    replace_tensors(torch, again, torch.empty_like)
    assert (len(packed(original)), len(packed(again))) == (0, 8)
    assert counted(again) == counted(original)


def test_a_function_is_called_again_for_another_model(tmp_path):
    path = tmp_path / "net.py"
    path.write_text("from torch import nn\ndef net(): return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2))")
    first = build(f"{path}:net", quantize="int8")
    second = first.rebuild()
    assert second.module is not first.module
    assert packed(second.module) == {"0.weight"}


def test_nf4_restores_one_matrix_at_a_time():
    with torch.device("meta"):
        net = torch.nn.Sequential(
            *(torch.nn.Linear(4096, 4096, bias=False) for _ in range(4)), torch.nn.LayerNorm(4096)
        )
    quantize(torch, net.bfloat16(), bitsandbytes_quantization("nf4", double_quant=False))

    def step():
        net(torch.empty(8, 4096, dtype=torch.bfloat16, requires_grad=True)).sum().backward()

    weights, matrix = 4 * 9, 32
    assert peak_bytes(net, step) / MIB == pytest.approx(weights + matrix, abs=0.5)


@pytest.mark.parametrize(
    ("values", "method", "targets"),
    [
        (LLAMA, "nf4", "all-linear"),
        (GPT2, "int8", "all-linear"),
        ({"model_type": "mixtral", **TINY, "num_local_experts": 2}, "nf4", "all-linear"),
        ({"model_type": "gpt_oss", **TINY, "num_local_experts": 4}, "nf4", ["q_proj"]),
        ({"model_type": "llama4_text", **TINY, "num_local_experts": 2}, "nf4", ["q_proj"]),
    ],
)
def test_peft_trains_fp32_adapters_through_quantised_layers(built, values, method, targets):
    peft = pytest.importorskip("peft")
    stated = NF4 if method == "nf4" else {"load_in_8bit": True}
    module = copy.deepcopy(built(values | {"transformers_version": "4.48.1"}, stated).module)
    before = packed(module)
    with adapting_packed_layers(module):
        peft.get_peft_model(module, peft.LoraConfig(r=4, target_modules=targets))
    assert {name.replace(".base_layer", "") for name in packed(module)} == before

    def step():
        ids = torch.zeros(2, 16, dtype=torch.long)
        module(input_ids=ids, labels=ids).loss.backward()

    peak_bytes(module, step)
    assert {parameter.grad.dtype for parameter in module.parameters() if parameter.requires_grad} == {torch.float32}
