"""The published sumKL noise, which each batch sets for itself: the twin of cc_ops/core/sum_kl.cc."""

import tensorflow as tf

from tf_labelguard._base import _checks
from tf_labelguard._base._solver import DEFAULT_SUM_KL
from tf_labelguard.ops import _chacha, _clipping, _path, _replicas
from tf_labelguard.ops._batch import Guarded, Scaled, double, make_report, scaled
from tf_labelguard.ops._class_memory import ENOUGH_ROWS, Moments, top_up
from tf_labelguard.ops._inputs import nan_unless
from tf_labelguard.ops._solver import Problem

_JITTER = 0.5
_LEAST_FLOOR = 64
_GAP_FLOOR = 1 / 16
_REACH_ALONG, _REACH_ACROSS = 0.8, 0.6


class SumKLSettings:
    """A user's settings, checked. Of `sum_kl` and `power_scale`, the one that is not in use is 0.

    Attributes:
        hardened: Whether the floor also follows the gap, and rows that would stand out are clipped.
    """

    def __init__(
        self,
        sum_kl: float | None = None,
        error_bound: float | None = None,
        power_scale: float | None = None,
        noise_floor: float | None = None,
    ) -> None:
        _checks.at_most_one(sum_kl=sum_kl, error_bound=error_bound, power_scale=power_scale)
        self.hardened = noise_floor is None
        self.noise_floor = None if self.hardened else _checks.number("noise_floor", noise_floor, zero=True)
        self.sum_kl = self.power_scale = 0.0
        if error_bound is not None:
            sum_kl = (2 - 4 * _checks.number("error_bound", error_bound, below=0.5)) ** 2
        if power_scale is None:
            self.sum_kl = _checks.number("sum_kl", DEFAULT_SUM_KL if sum_kl is None else sum_kl)
        else:
            self.power_scale = _checks.number("power_scale", power_scale)

    def floor(self, rows: tf.Tensor) -> tf.Tensor:
        if self.noise_floor is not None:
            return double(self.noise_floor)
        # Gradients crowd into a few directions, whose variance grows with the width; see docs/guards.md.
        return double(tf.maximum(2 * tf.shape(rows)[1], _LEAST_FLOOR))


def guard(
    rows: tf.Tensor,
    labels: tf.Tensor,
    settings: SumKLSettings,
    key: tf.Tensor,
    memory: tf.Tensor | None,
    path: str,
) -> Guarded:
    """Without `memory` of earlier batches, one that lacks a class is not sent."""
    if path == "native":
        values = (settings.sum_kl, settings.power_scale, settings.floor(rows), float(settings.hardened))
        packed = tf.stack([double(value) for value in values])
        past = double([]) if memory is None else memory
        return Guarded(*_path.kernels().labelguard_sum_kl(rows, labels, _path.threads(), packed, past, key))

    sent_dtype, positive = rows.dtype, labels == 1
    if settings.hardened:
        rows, factors = _clipping.clip_lengths(rows, positive)
        batch = scaled(rows)
        moments = _class_statistics(batch._replace(values=factors * batch.values), positive)
    else:
        batch = scaled(rows)
        moments = _class_statistics(batch, positive)
    size, width = tf.shape(rows)[0], tf.shape(rows)[1]
    sendable = batch.finite & tf.reduce_all(positive | (labels == 0))
    if memory is not None and _replicas.replica_count() > 1:
        moments, sendable = _over_replicas(moments, sendable)
    total = tf.reduce_sum(moments.count)
    fewest, rate = tf.reduce_min(moments.count), moments.count[1] / total
    signal = tf.reduce_sum(moments.count * moments.energy()) / total
    if memory is None:
        sendable &= fewest > 0
        fallback, memory = tf.constant(False), double([])
    else:
        usable, fallback = sendable & (signal > 0), fewest < ENOUGH_ROWS
        blended, rate, updated = top_up(moments, memory)
        moments = Moments(*(tf.where(usable, x, y) for x, y in zip(blended, moments, strict=True)))
        memory = tf.where(usable, updated, memory)

    gap = moments.mean[1] - moments.mean[0]
    gap_sq = tf.reduce_sum(tf.square(gap))
    direction = tf.where(gap_sq > 0, gap / tf.sqrt(gap_sq), double(tf.range(width) == 0))
    floor = settings.floor(rows) * tf.reduce_max(moments.variance)
    target = settings.sum_kl or 1 / settings.power_scale
    if settings.hardened:
        floor = tf.maximum(floor, _GAP_FLOOR * gap_sq / target)
    problem = Problem(moments.variance + floor, double(width), gap_sq, rate)
    if settings.sum_kl:
        solution = problem.for_sum_kl(settings.sum_kl)
    else:
        solution = problem.for_power(settings.power_scale * gap_sq)

    counts = {_chacha.ELEMENTS: size * width, _chacha.ROWS: size + 1}
    normals, row_normals = _chacha.normals_of_streams(key, counts)
    jitter = double(fallback) * _JITTER * _chacha.to_uniform(row_normals[size])
    more_spread = floor + jitter * (tf.reduce_max(moments.variance) + floor)
    more_stretch = jitter * tf.reduce_max(solution.along)

    dtype = batch.values.dtype
    if settings.hardened:
        along = _REACH_ALONG * tf.sqrt(target * (floor + tf.reduce_min(solution.along)))
        centre = tf.clip_by_value(tf.reduce_sum(moments.mean * direction) / 2, -along, along)
        rows = _clipping.clip_within(batch, direction, centre, along, _REACH_ACROSS * tf.sqrt(target * floor))

    def deviations(variance: tf.Tensor) -> tf.Tensor:
        by_class = tf.cast(nan_unless(sendable, tf.sqrt(variance)), dtype)
        return tf.where(positive, by_class[1], by_class[0])[:, None]

    normals = tf.reshape(normals, [size, width])
    spread = deviations(solution.across + more_spread)
    stretch = deviations(tf.maximum(solution.along - solution.across, 0) + more_stretch)
    step = stretch * tf.cast(row_normals[:size, None], dtype)
    noise = spread * tf.cast(normals, dtype) + step * tf.cast(direction, dtype)
    power = solution.power + double(width) * more_spread + more_stretch
    report = make_report(sendable & (size > 0), power / signal, solution.sum_kl, fallback)
    return Guarded(tf.cast(tf.cast(rows, dtype) + noise, sent_dtype), memory, report)


def _class_statistics(batch: Scaled, positive: tf.Tensor) -> Moments:
    # Sums, not matrix products, which a GPU may round to 10 bits.
    weights = tf.cast(tf.stack([~positive, positive]), batch.values.dtype)
    count = tf.reduce_sum(weights, 1)
    sums = tf.stack([tf.reduce_sum(weights[k][:, None] * batch.values, 0) for k in (0, 1)])
    mean = sums / tf.maximum(count, 1)[:, None]
    spread = tf.reduce_mean(tf.square(batch.values - tf.where(positive[:, None], mean[1], mean[0])), 1)
    variance = tf.reduce_sum(weights * spread, 1) / tf.maximum(count, 1)
    return Moments(double(count), double(variance) * batch.unit**2, double(mean) * batch.unit)


def _over_replicas(own: Moments, sendable: tf.Tensor) -> tuple[Moments, tf.Tensor]:
    """The global batch's moments, from one all-reduce of about twice the width."""
    count = own.count[:, None]
    second = own.variance[:, None] + tf.reduce_mean(tf.square(own.mean), 1, keepdims=True)
    spoilt = tf.fill([2, 1], double(~sendable))
    sums = _replicas.summed(tf.concat([count, spoilt, count * second, count * own.mean], 1))
    means = sums[:, 2:] / tf.maximum(sums[:, :1], 1)
    variance = tf.maximum(means[:, 0] - tf.reduce_mean(tf.square(means[:, 1:]), 1), 0)
    return Moments(sums[:, 0], variance, means[:, 1:]), sums[0, 1] == 0
