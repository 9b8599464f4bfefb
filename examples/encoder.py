"""A transformer encoder that trains on long sequences of random tokens. It knows nothing of tuiwatch.

tuiwatch fit --simulate --cards 24GiB --largest batch -- python examples/encoder.py --batch {batch}
"""

import argparse

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, WIDTH, DEPTH, LENGTH = 32000, 1024, 6, 4096


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    with torch.device("cuda"):
        layers = (nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, batch_first=True) for _ in range(DEPTH))
        model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, options.steps + 1):
        tokens = torch.randint(VOCABULARY, (options.batch, LENGTH), device="cuda")
        loss = functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}  loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
