"""Fits a logistic model on tokens to noisy counts. All of it is post-processing: no true label comes here.

The likelihood needs labels only through each token's count of positives. A token's weight has a normal
prior, whose mean follows how common the token is and which tokens it shares rows with. The prior's mean and
variance are estimated for each column from the same noisy counts.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from scipy.special import expit, logit

from tf_labelguard._base._errors import InputError
from tf_labelguard.pooling._noise import GRID
from tf_labelguard.pooling._profiles import token_profiles
from tf_labelguard.pooling._release import CountRelease
from tf_labelguard.pooling._tokens import distinct, find, token_columns

_MOST_STEPS = (7, 7, 12)  # In each round of estimating the prior. A step is one pass over the rows.
_PRIOR_VARIANCES = np.geomspace(1e-3, 10, 41)
_SLOPE_PRECISION = 25.0
_PROFILE_VARIANCES = np.geomspace(1e-3, 3, 15)
_LEAST_EVIDENCE = 6.0  # Twice a log-likelihood ratio. Profiles that explain nothing pass it 1 time in 100.
_LEAST_CURVATURE = 1e-9


@dataclass(frozen=True, eq=False)
class SoftLabeller:
    """Maps groups to private soft labels: the sigmoid of `intercept` plus one weight for each column.

    Attributes:
        columns: The names of the groups, in the order of the next three.
        tokens: Each column's tokens, as sorted int64.
        weights: Their weights.
        unseen: Each column's weight for a token that was not counted.
        positive_rate: The share of positives, from the noisy totals.
    """

    columns: list[str]
    tokens: list[np.ndarray] = field(repr=False)
    weights: list[np.ndarray] = field(repr=False)
    unseen: list[float]
    intercept: float
    positive_rate: float

    def __call__(self, groups: Any) -> np.ndarray:
        columns = token_columns(groups)
        if list(columns) != self.columns:
            raise InputError(f"The groups that were pooled are {self.columns}, not {list(columns)}.")
        logits: Any = self.intercept
        for k, column in enumerate(columns.values()):
            places, is_known = find(self.tokens[k], column)
            logits = logits + np.where(is_known, self.weights[k][places], self.unseen[k])
        return expit(logits).astype(np.float32)


class _SummedReleases:
    """The sum of several releases, over the tokens of all columns one after another."""

    def __init__(self, releases: Sequence[CountRelease]) -> None:
        self._releases = releases
        self.tokens = [np.empty(0, np.int64) for _ in releases[0].header.columns]
        for release in releases:
            columns = release.tokens()
            self.tokens = [distinct(a, b["token"]) for a, b in zip(self.tokens, columns, strict=True)]
        self.offsets = np.cumsum([0, *map(len, self.tokens)])
        self.columns = [slice(*ends) for ends in itertools.pairwise(self.offsets)]
        self.rows, self.positives, self.noise = np.zeros((3, self.offsets[-1]))
        self.all_rows = sum(release.header.rows for release in releases)
        total = 0.0
        for release in releases:
            columns, header, places = release.tokens(), release.header, self._places(release)
            self.rows[places] += np.concatenate([column["rows"] for column in columns])
            self.positives[places] += np.concatenate([column["noisy"] for column in columns]) / GRID
            self.noise[places] += np.repeat(header.variances[:-1], header.sizes)
            # Each column's counts add up to the total too, with the noise of all its tokens.
            sums = [*(column["noisy"].sum() for column in columns), header.noisy_total]
            total += np.average(sums, weights=1 / np.multiply(header.variances, [*header.sizes, 1])) / GRID
        self.total = float(np.clip(total, 0.5, self.all_rows - 0.5))

    def _places(self, release: CountRelease) -> np.ndarray | slice:
        if sum(release.header.sizes) == self.offsets[-1]:
            return slice(None)
        columns = zip(self.offsets, self.tokens, release.tokens(), strict=False)
        return np.concatenate([at + np.searchsorted(known, own["token"]) for at, known, own in columns])

    def batches(self) -> Iterator[np.ndarray]:
        """All rows, as [rows, columns] indices into the tokens."""
        for release in self._releases:
            places = np.arange(self.offsets[-1])[self._places(release)]
            for rows, _ in release.rows():
                yield places[rows]

    def overlap(self, weights: np.ndarray) -> float:
        """One pass. The variance of the rows' sums of `weights`, over that if columns were independent."""
        together = apart = 0.0
        for batch in self.batches():
            terms = weights[batch]
            together += len(batch) * terms.sum(axis=1).var()
            apart += len(batch) * terms.var(axis=0).sum()
        return together / apart if apart else 1.0

    def expect(self, intercept: float, weights: np.ndarray, power: int) -> tuple[float, float, np.ndarray]:
        """One pass. The sums of log(1 + odds) and of p, and each token's sum of p (1 - p) ** power."""
        loss, total, by_token = 0.0, 0.0, np.zeros(len(weights))
        for release in self._releases:
            places = self._places(release)
            own_weights = weights[places]
            own_sums = np.zeros(len(own_weights))
            for rows, row_weights in release.rows():
                columns = np.ascontiguousarray(rows.T, np.intp)
                logits = intercept + own_weights[columns].sum(axis=0)
                p = expit(logits)
                loss, total = loss + np.logaddexp(0, logits) @ row_weights, total + p @ row_weights
                terms = row_weights * (p * (1 - p) if power else p)
                for column in columns:
                    np.add.at(own_sums, column, terms)
            by_token[places] += own_sums
        return loss, total, by_token


def fit(releases: Sequence[CountRelease]) -> SoftLabeller:
    """Fits the weights and their prior in turn. It holds a few numbers a token, and one batch of rows."""
    counts = _SummedReleases(releases)
    prior, rate = _Prior(counts), counts.total / counts.all_rows
    intercept, weights = float(logit(rate)), np.zeros(len(counts.rows))
    curvature = counts.rows * rate * (1 - rate)
    for finished, steps in enumerate(_MOST_STEPS):
        if finished:
            expected, curvature = (counts.expect(intercept, weights, power)[2] for power in (0, 1))
            curvature = np.maximum(curvature, _LEAST_CURVATURE)
            # What each token's own count says of its weight, and the variance of that.
            alone = weights + (counts.positives - expected) / curvature
            prior.learn(alone, error=(curvature + counts.noise) / curvature**2)
        intercept, weights = _minimise(counts, prior, np.append(weights, intercept), curvature, steps)
    by_column, names = [weights[k] for k in counts.columns], releases[0].header.columns
    return SoftLabeller(names, counts.tokens, by_column, prior.unseen.tolist(), intercept, rate)


class _Prior:
    """The mean and variance of each token's weight, and each column's mean for a token that is `unseen`."""

    def __init__(self, counts: _SummedReleases) -> None:
        self._counts, self._profiles = counts, token_profiles(counts.batches(), counts.rows, counts.columns)
        self._usual = min(0.5, 2 / len(counts.columns))  # The more columns there are, the less each explains.
        self.means, self.variances = np.zeros(len(counts.rows)), np.full(len(counts.rows), self._usual)
        self.unseen = np.zeros(len(counts.columns))

    def learn(self, alone: np.ndarray, error: np.ndarray) -> None:
        """Empirical Bayes for each column, from weights that were measured as `alone`, with `error`."""
        means, unseen = np.empty_like(self.means), []
        for k, (known, profiles) in zip(self._counts.columns, self._profiles, strict=True):
            precision, rows = 1 / (self.variances[k] + error[k]), self._counts.rows[k]
            centred = alone[k] - np.average(alone[k], weights=precision)
            own = _by_commonness(centred, precision, rows)
            unseen.append(own[rows.argmin()])
            own[known] += _by_profile((centred - own)[known], precision[known], profiles)
            means[k], self.variances[k] = own, _variance(centred - own, error[k], self._usual)
        # Columns that say the same would each claim all of it, and together overshoot.
        share = 1 / max(1.0, self._counts.overlap(means - self.means))
        self.means += share * (means - self.means)
        self.unseen += share * (np.array(unseen) - self.unseen)


def _by_commonness(alone: np.ndarray, precision: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The part of the tokens' weights that the logarithm of their rows explains."""
    commonness = np.log(rows) - np.average(np.log(rows), weights=precision)
    slope = np.sum(precision * commonness * alone) / (np.sum(precision * commonness**2) + _SLOPE_PRECISION)
    return slope * commonness


def _by_profile(rest: np.ndarray, precision: np.ndarray, profiles: np.ndarray) -> np.ndarray:
    """The part that their profiles explain, by a ridge regression whose strength the evidence chooses."""
    profiles = profiles - np.average(profiles, axis=0, weights=precision)
    information, axes = np.linalg.eigh((profiles.T * precision) @ profiles)
    pull = axes.T @ (profiles.T @ (precision * rest))

    def surprise(variance: float) -> float:
        return np.sum(np.log1p(variance * information) - pull**2 / (information + 1 / variance))

    if surprise(likeliest := min(_PROFILE_VARIANCES, key=surprise)) > -_LEAST_EVIDENCE:
        return np.zeros_like(rest)
    return profiles @ axes @ (pull / (information + 1 / likeliest))


def _variance(rest: np.ndarray, error: np.ndarray, usual: float) -> float:
    """The likeliest variance of the weights about their means, if each is measured with `error`."""

    def surprise(candidate: float) -> float:
        spread = candidate + error
        return np.sum(np.log(spread) + rest**2 / spread) + np.log(candidate / usual) ** 2

    return float(min(_PRIOR_VARIANCES, key=surprise))


def _minimise(
    counts: _SummedReleases, prior: _Prior, start: np.ndarray, curvature: np.ndarray, steps: int
) -> tuple[float, np.ndarray]:
    """L-BFGS on the convex penalised likelihood, from the weights and then the intercept in `start`."""
    from scipy.optimize import minimize

    # Noise makes a count worth fewer rows, which is the same as a stronger prior.
    means, ridge = prior.means, (1 + counts.noise / curvature) / prior.variances
    # Each unknown is scaled by its curvature.
    scale = np.append(curvature + ridge, counts.total * (1 - counts.total / counts.all_rows)) ** -0.5

    def objective(step: np.ndarray) -> tuple[float, np.ndarray]:
        point = start + scale * step
        w, b = point[:-1], point[-1]
        loss, total, expected = counts.expect(b, w, power=0)
        loss += np.sum(ridge * (w - means) ** 2 / 2 - counts.positives * w) - counts.total * b
        gradient = np.append(expected - counts.positives + ridge * (w - means), total - counts.total)
        return loss, scale * gradient

    options = {"maxiter": steps, "maxcor": 5, "gtol": 1e-2, "ftol": 0}
    found = minimize(objective, np.zeros_like(start), jac=True, method="L-BFGS-B", options=options)
    best = start + scale * found.x
    return float(best[-1]), best[:-1]
