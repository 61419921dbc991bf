"""The default sumKL guard's noise, on either path: the twin of cc_ops/core/preset_noise.cc.

Its level and direction are set before the batch arrives, and each row is clipped to fit. What sets them
for later batches is measured under noise of its own. docs/guards.md derives the budget.
"""

from typing import NamedTuple

import tensorflow as tf

from tf_labelguard.ops import _chacha, _path
from tf_labelguard.ops._batch import Guarded, double, make_report, widened
from tf_labelguard.ops._inputs import nan_unless

# How far apart a row's two possible gradients may lie, in typical gaps.
_REACH_ALONG, _REACH_ACROSS = 1.3, 0.75
# The part of the pass's sumKL that each measurement spends.
_FOR_GAP, _FOR_HEADING, _FOR_RATE = 0.08, 0.13, 0.03
_TYPICAL_ACROSS = 2.0  # The across part of a typical row, in gaps, where the noise is the same all round.
_LEAST_ROUNDNESS = 0.25
_FIRST_GAP = 1 / 8  # Times the rows. Too little noise at first costs less than too much.
_LEAST_UNEXPLAINED = 0.5
_RATE_MEMORY = 0.998
_ROUNDING = 1e-4  # Added to the square of a row's across part, so that rounding cannot hide any of it.
_HEADER = 5


class _Memory(NamedTuple):
    """All zeros is a cold start."""

    gap: tf.Tensor  # The distance between the two classes' mean gradients.
    alignment: tf.Tensor  # The rows' mean cosine with the heading.
    positives: tf.Tensor
    rows: tf.Tensor
    count_variance: tf.Tensor  # Of the noise in `positives`.
    heading: tf.Tensor  # The rows' mean direction. It is empty for a cut whose width may change.


def memory_size(width: int) -> int:
    return _HEADER + width


def guard(
    rows: tf.Tensor,
    labels: tf.Tensor,
    predictions: tf.Tensor | None,
    sum_kl: tf.Tensor,
    key: tf.Tensor,
    memory: tf.Tensor,
    path: str,
) -> Guarded:
    """`predictions` are each row's chance of being positive, if its gradient is `(p - y) J`."""
    if path == "native":
        known = tf.zeros([0]) if predictions is None else predictions
        kernel = _path.kernels().labelguard_preset_noise
        return Guarded(*kernel(rows, labels, _path.threads(), known, memory, key, sum_kl))

    stored = _Memory._make([*tf.unstack(memory[:_HEADER], _HEADER), memory[_HEADER:]])
    values = widened(rows)
    size, width, dtype = tf.shape(rows)[0], tf.shape(rows)[1], values.dtype
    past = stored._replace(gap=tf.where(stored.gap > 0, stored.gap, _FIRST_GAP / double(size)))
    has_heading = stored.heading.shape != [0]
    direction = tf.cast(_unit(past.heading), dtype) if has_heading else tf.zeros([width], dtype)
    cosine = tf.clip_by_value(past.alignment, 1e-3, 1)
    roundness = tf.sqrt(1 - cosine * cosine) / (cosine * _TYPICAL_ACROSS)
    roundness = tf.cast(tf.clip_by_value(roundness, _LEAST_ROUNDNESS, 1), dtype)
    gap = tf.cast(past.gap, dtype)

    # Each row in units of its own, so that no square overflows. No matrix product, which a GPU may round.
    units = tf.reduce_sum(tf.abs(values), 1)
    shapes = values * tf.where(units > 1e-37, 1 / units, 0)[:, None]
    squares, along = tf.reduce_sum(tf.square(shapes), 1), tf.reduce_sum(shapes * direction, 1)
    across = tf.sqrt(tf.maximum(squares - along * along, 0) + _ROUNDING * squares)
    expected, allowed = (gap * tf.cast(miss, dtype) for miss in _misses(labels, predictions, past))
    factor = tf.minimum(units, tf.math.divide_no_nan(_REACH_ACROSS * roundness * allowed, across))
    kept = tf.clip_by_value(units * along, -_REACH_ALONG * allowed, _REACH_ALONG * allowed)

    measured_width = tf.size(past.heading)
    counts = {_chacha.ELEMENTS: size * width, _chacha.ROWS: size + 2 + measured_width}
    normals, row_normals = (tf.cast(drawn, dtype) for drawn in _chacha.normals_of_streams(key, counts))
    is_valid = tf.math.is_finite(units + allowed) & ((labels == 0) | (labels == 1))
    sendable = tf.reduce_all(is_valid)
    deviation = nan_unless(sendable, gap / tf.cast(tf.sqrt(sum_kl), dtype))
    step = deviation * tf.sqrt(1 - roundness * roundness) * row_normals[:size] + kept - factor * along
    noise = deviation * roundness * tf.reshape(normals, [size, width])
    sent = factor[:, None] * shapes + step[:, None] * direction + noise

    sizes = units * tf.maximum(tf.abs(along), across / _TYPICAL_ACROSS)
    votes = tf.where(sizes > 0, (sizes - expected) / (sizes + expected), 0)
    signs = tf.cast(2 * labels - 1, dtype) * tf.where(squares > 0, tf.math.rsqrt(squares), 0)
    directions = tf.reduce_sum(signs[:, None] * shapes, 0)[:measured_width]
    sums = [double(tf.reduce_sum(votes)), double(tf.reduce_sum(labels)), double(directions)]
    learnt = _learn(past, sums, double(size), sum_kl, double(row_normals[size:]))
    sendable &= size > 0
    memory = tf.where(sendable, learnt, memory)

    power = tf.square(past.gap) / sum_kl * (1 + double(width - 1) * tf.square(double(roundness)))
    signal = tf.reduce_mean(tf.square(double(units)) * double(squares))
    report = make_report(sendable, power / signal, sum_kl, double(0))
    return Guarded(tf.cast(sent, rows.dtype), memory, report)


def _misses(labels: tf.Tensor, predictions: tf.Tensor | None, past: _Memory) -> tuple[tf.Tensor, tf.Tensor]:
    """The part of the gap that each row's gradient is expected to span, and the part that it may."""
    if predictions is not None:
        # The class means lie closer than one row's two gradients, by what the predictions explain.
        chances = tf.clip_by_value(predictions, 0, 1)
        mean, miss = tf.reduce_mean(chances), tf.abs(chances - labels)
        unexplained = tf.math.divide_no_nan(tf.reduce_mean(chances * (1 - chances)), mean * (1 - mean))
        return miss / tf.maximum(unexplained, _LEAST_UNEXPLAINED), miss
    # Once a model has settled, the gradients cancel, so the rarer class has the longer ones.
    doubt = tf.minimum(tf.math.divide_no_nan(tf.sqrt(past.count_variance), past.rows), 0.5)
    rate = tf.where(past.rows > 0, tf.clip_by_value(past.positives / past.rows, doubt, 1 - doubt), 0.5)
    rate = tf.cast(rate, tf.float32)
    return 0.8 * tf.abs(rate - labels), tf.abs(0.1 + 0.8 * rate - labels)


def _learn(
    past: _Memory, sums: list[tf.Tensor], rows: tf.Tensor, sum_kl: tf.Tensor, normals: tf.Tensor
) -> tf.Tensor:
    """The next memory. One label moves the votes and the directions by at most 2, and the count by 1."""
    votes, positives, directions = sums
    vote_noise, count_noise = 2 / tf.sqrt(_FOR_GAP * sum_kl), 1 / tf.sqrt(_FOR_RATE * sum_kl)
    heading_noise = 2 / tf.sqrt(_FOR_HEADING * sum_kl)
    vote = (votes + vote_noise * normals[0]) / tf.sqrt(rows * rows + 64 * vote_noise * vote_noise)
    vote = tf.clip_by_value(vote, -0.95, 0.95)
    measured = (directions + heading_noise * normals[2:]) / rows
    width = double(tf.size(measured))
    pace = tf.clip_by_value(0.02 * tf.square(rows / heading_noise) / width, 0.002, 0.5)
    alignment = tf.reduce_sum(measured * _unit(past.heading))
    header = [
        tf.clip_by_value(past.gap * tf.exp(0.6 * vote / (1 - vote * vote)), 1e-30, 1e30),
        past.alignment + pace * (alignment - past.alignment),
        _RATE_MEMORY * past.positives + positives + count_noise * normals[1],
        _RATE_MEMORY * past.rows + rows,
        _RATE_MEMORY**2 * past.count_variance + count_noise * count_noise,
    ]
    return tf.concat([tf.stack(header), past.heading + pace * (measured - past.heading)], 0)


def _unit(vector: tf.Tensor) -> tf.Tensor:
    return tf.math.l2_normalize(vector, epsilon=1e-300)
