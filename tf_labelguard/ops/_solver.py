"""The sumKL solver in stock float64 ops: the twin of cc_ops/core/solver.cc, which explains the names.

It searches whole grids at once, since a long loop of scalar steps is slow on an accelerator.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

_GRID = np.linspace(0, 1, 257)
_ZOOMS = 3

_Totals = tuple[tf.Tensor, tf.Tensor, tf.Tensor]


class Solution(NamedTuple):
    along: tf.Tensor  # Negative class first.
    across: tf.Tensor
    power: tf.Tensor
    sum_kl: tf.Tensor


def _divide(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.where(x == 0, x, x / y)


def _mismatch(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return _divide(x - y, x) * _divide(x - y, y)


def _inf_unless(condition: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    return tf.where(condition, value, tf.constant(math.inf, tf.float64))


def _arg_min(left: tf.Tensor, right: tf.Tensor, cost: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
    for _ in range(_ZOOMS):
        points = tf.maximum(right - (right - left) * _GRID, left)
        costs = cost(points)
        best = tf.gather(points, tf.argmin(_inf_unless(costs < math.inf, costs)))
        step = (right - left) * _GRID[1]
        left, right = tf.maximum(best - step, left), tf.minimum(best + step, right)
    return best


class Problem:
    def __init__(self, variance: tf.Tensor, dim: tf.Tensor, gap_sq: tf.Tensor, rate: tf.Tensor) -> None:
        self.flipped = variance[1] < variance[0]
        self.unit = tf.maximum(tf.reduce_max(variance), gap_sq)
        self.low = _divide(tf.reduce_min(variance), self.unit)
        self.high = _divide(tf.reduce_max(variance), self.unit)
        self.c = _divide(gap_sq, self.unit)
        self.others = dim - 1
        self.w_low = tf.where(self.flipped, rate, 1 - rate)
        self.w_high = 1 - self.w_low

    def for_sum_kl(self, sum_kl: float) -> Solution:
        h = sum_kl / tf.maximum(self.others, 1)
        least = tf.maximum(self.low, self.high / (1 + h + tf.sqrt(h * (h + 2))))
        e = _arg_min(least, self.high, lambda e: self._power(*self._cheapest_along(e, sum_kl)))
        totals = self._cheapest_along(tf.where(self.others > 0, e, self.low), sum_kl)
        none = (self.low, self.high, self.low)
        met = self._sum_kl(*none) <= sum_kl
        return self._unscale(*(tf.where(met, x, y) for x, y in zip(none, totals, strict=True)))

    def for_power(self, power: tf.Tensor) -> Solution:
        power = _divide(power, self.unit)
        most = tf.minimum(self.low + power / (self.w_low * (self.others + 1)), self.high)
        e = _arg_min(self.low, most, lambda e: self._sum_kl(*self._best_along(e, power)))
        return self._unscale(*self._best_along(tf.where(self.others > 0, e, self.low), power))

    def _across(self, e: tf.Tensor) -> tf.Tensor:
        return tf.where(self.others > 0, self.others * _mismatch(e, self.high), self.others)

    def _power(self, a: tf.Tensor, b: tf.Tensor, e: tf.Tensor) -> tf.Tensor:
        return self.w_low * (a - self.low + self.others * (e - self.low)) + self.w_high * (b - self.high)

    def _sum_kl(self, a: tf.Tensor, b: tf.Tensor, e: tf.Tensor) -> tf.Tensor:
        return (self._across(e) + _mismatch(a, b) + _divide(self.c, a) + _divide(self.c, b)) / 2

    def _other_variance(self, x: tf.Tensor, least: tf.Tensor, budget: tf.Tensor) -> tf.Tensor:
        slack = budget * x - self.c
        upper = (slack + 2 * x + tf.sqrt(slack * slack + 4 * x * (slack - self.c))) / 2
        return _inf_unless((upper > 0) & (least <= upper), tf.maximum(x * (x + self.c) / upper, least))

    def _cheapest_along(self, e: tf.Tensor, sum_kl: float) -> _Totals:
        budget = 2 * sum_kl - self._across(e)
        tilt = self.w_low - self.w_high
        root = tf.sqrt((budget + 4) * (budget + 4 - tilt * tilt * budget))
        mean, shift = self.c / budget * (1 + (budget + 4) / root), self.c * tilt / root
        tangent = (mean - shift >= e) & (mean + shift >= self.high)
        a, b = self._other_variance(self.high, e, budget), self._other_variance(e, self.high, budget)
        on_b = self._power(a, self.high, e) <= self._power(e, b, e)
        a = tf.where(tangent, mean - shift, tf.where(on_b, a, e))
        b = tf.where(tangent, mean + shift, tf.where(on_b, self.high, b))
        return _inf_unless(budget > 0, a), b, e

    def _best_along(self, e: tf.Tensor, power: tf.Tensor) -> _Totals:
        total = power + self.w_low * (self.low - self.others * (e - self.low)) + self.w_high * self.high
        for_a = tf.sqrt(self.w_low * (total / self.w_high + self.c))
        for_b = tf.sqrt(self.w_high * (total / self.w_low + self.c))
        free = _divide(total * for_a, self.w_low * (for_a + for_b))
        a = tf.maximum(e, tf.minimum(free, (total - self.w_high * self.high) / self.w_low))
        return a, tf.maximum((total - self.w_low * a) / self.w_high, self.high), e

    def _unscale(self, a: tf.Tensor, b: tf.Tensor, e: tf.Tensor) -> Solution:
        def by_class(low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
            return tf.maximum(tf.where(self.flipped, [high, low], [low, high]), 0) * self.unit

        return Solution(
            along=by_class(a - self.low, b - self.high),
            across=by_class(e - self.low, tf.zeros_like(e)),
            power=tf.maximum(self._power(a, b, e), 0) * self.unit,
            sum_kl=self._sum_kl(a, b, e),
        )
