"""The AUC, its sampling error, and other points of the ROC curve. Higher scores mean positive."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

_CHANCE_SIGMAS = 3.2905267314919255  # A normal variable stays this close to its mean 99.9% of the time.
_THRESHOLDS_PER_TAIL = 16


class Ranking:
    """How the scores of the positives stand against those of the negatives."""

    def __init__(self, positive: np.ndarray, negative: np.ndarray) -> None:
        if not len(positive) or not len(negative):
            raise ValueError("The labels do not hold both classes. Give rows with positives and negatives.")
        self.positive, self.negative = np.sort(positive), np.sort(negative)
        self.auc = int(_twice_below(self.negative, self.positive).sum()) / (2 * len(positive) * len(negative))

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


def by_class(scores: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The scores of the positives, and those of the negatives."""
    values, is_positive = np.ravel(scores), np.ravel(labels).astype(bool)
    return values[is_positive], values[~is_positive]


def auc(scores: ArrayLike, labels: ArrayLike) -> float | None:
    """The exact AUC, not folded, with ties counting half. None unless both classes are present."""
    positive, negative = by_class(scores, labels)
    return Ranking(positive, negative).auc if len(positive) and len(negative) else None


def auc_difference(scores: ArrayLike, others: ArrayLike, labels: ArrayLike) -> tuple[float, float]:
    """The AUC of `scores` less that of `others` on the same rows, and DeLong's paired standard error."""
    first, second = (
        Ranking(*each).shares(*each) for each in (by_class(scores, labels), by_class(others, labels))
    )
    of_positives, of_negatives = first[0] - second[0], first[1] - second[1]
    return float(of_positives.mean()), _delong_error(of_positives, of_negatives)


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


def _delong_error(*shares: np.ndarray) -> float:
    # One row shows no spread, so it gets the widest that a share can have.
    return math.sqrt(sum(each.var(ddof=1) / len(each) if len(each) > 1 else 0.25 for each in shares))


def _twice_below(ordered: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each value, twice the number of `ordered` below it, a tie counting half."""
    return np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")


def _towards_both_ends(ordered: np.ndarray) -> np.ndarray:
    ranks = np.geomspace(1, len(ordered) // 2 + 1, _THRESHOLDS_PER_TAIL).astype(int)
    return ordered[np.concatenate([ranks - 1, -ranks])]
