"""What a label has cost, and what no attack can exceed after that."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from scipy.special import expit, log_ndtr, ndtr

from tf_labelguard._base import _checks

DELTA = 1e-6
"""The delta at which the epsilon of pooled labels is stated."""
_FALSE_POSITIVE_RATE = 0.01
_ROUNDING = 1e-9


class Bounds(NamedTuple):
    """For one label, against a partner who knows all the others. `epsilon` holds at `delta`."""

    epsilon: float
    delta: float
    max_auc: float
    max_tpr_at_1pct_fpr: float


@functools.lru_cache(maxsize=256)
def bounds(sum_kl: float, epsilon: float = 0.0, delta: float = DELTA) -> Bounds:
    """The bounds after releases whose sumKL adds up to `sum_kl`, and reports whose epsilon to `epsilon`.

    The best attack thresholds the log-likelihood ratio. For a positive that is normal, with mean
    `sum_kl / 2` and variance `sum_kl`, plus `epsilon` if the report is true and minus it if not. For a
    negative it is the mirror image.
    """
    from scipy.optimize import brentq

    mu = math.sqrt(_checks.number("sum_kl", sum_kl))
    _checks.number("epsilon", epsilon, zero=True)
    _checks.number("delta", delta, below=1)
    reports = [(float(expit(shift)), shift) for shift in (epsilon, -epsilon)]
    far = epsilon + sum_kl + 40 * mu

    def above(threshold: float, sign: int) -> float:
        return sum(p * ndtr((sign * (sum_kl / 2 + shift) - threshold) / mu) for p, shift in reports)

    def gaussian_delta(at: float) -> float:
        """Theorem 8 of *Improving the Gaussian Mechanism for Differential Privacy*, Balle and Wang."""
        return float(ndtr(mu / 2 - at / mu) - math.exp(at + log_ndtr(-mu / 2 - at / mu)))

    def excess(total: float) -> float:
        return sum(p * gaussian_delta(total - shift) for p, shift in reports) - delta

    auc = sum(p * q * ndtr((sum_kl + a + b) / (mu * math.sqrt(2))) for p, a in reports for q, b in reports)
    threshold = brentq(lambda at: above(at, -1) - _FALSE_POSITIVE_RATE, -far, far)
    total = brentq(excess, 0, far) if excess(0) > 0 else 0.0
    return Bounds(float(total), delta, float(auc), float(above(threshold, 1)))


class Cost(NamedTuple):
    """Of one label: the epsilon of its randomised reports, and the sumKL of the counts that hold it."""

    epsilon: float = 0.0
    sum_kl: float = 0.0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(self.epsilon + other.epsilon, self.sum_kl + other.sum_kl)

    def covers(self, other: "Cost") -> bool:
        return is_within(other.epsilon, self.epsilon) and is_within(other.sum_kl, self.sum_kl)

    def bounds(self) -> Bounds:
        if self.sum_kl:
            return bounds(self.sum_kl, self.epsilon)
        growth = math.exp(min(self.epsilon, 700))
        found = min(_FALSE_POSITIVE_RATE * growth, 1 - (1 - _FALSE_POSITIVE_RATE) / growth)
        return Bounds(self.epsilon, 0.0, float(expit(self.epsilon)), found)


def worst_bounds(costs: Iterable[Cost]) -> Bounds:
    """The bounds that hold for every one of these labels."""
    return Bounds(*map(max, zip(*(cost.bounds() for cost in (Cost(), *costs)), strict=True)))


def is_within(total: float, cap: float) -> bool:
    return total <= cap * (1 + _ROUNDING)


def epsilon_from(epsilon: float | None, sum_kl: float | None) -> float:
    """The one that is given, as the epsilon of a report: `sum_kl = 2 * epsilon * tanh(epsilon / 2)`."""
    _checks.at_most_one(epsilon=epsilon, sum_kl=sum_kl)
    if epsilon is not None:
        return _checks.number("epsilon", epsilon)
    if sum_kl is None:
        raise ValueError("Give epsilon or sum_kl, such as epsilon=1. Smaller is safer.")
    target = _checks.number("sum_kl", sum_kl)
    low, high = 0.0, target + 2
    while low < (middle := (low + high) / 2) < high:
        low, high = (middle, high) if 2 * middle * math.tanh(middle / 2) <= target else (low, middle)
    return low


def cap_for(cost: Cost, max_epsilon: float | None) -> float:
    """The most epsilon that a label may cost. By default that is what the guard's own name says."""
    named = cost.bounds().epsilon
    if max_epsilon is not None and not is_within(named, _checks.number("max_epsilon", max_epsilon)):
        raise ValueError(
            f"max_epsilon must be at least the guard's own epsilon, {named:.6g}, but is {max_epsilon}."
        )
    return named if max_epsilon is None else float(max_epsilon)
