"""The examples that an accuracy may be measured on."""

import logging
from typing import Any, NamedTuple

import numpy as np

from cifar10_estimator.data.dataset import DataSet
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.errors import listed

logger = logging.getLogger(__name__)

NO_DIGESTS = np.zeros(0, np.uint64)


class Seen(NamedTuple):
    """The digests of the images that went into a model."""

    trained: np.ndarray = NO_DIGESTS  # by its job, or by any that this started from
    validated: np.ndarray = NO_DIGESTS  # its best checkpoint was chosen on these
    untraced: tuple[str, ...] = ()  # those of the jobs whose training images are not known

    def __or__(self, other: "Seen") -> "Seen":
        untraced = tuple(dict.fromkeys((*self.untraced, *other.untraced)))
        return Seen(np.union1d(self.trained, other.trained), np.union1d(self.validated, other.validated), untraced)


class Unseen(NamedTuple):
    examples: Examples
    left_out: int
    note: str  # says what was left out, if anything was
    caveat: str  # why the accuracy on these may still be too high

    def announce(self) -> None:
        if self.note:
            logger.info(self.note)
        if self.caveat:
            logger.warning(self.caveat)

    def to_json(self, prefix: str = "") -> dict[str, Any]:
        return {f"{prefix}left_out": self.left_out} | ({f"{prefix}caveat": self.caveat} if self.caveat else {})


def without_seen(examples: Examples, seen: Seen, kind: str) -> Unseen:
    """`kind` names the examples in messages, as "test images" does. None may be left."""
    is_trained = examples.index.among(seen.trained)
    is_validated = examples.index.among(seen.validated) & ~is_trained
    kept = np.flatnonzero(~(is_trained | is_validated))
    uses = {"training": is_trained, "validation": is_validated}
    where = ", ".join(f"{own.sum():,} in {use}" for use, own in uses.items() if own.any())
    left_out = len(examples) - len(kept)
    caveat = (
        f"the accuracy on the {kind} may be too high: {listed(seen.untraced)} kept no list of its training images, "
        "and its data has changed or gone."
    )
    whose = "which or whose group" if examples.index.groups.any() else "which"
    note = f"Leaving out {left_out:,} of the {len(examples):,} {kind}, {whose} the model has seen: {where}."
    unseen = Unseen(examples.select(kept), left_out, note, "") if left_out else Unseen(examples, 0, "", "")
    return unseen._replace(caveat=caveat) if seen.untraced else unseen


def _even_so(examples: Examples, kind: str) -> Unseen:
    """People try the pipeline with one set of images in every subset, so this is no error."""
    caveat = f"all {len(examples):,} {kind} were trained on, so their accuracy says nothing about new images."
    return Unseen(examples, 0, "", caveat)


def unseen_subsets(dataset: DataSet, seen: Seen) -> dict[str, Unseen]:
    """The validation and the test subset. Where no test image is left, the validation's stand in."""
    whole_validation, whole_test = dataset.subsets["validation"], dataset.subsets["eval"]
    seen |= Seen(dataset.subsets["train"].index.groups)
    validation = without_seen(whole_validation, seen._replace(validated=NO_DIGESTS), "validation images")
    validated = NO_DIGESTS if whole_test is whole_validation else whole_validation.index.digests
    test = without_seen(whole_test, seen._replace(validated=validated), "test images")
    if not len(test.examples) and len(validation.examples):
        note = f"{test.note} So the final result is measured on the validation images."
        test = test._replace(examples=validation.examples, note=note)
    return {
        "validation": validation if len(validation.examples) else _even_so(whole_validation, "validation images"),
        "eval": test if len(test.examples) else _even_so(whole_test, "test images"),
    }
