"""A folder of photos gets --recipe=auto, unless the user says what to train."""

import logging

from cifar10_estimator.config.building import as_auto
from cifar10_estimator.config.schema import Config
from cifar10_estimator.data.opening import holds_images, local_folder
from cifar10_estimator.jobs.directory import parent_of

logger = logging.getLogger(__name__)


def _starts_from_other_network(config: Config) -> bool:
    """Than a Hub model, which auto can go on from."""
    parent = parent_of(config.warm_start_from)
    return bool(config.warm_start_from) and not (parent and parent.settings()[0].pretrained)


def with_auto_for_photos(config: Config) -> Config:
    if not config.unguided or config.synthetic or not config.data_dir or _starts_from_other_network(config):
        return config
    if not (holds_images(local_folder(config)) and (auto := as_auto(config))):
        return config
    logger.info("No model, recipe or length is given, so these photos get --recipe=auto.")
    return auto
