"""A classifier's logits, computed on all towers."""

import dataclasses
from collections.abc import Mapping

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.models.base import Network, inference_layers
from cifar10_estimator.towers.averaging import run_towers
from cifar10_estimator.towers.devices import Devices


def tower_logits(network: Network, weights: Mapping[str, Tensor], devices: Devices, images: Tensor) -> Tensor:
    """Always in float32, so that it agrees with the export."""
    backend = dataclasses.replace(
        devices.backend, dtype=tf.float32, has_channels_first_ops=devices.on_gpus or devices.xla
    )

    @tf.function(autograph=False, jit_compile=devices.xla or None)
    def logits(weights: Mapping[str, Tensor], images: Tensor) -> Tensor:
        return network(inference_layers(network, weights, backend), images)

    with tf.device(devices.host):
        count = tf.shape(images)[0]
        # Not every kernel takes an empty batch, so a very short one is filled up.
        filled = tf.pad(images, [(0, tf.maximum(len(devices.towers) - count, 0)), (0, 0), (0, 0), (0, 0)])
        filled.set_shape((None, *network.shape))
        results, _ = run_towers(lambda part: logits(weights, part), devices.towers, filled)
        return tf.concat(results, 0)[:count]
