"""The model and optimizer of configs/bench/recipe.yaml in PyTorch: Qwen3's block, an untied head, and Muon."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self, width: int, heads: int, ffn_width: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.query_norm, self.key_norm = nn.RMSNorm(width // heads, 1e-5), nn.RMSNorm(width // heads, 1e-5)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, ffn_width, bias=False) for _ in range(2))
        self.down = nn.Linear(ffn_width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor | None) -> Tensor:
        def rotated(t: Tensor) -> Tensor:
            a, b = t.chunk(2, -1)
            return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

        normed = self.norm1(x)
        projections = self.query(normed), self.key(normed), self.value(normed)
        q, k, v = (t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in projections)
        q, k = rotated(self.query_norm(q.float())).to(v.dtype), rotated(self.key_norm(k.float())).to(v.dtype)
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.norm2(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Recipe(nn.Module):
    """With a `window`, every other layer sees only so many tokens."""

    def __init__(
        self, layers: int, heads: int, width: int, ffn_width: int, context: int, vocab: int, window: int
    ) -> None:
        super().__init__()
        self.tokens, self.head = nn.Embedding(vocab, width), nn.Linear(width, vocab, bias=False)
        self.blocks = nn.ModuleList(Block(width, heads, ffn_width) for _ in range(layers))
        self.norm = nn.RMSNorm(width, 1e-5)
        places, size = torch.arange(context), width // heads
        angles = places[:, None] * 500.0 ** (-torch.arange(0, size, 2) / size)
        distances = places[:, None] - places
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())
        self.mask = nn.Buffer((distances >= 0) & (distances < window)) if window else None

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = self.tokens(ids)
        for layer, block in enumerate(self.blocks):
            x = block(x, self.cos, self.sin, None if layer % 2 else self.mask)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten())


class Muon(torch.optim.Optimizer):
    """torch.optim.Muon always multiplies in bf16, which most processors lack, and takes one matrix at a time."""

    def __init__(self, matrices: list[nn.Parameter], dtype: torch.dtype) -> None:
        shapes = dict.fromkeys(matrix.shape for matrix in matrices)
        super().__init__([{"params": [m for m in matrices if m.shape == shape]} for shape in shapes], {})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        rate, momentum, decay = 0.02, 0.9, 0.05
        for group in self.param_groups:
            gradients = torch.stack([matrix.grad for matrix in group["params"]])
            moments = group.setdefault("moments", torch.zeros_like(gradients)).lerp_(gradients, 1 - momentum)
            x = F.normalize(gradients.lerp_(moments, momentum).flatten(1)).view_as(gradients).to(self.dtype)
            aspect = x.shape[1] / x.shape[2]
            x = x.mT if aspect > 1 else x
            for _ in range(5):
                gram = x @ x.mT
                x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            for matrix, direction in zip(group["params"], x.mT if aspect > 1 else x, strict=True):
                matrix.mul_(1 - rate * decay).sub_(direction, alpha=rate * max(1, aspect) ** 0.5)


def optimizers_for(model: Recipe, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
    matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
    others = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    adam = torch.optim.AdamW(others, lr=0.008, betas=(0.8, 0.95), weight_decay=0.05, fused=True)
    return [Muon(matrices, dtype), adam]
