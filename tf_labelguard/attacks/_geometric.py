"""Attacks that read a row's length or direction."""

from dataclasses import replace

import numpy as np

from tf_labelguard.attacks._attack import Attacker, Observation, Scored
from tf_labelguard.attacks._linalg import Matrix, divide, dots, unit

_LLOYD_STEPS = 10
_ROWS_PER_COLUMN = 8
_MOST_VALUES = 2**24  # Held back at once. From width 4,096 that leaves too few rows for a figure.
_EMPTY = 1e-12  # A direction with less of the top one's energy holds only float32 rounding.
_CLEAR_SKEW = 3.0  # In standard errors.


class Norm(Attacker):
    """A row's length."""

    def observe(self, seen: Observation) -> list[Scored]:
        return [seen.scored(seen.whole_gradients.norms)]


class Direction(Attacker):
    """The cosine with one clean positive gradient."""

    needs = ("clean",)
    _reference: np.ndarray | None = None

    def observe(self, seen: Observation) -> list[Scored]:
        clean = seen.batch.clean
        assert clean is not None
        known = np.zeros_like(seen.labels)
        usable = np.flatnonzero(seen.labels)
        usable = usable[clean[usable].any(axis=1)]
        if len(usable):
            ordinary = usable[~seen.canaries[usable]]  # Canaries are too scarce to spend.
            row = self.rng.choice(ordinary if len(ordinary) else usable)
            self._reference, known[row] = unit(seen.narrow(clean[[row]])[0]), True
        if self._reference is None:
            return []
        cosines = divide(seen.gradients.values @ self._reference, seen.gradients.norms)
        return [seen.scored(cosines, known=known)]


class Spectral(Attacker):
    """The projection on the batch's top singular vector."""

    def observe(self, seen: Observation) -> list[Scored]:
        return [seen.scored(seen.gradients.values @ self.compass.align(seen.gradients.top))]


class Embedding(Attacker):
    """The centred forward embedding's projection on its top singular vector."""

    needs = ("embeddings",)

    def observe(self, seen: Observation) -> list[Scored]:
        if len(seen.labels) < 2:
            return []
        centred = seen.embeddings - seen.embeddings.mean(axis=0)
        return [seen.scored(centred @ self.compass.align(Matrix(centred).top))]


class Cluster(Attacker):
    """2-means on the rows' directions; a row's place on the line between the two centres."""

    def observe(self, seen: Observation) -> list[Scored]:
        units = seen.gradients.units
        # The classes point opposite ways, so a split by sign finds even a tiny cluster.
        axis = seen.gradients.top
        members, total = units @ axis > 0, units.sum(axis=0)
        for _ in range(_LLOYD_STEPS):
            count = members.sum()
            if count in (0, len(units)):
                break
            inside = members @ units
            first, second = inside / count, (total - inside) / (len(units) - count)
            axis = unit(first - second)
            previous, members = members, units @ axis > axis @ (first + second) / 2
            if np.array_equal(previous, members):
                break
        return [seen.scored(units @ self.compass.align(axis))]


class Residual(Attacker):
    """A row's length in the weaker half of the singular directions of its batch, or run of small batches.

    Real gradients lie near a few directions, and noise does not.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__(rng)
        self._held: list[tuple[np.ndarray, Scored]] = []
        self._rows = 0
        self._gram: np.ndarray | float = 0.0
        self._last_gram: np.ndarray | None = None
        self._sign = 1.0

    def observe(self, seen: Observation) -> list[Scored]:
        rows, width = seen.gradients.values.shape
        wanted = min(_ROWS_PER_COLUMN * width, _MOST_VALUES // width)
        if wanted <= width:
            return []
        self._held.append((seen.gradients.values, seen.scored(np.empty(rows))))
        self._rows += rows
        self._gram = gram = self._gram + rows * seen.gradients.gram
        if self._rows < wanted:
            return []
        scored = self._score(*(seen.gradients.spectrum if len(self._held) == 1 else np.linalg.eigh(gram)))
        self._held, self._rows, self._gram, self._last_gram = [], 0, 0.0, gram
        self._sign = -1.0 if (scored[-1].scores < 0).any() else 1.0
        return scored

    def held_back(self) -> list[Scored]:
        if not self._held:
            return []
        if self._last_gram is not None:
            return self._score(*np.linalg.eigh(self._gram + self._last_gram))
        width = self._held[0][0].shape[1]
        return self._score(*np.linalg.eigh(self._gram)) if self._rows > width else []

    def _score(self, energies: np.ndarray, directions: np.ndarray) -> list[Scored]:
        live = directions[:, energies > _EMPTY * energies[-1]]
        weak = np.ascontiguousarray(live[:, : max(1, live.shape[1] // 2)])
        batches = [np.sqrt(dots(part, part)) for part in (values @ weak for values, _ in self._held)]
        together = np.concatenate([lengths / (lengths.mean() or 1.0) for lengths in batches])
        scored, sign = [], _minority_side(together) or self._sign
        for lengths, (_, blank) in zip(batches, self._held, strict=True):
            sign = _minority_side(lengths) or sign
            scored.append(replace(blank, scores=sign * lengths))
        return scored


def _minority_side(scores: np.ndarray) -> float:
    """1 or -1 for a clear tail, else 0. sumKL's noise moves from one class to the other as training goes."""
    if len(scores) < 2 or not (spread := scores.std()):
        return 0.0
    skew = np.mean(((scores - scores.mean()) / spread) ** 3)
    return float(np.sign(skew)) if abs(skew) > _CLEAR_SKEW * np.sqrt(6 / len(scores)) else 0.0
