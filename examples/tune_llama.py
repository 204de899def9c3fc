"""A Llama-style model whose rotary angles come from a product, where TF32 would blur positions past 2048.

python examples/tune_llama.py
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from tuning import DEVICE, ON_GPU, tune_and_compare

POSITIONS, PAGE, VOCABULARY = 8192, 512, 1024


class Rotary(nn.Module):
    """A token has two coordinates, its place and its page. With one, cuBLAS would not use TF32 on Hopper."""

    def __init__(self, size: int) -> None:
        super().__init__()
        rates = 10000 ** -(torch.arange(0, size, 2) / size)
        self.rates = nn.Buffer(torch.stack([rates, rates.flip(0)]))

    def forward(self, positions: Tensor) -> Tensor:
        return torch.stack([positions, positions // PAGE], 1).to(self.rates) @ self.rates


def rotated(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat(
        [first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1
    )


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norms = heads, nn.ModuleList(nn.RMSNorm(width, 1e-6) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)
        # Attention that picks out a few tokens, as in a trained model.
        nn.init.normal_(self.qkv.weight, std=1.5 / width**0.5)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(
            rotated(q, angles), rotated(k, angles), v, is_causal=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normal = self.norms[1](x)
        return x + self.down(functional.silu(self.gate(normal)) * self.up(normal))


class Llama(nn.Module):
    def __init__(self, width: int, heads: int, depth: int) -> None:
        super().__init__()
        self.embed, self.rotary = nn.Embedding(VOCABULARY, width), Rotary(width // heads)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm, self.head = nn.RMSNorm(width, 1e-6), nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        # On a CPU a few tokens stand at the last positions.
        positions = torch.arange(POSITIONS - tokens.shape[1], POSITIONS, device=tokens.device)
        x, angles = self.embed(tokens), self.rotary(positions)
        for block in self.blocks:
            x = block(x, angles)
        return self.head(self.norm(x))


def main() -> None:
    torch.manual_seed(0)
    width, heads, length = (2048, 16, POSITIONS) if ON_GPU else (64, 2, 256)
    with DEVICE:
        model, tokens = Llama(width, heads, depth=4), torch.randint(VOCABULARY, (1, length))
    tune_and_compare(model, tokens, tolerance=2e-3)


if __name__ == "__main__":
    main()
