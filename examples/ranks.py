"""A distributed job whose rank 1 is slow to get its data. Run it with `tuiwatch run torchrun --nproc-per-node 2`."""

import argparse
import os
import time

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, Dataset


class Shard(Dataset):
    def __len__(self):
        return 10_000_000

    def __getitem__(self, index):
        if distributed.get_rank() == 1:
            time.sleep(0.01)  # as a slow disk would
        return torch.zeros(64)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fail-at", type=int, metavar="STEP", help="make rank 1 raise an error at this step")
    options = parser.parse_args()

    # Gloo works on a simulated machine too, which NCCL does not.
    distributed.init_process_group("gloo")
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    model = nn.Sequential(nn.Linear(64, 8192), nn.ReLU(), nn.Linear(8192, 8192)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for step, batch in enumerate(DataLoader(Shard(), batch_size=16), 1):
        if step == options.fail_at and distributed.get_rank() == 1:
            raise ValueError("a sample is corrupt")
        model(batch.cuda()).sum().backward()
        distributed.barrier()  # The ranks meet here, as they would to average their gradients.
        optimizer.step()
        optimizer.zero_grad()
        if distributed.get_rank() == 0:
            print(f"step {step}", flush=True)


if __name__ == "__main__":
    main()
