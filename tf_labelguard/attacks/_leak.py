"""From scores and labels to a leak figure and its sampling error."""

import math
from dataclasses import dataclass

import numpy as np

_CHANCE_SIGMAS = 3.2905267314919255  # A normal variable stays this close to its mean 99.9% of the time.
_FALSE_ALARM = 1e-6
_FALSE_POSITIVE_RATE = 0.01


@dataclass(frozen=True)
class Leak:
    """How well one attack ranks the labels.

    Attributes:
        auc: `max(AUC, 1 - AUC)`, since a reversed ranking leaks as much.
        tpr_at_1pct_fpr: The share of positives found while 1% of negatives are accused.
        chance: Random scores stay under this AUC with probability 99.9% at these class counts.
        positives: The number of positive rows scored.
        negatives: The number of negative rows scored.
    """

    auc: float
    tpr_at_1pct_fpr: float
    chance: float
    positives: int
    negatives: int

    def exceeds(self, limit: float) -> bool:
        """Whether the AUC is above `limit` by more than sampling error (false alarms under 1e-6)."""
        if math.isnan(limit):
            raise ValueError("limit is NaN. Give an AUC between 0.5 and 1.")
        if self.auc <= limit or limit <= 0:
            return self.auc > limit
        # Hoeffding (1963), section 5b: a two-sample U-statistic has tails no heavier than the mean of
        # min(m, n) coin flips, whatever the scores' law. Folding makes two tails.
        divergence = self.auc * math.log(self.auc / limit)
        if self.auc < 1:
            divergence += (1 - self.auc) * math.log((1 - self.auc) / (1 - limit))
        return min(self.positives, self.negatives) * divergence > math.log(2 / _FALSE_ALARM)


def measure(scores: np.ndarray, labels: np.ndarray) -> Leak | None:
    """The exact folded AUC, ties counting half. None unless both classes are present."""
    positive, negative = np.sort(scores[labels]), np.sort(scores[~labels])
    m, n = len(positive), len(negative)
    if not m or not n:
        return None
    twice_wins = sum(int(np.searchsorted(negative, positive, side).sum()) for side in ("left", "right"))
    if twice_wins < m * n:
        twice_wins, positive, negative = 2 * m * n - twice_wins, -positive[::-1], -negative[::-1]
    return Leak(twice_wins / (2 * m * n), _true_positive_rate(positive, negative), chance_level(m, n), m, n)


def chance_level(m: int, n: int) -> float:
    # The null law has lighter tails than the normal one, so with few positives the band errs wide.
    return min(1.0, 0.5 + _CHANCE_SIGMAS * math.sqrt((m + n + 1) / (12 * m * n)))


def _true_positive_rate(positive: np.ndarray, negative: np.ndarray) -> float:
    allowed = _FALSE_POSITIVE_RATE * len(negative)
    threshold = negative[-1 - int(allowed)]
    tied_share = (allowed - np.sum(negative > threshold)) / np.sum(negative == threshold)
    return float((np.sum(positive > threshold) + tied_share * np.sum(positive == threshold)) / len(positive))
