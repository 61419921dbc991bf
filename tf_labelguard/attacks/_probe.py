"""The learned probe: which rows it trains on, and when."""

from dataclasses import replace

import numpy as np

from tf_labelguard.attacks._attack import Attacker, Observation, Scored
from tf_labelguard.attacks._linalg import Compass, Matrix, dots
from tf_labelguard.attacks._pool import Standardiser
from tf_labelguard.attacks._probe_model import Examples, ProbeModel

_TRAINING_ROWS = 6144
_TRAINING_BATCHES = 6
_LEAST_ROWS = 1000
_LEAST_PER_CLASS = 20
_KEPT_PER_CLASS = 200
_REFIT_AFTER_BATCHES = 12
_WIDEST = 512


class Probe(Attacker):
    """Boosted trees trained on earlier batches with known labels, and on their embeddings if given."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__(rng)
        self._compass = Compass()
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
            given[self.rng.permutation(rows)[: min(rows // 2, self._share_needed(seen.labels))]] = True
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

    @staticmethod
    def _share_needed(labels: np.ndarray) -> int:
        rarer = max(1, min(labels.sum(), (~labels).sum()))
        return max(_TRAINING_ROWS, _KEPT_PER_CLASS * len(labels) // rarer)

    def _examples(self, seen: Observation) -> Examples:
        """Brings every batch to one scale, and sets its top direction, where sumKL's noise lies, apart."""
        gradients = seen.gradients
        scale = np.sqrt(np.mean(self._lengths.basis(gradients.norms) ** 2)) or 1.0
        top = self._compass.align(gradients.top)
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
        known = Examples.join(self._known)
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
