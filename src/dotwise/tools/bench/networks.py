"""The convolutional networks of `dotwise bench --models`."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


def _normed(before: int, after: int) -> list[nn.Module]:
    return [nn.GroupNorm(32, before, 1e-6), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1)]


class Residual(nn.Module):
    """A residual block of two 3x3 convolutions, from `before` channels to `after`."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*_normed(before, after), *_normed(after, after))
        self.shortcut = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.layers(x)


class PixelAttention(nn.Module):
    """Attention with one head over all pixels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.qkv = nn.GroupNorm(32, width, 1e-6), nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.qkv(self.norm(x).flatten(2).mT)[:, None].chunk(3, -1)
        return x + self.out(functional.scaled_dot_product_attention(*tokens))[:, 0].mT.reshape(x.shape)


def decoder(width: int) -> nn.Module:
    """Build an image decoder. At a width of 128 it has the shape of Stable Diffusion's."""
    top = 4 * width
    layers = [nn.Conv2d(4, 4, 1), nn.Conv2d(4, top, 3, padding=1)]
    blocks: list[nn.Module] = [*layers, Residual(top, top), PixelAttention(top), Residual(top, top)]
    for before, after in pairwise((top, top, top, 2 * width, width)):
        blocks += [Residual(before, after), Residual(after, after), Residual(after, after)]
        if after > width:
            blocks += [nn.Upsample(scale_factor=2), nn.Conv2d(after, after, 3, padding=1)]
    return nn.Sequential(*blocks, *_normed(width, 3))


def _stage(before: int, after: int, stride: int = 1) -> nn.Module:
    """Return one level of the U-Net: two convolutions, each with its norm and activation."""
    layers: list[nn.Module] = []
    for channels, step in ((before, stride), (after, 1)):
        layers.append(nn.Conv3d(channels, after, 3, step, 1, bias=False))
        layers += [nn.InstanceNorm3d(after, affine=True), nn.LeakyReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """A U-Net of four levels, each twice as wide as the last.

    Strides lead down, and transposed convolutions up.
    """

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        widths = list(pairwise(width << level for level in range(4)))
        self.first, self.last = _stage(1, width), nn.Conv3d(width, classes, 1)
        self.down = nn.ModuleList(_stage(fine, coarse, 2) for fine, coarse in widths)
        self.up = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, 2, 2) for fine, coarse in widths[::-1])
        self.merge = nn.ModuleList(_stage(coarse, fine) for fine, coarse in widths[::-1])

    def forward(self, x: Tensor) -> Tensor:
        x, skipped = self.first(x), []
        for down in self.down:
            skipped.append(x)
            x = down(x)
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skipped.pop()], 1))
        return self.last(x)
