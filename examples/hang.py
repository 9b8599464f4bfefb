"""A job that hangs, because only one rank calls a barrier. Run it with `tuiwatch run torchrun --nproc-per-node 2`."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(256, 256, device=device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(1, 100):
    loss = model(torch.randn(32, 256, device=device)).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss.detach().cpu())
    if step == 20 and dist.get_rank() == 0:
        print("saving", flush=True)
        dist.barrier()
