#!/usr/bin/env python3
"""One cell of the warm-up experiment in PyTorch, on one core: the baseline for its losses and time.

The model and settings are those of configs/experiments/warmup.yaml. Prints one JSON line.
"""
import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

LAYERS, HEADS, WIDTH, CONTEXT, BATCH, STEPS, RATE = 12, 4, 64, 32, 8, 300, 3e-3


class Block(nn.Module):
    def __init__(self, placement: str) -> None:
        super().__init__()
        self.placement = placement
        self.alpha = (2 * LAYERS) ** 0.25 if placement == "deepnorm" else 1.0
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        if placement == "deepnorm":
            with torch.no_grad():
                for weight in (self.qkv.weight[2 * WIDTH:], self.out.weight, self.up.weight, self.down.weight):
                    weight *= (8 * LAYERS) ** -0.25

    def attend(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)))

    def wrap(self, x: Tensor, branch: Callable[[Tensor], Tensor], norm: nn.Module) -> Tensor:
        if self.placement == "pre":
            return x + branch(norm(x))
        return norm(torch.add(branch(x), x, alpha=self.alpha))

    def forward(self, x: Tensor) -> Tensor:
        return self.wrap(self.wrap(x, self.attend, self.norm1), self.feed_forward, self.norm2)


class Gpt(nn.Module):
    def __init__(self, vocab: int, placement: str) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block(placement) for _ in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH) if placement == "pre" else nn.Identity()
        self.head = nn.Linear(WIDTH, vocab, bias=False)

    def forward(self, windows: Tensor) -> Tensor:
        x = self.blocks(self.tokens(windows[:, :-1]) + self.positions.weight)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), windows[:, 1:].flatten())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--placement", choices=["pre", "post", "deepnorm"], default="pre")
    parser.add_argument("--warmup-steps", type=int, default=0)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()

    start = time.perf_counter()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(args.seed)
    text = args.text.read_text(encoding="utf-8")
    alphabet = {character: index for index, character in enumerate(sorted(set(text)))}
    ids = torch.tensor([alphabet[character] for character in text])
    split = int(0.9 * len(ids))
    train, validation = ids[:split].unfold(0, CONTEXT + 1, 1), ids[split:].unfold(0, CONTEXT + 1, CONTEXT)

    model = Gpt(len(alphabet), args.placement)
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.98), fused=True)
    for step in range(1, STEPS + 1):
        optimizer.param_groups[0]["lr"] = RATE * min(1.0, step / max(1, args.warmup_steps))
        model(train[torch.randint(len(train), (BATCH,))]).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        total = sum(model(part).item() * len(part) for part in validation.split(128))
    print(json.dumps({"placement": args.placement, "warmup_steps": args.warmup_steps, "seed": args.seed,
                      "val_loss": round(total / len(validation), 3), "wall_s": round(time.perf_counter() - start, 1)}))


if __name__ == "__main__":
    main()
