"""What an attack is given and what it gives back, and a user's function as one."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from tf_labelguard.attacks._batch import Batch
from tf_labelguard.attacks._linalg import Compass, Matrix, tame

ScoreFunction = Callable[[np.ndarray, np.ndarray | None], ArrayLike]


class Observation:
    """A finite, non-empty batch at its place in the stream, with the work that attacks share."""

    def __init__(self, batch: Batch, index: int, widest: int | None, wanted_by: Collection[str]) -> None:
        self.batch, self.labels = batch, batch.labels
        self._index, self._widest, self._wanted_by = index, widest, wanted_by
        self.canaries = np.zeros_like(batch.labels) if batch.canaries is None else batch.canaries
        self.whole_gradients = Matrix(tame(batch.gradients))
        self.gradients = self.whole_gradients.narrowed(widest)

    @cached_property
    def embeddings(self) -> np.ndarray:
        assert self.batch.embeddings is not None
        return self.narrow(self.batch.embeddings)

    def narrow(self, values: np.ndarray) -> np.ndarray:
        """Rows in the coordinates of `gradients`."""
        return Matrix(tame(values)).narrowed(self._widest).values

    def among(self, ids: np.ndarray) -> np.ndarray:
        """Marks the rows with one of these IDs; none if the batch has no IDs."""
        return np.zeros_like(self.labels) if self.batch.ids is None else np.isin(self.batch.ids, ids)

    def scored(self, scores: np.ndarray, *, known: np.ndarray | None = None) -> "Scored":
        """Pairs one score per row with the truth, leaving out rows whose labels the attacker was given."""
        keep = slice(None) if known is None else ~known
        ids = None if self.batch.ids is None else self.batch.ids[keep]
        return Scored(self._index, scores[keep], self.labels[keep], self.canaries[keep], ids, self._wanted_by)


@dataclass(frozen=True)
class Scored:
    """One attack's scores for rows of one batch."""

    batch: int
    scores: np.ndarray
    labels: np.ndarray
    canaries: np.ndarray
    ids: np.ndarray | None
    wanted_by: Collection[str] = ()  # The attacks that were asked to score this batch.
    canary_scores: np.ndarray | float = np.nan  # Calibrated, one per canary, if they are scored another way.


class Attacker:
    """An attacker with a memory. It sees batches of one width, in order."""

    needs: ClassVar[tuple[str, ...]] = ()  # The optional arrays of a Batch that it cannot do without.
    calibrated: ClassVar[bool] = False  # Whether scores compare across batches as they are.

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, self.compass = rng, Compass()

    def observe(self, seen: Observation) -> list[Scored]:
        """Final scores, for this batch or for earlier ones that were held back."""
        raise NotImplementedError

    def held_back(self) -> list[Scored]:
        """Provisional scores for the batches still held back."""
        return []


class Custom(Attacker):
    """A user's function, whose scores are checked."""

    def __init__(self, rng: np.random.Generator, name: str, function: ScoreFunction) -> None:
        super().__init__(rng)
        self._name, self._function = name, function

    def observe(self, seen: Observation) -> list[Scored]:
        rows = len(seen.labels)
        scores = np.asarray(self._function(seen.batch.gradients, seen.batch.embeddings))
        if scores.shape not in ((rows,), (rows, 1)):
            raise ValueError(f"The attack {self._name!r} must return one score per row, not {scores.shape}.")
        if not np.can_cast(scores.dtype, np.float64, "same_kind") or not np.isfinite(scores).all():
            raise ValueError(f"The attack {self._name!r} must return finite real numbers.")
        return [seen.scored(tame(scores.astype(np.float64).reshape(rows)))]
