"""What tuiwatch.metrics() costs, as a ratio to torch.cuda.memory_stats().

On the simulator: PYTHONPATH=tests python -m gpusim --cuda a800x8 python benchmarks/metrics_cost.py
"""

import time
from statistics import median

import torch

import tuiwatch

STEPS = 300


def cpu_s(action):
    began = time.thread_time()
    action()
    return time.thread_time() - began


def report(name, model, optimizer):
    """Each call follows a step, so its caches are as cold as in a real loop."""

    def train():
        model(torch.empty(64, 256, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    ours, theirs = [], []
    for _ in range(STEPS):
        for times, action in ((ours, tuiwatch.metrics), (theirs, torch.cuda.memory_stats)):
            train()
            times.append(cpu_s(action))
    ours_s, ratio = median(ours), median(ours) / median(theirs)
    print(f"{name}: {len(tuiwatch.metrics())} figures in {ours_s * 1e6:.0f} us, {ratio:.2f} times memory_stats()")


def main():
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    report(f"No hook, {torch.cuda.device_count()} GPUs visible", model, optimizer)
    tuiwatch.watch(model, optimizer)
    report("With the hook", model, optimizer)
    time.sleep(0.1)


if __name__ == "__main__":
    main()
