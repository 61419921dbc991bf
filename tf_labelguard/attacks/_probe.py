"""The learned probe: boosted trees that train on earlier batches, and their features."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tf_labelguard.attacks._attack import Attacker, Observation, Scored
from tf_labelguard.attacks._history import Standardiser
from tf_labelguard.attacks._learners import Classifier, fit_linear, fit_trees, quietly
from tf_labelguard.attacks._linalg import Matrix, divide, dots, whitener

_TRAINING_ROWS = 6144
_TRAINING_BATCHES = 6
_LEAST_ROWS = 1000
_LEAST_PER_CLASS = 20
_KEPT_PER_CLASS = 200
_REFIT_AFTER_BATCHES = 12
_WIDEST = 512
_COMPONENTS = 16
_CONTEXT = 32
_FOLDS = 4
_BINS = 64
_MOST_WEIGHT = 10


class Examples(NamedTuple):
    """Rows as the probe sees them, with their labels."""

    gradients: np.ndarray
    rest: np.ndarray  # The gradients less their batch's top direction.
    embeddings: np.ndarray  # No columns if there are none.
    summary: np.ndarray  # Along that direction, the whole length, and the length of the rest.
    labels: np.ndarray
    ids: np.ndarray

    def take(self, rows: np.ndarray) -> "Examples":
        return Examples(*(column[rows] for column in self))


class Probe(Attacker):
    """Boosted trees trained on earlier batches with known labels, and on their embeddings if given."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__(rng)
        self._lengths = Standardiser()
        self._embedding_width: int | None = None
        self._known: list[Examples] = []
        self._model: ProbeModel | None = None
        self._batches = self._rows = 0  # Learnt since the last fit.

    def observe(self, seen: Observation) -> list[Scored]:
        examples = self._examples(seen)
        rows = len(seen.labels)
        given = np.zeros(rows, bool)
        if self._model is None and rows >= 2 * _LEAST_ROWS and not self._known:
            # A large first batch gives part of itself to train on.
            rarer = max(1, np.bincount(seen.labels, minlength=2).min())
            needed = max(_TRAINING_ROWS, _KEPT_PER_CLASS * rows // rarer)
            given[self.rng.permutation(rows)[: min(rows // 2, needed)]] = True
            self._learn(examples.take(given))
            self._fit()
        elif self._fit_is_due():
            self._fit()
        self._learn(examples.take(~given))
        if self._model is None:
            return []
        # The trees may remember an example from an earlier epoch by its embedding.
        known = given | seen.among(self._model.ids)
        scored = seen.scored(self._model.score(examples), known=known)
        if scored.canaries.any():
            canaries = examples.take(seen.canaries & ~known)
            scored = replace(scored, canary_scores=self._model.score(canaries, for_canaries=True))
        return [scored]

    def _examples(self, seen: Observation) -> Examples:
        """Brings every batch to one scale, and sets its top direction, where sumKL's noise lies, apart."""
        gradients = seen.gradients
        scale = np.sqrt(np.mean(self._lengths.basis(gradients.norms) ** 2)) or 1.0
        top = self.compass.align(gradients.top)
        along = gradients.values @ top / scale
        rest = gradients.values / scale - np.outer(along, top)
        if self._embedding_width is None:
            self._embedding_width = 0 if seen.batch.embeddings is None else seen.embeddings.shape[1]
        # The first batch settles whether embeddings are features. A later one without them gets zeros.
        usable = self._embedding_width and seen.batch.embeddings is not None
        embeddings = seen.embeddings if usable else np.zeros((len(along), self._embedding_width))
        summary = np.column_stack([along, gradients.norms / scale, np.sqrt(dots(rest, rest))])
        ids = np.zeros(len(along), np.uint64) if seen.batch.ids is None else seen.batch.ids
        matrices = (gradients.values / scale, rest, embeddings)
        whole, rest, embeddings = (Matrix(values).narrowed(_WIDEST).values for values in matrices)
        return Examples(whole, rest, embeddings, summary, seen.labels, ids)

    def _learn(self, examples: Examples) -> None:
        self._known.append(examples)
        self._batches += 1
        self._rows += len(examples.labels)
        if sum(len(part.labels) for part in self._known) > 2 * _TRAINING_ROWS:
            self._forget()

    def _forget(self) -> Examples:
        """Keeps the newest rows, and older ones of a class that is rare."""
        known = Examples(*map(np.concatenate, zip(*self._known, strict=True)))
        keep = np.arange(len(known.labels)) >= len(known.labels) - _TRAINING_ROWS
        for label in (False, True):
            keep[np.flatnonzero(known.labels == label)[-_KEPT_PER_CLASS:]] = True
        self._known = [known.take(keep)]
        return self._known[0]

    def _fit_is_due(self) -> bool:
        if self._model is not None and self._model.rows >= _TRAINING_ROWS:
            return self._batches >= _REFIT_AFTER_BATCHES and self._rows >= _TRAINING_ROWS
        least = _LEAST_ROWS if self._model is None else self._model.rows
        return self._rows >= _TRAINING_ROWS or (self._batches >= _TRAINING_BATCHES and self._rows >= least)

    def _fit(self) -> None:
        labels = np.concatenate([part.labels for part in self._known])
        if np.bincount(labels, minlength=2).min() >= _LEAST_PER_CLASS:
            self._model = ProbeModel(self._forget(), self.rng)
            self._batches = self._rows = 0


class ProbeModel:
    """Boosted trees on principal components, and on scores that trees could not easily build themselves."""

    def __init__(self, known: Examples, rng: np.random.Generator) -> None:
        self.rows, self.ids = len(known.labels), known.ids
        self._gradient_axes = whitener(known.gradients, damping=1e-9)
        self._rest_axes = whitener(known.rest, damping=1e-3)
        self._centre = known.embeddings.mean(axis=0)
        self._embedding_axes = whitener(known.embeddings - self._centre, damping=1e-3)[:, :_CONTEXT]
        views = self._views(known)
        self._matched = _Matched(views)
        # Scores fitted to labels flatter the rows they were fitted on, so the trees get them out of fold.
        folds = rng.permutation(self.rows) % _FOLDS
        matched = np.empty((self.rows, _Matched.COLUMNS))
        for held in (folds == fold for fold in range(_FOLDS)):
            matched[held] = _Matched(views.take(~held))(views.take(held))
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
        with quietly():
            return trees.decision_function(self._binned(_features(views, self._matched(views))))

    @cached_property
    def _canary_trees(self) -> Classifier:
        """On canaries, what embeddings predict is noise. These trees learn from rows weighted to hide it."""
        if not self._embeddings.size:
            return self._trees
        labels, rate = self._labels, self._labels.mean()
        prior = fit_linear(self._embeddings, labels, penalty=50).predict_proba(self._embeddings)
        expected = np.where(labels, prior[:, 1] / rate, prior[:, 0] / (1 - rate))
        return self._grow(1 / np.maximum(expected, 1 / _MOST_WEIGHT))

    def _grow(self, weights: np.ndarray | None) -> Classifier:
        small = {"max_leaf_nodes": 8, "min_samples_leaf": 40, "l2_regularization": 10.0, "max_features": 0.3}
        return fit_trees(self._features, self._labels, seed=self._seed, rounds=60, weights=weights, **small)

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

    def __init__(self, views: Examples) -> None:
        labels, rate = views.labels, views.labels.mean()
        contrast = (labels - rate) / (len(labels) * rate * (1 - rate) or 1.0)
        self._gap, self._prior = contrast @ views.gradients, contrast @ views.embeddings
        # A row is (p - y) * J, and J is a function of the embedding: regress it, and keep the directions
        # that stand out from the noise.
        regression = _context(views).T @ (contrast[:, None] * views.rest)
        left, strengths, right = np.linalg.svd(regression, full_matrices=False)
        noise = np.linalg.norm(contrast) * (len(left) ** 0.5 + right.shape[1] ** 0.5)
        self._jacobian = (left * np.sqrt(np.maximum(strengths**2 - noise**2, (0.1 * strengths) ** 2))) @ right

    def __call__(self, views: Examples) -> np.ndarray:
        on_gap, expected = views.gradients @ self._gap, _context(views) @ self._jacobian
        agreement = dots(views.rest, expected)
        linear = on_gap, divide(on_gap, views.summary[:, 1]), views.embeddings @ self._prior
        return np.column_stack([*linear, agreement, divide(agreement, Matrix(expected).norms)])


def _context(views: Examples) -> np.ndarray:
    return np.column_stack([np.ones(len(views.labels)), views.embeddings])


def _features(views: Examples, matched: np.ndarray) -> np.ndarray:
    gradients, half = views.gradients, views.gradients.shape[1] // 2
    bands = (gradients[:, half:], gradients[:, :half], views.rest[:, :4], views.rest[:, :_COMPONENTS])
    leading = gradients[:, :_COMPONENTS], views.embeddings[:, :_COMPONENTS]
    return np.column_stack([matched, views.summary, *(dots(band, band) for band in bands), *leading])
