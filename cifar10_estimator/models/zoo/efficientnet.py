"""EfficientNet (Tan and Le, arXiv 1905.11946 and 2104.00298) and MobileNetV3 (Howard et al., 1905.02244).

All are stages of inverted residual blocks. Within a block, the layers have timm's names.
"""

import itertools
import math
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.pretrained import TIMM
from cifar10_estimator.models.layers import Layers
from cifar10_estimator.models.pretrained import PretrainedNetwork, drop_rates


class Kind(Enum):
    INVERTED = auto()  # widens, convolves each channel by itself, and narrows
    FUSED = auto()  # one convolution does the first two
    PLAIN = auto()


class Blocks(NamedTuple):
    """Equal ones, of which only the first has the stride."""

    repeats: int
    size: int
    stride: int
    expansion: float
    width: int
    excites: bool = True
    has_relu: bool = False  # in place of the network's usual activation
    kind: Kind = Kind.INVERTED


class Design(NamedTuple):
    stem: int
    stages: list[list[Blocks]]
    features: int
    is_mobilenet: bool = False


DESIGNS = {
    "efficientnet": Design(
        32,
        [
            [Blocks(1, 3, 1, 1, 16)],
            [Blocks(2, 3, 2, 6, 24)],
            [Blocks(2, 5, 2, 6, 40)],
            [Blocks(3, 3, 2, 6, 80)],
            [Blocks(3, 5, 1, 6, 112)],
            [Blocks(4, 5, 2, 6, 192)],
            [Blocks(1, 3, 1, 6, 320)],
        ],
        1280,
    ),
    "efficientnetv2_s": Design(
        24,
        [
            [Blocks(2, 3, 1, 1, 24, False, kind=Kind.PLAIN)],
            [Blocks(4, 3, 2, 4, 48, False, kind=Kind.FUSED)],
            [Blocks(4, 3, 2, 4, 64, False, kind=Kind.FUSED)],
            [Blocks(6, 3, 2, 4, 128)],
            [Blocks(9, 3, 1, 6, 160)],
            [Blocks(15, 3, 2, 6, 256)],
        ],
        1280,
    ),
    "mobilenetv3_large": Design(
        16,
        [
            [Blocks(1, 3, 1, 1, 16, False, True)],
            [Blocks(1, 3, 2, 4, 24, False, True), Blocks(1, 3, 1, 3, 24, False, True)],
            [Blocks(3, 5, 2, 3, 40, True, True)],
            [Blocks(1, 3, 2, 6, 80, False), Blocks(1, 3, 1, 2.5, 80, False), Blocks(2, 3, 1, 2.3, 80, False)],
            [Blocks(2, 3, 1, 6, 112)],
            [Blocks(3, 5, 2, 6, 160)],
            [Blocks(1, 1, 1, 1, 960, False, kind=Kind.PLAIN)],
        ],
        1280,
        is_mobilenet=True,
    ),
    "mobilenetv3_small": Design(
        16,
        [
            [Blocks(1, 3, 2, 1, 16, True, True)],
            [Blocks(1, 3, 2, 4.5, 24, False, True), Blocks(1, 3, 1, 3.67, 24, False, True)],
            [Blocks(1, 5, 2, 4, 40), Blocks(2, 5, 1, 6, 40)],
            [Blocks(2, 5, 1, 3, 48)],
            [Blocks(3, 5, 2, 6, 96)],
            [Blocks(1, 1, 1, 1, 576, False, kind=Kind.PLAIN)],
        ],
        1024,
        is_mobilenet=True,
    ),
}


def _in_eights(channels: float) -> int:
    """The nearest multiple of eight that loses at most a tenth."""
    rounded = max(8, int(channels + 4) // 8 * 8)
    return rounded + 8 if rounded < 0.9 * channels else rounded


def _hard_sigmoid(x: Tensor) -> Tensor:
    return tf.nn.relu6(x + 3) * (1 / 6)


class EfficientNet(PretrainedNetwork):
    renamings = {
        TIMM: {
            r"^stem/conv": "conv_stem",
            r"^stem/norm": "bn1",
            r"^stage(\d+)/block": r"blocks.\1.",
            r"^final/conv": "conv_head",
            r"^final/norm": "bn2",
            r"^logits": "classifier",
        }
    }

    @property
    def _design(self) -> Design:
        return DESIGNS[self.pretrained.layout["stages"]]

    def _padded(self, net: Layers, x: Tensor, size: int, stride: int) -> tuple[Tensor, int | None]:
        """And the padding that is left to the convolution. TensorFlow's SAME puts an odd pixel last."""
        if stride == 1 or not self.pretrained.layout["from_tensorflow"]:
            return x, None
        totals = {axis: max(0, size - 1 - (x.shape[axis] - 1) % stride) for axis in net.spatial_axes(x)}
        sides = {axis: (total // 2, total - total // 2) for axis, total in totals.items()}
        return tf.pad(x, [sides.get(axis, (0, 0)) for axis in range(4)]), 0

    def _conv(self, net: Layers, name: str, x: Tensor, width: int | None, size: int = 1, stride: int = 1) -> Tensor:
        """Without a `width`, it is depthwise."""
        x, padding = self._padded(net, x, size, stride)
        if width is None:
            return net.depthwise_conv(name, x, size, stride, padding=padding)
        return net.conv(name, x, width, size, stride, padding=padding)

    def _activation(self, net: Layers) -> Callable[[Tensor], Tensor]:
        return net.hard_swish if self._design.is_mobilenet else net.silu

    def _excited(self, net: Layers, x: Tensor, inputs: int) -> Tensor:
        """Squeeze and excitation. `inputs` is the width of the block's input."""
        width, is_mobilenet = net.channels(x), self._design.is_mobilenet
        y = net.dense("se/conv_reduce", net.global_pool(x), _in_eights(width / 4) if is_mobilenet else inputs // 4)
        y = net.dense("se/conv_expand", net.relu(y) if is_mobilenet else net.silu(y), width)
        return net.multiply(x, net.unflatten(_hard_sigmoid(y) if is_mobilenet else tf.sigmoid(y), 1, 1))

    def _block(self, net: Layers, x: Tensor, own: Blocks, drop_rate: float) -> Tensor:
        inputs = net.channels(x)
        width = _in_eights(own.width * self.pretrained.layout["width_factor"])
        wide = _in_eights(inputs * own.expansion)
        norms = (f"bn{number}" for number in itertools.count(1))

        def unit(name: str, y: Tensor, channels: int | None, size: int = 1, stride: int = 1) -> Tensor:
            y = net.norm(next(norms), self._conv(net, name, y, channels, size, stride), relu=own.has_relu)
            return y if own.has_relu else self._activation(net)(y)

        if own.kind is Kind.PLAIN:
            y = unit("conv", x, width, own.size, own.stride)
        else:
            if own.kind is Kind.FUSED:
                y = unit("conv_exp", x, wide, own.size, own.stride)
            else:
                y = unit("conv_dw", x if own.expansion == 1 else unit("conv_pw", x, wide), None, own.size, own.stride)
            y = self._excited(net, y, inputs) if own.excites else y
            y = net.norm(next(norms), net.conv("conv_pw" if own.expansion == 1 else "conv_pwl", y, width, 1))
        return net.add(x, net.drop_path("drop", y, drop_rate)) if own.stride == 1 and width == inputs else y

    def features(self, net: Layers, x: Tensor) -> Tensor:
        layout, design, activation = self.pretrained.layout, self._design, self._activation(net)
        stages = [
            [
                blocks._replace(stride=1) if repeat else blocks
                for blocks in stage
                for repeat in range(math.ceil(blocks.repeats * layout["depth_factor"]))
            ]
            for stage in design.stages
        ]
        rates, factor = iter(drop_rates(self, sum(map(len, stages)))), layout["width_factor"]
        stem = design.stem if factor < 0.75 else _in_eights(design.stem * factor)
        x = activation(net.norm("stem/norm", self._conv(net, "stem/conv", x, stem, 3, 2)))
        for stage, blocks in enumerate(stages, 1):
            for number, own in enumerate(blocks, 1):
                with net.scope(f"stage{stage}/block{number}"):
                    x = self._block(net, x, own, next(rates))
            net.record(f"stage{stage}", x)
        if design.is_mobilenet:
            return activation(net.dense("final/conv", net.global_pool(x), design.features))
        x = net.norm("final/norm", net.conv("final/conv", x, _in_eights(design.features * factor), 1))
        return net.global_pool(activation(x))
