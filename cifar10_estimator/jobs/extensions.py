"""The step extensions that a job can have, and what they mean for its checkpoints."""

from cifar10_estimator.config.schema import UpdateSettings
from cifar10_estimator.models.contract import Model, Values
from cifar10_estimator.optim.averaging import WeightAveraging
from cifar10_estimator.optim.contract import RunOutline, StepExtension
from cifar10_estimator.optim.loss_scaling import LossScaling
from cifar10_estimator.pruning.pruner import Pruner

# They apply in this order, so it is the averaged weights that are masked for inference.
EXTENSIONS: list[type[StepExtension]] = [WeightAveraging, LossScaling, Pruner]

# The settings under which a run leaves the masks that it starts with as they are.
KEEP_MASKS = {"pruning_hparams": "end_pruning_step=0"}


def create_extensions(settings: UpdateSettings, run: RunOutline) -> list[StepExtension]:
    return [extension for kind in EXTENSIONS if (extension := kind.create(settings, run))]


def inference_weights(model: Model, stored: Values) -> Values:
    """From a checkpoint, the weights to evaluate and export."""
    weights = {name: stored[name] for name in model.weights if name in stored}
    for kind in EXTENSIONS:
        weights = kind.for_inference(weights, stored)
    return weights
