"""A job whose GPU waits for its data. Run it with `tuiwatch run`, and then again with `--workers 4`."""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Images(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.002)  # as a network disk would
        return torch.zeros(3, 32, 32), index % 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=0)
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = [layer for _ in range(4) for layer in (nn.Linear(3072, 3072), nn.ReLU())]
    model = nn.Sequential(nn.Flatten(), *layers, nn.Linear(3072, 10)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for images, labels in DataLoader(Images(), batch_size=32, num_workers=options.workers):
        loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
