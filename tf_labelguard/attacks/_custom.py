"""A user's function as an attack."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from tf_labelguard.attacks._attack import Attack, Scored, Step
from tf_labelguard.attacks._linalg import tame

ScoreFunction = Callable[[np.ndarray, np.ndarray | None], ArrayLike]


class Custom(Attack):
    def __init__(self, rng: np.random.Generator, name: str, function: ScoreFunction) -> None:
        super().__init__(rng)
        self._name, self._function = name, function

    def observe(self, step: Step) -> list[Scored]:
        rows = len(step.labels)
        scores = np.asarray(self._function(step.batch.gradients, step.batch.embeddings))
        if scores.shape not in ((rows,), (rows, 1)):
            raise ValueError(
                f"The attack {self._name!r} returned shape {scores.shape} for {rows} rows. "
                "Return one score per row."
            )
        if not np.can_cast(scores.dtype, np.float64, "same_kind") or not np.isfinite(scores).all():
            raise ValueError(f"The attack {self._name!r} must return finite real numbers.")
        return [step.scored(tame(scores.astype(np.float64).reshape(rows)))]
