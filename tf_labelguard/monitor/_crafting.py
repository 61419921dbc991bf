"""Notices, inside the graph, a batch whose embeddings single out a few rows."""

import tensorflow as tf

_LEAST_ROWS = 20
_FAR, _VERY_FAR = 8.0, 25.0  # As multiples of the distance within which nine rows in ten lie.
_ROWS_PER_FAR_ROW = 200


def singled_out(embeddings: tf.Tensor) -> tf.Tensor:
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
