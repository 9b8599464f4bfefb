"""A small language model that trains on random tokens. It knows nothing of tuiwatch.

Start it with `tuiwatch run`, and then open `tuiwatch` in another terminal.

Its evaluation uses a larger batch than its training, and that is what sets the memory peak.
"""

import argparse
import itertools
import random
import time

import torch
from torch import nn
from torch.nn import functional

CONTEXT = 256
EVALUATION_BATCH_FACTOR = 8


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.heads = width // 64
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x):
        query, key, value = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, 64)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class Transformer(nn.Module):
    def __init__(self, vocabulary, width, depth):
        super().__init__()
        self.embed_tokens = nn.Embedding(vocabulary, width)
        self.embed_positions = nn.Embedding(CONTEXT, width)
        self.layers = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens):
        x = self.embed_tokens(tokens) + self.embed_positions.weight[: tokens.shape[1]]
        for layer in self.layers:
            x = layer(x)
        return self.lm_head(self.norm(x))


def loss_on_random_text(model, batch, length):
    weight = model.embed_tokens.weight
    tokens = torch.randint(len(weight), (batch, length + 1), device=weight.device)
    logits = model(tokens[:, :-1])
    return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="stop after this many (default: never)")
    parser.add_argument("--eval-every", type=int, default=30, metavar="STEPS")
    parser.add_argument("--eval-batch", type=int, metavar="N", help="(default: 8 times the training batch)")
    parser.add_argument("--pause", type=float, default=0.1, metavar="S", help="rest in each phase, to be watchable")
    options = parser.parse_args()

    if torch.cuda.is_available():
        free_gib = torch.cuda.mem_get_info()[0] >> 30
        device, shape, batch = "cuda", (32000, 768, 12), min(max(free_gib - 3, 1), 64)
    else:
        device, shape, batch = "cpu", (2000, 128, 4), 2
    with torch.device(device):
        model = Transformer(*shape)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

    lengths = random.Random(0)
    for step in itertools.islice(itertools.count(1), options.steps):
        length = CONTEXT if step == 1 else lengths.choice((CONTEXT // 2, CONTEXT * 3 // 4, CONTEXT))
        loss = loss_on_random_text(model, batch, length)
        time.sleep(2 * options.pause)
        loss.backward()
        optimizer.step()
        time.sleep(options.pause)
        optimizer.zero_grad()
        print(f"step {step}  loss {loss.item():.3f}", flush=True)

        if step % options.eval_every == 0:
            model.eval()
            with torch.no_grad():
                for _ in range(4):
                    loss = loss_on_random_text(model, options.eval_batch or EVALUATION_BATCH_FACTOR * batch, CONTEXT)
                    time.sleep(2 * options.pause)
            model.train()
            print(f"evaluation  loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    main()
