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
import os, sys
import torch
import torch.distributed as dist

def layers():
    return torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False, device="cuda") for _ in range(16)))

def train(model):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    while True:
        model(torch.ones(2, 2048, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.fixture
def fit(tmp_path):
    program("g++")

    def run(source, *launcher, options=(), arguments=(), env=None):
        (tmp_path / "train.py").write_text(MODEL + source)
        command = [Path(sys.executable).with_name(launcher[0]), *launcher[1:], "train.py", *arguments]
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


@pytest.mark.parametrize("version", ["1", "2"])
def test_fsdp_under_spawn_in_a_slurm_task_holds_a_shard(fit, master, version):
    source = f"""
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

def rank_main(rank):
    dist.init_process_group(init_method="tcp://127.0.0.1:{master}", rank=rank, world_size=4)
    shard = FullyShardedDataParallel if {version} == 1 else fully_shard
    model = shard(torch.nn.Sequential(*map(shard, layers())))
    torch.cuda.reset_peak_memory_stats()
    train(model)

if __name__ == "__main__":
    torch.multiprocessing.spawn(rank_main, nprocs=4)
"""
    slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "16", "SLURM_PROCID": "3"}
    trial = fit(source, "python", env=slurm)
    assert (trial["status"], trial["ranks"], trial["allowance_bytes"]) == ("ok", 4, NCCL_BYTES)
    # A rank holds a quarter each of the weights, the gradients and the two moments, and a few whole layers.
    assert MODEL_BYTES <= trial["peak_allocated_bytes"] < 1.6 * MODEL_BYTES


def test_a_pipeline_gets_no_verdict(fit):
    source = """
dist.init_process_group("cpu:gloo,cuda:nccl")
dist.send(torch.ones(1, device="cuda"), dist.get_world_size() - 1)
"""
    launcher = ["python", "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=gpu"]
    trial = fit(source, *launcher, options=["--gpus", "2"])
    assert trial["reason"].startswith("could not be simulated: Ranks send each other tensors")
    assert not any(trial["verdicts"].values())
