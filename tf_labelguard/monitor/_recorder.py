"""The monitor's part inside the training graph: counts at every step, and the latest batch."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_labelguard.attacks import Batch
from tf_labelguard.layers.internal import Crossing
from tf_labelguard.ops.internal import Cell, double, norm_pairs, replica_count, sum_over_replicas, under_xla

_SAMPLE_ROWS = 2048
_ANY_WIDTH = 256  # Sizes the buffers of a cut whose width is not known while tracing.


class Counts(NamedTuple):
    """Sums over batches, which add up across steps and replicas."""

    sent_wins: float
    sent_pairs: float
    clean_wins: float
    clean_pairs: float
    noise_power: float
    sum_kl: float
    fallbacks: float
    with_power: float  # How many batches gave each of the three figures above.
    with_sum_kl: float
    batches: float
    positives: float  # Rows of the batches that gave pairs.
    rows: float


def _over_all_workers(counts: tf.Tensor) -> tf.Tensor:
    """Each of this process's replicas takes an even share of the total, and the monitor adds those up."""
    strategy = tf.distribute.get_strategy()
    if replica_count() == 1 or (local := len(strategy.extended.worker_devices)) == replica_count():
        return counts
    return sum_over_replicas(counts) / local


class Recorder:
    """Serves one cut on one replica. Its cells are in no checkpoint or export."""

    def __init__(self, crossing: Crossing) -> None:
        self.path = crossing.path
        self._counts = Cell(np.zeros(len(Counts._fields)))
        self._shape = Cell(np.zeros(2, np.int64))
        # XLA cannot resize a variable, so it copies into a buffer. Otherwise a cell just holds the tensor.
        self._capacity = _SAMPLE_ROWS * (crossing.sent.shape[1] or _ANY_WIDTH) if under_xla() else 0
        self._latest = [
            Cell(np.zeros(self._capacity, tensor.dtype.as_numpy_dtype), tf.TensorShape(None))
            for tensor in crossing[:4]
        ]

    def record(self, crossing: Crossing) -> None:
        sent, clean = (
            norm_pairs(rows, crossing.labels, self.path) for rows in (crossing.sent, crossing.clean)
        )
        known = tf.math.is_finite(crossing.report)
        shape = tf.shape(crossing.sent, tf.int64)
        sizes = tf.stack([double(tf.reduce_sum(crossing.labels)), double(shape[0])])
        parts = [
            tf.where(known, crossing.report, double(0)),
            double(known),
            tf.where(sent[1] > 0, sizes, double(0)),
        ]
        self._counts.add(_over_all_workers(tf.concat([sent, clean, *parts], 0)))
        self._shape.write(shape)
        for cell, tensor in zip(self._latest, crossing[:4], strict=True):
            if self._capacity:
                flat = tf.reshape(tensor, [-1])[: self._capacity]
                tensor = tf.pad(flat, [[0, self._capacity - tf.size(flat)]])
            cell.write(tensor)

    def take_counts(self) -> np.ndarray:
        """The counts since the last call."""
        counts = self._counts.read().numpy()
        self._counts.add(-counts)
        return counts

    def latest_batch(self) -> Batch | None:
        rows, width = self._shape.read().numpy()
        if not rows * width:
            return None
        rows = min(rows, self._capacity // width or rows, max(_SAMPLE_ROWS, 8 * width))
        *matrices, labels = (np.asarray(cell.read()).ravel() for cell in self._latest)
        if len(matrices[0]) < rows * width or np.isnan(labels).any():
            return None
        wide = np.float64 if matrices[0].dtype == np.float64 else np.float32
        embeddings, clean, sent = (m[: rows * width].reshape(rows, width).astype(wide) for m in matrices)
        return Batch(sent, labels[:rows], clean=clean, embeddings=embeddings)
