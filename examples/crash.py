"""A job that crashes in native code, and prints no traceback. Run it with `tuiwatch run`, then `tuiwatch report`."""

import ctypes

import torch


def decode(address):
    return ctypes.string_at(address)


device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(4096, 4096, device=device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(100):
    if step == 90:
        decode(0)
    model(torch.randn(32, 4096, device=device)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step + 1}", flush=True)
