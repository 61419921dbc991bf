"""Squared distance correlation (Székely, Rizzo and Bakirov 2007) between rows and their labels."""

import tensorflow as tf

_TINY = 1e-12
_MOST_EXACT_ROWS = 4096  # All pairs of more rows would take too much time and memory.
_BLOCK_ROWS = 1024


def _centred(distances: tf.Tensor) -> tf.Tensor:
    means = tf.reduce_mean(distances, 0)
    return distances - means - means[:, None] + tf.reduce_mean(means)


def squared(rows: tf.Tensor, one_hot: tf.Tensor) -> tf.Tensor:
    """From 0 (independent) to 1. Two labels lie as far apart as the number of tasks in which they differ."""
    x, y = tf.cast(rows, tf.float32), tf.cast(one_hot, tf.float32)
    known_to_be_small = x.shape[0] is not None and x.shape[0] <= _MOST_EXACT_ROWS
    return _of_all_pairs(x, y) if known_to_be_small else _over_blocks(x, y)


def _over_blocks(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """The mean over blocks of every k-th row. One block's pairs are in memory at a time."""
    size = tf.shape(x)[0]
    blocks = tf.where(size <= _MOST_EXACT_ROWS, 1, -(-size // _BLOCK_ROWS))
    block_rows = -(-size // blocks)

    def in_blocks(rows: tf.Tensor) -> tf.Tensor:
        filled = tf.concat([rows, rows[: block_rows * blocks - size]], 0)  # So that all have one size.
        return tf.transpose(tf.reshape(filled, [block_rows, blocks, tf.shape(rows)[1]]), [1, 0, 2])

    def with_gradient(block: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(block[0])
            value = _of_all_pairs(*block)
        return value, tape.gradient(value, block[0])

    rows = in_blocks(x)
    constant = tf.stop_gradient(rows), tf.stop_gradient(in_blocks(y))
    found = tf.map_fn(with_gradient, constant, parallel_iterations=1)
    values, gradients = map(tf.stop_gradient, found)
    # The second term is zero, and carries each block's gradient.
    return tf.reduce_mean(values + tf.reduce_sum(gradients * (rows - constant[0]), [1, 2]))


def _of_all_pairs(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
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
