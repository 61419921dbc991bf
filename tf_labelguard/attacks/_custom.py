"""A user's function as an attack."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from tf_labelguard.attacks._attack import Attacker, Observation, Scored
from tf_labelguard.attacks._linalg import tame

ScoreFunction = Callable[[np.ndarray, np.ndarray | None], ArrayLike]


class Custom(Attacker):
    def __init__(self, rng: np.random.Generator, name: str, function: ScoreFunction) -> None:
        super().__init__(rng)
        self._name, self._function = name, function

    def observe(self, seen: Observation) -> list[Scored]:
        rows = len(seen.labels)
        scores = np.asarray(self._function(seen.batch.gradients, seen.batch.embeddings))
        if scores.shape not in ((rows,), (rows, 1)):
            raise ValueError(
                f"The attack {self._name!r} returned shape {scores.shape} for {rows} rows. "
                "Return one score per row."
            )
        if not np.can_cast(scores.dtype, np.float64, "same_kind") or not np.isfinite(scores).all():
            raise ValueError(f"The attack {self._name!r} must return finite real numbers.")
        return [seen.scored(tame(scores.astype(np.float64).reshape(rows)))]
