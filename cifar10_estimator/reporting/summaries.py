"""TensorBoard event files, written from NumPy values."""

import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tensorboard.plugins.hparams import api as hparams

from cifar10_estimator.compat import tf, v1
from cifar10_estimator.files import plain_path
from cifar10_estimator.reporting import pictures

_HISTOGRAM_BINS = 60
_CONFUSIONS_LISTED = 20


def _histogram(values: np.ndarray) -> Any:
    values = values[np.isfinite(values)].astype(np.float64)
    if not values.size:
        return v1.HistogramProto()
    counts, edges = np.histogram(values, _HISTOGRAM_BINS)
    return v1.HistogramProto(
        min=values.min(),
        max=values.max(),
        num=values.size,
        sum=values.sum(),
        sum_squares=np.square(values).sum(),
        bucket_limit=edges[1:],
        bucket=counts,
    )


class Summaries:
    def __init__(self, folder: Path, shared: bool = False) -> None:
        """`shared` writes to the file that Estimator's own evaluation writes to."""
        self._is_closed = False
        folder.mkdir(parents=True, exist_ok=True)
        with tf.Graph().as_default():  # these writers refuse to start in eager mode
            if shared:
                self._writer = v1.summary.FileWriterCache.get(str(plain_path(folder.parent) / folder.name))
            else:
                suffix = f".{time.time_ns()}"  # a file is named by its second, and would replace another of that second
                self._writer = v1.summary.FileWriter(str(plain_path(folder)), flush_secs=10, filename_suffix=suffix)

    def _add(self, step: int, values: Sequence[Any]) -> None:
        self._writer.add_summary(v1.Summary(value=values), step)

    def values(self, step: int, values: Mapping[str, Any]) -> None:
        """Numbers become scalars, and arrays histograms."""
        self._add(
            step,
            [
                v1.Summary.Value(tag=tag, histo=_histogram(value))
                if np.ndim(value)
                else v1.Summary.Value(tag=tag, simple_value=float(value))
                for tag, value in values.items()
            ],
        )

    def picture(self, step: int, tag: str, image: Image.Image) -> None:
        encoded = v1.Summary.Image(height=image.height, width=image.width, encoded_image_string=pictures.png(image))
        self._add(step, [v1.Summary.Value(tag=tag, image=encoded)])

    def evaluation(self, step: int, metrics: Mapping[str, Any], checkpoint: Path) -> None:
        """Under the tags that Estimator gives them."""
        self.values(step, {tag: value for tag, value in metrics.items() if not np.ndim(value)})
        self._add(step, [v1.Summary.Value(tag=t, tensor=tf.make_tensor_proto(v)) for t, v in metrics.items() if v.ndim])
        self._table(step, "checkpoint_path", checkpoint)

    def _table(self, step: int, tag: str, rows: Any) -> None:
        """`rows` may also be one cell."""
        cells = tf.make_tensor_proto(
            tf.nest.map_structure(lambda cell: str(cell).encode(errors="backslashreplace"), rows)
        )
        metadata = v1.SummaryMetadata(plugin_data={"plugin_name": "text"})
        self._add(step, [v1.Summary.Value(tag=tag, tensor=cells, metadata=metadata)])

    def class_key(self, step: int, names: Sequence[str], shown: Iterable[int]) -> None:
        """Names the classes that a picture shows by number."""
        if rows := pictures.class_key(names, shown):
            self._table(step, "class_key", [("in pictures", "class"), *rows])

    def confusion(self, step: int, pairs: np.ndarray, names: Sequence[str]) -> None:
        """Each row of `pairs` is a true class, a predicted one, and how often that happened."""
        if len(names) <= pictures.MOST_DRAWN_CLASSES:
            counts = np.zeros((len(names),) * 2, np.int64)
            counts[pairs[:, 0], pairs[:, 1]] = pairs[:, 2]
            self.picture(step, "confusion_matrix", pictures.confusion_picture(counts, names))
            self.class_key(step, names, range(len(names)))
        mistakes = pairs[pairs[:, 0] != pairs[:, 1]]
        commonest = mistakes[np.argsort(-mistakes[:, 2], kind="stable")[:_CONFUSIONS_LISTED]]
        rows = [(names[true], names[predicted], count) for true, predicted, count in commonest]
        self._table(step, "commonest_mistakes", [("true", "predicted", "count"), *rows])

    def start(self, step: int, settings: Mapping[str, Any]) -> None:
        # Tells TensorBoard to drop what a killed run wrote after its last checkpoint.
        self._writer.add_session_log(v1.SessionLog(status=v1.SessionLog.START), step + 1)
        plain = {
            name: value if isinstance(value, bool | int | float) else str(value).encode(errors="replace").decode()
            for name, value in settings.items()
        }
        self._writer.add_summary(hparams.hparams_pb(plain).SerializeToString(), step)

    def graph(self, graph: Any) -> None:
        self._writer.add_event(v1.Event(graph_def=graph.as_graph_def().SerializeToString()))

    def flush(self) -> None:
        if not self._is_closed:  # a cluster's worker is told to flush as the chief ends, which may be after its own end
            self._writer.flush()

    def close(self) -> None:
        self._is_closed = True
        self._writer.close()
