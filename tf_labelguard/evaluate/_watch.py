"""Plays the partner during one training run."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tf_labelguard.attacks import ATTACKS, AttackSuite, Batch, FeatureLeak, Leak, feature_leaks
from tf_labelguard.attacks._catalogue import ACCUMULATED_ATTACKS
from tf_labelguard.evaluate._results import Settings
from tf_labelguard.evaluate._task import Split

_LEAST_BATCHES_AN_EPOCH = 4
_RARER_AN_EPOCH = 100  # Rows of the rarer class that each attack should score in an epoch.
_RARER_FOLLOWED = 600
_LEAST_FOLLOWED_IN_A_BATCH = 256
_MOST_FOLLOWED = 2_000_000  # Bounds the memory.
_PROBED_ROWS = 10_000
LABEL_THROUGH_FEATURES = "(the label)"


class Traffic(NamedTuple):
    """What crossed the cut in one step, and the unguarded gradient under each label if the guard tells."""

    embeddings: np.ndarray
    clean: np.ndarray
    sent: np.ndarray
    if_negative: np.ndarray | None = None
    if_positive: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Traffic":
        return Traffic(*(matrix[rows] for matrix in self if matrix is not None))


class Watch:
    """Feeds the attacks, and keeps each epoch's figures.

    Attacks on one batch get an even sample of each epoch. Those that sum over epochs follow a fixed sample
    of the examples through every batch. Both samples grow until they hold enough of the rarer class.
    """

    def __init__(self, split: Split, settings: Settings, seed: int, attacks: Sequence[str] = ATTACKS) -> None:
        self._split, self._seed, self._suite = split, seed, AttackSuite(attacks, seed=seed)
        self._accumulated = [name for name in attacks if name in ACCUMULATED_ATTACKS and settings.epochs > 1]
        self._single_batch = [name for name in attacks if name not in ACCUMULATED_ATTACKS]
        rows, batch_size = len(split.train), settings.batch_size
        rows_per_rarer = rows / max(_rarer_count(split), 1)

        if settings.separate_canary_run and not split.canaries.any():
            rows_per_rarer = 1  # The other run is the one that is judged.
        wanted = max(settings.attacked_rows / settings.epochs, _RARER_AN_EPOCH * rows_per_rarer)
        self._stride = max(rows // math.ceil(max(wanted, _LEAST_BATCHES_AN_EPOCH * batch_size)), 1)
        followed = max(_RARER_FOLLOWED * rows_per_rarer, rows * _LEAST_FOLLOWED_IN_A_BATCH / batch_size)
        draws = np.random.default_rng([seed, 3]).random(len(split.labels))
        self._followed = draws < min(followed, _MOST_FOLLOWED) / rows

        self.by_epoch: list[dict[str, float]] = []
        self.canaries_by_epoch: list[dict[str, Leak]] = []
        self._step = self._epoch_start = 0
        self._latest, self._latest_canaries = _LatestRows(), _LatestRows()

    def observe(self, rows: np.ndarray, traffic: Traffic) -> None:
        followed = self._followed[rows]
        if self._accumulated and followed.any():
            self._suite.observe(self._batch(rows[followed], traffic.take(followed)), only=self._accumulated)
        if self._step % self._stride == 0:
            self._suite.observe(self._batch(rows, traffic), only=self._single_batch)
        self._step += 1
        self._latest.add(rows, traffic, slice(None))
        self._latest_canaries.add(rows, traffic, self._split.canaries[rows])

    def _batch(self, rows: np.ndarray, traffic: Traffic) -> Batch:
        return Batch(
            traffic.sent,
            self._split.labels[rows],
            clean=traffic.clean,
            embeddings=traffic.embeddings,
            ids=rows,
            canaries=self._split.canaries[rows],
            if_negative=traffic.if_negative,
            if_positive=traffic.if_positive,
        )

    def end_epoch(self) -> None:
        leaks = self._suite.results(since=self._epoch_start)
        self.by_epoch.append({name: leak.auc for name, leak in leaks.items()})
        if self._split.canaries.any():
            self.canaries_by_epoch.append(self._suite.results(since=self._epoch_start, canaries=True))
        self._step, self._epoch_start = 0, self._suite.batches

    def leaks(self, *, canaries: bool = False) -> dict[str, Leak]:
        return self._suite.results(canaries=canaries)

    def feature_leaks(self, features: Mapping[str, np.ndarray]) -> dict[str, FeatureLeak]:
        """How well the latest gradients show `features`, which have a value for each row of the table."""
        return self._latest.probe(features, self._seed)

    def label_leak_through_features(self, true_labels: np.ndarray) -> dict[str, FeatureLeak]:
        """A canary's true label never entered training, so only our own features can have carried it."""
        return self._latest_canaries.probe({LABEL_THROUGH_FEATURES: true_labels}, self._seed)


def _rarer_count(split: Split) -> int:
    """Among the rows that the leak is judged on."""
    labels = split.labels[split.canaries] if split.canaries.any() else split.labels[split.train]
    positives = int(labels.sum(dtype=int))
    return min(positives, len(labels) - positives)


class _LatestRows:
    """The row numbers, embeddings and gradients of the last few thousand rows."""

    def __init__(self) -> None:
        self._parts: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._count = 0

    def add(self, rows: np.ndarray, traffic: Traffic, chosen: np.ndarray | slice) -> None:
        if len(kept := rows[chosen]) and np.isfinite(traffic.sent.sum() + traffic.embeddings.sum()):
            self._parts.append((kept, traffic.embeddings[chosen], traffic.sent[chosen] * len(rows)))
            self._count += len(kept)
        while self._parts and self._count - len(self._parts[0][0]) >= _PROBED_ROWS:
            self._count -= len(self._parts.pop(0)[0])

    def probe(self, features: Mapping[str, np.ndarray], seed: int) -> dict[str, FeatureLeak]:
        if not self._parts or not features:
            return {}
        rows, embeddings, gradients = (np.concatenate(part) for part in zip(*self._parts, strict=True))
        values = {name: column[rows] for name, column in features.items()}
        return feature_leaks(gradients, values, embeddings=embeddings, ids=rows, seed=seed)
