"""Brings gradients and labels to the one form that both paths take."""

import math
from typing import Any

import tensorflow as tf

from tf_labelguard.ops._errors import require

BAD_LABELS = (
    "Labels must be 0 or 1: not -1/+1, soft, NaN or of more than two classes. "
    "Convert them, and smooth labels inside the loss."
)
_LABEL_COUNT = "There must be one label for each row of the cut. Pass the labels of this batch."


def nan_unless(condition: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.where(condition, values, tf.constant(math.nan, values.dtype))


def as_tensor(name: str, values: Any) -> tf.Tensor:
    try:
        return tf.convert_to_tensor(values)
    except (TypeError, ValueError):
        # TensorFlow's own message would print the values.
        raise ValueError(f"{name} must be one dense array, but are a {type(values).__name__}.") from None


def as_rows(gradients: Any) -> tf.Tensor:
    """Flattens all but the batch axis."""
    tensor = as_tensor("gradients", gradients)
    if not tensor.dtype.is_floating or tensor.shape.rank == 0:
        raise ValueError(
            "gradients must be floats with the batch as their first axis, "
            f"but are {tensor.dtype.name} of shape {tensor.shape}."
        )
    if tensor.shape.rank == 2:
        return tensor
    width = None if tensor.shape.rank is None else tensor.shape[1:].num_elements()
    shape = tf.shape(tensor)
    return tf.reshape(tensor, [shape[0], tf.reduce_prod(shape[1:]) if width is None else width])


def shaped_like(rows: tf.Tensor, gradients: tf.Tensor) -> tf.Tensor:
    if gradients.shape.rank != 2:
        rows = tf.reshape(rows, tf.shape(gradients))
    rows.set_shape(gradients.shape)
    return rows


def per_row(values: tf.Tensor, rows: tf.Tensor, message: str) -> tf.Tensor:
    """Flattens `values`, which must hold one for each of `rows`; one value is never broadcast."""
    values = tf.reshape(values, [-1])
    if not values.shape.is_compatible_with(rows.shape[:1]):
        raise ValueError(f"{message} Got {values.shape[0]} for {rows.shape[0]} rows.")
    if values.shape[0] is None or rows.shape[0] is None:
        require(tf.size(values) == tf.shape(rows)[0], message)
        values = tf.reshape(values, tf.shape(rows)[:1])  # This also fails under XLA.
    return values


def binary_labels(labels: Any, rows: tf.Tensor, path: str) -> tf.Tensor:
    """Returns a float32 vector for `path`'s ops, which refuse any value but 0 and 1."""
    given = as_tensor("labels", labels)
    if given.dtype == tf.string:
        raise ValueError(f"Labels are strings. {BAD_LABELS}")
    columns = None if given.shape.rank is None else given.shape[1:].num_elements()
    if columns not in (None, 1, 2):
        raise ValueError(
            f"Labels of shape {given.shape} have more than two classes or tasks, and this guard protects "
            "one binary label. Pass that label, shaped (n,), (n, 1) or one-hot (n, 2)."
        )
    if path == "native" and columns == 1 and given.dtype != tf.float64 and not tf.executing_eagerly():
        return tf.reshape(tf.cast(given, tf.float32), [-1])  # The op checks these faster than a graph can.
    y = tf.cast(given, tf.float64 if given.dtype == tf.float64 else tf.float32)
    valid = (y == 0) | (y == 1)
    if columns != 1:
        shape = [tf.shape(y)[0], columns or tf.maximum(tf.reduce_prod(tf.shape(y)[1:]), 1)]
        y, width = tf.reshape(y, shape), shape[1]
        one_hot = tf.equal(width, 2) & (tf.reduce_sum(y, 1) == 1)
        valid = tf.reduce_all(tf.reshape(valid, shape), 1) & (tf.equal(width, 1) | one_hot)
        y = y[:, -1]
    require(tf.reduce_all(valid), BAD_LABELS)
    return per_row(nan_unless(valid, tf.cast(y, tf.float32)), rows, _LABEL_COUNT)
