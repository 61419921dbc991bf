"""One attack's scores over many batches: in order of arrival, or summed for each example."""

from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

import numpy as np

from tf_labelguard.attacks._across_batches import CLEAR_SIGMAS, orientation, pooled_leak
from tf_labelguard.attacks._attack import Scored
from tf_labelguard.attacks._auc import chance_deviation
from tf_labelguard.attacks._leak import Leak, measure

MOST_SCORES = 500_000
_LEAST_TO_STANDARDISE = 32
_TRIMMED_SHARE = 0.05
_LEAST_PENDING_ROWS, _MOST_PENDING_BATCHES = 1024, 2048
_SCRAMBLE = np.uint64(0x9E3779B97F4A7C15)  # Odd, so distinct IDs stay distinct.
_ROW = np.dtype(
    [
        ("raw", "f8"),  # As the attack gave it.
        ("score", "f8"),  # Comparable across batches.
        ("turned", "f8"),  # The same, with its batch's sign repaired. Only sums use it.
        ("canary_score", "f8"),
        ("batch", "i8"),
        ("id", "u8"),
        *((flag, "?") for flag in ("has_id", "label", "canary", "repeated")),
    ],
    align=True,
)


class Window(NamedTuple):
    """A result pools the newest batches that hold this many rows, and this many of each class."""

    rows: int
    per_class: int


class Standardiser:
    """Gives the bulk of a batch's scores mean 0 and variance 1. A tiny batch borrows the rows before it."""

    _recent = np.empty(0)

    def basis(self, scores: np.ndarray) -> np.ndarray:
        """The values that set this batch's scale."""
        basis = np.concatenate([self._recent, scores])[-max(len(scores), _LEAST_TO_STANDARDISE) :]
        self._recent = basis[-_LEAST_TO_STANDARDISE:].copy()
        return basis

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        basis = self.basis(scores)
        if not len(scores) or basis.min() == basis.max():
            return np.zeros_like(scores)
        # Otherwise one huge row, or whether the batch has a positive, would set the scale of all the others.
        bulk = np.clip(basis, *np.quantile(basis, [_TRIMMED_SHARE, 1 - _TRIMMED_SHARE]))
        spread = bulk.std() if bulk.min() < bulk.max() else basis.std()
        return (scores - bulk.mean()) / (spread or 1.0)


class RecentScores:
    """Keeps scores in order of arrival; with a window, only those that a result can still use."""

    def __init__(self, window: Window | None, *, calibrated: bool) -> None:
        self._window, self._calibrated = window, calibrated
        self._standardise = Standardiser()
        self._parts = [np.empty(0, _ROW)]  # The compacted rows, and then each batch that has come since.
        self._pending_rows = 0

    def add(self, scored: Scored) -> None:
        self._parts.append(self._tabulate(scored, self._standardise))
        self._pending_rows += len(scored.scores)
        is_due = self._pending_rows > len(self._parts[0]) // 4 + _LEAST_PENDING_ROWS
        if is_due or len(self._parts) > _MOST_PENDING_BATCHES:
            self._parts, self._pending_rows = [self._compact(np.concatenate(self._parts))], 0

    def leak(self, provisional: Sequence[Scored] = (), canaries: bool = False, since: int = 0) -> Leak | None:
        """Over the window, from the batch `since`. The `provisional` scores count, but are not kept."""
        standardise = copy(self._standardise)
        rows = np.concatenate([*self._parts, *(self._tabulate(each, standardise) for each in provisional)])
        return self._measure(self._compact(rows), canaries, since)

    def _tabulate(self, scored: Scored, standardise: Standardiser) -> np.ndarray:
        rows = np.zeros(len(scored.scores), _ROW)
        rows["score"] = scored.scores if self._calibrated else standardise(scored.scores)
        rows["raw"], rows["batch"] = scored.scores, scored.batch
        rows["label"], rows["canary"] = scored.labels, scored.canaries
        if scored.ids is not None:
            rows["id"], rows["has_id"] = scored.ids * _SCRAMBLE, True
        rows["canary_score"][scored.canaries] = scored.canary_scores
        return rows

    def _compact(self, rows: np.ndarray) -> np.ndarray:
        if self._window is None:
            return rows
        rows = rows[-MOST_SCORES:]
        return rows.compress(rows["batch"] >= self._window_start(rows, canaries=bool(rows["canary"].any())))

    def _measure(self, rows: np.ndarray, canaries: bool, since: int) -> Leak | None:
        rows = self._chosen(rows, canaries, since)
        scores, raw = rows["score"], rows["raw"]
        if canaries and not np.isnan(rows["canary_score"]).any():
            scores = raw = rows["canary_score"]
        ids = rows["id"] if rows["has_id"].all() else None
        return pooled_leak(scores, raw, rows["label"], rows["batch"], ids)

    def _chosen(self, rows: np.ndarray, canaries: bool, since: int) -> np.ndarray:
        """The rows that a result pools."""
        is_recent = rows["batch"] >= max(since, self._window_start(rows, canaries))
        return rows.compress(is_recent & rows["canary"] if canaries else is_recent)

    def _window_start(self, rows: np.ndarray, canaries: bool) -> int:
        """The first batch of the window. The rows may be in any order."""

        def reaching(batches: np.ndarray, count: int) -> int:
            return int(np.partition(batches, -count)[-count]) if len(batches) >= count else 0

        if (window := self._window) is None:
            return 0
        counted = rows["canary"] if canaries else True
        classes = (rows["batch"][counted & (rows["label"] == label)] for label in (False, True))
        return min(
            reaching(rows["batch"], window.rows), *(reaching(own, window.per_class) for own in classes)
        )


class ExampleSums(RecentScores):
    """Keeps one row for each example: its last sighting, with the sum of all its scores.

    With a window it keeps the lowest scrambled IDs only: a fixed sample, each with all its sightings.
    """

    def _tabulate(self, scored: Scored, standardise: Standardiser) -> np.ndarray:
        rows = super()._tabulate(scored, standardise)
        if len(rows):
            ranks = np.unique(scored.scores, return_inverse=True)[1]
            rows["turned"] = rows["score"] * orientation(ranks, scored.labels, rows["batch"])
        return rows

    def _compact(self, rows: np.ndarray) -> np.ndarray:
        newest_first = rows[::-1]
        _, lasts, owners = np.unique(newest_first["id"], return_index=True, return_inverse=True)
        sums = newest_first.take(lasts)
        for column in ("score", "turned"):
            sums[column] = np.bincount(owners, newest_first[column])
        sums["repeated"] |= np.bincount(owners) > 1
        return sums if self._window is None else sums[:MOST_SCORES]

    def _measure(self, rows: np.ndarray, canaries: bool, since: int) -> Leak | None:
        rows = self._chosen(rows.compress(rows["repeated"]), canaries, since)
        plain, turned = measure(rows["score"], rows["label"]), measure(rows["turned"], rows["label"])
        if plain is None or turned is None:
            return None
        clear = 0.5 + CLEAR_SIGMAS * chance_deviation(turned.positives, turned.negatives)
        return turned if turned.auc > max(plain.auc, clear) else plain
