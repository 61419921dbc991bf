"""What no attack can exceed, after Gaussian releases and randomised response on the same label."""

import functools
import math
from typing import NamedTuple

from scipy.special import expit, ndtr

from tf_labelguard._base import _checks

DELTA = 1e-6
"""The delta at which the epsilon of pooled labels is stated."""
_FALSE_POSITIVE_RATE = 0.01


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
    from dp_accounting.pld.privacy_loss_mechanism import GaussianPrivacyLoss
    from scipy.optimize import brentq

    mu = math.sqrt(_checks.number("sum_kl", sum_kl))
    _checks.number("epsilon", epsilon, zero=True)
    _checks.number("delta", delta, below=1)
    reports = [(float(expit(shift)), shift) for shift in (epsilon, -epsilon)]
    far = epsilon + sum_kl + 40 * mu

    def above(threshold: float, sign: int) -> float:
        return sum(p * ndtr((sign * (sum_kl / 2 + shift) - threshold) / mu) for p, shift in reports)

    gaussian = GaussianPrivacyLoss(1 / mu)

    def excess(total: float) -> float:
        return sum(p * gaussian.get_delta_for_epsilon(total - shift) for p, shift in reports) - delta

    auc = sum(p * q * ndtr((sum_kl + a + b) / (mu * math.sqrt(2))) for p, a in reports for q, b in reports)
    threshold = brentq(lambda at: above(at, -1) - _FALSE_POSITIVE_RATE, -far, far)
    total = brentq(excess, 0, far) if excess(0) > 0 else 0.0
    return Bounds(float(total), delta, float(auc), float(above(threshold, 1)))
