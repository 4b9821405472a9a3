"""A Network or a Gan as a Model."""

import functools
import traceback
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.config.choices import AUTO
from cifar10_estimator.config.models import MODELS
from cifar10_estimator.data.contract import IMAGE, LABEL, Batch
from cifar10_estimator.data.manifest import Shape
from cifar10_estimator.errors import UserError, as_users_fault
from cifar10_estimator.models import layouts
from cifar10_estimator.models.classification import (
    LOGITS,
    Loss,
    classifier_signatures,
    embeddings_of,
)
from cifar10_estimator.models.contract import (
    DEFAULT_SIGNATURE,
    Applied,
    Context,
    Model,
    Objective,
    RandomContext,
    Signature,
    WeightSpec,
)
from cifar10_estimator.models.declaration import Declaration
from cifar10_estimator.models.layers import Layers
from cifar10_estimator.models.network import (
    DISCRIMINATOR,
    GENERATOR,
    Architecture,
    Gan,
    Network,
    discriminate,
    generate,
)
from cifar10_estimator.models.recorder import Recorder
from cifar10_estimator.models.views import outputs_over_views

_A = TypeVar("_A", bound=Architecture)


class LayersModel(Model, Generic[_A]):
    """A model in the layer vocabulary. Tracing it once finds its weights."""

    def __init__(self, architecture: _A, layers: type[Layers] = Layers) -> None:
        self.architecture, self._layers = architecture, layers

    @abstractmethod
    def _outputs(self, net: Layers, recorder: Recorder, batch: Batch, context: Context) -> dict[str, Tensor]: ...

    @property
    def name(self) -> str:
        return self.architecture.config.model

    @property
    def shape(self) -> Shape:
        return self.architecture.shape

    @property
    def weights(self) -> Mapping[str, WeightSpec]:
        return self.declaration.specs

    def foreign_names(self) -> Mapping[str, str]:
        return self.architecture.foreign_names()

    def apply(self, weights: Mapping[str, Tensor], batch: Batch, context: Context) -> Applied:
        recorder = Recorder(weights, self.architecture.config.freeze)
        net = self._layers(recorder, context, self.architecture.config.batch_norm_epsilon)
        return Applied(self._outputs(net, recorder, batch, context), recorder.statistics, recorder.activations)

    @functools.cached_property
    def _layout_fault(self) -> str:
        return "" if self.is_gan or self.name in MODELS else layouts.channels_first_fault(self)

    @property
    def channels_first_fault(self) -> str:
        return self._layout_fault

    @property
    def warnings(self) -> list[str]:
        if self.architecture.config.data_format != AUTO or not self._layout_fault:
            return []
        return [
            f"--model={self.name} works only with its channels last, so it keeps them there on GPUs too: with them "
            f"first {self._layout_fault}. Name axes by net.channel_axis and net.spatial_axes."
        ]

    def _trace(self, declaration: Declaration) -> list[Tensor]:
        batch = {IMAGE: tf.zeros((2, *self.shape), tf.uint8), LABEL: tf.zeros(2, tf.int32)}
        outputs: list[Tensor] = []
        own_weights = UserError(
            f"--model={self.name} uses Keras layers or variables of its own, which a Network cannot train; use `net`'s "
            "layers, or give --model a function that builds a whole Keras model."
        )
        with as_users_fault(
            f"--model={self.name} fails on {'×'.join(map(str, self.shape))} images", "correct the network"
        ):
            try:
                for objective in self.objectives:
                    context = Context(objective=objective, random=RandomContext(0, tf.constant(0, tf.int64), 0, 2))
                    outputs += self._outputs(Layers(declaration, context), declaration, batch, context).values()
            except Exception as error:
                if any("/keras/" in frame.filename for frame in traceback.extract_tb(error.__traceback__)):
                    raise own_weights from None
                raise
        if any(op.type == "VarHandleOp" for op in declaration.graph.get_operations()):
            raise own_weights
        return outputs

    @functools.cached_property
    def declaration(self) -> Declaration:
        declaration = Declaration(self.architecture.config.freeze)
        with declaration.graph.as_default():
            declaration.finish(self._trace(declaration))
        if not declaration.specs:
            raise UserError(f"--model={self.name} has no weights to train; build it from `net`'s layers.")
        return declaration


class ClassifierModel(LayersModel[Network]):
    is_gan = False

    def __init__(self, network: Network, layers: type[Layers] = Layers, loss: Loss | None = None) -> None:
        super().__init__(network, layers)
        self._objective = (loss or Loss(network.config.label_smoothing)).objective()

    def _outputs(self, net: Layers, recorder: Recorder, batch: Batch, context: Context) -> dict[str, Tensor]:
        if net.training:
            return {LOGITS: self.architecture(net, batch[IMAGE])}

        def classify(images: Tensor) -> tuple[Tensor, Tensor | None]:
            logits = self.architecture(net, images)
            return logits, embeddings_of(recorder.last_dense, logits)

        return outputs_over_views(classify, batch[IMAGE], self.architecture.config.test_time_augmentation, context)

    @property
    def objectives(self) -> Sequence[Objective]:
        return [self._objective]

    @property
    def signatures(self) -> Mapping[str, Signature]:
        traced = self.declaration
        return classifier_signatures(self.shape, embeddings_of(traced.last_dense, traced.outputs[0]) is not None)


_DISCRIMINATING = Objective(
    f"{DISCRIMINATOR}/", ("loss",), lambda logits, _: [tf.nn.softplus(-logits["real"]) + tf.nn.softplus(logits["fake"])]
)
_GENERATING = Objective(f"{GENERATOR}/", ("loss",), lambda logits, _: [tf.nn.softplus(-logits["fake"])])
NOISE = "z"


class GanModel(LayersModel[Gan]):
    is_gan = True
    objectives = (_DISCRIMINATING, _GENERATING)

    def _outputs(self, net: Layers, recorder: Recorder, batch: Batch, context: Context) -> dict[str, Tensor]:
        gan = self.architecture
        if context.random is None:
            return {IMAGE: gan(net, batch[NOISE])}
        discriminating, images = context.objective is _DISCRIMINATING, batch[IMAGE]
        name = "to judge" if discriminating else "to fool"  # each update gets noise of its own
        z = context.random.draw(tf.random.stateless_normal, name, images.shape[0], [gan.latent_size])
        logits = {"fake": discriminate(gan, net, generate(gan, net, z))}
        if discriminating:
            logits["real"] = discriminate(gan, net, tf.cast(images, tf.float32) / 127.5 - 1)
        return logits

    @property
    def signatures(self) -> Mapping[str, Signature]:
        noise = tf.TensorSpec((None, self.architecture.latent_size), tf.float32)
        return {DEFAULT_SIGNATURE: Signature({NOISE: noise}, (IMAGE,), _GENERATING.prefix)}


def model_of(architecture: Architecture, loss: Loss | None = None) -> "ClassifierModel | GanModel":
    if isinstance(architecture, Gan):
        return GanModel(architecture)
    assert isinstance(architecture, Network)
    return ClassifierModel(architecture, loss=loss)
