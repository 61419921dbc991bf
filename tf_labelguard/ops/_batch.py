"""What the portable guards share: the twin of cc_ops/core/guard.h."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

UNIT_JUMP = 4.0


class Guarded(NamedTuple):
    gradients: tf.Tensor
    memory: tf.Tensor
    report: tf.Tensor  # Noise power over the clean gradient's, the sumKL reached, 1 for a fallback.


class Scaled(NamedTuple):
    """A batch divided by a power of two near its peak, so that float32 can square it at any scale."""

    values: tf.Tensor
    unit: tf.Tensor
    finite: tf.Tensor


def double(value: Any) -> tf.Tensor:
    return tf.cast(value, tf.float64) if tf.is_tensor(value) else tf.constant(value, tf.float64)


def widened(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32) if tensor.dtype in (tf.float16, tf.bfloat16) else tensor


def scaled(rows: tf.Tensor) -> Scaled:
    values = widened(rows)
    # A maximum may skip NaN, so NaN is turned into infinity first.
    sizes = tf.where(tf.math.is_nan(values), tf.cast(math.inf, values.dtype), tf.abs(values))
    peak = double(tf.reduce_max(sizes))
    finite = (peak < 1e135) & ((peak > 1e-140) | (peak <= 0))
    limit = 1000 if values.dtype == tf.float64 else 126
    exponent = tf.clip_by_value(tf.floor(tf.math.log(peak) / math.log(2)), -limit, limit)
    unit = tf.where(finite & (peak > 0), double(2) ** exponent, double(1))
    return Scaled(values * tf.cast(1 / unit, values.dtype), unit, finite)


def unit_change(growth: tf.Tensor, rows: tf.Tensor, last_rows: tf.Tensor) -> tf.Tensor:
    resized = tf.maximum(rows, last_rows) > 1.25 * tf.minimum(rows, last_rows)
    jumped = resized | (growth > UNIT_JUMP) | (growth < 1 / UNIT_JUMP)
    return tf.where(jumped & (growth > 0) & (growth < math.inf), growth, double(1))


def make_report(sent: tf.Tensor, power: tf.Tensor, sum_kl: Any, fallback: tf.Tensor) -> tf.Tensor:
    return tf.where(
        sent, tf.stack([power, double(sum_kl), double(fallback)]), double([math.nan, math.nan, 0])
    )
