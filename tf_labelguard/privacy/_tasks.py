"""Reads a head's output as tasks, and labels as class numbers."""

from typing import Any, NamedTuple

import tensorflow as tf

from tf_labelguard.ops._batch import widened
from tf_labelguard.ops._inputs import as_tensor, per_row, require

AMOUNTS = (
    "A proof covers classes, not regression: cut an amount into a few buckets with fixed edges, such as "
    "np.digitize(amount, (0.01, 20, 100)), train a softmax on those, and weight each bucket's mean by it."
)
_BAD_LABELS = (
    "Labels must be 0 or 1, class numbers or one-hot rows: not -1/+1, soft or NaN. Convert them. "
    "If a row has none, give it a public weight of 0. "
    f"If each output column is its own yes-or-no task, pass multi_label=True. {AMOUNTS}"
)


class LabelTask(NamedTuple):
    """One output: `columns` binary labels, or one label of `classes` classes."""

    columns: int
    classes: int
    softmax: bool

    @classmethod
    def of(cls, shape: tf.TensorShape, multi_label: bool) -> "LabelTask":
        if shape.rank not in (1, 2) or (shape.rank == 2 and shape[1] is None):
            raise ValueError(f"Each output must have shape (n,) or (n, k), but one has {shape}. Flatten it.")
        width = 1 if shape.rank == 1 else shape[1]
        return cls(width, 2, False) if multi_label or width == 1 else cls(1, width, True)

    def probabilities(self, scores: tf.Tensor, from_logits: bool) -> tf.Tensor:
        """Shaped (n, columns, classes)."""
        scores = widened(scores)
        if self.softmax:
            return (tf.nn.softmax(scores) if from_logits else scores)[:, None]
        scores = tf.reshape(scores, [-1, self.columns, 1])
        return tf.sigmoid(scores * [-1, 1]) if from_logits else tf.concat([1 - scores, scores], 2)

    def class_numbers(self, labels: Any, rows: tf.Tensor | None = None) -> tuple[tf.Tensor, tf.Tensor]:
        """A flat int64 vector, and whether every label was valid."""
        given = as_tensor("labels", labels)
        if given.dtype == tf.string:
            raise ValueError(f"Labels are strings. {_BAD_LABELS}")
        y = tf.cast(given, tf.float64)
        if self.columns == 1 and given.shape.rank == 2 and given.shape[1] == self.classes:
            one_hot = tf.reduce_all((y == 0) | (y == 1), 1) & (tf.reduce_sum(y, 1) == 1)
            y = tf.where(one_hot, tf.cast(tf.argmax(y, 1), tf.float64), -1)
        y = tf.reshape(y, [-1])
        if rows is not None:
            rows = as_tensor("labels", rows)
            cells = rows if self.columns == 1 else tf.reshape(rows, [-1])
            y = per_row(y, cells, "There must be one label for each row and task. Pass this batch's.")
        numbers = tf.clip_by_value(tf.cast(y, tf.int64), 0, self.classes - 1)
        valid = tf.reduce_all(tf.cast(numbers, tf.float64) == y)
        require(valid, _BAD_LABELS)
        return numbers, valid

    def one_hot(self, numbers: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        return tf.one_hot(tf.reshape(numbers, [-1, self.columns]), self.classes, dtype=dtype)
