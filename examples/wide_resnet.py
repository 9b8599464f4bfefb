"""A WideResNet on random 32×32 images with 100 classes. It knows nothing of tuiwatch.

tuiwatch fit --configs examples/wide_resnet.toml --cards 2GiB,4GiB,8GiB,24GiB -- \\
    python examples/wide_resnet.py --depth {depth} --widen {widen} --batch {batch} --accumulate {accumulate}
"""

import argparse
import time

import torch
from torch import nn
from torch.nn import functional

CLASSES = 100


class Block(nn.Module):
    """A residual block that normalises before it convolves."""

    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.norm1, self.conv1 = nn.BatchNorm2d(inputs), nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.norm2, self.conv2 = nn.BatchNorm2d(outputs), nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        changes_shape = inputs != outputs or stride != 1
        self.project = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if changes_shape else None

    def forward(self, x):
        activated = self.norm1(x).relu()
        change = self.conv2(self.norm2(self.conv1(activated)).relu())
        return change + (x if self.project is None else self.project(activated))


class WideResNet(nn.Module):
    def __init__(self, depth, widen):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1, bias=False)
        self.blocks, channels = nn.Sequential(), 16
        for group in range(3):
            for place in range((depth - 4) // 6):
                outputs = 16 * widen << group
                self.blocks.append(Block(channels, outputs, stride=2 if group and not place else 1))
                channels = outputs
        self.norm, self.head = nn.BatchNorm2d(channels), nn.Linear(channels, CLASSES)

    def forward(self, images):
        return self.head(self.norm(self.blocks(self.stem(images))).relu().mean((2, 3)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("depth", 28), ("widen", 10), ("batch", 128), ("accumulate", 1), ("steps", 20)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = WideResNet(options.depth, options.widen).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
    for step in range(1, options.steps + 1):
        for _ in range(options.accumulate):
            images = torch.randn(options.batch, 3, 32, 32, device=device)
            labels = torch.randint(CLASSES, (options.batch,), device=device)
            loss = functional.cross_entropy(model(images), labels) / options.accumulate
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}  loss {loss.item():.3f}", flush=True)
    time.sleep(0.1)  # on the simulator, autograd's thread can race the interpreter's exit


if __name__ == "__main__":
    main()
