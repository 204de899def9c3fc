"""A Fourier-feature network with inputs near 100, which TF32 spoils in its first and smallest layer.

python examples/tune_fourier.py
"""

import torch
from torch import Tensor, nn
from tuning import DEVICE, ON_GPU, tune_and_compare


class FourierNetwork(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.features = nn.Linear(8, width // 2, bias=False)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.out = nn.Linear(width, 8)
        nn.init.normal_(self.features.weight)
        for layer in self.layers:
            nn.init.kaiming_normal_(layer.weight)

    def forward(self, points: Tensor) -> Tensor:
        angles = self.features(points)
        x = torch.cat([angles.sin(), angles.cos()], -1)
        for layer in self.layers:
            x = layer(x).relu_()
        return self.out(x)


def main() -> None:
    torch.manual_seed(0)
    width, count = (4096, 32768) if ON_GPU else (128, 512)
    with DEVICE:
        model, points = FourierNetwork(width, depth=6), 100 + torch.randn(count, 8)
    tune_and_compare(model, points, tolerance=2e-3)


if __name__ == "__main__":
    main()
