"""A batch in two halves: the host chooses, and the tower's device does the work on the pixels."""

import itertools
import math

import numpy as np

from cifar10_estimator.compat import Tensor, tf
from cifar10_estimator.data.batching import policies
from cifar10_estimator.data.batching.augment import Draws
from cifar10_estimator.data.batching.batches import Batches
from cifar10_estimator.data.batching.regularisers import erase, erased_boxes, mix
from cifar10_estimator.data.contract import IMAGE, LABEL, OTHER_LABEL, OTHER_SHARE, Batch
from cifar10_estimator.data.on_device import crops
from cifar10_estimator.data.on_device.policies import apply_round

CHOICES = "choices"  # all of an example's, as one row of float64, so that they travel together
OTHER_CHOICES, MIXTURE = "other_choices", "mixture"
OTHER_IMAGE = "other_image"  # the partners', last first: a worker that has the whole batch need not reorder it


def _places_of_rows(rows: np.ndarray, height: int, width: int) -> np.ndarray:
    """As `Photos.end_to_end` gives them, for images of one size."""
    return np.c_[rows * height * width, np.tile([height, width], (len(rows), 1))]


class DeviceBatches:
    """The device holds all images if they fit its room. Otherwise the host reads them, and crops any photos."""

    def __init__(self, batches: Batches, room: float, room_for_photos: float) -> None:
        """Both rooms are in bytes."""
        self._batches, examples, shape, photos = batches, batches.examples, batches.spec.shape, batches.photos
        self.images: np.ndarray | None = None  # for each device
        self._places: np.ndarray | None = None
        longest = crops.MOST_ELONGATION * shape[0]
        self._rows, self.uploaded = np.arange(len(examples)), examples.pixels.uploaded
        if self.uploaded:
            self._rows = self.uploaded.rows_of(examples.index.places)
            self._places = _places_of_rows(self._rows, *shape[:2]) if photos else None
        elif photos and room_for_photos and shape[0] == shape[1]:
            self.images, self._places = photos.end_to_end(room_for_photos, longest) or (None, None)
        elif not photos:
            most_bytes = max(room, room_for_photos) if batches.are_resized else room
            if len(examples) * math.prod(shape) <= most_bytes:
                self.images = examples.read(np.arange(len(examples)))
        self.stays = self.images is not None or self.uploaded is not None
        self._widths = [part.shape[1] for part in self._choose(*batches.draws(range(1), batches.rows))]

    # On the host.

    def _choose(self, positions: np.ndarray, draws: Draws) -> list[np.ndarray]:
        batches, sides = self._batches, self._batches.spec.shape[:2]
        source = self._rows[positions, None]
        if self._places is not None:
            source = crops.chosen_crops(self._places[positions], batches.boxes(draws), sides[0])
        parts = [source, draws.common]
        parts += [np.column_stack(each) for each in policies.rounds(draws, sides, batches.settings)]
        if probability := batches.settings.random_erasing:
            parts.append(np.column_stack(erased_boxes(draws, sides, probability)))
        return parts

    def _unmixed(self, steps: range, rows: range, is_blank: bool) -> tuple[Batch, Draws]:
        batches = self._batches
        positions, draws = batches.draws(steps, rows)
        chunk = {CHOICES: np.concatenate(self._choose(positions, draws), 1), LABEL: batches.examples.labels[positions]}
        if not self.stays:
            blank = np.broadcast_to(np.uint8(0), (len(positions), *batches.spec.shape))
            chunk[IMAGE] = blank if is_blank else batches.read(positions, draws)
        return {name: each.reshape(len(steps), len(rows), *each.shape[1:]) for name, each in chunk.items()}, draws

    def chunk(self, steps: range, is_blank: bool = False) -> Batch:
        """Each entry is [steps, examples, ...]. One that `is_blank` reads no image."""
        batches = self._batches
        chunk, draws = self._unmixed(steps, batches.rows, is_blank)
        if not batches.mixes:
            return chunk
        is_whole = batches.partner_rows == batches.rows
        others = chunk if is_whole else self._unmixed(steps, batches.partner_rows, is_blank)[0]
        chunk |= {OTHER_CHOICES: others[CHOICES][:, ::-1], OTHER_LABEL: others[LABEL][:, ::-1]}
        chunk[MIXTURE] = np.column_stack(batches.mixture(draws)).reshape(len(steps), len(batches.rows), -1)
        return chunk if self.stays else chunk | {OTHER_IMAGE: others[IMAGE]}

    # On the device.

    def _augmented(self, choices: Tensor, images: Tensor) -> Tensor:
        batches, ends = self._batches, list(itertools.accumulate(self._widths, initial=0))
        source, draws, *rounds = (choices[:, start:stop] for start, stop in itertools.pairwise(ends))
        erasing = rounds.pop() if batches.settings.random_erasing else None
        if self._places is not None:
            pixels = tf.reshape(images, [-1, batches.spec.shape[2]])
            images = crops.cut_out(pixels, source, batches.spec, int(self._places[:, 1:].max()))
        elif self.stays:
            images = tf.gather(images, tf.cast(source[:, 0], tf.int64))
        images = batches.augmentation.apply(images, draws)
        for chosen in rounds:
            images = apply_round(images, chosen)
        return images if erasing is None else erase(images, erasing[:, :4], erasing[:, 4])

    def batch(self, given: Batch, images: Tensor | None) -> Batch:
        """From some rows of a chunk's step, and the `images` if they stay."""
        if not self._batches.mixes:
            return {IMAGE: self._augmented(given[CHOICES], given.get(IMAGE, images)), LABEL: given[LABEL]}
        images = images if self.stays else tf.concat([given[IMAGE], tf.reverse(given[OTHER_IMAGE], [0])], 0)
        own, others = tf.split(self._augmented(tf.concat([given[CHOICES], given[OTHER_CHOICES]], 0), images), 2)
        blended = given[MIXTURE][:, 0]
        boxes = given[MIXTURE][:, 1:5]
        shares = tf.cast(given[MIXTURE][:, 5], tf.float32)
        mixed = mix(own, others, blended, boxes)
        return {IMAGE: mixed, LABEL: given[LABEL], OTHER_LABEL: given[OTHER_LABEL], OTHER_SHARE: shares}
