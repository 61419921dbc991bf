"""Attackers who know a handful of labels."""

import numpy as np

from tf_labelguard.attacks._attack import Attacker, Observation, Scored
from tf_labelguard.attacks._linalg import Matrix

_RENEW_AFTER_BATCHES = 8
_SCORED_PER_KNOWN = 4
_NEIGHBOURS = 3


class KnownRows:
    """A few rows of one class. Training moves them, so now and then they are traded for fresh ones."""

    def __init__(self, label: bool, count: int) -> None:
        self.vectors: list[np.ndarray] = []
        self._ids: list[np.uint64] = []
        self._label, self._count, self._owed = label, count, count
        self._batches = self._rows = 0

    def learn(self, seen: Observation, vectors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Takes the rows that it is owed, and marks the batch's rows whose label it knows."""
        rows = np.flatnonzero(seen.labels == self._label)
        if self._batches >= _RENEW_AFTER_BATCHES and self._rows >= _SCORED_PER_KNOWN * self._count:
            self._owed, self._batches, self._rows = self._count, 0, 0
        # Canaries are too scarce to spend, and half the class is left to score.
        order = np.argsort(seen.canaries[rows] + rng.random(len(rows)))
        taken = rows[order[: min(self._owed, (len(rows) + 1) // 2)]]
        self._owed -= len(taken)
        self._batches += 1
        self._rows += len(rows) - len(taken)
        self.vectors = [*self.vectors, *vectors[taken]][-self._count :]
        if seen.batch.ids is not None:
            self._ids = [*self._ids, *seen.batch.ids[taken]][-self._count :]
        known = seen.among(np.array(self._ids, np.uint64))
        known[taken] = True
        return known


class _FewLabels(Attacker):
    """Compares each row's embedding, or its gradient's direction, with a few known rows of each class."""

    per_class: int

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__(rng)
        self._classes = [KnownRows(label, self.per_class) for label in (False, True)]

    def observe(self, seen: Observation) -> list[Scored]:
        vectors = seen.embeddings if "embeddings" in self.needs else seen.gradients.units
        known = np.any([rows.learn(seen, vectors, self.rng) for rows in self._classes], axis=0)
        if not all(rows.vectors for rows in self._classes):
            return []
        negatives, positives = (np.array(rows.vectors) for rows in self._classes)
        return [seen.scored(self._score(vectors, negatives, positives), known=known)]

    def _score(self, vectors: np.ndarray, negatives: np.ndarray, positives: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class Neighbour(_FewLabels):
    """How much nearer, by cosine, a gradient is to the nearest known positives than to the negatives."""

    per_class = 10

    def _score(self, vectors: np.ndarray, negatives: np.ndarray, positives: np.ndarray) -> np.ndarray:
        to_negatives, to_positives = (np.sort(vectors @ known.T) for known in (negatives, positives))
        return to_positives[:, -_NEIGHBOURS:].mean(axis=1) - to_negatives[:, -_NEIGHBOURS:].mean(axis=1)


class Completion(_FewLabels):
    """Model completion: a ridge head fitted on the embeddings of the known rows."""

    needs = ("embeddings",)
    per_class = 20

    def _score(self, vectors: np.ndarray, negatives: np.ndarray, positives: np.ndarray) -> np.ndarray:
        known = np.concatenate([negatives, positives])
        known -= known.mean(axis=0)
        targets = np.repeat([-1 / len(negatives), 1 / len(positives)], [len(negatives), len(positives)])
        # The kernel has unit trace. So few labels need a heavy penalty.
        weights = np.linalg.solve(Matrix(known.T).gram + 0.2 * np.eye(len(known)), targets) @ known
        return vectors @ (weights / (np.abs(weights).max() or 1.0))
