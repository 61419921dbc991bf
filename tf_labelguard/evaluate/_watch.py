"""Plays the partner during one training run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tf_labelguard.attacks import ATTACKS, AttackSuite, Batch, Leak
from tf_labelguard.evaluate._results import Settings

_HISTOGRAM_BATCHES = 8
_BINS = 40
_MOST_FOLLOWED = 2_000_000  # Over epochs, which bounds the memory.


@dataclass
class Watch:
    """Feeds the attacks, and keeps each epoch's figures."""

    attacks: Sequence[str] = ATTACKS
    seed: int = 0
    sample_rows: int = Settings.attacked_rows  # How many rows of a run the dearer attacks see, at most.
    by_epoch: list[dict[str, float]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._suite = AttackSuite(self.attacks, seed=self.seed)
        self._epoch_start = 0
        self._norms: list[np.ndarray] = []

    def wants(self, step: int, steps: int, epochs: int, batch_size: int) -> bool:
        """Whether every attack gets this step of an epoch. They get an even sample of each epoch."""
        batches = max(self.sample_rows / batch_size / epochs, 4)
        return step % math.ceil(steps / batches) == 0

    def observe(self, batch: Batch, *, sampled: bool) -> None:
        if not sampled:
            if "accumulated" in self.attacks and batch.ids is not None:
                if not (followed := batch.ids < _MOST_FOLLOWED).all():
                    parts = {"ids": batch.ids, "canaries": batch.canaries}
                    kept: dict[str, Any] = {n: x[followed] for n, x in parts.items() if x is not None}
                    batch = Batch(batch.gradients[followed], batch.labels[followed], **kept)
                self._suite.observe(batch, only=["accumulated"])
            return
        self._suite.observe(batch)
        assert batch.clean is not None
        norms = [np.linalg.norm(rows, axis=1) * len(rows) for rows in (batch.clean, batch.gradients)]
        self._norms = [*self._norms[1 - _HISTOGRAM_BATCHES :], np.stack([*norms, batch.labels])]

    def end_epoch(self) -> None:
        leaks = self._suite.results(since=self._epoch_start)
        self.by_epoch.append({name: leak.auc for name, leak in leaks.items()})
        self._epoch_start = self._suite.batches

    def leaks(self, *, canaries: bool = False) -> dict[str, Leak]:
        return self._suite.results(canaries=canaries)

    def norm_histograms(self) -> dict[str, list[float]]:
        """The share of each class per bin of log10 length, before and after the guard, late in training."""
        clean, sent, labels = np.concatenate(self._norms, axis=1)
        both = np.concatenate([clean, sent])
        both = both[np.isfinite(both) & (both > 0)]
        if not len(both):
            return {}
        edges = np.histogram_bin_edges(np.log10(np.quantile(both, [0.001, 0.999])), _BINS)
        histograms = {"log10_edges": edges.tolist()}
        for stage, norms in (("clean", clean), ("sent", sent)):
            for name, rows in (("negative", norms[labels == 0]), ("positive", norms[labels == 1])):
                counts = np.histogram(np.log10(rows[rows > 0]), edges)[0]
                histograms[f"{stage}_{name}"] = (counts / max(len(rows), 1)).tolist()
        return histograms
