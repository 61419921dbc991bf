"""What the gradients tell of the label holder's own features, which the head takes beside the cut."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tf_labelguard.attacks._attack import Batch, is_finite
from tf_labelguard.attacks._leak import Leak, measure
from tf_labelguard.attacks._learners import fit_trees, quietly
from tf_labelguard.attacks._linalg import Matrix, one_blas_thread, tame, whitener

_MOST_ROWS = 20_000
_WIDEST = 512
_COMPONENTS = 16
_LEAST_PER_CLASS = 20
_CLEAR_SIGMAS = 3.1  # One-sided 99.9%.


@dataclass(frozen=True)
class FeatureLeak:
    """How well a partner who knows a column for some rows reads it for the others.

    Attributes:
        leak: From the gradients and the embeddings.
        baseline: From the embeddings alone, which the partner has anyway.
    """

    leak: Leak
    baseline: Leak

    @property
    def gain(self) -> float:
        """The AUC that the gradients add."""
        return self.leak.auc - self.baseline.auc

    @property
    def is_clear(self) -> bool:
        """Whether the gain is beyond sampling error, with 99.9% confidence."""
        return self.gain > _CLEAR_SIGMAS * math.hypot(self.leak.standard_error, self.baseline.standard_error)


@one_blas_thread()
def feature_leaks(
    gradients: ArrayLike,
    features: Mapping[str, ArrayLike],
    *,
    embeddings: ArrayLike | None = None,
    ids: ArrayLike | None = None,
    seed: int = 0,
) -> dict[str, FeatureLeak]:
    """Trains a probe for each of your own columns on half of the examples, and scores the other half.

    Canaries cannot show this leak, because no feature predicts a canary's label. A column is absent from the
    result unless each half has 20 rows on both of its sides.

    Args:
        gradients: As sent, from late steps with one batch size. At most 20,000 rows are used.
        features: One value a row for each name. Numbers are split at their median, and anything else into
            the commonest value and the rest. The true label can be one more column.
        embeddings: What the partner sent forward.
        ids: If examples repeat, these keep each one in a single half.
        seed: Fixes the halves and the probes.

    Example:
        rng = np.random.default_rng(0)
        age = rng.normal(40, 10, 500)
        gradients = rng.normal(1, 0.1, (500, 4)) * age[:, None]
        assert lg.attacks.feature_leaks(gradients, {"age": age})["age"].is_clear
    """
    count = len(np.atleast_1d(gradients))
    batch = Batch(gradients, np.zeros(count), embeddings=embeddings, ids=ids)
    if not is_finite(batch):
        raise ValueError("The arrays hold NaN or infinity. Leave out the steps that overflowed.")
    targets = {name: _two_sides(name, column, count) for name, column in features.items()}
    if count < 4 * _LEAST_PER_CLASS:
        return {}
    rng = np.random.default_rng(seed)
    rows = rng.permutation(count)[:_MOST_ROWS]
    examples = rows if batch.ids is None else np.unique(batch.ids[rows], return_inverse=True)[1]
    known = (rng.random(count) < 0.5)[examples]
    theirs = [] if batch.embeddings is None else [_components(batch.embeddings[rows])]
    received = _gradient_views(batch.gradients[rows])
    leaks = {}
    for name, target in targets.items():
        truth = target[rows]
        if np.bincount(2 * known + truth, minlength=4).min() < _LEAST_PER_CLASS:
            continue
        with_gradients, baseline = (
            measure(_probe(views, truth, known, seed), truth[~known], examples[~known])
            for views in ([*theirs, *received], theirs)
        )
        assert with_gradients and baseline
        leaks[name] = FeatureLeak(with_gradients, baseline)
    return leaks


def _two_sides(name: str, column: ArrayLike, rows: int) -> np.ndarray:
    values = np.asarray(column)
    if values.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"The feature {name!r} has shape {values.shape}. Give one value for each gradient.")
    values = values.reshape(rows)
    if values.dtype.kind not in "biuf":
        _, codes, counts = np.unique(values.astype(str), return_inverse=True, return_counts=True)
        return codes == counts.argmax() if rows else np.zeros(0, bool)
    values = values.astype(np.float64)
    present = values[~np.isnan(values)]
    middle = np.median(present) if len(present) else 0.0
    # Many values may equal the median, so they join whichever side is smaller.
    return min(values > middle, values >= middle, key=lambda side: abs(2 * int(side.sum()) - rows))


def _components(values: np.ndarray) -> np.ndarray:
    narrow = Matrix(tame(values)).narrowed(_WIDEST).values
    centred = narrow - narrow.mean(axis=0)
    return centred @ whitener(centred, damping=1e-6)


def _gradient_views(gradients: np.ndarray) -> list[np.ndarray]:
    """A row is `(p - y) J`. Its length tells of `p`, and its line tells of `J`, whatever the label."""
    matrix = Matrix(tame(gradients)).narrowed(_WIDEST)
    along = matrix.values @ matrix.top
    lines = matrix.units * np.where(along < 0, -1.0, 1.0)[:, None]
    lengths = np.column_stack([along, matrix.norms]) / (matrix.norms.mean() or 1.0)
    return [lengths, _components(lines)]


def _probe(views: list[np.ndarray], truth: np.ndarray, known: np.ndarray, seed: int) -> np.ndarray:
    """Boosted trees on each view's leading columns, and on a ridge score that uses all of them."""
    from sklearn.linear_model import Ridge
    from sklearn.model_selection import cross_val_predict

    if not any(view.shape[1] for view in views):
        return np.zeros(np.count_nonzero(~known))
    whole = np.column_stack(views)
    ridge, linear = Ridge(alpha=whole.shape[1]), np.empty(len(whole))
    linear[known] = cross_val_predict(ridge, whole[known], truth[known].astype(float), cv=3)
    linear[~known] = ridge.fit(whole[known], truth[known]).predict(whole[~known])
    inputs = np.column_stack([linear, *(view[:, :_COMPONENTS] for view in views)])
    small = {"max_leaf_nodes": 8, "max_bins": 32, "min_samples_leaf": 40}
    trees = fit_trees(inputs[known], truth[known], seed=seed, rounds=50, weights=None, **small)
    with quietly():
        return trees.decision_function(inputs[~known])
