"""Squared distance correlation (Székely, Rizzo and Bakirov 2007) between rows and their labels."""

import tensorflow as tf

_TINY = 1e-12


def _centred(distances: tf.Tensor) -> tf.Tensor:
    means = tf.reduce_mean(distances, 0)
    return distances - means - means[:, None] + tf.reduce_mean(means)


def squared(rows: tf.Tensor, one_hot: tf.Tensor) -> tf.Tensor:
    """From 0 (independent) to 1. Two labels lie as far apart as the number of tasks in which they differ."""
    x, y = tf.cast(rows, tf.float32), tf.cast(one_hot, tf.float32)
    x -= tf.reduce_mean(x, 0)
    x *= tf.stop_gradient(tf.math.divide_no_nan(1.0, tf.reduce_max(tf.abs(x))))
    energy = tf.reduce_sum(tf.square(x), 1)
    squares = energy + energy[:, None] - 2 * tf.matmul(x, x, transpose_b=True)
    # The floor keeps the root's gradient finite at equal rows.
    a = _centred(tf.sqrt(tf.maximum(squares, 1e-5 * tf.stop_gradient(tf.reduce_mean(energy)) + _TINY)))
    # The labels' centred distances are -y y', so that matrix is never formed.
    y -= tf.reduce_mean(y, 0)
    covariance = -tf.reduce_sum(tf.matmul(a, y) * y)
    variances = tf.reduce_sum(tf.square(a)) * tf.reduce_sum(tf.square(tf.matmul(y, y, transpose_a=True)))
    return covariance * tf.math.rsqrt(variances + _TINY)


def penalty(rows: tf.Tensor, one_hot: tf.Tensor) -> tf.Tensor:
    """Its logarithm, as in Sun et al. 2022. A batch of one class gives no gradient."""
    return tf.math.log(tf.maximum(squared(rows, one_hot), 1e-6))
