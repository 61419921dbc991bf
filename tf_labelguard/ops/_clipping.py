"""Shortens rows that would stand out, in stock ops: the twin of cc_ops/core/clipping.cc."""

import math

import tensorflow as tf

from tf_labelguard.ops._batch import Scaled, double, widened

_TIMES_TYPICAL = 4.0
_TIMES_OWN_TYPICAL = 16.0


def clip_lengths(rows: tf.Tensor, positive: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The batch with its huge rows shortened, and each row's further factor for the class statistics."""
    lengths = tf.sqrt(tf.reduce_sum(tf.square(double(rows)), 1))
    typical = _medians(lengths, positive)
    limit = _TIMES_TYPICAL * tf.reduce_max(typical)
    own_limits = _TIMES_OWN_TYPICAL * tf.where(positive, typical[1], typical[0])
    # A row too long to square is left as it is, so that it spoils the batch.
    whole = tf.where(lengths < 1e140, _shortening(lengths, limit), double(1))
    further = _shortening(whole * lengths, own_limits)
    wide = widened(rows)
    return wide * tf.cast(whole, wide.dtype)[:, None], tf.cast(further, wide.dtype)[:, None]


def clip_within(
    batch: Scaled, direction: tf.Tensor, centre: tf.Tensor, reach: tf.Tensor, radius: tf.Tensor
) -> tf.Tensor:
    """The batch in its own units, held to `centre ± reach` along `direction` and to `radius` across it."""
    values, dtype = batch.values, batch.values.dtype
    direction, unit = tf.cast(direction, dtype), tf.cast(batch.unit, dtype)
    centre, reach, radius = (tf.cast(x / batch.unit, dtype) for x in (centre, reach, radius))
    along = tf.reduce_sum(values * direction, 1, keepdims=True)
    across = tf.sqrt(tf.maximum(tf.reduce_sum(tf.square(values), 1, keepdims=True) - tf.square(along), 0))
    factor = _shortening(across, radius)
    kept = tf.clip_by_value(along, centre - reach, centre + reach)
    return (factor * unit) * values + ((kept - factor * along) * unit) * direction


def _shortening(lengths: tf.Tensor, limit: tf.Tensor) -> tf.Tensor:
    return tf.where(lengths > limit, limit / lengths, tf.ones([], lengths.dtype))


def _medians(lengths: tf.Tensor, positive: tf.Tensor) -> tf.Tensor:
    """The lower median of each class's rows that are not zero; 0 if there are none."""
    usable = (lengths > 0) & (lengths < math.inf)
    counts = tf.reduce_sum(tf.cast(tf.stack([usable & ~positive, usable & positive]), tf.int32), 1)
    # One sort serves both classes: the negatives come first, with their sign reversed.
    signed = tf.where(usable, tf.where(positive, lengths, -lengths), double(0))
    ordered = tf.sort(tf.concat([signed, double([0])], 0))
    places = tf.stack([counts[0] // 2, tf.size(signed) - counts[1] // 2])
    return tf.where(counts > 0, tf.abs(tf.gather(ordered, places)), double(0))
