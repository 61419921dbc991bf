"""What an attack is given, and what it gives back."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from tf_labelguard.attacks._batch import Batch
from tf_labelguard.attacks._linalg import Rows, tame


class Step:
    """A finite, non-empty batch at its place in the stream, with the work that attacks share."""

    def __init__(self, batch: Batch, index: int) -> None:
        self.batch = batch
        self.index = index
        self.labels = batch.labels
        self.canaries = np.zeros_like(batch.labels) if batch.canaries is None else batch.canaries
        self.gradients = Rows(tame(batch.gradients))

    @cached_property
    def embeddings(self) -> np.ndarray:
        assert self.batch.embeddings is not None
        return tame(self.batch.embeddings)

    def among(self, ids: np.ndarray) -> np.ndarray:
        """Marks the rows with one of these IDs; none if the batch has no IDs."""
        return np.zeros_like(self.labels) if self.batch.ids is None else np.isin(self.batch.ids, ids)

    def scored(self, scores: np.ndarray, *, known: np.ndarray | None = None) -> "Scored":
        """Pairs one score per row with the truth, leaving out rows whose labels the attacker was given."""
        keep = slice(None) if known is None else ~known
        ids = None if self.batch.ids is None else self.batch.ids[keep]
        return Scored(self.index, scores[keep], self.labels[keep], self.canaries[keep], ids)


@dataclass(frozen=True)
class Scored:
    """One attack's scores for rows of one batch."""

    batch: int
    scores: np.ndarray
    labels: np.ndarray
    canaries: np.ndarray
    ids: np.ndarray | None
    canary_scores: np.ndarray | None = None  # Calibrated, one per canary, if those are scored another way.


class Attack:
    """An attacker with a memory. It sees batches of one width, in order."""

    needs: ClassVar[tuple[str, ...]] = ()  # The optional arrays of a Batch that it cannot do without.
    calibrated: ClassVar[bool] = False  # Whether scores compare across batches as they are.
    per_example: ClassVar[bool] = False  # Whether scores are summed by ID.

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng

    def observe(self, step: Step) -> list[Scored]:
        """Final scores, for this batch or for earlier ones that were held back."""
        raise NotImplementedError

    def held_back(self) -> list[Scored]:
        """Provisional scores for the batches still held back."""
        return []
