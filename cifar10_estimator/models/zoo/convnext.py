"""ConvNeXt (Liu et al. 2022, arXiv 2201.03545)."""

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.pretrained import TIMM, TRANSFORMERS
from cifar10_estimator.models.initializers import constant, normal
from cifar10_estimator.models.layers import Layers
from cifar10_estimator.models.pretrained import PretrainedNetwork, drop_rates, with_pooled

_INIT, _FIRST_SCALE = normal(0.02), constant(1e-6)


def _patches(net: Layers, name: str, x: Tensor, width: int, size: int) -> Tensor:
    return net.conv(name, x, width, size, size, padding=0, bias=True, init=_INIT)


def _block(net: Layers, x: Tensor, drop_rate: float) -> Tensor:
    width = net.channels(x)
    y = net.layer_norm("norm", net.depthwise_conv("depthwise", x, 7, bias=True, init=_INIT))
    y = net.dense("mlp/fc2", net.gelu(net.dense("mlp/fc1", y, 4 * width, init=_INIT)), width, init=_INIT)
    y = net.multiply(y, net.per_channel("scale", y, _FIRST_SCALE))
    return net.add(x, net.drop_path("drop", y, drop_rate))


def _as_list(net: Layers, x: Tensor) -> Tensor:
    x = net.to_channels_last(x)
    _, rows, columns, channels = x.shape
    return tf.reshape(x, [-1, rows * columns, channels])


class ConvNeXt(PretrainedNetwork):
    renamings = {
        TIMM: {
            r"^stem/patches": "stem.0",
            r"^stem/norm": "stem.1",
            r"^stage": "stages.",
            r"/block": ".blocks.",
            r"downsample/norm": "downsample.0",
            r"downsample/patches": "downsample.1",
            r"depthwise": "conv_dw",
            r"/scale$": ".gamma",
            r"^final/": "head.",
            r"^logits": "head.fc",
        },
        TRANSFORMERS: {
            r"^stem/patches": "embeddings.patch_embeddings",
            r"^stem/": "embeddings.",
            r"^stage": "encoder.stages.",
            r"/block": ".layers.",
            r"downsample/norm": "downsampling_layer.0",
            r"downsample/patches": "downsampling_layer.1",
            r"depthwise": "dwconv",
            r"mlp/fc": "pwconv",
            r"/scale$": ".layer_scale_parameter",
            r"^final/": "",
            r"\bnorm": "layernorm",
            r"^logits": "classifier",
        },
    }

    @property
    def plain_width(self) -> int | None:
        return self.pretrained.layout["widths"][-1] if self.config.rich_features else None

    def features(self, net: Layers, x: Tensor) -> Tensor:
        layout = self.pretrained.layout
        rates = iter(drop_rates(self, sum(layout["blocks"])))
        x = net.layer_norm("stem/norm", _patches(net, "stem/patches", x, layout["widths"][0], 4))
        outputs = []
        for stage, (width, blocks) in enumerate(zip(layout["widths"], layout["blocks"]), 1):
            with net.scope(f"stage{stage}"):
                if stage > 1:
                    x = _patches(net, "downsample/patches", net.layer_norm("downsample/norm", x), width, 2)
                for number in range(1, blocks + 1):
                    with net.scope(f"block{number}"):
                        x = _block(net, x, next(rates))
            outputs.append(net.record(f"stage{stage}", x))
        features = net.layer_norm("final/norm", net.global_pool(x), layout["last_epsilon"])
        if self.config.rich_features:
            return with_pooled(features, [_as_list(net, net.normalise(each)) for each in outputs[-3:-1]])
        return features
