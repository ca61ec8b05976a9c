"""Mixture-of-Depths Attention (MoDA; arXiv 2603.15619), as a block of one's own.

A query attends, in one softmax, to its layer's keys and to the keys that earlier layers made for the same token. That
needs no new weights. To compare it with the standard block: python moda.py book.txt runs/moda
"""

import sys
from typing import cast

import tapeformer
from tapeformer import Var, nn, ops


class DepthAttention(nn.Module):
    def __init__(self, config: nn.Config) -> None:
        self.heads, inner = config.heads, config.heads * config.head_size
        options = {"bias": config.bias, "init": config.init}
        self.qkv = nn.Linear(config.width, 3 * inner, **options)
        self.out = nn.Linear(inner, config.width, gain=config.output_gain, **options)
        self.rope, self.keys, self.values = nn.Rope(config), nn.Cache(), nn.Cache()
        self.depth: list[Var] = []  # the keys and values of each layer so far, in turn

    def forward(self, x: Var) -> Var:
        batch, length, _ = x.shape
        qkv = self.qkv(x).reshape(batch, length, 3, self.heads, -1)
        queries, keys, values = self.rope(qkv[:, :, 0]), self.rope(qkv[:, :, 1]), qkv[:, :, 2]
        places = nn.token_positions()
        same_token = (places[:, :, None] == places[:, None, :]) * nn.token_mask().reshape(batch, 1, length)
        mask = ops.concat([nn.attention_mask() * 1.0] + [same_token] * (len(self.depth) // 2), -1) > 0
        all_keys = ops.concat([self.keys(keys), *self.depth[0::2]], 1)
        all_values = ops.concat([self.values(values), *self.depth[1::2]], 1)
        self.depth = [*self.depth, keys, values]
        mixed = ops.attention(queries, all_keys, all_values, mask=mask[:, None], keys_are_tokens=False)
        return self.out(mixed.reshape(batch, length, -1))


@tapeformer.block("moda", cache=True)
class Moda(nn.Module):
    def __init__(self, config: nn.Config) -> None:
        if config.residual == "attention" or config.cross_attention:
            raise tapeformer.InputError("the block 'moda' does not go with model.residual: attention or an encoder")
        self.attention = nn.Residual(config, DepthAttention(config))
        self.ffn = nn.Residual(config, nn.FeedForward(config))

    def forward(self, x: nn.Stream) -> nn.Stream:
        layer = cast(DepthAttention, self.attention.layer)
        layer.depth = x.carried
        x = self.ffn(self.attention(x))
        depth, layer.depth = layer.depth, []
        return x.carrying(depth)


if __name__ == "__main__":
    grid = {"model.block": ["standard", "moda"], "model.norm_placement": ["pre", "output"], "seed": [1, 2, 3]}
    print(tapeformer.sweep({"base": "experiments/base", "grid": grid}, data=sys.argv[1], out=sys.argv[2]))
