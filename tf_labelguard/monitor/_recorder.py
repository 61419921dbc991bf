"""The monitor's part inside the training graph: counts at every step, and the latest batch."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_labelguard.guards._step_parts import Crossing
from tf_labelguard.monitor._counts import Counts, count_batch
from tf_labelguard.ops._cell import Cell
from tf_labelguard.ops._path import under_xla
from tf_labelguard.ops._replicas import replica_count
from tf_labelguard.ops._replicas import summed as sum_over_replicas

SAMPLE_ROWS = 2048
_LEAST_BUFFERED_ROWS = 32
_MOST_BUFFERED_VALUES = 2**19
_ANY_WIDTH = 256  # Sizes the buffers of a cut whose width is not known while tracing.


class Sample(NamedTuple):
    """The first rows of a batch."""

    embeddings: np.ndarray
    clean: np.ndarray
    sent: np.ndarray
    labels: np.ndarray
    singled_out: np.ndarray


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

    def latest_sample(self) -> Sample | None:
        rows, width = self._shape.read().numpy()
        if not rows * width:
            return None
        *matrices, labels, marks = (np.asarray(cell.read()).ravel() for cell in self._latest)
        rows = min(rows, len(matrices[0]) // width, SAMPLE_ROWS)
        if not rows or np.isnan(labels).any():
            return None
        embeddings, clean, sent = (matrix[: rows * width].reshape(rows, width) for matrix in matrices)
        return Sample(embeddings, clean, sent, labels[:rows], marks[:rows] == 1)
