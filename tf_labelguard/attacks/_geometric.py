"""Attacks that read a row's length or direction."""

import numpy as np

from tf_labelguard.attacks._attack import Attack, Scored, Step
from tf_labelguard.attacks._linalg import Compass, Rows, divide, tame, unit

_LLOYD_STEPS = 10


class Norm(Attack):
    """A row's length."""

    def observe(self, step: Step) -> list[Scored]:
        return [step.scored(step.gradients.norms)]


class Direction(Attack):
    """The cosine with one clean positive gradient."""

    needs = ("clean",)
    _reference: np.ndarray | None = None

    def observe(self, step: Step) -> list[Scored]:
        clean = step.batch.clean
        assert clean is not None
        known = np.zeros_like(step.labels)
        usable = np.flatnonzero(step.labels)
        usable = usable[clean[usable].any(axis=1)]
        if len(usable):
            ordinary = usable[~step.canaries[usable]]  # Canaries are too scarce to spend.
            row = self.rng.choice(ordinary if len(ordinary) else usable)
            self._reference, known[row] = unit(tame(clean[row])), True
        if self._reference is None:
            return []
        cosines = divide(step.gradients.values @ self._reference, step.gradients.norms)
        return [step.scored(cosines, known=known)]


class Spectral(Attack):
    """The projection on the batch's top singular vector."""

    def __init__(self, rng: np.random.Generator) -> None:
        super().__init__(rng)
        self._compass = Compass()

    def observe(self, step: Step) -> list[Scored]:
        return [step.scored(self._project(step.gradients))]

    def _project(self, rows: Rows) -> np.ndarray:
        return rows.values @ self._compass.align(rows.top)


class Embedding(Spectral):
    """The centred forward embedding's projection on its top singular vector."""

    needs = ("embeddings",)

    def observe(self, step: Step) -> list[Scored]:
        if len(step.labels) < 2:
            return []
        return [step.scored(self._project(Rows(step.embeddings - step.embeddings.mean(axis=0))))]


class Cluster(Spectral):
    """2-means on the rows' directions; a row's place on the line between the two centres."""

    def observe(self, step: Step) -> list[Scored]:
        units = step.gradients.units
        # The classes point opposite ways, so a split by sign finds even a tiny cluster.
        axis = step.gradients.top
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
        return [step.scored(units @ self._compass.align(axis))]


class Accumulated(Spectral):
    """The spectral score, summed over one example's sightings."""

    needs = ("ids",)
    per_example = True
