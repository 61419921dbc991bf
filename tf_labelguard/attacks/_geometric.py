"""Attacks that read a row's length or direction."""

import numpy as np

from tf_labelguard.attacks._attack import Attacker, Observation, Scored
from tf_labelguard.attacks._linalg import Compass, Matrix, divide, unit

_LLOYD_STEPS = 10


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

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__(rng)
        self._compass = Compass()

    def observe(self, seen: Observation) -> list[Scored]:
        return [seen.scored(self._project(seen.gradients))]

    def _project(self, rows: Matrix) -> np.ndarray:
        return rows.values @ self._compass.align(rows.top)


class Embedding(Spectral):
    """The centred forward embedding's projection on its top singular vector."""

    needs = ("embeddings",)

    def observe(self, seen: Observation) -> list[Scored]:
        if len(seen.labels) < 2:
            return []
        return [seen.scored(self._project(Matrix(seen.embeddings - seen.embeddings.mean(axis=0))))]


class Cluster(Spectral):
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
        return [seen.scored(units @ self._compass.align(axis))]


class Accumulated(Spectral):
    """The spectral score, summed over one example's sightings."""

    needs = ("ids",)
    per_example = True
