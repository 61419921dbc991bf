"""Keeps one attack's scores over many batches, and turns them into one leak.

Plain pooling loses a leak when an attack's sign or scale moves between batches. Folding each batch on its
own invents one: with one positive a batch, random scores read 0.75. The two repairs here have no such bias,
and each is used only when what it finds is far beyond chance.
"""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tf_labelguard.attacks._attack import Scored
from tf_labelguard.attacks._auc import chance_deviation
from tf_labelguard.attacks._leak import FALSE_POSITIVE_RATES, Leak, measure

MOST_SCORES = 500_000
CLEAR_SIGMAS = 4.5
_FOLDS = 4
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
        if canaries and not np.isnan(rows["canary_score"]).any():
            rows["score"] = rows["raw"] = rows["canary_score"]
        return _pooled_leak(rows)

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
            rows["turned"] = rows["score"] * _orientation(ranks, scored.labels, rows["batch"])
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


def _pooled_leak(rows: np.ndarray) -> Leak | None:
    """A leak that is not clearly below what the batches show. Each batch's rows lie together."""
    scores, raw, labels, batches = (rows[column].copy() for column in ("score", "raw", "label", "batch"))
    ids = rows["id"] if rows["has_id"].all() else None
    plain = measure(scores, labels, ids)
    if plain is None or (batches == batches[0]).all():
        return measure(raw, labels, ids) if plain else None
    ranks = np.unique(raw, return_inverse=True)[1]
    within = _WithinBatches(ranks, labels, batches)
    if not within.weight:
        return plain
    clear = 0.5 + CLEAR_SIGMAS * math.sqrt(plain.sightings / (12 * within.weight))
    leak, signs = plain, np.full(len(scores), 1.0 if within.auc >= 0.5 else -1.0)
    turned = _orientation(ranks, labels, batches)
    if within.auc_with(turned) > max(within.auc_with(signs), clear):
        signs = turned
        repaired = measure(signs * scores, labels, ids)
        leak = repaired if repaired and repaired.auc > plain.auc else plain
    if within.auc_with(signs) <= clear:
        return leak
    rates: dict[str, Any] = {
        name: max(getattr(leak, name), within.true_positive_rate(signs, rate))
        for name, rate in FALSE_POSITIVE_RATES.items()
    }
    return replace(leak, auc=max(leak.auc, within.auc_with(signs)), auc_upper=math.nan, **rates)


class _WithinBatches:
    """Each positive's place among the negatives of its own batch."""

    def __init__(self, ranks: np.ndarray, labels: np.ndarray, batches: np.ndarray) -> None:
        span = int(ranks.max()) + 1
        starts = batches * span  # So that one sorted array holds every batch's order.
        negative = np.sort((starts + ranks)[~labels])
        self._rows = np.flatnonzero(labels)
        start, own = starts[self._rows], (starts + ranks)[self._rows]
        first, last = np.searchsorted(negative, start), np.searchsorted(negative, start + span)
        self._below = np.searchsorted(negative, own, "left") - first
        self._above = last - np.searchsorted(negative, own, "right")
        self._negatives = last - first
        _, owners, positives = np.unique(start, return_inverse=True, return_counts=True)
        # Van Elteren's weights, under which random scores have variance 1 / (12 weight).
        self._weights = self._negatives / (self._negatives + positives[owners] + 1)
        self.weight = float(self._weights.sum())
        self.margins = (self._below - self._above) / (2 * np.maximum(self._negatives, 1))
        self.auc = self.auc_with(np.ones(len(ranks)))

    def auc_with(self, signs: np.ndarray) -> float:
        return min(0.5 + float(self._weights @ (signs[self._rows] * self.margins)) / (self.weight or 1), 1.0)

    def true_positive_rate(self, signs: np.ndarray, false_positive_rate: float) -> float:
        """A positive is ranked as one more negative would be, so random scores find no more than chance."""
        ahead = np.where(signs[self._rows] > 0, self._above, self._below)
        places = self._negatives - self._above - self._below + 1
        found = np.clip((false_positive_rate * (self._negatives + 1) - ahead) / places, 0, 1)
        return float(np.average(found, weights=self._weights))


def _orientation(ranks: np.ndarray, labels: np.ndarray, batches: np.ndarray) -> np.ndarray:
    """1 or -1 for each row: which way the other folds of its batch rank their positives."""
    batch_of = np.cumsum(np.diff(batches, prepend=batches[0]) != 0)
    # Each class is dealt out in turn, so that a batch's two positives never share a fold.
    folds = np.where(labels, np.cumsum(labels), np.cumsum(~labels)) % _FOLDS
    cells = batch_of * _FOLDS + folds
    margins = _WithinBatches(ranks, labels, cells).margins
    by_cell = np.bincount(cells[labels], margins, (batch_of.max() + 1) * _FOLDS).reshape(-1, _FOLDS)
    others = by_cell.sum(axis=1, keepdims=True) - by_cell
    evidence = others.ravel()[cells]
    # With no evidence, as for a batch's only positive, a fixed sign would itself mark that row.
    return np.where(np.abs(evidence) > 1e-12, np.sign(evidence), 1.0 - 2 * (batches & 1))
