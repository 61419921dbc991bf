"""The monitor's part inside the training graph: counts at every step, and the latest batch.

The counts in stock ops are the twin of cc_ops/core/watch.cc.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_labelguard._base._compat import under_xla
from tf_labelguard.attacks._history import CLEAR_SIGMAS
from tf_labelguard.guards._step_parts import Crossing
from tf_labelguard.ops import _path
from tf_labelguard.ops._auc import norm_pairs
from tf_labelguard.ops._batch import double
from tf_labelguard.ops._cell import Cell
from tf_labelguard.ops._replicas import replica_count, summed

_LEAST_ROWS = 20
_FAR, _VERY_FAR = 8.0, 25.0  # As multiples of the distance within which nine rows in ten lie.
_ROWS_PER_FAR_ROW = 200
SAMPLE_ROWS = 2048
_LEAST_BUFFERED_ROWS = 32
_MOST_BUFFERED_VALUES = 2**19
_ANY_WIDTH = 256  # Sizes the buffers of a cut whose width is not known while tracing.


class Counts(NamedTuple):
    """Sums over batches, which add up across steps and replicas.

    A margin is the pairs that the norm attack wins, less half of all pairs. A batch whose margin is clearly
    beyond chance adds its size, whichever its sign, so that opposite leaks do not cancel.
    """

    sent_clear_margin: float
    sent_faint_margin: float
    sent_pairs: float
    clean_clear_margin: float
    clean_faint_margin: float
    clean_pairs: float
    noise_power: float
    sum_kl: float
    fallbacks: float
    with_power: float  # How many batches gave each of the three figures above.
    with_sum_kl: float
    batches: float
    positives: float  # Rows of the batches that gave pairs.
    rows: float
    crafted_batches: float


def count_batch(crossing: Crossing) -> tuple[tf.Tensor, tf.Tensor]:
    """The fields of `Counts`, and a float 1 for each row that the embeddings single out."""
    embeddings, clean, sent, labels, report = crossing[:5]
    if crossing.path == "native":
        counts, marks = _path.kernels().labelguard_counts(
            sent, labels, _path.threads(), clean, embeddings, report
        )
        return counts, marks
    of_sent, marks, known = _norm_counts(sent, labels), _singled_out(embeddings), tf.math.is_finite(report)
    sizes = tf.stack([double(tf.reduce_sum(labels)), double(tf.size(labels))])
    parts = [
        of_sent,
        _norm_counts(clean, labels),
        tf.where(known, report, double(0)),
        double(known),
        tf.where(of_sent[2] > 0, sizes, double(0)),
        double(tf.reduce_any(marks))[None],
    ]
    return tf.concat(parts, 0), tf.cast(marks, tf.float32)


def _norm_counts(rows: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The clear margin, the faint margin and the pairs."""
    wins, pairs = tf.unstack(norm_pairs(rows, labels, "portable"), 2)
    margin = wins - pairs / 2
    is_clear = tf.square(margin) > CLEAR_SIGMAS**2 * pairs * double(tf.size(labels) + 1) / 12
    return tf.stack([tf.where(is_clear, tf.abs(margin), 0), tf.where(is_clear, double(0), margin), pairs])


def _singled_out(embeddings: tf.Tensor) -> tf.Tensor:
    """Marks the rows far from the batch's mean, if one is very far or 0.5% are far. Else it marks none.

    Equal vectors with a few exceptions look like this, and so does a very large vector among honest ones.
    """
    values = embeddings if embeddings.dtype == tf.float64 else tf.cast(embeddings, tf.float32)
    # Sums of absolute values, since the squares of a very large vector may overflow.
    distances = tf.reduce_sum(tf.abs(values - tf.reduce_mean(values, 0)), 1)
    rows = tf.size(distances)
    radius = tf.reduce_min(tf.math.top_k(distances, tf.minimum(rows // 10 + 1, rows)).values)
    far = distances > _FAR * radius
    many = tf.reduce_sum(tf.cast(far, tf.int32)) >= tf.maximum(rows // _ROWS_PER_FAR_ROW, 2)
    return far & (rows >= _LEAST_ROWS) & (many | tf.reduce_any(distances > _VERY_FAR * radius))


def _over_all_workers(counts: tf.Tensor) -> tf.Tensor:
    """Each of this process's replicas takes an even share of the total, and the monitor adds those up."""
    strategy = tf.distribute.get_strategy()
    if replica_count() == 1 or (local := len(strategy.extended.worker_devices)) == replica_count():
        return counts
    return summed(counts) / local


class Recorder:
    """Serves one cut on one replica. Its cells are in no checkpoint or export."""

    def __init__(self, crossing: Crossing) -> None:
        self.path = crossing.path
        self._counts = Cell(np.zeros(len(Counts._fields)))
        self._shape = Cell(np.zeros(2, np.int64))
        # XLA cannot resize a variable, so it copies into buffers. Otherwise a cell just holds the tensor.
        width = crossing.sent.shape[1] or _ANY_WIDTH
        rows = min(max(_MOST_BUFFERED_VALUES // width, _LEAST_BUFFERED_ROWS), SAMPLE_ROWS)
        self._capacities = [rows * width] * 3 + [SAMPLE_ROWS] * 2 if under_xla() else [0] * 5
        dtypes = [crossing.embeddings.dtype, crossing.clean.dtype, crossing.sent.dtype, *[tf.float32] * 2]
        self._latest = [
            Cell(np.zeros(capacity, dtype.as_numpy_dtype), tf.TensorShape(None))
            for capacity, dtype in zip(self._capacities, dtypes, strict=True)
        ]

    def record(self, crossing: Crossing) -> None:
        counts, marks = count_batch(crossing)
        self._counts.add(_over_all_workers(counts))
        self._shape.write(tf.shape(crossing.sent, tf.int64))
        tensors = (crossing.embeddings, crossing.clean, crossing.sent, crossing.labels, marks)
        for cell, tensor, capacity in zip(self._latest, tensors, self._capacities, strict=True):
            if capacity:
                flat = tf.reshape(tensor, [-1])[:capacity]
                tensor = tf.pad(flat, [[0, capacity - tf.size(flat)]])
            cell.write(tensor)

    def take_counts(self) -> np.ndarray:
        """The counts since the last call."""
        counts = self._counts.read().numpy()
        self._counts.add(-counts)
        return counts

    def latest_sample(self) -> list[np.ndarray] | None:
        """The latest batch's first rows: embeddings, clean and sent gradients, labels, and marks."""
        rows, width = self._shape.read().numpy()
        if not rows * width:
            return None
        *matrices, labels, marks = (np.asarray(cell.read()).ravel() for cell in self._latest)
        rows = min(rows, len(matrices[0]) // width, SAMPLE_ROWS)
        if not rows or np.isnan(labels).any():
            return None
        return [*(each[: rows * width].reshape(rows, -1) for each in matrices), labels[:rows], marks[:rows]]
