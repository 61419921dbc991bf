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
    ordered = tf.sort(scores)
    # Tied rows share the mean of their ranks.
    ranks = (double(tf.searchsorted(ordered, scores) + tf.searchsorted(ordered, scores, "right")) + 1) / 2
    positives = tf.reduce_sum(y)
    wins = tf.reduce_sum(ranks * y) - positives * (positives + 1) / 2
    counts = tf.stack([wins, positives * (double(tf.size(y)) - positives)])
    return tf.where(tf.math.is_finite(tf.reduce_sum(scores) + positives), counts, double(0))
