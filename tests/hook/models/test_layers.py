"""Layer maps of the models that people really run, each built by its own library."""

import json

import pytest

from support.commands import MIB, TUIWATCH, eventually, snapshot, tuiwatch
from support.versions import needs

# `show` waits with one model watched, and says how many parameters torch itself counts.
SHOW = """
import gc, torch, tuiwatch
from torch import nn
from tuiwatch.hook.calls import refresh
def show(model, optimizer=None, **values):
    gc.collect()
    tuiwatch.watch(model, optimizer)
    refresh()
    pause(**values)
def tiny_llama():
    import transformers
    sizes = dict(hidden_size=64, intermediate_size=128, num_attention_heads=2, num_hidden_layers=3, vocab_size=100)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
"""
TINY_LLAMA = 136_128


def shown(job):
    values = job.next()
    state = job.job()
    model = state.models[-1]
    for layer in model.layers:
        assert sum(each.bytes for each in model.tensors_of(layer) if not each.buffer) == layer.bytes
        assert sum(each.parameters for each in model.tensors_of(layer)) == layer.parameters
    return model, {layer.name: layer for layer in model.layers}, state, values


def test_plain_pytorch_in_its_awkward_forms(machine, script):
    job = script(
        SHOW
        + """
flat = torch.empty(1 << 20, device="cuda")
model = nn.Sequential(nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False))
for layer, start in zip(model, (0, 256, 0)):
    layer.weight = nn.Parameter(flat[start : start + 256].view(16, 16))
show(model)
del model, flat, layer

model = nn.ModuleDict({"norm": nn.BatchNorm1d(8), "lazy": nn.LazyLinear(4), "split": nn.Linear(8, 2)}).cuda()
model["split"].bias.data = model["split"].bias.data.cpu()
model.sparse = nn.Parameter(torch.eye(100).to_sparse())
model.wide = nn.Parameter(torch.ones(1).expand(1000))
model.half_of_it = nn.Embedding(1, 8, _weight=model["split"].weight.data[1:])
model.loop = nn.ModuleList([model])
show(torch.compile(model, backend="eager"))

model = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512).requires_grad_(False)).cuda()
optimizer = torch.optim.Adam(model[0].parameters())
tuiwatch.watch(model)
model(torch.ones(512, device="cuda")).sum().backward(), optimizer.step(), optimizer.zero_grad()
show(model, optimizer)

show(model := torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(64, 64))))

block = lambda: nn.ModuleDict({"experts": nn.ModuleList(nn.Linear(2, 2) for _ in range(500))})
show(model := nn.ModuleList(block() for _ in range(24)))
""",
        machine().env(cuda=True),
    )
    model, layers, state, _ = shown(job)
    assert (model.parameters, model.bytes, layers["2"].tied_to) == (512, 2048, "0")
    assert state.devices[0].parameter_bytes == 4 * MIB

    model, layers, _, _ = shown(job)
    assert layers["norm"].buffer_bytes == 72 and layers["lazy"].parameters == 0
    assert (layers["split"].devices, layers["split"].offloaded) == ({"cuda:0": 64, "cpu": 8}, False)
    assert (layers["half_of_it"].bytes, layers["half_of_it"].tied_to) == (0, "split")
    assert {each.name: each.bytes for each in layers["(root)"].tensors} == {"sparse": 2000, "wide": 4}

    _, layers, _, _ = shown(job)
    trained, frozen = layers["0"], layers["1"]
    assert (trained.gradient_bytes, trained.optimizer_bytes) == (trained.bytes, 2 * trained.bytes)
    assert (frozen.trainable_parameters, frozen.gradient_bytes, frozen.optimizer_bytes) == (0, 0, 0)

    model, _, _, _ = shown(job)
    assert (model.parameters, model.bytes) == (64 * 65, 64 * 64 + 64 * 4)

    model, _, _, _ = shown(job)
    assert (len(model.layers), model.parameters) == (24, 24 * 500 * 6)
    assert sum(len(layer.tensors) for layer in model.layers) == 1000


@needs("accelerate", "bitsandbytes", "peft", "transformers")
def test_hugging_face_models_tied_offloaded_adapted_and_quantized(machine, script):
    job = script(
        SHOW
        + """
import accelerate, peft, transformers
with torch.device("cuda"):
    show(model := transformers.GPT2LMHeadModel(transformers.GPT2Config()))
    show(model := transformers.T5ForConditionalGeneration(transformers.T5Config()))

places = {"model.embed_tokens": 0, "model.layers.0": 1, "model.layers.1": "cpu", "model.layers.2": "disk"}
places |= {"model.norm": 0, "model.rotary_emb": 0, "lm_head": 0}
show(model := accelerate.dispatch_model(tiny_llama(), places, offload_dir="offload"))
show(model := accelerate.disk_offload(tiny_llama(), "all", execution_device=0))

model = peft.get_peft_model(tiny_llama(), peft.LoraConfig(r=4, target_modules=["q_proj"]))
show(model, counts=model.get_nb_trainable_parameters())

tiny_llama().save_pretrained("saved")
for options in ({"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}, {"load_in_8bit": True}):
    config = transformers.BitsAndBytesConfig(**options)
    model = transformers.AutoModelForCausalLM.from_pretrained("saved", quantization_config=config, device_map="cpu")
    show(model)
""",
        machine().env(cuda=True),
    )
    model, layers, _, _ = shown(job)
    assert (model.parameters, model.bytes) == (124_439_808, 4 * 124_439_808)
    assert (layers["lm_head"].parameters, layers["lm_head"].tied_to) == (0, "transformer.wte")
    model, layers, _, _ = shown(job)
    assert (model.parameters, layers["lm_head"].tied_to) == (60_506_624, "shared")

    model, layers, _, _ = shown(job)
    blocks = [layers[f"model.layers.{number}"] for number in range(3)]
    assert [(*each.devices, each.offloaded) for each in blocks] == [("cuda:1", False), ("cpu", True), ("disk", True)]
    assert model.parameters == TINY_LLAMA
    assert shown(job)[0].devices == {"disk": 4 * TINY_LLAMA}

    model, _, _, values = shown(job)
    assert [model.trainable_parameters, model.parameters] == values["counts"]

    weights = 3 * 64 * 128 + 4 * 64 * 64
    for dtype, size_bytes in (("nf4", weights // 2 + weights // 64 * 4 + 7 * 64), ("int8", weights + 576 * 4)):
        model, layers, _, _ = shown(job)
        block = layers["model.layers.0"]
        assert (model.parameters, block.dtypes[0], block.bytes) == (TINY_LLAMA, dtype, size_bytes + 2 * 64 * 4)


@needs("deepspeed")
def test_distributed_wrappers_show_logical_parameters_and_local_bytes(machine, script):
    job = script(
        SHOW
        + """
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
torch.distributed.init_process_group("fake", rank=1, world_size=4, store=FakeStore())
net = lambda: nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(3))).cuda()
show(model := nn.parallel.DistributedDataParallel(net()))

model = net()
for part in (*model, model):
    fully_shard(part)
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(2, 256, device="cuda")).sum().backward(), optimizer.step()
show(model, optimizer)
del optimizer, part

show(model := FullyShardedDataParallel(net()))

import deepspeed
zero = {"train_batch_size": 4, "zero_optimization": {"stage": 3}}
with deepspeed.zero.Init(config_dict_or_path=zero, dtype=torch.float32):
    model = net()
show(model)
""",
        machine().env(cuda=True) | {"CUDA_VISIBLE_DEVICES": "0", "RANK": "1", "LOCAL_RANK": "0", "WORLD_SIZE": "4"},
    )
    count = 3 * 256 * 256
    model, layers, state, _ = shown(job)
    assert (model.name, list(layers), model.bytes, state.rank) == ("Sequential", ["0", "1", "2"], 4 * count, 1)
    model, layers, state, _ = shown(job)
    assert (model.parameters, model.devices) == (count, {"cuda:0": count})
    assert (layers["1"].gradient_bytes, state.devices[0].optimizer_bytes) == (count // 3, 2 * count)
    for _ in ("the first FSDP", "ZeRO-3"):
        model, _, _, _ = shown(job)
        assert (model.parameters, model.bytes) == (count, count)


MEASURED = """
    import torch
    from torch import nn
    class Block(nn.Linear):
        def forward(self, x):
            torch.empty(self.scratch, dtype=torch.uint8, device="cuda")
            return super().forward(x).relu()
    model = nn.Sequential(*(Block(1024, 1024) for _ in range(3))).cuda()
    for block, scratch in zip(model, (0, 500 * MIB, 0)):
        block.scratch = scratch
    optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(8192, 1024, device="cuda")
    forward = torch.compile(model, backend="eager") if "--compile" in sys.argv else model
    for _ in range(4):
        forward(x).sum().backward()
        optimizer.step()
    from tuiwatch.hook.runtime import runtime
    pause(measures_layers=runtime.local.thread.measures_layers)
"""


def test_activations_are_measured_by_layer_and_compiled_code_says_that_it_hides_them(gpu, script):
    env, launcher = gpu.env(cuda=True), (TUIWATCH, "run", "--layers")
    job, compiled = (script(MEASURED, env, launcher=launcher, arguments=more) for more in ([], ["--compile"]))
    model, _, _, values = shown(job)
    assert [layer.kept_bytes for layer in model.layers] == [32 * MIB] * 3
    assert [layer.transient_bytes for layer in model.layers] == [64 * MIB, 500 * MIB, 64 * MIB]
    assert (values, model.note) == ({"measures_layers": False}, None)
    model, _, _, _ = shown(compiled)
    assert "cannot see inside compiled code" in model.note and model.layers[0].kept_bytes is None


def test_blocks_that_are_lists_and_modules_with_both_weights_and_children_are_measured(gpu, script):
    job = script(
        """
        import torch, tuiwatch
        from torch import nn
        class Scaled(nn.Module):
            def __init__(self):
                super().__init__()
                self.scale, self.inner = nn.Parameter(torch.ones(1024)), nn.Linear(1024, 1024)
            def forward(self, x):
                return self.inner(x * self.scale).relu()
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.scaled = Scaled()
                self.blocks = nn.ModuleList(nn.ModuleList([nn.Linear(1024, 1024), nn.Linear(1024, 1024)]) for _ in "ab")
            def forward(self, x):
                x = self.scaled(x)
                for first, second in self.blocks:
                    x = second(first(x))
                return x
        tuiwatch.watch(model := Net().cuda(), layers=True)
        x = torch.ones(8192, 1024, device="cuda")
        for _ in range(3):
            model(x).sum().backward()
        pause()
        """,
        gpu.env(cuda=True),
    )
    kept = {name: layer.kept_bytes // MIB for name, layer in shown(job)[1].items()}
    assert kept == {"scaled": 32, "scaled.inner": 32, "blocks.0": 64, "blocks.1": 64}


KILLED = "import os; tuiwatch.mark('moved'); pause(); os.kill(os.getpid(), 9)"
MOVED_BACK = """
import torch, tuiwatch
model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 1024)).cuda()
optimizer = torch.optim.Adam(model.parameters())
tuiwatch.watch(model, optimizer)
for _ in range(3):
    model(torch.ones(1024, device="cuda")).sum().backward(), optimizer.step()
model.cpu()
pause()
"""


@pytest.mark.parametrize("ending", ["model(torch.ones(1024))", "del model, optimizer", KILLED])
def test_a_model_that_was_moved_back_is_on_the_cpu_while_the_job_runs_and_on_the_gpu_in_its_report(gpu, script, ending):
    job = script(MOVED_BACK + ending, gpu.env(cuda=True))
    job.next()
    live = job.job(lambda state: list(state.models[0].devices) == ["cpu"])
    assert (live.models[0].note, live.devices[0].parameter_bytes, live.devices[0].gradient_bytes) == (None, 0, 0)
    assert [each for each in snapshot(gpu.env())["findings"] if each["kind"] == "offloaded"] == []
    if ending == KILLED:
        job.next()
        eventually(lambda: '"text": "moved"' in tuiwatch("report", "--json").stdout)
    job.finish(-9 if ending == KILLED else 0)
    report = json.loads(tuiwatch("report", "--json").stdout)
    [model], [device] = report["ranks"][0]["models"], report["ranks"][0]["devices"]
    assert list(model["devices"]) == ["cuda:0"] and "moved them off the GPU" in model["note"]
    assert (device["breakdown"]["parameters"], report["findings"]) == (0, [])


def test_a_job_that_goes_on_with_fewer_layers_on_the_gpu_is_reported_as_it_ran_last(gpu, script):
    source = """
        import torch, tuiwatch
        tuiwatch.watch(model := torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).cuda())
        model[1].cpu().register_forward_pre_hook(lambda _, given: given[0].cpu())
        model(torch.ones(8, device="cuda")).sum().backward()
    """
    script(source, gpu.env(cuda=True)).finish()
    [model] = json.loads(tuiwatch("report", "--json").stdout)["ranks"][0]["models"]
    assert (list(model["devices"]), model["note"]) == (["cuda:0", "cpu"], None)
