"""The learned probe's features and trees."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tf_labelguard.attacks._linalg import Matrix, divide, dots
from tf_labelguard.attacks._threads import one_openmp_thread

_COMPONENTS = 16
_CONTEXT = 32
_FOLDS = 4
_BINS = 64
_MOST_WEIGHT = 10


class Examples(NamedTuple):
    gradients: np.ndarray
    rest: np.ndarray  # The gradients less their batch's top direction.
    embeddings: np.ndarray  # No columns if there are none.
    summary: np.ndarray  # Along that direction, the whole length, and the length of the rest.
    labels: np.ndarray
    ids: np.ndarray

    def take(self, rows: np.ndarray) -> "Examples":
        return Examples(*(column[rows] for column in self))

    @staticmethod
    def join(parts: Sequence["Examples"]) -> "Examples":
        return Examples(*(np.concatenate(columns) for columns in zip(*parts, strict=True)))


class ProbeModel:
    """Boosted trees on principal components, and on scores that trees could not easily build themselves."""

    def __init__(self, known: Examples, rng: np.random.Generator) -> None:
        self.rows, self.ids = len(known.labels), known.ids
        self._gradient_axes = whitener(known.gradients, damping=1e-9)
        self._rest_axes = whitener(known.rest, damping=1e-3)
        self._centre = known.embeddings.mean(axis=0)
        self._embedding_axes = whitener(known.embeddings - self._centre, damping=1e-3)[:, :_CONTEXT]
        views = self._views(known)
        self._matched = _Matched(views, known.labels)
        # Scores fitted to labels flatter the rows they were fitted on, so the trees get them out of fold.
        folds = rng.permutation(self.rows) % _FOLDS
        matched = np.empty((self.rows, _Matched.COLUMNS))
        for held in (folds == fold for fold in range(_FOLDS)):
            matched[held] = _Matched(views.take(~held), known.labels[~held])(views.take(held))
        features = _features(views, matched)
        # scikit-learn would bin these itself, but with row weights that takes longer than the fit.
        self._edges = np.quantile(features, np.linspace(0, 1, _BINS + 1)[1:-1], axis=0).T
        self._features = self._binned(features)
        self._labels, self._embeddings = known.labels, views.embeddings
        self._seed = int(rng.integers(2**31))
        self._trees = self._grow(None)

    def score(self, examples: Examples, *, for_canaries: bool = False) -> np.ndarray:
        views = self._views(examples)
        trees = self._canary_trees if for_canaries else self._trees
        with one_openmp_thread():
            return trees.decision_function(self._binned(_features(views, self._matched(views))))

    @cached_property
    def _canary_trees(self) -> Any:
        """On canaries, what embeddings predict is noise. These trees learn from rows weighted to hide it."""
        from sklearn.linear_model import LogisticRegression

        if not self._embeddings.size:
            return self._trees
        labels, rate = self._labels, self._labels.mean()
        prior = LogisticRegression(C=0.02).fit(self._embeddings, labels).predict_proba(self._embeddings)
        expected = np.where(labels, prior[:, 1] / rate, prior[:, 0] / (1 - rate))
        return self._grow(1 / np.maximum(expected, 1 / _MOST_WEIGHT))

    def _grow(self, weights: np.ndarray | None) -> Any:
        from sklearn.ensemble import HistGradientBoostingClassifier

        trees = HistGradientBoostingClassifier(
            max_iter=60,
            max_leaf_nodes=8,
            min_samples_leaf=40,
            l2_regularization=10.0,
            max_features=0.3,
            early_stopping=False,
            random_state=self._seed,
        )
        with one_openmp_thread():
            return trees.fit(self._features, self._labels, sample_weight=weights)

    def _binned(self, features: np.ndarray) -> np.ndarray:
        return np.column_stack([np.searchsorted(*pair) for pair in zip(self._edges, features.T, strict=True)])

    def _views(self, examples: Examples) -> Examples:
        return examples._replace(
            gradients=examples.gradients @ self._gradient_axes,
            rest=examples.rest @ self._rest_axes,
            embeddings=(examples.embeddings - self._centre) @ self._embedding_axes,
        )


class _Matched:
    """Linear and bilinear scores fitted to known labels, on whitened examples."""

    COLUMNS = 5

    def __init__(self, views: Examples, labels: np.ndarray) -> None:
        rate = labels.mean()
        contrast = (labels - rate) / (len(labels) * rate * (1 - rate) or 1.0)
        self._gap, self._prior = contrast @ views.gradients, contrast @ views.embeddings
        # A row is (p - y) * J, and J is a function of the embedding: regress it, and keep the directions
        # that stand out from the noise.
        left, strengths, right = np.linalg.svd(
            _context(views).T @ (contrast[:, None] * views.rest), full_matrices=False
        )
        noise = np.linalg.norm(contrast) * (len(left) ** 0.5 + right.shape[1] ** 0.5)
        self._jacobian = (left * np.sqrt(np.maximum(strengths**2 - noise**2, (0.1 * strengths) ** 2))) @ right

    def __call__(self, views: Examples) -> np.ndarray:
        on_gap, expected = views.gradients @ self._gap, _context(views) @ self._jacobian
        agreement = dots(views.rest, expected)
        return np.column_stack(
            [
                on_gap,
                divide(on_gap, views.summary[:, 1]),
                views.embeddings @ self._prior,
                agreement,
                divide(agreement, Matrix(expected).norms),
            ]
        )


def _context(views: Examples) -> np.ndarray:
    return np.column_stack([np.ones(len(views.labels)), views.embeddings])


def _features(views: Examples, matched: np.ndarray) -> np.ndarray:
    gradients, half = views.gradients, views.gradients.shape[1] // 2
    bands = (gradients[:, half:], gradients[:, :half], views.rest[:, :4], views.rest[:, :_COMPONENTS])
    return np.column_stack(
        [
            matched,
            views.summary,
            *(dots(band, band) for band in bands),
            gradients[:, :_COMPONENTS],
            views.embeddings[:, :_COMPONENTS],
        ]
    )


def whitener(values: np.ndarray, *, damping: float) -> np.ndarray:
    """Principal axes, strongest first, scaled to unit variance; those far below the mean are damped."""
    energies, axes = np.linalg.eigh(values.T @ values / len(values))
    live = energies > 1e-12 * energies.max(initial=0)
    return (axes[:, live] / np.sqrt(energies[live] + damping * energies.sum() / max(len(energies), 1)))[
        :, ::-1
    ]
