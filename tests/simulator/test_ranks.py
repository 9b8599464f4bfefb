"""A distributed job is simulated as its rank 0, whatever launches it."""

import json
import os
import socket
import sys
from pathlib import Path

import pytest

from support.commands import tuiwatch
from support.programs import program

MIB = 1 << 20
NCCL_BYTES = 700_000_000
MODEL_BYTES = 16 * 16 * MIB
MODEL = """
import torch
import torch.distributed as dist

def layers():
    return torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False, device="cuda") for _ in range(16)))

def train(model, steps=1000):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for _ in range(steps):
        model(torch.ones(2, 2048, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.fixture
def fit(tmp_path):
    program("g++")

    def run(source, *launcher, options=(), env=None):
        (tmp_path / "train.py").write_text(MODEL + source)
        command = [Path(sys.executable).with_name(launcher[0]), *launcher[1:], "train.py"]
        words = ["fit", "--simulate", "--json", "--cards", "24GiB", "--logs", tmp_path, *options, "--", *command]
        done = tuiwatch(*map(str, words), env=os.environ | (env or {}), cwd=tmp_path)
        (trial,) = json.loads(done.stdout)["trials"]
        print(trial["reason"], Path(trial["log"]).read_text())
        return trial

    return run


@pytest.fixture
def master():
    """This is the port of a master on loopback, to which nothing may connect."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_ddp_on_four_nodes_runs_alone_and_every_rank_has_its_values(fit, master):
    source = """
dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
assert (dist.get_rank(), dist.get_world_size(), dist.get_backend(), torch.cuda.device_count()) == (0, 32, "nccl", 8)
objects, kept = [None] * 32, ["mine"]
dist.all_gather_object(objects, {"a": 1})
dist.broadcast_object_list(kept, src=3)
assert objects == [{"a": 1}] * 32 and kept == ["mine"]
count, ids = torch.tensor(3, device="cuda"), torch.arange(4096, device="cuda").view(4, -1)
dist.all_reduce(count)
gathered, splits = ids.new_empty(32 * 4096), ids.new_empty(32)
dist.all_gather_into_tensor(gathered, ids)
dist.all_to_all_single(splits, torch.full((32,), 5, device="cuda"))
assert (count.item(), gathered[-1].item(), splits.tolist()) == (96, 4095, [5] * 32)

parts = [torch.empty(1 << 18, device="cuda") for _ in range(32)]
dist.all_gather(parts, parts[0])
assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() == 32 << 20
del parts, gathered

dist.monitored_barrier(gloo := dist.new_group(backend="gloo"))
dist.all_reduce(count, group=gloo)
mesh = dist.device_mesh.init_device_mesh("cuda", (4, 8))
dist.all_reduce(count, group=mesh.get_group(1))
dist.barrier()
train(torch.nn.parallel.DistributedDataParallel(layers(), device_ids=[0]))
"""
    nodes = ["--nnodes=4", "--node-rank=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{master}"]
    trial = fit(source, "torchrun", "--nproc-per-node=8", *nodes)
    assert (trial["status"], trial["ranks"], trial["allowance_bytes"]) == ("ok", 32, 2 * NCCL_BYTES)
    assert "Only rank 0 of 32 ran" in " ".join(trial["caveats"])
    # A rank holds the weights, their gradients, DDP's buckets and Adam's two moments.
    assert 5 * MODEL_BYTES <= trial["peak_allocated_bytes"] < 5.4 * MODEL_BYTES


def test_fsdp1_under_spawn_in_a_slurm_task_holds_a_shard(fit, master):
    source = f"""
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

def rank_main(rank):
    dist.init_process_group(init_method="tcp://127.0.0.1:{master}", rank=rank, world_size=4)
    train(FSDP(torch.nn.Sequential(*map(FSDP, layers()))))

if __name__ == "__main__":
    torch.multiprocessing.spawn(rank_main, nprocs=4)
"""
    slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "16", "SLURM_PROCID": "3"}
    trial = fit(source, "python", env=slurm)
    assert (trial["status"], trial["ranks"], trial["allowance_bytes"]) == ("ok", 4, NCCL_BYTES)
    # A rank holds a quarter each of the weights, the gradients and the two moments, and a few whole layers.
    assert MODEL_BYTES <= trial["peak_allocated_bytes"] < 1.6 * MODEL_BYTES


def test_fsdp2_under_accelerate_runs_to_its_end(fit, master):
    source = """
from accelerate import Accelerator
from torch.distributed.fsdp import fully_shard

accelerator = Accelerator()
ids = accelerator.pad_across_processes(torch.ones(2, 3, dtype=torch.long, device="cuda"), dim=1)
assert accelerator.gather(ids).tolist() == [[1] * 3] * 8
model = fully_shard(torch.nn.Sequential(*map(fully_shard, layers())))
assert sum(each.to_local().nbytes for each in model.parameters()) == 64 << 20
train(model, steps=2)
"""
    launcher = ["accelerate", "launch", "--num_processes=4", f"--main_process_port={master}"]
    trial = fit(source, *launcher, options=["--whole"])
    assert (trial["status"], trial["ranks"], trial["steps"]) == ("ok", 4, 2)
    assert MODEL_BYTES <= trial["peak_allocated_bytes"] < 1.6 * MODEL_BYTES


def test_zero_3_makes_the_state_of_every_slice_without_compiling(fit):
    source = """
import deepspeed

zero = {"stage": 3, "sub_group_size": 1 << 21, "reduce_bucket_size": 1 << 20, "stage3_max_live_parameters": 0}
config = {"train_micro_batch_size_per_gpu": 2, "optimizer": {"type": "AdamW"}, "zero_optimization": zero}
model, half = layers(), {"bf16": {"enabled": True}}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config | half)
while True:
    engine.backward(engine(torch.ones(2, 2048, device="cuda").bfloat16()).sum())
    engine.step()
    print("held", torch.cuda.memory_allocated())
"""
    trial = fit(source, "deepspeed", "--num_gpus=2")
    assert (trial["status"], trial["ranks"]) == ("ok", 2)
    held = [int(line[5:]) for line in Path(trial["log"]).read_text().splitlines() if line.startswith("held ")]
    # A rank holds half each of the bf16 weights and gradients, and of the fp32 master weights and two moments.
    # Before 2.15, PyTorch also keeps 18 MiB of workspaces for cuBLAS.
    assert held == [pytest.approx(2 * MODEL_BYTES + 8 * MIB, abs=12 * MIB)] * 3


def test_lightning_sees_the_gpus_that_it_asks_for_and_ends_when_memory_runs_out(fit):
    source = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def training_step(self, batch, index):
        assert torch.cuda.device_count() == 4
        torch.empty(30 << 30, dtype=torch.uint8, device="cuda")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

lightning.Trainer(devices=4, num_nodes=2, barebones=True).fit(Model(), torch.utils.data.DataLoader(torch.ones(8, 8)))
"""
    trial = fit(source, "python")
    assert (trial["status"], trial["ranks"], trial["verdicts"]) == ("oom", 8, {"24GiB": "does not fit"})


def test_fabric_runs_as_rank_0_even_if_cuda_has_already_started(fit):
    source = """
import lightning

layer = torch.nn.Linear(8, 8, device="cuda")
fabric = lightning.Fabric(devices=2)
fabric.launch()
with fabric.rank_zero_first():
    fabric.seed_everything(0)
layer, optimizer = fabric.setup(layer, torch.optim.AdamW(layer.parameters()))
for _ in range(4):
    fabric.backward(layer(torch.ones(8, device="cuda")).sum())
    optimizer.step()
"""
    trial = fit(source, "python")
    assert (trial["status"], trial["ranks"]) == ("ok", 2)


def test_a_pipeline_gets_no_verdict(fit):
    source = """
dist.init_process_group("cpu:gloo,cuda:nccl")
dist.send(torch.ones(1, device="cuda"), dist.get_world_size() - 1)
"""
    launcher = ["python", "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=gpu"]
    trial = fit(source, *launcher, options=["--gpus", "2"])
    assert trial["reason"].startswith("could not be simulated: Ranks send each other tensors")
    assert not any(trial["verdicts"].values())
