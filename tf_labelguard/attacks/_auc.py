"""The AUC, its sampling error, and other points of the ROC curve. Higher scores mean positive."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

_CHANCE_SIGMAS = 3.2905267314919255  # A normal variable stays this close to its mean 99.9% of the time.
_THRESHOLDS_PER_TAIL = 16


class Ranking:
    """The sorted scores of each class. Neither class may be empty."""

    def __init__(self, positive: np.ndarray, negative: np.ndarray) -> None:
        self.positive, self.negative = positive, negative
        self.auc = int(_twice_below(negative, positive).sum()) / (2 * len(positive) * len(negative))

    @classmethod
    def of(cls, scores: ArrayLike, labels: ArrayLike) -> "Ranking | None":
        """None unless both classes are present."""
        values, is_positive = np.ravel(scores), np.ravel(labels).astype(bool)
        positive, negative = np.sort(values[is_positive]), np.sort(values[~is_positive])
        return cls(positive, negative) if len(positive) and len(negative) else None

    def folded(self) -> "Ranking":
        """This ranking or its reverse, whichever has the higher AUC."""
        return self if self.auc >= 0.5 else Ranking(-self.positive[::-1], -self.negative[::-1])

    def standard_error(self) -> float:
        """DeLong's: from how much each row's share of won pairs varies within its class."""
        return _delong_error(*self.shares(self.positive, self.negative))

    def shares(self, positive: np.ndarray, negative: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For these scores of each class, the share of the other class that lies below."""
        return (
            _twice_below(self.negative, positive) / (2 * len(self.negative)),
            _twice_below(self.positive, negative) / (2 * len(self.positive)),
        )

    def true_positive_rate(self, false_positive_rate: float) -> float:
        """Tied scores are interpolated."""
        positive, negative = self.positive, self.negative
        allowed = false_positive_rate * len(negative)
        threshold = negative[-1 - int(allowed)]
        tied_share = (allowed - np.sum(negative > threshold)) / np.sum(negative == threshold)
        found = np.sum(positive > threshold) + tied_share * np.sum(positive == threshold)
        return float(found / len(positive))

    def least_epsilon(self, risk: float, sightings: tuple[float, float]) -> float:
        """The largest log ratio between the classes' rates, on either side of any threshold, that is proven.

        `risk` is shared among both bounds at every rank of both classes. They then hold together, so the
        threshold may be chosen after seeing the scores. `sightings` are the scores per example of the
        positives and of the negatives.
        """
        classes = (self.positive, self.negative)
        thresholds = np.unique(np.concatenate([_towards_both_ends(scores) for scores in classes]))
        bounds = []
        for scores, repeats in zip(classes, sightings, strict=True):
            below = np.searchsorted(scores, thresholds, "right") / len(scores)
            examples = len(scores) / repeats
            lower, upper = rate_bounds(below, examples, risk / (4 * examples))
            bounds.append((np.concatenate([lower, 1 - upper]), np.concatenate([upper, 1 - lower])))
        (positive_lower, positive_upper), (negative_lower, negative_upper) = bounds
        ratios = np.concatenate([positive_lower / negative_upper, negative_lower / positive_upper])
        return math.log(max(ratios.max(), 1.0))


def auc(scores: ArrayLike, labels: ArrayLike) -> float | None:
    """The exact AUC, not folded, with ties counting half. None unless both classes are present."""
    ranking = Ranking.of(scores, labels)
    return ranking.auc if ranking else None


def auc_with_error(scores: ArrayLike, labels: ArrayLike) -> tuple[float, float]:
    """The AUC, not folded, and DeLong's standard error."""
    ranking = _of_both_classes(scores, labels)
    return ranking.auc, ranking.standard_error()


def auc_difference(scores: ArrayLike, others: ArrayLike, labels: ArrayLike) -> tuple[float, float]:
    """The AUC of `scores` less that of `others` on the same rows, and DeLong's paired standard error."""
    is_positive = np.ravel(labels).astype(bool)
    first, second = (
        _of_both_classes(each, labels).shares(each[is_positive], each[~is_positive])
        for each in (np.ravel(scores), np.ravel(others))
    )
    of_positives, of_negatives = first[0] - second[0], first[1] - second[1]
    return float(of_positives.mean()), _delong_error(of_positives, of_negatives)


def true_positive_rate(scores: ArrayLike, labels: ArrayLike, false_positive_rate: float) -> float:
    """The share of positives found while that share of negatives is accused."""
    return _of_both_classes(scores, labels).true_positive_rate(false_positive_rate)


def chance_level(positives: float, negatives: float) -> float:
    """Random scores stay under this folded AUC 99.9% of the time."""
    # The null law has lighter tails than the normal one, so with few positives the band errs wide.
    return min(1.0, 0.5 + _CHANCE_SIGMAS * chance_deviation(positives, negatives))


def chance_deviation(positives: float, negatives: float) -> float:
    """The standard deviation of the AUC of random scores."""
    return math.sqrt((positives + negatives + 1) / (12 * positives * negatives))


def rate_bounds(rate: ArrayLike, trials: float, risk: float) -> tuple[np.ndarray, np.ndarray]:
    """Clopper and Pearson's bounds on a probability. Each is wrong with probability at most `risk`."""
    hits = np.asarray(rate) * trials
    misses = trials - hits
    lower = np.where(hits > 0, betaincinv(np.maximum(hits, 1e-9), misses + 1, risk), 0.0)
    upper = np.where(misses > 0, 1 - betaincinv(np.maximum(misses, 1e-9), hits + 1, risk), 1.0)
    return lower, upper


def _of_both_classes(scores: ArrayLike, labels: ArrayLike) -> Ranking:
    if (ranking := Ranking.of(scores, labels)) is None:
        raise ValueError("The labels do not hold both classes. Give rows with positives and negatives.")
    return ranking


def _delong_error(*shares: np.ndarray) -> float:
    # One row shows no spread, so it gets the widest that a share can have.
    return math.sqrt(sum(each.var(ddof=1) / len(each) if len(each) > 1 else 0.25 for each in shares))


def _twice_below(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each value, twice the number of `ordered` below it, a tie counting half."""
    return np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")


def _towards_both_ends(ordered: np.ndarray) -> np.ndarray:
    ranks = np.geomspace(1, len(ordered) // 2 + 1, _THRESHOLDS_PER_TAIL).astype(int)
    return ordered[np.concatenate([ranks - 1, -ranks])]
