"""The 2-norm attack's exact AUC on either path, as counts that can be pooled."""

import tensorflow as tf

from tf_labelguard.ops import _path
from tf_labelguard.ops._batch import double


def norm_pairs(rows: tf.Tensor, labels: tf.Tensor, path: str) -> tf.Tensor:
    """Returns the (positive, negative) pairs that the positive wins, a tie counting a half, and all pairs.

    Both are 0 for a batch that has one class or is not finite.
    """
    if path == "native":
        return _path.kernels().labelguard_norm_pairs(rows, labels, _path.threads())
    scores, y = tf.reduce_sum(tf.square(double(rows)), 1), double(labels)
    order = tf.argsort(scores)
    positives = tf.reduce_sum(y)
    wins = (
        tf.reduce_sum(_ranks(tf.gather(scores, order)) * tf.gather(y, order))
        - positives * (positives + 1) / 2
    )
    counts = tf.stack([wins, positives * (double(tf.size(y)) - positives)])
    return tf.where(tf.math.is_finite(tf.reduce_sum(scores) + positives), counts, double(0))


def _ranks(ordered: tf.Tensor) -> tf.Tensor:
    """From 1, with tied scores sharing their mean. XLA would make `searchsorted` compare every pair."""
    size = tf.size(ordered)
    runs = tf.cumsum(tf.cast(ordered > tf.concat([ordered[:1], ordered[:-1]], 0), tf.int32))
    places = double(tf.range(size) + 1)
    sums, counts = (tf.math.unsorted_segment_sum(x, runs, size) for x in (places, tf.ones_like(places)))
    return tf.gather(sums, runs) / tf.gather(counts, runs)
