"""PyTorch in channels_last: --compile turns torch.compile on.

Its batch is made once, in memory, so it does no input work at all.
"""

import itertools

import peer_setup as setup
import torch
from torch import nn
from torch.nn import functional
from turns import Turns


def unit(inputs: int, channels: int, stride: int = 1, size: int = 3) -> nn.Module:
    norm = nn.BatchNorm2d(channels, setup.EPSILON, 1 - setup.NORM_DECAY)
    return nn.Sequential(nn.Conv2d(inputs, channels, size, stride, size // 2, bias=False), norm)


class Block(nn.Module):
    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(unit(channels // stride, channels, stride), nn.ReLU(True), unit(channels, channels))
        self.extra = channels // 4 if stride > 1 else 0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shortcut = functional.pad(functional.avg_pool2d(x, 2), (0,) * 4 + (self.extra,) * 2) if self.extra else x
        return functional.relu(self.branch(x) + shortcut, inplace=True)


def resnet(num_layers: int) -> nn.Module:
    blocks = [Block(*shape) for shape in setup.blocks(num_layers)]
    model = nn.Sequential(unit(3, 16), nn.ReLU(True), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))
    return model.to(memory_format=torch.channels_last)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, channels: int, stride: int) -> None:
        super().__init__()
        narrow = unit(inputs, channels // 4, size=1), nn.ReLU(True), unit(channels // 4, channels // 4, stride)
        self.branch = nn.Sequential(*narrow, nn.ReLU(True), unit(channels // 4, channels, size=1))
        self.projection = unit(inputs, channels, stride, 1) if inputs != channels else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.relu(self.branch(x) + self.projection(x), inplace=True)


def resnet50() -> nn.Module:
    widths = [64] + [256] * 3 + [512] * 4 + [1024] * 6 + [2048] * 3
    blocks = [Bottleneck(a, b, 2 if 64 < a < b else 1) for a, b in itertools.pairwise(widths)]
    stem = unit(3, 64, 2, 7), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    model = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 10))
    return model.to(memory_format=torch.channels_last)


class VitTiny(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches, self.positions = nn.Conv2d(3, 192, 16, 16), nn.Parameter(torch.zeros(197, 192))
        options = {"dropout": 0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(*(nn.TransformerEncoderLayer(192, 3, 768, **options) for _ in range(12)))
        self.head = nn.Sequential(nn.LayerNorm(192), nn.Linear(192, 10))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = functional.pad(self.patches(x).flatten(2).transpose(1, 2), (0, 0, 1, 0))
        return self.head(self.blocks(tokens + self.positions)[:, 0])


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), setup.RATE, setup.MOMENTUM, 0, setup.WEIGHT_DECAY, fused=True)


def main() -> None:
    flags, turns = setup.arguments(), Turns()
    model, batch = resnet(flags.num_layers), setup.BATCH
    optimizer = make_optimizer(model)
    forward = torch.compile(model) if flags.compile else model
    images = torch.randn(batch, 3, 32, 32).to(memory_format=torch.channels_last)
    while True:
        optimizer.zero_grad()
        functional.cross_entropy(forward(images), torch.randint(10, [batch])).backward()
        optimizer.step()
        turns()


if __name__ == "__main__":
    main()
