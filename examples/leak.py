"""A training loop with a common leak: it keeps each validation loss, and with it the graph that made that loss."""

import itertools
import time

import torch
from torch import nn


def main():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.ReLU()) for _ in range(4))).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    training, validation = torch.randn(2, 1024, 1024, device="cuda")
    losses = []
    for step in itertools.count(1):
        model(training).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(model(validation).square().mean())
        print(f"step {step}", flush=True)
        time.sleep(0.2)


if __name__ == "__main__":
    main()
