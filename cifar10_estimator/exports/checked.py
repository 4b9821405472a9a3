"""Writes exports. Each is loaded in its own runtime, and compared with the job, before it takes its name."""

import functools
import logging
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from cifar10_estimator.config.choices import ExportFormat
from cifar10_estimator.data.contract import IMAGE, DataSpec
from cifar10_estimator.data.examples import Examples
from cifar10_estimator.errors import UserError, first_line
from cifar10_estimator.exports import litert, litert_metadata, onnx, saved_model
from cifar10_estimator.exports.description import Description, as_files, description_of, with_zipped
from cifar10_estimator.files import replacing
from cifar10_estimator.jobs.calibration import calibrated
from cifar10_estimator.jobs.extensions import inference_weights
from cifar10_estimator.models.contract import DEFAULT_SIGNATURE, Model, Values
from cifar10_estimator.models.plain import PlainModel
from cifar10_estimator.tasks.contract import LOGITS, Calibration

logger = logging.getLogger(__name__)

_TOLERANCE = 1e-3  # of the largest output; runtimes differ by about 1e-5 of it
_INT8_IMAGES, _INT8_BATCH, _LEAST_INT8_AGREEMENT = 256, 16, 0.9

Load = Callable[[], Callable[..., Mapping[str, np.ndarray]]]  # gives the export as a function of its named input


def _is_close(found: np.ndarray, expected: np.ndarray) -> bool:
    """A generated image may round the other way."""
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    limit = 1 if expected.dtype == np.uint8 else _TOLERANCE * largest + 1e-6
    return found.shape == expected.shape and np.allclose(np.float64(found), expected, 0, limit, equal_nan=True)


class Exporter:
    def __init__(self, model: Model, data: DataSpec) -> None:
        """For the checkpoints of one job."""
        self._model, self._data, self._checked_step = model, data, -1
        self._graph: Callable[..., bytes] = functools.lru_cache(1)(
            lambda own, shapes: saved_model.serialized_graph(own, data, dict(shapes))
        )
        (self._input,) = model.signatures[DEFAULT_SIGNATURE].inputs

    @functools.cached_property
    def _plain(self) -> PlainModel:
        return PlainModel(self._model)

    def _description(self, calibration: Calibration) -> Description:
        return description_of(self._data, self._model, calibration)

    def _job(self, stored: Values, inputs: np.ndarray) -> Values:
        """The model itself, with every channel."""
        return self._plain(inference_weights(self._model, stored), {self._input: inputs})

    def samples(self, stored: Values) -> np.ndarray:
        """The images that a generator's export would make of its task's samples."""
        return self._job(stored, (self._model.task.samples or {})[self._input])[IMAGE]

    def _refusal(self, kind: ExportFormat, fault: str) -> UserError:
        fix = (
            "make the model compute the same on every call"
            if kind is ExportFormat.SAVED_MODEL
            else "try another --format"
        )
        return UserError(f"The {kind} export of {self._model.name} {fault}, so it was not written; {fix}.")

    def _outputs(self, kind: ExportFormat, load: Load, batches: list[np.ndarray]) -> list[Mapping[str, np.ndarray]]:
        try:
            run = load()
            return [run(**{self._input: batch}) for batch in batches]
        except UserError:
            raise
        except Exception as error:  # each runtime has its own kinds
            raise self._refusal(kind, f"fails in its runtime ({first_line(error)})") from None

    def _check(self, kind: ExportFormat, load: Load, stored: Values, images: np.ndarray) -> None:
        samples = self._model.task.samples
        inputs = samples[self._input][: len(images)] if samples else images
        (found,), expected = self._outputs(kind, load, [inputs]), self._job(stored, inputs)
        # Rounding may break a tie between classes, and cut channels shorten the embeddings.
        for name in found.keys() & {LOGITS, IMAGE}:
            if not _is_close(found[name], expected[name]):
                raise self._refusal(kind, f"gives other {name} than the job on {len(images)} images")

    def _litert(self, model: Model, stored: Values, description: Description, ranges: Examples | None = None) -> bytes:
        content = litert.convert(model, saved_model.exported_weights(model, stored), ranges)
        return litert_metadata.described(content, Path(model.name).name, self._data, description)

    def _keras(self, stored: Values, images: np.ndarray, description: Description) -> bytes:
        model: Any = self._model
        with tempfile.TemporaryDirectory() as scratch:
            model.save(path := Path(scratch, "model.keras"), saved_model.exported_weights(model, stored))
            path.write_bytes(with_zipped(path.read_bytes(), as_files(description)))
            self._check(ExportFormat.KERAS, functools.partial(model.runner, path), stored, images)
            return path.read_bytes()

    def export(
        self, kind: ExportFormat, stored: Values, target: Path, images: np.ndarray, calibration: Calibration
    ) -> Path:
        """`stored` is a checkpoint, and `images` are a few to check on."""
        model, stored = calibrated(self._model, stored, calibration)
        description = self._description(calibration)
        weights = saved_model.exported_weights(model, stored)
        if kind is ExportFormat.SAVED_MODEL:

            def check(folder: Path) -> None:
                if self._checked_step != (step := int(stored["global_step"])):  # the best is often the last too
                    self._check(kind, functools.partial(saved_model.runner, folder), stored, images)
                    self._checked_step = step

            graph = self._graph(model, tuple((name, value.shape) for name, value in weights.items()))
            return saved_model.export_saved_model(graph, description, weights, target, check)
        if kind is ExportFormat.KERAS:
            return _write(target, self._keras(stored, images, description))
        is_onnx = kind is ExportFormat.ONNX
        content = onnx.convert(model, weights, description) if is_onnx else self._litert(model, stored, description)
        self._check(kind, functools.partial(onnx.runner if is_onnx else litert.runner, content), stored, images)
        return _write(target, content)

    def int8(self, stored: Values, target: Path, ranges: Examples, others: Examples, calibration: Calibration) -> Path:
        """The `ranges` of its activations are measured. It cannot equal the job, so the user hears how often
        the two agree on `others`.
        """
        model, stored = calibrated(self._model, stored, calibration)
        positions = others.spread(_INT8_IMAGES)
        content = self._litert(model, stored, self._description(calibration), ranges)
        batches = list(others.select(positions).batches(_INT8_BATCH))
        found = self._outputs(ExportFormat.TFLITE, functools.partial(litert.runner, content), batches)
        agreeing = sum(
            int(np.sum(model.task.agree(own[LOGITS], self._job(stored, batch)[LOGITS])))
            for own, batch in zip(found, batches)
        )
        share = agreeing / len(positions)
        said = f"int8 model agrees with the job on {agreeing} of {len(positions)} validation images ({share:.1%})"
        if share < _LEAST_INT8_AGREEMENT:
            logger.warning(f"the {said}; measure its accuracy with --report, or drop --quantize.")
        else:
            logger.info(f"The {said}.")
        return _write(target, content)


def _write(target: Path, content: bytes) -> Path:
    with replacing(target) as scratch:
        scratch.write_bytes(content)
    return target
